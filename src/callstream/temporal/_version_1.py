"""What an execution that version 1 started must still do, so that its history replays."""

from .._json import dump_json
from .._state import migration
from .._state.records import CallFinished, CallPlan, Record, RunCall, SendRequest, WaitTimedOut
from ..events import ApprovalNeeded, Event, ToolFinished, ToolStarted
from ._encoded_log import decode_records


def is_retried_by_temporal(plan: CallPlan) -> bool:
    """Version 1 used a retry policy, whose attempts are not in the history."""
    return plan.is_retry_safe and not plan.is_delegation


def make_unknown_outcome(plan: CallPlan) -> tuple[CallFinished, ToolFinished]:
    """For a call that has exhausted its retry policy."""
    content = migration.TEMPLATES["outcome_unknown"]
    return CallFinished(plan.id, content, is_error=True), ToolFinished(plan.id, plan.name, content, True)


def remove_wait_events(record: Record | bytes, events: list[Event]) -> list[Event]:
    """Version 1 scheduled no activity to publish the start or the timeout of a wait."""
    match record:
        case RunCall():
            return [event for event in events if not isinstance(event, ToolStarted)]
        case WaitTimedOut(call_id):
            return [event for event in events if not (isinstance(event, ToolFinished) and event.call_id == call_id)]
    return events


def count_added_bytes(event: Event) -> int:
    """Returns the size of the values that version 1 lacked, which must not change how events are batched."""
    return len(dump_json(event.arguments).encode()) if isinstance(event, ApprovalNeeded) else 0


def is_log_size(payload: bytes) -> bool:
    """A request's input could be the log's size in bytes, which is not valid for the log that a replay builds."""
    return payload.isdigit()


def count_entries_at_last_request(data: bytes) -> int:
    return max(index for index, record in enumerate(decode_records(data), 1) if isinstance(record, SendRequest))
