"""Validation rules for which the real API returns HTTP 400.

This shares no code with the request builder, so that a bug in one is detected by the other.
"""

import re
from collections.abc import Iterator

from .._json import Json
from ._prompt import iter_nested_blocks, to_blocks
from ._schema_rules import check_schemas

_NO_PREFILL = re.compile(r"claude-[a-z]+-(4-[6-9]|[5-9])")
_RESULT_BLOCKS = {"text", "image", "document", "search_result", "tool_reference", "browser_state"}
_NO_FORCED_TOOL_CHOICE = re.compile(r"claude-((opus|sonnet)-5-[56]|(fable|mythos)-5-[12])(?!\d)")
_CALL_ID_PATTERN = re.compile(r"[a-zA-Z0-9_-]+")
_CALL_ID_KEYS = {"tool_use": "id", "tool_result": "tool_use_id"}
_MESSAGE_KEYS = {"role", "content"}
_SYSTEM_MESSAGE_KEYS = {*_MESSAGE_KEYS, "output_config", "clear_at"}
# Other block types are not checked: the API adds them faster than this table can follow.
_BLOCK_KEYS = {
    block_type: {"type", "cache_control", *keys}
    for block_type, keys in {
        "text": ("text", "citations"),
        "image": ("source", "transformations"),
        "document": ("source", "citations", "context", "title"),
        "search_result": ("content", "source", "title", "citations"),
        "tool_use": ("id", "name", "input", "caller", "toolset_name"),
        "tool_result": ("tool_use_id", "content", "is_error", "status", "toolset_name"),
        "thinking": ("thinking", "signature"),
        "redacted_thinking": ("data",),
    }.items()
}


def refusal(request: Json, *, max_tokens: int = 128_000, continuing: bool = False) -> str | None:
    """Return the API's 400 message for this body, or None. `continuing` allows a paused reply as the last message."""
    for errors in (
        _check_settings(request, max_tokens),
        _check_messages(request, continuing),
        _check_call_pairing(request),
        _check_breakpoints(request),
        _check_citations(request),
        check_schemas(request),
    ):
        for error in errors:
            return error
    return None


def _check_settings(request: Json, max_tokens: int) -> Iterator[str]:
    requested_tokens = request.get("max_tokens", 1)
    if requested_tokens > max_tokens:
        model = request.get("model")
        yield (
            f"max_tokens: {requested_tokens} > {max_tokens}, "
            f"which is the maximum allowed number of output tokens for {model}"
        )
    if (request.get("thinking") or {}).get("budget_tokens", 0) >= requested_tokens:
        yield "`max_tokens` must be greater than `thinking.budget_tokens`."
    if (request.get("tool_choice") or {}).get("type") in ("any", "tool"):
        if (request.get("thinking") or {}).get("type") == "enabled":
            yield "Thinking may not be enabled when tool_choice forces tool use."
        if _NO_FORCED_TOOL_CHOICE.search(request.get("model", "")):
            yield 'tool_choice: type "tool" and "any" are not supported for this model.'


def _check_messages(request: Json, continuing: bool) -> Iterator[str]:
    messages = request["messages"]
    if not messages:
        yield "messages: at least one message is required"
    for message_index, message in enumerate(messages):
        path, blocks = f"messages.{message_index}", to_blocks(message.get("content"))
        is_prefill = message["role"] == "assistant" and message_index == len(messages) - 1
        is_system = message["role"] == "system"
        for key in message.keys() - (_SYSTEM_MESSAGE_KEYS if is_system else _MESSAGE_KEYS):
            yield f"{path}.{key}: Extra inputs are not permitted"
        if message["role"] == "user" and message_index and _is_system_content(messages[message_index - 1]):
            yield f"{path}: a `user` message cannot directly follow a `system` message"
        if not (message.get("content") or is_prefill or (is_system and message.get("output_config"))):
            yield f"{path}: all messages must have non-empty content except for the optional final assistant message"
        if blocks and all(block["type"] == "text" and block["text"].isspace() for block in blocks):
            yield f"{path}: text content blocks must contain non-whitespace text"
        for block in blocks:
            for error in _check_block(block, message["role"]):
                yield f"{path}: {error}"
        has_server_blocks = any(block["type"] not in ("text", "thinking") for block in blocks)
        if is_prefill and not (continuing or has_server_blocks) and _NO_PREFILL.search(request.get("model", "")):
            yield "This model does not support assistant message prefill. End the conversation with a user message."


