"""Derive the messages of a request from a history, which is never changed.

The API joins neighbouring messages of one role, so its pairing and ordering rules apply to a turn: a maximal sequence
of assistant messages, or of user and system messages. Each message is repaired when it is added. The last turn is
arranged on demand, because its next message may still supply a result, and is final once the next turn starts.

The prompt cache and thinking signatures depend on these invariants:

- The output depends only on the messages added, not on when `get_messages` was called.
- A valid message is returned as the same object, and a repaired message as the same copy each time.
- A message that a reply has followed never changes. The only exception is a server tool call that the history
  abandons, which the API accepts in no other form than text.
"""

import re
from collections import Counter
from collections.abc import Container

from .._json import Json
from .block_repair import (
    apply_citation_settings,
    clean_blocks,
    convert_orphan_result,
    convert_server_block,
    get_blocks,
    has_citations_enabled,
    iterate_citable_blocks,
    remove_keys,
    replace_blocks,
    split_error_result,
)
from .history import remove_empty_text_blocks

MESSAGE_KEYS = {
    "user": frozenset({"role", "content"}),
    "assistant": frozenset({"role", "content"}),
    "system": frozenset({"role", "content", "clear_at", "output_config"}),
}

_INVALID_ID_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")
_MISSING_RESULT_TEXT = "Outcome unknown: the conversation history has no result for this call."
_OMITTED_START_TEXT = "[The start of this conversation is omitted.]"
_OMITTED_USER_TURN_TEXT = "[No user message.]"


