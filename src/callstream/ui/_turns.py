"""A prompt and its replies, as a page displays them.

Invariants that the encoders rely on:
- Only the last step of a turn can be unaccepted. It can be removed, or replaced by one with another `attempt`.
- Otherwise steps, parts and fragments are only appended, and a call's outcome is set once.
"""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from .. import events
from .._errors import ContextOverflowError, LimitError, ModelError, RefusedError, RunError, TruncatedError
from .._json import Json, dump_json
from .._state.records import CallDecided
from .._state.texts import TEMPLATES
from .._usage import Usage
from .._values import PendingCall

type TurnStatus = Literal["running", "paused", "finished", "failed", "stopped", "interrupted"]
type Outcome = Literal["succeeded", "failed", "denied", "outcome_unknown", "not_run"]
type CallState = Literal["streaming", "active", "waiting", "approval", "external"] | Outcome

# An exception's own message can quote a request or a server, so a client receives only these.
_ERROR_MESSAGES: dict[type[RunError], str] = {
    ContextOverflowError: "The message is too large for the model.",
    LimitError: "The reply reached a limit before it finished.",
    ModelError: "The request to the model failed.",
    RefusedError: "The model declined to answer.",
    TruncatedError: "The reply exceeded the maximum length.",
}
_DEFAULT_ERROR_MESSAGE = "The reply failed."
_INTERRUPTED_MESSAGE = "The reply was interrupted on the server. Reconnect to continue it."
OUTCOME_MESSAGES: dict[CallState, str] = {
    "outcome_unknown": TEMPLATES["outcome_unknown"],
    "not_run": TEMPLATES["not_started"],
}


@dataclass(slots=True, eq=False)
class TextPart:
    kind: Literal["text", "reasoning"]
    fragments: list[str]

    @property
    def text(self) -> str:
        return "".join(self.fragments)


@dataclass(slots=True, eq=False)
class CallPart:
    id: str
    name: str
    fragments: list[str] = field(default_factory=list)
    input: Json | None = None
    """None while it streams. For a call that has been pending, the arguments that its handler receives."""
    is_started: bool = False
    progress: Json | None = None
    pending: PendingCall | None = None
    approval_id: str | None = None
    """It covers the arguments, so that a stale page cannot approve values that it never displayed. It also covers
    `decision_count`, because a change to a masked secret voids an approval too."""
    decision: CallDecided | None = None
    decision_count: int = 0
    outcome: Outcome | None = None
    output: Any = None

    def set_outcome(self, outcome: Outcome, output: Any) -> None:
        if self.outcome is None:
            self.outcome, self.output, self.pending = outcome, output, None

    def get_state(self, status: TurnStatus) -> CallState:
        if self.outcome is not None:
            return self.outcome
        if status == "paused":
            return self.pending.kind if self.pending else "waiting"
        if status in ("running", "interrupted"):
            return "streaming" if self.input is None else "active"
        return "outcome_unknown" if self.is_started else "not_run"

    def get_output_text(self, state: CallState) -> str:
        output = OUTCOME_MESSAGES.get(state, self.output)
        return output if isinstance(output, str) else dump_json(output)


type Part = TextPart | CallPart


@dataclass(slots=True, eq=False)
class Step:
    """One reply of the model. It has at least one part."""

    parts: list[Part]
    attempt: int
    is_accepted: bool = False


@dataclass(slots=True, eq=False)
class Turn:
    """One prompt, and all replies to it."""

    index: int
    message_id: str
    prompt: list[Json]
    steps: list[Step] = field(default_factory=list)
    status: TurnStatus = "running"
    error_message: str | None = None
    delay: events.RequestDelayed | None = None
    usage: Usage = field(default_factory=Usage)
    _priced_usage: Usage | None = None
    _cost_usd: Decimal | None = None

    def get_calls(self) -> list[CallPart]:
        return [part for step in self.steps for part in step.parts if isinstance(part, CallPart)]

    def build_metadata(self) -> Json:
        if self._priced_usage is not self.usage:
            self._priced_usage, self._cost_usd = self.usage, self.usage.cost_usd
        return {
            "status": self.status,
            "costUsd": None if self._cost_usd is None else f"{self._cost_usd:f}",
            "delay": self.delay and {"reason": self.delay.reason, "seconds": self.delay.seconds},
            "error": self.error_message,
        }

    def set_status(self, status: TurnStatus, usage: Usage, error_message: str | None = None) -> None:
        self.status, self.usage, self.error_message, self.delay = status, usage, error_message, None

    def mark_failed(self, error_class: type[RunError], usage: Usage, *, is_stopped: bool) -> None:
        """To the run's state, a stop is a failure."""
        if is_stopped:
            self.set_status("stopped", usage)
        else:
            self.set_status("failed", usage, _ERROR_MESSAGES.get(error_class, _DEFAULT_ERROR_MESSAGE))

    def mark_interrupted(self) -> None:
        self.set_status("interrupted", self.usage, _INTERRUPTED_MESSAGE)
