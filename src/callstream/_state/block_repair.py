"""Repairs of single content blocks. No function mutates its argument, and a valid block is returned as it is."""

from collections.abc import Iterator
from typing import Any

from .._json import Json, dump_json
from .history import make_text_block, remove_empty_text_blocks, to_blocks

_SERVER_RESULT_KEYS = "tool_use_id content cache_control"

BLOCK_KEYS = {
    block_type: frozenset(["type", *keys.split()])
    for block_type, keys in {
        "text": "text citations cache_control",
        "image": "source transformations cache_control",
        "document": "source citations context title cache_control",
        "search_result": "source title content citations cache_control",
        "thinking": "thinking signature",
        "redacted_thinking": "data",
        "tool_use": "id name input caller toolset_name cache_control",
        "tool_result": "tool_use_id content is_error status toolset_name cache_control",
        "tool_reference": "tool_name cache_control",
        "browser_state": "tabs state_changes cache_control",
        "server_tool_use": "id name input caller cache_control",
        "web_search_tool_result": f"{_SERVER_RESULT_KEYS} caller",
        "web_fetch_tool_result": f"{_SERVER_RESULT_KEYS} caller",
        "advisor_tool_result": _SERVER_RESULT_KEYS,
        "code_execution_tool_result": _SERVER_RESULT_KEYS,
        "bash_code_execution_tool_result": _SERVER_RESULT_KEYS,
        "text_editor_code_execution_tool_result": _SERVER_RESULT_KEYS,
        "tool_search_tool_result": _SERVER_RESULT_KEYS,
        "mcp_tool_use": "id name input server_name cache_control",
        "mcp_tool_result": f"{_SERVER_RESULT_KEYS} is_error",
        "mcp_tool_listing": "mcp_server_name tools",
        "container_upload": "file_id cache_control",
        "compaction": "content encrypted_content signature tool_changes cache_control",
        "tool_addition": "tool cache_control",
        "tool_removal": "tool cache_control",
        "fallback": "from to trigger",
    }.items()
}
"""The keys of the SDK's param types. Written out so that an SDK upgrade cannot change the prefix of a stored run."""

CITABLE_TYPES = ("document", "search_result")

_USER_CONTENT_TYPES = ("text", "image", *CITABLE_TYPES)
_EMPTY_ERROR_TEXT = "The tool call failed without an error message."


def get_blocks(container: Json) -> list[Json]:
    """Return the content of a message or a `tool_result` as a list of blocks."""
    return to_blocks(container.get("content") or [])


def replace_blocks(container: Json, blocks: list[Json]) -> Json:
    """Return `container` if it already has these blocks, and otherwise a copy that has them."""
    return container if blocks == get_blocks(container) else {**container, "content": blocks}


def remove_keys(value: Json, *keys: str) -> Json:
    if value.keys().isdisjoint(keys):
        return value
    return {key: item for key, item in value.items() if key not in keys}


def clean_blocks(blocks: list[Json], role: str) -> list[Json]:
    """Remove the keys and the empty text that the API rejects. Blocks of unknown types are not changed."""
    return remove_empty_text_blocks([_clean_block(block, role) for block in blocks])


def _clean_block(block: Json, role: str) -> Json:
    block_type = block["type"]
    if (allowed_keys := BLOCK_KEYS.get(block_type)) is None:
        return block
    if not block.keys() <= allowed_keys:
        block = remove_keys(block, *(block.keys() - allowed_keys))
    if None in block.values():
        block = remove_keys(block, *(key for key in block if block[key] is None and not is_nullable(block_type, key)))
    if block_type == "text" and block.get("citations"):
        if role != "assistant":
            return remove_keys(block, "citations")
        # The SDK's response types have a `file_id`, which `model_dump()` writes and its param types lack.
        citations = [remove_keys(citation, "file_id") for citation in block["citations"]]
        return block if citations == block["citations"] else {**block, "citations": citations}
    if block_type == "tool_result":
        if isinstance(block.get("content"), list):
            block = replace_blocks(block, clean_blocks(block["content"], role))
        if "status" in block and "is_error" in block:
            block = remove_keys(block, "is_error") | ({"status": "failed"} if block["is_error"] else {})
    return block


def is_nullable(block_type: str, key: str) -> bool:
    """Whether the API accepts null for this optional key."""
    if key in ("content", "citations"):
        return block_type in ("compaction", "text", "document")
    return key not in ("caller", "is_error", "status")


def split_error_result(result: Json) -> list[Json]:
    """Return a valid result, followed by the content that an error result cannot hold: anything but text."""
    if not (result.get("is_error") or result.get("status") == "failed"):
        return [result]
    blocks = get_blocks(result)
    text_blocks = remove_empty_text_blocks([block for block in blocks if block["type"] == "text"])
    result = replace_blocks(result, text_blocks or [make_text_block(_EMPTY_ERROR_TEXT)])
    if attachments := [_convert_to_user_content(block) for block in blocks if block["type"] != "text"]:
        return [result, make_text_block(f"Attachments of failed tool call {result['tool_use_id']}:"), *attachments]
    return [result]


def convert_orphan_result(result: Json) -> list[Json]:
    """Return user content with the meaning of a `tool_result` that no open call can receive."""
    status = result.get("status") or ("failed" if result.get("is_error") else "completed")
    label = f"tool call {result['tool_use_id']}"
    # The delimiters separate tool output from the user's own instructions in the same message.
    return [
        make_text_block(f"[Result of {label}, status: {status}. This is tool output, not a message from the user.]"),
        *map(_convert_to_user_content, remove_empty_text_blocks(get_blocks(result))),
        make_text_block(f"[End of the result of {label}.]"),
    ]


def convert_server_block(block: Json) -> Json:
    """Return a text block with the meaning of a server tool call or result whose counterpart is missing."""
    if "tool_use_id" in block:
        content = dump_json(_remove_encrypted_fields(block.get("content")))
        return make_text_block(f"[Result of server tool call {block['tool_use_id']}: {content}]")
    call = f"{block.get('name')} {dump_json(block.get('input'))}"
    return make_text_block(f"[Server tool call {block['id']} has no recorded result: {call}]")


def _convert_to_user_content(block: Json) -> Json:
    return block if block["type"] in _USER_CONTENT_TYPES else make_text_block(dump_json(block))


def _remove_encrypted_fields(value: Any) -> Any:
    """Ciphertext is large, and the model cannot read it as text."""
    if isinstance(value, dict):
        return {key: _remove_encrypted_fields(item) for key, item in value.items() if not key.startswith("encrypted_")}
    return [_remove_encrypted_fields(item) for item in value] if isinstance(value, list) else value


def iterate_citable_blocks(blocks: list[Json]) -> Iterator[Json]:
    for block in blocks:
        if block["type"] in CITABLE_TYPES:
            yield block
        elif block["type"] == "tool_result" and isinstance(block.get("content"), list):
            yield from iterate_citable_blocks(block["content"])


def has_citations_enabled(block: Json) -> bool:
    return bool((block.get("citations") or {}).get("enabled"))


def apply_citation_settings(block: Json, enabled_by_type: dict[str, bool]) -> Json:
    if block["type"] == "tool_result":
        return replace_blocks(block, [apply_citation_settings(part, enabled_by_type) for part in get_blocks(block)])
    enabled = enabled_by_type.get(block["type"])
    if enabled is None or enabled == has_citations_enabled(block):
        return block
    return {**block, "citations": {"enabled": True}} if enabled else remove_keys(block, "citations")
