"""Run Pydantic on coerced input, with JavaScript's pattern semantics and without exponential time in unions."""

import re
from contextvars import ContextVar
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, NamedTuple

import pydantic_core
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError, PydanticKnownError, core_schema

from .._json import Json
from .._schema.coercion import CoercionResult
from .._schema.normalization import SchemaError
from .._schema.patterns import Pattern, compile_pattern
from .core_schemas import build_validator, list_core_nodes, map_core_schema
from .defaults import ConstantFactory

_UNKNOWN_KEY_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")
_PATTERN_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
_MAX_ERRORS_PER_DEFINITION = 3


class _Memo(NamedTuple):
    options: Json
    results: dict[tuple[str, int], tuple[Any, Any, list[InitErrorDetails]]]


_active_memo: ContextVar[_Memo] = ContextVar("active_memo")


class TypedValidator:
    def __init__(self, schema: Any, *, has_enum_literals: bool, default_validator: Any = None) -> None:
        """`default_validator` is Pydantic's own for `schema`. It is reused if the schema needs no rewriting."""
        self._schema = schema
        self._nodes = list_core_nodes(schema)
        self._definitions = {node["ref"]: node for node in schema.get("definitions", ())}
        self._memoized_refs = _find_exponential_refs(self._nodes, self._definitions)
        # JSON cannot carry an enum member, nor the object identity that memoization needs.
        self._uses_python_mode = has_enum_literals or bool(self._memoized_refs)
        if default_validator is None or self._memoized_refs or any(map(_compile_node_pattern, self._nodes)):
            self._schema = map_core_schema(schema, self._rewrite_node)
            default_validator = build_validator(self._schema)
        self._validator = default_validator

    @cached_property
    def may_block(self) -> bool:
        return any(map(_may_block, self._nodes))

    def validate(self, coerced: CoercionResult) -> Any:
        """Raises `pydantic.ValidationError`."""
        if coerced.declared_value is not None:
            # When one option of a union fails, Pydantic takes another, and ignores the keys that this one lacks.
            # "forbid" prevents that, but also overrides `extra="allow"`, so it gets only the declared keys.
            result = self._run_validator(coerced.declared_value, extra="forbid")
            if coerced.declared_value == coerced.value:
                return result
        return self._run_validator(coerced.value)

    def _run_validator(self, value: Any, **options: Any) -> Any:
        if not self._uses_python_mode:  # In JSON mode, a model with `strict=True` reads dates, enums and tuples.
            return self._validator.validate_json(pydantic_core.to_json(value), **options)
        options["strict"] = False  # Safe, because the coercer has checked the JSON types.
        with _active_memo.set(_Memo(options, {})):
            return self._validator.validate_python(deepcopy(value), **options)

    def _rewrite_node(self, node: Json, label: str) -> Any:
        if node["type"] == "definition-ref" and node["schema_ref"] in self._memoized_refs:
            return core_schema.no_info_plain_validator_function(
                partial(self._validate_definition, node["schema_ref"]), ref=node.get("ref")
            )
        if pattern := _compile_node_pattern(node):
            source, ref = node.pop("pattern"), node.pop("ref", None)
            check = partial(_check_pattern, pattern, str(getattr(source, "pattern", source)))
            # As in Pydantic, the pattern applies after whitespace is stripped and before the case is converted.
            first_step = node | {"to_lower": False, "to_upper": False}
            steps: Any = [first_step, core_schema.no_info_plain_validator_function(check), node]
            return core_schema.chain_schema(steps, ref=ref)
        return node

    @cached_property
    def _definition_validators(self) -> dict[str, pydantic_core.SchemaValidator]:
        return {
            ref: build_validator(self._schema | {"schema": core_schema.definition_reference_schema(ref)})
            for ref in self._memoized_refs
        }

    def _validate_definition(self, ref: str, value: Any) -> Any:
        """Validate each container once per definition, however many options of the enclosing unions reach it."""
        options, results = _active_memo.get()
        if (key := (ref, id(value))) not in results or type(value) not in (dict, list):
            try:  # The entry holds `value` so that its id is not reused.
                results[key] = value, self._definition_validators[ref].validate_python(value, **options), []
            except pydantic_core.ValidationError as error:
                # Each option repeats the errors of its children, so their count would grow exponentially too.
                details = sorted(get_error_details(error), key=lambda detail: -len(detail["loc"]))
                results[key] = value, None, [*map(_copy_error, details[:_MAX_ERRORS_PER_DEFINITION])]
        _, result, errors = results[key]
        if errors:
            raise pydantic_core.ValidationError.from_exception_data(ref, errors)
        return result


def get_error_details(error: pydantic_core.ValidationError) -> list[ErrorDetails]:
    """The coercer has already rejected unknown keys, so such an error only comes from an unintended union option."""
    details = error.errors(include_url=False, include_input=False, include_context=False)
    return [detail for detail in details if detail["type"] not in _UNKNOWN_KEY_ERRORS] or details


def _copy_error(detail: ErrorDetails) -> InitErrorDetails:
    return {"type": PydanticCustomError(detail["type"], detail["msg"]), "loc": detail["loc"], "input": None}


def _find_exponential_refs(nodes: list[Json], definitions: Json) -> set[str]:
    """Return the recursive definitions, if a union without a discriminator has several options that reach one."""

    def find_direct_refs(schema: Any) -> set[str]:
        return {node["schema_ref"] for node in list_core_nodes(schema) if node["type"] == "definition-ref"}

    def find_reachable_refs(schema: Any) -> set[str]:
        refs = list(find_direct_refs(schema))
        for ref in refs:
            refs += direct_refs[ref].difference(refs)
        return set(refs)

    unions = [node for node in nodes if node["type"] == "union"]
    direct_refs = {ref: find_direct_refs(schema) for ref, schema in definitions.items() if unions}
    recursive_refs = {ref for ref in direct_refs if ref in find_reachable_refs(definitions[ref])}
    for union in unions if recursive_refs else ():
        if sum(not recursive_refs.isdisjoint(find_reachable_refs(choice)) for choice in union["choices"]) > 1:
            return recursive_refs
    return set()


def _compile_node_pattern(node: Json) -> Pattern | None:
    if node["type"] != "str" or (pattern := node.get("pattern")) is None:
        return None
    if isinstance(pattern, re.Pattern):
        flags = "".join(letter for letter, flag in _PATTERN_FLAGS.items() if pattern.flags & flag)
        pattern = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
    try:
        return compile_pattern(pattern)
    except SchemaError:
        return None  # Only Pydantic's linear-time engine knows this syntax, so it keeps the pattern.


def _check_pattern(pattern: Pattern, source: str, text: str) -> str:
    if not pattern.matches(text):
        raise PydanticKnownError("string_pattern_mismatch", {"pattern": source})
    return text


def _may_block(node: Json) -> bool:
    factory = node.get("default_factory", list)
    return bool(
        node["type"].startswith("function-")
        or node.get("custom_init")
        or node.get("post_init")
        or callable(node.get("discriminator"))
        or node.get("missing")
        or not (isinstance(factory, ConstantFactory) or factory in (list, dict, set))
        or ((pattern := _compile_node_pattern(node)) and pattern.backtracks)
    )
