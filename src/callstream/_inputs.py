"""Validate what a caller passes to a run, and copy it as plain JSON.

Input whose meaning is unclear raises here. Input that is clear but that the API would reject is kept, and
`_state.repair` corrects it in the request.
"""

import base64
import io
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any

import pydantic
import pydantic_core

from ._json import Json, replace_surrogates
from ._state.history import remove_empty_text_blocks
from ._state.records import RunSettings, RunStarted, UserMessageQueued
from ._state.repair import MESSAGE_KEYS, has_output_config

type Prompt = str | Iterable[Any] | None
"""Text, or a list of content blocks. None asks the model to continue from the history."""

MAX_NESTING_DEPTH = 128
"""The limit for one content block. It leaves room for a call's input at `_json.MAX_DEPTH`."""

type _FieldTypes = dict[str, tuple[type, ...]]
"""The JSON types that each key may have. A key that may be null may also be absent."""

_CALL_FIELDS: _FieldTypes = {"id": (str,), "name": (str,), "input": (dict,), "caller": (dict, NoneType)}
_CITABLE_FIELDS: _FieldTypes = {"citations": (dict, NoneType)}
_BLOCK_FIELDS: dict[str, _FieldTypes] = {
    "text": {"text": (str,), "citations": (list, NoneType)},
    "image": {"source": (dict,)},
    "document": {"source": (dict,), "title": (str, NoneType), "context": (str, NoneType), **_CITABLE_FIELDS},
    "search_result": {"source": (str,), "title": (str,), "content": (list,), **_CITABLE_FIELDS},
    "thinking": {"thinking": (str,), "signature": (str, NoneType)},
    "redacted_thinking": {"data": (str,)},
    "tool_use": _CALL_FIELDS,
    "server_tool_use": _CALL_FIELDS,
    "mcp_tool_use": _CALL_FIELDS,
    "tool_result": {
        "tool_use_id": (str,),
        "content": (str, list, NoneType),
        "is_error": (bool, NoneType),
        "status": (str, NoneType),
    },
    "tool_reference": {"tool_name": (str,)},
    "container_upload": {"file_id": (str,)},
    "compaction": {"content": (str, NoneType), "tool_changes": (list, NoneType)},
    "tool_addition": {"tool": (dict,)},
    "tool_removal": {"tool": (dict,)},
}
_SERVER_RESULT_FIELDS: _FieldTypes = {"tool_use_id": (str,), "caller": (dict, NoneType)}
_COMMON_FIELDS: _FieldTypes = {"cache_control": (dict, NoneType)}
_SYSTEM_MESSAGE_FIELDS: _FieldTypes = {"output_config": (dict, NoneType), "clear_at": (str, NoneType)}
_VARIANT_FIELDS: dict[str, _FieldTypes] = {
    "base64": {"data": (str,), "media_type": (str,)},
    "text": {"data": (str,)},
    "url": {"url": (str,)},
    "file": {"file_id": (str,)},
    "content": {"content": (str, list)},
    "tool_reference": {"name": (str,)},
    "tool_definition": {"definition": (dict,)},
}
"""By the `type` of a block's `source` or `tool`."""

_REQUIRED_ROLES = {
    "tool_use": "assistant",
    "tool_result": "user",
    "document": "user",
    "tool_addition": "system",
    "tool_removal": "system",
}
# Unknown keys are left out of requests. These hold meaning in other APIs' formats, which would be lost.
_FOREIGN_MESSAGE_KEYS = ("tool_calls", "function_call", "tool_call_id", "name", "refusal", "audio", "images", "parts")
_FOREIGN_RESULT_KEYS = ("output", "result", "text", "error", "isError")


def read_prompt(prompt: Prompt) -> str | list[Json] | None:
    if prompt is None:
        return None
    content = _read_content(prompt, "user", "prompt")
    if not content:
        raise ValueError("prompt is empty. Pass text or content blocks, or None to continue from the history.")
    return content


def read_steering(text: Prompt) -> UserMessageQueued:
    if (content := read_prompt(text)) is None:
        raise TypeError("send() requires text or a list of content blocks, not None.")
    return UserMessageQueued(content)


