"""Rewrite a schema into the subset that `strict: true` accepts, or report why that would exclude valid values.

The result offers no type or enum value that the original rejects. A constraint that the subset lacks moves into the
description, and is still validated locally.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._json import Json
from .analysis import ALL_TYPES, compute_possible_types, may_overlap
from .normalization import (
    ANNOTATIONS,
    describe_constraints,
    get_declared_types,
    get_type_name,
    inline_references,
    iter_children,
    list_subschemas,
    resolve_pointer,
)
from .validator import SchemaValidator

_SUPPORTED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"}
_FINITE_TYPES: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
_CONDITIONS = {"not", "if", "then", "else", "anyOf", "oneOf", "allOf", "dependentSchemas"}
_CONSTRAINTS = _CONDITIONS.union(
    {"properties", "required", "additionalProperties", "minProperties", "maxProperties", "propertyNames"},
    {"patternProperties", "unevaluatedProperties", "dependentRequired"},
    {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "unevaluatedItems"},
    {"contains", "minContains", "maxContains", "format", "pattern", "minLength", "maxLength"},
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "enum", "const"},
)
_DESCRIBED_KEYWORDS = _CONSTRAINTS.union(
    {"examples", "deprecated", "contentEncoding", "contentMediaType", "contentSchema"},
    {"formatMinimum", "formatMaximum", "formatExclusiveMinimum", "formatExclusiveMaximum"},
)
# Backreferences, word boundaries, Unicode classes, lookaround and inline flags, and repetitions of 100 or more.
_UNSUPPORTED_PATTERN = re.compile(r"\\[1-9bBkpPAZz]|\(\?(?!:)|\{(?:\d*,)?\d{3,}|\[[^][]*\\[wds]-[^]]")


class StrictUnsupportedError(Exception):
    """Strict mode would exclude values that the original schema accepts."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path or 'the top level'} {problem}")


@dataclass(frozen=True, slots=True)
class StrictCost:
    """The counts that the API limits across all strict schemas of a request."""

    tools: int = 0
    optional: int = 0
    unions: int = 0

    def __add__(self, other: StrictCost) -> StrictCost:
        return StrictCost(self.tools + other.tools, self.optional + other.optional, self.unions + other.unions)

    def __sub__(self, other: StrictCost) -> StrictCost:
        return StrictCost(self.tools - other.tools, self.optional - other.optional, self.unions - other.unions)

    def is_within_limits(self, limits: StrictCost) -> bool:
        return self.tools <= limits.tools and self.optional <= limits.optional and self.unions <= limits.unions


def convert_to_strict(root: Json) -> Json:
    """`root` must be draft 2020-12, with every `$ref` pointing into `$defs`."""
    rewriter = _Rewriter(root)
    strict = rewriter.rewrite_value({key: value for key, value in root.items() if key != "$defs"}, "")
    return {**strict, "$defs": rewriter.definitions} if rewriter.definitions else strict


def compute_strict_cost(strict: Json, *, tools: int = 1) -> StrictCost:
    # The API was observed not to count parameters behind a `$ref`.
    objects = [node for node in list_subschemas({**strict, "$defs": {}}) if "properties" in node]
    optional = sum(len(node["properties"]) - len(node.get("required", ())) for node in objects)
    unions = sum("anyOf" in schema for node in objects for schema in node["properties"].values())
    return StrictCost(tools, optional, unions)


class _Position(NamedTuple):
    """One position in the value, and what the enclosing unions and references require of it."""

    path: str
    allowed_types: frozenset[str] = ALL_TYPES
    declared_types: tuple[str, ...] = ()
    constraining_schema: Json | None = None
    """The outermost schema at this position that has constraints beside its union or reference."""


