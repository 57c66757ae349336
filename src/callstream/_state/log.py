"""A run's state together with the entries that produced it."""

from collections.abc import Callable, Mapping, Sequence

from .._errors import JournalError, RunNotFound
from ..events import Event
from .codec import Entry, decode_entry
from .records import Record
from .run import RunState
from .texts import TEMPLATES, Texts

type Observer = Callable[[Record, list[Event]], None]
"""Receives each replayed record with its events."""


class RunLog:
    def __init__(self, templates: Mapping[str, str] = TEMPLATES) -> None:
        """`templates` are used for new records."""
        self._templates = templates
        self._texts = Texts(templates)
        self._new_entries: list[Entry] = []
        self.state = RunState(self._texts)

    def append(self, record: Record) -> list[Event]:
        """Apply a new record, and keep its entry for `take_entries`."""
        entry = Entry(record)
        events = self.apply_entry(entry)
        self._new_entries.append(entry)
        return events

    def apply_entry(self, entry: Entry) -> list[Event]:
        """Apply a stored entry. Any text that it lacks is rendered and added to it."""
        self._texts.templates, self._texts.rendered = entry.templates or self._templates, entry.texts
        return self.state.apply(entry.record)

    def replay(self, run_id: str, lines: Sequence[str], *, start: int = 0, observe: Observer | None = None) -> None:
        for index in range(start, len(lines)):
            entry = decode_entry(lines[index], f"record {index} of run {run_id!r}")
            try:
                events = self.apply_entry(entry)
            except (KeyError, ValueError, TypeError, AttributeError) as error:
                raise JournalError(f"The records of run {run_id!r} are incomplete or out of order.") from error
            if observe is not None:
                observe(entry.record, events)

    def take_entries(self) -> list[Entry]:
        entries, self._new_entries = self._new_entries, []
        return entries


def replay_log(run_id: str, lines: Sequence[str], observe: Observer | None = None) -> RunLog:
    if not lines:
        raise RunNotFound(run_id)
    log = RunLog()
    log.replay(run_id, lines, observe=observe)
    return log