class RequestMessages:
    """The request form of a history. Call `add` once for each message, in order."""

    def __init__(self, background_tool_names: Container[str] | None = None) -> None:
        self.removed_tool_names: set[str] = set()
        self._messages: list[Json] = []  # All turns but the last.
        self._turn: list[Json] = []
        self._arranged_turn: list[Json] = []  # The last arrangement of `_turn`, whose copies are reused.
        self._calls = _CallTracker(background_tool_names)
        self._pending_server_call_ids: set[str] = set()
        self._server_calls_start = 0  # No message before this index has a pending server call.
        self._may_lack_server_calls = False
        self._citations_by_type: dict[str, bool] = {}

    @property
    def has_citations(self) -> bool:
        """Whether the request has a document or a search result with citations enabled."""
        return any(self._citations_by_type.values())

    @property
    def has_pending_server_call(self) -> bool:
        """While it has, the API accepts only results."""
        return bool(self._pending_server_call_ids)

    def add(self, message: Json) -> None:
        role = message["role"]
        blocks = clean_blocks(get_blocks(message), role)
        if not blocks and not (role == "system" and has_output_config(message)):
            return
        if not self._turn:
            self._start_conversation(role, blocks)
        elif (role == "assistant") != (self._turn[0]["role"] == "assistant"):
            self._close_turn()
        if role == "assistant":
            blocks = [self._repair_assistant_block(block) for block in blocks]
        elif role == "user":
            blocks = self._repair_user_blocks(blocks)
        else:
            self._apply_tool_changes(blocks)
        self._turn.append(replace_blocks(remove_keys(message, *(message.keys() - MESSAGE_KEYS[role])), blocks))

    def get_messages(self) -> list[Json]:
        """Return a new list. The calls of a final assistant turn stay unanswered."""
        return self._messages + self._arrange_turn()

    def _start_conversation(self, role: str, blocks: list[Json]) -> None:
        first_type = blocks[0]["type"] if blocks else None
        self._may_lack_server_calls = role == "assistant" or first_type == "tool_result"
        if role == "assistant" and first_type != "compaction":  # A compaction block must stay first.
            self._messages.append({"role": "user", "content": _OMITTED_START_TEXT})

    def _close_turn(self) -> None:
        self._messages += self._arrange_turn()
        if self._turn[0]["role"] != "assistant":
            self._calls.close_unanswered_calls()
        self._turn, self._arranged_turn = [], []

    def _arrange_turn(self) -> list[Json]:
        if not self._turn:
            return []
        if self._turn[0]["role"] == "assistant":
            arranged = _arrange_assistant_turn(self._turn)
        else:
            system_messages = [message for message in self._turn if message["role"] == "system"]
            user_messages = [message for message in self._turn if message["role"] == "user"]
            arranged = _arrange_user_messages(user_messages, self._calls.get_unanswered_calls())
            if not arranged and not self._pending_server_call_ids:  # A system message needs a user turn before it.
                arranged = [{"role": "user", "content": _OMITTED_USER_TURN_TEXT}]
            arranged += system_messages
        for index, (previous, current) in enumerate(zip(self._arranged_turn, arranged, strict=False)):
            if previous is not current and previous == current:
                arranged[index] = previous
        self._arranged_turn = arranged
        return arranged

    def _repair_assistant_block(self, block: Json) -> Json:
        block_type = block["type"]
        caller_id = _get_caller_id(block) if self._may_lack_server_calls else None
        if caller_id and caller_id not in self._pending_server_call_ids:
            block = remove_keys(block, "caller")
        if block_type == "tool_use":
            return self._calls.open_call(block)
        if block_type.endswith("_tool_use") and "id" in block:
            if block["id"] in self._pending_server_call_ids:
                return convert_server_block(block)
            if not self._pending_server_call_ids:
                self._server_calls_start = len(self._messages)
            self._pending_server_call_ids.add(block["id"])
        elif "tool_use_id" in block:
            if block["tool_use_id"] in self._pending_server_call_ids:
                self._pending_server_call_ids.remove(block["tool_use_id"])
            elif block_type.endswith("_tool_result"):
                return convert_server_block(block)
        elif block_type == "compaction" and block.get("tool_changes") is not None:
            self.removed_tool_names.clear()  # `tool_changes` is relative to the request's `tools`.
            self._apply_tool_changes(block["tool_changes"])
        return block

    def _repair_user_blocks(self, blocks: list[Json]) -> list[Json]:
        repaired: list[Json] = []
        for block in self._unify_citations(blocks):
            if block["type"] != "tool_result":
                repaired.append(block)
            elif result := self._calls.match_result(block):
                repaired += split_error_result(result)
            else:
                repaired += convert_orphan_result(block)
        if self._pending_server_call_ids and any(block["type"] != "tool_result" for block in repaired):
            self._abandon_server_calls()
        return repaired

    def _unify_citations(self, blocks: list[Json]) -> list[Json]:
        """The first message with a block of a citable type fixes the setting, because it may already have been sent."""
        citable_blocks = list(iterate_citable_blocks(blocks))
        if not citable_blocks:
            return blocks
        enabled_types = {block["type"] for block in citable_blocks if has_citations_enabled(block)}
        for block in citable_blocks:
            self._citations_by_type.setdefault(block["type"], block["type"] in enabled_types)
        return [apply_citation_settings(block, self._citations_by_type) for block in blocks]

    def _abandon_server_calls(self) -> None:
        """Convert the pending server calls to text: while one is pending, the API accepts only `tool_result` blocks."""
        pending_ids = self._pending_server_call_ids
        # In reverse, so that an earlier, completed call with the same id is not converted.
        for index in reversed(range(self._server_calls_start, len(self._messages))):
            blocks = list(get_blocks(self._messages[index]))
            for block_index, block in reversed(list(enumerate(blocks))):
                if block["type"].endswith("_tool_use") and block.get("id") in pending_ids:
                    pending_ids.remove(block["id"])
                    blocks[block_index] = convert_server_block(block)
                elif _get_caller_id(block) in pending_ids:
                    blocks[block_index] = remove_keys(block, "caller")
            self._messages[index] = replace_blocks(self._messages[index], blocks)
        self._may_lack_server_calls = True

    def _apply_tool_changes(self, blocks: list[Json]) -> None:
        for block in blocks:
            if block["type"] == "tool_removal" and block["tool"].get("type") == "tool_reference":
                self.removed_tool_names.add(block["tool"]["name"])
            elif block["type"] == "tool_addition" and block["tool"].get("type") != "mcp_tool_reference":
                self.removed_tool_names.discard(block["tool"].get("definition", block["tool"]).get("name"))


