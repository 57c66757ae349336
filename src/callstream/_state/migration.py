"""Read format version 1 as version 2. Stored entries are upgraded when they are decoded, and never rewritten."""

from .._json import Json

TEMPLATES = {
    "not_started": "Not run: the run stopped before this call started.",
    "unanswered": "Not run: this call was left unanswered.",
    "denied": "Not run: the user denied this call. {reason}",
    "wrong_stop_reason": "Not run: the reply stopped with {stop_reason}.",
    "reused_id": "Not run: its id is that of an earlier call.",
    "call_limit": "Not run: the run reached its limit of tool calls.",
    "outcome_unknown": (
        "Outcome unknown: this call started, but was interrupted before it reported. It may have taken effect."
    ),
    "restart_rejected": "{reason}",
    "restart_denied": "Not run: the user denied this call. {reason}",
    "repeat_warning": "This exact call has now failed the same way 3 times. Repeating it will end the run.",
    "running": "This call is still running. Its result will follow.",
    "wait_timed_out": "The time to wait has passed, and there is no new result.",
    "wait_result_ready": "A result is ready.",
    "wait_idle": "No call is running.",
    "wait_interrupted": "The wait was interrupted.",
    "truncated": (
        "Your last reply was cut off at the output limit and discarded, and none of its tool calls took effect. "
        "Do the work in smaller tool calls over several replies, and keep each reply shorter."
    ),
    "invalid_output": "Your answer does not fit the required format:\n{errors}\nAnswer again, in full.",
}
"""Version 1 generated these on every replay. They are part of its format, and must never change."""

_TYPE_NAMES = {
    "RunStarted": "run_started",
    "Resumed": "run_resumed",
    "Steered": "user_message",
    "Decided": "call_decided",
    "SendRequest": "request",
    "CallSeen": "call_parsed",
    "ReplyReceived": "reply",
    "RequestFailed": "request_failed",
    "RunCall": "call_started",
    "CallWithdrawn": "call_start_cancelled",
    "CallFinished": "call_finished",
    "ChildSpent": "usage",
}


def upgrade_record(type: str, data: Json) -> tuple[str, Json]:
    """Returns the type name and data in version 2. Unknown fields are kept, so that decoding rejects them."""
    if "limits" in data:
        data["settings"] = {"limits": data.pop("limits") | {"retry_timeout": None}}
    match type:
        case "Resumed":
            data["plans"] = [upgrade_plan(plan) for plan in data.pop("calls")]
        case "Decided":
            data["kind"] = {True: "approve", False: "deny"}[data.pop("approved")]
            data = _rename_keys(data, reason="content")
        case "CallSeen":
            data["plan"] = upgrade_plan(data.pop("call"))
        case "ReplyReceived":
            data = _rename_keys(data, at_ceiling="ceiling", answer_problems="output_errors")
            data["calls"] = [upgrade_plan(plan) for plan in data["calls"]]
            data["runs_calls"] = data["stop_reason"] == "tool_use"
        case "RequestFailed":
            data["sdk_retries"] = data.pop("attempts") - 1
        case "CallFinished":
            data = _rename_keys(data, is_error="error")
    return _TYPE_NAMES[type], data


def upgrade_plan(plan: Json) -> Json:
    return _rename_keys(plan, refusal="rejection", repeatable="retry_safe", shown="input")


def _rename_keys(data: Json, **new_keys: str) -> Json:
    return {new_keys.get(key, key): value for key, value in data.items()}
