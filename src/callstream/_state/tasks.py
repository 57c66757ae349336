"""What a driver needs in order to carry out a step. A task is a snapshot, and is not stored."""

from collections.abc import Set
from dataclasses import dataclass

from .._json import Json
from .records import CallPlan, WaitTimedOut


@dataclass(frozen=True, slots=True)
class RequestOptions:
    """What varies between the requests of a run, apart from the messages."""

    model_index: int = 0
    """0 is the agent's model, and n is `fallback_models[n - 1]`."""
    use_max_tokens_limit: bool = False
    remaining_output_tokens: int | None = None
    max_tokens_cap: int | None = None
    """Set once the API has said that the input and `max_tokens` together must fit in the context window."""
    container_id: str | None = None
    delay_seconds: float = 0.0
    """How long to wait first, before jitter."""
    delay_reason: str = ""
    max_wait_seconds: float | None = None
    """How long throttling may block this attempt."""
    fallback_wait_seconds: float | None = None
    """How long overload may block this attempt before the run moves to the next model."""
    is_first_request: bool = True
    is_conversation: bool = False
    allow_forced_tool_choice: bool = True
    is_summary: bool = False
    disable_tools: bool = False
    thinking_recovery: int = 0
    """How many times the API has rejected this conversation's thinking signatures."""
    has_citations: bool = False
    requires_price: bool = False
    capabilities: Json | None = None


@dataclass(frozen=True, slots=True)
class RequestTask:
    messages: list[Json]
    """A message is never mutated, and is the same object in each request until the context is reduced."""
    options: RequestOptions
    turn: int
    removed_tool_names: Set[str] = frozenset()
    open_call_ids: Set[str] = frozenset()
    """Of background calls. A reply that reuses one is unusable, since results are matched by id."""


@dataclass(frozen=True, slots=True)
class CallTask:
    plan: CallPlan
    block: Json | None
    """None for a speculative call, whose arguments the planner still holds."""
    turn: int


@dataclass(frozen=True, slots=True)
class TimerTask:
    """Apply `record` after `seconds`."""

    seconds: float
    record: WaitTimedOut


type Task = RequestTask | CallTask | TimerTask
