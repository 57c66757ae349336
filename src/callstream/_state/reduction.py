"""Estimate the size of a request's messages, and remove content from them. The history is never changed."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pydantic_core

from .._json import Json
from .history import find_last_turn, to_blocks
from .texts import Texts

BYTES_PER_TOKEN = 4
_MIN_TEXT_TOKENS = 250  # A shorter text would be mostly marker.
# The size of the data says little about these. Reported usage corrects the estimate.
_MEDIA_TOKENS = {"image": 1_600, "document": 3_000, "container_upload": 10}


class Part(NamedTuple):
    """A text, image or document in a user message."""

    path: tuple[int, ...]
    """The index of its message, of its block, and for a part of a tool result, of the nested block."""
    block: Json
    token_count: int

    @property
    def is_media(self) -> bool:
        return _is_media(self.block)

    @property
    def is_tool_result(self) -> bool:
        return len(self.path) == 3


def estimate_tokens(content: str | list[Json]) -> int:
    if isinstance(content, str):
        return (len(content) if content.isascii() else len(content.encode())) // BYTES_PER_TOKEN
    return sum(map(_estimate_block_tokens, content))


def estimate_messages(messages: Iterable[Json]) -> int:
    return sum(estimate_tokens(message.get("content") or "") for message in messages)


def get_content_identity(block: Json) -> int:
    """Identifies a block's content across the shallow copies that repairing a request makes."""
    return id(block.get("text") or block.get("source") or block)


def find_parts(messages: Sequence[Json], protected: Container[int] = (), start: int = 0) -> Iterator[Part]:
    """Yields the parts from message `start` on, oldest first, except those with a `protected` content identity."""
    for message_index in range(start, len(messages)):
        if messages[message_index]["role"] != "user":
            continue
        for block_index, block in enumerate(to_blocks(messages[message_index]["content"])):
            if block["type"] == "tool_result":
                for index, nested in enumerate(to_blocks(block.get("content") or [])):
                    yield Part((message_index, block_index, index), nested, _estimate_block_tokens(nested))
            elif get_content_identity(block) not in protected:
                yield Part((message_index, block_index), block, _estimate_block_tokens(block))


def replace_parts(messages: Sequence[Json], replacements: Iterable[tuple[Part, Json]]) -> list[Json]:
    """Only the messages that change are copied."""
    changed = list(messages)
    for part, block in replacements:
        changed[part.path[0]] = _replace_nested(changed[part.path[0]], part.path[1:], block)
    return changed


def omit_parts(messages: Sequence[Json], parts: Iterable[Part], marker: str) -> list[Json]:
    return replace_parts(messages, [(part, {"type": "text", "text": marker}) for part in parts])


def get_min_tokens(parts: Sequence[Part]) -> float:
    """Returns a minimum size for each part, with which all of them take no more than ten shortened texts."""
    return _MIN_TEXT_TOKENS / max(len(parts) / 10, 1)


def shorten_largest(
    messages: Sequence[Json],
    parts: Iterable[Part],
    excess_tokens: float,
    marker: str,
    min_tokens: float = _MIN_TEXT_TOKENS,
) -> tuple[list[Json], float]:
    """Shorten the largest texts to one common size. Returns the messages, and the excess that remains."""
    texts = sorted((part for part in parts if not part.is_media), key=lambda part: -part.token_count)
    max_tokens = min_tokens = max(min_tokens, estimate_tokens(marker) + 1)
    total = 0
    for count, part in enumerate(texts, 1):
        total += part.token_count
        max_tokens = max((total - excess_tokens) / count, min_tokens)
        if count < len(texts) and max_tokens >= texts[count].token_count:
            break
    long_texts = [part for part in texts if part.token_count > max_tokens]
    replacements = [(part, _shorten_block(part.block, max_tokens / part.token_count, marker)) for part in long_texts]
    saved_tokens = sum(part.token_count - max_tokens for part in long_texts)
    return replace_parts(messages, replacements), excess_tokens - saved_tokens


