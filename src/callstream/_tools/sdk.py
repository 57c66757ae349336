"""Tools that were written for the SDK's own runner, and the tools that Anthropic defines for clients to run."""

import base64
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_args

import pydantic
from anthropic.lib import tools as sdk
lazy from anthropic.types.beta import BetaMemoryTool20250818Command

from .._errors import ToolError
from .._json import Json, to_json_value
from .._schema.normalization import SchemaError, list_subschemas
from .function_input import FunctionSchemaInput, ResolvedArguments
from .inputs import Input, InvalidInputError, SchemaInput
from .media import Block, Document, Image, read_bytes

TOOL_TYPES = (
    sdk.BetaFunctionTool,
    sdk.BetaAsyncFunctionTool,
    sdk.BetaBuiltinFunctionTool,
    sdk.BetaAsyncBuiltinFunctionTool,
    sdk.BetaRunnableToolset,
    sdk.BetaAsyncRunnableToolset,
)

BUILTIN_LOCK_KEY = "callstream:builtin"
"""Shared by bash, the editor and memory, whose commands depend on each other. Its scope is one run, not the process."""

_BLOCK_TYPES = ("text", "image", "document", "search_result", "tool_reference")
_TOOLSET_TYPE_PATTERN = re.compile(r"(browser|computer)_toolset_\d+")
_CLIENT_TOOL_TYPE_PATTERN = re.compile(r"(bash|text_editor|memory|computer)_\d+")
_UNSUPPORTED_TOOLSET_MESSAGE = "browser and computer toolsets are not supported. Use the SDK's tool_runner for them"


def get_unsupported_reason(definition: Json) -> str | None:
    """Return the reason why a tool given as a dict is rejected: its calls would reach the client, with no handler."""
    if _TOOLSET_TYPE_PATTERN.fullmatch(str(definition["type"])):
        return _UNSUPPORTED_TOOLSET_MESSAGE
    if _CLIENT_TOOL_TYPE_PATTERN.fullmatch(str(definition["type"])):
        return (
            "your program must run its calls, and a dict has no handler. Pass the SDK's memory tool, or a subclass "
            "of anthropic.lib.tools.BetaBuiltinFunctionTool whose to_dict() returns this dict"
        )
    return None


def convert_sdk_tool(item: Any) -> tuple[Callable[[Json], Any], str, str, Input, Any]:
    """Return the handler, name, description, input and options of an instance of `TOOL_TYPES`."""
    if isinstance(item, sdk.BetaRunnableToolset | sdk.BetaAsyncRunnableToolset):
        raise SchemaError(_UNSUPPORTED_TOOLSET_MESSAGE)
    fields = to_json_value(item.to_dict())
    name = fields.get("name")
    if "input_schema" not in fields:
        input = _MemoryInput(fields) if fields.get("type") == "memory_20250818" else BuiltinInput(fields)
        return _build_handler(item), name, "", input, {"lock": BUILTIN_LOCK_KEY}
    schema, description = _forbid_unknown_keys(fields.pop("input_schema")), fields.pop("description", "")
    options = {key: value for key, value in fields.items() if key not in ("name", "type")}
    schema_input = FunctionSchemaInput(schema, item.func) if _can_call_function(item) else SchemaInput(schema)
    return _build_handler(item), name, description, schema_input, options


def _can_call_function(item: Any) -> bool:
    """Whether `item.call` does no more than validate the arguments and call `item.func`."""
    tool_type = (
        sdk.BetaAsyncFunctionTool if inspect.iscoroutinefunction(getattr(item, "func", None)) else sdk.BetaFunctionTool
    )
    return getattr(item.call, "__func__", None) is tool_type.call


class BuiltinInput(Input):
    """The input of a tool that is declared by its type, with no schema."""

    def __init__(self, definition: Json) -> None:
        super().__init__({"type": "object"}, {})
        self.definition = definition
        self.strict_unsupported_reason = "Anthropic defines its schema"


class _MemoryInput(BuiltinInput):
    """Validates memory commands, which the SDK constructs without validation."""

    def __init__(self, definition: Json) -> None:
        super().__init__(definition)
        schemas = [command.model_json_schema() for command in get_args(get_args(BetaMemoryTool20250818Command)[0])]
        self._commands = {
            schema["properties"]["command"]["const"]: SchemaInput({**schema, "additionalProperties": False})
            for schema in schemas
        }

    def validate(self, value: Any) -> Any:
        if (command := self._commands.get(str(value.get("command")))) is None:
            raise InvalidInputError([(("command",), f"must be one of {', '.join(self._commands)}")])
        return command.validate(value)


def _forbid_unknown_keys(schema: Json) -> Json:
    """Forbid unknown keys, which Pydantic ignores in nested models. A schema that composes objects is unchanged."""
    nodes = list_subschemas(schema)
    objects = [node for node in nodes if node.get("properties")]
    is_composed = any("allOf" in node for node in nodes)
    if not is_composed and not any(
        node.keys() & {"anyOf", "oneOf", "$ref", "if", "dependentSchemas"} for node in objects
    ):
        for node in objects:
            node.setdefault("additionalProperties", False)
    return schema


def _build_handler(item: Any) -> Callable[[Json], Any]:
    def call_tool(arguments: Json) -> Any:
        # Validating ResolvedArguments again would replace the values that were approved.
        return item.func(**arguments) if isinstance(arguments, ResolvedArguments) else item.call(arguments)

    def call(arguments: Json) -> Any:
        with _translate_errors():
            return _to_result(call_tool(arguments))

    async def call_async(arguments: Json) -> Any:
        with _translate_errors():
            return _to_result(await call_tool(arguments))

    return call_async if inspect.iscoroutinefunction(item.call) else call


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except sdk.ToolError as error:
        raise ToolError(str(error)) from error  # The API accepts only text in an error result.
    except ValueError as error:
        # This message means that argument validation failed, and not the function's own code.
        if isinstance(error.__cause__, pydantic.ValidationError) and re.match(
            r"Invalid arguments for function [\w-]+: ", str(error)
        ):
            raise ToolError(f"Not run. {error}") from error
        raise


def _to_result(value: Any) -> Any:
    """In the SDK's convention, unlike that of `tool`, a list of dicts with block types is a list of blocks."""
    if isinstance(value, Iterator):
        return _convert_iterator(value)
    if isinstance(value, list | tuple) and value and all(map(_is_block, value)):
        return list(map(_to_block, value))
    return value


def _convert_iterator(parts: Iterator[Any]) -> Iterator[Any]:
    """Lazy, because `parts` may be endless. From the first item that is not a block onward, all items are data."""
    has_blocks = True
    with _translate_errors():
        for part in parts:
            has_blocks = has_blocks and _is_block(part)
            yield _to_block(part) if has_blocks else part


def _is_block(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _BLOCK_TYPES


def _to_block(part: Json) -> Block:
    source = part.get("source")
    if not (isinstance(source, dict) and source.get("type") == "base64"):
        return Block(part)
    data = source["data"]  # The SDK also accepts a path or a binary file.
    content = base64.b64decode(data) if isinstance(data, str) else read_bytes(data)
    # Validate the media now: the API would reject every later request.
    return Block(part | (Image(content) if part["type"] == "image" else Document(content)).block)
