"""Per-message results that a run or conversation computes once and reuses in each of its requests."""

import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, count
from typing import Any

import pydantic_core

from .._json import Json, copy_json

_THINKING_TYPES = ("thinking", "redacted_thinking")
_EMPTY_MESSAGE_TEXT = "(no content)"


class MemoizedMap[T]:
    """Maps a function over messages, except over the prefix that is identical (`is`) to that of the previous call."""

    def __init__(self, function: Callable[[Json], T]) -> None:
        self._function = function
        self._messages: list[Json] = []
        self._results: list[T] = []

    def __call__(self, messages: list[Json]) -> list[T]:
        """The returned list is valid until the next call, and must not be mutated."""
        changed_indexes = compress(count(), map(operator.is_not, self._messages, messages, strict=False))
        start = next(changed_indexes, min(len(self._messages), len(messages)))
        self._results[start:] = [self._function(message) for message in messages[start:]]
        self._messages[start:] = messages[start:]
        return self._results


class MessageCache:
    """Relies on the request view being identity-stable: a message is never mutated."""

    def __init__(self) -> None:
        self.encode = MemoizedMap[bytes](pydantic_core.to_json)
        self.find_breakpoints = MemoizedMap(lambda message: find_breakpoints(message["content"]))
        self.remove_breakpoints = MemoizedMap(remove_breakpoints)
        self.remove_thinking = MemoizedMap(_remove_thinking)


def find_breakpoints(blocks: Any) -> list[Json]:
    """Return the `cache_control` values in a list of blocks or tool definitions, in prompt order."""
    return [block["cache_control"] for block in _walk_blocks(blocks) if block.get("cache_control")]


def remove_breakpoints(message: Json, keep_count: int = 0) -> Json:
    """Return `message` with only its last `keep_count` breakpoints."""
    if not find_breakpoints(message["content"]):
        return message
    copy: Json = copy_json(message)
    marked_blocks = [block for block in _walk_blocks(copy["content"]) if block.get("cache_control")]
    for block in marked_blocks[: len(marked_blocks) - keep_count]:
        del block["cache_control"]
    return copy


def _remove_thinking(message: Json) -> Json:
    if message["role"] != "assistant" or isinstance(message["content"], str):
        return message
    content = [block for block in message["content"] if block["type"] not in _THINKING_TYPES]
    # Removing an emptied message would shift the indexes in the API's error paths.
    return {**message, "content": content or [{"type": "text", "text": _EMPTY_MESSAGE_TEXT}]}


def _walk_blocks(blocks: Iterable[Any] | None) -> Iterator[Json]:
    """Yield nested blocks before the block that contains them."""
    for block in blocks if type(blocks) is list else ():
        if type(block) is dict:
            source = block.get("source")
            if type(children := (source if type(source) is dict else block).get("content")) is list:
                yield from _walk_blocks(children)
            yield block