def _is_system_content(message: Json) -> bool:
    return message["role"] == "system" and bool(message.get("content"))


def _check_block(block: Json, role: str) -> Iterator[str]:
    block_type = block["type"]
    if block_type == "text" and not block["text"]:
        yield "text content blocks must be non-empty"
    if "parsed_output" in block or block_type.startswith("incomplete_"):
        yield "Extra inputs are not permitted"
    if (allowed_keys := _BLOCK_KEYS.get(block_type)) and not block.keys() <= allowed_keys:
        yield f"{block_type}.{min(block.keys() - allowed_keys)}: Extra inputs are not permitted"
    if (id_key := _CALL_ID_KEYS.get(block_type)) and not _CALL_ID_PATTERN.fullmatch(str(block.get(id_key) or "")):
        yield f"{block_type}.{id_key}: String should match pattern '^[a-zA-Z0-9_-]+$'"
    if block_type == "document" and role == "assistant":
        yield "`document` blocks are not permitted in `assistant` messages"
    if block_type == "text" and role == "user" and block.get("citations"):
        yield "text.citations: citations are not permitted in `user` messages"
    if block_type == "thinking" and not block.get("signature"):
        yield "`thinking` blocks cannot be modified: the signature is missing"
    if block_type.endswith("tool_use") and not isinstance(block.get("input"), dict):
        yield f"{block_type}.input: Input should be a valid dictionary"
    if block_type == "tool_result":
        content = block.get("content")
        inner = [] if isinstance(content, str) else content or []
        if not isinstance(inner, list) or any(part.get("type") not in _RESULT_BLOCKS for part in inner):
            yield "tool_result.content: Input should be a string or a list of content blocks"
        if block.get("is_error") or block.get("status") == "failed":
            if not content:
                yield "tool_result: content cannot be empty if is_error is true"
            if any(part["type"] != "text" for part in inner):
                yield "tool_result: all content must be type `text` if is_error is true"
        for part in inner:
            yield from _check_block(part, role)


def _check_call_pairing(request: Json) -> Iterator[str]:
    turns: list[tuple[int, str, list[Json]]] = []  # The API merges consecutive messages with the same role.
    for message_index, message in enumerate(request["messages"]):
        if turns and turns[-1][1] == message["role"]:
            turns[-1][2].extend(to_blocks(message.get("content")))
        else:
            turns.append((message_index, message["role"], list(to_blocks(message.get("content")))))
    is_resumption = bool((request.get("resumption") or {}).get("token"))
    seen_ids: set[str] = set()
    pending_calls: dict[str, Json] = {}
    running: set[str] = set()
    pending_server_ids: set[str] = set()
    for message_index, role, blocks in [*turns, *([] if is_resumption else [(len(request["messages"]), "end", [])])]:
        started_ids: set[str] = set()
        leading_result_count = next(
            (i for i, block in enumerate(blocks) if block["type"] != "tool_result"), len(blocks)
        )
        for index, block in enumerate(blocks):
            if block["type"] != "tool_result":
                continue
            call_id = block["tool_use_id"]
            yield from (
                f"messages.{message_index}.content.{index}: {error}"
                for error in _check_result_status(block, pending_calls.get(call_id), request)
            )
            if role != "user" or not (
                call_id in pending_calls or (call_id in running and index < leading_result_count)
            ):
                yield (
                    f"messages.{message_index}.content.{index}: unexpected `tool_use_id` found in `tool_result` "
                    f"blocks: {call_id}. Each `tool_result` block must have a corresponding `tool_use` block in the "
                    "previous message."
                )
            if index < leading_result_count:
                pending_calls.pop(call_id, None)
            running.discard(call_id)
            if block.get("status") == "running":
                started_ids.add(call_id)
        running |= started_ids
        if pending_calls:
            yield _format_missing_results(message_index - 1, list(pending_calls))
        if role == "user" and pending_server_ids and leading_result_count < len(blocks):
            yield f"messages.{message_index}: only `tool_result` blocks may follow while a server tool call is pending"
        for block in blocks if role == "assistant" else ():
            if block["type"] == "tool_use":
                if block["id"] in seen_ids:
                    yield f"messages.{message_index}: `tool_use` ids must be unique"
                seen_ids.add(block["id"])
                pending_calls[block["id"]] = block
            elif block["type"].endswith("_tool_use"):
                pending_server_ids.add(block["id"])
            elif block["type"] == "text" and any(not call_id.startswith("toolu_") for call_id in pending_calls):
                yield _format_missing_results(
                    message_index, list(pending_calls)
                )  # Only the model itself may put text after a call.
            pending_server_ids.discard(block.get("tool_use_id", ""))


