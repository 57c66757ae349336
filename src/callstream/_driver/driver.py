"""The anyio driver: record, apply, dispatch, and own every task of a run."""

from collections.abc import Iterable
from typing import Any

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from .. import _tracing
from .._channel import Channel
from .._config import AgentConfig
from .._errors import RunError
from .._event_loop import LoopEvent, create_event
from .._json import copy_json
from .._model.step import ModelStep
from .._state import records
from .._state.log import RunLog
from .._state.outcome import build_error, build_pause_events, build_result
from .._state.records import Record, Step
from .._state.run import RunState
from .._state.tasks import CallTask, RequestTask, Task, TimerTask
from .._state.turns import Failure
from .._tools.delegation import CallScope
from .._tools.execution import execute_call
from .._tools.planning import CallEnvironment, CallPlanner
from .._usage import Usage
from .._values import ProcessState, Result
from ..events import Event, ToolFinished
from .opening import Claim, Opener
from .recorder import Recorder


class Driver:
    """To the calls of its run it is a `ParentRun`."""

    state: RunState
    _log: RunLog

    def __init__(
        self,
        config: AgentConfig,
        run_id: str,
        deps: Any,
        opener: Opener,
        recorder: Recorder,
        channel: Channel | None = None,
        parent_call: CallScope | None = None,
    ) -> None:
        self.run_id = run_id
        self.channel = channel
        self.is_idle = False
        """There is nothing left to do, unless another record is posted."""
        self.is_closed = False
        self.earlier_final_call: ToolFinished | None = None
        """From the paused result that this driver resumes."""
        self._config = config
        self._opener = opener
        self._recorder = recorder
        self._parent = parent_call.parent if parent_call else None
        around_calls = list(parent_call.around_calls) if parent_call else []
        if config.around_call is not None and config.around_call not in around_calls:
            around_calls.append(config.around_call)
        self._planner = CallPlanner(config.registry, CallEnvironment(run_id, deps, self, around_calls))
        self._model: ModelStep | None = None
        self._inbox: list[Record] = []
        self._pending_events: list[Event] = []
        self._tool_calls: list[ToolFinished] = []
        self._wakeup: LoopEvent | None = None
        self._handles: dict[str | None, anyio.TaskHandle[None]] = {}  # By call id, and the request's under None.
        self._unstarted_call_ids: set[str] = set()

    async def run(self) -> Result[Any]:
        await self.open()
        return await self.finish()

    async def open(self) -> None:
        """Become the run's owner. An invalid request raises here, before anything is stored."""
        try:
            claim = Claim(self.run_id, await self._recorder.claim(), self._config, self._planner)
            self._log, self._pending_events = await self._opener(claim)
        except BaseException:
            await self._recorder.release()
            raise
        self.state = self._log.state
        self._apply(())

    async def finish(self) -> Result[Any]:
        """Continue until the run ends or pauses. It must follow `open`, since it releases the run."""
        initial_usage = self.state.usage
        with _tracing.start_run_span(self._config.span_attributes, self.run_id) as span:
            try:
                await self._drive()
                result = self.build_result()
            except Exception as error:
                _tracing.record_error(span, error)
                raise
            finally:
                if span is not None:
                    _tracing.record_usage(span, self.state.usage - initial_usage)
        if self._parent is None:  # Only now, so that the consumer can resume the run at once.
            self._pending_events += build_pause_events(self.state)
            self._flush_events()
        if self._parent is None and (self.state.is_conversation or result.pending):
            result.messages[:] = copy_json(result.messages)
            self._config.log_cache.put(self.run_id, self._log, self._recorder.lines)
        return result

    def post(self, record: Record) -> None:
        """Tasks only post records. The loop applies them, in order."""
        self._inbox.append(record)
        self._wake_loop()

    def get_usage(self) -> Usage:
        """Includes what has arrived of the reply that is streaming."""
        usage = sum((record.usage for record in self._inbox if hasattr(record, "usage")), self.state.usage)
        return usage + self._model.get_partial_usage() if self._model and None in self._handles else usage

    def build_result(self) -> Result[Any]:
        model, journal = self._model, self._recorder.journal
        digests = {call_id: call.plan.argument_digests for call_id, call in self.state.get_pending_plans().items()}
        final = self.state.get_final_result()
        calls = reversed([*filter(None, [self.earlier_final_call]), *self._tool_calls])
        final_call = next((call for call in calls if call.call_id == final.call_id), None) if final else None
        process_state = ProcessState(self._tool_calls, journal if digests else None, final_call, digests)
        if error := self._recorder.error:
            message = f"The run stopped because its journal could not be written: {type(error).__name__}: {error}"
            raise build_error(self.state, self.run_id, Failure(RunError, message), process_state) from error
        assert model is not None
        parse_output = model.parse_output if self._config.output_schema else None
        outcome = build_result(self.state, self.run_id, parse_output, process_state)
        if isinstance(outcome, RunError):
            raise outcome from model.last_error
        return outcome

    # The loop

    async def _run_loop(self, tasks: TaskGroup) -> None:
        state, recorder, channel = self.state, self._recorder, self.channel
        while True:
            self._apply_inbox()
            steps = [] if recorder.error else [self._begin_step(step) for step in state.get_next_steps()]
            await recorder.save(state.status)
            if not recorder.error:  # Otherwise start nothing more, but let the running handlers finish.
                for call_id, task in steps:
                    self._dispatch(call_id, task, tasks)
            self._flush_events()
            if self._inbox:
                continue
            self.is_idle = not self._has_running_handler() if recorder.error else state.status != "running"
            if self.is_idle and (channel is None or channel.is_idle):
                return
            # Wait for the event queue to drain: the consumer may still call send().
            self._wakeup = channel.get_idle_event() if channel is not None and self.is_idle else create_event()
            await self._wakeup.wait()

    async def _drive(self) -> None:
        config, recorder = self._config, self._recorder
        try:
            async with config.resources.hold_client() as client:
                cache = config.resources.get_message_cache(self._log)
                self._model = ModelStep(
                    config.model, config.resources, client, self._planner, self.channel, self.run_id, cache
                )
                await self._run_tasks()
        except anyio.get_cancelled_exc_class():
            recorder.is_cancelled = True
            raise
        finally:
            self.is_closed = True
            try:
                self._inbox += map(records.CallStartCancelled, sorted(self._unstarted_call_ids))
                self._apply_inbox()  # With any results that arrived as the run was cancelled.
                await recorder.save(self.state.status)
            finally:
                self._handles.clear()  # A cancelled task's handle refers to this driver through its traceback.
                self._planner.close()
                await recorder.release()

    async def _run_tasks(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                timeout = self._config.settings.limits.run_timeout
                timers = [] if timeout is None else [tasks.start_soon(self._post_later, timeout, records.RunTimedOut())]
                await self._run_loop(tasks)
                self.is_closed = True
                # One by one: cancelling the group would hit this task too, and could swallow an asyncio cancel.
                for handle in (*timers, *self._handles.values()):
                    handle.cancel()
        except BaseExceptionGroup as group:
            error = _unwrap_exception_group(group)
            raise error from error.__cause__

    def _apply_inbox(self) -> None:
        inbox, self._inbox = self._inbox, []
        self._apply(inbox)
        for call_id in [call_id for call_id in self._handles if not self.state.is_active(call_id)]:
            self._handles.pop(call_id).cancel()

    def _apply(self, new_records: Iterable[Record]) -> None:
        for record in new_records:
            self._update_shared_budget()
            self._pending_events += self._log.append(record)
            self._recorder.add(self._log.take_entries(), self.state.usage)
        self._update_shared_budget()
        if entries := self._log.take_entries():
            self._recorder.add(entries, self.state.usage)

    def _update_shared_budget(self) -> None:
        """A child's siblings use the same budget, so its remainder keeps changing."""
        if self._parent is not None and not self.state.has_shared_budget(budget := self._parent.get_shared_budget()):
            self._log.append(budget)

    def _flush_events(self) -> None:
        if self.channel is not None:
            for event in self._pending_events:
                self.channel.put(event)
        self._pending_events.clear()

    def _wake_loop(self) -> None:
        self.is_idle = False
        if self._wakeup is not None:
            self._wakeup.set()
            self._wakeup = None

    # Steps

    def _begin_step(self, step: Step) -> tuple[str | None, Task]:
        self._apply([step])
        if isinstance(step, records.SendRequest):
            self._planner.evict_arguments(keep={call.plan.id for call in self.state.get_unfinished_calls()})
            return None, self.state.build_request_task()
        self._unstarted_call_ids.add(step.call_id)
        return step.call_id, self.state.build_call_task(step.call_id)

    def _dispatch(self, call_id: str | None, task: Task, tasks: TaskGroup) -> None:
        match task:
            case RequestTask():
                self._handles[call_id] = tasks.create_task(self._send_request(task))
            case CallTask():
                self._handles[call_id] = tasks.create_task(self._run_call(task))
            case TimerTask(seconds, record):
                self._unstarted_call_ids.discard(record.call_id)
                self._handles[call_id] = tasks.create_task(self._post_later(seconds, record))

    def _has_running_handler(self) -> bool:
        call_ids = (call_id for call_id in self._handles if call_id is not None)
        return any(isinstance(self.state.build_call_task(call_id), CallTask) for call_id in call_ids)

    async def _send_request(self, task: RequestTask) -> None:
        assert self._model is not None
        record: Record | None = None
        try:
            record = await self._model.send(task, self.post)
        finally:
            self._handles.pop(None, None)
            self.post(record or records.UsageReported(self._model.get_partial_usage()))

    async def _run_call(self, task: CallTask) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        handle = self._handles[task.plan.id]
        self._unstarted_call_ids.discard(task.plan.id)
        try:
            record, event = await execute_call(task, self._planner, self._config.settings.limits.result_chars)
            is_cancelled = handle.status is not handle.Status.PENDING
        finally:
            del handle  # It would form a reference cycle with the traceback of a cancellation.
        if not is_cancelled or self.state.is_aborted:  # Otherwise its reply has been discarded.
            self._handles.pop(task.plan.id, None)
            self.post(record)
            if event is not None:
                self._tool_calls.append(event)
                if self.channel is not None:
                    self.channel.put(event)

    async def _post_later(self, seconds: float, record: Record) -> None:
        await anyio.sleep(seconds)
        self.post(record)

    # Child agents

    async def load_child_log(self, call_id: str) -> tuple[list[str], list[records.CallDecided]]:
        child = self.state.get_child_log(call_id)
        return list(child.entries), list(child.decisions)

    def add_child_record(self, record: records.ChildRecorded | records.UsageReported) -> None:
        self._apply([record])  # Not posted: it changes no step, and a sibling must see its usage at once.

    async def save_child_records(self) -> None:
        await self._recorder.save(self.state.status)
        if self._recorder.error:
            raise self._recorder.error

    def get_shared_budget(self) -> records.BudgetShared:
        self._apply(())
        return self.state.get_shared_budget()


def _unwrap_exception_group(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
