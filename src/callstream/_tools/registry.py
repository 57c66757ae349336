"""The validated set of an agent's tools."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._errors import ToolDefinitionError
from .._json import Json, to_json_value
from . import sdk
from .tool import Tool, tool

AnyTool = Tool[..., Any]

_WAIT_TOOL: Json = {"type": "wait_20261101", "name": "wait", "max_wait_seconds": 600}


class ToolRegistry:
    """Immutable after construction. `StrictPolicy` derives the definitions that a request sends."""

    def __init__(self, tools: Iterable[Any]) -> None:
        declarations = [_normalize_tool(item) for item in tools]
        self.tools = {item.name: item for item in declarations if isinstance(item, Tool)}
        api_tools = [item for item in declarations if isinstance(item, dict)]
        wait_tool = next((item for item in api_tools if item["type"] == _WAIT_TOOL["type"]), None)
        if wait_tool is None and any(item.options.get("background") for item in self.tools.values()):
            if "wait" in self.tools:
                raise ToolDefinitionError("Background tools need the name 'wait' for the API's own tool. Rename yours.")
            declarations.append(wait_tool := _WAIT_TOOL)
        _check_unique_names(declarations)
        _check_deferred_tools(declarations)
        self.declarations: Sequence[AnyTool | Json] = declarations
        """In request order. A dict is the definition of a tool that has no handler."""
        self.max_wait_seconds: float | None = (_WAIT_TOOL | wait_tool)["max_wait_seconds"] if wait_tool else None
        """None unless the API's wait tool is declared."""
        self.inputs = {name: item.input_schema for name, item in self.tools.items()}
        self.has_read_only_tool = any(item.read_only for item in self.tools.values())
        self.has_server_tools = any(item is not wait_tool for item in api_tools)


def _normalize_tool(item: Any) -> AnyTool | Json:
    if isinstance(item, Mapping):
        if item.get("type") in (None, "custom"):
            raise ToolDefinitionError(
                f"Tool {item.get('name')!r} is a dict with no handler. Dicts are for server tools; "
                "use Tool.from_schema(name, description, input_schema, handler)."
            )
        definition: Json = to_json_value(item)
        if reason := sdk.get_unsupported_reason(definition):
            raise ToolDefinitionError(f"Tool {definition['type']!r} cannot be used: {reason}.")
        return definition
    normalized: AnyTool = item if isinstance(item, Tool) else tool(item)
    if normalized.needs_instance:
        raise ToolDefinitionError(
            f"Tool {normalized.name!r} is a method. Take it from an instance, not from the class."
        )
    return normalized


def _check_unique_names(declarations: Sequence[AnyTool | Json]) -> None:
    counts = Counter(item.name if isinstance(item, Tool) else item.get("name") for item in declarations)
    for name, count in counts.items():
        if name and count > 1:
            raise ToolDefinitionError(f"Two tools are named {name!r}. Rename one with tool(function, name=...).")


def _check_deferred_tools(declarations: Sequence[AnyTool | Json]) -> None:
    definitions = [item.definition(strict=False) if isinstance(item, Tool) else item for item in declarations]
    deferred = [definition for definition in definitions if definition.get("defer_loading")]
    if deferred and len(deferred) == len(definitions):
        raise ToolDefinitionError("Every tool sets defer_loading. Add a tool search tool, or load one from the start.")
    for definition in deferred:
        if definition.get("cache_control"):
            name = definition.get("name")
            raise ToolDefinitionError(f"Tool {name!r} sets both defer_loading and cache_control. Remove one of them.")
