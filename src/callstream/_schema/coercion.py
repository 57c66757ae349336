"""Check a value's types and keys against a schema, and coerce enum case and quoted numbers, booleans and JSON.

Pydantic is either too lax (it drops unknown keys and reads "yes" as true) or, in strict mode, breaks `before`
validators. A JSON Schema validator cannot coerce. So this pass settles types and keys, and those do the rest.
"""

# ruff: noqa: SLF001  # The nodes of a coercer tree are instances of one class.

import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._json import Json, dump_json, parse_json, truncate_text
from .analysis import get_enum_values
from .normalization import get_declared_types, get_type_name, iter_children, list_subschemas, resolve_pointer
from .patterns import compile_pattern
from .validator import Path, Problem, SchemaValidator

DUPLICATE_KEY_MESSAGE = "is also present under its other name; send it once"

_PYTHON_TYPES: dict[str, set[type]] = {
    "string": {str},
    "integer": {int},
    "number": {int, float},
    "boolean": {bool},
    "null": {type(None)},
    "object": {dict},
    "array": {list},
}
_ALL_PYTHON_TYPES = frozenset().union(*_PYTHON_TYPES.values())
# Checked here because a schema can state them, through `json_schema_extra`, without Pydantic enforcing them.
_BOUND_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
_BOUND_KEYWORDS |= {"minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties", "multipleOf"}
_CONDITION_KEYWORDS = ("if", "then", "else", "dependentSchemas")

# These reject strings that Pydantic would misread: "20240315" as a timestamp in 1970, "01" as the key 1, and "yes"
# as the other option of `date | bool`.
_NUMBER = r"[+-]?(\d[\d_]{0,30}(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?"  # Too short to match a UUID.
_NOT_A_SCALAR = rf"(?i)(?!\s*({_NUMBER}|y(es)?|no?|on|off|t(rue)?|f(alse)?)\s*$)"
_FORMAT_PATTERNS = {
    **dict.fromkeys(["date", "date-time", "date-time-local", "time", "duration"], _NOT_A_SCALAR),
    **dict.fromkeys(["uuid", "uri", "email", "ipv4", "ipv6"], _NOT_A_SCALAR),
    "decimal": r"(?ai)[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)\Z",
    "integer": r"(0|-?[1-9][0-9]*)\Z",
    "boolean": r"(true|false)\Z",
}


@dataclass(frozen=True)
class SchemaContext:
    """What the coercers of one schema share."""

    root: Json
    original_keys: dict[str, str]
    enum_members: dict[int, list[Any]] | None
    """By node id, the enum members that the node's values stand for. None unless Pydantic generated the schema."""
    coercers_by_ref: dict[str, SchemaCoercer] = field(default_factory=dict)


class CoercionResult(NamedTuple):
    value: Any
    """After coercion, with the original keys restored. It may share containers with the input."""
    problems: list[Problem]
    declared_value: Any
    """If a union had several options for a container: `value` without the undeclared keys of open objects."""


class _Pass(NamedTuple):
    """The state of one traversal of a value."""

    coerces: bool
    cache: dict[tuple[int, int, bool], tuple[Any, Any, list[Problem]]]
    """The result of each `$ref` for each container. Without it a recursive schema costs options ** depth."""
    flags: set[str]
    """Has "union" once a union had several options for a container, and "extra" once a key was undeclared."""
    keeps_extra_keys: bool = True


