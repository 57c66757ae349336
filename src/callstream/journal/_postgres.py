"""`PostgresJournal`."""

import math
import os
import threading
import weakref
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from datetime import UTC
from typing import Any

import anyio

from .._errors import JournalError, RunNotFound
from .._state.records import Status
from . import _postgres_schema as schema
from ._futures import wait_for_future
from ._listing import ListedStatus, validate_filters
from ._protocol import Journal, RunInfo
from ._run_ids import hash_run_id

# `from callstream.journal import *` must work without the `postgres` extra.
lazy from ._postgres_database import PostgresDatabase, Rows, parse_conninfo
lazy from ._postgres_worker import Lease, PostgresWorker

_RELEASE_WAIT_SECONDS = 5


@dataclass(slots=True)
class _ProcessState:
    mutex: threading.Lock = field(default_factory=threading.Lock)
    worker: PostgresWorker | None = None
    leases: dict[str, Lease] = field(default_factory=dict)


class PostgresJournal(Journal):
    """A journal for several machines. It connects, and creates its tables, on first use.

    Args:
        conninfo: A `postgresql://` URL or `key=value` pairs, as libpq accepts them.
        pool_size: The maximum number of connections, for any number of runs. One is reserved for lease renewal.
        lease_duration: Seconds after an owner's last renewal until another process can claim its runs.
        retry_timeout: Seconds for which a statement is retried while the database is unavailable.
    """

    def __init__(
        self, conninfo: str, *, pool_size: int = 10, lease_duration: float = 12, retry_timeout: float = 45
    ) -> None:
        if not isinstance(conninfo, str):
            raise TypeError(f"conninfo must be a str, got {type(conninfo).__name__}.")
        if not isinstance(pool_size, int) or pool_size < 2:
            raise ValueError(f"pool_size must be an integer of at least 2, got {pool_size!r}.")
        for name, seconds in (("lease_duration", lease_duration), ("retry_timeout", retry_timeout)):
            if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
                raise ValueError(f"{name} must be a positive, finite number of seconds, got {seconds!r}.")
        self._parameters = parse_conninfo(conninfo)
        self._pool_size = pool_size
        self._lease_duration = lease_duration
        self._retry_timeout = retry_timeout
        self._states: dict[int, _ProcessState] = {}  # By process id: a forked child starts with no runs.

    async def claim(self, run_id: str) -> list[str]:
        worker, lease = self._get_worker(), Lease(run_id, self)
        try:
            await _run_on_worker(worker, worker.claim_run(lease))
            # A separate statement: the claim's snapshot could predate the previous owner's last append.
            records = await self.read(run_id) if lease.record_count else []
        except BaseException:
            worker.schedule_release(lease)
            raise
        self._get_state().leases[run_id] = lease
        return records

    async def append(self, run_id: str, records: Sequence[str], status: Status) -> None:
        """Raise `RunBusy`, and store nothing, if the lease expired and another process claimed the run."""
        if (lease := self._get_state().leases.get(run_id)) is None:
            raise JournalError(f"append() requires a claim on run {run_id!r}, and this journal has none.")
        worker, encoded_records = self._get_worker(), [record.encode() for record in records]
        await _run_on_worker(worker, worker.append_records(lease, encoded_records, status))

    async def release(self, run_id: str) -> None:
        """If this is cancelled or the database is unavailable, the release continues in the background."""
        if lease := self._get_state().leases.pop(run_id, None):
            await _release_lease(self._get_worker(), lease)

    async def read(self, run_id: str) -> list[str]:
        return [data.decode() for (data,) in await self._execute(schema.SELECT_RECORDS, key=hash_run_id(run_id))]

    async def runs(
        self,
        *,
        status: ListedStatus | None = None,
        prefix: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> list[RunInfo]:
        """List matching runs, oldest first. `after` is the last run id of the previous page."""
        validate_filters(status, prefix, limit, after)
        after_number = 0
        if after is not None:
            if not (rows := await self._execute(schema.SELECT_RUN_NUMBER, key=hash_run_id(after))):
                raise RunNotFound(after)
            after_number = rows[0][0]
        rows = await self._execute(
            schema.build_listing_query(has_status=status is not None, has_prefix=bool(prefix)),
            status=status,
            stored_status="running" if status == "interrupted" else status,
            prefix=(prefix or "").encode(),
            limit=limit,
            after=after_number,
        )
        return [RunInfo(run_id.decode(), status, updated.astimezone(UTC)) for run_id, status, updated in rows]

    async def delete(self, run_id: str) -> None:
        worker, lease = self._get_worker(), Lease(run_id, self)
        try:
            await _run_on_worker(worker, worker.claim_run(lease))
            await _run_on_worker(worker, worker.delete_run(lease))
        finally:
            await _release_lease(worker, lease)

    async def aclose(self) -> None:
        """Release all runs and close the connections, as garbage collection and exit do. A later call reconnects."""
        if (state := self._states.pop(os.getpid(), None)) and state.worker:
            state.worker.stop()
            await wait_for_future(state.worker.stopped)

    async def _execute(self, query: str, **values: object) -> Rows:
        worker = self._get_worker()
        return await _run_on_worker(worker, worker.database.execute(query, values))

    def _get_state(self) -> _ProcessState:
        return self._states.get(os.getpid()) or self._states.setdefault(os.getpid(), _ProcessState())

    def _get_worker(self) -> PostgresWorker:
        state = self._get_state()
        with state.mutex:
            if state.worker is None:
                database = PostgresDatabase(
                    self._parameters, pool_size=self._pool_size, retry_timeout=self._retry_timeout
                )
                state.worker = PostgresWorker(database, self._lease_duration)
                weakref.finalize(self, state.worker.stop)
            return state.worker


async def _release_lease(worker: PostgresWorker, lease: Lease) -> None:
    worker.schedule_release(lease)
    with anyio.move_on_after(_RELEASE_WAIT_SECONDS):
        await _run_on_worker(worker, worker.wait_for_release(lease))


async def _run_on_worker[T](worker: PostgresWorker, coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        return await wait_for_future(worker.submit_coroutine(coroutine))
    except CancelledError:  # Not the caller's cancellation: the worker has stopped.
        raise JournalError("The Postgres journal was closed during an operation.") from None
