"""Run one planned call, and turn whatever comes of it into a record."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.lowlevel
import pydantic_core

from .. import _tracing
from .._json import copy_json
from .._state.plans import can_start_unchanged
from .._state.records import CallFinished, CallInterrupted, CallOutcome, CallReplanned, CallSuspended, Content
from .._state.tasks import CallTask
from ..events import ToolFinished, ToolStarted
from .call_errors import describe_error, log_call_event
from .delegation import ChildPaused
from .handler import run_handler
from .planning import CallPlanner, PreparedCall
from .progress import Progress
from .results import to_content


async def execute_call(
    task: CallTask, planner: CallPlanner, max_chars: int | None
) -> tuple[CallOutcome, ToolFinished | None]:
    """Run this in a task of a task group, where a real cancellation always shows in the cancel scope."""
    plan = task.plan
    if (prepared := planner.take_prepared_call(plan.id)) is None:  # Another process planned the call.
        assert task.block is not None
        current = await planner.plan_call(task.block, task.turn, stored=plan)
        if (prepared := planner.take_prepared_call(plan.id)) is None:
            return CallReplanned(current), None
    if not can_start_unchanged(plan, prepared.plan):
        return CallReplanned(prepared.plan), None
    if (parent := planner.environment.parent) and parent.channel:
        parent.channel.put(ToolStarted(plan.id, plan.name, copy_json(prepared.call.input)))
    try:
        with _tracing.start_call_span(plan.name, plan.id) as span:
            record, event = await _run_call(prepared, planner, task.turn, max_chars)
            if event is not None:
                _tracing.record_call(span, prepared.call.input, event.content)
                _tracing.record_error(span, event.error)
    except anyio.get_cancelled_exc_class():
        # This raises if the call or its run was cancelled, or is about to be because asyncio is shutting down.
        await anyio.lowlevel.checkpoint()
        # Otherwise asyncio cancelled this task alone, or one that the handler awaited. The run must not hang.
        if (current_task := asyncio.current_task()) is not None and current_task.cancelling():
            return CallInterrupted(plan.id), None
        content = "The tool failed with CancelledError."
        return CallFinished(plan.id, content, is_error=True), ToolFinished(plan.id, plan.name, content, True)
    return record, event


def convert_output(value: Any, content: Content) -> Any:
    """Returns the JSON to store as the output of a run that this value ends."""
    try:
        return copy_json(pydantic_core.to_jsonable_python(value, inf_nan_mode="strings"))
    except ValueError, pydantic_core.PydanticSerializationError:
        return content


async def _run_call(
    prepared: PreparedCall, planner: CallPlanner, turn: int, max_chars: int | None
) -> tuple[CallOutcome, ToolFinished | None]:
    plan, call = prepared.plan, prepared.call
    start_time, value, error = time.perf_counter(), None, None
    try:
        value = await _invoke_handler(prepared, planner, max_chars)
        content = to_content(value, max_chars=max_chars, text_only=prepared.is_from_code)
    except Exception as raised:
        error, content = raised, describe_error(raised, max_chars)
    if (scope := call.context.call_scope) and scope.pending:
        return CallSuspended(plan.id, scope.pending), None
    seconds, is_error = time.perf_counter() - start_time, error is not None
    run_id = planner.environment.run_id
    log_call_event("call_finished", error, run_id=run_id, turn=turn, tool=plan.name, call_id=plan.id, duration=seconds)
    output = convert_output(value, content) if plan.ends_run and not is_error else None
    event_content = content if isinstance(content, str) else copy_json(content)
    event = ToolFinished(plan.id, plan.name, event_content, is_error, seconds, value, error)
    return CallFinished(plan.id, content, is_error, output), event


async def _invoke_handler(prepared: PreparedCall, planner: CallPlanner, max_chars: int | None) -> Any:
    call = prepared.call
    proceed: Callable[[], Awaitable[Any]] = functools.partial(
        run_handler, call.tool, call.arguments, call.context, prepared.plan.lock_key, max_chars
    )
    for around_call in reversed(planner.environment.around_calls):
        proceed = functools.partial(around_call, call, proceed)
    try:
        return await proceed()
    except* ChildPaused:
        pass  # The call's scope holds the pending calls.
    finally:
        if isinstance(call.context.report_progress, Progress):
            call.context.report_progress.end()
