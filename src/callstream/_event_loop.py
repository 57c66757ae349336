"""Event loop primitives for hot paths. anyio detects its backend on every call, which costs more than the call."""

import asyncio
from collections.abc import Callable
from typing import Any

import anyio
from anyio.lowlevel import current_token

type LoopEvent = asyncio.Event | anyio.Event


def create_event() -> LoopEvent:
    """Unlike anyio's, the event's `wait` is not a checkpoint once the event is set."""
    return anyio.Event() if _get_asyncio_loop() is None else asyncio.Event()


def get_current_loop() -> Any:
    """Return the running asyncio loop or trio token, or None outside an event loop."""
    try:
        return _get_asyncio_loop() or current_token().native_token
    except anyio.NoEventLoopError:
        return None


def get_scheduler() -> Callable[[Callable[[], object]], bool]:
    """Return a function that schedules a callback on the current event loop, and returns False if that has closed.

    `anyio.from_thread.run_sync` would block the calling thread until the loop has run the callback.
    """
    loop = get_current_loop()
    call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon

    def schedule(callback: Callable[[], object]) -> bool:
        try:
            call_soon(callback)
        except RuntimeError:
            return False
        return True

    return schedule


def _get_asyncio_loop() -> asyncio.AbstractEventLoop | None:
    """The task decides, because trio's guest mode runs inside an asyncio loop."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return None
    return None if task is None else task.get_loop()
