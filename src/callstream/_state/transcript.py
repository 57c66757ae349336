"""The history of a run, and the user content that waits for the next request."""

from collections.abc import Iterable

from .._json import Json
from . import history, summaries
from .context import ContextWindow, find_current_request
from .records import Content
from .recovery import RejectionRecovery
from .texts import Texts


class Transcript:
    """`messages` only grows. The one exception is the status of a background call that no reply has followed yet."""

    def __init__(self, context: ContextWindow, recovery: RejectionRecovery, texts: Texts) -> None:
        self.messages: list[Json] = []
        self.queued_blocks: list[Json] = []
        self.is_mid_turn = False
        """The model paused, and must be sent its own reply with nothing after it."""
        self._context = context
        self._recovery = recovery
        self._texts = texts
        self._were_results_sent = False

    def load_history(self, messages: list[Json]) -> None:
        call_ids = [call["id"] for call in history.find_unanswered_calls(messages)]
        results = [history.make_result_block(call_id, self._texts.render("unanswered"), True) for call_id in call_ids]
        for message in history.insert_results(messages, results):
            self._append_message(message)
        self._context.current_request = find_current_request(self.messages)

    def add_prompt(self, prompt: Content, results: list[Json], *, supersedes: bool = False) -> None:
        """`results` answer the calls that the previous prompt left open. `supersedes` abandons a server call too."""
        self._were_results_sent = self.is_mid_turn = False
        self._add_user_turn(results, needs_reply=not supersedes)
        self._recovery.omit_rejected_blocks()
        self._context.start_prompt(history.to_blocks(prompt))
        if not supersedes and self.has_pending_server_call():
            self.queued_blocks += history.to_blocks(prompt)
        else:
            self._append_message({"role": "user", "content": prompt})

    def queue_user_content(self, content: Content) -> None:
        self.queued_blocks += history.to_blocks(content)
        self._context.current_request += history.to_blocks(content)

    def queue_note(self, text_name: str, **values: object) -> None:
        self.queued_blocks += history.to_blocks(self._texts.render(text_name, **values))

    def add_reply(self, content: list[Json], *, is_mid_turn: bool) -> None:
        if content:
            self._append_message({"role": "assistant", "content": content})
        self._were_results_sent, self.is_mid_turn = False, is_mid_turn

    def add_summary(self, summary: str, running_calls: Iterable[str]) -> None:
        continuation = [self._texts.render("summary_continuation")]
        if calls := ", ".join(running_calls):
            continuation.append(self._texts.render("summary_running_calls", calls=calls))
        if request := self._context.current_request:
            continuation.append(self._texts.render("summary_current_request"))
        self._append_message({"role": "user", "content": self._texts.render("summary_request")})
        self._append_message(summaries.make_summary_message(summary))
        self._append_message({"role": "user", "content": [*history.to_blocks(" ".join(continuation)), *request]})

    def can_add_results(self) -> bool:
        """A retry holds background results back, since they could only be added by changing a message already sent."""
        return not (self.is_mid_turn or self._were_results_sent)

    def begin_request(self, results: list[Json], *, needs_reply: bool) -> None:
        if not self.is_mid_turn:
            self._add_user_turn(results, needs_reply=needs_reply)
            self._were_results_sent = True

    def has_pending_server_call(self) -> bool:
        return self._context.view.messages.has_pending_server_call

    def can_interrupt(self) -> bool:
        """Whether the API accepts a note or a summary request after the last message."""
        return not self.is_mid_turn and not self.has_pending_server_call()

    def build_messages(self, results: list[Json], *, needs_reply: bool) -> list[Json]:
        queued = [{"role": "user", "content": list(self.queued_blocks)}] if self._can_send_queued(needs_reply) else []
        return history.insert_results(self.messages + queued, results)

    def _can_send_queued(self, needs_reply: bool) -> bool:
        return bool(self.queued_blocks) and not (needs_reply and self.has_pending_server_call())

    def _add_user_turn(self, results: list[Json], *, needs_reply: bool) -> None:
        queued: list[Json] = []
        if self._can_send_queued(needs_reply):
            queued, self.queued_blocks = self.queued_blocks, []
        if results and self.messages[-1]["role"] != "assistant":
            messages = history.insert_results(self.messages, results)
            self.messages = []
            self._context.view.replace_messages(())
            for message in messages:
                self._append_message(message)
            results = []
        if results or queued:
            self._append_message({"role": "user", "content": results + queued})

    def _append_message(self, message: Json) -> None:
        self.messages.append(message)
        self._context.add_message(message)
        self._recovery.record_message(message)