def omit_oldest_messages(
    messages: Sequence[Json], protected: Container[int], excess_tokens: float, marker: str
) -> list[Json]:
    """Keeps protected blocks, system messages and the last turn. The cut is at an assistant message, so that every
    remaining result still follows its call.
    """
    cut_index = 0
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            cut_index = index
            if excess_tokens <= 0:
                break
        blocks = to_blocks(message.get("content") or [])
        excess_tokens -= estimate_tokens([block for block in blocks if get_content_identity(block) not in protected])
    omitted = messages[:cut_index]
    blocks = [block for message in omitted if message["role"] == "user" for block in to_blocks(message["content"])]
    remaining = [block for block in blocks if get_content_identity(block) in protected]
    if len(remaining) == len(blocks) and all(message["role"] != "assistant" for message in omitted):
        return list(messages)
    system_messages = [message for message in omitted if message["role"] == "system"]
    return [{"role": "user", "content": [*remaining, *to_blocks(marker)]}, *system_messages, *messages[cut_index:]]


def select_oldest(parts: Iterable[Part], sizes: Iterable[float], excess: float) -> list[Part]:
    """Returns the first parts whose sizes add up to `excess`."""
    selected = []
    for part, size in zip(parts, sizes, strict=True):
        if excess <= 0:
            break
        selected.append(part)
        excess -= size
    return selected


def order_media(parts: Iterable[Part]) -> list[Part]:
    """Returns the media among `parts` in the order in which it is left out: from tools first, and oldest first."""
    return sorted((part for part in parts if part.is_media), key=lambda part: not part.is_tool_result)


def reduce_messages(texts: Texts, messages: list[Json], excess: float, protected: set[int]) -> list[Json]:
    """Leave out old media, then the middle of long texts, then new media, then the oldest messages."""
    parts, last_turn = list(find_parts(messages, protected)), find_last_turn(messages)
    for is_old in (True, False):
        media = order_media(part for part in parts if (part.path[0] < last_turn) == is_old)
        omitted = select_oldest(media, [part.token_count for part in media], excess)
        messages = omit_parts(messages, omitted, texts.render("media_omitted"))
        excess -= sum(part.token_count for part in omitted)
        if is_old and excess >= 1:
            marker = texts.render("text_omitted")
            messages, excess = shorten_largest(messages, parts, excess, marker)
    if excess < 1:
        return messages
    remaining = omit_oldest_messages(messages, protected, excess, texts.render("messages_omitted"))
    excess -= estimate_messages(messages) - estimate_messages(remaining)
    if excess < 1:
        return remaining
    # The last turn has too many short texts.
    parts, marker = list(find_parts(remaining, protected)), texts.render("text_omitted")
    return shorten_largest(remaining, parts, excess, marker, get_min_tokens(parts))[0]


def _is_media(block: Json) -> bool:
    return block["type"] in _MEDIA_TOKENS and (block.get("source") or {}).get("type") not in ("text", "content")


def _estimate_block_tokens(block: Json) -> int:
    if block["type"] == "text":
        return estimate_tokens(block["text"])
    if block["type"] == "tool_result":
        return estimate_tokens(block.get("content") or "") + 20
    return _MEDIA_TOKENS[block["type"]] if _is_media(block) else len(pydantic_core.to_json(block)) // BYTES_PER_TOKEN


def _replace_nested(holder: Json, path: Sequence[int], block: Json) -> Json:
    if not path:
        return block
    content: Any = list(to_blocks(holder["content"]))
    content[path[0]] = _replace_nested(content[path[0]], path[1:], block)
    is_plain_text = isinstance(holder["content"], str) and block["type"] == "text"
    return {**holder, "content": block["text"] if is_plain_text else content}


def _shorten_block(block: Json, fraction: float, marker: str) -> Json:
    """Shortens a text block, a text document or a search result to about `fraction` of its size."""
    if isinstance(block.get("source"), dict):
        return {**block, "source": _shorten_block(block["source"], fraction, marker)}
    if isinstance(content := block.get("content"), list):
        return {**block, "content": [*content[: int(len(content) * fraction)], *to_blocks(marker)]}
    for key in ("text", "data", "content"):
        if isinstance(text := block.get(key), str):
            half = max(int(len(text) * fraction) - len(marker), 0) // 2
            return {**block, key: text[:half] + marker + text[len(text) - half :]}
    return block
