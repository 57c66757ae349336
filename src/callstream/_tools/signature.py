"""The input that a Python callable's signature declares, and how to call it with that input."""

from annotationlib import Format, get_annotations
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any, NotRequired, TypedDict, Unpack, get_args, get_origin

import pydantic
from pydantic.fields import FieldInfo

from .._json import Json
from .._schema.normalization import SchemaError
from .annotations import Scope, find_description
from .callable_info import CallableInfo
from .callbacks import ArgumentCallback, build_keyword_caller
from .context import Context
from .defaults import ConstantFactory
from .docstrings import parse_docstring
from .inputs import Binder, InvalidInputError
from .typed import TypedInput
from .typed_validator import TypedValidator


class Signature(TypedInput):
    def __init__(self, handler: CallableInfo) -> None:
        self._scope = scope = handler.scope
        self.needs_instance = handler.needs_instance
        self._parameters = handler.parameters[self.needs_instance :]
        has_varargs = any(p.kind is Parameter.VAR_POSITIONAL for p in self._parameters)
        last_kind = Parameter.VAR_POSITIONAL if has_varargs else Parameter.POSITIONAL_ONLY
        self._positional_parameters = [p for p in self._parameters if p.kind <= last_kind]
        self._bound_arguments, self._context_names = handler.bound_arguments, handler.context_names
        names = {p.name for p in self._parameters if p.kind is not Parameter.VAR_KEYWORD} | self._bound_arguments.keys()
        self.description, descriptions = parse_docstring(handler.doc, names)

        self._fields: dict[str, Any] = {}
        typed_dict_options: Json = {}
        for parameter in self._parameters:
            if parameter.name in self._context_names:
                continue
            try:
                is_annotated = parameter.annotation is not Parameter.empty
                hint = scope.resolve_annotation(parameter.annotation) if is_annotated else Any
            except Exception as error:
                raise SchemaError(
                    f"the annotation of {parameter.name!r} cannot be resolved ({error}). "
                    "Define or import that type before the tool, and not only under TYPE_CHECKING"
                ) from error
            if parameter.kind is not Parameter.VAR_KEYWORD:
                self._add_field(parameter, hint, descriptions.get(parameter.name))
            elif get_origin(hint) is Unpack:
                self._add_unpacked_fields(get_args(hint)[0], scope)
            else:
                typed_dict_options = {"extra_items": hint}
        self.argument_names: set[str] = {*self._fields, *self._context_names, *self._bound_arguments}
        self._reserved_names = names | self._fields.keys()
        try:
            super().__init__(_make_typed_dict(self._fields, typed_dict_options), scope, keeps_title=False)
        except Exception as error:
            raise self._build_parameter_error(error) from error
        if len(self.schema["properties"]) < len(self._fields):
            raise SchemaError("two parameters share an alias, or one is excluded from the schema. Give each a key")

    def build_callback(self, option: str, function: Callable[..., Any]) -> ArgumentCallback:
        """Adapt the lock or approval `function`, which takes any of the handler's parameters, bound ones included."""
        call = build_keyword_caller(option, function, self.argument_names)
        return lambda arguments, context: call(
            {**self._bound_arguments, **arguments, **dict.fromkeys(self._context_names, context)}
        )

    def build_binder(self, handler: CallableInfo) -> Binder:
        return self._bind_arguments

    def _add_field(self, parameter: Parameter, hint: Any, docstring_text: str | None) -> None:
        name, default = parameter.name, parameter.default
        description = "\n\n".join(dict.fromkeys(filter(None, [docstring_text, find_description(hint)])))
        if parameter.kind is Parameter.VAR_POSITIONAL:
            hint, default = list[hint], pydantic.Field(default=[])
        if isinstance(default, FieldInfo):
            hint, default = Annotated[hint, default], Parameter.empty
        if description and not FieldInfo.from_annotation(hint).description:
            hint = Annotated[hint, pydantic.Field(description=description)]
        if not _is_hashable(default):  # Pydantic would copy it, and the handler's mutations would be lost.
            hint = Annotated[hint, pydantic.Field(default_factory=ConstantFactory(default))]
        elif default is not Parameter.empty:
            hint = Annotated[hint, pydantic.Field(default)]
        self._fields[name] = hint

    def _add_unpacked_fields(self, typed_dict: Any, scope: Scope) -> None:
        for name, annotation in get_annotations(typed_dict, format=Format.FORWARDREF).items():
            hint = scope.resolve_annotation(annotation)
            needs_qualifier = name in typed_dict.__optional_keys__ and get_origin(hint) is not NotRequired
            if name not in self._bound_arguments:
                self._fields[name] = NotRequired[hint] if needs_qualifier else hint

    def _build_parameter_error(self, error: Exception) -> SchemaError:
        """Name the first parameter that fails on its own."""
        label = "its parameters"
        for name, hint in self._fields.items():
            try:
                TypedInput(_make_typed_dict({name: hint}, {}), self._scope)
            except Exception as parameter_error:
                label, error = f"parameter {name!r}", parameter_error
                break
        if isinstance(error, SchemaError):
            return SchemaError(f"{label} cannot be read from JSON: {error}")
        if "regex parse error" in str(error):
            return SchemaError(f"{label} has an invalid pattern ({str(error).rpartition('error: ')[2]})")
        return SchemaError(
            f"{label} cannot be read from JSON ({str(error).splitlines()[0].partition('. ')[0]}). "
            "Use a type that Pydantic supports, or pass the value through Context or functools.partial"
        )

    def _coerce_and_validate(self, validator: TypedValidator, value: Any) -> Any:
        # With **kwargs the model could otherwise override a bound argument, the context or an aliased parameter.
        if conflicts := self._reserved_names & value.keys() - self.schema["properties"].keys():
            raise InvalidInputError([((key,), "is not a known key") for key in sorted(conflicts)])
        return super()._coerce_and_validate(validator, value)

    def _bind_arguments(self, arguments: Json, context: Context) -> tuple[list[Any], Json]:
        keywords = {**arguments, **dict.fromkeys(self._context_names, context)}
        positional: list[Any] = []
        for p in self._positional_parameters:
            positional += keywords.pop(p.name) if p.kind is Parameter.VAR_POSITIONAL else [keywords.pop(p.name)]
        return positional, keywords


def _make_typed_dict(fields: dict[str, Any], options: Json) -> Any:
    # Unlike a model, a TypedDict accepts any name as a key: `_private`, `model_config`, `schema`.
    return TypedDict("Arguments", fields, **options)  # type: ignore[operator]


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
