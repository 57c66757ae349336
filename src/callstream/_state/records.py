"""What can happen to a run. Applying the same records in the same order always gives the same state.

`codec.py` defines their stored names, so the names here can change freely.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from .._json import Json
from .._usage import Usage
from .._values import Limits

type Content = str | list[Json]
Status = Literal["running", "paused", "finished", "failed"]

_NO_USAGE = Usage()


@dataclass(frozen=True, slots=True)
class RunSettings:
    """The part of an agent's configuration that the state's decisions depend on."""

    limits: Limits
    context_windows: Sequence[int] = ()
    """In tokens, for the model and each fallback model. Without any, the context size is not managed."""
    prefix_bytes: int = 0
    """The size of the tool definitions and the system prompt."""
    uses_server_compaction: bool = False
    models: Sequence[str] = ()
    """The ids that `context_windows` belong to."""
    background_tool_names: Sequence[str] | None = None
    """The API rejects the status `running` for any other tool. None leaves every status as it is."""


@dataclass(frozen=True, slots=True)
class CallPlan:
    """What the state must know about a call. Its input stays in the reply's block."""

    id: str
    name: str
    rejection_message: str | None = None
    """Why the call cannot run, for the model."""
    is_read_only: bool = False
    lock_key: str | None = None
    requires_approval: bool = False
    is_retry_safe: bool = False
    """Whether it may run again after an attempt whose outcome is unknown."""
    is_background: bool = False
    is_external: bool = False
    is_delegation: bool = False
    """Whether the handler is a child agent. Its records are stored with this run's, so it continues after a restart."""
    ends_run: bool = False
    wait_timeout_seconds: float | None = None
    """Set for a call to the API's wait tool, which has no handler."""
    normalized_input: Json | None = None
    """The input after coercion, if that differs. This and the next three are set only for calls that can be pending."""
    arguments: Json | None = None
    argument_digests: dict[str, str] | None = None
    """By parameter name. Unlike `arguments`, they also change when a masked secret does."""
    generated_defaults: Any = None


@dataclass(frozen=True, slots=True)
class PendingPlan:
    """A pending call of this run or of a child agent."""

    plan: CallPlan
    kind: Literal["approval", "external"]
    block: Json
    """Its `tool_use` block, with the edited input if there is one."""
    parent_call_ids: Sequence[str] = ()
    parent_tool_names: Sequence[str] = ()

    @property
    def id(self) -> str:
        return "/".join((*self.parent_call_ids, self.plan.id))


@dataclass(frozen=True, slots=True)
class Rejection:
    """Why the API rejected a request that can succeed once it is changed."""

    kind: Literal["context", "size", "max_tokens", "media", "thinking"]
    token_count: int | None = None
    token_limit: int | None = None
    paths: Sequence[Sequence[str | int]] = ()
    """Of the rejected blocks in the request body, such as `["messages", 2, "content", 0]`."""
    max_image_pixels: int | None = None


# Input from the caller


@dataclass(frozen=True, slots=True)
class RunStarted:
    history: list[Json]
    prompt: Content | None
    settings: RunSettings
    is_conversation: bool = False


@dataclass(frozen=True, slots=True)
class PromptAdded:
    """The next prompt of a conversation. It supersedes every open call."""

    prompt: Content
    settings: RunSettings | None = None
    """None if they are unchanged."""


@dataclass(frozen=True, slots=True)
class RunResumed:
    """The run has a new owner. Whatever the previous owner had in flight is lost."""

    settings: RunSettings
    plans: Sequence[CallPlan] = ()
    """For the unfinished calls whose plans differ under the new owner's tools."""


@dataclass(frozen=True, slots=True)
class UserMessageQueued:
    content: Content


@dataclass(frozen=True, slots=True)
class CallDecided:
    call_id: str
    kind: Literal["approve", "deny", "result"]
    content: Content = ""
    """The reason for a denial, or the result of an external call."""
    is_error: bool = False
    output: Any = None
    edited_input: Json | None = None
    plan: CallPlan | None = None
    """The plan that an approval covers, where that may not be the call's current plan."""


@dataclass(frozen=True, slots=True)
class RunTimedOut:
    """`Limits.run_timeout` has elapsed."""


@dataclass(frozen=True, slots=True)
class RunStopped:
    """The user stopped the run. It fails, so that nothing resumes it as interrupted, and its pending calls lapse."""


