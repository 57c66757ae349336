"""Conservative answers to which values a schema accepts."""

from itertools import permutations
from typing import Any

from .._json import Json
from .normalization import get_declared_types, get_type_name, inline_references, resolve_pointer

ALL_TYPES = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})


def get_enum_values(schema: Any) -> list[Any] | None:
    if not isinstance(schema, dict):
        return None
    return [schema["const"]] if "const" in schema else schema.get("enum")


def compute_possible_types(root: Json, schema: Any) -> frozenset[str]:
    """Return a superset of the types of valid values. "number" stands for a number that is not an integer."""
    if not isinstance(schema, dict):
        return ALL_TYPES if schema else frozenset()
    types = frozenset(get_declared_types(schema)) or ALL_TYPES
    if "number" in types:
        types |= {"integer"}
    if (values := get_enum_values(schema)) is not None:
        types &= frozenset(map(get_type_name, values))
    if "$ref" in schema:
        types &= compute_possible_types(root, resolve_pointer(root, schema["$ref"]))
    for member in schema.get("allOf", ()):
        types &= compute_possible_types(root, member)
    for union in schema.keys() & {"anyOf", "oneOf"}:
        types &= frozenset().union(*(compute_possible_types(root, member) for member in schema[union]))
    if isinstance(negated := schema.get("not"), dict) and negated.keys() == {"type"}:
        types -= compute_possible_types(root, {"type": negated["type"]})
    return types


def may_overlap(root: Json, members: list[Any]) -> bool:
    """Whether a value of one `oneOf` member, without undeclared keys, may match another member too.

    Nulls, booleans and enum values are ignored: the caller can validate each of them.
    """
    schemas: list[Json] = [
        {} if item is True else item for item in inline_references(root, members) if item is not False
    ]
    typed_schemas = [(schema, compute_possible_types(root, schema) - {"null", "boolean"}) for schema in schemas]
    return any(
        (shared_types := types & other_types)
        and get_enum_values(schema) is None
        and not (shared_types == {"object"} and _excludes_object(other, schema))
        for (schema, types), (other, other_types) in permutations(typed_schemas, 2)
    )


def _excludes_object(schema: Json, other: Json) -> bool:
    """Whether `schema` rejects every object of `other` that has no undeclared key."""
    if "properties" not in other:
        return False
    if not other["properties"].keys() >= set(schema.get("required", ())):
        return True
    for key in {*schema.get("required", ()), *other.get("required", ())}:
        tags, other_tags = (get_enum_values(part.get("properties", {}).get(key)) for part in (schema, other))
        if tags and other_tags and not any(tag in other_tags for tag in tags):
            return True
    return False
