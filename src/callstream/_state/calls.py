"""The calls for which the model has not yet been sent a final result: their order, recovery and results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from .._json import Json, copy_json
from ..events import Event, ToolFinished
from .history import make_result_block, make_status_block, prepend_note
from .plans import find_changed_arguments, merge_plans
from .records import CallDecided, CallFinished, CallPlan, ChildRecorded, PendingPlan
from .texts import TEMPLATES, Texts

_MAX_INTERRUPTIONS = 2


@dataclass(slots=True)
class ChildLog:
    """The progress of the child agent that serves a call."""

    entries: list[str] = field(default_factory=list)
    pending: Sequence[PendingPlan] = ()
    """As the child sees them."""
    decisions: list[CallDecided] = field(default_factory=list)
    """Those that the child has not recorded yet."""
    is_paused: bool = False


@dataclass(slots=True)
class OpenCall:
    plan: CallPlan
    turn: int
    block: Json | None = None
    """Its `tool_use` block, with the edited input if there is one. None until the reply is accepted."""
    start_count: int = 0
    interruption_count: int = 0
    is_approved: bool = False
    was_approval_voided: bool = False
    unedited_input: Json | None = None
    edit_note: str | None = None
    running_status_sent: bool = False
    child: ChildLog | None = None
    result: CallFinished | None = None

    def get_pending_kind(self) -> Literal["approval", "external"] | None:
        if self.plan.requires_approval and not self.is_approved:
            return "approval"
        return "external" if self.plan.is_external else None

    def is_blocked(self) -> bool:
        """Whether it waits for a decision, on itself or on a call of its child agent."""
        child = self.child
        return self.get_pending_kind() is not None or bool(child and child.is_paused and not child.decisions)


class OpenCalls:
    """Each dict is in the model's order."""

    def __init__(self, texts: Texts, emit: Callable[[Event], None]) -> None:
        self._texts = texts
        self._emit = emit
        self.all: dict[str, OpenCall] = {}
        self.unfinished: dict[str, OpenCall] = {}
        self.running: dict[str, OpenCall] = {}
        self.waits: dict[str, OpenCall] = {}

    def add_call(self, plan: CallPlan, turn: int) -> OpenCall:
        call = self.all[plan.id] = self.unfinished[plan.id] = OpenCall(plan, turn)
        if plan.wait_timeout_seconds is not None:
            self.waits[plan.id] = call
        return call

    def discard_speculative_calls(self) -> None:
        for call_id in [call_id for call_id, call in self.all.items() if call.block is None]:
            for calls in (self.all, self.unfinished, self.running):
                calls.pop(call_id, None)

    # Scheduling

    def get_ready_call_ids(self, max_concurrency: int | None) -> list[str]:
        ready = [call_id for call_id in self.waits if call_id not in self.running]  # Waits do not count as handlers.
        capacity = len(self.unfinished)
        if max_concurrency is not None:
            capacity = max_concurrency + len(self.waits) - len(self.running)
        held_keys: set[str | None] = set()
        for call_id, call in self.unfinished.items():
            if len(ready) >= capacity:
                break
            key = call.plan.lock_key
            is_idle = call_id not in self.running and call_id not in self.waits
            if is_idle and (key is None or key not in held_keys) and not call.is_blocked():
                ready.append(call_id)
            held_keys.add(key)
        return ready

    def start_call(self, call_id: str) -> None:
        call = self.running[call_id] = self.unfinished[call_id]
        call.start_count += 1
        if call.plan.is_delegation:
            call.child = call.child or ChildLog()
            call.child.is_paused = False

    def cancel_start(self, call_id: str) -> None:
        if call := self.running.pop(call_id, None):
            call.start_count -= 1

    def finish_call(self, result: CallFinished) -> None:
        self.running.pop(result.call_id, None)
        self.waits.pop(result.call_id, None)
        self.unfinished.pop(result.call_id).result = result

    def answer_call(self, result: CallFinished) -> None:
        """Finish a call with a result that no handler produced, and for which no event has been emitted."""
        self.finish_call(result)
        name = self.all[result.call_id].plan.name
        self._emit(ToolFinished(result.call_id, name, copy_json(result.content), result.is_error))

    def reject_call(self, call_id: str, text_name: str, **values: object) -> None:
        self.answer_call(CallFinished(call_id, self._texts.render(text_name, call_id, **values).strip(), is_error=True))

    def extend_child_log(self, record: ChildRecorded) -> None:
        if (call := self.unfinished.get(record.call_id)) and call.child:  # Otherwise its reply has been discarded.
            call.child.entries += record.entries
            del call.child.decisions[: record.decision_count]

    def time_out_wait(self, call_id: str) -> None:
        if call := self.waits.get(call_id):
            text = self._texts.render("wait_timed_out", call_id, seconds=call.plan.wait_timeout_seconds)
            self.answer_call(CallFinished(call_id, text))

    def end_waits(self, *, is_interrupted: bool) -> None:
        if self.has_undelivered_result():
            text_name = "wait_result_ready"
        elif not self.has_background_call():
            text_name = "wait_idle"
        elif is_interrupted or any(call.block and call.is_blocked() for call in self.unfinished.values()):
            text_name = "wait_interrupted"
        else:
            return
        for call_id in list(self.waits):
            self.answer_call(CallFinished(call_id, self._texts.render(text_name)))

    # Recovery

    def recover_calls(self, plans: Sequence[CallPlan]) -> None:
        """After the run's owner was lost."""
        self.discard_speculative_calls()
        self.running.clear()
        current_plans = {plan.id: plan for plan in plans}
        for call_id, call in list(self.unfinished.items()):
            self.recover_call(current_plans.get(call_id, call.plan))

    def recover_call(self, current: CallPlan) -> None:
        """Decide what becomes of an unfinished call that is not running, given its tool's current plan."""
        call = self.unfinished[current.id]
        changed_names = find_changed_arguments(call.plan, current) if call.is_approved else []
        plan = merge_plans(call.plan, current)
        call.plan = replace(plan, is_background=True) if call.running_status_sent else plan
        can_continue = plan.is_delegation and call.child is not None  # Only a child with a log resumes where it was.
        can_restart = (plan.is_retry_safe or can_continue) and call.interruption_count <= _MAX_INTERRUPTIONS
        # A call that has started cannot be answered as not run, or run again with other values under the same key.
        if call.start_count and (changed_names or not can_restart):
            self.reject_call(plan.id, "outcome_unknown")
        elif call.start_count and plan.rejection_message:
            self.reject_call(plan.id, "restart_rejected", reason=plan.rejection_message)
        elif plan.rejection_message:
            self.answer_call(CallFinished(plan.id, plan.rejection_message, is_error=True))
        elif changed_names and call.was_approval_voided:
            self.reject_call(plan.id, "arguments_changed", names=", ".join(changed_names))
        elif changed_names:
            call.is_approved, call.was_approval_voided = False, True

    def interrupt_call(self, call_id: str) -> None:
        if call := self.running.pop(call_id, None):
            call.interruption_count += 1
            self.recover_call(call.plan)

    def supersede_calls(self) -> None:
        self.discard_speculative_calls()
        for call_id in list(self.unfinished):
            self.abandon_call(call_id, "superseded")

    def abandon_call(self, call_id: str, unstarted_text_name: str) -> None:
        text_name, names = _describe_unfinished(self.unfinished[call_id], unstarted_text_name)
        self.reject_call(call_id, text_name, names=names)

    # Results

    def can_send_results(self) -> bool:
        """A background call can be answered with the status `running`."""
        return all(call.plan.is_background and not call.is_blocked() for call in self.unfinished.values())

    def has_background_call(self) -> bool:
        return any(call.plan.is_background for call in self.all.values())

    def has_undelivered_result(self) -> bool:
        return any(call.plan.is_background and call.result for call in self.all.values())

    def find_final_result(self) -> CallFinished | None:
        """Returns the first successful result of a tool that ends the run."""
        results = (call.result for call in self.all.values() if call.plan.ends_run and call.block is not None)
        return next((result for result in results if result and not result.is_error), None)

    def build_final_results(self) -> list[Json]:
        """Returns a final result for every accepted call, as if the run stopped now."""
        return [_build_final_block(call) for call in self.all.values() if call.block is not None]

    def take_results(self, *, hold_late_results: bool = False) -> list[Json]:
        """Returns the results for the next request. Unfinished background calls stay open."""
        blocks = []
        for call_id, call in list(self.all.items()):
            if call.result is not None and not (hold_late_results and call.running_status_sent):
                blocks.append(_build_final_block(self.all.pop(call_id)))
            elif not call.running_status_sent:
                call.running_status_sent = True
                blocks.append(make_status_block(call_id, self._texts.render("running"), "running"))
        return blocks


def _describe_unfinished(call: OpenCall, unstarted_text_name: str) -> tuple[str, str]:
    """Returns the name of the text that answers an abandoned call, and the tools that its child waits on."""
    if call.child and call.child.is_paused:
        return "child_stopped", ", ".join(pending.plan.name for pending in call.child.pending)
    return "outcome_unknown" if call.start_count else unstarted_text_name, ""


def _build_final_block(call: OpenCall) -> Json:
    if (result := call.result) is None:  # This text is only in a snapshot. The run itself never sends it.
        text_name, names = _describe_unfinished(call, "not_started")
        result = CallFinished(call.plan.id, TEMPLATES[text_name].format(names=names), is_error=True)
    content = prepend_note(call.edit_note, result.content) if call.edit_note else result.content
    if call.running_status_sent:
        return make_status_block(result.call_id, content, "failed" if result.is_error else "completed")
    return make_result_block(result.call_id, content, result.is_error)