def read_run_id(run_id: str | None, name: str = "run_id") -> str:
    if run_id is None:
        return f"run_{uuid.uuid4().hex}"
    if not isinstance(run_id, str) or not run_id or not run_id.isprintable():
        raise ValueError(f"{name} must be printable text, not {run_id!r}.")
    return run_id


def read_start(prompt: Prompt, history: Iterable[Any] | None, settings: RunSettings) -> RunStarted:
    started = RunStarted(read_history(history), read_prompt(prompt), settings)
    if started.prompt is None and not started.history:
        raise ValueError("prompt is None and history is empty; at least one is required.")
    return started


def read_history(history: Iterable[Any] | None) -> list[Json]:
    """Copy messages given as dicts or SDK objects. Empty messages, which the API sends but rejects, are omitted."""
    if history is None:
        return []
    if not _is_collection(history):
        raise TypeError(f"history must be a list of messages, such as result.messages, not {type(history).__name__}.")
    messages = (_read_message(message, f"history[{index}]") for index, message in enumerate(history))
    return [message for message in messages if message["content"] or has_output_config(message)]


def _is_collection(value: Any) -> bool:
    if type(value) is list:
        return True
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | pydantic.BaseModel | io.IOBase)


def _read_message(value: Any, path: str) -> Json:
    if not isinstance(value, dict | Mapping | pydantic.BaseModel):
        raise ValueError(f"{path} is not a message: expected a dict with role and content, not {type(value).__name__}.")
    fields = dict(value)
    role = fields.get("role")
    if not isinstance(role, str) or role not in MESSAGE_KEYS:
        raise ValueError(f"{path} is not a message: role must be 'user', 'assistant' or 'system', not {role!r:.40}.")
    _reject_keys(fields, _FOREIGN_MESSAGE_KEYS, path, "Convert it to Messages API content blocks, or remove it.")
    content = fields.pop("content", None)
    if fields.get("type") == "message":  # A whole response, with its id, usage and so on.
        fields = {"role": role}
    message: Json = _copy_input(fields, path)
    if role == "system":
        _check_fields(message, _SYSTEM_MESSAGE_FIELDS, path)
    else:
        _reject_keys(message, _SYSTEM_MESSAGE_FIELDS, path, "It is valid only with the role 'system'.")
    if content is None and not has_output_config(message):
        raise ValueError(f"{path} is not a message: content is missing.")
    message["content"] = [] if content is None else _read_content(content, role, f"{path}.content")
    return message


def _read_content(content: Any, role: str, path: str) -> str | list[Json]:
    if isinstance(content, str):
        return _copy_input(content, path) if content.strip() else []
    if not _is_collection(content):
        raise TypeError(f"{path} must be text or a list of content blocks, not {type(content).__name__}.")
    blocks = []
    for index, item in enumerate(content):
        block_path = f"{path}[{index}]"
        block = _copy_input({"type": "text", "text": item} if isinstance(item, str) else item, block_path)
        _check_block(block, block_path)
        if (required_role := _REQUIRED_ROLES.get(block["type"], role)) != role:
            raise ValueError(f"{block_path} is a {block['type']} block, which requires the role {required_role!r}.")
        block.pop("parsed_output", None)
        if block["type"] == "fallback" and "from_" in block:  # `model_dump()` without `by_alias`.
            block["from"] = block.pop("from_")
        blocks.append(block)
    return remove_empty_text_blocks(blocks)


