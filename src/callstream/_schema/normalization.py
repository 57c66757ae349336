"""Traverse a JSON Schema, and rewrite one into the form that the API accepts."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

from .._json import Json, copy_json, dump_json

COMBINATORS = ("anyOf", "oneOf", "allOf")
ANNOTATIONS = ("description", "title", "default")
_MAPPING_KEYWORDS = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)
_SUBSCHEMA_KEYWORDS = frozenset(
    {*COMBINATORS, "prefixItems", "items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then"}
    | {"else", "additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"}
)
_VALID_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}


class SchemaError(Exception):
    """A schema cannot be used. The message is a clause: the caller adds the name of the schema's owner."""


def iter_children(schema: Json) -> Iterator[Json]:
    """Yield the direct subschemas. Data, such as a `default` that looks like a schema, is skipped."""
    for keyword, value in schema.items():
        if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            yield from (child for child in value.values() if isinstance(child, dict))
        elif keyword in _SUBSCHEMA_KEYWORDS:
            yield from (child for child in (value if isinstance(value, list) else [value]) if isinstance(child, dict))


def list_subschemas(schema: Json) -> list[Json]:
    """Return `schema` and all of its subschemas, parents first."""
    nodes = [schema]
    for node in nodes:
        nodes.extend(iter_children(node))
    return nodes


def resolve_pointer(root: Json, pointer: str) -> Any:
    """Return the target of a JSON pointer, which may start with "#"."""
    target: Any = root
    for part in pointer.split("/")[1:]:
        target = target[int(part) if isinstance(target, list) else part.replace("~1", "/").replace("~0", "~")]
    return target


def get_declared_types(schema: Json) -> list[str]:
    declared = schema.get("type", [])
    return [declared] if isinstance(declared, str) else list(declared)


def get_type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value)) or ("object" if isinstance(value, dict) else "array")


def describe_constraints(schema: Json, constraints: Json) -> None:
    """Append to the description the `constraints` that `schema` no longer has as keywords."""
    if constraints:
        note = f"Must also satisfy: {dump_json(constraints)}"
        schema["description"] = f"{schema['description']}\n\n{note}" if schema.get("description") else note


def flatten_root(root: Json) -> None:
    """The API requires a plain object at the root. Merge the properties of its parts, and describe how they combine."""
    while "$ref" in root and root.keys() <= {"$ref", "$defs", "type", *ANNOTATIONS}:
        if not isinstance(target := resolve_pointer(root, root["$ref"]), dict):
            break
        del root["$ref"]
        root |= copy_json(target) | {key: root[key] for key in ANNOTATIONS if key in root}
    if "object" not in (get_declared_types(root) or ["object"]):
        raise SchemaError(f"its root has type {root['type']!r}, but the input must be an object. Wrap it in one")
    root["type"] = "object"
    combinators = {key: root[key] for key in (*COMBINATORS, "$ref") if key in root}
    if not combinators:
        return
    properties: dict[str, list[Any]] = {}
    allows_extra_keys = False

    def collect_properties(part: Any) -> set[str] | None:
        """Returns the keys that `part` requires, or None if it accepts no object."""
        nonlocal allows_extra_keys
        if not isinstance(part, dict) or "object" not in (get_declared_types(part) or ["object"]):
            return set() if part is True else None
        allows_extra_keys |= bool(part.get("additionalProperties") or part.get("patternProperties"))
        for key, schema in part.get("properties", {}).items():
            if schema not in properties.setdefault(key, []):
                properties[key].append(schema)
        key_sets = [collect_properties(member) for member in part.get("allOf", [])]
        key_sets += [collect_properties(resolve_pointer(root, part["$ref"]))] if "$ref" in part else []
        for union in ("anyOf", "oneOf"):
            if union in part:
                options = [keys for keys in map(collect_properties, part[union]) if keys is not None]
                key_sets.append(set.intersection(*options) if options else None)
        return None if None in key_sets else set(part.get("required", [])).union(*filter(None, key_sets))

    required = collect_properties(root)
    if required is None:
        raise SchemaError("its root accepts no object, but the input must be an object. Wrap it in one")
    for key in combinators:
        del root[key]
    if "$ref" in combinators:
        combinators["allOf"] = [*combinators.get("allOf", ()), {"$ref": combinators.pop("$ref")}]
    describe_constraints(root, {key: inline_references(root, members) for key, members in combinators.items()})
    root["properties"] = {key: found[0] if len(found) == 1 else {"anyOf": found} for key, found in properties.items()}
    root["required"] = sorted(required)
    if allows_extra_keys or not properties:
        root["additionalProperties"] = True


def inline_references(root: Json, members: list[Any]) -> list[Any]:
    """Replace each member that is only a `$ref` with its target."""
    return [
        resolve_pointer(root, member["$ref"]) if isinstance(member, dict) and member.keys() == {"$ref"} else member
        for member in members
    ]


def rename_invalid_keys(root: Json) -> dict[str, str]:
    """Rename the property keys that the API rejects. Returns the original key for each new key."""
    objects = [node for node in list_subschemas(root) if "properties" in node]
    used_keys = {key for node in objects for key in node["properties"]}
    new_keys: dict[str, str] = {}
    for key in sorted(used_keys):
        if not _VALID_KEY.fullmatch(key):
            letters = "".join(c for c in unicodedata.normalize("NFKD", key) if not unicodedata.combining(c))
            new_keys[key] = make_unique_name(re.sub(r"[^\w.-]+", "_", letters, flags=re.ASCII)[:60], used_keys)
            used_keys.add(new_keys[key])
    for node in objects if new_keys else ():
        for key, schema in node["properties"].items():
            if key in new_keys and isinstance(schema, dict):
                schema.setdefault("title", key)  # The original key may carry meaning that the new one lacks.
        node["properties"] = {new_keys.get(key, key): schema for key, schema in node["properties"].items()}
        if "required" in node:
            node["required"] = [new_keys.get(key, key) for key in node["required"]]
    return {new_key: key for key, new_key in new_keys.items()}


def make_unique_name(name: str, used_names: Collection[str]) -> str:
    candidate = name = name if name.strip("_") else "key"
    suffix = 2
    while candidate in used_names:
        candidate, suffix = f"{name}_{suffix}", suffix + 1
    return candidate
