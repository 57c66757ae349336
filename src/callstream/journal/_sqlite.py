"""`SQLiteJournal`."""

import itertools
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import anyio.lowlevel

from .._errors import JournalError, RunBusy, RunNotFound
from .._state.records import Status
from ._futures import wait_for_future
from ._listing import TOMBSTONE_SECONDS, ListedStatus, validate_filters
from ._protocol import Journal, RunInfo
from ._run_ids import hash_run_id
from ._sqlite_database import get_database

# A new run sorts after every tombstone too, so that the page after a deleted run includes it.
_UPSERT_RUN = """
INSERT INTO runs VALUES (
    1 + max((SELECT coalesce(max(number), 0) FROM runs), (SELECT coalesce(max(number), 0) FROM tombstones)), ?, ?, ?
) ON CONFLICT (id) DO UPDATE SET status = excluded.status, updated = excluded.updated
"""


@dataclass(slots=True)
class _Claim:
    record_count: int


# The protocol ends ownership at `release` or process exit, not when a journal is garbage-collected.
_journals_with_claims: dict[tuple[Path, str], SQLiteJournal] = {}


class SQLiteJournal(Journal):
    """A journal for the processes of one machine. The file is created on first use, and there is nothing to close.

    A run's owner holds a lock in the directory `<path>-locks`, so a run can be resumed immediately after a crash.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError(f"path must name a file, got {path!r}. For an in-memory journal, use MemoryJournal().")
        self.path = Path(path).expanduser().resolve()
        if self.path.is_dir():
            raise ValueError(f"path must name a file, and {self.path} is a directory. Add a name such as runs.db.")
        self._database = get_database(self.path)
        self._claims: dict[str, _Claim] = {}

    async def claim(self, run_id: str) -> list[str]:
        await self._acquire_run(run_id)
        try:
            records = await self._run_transaction(lambda connection: _read_records(connection, run_id))
        except BaseException:
            self._database.ownership.release(run_id)
            raise
        self._claims[run_id] = _Claim(len(records))
        _journals_with_claims[self.path, run_id] = self
        return records

    async def append(self, run_id: str, records: Sequence[str], status: Status) -> None:
        claim = self._claims.get(run_id)
        if claim is None or not self._database.ownership.is_owned_by_this_process(run_id):
            raise JournalError(f"append() requires a claim on run {run_id!r}, and this journal has none.")

        def insert_records(connection: sqlite3.Connection) -> None:
            connection.execute(_UPSERT_RUN, (run_id, status, time.time()))
            rows = [(position, record, run_id) for position, record in enumerate(records, claim.record_count)]
            try:
                connection.executemany("INSERT INTO records SELECT number, ?, ? FROM runs WHERE id = ?", rows)
            except sqlite3.IntegrityError:  # The lock directory was removed, and a second owner has appended.
                raise RunBusy(run_id) from None

        def update_record_count(future: Future[None]) -> None:
            if not future.cancelled() and future.exception() is None:
                claim.record_count += len(records)

        await anyio.lowlevel.checkpoint_if_cancelled()
        future = self._database.submit_job(insert_records)
        future.add_done_callback(update_record_count)  # The commit can complete after this call is cancelled.
        with self._convert_errors():
            await wait_for_future(future)

    async def release(self, run_id: str) -> None:
        if self._claims.pop(run_id, None):
            _journals_with_claims.pop((self.path, run_id), None)
            self._database.ownership.release(run_id)

    async def read(self, run_id: str) -> list[str]:
        return await self._run_transaction(lambda connection: _read_records(connection, run_id))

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
        conditions = ["number > :after"]
        if status is not None:
            conditions.append("status = :status")
        if prefix:  # No UTF-8 text contains the byte 0xFF. Unlike LIKE, a range is literal and uses the index.
            conditions.append("id >= :prefix AND id < :prefix || CAST(x'ff' AS TEXT)")
        query = f"SELECT id, status, updated FROM runs WHERE {' AND '.join(conditions)} ORDER BY number"

        def list_runs(connection: sqlite3.Connection) -> list[RunInfo]:
            parameters = {
                "after": 0 if after is None else _find_run_number(connection, after),
                "status": "running" if status == "interrupted" else status,
                "prefix": prefix,
            }
            with closing(connection.execute(query, parameters)) as rows:
                infos = itertools.starmap(self._make_run_info, rows)
                return list(itertools.islice((info for info in infos if status in (None, info.status)), limit))

        return await self._run_transaction(list_runs)

    async def delete(self, run_id: str) -> None:
        """Delete the run, and overwrite its text in the file."""
        await self._acquire_run(run_id)
        try:
            await self._run_transaction(lambda connection: _delete_run(connection, run_id))
        finally:
            self._database.ownership.release(run_id)

    def _make_run_info(self, run_id: str, status: Any, updated: float) -> RunInfo:
        """Call this inside the transaction, or a run that has just finished could be listed as interrupted."""
        if status == "running" and not self._database.ownership.is_owned(run_id):
            status = "interrupted"
        return RunInfo(run_id, status, datetime.fromtimestamp(updated, UTC))

    async def _acquire_run(self, run_id: str) -> None:
        with self._convert_errors():
            await self._database.ownership.acquire(run_id)

    async def _run_transaction[T](self, function: Callable[[sqlite3.Connection], T]) -> T:
        await anyio.lowlevel.checkpoint_if_cancelled()
        with self._convert_errors():
            return await wait_for_future(self._database.submit_job(function))

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise JournalError(f"The journal at {self.path} cannot be used: {error}.") from error


def _read_records(connection: sqlite3.Connection, run_id: str) -> list[str]:
    query = "SELECT json FROM records WHERE run = (SELECT number FROM runs WHERE id = ?) ORDER BY position"
    return [record for (record,) in connection.execute(query, (run_id,))]


def _find_run_number(connection: sqlite3.Connection, run_id: str) -> int:
    row = (
        connection.execute("SELECT number FROM runs WHERE id = ?", (run_id,)).fetchone()
        or connection.execute("SELECT number FROM tombstones WHERE id_hash = ?", (hash_run_id(run_id),)).fetchone()
    )
    if row is None:
        raise RunNotFound(run_id)
    return int(row[0])


def _delete_run(connection: sqlite3.Connection, run_id: str) -> None:
    number, now = _find_run_number(connection, run_id), time.time()
    if not connection.execute("DELETE FROM runs WHERE id = ?", (run_id,)).rowcount:
        raise RunNotFound(run_id)
    connection.execute("DELETE FROM records WHERE run = ?", (number,))
    connection.execute("DELETE FROM tombstones WHERE expires < ?", (now,))
    connection.execute(
        "REPLACE INTO tombstones VALUES (?, ?, ?)", (number, hash_run_id(run_id), now + TOMBSTONE_SECONDS)
    )
