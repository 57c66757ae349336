"""Run sync handlers in a bounded number of worker threads, which can be abandoned but not interrupted."""

import atexit
import math
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import anyio
import anyio.to_thread

from .._errors import ToolError
from .semaphore import AbandonedHolderError, Permit, held_permits

MAX_THREADS = 128
"""Per nesting depth. Twice the default `Limits.concurrent_calls`, so that one run cannot occupy every thread."""
EXIT_TIMEOUT_SECONDS = 30
_SIGNAL_CHECK_SECONDS = 0.05

_unfinished_handlers: dict[Future[None], str] = {}  # The tool name of each handler that delays exit.


class _PoolId(NamedTuple):
    depth: int
    """The number of sync ancestor calls. With one pool, handlers blocked in `run_sync` would starve their children."""


@asynccontextmanager
async def reserve_thread(abandoned_timeout: float) -> AsyncIterator[None]:
    """Wait until a thread is available for `run_in_thread`."""
    depth = sum(isinstance(permit.key, _PoolId) for permit in held_permits.get())
    try:
        async with Permit(_PoolId(depth), MAX_THREADS, can_overcommit=True).hold(abandoned_timeout):
            yield
    except AbandonedHolderError:
        raise ToolError(
            f"Not run: after {abandoned_timeout} s all {MAX_THREADS} worker threads were still occupied by calls "
            "that timed out or were cancelled."
        ) from None


async def run_in_thread(handler: Callable[[], Any], tool_name: str, *, delays_exit: bool) -> Any:
    """Return the value of `handler`. On cancellation the thread is abandoned, and keeps its permits until it ends."""
    permits = [permit for permit in held_permits.get() if permit.retain()]
    completion = Future[None]()

    def release_permits(_: Future[None]) -> None:
        for permit in reversed(permits):
            permit.release()
        _unfinished_handlers.pop(completion, None)

    def run_handler() -> Any:
        if not completion.set_running_or_notify_cancel():
            return None
        try:
            return handler()
        finally:
            completion.set_result(None)

    completion.add_done_callback(release_permits)
    if delays_exit:
        _unfinished_handlers[completion] = tool_name
    try:
        # reserve_thread is the bound. A wait for anyio's default limiter would count toward the tool's timeout.
        limiter = anyio.CapacityLimiter(math.inf)
        return await anyio.to_thread.run_sync(run_handler, abandon_on_cancel=True, limiter=limiter)
    finally:
        completion.cancel()  # Takes effect only if the thread has not started the handler.
        if delays_exit and not completion.done():
            # Exit callbacks run in reverse order: wait before others close resources that the handler uses.
            atexit.unregister(_wait_for_handlers)
            atexit.register(_wait_for_handlers)


@atexit.register
def _wait_for_handlers() -> None:
    """Worker threads are daemon threads: the interpreter would stop them without running their `finally` blocks."""
    if not _unfinished_handlers:
        return
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    with suppress(KeyboardInterrupt):
        _report_handlers(f"waiting up to {EXIT_TIMEOUT_SECONDS} s for running tools (Ctrl-C exits immediately)")
        while _unfinished_handlers and time.monotonic() < deadline:
            # A short sleep, because a signal that another thread receives does not interrupt a blocking wait.
            time.sleep(_SIGNAL_CHECK_SECONDS)
    _report_handlers("exiting before these tools have finished")


def _report_handlers(message: str) -> None:
    if tool_names := sorted(set(_unfinished_handlers.copy().values())):
        with suppress(AttributeError, OSError, ValueError):  # stderr is None, a broken pipe or closed.
            sys.stderr.write(f"callstream: {message}: {', '.join(tool_names)}\n")
            sys.stderr.flush()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished_handlers.clear)
