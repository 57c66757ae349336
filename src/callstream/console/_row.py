"""One call as a line of the display. Its memory use is bounded, for any input size."""

from typing import Any

from rich.cells import cell_len
from rich.text import Text

from .. import events
from .._json import Json, dump_json
from ._text import escape_text, truncate_and_escape

STYLES = {
    "writing": "cyan",
    "running": "yellow",
    "waiting": "dim",
    "done": "green",
    "failed": "red",
    "paused": "magenta",
    "dropped": "dim",
    "stopped": "red",
    "server": "blue",
}
"""Every state. When the rows do not fit on the screen, those of the earlier states are shown."""

_MAX_TEXT_LENGTH = 200
_MAX_NAME_LENGTH = 32


def describe_delay(event: events.RequestDelayed) -> str:
    return f"Waiting about {event.seconds:.1f}s ({truncate_and_escape(event.reason.replace('_', ' '), 60)})."


class Row:
    def __init__(self, name: str) -> None:
        self.name = truncate_and_escape(name, _MAX_NAME_LENGTH)
        self.state = "waiting"
        self.is_accepted = False
        """Whether its reply is in the history."""
        self.start_time: float | None = None
        self.end_time: float | None = None
        self.note = ""
        self._arguments = ""
        self._open_key = ""
        self._tail = ""  # The end of the streaming argument, or of a child agent's text.

    def apply_changes(self, changes: list[events.Change]) -> None:
        self.state = "writing"
        for kind, path, value in changes:
            if not path:
                self.state = "waiting"
            elif kind == "finish" and len(path) == 1:
                self._add_argument(str(path[0]), value)
            elif len(path) == 1 and kind == "open":
                self._open_key = truncate_and_escape(str(path[0]), _MAX_NAME_LENGTH)
            elif kind == "append":
                self._append_tail(value)
            elif kind == "finish" and type(value) is str:  # Its text arrived in `append` changes.
                self._append_tail(" ")
            elif kind == "finish" and not isinstance(value, list | dict):  # A nested value shows only its leaves.
                self._append_tail(f"{dump_json(value)} ")

    def set_input(self, input: Json) -> None:
        self._arguments = self._open_key = self._tail = ""
        for key, value in input.items():
            self._add_argument(key, value)

    def set_progress(self, event: events.ToolProgress) -> None:
        count = "/".join(f"{number:.10g}" for number in (event.done, event.total) if number is not None)
        message = truncate_and_escape(event.message or "", _MAX_TEXT_LENGTH)
        self.note = f"{count if event.done is not None else ''} {message}".strip()

    def handle_child_event(self, event: events.Event) -> None:
        """Show the latest activity of the agent that runs as this call."""
        while isinstance(event, events.ChildEvent):
            event = event.event
        if isinstance(event, events.TextDelta):
            self._append_tail(event.text)
            self.note = f"> {escape_text(self._tail[-40:])}"
        elif isinstance(event, events.ToolStarted):
            self.note, self._tail = f"> {truncate_and_escape(event.name, _MAX_NAME_LENGTH)}", ""
        elif isinstance(event, events.RequestDelayed):
            self.note, self._tail = f"> {describe_delay(event)}", ""

    def finish(self, event: events.ToolFinished, now: float) -> None:
        self.state, self.end_time = "failed" if event.is_error else "done", now
        content = event.content
        result_text = content if isinstance(content, str) else ", ".join(block["type"] for block in content)
        self.note = truncate_and_escape(result_text, _MAX_TEXT_LENGTH)

    def render_line(self, now: float, width: int | None) -> Text:
        """If `width` is None, the line is not truncated."""
        line = Text.assemble((f"{self.state:<8}", STYLES[self.state]), (self.name, "bold"))
        seconds = "" if self.start_time is None else f" {(self.end_time or now) - self.start_time:.1f}s"
        if self._open_key:
            key = f" {self._open_key}="
            remainder, style = escape_text(self._tail), "cyan"
        else:
            key, remainder, style = "", self.note and f"  {self.note}", "red" if self.state == "failed" else "dim"
        arguments, suffix = Text(self._arguments), Text(remainder, style)
        if width is None:
            return Text.assemble(line, arguments, key, suffix, seconds)
        available_width = max(width - line.cell_len - cell_len(key) - len(seconds), 2)
        arguments.truncate(max(available_width - suffix.cell_len, available_width // 2), overflow="ellipsis")
        if self._open_key:  # Truncate from the left to show the newest text.
            while suffix.cell_len > (remaining_width := available_width - arguments.cell_len):
                suffix.plain = suffix.plain[(suffix.cell_len - remaining_width + 1) // 2 :]
        line = Text.assemble(line, arguments, key, suffix)
        line.truncate(max(width - len(seconds), 1), overflow="ellipsis", pad=bool(seconds))
        return line.append(seconds, "dim")

    def _add_argument(self, key: str, value: Any) -> None:
        self._open_key = self._tail = ""
        if len(self._arguments) < _MAX_TEXT_LENGTH:
            self._arguments += (
                f" {truncate_and_escape(key, _MAX_NAME_LENGTH)}={truncate_and_escape(dump_json(value), 60)}"
            )

    def _append_tail(self, text: str) -> None:
        self._tail = (self._tail + text)[-_MAX_TEXT_LENGTH:]
