"""`MemoryJournal`, which also holds a paused run whose agent has no journal."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from .._errors import RunBusy, RunNotFound
from .._state.records import Status
from ._listing import TOMBSTONE_SECONDS, ListedStatus, validate_filters
from ._protocol import Journal, RunInfo

_run_numbers = itertools.count(1)


@dataclass(slots=True)
class _Run:
    number: int
    info: RunInfo
    records: list[str]


class MemoryJournal(Journal):
    """Stores runs for the lifetime of this object."""

    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}
        self._owners: dict[str, object] = {}
        self._tombstones = OrderedDict[str, tuple[int, float]]()  # Run number and expiry time, by run id.

    async def claim(self, run_id: str) -> list[str]:
        if self._owners.setdefault(run_id, token := object()) is not token:  # Atomic, and therefore thread-safe.
            raise RunBusy(run_id)
        return await self.read(run_id)

    async def append(self, run_id: str, records: Sequence[str], status: Status) -> None:
        info = RunInfo(run_id, status, datetime.now(UTC))
        run = self._runs.setdefault(run_id, _Run(next(_run_numbers), info, []))
        run.records.extend(records)
        run.info = info

    async def release(self, run_id: str) -> None:
        self._owners.pop(run_id, None)

    async def read(self, run_id: str) -> list[str]:
        return list(run.records) if (run := self._runs.get(run_id)) else []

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
        after_number = 0 if after is None else self._get_run_number(after)
        infos = (
            self._get_current_info(run.info)
            for run in list(self._runs.values())
            if run.number > after_number and run.info.run_id.startswith(prefix or "")
        )
        return list(itertools.islice((info for info in infos if status in (None, info.status)), limit))

    async def delete(self, run_id: str) -> None:
        if run_id in self._owners:
            raise RunBusy(run_id)
        if (run := self._runs.pop(run_id, None)) is None:
            raise RunNotFound(run_id)
        now = time.monotonic()
        self._tombstones[run_id] = (run.number, now + TOMBSTONE_SECONDS)
        self._tombstones.move_to_end(run_id)
        while next(iter(self._tombstones.values()))[1] < now:
            self._tombstones.popitem(last=False)

    def _get_run_number(self, run_id: str) -> int:
        if run := self._runs.get(run_id):
            return run.number
        if tombstone := self._tombstones.get(run_id):
            return tombstone[0]
        raise RunNotFound(run_id)

    def _get_current_info(self, info: RunInfo) -> RunInfo:
        is_interrupted = info.status == "running" and info.run_id not in self._owners
        return replace(info, status="interrupted") if is_interrupted else info
