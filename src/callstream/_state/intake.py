"""Decide which of a reply's calls may run, and which may start while the reply is still streaming."""

from collections.abc import Container

from .budget import Budget
from .calls import OpenCalls
from .records import CallFinished, CallPlan, ReplyReceived
from .repeats import RepeatedFailureDetector
from .texts import Texts


class CallIntake:
    """Serves one prompt."""

    def __init__(self, calls: OpenCalls, budget: Budget, retired_call_ids: Container[str], texts: Texts) -> None:
        self._calls = calls
        self._budget = budget
        self._retired_call_ids = retired_call_ids
        self._repeats = RepeatedFailureDetector(texts)
        self._speculative_call_count: int | None = 0  # None once a call has had to wait: none may overtake it.
        self._needs_repeat_check = False
        self.has_accepted_call = False

    def begin_reply(self) -> None:
        self._speculative_call_count = 0

    def admit_speculative_call(self, plan: CallPlan, turn: int) -> None:
        if (count := self._speculative_call_count) is None:
            return
        remaining = self._budget.get_remaining("tool_calls")
        is_blocked = plan.rejection_message or plan.requires_approval or plan.id in self._calls.all
        if plan.is_read_only and not is_blocked and (remaining is None or count < remaining):
            self._calls.add_call(plan, turn)
            self._speculative_call_count = count + 1
        else:
            self._speculative_call_count = None

    def admit_calls(self, reply: ReplyReceived, turn: int) -> bool:
        """Open the calls of an accepted reply, and answer those that cannot run. Returns False past the call limit."""
        calls, is_within_limit = self._calls, True
        blocks = {block["id"]: block for block in reply.content if block["type"] == "tool_use"}
        remaining, admitted_count = self._budget.get_remaining("tool_calls"), 0
        for plan in reply.calls:
            call = calls.all.get(plan.id) or calls.add_call(plan, turn)
            call.block = blocks[plan.id]
            if plan.id in self._retired_call_ids:
                text_name = "reused_id"
            elif not reply.runs_calls:
                text_name = "wrong_stop_reason"
            elif plan.rejection_message:
                calls.answer_call(CallFinished(plan.id, plan.rejection_message, is_error=True))
                continue
            elif plan.wait_timeout_seconds is not None:
                continue
            elif remaining is None or admitted_count < remaining:
                admitted_count += 1
                continue
            else:
                text_name, is_within_limit = "call_limit", False
            if call.result is None:
                calls.reject_call(plan.id, text_name, stop_reason=reply.stop_reason)
        calls.discard_speculative_calls()  # Those that a `fallback` block invalidated.
        if admitted_count:
            self._budget.add_calls(admitted_count)
            self.has_accepted_call = True
        self._needs_repeat_check = reply.runs_calls
        return is_within_limit

    def check_repeats(self) -> str | None:
        """Once per turn, when its results are complete. Returns the name of a tool whose failure keeps repeating."""
        if not (self._needs_repeat_check and self._calls.can_send_results()):
            return None
        self._needs_repeat_check = False
        return self._repeats.record_turn(self._calls.all.values())
