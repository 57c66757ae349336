"""Store runs, so that they can be resumed after a pause or a crash."""

from .._errors import JournalError, RunBusy, RunExists, RunNotFound
from .._state.records import Status
from ._memory import MemoryJournal
from ._protocol import Journal, RunInfo
lazy from ._postgres import PostgresJournal
lazy from ._sqlite import SQLiteJournal

__all__ = [
    "Journal",
    "JournalError",
    "MemoryJournal",
    "PostgresJournal",
    "RunBusy",
    "RunExists",
    "RunInfo",
    "RunNotFound",
    "SQLiteJournal",
    "Status",
]
