"""What the simulation records about replies and calls, and functions on messages."""

import json
import re
from dataclasses import dataclass, field

PRIVATE = "private-"  # In every prompt, argument and result.
HIDDEN = "hidden-"  # In exception messages, which the model must not receive either.
CODE_EXECUTION = "code_execution_20260120"
FINAL_STOP_REASONS = ("end_turn", "stop_sequence")
PAUSE_STOP_REASONS = ("pause_turn", "compaction")
OVERFLOW_STOP_REASON = "model_context_window_exceeded"
TOOL_OPTIONS = {
    "read": {"read_only": True},
    "read_with_approval": {"read_only": True, "approval": True},
    "write": {},
    "query": {"allowed_callers": ["direct", CODE_EXECUTION]},
    "write_locked": {"lock": "shared"},
    "put": {"idempotent": True, "lock": "shared"},
    "pay": {"approval": True},
    "put_with_approval": {"idempotent": True, "approval": True},
    "build": {"background": True},
    "ask": {"external": True},
    "sign": {"external": True, "approval": True},
    "submit": {"ends_run": True},
}


@dataclass(eq=False)
class ExpectedCall:
    """A call that the scripted model makes, and what has happened to it."""

    id: str
    name: str
    input: dict
    reply: Attempt
    is_valid: bool = True
    has_valid_json: bool = True
    is_invalidated: bool = False  # By a later `fallback` block.
    is_closed: bool = False
    has_successor: bool = False  # A later block has started.
    edited_input: dict | None = None
    approved_arguments: list[dict] = field(default_factory=list)  # The alternatives that the last approval covers.
    approval_count: int = 0
    is_denied: bool = False
    is_superseded: bool = False
    start_epochs: list[int] = field(default_factory=list)
    result: str | None = None  # Set when the handler ends by itself, or the user supplies an external result.
    is_error: bool = False

    def get_option(self, name):
        return TOOL_OPTIONS.get(self.name, {}).get(name)

    @property
    def is_accepted(self):
        return self.reply.runs_calls and not self.is_invalidated


@dataclass(eq=False)
class Attempt:
    """The response to one request, and how much of it the client has received."""

    epoch: int  # Each run or resume is one epoch.
    request_messages: list[dict] = field(default_factory=list)
    start_time: float = 0.0
    close_time: float = 0.0
    content: list[dict] = field(default_factory=list)  # As it belongs in a history.
    calls: list[ExpectedCall] = field(default_factory=list)
    parent_call: ExpectedCall | None = None  # Set for a reply to a child agent.
    stop_reason: str | None = None
    is_complete: bool = False
    is_summary: bool = False
    is_reduced: bool = False  # An overflow came before it, so its request may omit content.
    is_permanent_error: bool = False
    is_throttled: bool = False

    @property
    def live_calls(self):
        return [call for call in self.calls if not call.is_invalidated]

    @property
    def has_incomplete_call(self):
        """With `end_turn`, nothing shows that the model finished a call whose JSON is incomplete."""
        are_complete = all(call.has_valid_json and call.is_closed for call in self.live_calls)
        return self.is_complete and self.stop_reason == "end_turn" and not (are_complete or self.is_summary)

    @property
    def is_accepted(self):
        if not self.is_complete or self.has_incomplete_call:
            return False
        if self.is_summary:
            return self.stop_reason in FINAL_STOP_REASONS and bool(self.content) and not self.live_calls
        if self.stop_reason == "tool_use":
            return bool(self.live_calls)
        return self.stop_reason in FINAL_STOP_REASONS + PAUSE_STOP_REASONS

    @property
    def runs_calls(self):
        return self.is_accepted and bool(self.live_calls) and self.stop_reason in ("tool_use", "end_turn")

    @property
    def replaces_history(self):
        return self.is_summary or any(block["type"] == "compaction" for block in self.content)


def list_blocks(messages):
    """Return (role, block) pairs. The API merges adjacent messages of one role, so their boundaries are irrelevant."""
    return [
        (message["role"], block)
        for message in messages
        for block in (
            [{"type": "text", "text": message["content"]}]
            if isinstance(message["content"], str)
            else message["content"]
        )
    ]


def find_results(messages):
    return {block["tool_use_id"]: block for _, block in list_blocks(messages) if block["type"] == "tool_result"}


def find_pending_server_calls(messages):
    blocks = [block for _, block in list_blocks(messages)]
    answered_ids = {block.get("tool_use_id") for block in blocks}
    return [block for block in blocks if block["type"] == "server_tool_use" and block["id"] not in answered_ids]


def find_markers(value):
    """Each marker identifies one prompt, text block or call."""
    return set(re.findall(rf"{PRIVATE}\d+\.", json.dumps(value)))


def join_text(content):
    return "".join(block["text"] for block in content if block["type"] == "text")


def is_extension(new, old):
    """Whether `new` only appends to `old`. A background call's status may change until a reply follows it."""
    end = max((index + 1 for index, message in enumerate(old) if message["role"] == "assistant"), default=0)
    new_tail, old_tail = ([pair for pair in list_blocks(one[end:]) if "status" not in pair[1]] for one in (new, old))
    return new[:end] == old[:end] and new_tail[: len(old_tail)] == old_tail
