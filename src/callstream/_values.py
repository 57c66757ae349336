"""The public values that go into a run and come out of it."""

import math
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field
from decimal import Decimal
from typing import Any, Literal

from ._json import Json
from ._usage import Usage
from .events import ToolFinished

_MIN_COUNTS = {
    "turns": 1,
    "retries": 0,
    "max_tokens_ceiling": 1,
    "output_tokens": 0,
    "tool_calls": 0,
    "concurrent_calls": 1,
    "result_chars": 1,
    "context_tokens": 1,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Bounds on one run, or on one prompt of a conversation. `None` means unlimited."""

    turns: int | None = 100
    """Accepted replies. Discarded replies count against `retries` instead."""
    retries: int | None = 4
    """Extra attempts at one reply, and extra attempts at a valid typed answer."""
    max_tokens_ceiling: int | None = None
    """The highest `max_tokens` to request. Defaults to the model's maximum."""
    output_tokens: int | None = None
    """Output tokens over all requests, discarded ones included."""
    tool_calls: int | None = None
    """Valid calls. Further calls are answered as not run."""
    concurrent_calls: int | None = 64
    """Handlers running at once. The others wait."""
    result_chars: int | None = 200_000
    """Characters of text in one result. Of a longer result, the model receives the head and the tail."""
    retry_timeout: float | None = 300.0
    """Seconds for which one reply waits out rate limits and overload (HTTP 429 and 529)."""
    run_timeout: float | None = None
    """Seconds from the start or resumption of a run until it is stopped with `LimitError`."""
    cost_usd: Decimal | float | None = None
    """No request starts once the run has cost this many US dollars."""
    context_tokens: int | None = None
    """The context size to stay under, if smaller than the model's context window."""

    def __post_init__(self) -> None:
        for name, minimum in _MIN_COUNTS.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < minimum):
                raise ValueError(f"Limits.{name} must be None or an integer of at least {minimum}, not {value!r}.")
        for name in ("retry_timeout", "run_timeout", "cost_usd"):
            if (value := getattr(self, name)) is None:
                continue
            if type(value) not in (int, float, Decimal) or not math.isfinite(value) or value < 0:
                raise ValueError(f"Limits.{name} must be None or a finite number of at least 0, not {value!r}.")
            object.__setattr__(self, name, Decimal(str(value)) if name == "cost_usd" else float(value))


@dataclass(frozen=True, slots=True)
class PendingCall:
    """A complete, valid call that waits for a decision."""

    id: str
    """Unique in the run, also for a call of a child agent."""
    name: str
    input: Json
    """The model's input after coercion, without defaults."""
    kind: Literal["approval", "external"] = "approval"
    arguments: Json = field(default_factory=dict)
    """Every value that the handler will receive, after defaults and validators, as JSON. Secrets are masked."""
    parent_call_ids: tuple[str, ...] = ()
    """The calls to child agents through which this call was made, outermost first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Approve:
    """Run the call with exactly the arguments that were shown, or with `input` in place of the model's input."""

    input: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Deny:
    """Do not run the call. The model is told the reason."""

    reason: str = ""


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The result of an external call: any value that a handler could return."""

    value: Any
    is_error: bool = False


Decision = Approve | Deny | ToolResult


@dataclass(frozen=True, slots=True)
class ProcessState:
    """The part of a result that only the process that produced it can use. Copies and serialisers leave it out."""

    tool_calls: list[ToolFinished] = field(default_factory=list)
    journal: Any = None
    """Where a paused run is stored. With a copy of an in-memory journal, one approval could take effect twice."""
    final_call: ToolFinished | None = None
    """The call that ends the run, if this process ran it, even before a pause."""
    argument_digests: Mapping[str, object] = field(default_factory=dict)
    """Of each pending call, so that an approval made from this result cannot cover values that replace these."""


@dataclass(frozen=True, kw_only=True)
class Result[Output = str]:
    """How a run ended, or where it paused."""

    text: str
    messages: list[Json] = field(repr=False)
    """The whole conversation as Messages API JSON. Pass it as `history` to continue."""
    usage: Usage
    stop_reason: str
    run_id: str
    pending: list[PendingCall]
    """The calls that wait for a decision. The run is paused if there are any."""
    _output: Output = field(repr=False)
    process_state: InitVar[ProcessState | None] = None

    def __post_init__(self, process_state: ProcessState | None) -> None:
        object.__setattr__(self, "process_state", process_state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"process_state": None}

    @property
    def output(self) -> Output:
        """The answer as the agent's `output` type, or the text if it has none. A paused run has no answer yet."""
        if self.pending:
            names = ", ".join(sorted({call.name for call in self.pending}))
            subject = "approval" if all(call.kind == "approval" for call in self.pending) else "the result"
            raise RuntimeError(f"The run is paused for {subject} of {names}. See result.pending and agent.resume().")
        return self._output

    @property
    def tool_calls(self) -> list[ToolFinished]:
        """The calls that this process ran since the run started or resumed, in the order in which they finished."""
        return get_process_state(self).tool_calls


def get_process_state(result: Result[Any]) -> ProcessState:
    return vars(result).get("process_state") or ProcessState()
