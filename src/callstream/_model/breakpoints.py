"""Placement of prompt cache breakpoints. Every function returns a copy: the history is never mutated.

The API allows four breakpoints in a request, and no 1-hour breakpoint after a 5-minute one. The user's breakpoints
have priority, then the last block, then the end of tools and system, then the end of the previous request.
"""

from collections.abc import Sequence
from itertools import chain, compress, count

from .._json import Json
from .._state.history import find_last_turn, is_from_code, to_blocks
from .message_cache import MessageCache, remove_breakpoints

MAX_BREAKPOINTS = 4
DEFAULT_CACHE_CONTROL: Json = {"type": "ephemeral"}
_LOOKBACK_BLOCKS = 20  # A breakpoint finds an earlier request's cache entry only within this many blocks.
_CACHEABLE_TYPES = ("text", "image", "document", "search_result", "tool_use", "tool_result")


def limit_breakpoints(messages: list[Json], max_count: int, cache: MessageCache) -> tuple[list[Json], list[Json]]:
    """Return `messages` with only the last `max_count` of the user's breakpoints, and those breakpoints."""
    by_message = cache.find_breakpoints(messages)
    breakpoints = list(chain.from_iterable(filter(None, by_message)))
    if len(breakpoints) <= max_count:
        return messages, breakpoints
    limited, remaining_count = list(cache.remove_breakpoints(messages)), max_count
    for index in reversed(list(compress(count(), by_message))):
        if remaining_count <= 0:
            break
        keep_count = min(remaining_count, len(by_message[index]))
        limited[index] = remove_breakpoints(messages[index], keep_count)
        remaining_count -= keep_count
    return limited, breakpoints[len(breakpoints) - max_count :]


def choose_lifetime(control: Json, earlier: Sequence[Json], later: Sequence[Json] = ()) -> Json:
    """Return `control` with a lifetime that is valid between the `earlier` and `later` breakpoints."""
    if any(map(is_long_lived, later)):
        return {**control, "ttl": "1h"}
    return DEFAULT_CACHE_CONTROL if is_long_lived(control) and not all(map(is_long_lived, earlier)) else control


def mark_prefix(prefix: Json, control: Json) -> Json:
    """Add a breakpoint to the last system block, or else to the last tool that is not deferred."""
    for field in ("system", "tools"):
        items = list(to_blocks(prefix.get(field, [])))
        for index, item in reversed(list(enumerate(items))):
            if not item.get("defer_loading") and str(item.get("text")).strip():
                items[index] = {**item, "cache_control": item.get("cache_control") or control}
                return {**prefix, field: items}
    return prefix


def mark_message(messages: list[Json], end_index: int, control: Json) -> list[Json]:
    """Add a breakpoint to the last cacheable block in `messages[: end_index + 1]`."""
    for index in range(end_index, -1, -1):
        blocks = list(to_blocks(messages[index]["content"]))
        # The model never reads calls from code execution or their results, so the API rejects a breakpoint on them.
        calls = [*to_blocks(messages[index - 1]["content"]), *blocks]
        hidden_ids = {block["id"] for block in calls if block["type"] == "tool_use" and is_from_code(block)}
        for block_index, block in reversed(list(enumerate(blocks))):
            if block["type"] in _CACHEABLE_TYPES and block.get("tool_use_id", block.get("id")) not in hidden_ids:
                blocks[block_index] = {**block, "cache_control": block.get("cache_control") or control}
                return [*messages[:index], {**messages[index], "content": blocks}, *messages[index + 1 :]]
    return messages


def has_final_breakpoint(messages: list[Json]) -> bool:
    return any(block.get("cache_control") for block in to_blocks(messages[-1]["content"])[-1:])


def find_previous_request_end(messages: list[Json]) -> int:
    """Return the index of the message before the last reply, or -1."""
    return max(find_last_turn(messages) - 2, -1)


def exceeds_lookback(messages: list[Json], end_index: int) -> bool:
    """Return whether a breakpoint on the last block cannot reach a cache entry that ends at `messages[end_index]`."""
    return sum(len(to_blocks(message["content"])) for message in messages[end_index + 1 :]) >= _LOOKBACK_BLOCKS


def is_long_lived(control: Json) -> bool:
    return isinstance(control, dict) and control.get("ttl") == "1h"
