"""Bind thinking signatures to the system prompt, the tools and the earlier messages."""

import hashlib
from collections.abc import Mapping

from .._json import Json
from ._prompt import PromptBlock, encode_block

_SEPARATOR = ".bound."
_BINDING_BETA = "thinking-binding-controls-2026-08-01"


def verify_bindings(request: Json, prompt: list[PromptBlock], headers: Mapping[str, str]) -> tuple[str, str | None]:
    """Return the suffix for the signatures of the next reply, and the message of a 400 or None.

    A suffix holds a digest of the other blocks before its turn, and that digest from the previous turn with thinking.
    So the oldest thinking blocks may be removed, and one in the middle may not. It needs no state on the server.
    """
    hasher = hashlib.sha256()
    digest = previous_digest = last_signed_digest = ""
    mismatch_path = None
    is_compacted_turn = False  # Its signatures were made before the summary replaced the earlier messages.
    for role, path, block in prompt:
        is_compacted_turn = role == "assistant" and (is_compacted_turn or block["type"] == "compaction")
        if block.get("type") not in ("thinking", "redacted_thinking"):
            hasher.update(f"{role}:{encode_block(block)}".encode(errors="replace"))
        elif _SEPARATOR in block.get("signature", "") and not is_compacted_turn:
            last_signed_digest, _, signed_previous = block["signature"].rpartition(_SEPARATOR)[2].partition(".")
            if last_signed_digest != digest or previous_digest not in ("", signed_previous):
                mismatch_path = mismatch_path or path
        if role != "assistant":
            digest, previous_digest = hasher.hexdigest()[:16], last_signed_digest
    return f"{_SEPARATOR}{digest}.{previous_digest}", _get_binding_error(request, headers, mismatch_path)


def _get_binding_error(request: Json, headers: Mapping[str, str], mismatch_path: str | None) -> str | None:
    thinking = request.get("thinking") or {}
    if binding := thinking.get("block_binding"):
        if _BINDING_BETA not in headers.get("anthropic-beta", "") or thinking.get("type") in (None, "disabled"):
            return "thinking.block_binding: Extra inputs are not permitted"
        if binding.get("prefix_mismatch_behavior") == "drop_block":
            return None
    if mismatch_path is None:
        return None
    return (
        f"{mismatch_path}: Invalid `signature` in `thinking` block. The block is bound to a different conversation. "
        'Remove the block, or set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
    )
