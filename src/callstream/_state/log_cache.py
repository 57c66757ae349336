"""Keep the state of recent conversations and paused runs, so that continuing one does not replay its whole log."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from .log import RunLog, replay_log

_MAX_CHARS = 32_000_000
_MAX_LOG_COUNT = 256


class _CachedLog(NamedTuple):
    log: RunLog
    lines: Sequence[str]
    char_count: int


class LogCache:
    """The journal stays authoritative: a cached log is used only if the journal still starts with its lines."""

    def __init__(self) -> None:
        self._logs: OrderedDict[str, _CachedLog] = OrderedDict()

    def take(self, run_id: str, lines: Sequence[str]) -> RunLog:
        """Returns the log of `lines`, which the caller then owns."""
        cached = self._logs.pop(run_id, None)
        if cached is None or lines[: len(cached.lines)] != cached.lines:
            return replay_log(run_id, lines)
        cached.log.replay(run_id, lines, start=len(cached.lines))
        return cached.log

    def put(self, run_id: str, log: RunLog, lines: Sequence[str]) -> None:
        """The caller must keep no reference to anything that is mutable in the log's state."""
        self._logs[run_id] = _CachedLog(log, lines, sum(map(len, lines)))
        with suppress(KeyError):  # Another thread has emptied the cache.
            char_count = sum(cached.char_count for cached in list(self._logs.values()))
            while char_count > _MAX_CHARS or len(self._logs) > _MAX_LOG_COUNT:
                char_count -= self._logs.popitem(last=False)[1].char_count
