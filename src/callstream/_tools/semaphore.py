"""A FIFO semaphore that is shared by all threads and event loops of the process, on asyncio and trio.

anyio's primitives belong to one event loop, and cannot be released by a worker thread after that loop has closed.
"""

import os
import threading
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial

import anyio

from .._event_loop import get_scheduler

# Reentrant because the garbage collector can finalize a coroutine, and so release its permit, at any allocation.
_mutex = threading.RLock()
_semaphores: dict[Hashable, _Semaphore] = {}  # Only those that have a holder or a waiter.

held_permits: ContextVar[tuple[Permit, ...]] = ContextVar("callstream_held_permits", default=())
"""The permits of the current call and its ancestor calls, outermost first. Nested runs inherit the context."""

blocked_threads: ContextVar[tuple[threading.Thread, ...]] = ContextVar("callstream_blocked_threads", default=())
"""The threads that wait in `run_sync` for the current run or its ancestors, and so block their event loops."""

_waiters_by_blocked_thread: dict[threading.Thread, set[Permit]] = {}


class DeadlockError(Exception):
    """The holder is waiting, directly or transitively, for the requester: as an ancestor call or a blocked loop."""


class AbandonedHolderError(Exception):
    """Every permit was held by an abandoned thread for the whole of `abandoned_timeout`."""


class Permit:
    """One call's request for a semaphore. It is released when its last reference is."""

    def __init__(self, key: Hashable, capacity: int, *, can_overcommit: bool = False) -> None:
        """With `can_overcommit`, a deadlock is resolved by granting this permit in excess of `capacity`."""
        self.key = key
        self.capacity = capacity
        self.can_overcommit = can_overcommit
        self.is_abandoned = False
        self.loop_thread = threading.current_thread()
        self.waiting_descendants: set[Permit] = set()
        self.wake: Callable[[], bool] = lambda: True
        self._reference_count = 1
        self._semaphore = _Semaphore()

    def retain(self) -> bool:
        """Add a reference. Returns False if the permit has already been released."""
        with _mutex:
            if self._reference_count:
                self._reference_count += 1
            return bool(self._reference_count)

    def release(self, *, is_owner: bool = False) -> None:
        """Drop a reference. If the owner drops its own and others remain, the permit counts as abandoned."""
        with _mutex:
            semaphore = self._semaphore
            was_stalled = semaphore.is_stalled()
            self._reference_count -= 1
            self.is_abandoned |= is_owner
            if not self._reference_count:
                semaphore.holders.discard(self)
                semaphore.waiters.pop(self, None)
                while semaphore.waiters and len(semaphore.holders) < self.capacity:
                    semaphore.grant(semaphore.select_waiter())
                if not semaphore.holders and _semaphores.get(self.key) is semaphore:
                    del _semaphores[self.key]
            if semaphore.is_stalled() != was_stalled:
                for waiter in list(semaphore.waiters):  # Each one starts or stops its abandoned_timeout.
                    waiter.wake()

    @asynccontextmanager
    async def hold(self, abandoned_timeout: float) -> AsyncIterator[None]:
        """Wait for the permit, without a time limit while any holder is a live call."""
        try:
            await self._acquire(abandoned_timeout)
            with held_permits.set((*held_permits.get(), self)):
                yield
        finally:
            self.release(is_owner=True)

    async def _acquire(self, abandoned_timeout: float) -> None:
        with _mutex:
            semaphore = self._semaphore = _semaphores.setdefault(self.key, self._semaphore)
            if len(semaphore.holders) < self.capacity:
                semaphore.holders.add(self)
                return
            semaphore.waiters[self] = None
        schedule = get_scheduler()
        with self._add_wait_edges():
            while True:
                with _mutex:
                    if self in semaphore.holders:
                        return
                    event = anyio.Event()
                    self.wake = partial(schedule, event.set)
                    timeout = abandoned_timeout if semaphore.is_stalled() else None
                with anyio.move_on_after(timeout) as scope:
                    await event.wait()
                if scope.cancelled_caught:
                    raise AbandonedHolderError

    @contextmanager
    def _add_wait_edges(self) -> Iterator[None]:
        """Record in the wait-for graph who waits for this request. Raises `DeadlockError` if that closes a cycle."""
        ancestors, threads = held_permits.get(), set(blocked_threads.get())
        try:
            with _mutex:
                for ancestor in ancestors:
                    ancestor.waiting_descendants.add(self)
                for thread in threads:
                    _waiters_by_blocked_thread.setdefault(thread, set()).add(self)
                if ancestors or threads:
                    self._resolve_deadlocks()
            yield
        finally:
            with _mutex:
                for ancestor in ancestors:
                    ancestor.waiting_descendants.discard(self)
                for thread in threads & _waiters_by_blocked_thread.keys():
                    _waiters_by_blocked_thread[thread].discard(self)
                    if not _waiters_by_blocked_thread[thread]:
                        del _waiters_by_blocked_thread[thread]

    def _resolve_deadlocks(self) -> None:
        """A cycle can only be closed by a new waiter, because a new holder has no descendants yet."""
        while cycle := _find_cycle(self):
            permit = next((permit for permit in cycle if permit.can_overcommit), None)
            if permit is None:
                raise DeadlockError
            _semaphores[permit.key].grant(permit)


class _Semaphore:
    def __init__(self) -> None:
        self.holders: set[Permit] = set()
        self.waiters: dict[Permit, None] = {}  # An ordered set.

    def is_stalled(self) -> bool:
        return all(holder.is_abandoned for holder in self.holders)

    def select_waiter(self) -> Permit:
        """Prefer the first waiter whose event loop is not blocked, because it may be blocked on a later waiter."""
        runnable = (waiter for waiter in self.waiters if waiter.loop_thread not in _waiters_by_blocked_thread)
        return next(runnable, None) or next(iter(self.waiters))

    def grant(self, permit: Permit) -> None:
        del self.waiters[permit]
        if permit.wake():  # False if the waiter's event loop has closed: it would never release the permit.
            self.holders.add(permit)


def _find_cycle(request: Permit) -> list[Permit]:
    """Return a path of waiters in the wait-for graph from `request` back to itself, or an empty list."""
    paths, visited_keys = [[request]], set()
    while paths:
        path = paths.pop()
        waiter = path[-1]
        semaphore = _semaphores.get(waiter.key)
        if semaphore is None or waiter not in semaphore.waiters or waiter.key in visited_keys:
            continue
        visited_keys.add(waiter.key)
        dependencies = _get_dependencies(semaphore.holders)
        if any(request in waiters for waiters in dependencies):
            return path
        paths += [[*path, dependency] for waiters in dependencies for dependency in waiters]
    return []


def _get_dependencies(holders: set[Permit]) -> list[set[Permit]]:
    """Return the waiters that must finish before `holders` can. An abandoned holder does not need its event loop."""
    threads = {holder.loop_thread for holder in holders if not holder.is_abandoned} & _waiters_by_blocked_thread.keys()
    return [holder.waiting_descendants for holder in holders] + [_waiters_by_blocked_thread[key] for key in threads]


def _reset_after_fork() -> None:
    """The threads that hold permits, and possibly the mutex, do not exist in the child process."""
    global _mutex
    _mutex = threading.RLock()
    _semaphores.clear()
    _waiters_by_blocked_thread.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
