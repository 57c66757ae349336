"""The Temporal driver: record, apply and dispatch.

A change to the commands that it issues, or to the run state's decisions, breaks runs in flight: guard it with
`workflow.patched`. tests/temporal replays stored histories to detect such a change.
"""

import asyncio
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from .._errors import JournalError
from .._json import Json
from .._state.codec import SETTINGS
from .._state.outcome import build_pause_events
from .._state.records import CallDecided, RunStarted, RunTimedOut, UsageReported
from .._state.run import RunState
from .._usage import Usage, decode_usage
from . import _names
from ._encoded_log import EncodedLog, decode_records
from ._payloads import Edits, WorkerSettings, encode_budget, encode_child_status, encode_pending_calls
from ._steps import Outcome, Steps
from ._transfer import MAX_INLINE_BYTES, MAX_RUN_BYTES, PAGE_BYTES, Transfers

MAX_TIMER_SECONDS = 100 * 365 * 86_400  # Temporal's durations overflow at 292 years.
_MAX_OPEN_ACTIVITIES = 1000  # Temporal fails every workflow task that would leave more than 2,000 open.
_MAX_HISTORY_EVENTS = 30_000  # Temporal terminates a workflow at 51,200.


# The sandbox would import callstream and the SDK again for each run, to guard code without I/O, clock or randomness.
@workflow.defn(name=_names.WORKFLOW, sandboxed=False)
class AgentWorkflow:
    _steps: Steps
    _state: RunState

    def __init__(self) -> None:
        self._log = EncodedLog()  # Empty until the run's records have arrived.
        self._transfers = Transfers()
        self._tasks: dict[str | None, asyncio.Task[Outcome]] = {}  # By call id, and the request's under None.
        self._timer: asyncio.Task[None] | None = None
        self._deadline: float | None = None
        self._has_new_records = self._is_paused = self._is_pause_announced = self._is_dispatch_suspended = False
        self._validation_count = 0
        self._usage_totals: dict[str, Usage] = {}

    @workflow.run
    async def run(self, agent_name: str, payload: bytes, deadline: float | None = None) -> bytes:
        """Returns the log if it fits. A failure never quotes it: clients build the error from the records.

        `deadline` is when `Limits.run_timeout` elapses, for a run that has continued as new.
        """
        self._deadline = deadline
        loop = asyncio.create_task(self._run_loop(agent_name, payload))
        try:
            await asyncio.shield(loop)
        except asyncio.CancelledError:
            if not _is_cancelled():  # The worker is evicting the workflow from its cache.
                raise
            await loop
        status, size = self._state.status, len(self._log.data)
        inline_log = bytes(self._log.data) if size <= PAGE_BYTES else b""
        if status == "finished":
            return inline_log
        if _is_cancelled():
            raise asyncio.CancelledError
        if status == "failed" and (failure := self._state.get_failure()):
            raise _make_failure("The run failed.", failure.error_class.__name__)
        if size > MAX_RUN_BYTES:
            message = f"The run's records exceed {MAX_RUN_BYTES:,} bytes, the limit on Temporal."
            raise _make_failure(message, _names.LIMIT_ERROR_TYPE)
        workflow.continue_as_new(args=[agent_name, inline_log, self._deadline])

    # The loop

    async def _run_loop(self, agent_name: str, payload: bytes) -> None:
        """Returns when nothing is in flight, and the run has ended or must continue as new."""
        await self._open(agent_name, payload)
        state, steps, has_dispatched = self._state, self._steps, False
        while True:
            self._has_new_records = False
            self._collect_outcomes()
            status = state.status
            is_suspended = len(self._log.data) > MAX_RUN_BYTES or (has_dispatched and self._is_history_long())
            self._is_dispatch_suspended = is_suspended
            self._set_paused(status == "paused" and not is_suspended)  # Updates extend a paused run's history too.
            self._set_timer(is_running=status == "running")
            if steps.unpublished_events:
                await self._publish_events()
                continue
            if _is_cancelled():
                return await self._cancel_tasks()
            if not (self._tasks or self._is_paused or self._validation_count) and (is_suspended or status != "running"):
                return
            has_dispatched = True
            if not is_suspended:
                self._tasks.update(
                    map(steps.start_step, state.get_next_steps()[: _MAX_OPEN_ACTIVITIES - len(self._tasks)])
                )
            await workflow.wait_condition(self._has_work)

    async def _open(self, agent_name: str, payload: bytes) -> None:
        is_version_1 = not workflow.patched(_names.FORMAT_2_PATCH)
        stored_settings: Json = await workflow.execute_local_activity(
            _names.SETTINGS_ACTIVITY, agent_name, start_to_close_timeout=timedelta(seconds=10)
        )
        if not stored_settings:
            raise _make_failure(f"A worker on {workflow.info().task_queue!r} has no agent named {agent_name!r}.")
        settings = WorkerSettings.decode(stored_settings)
        steps = self._steps = Steps(agent_name, settings, self._transfers, is_version_1=is_version_1)
        try:
            data = await (self._transfers.wait_for_upload(payload) if payload else steps.copy_previous_log())
        except ActivityError, TimeoutError:
            raise _make_failure("The run's history did not arrive in full. Its sender may have been lost.") from None
        if data.count(b"\n") == 1 and isinstance(started := decode_records(data)[0], RunStarted):
            steps.log.append(replace(started, settings=settings.run_settings))  # A client has no agent's settings.
        else:
            steps.log.extend(data)
        self._log, self._state = steps.log, steps.log.state
        await workflow.wait_condition(workflow.all_handlers_finished)  # Updates that arrived in the meantime.

    def _has_work(self) -> bool:
        if self._has_new_records or self._steps.unpublished_events or self._is_interrupted():
            return True
        return any(task.done() for task in self._tasks.values())

    def _is_interrupted(self) -> bool:
        return _is_cancelled() or (self._timer is not None and self._timer.done())

    def _collect_outcomes(self) -> None:
        for call_id in [call_id for call_id, task in self._tasks.items() if task.done()]:
            if not (task := self._tasks.pop(call_id)).cancelled():
                outcome = task.result()  # A request's activity publishes the events of the record that it returns.
                self._steps.apply(outcome, already_published=call_id is None and isinstance(outcome, bytes))
        if self._timer is not None and self._timer.done():
            self._steps.apply(RunTimedOut())
            self._timer = None
        for call_id in [call_id for call_id in self._tasks if not self._state.is_active(call_id)]:
            self._tasks.pop(call_id).cancel()

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            workflow.upsert_memo({_names.PAUSED_MEMO: is_paused})  # None removes nothing once a codec has encoded it.
        if is_paused and not self._is_pause_announced:
            self._steps.queue_events([*build_pause_events(self._state)])
        self._is_paused = self._is_pause_announced = is_paused

    def _set_timer(self, *, is_running: bool) -> None:
        """As in a local run, `Limits.run_timeout` starts again after a pause."""
        if not is_running:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._deadline = None
        elif self._timer is None and (timeout := self._state.settings.limits.run_timeout) is not None:
            self._deadline = self._deadline or workflow.time() + min(timeout, MAX_TIMER_SECONDS)
            self._timer = asyncio.create_task(asyncio.sleep(self._deadline - workflow.time()))

    async def _publish_events(self) -> None:
        publication = self._steps.start_publishing()
        await workflow.wait_condition(lambda: publication.done() or self._is_interrupted())

    async def _cancel_tasks(self) -> None:
        """Wait for the handlers to stop. One that finishes first keeps its result."""
        for task in self._tasks.values():
            task.cancel()
        await workflow.wait_condition(
            lambda: not self._validation_count and all(task.done() for task in self._tasks.values())
        )
        self._collect_outcomes()

    def _is_history_long(self) -> bool:
        """Activities cannot move to a new execution, so the thresholds are higher while any is in flight.

        A new history starts with the whole log: by Temporal's suggestion alone, a large run would continue as new at
        every step.
        """
        info = workflow.info()
        length, size = info.get_current_history_length(), info.get_current_history_size()
        if self._tasks:
            return length > _MAX_HISTORY_EVENTS or size > 2 * MAX_RUN_BYTES
        would_shrink = length > _MAX_HISTORY_EVENTS / 3 or size > 2 * len(self._log.data)
        return info.is_continue_as_new_suggested() and would_shrink

    # Updates and signals

    @workflow.update(name=_names.SUBMIT_UPDATE)
    async def submit_records(self, data: bytes) -> str:
        """Decisions or user messages. Returns the reason for a rejection, which a failure would store unencrypted."""
        if not self._log.data:
            await workflow.wait_condition(lambda: bool(self._log.data))
        try:
            records = decode_records(data)
            decisions = await self._plan_decisions([record for record in records if isinstance(record, CallDecided)])
        except (ValueError, JournalError) as error:
            return str(error)
        finally:
            self._has_new_records = True
        new_records = [*decisions, *(record for record in records if not isinstance(record, CallDecided))]
        if new_records and _is_cancelled():
            return _names.RUN_CLOSED
        for record in new_records:
            self._steps.apply(record)
        if decisions and not self._steps.is_version_1:
            self._is_pause_announced = False
        return ""

    async def _plan_decisions(self, decisions: list[CallDecided]) -> list[CallDecided]:
        """Returns the decisions that are new, with a plan for each edit. Raises `ValueError` if any cannot apply."""
        decisions = self._state.select_new_decisions(decisions)
        edited = [decision for decision in decisions if decision.edited_input is not None]
        if not edited or _is_cancelled():
            return decisions
        pending = self._state.get_pending_plans()
        self._validation_count += 1
        try:
            edits = await self._steps.plan_edits(Edits(edited, [pending[decision.call_id] for decision in edited]))
        finally:
            self._validation_count -= 1
        if edits.error_message:
            raise ValueError(edits.error_message)
        planned = {decision.call_id: decision for decision in edits.decisions}
        # Another client may have decided these calls during the validation.
        return self._state.select_new_decisions(planned.get(decision.call_id, decision) for decision in decisions)

    @workflow.update(name=_names.RESERVE_UPDATE)
    def reserve_upload(self, reference: bytes) -> bool:
        return not self._log.data or self._transfers.reserve_upload(reference, len(self._log.data))

    @workflow.signal(name=_names.PAGE_SIGNAL)
    def add_page(self, reference: bytes, page: bytes, offset: int | None = None) -> None:
        self._transfers.add_page(reference, page, offset)

    @workflow.signal(name=_names.CHILD_RECORDS_SIGNAL)
    def add_child_records(self, dispatch_id: str, batch_id: str, payload: bytes) -> None:
        if self._log.data:
            self._steps.add_child_records(dispatch_id, batch_id, payload)
            self._has_new_records = True

    @workflow.signal(name=_names.VERSION_1_USAGE_SIGNAL)
    def add_version_1_usage(self, attempt_id: str, counters: dict[str, int]) -> None:
        """`counters` is a running total, so that a repeated or reordered signal adds nothing."""
        previous = self._usage_totals.get(attempt_id, Usage())
        if self._log.data and any(count > getattr(previous, name) for name, count in counters.items()):
            self._usage_totals[attempt_id] = total = decode_usage(counters)
            self._steps.apply(UsageReported(total - previous))
            self._has_new_records = True

    # Queries

    @workflow.query(name=_names.LOG_QUERY)
    def get_log_page(self, offset: int) -> bytes:
        return bytes(self._log.data[offset : offset + PAGE_BYTES])

    @workflow.query(name=_names.INPUT_QUERY)
    def get_input_page(self, reference: bytes, offset: int) -> bytes:
        return self._transfers.get_input_page(reference, offset)

    @workflow.query(name=_names.PENDING_QUERY)
    def get_pending_calls(self) -> bytes:
        """Empty before the records have arrived, and if the calls do not fit in a payload."""
        payload = encode_pending_calls(self._state.get_pending_calls()) if self._log.data else b""
        return payload if len(payload) <= MAX_INLINE_BYTES else b""

    @workflow.query(name=_names.SETTINGS_QUERY)
    def get_run_settings(self) -> Json:
        """Empty before the records have arrived."""
        return dict(SETTINGS.encode(self._state.settings)) if self._log.data else {}

    @workflow.query(name=_names.CHILD_STATUS_QUERY)
    def get_child_status(self) -> Json:
        return encode_child_status(self._state.get_shared_budget(), self._is_dispatch_suspended)

    @workflow.query(name=_names.VERSION_1_BUDGET_QUERY)
    def get_version_1_budget(self) -> Json:
        return encode_budget(self._state.get_shared_budget())


def _is_cancelled() -> bool:
    return workflow.cancellation_reason() is not None


def _make_failure(message: str, error_type: str = _names.RUN_ERROR_TYPE) -> ApplicationError:
    return ApplicationError(message, type=error_type, non_retryable=True)
