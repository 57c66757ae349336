"""Start runs on the workers, and control them. A client needs neither the agent nor its tools."""

import asyncio
import functools
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Final, TypeForm

from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowUpdateFailedError,
)
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from .._agent import History
from .._driver.decisions import read_decisions
from .._errors import LimitError, RunError, RunExists, RunNotFound
from .._inputs import Prompt, read_run_id, read_start, read_steering
from .._state.codec import SETTINGS
from .._state.outcome import build_result
from .._state.records import Record, RunSettings
from .._state.run import RunState
from .._tools.output import OutputSchema
from .._values import Decision, Limits, PendingCall, Result, ToolResult
from . import _names
from ._encoded_log import EncodedLog, encode_records
from ._payloads import decode_pending_calls
from ._rpc import is_transient, retry_rpc
from ._transfer import MAX_INLINE_BYTES, MAX_RUN_BYTES, Handle, download_log, make_payload, upload_pages

_MEMO_CHANGED: Final = "workflow_properties_modified_event_attributes"
_POLL_SECONDS = 0.2


class RemoteAgent[Output = str]:
    """The agent that workers on `task_queue` serve as `name`. Pass the same `output` type."""

    def __init__(self, client: Client, name: str, *, task_queue: str, output: TypeForm[Output] | None = None) -> None:
        self._client = client
        self._name = name
        self._task_queue = task_queue
        self._output_schema = None if output in (None, str) else OutputSchema(output)

    async def start(self, prompt: Prompt, *, history: History = None, run_id: str | None = None) -> RemoteRun[Output]:
        """`run_id` is the workflow id. While Temporal retains a run with that id, this raises `RunExists`."""
        run_id = read_run_id(run_id)
        started = read_start(prompt, history, RunSettings(Limits()))
        data = _encode_within_limit(MAX_RUN_BYTES, "The prompt and history", started)
        handle = await self._start_workflow(run_id, payload := make_payload(data))
        try:
            await upload_pages(handle, payload, data)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:  # Otherwise the run has failed, and its result has the cause.
                raise
        return self.get(run_id)

    def get(self, run_id: str) -> RemoteRun[Output]:
        """Returns a run that any client has started. If there is none, its methods raise `RunNotFound`."""
        return RemoteRun(self._client, read_run_id(run_id), self._output_schema)

    async def _start_workflow(self, run_id: str, payload: bytes) -> Handle:
        # The SDK sends a new request id with each attempt, so this identifies an attempt whose response was lost.
        details = f"Start request {uuid.uuid4().hex}"
        start_workflow = functools.partial(
            self._client.start_workflow,
            _names.WORKFLOW,
            args=[self._name, payload],
            id=run_id,
            task_queue=self._task_queue,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            static_details=details,
        )
        try:
            return await retry_rpc(start_workflow)
        except WorkflowAlreadyStartedError as error:
            handle = self._client.get_workflow_handle(run_id, run_id=error.first_run_id)
        with suppress(RPCError):  # The first execution may have passed its retention period.
            if await (await retry_rpc(handle.describe)).static_details() == details:
                return handle
        raise RunExists(run_id)


