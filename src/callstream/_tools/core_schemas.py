"""Rewrite the core schema of a Pydantic type without changing the user's classes."""

from collections.abc import Callable
from typing import Any

import pydantic_core

from .._json import Json

# Every key of a core schema whose value contains validation schemas.
_CHILD_KEYS = frozenset(
    {"schema", "definitions", "choices", "steps", "fields", "items_schema", "keys_schema", "values_schema"}
    | {"extras_schema", "extras_keys_schema", "lax_schema", "strict_schema", "json_schema", "python_schema"}
    | {"arguments_schema", "var_args_schema", "var_kwargs_schema"}
)


def map_core_schema(schema: Any, transform: Callable[[Json, str], Any], label: str = "") -> Any:
    """Return a copy with `transform(node, label)` applied bottom-up. `label` is the enclosing "Class.field"."""
    if isinstance(schema, list | tuple):
        return type(schema)(map_core_schema(item, transform, label) for item in schema)
    if not isinstance(schema, dict):
        return schema
    if "cls" in schema:
        label = schema["cls"].__name__
    elif "name" in schema:
        label = f"{label}.{schema['name']}"
    node = dict(schema)
    for key in _CHILD_KEYS & node.keys():
        if key in ("fields", "choices") and isinstance(node[key], dict):
            node[key] = {name: map_core_schema(item, transform, f"{label}.{name}") for name, item in node[key].items()}
        else:
            node[key] = map_core_schema(node[key], transform, label)
    return transform(node, label) if "type" in node else node


def list_core_nodes(schema: Any) -> list[Json]:
    nodes: list[Json] = []

    def collect_node(node: Json, label: str) -> Json:
        nodes.append(node)
        return node

    map_core_schema(schema, collect_node)
    return nodes


def find_field_names(schema: Any) -> dict[str, str]:
    """Return the field name for each JSON key of a model, dataclass or TypedDict."""
    definitions = {node["ref"]: node for node in schema.get("definitions", ())}
    while "schema" in schema or schema.get("schema_ref") in definitions:
        schema = schema.get("schema") or definitions[schema["schema_ref"]]
    fields = schema.get("fields", {})
    names = {}
    for name, field in fields.items() if isinstance(fields, dict) else ((field["name"], field) for field in fields):
        alias = field.get("validation_alias", name)
        if isinstance(alias, list):  # For AliasChoices, the JSON Schema shows the first choice that is a plain key.
            alias = next((path[0] for path in alias if isinstance(path, list) and len(path) == 1), name)
        names[alias] = name
    return names


def build_validator(schema: Any) -> pydantic_core.SchemaValidator:
    # By default pydantic-core reuses each model class's own validator, and would ignore the rewritten schema.
    return pydantic_core.SchemaValidator(schema, _use_prebuilt=False)
