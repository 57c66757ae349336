"""The tool definitions and strict schemas that the real API rejects."""

import re
from collections.abc import Iterator
from typing import Any

from .._json import Json

_KEYWORDS = {"type", "enum", "const", "anyOf", "allOf", "$ref", "$defs", "definitions", "default", "required", "title"}
_KEYWORDS |= {"description", "minItems", "pattern", "format", "properties", "additionalProperties", "items", "$schema"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"}
_UNSUPPORTED_PATTERN = re.compile(r"(?<!\\)\\[1-9bB]|\(\?<?[=!]|\d{4}\}")
_EXTENDED_LIMIT_MODELS = re.compile(r"^claude-(opus|sonnet)-5-6")


def check_schemas(request: Json) -> Iterator[str]:
    tools: list[Json] = request.get("tools", [])
    names = [tool["name"] for tool in tools if "name" in tool]
    if len(set(names)) < len(names):
        yield "tools: Tool names must be unique."
    if tools and all(tool.get("defer_loading") for tool in tools):
        yield "At least one tool must have defer_loading=false. All tools cannot be deferred."
    strict = {}
    for index, tool in enumerate(tools):
        if tool.get("type") in (None, "custom"):
            yield from (f"tools.{index}.custom.{error}" for error in _check_tool(tool))
            if tool.get("strict"):
                strict[f"tools.{index}.custom"] = tool["input_schema"]
    strict_tool_count = len(strict)
    if format := (request.get("output_config") or {}).get("format"):
        strict["output_config.format.schema"] = format["schema"]
    for path, schema in strict.items():
        yield from (f"{path}: {error}" for error in _check_strict_schema(schema, schema, ()))
    yield from _check_strict_limits(
        strict_tool_count, list(strict.values()), bool(_EXTENDED_LIMIT_MODELS.match(request.get("model", "")))
    )


def _check_tool(tool: Json) -> Iterator[str]:
    schema = tool.get("input_schema")
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool["name"]):
        yield "name: String should match pattern '^[a-zA-Z0-9_-]{1,128}$'"
    if not isinstance(schema, dict):
        yield "input_schema: Input does not match the expected shape."
        return
    if schema.get("type") != "object":
        yield "input_schema.type: " + ("Input should be 'object'" if "type" in schema else "Field required")
    if schema.keys() & {"oneOf", "allOf", "anyOf"}:
        yield "input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level"
    if not all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key) for key, _, _ in _iter_parameters(schema)):
        yield "input_schema.properties: Property keys should match pattern '^[a-zA-Z0-9_.-]{1,64}$'"
    if tool.get("strict") and set(tool.get("allowed_callers", ())) - {"direct"}:
        yield "strict: Tools that code execution can call cannot be strict."


def _check_strict_schema(schema: Any, root: Json, ref_stack: tuple[str, ...]) -> Iterator[str]:
    if not isinstance(schema, dict) or not schema.keys() & {"type", "enum", "const", "anyOf", "allOf", "$ref"}:
        yield "Invalid schema: every schema needs a type"
        return
    schema_type = schema.get("type")
    if unsupported := schema.keys() - _KEYWORDS:
        yield f"For '{schema_type}' type, properties {', '.join(sorted(unsupported))} are not supported"
    if (
        "object" in (schema_type if isinstance(schema_type, list) else [schema_type])
        and schema.get("additionalProperties") is not False
    ):
        yield "For 'object' type, 'additionalProperties' must be explicitly set to false"
    if "anyOf" in schema and schema.keys() & {"type", "properties"}:
        yield "For 'anyOf', 'type' and 'properties' are not supported"
    if "enum" in schema and isinstance(schema_type, list):
        yield "Invalid schema: Enum value does not match declared type"
    if any(isinstance(value, dict | list) for value in [*schema.get("enum", ()), schema.get("const")]):
        yield "Invalid schema: Enum values must be primitive"
    if schema.get("minItems", 0) > 1:
        yield "For 'array' type, 'minItems' values other than 0 or 1 are not supported"
    if schema.get("format", "uuid") not in _FORMATS:
        yield f"For 'string' type, format '{schema['format']}' is not supported"
    if _UNSUPPORTED_PATTERN.search(schema.get("pattern", "")):
        yield "Invalid schema: Unsupported regex feature in pattern"
    members = schema.get("allOf", [])
    if len(members) > 1 and any(member.keys() & {"$ref", "anyOf", "allOf"} for member in members):
        yield "Invalid schema: allOf with several members cannot hold $ref, anyOf or allOf"
    if ref := schema.get("$ref"):
        section, _, name = ref.removeprefix("#/").partition("/")
        if ref in ref_stack:
            yield f"Invalid schema: Circular reference detected in schema definitions: {name} -> {name}."
        elif name in root.get(section, ()) and section in ("$defs", "definitions"):
            yield from _check_strict_schema(root[section][name], root, (*ref_stack, ref))
        elif ref != "#":
            yield f"Invalid schema: Reference {ref} is not a local definition"
    for child in _list_subschemas(schema):
        yield from _check_strict_schema(child, root, ref_stack)


def _list_subschemas(schema: Json) -> list[Any]:
    items = [schema["items"]] if "items" in schema else []
    return [*(schema.get("properties") or {}).values(), *items, *schema.get("anyOf", ()), *schema.get("allOf", ())]


def _iter_parameters(schema: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield each property's key, its schema, and whether it is required. A `$ref` is not followed."""
    if isinstance(schema, dict):
        for key, child in (schema.get("properties") or {}).items():
            yield key, child, key in (schema.get("required") or ())
        for child in _list_subschemas(schema):
            yield from _iter_parameters(child)


def _check_strict_limits(tool_count: int, schemas: list[Json], has_extended_limits: bool) -> Iterator[str]:
    if tool_count > (max_tools := 256 if has_extended_limits else 20):
        yield f"Too many strict tools ({tool_count}). The maximum number of strict tools supported is {max_tools}."
    parameters = (
        [] if has_extended_limits else [parameter for schema in schemas for parameter in _iter_parameters(schema)]
    )
    if (optional := sum(not required for _, _, required in parameters)) > 24:
        yield f"Schemas contains too many optional parameters ({optional}), which would slow compilation (limit: 24)."
    if (unions := sum("anyOf" in child or isinstance(child.get("type"), list) for _, child, _ in parameters)) > 16:
        yield f"Schemas contains too many parameters with union types ({unions}) (limit: 16 parameters with unions)."
