"""Which process owns which run of a SQLite journal, with one file descriptor for any number of runs.

A process holds a lock on its owner file while it owns any run, and the operating system releases that lock when the
process dies. Each owned run has a claim file that contains the owner file's name. None of this touches the database,
so `RunBusy` and a release never wait for a transaction.
"""

import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import anyio
from filelock import FileLock, Timeout

from .._errors import RunBusy
from ._run_ids import hash_run_id

BUSY_TIMEOUT_SECONDS = 30
POLL_INTERVAL_SECONDS = 0.001


def make_file_lock(path: Path) -> FileLock:
    """Make a non-blocking lock that `filelock` does not pass to a forked child.

    SQLite's POSIX locks are insufficient: a process loses them when any of its code closes the file, as a tool that
    searches the directory does.
    """
    return FileLock(path, mode=0o600, blocking=False, thread_local=False, fallback_to_soft=False)


class RunOwnership:
    def __init__(self, lock_directory: Path) -> None:
        self._lock_directory = lock_directory
        self._owner_path = lock_directory / f"{uuid.uuid4().hex}.owner"
        self._owner_lock: FileLock | None = None
        self._run_ids: set[str] = set()
        self._mutex = threading.Lock()

    async def acquire(self, run_id: str) -> None:
        """Raise `RunBusy` if the run has an owner. A cancelled call acquires nothing."""
        deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
        self._lock_directory.mkdir(0o700, parents=True, exist_ok=True)
        while True:
            try:
                with self._make_claims_lock():
                    if self._has_live_owner(run_id):
                        raise RunBusy(run_id)
                    return self._write_claim(run_id)
            except Timeout:
                if time.monotonic() > deadline:
                    raise
            await anyio.sleep(POLL_INTERVAL_SECONDS)

    def release(self, run_id: str) -> None:
        with self._mutex:
            if run_id not in self._run_ids:
                return
            # A claim file that cannot be removed becomes stale when the owner lock is released.
            with suppress(OSError):
                if (claim_path := self._get_claim_path(run_id)).read_text() == self._owner_path.name:
                    claim_path.unlink()
            self._run_ids.remove(run_id)
            if not self._run_ids:
                self._release_owner_lock()

    def is_owned_by_this_process(self, run_id: str) -> bool:
        return run_id in self._run_ids

    def is_owned(self, run_id: str) -> bool:
        """Whether any live process owns the run. This can block, so call it from the database thread."""
        if run_id in self._run_ids:
            return True
        lock = self._make_claims_lock()
        with lock.acquire(BUSY_TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS, blocking=True):
            return self._has_live_owner(run_id)

    def _make_claims_lock(self) -> FileLock:
        """Serialize claims and probes: a probe locks a dead owner's file, which a second probe would take as live."""
        return make_file_lock(self._lock_directory / "claims")

    def _has_live_owner(self, run_id: str) -> bool:
        if run_id in self._run_ids:
            return True
        try:
            owner_name = self._get_claim_path(run_id).read_text(errors="replace")
        except FileNotFoundError:
            return False
        owner_id = owner_name.removesuffix(".owner")
        if not owner_id.isalnum() or owner_name == self._owner_path.name:
            return False  # Left by an interrupted write or a failed release.
        owner_path = self._lock_directory / f"{owner_id}.owner"
        try:
            with make_file_lock(owner_path):
                pass
        except Timeout:
            return True
        owner_path.unlink(missing_ok=True)
        return False

    def _write_claim(self, run_id: str) -> None:
        with self._mutex:
            try:
                if self._owner_lock is None or not self._owner_path.exists():
                    self._release_owner_lock()
                    self._owner_lock = make_file_lock(self._owner_path)
                    self._owner_lock.acquire()
                with open(self._get_claim_path(run_id), "w", opener=_open_private_file) as claim_file:
                    claim_file.write(self._owner_path.name)
                self._run_ids.add(run_id)
            finally:
                if not self._run_ids:
                    self._release_owner_lock()

    def _release_owner_lock(self) -> None:
        if self._owner_lock is not None:
            self._owner_lock.release()
            self._owner_lock = None
            with suppress(OSError):
                self._owner_path.unlink()

    def _get_claim_path(self, run_id: str) -> Path:
        return self._lock_directory / f"{hash_run_id(run_id).hex()}.claim"


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
