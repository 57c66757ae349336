"""Assemble a reply from its stream events."""

import math
from collections.abc import Callable, Iterable, Mapping

from .._json import Json, dump_json
from .._state.reduction import BYTES_PER_TOKEN
from .._usage import TOKEN_COUNTERS, Usage, get_count, get_iterations
from ..events import Event
from .blocks import StreamedBlock
from .preview import PartialValidator
from .reply_emitter import ReplyEmitter
from .sse import MAX_REPLY_SIZE, BrokenStreamError, ReplyTooLargeError

MAX_BLOCKS = 10_000

_INPUT_COUNTERS = tuple(name for name in TOKEN_COUNTERS if name != "output_tokens")
_MODEL_SPECIFIC_BLOCK_TYPES = ("thinking", "redacted_thinking", "connector_text", "tool_use")


class StreamedAPIError(Exception):
    """The stream carried an `error` event, which is `args[0]`."""


class Assembler:
    """Holds the state of one response."""

    def __init__(
        self,
        emit: Callable[[Event], None] | None,
        input_validators: Mapping[str, PartialValidator],
        on_call_complete: Callable[[StreamedBlock], None] | None,
        *,
        model: str = "",
        output_validator: PartialValidator | None = None,
        uses_resumption: bool = False,
    ) -> None:
        """
        Args:
            emit: Receives the reply's events. With None, no event or preview is built.
            input_validators: By tool name, for the typed parts of previews.
            on_call_complete: Receives each call, in order, once its block has closed and a later block has started.
            model: The requested model.
            output_validator: Enables `OutputDelta`.
            uses_resumption: Whether the request enabled resumption, under which a fallback model restarts the text.
        """
        self._emitter = None if emit is None else ReplyEmitter(emit, input_validators, output_validator)
        self._on_call_complete = on_call_complete
        self._requested_model = model
        self._uses_resumption = uses_resumption
        self._received_blocks: list[StreamedBlock] = []
        self._blocks: list[StreamedBlock] = []  # Without those that were incomplete or invalidated by a fallback.
        self._open_blocks: dict[int, StreamedBlock] = {}  # By the index on the wire.
        self._reported_block_count = 0
        self._size = 0
        self._is_started = False
        self._has_final_usage = False
        self._has_ambiguous_call = False
        self._refusal_categories: list[str | None] = []
        self.message_id = ""
        self.model = model
        """The model that serves the reply, or the requested one until the response names it."""
        self.raw_usage: Json = {}
        self.stop_reason: str | None = None
        self.stop_details: Json | None = None
        self.container_id: str | None = None
        self.is_ended = False

    @property
    def context_tokens(self) -> int:
        """The size of the context after this reply, or 0 if the response reported no usage."""
        samples = [i for i in get_iterations(self.raw_usage) if i.get("type") in ("message", "fallback_message")]
        return sum(get_count(samples[-1] if samples else self.raw_usage, name) for name in TOKEN_COUNTERS)

    def feed(self, batch: Iterable[Json]) -> None:
        """Apply stream events. Raise `StreamedAPIError`, `BrokenStreamError` or `ReplyTooLargeError`."""
        event_type = None
        try:
            for event in batch:
                if (event_type := event.get("type")) == "content_block_delta":
                    block, delta = self._open_blocks[event["index"]], event["delta"]
                    if delta["type"] == block.delta_type and type(fragment := delta.get(block.delta_key)) is str:
                        self._add_fragment(block, fragment)
                    else:
                        self._add_other_delta(block, delta)
                elif event_type == "content_block_start":
                    self._start_block(event["index"], event["content_block"])
                elif event_type == "content_block_stop":
                    self._uses_resumption |= event.get("incomplete") is not None  # Only resumption sets the field.
                    self._close_block(event["index"], is_incomplete=bool(event.get("incomplete")))
                elif event_type == "message_start":
                    self._start_message(event["message"])
                elif event_type == "message_delta":
                    self._update_message(event.get("delta") or {}, event.get("usage") or {})
                elif event_type == "message_stop":
                    self.is_ended = True
                elif event_type == "error" or (event_type is None and "error" in event):
                    if self.is_ended and self.stop_reason is not None:
                        return  # The reply is complete, and a retry would be billed again.
                    raise StreamedAPIError(event)
        except (KeyError, TypeError, AttributeError) as error:
            raise BrokenStreamError(f"a {event_type} event is malformed or out of order") from error
        if self._size > MAX_REPLY_SIZE:
            raise ReplyTooLargeError(f"it is larger than {MAX_REPLY_SIZE:,} characters")

    def feed_message(self, message: object) -> None:
        """Apply the parsed body of a non-streaming response. Raise as `feed` does."""
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            self.feed([{"type": "message_start", "message": message}, {"type": "message_stop"}])
        elif isinstance(message, dict) and message.get("error"):
            raise StreamedAPIError(message)
        else:
            raise BrokenStreamError("the JSON body is not a message with a content array")

    def finish(self) -> list[StreamedBlock]:
        """Return the blocks that belong in the history."""
        while self._open_blocks:
            self._open_blocks.popitem()[1].join_fragments()
        calls = [block for block in self._blocks if block.type == "tool_use"]
        if len({call.json["id"] for call in calls}) < len(calls):
            raise BrokenStreamError("two tool_use blocks have the same id")
        if self._has_ambiguous_call and any(call.json_error for call in calls):
            raise BrokenStreamError("tool_use blocks that share an index have interleaved input")
        return self._blocks

    def get_usage(self) -> Usage:
        """Return the usage so far. Until the final count arrives, output tokens are estimated from the content."""
        if not self._is_started:
            return Usage(requests=1)
        raw_usage = self.raw_usage
        if not self._has_final_usage:
            byte_count = sum(len("".join(block.fragments).encode()) for block in self._received_blocks)
            estimate = math.ceil(byte_count / BYTES_PER_TOKEN)
            raw_usage = raw_usage | {"output_tokens": max(get_count(raw_usage, "output_tokens"), estimate)}
        # Without iterations, the counters describe only the last model.
        categories = self._refusal_categories if get_iterations(raw_usage) else []
        if self.stop_reason == "refusal":
            categories = [*categories, _get_category(self.stop_details)]
        return Usage.from_response(
            raw_usage, self.model, requested_model=self._requested_model, refusal_categories=categories
        )

    def _start_message(self, message: Json) -> None:
        if self._received_blocks:
            raise BrokenStreamError("a second message_start arrived after the first content block")
        self.message_id, self.model = str(message.get("id") or ""), str(message.get("model") or self.model)
        self._mark_started()
        # A non-streaming response, or a continuation from code execution, arrives whole.
        for wire_index, json in enumerate(message.get("content") or ()):
            self._start_block(wire_index, json)
            self._close_block(wire_index)
        self._update_message(message, message.get("usage") or {})

    def _mark_started(self) -> None:
        if not self._is_started and self._emitter is not None:
            self._emitter.start_reply(self.message_id, self.model)
        self._is_started = True

    def _update_message(self, fields: Json, usage: Json) -> None:
        self._mark_started()
        self.stop_reason = str(fields["stop_reason"]) if fields.get("stop_reason") else self.stop_reason
        self.stop_details = fields.get("stop_details") or self.stop_details
        self.container_id = (fields.get("container") or {}).get("id") or self.container_id
        counters = {name: value for name, value in usage.items() if value is not None}  # They are cumulative.
        if not get_iterations(usage) and not any(get_count(usage, name) for name in _INPUT_COUNTERS):
            # Every request has input, so these zeros are a gateway's placeholders.
            counters |= {name: self.raw_usage[name] for name in _INPUT_COUNTERS if name in self.raw_usage}
        self.raw_usage |= counters
        self._has_final_usage |= self.stop_reason is not None and usage.get("output_tokens") is not None
        for iteration in get_iterations(usage):
            if iteration.get("type") == "fallback_message":
                self.model = str(iteration.get("model") or self.model)
        if self.stop_reason == "end_turn" and self._emitter is not None:
            self._emitter.end_output()

    def _start_block(self, wire_index: int, json: Json) -> None:
        if len(self._received_blocks) >= MAX_BLOCKS:
            raise ReplyTooLargeError(f"it has more than {MAX_BLOCKS:,} blocks")
        self._size += len(dump_json(json))
        self._mark_started()  # Some gateways omit message_start.
        if (previous := self._open_blocks.get(wire_index)) is not None:
            if previous.type == "tool_use" and not previous.fragments and not previous.json.get("input"):
                # Either the call has no arguments, or they will arrive in the next block and make that one invalid.
                self._has_ambiguous_call, self._on_call_complete = True, None
            self._close_block(wire_index)
        block = StreamedBlock(json, len(self._received_blocks))
        if block.type == "fallback":
            self._apply_fallback(json)
        self._open_blocks[wire_index] = block
        self._blocks.append(block)
        self._received_blocks.append(block)
        if self._emitter is not None:
            self._emitter.start_block(block)
        if block.type in ("text", "thinking"):
            initial_text, json[block.type] = json.get(block.type) or "", ""
            self._add_fragment(block, "" + initial_text)  # Raises TypeError unless it is a string.
        if block.type == "text" and self._emitter is not None:
            for citation in json.get("citations") or ():
                self._emitter.add_citation(block, citation)
        self._report_complete_calls()

    def _add_fragment(self, block: StreamedBlock, fragment: str) -> None:
        self._size += len(fragment) or 1
        if fragment:
            block.fragments.append(fragment)
            if (on_fragment := block.on_fragment) is not None:
                on_fragment(fragment)

    def _add_other_delta(self, block: StreamedBlock, delta: Json) -> None:
        self._size += len(dump_json(delta))
        block.apply_other_delta(delta)
        if self._emitter is not None and (block.type, delta["type"]) == ("text", "citations_delta"):
            self._emitter.add_citation(block, delta["citation"])

    def _close_block(self, wire_index: int, *, is_incomplete: bool = False) -> None:
        if (block := self._open_blocks.pop(wire_index, None)) is None:
            return
        if is_incomplete:
            self._on_call_complete = None
            self._blocks = [other for other in self._blocks if other is not block]
            return
        block.is_closed = True
        block.join_fragments()
        if self._emitter is not None:
            self._emitter.close_block(block)
        self._report_complete_calls()

    def _apply_fallback(self, json: Json) -> None:
        """Remove the blocks of the model that declined which cannot be sent back, or which the next model repeats."""
        self._on_call_complete = None
        self._refusal_categories.append(_get_category(json.get("trigger")))
        self.model = str((json.get("to") or {}).get("model") or self.model)
        answered_ids = {block.json.get("tool_use_id") for block in self._blocks}
        self._blocks = [
            block
            for block in self._blocks
            if block.type not in _MODEL_SPECIFIC_BLOCK_TYPES
            and not (block.type.endswith("_tool_use") and block.json.get("id") not in answered_ids)
            and not (block.type == "text" and self._uses_resumption)
        ]
        if self._uses_resumption and self._received_blocks and self._emitter is not None:
            self._emitter.restart_reply(self.message_id, self.model, self._blocks)

    def _report_complete_calls(self) -> None:
        # A truncated block may be closed like any other, so only a later block proves that it is complete.
        while self._on_call_complete and self._reported_block_count < len(self._blocks) - 1:
            if not (block := self._blocks[self._reported_block_count]).is_closed:
                return
            self._reported_block_count += 1
            if block.type == "tool_use":
                self._on_call_complete(block)


def _get_category(refusal: object) -> str | None:
    return refusal.get("category") if isinstance(refusal, dict) else None
