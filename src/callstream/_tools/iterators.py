"""Read the iterators in a result into lists, up to the size limit of the result."""

import math
import operator
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import AsyncExitStack, aclosing, closing
from typing import Any

import anyio.lowlevel

from .._errors import ToolError
from .adapters import label_cursor_row, summarize_write_cursor
from .containers import MAX_RESULT_DEPTH, SCALAR_TYPES, collect_types, get_items, replace_items
from .media import Block, find_texts
from .serialization import TRUNCATION_MARKER, UnserializableResultError, to_text

_MAX_MEDIA_BLOCKS = 100  # A block counts as at least this fraction of max_chars, since it may hold no text.
_CHECKPOINT_INTERVAL = 256
_END = object()


class IteratorReader:
    """Serves one result, whose iterators share `max_chars`. An unfinished list ends with `TRUNCATION_MARKER`."""

    def __init__(self, max_chars: int | None, timeout: float | None = None) -> None:
        self.has_skipped_async_iterator = False
        self._max_chars = max_chars
        self._remaining_chars = math.inf if max_chars is None else max_chars
        self._timeout = timeout
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._can_suspend = False
        self._visited: dict[int, tuple[Any, Any]] = {}  # By id: the original, which keeps the id unique, and its copy.

    def read_sync(self, value: Any) -> Any:
        """Return `value` with its sync iterators read. Async ones remain, and set `has_skipped_async_iterator`."""
        try:
            self._read_value(value, 0).send(None)  # Completes in one step, because _can_suspend is false.
        except StopIteration as stop:
            return stop.value
        raise AssertionError("_read_value suspended outside an event loop")

    async def read_async(self, value: Any) -> Any:
        """Return `value` with its sync and async iterators read."""
        self._can_suspend = True
        self._visited.clear()
        return await self._read_value(value, 0)

    async def _read_value(self, value: Any, depth: int) -> Any:
        if type(value) in SCALAR_TYPES or not any(
            issubclass(kind, Iterator | AsyncIterator) for kind in collect_types(value) - SCALAR_TYPES
        ):
            return value
        if id(value) in self._visited:
            return self._visited[id(value)][1]
        if depth > MAX_RESULT_DEPTH:
            raise UnserializableResultError(f"it is nested deeper than {MAX_RESULT_DEPTH} levels")
        self._visited[id(value)] = value, value
        if (summary := summarize_write_cursor(value)) is not value:
            result = summary
        elif isinstance(value, Iterator) or (isinstance(value, AsyncIterator) and self._can_suspend):
            result = await self._read_iterator(value, depth + 1)
        else:
            self.has_skipped_async_iterator |= isinstance(value, AsyncIterator)
            items = get_items(value)
            read_items = [await self._read_value(item, depth + 1) for item in items]
            result = (
                value if all(map(operator.is_, items, read_items, strict=True)) else replace_items(value, read_items)
            )
        self._visited[id(value)] = value, result
        return result

    async def _read_iterator(self, iterator: Iterator[Any] | AsyncIterator[Any], depth: int) -> list[Any]:
        items: list[Any] = []
        async with AsyncExitStack() as stack:  # Run a generator's `finally` blocks now, under the call's lock.
            if isinstance(iterator, Generator):
                stack.enter_context(closing(iterator))
            elif isinstance(iterator, AsyncGenerator):
                await stack.enter_async_context(aclosing(iterator))
            while self._remaining_chars >= 0:
                if time.monotonic() > self._deadline:  # Cancellation does not stop a worker thread.
                    raise ToolError(f"Timed out after {self._timeout} s. The call ran, but its iterator did not end.")
                item = next(iterator, _END) if isinstance(iterator, Iterator) else await anext(iterator, _END)
                if item is _END:
                    return items
                remaining_chars = self._remaining_chars
                items.append(await self._read_value(label_cursor_row(iterator, item), depth))
                self._remaining_chars = min(self._remaining_chars, remaining_chars - self._measure_item(items[-1]))
                if self._can_suspend and len(items) % _CHECKPOINT_INTERVAL == 0:
                    await anyio.lowlevel.checkpoint()
        return [*items, TRUNCATION_MARKER]

    def _measure_item(self, item: Any) -> int:
        """Return a lower bound of the characters that `item` and its separator add to the result."""
        if self._max_chars is None:
            return 0
        if isinstance(item, Block):
            text_length = sum(len(holder[key]) for holder, key in find_texts(item.block))
            return text_length or self._max_chars // _MAX_MEDIA_BLOCKS + 1
        try:
            return len(to_text(item, self._max_chars)) + 1
        except UnserializableResultError as error:
            return len(error.reason)
