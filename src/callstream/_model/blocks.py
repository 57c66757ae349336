"""One content block of a streaming reply, and the deltas that it accepts."""

from collections.abc import Callable

from .._json import Json, dump_json, parse_json
from .sse import BrokenStreamError

MAX_INPUT_CHARS = 8_000_000
"""For one call. The longest reply of any model is about a tenth of this."""

_KNOWN_DELTA_TYPES = (
    *("text_delta", "thinking_delta", "input_json_delta"),
    *("citations_delta", "signature_delta", "compaction_delta"),
)
_KNOWN_BLOCK_TYPES = ("text", "thinking", "redacted_thinking", "compaction", "fallback", "container_upload")


class StreamedBlock:
    """The block's type selects the one delta type that is appended to `fragments`, so no other can alter them."""

    def __init__(self, json: Json, index: int) -> None:
        self.json = json
        self.type: str = json["type"]
        self.index = index
        """The position in the reply. Unlike the index on the wire, it is never reused."""
        self.is_closed = False
        self.json_error: str | None = None
        """Why the call's input is unusable. The input is then an empty object."""
        self.fragments: list[str] = []
        self.on_fragment: Callable[[str], None] | None = None
        self.delta_type = self.delta_key = ""
        self._has_ignored_delta = False
        if self.type.endswith("tool_use"):
            self.delta_type, self.delta_key = "input_json_delta", "partial_json"
        elif self.type in ("text", "thinking"):
            self.delta_type, self.delta_key = f"{self.type}_delta", self.type
        if self.type == "tool_use" and not (type(json.get("id")) is type(json.get("name")) is str):
            raise BrokenStreamError(f"tool_use block {index} has no string id and name")

    def apply_other_delta(self, delta: Json) -> None:
        """Apply a delta that is not a fragment of the block. Raise `BrokenStreamError` if content would be lost."""
        delta_type: str = delta["type"]
        fields = {key: value for key, value in delta.items() if key != "type"}
        key = "partial_json" if delta_type == "input_json_delta" else delta_type.removesuffix("_delta")
        is_unknown_block = not (self.type in _KNOWN_BLOCK_TYPES or self.type.endswith(("tool_use", "_tool_result")))
        if (self.type, key) == ("text", "citations"):
            self.json["citations"] = self.json.get("citations") or []
            self.json["citations"].append(delta["citation"])
        elif (self.type, key) == ("compaction", "compaction"):
            self.json |= fields
        elif key == "signature" and (self.type == "thinking" or is_unknown_block):
            self.json["signature"] = delta["signature"]
        elif is_unknown_block and not self.delta_type and type(delta.get(key)) is str:
            # A newer block type whose deltas follow the naming convention.
            self.delta_type, self.delta_key = delta_type, key
            self.fragments.append(delta[key])
        elif any(value not in ("", None) for value in fields.values()):
            # Misplaced thinking can be dropped. Misplaced input or text means that a call or the answer is incomplete.
            is_input_or_text = "partial_json" in fields or delta_type in ("input_json_delta", "text_delta")
            is_input_or_text |= self.type == "text" and "text" in fields
            if is_input_or_text or (self.type == "tool_use" and delta_type in _KNOWN_DELTA_TYPES):
                raise BrokenStreamError(f"{self.type} block {self.index} received an invalid {delta_type}")
            self._has_ignored_delta = True

    def join_fragments(self) -> None:
        """Write the fragments into `json`. Call it once, when the block or the reply ends."""
        text = "".join(self.fragments)
        if self.delta_key != "partial_json":
            if self.delta_key:
                self.json[self.delta_key] = (self.json.get(self.delta_key) or "") + text
        elif text or self.type == "tool_use":
            try:
                self.json["input"] = self._parse_input(text)
            except ValueError as error:
                self.json["input"], self.json_error = {}, str(error)

    def _parse_input(self, text: str) -> Json:
        if not self.is_closed:
            raise ValueError("its block was never closed")
        if len(text) > MAX_INPUT_CHARS:
            raise ValueError(f"it is longer than {MAX_INPUT_CHARS:,} characters")
        if not text and self._has_ignored_delta and not self.json.get("input"):
            raise ValueError("its block has only deltas of an unknown type")
        # Without fragments the input is in the start event, where some servers omit it.
        value = parse_json(text or dump_json(self.json.get("input") or {}))
        if type(value) is not dict:
            raise ValueError("it is not an object")
        return value
