"""Emit the events of a reply as its blocks stream."""

import re
from collections.abc import Callable, Iterable, Mapping

from .. import events
from .._json import Json, copy_json
from .._state.history import is_server_error
from .blocks import StreamedBlock
from .preview import PartialValidator, Preview

# The JSON starts at the beginning of the text, or after a line's opening code fence.
_search_json_start = re.compile(
    r"(?:\A|^[ \t]*+(?:`{3,}+|~{3,}+)[ \t]*+(?:[a-zA-Z]++5?+)?+)\s*+(?=[-{\[\"0-9tfn])", re.MULTILINE
).search
_MAX_PREFIX_LENGTH = 64


class ReplyEmitter:
    """Events carry copies, so that a consumer cannot change the history."""

    def __init__(
        self,
        emit: Callable[[events.Event], None],
        input_validators: Mapping[str, PartialValidator],
        output_validator: PartialValidator | None,
    ) -> None:
        self._emit = emit
        self._input_validators = input_validators
        self._output_validator = output_validator
        self._output: _OutputEmitter | None = None

    def start_reply(self, message_id: str, model: str) -> None:
        self._emit(events.ReplyStarted(message_id, model))

    def restart_reply(self, message_id: str, model: str, retained_blocks: Iterable[StreamedBlock]) -> None:
        """Withdraw what was shown, because a fallback model writes the text again."""
        self._output = None
        self._emit(events.ReplyDiscarded("fallback", retrying=True))
        self.start_reply(message_id, model)
        for block in retained_blocks:
            self.close_block(block)

    def start_block(self, block: StreamedBlock) -> None:
        emit, index = self._emit, block.index
        if block.type not in ("text", "fallback"):
            self._output = None  # The typed answer is the text after the last block of another type.
        if block.type == "text":
            if self._output is None and self._output_validator is not None:
                self._output = _OutputEmitter(emit, self._output_validator)
            output = self._output

            def emit_text(text: str) -> None:
                emit(events.TextDelta(text, index))
                if output is not None:
                    output.add_text(text, index)

            block.on_fragment = emit_text
        elif block.type == "thinking":
            block.on_fragment = lambda text: emit(events.ThinkingDelta(text, index))
        elif block.type == "tool_use":
            call_id, name, fragments = block.json["id"], block.json["name"], block.fragments
            preview = Preview(fragments, self._input_validators.get(name), requires_object=True)
            block.on_fragment = lambda fragment: emit(
                events.ToolInputDelta(call_id, name, fragment, preview, len(fragments) - 1, index)
            )

    def add_citation(self, block: StreamedBlock, citation: Json) -> None:
        self._emit(events.CitationDelta(copy_json(citation), block.index))

    def close_block(self, block: StreamedBlock) -> None:
        json = block.json
        if block.type.endswith("_tool_use") and block.json_error is None:
            call_input = copy_json(json.get("input") or {})
            self._emit(events.ServerToolStarted(json.get("id", ""), json.get("name", ""), call_input, block.index))
        elif block.type.endswith("_tool_result"):
            call_id, content = json.get("tool_use_id", ""), copy_json(json.get("content"))
            self._emit(events.ServerToolFinished(call_id, block.type, content, is_server_error(json), block.index))

    def end_output(self) -> None:
        if self._output is not None:
            self._output.end_number()
            self._output = None


class _OutputEmitter:
    """Emits an `OutputDelta` for each piece of text from the start of the JSON on, and none for prose."""

    def __init__(self, emit: Callable[[events.Event], None], validator: PartialValidator) -> None:
        self._emit = emit
        self._fragments: list[str] = []
        self._preview = Preview(self._fragments, validator, requires_object=False)
        self._prefix = ""  # The end of the text before the JSON.
        self._index = 0

    def add_text(self, text: str, index: int) -> None:
        self._index = index
        if self._fragments or (text := self._skip_prefix(text)):
            self._fragments.append(text)
            self._emit(events.OutputDelta(text, self._preview, len(self._fragments) - 1, index))

    def end_number(self) -> None:
        """A number at the root has no closing character, so only the end of the answer finishes it."""
        if self._fragments and self._fragments[0][0] in "-0123456789" and self._fragments[-1][-1].isdigit():
            self._fragments.append(" ")
            self._emit(events.OutputDelta("", self._preview, len(self._fragments) - 1, self._index))

    def _skip_prefix(self, text: str) -> str:
        """Return the part of `text` from the start of the JSON on, which is empty if the JSON has not started."""
        text = self._prefix + text
        if match := _search_json_start(text):
            return text[match.end() :]
        # The period keeps the truncated prefix from matching as the start of the text or of a line.
        self._prefix = text if len(text) <= _MAX_PREFIX_LENGTH else "." + text[-_MAX_PREFIX_LENGTH:]
        return ""
