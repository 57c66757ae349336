"""A worker's copies of run logs, so that a request downloads and applies only the entries that are new."""

from collections import OrderedDict
from typing import NamedTuple

from . import _version_1
from ._encoded_log import EncodedLog
from ._payloads import decode_log_position
from ._transfer import Handle, download_log

_MAX_CACHE_BYTES = 32_000_000  # Of encoded entries. Their states take about twice as much again.


class _CachedLog(NamedTuple):
    log: EncodedLog
    confirmed_size: int
    """What follows is this worker's own reply, which the workflow may have recorded later or not at all."""


class LogCache:
    def __init__(self) -> None:
        self._logs: OrderedDict[str, _CachedLog] = OrderedDict()  # By execution id, least recently used first.
        self._size = 0

    async def take_log(self, handle: Handle, payload: bytes) -> EncodedLog:
        """Returns the log as of the request whose input is `payload`. It leaves the cache, so a failure evicts it."""
        log, confirmed_size = self._remove(str(handle.run_id))
        entry_count, data = decode_log_position(payload), payload
        if entry_count is not None or _version_1.is_log_size(payload):
            data = bytes(log.data[:confirmed_size]) + await download_log(handle, confirmed_size)
        if _version_1.is_log_size(payload):
            entry_count = _version_1.count_entries_at_last_request(data)
        if not data.startswith(log.data) or (entry_count is not None and log.entry_count >= entry_count):
            log = EncodedLog()
        # Entries past entry_count can come from a workflow task that has not been committed.
        new_count = None if entry_count is None else entry_count - log.entry_count
        for line in data[len(log.data) :].splitlines()[:new_count]:
            log.append(line)
        return log

    def put_log(self, handle: Handle, log: EncodedLog, confirmed_size: int) -> None:
        self._remove(execution_id := str(handle.run_id))
        self._logs[execution_id] = _CachedLog(log, confirmed_size)
        self._size += len(log.data)
        while self._size > _MAX_CACHE_BYTES:
            self._remove(next(iter(self._logs)))

    def _remove(self, execution_id: str) -> _CachedLog:
        cached = self._logs.pop(execution_id, None) or _CachedLog(EncodedLog(), 0)
        self._size -= len(cached.log.data)
        return cached
