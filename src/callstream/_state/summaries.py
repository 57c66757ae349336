"""The form of a summary in the history, from which a later run recognises it in `history=`.

A summary is three messages: the runner's request, the assistant's summary, and a continuation that repeats the user's
current request. The marker is structural. It is a key on a block of an assistant message, which the API never sets, so
no text from a user, a tool or the model can imitate it.
"""

from .._json import Json
from .history import to_blocks

_MARKER: Json = {"type": "text", "text": "Summary of the conversation so far:\n\n", "cache_control": None}


def make_summary_message(summary: str) -> Json:
    return {"role": "assistant", "content": [dict(_MARKER), *to_blocks(summary)]}


def is_summary_message(message: Json) -> bool:
    return message["role"] == "assistant" and len(content := message["content"]) == 2 and content[0] == _MARKER


def convert_to_user_message(summary_message: Json) -> Json:
    """A request starts with a user message, so that is how the model reads its own summary."""
    return {"role": "user", "content": "".join(block["text"] for block in summary_message["content"])}


def has_server_summary(message: Json) -> bool:
    """A `compaction` block without content is a failed summary, which replaces nothing."""
    blocks = to_blocks(message["content"]) if message["role"] == "assistant" else ()
    return any(block["type"] == "compaction" and block.get("content") for block in blocks)