class SchemaCoercer:
    """One schema, compiled for checking many values. Immutable once built, so threads can share it."""

    def __init__(self, schema: Any, context: SchemaContext, *, has_boolean_sibling: bool = False) -> None:
        def build_coercer(child: Any) -> SchemaCoercer:
            return SchemaCoercer(child, context)

        self._is_allowed = schema is not False
        schema = schema if isinstance(schema, dict) else {}
        is_typed = context.enum_members is not None
        self._type_names = get_declared_types(schema)
        self._types = frozenset().union(*(_PYTHON_TYPES[name] for name in self._type_names)) or _ALL_PYTHON_TYPES
        self._enum_values = get_enum_values(schema)
        self._enum_strings = {choice for choice in self._enum_values or () if type(choice) is str}
        self._enum_members = (context.enum_members or {}).get(id(schema))
        # A typed pattern is checked after `before` validators, unless a mismatch would then be read as a boolean.
        string_keywords = {"pattern", "format"} if not is_typed else {"pattern"} if has_boolean_sibling else set()
        bounds = {key: value for key, value in schema.items() if key in _BOUND_KEYWORDS or key in string_keywords}
        self._bounds = SchemaValidator(bounds) if bounds else None
        self._format = schema["format"] if is_typed and schema.get("format") in _FORMAT_PATTERNS else None
        self._key_format = build_coercer(schema["propertyNames"])._format if "propertyNames" in schema else None
        self._original_keys = context.original_keys
        self._required: list[str] = schema.get("required", [])
        self._required_keys = set(self._required)
        self._declares_properties = "properties" in schema
        self._properties = {key: build_coercer(child) for key, child in schema.get("properties", {}).items()}
        self._tags = [(key, child) for key, child in self._properties.items() if child._enum_values is not None]
        self._pattern_properties = [
            (compile_pattern(key), build_coercer(child)) for key, child in schema.get("patternProperties", {}).items()
        ]
        extra = schema.get("additionalProperties", True)
        self._extra = None if extra is True else build_coercer(extra)
        self._prefix_items = [build_coercer(child) for child in schema.get("prefixItems", ())]
        self._items = build_coercer(schema["items"]) if "items" in schema else None
        options = schema.get("anyOf") or schema.get("oneOf") or ()
        has_boolean = {"type": "boolean"} in options
        self._options = [SchemaCoercer(child, context, has_boolean_sibling=has_boolean) for child in options]
        self._parts = [build_coercer(child) for child in schema.get("allOf", ())]
        conditions = {key: schema[key] for key in _CONDITION_KEYWORDS if key in schema and context.original_keys}
        self._conditions = [build_coercer(child) for child in iter_children(conditions)]
        self._cached_part = None
        if ref := schema.get("$ref"):
            target = resolve_pointer(context.root, ref)
            if ref not in context.coercers_by_ref:  # Registered before it is initialized: it may refer to itself.
                context.coercers_by_ref[ref] = SchemaCoercer.__new__(SchemaCoercer)
                SchemaCoercer.__init__(context.coercers_by_ref[ref], target, context)
            self._parts.append(context.coercers_by_ref[ref])
            can_recurse = isinstance(target, dict) and any("$ref" in node for node in list_subschemas(target))
            if can_recurse:
                self._cached_part = context.coercers_by_ref[ref]
        self._is_float = is_typed and self._type_names == ["number"]
        # Values of these types need no further check. The first option of a union wins when it matches exactly.
        self._unchecked_types: frozenset[type] = self._types - {dict, list} - ({int} if self._is_float else set())
        if not self._is_allowed or self._enum_values is not None or self._bounds or self._format or self._parts:
            self._unchecked_types = frozenset()
        elif self._options:
            self._unchecked_types &= self._options[0]._unchecked_types
        # A container has one path through a plain schema, so `_matches_exactly` is linear without a cache.
        path_count = len(self._parts) + sum(option != {"type": "null"} for option in options)
        path_count += bool(self._declares_properties or self._extra or self._items)
        self._is_plain = self._is_allowed and self._enum_values is None and path_count <= 1
        if self._original_keys or self._prefix_items or self._pattern_properties or self._key_format:
            self._is_plain = False

    def coerce_value(self, value: Any) -> CoercionResult:
        """`value` is not mutated."""
        if self._matches_exactly(value):
            return CoercionResult(value, [], None)
        problems: list[Problem] = []
        flags: set[str] = set()
        coerced = declared = self._check_value(value, (), problems, _Pass(True, {}, flags))
        if flags == {"union", "extra"}:
            declared = self._check_value(value, (), [], _Pass(True, {}, flags, keeps_extra_keys=False))
        return CoercionResult(coerced, problems, declared if "union" in flags else None)

    def get_property_coercer(self, key: str, *, is_item: bool) -> SchemaCoercer:
        """Return the coercer of one property, or of its items. Raises `LookupError` if there is none."""
        if key not in self._properties:  # The root of a recursive model is a reference.
            return self._parts[0].get_property_coercer(key, is_item=is_item)
        candidates = [self._properties[key]]
        if not is_item:
            return candidates[0]
        for coercer in candidates:  # The array may be an option of a union, or behind a reference.
            candidates += coercer._options + coercer._parts
        items = [coercer._items for coercer in candidates if coercer._items is not None]
        if len(items) < 2:
            return items[0]
        union = SchemaCoercer(True, SchemaContext({}, {}, None))
        union._options, union._unchecked_types, union._is_plain = items, frozenset(), False
        return union

    def _matches_exactly(self, value: Any) -> bool:
        """A fast path that builds no paths or copies. True only if `_check_value` would accept `value` as it is."""
        if (kind := type(value)) in self._unchecked_types:
            return True
        if kind is not dict and kind is not list:
            problems: list[Problem] = []
            return self._check_value(value, (), problems, _Pass(False, {}, set())) is value and not problems
        if not self._is_plain or kind not in self._types or (self._bounds and not self._bounds.is_valid(value)):
            return False
        if kind is dict:
            if not value.keys() >= self._required_keys:
                return False
            for key, item in value.items() if self._declares_properties or self._extra else ():
                child = self._properties.get(key) if self._declares_properties else self._extra
                if child is None or not (type(item) in child._unchecked_types or child._matches_exactly(item)):
                    return False
        elif self._items and not all(map(self._items._matches_exactly, value)):
            return False
        if self._parts:
            return self._parts[0]._matches_exactly(value)
        return not self._options or any(option._matches_exactly(value) for option in self._options)

    def _check_value(self, value: Any, path: Path, problems: list[Problem], state: _Pass) -> Any:
        if not self._is_allowed:
            problems.append((path, "is not a known key" if path and isinstance(path[-1], str) else "is not allowed"))
            return value
        if type(value) not in self._types:
            value = self._convert_type(value, state.coerces)
            if type(value) not in self._types:
                problems.append((path, f"must be {' or '.join(self._type_names)}, not {get_type_name(value)}"))
                return value
        if self._enum_values is not None:
            value = self._match_enum(value, path, problems, state)
        if self._format and type(value) is str and not re.match(_FORMAT_PATTERNS[self._format], value):
            problems.append((path, f"must have the format {self._format}"))
        elif self._is_float and abs(value) > sys.float_info.max:
            problems.append((path, "is out of range"))
        elif type(value) is dict:
            value = self._check_object(value, path, problems, state)
        elif type(value) is list and (self._items or self._prefix_items):
            value = self._check_array(value, path, problems, state)
        for part in self._parts:
            check = part._check_cached if part is self._cached_part else part._check_value
            value = check(value, path, problems, state)
        if self._options:
            value = self._check_union(value, path, problems, state)
        for condition in self._conditions:  # Only to restore the keys that no other subschema declares.
            value = condition._check_value(value, path, [], _Pass(False, state.cache, set()))
        if self._bounds and (problem := self._bounds.find_problem(value)):
            problems.append((path, problem[1]))
        if self._enum_members:
            return next((member for member in self._enum_members if getattr(member, "value", member) == value), value)
        return value

    def _check_cached(self, value: Any, path: Path, problems: list[Problem], state: _Pass) -> Any:
        if type(value) not in (dict, list):
            return self._check_value(value, path, problems, state)
        if (entry := state.cache.get(key := (id(self), id(value), state.coerces))) is None:
            found: list[Problem] = []
            checked = self._check_value(value, path, found, state)
            # The entry holds `value` so that its id is not reused. Parts of an `allOf` can repeat a problem.
            entry = state.cache[key] = value, checked, found and list(dict.fromkeys(found))
        problems += entry[2]
        return entry[1]

    def _convert_type(self, value: Any, coerces: bool) -> Any:
        if type(value) is str and coerces:
            with suppress(ValueError):
                parsed = parse_json(value.lower() if value.lower() in ("true", "false") else value)
                if type(parsed) not in (str, type(None)) and type(self._convert_type(parsed, False)) in self._types:
                    value = parsed
        # In JSON Schema, 2.0 is an integer. A larger float may have been rounded by the parser.
        is_integral = type(value) is float and value.is_integer() and abs(value) < 2**53
        return int(value) if is_integral and float not in self._types else value

    def _match_enum(self, value: Any, path: Path, problems: list[Problem], state: _Pass) -> Any:
        if type(value) is str and value in self._enum_strings:
            return value
        choices = self._enum_values or []
        if any(choice == value and (type(choice) is bool) == (type(value) is bool) for choice in choices):
            return value
        if state.coerces and type(value) is str:
            matches = [choice for choice in choices if _format_choice(choice) == value.casefold()]
            if len(matches) == 1:
                return matches[0]
        problems.append((path, f"must be one of {truncate_text(dump_json(choices), 200)}"))
        return value

    def _check_object(self, value: Json, path: Path, problems: list[Problem], state: _Pass) -> Json:
        checked, is_changed = {}, False
        for key, item in value.items():
            name = key
            if coercer := self._properties.get(key):
                if key in self._original_keys:
                    is_changed = True
                    if (name := self._original_keys[key]) in value:
                        problems.append(((*path, name := key), DUPLICATE_KEY_MESSAGE))
            else:
                coercer = self._extra
                if self._pattern_properties:
                    coercer = next((child for regex, child in self._pattern_properties if regex.matches(key)), coercer)
                if self._key_format and not re.match(_FORMAT_PATTERNS[self._key_format], key):
                    problems.append(((*path, key), f"is a key that must have the format {self._key_format}"))
                if self._declares_properties and (coercer is None or coercer._is_allowed):
                    state.flags.add("extra")
                    if not state.keeps_extra_keys:
                        is_changed = True
                        continue
            if coercer and type(item) not in coercer._unchecked_types:
                item = coercer._check_value(item, (*path, key), problems, state)
                is_changed |= item is not value[key]
            checked[name] = item
        for key in self._required:
            if key not in value and self._original_keys.get(key) not in checked:
                problems.append(((*path, key), "is required"))
        return checked if is_changed else value  # An unchanged container keeps its id, and so its cache entries.

    def _check_array(self, value: list[Any], path: Path, problems: list[Problem], state: _Pass) -> list[Any]:
        checked, is_changed = [], False
        for index, item in enumerate(value):
            coercer = self._prefix_items[index] if index < len(self._prefix_items) else self._items
            if coercer and type(item) not in coercer._unchecked_types:
                item = coercer._check_value(item, (*path, index), problems, state)
                is_changed |= item is not value[index]
            checked.append(item)
        return checked if is_changed else value

    def _check_union(self, value: Any, path: Path, problems: list[Problem], state: _Pass) -> Any:
        """An exact match wins. A value is coerced only if every option that then matches gives the same result."""
        options = [option for option in self._options if option._matches_tags(value)] or self._options
        may_be_container = type(value) in (dict, list) or (type(value) is str and value.lstrip()[:1] in ("{", "["))
        if may_be_container and sum(option._accepts_containers() for option in options) > 1:
            state.flags.add("union")
        results: list[Any] = []
        failures: list[list[Problem]] = []
        for coerces in (False, True) if state.coerces else (False,):
            failures = []
            for option in options:
                found: list[Problem] = []
                checked = option._check_value(value, path, found, _Pass(coerces, *state[1:]))
                if found:
                    failures.append(found)
                elif not coerces:
                    return checked
                elif checked not in results:
                    results.append(checked)
        if len(results) == 1:
            return results[0]
        if results:
            problems.append((path, "is ambiguous; send it with its exact type and letter case"))
        elif nested_failures := [found for found in failures if found[0][0] != path]:
            problems.extend(sorted(nested_failures, key=len)[0])
        else:
            problems.append((path, "; or ".join(dict.fromkeys(found[0][1] for found in failures))))
        return value

    def _accepts_containers(self) -> bool:
        return not self._types.isdisjoint((dict, list)) and all(part._accepts_containers() for part in self._parts)

    def _matches_tags(self, value: Any) -> bool:
        """Excluding options by their literal fields makes the error describe the option that was intended."""
        if type(value) is not dict:
            return True
        mismatches: list[Problem] = []
        for key, tag in self._tags:
            if key in value:
                tag._check_value(value[key], (), mismatches, _Pass(True, {}, set()))
        return dict in self._types and not mismatches and all(part._matches_tags(value) for part in self._parts)


def _format_choice(choice: Any) -> str | None:
    """Return the case-folded string that is coerced to the enum value `choice`."""
    if type(choice) is str:
        return choice.casefold()
    return dump_json(choice) if type(choice) in (int, float, bool) else None
