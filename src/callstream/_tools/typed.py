"""Input that Python types declare."""

from functools import cached_property
from typing import Any, Union

import pydantic
from pydantic.fields import FieldInfo

from .._json import Json, copy_json
from .._schema.coercion import CoercionResult
from .._schema.normalization import list_subschemas, rename_invalid_keys, resolve_pointer
from .._schema.strict import convert_to_strict
from .annotations import Scope, find_item_types, strip_qualifiers
from .core_schemas import find_field_names, map_core_schema
from .defaults import DefaultRecorder, active_recorder, intercept_default_factories
from .inputs import Input, ResolvedInput
from .schema_generation import ENUM_MEMBERS_KEY, generate_schema
from .snapshots import summarize_arguments
from .typed_validator import TypedValidator, get_error_details


class TypedInput(Input):
    def __init__(self, hint: Any, scope: Scope, *, keeps_title: bool = True) -> None:
        core_schema, default_validator = scope.build_core_schema(hint)
        schema, literals = generate_schema(core_schema)
        if not keeps_title:
            schema.pop("title", None)
        original_keys = rename_invalid_keys(schema)
        nodes = list_subschemas(schema)
        enum_members = {id(node): literals[node.pop(ENUM_MEMBERS_KEY)] for node in nodes if ENUM_MEMBERS_KEY in node}
        self._hint, self._scope, self._core_schema = hint, scope, core_schema
        self._default_validator = default_validator
        self._part_validators: dict[tuple[str, bool], TypedValidator] = {}
        self._discriminators = [node.pop("discriminator") for node in nodes if "discriminator" in node]
        super().__init__(schema, original_keys, enum_members)
        if default_validator is None:  # Report an invalid pattern at definition.
            self._validator = self._build_validator(core_schema, None)

    @property
    def may_block(self) -> bool:
        return self._validator.may_block

    def validate(self, value: Any) -> Any:
        return self._run_with_time_limit(lambda: self._coerce_and_validate(self._validator, value))

    def resolve(self, value: Json, generated_defaults: Json | None = None) -> ResolvedInput:
        with active_recorder.set(recorder := DefaultRecorder(generated_defaults)):
            arguments = self._run_with_time_limit(lambda: self._coerce_and_validate(self._recording_validator, value))
        normalized_input = copy_json(self._coercer.coerce_value(value).value)
        summary = summarize_arguments(arguments, recorder.random_secrets)
        return ResolvedInput(arguments, normalized_input, *summary, recorder.values or None)

    @cached_property
    def _validator(self) -> TypedValidator:
        return self._build_validator(self._core_schema, self._default_validator)

    @cached_property
    def _recording_validator(self) -> TypedValidator:
        schema = map_core_schema(self._core_schema, intercept_default_factories)
        return self._build_validator(schema, None)

    def _build_validator(self, schema: Any, default_validator: Any) -> TypedValidator:
        return TypedValidator(schema, has_enum_literals=bool(self._enum_members), default_validator=default_validator)

    def _convert_part(self, key: str, result: CoercionResult, is_item: bool) -> Any:
        if (key, is_item) not in self._part_validators:
            name = self._original_keys.get(key, key)
            name = find_field_names(self._core_schema).get(name, name)
            # This removes the default and the alias, and keeps the constraints.
            hint = FieldInfo.from_annotation(strip_qualifiers(self._scope.get_field_hints(self._hint)[name]))
            part_hint = hint.rebuild_annotation()
            part_hint = Union[*find_item_types(part_hint)] if is_item else part_hint
            self._part_validators[key, is_item] = self._build_validator(*self._scope.build_core_schema(part_hint))
        return self._part_validators[key, is_item].validate(result)

    def _build_strict_schema(self) -> Json:
        """Make each union's tag required: Pydantic needs it in the input even if its field has a default."""
        schema = copy_json(self.schema) if self._discriminators else self.schema
        for discriminator in self._discriminators:
            key = discriminator["propertyName"]
            for ref in discriminator["mapping"].values():
                option = resolve_pointer(schema, ref) if isinstance(ref, str) else {}
                if key in option.get("properties", ()) and key not in option.setdefault("required", []):
                    option["required"].append(key)
        return convert_to_strict(schema)

    def _coerce_and_validate(self, validator: TypedValidator, value: Any) -> Any:
        coerced = self._coercer.coerce_value(value)
        if coerced.problems:
            raise self._build_error(coerced.problems)
        try:
            return validator.validate(coerced)
        except pydantic.ValidationError as error:
            raise self._build_error([(detail["loc"], detail["msg"]) for detail in get_error_details(error)]) from None
