"""A clock and a wake-up signal for state that several event loops share, on asyncio or trio, in any thread."""

import asyncio
import time
import weakref
from typing import Any

import anyio

from .._event_loop import get_current_loop, get_scheduler


class SharedClock:
    """One monotonic timeline for several event loops. The caller serializes access.

    Loop clocks are not comparable: trio adds a random offset, and a test's clock may be virtual. So the interval
    between two readings comes from the loop's clock if one loop made both, and from the system clock otherwise.
    """

    def __init__(self) -> None:
        self._loop_reference: weakref.ref[Any] | None = None
        self._loop_offset = 0.0
        self._system_offset = -time.monotonic()

    def get_time(self) -> float:
        loop, system_time = get_current_loop(), time.monotonic()
        if loop is None:
            return system_time + self._system_offset
        loop_time = loop.time() if isinstance(loop, asyncio.AbstractEventLoop) else anyio.current_time()
        if self._loop_reference is None or self._loop_reference() is not loop:
            self._loop_reference = weakref.ref(loop)
            self._loop_offset = system_time + self._system_offset - loop_time
        now = loop_time + self._loop_offset
        self._system_offset = now - system_time
        return now


class Signal:
    """An event that one task awaits and any thread may set. Create it in the task's event loop."""

    __slots__ = ("_event", "_schedule", "loop")

    def __init__(self) -> None:
        self.loop = get_current_loop()
        self._event = anyio.Event()
        self._schedule = get_scheduler()

    def set(self) -> bool:
        """Wake the task without blocking. Return False if its event loop is closed."""
        if get_current_loop() is not self.loop:
            return self._schedule(self._event.set)
        self._event.set()
        return True

    async def wait(self, timeout_seconds: float | None) -> None:
        """Return when the signal is set or the timeout expires."""
        if timeout_seconds is None:
            await self._event.wait()
        else:
            with anyio.move_on_after(timeout_seconds):
                await self._event.wait()
