"""The `ParentRun` of a call's activity, which stores a child agent's records in the workflow.

Records travel by signal, which is durable when it returns and needs no worker. The workflow ignores the signals of an
activity that has timed out, so each is followed by a heartbeat: if the server accepts that, the signal precedes any
timeout in the history. An activity that has been replaced therefore starts no further side effect.
"""

import functools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

import anyio
from temporalio import activity
from temporalio.client import AsyncActivityCancelledError, WorkflowQueryFailedError
from temporalio.service import RPCError

from .._state.budget import Budget
from .._state.records import BudgetShared, CallDecided, ChildRecorded, UsageReported
from .._tools.delegation import ChildAgentHandler
from .._tools.planning import ToolCall
from .._usage import Usage
from .._values import Limits
from . import _names
from ._attempt import Attempt
from ._encoded_log import encode_records
from ._payloads import CallInput, decode_child_status
from ._rpc import retry_rpc

_STATUS_TIMEOUT = timedelta(seconds=2)
_CANCELLED_SAVE_TIMEOUT_SECONDS = 10


class WorkflowParent:
    def __init__(self, attempt: Attempt, call: CallInput) -> None:
        self.channel = attempt.channel
        self._is_suspended = False  # The workflow waits for its activities to end, in order to continue as new.
        self.save_error: Exception | None = None
        self._attempt = attempt
        self._call = call
        self._remaining_budget = call.budget
        self._unsaved_records: list[ChildRecorded | UsageReported] = []
        self._unsaved_batches: deque[tuple[str, bytes]] = deque()  # One that is interrupted is resent under its id.
        self._batch_count = 0
        self._usage = self._usage_at_refresh = Usage()
        self._save_lock = anyio.Lock(fast_acquire=True)
        self._handler_count = 0
        self._scope = anyio.CancelScope()

    @asynccontextmanager
    async def supervise_call(self) -> AsyncIterator[None]:
        """Cancels the block once the child is suspended and its handlers have finished."""
        try:
            async with anyio.create_task_group() as tasks:
                self._scope = tasks.cancel_scope
                tasks.start_soon(self._save_periodically)
                yield
                self._scope.cancel()
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(_CANCELLED_SAVE_TIMEOUT_SECONDS, shield=True):
                await self._try_save()
            raise
        await self._try_save()

    async def count_handlers(self, call: ToolCall, proceed: Callable[[], Awaitable[Any]]) -> Any:
        """An `around_call` that tracks the handlers which a suspension must not interrupt."""
        weight = 0 if isinstance(call.tool.function, ChildAgentHandler) else 1
        self._handler_count += weight
        try:
            return await proceed()
        finally:
            self._handler_count -= weight

    async def load_child_log(self, call_id: str) -> tuple[list[str], list[CallDecided]]:
        return list(self._call.child_entries), list(self._call.child_decisions)

    def add_child_record(self, record: ChildRecorded | UsageReported) -> None:
        self._unsaved_records.append(record)
        self._usage += record.usage

    async def save_child_records(self) -> None:
        await self._save(refreshes_status=True)
        if self._is_suspended and self._call.task.plan.is_delegation:
            await anyio.sleep_forever()

    def get_shared_budget(self) -> BudgetShared:
        remaining = self._remaining_budget
        budget = Budget(
            Limits(output_tokens=remaining.output_tokens, tool_calls=remaining.tool_calls, cost_usd=remaining.cost_usd)
        )
        budget.usage = self._usage - self._usage_at_refresh
        return budget.get_shared_remainder()

    async def _save_periodically(self) -> None:
        """A child that an ordinary handler calls never saves, but its usage must reach its siblings."""
        while True:
            await anyio.sleep(self._attempt.heartbeat_interval)
            if self._is_suspended and not self._handler_count:
                self._scope.cancel()
            await self._try_save(refreshes_status=True)

    async def _try_save(self, *, refreshes_status: bool = False) -> None:
        """A failure to report usage must not replace the call's result."""
        with suppress(Exception):
            await self._save(refreshes_status=refreshes_status)

    async def _save(self, *, refreshes_status: bool) -> None:
        async with self._save_lock:
            if self.save_error is not None:  # Later records would leave a gap in the child's log.
                raise self.save_error
            if self._unsaved_records:
                self._batch_count += 1
                batch_id = f"{activity.info().attempt}/{self._batch_count}"
                self._unsaved_batches.append((batch_id, encode_records(*self._unsaved_records)))
                self._unsaved_records.clear()
            if not self._unsaved_batches:
                return
            saved_usage = self._usage
            try:
                while self._unsaved_batches:
                    await self._send_batch(*self._unsaved_batches[0])
                    self._unsaved_batches.popleft()
            except Exception as error:
                self.save_error = error
                raise
            if refreshes_status and not activity.is_worker_shutdown():  # A query needs a running worker.
                await self._refresh_status(saved_usage)

    async def _send_batch(self, batch_id: str, data: bytes) -> None:
        attempt = self._attempt
        arguments = [self._call.dispatch_id, batch_id, await attempt.upload(data)]
        await retry_rpc(functools.partial(attempt.workflow.signal, _names.CHILD_RECORDS_SIGNAL, args=arguments))
        with suppress(AsyncActivityCancelledError):  # The activity is still open, and the worker will cancel it.
            await retry_rpc(attempt.activity.heartbeat)

    async def _refresh_status(self, saved_usage: Usage) -> None:
        with suppress(RPCError, WorkflowQueryFailedError):  # The previous status applies until the next save.
            status = await self._attempt.workflow.query(_names.CHILD_STATUS_QUERY, rpc_timeout=_STATUS_TIMEOUT)
            self._remaining_budget, is_suspended = decode_child_status(status)
            self._usage_at_refresh = saved_usage
            self._is_suspended |= is_suspended and self._call.task.plan.is_delegation
