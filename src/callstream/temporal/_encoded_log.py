"""A run's log as bytes, one entry on each line, together with its state."""

from collections.abc import Mapping

from .._state.codec import Entry, decode_entry, encode_entry
from .._state.log import RunLog
from .._state.records import Record
from .._state.texts import TEMPLATES
from ..events import Event


class EncodedLog:
    def __init__(self, templates: Mapping[str, str] = TEMPLATES) -> None:
        self._log = RunLog(templates)
        self.state = self._log.state
        self.data = bytearray()
        self.entry_count = 0

    def append(self, item: Record | bytes) -> list[Event]:
        """Apply a record or an encoded entry, and store it with the texts that it rendered."""
        entry = decode_entry(item.decode().removesuffix("\n")) if isinstance(item, bytes) else Entry(item)
        text_count = len(entry.texts)
        events = self._log.apply_entry(entry)
        # A version 1 entry stays as it is: its texts are fixed, and the log's size determines when to continue as new.
        if isinstance(item, bytes) and (entry.templates or len(entry.texts) == text_count):
            self.data += item.removesuffix(b"\n") + b"\n"
        else:
            self.data += f"{encode_entry(entry)}\n".encode()
        self.entry_count += 1
        return events

    def extend(self, data: bytes) -> None:
        for line in data.splitlines():
            self.append(line)


def encode_records(*records: Record) -> bytes:
    return "".join(f"{encode_entry(Entry(record))}\n" for record in records).encode()


def decode_records(data: bytes) -> list[Record]:
    return [decode_entry(line.decode()).record for line in data.splitlines()]