class RemoteRun[Output = str]:
    """A stateless handle: the run continues without it. Its methods wait out a server outage of up to 5 minutes."""

    def __init__(self, client: Client, run_id: str, output_schema: OutputSchema | None) -> None:
        self.run_id = run_id
        self._client = client
        self._handle: Handle = client.get_workflow_handle(run_id)
        self._parse_output = output_schema.parse if output_schema else None

    async def result(self) -> Result[Output]:
        """Wait until the run ends or pauses for a decision. Raises a `RunError` if it failed or was cancelled."""
        while True:
            description = await self._describe_workflow()
            execution = self._client.get_workflow_handle(self.run_id, run_id=description.run_id)
            if description.status not in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW):
                return await self._fetch_final_result(execution, description.status)
            is_cancelling = description.raw_description.workflow_extended_info.cancel_requested
            is_paused = await description.memo_value(_names.PAUSED_MEMO, False) and not is_cancelling
            if is_paused and (state := await _fetch_state(execution)) and state.status == "paused":
                return self._build_result(state)
            await _wait_for_memo_change(execution, description.history_length)

    async def pending(self) -> list[PendingCall]:
        """Returns the calls that wait for a decision now, even while others are running."""
        while await self._is_open():
            if payload := await retry_rpc(lambda: self._handle.query(_names.PENDING_QUERY, result_type=bytes)):
                return decode_pending_calls(payload)
            if state := await _fetch_state(self._handle):
                return state.get_pending_calls()
            await asyncio.sleep(_POLL_SECONDS)
        return []

    async def decide(self, decisions: Mapping[str, Decision]) -> None:
        """Apply all of `decisions`, or raise `ValueError` and apply none. A repeated decision changes nothing."""
        has_result = isinstance(decisions, Mapping) and any(isinstance(d, ToolResult) for d in decisions.values())
        records = read_decisions(decisions, (await self._fetch_limits()).result_chars if has_result else None)
        if not await self._submit_records(_encode_within_limit(MAX_INLINE_BYTES, "The decisions", *records)):
            state = await _fetch_state(self._handle)
            if state is None or state.select_new_decisions(records):
                raise self._make_closed_error()

    async def send(self, text: Prompt) -> None:
        """Add `text` to the next request. Raises `RuntimeError` if the run has ended."""
        if not await self._submit_records(_encode_within_limit(MAX_INLINE_BYTES, "The text", read_steering(text))):
            raise self._make_closed_error()

    async def cancel(self) -> None:
        """Request that the run stop, if it has not ended. `result` waits until its handlers have stopped."""
        await self._describe_workflow()
        await retry_rpc(self._handle.cancel)

    async def _describe_workflow(self) -> WorkflowExecutionDescription:
        """Every method calls this first, since the id may be that of one of the user's own workflows."""
        try:
            if (description := await retry_rpc(self._handle.describe)).workflow_type == _names.WORKFLOW:
                return description
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        raise RunNotFound(self.run_id)

    async def _is_open(self) -> bool:
        return (await self._describe_workflow()).close_time is None

    async def _fetch_limits(self) -> Limits:
        while await self._is_open():
            if stored := await retry_rpc(lambda: self._handle.query(_names.SETTINGS_QUERY)):
                settings: RunSettings = SETTINGS.decode(stored)
                return settings.limits
            await asyncio.sleep(_POLL_SECONDS)
        state = await _fetch_state(self._handle)
        return state.settings.limits if state else Limits()

    async def _submit_records(self, data: bytes) -> bool:
        """Returns False if the run has ended."""
        await self._describe_workflow()
        update_id = uuid.uuid4().hex  # The server applies a retried update once.
        try:
            rejection = await retry_rpc(lambda: self._handle.execute_update(_names.SUBMIT_UPDATE, data, id=update_id))
        except RPCError, WorkflowUpdateFailedError:
            if await self._is_open():
                raise
            return False
        if rejection and rejection != _names.RUN_CLOSED:
            raise ValueError(rejection)
        return not rejection

    async def _fetch_final_result(self, execution: Handle, status: WorkflowExecutionStatus | None) -> Result[Output]:
        try:
            data, cause = await retry_rpc(execution.result), None
        except WorkflowFailureError as error:
            data, cause = b"", error.cause
        state = _replay_state(data) if data else await _fetch_state(execution)
        is_cancelled = status == WorkflowExecutionStatus.CANCELED
        if state is not None and state.status in ("finished", "failed") and not is_cancelled:
            return self._build_result(state)
        error_class, message = RunError, f"Temporal ended the run: {cause}"
        if isinstance(cause, ApplicationError):
            error_class, message = LimitError if cause.type == _names.LIMIT_ERROR_TYPE else RunError, cause.message
        elif is_cancelled:
            message = "The run was cancelled."
        messages, usage = (state.build_messages(), state.usage) if state else ([], None)
        raise error_class(message, messages=messages, usage=usage, run_id=self.run_id) from cause

    def _build_result(self, state: RunState) -> Result[Output]:
        outcome = build_result(state, self.run_id, self._parse_output)
        if isinstance(outcome, RunError):
            raise outcome
        return outcome

    def _make_closed_error(self) -> RuntimeError:
        return RuntimeError(
            f"Run {self.run_id!r} has ended, so nothing was sent. Start a new run with history=result.messages."
        )


async def _wait_for_memo_change(execution: Handle, history_length: int) -> None:
    """Also returns if the execution closes or the connection fails. Unlike an update, it adds no history event."""
    try:
        async for event in execution.fetch_history_events(wait_new_event=True):
            if event.event_id > history_length and event.HasField(_MEMO_CHANGED):
                return
    except RPCError as error:
        if not is_transient(error):
            raise
        await asyncio.sleep(_POLL_SECONDS)


async def _fetch_state(handle: Handle) -> RunState | None:
    """Returns None if the workflow has not received its records."""
    try:
        data = await download_log(handle)
    except RPCError as error:
        if "closed before" not in error.message:  # No worker ever ran it. Other errors have the same status code.
            raise
        return None
    return _replay_state(data) if data else None


def _replay_state(data: bytes) -> RunState:
    log = EncodedLog()
    log.extend(data)
    return log.state


def _encode_within_limit(max_bytes: int, subject: str, *records: Record) -> bytes:
    if len(data := encode_records(*records)) > max_bytes:
        raise ValueError(f"{subject}: {len(data):,} bytes exceed the limit of {max_bytes:,}. Nothing was sent.")
    return data
