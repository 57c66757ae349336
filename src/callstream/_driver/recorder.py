"""Where a driver's log entries go: to a journal, or for a child agent, to its parent's log."""

import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

import anyio

from .._event_loop import create_event
from .._log import log_event
from .._state.codec import Entry, encode_entry
from .._state.records import Status
from .._usage import Usage
from ..journal import Journal, MemoryJournal

_JOURNAL_TIMEOUT_SECONDS = 60
_CANCELLED_TIMEOUT_SECONDS = 2


class Recorder(Protocol):
    journal: Journal | None
    error: Exception | None
    """Why a write failed. No write follows it, since it may have been stored, or have left a gap."""
    lines: list[str]
    """The run's entries in `journal`."""
    is_cancelled: bool
    """Shortens the timeout of the remaining writes."""

    async def claim(self) -> list[str]: ...

    def add(self, entries: list[Entry], usage: Usage) -> None:
        """`usage` is the run's total after these entries."""

    async def save(self, status: Status) -> None:
        """Returns when every added entry is durable, or `error` is set."""

    async def release(self) -> None: ...


class JournalRecorder:
    """Without a journal it only collects the entries, in case the run pauses."""

    def __init__(self, journal: Journal | None, run_id: str) -> None:
        self.journal = journal
        self.error: Exception | None = None
        self.is_cancelled = False
        self.lines: list[str] = []
        self._run_id = run_id
        self._unsaved: list[Entry] = []
        self._is_owner = False
        self._write_lock: anyio.Lock | None = None  # Child agents save through their parent, concurrently.

    async def claim(self) -> list[str]:
        async def claim_run(journal: Journal) -> None:
            self.lines = list(await journal.claim(self._run_id))
            self._is_owner, self._write_lock = True, anyio.Lock(fast_acquire=True)

        await self._run_shielded(claim_run)
        return self.lines

    def add(self, entries: list[Entry], usage: Usage) -> None:
        self._unsaved += entries

    async def save(self, status: Status) -> None:
        async def append_entries(journal: Journal) -> None:
            assert self._write_lock is not None
            async with self._write_lock:
                if self._unsaved and self.error is None:
                    entries, self._unsaved = self._unsaved, []
                    try:
                        await journal.append(self._run_id, lines := [*map(encode_entry, entries)], status)
                        self.lines += lines
                    except BaseException as error:
                        message = f"Journal.append() for run {self._run_id!r} was interrupted before it returned."
                        self.error = error if isinstance(error, Exception) else TimeoutError(message)
                        raise

        if status == "paused" and self.journal is None:
            self.journal = MemoryJournal()  # It holds text, which no change to a `Result` can reach.
            await self.claim()
        if self._write_lock and (self._unsaved or self._write_lock.locked()) and self.error is None:
            try:
                await self._run_shielded(append_entries)
            except Exception as error:
                self.error = self.error or error

    async def release(self) -> None:
        """A failure is only logged. It must not replace the run's result, or its error and messages."""
        if self._is_owner:
            self._is_owner = False
            try:
                await self._run_shielded(lambda journal: journal.release(self._run_id))
            except Exception as error:
                log_event(logging.ERROR, "journal_release_failed", run_id=self._run_id, error=type(error).__name__)

    async def _run_shielded(self, operation: Callable[[Journal], Awaitable[None]]) -> None:
        """In a task of its own, because asyncio's `cancel` and `timeout` ignore an anyio shield."""
        if self.journal is None:
            return
        timeout = _CANCELLED_TIMEOUT_SECONDS if self.is_cancelled else _JOURNAL_TIMEOUT_SECONDS
        scope = anyio.CancelScope(deadline=anyio.current_time() + timeout, shield=True)
        finished, errors = create_event(), list[Exception]()

        async def run_operation(journal: Journal) -> None:
            try:
                with scope:
                    await operation(journal)
                if scope.cancelled_caught:
                    raise TimeoutError(f"The journal did not respond within {timeout} s.")
            except Exception as error:
                errors.append(error)
            finally:
                finished.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run_operation, self.journal)
            try:
                await finished.wait()
            finally:
                if not finished.is_set():
                    self.is_cancelled = True
                    scope.deadline = min(scope.deadline, anyio.current_time() + _CANCELLED_TIMEOUT_SECONDS)
        if errors:
            raise errors[0]
