"""The one pause mechanism: approvals, external calls, and the pending calls of child agents."""

from collections.abc import Iterable
from dataclasses import replace

from .._json import Json, copy_json, dump_json
from .._values import PendingCall
from .calls import OpenCall, OpenCalls
from .records import CallDecided, CallFinished, CallSuspended, PendingPlan
from .texts import Texts

_PAST_TENSES = {"approve": "approved", "deny": "denied", "result": "given a result"}
_EXPECTED_DECISIONS = {"approval": ("approve", "Approve() or Deny()"), "external": ("result", "ToolResult() or Deny()")}


class PendingCalls:
    def __init__(self, calls: OpenCalls, texts: Texts) -> None:
        self._calls = calls
        self._texts = texts
        self._decisions: dict[str, list[CallDecided]] = {}  # Over the whole log.
        self._superseded_ids: set[str] = set()
        self.retired_call_ids: set[str] = set()
        """A late or repeated decision on one of these ids must not reach a new call that reuses it."""

    def get_plans(self) -> dict[str, PendingPlan]:
        """Returns the pending calls at any depth, by id, in the model's order."""
        plans = {}
        for call in self._calls.unfinished.values():
            if call.block is None:
                continue
            if kind := call.get_pending_kind():
                plans[call.plan.id] = PendingPlan(call.plan, kind, call.block)
            elif call.child is not None:
                decided_ids = {decision.call_id for decision in call.child.decisions}
                nested = (_nest_plan(call, plan) for plan in call.child.pending if plan.id not in decided_ids)
                plans |= {plan.id: plan for plan in nested}
        return plans

    def select_new_decisions(self, decisions: Iterable[CallDecided]) -> list[CallDecided]:
        """Leave out repeats, as after a double click. Raises `ValueError` if any other decision cannot apply."""
        plans, selected = self.get_plans(), []
        for decision in decisions:
            call_id = decision.call_id
            earlier = self._decisions.get(call_id, [])
            pending = plans.get(call_id)
            if pending and decision.kind in ("deny", _EXPECTED_DECISIONS[pending.kind][0]):
                selected.append(decision)
            elif call_id in self._superseded_ids:
                raise ValueError(f"Call {call_id!r} was superseded by a later prompt, and can no longer be decided.")
            elif any(_is_same_decision(decision, other) for other in earlier):
                continue
            elif pending:
                expected = _EXPECTED_DECISIONS[pending.kind][1]
                raise ValueError(f"Call {call_id!r} has kind={pending.kind!r}, so its decision must be {expected}.")
            elif earlier:
                raise ValueError(f"Call {call_id!r} was already {_PAST_TENSES[earlier[-1].kind]}.")
            else:
                raise ValueError(f"No call {call_id!r} is waiting for a decision. Pending: {list(plans)}.")
        return selected

    def apply_decision(self, decision: CallDecided) -> None:
        call_id = decision.call_id
        if call_id not in self._calls.unfinished:
            self._forward_decision(decision, self._find_child_plan(call_id))
        elif decision.kind == "deny":
            has_started = self._calls.unfinished[call_id].start_count  # Before its tool required approval.
            self._calls.reject_call(call_id, "restart_denied" if has_started else "denied", reason=decision.content)
        elif decision.kind == "result":
            self._calls.answer_call(CallFinished(call_id, decision.content, decision.is_error, decision.output))
        else:
            self._approve_call(self._calls.unfinished[call_id], decision)
        self._decisions.setdefault(call_id, []).append(decision)
        self.retired_call_ids.add(call_id)

    def suspend_call(self, record: CallSuspended) -> None:
        if (call := self._calls.running.pop(record.call_id, None)) and call.child:
            call.child.pending, call.child.is_paused = record.pending, True

    def supersede_calls(self) -> None:
        for call_id, plan in self.get_plans().items():
            self._superseded_ids.add(call_id)
            self.retired_call_ids.update((call_id, *plan.parent_call_ids[:1]))
        self._calls.supersede_calls()

    def cancel_pending_calls(self) -> None:
        """Answer each pending call, or the call to its child agent, so that no later decision can run it."""
        plans = self.get_plans()
        call_ids = dict.fromkeys((*plan.parent_call_ids, plan.plan.id)[0] for plan in plans.values())
        self.retired_call_ids.update(plans, call_ids)
        for call_id in call_ids:
            self._calls.abandon_call(call_id, "not_started")

    def _approve_call(self, call: OpenCall, decision: CallDecided) -> None:
        call.is_approved = True
        if decision.plan is not None:
            call.plan = decision.plan
        if decision.edited_input is not None and call.block is not None:
            if call.unedited_input is None:  # The model never learns of an earlier edit whose approval was voided.
                call.unedited_input = call.block["input"]
            call.edit_note = None
            if changes := _find_changes(call.unedited_input, decision.edited_input, call.plan.arguments or {}):
                call.edit_note = self._texts.render("input_edited", call.plan.id, changes=dump_json(changes))
            call.block = {**call.block, "input": decision.edited_input}

    def _find_child_plan(self, call_id: str) -> PendingPlan:
        for parent_id, call in self._calls.unfinished.items():
            if call.child and call_id.startswith(prefix := f"{parent_id}/"):
                for pending in call.child.pending:
                    if prefix + pending.id == call_id:
                        return _nest_plan(call, pending)
        raise KeyError(call_id)

    def _forward_decision(self, decision: CallDecided, pending: PendingPlan) -> None:
        parent_call_id = pending.parent_call_ids[0]
        child = self._calls.unfinished[parent_call_id].child
        assert child is not None
        # The child's plan can change before it reads the decision, so an approval carries the plan that was shown.
        plan = (decision.plan or pending.plan) if decision.kind == "approve" else None
        child.decisions.append(replace(decision, call_id=pending.id.removeprefix(f"{parent_call_id}/"), plan=plan))
        child.pending = [other for other in child.pending if other.id != child.decisions[-1].call_id]
        self.retired_call_ids.add(parent_call_id)


def make_pending_call(pending: PendingPlan) -> PendingCall:
    """Returns the public view, which shares nothing with the state."""
    plan = pending.plan
    input = pending.block["input"] if plan.normalized_input is None else plan.normalized_input
    arguments = input if plan.arguments is None else plan.arguments
    return PendingCall(
        pending.id, plan.name, copy_json(input), pending.kind, copy_json(arguments), tuple(pending.parent_call_ids)
    )


def _nest_plan(parent: OpenCall, pending: PendingPlan) -> PendingPlan:
    return replace(
        pending,
        parent_call_ids=(parent.plan.id, *pending.parent_call_ids),
        parent_tool_names=(parent.plan.name, *pending.parent_tool_names),
    )


def _is_same_decision(first: CallDecided, second: CallDecided) -> bool:
    if first.kind == second.kind == "result":
        return (first.content, first.is_error) == (second.content, second.is_error)
    return (first.kind, first.edited_input) == (second.kind, second.edited_input)


def _find_changes(original: Json, edited: Json, arguments: Json) -> Json:
    """Returns the new value of each changed parameter. It is taken from `arguments`, in which secrets are masked."""
    keys = [key for key, value in edited.items() if original.get(key, ...) != value]
    # An alias is not a key of `arguments`, and its raw value may be a secret.
    changed = {key: arguments[key] for key in keys} if all(key in arguments for key in keys) else arguments
    return changed | dict.fromkeys((key for key in original if key not in edited), "(removed)")