class _Rewriter:
    """Each method removes from `remaining` the keywords that it expresses. None means that no value is valid."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._active_refs: set[str] = set()
        self.definitions: Json = {}

    def rewrite_value(self, schema: Any, path: str) -> Json:
        if (strict := self._rewrite_schema(schema, _Position(path))) is None:
            raise StrictUnsupportedError(path, "allows no value")
        return strict

    def _rewrite_schema(self, schema: Any, position: _Position) -> Json | None:
        if not (allowed_types := position.allowed_types & compute_possible_types(self._root, schema)):
            return None
        remaining = dict(schema) if isinstance(schema, dict) else {}
        member = remaining["allOf"][0] if len(remaining.get("allOf", ())) == 1 else None
        if isinstance(member, dict) and not member.keys() & (remaining.keys() - {"type", *ANNOTATIONS}):
            del remaining["allOf"]
            return self._rewrite_schema(member | remaining, position._replace(allowed_types=allowed_types))
        constraints = remaining.keys() & (_CONSTRAINTS | {"$ref"})
        is_constraining = len(constraints) > 1 or not constraints <= {"anyOf", "$ref", "enum", "const"}
        position = _Position(
            position.path,
            allowed_types,
            tuple(get_declared_types(remaining)) or position.declared_types,
            position.constraining_schema or (schema if is_constraining else None),
        )
        annotations = {key: remaining.pop(key) for key in ANNOTATIONS if key in remaining}
        if (strict := self._rewrite_structure(remaining, position)) is None:
            return None
        described = strict.pop("description", None)
        strict |= annotations
        if described and described != strict.get("description"):
            strict["description"] = "\n\n".join(filter(None, [strict.get("description"), described]))
        for keyword in _CONDITIONS & remaining.keys():
            if _needs_undeclared_key({keyword: remaining[keyword]}, _get_declared_keys(strict)):
                raise StrictUnsupportedError(position.path, f"has properties that only its {keyword} declares")
        describe_constraints(strict, {key: value for key, value in remaining.items() if key in _DESCRIBED_KEYWORDS})
        return strict

    def _rewrite_structure(self, remaining: Json, position: _Position) -> Json | None:
        if "$ref" in remaining:
            if "properties" in remaining:
                raise StrictUnsupportedError(position.path, "adds properties to a $ref")
            return self._rewrite_reference(remaining.pop("$ref"), position)
        if "enum" in remaining or "const" in remaining:
            return self._rewrite_enum(remaining, position)
        union = next((key for key in ("anyOf", "oneOf") if key in remaining), None)
        if union and "properties" not in remaining and "items" not in remaining:
            members = remaining.pop(union)
            strict = _build_union([self._rewrite_schema(member, position) for member in members])
            if strict and union == "oneOf" and may_overlap(self._root, members):
                describe_constraints(strict, {"oneOf": inline_references(self._root, members)})
            return strict
        if not (types := position.declared_types or (("object",) if "properties" in remaining else ())):
            problem = "combines schemas with allOf" if "allOf" in remaining else "allows any value"
            raise StrictUnsupportedError(position.path, problem)
        types = tuple("integer" if name == "number" and name not in position.allowed_types else name for name in types)
        return _build_union(
            [self._rewrite_type(name, remaining, position) for name in types if name in position.allowed_types]
        )

    def _rewrite_reference(self, ref: str, position: _Position) -> Json | None:
        if ref in self._active_refs:
            raise StrictUnsupportedError(position.path, "is recursive")
        name, target = ref.rpartition("/")[2], resolve_pointer(self._root, ref)
        target_types = compute_possible_types(self._root, target)
        is_narrowed = target_types != position.allowed_types or (
            position.constraining_schema and not target_types <= {"object", "array"}
        )
        self._active_refs.add(ref)
        try:
            if is_narrowed:  # The shared definition would offer values that this position rejects.
                return self._rewrite_schema(target, position)
            if name not in self.definitions:
                self.definitions[name] = self.rewrite_value(target, position.path)
            return {"$ref": ref}
        finally:
            self._active_refs.remove(ref)

    def _rewrite_enum(self, remaining: Json, position: _Position) -> Json | None:
        """Always with one `type`: the API rejects a list beside `enum`, and without any a model may send 2 for "2"."""
        keyword = "const" if "const" in remaining else "enum"
        values = [remaining.pop("const")] if keyword == "const" else remaining.pop("enum")
        values_by_type: dict[str, list[Any]] = {}
        for value in self._filter_values(values, position):
            if (name := get_type_name(value)) in ("object", "array"):
                raise StrictUnsupportedError(position.path, "has objects or arrays among its choices")
            name = "number" if name == "integer" and "number" in position.declared_types else name
            values_by_type.setdefault(name, []).append(value)
        return _build_union(
            [
                {"type": name, keyword: group if keyword == "enum" else group[0]}
                for name, group in values_by_type.items()
            ]
        )

    def _filter_values(self, values: list[Any], position: _Position) -> list[Any]:
        values = [value for value in values if get_type_name(value) in position.allowed_types]
        if (schema := position.constraining_schema) is None:
            return values
        if any("$ref" in node for node in list_subschemas(schema)):
            schema = schema | {"$defs": self._root["$defs"]}
        return list(filter(SchemaValidator(schema).is_valid, values))

    def _rewrite_type(self, name: str, remaining: Json, position: _Position) -> Json | None:
        strict: Json = {"type": name}
        if name in _FINITE_TYPES:
            values = self._filter_values(_FINITE_TYPES[name], position)
            if values != _FINITE_TYPES[name]:
                return strict | {"enum": values} if values else None
        elif name == "object":
            strict |= self._rewrite_object(remaining, position.path)
        elif name == "array":
            strict |= self._rewrite_array(remaining, position.path)
        elif name == "string":
            if remaining.get("format") in _SUPPORTED_FORMATS:
                strict["format"] = remaining.pop("format")
            if "pattern" in remaining and not _UNSUPPORTED_PATTERN.search(remaining["pattern"]):
                strict["pattern"] = remaining.pop("pattern")
        return strict

    def _rewrite_object(self, remaining: Json, path: str) -> Json:
        declared, extra = remaining.pop("properties", None), remaining.pop("additionalProperties", None)
        # At the root, `"properties": {}` conventionally means that there are no arguments.
        has_fixed_keys = bool(declared) or extra is False or (declared is not None and not path)
        required = list(dict.fromkeys(remaining.pop("required", [])))
        has_extra_keys = (
            extra not in (None, False) or remaining.get("patternProperties") or remaining.get("unevaluatedProperties")
        )
        if not has_fixed_keys or has_extra_keys or not set(required) <= set(declared or ()):
            raise StrictUnsupportedError(path, "allows arbitrary keys")
        remaining.pop("patternProperties", None)
        remaining.pop("unevaluatedProperties", None)
        prefix = f"{path}." if path else ""
        properties = {key: self.rewrite_value(schema, prefix + key) for key, schema in (declared or {}).items()}
        return {"properties": properties, "required": required, "additionalProperties": False}

    def _rewrite_array(self, remaining: Json, path: str) -> Json:
        members = list(remaining.get("prefixItems", []))  # Stays in `remaining`, so the description gives the order.
        items = remaining.get("items", True) if members else remaining.pop("items", True)
        has_fixed_length = items is False or remaining.get("maxItems", len(members) + 1) <= len(members)
        members += [] if has_fixed_length and members else [items]
        strict: Json = {"items": _build_union([self.rewrite_value(member, f"{path}[]") for member in members])}
        if remaining.get("minItems"):
            strict["minItems"] = 1
        if remaining.get("minItems") in (0, 1):
            del remaining["minItems"]
        return strict


def _get_declared_keys(strict: Json) -> set[str]:
    return {key for member in strict.get("anyOf", [strict]) for key in member.get("properties", ())}


def _needs_undeclared_key(schema: Json, declared_keys: set[str]) -> bool:
    """Whether a condition needs a key that the closed object would reject."""
    if "$ref" in schema or not {*schema.get("properties", ()), *schema.get("required", ())} <= declared_keys:
        return True
    conditions = {key: value for key, value in schema.items() if key in _CONDITIONS - {"not"}}
    return any(_needs_undeclared_key(child, declared_keys) for child in iter_children(conditions))


def _build_union(members: list[Json | None]) -> Json | None:
    options: list[Json] = []
    for member in filter(None, members):
        options += [
            item for item in (member["anyOf"] if member.keys() == {"anyOf"} else [member]) if item not in options
        ]
    return {"anyOf": options} if len(options) > 1 else next(iter(options), None)
