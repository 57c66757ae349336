"""Convert a handler's return value to content that the API accepts."""

import bisect
import itertools
import sys
from typing import Any

from .._json import Json, copy_json, replace_surrogates
from .._state.history import make_text_block
from .._state.records import Content
from .iterators import IteratorReader
from .media import Block, find_texts
from .serialization import UnserializableResultError, dump_native_value, format_placeholder, to_text

__all__ = ["UnserializableResultError", "shorten_text", "to_content"]


_EMPTY_RESULT_TEXT = "(no output)"
_MARKER_CHARS = 60
_MIN_TEXT_CHARS = 500  # A text that is truncated further would consist mostly of the marker.


def to_content(value: Any, *, max_chars: int | None, text_only: bool = False) -> Content:
    """Only a `Block` becomes a block: a dict with the same keys is data. Raises `UnserializableResultError`."""
    if (text := dump_native_value(value)) is not None:
        return shorten_text(text, max_chars)
    value = IteratorReader(max_chars).read_sync(value)  # A value from around_call or a caller has not been read yet.
    parts = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(part, Block) for part in parts):
        return shorten_text(to_text(value, max_chars), max_chars)
    blocks = [_to_block(part, max_chars) for part in parts]
    # Search results cannot share a result with other blocks, and code execution reads only text.
    is_mixed = len({block["type"] == "search_result" for block in blocks}) == 2
    for index, block in enumerate(blocks):
        if block["type"] == "search_result" and (is_mixed or text_only):
            passages = [passage["text"] for passage in block["content"]]
            blocks[index] = make_text_block("\n".join([block["title"], block["source"], *passages]))
        elif block["type"] != "text" and text_only:
            source = block.get("source", {})
            text = source["data"] if source.get("type") == "text" else f"[{block['type']} left out: text only here]"
            blocks[index] = make_text_block(text)
    return _truncate_blocks(blocks, sys.maxsize if max_chars is None else max_chars)


def shorten_text(text: str, max_chars: int | None) -> str:
    """Return the head and tail of `text`, with a marker between them, if it exceeds `max_chars` characters."""
    text = replace_surrogates(text)
    if max_chars is not None and len(text) > max_chars:
        head, tail = text[: (max_chars + 1) // 2], text[len(text) - max_chars // 2 :]
        return f"{head}\n\n[... {len(text) - max_chars:,} characters left out of this result ...]\n\n{tail}"
    return text if text and not text.isspace() else _EMPTY_RESULT_TEXT


def _to_block(part: Any, max_chars: int | None) -> Any:
    if isinstance(part, Block):
        return copy_json(part.block)
    try:
        return make_text_block(to_text(part, max_chars))
    except UnserializableResultError as error:
        return make_text_block(format_placeholder(error.reason))


def _truncate_blocks(blocks: list[Json], max_chars: int) -> list[Json]:
    """Divide `max_chars` among the texts: long ones share what short ones leave. Trailing ones may be removed."""
    texts = [text for block in blocks for text in find_texts(block)]
    min_totals = list(itertools.accumulate(min(len(holder[key]), _MIN_TEXT_CHARS) for holder, key in texts))
    retained_count = max(2, bisect.bisect_right(min_totals, max_chars))
    retained, dropped_ids = texts[:retained_count], {id(holder) for holder, _ in texts[retained_count:]}
    for index, (holder, key) in enumerate(sorted(retained, key=lambda text: len(text[0][text[1]]))):
        share = max_chars // (len(retained) - index)
        if len(holder[key]) > share and index < len(retained) - 1:  # The last marker is not counted.
            share = max(0, share - _MARKER_CHARS)
        holder[key] = shorten_text(holder[key], share)
        max_chars = max(0, max_chars - len(holder[key]))
    if not dropped_ids:
        return blocks
    holder, key = retained[-1]
    holder[key] += f"\n\n[... {len(dropped_ids):,} more texts left out of this result ...]"
    blocks = [
        block for block in blocks if not (block_texts := find_texts(block)) or id(block_texts[0][0]) not in dropped_ids
    ]
    for block in blocks:
        if block["type"] == "search_result":
            block["content"] = [passage for passage in block["content"] if id(passage) not in dropped_ids]
    return blocks
