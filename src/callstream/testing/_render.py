"""Convert a scripted reply to stream events, truncated at `max_tokens` or the context window as the API would."""

import json
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .._json import Json
from ._script import Call, Fault, Part, Pause, Reply, Thinking

StreamItem = Json | Pause | Fault


@dataclass(frozen=True)
class RenderOptions:
    fragment_chars: int
    chars_per_token: int
    close_cut_blocks: bool


@dataclass(frozen=True)
class RequestContext:
    """What the API derived from the request's prompt."""

    input_usage: Json
    remaining_window_tokens: int | None
    signature_suffix: str


@dataclass(frozen=True)
class Position:
    """Where a reply was truncated."""

    part_index: int = 0
    char_offset: int = 0


class RenderedReply:
    def __init__(
        self, reply: Reply, request: Json, context: RequestContext, options: RenderOptions, start: Position
    ) -> None:
        self._options = options
        self._signature_suffix = context.signature_suffix
        self._is_resumable = (request.get("resumption") or {}).get("type") == "enabled"
        max_tokens, truncation_reason = request["max_tokens"], "max_tokens"
        if context.remaining_window_tokens is not None and context.remaining_window_tokens < max_tokens:
            max_tokens, truncation_reason = context.remaining_window_tokens, "model_context_window_exceeded"
            self._is_resumable = False
        self._remaining_chars: int = max_tokens * options.chars_per_token
        self.truncation: Position | None = None
        self.resumption_token = uuid.uuid4().hex

        blocks = list(self._render_blocks(reply, start))
        self.output_tokens = max_tokens - self._remaining_chars // options.chars_per_token
        usage = {**context.input_usage, "output_tokens": 1}
        message: Json = {"id": f"msg_{uuid.uuid4().hex[:24]}", "type": "message", "role": "assistant", "content": []}
        message |= {"model": request.get("model", ""), "stop_reason": None, "stop_sequence": None, "usage": usage}
        delta = {
            "stop_reason": truncation_reason if self.truncation else reply.stop,
            "stop_sequence": None,
            **reply.delta,
        }
        if self.truncation and self._is_resumable:
            delta["stop_details"] = {
                "type": "max_tokens",
                "resumption": {"type": "available", "token": self.resumption_token},
            }
        self.items: list[StreamItem] = [
            {"type": "message_start", "message": message},
            *blocks,
            {"type": "message_delta", "delta": delta, "usage": {"output_tokens": self.output_tokens, **reply.usage}},
            {"type": "message_stop"},
        ]
        for part in reply.parts:
            if isinstance(part, Fault) and part.after is not None:
                self.items.insert(part.after, part)

    def _render_blocks(self, reply: Reply, start: Position) -> Iterator[StreamItem]:
        index = 0
        for part_index, part in enumerate(reply.parts[start.part_index :], start.part_index):
            if isinstance(part, Pause | Fault):
                yield from [part] if isinstance(part, Pause) or part.after is None else []
                continue
            block, delta_type, key, text = _split_part(part)
            replayed = start.char_offset if part_index == start.part_index else 0
            end = min(len(text), replayed + self._remaining_chars)
            self._remaining_chars -= end - replayed
            yield {"type": "content_block_start", "index": index, "content_block": block}
            for low, high, flags in ((0, replayed, {"replayed": True}), (replayed, end, {})):
                for offset in range(low, high, self._options.fragment_chars):
                    delta = {"type": delta_type, key: text[offset : min(offset + self._options.fragment_chars, high)]}
                    yield {"type": "content_block_delta", "index": index, "delta": delta, **flags}
            stop = {"type": "content_block_stop", "index": index}
            if end < len(text):
                self.truncation = Position(part_index, end)
                if self._is_resumable or self._options.close_cut_blocks:
                    yield {**stop, "incomplete": True} if self._is_resumable else stop
                return
            if isinstance(part, Thinking):
                delta = {"type": "signature_delta", "signature": part.signature + self._signature_suffix}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            if not isinstance(part, Call) or part.closed:
                yield stop
            index += 1


def _split_part(part: Part) -> tuple[Json, str, str, str]:
    """Return the block of the start event, and the type, key and concatenated text of its deltas."""
    if isinstance(part, str):
        return {"type": "text", "text": ""}, "text_delta", "text", part
    if isinstance(part, Thinking):
        return {"type": "thinking", "thinking": "", "signature": ""}, "thinking_delta", "thinking", part.text
    if isinstance(part, Call):
        block = {"type": "tool_use", "id": part.id or f"toolu_{uuid.uuid4().hex[:24]}", "name": part.name, "input": {}}
        text = part.input if isinstance(part.input, str) else json.dumps(dict(part.input), ensure_ascii=False)
        return block, "input_json_delta", "partial_json", "" if part.input == {} else text
    if isinstance(part, Mapping):
        return dict(part), "", "", ""
    raise TypeError(f"A reply part must be a str, Call, Thinking, Pause, Fault or mapping, got {type(part).__name__}.")


def encode_event(event: Json) -> bytes:
    return f"event: {event['type']}\ndata: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
