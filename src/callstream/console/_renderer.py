"""Turn events into lines: final lines, which are printed once, and live lines, which are redrawn.

The model's text is indented and the console's own lines are not, so the model cannot forge one.
"""

import heapq
import time

from rich.console import Console
from rich.text import Text

from .. import events
from .._usage import Usage
from ._row import STYLES, Row, describe_delay
from ._text import PROSE_CHARACTERS, escape_text, truncate_and_escape, wrap_line
from ._timeline import Span, render_timeline

_INDENT = "  "
_REPLY_EVENTS = (events.ReplyStarted, events.TextDelta, events.ThinkingDelta, events.ToolInputDelta)
_RANKS = {state: rank for rank, state in enumerate(STYLES)}


class Renderer:
    def __init__(self, console: Console) -> None:
        self._console = console
        self.is_live = console.is_interactive and console.is_terminal and not console.is_dumb_terminal
        self._start_time = time.perf_counter()
        self._final_lines: list[Text] = []
        self._text: list[str] = []  # The unterminated line of text.
        self._text_style = ""
        self._rows: dict[str, Row] = {}
        self._reply_start_time: float | None = None
        self._delay_end_time = 0.0
        self._replies: list[Span] = []
        self._calls: list[Span] = []

    def handle_event(self, event: events.Event) -> None:
        now = self._get_elapsed_seconds()
        if self._reply_start_time is None and isinstance(event, _REPLY_EVENTS):
            self._reply_start_time, self._delay_end_time = now, 0.0
        match event:
            case events.TextDelta(text):
                self._append_text(text, "")
            case events.ThinkingDelta(text):
                self._append_text(text, "dim italic")
            case events.ToolInputDelta(call_id, name):
                self._end_text()
                self._get_row(call_id, name).apply_changes(event.changes)
            case events.ToolStarted(call_id, name, input):
                row = self._get_row(call_id, name)
                row.set_input(input)
                row.state = "running"
                row.is_accepted |= self._reply_start_time is None  # In a resumed run, its reply came before the pause.
                if not self.is_live:
                    self._final_lines.append(row.render_line(now, None))
                row.start_time = now
            case events.ToolProgress(call_id) if call_id in self._rows:
                self._rows[call_id].set_progress(event)
            case events.ChildEvent(call_id) if call_id in self._rows:
                self._rows[call_id].handle_child_event(event.event)
            case events.ToolFinished(call_id, name):
                row = self._get_row(call_id, name)
                row.finish(event, now)
                # A speculative call stays live, since it may still be dropped with its reply.
                if row.is_accepted or self._reply_start_time is None:
                    self._finalize_row(call_id)
            case events.ApprovalNeeded(call_id, name, input, kind):
                row = self._get_row(call_id, name)
                row.set_input(input)
                row.state, row.note = "paused", "needs approval" if kind == "approval" else "needs a result"
                self._finalize_row(call_id)
            case events.ReplyFinished():
                self._accept_calls(event)
                self._end_reply(is_dropped=False)
            case events.ReplyDiscarded(reason, retrying):
                outcome = "Request failed" if self._reply_start_time is None else "Reply discarded"
                self._end_reply(is_dropped=True)
                note = f"{outcome} ({truncate_and_escape(reason, 60)}){'; asking again' if retrying else ''}."
                self._final_lines.append(Text(note, "red"))
            case events.RequestDelayed(_, seconds):
                self._delay_end_time = now + seconds
                self._final_lines.append(Text(describe_delay(event), "yellow"))
            case events.ContextCompacted(_, tokens_before, tokens_after):
                note = f"Context compacted from {tokens_before:,} to about {tokens_after:,} tokens."
                self._final_lines.append(Text(note, "blue"))

    def render_frame(self) -> tuple[list[Text], list[Text]]:
        """Return the lines finalized since the previous frame, and the live lines, which always fit on the screen."""
        live_lines = []
        if self.is_live and self._text:
            *full_lines, last = wrap_line("".join(self._text), self._console.width - len(_INDENT))
            self._final_lines += [Text(_INDENT + line, self._text_style) for line in full_lines]
            self._text = [last]
            live_lines.append(Text(_INDENT + last, self._text_style))
        if self.is_live and (remaining_seconds := self._delay_end_time - self._get_elapsed_seconds()) > 0:
            countdown = Text(f"Next request in {remaining_seconds:.1f}s", "dim")
            countdown.truncate(self._console.width, overflow="ellipsis")
            live_lines.append(countdown)
        if self.is_live:
            max_rows = max(self._console.height - 4, 1)
            visible = set(heapq.nsmallest(max_rows, self._rows.values(), key=lambda row: _RANKS[row.state]))
            live_lines += [self._render_row(row) for row in self._rows.values() if row in visible]
            if hidden_count := len(self._rows) - len(visible):
                live_lines.append(Text(f"+{hidden_count} more", "dim"))
        final_lines, self._final_lines = self._final_lines, []
        return final_lines, live_lines

    def close(self, outcome: str, usage: Usage | None) -> None:
        """Finalize every open line, and add the timeline and summary."""
        self._delay_end_time = 0.0
        if self._reply_start_time is not None:
            self._end_reply(is_dropped=True)
        for call_id, row in list(self._rows.items()):
            if row.state == "running":
                row.state, row.note = "stopped", "outcome unknown"
            self._finalize_row(call_id)
        if self._calls:
            ascii_only = self._console.options.ascii_only or not self.is_live
            bars = render_timeline(
                self._replies, self._calls, self._get_elapsed_seconds(), self._console.width, ascii_only=ascii_only
            )
            self._final_lines += [Text(), *bars]
        summary = Text(f"{outcome} after {self._get_elapsed_seconds():.1f}s", "bold")
        self._final_lines += [Text(), Text.assemble(summary, (f": {_format_usage(usage)}" if usage else "", "dim"))]

    def _append_text(self, text: str, style: str) -> None:
        if style != self._text_style:
            self._end_text()
            self._text_style = style
        escaped_text = escape_text(text.replace("\t", "    ").replace("\r", ""), PROSE_CHARACTERS)
        *complete_lines, remainder = escaped_text.split("\n")
        for piece in complete_lines:
            self._text.append(piece)
            self._end_text()
        if remainder:
            self._text.append(remainder)

    def _end_text(self) -> None:
        if self._text:
            line, self._text = "".join(self._text), []
            pieces = wrap_line(line, self._console.width - len(_INDENT)) if self.is_live else [line]
            self._final_lines += [Text(_INDENT + piece, self._text_style) for piece in pieces]

    def _accept_calls(self, reply: events.ReplyFinished) -> None:
        self._end_text()
        for block in reply.content:
            if block["type"].endswith("tool_use"):
                row = self._get_row(block["id"], block["name"])
                row.is_accepted = True
                row.set_input(block.get("input") or {})
                if block["type"] != "tool_use":
                    row.state = "server"
                if row.state in ("done", "failed", "server"):
                    self._finalize_row(block["id"])

    def _end_reply(self, *, is_dropped: bool) -> None:
        self._end_text()
        if self._reply_start_time is not None:
            self._replies.append(Span("model", self._reply_start_time, self._get_elapsed_seconds(), "cyan", is_dropped))
            self._reply_start_time = None
        for call_id, row in list(self._rows.items()):
            if not row.is_accepted:
                row.state, row.note = "dropped", ""
                self._finalize_row(call_id)

    def _get_row(self, call_id: str, name: str) -> Row:
        if call_id not in self._rows:
            self._rows[call_id] = Row(name)
        return self._rows[call_id]

    def _finalize_row(self, call_id: str) -> None:
        row = self._rows.pop(call_id)
        self._final_lines.append(self._render_row(row))
        if row.start_time is not None:
            end_time = row.end_time or self._get_elapsed_seconds()
            self._calls.append(Span(row.name, row.start_time, end_time, STYLES[row.state], row.state == "dropped"))

    def _render_row(self, row: Row) -> Text:
        return row.render_line(self._get_elapsed_seconds(), self._console.width if self.is_live else None)

    def _get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time


def _format_usage(usage: Usage) -> str:
    prompt_tokens = usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens
    cached = f" ({usage.cache_read_input_tokens:,} cached)" if usage.cache_read_input_tokens else ""
    counts = [f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in ((usage.requests, "request"), (usage.tool_calls, "call"))]
    return f"{', '.join(counts)}, {prompt_tokens:,} tokens in{cached}, {usage.output_tokens:,} out"
