"""Admit one request: wait for its prompt prefix to be cached, then for the rate limiter, and report its outcome."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from .._json import Json
from .._state.reduction import BYTES_PER_TOKEN
from .cache_warming import CacheablePrefix, list_prompt_blocks
from .endpoints import get_endpoint
from .rate_limiter import QueueEntry
from .rate_policy import Throttle

type DelayReason = Literal["rate_limit", "overload", "cache_warming"]

_MEDIA_TOKENS = 1600  # A full-size image. The length of base64 data says little about its tokens.


class Admission:
    """An async context manager around one HTTP attempt, from before it is sent until its stream ends.

    Entering raises `ThrottleTimeoutError` if 429s or 529s block the endpoint for `max_wait_seconds`, or 529s for
    `fallback_wait_seconds`, or at once if the server's retry-after ends later than that. Pacing never raises.
    `on_delay(reason, expected_seconds)` is called in the caller's task, at most once per reason.
    """

    def __init__(
        self,
        client: Any,
        body: Json,
        *,
        is_first_request: bool,
        sdk_options: Json | None = None,
        prefixes: list[CacheablePrefix] | None = None,
        max_wait_seconds: float | None = None,
        fallback_wait_seconds: float | None = None,
        on_delay: Callable[[DelayReason, float], None] | None = None,
    ) -> None:
        endpoint = get_endpoint(client, body, sdk_options or {})
        self._rate_limiter, self._cache_warmer = endpoint.rate_limiter, endpoint.cache_warmer
        self._body = body
        self._on_hold = functools.partial(on_delay, "cache_warming") if on_delay else None
        self._prefixes = prefixes or []
        self._entry = QueueEntry(is_first_request, max_wait_seconds, fallback_wait_seconds, on_delay)
        self._usage: tuple[int, int] | None = None

    @property
    def waited_seconds(self) -> float:
        """How long 429s or 529s blocked this attempt. It excludes pacing and the hold on a cold prefix."""
        return self._entry.waited_seconds

    async def __aenter__(self) -> Self:
        try:
            warm_block_count = await self._cache_warmer.wait_for_prefixes(self, self._prefixes, self._on_hold)
            if self._rate_limiter.needs_input_estimate:
                self._entry.uncached_tokens, self._entry.warm_prefix_tokens = self._estimate_input(warm_block_count)
            await self._rate_limiter.acquire_permit(self._entry)
        except BaseException:
            self._release_request()
            raise
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        self._release_request()

    def record_response(self, headers: Mapping[str, str]) -> None:
        """Call when the headers of a successful response arrive."""
        assert self._entry.permit is not None
        self._rate_limiter.record_response(self._entry.permit, headers)
        if self._prefixes:
            self._cache_warmer.record_response(self._prefixes)

    def record_throttle(
        self, throttle: Throttle, retry_after_seconds: float | None, headers: Mapping[str, str] | None = None
    ) -> None:
        """Call on a transient 429 or 529, or on the equivalent error event."""
        assert self._entry.permit is not None
        self._rate_limiter.record_throttle(self._entry.permit, throttle, retry_after_seconds, headers or {})

    def record_usage(self, *, input_tokens: int, output_tokens: int, cache_tokens: int = 0) -> None:
        """`input_tokens` includes cache writes and excludes cache reads, as the rate limit does.

        `cache_tokens` is the sum of cache reads and writes.
        """
        if cache_tokens or (self._prefixes and input_tokens):
            self._rate_limiter.is_cache_effective = cache_tokens > 0
        self._usage = input_tokens, output_tokens

    def _release_request(self) -> None:
        self._rate_limiter.release_entry(self._entry, self._usage)
        if self._prefixes:
            self._cache_warmer.release_prefixes(self, self._prefixes)

    def _estimate_input(self, warm_block_count: int) -> tuple[float, float]:
        """Return the tokens that are not in the cache, and those of the warm prefix."""
        body, messages = self._body, self._body["messages"]
        if not self._entry.is_first_request and self._rate_limiter.is_cache_effective:
            # If the history is cached, only the previous reply and its results are new.
            new_blocks = list_prompt_blocks({}, messages[-2:])
            if body.get("cache_control") or any(block.get("cache_control") for block in new_blocks):
                return _estimate_tokens(new_blocks), 0
        blocks = list_prompt_blocks(body, messages)
        return _estimate_tokens(blocks[warm_block_count:]), _estimate_tokens(blocks[:warm_block_count])


def _estimate_tokens(blocks: list[Json]) -> float:
    """A rough count. The limiter calibrates it against reported usage."""
    byte_count = 0
    stack: list[Any] = list(blocks)
    while stack:
        value = stack.pop()
        if isinstance(value, str):
            byte_count += len(value) if value.isascii() else len(value.encode(errors="replace"))
        elif isinstance(value, list):
            stack += value
        elif not isinstance(value, dict):
            byte_count += BYTES_PER_TOKEN
        elif value.get("type") == "base64":
            byte_count += _MEDIA_TOKENS * BYTES_PER_TOKEN
        else:
            byte_count += len(value) * BYTES_PER_TOKEN
            stack += value.values()
    return byte_count / BYTES_PER_TOKEN
