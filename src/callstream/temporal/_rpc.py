"""Retry calls to the Temporal server during an outage. The SDK's own retries stop after 10 s."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable

from temporalio import activity
from temporalio.client import WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.service import RPCError, RPCStatusCode

_RETRY_TIMEOUT_SECONDS = 300.0
_TRANSIENT_STATUSES = {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.ABORTED,
    # A connection that breaks during a call gives one of these.
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.INTERNAL,
}
# After a restart, queries fail with FAILED_PRECONDITION until workers reconnect and retry their workflow tasks.
_TRANSIENT_MESSAGES = ("no poller seen", "Workflow Task in failed state")


def is_transient(error: RPCError) -> bool:
    return error.status in _TRANSIENT_STATUSES or any(text in error.message for text in _TRANSIENT_MESSAGES)


async def retry_rpc[T](call: Callable[[], Awaitable[T]]) -> T:
    """`call` must be idempotent. Raises its error if that is permanent, or persists for the retry timeout."""
    deadline = math.inf
    while True:
        try:
            try:
                return await call()
            except WorkflowUpdateRPCTimeoutOrCancelledError as error:
                # The SDK wraps a CancelledError in it, which would defeat the caller's timeout.
                raise error.__cause__ or error from None
        except RPCError as error:
            deadline = min(deadline, time.monotonic() + _get_retry_timeout())
            if not is_transient(error) or time.monotonic() > deadline:
                raise
        await asyncio.sleep(random.uniform(0.5, 1.5))


def _get_retry_timeout() -> float:
    heartbeat_timeout = activity.info().heartbeat_timeout if activity.in_activity() else None
    return max(_RETRY_TIMEOUT_SECONDS, heartbeat_timeout.total_seconds() if heartbeat_timeout else 0)
