"""Run one handler under its lock and its timeout."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import anyio

from .._errors import ToolError
from .._json import Json, replace_surrogates
from .context import Context
from .iterators import IteratorReader
from .locks import hold_lock
from .sdk import BUILTIN_LOCK_KEY
from .threads import reserve_thread, run_in_thread
from .tool import DEFAULT_TIMEOUT_SECONDS, Tool


class HandlerExited(Exception):
    """A handler called `sys.exit`, as argparse and click do. That fails the call and not the process."""


def get_lock_key(tool: Tool[..., Any], arguments: Json, context: Context) -> str | None:
    """Return the key by which the run state orders this call among the other calls of its run."""
    key = tool.get_lock_key(arguments, context)
    return None if key is None else replace_surrogates(str(key))


async def run_handler(
    tool: Tool[..., Any], arguments: Json, context: Context, lock_key: str | None, max_chars: int | None
) -> Any:
    """Return the handler's value, with its iterators read into lists of about `max_chars` characters in total.

    Raises the handler's exception, or `ToolError` on a timeout. The timeout starts after any wait for a lock or thread.
    """
    handler = tool.bind_handler(arguments, context)
    abandoned_timeout = tool.timeout or DEFAULT_TIMEOUT_SECONDS
    key = (lock_key, context.run_id) if lock_key == BUILTIN_LOCK_KEY else lock_key
    async with (  # The lock comes first, so that calls that are queued on one key occupy no threads.
        nullcontext() if key is None else hold_lock(key, abandoned_timeout),
        nullcontext() if tool.is_async else reserve_thread(abandoned_timeout),
    ):
        with anyio.move_on_after(tool.timeout):
            try:
                return await _invoke_handler(tool, handler, IteratorReader(max_chars, tool.timeout))
            except SystemExit as error:
                raise HandlerExited from error
    outcome = "" if tool.read_only else " Outcome unknown: it may have taken effect, or may yet."
    raise ToolError(f"Timed out after {tool.timeout} s.{outcome}")


async def _invoke_handler(tool: Tool[..., Any], handler: Callable[[], Any], reader: IteratorReader) -> Any:
    """Iterators run the handler's code, so they are read where its thread, lock and timeout apply."""
    if tool.is_async:
        value = handler()
    else:
        value = await run_in_thread(partial(_call_and_read, handler, reader), tool.name, delays_exit=not tool.read_only)
    if inspect.isawaitable(value):
        value = await value
    elif not tool.is_async and not reader.has_skipped_async_iterator:
        return value
    return await reader.read_async(value)


def _call_and_read(handler: Callable[[], Any], reader: IteratorReader) -> Any:
    try:
        return reader.read_sync(handler())
    except SystemExit as error:  # asyncio would log it as unhandled if the thread has been abandoned.
        raise HandlerExited from error
