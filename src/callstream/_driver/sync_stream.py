"""A streamed run for sync code. It runs on the background event loop, and its events cross over in batches."""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Self

from .._inputs import Prompt
from .._json import Json
from .._usage import Usage
from .._values import Result
from ..events import Event
from .blocking import run_blocking
from .driver import Driver
from .stream import StreamedRun

_NOT_ENTERED_MESSAGE = "Enter the run first: `with agent.stream_sync(...) as run`."


class SyncStreamedRun[Output = str]:
    """Use it with `with`, and iterate over it. Leaving the block stops the run. Its members match `StreamedRun`."""

    def __init__(self, driver: Driver) -> None:
        assert driver.channel is not None
        self._run = StreamedRun[Output](driver)
        self._channel = driver.channel
        self._events: deque[Event] = deque()
        self._owner_task: asyncio.Task[None] | None = None
        self._loop_thread: threading.Thread | None = None
        self._exit_requested = asyncio.Event()
        self._body_error: BaseException | None = None

    @property
    def run_id(self) -> str:
        return self._run.run_id

    @property
    def messages(self) -> list[Json]:
        self._check_entered()
        return self._call_on_loop(lambda: self._run.messages)

    @property
    def usage(self) -> Usage:
        return self._call_on_loop(lambda: self._run.usage)

    @property
    def result(self) -> Result[Output]:
        return self._call_on_loop(lambda: self._run.result)

    def send(self, text: Prompt) -> None:
        """Steer the run, from any thread."""
        self._call_on_loop(lambda: self._run.send(text))

    def __enter__(self) -> Self:
        if self._owner_task is not None:
            raise RuntimeError("A streamed run can be entered only once. Call agent.stream_sync() again.")
        run_blocking(self._start)
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._body_error = error
        # The garbage collector closes an abandoned generator on any thread, or when the loop's thread no longer runs.
        if threading.current_thread() is self._loop_thread:
            self._exit_requested.set()
        elif not sys.is_finalizing():
            run_blocking(self._stop)

    def __iter__(self) -> Self:
        self._check_entered()
        return self

    def __next__(self) -> Event:
        if not self._events:
            self._check_entered()
            run_blocking(self._receive_events)
        if not self._events:
            raise StopIteration
        return self._events.popleft()

    def _check_entered(self) -> None:
        if self._owner_task is None:
            raise RuntimeError(_NOT_ENTERED_MESSAGE)

    def _call_on_loop[T](self, function: Callable[[], T]) -> T:
        async def call_function() -> T:
            return function()

        return function() if threading.current_thread() is self._loop_thread else run_blocking(call_function)

    async def _start(self) -> None:
        self._loop_thread = threading.current_thread()
        entered = asyncio.get_running_loop().create_future()
        self._owner_task = task = asyncio.create_task(self._own_run(entered))
        try:
            await asyncio.wait([entered, task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # Ctrl-C, after which `__exit__` is not called.
            task.cancel()
            raise
        if task.done():
            task.result()

    async def _own_run(self, entered: asyncio.Future[None]) -> None:
        """The run's task group must be entered and exited by one task."""
        await self._run.__aenter__()
        try:
            entered.set_result(None)
            await self._exit_requested.wait()
        finally:
            await self._run.__aexit__(None, self._body_error, None)

    async def _stop(self) -> None:
        assert self._owner_task is not None
        self._exit_requested.set()
        await self._owner_task

    async def _receive_events(self) -> None:
        """Called only when the buffer is empty, so the run still waits for a consumer that may call `send`."""
        if (event := await anext(self._run, None)) is not None:
            self._events += (event, *self._channel.queue)
            self._channel.queue.clear()
