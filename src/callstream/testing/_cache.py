"""The prompt cache's documented billing rules."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from .._json import Json
from ._prompt import PromptBlock, encode_block, iter_nested_blocks

_LOOKBACK_BLOCKS = 20
_SHORT_TTL_SECONDS = 300
_LONG_TTL_SECONDS = 3600
_MESSAGE_SETTINGS = ("tool_choice", "thinking", "output_config")  # A change invalidates the cached messages.


@dataclass
class InputUsage:
    uncached_tokens: int
    read_tokens: int = 0
    short_write_tokens: int = 0
    long_write_tokens: int = 0
    ttl_by_key: dict[int, int] = field(default_factory=dict)
    """The entries that the request writes or refreshes."""

    @property
    def write_tokens(self) -> int:
        return self.short_write_tokens + self.long_write_tokens

    @property
    def billed_tokens(self) -> float:
        return (
            self.uncached_tokens + self.read_tokens / 10 + 1.25 * self.short_write_tokens + 2 * self.long_write_tokens
        )

    def to_json(self) -> Json:
        usage: Json = {"input_tokens": self.uncached_tokens}
        if self.ttl_by_key:
            usage["cache_read_input_tokens"] = self.read_tokens
            usage["cache_creation_input_tokens"] = self.write_tokens
            usage["cache_creation"] = {
                "ephemeral_5m_input_tokens": self.short_write_tokens,
                "ephemeral_1h_input_tokens": self.long_write_tokens,
            }
        return usage


class _Entry(NamedTuple):
    readable_time: float
    expiry_time: float
    ttl_seconds: int


class PromptCache:
    def __init__(self, min_tokens: int) -> None:
        self._min_tokens = min_tokens
        self._entries: dict[int, _Entry] = {}
        self._next_sweep_time = 0.0

    def compute_usage(
        self, request: Json, prompt: list[PromptBlock], token_counts: list[int], now: float
    ) -> InputUsage:
        """Changes nothing, because the request may still be rejected."""
        settings = json.dumps([request.get(name) for name in _MESSAGE_SETTINGS], sort_keys=True)
        keys, prefix_tokens = [hash(request.get("model"))], [0]  # Both are indexed by the prefix's block count.
        controls: dict[int, Json] = {}
        for block_count, ((role, _, block), token_count) in enumerate(zip(prompt, token_counts, strict=True), 1):
            is_message = role not in ("tools", "instructions")
            keys.append(hash((keys[-1], role, encode_block(block), is_message and settings)))
            prefix_tokens.append(prefix_tokens[-1] + token_count)
            for part in iter_nested_blocks(block):
                if part.get("cache_control"):
                    controls[block_count] = part["cache_control"]
        if request.get("cache_control"):
            controls.setdefault(len(prompt), request["cache_control"])
        breakpoints = {
            end: _LONG_TTL_SECONDS if control.get("ttl") == "1h" else _SHORT_TTL_SECONDS
            for end, control in controls.items()
            if prefix_tokens[end] >= self._min_tokens
        }
        candidates = (index for end in breakpoints for index in range(max(1, end - _LOOKBACK_BLOCKS + 1), end + 1))
        read_end = max((index for index in candidates if self._is_readable(keys[index], now)), default=0)
        long_end = max([read_end, *(end for end, ttl in breakpoints.items() if ttl == _LONG_TTL_SECONDS)])
        write_end = max(breakpoints, default=0)
        ttl_by_key = {keys[read_end]: self._entries[keys[read_end]].ttl_seconds} if read_end else {}
        return InputUsage(
            uncached_tokens=prefix_tokens[-1] - prefix_tokens[write_end],
            read_tokens=prefix_tokens[read_end],
            short_write_tokens=prefix_tokens[write_end] - prefix_tokens[long_end],
            long_write_tokens=prefix_tokens[long_end] - prefix_tokens[read_end],
            ttl_by_key={keys[end]: ttl for end, ttl in breakpoints.items()} | ttl_by_key,
        )

    def write_entries(self, usage: InputUsage, now: float, response_time: float) -> None:
        """A new entry is readable from `response_time`, when the response that writes it begins."""
        if now >= self._next_sweep_time:
            self._entries = {key: entry for key, entry in self._entries.items() if entry.expiry_time > now}
            self._next_sweep_time = now + _SHORT_TTL_SECONDS
        for key, ttl_seconds in usage.ttl_by_key.items():
            entry = self._entries.get(key)
            readable_time = entry.readable_time if entry and entry.expiry_time > now else response_time
            self._entries[key] = _Entry(readable_time, response_time + ttl_seconds, ttl_seconds)

    def _is_readable(self, key: int, now: float) -> bool:
        entry = self._entries.get(key)
        # The tolerance absorbs rounding between a virtual clock's timer and `readable_time`.
        return entry is not None and entry.readable_time - 1e-6 <= now < entry.expiry_time
