"""Compare a turn with what one client has received. A protocol only supplies the events for each difference.

All fragments that arrived between two calls become one delta, and a client's state is a few counters for each part.
A slow client therefore receives fewer and larger events, and nothing is queued for it.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from .._json import Json
from ._turns import CallPart, CallState, Step, TextPart, Turn
from ._view import ConversationView

type Events = Iterator[Json]


@dataclass(slots=True)
class SentPart:
    part: TextPart | CallPart
    fragment_count: int = 0
    is_closed: bool = False
    state: CallState | None = None
    progress: Json | None = None


@dataclass(slots=True)
class SentStep:
    attempt: int
    is_accepted: bool = False
    parts: dict[int | str, SentPart] = field(default_factory=dict)
    """Text by its index, and calls by their id."""


class TurnEncoder(ABC):
    headers: ClassVar[dict[str, str]] = {}
    terminator: ClassVar[bytes] = b""

    def __init__(self, view: ConversationView) -> None:
        """Encodes the turn that is now the last one."""
        self.turn = view.turns[-1]
        self.earlier_turns = view.turns[:-1]
        self.sent_steps: list[SentStep] = []
        self.streaming_input_length = 0
        """The characters of tool input sent for the current step."""
        self._sent_metadata: Json | None = None

    def skip_steps(self, step_count: int, call_ids: Container[str]) -> None:
        """The client already has the text of the first `step_count` steps, and the input of these calls."""
        for step in self.turn.steps[:step_count]:
            if step.is_accepted:
                self.sent_steps.append(sent := SentStep(step.attempt, is_accepted=True))
                for index, part in enumerate(step.parts):
                    if isinstance(part, TextPart) or part.id in call_ids:
                        sent.parts[index if isinstance(part, TextPart) else part.id] = SentPart(part, is_closed=True)

    def encode_changes(self, turn: Turn) -> Events:
        """`turn` is another object than before if a run of this process has replaced the stored view."""
        self.turn, sent_steps = turn, self.sent_steps
        if sent_steps and not (last := sent_steps[-1]).is_accepted:
            index = len(sent_steps) - 1
            if index >= len(turn.steps) or turn.steps[index].attempt != last.attempt:
                yield from self.retract_step(index, sent_steps.pop())
        for index, step in enumerate(turn.steps):
            if index == len(sent_steps):
                yield from self.start_step(index)
                sent_steps.append(SentStep(step.attempt))
                self.streaming_input_length = 0
            yield from self._encode_step(index, step, sent_steps[index])
        if (metadata := turn.build_metadata()) != self._sent_metadata:
            self._sent_metadata = metadata
            yield from self.update_metadata(metadata)

    def _encode_step(self, step_index: int, step: Step, sent_step: SentStep) -> Events:
        for index, part in enumerate(step.parts):
            key = index if isinstance(part, TextPart) else part.id
            if (sent := sent_step.parts.get(key)) is None:
                sent = sent_step.parts[key] = SentPart(part)
                yield from self.open_part(step_index, part)
            if not sent.is_closed:
                if delta := "".join(part.fragments[sent.fragment_count :]):
                    sent.fragment_count = len(part.fragments)
                    self.streaming_input_length += len(delta) if isinstance(part, CallPart) else 0
                    yield from self.extend_part(step_index, part, delta)
                is_last = index == len(step.parts) - 1
                if (step.is_accepted or not is_last) if isinstance(part, TextPart) else part.input is not None:
                    sent.is_closed = True
                    yield from self.close_part(step_index, sent)
            if isinstance(part, CallPart) and sent.is_closed:
                yield from self._encode_call(step_index, part, sent)
        if step.is_accepted and not sent_step.is_accepted:
            sent_step.is_accepted, self.streaming_input_length = True, 0
            yield from self.finish_step(step_index)

    def _encode_call(self, step_index: int, call: CallPart, sent: SentPart) -> Events:
        if (state := call.get_state(self.turn.status)) != sent.state:
            sent.state = state
            yield from self.update_call(step_index, call, state)
        if state == "active" and call.progress is not None and call.progress != sent.progress:
            sent.progress = call.progress
            yield from self.report_progress(call, call.progress)

    @abstractmethod
    def start_stream(self) -> Events: ...

    @abstractmethod
    def finish_stream(self) -> Events:
        """The turn has paused, finished or been stopped."""

    @abstractmethod
    def fail_stream(self, message: str) -> Events: ...

    @abstractmethod
    def update_metadata(self, metadata: Json) -> Events: ...

    def start_step(self, step_index: int) -> Events:
        yield from ()

    def finish_step(self, step_index: int) -> Events:
        yield from ()

    @abstractmethod
    def retract_step(self, step_index: int, step: SentStep) -> Events: ...

    @abstractmethod
    def open_part(self, step_index: int, part: TextPart | CallPart) -> Events: ...

    @abstractmethod
    def extend_part(self, step_index: int, part: TextPart | CallPart, delta: str) -> Events: ...

    @abstractmethod
    def close_part(self, step_index: int, sent: SentPart) -> Events: ...

    @abstractmethod
    def update_call(self, step_index: int, call: CallPart, state: CallState) -> Events: ...

    @abstractmethod
    def report_progress(self, call: CallPart, progress: Json) -> Events: ...
