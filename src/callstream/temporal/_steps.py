"""Carry out the run state's tasks as activities and timers. This is workflow code."""

import asyncio
from collections import Counter, deque
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from .._state.records import CallInterrupted, Record, RequestFailed, RunCall, Step
from .._state.tasks import TimerTask
from ..events import Event
from . import _version_1
from ._encoded_log import EncodedLog
from ._names import ActivityKind
from ._payloads import CallInput, Edits, WorkerSettings, encode_event_line, encode_log_position
from ._transfer import MAX_INLINE_BYTES, PAGE_BYTES, Transfers

type Outcome = Record | bytes
"""A record that the workflow made, or the encoded entry that an activity returned."""

_MAX_ATTEMPTS = 3  # For activities without side effects.
_MAX_INLINE_LOG_BYTES = 16_000  # A longer log is downloaded, so that the history does not repeat it.


class Steps:
    def __init__(self, agent_name: str, settings: WorkerSettings, transfers: Transfers, *, is_version_1: bool) -> None:
        self.log = EncodedLog(settings.templates)
        self.is_version_1 = is_version_1
        self.unpublished_events: deque[Event] = deque()
        self._agent_name = agent_name
        self._settings = settings
        self._transfers = transfers
        self._dispatch_counts = Counter[tuple[int, str]]()
        self._child_batch_ids: dict[str, set[str]] = {}  # By the dispatch id of each call activity in flight.

    def apply(self, outcome: Outcome, *, already_published: bool = False) -> None:
        events = self.log.append(outcome)
        if not already_published:
            self.queue_events(_version_1.remove_wait_events(outcome, events) if self.is_version_1 else events)

    def queue_events(self, events: list[Event]) -> None:
        if self._settings.publishes_events:
            self.unpublished_events += events

    def start_step(self, step: Step) -> tuple[str | None, asyncio.Task[Outcome]]:
        """Record the step and dispatch it. Returns its call id, which is None for a request, and its task."""
        self.apply(step)
        log, state = self.log, self.log.state
        if not isinstance(step, RunCall):
            is_short = len(log.data) <= _MAX_INLINE_LOG_BYTES
            payload = bytes(log.data) if is_short else encode_log_position(log.entry_count)
            return None, asyncio.create_task(self._send_request(payload))
        call_id, task = step.call_id, state.build_call_task(step.call_id)
        if isinstance(task, TimerTask):
            return call_id, asyncio.create_task(asyncio.sleep(task.seconds, task.record))
        child, index = state.get_child_log(call_id), self._dispatch_counts[task.turn, call_id]
        self._dispatch_counts[task.turn, call_id] += 1
        call = CallInput(task, state.get_shared_budget(), index, tuple(child.entries), tuple(child.decisions))
        return call_id, asyncio.create_task(self._run_call(call))

    def add_child_records(self, dispatch_id: str, batch_id: str, payload: bytes) -> None:
        """Ignore a batch that was sent twice, or by an activity that has timed out."""
        data, batch_ids = self._transfers.take_upload(payload), self._child_batch_ids.get(dispatch_id)
        if batch_ids is not None and batch_id not in batch_ids:
            batch_ids.add(batch_id)
            for line in data.splitlines():
                self.apply(line)

    def start_publishing(self) -> asyncio.Future[Any]:
        """Have a worker forward a batch of the events that arose in the workflow. A failure must not stop the run."""
        lines, size = [], 0
        while self.unpublished_events and size < PAGE_BYTES / 2:
            lines.append(encode_event_line(event := self.unpublished_events.popleft()))
            size += len(lines[-1]) - (_version_1.count_added_bytes(event) if self.is_version_1 else 0)
        return asyncio.gather(self._run_activity(ActivityKind.PUBLISH_EVENTS, b"".join(lines)), return_exceptions=True)

    async def plan_edits(self, edits: Edits) -> Edits:
        try:
            return Edits.decode(await self._run_activity(ActivityKind.PLAN_EDITS, edits.encode(), _MAX_ATTEMPTS))
        except ActivityError as error:
            return Edits(error_message=f"The edited input could not be validated. {_describe_failure(error)}")

    async def copy_previous_log(self) -> bytes:
        execution_id = str(workflow.info().continued_run_id).encode()
        return await self._run_activity(ActivityKind.COPY_LOG, execution_id, 3 * _MAX_ATTEMPTS)

    async def _send_request(self, payload: bytes) -> Outcome:
        try:
            return await self._run_activity(ActivityKind.SEND_REQUEST, payload)
        except ActivityError as error:
            return RequestFailed("worker_lost", _describe_failure(error), is_retryable=True)

    async def _run_call(self, call: CallInput) -> Outcome:
        plan = call.task.plan
        has_retry_policy = self.is_version_1 and _version_1.is_retried_by_temporal(plan)
        self._child_batch_ids[call.dispatch_id] = set()
        try:
            return await self._run_activity(
                ActivityKind.RUN_CALL,
                call.encode(),
                _MAX_ATTEMPTS if has_retry_policy else 1,
                max_inline_bytes=_MAX_INLINE_LOG_BYTES if call.child_entries else MAX_INLINE_BYTES,
                task_queue=self._settings.task_queues.get(plan.name),
                summary=plan.name,
            )
        except ActivityError:
            if not has_retry_policy:
                return CallInterrupted(plan.id)
            record, event = _version_1.make_unknown_outcome(plan)
            self.queue_events([event])
            return record
        finally:
            del self._child_batch_ids[call.dispatch_id]

    async def _run_activity(
        self,
        kind: ActivityKind,
        data: bytes,
        max_attempts: int = 1,
        max_inline_bytes: int = MAX_INLINE_BYTES,
        **options: Any,
    ) -> bytes:
        """The default is one attempt: whether to repeat a request or a call is the run state's decision."""
        with self._transfers.share_input(data, max_inline_bytes) as payload:
            result = await workflow.execute_activity(
                kind.format_name(self._agent_name),
                args=[workflow.info().first_execution_run_id, payload],
                start_to_close_timeout=timedelta(days=365),  # Tools and the SDK's client have their own timeouts.
                heartbeat_timeout=timedelta(seconds=self._settings.heartbeat_timeout),
                retry_policy=RetryPolicy(maximum_attempts=max_attempts),
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
                **options,
            )
        return await self._transfers.wait_for_upload(result)


def _describe_failure(error: ActivityError) -> str:
    error_type = error.cause.type if isinstance(error.cause, ApplicationError) else None
    return f"The worker failed with {error_type}." if error_type else "The worker was lost."
