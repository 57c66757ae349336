"""A conversation as a page displays it. Stored records and live events build the same view."""

import copy
import hashlib
from collections.abc import Iterable
from typing import Any, Literal

from .. import events
from .._json import Json, dump_json
from .._state.history import is_server_error
from .._state.records import CallDecided
from .._state.texts import TEMPLATES
from .._usage import Usage
from .._values import PendingCall
from ._turns import OUTCOME_MESSAGES, CallPart, Outcome, Part, Step, TextPart, Turn, TurnStatus


class ConversationView:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self.calls: dict[str, CallPart] = {}
        """The last turn's accepted calls, by id."""
        self._reply_calls: dict[str, CallPart] = {}  # Those of the reply that is streaming, which can start early.
        self._pending_calls: list[CallPart] = []
        self._open_step: Step | None = None
        self._attempt_count = 0

    def copy_view(self) -> ConversationView:
        """The copy shares all turns but the last, since those no longer change."""
        return copy.deepcopy(self, {id(turn): turn for turn in self.turns[:-1]})

    def add_turn(self, prompt: list[Json]) -> None:
        self.discard_reply()
        if self.turns and self.turns[-1].status in ("running", "paused"):
            self.turns[-1].status = "finished"  # Superseded.
        self.calls = {}
        self.turns.append(Turn(len(self.turns), f"user-{len(self.turns)}", prompt))

    def find_call(self, call_id: str) -> CallPart | None:
        return self._reply_calls.get(call_id) or self.calls.get(call_id)

    def add_reply_call(self, call_id: str, name: str) -> CallPart:
        """Register a call of the unaccepted reply, without displaying it."""
        return self._reply_calls.setdefault(call_id, CallPart(call_id, name))

    def discard_reply(self) -> None:
        if self._open_step is not None:
            self.turns[-1].steps.pop()
        self._open_step, self._reply_calls = None, {}

    def set_pending_calls(self, pending_calls: Iterable[PendingCall]) -> None:
        for previous in self._pending_calls:
            previous.pending = None
        self._pending_calls = []
        for pending in pending_calls:
            call = self.calls.setdefault(pending.id, CallPart(pending.id, pending.name))
            call.pending, call.input, call.decision = pending, pending.arguments, None
            self._pending_calls.append(call)
            if pending.kind == "approval":
                digest = hashlib.sha256(dump_json([pending.arguments, call.decision_count]).encode()).hexdigest()
                call.approval_id = f"{pending.id}:{digest[:16]}"

    def set_status(self, status: TurnStatus, usage: Usage) -> None:
        turn = self.turns[-1]
        turn.set_status(status, usage)
        if status == "paused":  # A child agent's calls join the last step, because `useChat` checks only that one.
            displayed_calls = set(turn.get_calls())
            turn.steps[-1].parts += [call for call in self._pending_calls if call not in displayed_calls]

    def apply_decision(self, decision: CallDecided) -> None:
        call = self.calls[decision.call_id]
        call.pending, call.decision = None, decision
        call.decision_count += 1
        if decision.kind == "deny":
            call.set_outcome("denied", TEMPLATES["denied"].format(reason=decision.content).strip())
        elif decision.kind == "result":
            call.set_outcome("failed" if decision.is_error else "succeeded", decision.content)
        elif decision.plan is not None and decision.plan.arguments is not None:
            call.input = decision.plan.arguments

    def apply_event(self, event: events.Event) -> None:
        match event:
            case events.TextDelta(text):
                self._append_text("text", text)
            case events.ToolInputDelta(call_id, name, fragment):
                self._display_call(call_id, name).fragments.append(fragment)
            case events.ThinkingDelta(text):
                self._append_text("reasoning", text)
            case events.ReplyStarted():
                self.turns[-1].delay = None
            case events.RequestDelayed():
                self.turns[-1].delay = event
            case events.ReplyFinished(content=content):
                self._accept_reply(content)
            case events.ReplyDiscarded():
                self.discard_reply()
            case events.ServerToolStarted(call_id, name, call_input):
                call = self._display_call(call_id, name)
                call.input, call.is_started = call_input, True
            case events.ServerToolFinished(call_id, _, content, is_error) if call_id in self._reply_calls:
                self.finish_call(call_id, content, is_error)
            case events.ToolStarted(call_id, name, call_input):
                call = self.find_call(call_id) or self._display_call(call_id, name)
                call.is_started = True
                if call.input is None:
                    call.input = call_input
            case _:
                self._apply_call_event(event, "")

    def finish_call(self, call_id: str, content: Any, is_error: bool) -> None:
        if call := self.find_call(call_id):
            call.set_outcome(_classify_error(content) if is_error else "succeeded", content)

    def _apply_call_event(self, event: events.Event, id_prefix: str) -> None:
        """`id_prefix` is `parent/` for an event of a child agent, whose activity is its parent call's progress."""
        match event:
            case events.ChildEvent(call_id, _, child_event):
                self._apply_call_event(child_event, f"{id_prefix}{call_id}/")
            case events.ToolFinished(call_id, _, content, is_error):
                self.finish_call(id_prefix + call_id, content, is_error)
            case events.ToolStarted(call_id, name):
                if call := self.find_call(id_prefix + call_id):
                    call.is_started = True
                self._apply_call_event(events.ToolProgress(call_id, name, f"Running {name}"), id_prefix)
            case events.ToolProgress(call_id, _, message, done, total):
                if call := self.find_call(id_prefix + call_id) or self.find_call(id_prefix.partition("/")[0]):
                    call.progress = {"message": message, "done": done, "total": total}

    def _add_step(self, parts: list[Part]) -> Step:
        self._attempt_count += 1
        self.turns[-1].steps.append(step := Step(parts, self._attempt_count))
        return step

    def _get_open_parts(self) -> list[Part]:
        if self._open_step is None:
            self._open_step = self._add_step([])
        return self._open_step.parts

    def _append_text(self, kind: Literal["text", "reasoning"], text: str) -> None:
        if text:
            _append_text(self._get_open_parts(), kind, text)

    def _display_call(self, call_id: str, name: str) -> CallPart:
        if (call := self._reply_calls.get(call_id)) is None:
            self._get_open_parts().append(call := self.add_reply_call(call_id, name))
        return call

    def _accept_reply(self, content: list[Json]) -> None:
        parts = self._build_parts(content)
        step = self._open_step
        if step is not None and _is_prefix(step.parts, parts):
            step.parts += parts[len(step.parts) :]
            step.is_accepted, self._open_step = True, None
            self.discard_reply()
            return
        self.discard_reply()  # The preview differs from the accepted content, or there was none.
        if parts:
            self._add_step(parts).is_accepted = True

    def _build_parts(self, content: list[Json]) -> list[Part]:
        parts: list[Part] = []
        for block in content:
            block_type: str = block["type"]
            if block_type in ("text", "thinking") and (text := block.get(block_type)):
                _append_text(parts, "text" if block_type == "text" else "reasoning", text)
            elif block_type.endswith("tool_use"):
                call = self.calls[block["id"]] = self.add_reply_call(block["id"], block["name"])
                call.input = block.get("input") or {}
                call.is_started |= block_type != "tool_use"
                parts.append(call)
            elif block_type.endswith("_tool_result"):
                self.finish_call(block.get("tool_use_id", ""), block.get("content"), is_server_error(block))
        return parts


def _append_text(parts: list[Part], kind: Literal["text", "reasoning"], text: str) -> None:
    """Adjacent blocks form one part, since citations split a paragraph into many blocks."""
    if parts and isinstance(last := parts[-1], TextPart) and last.kind == kind:
        last.fragments.append(text)
    else:
        parts.append(TextPart(kind, [text]))


def _classify_error(content: Any) -> Outcome:
    if content == OUTCOME_MESSAGES["outcome_unknown"]:
        return "outcome_unknown"
    return "not_run" if content == OUTCOME_MESSAGES["not_run"] else "failed"


def _is_prefix(previewed: list[Part], accepted: list[Part]) -> bool:
    def is_same_part(first: Part, second: Part) -> bool:
        if isinstance(first, TextPart) and isinstance(second, TextPart):
            return (first.kind, first.text) == (second.kind, second.text)
        return first is second

    return len(previewed) <= len(accepted) and all(map(is_same_part, previewed, accepted, strict=False))
