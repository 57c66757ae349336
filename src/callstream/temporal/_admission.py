"""Start a sync handler only while the worker's event loop is responsive.

Each thread that runs Python code delays every iteration of the event loop by the interpreter's switch interval, 5 ms.
Dozens of them stop heartbeats and trip Temporal's deadlock detector. Threads that wait for I/O add no delay, so the
bound is on the measured lag and not on their number.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from .._tools.planning import ToolCall

_MIN_HANDLERS = 2  # Admitted at any lag, so that a lag with another cause cannot starve sync handlers.
_MAX_LAG_SECONDS = 0.03
_PROBE_COUNT = 4  # The GIL is not fair: a single probe is often fast by chance.
_RETRY_SECONDS = 0.05


class ThreadAdmission:
    """One for all agents of a worker."""

    def __init__(self) -> None:
        self._handler_count = 0
        self._lock = asyncio.Lock()

    async def admit_call(self, call: ToolCall, proceed: Callable[[], Awaitable[Any]]) -> Any:
        """An `around_call`. The activity sends heartbeats while it waits, and the tool's timeout has not started."""
        if call.tool.is_async:
            return await proceed()
        async with self._lock:
            while self._handler_count >= _MIN_HANDLERS and await _measure_lag() > _MAX_LAG_SECONDS:
                await asyncio.sleep(_RETRY_SECONDS)
            self._handler_count += 1
        try:
            return await proceed()
        finally:
            self._handler_count -= 1


async def _measure_lag() -> float:
    """Returns the mean duration of an iteration of the event loop, in seconds."""
    start_time = time.perf_counter()
    for _ in range(_PROBE_COUNT):
        await asyncio.sleep(0.001)
    return (time.perf_counter() - start_time) / _PROBE_COUNT
