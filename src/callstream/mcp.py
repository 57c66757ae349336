"""The tools of an MCP server as ordinary tools, through the official `mcp` client."""

import base64
import hashlib
import logging
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from email.message import Message
from typing import Any, Unpack

import pydantic

from ._errors import ToolDefinitionError, ToolError
from ._extras import require_extra
from ._json import Json, dump_json, parse_json
from ._log import log_event
from ._tools.context import Context
from ._tools.media import Block, Document, Image, detect_encoding
from ._tools.tool import Tool, ToolOptions, tool

with require_extra("mcp", "mcp"):
    import mcp
    from mcp import types

__all__ = ["mcp_tools"]

_MAX_PAGE_COUNT = 1000
_MAX_NAME_LENGTH = 128
_TEXT_MEDIA_TYPE_PATTERN = re.compile(
    r"text/.*|application/(.*[+-])?(json|jsonl|ndjson|xml|yaml|toml|javascript|sql|csv)"
)

_is_model_call = ContextVar("callstream_is_model_call", default=False)


async def mcp_tools(
    client: mcp.Client, prefix: str | None = None, *, trust_hints: bool = False, **options: Unpack[ToolOptions]
) -> list[Tool[..., Any]]:
    """Return a server's tools, sorted by name, for use while `client` is open. Logs and omits invalid tools.

    Args:
        client: An open `mcp.Client`.
        prefix: Prepended to each name, with an underscore, to avoid collisions between servers.
        trust_hints: Use the server's read-only and idempotent annotations.
        options: Options of `tool`, applied to every tool. They override the annotations.
    """
    if not isinstance(client, mcp.Client):
        raise TypeError(f"mcp_tools takes an open mcp.Client, not {type(client).__name__}.")
    # A change in the order of tools would invalidate the prompt cache and the signatures of thinking blocks.
    remote_tools = sorted(await _list_tools(client), key=lambda remote: remote.name)
    tools = []
    for remote, name in zip(remote_tools, _build_names([remote.name for remote in remote_tools], prefix), strict=True):
        try:
            converted = _to_tool(client, remote, name, trust_hints)
        except Exception as error:  # The schema is untrusted input; any exception is possible.
            reason = str(error) if isinstance(error, ToolDefinitionError) else type(error).__name__
            log_event(logging.WARNING, "mcp_tool_skipped", tool=name, reason=reason)
        else:
            tools.append(tool(converted, **options))  # Outside the `try`: an invalid option must raise.
    return tools


async def _list_tools(client: mcp.Client) -> list[types.Tool]:
    tools_by_name: dict[str, types.Tool] = {}
    cursor: str | None = None
    seen_cursors = {cursor}  # A repeated cursor also ends the listing.
    for _ in range(_MAX_PAGE_COUNT):
        try:
            page = await client.list_tools(cursor=cursor)
        except pydantic.ValidationError as error:  # The client rejects the whole page and does not expose it.
            error_path = ".".join(map(str, error.errors()[0]["loc"]))
            raise ToolDefinitionError(
                f"The MCP server's list of tools breaks the protocol at {error_path!r}."
            ) from error
        tools_by_name |= {remote.name: remote for remote in page.tools}
        if (cursor := page.next_cursor) in seen_cursors:
            return list(tools_by_name.values())
        seen_cursors.add(cursor)
    raise ToolDefinitionError(f"The MCP server's list of tools had not ended after {_MAX_PAGE_COUNT} pages.")


def _build_names(originals: list[str], prefix: str | None) -> list[str]:
    """Return valid API names. They are independent of the listing's order, so a resumed run finds the same tools."""
    prefixed_names = [f"{prefix}_{name}" if prefix else name for name in originals]
    sanitized_names = [re.sub(r"[^a-zA-Z0-9_-]", "_", name) for name in prefixed_names]
    counts = Counter(sanitized_names)
    return [
        name
        if 0 < len(name) <= _MAX_NAME_LENGTH and (name == original or counts[name] == 1)
        else f"{name[: _MAX_NAME_LENGTH - 9]}_{hashlib.sha256(ascii(original).encode()).hexdigest()[:8]}"
        for original, name in zip(prefixed_names, sanitized_names, strict=True)
    ]