def _check_block(block: Any, path: str) -> None:
    """Check the fields that carry a block's meaning. The API validates the rest, and blocks of unknown types."""
    if type(block) is not dict or type(block.get("type")) is not str:
        raise ValueError(f"{path} is not a content block: expected a dict with a type. Pass messages as history=.")
    block_type = block["type"]
    fields = _SERVER_RESULT_FIELDS if block_type.endswith("_tool_result") else _BLOCK_FIELDS.get(block_type)
    if fields is None:
        return
    _check_fields(block, fields, path)
    _check_fields(block, _COMMON_FIELDS, path)
    for key, value in block.items():
        if key not in fields:
            continue
        if type(value) is list:
            for index, item in enumerate(value):
                _check_block(item, f"{path}.{key}[{index}]")
        elif type(value) is dict and key in ("source", "tool", "caller"):
            _check_fields(value, {"type": (str,), "tool_id": (str, NoneType)}, f"{path}.{key}")
            _check_fields(value, _VARIANT_FIELDS.get(value["type"], {}), f"{path}.{key}")
    if block_type == "tool_result":
        if block.get("status") not in (None, "running", "completed", "failed"):
            raise ValueError(f"{path}.status must be 'running', 'completed' or 'failed', not {block['status']!r:.40}.")
        _reject_keys(block, _FOREIGN_RESULT_KEYS, path, "A tool_result holds its outcome in content and is_error.")


def _check_fields(value: Json, fields: _FieldTypes, path: str) -> None:
    for key, expected_types in fields.items():
        if (actual_type := type(value.get(key))) not in expected_types:
            if key not in value:
                raise ValueError(f"{path} is missing the required key {key!r}.")
            expected = " or ".join(option.__name__ for option in expected_types if option is not NoneType)
            raise TypeError(f"{path}.{key} must be of type {expected}, not {actual_type.__name__}.")


def _reject_keys(value: Json, keys: Iterable[str], path: str, remedy: str) -> None:
    for key in keys:
        if value.get(key):
            raise ValueError(f"{path} has the unsupported key {key!r}. {remedy}")


def _copy_input(value: Any, path: str) -> Any:
    try:
        return _copy_value(value, MAX_NESTING_DEPTH)
    except (TypeError, pydantic_core.PydanticSerializationError) as error:
        raise TypeError(f"{path} cannot be converted to JSON: {error}") from error
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is invalid: {error}") from error


def _copy_value(value: Any, remaining_depth: int) -> Any:
    """Return a deep copy that has only the exact built-in JSON types."""
    if isinstance(value, str):
        return replace_surrogates(str.__str__(value))  # `str()` of an enum member can be its name.
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"JSON cannot represent the number {value}.")
        return float(value)
    if remaining_depth == 0:
        raise ValueError(f"it contains a cycle or nests deeper than {MAX_NESTING_DEPTH} levels.")
    if isinstance(value, dict | Mapping):
        return _copy_mapping(value, remaining_depth - 1)
    if isinstance(value, io.IOBase):
        raise TypeError("a file object is valid only as the data of a base64 source.")
    if isinstance(value, list | tuple | Iterator):
        return [_copy_value(item, remaining_depth - 1) for item in value]
    if isinstance(value, pydantic.BaseModel):
        value = value.model_dump(by_alias=True, exclude_unset=True, warnings=False)
    elif isinstance(block := getattr(value, "block", None), dict):  # `Image`, `Document` and the like.
        value = block
    else:
        value = pydantic_core.to_jsonable_python(value)
    return _copy_value(value, remaining_depth)


def _copy_mapping(value: Mapping[Any, Any], remaining_depth: int) -> Json:
    if isinstance(source_type := value.get("type"), str) and source_type == "base64" and "data" in value:
        value = {**value, "data": _encode_file(value["data"])}
    copy = {}
    for key, item in value.items():
        if not isinstance(key, str):
            raise TypeError(f"a key must be of type str, not {type(key).__name__}.")
        copy[_copy_value(key, remaining_depth)] = _copy_value(item, remaining_depth)
    return copy


def _encode_file(data: Any) -> Any:
    """Read a `Path` or a file object as base64, as the SDK does. A string is never treated as a path."""
    if isinstance(data, bytes):
        raise TypeError("base64 data must be a str, a Path or a binary file object, not bytes.")
    if not isinstance(data, os.PathLike) and not hasattr(data, "read"):
        return data
    content = Path(data).read_bytes() if isinstance(data, os.PathLike) else data.read()
    if not content:
        raise ValueError("the file given as base64 data is empty, or was already read to its end.")
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
