"""The `Journal` protocol."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Protocol

from .._json import Json
from .._state.log import replay_log
from .._state.records import Status
from .._values import PendingCall


@dataclass(frozen=True, slots=True)
class RunInfo:
    run_id: str
    status: Status | Literal["interrupted"]
    """`interrupted` means that the stored status is `running` and the run has no owner."""
    updated: datetime


class Journal(Protocol):
    """A store of records, which are opaque text. Subclass it to inherit `transcript` and `pending`.

    `callstream.testing.JournalSuite` checks a store against this protocol. A method that waits for a lock or a
    server should be cancellable, and a cancelled `claim` must leave the run without an owner.
    """

    @abstractmethod
    async def claim(self, run_id: str) -> list[str]:
        """Become the run's only owner, until `release` or the end of this process, and return its records.

        A new run has no records. Raises `RunBusy` without waiting if the run has an owner, even in this process.
        """

    @abstractmethod
    async def append(self, run_id: str, records: Sequence[str], status: Status) -> None:
        """Store `records` and `status` atomically, and return when they are durable. Only the owner calls this."""

    @abstractmethod
    async def release(self, run_id: str) -> None:
        """End the ownership that `claim` started."""

    @abstractmethod
    async def read(self, run_id: str) -> list[str]:
        """Return the run's records in order, without claiming it. An unknown run has no records."""

    @abstractmethod
    async def runs(self) -> list[RunInfo]:
        """List every run that has records, oldest first."""

    @abstractmethod
    async def delete(self, run_id: str) -> None:
        """Raises `RunBusy` if the run has an owner, and `RunNotFound` if it has no records."""

    async def transcript(self, run_id: str) -> list[Json]:
        """The run's messages as they stand, in a form that can be sent."""
        return replay_log(run_id, await self.read(run_id)).state.build_messages()

    async def pending(self, run_id: str) -> list[PendingCall]:
        """The run's calls that wait for a decision."""
        return replay_log(run_id, await self.read(run_id)).state.get_pending_calls()
