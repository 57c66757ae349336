"""A run that this process owns, and that keeps a view current for any number of clients."""

from contextlib import suppress
from typing import Any, Literal

import anyio

from .. import events
from .._agent import get_config
from .._channel import Channel
from .._driver.decisions import read_decisions
from .._driver.driver import Driver
from .._driver.opening import Claim, continue_conversation, resume_run
from .._driver.recorder import JournalRecorder
from .._driver.stream import StreamedRun
from .._errors import RunError
from .._inputs import read_start
from .._log import log_failure
from .._state.log import RunLog
from .._state.records import PromptIdentified, RunStopped
from .._values import Decision, Result
from ._commands import Command, RequestError, UserMessage
from ._stop_requests import take_stop_request
from ._stored import StoredConversation
from ._users import Chat, ChatKey
from ._view import ConversationView

type Operation = Command | Literal["continue", "stop"]
type _Opening = tuple[RunLog, list[events.Event]]

_STOP_POLL_INTERVAL_SECONDS = 1.0
_USAGE_EVENTS = (events.ReplyFinished, events.ReplyDiscarded, events.ToolFinished, events.ContextCompacted)


class NoChange(Exception):
    """Another request completed the operation between the reading of the log and its claim."""


class LiveRun:
    view: ConversationView
    """Set once the run is open."""

    def __init__(self, chat: Chat, stored: StoredConversation, operation: Operation) -> None:
        self.version = 0
        self._chat = chat
        self._stored = stored
        self._operation = operation
        self._recorder = JournalRecorder(chat.journal, chat.run_id)
        self._driver = Driver(get_config(chat.agent), chat.run_id, chat.deps, self._open, self._recorder, Channel())
        self._is_open = self._is_stopped = False
        self._error: Exception | None = None
        self._opened, self._ended = anyio.Event(), anyio.Event()
        self._changed: anyio.Event | None = None

    async def run(self, live_runs: dict[ChatKey, LiveRun]) -> None:
        """Raises nothing but cancellation. It is in `live_runs` while it is open."""
        key = self._chat.key
        outcome: Result[Any] | Exception | None = None
        try:
            async with StreamedRun(self._driver) as run:
                live_runs[key], self._is_open = self, True
                self._opened.set()
                await self._consume_events(run)
                outcome = run.result
        except Exception as error:
            outcome = self._error = error
            if self._is_open and not self._is_stopped:
                log_failure("chat_run_failed", error, run_id=self._chat.run_id)
        finally:
            if live_runs.get(key) is self:
                del live_runs[key]
            if self._is_open:
                self._end_turn(outcome)
            self._opened.set()
            self._ended.set()

    async def wait_until_open(self) -> None:
        await self._opened.wait()
        if not self._is_open:
            raise self._error or RequestError(503, "The server is shutting down. Try again.")

    async def wait_for_change(self, version: int | None, merge_seconds: float) -> None:
        """Changes accumulate for `merge_seconds`, unless the run ends first."""
        with anyio.move_on_after(merge_seconds):
            await self._ended.wait()
        if version == self.version:
            self._changed = self._changed or anyio.Event()
            await self._changed.wait()

    async def stop_and_wait(self) -> None:
        self._request_stop()
        await self._ended.wait()

    def _request_stop(self) -> None:
        if not (self._is_stopped or self._driver.is_closed):
            self._is_stopped = True
            self._driver.post(RunStopped())

    def _notify_clients(self) -> None:
        self.version += 1
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def _consume_events(self, run: StreamedRun) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._poll_stop_requests)
            with suppress(RunError):  # The task group would wrap it. `run.result` raises it again.
                async for event in run:
                    self.view.apply_event(event)
                    if isinstance(event, _USAGE_EVENTS):
                        self.view.turns[-1].usage = run.usage
                    self._notify_clients()
            tasks.cancel_scope.cancel()

    async def _poll_stop_requests(self) -> None:
        while not self._is_stopped:
            await anyio.sleep(_STOP_POLL_INTERVAL_SECONDS)
            with suppress(Exception):  # An outage of the journal is reported by the run's own next write.
                if await take_stop_request(self._chat, self.view.turns[-1]):
                    self._request_stop()

    def _end_turn(self, outcome: Result[Any] | Exception | None) -> None:
        """Runs after the claim is released, so that a client can answer a pending call at once."""
        turn = self.view.turns[-1]
        self.view.discard_reply()
        if isinstance(outcome, Result):
            self.view.set_pending_calls(outcome.pending)
            self.view.set_status("paused" if outcome.pending else "finished", outcome.usage)
        elif isinstance(outcome, RunError) and self._recorder.error is None:
            turn.mark_failed(type(outcome), outcome.usage, is_stopped=self._is_stopped)
        else:
            turn.mark_interrupted()
        self._notify_clients()

    # Opening: the operation is validated again under the claim.

    async def _open(self, claim: Claim) -> _Opening:
        await self._stored.update(claim.lines)
        self.view = view = self._stored.view.copy_view()
        status = view.turns[-1].status if view.turns else None
        match self._operation:
            case "stop" if status in ("running", "paused"):
                log, self._is_stopped = claim.config.log_cache.take(claim.run_id, claim.lines), True
                return log, log.append(RunStopped())
            case "continue" if status == "running":
                return await self._resume({}, claim)
            case Command() as command if changes := command.select_changes(view):
                if isinstance(changes, UserMessage):
                    return await self._add_prompt(changes, claim)
                return await self._resume(changes, claim)
        raise NoChange

    async def _add_prompt(self, message: UserMessage, claim: Claim) -> _Opening:
        log, opening_events = await continue_conversation(
            read_start(message.content, None, claim.config.settings), claim
        )
        is_id_unique = all(turn.message_id != message.id for turn in self.view.turns)
        self.view.add_turn(message.content)
        if message.id and is_id_unique:
            log.append(PromptIdentified(message.id))
            self.view.turns[-1].message_id = message.id
        return log, opening_events

    async def _resume(self, decisions: dict[str, Decision], claim: Claim) -> _Opening:
        try:
            decision_records = read_decisions(decisions, claim.config.settings.limits.result_chars)
        except ValueError:
            raise RequestError(400, "The result of an external call cannot be sent to the model.") from None
        opening = await resume_run(decision_records, {}, claim)
        self.view.discard_reply()
        for record in decision_records:
            self.view.apply_decision(record)
        self.view.turns[-1].status = "running"
        return opening
