"""Flatten a request into the sequence of blocks that the API counts, caches and signs."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._json import Json

_MEDIA_TOKENS = 1600


class PromptBlock(NamedTuple):
    role: str
    """A message's role, or "tools" or "instructions" for the two top-level fields."""
    path: str
    block: Json


def to_blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def list_prompt_blocks(request: Json) -> list[PromptBlock]:
    """Omits what the model does not read: deferred tools, and everything before the last compaction summary."""
    tools = [tool for tool in request.get("tools", ()) if not tool.get("defer_loading")]
    prefix = [PromptBlock("tools", "tools", tool) for tool in tools]
    prefix += [PromptBlock("instructions", "system", block) for block in to_blocks(request.get("system"))]
    history: list[PromptBlock] = []
    for message_index, message in enumerate(request["messages"]):
        for block_index, block in enumerate(to_blocks(message.get("content"))):
            if block["type"] == "compaction" and block.get("content"):
                history.clear()
            history.append(PromptBlock(message["role"], f"messages.{message_index}.content.{block_index}", block))
    return prefix + history


def iter_nested_blocks(block: Json) -> Iterator[Json]:
    """Yield the blocks inside a `tool_result`, then the block itself."""
    if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
        yield from block["content"]
    yield block


def encode_block(block: Json) -> str:
    """A canonical form, in which key order and `cache_control` make no difference."""
    return json.dumps(_remove_cache_control(block), sort_keys=True, ensure_ascii=False, separators=(",", ":"))


def count_tokens(block: Json, chars_per_token: int) -> int:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "thinking", "thinking": str(text)}:
            pass
        case {"type": "image" | "document", "source": {"type": "base64" | "url" | "file"}}:
            return _MEDIA_TOKENS
        case {"type": "tool_result"}:
            return 1 + sum(count_tokens(part, chars_per_token) for part in to_blocks(block.get("content")))
        case _:
            text = encode_block(block)
    return -(-len(text) // chars_per_token)


def _remove_cache_control(block: Json) -> Json:
    result = {key: value for key, value in block.items() if key != "cache_control"}
    if block.get("type") == "tool_result":
        result["content"] = [_remove_cache_control(part) for part in to_blocks(block.get("content"))]
    return result
