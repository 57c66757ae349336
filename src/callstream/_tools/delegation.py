"""What a call that is served by a child agent needs from the run that made it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from .._channel import Channel
from .._state.records import BudgetShared, CallDecided, ChildRecorded, PendingPlan, UsageReported

if TYPE_CHECKING:
    from .registry import ToolRegistry


class ParentRun(Protocol):
    """Implemented by the anyio driver, and by a Temporal activity."""

    channel: Channel | None

    async def load_child_log(self, call_id: str) -> tuple[list[str], list[CallDecided]]:
        """Returns the stored entries of this call's child, and the decisions that the child has yet to record."""

    def add_child_record(self, record: ChildRecorded | UsageReported) -> None:
        """Its usage counts toward `get_shared_budget` at once."""

    async def save_child_records(self) -> None:
        """Returns when every added record is durable, and raises if that cannot be."""

    def get_shared_budget(self) -> BudgetShared: ...


class ChildAgentHandler:
    """The base of the handler that `Agent.as_tool` makes, by which the planner recognises it."""

    registry: ToolRegistry


class ChildPaused(BaseException):
    """Unwinds a call whose child agent has paused. It is not an `Exception`, so that `around_call` lets it pass."""


@dataclass(slots=True)
class CallScope:
    parent: ParentRun
    around_calls: Sequence[Callable[..., Awaitable[Any]]]
    """Those of this agent and its ancestors, outermost first."""
    is_delegation: bool
    """False for an ordinary handler, which may call a child agent but cannot be paused and continued."""
    pending: Sequence[PendingPlan] = ()
    """Set when the child pauses."""
