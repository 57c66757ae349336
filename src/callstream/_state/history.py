"""The API's rules about messages, as far as they determine what is appended to the history."""

from .._json import Json


def make_text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def to_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def join_text(content: list[Json]) -> str:
    return "".join(block["text"] for block in content if block["type"] == "text")


def extract_final_text(content: list[Json]) -> str:
    """The text after the last server tool or thinking block. The output format applies to that."""
    start = max((i + 1 for i, block in enumerate(content) if block["type"] not in ("text", "fallback")), default=0)
    return join_text(content[start:])


def remove_empty_text_blocks(content: list[Json]) -> list[Json]:
    """The API sends empty text blocks, and rejects them in a request. Blank ones are accepted beside other content."""
    remaining = [block for block in content if block["type"] != "text" or block.get("text")]
    return remaining if any(block["type"] != "text" or block["text"].strip() for block in remaining) else []


def find_pending_server_call_id(messages: list[Json]) -> str | None:
    """Returns the id of an unfinished server call. Until it finishes, the API accepts only results."""
    answered = set()
    for message in reversed(messages):
        blocks = to_blocks(message["content"])
        if message["role"] == "user" and any(block["type"] != "tool_result" for block in blocks):
            break
        for block in reversed(blocks if message["role"] == "assistant" else []):
            answered.add(block.get("tool_use_id"))
            if block["type"].endswith("_tool_use") and block.get("id") not in answered:
                return str(block.get("id"))
    return None


def find_unanswered_calls(messages: list[Json]) -> list[Json]:
    """Calls in the last assistant turn of a history from elsewhere that have no result."""
    answered, calls = set(), list[Json]()
    for index in reversed(range(len(messages))):
        blocks = to_blocks(messages[index]["content"])
        if messages[index]["role"] == "assistant":
            calls[:0] = [block for block in blocks if block["type"] == "tool_use" and block["id"] not in answered]
            if index == 0 or messages[index - 1]["role"] != "assistant":
                break
        answered |= {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}
    return calls


def find_background_tool_names(messages: list[Json]) -> set[str]:
    """The tools that have had a `running` result. The API requires them, and `wait`, declared from then on."""
    blocks = [block for message in messages for block in to_blocks(message["content"])]
    running = {block.get("tool_use_id") for block in blocks if block.get("status") == "running"}
    return {block["name"] for block in blocks if block["type"] == "tool_use" and block["id"] in running}


def make_result_block(call_id: str, content: str | list[Json], is_error: bool) -> Json:
    block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
    return {**block, "is_error": True} if is_error else block


def make_status_block(call_id: str, content: str | list[Json], status: str) -> Json:
    """For a background call. The API rejects `status` beside `is_error`."""
    return {**make_result_block(call_id, content, False), "status": status}


def find_last_turn(messages: list[Json]) -> int:
    """Returns the index of the first message after the last reply."""
    return next((index for index in range(len(messages), 0, -1) if messages[index - 1]["role"] == "assistant"), 0)


def insert_results(messages: list[Json], results: list[Json]) -> list[Json]:
    """Put results where the API requires them: right after the last reply, before any text, and one for each call."""
    if not results:
        return list(messages)
    after = find_last_turn(messages)
    if after == len(messages) or messages[after]["role"] != "user":
        return [*messages[:after], {"role": "user", "content": results}, *messages[after:]]
    answered = {result["tool_use_id"] for result in results}
    others = [block for block in to_blocks(messages[after]["content"]) if block.get("tool_use_id") not in answered]
    return [*messages[:after], {**messages[after], "content": results + others}, *messages[after + 1 :]]


def prepend_note(note: str, content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return f"{note}\n\n{content}"
    if content and content[0]["type"] == "search_result":  # These cannot share a result with other block types.
        return [{**content[0], "source": "user", "title": "Note", "content": to_blocks(note)}, *content]
    return [*to_blocks(note), *content]


def is_server_error(result: Json) -> bool:
    """Whether this result block of a server tool reports a failure."""
    content = result.get("content")
    return (isinstance(content, dict) and str(content.get("type")).endswith("_error")) or bool(result.get("is_error"))


def is_from_code(tool_use: Json) -> bool:
    return (tool_use.get("caller") or {}).get("type") not in (None, "direct")