def _to_tool(client: mcp.Client, remote: types.Tool, name: str, trust_hints: bool) -> Tool[..., Any]:
    if remote.execution and remote.execution.task_support == "required":
        raise ToolDefinitionError("It can only be run as an MCP task.")
    owner_thread_id = threading.get_ident()

    async def call_tool(ctx: Context, arguments: Json) -> str | list[str | Block]:
        async def report_progress(progress: float, total: float | None, message: str | None) -> None:
            ctx.progress(message or "", done=progress, total=total)

        if threading.get_ident() != owner_thread_id:  # For example, `run_sync` blocks the client's event loop.
            raise ToolError("Not run: the MCP client is on another event loop. The program must await agent.run().")
        try:
            session = client.session
        except RuntimeError as error:
            raise ToolError("Not run: the program has closed its MCP client.") from error
        try:
            with _skip_output_validation(session):
                result = await client.call_tool(remote.name, arguments, progress_callback=report_progress)
        except Exception as error:
            raise ToolError(_format_error(error)) from error
        return _to_content(result)

    hints = (trust_hints and remote.annotations) or types.ToolAnnotations()
    return Tool.from_schema(
        name,
        remote.description or remote.title or "",
        remote.input_schema,
        call_tool,
        read_only=bool(hints.read_only_hint),
        idempotent=bool(hints.idempotent_hint),
    )


@contextmanager
def _skip_output_validation(session: mcp.ClientSession) -> Iterator[None]:
    """The client discards a result that does not match `outputSchema`, although the call has taken effect.

    It has no per-call option, so the session's validation method is wrapped. The program's own calls are unaffected.
    """
    if "validate_tool_result" not in vars(session):
        validate = session.validate_tool_result

        async def validate_unless_model_call(name: str, result: types.CallToolResult) -> None:
            if not _is_model_call.get():
                await validate(name, result)

        vars(session)["validate_tool_result"] = validate_unless_model_call
    with _is_model_call.set(True):
        yield


def _format_error(error: Exception) -> str:
    outcome = "Outcome unknown: it may have taken effect."
    # The client raises subclasses of MCPError and other exceptions itself. Their text may hold URLs or credentials.
    if type(error) is not mcp.MCPError:
        return f"The MCP call failed with {type(error).__name__}. {outcome}"
    message = error.message if error.data is None else f"{error.message} {dump_json(error.data)}"
    if error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND):
        return f"The MCP server refused the call: {message}"
    return f"The MCP server reported error {error.code}: {message}\n{outcome}"


def _to_content(result: types.CallToolResult) -> str | list[str | Block]:
    parts = [_to_part(item) for item in result.content]
    server_texts = [item.text for item in result.content if isinstance(item, types.TextContent)]
    if result.structured_content is not None and not _contains_structured_content(
        server_texts, result.structured_content
    ):
        parts.append(dump_json(result.structured_content))
    texts = [part for part in parts if isinstance(part, str)]
    if result.is_error:
        raise ToolError("\n".join(texts).strip() or "The MCP server reported an error, without a message.")
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _contains_structured_content(texts: list[str], data: Any) -> bool:
    """Most servers repeat structured content as text, but some send only a summary as text."""
    candidates = [[data]]
    # `mcp` wraps a non-object value, and sends a text per list item.
    if isinstance(data, dict) and data.keys() == {"result"}:
        candidates += [[data["result"]], data["result"]]
    return bool(texts) and (texts in candidates or [_parse_json_or_text(text) for text in texts] in candidates)


def _parse_json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text


def _to_part(item: types.ContentBlock) -> str | Block:
    match item:
        case types.TextContent():
            return item.text
        case types.ImageContent() | types.AudioContent():
            return _decode_blob(item.data, item.mime_type, item.type)
        case types.ResourceLink():
            return f"[Link to resource {item.uri}: {item.description or item.title or item.name}]"
    resource = item.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[Resource {resource.uri}]\n{resource.text}"
    return _decode_blob(resource.blob, resource.mime_type or "unknown type", f"resource {resource.uri}")


def _decode_blob(data: str, content_type: str, label: str) -> str | Block:
    """The call has run, so content that the API would reject is replaced by a note and the other parts are sent."""
    header = Message()
    header["Content-Type"] = content_type
    media_type, charset = content_type.partition(";")[0].strip().lower(), header.get_content_charset()
    try:
        content = base64.b64decode(data)
        if media_type.startswith("image/"):
            return Image(content)
        if media_type == "application/pdf":
            return Document(content, title=label)
        if charset or _TEXT_MEDIA_TYPE_PATTERN.fullmatch(media_type):
            return _decode_text(content, charset)
        reason = "The model cannot read this type."
    except ToolError as error:
        reason = str(error)
    except ValueError:
        reason = "It is not valid base64."
    return f"[Left out: {label} ({content_type}). {reason}]"


def _decode_text(content: bytes, charset: str | None) -> str:
    """Decode with the declared `charset`. If that loses characters, the text says so."""
    encoding = charset or detect_encoding(content)
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError:
        note, text = f"is not valid {charset or 'Unicode'}", content.decode(encoding, "replace")
    except LookupError, ValueError:
        note, text = f"has the unknown charset {charset!r} and was read as UTF-8", content.decode(errors="replace")
    return f"[This text {note}. Undecodable bytes appear as U+FFFD.]\n{text}"
