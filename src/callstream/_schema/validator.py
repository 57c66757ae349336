"""Validation against a draft 2020-12 schema, by `jsonschema_rs`."""

import re
from functools import cached_property
from typing import Any

lazy import jsonschema_rs

from .._json import Json, copy_json, dump_json, truncate_text
from .normalization import SchemaError, list_subschemas, make_unique_name
from .patterns import compile_pattern, escape_literals

type Path = tuple[str | int, ...]
type Problem = tuple[Path, str]

_FAILURE_KEYWORD = "callstream-failure"
_TIME = r"([01]\d|2[0-3]):[0-5]\d(:([0-5]\d|60)(\.\d+)?)?([Zz]|[+-]\d\d:?\d\d)?"
_URI = r"[a-zA-Z][a-zA-Z0-9+.-]*:.*"
# The RFCs exclude values that servers accept and users need: a local time, a non-ASCII URL, "PT1.5S", "_dmarc.a.com".
_FORMAT_PATTERNS = {
    "date-time": rf"\d{{4}}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])[Tt ]{_TIME}",
    "time": _TIME,
    "duration": r"-?P(?=.)(\d+Y)?(\d+M)?(\d+W)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?",
    "email": r"[^@]+@.+",
    "hostname": r"(?u:[\w.-]+)",
    "uri": _URI,
    "iri": _URI,
    "uri-reference": ".*",
    "iri-reference": ".*",
    "regex": "(?s:.*)",  # Only the tool knows which regex dialect it takes.
}
_FORMAT_OVERRIDES: dict[str, Any] = {
    name: lambda text, pattern=pattern: re.fullmatch(pattern, text, re.ASCII) is not None
    for name, pattern in _FORMAT_PATTERNS.items()
}
_FORMAT_EXAMPLES = {"date-time": "2030-01-31T09:00:00Z", "time": "09:00:00Z", "duration": "P1DT2H"}
_SELF_DESCRIBING_ERRORS = {"required", "additionalProperties", "unevaluatedProperties", "unevaluatedItems"}
_SELF_DESCRIBING_ERRORS |= {"propertyNames", "contains"}


class SchemaValidator:
    def __init__(self, schema: Json) -> None:
        """Every `$ref` must point into `$defs`. Raises `SchemaError` if `schema` is invalid."""
        self._schema = schema = copy_json(schema)
        self.has_backtracking_pattern = self._has_backtracking_keys = False
        for node in list_subschemas(schema):
            if isinstance(pattern := node.get("pattern"), str):
                self.has_backtracking_pattern |= compile_pattern(pattern).backtracks
                node["pattern"] = escape_literals(pattern)
            if isinstance(patterns := node.get("patternProperties"), dict):
                self._has_backtracking_keys |= any(compile_pattern(key).backtracks for key in patterns)
                node["patternProperties"] = {escape_literals(key): child for key, child in patterns.items()}
        self.has_backtracking_pattern |= self._has_backtracking_keys
        self._validator = self._compile_schema(schema, None)

    def is_valid(self, value: Any) -> bool:
        validator = self._compile_schema(self._schema, value) if self._has_backtracking_keys else self._validator
        return validator.is_valid(value)

    def find_problem(self, value: Any) -> Problem | None:
        """Return the first problem. Listing all of them takes exponential time in a recursive schema."""
        if self.is_valid(value):
            return None
        try:
            if self._has_backtracking_keys:
                self._compile_schema(_wrap_unions(self._schema), value).validate(value)
            else:
                self._reporting_validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return tuple(error.instance_path), _format_error(error)
        return (), "must satisfy the schema"

    @cached_property
    def _reporting_validator(self) -> jsonschema_rs.Validator:
        return self._compile_schema(_wrap_unions(self._schema), None)

    def _compile_schema(self, schema: Json, value: Any) -> jsonschema_rs.Validator:
        keywords: dict[str, Any] = {_FAILURE_KEYWORD: _FailureKeyword}
        if self.has_backtracking_pattern:
            keywords["pattern"] = _PatternKeyword
        try:
            return jsonschema_rs.Draft202012Validator(
                _expand_key_patterns(schema, value) if self._has_backtracking_keys else schema,
                validate_formats=True,
                formats=_FORMAT_OVERRIDES,
                keywords=keywords,
                pattern_options=jsonschema_rs.RegexOptions(),
                mask="value",
                offline=True,
            )
        except jsonschema_rs.ValidationError as error:
            location = "/".join(map(str, error.instance_path)) or "the root"
            raise SchemaError(f"its schema is not valid at {location}: {truncate_text(error.message, 200)}") from None
        except ValueError as error:
            raise SchemaError(f"its schema is not valid: {truncate_text(str(error), 200)}") from None


def _wrap_unions(schema: Json) -> Json:
    """A union's error holds the errors of every option, recursively. Under `if`, only its result is computed."""
    wrapped: Json = copy_json(schema)
    for node in list_subschemas(wrapped):
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                options = node.pop(keyword)
                failure = {_FAILURE_KEYWORD: _format_constraint(keyword, options)}
                node.setdefault("allOf", []).append({"if": {keyword: options}, "else": failure})
    return wrapped


def _expand_key_patterns(schema: Json, value: Any) -> Json:
    """Replace each backtracking `patternProperties` entry with `properties` for the keys of `value` that it matches.

    A custom keyword cannot do the matching, because `additionalProperties` depends on the built-in one.
    """
    keys: set[str] = set()
    for item in (items := [value]):
        if isinstance(item, dict):
            keys.update(item)
            items += item.values()
        elif isinstance(item, list):
            items += item
    expanded_schema: Json = copy_json(schema)
    for node in list_subschemas(expanded_schema):
        patterns = node.get("patternProperties")
        for source in list(patterns) if isinstance(patterns, dict) else ():
            if (pattern := compile_pattern(source)).backtracks:
                definitions = expanded_schema.setdefault("$defs", {})
                definitions[name := make_unique_name("pattern", definitions)] = node["patternProperties"].pop(source)
                for key in filter(pattern.matches, keys):
                    properties = node.setdefault("properties", {})
                    properties[key] = {"$ref": f"#/$defs/{name}", "allOf": [properties.get(key, True)]}
    return expanded_schema


class _PatternKeyword:
    def __init__(self, parent_schema: Json, pattern: str, schema_path: Any) -> None:
        self._pattern = pattern
        self._matches = compile_pattern(pattern).matches

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not self._matches(instance):
            raise ValueError(_format_constraint("pattern", self._pattern))


class _FailureKeyword:
    def __init__(self, parent_schema: Json, message: str, schema_path: Any) -> None:
        self._message = message

    def validate(self, instance: Any) -> None:
        raise ValueError(self._message)


def _format_constraint(keyword: str, expected: Any) -> str:
    return f"must satisfy {keyword}: {truncate_text(dump_json(expected), 200)}"


def _format_error(error: Any) -> str:
    keyword, expected = error.kind.name, error.kind.value
    if keyword in _SELF_DESCRIBING_ERRORS or isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Custom):
        return truncate_text(error.message, 250)
    if keyword == "falseSchema":
        return "is not allowed"
    message = _format_constraint(keyword, True if keyword == "uniqueItems" else expected)
    if keyword == "format" and expected in _FORMAT_EXAMPLES:
        return f"{message}, for example {_FORMAT_EXAMPLES[expected]}"
    return message
