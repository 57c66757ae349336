"""What each stop reason means for a run."""

from typing import Literal

type Action = Literal["run", "finish", "continue", "truncate", "retry", "refuse", "overflow", "fail"]

ACTIONS: dict[str, Action] = {
    "tool_use": "run",
    "end_turn": "finish",
    "stop_sequence": "finish",
    "pause_turn": "continue",
    "compaction": "continue",
    "max_tokens": "truncate",
    "server_timeout": "retry",
    "schema_enforcement_failed": "retry",
    "refusal": "refuse",
    "model_context_window_exceeded": "overflow",
}


def get_action(stop_reason: str) -> Action:
    return ACTIONS.get(stop_reason, "fail")


def can_run_calls(stop_reason: str) -> bool:
    """Some gateways report `end_turn` for a reply with calls. It counts only if every call is complete."""
    return get_action(stop_reason) == "run" or stop_reason == "end_turn"
