"""Hold requests that share a cold prompt prefix until one of them has written it to the cache.

A cache entry is readable only once the response that writes it has begun, so concurrent cold requests would each pay
for the write. Only hashes of prefixes are stored.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pydantic_core

from .._json import Json
from .._state.reduction import BYTES_PER_TOKEN
from .breakpoints import is_long_lived
from .cross_loop import SharedClock, Signal

_MAX_HOLD_SECONDS = 5.0
_MIN_HOLD_SECONDS = 0.001  # A shorter timer can round to zero and spin on a virtual clock.
_MIN_PREFIX_TOKENS = 1024  # The API's minimum is 512 to 4,096 by model. Below this, a hold saves little or nothing.
_MAX_PREFIX_COUNT = 1024


class CacheablePrefix(NamedTuple):
    key: int
    ttl_seconds: float
    block_count: int
    """Its length in `list_prompt_blocks`."""


def list_prompt_blocks(body: Json, messages: list[Json]) -> list[Json]:
    """Return the tools, the system blocks and the blocks of `messages`, in the cache's order."""
    blocks: list[Json] = []
    for content in (body.get("tools"), body.get("system"), *(message["content"] for message in messages)):
        blocks += [{"type": "text", "text": content}] if isinstance(content, str) else content or ()
    return blocks


def find_prefixes(body: Json, *, is_first_request: bool) -> list[CacheablePrefix]:
    """Return the cacheable prefixes that other runs can share, shortest first. Later messages are a run's own."""
    blocks = list_prompt_blocks(body, body["messages"] if is_first_request else [])
    breakpoints: dict[int, Any] = {
        index: block["cache_control"] for index, block in enumerate(blocks, 1) if block.get("cache_control")
    }
    if is_first_request and body.get("cache_control"):
        breakpoints.setdefault(len(blocks), body["cache_control"])
    prefixes: list[CacheablePrefix] = []
    key = byte_count = start = 0
    for end, control in breakpoints.items():
        encoded = pydantic_core.to_json(blocks[start:end])
        key, byte_count, start = hash((key, encoded)), byte_count + len(encoded), end
        if byte_count >= _MIN_PREFIX_TOKENS * BYTES_PER_TOKEN:
            prefixes.append(CacheablePrefix(key, 3600 if is_long_lived(control) else 300, end))
    return prefixes


@dataclass(slots=True)
class _PrefixState:
    expiry_time: float = -math.inf
    writer: object | None = None
    hold_deadline: float = -math.inf
    signals: set[Signal] = field(default_factory=set)

    def end_hold(self) -> None:
        self.writer, self.hold_deadline = None, -math.inf
        while self.signals:
            self.signals.pop().set()


class CacheWarmer:
    """The prefixes of one endpoint and model. `request` is any object that identifies the caller's request."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._clock = SharedClock()
        self._states: OrderedDict[int, _PrefixState] = OrderedDict()

    async def wait_for_prefixes(
        self, request: object, prefixes: list[CacheablePrefix], on_delay: Callable[[float], None] | None
    ) -> int:
        """Wait while another request writes one of `prefixes`. Return the block count of the longest warm one.

        The caller must call `release_prefixes` afterwards, even if this raises.
        """
        deadline, warm_block_count = math.inf, 0
        for prefix in prefixes:
            with self._lock:
                now, state = self._clock.get_time(), self._get_state(prefix.key)
                if state.expiry_time > now:
                    warm_block_count = prefix.block_count
                    continue
                if state.hold_deadline <= now:
                    state.writer, state.hold_deadline = request, now + _MAX_HOLD_SECONDS
                    continue
                is_first_hold, deadline = deadline == math.inf, min(deadline, now + _MAX_HOLD_SECONDS)
                timeout_seconds = max(min(deadline, state.hold_deadline) - now, _MIN_HOLD_SECONDS)
                state.signals.add(signal := Signal())
            try:
                if on_delay and is_first_hold:
                    on_delay(timeout_seconds)
                await signal.wait(timeout_seconds)
            finally:
                with self._lock:
                    state.signals.discard(signal)
            if state.expiry_time <= now:  # The writer failed or timed out, which ends the hold for every prefix.
                break
            warm_block_count = prefix.block_count
        return warm_block_count

    def record_response(self, prefixes: list[CacheablePrefix]) -> None:
        """A response has begun, so its request has written or refreshed each of `prefixes`."""
        with self._lock:
            now = self._clock.get_time()
            for prefix in prefixes:
                state = self._get_state(prefix.key)
                state.expiry_time = now + prefix.ttl_seconds
                state.end_hold()

    def release_prefixes(self, request: object, prefixes: list[CacheablePrefix]) -> None:
        """End the holds that wait for `request`."""
        with self._lock:
            for prefix in prefixes:
                if (state := self._states.get(prefix.key)) and state.writer is request:
                    state.end_hold()

    def _get_state(self, key: int) -> _PrefixState:
        if key in self._states:
            self._states.move_to_end(key)
        else:
            self._states[key] = _PrefixState()
            if len(self._states) > _MAX_PREFIX_COUNT:
                self._states.popitem(last=False)[1].end_hold()
        return self._states[key]
