"""The loop, as a state: `apply` what happened, then call `get_next_steps`.

Invariants:
- The history only grows, and holds no part of a discarded reply.
- A call can start only once its reply is accepted, unless it and all calls before it are read-only.
- A call that requires approval can start only with the argument values that were approved.
- A call that started never starts again, unless it is retry-safe or a child agent that continues from its own log.
- A request is due only when every call can be answered, so `build_messages()` is valid at any moment.
- A run that must fail first lets its running calls finish, so that their results are kept. A timeout does not.
"""

from collections.abc import Iterable
from typing import assert_never

from .._errors import LimitError, RunError
from .._json import Json
from .._usage import Usage
from .._values import PendingCall
from ..events import Event, ToolStarted
from . import history, records
from .budget import Budget
from .calls import ChildLog, OpenCalls
from .context import ContextWindow
from .intake import CallIntake
from .pending import PendingCalls, make_pending_call
from .records import BudgetShared, CallDecided, CallFinished, PendingPlan, Record, RunSettings, Status, Step
from .recovery import RejectionRecovery
from .tasks import CallTask, RequestTask, TimerTask
from .texts import Texts
from .transcript import Transcript
from .turns import Conversation, Failure, Turns


class RunState:
    """The first record must be `RunStarted`."""

    # These start anew with each prompt.
    settings: RunSettings
    _budget: Budget
    _intake: CallIntake
    _turns: Turns
    _is_aborted: bool
    _is_past_deadline: bool

    def __init__(self, texts: Texts | None = None) -> None:
        self._texts = texts = texts or Texts()
        self._events: list[Event] = []
        self._calls = OpenCalls(texts, self._events.append)
        self._pending = PendingCalls(self._calls, texts)
        self._context = ContextWindow(texts)
        recovery = RejectionRecovery(self._context, texts)
        self._transcript = Transcript(self._context, recovery, texts)
        self._conversation = Conversation(self._transcript, self._context, recovery, self._calls)

    def apply(self, record: Record) -> list[Event]:
        """Returns the events that follow from the record. Those of a handler or a stream come from its step."""
        calls = self._calls
        match record:
            case records.SendRequest():
                self._turns.begin_request()
            case records.ReplyReceived() | records.RequestFailed() if self._is_aborted:
                self._budget.usage += record.usage  # The timeout has already discarded this reply.
            case records.ReplyReceived():
                self._turns.receive_reply(record)
            case records.RunCall(call_id):
                self._start_call(call_id)
            case records.CallFinished(call_id):
                if call_id in calls.running:  # Otherwise its reply has been discarded.
                    calls.finish_call(record)
            case records.CallParsed(plan):
                self._intake.admit_speculative_call(plan, self._conversation.turn_count + 1)
            case records.RequestFailed():
                self._turns.receive_failure(record)
            case records.CallStartCancelled(call_id):
                calls.cancel_start(call_id)
            case records.CallReplanned(plan):
                calls.cancel_start(plan.id)
                calls.recover_call(plan)
            case records.CallInterrupted(call_id):
                calls.interrupt_call(call_id)
            case records.WaitTimedOut(call_id):
                calls.time_out_wait(call_id)
            case records.CallSuspended():
                self._pending.suspend_call(record)
            case records.CallDecided():
                self._pending.apply_decision(record)
            case records.ChildRecorded():
                self._budget.usage += record.usage
                calls.extend_child_log(record)
            case records.UsageReported(usage):
                self._budget.usage += usage
            case records.BudgetShared():
                self._budget.set_parent_limits(record)
            case records.UserMessageQueued(content):
                self._transcript.queue_user_content(content)
                if self._is_past_deadline:  # The timer expired while the run was idle.
                    self._handle_timeout()
            case records.RunStarted():
                self._start_run(record)
            case records.PromptAdded(prompt, settings):
                if self.get_failure():  # An expired container would fail every later prompt too.
                    self._conversation.container_id = None
                self._pending.supersede_calls()
                self._begin_prompt(settings or self.settings)
                self._conversation.is_persistent = True
                self._transcript.add_prompt(prompt, calls.take_results(), supersedes=True)
            case records.RunResumed(settings, plans):
                self.settings, self._budget.limits, self._is_aborted = settings, settings.limits, False
                self._is_past_deadline = False
                self._turns.reset_attempts(settings)
                calls.recover_calls(plans)
            case records.RunTimedOut():
                self._is_past_deadline = True
                self._handle_timeout()
            case records.RunStopped():
                self._stop_run()
            case records.PromptIdentified():
                pass
            case _:
                assert_never(record)
        if calls.waits and not self._is_aborted:
            calls.end_waits(is_interrupted=bool(self._transcript.queued_blocks or self._turns.get_failure()))
        if name := self._intake.check_repeats():
            self._turns.set_failure(
                LimitError, f"The model kept repeating the same failing call to {name!r} after a warning."
            )
        events = self._events.copy()
        self._events.clear()
        return events

    # Steps

    def get_next_steps(self) -> list[Step]:
        if self._is_aborted:
            return []
        ready_call_ids = self._calls.get_ready_call_ids(self._budget.limits.concurrent_calls)
        steps: list[Step] = [records.RunCall(call_id) for call_id in ready_call_ids]
        if self._turns.is_request_due() and self._turns.get_failure() is None:
            steps.append(records.SendRequest())
        return steps

    def build_request_task(self) -> RequestTask:
        """Call this directly after applying `SendRequest`."""
        options, view = self._turns.build_options(), self._context.view.messages
        messages = self._context.summary_messages if options.is_summary else view.get_messages()
        turn = self._conversation.turn_count + 1
        return RequestTask(messages, options, turn, view.removed_tool_names, set(self._calls.all))

    def build_call_task(self, call_id: str) -> CallTask | TimerTask:
        call = self._calls.unfinished[call_id]
        if (seconds := call.plan.wait_timeout_seconds) is not None:
            return TimerTask(seconds, records.WaitTimedOut(call_id))
        return CallTask(call.plan, call.block, call.turn)

    def is_active(self, call_id: str | None) -> bool:
        """Whether a call's task, or for None the request's, is still needed. A driver cancels it otherwise."""
        if self._is_aborted:
            return False
        return self._turns.is_requesting if call_id is None else call_id in self._calls.running

    # Queries

    @property
    def status(self) -> Status:
        if not self._is_aborted and (self._turns.is_requesting or self._calls.running or self.get_next_steps()):
            return "running"
        return "failed" if self.get_failure() else "paused" if self._calls.unfinished else "finished"

    @property
    def is_conversation(self) -> bool:
        return self._conversation.is_persistent

    @property
    def is_aborted(self) -> bool:
        return self._is_aborted

    @property
    def usage(self) -> Usage:
        return self._budget.usage

    @property
    def text(self) -> str:
        return self._turns.text

    @property
    def final_text(self) -> str:
        return self._turns.final_text

    @property
    def stop_reason(self) -> str:
        return self._turns.stop_reason

    def get_failure(self) -> Failure | None:
        return self._turns.get_failure()

    def get_final_result(self) -> CallFinished | None:
        return self._calls.find_final_result()

    def build_messages(self) -> list[Json]:
        """Returns the history, with every open call answered as if the run stopped now."""
        return self._transcript.build_messages(self._calls.build_final_results(), needs_reply=self._turns.needs_reply)

    def get_pending_plans(self) -> dict[str, PendingPlan]:
        return self._pending.get_plans()

    def get_pending_calls(self) -> list[PendingCall]:
        return [*map(make_pending_call, self._pending.get_plans().values())]

    def select_new_decisions(self, decisions: Iterable[CallDecided]) -> list[CallDecided]:
        return self._pending.select_new_decisions(decisions)

    def get_unfinished_calls(self) -> list[CallTask]:
        return [CallTask(call.plan, call.block, call.turn) for call in self._calls.unfinished.values()]

    def get_background_tool_names(self) -> set[str]:
        return history.find_background_tool_names(self._context.view.get_messages())

    def get_child_log(self, call_id: str) -> ChildLog:
        return self._calls.unfinished[call_id].child or ChildLog()

    def get_shared_budget(self) -> BudgetShared:
        return self._budget.get_shared_remainder()

    def has_shared_budget(self, remaining: BudgetShared) -> bool:
        return self._budget.has_parent_limits(remaining)

    # Transitions

    def _start_run(self, record: records.RunStarted) -> None:
        if self._transcript.messages:
            raise ValueError("RunStarted must be the first record of a log.")
        self._begin_prompt(record.settings)
        self._conversation.is_persistent = record.is_conversation
        self._transcript.load_history(record.history)
        if record.prompt is not None:
            self._transcript.add_prompt(record.prompt, [])
        else:
            last_blocks = history.to_blocks(self._transcript.messages[-1]["content"])
            self._intake.has_accepted_call = any(block["type"] == "tool_result" for block in last_blocks)

    def _begin_prompt(self, settings: RunSettings) -> None:
        self.settings, self._is_aborted = settings, False
        self._is_past_deadline = False
        self._budget = Budget(settings.limits)
        self._intake = CallIntake(self._calls, self._budget, self._pending.retired_call_ids, self._texts)
        self._turns = Turns(self._conversation, settings, self._budget, self._intake, self._events.append)

    def _start_call(self, call_id: str) -> None:
        self._calls.start_call(call_id)
        if (wait := self._calls.waits.get(call_id)) and wait.block:
            self._events.append(ToolStarted(call_id, wait.plan.name, dict(wait.block["input"])))

    def _handle_timeout(self) -> None:
        if self.status == "running":
            seconds = self._budget.limits.run_timeout
            message = f"The run reached Limits.run_timeout ({seconds:g} s) before it finished."
            self._abort_run(LimitError, message, "run_timeout")

    def _stop_run(self) -> None:
        if self.status in ("running", "paused"):
            self._abort_run(RunError, "The run was stopped by its user.", "stopped")
            self._pending.cancel_pending_calls()

    def _abort_run(self, error_class: type[RunError], message: str, reason: str) -> None:
        self._turns.abort_request(error_class, message, reason)
        self._is_aborted = True  # Calls stay in `running`, so that a result from the same instant is stored.
