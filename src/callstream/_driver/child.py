"""Run an agent as the handler of another agent's call."""

import functools
from typing import Any

from .._channel import ChildChannel
from .._config import AgentConfig
from .._errors import ToolError
from .._inputs import read_run_id, read_start
from .._state.codec import Entry, encode_entry
from .._state.log import RunLog
from .._state.records import CallDecided, ChildRecorded, RunStarted, Status, UsageReported
from .._tools.context import Context
from .._tools.delegation import CallScope, ChildAgentHandler, ChildPaused
from .._usage import Usage
from ..events import Event
from ..journal import Journal
from .driver import Driver
from .opening import Claim, resume_child, start_run
from .recorder import JournalRecorder


class ChildAgent(ChildAgentHandler):
    def __init__(self, config: AgentConfig, name: str) -> None:
        self.registry = config.registry
        self._config = config
        self._name = name

    async def __call__(self, ctx: Context, task: str) -> Any:
        """
        Args:
            task: All that the agent needs to know. It sees nothing else of this conversation.
        """
        if not task.strip():
            raise ToolError("The task is empty.")
        started, scope = read_start(task, None, self._config.settings), ctx.call_scope
        if scope is None:  # Called outside a run, as in a unit test.
            run_id, opener = read_run_id(None), functools.partial(start_run, started)
            return (await Driver(self._config, run_id, ctx.deps, opener, JournalRecorder(None, run_id)).run()).output
        recorder = _ChildRecorder(scope, ctx.call_id)
        channel = ChildChannel(scope.parent.channel, ctx.call_id, self._name) if scope.parent.channel else None
        run_id = f"{ctx.run_id}/{ctx.idempotency_key}"
        driver = Driver(
            self._config, run_id, ctx.deps, functools.partial(recorder.open, started), recorder, channel, scope
        )
        result = await driver.run()
        if not result.pending:
            return result.output
        if not scope.is_delegation:
            raise ToolError(
                f"Stopped: the agent {self._name!r} needs a decision on {result.pending[0].name}, which was not run. "
                "It can pause only when the model calls it directly. Its earlier calls may have taken effect."
            )
        scope.pending = tuple(driver.state.get_pending_plans().values())
        raise ChildPaused


class _ChildRecorder:
    """Stores the child's entries in its parent's log. Of a child that an ordinary handler calls, only the usage."""

    journal: Journal | None = None

    def __init__(self, scope: CallScope, call_id: str) -> None:
        self.error: Exception | None = None
        self.is_cancelled = False
        self.lines: list[str] = []
        self._scope = scope
        self._call_id = call_id
        self._decisions: list[CallDecided] = []
        self._reported_usage = Usage()

    async def claim(self) -> list[str]:
        if not self._scope.is_delegation:
            return []
        lines, self._decisions = await self._scope.parent.load_child_log(self._call_id)
        return lines

    async def open(self, started: RunStarted, claim: Claim) -> tuple[RunLog, list[Event]]:
        log, events = await (resume_child(self._decisions, claim) if claim.lines else start_run(started, claim))
        self._reported_usage = log.state.usage
        return log, events

    def add(self, entries: list[Entry], usage: Usage) -> None:
        new_usage, self._reported_usage = usage - self._reported_usage, usage
        if self._scope.is_delegation:
            # The first entries hold the decisions, so the parent drops its copies in the same record.
            decision_count, self._decisions = len(self._decisions), []
            lines = [*map(encode_entry, entries)]
            self._scope.parent.add_child_record(ChildRecorded(self._call_id, lines, new_usage, decision_count))
        elif new_usage != Usage():
            self._scope.parent.add_child_record(UsageReported(new_usage))

    async def save(self, status: Status) -> None:
        if self._scope.is_delegation and not self.is_cancelled:  # A cancelled call's records are saved by its parent.
            try:
                await self._scope.parent.save_child_records()
            except Exception as error:
                self.error = error

    async def release(self) -> None:
        """The parent owns the log."""
