"""Run a coroutine from sync code, on one event loop that lasts as long as the process.

A loop per call would break the second call on a client's pooled connections, and cannot start where a loop is
already running, as in a notebook.
"""

import asyncio
import functools
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import sniffio

from .._model.clients import keep_clients_open
from .._tools.semaphore import blocked_threads

_CLEANUP_TIMEOUT_SECONDS = 10
_start_lock = threading.Lock()
if sys.platform != "win32":  # A child forked while another thread held the lock would deadlock.
    os.register_at_fork(
        before=_start_lock.acquire, after_in_parent=_start_lock.release, after_in_child=_start_lock.release
    )


@functools.cache
def _start_loop(process_id: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Cached by process, because a fork does not copy the thread."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=_run_loop, args=[loop], name="callstream", daemon=True)
    thread.start()
    keep_clients_open(loop)
    return loop, thread


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio stops its loop when a task raises one of these two. The task keeps the exception for its caller."""
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def run_blocking[T](function: Callable[[], Awaitable[T]]) -> T:
    with _start_lock:
        loop, thread = _start_loop(os.getpid())
    if thread is threading.current_thread():
        raise RuntimeError("An async tool cannot call run_sync: it would block its own run. Use `await agent.run()`.")
    scopes: list[anyio.CancelScope] = []
    interrupted, finished = threading.Event(), threading.Event()

    async def run_function() -> T:
        sniffio.current_async_library_cvar.set("asyncio")  # The caller's context may say trio.
        try:
            with anyio.CancelScope() as scope:
                scopes.append(scope)
                if not interrupted.is_set():
                    return await function()
            raise asyncio.CancelledError
        finally:
            finished.set()

    try:
        with blocked_threads.set((*blocked_threads.get(), threading.current_thread())):
            future = asyncio.run_coroutine_threadsafe(run_function(), loop)  # This copies the caller's contextvars.
        while not finished.wait(0.2):  # A Ctrl-C that arrives just as a wait begins does not end that wait.
            pass
        return future.result()
    finally:
        interrupted.set()
        if scopes and not finished.is_set():  # Ctrl-C. Stop the run before the exception propagates.
            loop.call_soon_threadsafe(scopes[0].cancel)
            finished.wait(_CLEANUP_TIMEOUT_SECONDS)