@dataclass(frozen=True, slots=True)
class PromptIdentified:
    """A client's id for the latest prompt, by which a repeated request is recognised. The state ignores it."""

    message_id: str


# Requests


@dataclass(frozen=True, slots=True)
class SendRequest:
    """A step: request the next reply."""


@dataclass(frozen=True, slots=True)
class CallParsed:
    """A complete call in a reply that is still streaming."""

    plan: CallPlan


@dataclass(frozen=True, slots=True)
class ReplyReceived:
    content: list[Json]
    stop_reason: str
    usage: Usage = _NO_USAGE
    calls: Sequence[CallPlan] = ()
    runs_calls: bool = False
    """Whether the reply ended in a way that lets its calls run: see `stop_reasons.can_run_calls`."""
    is_summary: bool = False
    used_max_tokens_limit: bool = False
    """Whether the request asked for the highest `max_tokens` available."""
    container_id: str | None = None
    stop_details: Json | None = None
    output_validation_errors: str | None = None
    request_id: str | None = None
    message_id: str | None = None
    model: str | None = None
    raw_usage: Json | None = None
    context_tokens: int = 0
    capabilities: Json | None = None
    """Opaque to the state, which passes it to later requests. None if it is unchanged."""


@dataclass(frozen=True, slots=True)
class RequestFailed:
    reason: str
    message: str
    is_retryable: bool = False
    usage: Usage = _NO_USAGE
    retry_after_seconds: float | None = None
    request_id: str | None = None
    status_code: int | None = None
    error_type: str | None = None
    throttle: Literal["rate_limit", "overload"] | None = None
    waited_seconds: float = 0.0
    """How long throttling delayed this attempt."""
    rejection: Rejection | None = None
    sdk_retry_count: int = 0
    """Only in records of format version 1, under which the SDK's own retries counted toward `Limits.retries`."""


# Calls


@dataclass(frozen=True, slots=True)
class RunCall:
    """A step: run this call's handler."""

    call_id: str


@dataclass(frozen=True, slots=True)
class CallStartCancelled:
    """The run stopped after recording `RunCall`, but before the handler began."""

    call_id: str


@dataclass(frozen=True, slots=True)
class CallReplanned:
    """The handler did not begin, because the tool has changed since the call was planned."""

    plan: CallPlan


@dataclass(frozen=True, slots=True)
class CallInterrupted:
    """The task or worker that ran the call was lost, so its outcome is unknown."""

    call_id: str


@dataclass(frozen=True, slots=True)
class CallSuspended:
    """The child agent that serves this call has paused."""

    call_id: str
    pending: Sequence[PendingPlan]


@dataclass(frozen=True, slots=True)
class WaitTimedOut:
    call_id: str


@dataclass(frozen=True, slots=True)
class CallFinished:
    call_id: str
    content: Content
    is_error: bool = False
    output: Any = None
    """The handler's value as JSON, for a call that ends the run."""


# Child agents and budgets


@dataclass(frozen=True, slots=True)
class ChildRecorded:
    """New entries in the log of the child agent that serves this call."""

    call_id: str
    entries: Sequence[str]
    usage: Usage = _NO_USAGE
    decision_count: int = 0
    """How many of the decisions that wait for the child these entries contain."""


@dataclass(frozen=True, slots=True)
class UsageReported:
    """Usage that no other record carries, such as that of a cancelled request."""

    usage: Usage


@dataclass(frozen=True, slots=True)
class BudgetShared:
    """What remains of the limits that a child agent shares with its parent and siblings. None means unlimited."""

    output_tokens: int | None = None
    tool_calls: int | None = None
    cost_usd: Decimal | None = None


Step = SendRequest | RunCall
"""A step is a record too. A driver records it, and only then carries it out."""

CallOutcome = CallFinished | CallReplanned | CallInterrupted | CallSuspended

Record = (
    RunStarted
    | PromptAdded
    | RunResumed
    | UserMessageQueued
    | CallDecided
    | RunTimedOut
    | RunStopped
    | PromptIdentified
    | CallParsed
    | ReplyReceived
    | RequestFailed
    | CallStartCancelled
    | WaitTimedOut
    | ChildRecorded
    | UsageReported
    | BudgetShared
    | CallOutcome
    | Step
)