def _check_result_status(result: Json, call: Json | None, request: Json) -> Iterator[str]:
    """Validate the `status` of a background call. `call` is None for a follow-up result."""
    if "status" in result and "is_error" in result:
        yield "`status` and `is_error` cannot be sent together"
    if result.get("status") == "running":
        tool_types = {tool.get("name"): tool.get("type", "custom") for tool in request.get("tools", ())}
        if tool_types.get("wait") != "wait_20261101":
            yield "a `running` result needs the `wait_20261101` tool in `tools`"
        if call and (
            tool_types.get(call["name"]) != "custom" or call.get("caller", {}).get("type", "direct") != "direct"
        ):
            yield "only a direct call to a custom tool can have a `running` result"


def _format_missing_results(message_index: int, ids: list[str]) -> str:
    return (
        f"messages.{message_index}: `tool_use` ids were found without `tool_result` blocks immediately after: "
        f"{', '.join(ids)}. Each `tool_use` block must have a corresponding `tool_result` block in the next message."
    )


def _list_message_blocks(request: Json) -> list[Json]:
    blocks = (block for message in request["messages"] for block in to_blocks(message.get("content")))
    return [part for block in blocks for part in iter_nested_blocks(block)]


def _check_citations(request: Json) -> Iterator[str]:
    settings: dict[str, set[bool]] = {"document": set(), "search_result": set()}
    for block in _list_message_blocks(request):
        if block["type"] in settings:
            settings[block["type"]].add(bool((block.get("citations") or {}).get("enabled")))
    for block_type, values in settings.items():
        if len(values) > 1:
            yield f"Citations must be either enabled or disabled on all `{block_type}` blocks."
        if True in values and (request.get("output_config") or {}).get("format"):
            yield "Citations cannot be enabled when output format is set."
    tool_types = (tool.get("type") or "" for tool in request.get("tools", ()))
    if False in settings["search_result"] and any(tool_type.startswith("web_search_") for tool_type in tool_types):
        yield "Citations must be enabled on all `search_result` blocks when the web search tool is used."


def _check_breakpoints(request: Json) -> Iterator[str]:
    blocks = [*request.get("tools", ()), *to_blocks(request.get("system")), *_list_message_blocks(request)]
    marked = [block for block in [*blocks, request] if block.get("cache_control")]
    if len(marked) > 4:
        yield f"A maximum of 4 blocks with cache_control may be provided. Found {len(marked)}."
    if any(block.get("type") in ("thinking", "redacted_thinking") or block.get("defer_loading") for block in marked):
        yield "cache_control cannot be set on thinking blocks or deferred tools"
    calls = [block for block in blocks if block.get("type") == "tool_use"]
    programmatic_ids = {call["id"] for call in calls if (call.get("caller") or {}).get("type", "direct") != "direct"}
    if any(block.get("tool_use_id", block.get("id")) in programmatic_ids for block in marked):
        yield "cache_control cannot be set on a call from code execution, or on its result"
    long_lived = [block["cache_control"].get("ttl") == "1h" for block in marked]
    if long_lived != sorted(long_lived, reverse=True):
        yield "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block"
