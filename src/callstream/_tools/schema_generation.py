"""Generate the JSON Schema of a Python type so that it describes exactly what Pydantic reads."""

import enum
import typing
from annotationlib import Format
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from .._json import Json, check_bounds, to_json_value
from .._schema.normalization import SchemaError, get_declared_types, iter_children, list_subschemas, resolve_pointer
from .annotations import find_description
from .core_schemas import find_field_names
from .defaults import ConstantFactory

ENUM_MEMBERS_KEY = "callstream-enum-members"
_CUSTOM_INIT_KEY = "callstream-custom-init"
_FORMAT_BOUNDS = {
    "ge": "formatMinimum",
    "gt": "formatExclusiveMinimum",
    "le": "formatMaximum",
    "lt": "formatExclusiveMaximum",
}


def generate_schema(core_schema: Any) -> tuple[Json, list[list[Any]]]:
    """Return the schema, and the values of each `Literal` of enum members. Its node holds the index of its values."""
    generator = _SchemaGenerator()
    schema = generator.generate(core_schema)
    _check_custom_inits(schema)
    for node in list_subschemas(schema):
        if "properties" in node:  # Pydantic would ignore a misspelled key, and silently apply the default.
            node.setdefault("additionalProperties", False)
        try:
            check_bounds(node.get("default"))
        except ValueError:
            del node["default"]  # JSON cannot represent it, as with infinity.
    return to_json_value(schema), generator.literals


def _check_custom_inits(root: Json) -> None:
    """`extra="forbid"` does not apply inside a custom `__init__`, so a union there could drop keys."""

    def find_reachable_nodes(start: Json) -> dict[int, Json]:
        found: dict[int, Json] = {}
        pending = [start]
        for node in pending:
            if id(node) not in found:
                found[id(node)] = node
                pending += [*iter_children(node), *([resolve_pointer(root, node["$ref"])] if "$ref" in node else [])]
        return found

    def is_container(option: Json) -> bool:
        return not {"object", "array"}.isdisjoint(
            get_declared_types(resolve_pointer(root, option["$ref"]) if "$ref" in option else option)
        )

    for model in [node for node in list_subschemas(root) if node.pop(_CUSTOM_INIT_KEY, False)]:
        for union in [node for node in list_subschemas(root) if sum(map(is_container, node.get("anyOf", ()))) > 1]:
            if id(model) in find_reachable_nodes({"anyOf": union["anyOf"]}) or id(union) in find_reachable_nodes(model):
                raise SchemaError(
                    f"{model.get('title')} has its own __init__, with which a union of objects can lose keys. "
                    "Give the union a discriminator, or use model_post_init"
                )


class _SchemaGenerator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        self.literals: list[list[Any]] = []

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title that only repeats the field's name costs tokens and adds no information.

    def get_default_value(self, schema: Any) -> Any:
        factory = schema.get("default_factory")
        return factory.value if isinstance(factory, ConstantFactory) else super().get_default_value(schema)

    def field_is_present(self, field: Any) -> bool:
        alias = field.get("validation_alias", "")
        paths = alias if isinstance(alias, list) and isinstance(alias[0], list) else [alias]
        by_name = self._config.validate_by_name or self._config.populate_by_name
        if isinstance(alias, list) and not by_name and not any(len(path) == 1 and path is not alias for path in paths):
            raise SchemaError(
                "JSON Schema cannot represent an AliasPath. Use a str alias, or set validate_by_name=True"
            )
        return field.get("init") is not False

    def model_schema(self, schema: Any) -> Json:
        result = super().model_schema(schema)
        fields = schema["cls"].model_fields
        hints = {name: field.rebuild_annotation() for name, field in fields.items()}
        self._describe_properties(result, schema, hints)
        return result | ({_CUSTOM_INIT_KEY: True} if schema.get("custom_init") else {})

    def dataclass_schema(self, schema: Any) -> Json:
        return self._describe_properties(super().dataclass_schema(schema), schema, _get_field_hints(schema["cls"]))

    def typed_dict_schema(self, schema: Any) -> Json:
        return self._describe_properties(super().typed_dict_schema(schema), schema, _get_field_hints(schema.get("cls")))

    def _describe_properties(self, result: Json, schema: Any, hints: Json) -> Json:
        """Use a string in `Annotated` as the description of a field that has none. Pydantic ignores it."""
        for key, name in find_field_names(schema).items():
            node = result.get("properties", {}).get(key)
            if node is not None and (description := find_description(hints.get(name))):
                node.setdefault("description", description)
        return result

    def generator_schema(self, schema: Any) -> Json:
        raise SchemaError("the items of an Iterable are not checked until the handler is running. Use a list")

    def is_subclass_schema(self, schema: Any) -> Json:
        raise SchemaError("JSON has no classes. Use a Literal of their names")

    def enum_schema(self, schema: Any) -> Json:
        if any(to_json_value(member.value) != member.value for member in schema["members"]):
            raise SchemaError(f"the values of {schema['cls'].__name__} are not JSON. Use strings or numbers")
        return super().enum_schema(schema)

    def literal_schema(self, schema: Any) -> Json:
        result = super().literal_schema(schema)
        if any(isinstance(value, enum.Enum) and value != value.value for value in schema["expected"]):
            result[ENUM_MEMBERS_KEY] = len(self.literals)
            self.literals.append(schema["expected"])
        return result

    def dict_schema(self, schema: Any) -> Json:
        kind = {"int": "integer", "bool": "boolean"}.get(schema.get("keys_schema", {}).get("type"))
        return super().dict_schema(schema) | ({"propertyNames": {"format": kind}} if kind else {})

    def decimal_schema(self, schema: Any) -> Json:
        """A string only, because the JSON parser rounds a number to a float."""
        return {"type": "string", "format": "decimal"} | _get_format_bounds(schema)

    def date_schema(self, schema: Any) -> Json:
        return super().date_schema(schema) | _get_format_bounds(schema)

    def time_schema(self, schema: Any) -> Json:
        return super().time_schema(schema) | _get_format_bounds(schema)

    def datetime_schema(self, schema: Any) -> Json:
        # "date-time" requires a UTC offset, so in strict mode the model could never write a naive value.
        naive_format = {"format": "date-time-local"} if schema.get("tz_constraint") == "naive" else {}
        return super().datetime_schema(schema) | naive_format | _get_format_bounds(schema)

    def timedelta_schema(self, schema: Any) -> Json:
        return super().timedelta_schema(schema) | _get_format_bounds(schema)


def _get_format_bounds(schema: Json) -> Json:
    """JSON Schema bounds only numbers. These keywords are the conventional extension."""
    return {keyword: to_json_value(schema[key]) for key, keyword in _FORMAT_BOUNDS.items() if key in schema}


def _get_field_hints(cls: Any) -> Json:
    try:
        return typing.get_type_hints(cls, include_extras=True, format=Format.FORWARDREF)
    except NameError, TypeError:  # Pydantic resolved them in a namespace that is not available here.
        return {}
