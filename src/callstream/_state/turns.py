"""The model's side of one prompt: when a request is sent, and what each reply or failure leads to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._errors import ContextOverflowError, LimitError, ModelError, RefusedError, RunError, TruncatedError
from .._json import Json, copy_json
from ..events import ContextCompacted, Event, ReplyDiscarded, ReplyFinished
from . import history
from .budget import Budget, is_within_limit
from .calls import OpenCalls
from .context import ContextWindow
from .intake import CallIntake
from .records import Rejection, ReplyReceived, RequestFailed, RunSettings
from .recovery import RejectionRecovery
from .retries import Attempts
from .stop_reasons import get_action
from .tasks import RequestOptions
from .transcript import Transcript

_MAX_THINKING_RECOVERIES = 2


@dataclass(frozen=True, slots=True)
class Failure:
    error_class: type[RunError]
    message: str
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Conversation:
    """What lasts from one prompt to the next."""

    transcript: Transcript
    context: ContextWindow
    recovery: RejectionRecovery
    calls: OpenCalls
    is_persistent: bool = False
    turn_count: int = 0
    container_id: str | None = None
    capabilities: Json | None = None
    thinking_recovery_count: int = 0


class Turns:
    def __init__(
        self,
        conversation: Conversation,
        settings: RunSettings,
        budget: Budget,
        intake: CallIntake,
        emit: Callable[[Event], None],
    ) -> None:
        self._conversation = conversation
        self._transcript, self._context, self._calls = conversation.transcript, conversation.context, conversation.calls
        self._budget = budget
        self._intake = intake
        self._emit = emit
        self._attempts = Attempts(settings)
        self._failure: Failure | None = None
        self._invalid_output_count = 0
        self._use_max_tokens_limit = False
        self._is_summarizing = False
        self.is_requesting = False
        self.needs_reply = True
        self.stop_reason = self.text = self.final_text = ""
        self._context.apply_settings(settings, 0)

    def reset_attempts(self, settings: RunSettings) -> None:
        """Resuming a failed run asks for another attempt."""
        model_index = self._attempts.model_index if self._attempts.model_index < len(settings.context_windows) else 0
        self._attempts = Attempts(settings, model_index)
        self._context.apply_settings(settings, model_index)
        self.is_requesting, self._failure, self._invalid_output_count = False, None, 0

    def set_failure(self, error_class: type[RunError], message: str, **attributes: Any) -> None:
        self._failure = self._failure or Failure(error_class, message, attributes)

    def abort_request(self, error_class: type[RunError], message: str, reason: str) -> None:
        """Fail without waiting for the request in flight, whose reply is discarded for `reason`."""
        self.set_failure(error_class, message)
        if self.is_requesting:
            self.is_requesting = False
            self._discard_reply(reason)

    def get_failure(self) -> Failure | None:
        if self._failure is None and self.is_request_due() and (name := self._budget.find_reached_limit()):
            if name == "cost_usd" and self._budget.usage.cost_usd is None:
                return Failure(LimitError, "Limits.cost_usd cannot be enforced: the price of a reply is unknown.")
            limit = self._budget.get_limit(name)
            return Failure(LimitError, f"The run reached Limits.{name} ({limit:,}) before it finished.")
        return self._failure

    # Requests

    def is_request_due(self) -> bool:
        if self.is_requesting or not self._calls.can_send_results():
            return False
        if self._transcript.queued_blocks:
            return True
        return (self.needs_reply or self._calls.has_undelivered_result()) and not self._calls.find_final_result()

    def begin_request(self) -> None:
        transcript = self._transcript
        self.text = self.text if transcript.is_mid_turn else ""
        # The late result of a call that a summary replaced is sent as text, which would abandon a pending server call.
        hold_late_results = self._context.has_summary and self.needs_reply and transcript.has_pending_server_call()
        results = self._calls.take_results(hold_late_results=hold_late_results) if transcript.can_add_results() else []
        transcript.begin_request(results, needs_reply=self.needs_reply)
        self.is_requesting = self.needs_reply = True
        self._intake.begin_reply()
        self._is_summarizing = self._context.prepare_request(can_summarize=transcript.can_interrupt)

    def build_options(self) -> RequestOptions:
        attempts, conversation = self._attempts, self._conversation
        return RequestOptions(
            model_index=attempts.model_index,
            use_max_tokens_limit=self._use_max_tokens_limit or self._is_summarizing,
            remaining_output_tokens=self._budget.get_remaining("output_tokens"),
            max_tokens_cap=self._context.get_max_tokens_cap(),
            container_id=conversation.container_id,
            delay_seconds=attempts.delay_seconds,
            delay_reason=attempts.delay_reason,
            max_wait_seconds=attempts.get_max_wait_seconds(),
            fallback_wait_seconds=attempts.get_fallback_wait_seconds(),
            is_first_request=not self._budget.turn_count,
            is_conversation=conversation.is_persistent,
            allow_forced_tool_choice=not self._intake.has_accepted_call,
            is_summary=self._is_summarizing,
            disable_tools=self._is_summarizing and self._context.summary_attempt_count > 0,
            thinking_recovery=conversation.thinking_recovery_count,
            has_citations=self._context.view.messages.has_citations,
            requires_price=self._budget.get_limit("cost_usd") is not None,
            capabilities=conversation.capabilities,
        )

    def receive_failure(self, failure: RequestFailed) -> None:
        self._end_request(failure)
        self._retry_request(failure)

    def receive_reply(self, reply: ReplyReceived) -> None:
        self._end_request(reply)
        if reply.capabilities is not None:
            self._conversation.capabilities = reply.capabilities
        reason, request_id = reply.stop_reason, reply.request_id
        match action := "run" if reply.runs_calls else get_action(reason):
            case "retry":
                self._retry_request(
                    RequestFailed(reason, f"The reply stopped with {reason}.", True, request_id=request_id)
                )
            case "overflow":
                message, rejection = f"The reply stopped with {reason}.", Rejection("context", reply.context_tokens)
                self._retry_request(RequestFailed(reason, message, request_id=request_id, rejection=rejection))
            case _ if reply.is_summary:
                self._accept_summary(reply)
            case "run" if not reply.calls:
                self._retry_request(
                    RequestFailed("broken_stream", "The reply stopped to use a tool, but called none.", True)
                )
            case "run" | "finish" | "continue":
                self._accept_reply(reply, action)
            case "truncate":
                self._handle_truncation(reply)
            case "refuse":
                self.set_failure(RefusedError, "The model declined to answer.", details=reply.stop_details)
                self._discard_reply(reason)
            case "fail":
                self.set_failure(RunError, f"The reply stopped with {reason!r}, so nothing in it was run or kept.")
                self._discard_reply(reason)

    def _end_request(self, record: ReplyReceived | RequestFailed) -> None:
        self.is_requesting = False
        self._budget.usage += record.usage
        self._attempts.delay_seconds = 0.0

    # Accepted replies

    def _accept_reply(self, reply: ReplyReceived, action: str) -> None:
        content = history.remove_empty_text_blocks(reply.content)
        self._transcript.add_reply(content, is_mid_turn=action == "continue" and not reply.calls)
        self._context.record_reply(reply.context_tokens)
        self._attempts = Attempts(self._attempts.settings, self._attempts.model_index)
        self._budget.turn_count += 1
        self._conversation.turn_count += 1
        self._conversation.container_id = reply.container_id or self._conversation.container_id
        self.stop_reason = reply.stop_reason
        self.text += history.join_text(reply.content)
        self.final_text = history.extract_final_text(reply.content)
        self.needs_reply = action != "finish"
        if action != "run":
            self._calls.discard_speculative_calls()
        if reply.output_validation_errors and action == "finish" and not self._calls.has_background_call():
            self._reject_output(reply.output_validation_errors)
        else:
            self._emit(ReplyFinished(reply.stop_reason, copy_json(content), reply.usage))
        if not self._intake.admit_calls(reply, self._conversation.turn_count):
            self.set_failure(
                LimitError, f"The run reached Limits.tool_calls ({self._budget.get_limit('tool_calls'):,})."
            )

    def _reject_output(self, errors: str) -> None:
        """The reply stays in the history, where the model can see what to correct."""
        self._invalid_output_count += 1
        self._transcript.queue_note("invalid_output", errors=errors)
        if not is_within_limit(self._invalid_output_count, self._budget.limits.retries):
            self.set_failure(LimitError, f"No valid answer within Limits.retries. The last:\n{errors}")
        self._discard_reply("invalid_output")

    def _accept_summary(self, reply: ReplyReceived) -> None:
        summary = history.join_text(reply.content)
        if get_action(reply.stop_reason) != "finish" or reply.calls or not summary.strip():
            self._context.summary_attempt_count += 1
            return
        tokens_before = int(self._context.view.count_tokens())
        running_calls = [f"{call.plan.name} ({call_id})" for call_id, call in self._calls.all.items()]
        self._transcript.add_summary(summary, running_calls)
        self._attempts = Attempts(self._attempts.settings, self._attempts.model_index)
        self._emit(ContextCompacted(summary, tokens_before, int(self._context.view.count_tokens())))

    # Discarded replies

    def _handle_truncation(self, reply: ReplyReceived) -> None:
        if self._budget.get_remaining("output_tokens") == 0:
            limit = self._budget.get_limit("output_tokens")
            self.set_failure(LimitError, f"The reply was truncated by Limits.output_tokens ({limit:,}).")
        elif not reply.used_max_tokens_limit:
            # Retry with the maximum max_tokens: unused tokens are not billed, but every truncated attempt is.
            self._use_max_tokens_limit = True
        elif self._attempts.allow_truncation_retry() and self._transcript.can_interrupt():
            self._transcript.queue_note("truncated")
        else:
            message = "The reply was truncated at max_tokens, and there is no higher limit to retry with."
            self.set_failure(TruncatedError, message, partial_text=self.text + history.join_text(reply.content))
        self._discard_reply(reply.stop_reason)

    def _retry_request(self, failure: RequestFailed) -> None:
        error_class: type[RunError] = ModelError
        if failure.rejection is None:
            message = self._attempts.schedule_retry(failure)
            self._context.apply_settings(self._attempts.settings, self._attempts.model_index)
        elif (explanation := self._recover_from_rejection(failure.rejection)) is None:
            message = None
        else:
            message = f"{failure.message} {explanation}".strip()
            error_class = ModelError if failure.rejection.kind in ("media", "thinking") else ContextOverflowError
        if message is not None:
            self.set_failure(
                error_class,
                f"{message} (request id {failure.request_id})" if failure.request_id else message,
                request_id=failure.request_id,
                status_code=failure.status_code,
                error_type=failure.error_type,
            )
        self._discard_reply(failure.reason)

    def _recover_from_rejection(self, rejection: Rejection) -> str | None:
        """Returns None if the next request will differ, and otherwise why it cannot."""
        if rejection.kind == "thinking":
            if self._conversation.thinking_recovery_count >= _MAX_THINKING_RECOVERIES:
                return ""
            self._conversation.thinking_recovery_count += 1
            return None
        if not self._attempts.allow_recovery():
            return self._conversation.recovery.abandon_recovery(self._context.current_request)
        can_summarize = self._transcript.can_interrupt
        return self._conversation.recovery.recover_request(
            rejection, was_summary=self._is_summarizing, can_summarize=can_summarize
        )

    def _discard_reply(self, reason: str) -> None:
        self._calls.discard_speculative_calls()
        if not self._is_summarizing:  # A summary request shows nothing that could be withdrawn.
            self._emit(ReplyDiscarded(reason, retrying=self.get_failure() is None))
