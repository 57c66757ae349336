"""A SQLite journal's file: its schema, and the thread that runs transactions on it."""

import os
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from filelock import Timeout

from .._errors import JournalError
from ._sqlite_ownership import BUSY_TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS, RunOwnership, make_file_lock

_APPLICATION_ID = int.from_bytes(b"call")
# The statements at index n upgrade schema version n. Each record carries its own format version.
_MIGRATIONS = (
    (
        "CREATE TABLE runs (number INTEGER PRIMARY KEY, id TEXT UNIQUE, status TEXT, updated REAL)",
        "CREATE TABLE records (run INTEGER, position INTEGER, json TEXT, PRIMARY KEY (run, position))",
        f"PRAGMA application_id = {_APPLICATION_ID}",
    ),
    (
        "CREATE TABLE tombstones (number INTEGER PRIMARY KEY, id_hash BLOB UNIQUE, expires REAL)",
        "CREATE INDEX tombstones_by_expiry ON tombstones (expires)",
        "CREATE INDEX runs_by_status ON runs (status)",
    ),
)
_SCHEMA_VERSION = len(_MIGRATIONS)
# WAL is faster, but depends on a POSIX lock being held between transactions: see `make_file_lock`.
_PRAGMAS = ("journal_mode = TRUNCATE", "synchronous = FULL", "fullfsync = ON", "secure_delete = ON")
_ATTEMPT_TIMEOUT_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class _Job:
    function: Callable[[sqlite3.Connection], Any]
    future: Future[Any]
    deadline: float


class Database:
    """Shared by all of a process's journals on one path, so that threads and descriptors are bounded per file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock_directory = Path(f"{path}-locks")
        self.reset_process_state()

    def reset_process_state(self) -> None:
        """Start with no jobs and no runs, as a forked child must."""
        self.ownership = RunOwnership(self._lock_directory)
        self.transaction_mutex = threading.Lock()
        # Every schema version must lock this file name, or a migration could overlap another release's transaction.
        self._transaction_lock = make_file_lock(self._lock_directory / "turn")
        self._queue_mutex = threading.Lock()
        self._queue: list[_Job] = []
        self._has_worker = False

    def submit_job[T](self, function: Callable[[sqlite3.Connection], T]) -> Future[T]:
        """Run `function` in an exclusive transaction. Jobs that are queued together share it, and its fsync calls.

        The future can be cancelled until all locks are held. From then on the job no longer waits for other processes,
        and every later job sees its outcome.
        """
        job = _Job(function, Future(), time.monotonic() + BUSY_TIMEOUT_SECONDS)
        with self._queue_mutex:
            if not self._has_worker:
                threading.Thread(target=self._process_queue, name="callstream-sqlite", daemon=True).start()
                self._has_worker = True
            self._queue.append(job)
        return job.future

    def _process_queue(self) -> None:
        batch: list[_Job] = []
        while True:
            with self._queue_mutex:
                batch = [job for job in batch + self._queue if not job.future.done()]
                self._queue.clear()
                if not batch:
                    self._has_worker = False
                    return
            try:
                self._run_batch(batch)
            except Exception as error:
                if _is_busy_error(error) and not any(job.future.running() for job in batch):
                    now = time.monotonic()
                    timeout = TimeoutError(f"locked by another process for {BUSY_TIMEOUT_SECONDS} s")
                    _fail_jobs([job for job in batch if job.deadline < now], timeout)
                    time.sleep(POLL_INTERVAL_SECONDS)
                else:
                    _fail_jobs(batch, error)

    def _run_batch(self, batch: list[_Job]) -> None:
        with self.transaction_mutex, self._open_transaction() as connection:
            results = [(job, _run_job(job, connection)) for job in batch if job.future.set_running_or_notify_cancel()]
        for job, result in results:
            if not job.future.done():
                job.future.set_result(result)

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Use a new connection, so that there is none for the user to close or for a forked child to inherit."""
        self._lock_directory.mkdir(0o700, parents=True, exist_ok=True)
        with self._transaction_lock:
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)
            with closing(sqlite3.connect(self._path, timeout=_ATTEMPT_TIMEOUT_SECONDS, autocommit=True)) as connection:
                version = self._read_schema_version(connection)
                if self._path.stat().st_mode & 0o077:
                    self._path.chmod(0o600)  # SQLite gives its rollback file the same mode.
                for pragma in _PRAGMAS:
                    connection.execute(f"PRAGMA {pragma}")
                connection.execute("BEGIN EXCLUSIVE")  # With IMMEDIATE, the commit could wait for a reader.
                for next_version, statements in enumerate(_MIGRATIONS[version:], version + 1):
                    for statement in (*statements, f"PRAGMA user_version = {next_version}"):
                        connection.execute(statement)
                yield connection
                connection.execute("COMMIT")

    def _read_schema_version(self, connection: sqlite3.Connection) -> int:
        """Return 0 for an empty file. Raise `JournalError` unless it is a journal that this release can read."""
        application_id, version, schema_change_count = (
            int(connection.execute(f"PRAGMA {name}").fetchone()[0])
            for name in ("application_id", "user_version", "schema_version")
        )
        if application_id != _APPLICATION_ID and (application_id or version or schema_change_count):
            raise JournalError(
                f"{self._path} is another program's database: it has application_id={application_id}, "
                f"expected {_APPLICATION_ID}. Use a separate file for the journal."
            )
        if version > _SCHEMA_VERSION:
            raise JournalError(
                f"{self._path} has schema version {version}, and this release supports up to {_SCHEMA_VERSION}. "
                "Upgrade callstream."
            )
        return version


def _run_job(job: _Job, connection: sqlite3.Connection) -> Any:
    """Confine an error to its job, unless SQLite has rolled back the whole transaction."""
    result = None
    connection.execute("SAVEPOINT job")
    try:
        result = job.function(connection)
    except Exception as error:
        if not connection.in_transaction:
            raise
        connection.execute("ROLLBACK TO job")
        job.future.set_exception(error)
    connection.execute("RELEASE job")
    return result


def _fail_jobs(jobs: list[_Job], error: Exception) -> None:
    for job in jobs:
        with suppress(InvalidStateError):  # The job was cancelled, or has its own error.
            job.future.set_exception(error)


def _is_busy_error(error: Exception) -> bool:
    return isinstance(error, Timeout) or getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


_databases = WeakValueDictionary[Path, Database]()
_databases_mutex = threading.Lock()
_fork_locks = ExitStack()


def get_database(path: Path) -> Database:
    with _databases_mutex:
        return _databases.setdefault(path, Database(path))


def _pause_transactions() -> None:
    """A child forked during a transaction would inherit SQLite's lock state without the thread that releases it."""
    _databases_mutex.acquire()
    for database in _databases.values():
        _fork_locks.enter_context(database.transaction_mutex)


def _resume_transactions() -> None:
    _fork_locks.close()
    _databases_mutex.release()


def _reset_databases() -> None:
    _resume_transactions()
    for database in _databases.values():
        database.reset_process_state()


if sys.platform != "win32":
    os.register_at_fork(
        before=_pause_transactions, after_in_parent=_resume_transactions, after_in_child=_reset_databases
    )
