"""Process-wide mutual exclusion for `lock=`. The run state orders the calls within one run."""

from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from typing import NamedTuple

from .._errors import ToolError
from .semaphore import AbandonedHolderError, DeadlockError, Permit, held_permits


class _LockId(NamedTuple):
    key: Hashable
    parent: Permit | None
    """The permit of the nearest ancestor call that holds `key`. Its descendants compete only with each other."""


@asynccontextmanager
async def hold_lock(key: Hashable, abandoned_timeout: float) -> AsyncIterator[None]:
    """Hold `key` for the duration of the block. Raises `ToolError` if the wait cannot end."""
    parent = _retain_ancestor_permit(key)
    try:
        async with Permit(_LockId(key, parent), capacity=1).hold(abandoned_timeout):
            yield
    except AbandonedHolderError:
        raise ToolError(
            f"Not run: after {abandoned_timeout} s its lock was still held by a call that timed out or was cancelled."
        ) from None
    except DeadlockError:
        raise ToolError(
            "Not run: waiting for its lock would deadlock, because the holder is waiting for a parent call's lock, "
            "or is on an event loop that run_sync blocks (use `await agent.run()` there)."
        ) from None
    finally:
        if parent is not None:
            parent.release()


def _retain_ancestor_permit(key: Hashable) -> Permit | None:
    """A task that outlives its parent call still has the parent's permits in its context; `retain` skips those."""
    for permit in reversed(held_permits.get()):
        if isinstance(permit.key, _LockId) and permit.key.key == key and permit.retain():
            return permit
    return None
