"""An asyncio event loop whose clock jumps to the next timer, so that simulated waits take no real time.

Work for threads runs inline. Otherwise the loop would look idle while a thread works, and the clock would jump.
"""

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


class _JumpingSelector(selectors.DefaultSelector):
    virtual_time = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            return super().select()
        self.virtual_time += max(timeout, 0)
        return super().select(0)


class VirtualClockLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._jumping_selector = _JumpingSelector()
        super().__init__(self._jumping_selector)

    def time(self) -> float:
        return self._jumping_selector.virtual_time

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        return self.create_task(_run_inline(func, *args))


def patch_anyio_threads() -> AbstractContextManager[Any]:
    return mock.patch("anyio.to_thread.run_sync", _run_inline)


def run_on_virtual_clock[T](coroutine: Coroutine[Any, Any, T]) -> T:
    with patch_anyio_threads():
        return asyncio.run(coroutine, loop_factory=VirtualClockLoop)


async def _run_inline(function: Callable[..., Any], *arguments: Any, **thread_options: Any) -> Any:
    return function(*arguments)
