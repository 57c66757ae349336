"""The activities: the model step and the tool step, on whichever worker is free."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from temporalio import activity

from .._config import AgentConfig
from .._driver.decisions import plan_edits
from .._errors import ToolDefinitionError
from .._json import dump_json
from .._model.step import ModelStep
from .._state.records import CallFinished, CallInterrupted, CallReplanned, ReplyReceived, RequestFailed
from .._tools.execution import execute_call
from .._tools.planning import CallEnvironment, CallPlanner
from ..events import ToolFinished
from ._admission import ThreadAdmission
from ._attempt import Attempt, OnEvent, Work, resolve_awaitable
from ._encoded_log import encode_records
from ._log_cache import LogCache
from ._names import ActivityKind
from ._parent import WorkflowParent
from ._payloads import CallInput, Edits, decode_event_lines
from ._transfer import MAX_INLINE_BYTES, MAX_STEP_BYTES, download_log

type MakeDeps = Callable[[str], Any]


class Activities:
    """Each takes and returns bytes, which every data converter passes through unchanged."""

    def __init__(
        self,
        config: AgentConfig,
        make_deps: MakeDeps | None,
        on_event: OnEvent | None,
        heartbeat_interval: float,
        admission: ThreadAdmission,
    ) -> None:
        self._config = config
        self._make_deps = make_deps
        self._on_event = on_event
        self._heartbeat_interval = heartbeat_interval
        self._admission = admission
        self._log_cache = LogCache()

    def define_activities(self, agent_name: str) -> list[Callable[..., Any]]:
        def define_activity(kind: ActivityKind, work: Work) -> Callable[..., Any]:
            @activity.defn(name=kind.format_name(agent_name))
            async def run_attempt(first_execution_id: str, payload: bytes) -> bytes:
                return await Attempt(first_execution_id, self._on_event, self._heartbeat_interval).run(work, payload)

            return run_attempt

        return [
            define_activity(ActivityKind.SEND_REQUEST, self._send_request),
            define_activity(ActivityKind.RUN_CALL, self._run_call),
            define_activity(ActivityKind.PLAN_EDITS, self._plan_edits),
            define_activity(ActivityKind.PUBLISH_EVENTS, _publish_events),
            define_activity(ActivityKind.COPY_LOG, _copy_log),
        ]

    async def _send_request(self, attempt: Attempt, payload: bytes) -> bytes:
        config, log = self._config, await self._log_cache.take_log(attempt.workflow, payload)
        planner = CallPlanner(config.registry, await self._make_environment(attempt))
        async with config.resources.hold_client() as client:
            model = ModelStep(config.model, config.resources, client, planner, attempt.channel, attempt.run_id)
            record = await model.send(log.state.build_request_task(), None)
        if isinstance(record, ReplyReceived):
            record = _reject_oversized_calls(record)
        if len(data := encode_records(record)) > MAX_STEP_BYTES:
            message = f"The reply exceeds {MAX_STEP_BYTES:,} bytes, the limit on Temporal."
            data = encode_records(RequestFailed("reply_too_large", message, usage=record.usage))
        confirmed_size = len(log.data)
        attempt.emit_events(log.append(data))  # From here they follow the reply's deltas, and need no activity.
        if log.state.status in ("running", "paused"):
            self._log_cache.put_log(attempt.workflow, log, confirmed_size)
        return data

    async def _run_call(self, attempt: Attempt, payload: bytes) -> bytes:
        config, call = self._config, CallInput.decode(payload)
        plan, parent = call.task.plan, WorkflowParent(attempt, call)
        around_calls = [parent.count_handlers, *filter(None, [config.around_call]), self._admission.admit_call]
        environment = replace(await self._make_environment(attempt), parent=parent, around_calls=around_calls)
        planner = CallPlanner(config.registry, environment)
        outcome = None  # It stays None if a child agent is suspended.
        try:
            async with parent.supervise_call():
                outcome = await execute_call(call.task, planner, config.settings.limits.result_chars)
        except asyncio.CancelledError:
            if outcome is None:  # A handler that finished first keeps its result.
                raise
        if outcome is None or (plan.is_delegation and parent.save_error):
            return encode_records(CallInterrupted(plan.id))
        record, event = outcome
        if isinstance(record, CallReplanned) and activity.info().attempt > 1:
            record = CallInterrupted(plan.id)  # Under version 1's retry policy, an earlier attempt may have run.
        if len(data := encode_records(record)) > MAX_STEP_BYTES:
            content = f"The call ran, but its result exceeds {MAX_STEP_BYTES:,} bytes and cannot be sent."
            data = encode_records(CallFinished(plan.id, content, is_error=True))
            event = ToolFinished(plan.id, plan.name, content, True)
        attempt.emit_events([event] if event else [])
        return data

    async def _plan_edits(self, attempt: Attempt, payload: bytes) -> bytes:
        edits, environment = Edits.decode(payload), await self._make_environment(attempt)
        pending = {plan.id: plan for plan in edits.pending}
        try:
            return Edits(await plan_edits(edits.decisions, pending, self._config, environment)).encode()
        except (ValueError, ToolDefinitionError) as error:
            return Edits(error_message=str(error)).encode()

    async def _make_environment(self, attempt: Attempt) -> CallEnvironment:
        deps = await resolve_awaitable(self._make_deps(attempt.run_id)) if self._make_deps else None
        return CallEnvironment(attempt.run_id, deps, key_suffix=f"/{attempt.first_execution_id}")


async def _publish_events(attempt: Attempt, payload: bytes) -> bytes:
    attempt.emit_events(decode_event_lines(payload))
    return b""


async def _copy_log(attempt: Attempt, execution_id: bytes) -> bytes:
    """Copy the log into a new execution, since the previous one's history is deleted after the retention period."""
    return await download_log(activity.client().get_workflow_handle(attempt.run_id, run_id=execution_id.decode()))


def _reject_oversized_calls(reply: ReplyReceived) -> ReplyReceived:
    """A reply's calls are scheduled in one message to the server, each with its input."""
    blocks = {block["id"]: block for block in reply.content if block["type"] == "tool_use"}
    message = (
        f"Not run: the input of one reply's calls must not exceed {MAX_INLINE_BYTES:,} bytes. Send less at a time."
    )
    plans, remaining_bytes = [], MAX_INLINE_BYTES
    for plan in reply.calls:
        size = len(dump_json([plan.lock_key, blocks[plan.id]]).encode())
        if size <= remaining_bytes:
            remaining_bytes -= size
            plans.append(plan)
        else:
            plans.append(replace(plan, rejection_message=message))
    return replace(reply, calls=plans)
