"""The thread that holds a `PostgresJournal`'s connections and leases.

It has its own event loop, so a handler that blocks the caller's loop cannot delay a renewal, and one journal serves
asyncio, trio and any number of loops.
"""

import asyncio
import atexit
import logging
import os
import sys
import threading
import uuid
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from .._errors import JournalError, RunBusy, RunNotFound
from .._log import log_event
from .._state.records import Status
from . import _postgres_schema as schema
from ._listing import TOMBSTONE_SECONDS
from ._postgres_database import PostgresDatabase, Rows
from ._run_ids import hash_run_id

_RENEWALS_PER_LEASE = 4
_SHUTDOWN_TIMEOUT_SECONDS = 2


@dataclass(slots=True, eq=False)
class Lease:
    run_id: str
    journal: object
    """Ownership lasts until `release`, so the journal must not be garbage-collected before that."""
    token: uuid.UUID = field(default_factory=uuid.uuid4)
    record_count: int | None = None
    """`None` while the claim or an append has an unknown outcome."""
    statement_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Orders a release after a cancelled statement that is still in flight."""
    is_released: bool = False
    release_task: asyncio.Task[None] | None = None


class PostgresWorker:
    """Call `submit_coroutine`, `schedule_release` and `stop` from any thread. The rest runs on the worker's loop."""

    def __init__(self, database: PostgresDatabase, lease_duration: float) -> None:
        self.database = database
        self._process_id = os.getpid()
        self.stopped = Future[None]()
        self.stopped.set_running_or_notify_cancel()
        self._lease_duration = lease_duration
        self._leases: dict[str, Lease] = {}
        self._is_stopping = False
        self._stop_mutex = threading.Lock()
        self._stop_requested = asyncio.Event()
        self._loop = asyncio.SelectorEventLoop()  # psycopg does not support the default loop of Windows.
        self._main_task = self._loop.create_task(self._serve_until_stopped())
        _workers.add(self)
        threading.Thread(target=self._run_loop, name="callstream-postgres", daemon=True).start()

    def submit_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Raise `CancelledError`, or return a future that does, if the worker is stopped first."""
        with self._stop_mutex:
            if not self._is_stopping:
                return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        coroutine.close()
        raise CancelledError

    def schedule_release(self, lease: Lease) -> None:
        with suppress(RuntimeError):  # The loop is closed, and has released every lease.
            self._loop.call_soon_threadsafe(self._start_release, lease)

    def stop(self) -> None:
        if self._process_id == os.getpid():
            with self._stop_mutex, suppress(RuntimeError):
                self._is_stopping = True
                self._loop.call_soon_threadsafe(self._stop_requested.set)

    async def claim_run(self, lease: Lease) -> None:
        """The caller releases `lease` even on an error, because a failed statement may have been committed."""
        if lease.is_released:  # The caller was cancelled before this task started.
            return
        while (previous := self._leases.setdefault(lease.run_id, lease)) is not lease:
            if previous.release_task is None:
                raise RunBusy(lease.run_id)
            await asyncio.shield(previous.release_task)
        rows = await self._execute(schema.CLAIM_RUN, lease, duration=timedelta(seconds=self._lease_duration))
        if not rows:
            del self._leases[lease.run_id]
            raise RunBusy(lease.run_id)
        lease.record_count = rows[0][0]

    async def append_records(self, lease: Lease, records: Sequence[bytes], status: Status) -> None:
        start, lease.record_count = lease.record_count, None
        if start is None:
            raise JournalError(f"An earlier append to run {lease.run_id!r} did not succeed. Claim the run again.")
        end = start + len(records)
        values = {"id": lease.run_id.encode(), "status": status, "records": records, "start": start, "end": end}
        if not await self._execute(schema.APPEND_RECORDS, lease, **values):
            raise RunBusy(lease.run_id)
        lease.record_count = end

    async def delete_run(self, lease: Lease) -> None:
        if not lease.record_count:
            raise RunNotFound(lease.run_id)
        if not await self._execute(schema.DELETE_RUN, lease, retention=timedelta(seconds=TOMBSTONE_SECONDS)):
            raise RunBusy(lease.run_id)

    async def wait_for_release(self, lease: Lease) -> None:
        if lease.release_task is not None:
            await asyncio.shield(lease.release_task)

    def _start_release(self, lease: Lease) -> None:
        lease.is_released = True
        if lease.release_task is None and self._leases.get(lease.run_id) is lease:
            lease.release_task = self._loop.create_task(self._release_run(lease))

    async def _release_run(self, lease: Lease) -> None:
        try:
            if self.database.has_schema:  # Otherwise no claim was sent.
                await self._execute(schema.RELEASE_RUN, lease)
        except JournalError:  # The lease is no longer renewed, so it expires.
            log_event(logging.WARNING, "lease_release_failed", run_id=lease.run_id)
        finally:
            self._leases.pop(lease.run_id, None)

    async def _execute(self, query: str, lease: Lease, **values: object) -> Rows:
        async with lease.statement_lock:
            return await self.database.execute(query, {"key": hash_run_id(lease.run_id), "token": lease.token} | values)

    async def _renew_leases(self) -> None:
        while True:
            await asyncio.sleep(self._lease_duration / _RENEWALS_PER_LEASE)
            tokens = {
                hash_run_id(run_id): lease.token for run_id, lease in self._leases.items() if not lease.is_released
            }
            if tokens and self.database.has_schema:
                values = {"keys": list(tokens), "tokens": list(tokens.values())}
                try:
                    await self.database.execute(schema.RENEW_LEASES, values, is_renewal=True)
                except JournalError:
                    log_event(logging.WARNING, "lease_renewal_failed", lease_count=len(tokens))

    async def _serve_until_stopped(self) -> None:
        await self.database.open()
        renewal_task = asyncio.create_task(self._renew_leases())
        await self._stop_requested.wait()
        renewal_task.cancel()
        for lease in self._leases.values():
            self._start_release(lease)
        if release_tasks := [lease.release_task for lease in self._leases.values() if lease.release_task]:
            await asyncio.wait(release_tasks, timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        await self.database.close()

    def _run_loop(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop):  # On exit it cancels the remaining tasks.
                self._loop.run_until_complete(self._main_task)
        finally:
            _workers.discard(self)
            self.stopped.set_result(None)


_workers: set[PostgresWorker] = set()
# A forked child shares its parent's sockets and selector, so it must neither use nor finalize these.
_inherited_workers: list[PostgresWorker] = []


@atexit.register
def _stop_workers() -> None:
    workers = list(_workers)
    for worker in workers:
        worker.stop()
    for worker in workers:
        with suppress(TimeoutError):
            worker.stopped.result(_SHUTDOWN_TIMEOUT_SECONDS + 1)


def _abandon_workers() -> None:
    _inherited_workers.extend(_workers)
    _workers.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_abandon_workers)
