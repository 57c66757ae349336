"""Build the view from a journal's records. The transcript would not do: it holds notes and summaries as user text."""

from collections import OrderedDict
from collections.abc import Sequence

import anyio

from .._state import records
from .._state.codec import decode_entry
from .._state.history import to_blocks
from .._state.log import RunLog
from ..events import Event
from ._users import Chat, ChatKey
from ._view import ConversationView

_MAY_ADD_PENDING_CALLS = (records.ReplyReceived, records.CallSuspended, records.RunResumed, records.CallReplanned)
_MAX_CACHED_CHARS = 32_000_000
_MAX_CACHED_COUNT = 256


class StoredConversation:
    """Shared by all requests for one conversation. Only the journal's records change its view."""

    _log: RunLog
    _lines: list[str]

    def __init__(self, chat: Chat) -> None:
        self._run_id = chat.run_id
        self._journal = chat.journal
        self._lock = anyio.Lock(fast_acquire=True)  # An older read must not be applied after a newer one.
        self._reset()

    async def update(self, claimed_lines: Sequence[str] | None = None) -> None:
        """Read the log, unless the run's owner passes it, and replay the records that are new."""
        async with self._lock:
            lines = list(await self._journal.read(self._run_id) if claimed_lines is None else claimed_lines)
            if lines[: len(self._lines)] != self._lines:
                self._reset()  # The conversation was deleted.
            try:
                self._log.replay(self._run_id, lines, start=len(self._lines), observe=self._observe_record)
            except BaseException:
                self._reset()
                raise
            self._lines, self.char_count = lines, sum(map(len, lines))

    def _reset(self) -> None:
        self.view = ConversationView()
        self.char_count = 0
        self._log = RunLog()
        self._lines = []
        self._is_stopped = False

    def _observe_record(self, record: records.Record, events: list[Event]) -> None:
        view, state = self.view, self._log.state
        match record:
            case records.RunStarted(prompt=prompt) | records.PromptAdded(prompt=prompt):
                view.add_turn(to_blocks(prompt or []))
                self._is_stopped = False
            case records.PromptIdentified(message_id):
                view.turns[-1].message_id = message_id
            case records.RunStopped():
                self._is_stopped = True
            case records.RunResumed():
                view.discard_reply()
                self._is_stopped = False
            case records.CallParsed(plan):
                view.add_reply_call(plan.id, plan.name)
            case records.CallDecided():
                view.apply_decision(record)
            case _:
                self._apply_call_record(record, "")
        for event in events:
            view.apply_event(event)
        if isinstance(record, _MAY_ADD_PENDING_CALLS):
            view.set_pending_calls(state.get_pending_calls())
        if state.status == "failed" and (failure := state.get_failure()):
            view.turns[-1].mark_failed(failure.error_class, state.usage, is_stopped=self._is_stopped)
        else:
            view.set_status(state.status, state.usage)

    def _apply_call_record(self, record: records.Record, id_prefix: str) -> None:
        """In a live run, the call's own task emits the events of these records."""
        match record:
            case records.RunCall(call_id) | records.CallStartCancelled(call_id):
                if call := self.view.find_call(id_prefix + call_id):
                    call.is_started = isinstance(record, records.RunCall)
            case records.CallFinished(call_id, content, is_error):
                self.view.finish_call(id_prefix + call_id, content, is_error)
            case records.ChildRecorded(call_id, entries):
                for line in entries:
                    self._apply_call_record(decode_entry(line).record, f"{id_prefix}{call_id}/")


class ConversationCache:
    """The most recently read conversations, so that a request does not replay every record again."""

    def __init__(self) -> None:
        self._conversations = OrderedDict[ChatKey, StoredConversation]()

    def get_conversation(self, chat: Chat) -> StoredConversation:
        """The caller must `update` the result."""
        conversations = self._conversations
        stored = conversations.pop(chat.key, None) or StoredConversation(chat)
        char_count = sum(other.char_count for other in conversations.values())
        while len(conversations) >= _MAX_CACHED_COUNT or char_count > _MAX_CACHED_CHARS:
            char_count -= conversations.popitem(last=False)[1].char_count
        conversations[chat.key] = stored
        return stored
