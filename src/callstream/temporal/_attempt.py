"""What every activity attempt does around its work: heartbeats, events, and the delivery of its result."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import anyio
import anyio.lowlevel
from temporalio import activity
from temporalio.client import WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.converter import ActivitySerializationContext
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from .._channel import Channel
from .._log import log_failure
from ..events import Event
from . import _names
from ._rpc import retry_rpc
from ._transfer import Handle, download_input, is_reference, make_payload, upload_pages

type OnEvent = Callable[[str, Event], Awaitable[None] | None]
type Work = Callable[[Attempt, bytes], Awaitable[bytes]]


class RunSizeLimitError(Exception):
    """The workflow has no capacity for a large record."""


class Attempt:
    def __init__(self, first_execution_id: str, on_event: OnEvent | None, heartbeat_interval: float) -> None:
        info, client = activity.info(), activity.client()
        self.first_execution_id = first_execution_id
        self.heartbeat_interval = heartbeat_interval
        self.run_id = str(info.workflow_id)
        self.channel = Channel() if on_event else None
        self.workflow: Handle = client.get_workflow_handle(self.run_id, run_id=info.workflow_run_id)
        self.activity = client.get_async_activity_handle(task_token=info.task_token).with_context(
            ActivitySerializationContext(  # As the worker would pass it to the user's codec.
                namespace=info.namespace,
                workflow_id=info.workflow_id,
                workflow_type=info.workflow_type,
                activity_type=info.activity_type,
                activity_id=info.activity_id,
                activity_task_queue=info.task_queue,
                is_local=False,
            )
        )
        self._on_event = on_event
        self._result: bytes | None = None
        self._error_type = ""

    async def run(self, work: Work, payload: bytes) -> bytes:
        try:
            async with anyio.create_task_group() as heartbeats:
                heartbeats.start_soon(self._send_heartbeats)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._run_work, work, payload)
                    tasks.start_soon(self._forward_events)
                is_completed = await self._complete_activity()
                heartbeats.cancel_scope.cancel()
        except asyncio.CancelledError:
            if self._result is None:
                raise
            return self._result  # The work had finished, and its result matters more than its remaining events.
        if is_completed:
            activity.raise_complete_async()
        if self._result is None:  # Temporal would log and store the original message, which may quote the conversation.
            message = f"The activity failed with {self._error_type}. See the worker's log."
            is_permanent = self._error_type == RunSizeLimitError.__name__
            raise ApplicationError(message, type=self._error_type, non_retryable=is_permanent)
        return self._result

    def emit_events(self, events: Iterable[Event]) -> None:
        if self.channel is not None:
            for event in events:
                self.channel.put(event)

    async def upload(self, data: bytes) -> bytes:
        """Returns the payload from which the workflow can read `data`."""
        if is_reference(payload := make_payload(data)):
            if not await retry_rpc(lambda: self._reserve_upload(payload)):
                raise RunSizeLimitError
            await upload_pages(self.workflow, payload, data)
        return payload

    async def _reserve_upload(self, reference: bytes) -> bool:
        if not activity.is_worker_shutdown():
            return bool(await self.workflow.execute_update(_names.RESERVE_UPDATE, reference))
        # A worker that is shutting down answers no updates, and there may be no other. Signals need no worker.
        with suppress(WorkflowUpdateRPCTimeoutOrCancelledError):
            timeout = timedelta(seconds=1)
            return bool(await self.workflow.execute_update(_names.RESERVE_UPDATE, reference, rpc_timeout=timeout))
        return True

    async def _run_work(self, work: Work, payload: bytes) -> None:
        try:
            self._result = await self.upload(await work(self, await download_input(self.workflow, payload)))
        except (Exception, asyncio.CancelledError) as error:
            await self._log_error("activity_failed", error)
            self._error_type = type(error).__name__
        finally:
            if self.channel is not None:
                self.channel.close()

    async def _complete_activity(self) -> bool:
        """The worker would discard a returned result if the server were unreachable for 10 s, so send it from here."""
        if self._result is not None:
            with suppress(RPCError):
                await retry_rpc(lambda: self.activity.complete(self._result))
                return True
        return False

    async def _send_heartbeats(self) -> None:
        while True:
            # The start counts as the first. One that crossed the completion would make the server log an error.
            await anyio.sleep(self.heartbeat_interval)
            activity.heartbeat()

    async def _forward_events(self) -> None:
        while self._on_event and self.channel and (event := await self.channel.get()):
            try:
                await resolve_awaitable(self._on_event(self.run_id, event))
            except (Exception, asyncio.CancelledError) as error:
                await self._log_error("on_event_failed", error)

    async def _log_error(self, event: str, error: BaseException) -> None:
        """Raises if the activity was cancelled. A `CancelledError` can also come from a task that user code awaited."""
        await anyio.lowlevel.checkpoint()
        log_failure(event, error, run_id=self.run_id)


async def resolve_awaitable(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