class _CallTracker:
    """Pairs results with client calls, and gives each call an id that is valid and unique in the request."""

    def __init__(self, background_tool_names: Container[str] | None) -> None:
        self._background_tool_names = background_tool_names
        self._request_ids: set[str] = set()
        self._suffixes = Counter[str]()
        # Both map an id in the history to the calls that use it, oldest first, in their request form.
        self._unanswered: dict[str, list[Json]] = {}
        self._running: dict[str, list[Json]] = {}

    def open_call(self, call: Json) -> Json:
        history_id = call["id"]
        request_id = base_id = _INVALID_ID_CHARACTER.sub("_", history_id) or "call"
        while request_id in self._request_ids:
            self._suffixes[base_id] += 1
            request_id = f"{base_id}_{self._suffixes[base_id]}"
        self._request_ids.add(request_id)
        if request_id != history_id:
            call = {**call, "id": request_id}
        self._unanswered.setdefault(history_id, []).append(call)
        return call

    def match_result(self, result: Json) -> Json | None:
        """Return `result` with the request id of its call, or None if no call can receive it."""
        history_id, status = result["tool_use_id"], result.get("status")
        unanswered, running = self._unanswered.get(history_id), self._running.get(history_id)
        # When a new call reuses the id of a background call, a final status belongs to the background call.
        calls = (running or unanswered) if status in ("completed", "failed") else (unanswered or running)
        if not calls:
            return None
        call = calls.pop(0)
        names = self._background_tool_names
        # The API rejects this status for a call from code execution, and for a tool that the agent no longer has.
        if status == "running" and (_get_caller_id(call) or (names is not None and call["name"] not in names)):
            result = remove_keys(result, "status")
        elif status == "running":
            self._running.setdefault(history_id, []).append(call)
        return result if call["id"] == history_id else {**result, "tool_use_id": call["id"]}

    def get_unanswered_calls(self) -> list[Json]:
        return [call for calls in self._unanswered.values() for call in calls]

    def close_unanswered_calls(self) -> None:
        self._unanswered.clear()


def has_output_config(message: Json) -> bool:
    """Whether a system message has an effect even without content."""
    return any(value is not None for value in (message.get("output_config") or {}).values())


def _get_caller_id(block: Json) -> str | None:
    return (block.get("caller") or {}).get("tool_id")


def _arrange_assistant_turn(messages: list[Json]) -> list[Json]:
    """Move calls behind other content. The API accepts text after a call only if it generated that call."""
    blocks = [block for message in messages for block in get_blocks(message)]
    has_foreign_call = False
    for block in blocks:
        if block["type"] == "tool_use":
            has_foreign_call = has_foreign_call or not block["id"].startswith("toolu_")
        elif has_foreign_call and (block["type"] == "text" or block["type"].endswith("_tool_use")):
            # A server call counts as text, to which it is converted if the history abandons it.
            return [{"role": "assistant", "content": sorted(blocks, key=lambda item: item["type"] == "tool_use")}]
    return list(messages)


def _arrange_user_messages(messages: list[Json], unanswered_calls: list[Json]) -> list[Json]:
    """Put exactly one result for each call before all other content."""
    blocks = [block for message in messages for block in get_blocks(message)]
    # Only a `running` result can have a successor here, and the successor supersedes it.
    results_by_id = {block["tool_use_id"]: block for block in blocks if block["type"] == "tool_result"}
    results = [*results_by_id.values(), *map(_make_missing_result, unanswered_calls)]
    if blocks[: len(results)] == results and all(block["type"] != "tool_result" for block in blocks[len(results) :]):
        return list(messages)
    arranged = []
    for message in messages or [{"role": "user"}]:
        other_blocks = [block for block in get_blocks(message) if block["type"] != "tool_result"]
        if content := remove_empty_text_blocks(results + other_blocks):
            arranged.append(replace_blocks(message, content))
        results = []
    return arranged


def _make_missing_result(call: Json) -> Json:
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": _MISSING_RESULT_TEXT, "is_error": True}
    return result | {"toolset_name": call["toolset_name"]} if call.get("toolset_name") else result
