"""Resolve and inspect the annotations of a handler's parameters."""

import inspect
import re
import types
import typing
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from typing import Annotated, Any, Union, get_args, get_origin

import pydantic
import pydantic_core

from .context import Context

_QUALIFIERS = (typing.Required, typing.NotRequired, typing.ReadOnly)


class Scope:
    """The namespace in which the string annotations of some functions or classes are evaluated."""

    def __init__(self, sources: Iterable[Any], owner: type = object) -> None:
        self._globals: dict[str, Any] = {}
        self._locals: dict[str, Any] = {}
        for cls in reversed(owner.__mro__[:-1]):  # A method or property named `list` must not shadow the type.
            self._add_names({name: value for name, value in vars(cls).items() if not hasattr(type(value), "__get__")})
        for source in sources:
            self._globals = getattr(source, "__globals__", self._globals)
            # A string annotation has no closure, so a local type is reachable only while its frame is on the stack.
            name, frame, namespaces = getattr(source, "__qualname__", ""), inspect.currentframe(), []
            while frame is not None and "." in name:
                in_module = frame.f_globals is self._globals or frame.f_globals.get("__name__") == source.__module__
                if in_module and name.startswith(frame.f_code.co_qualname + "."):
                    namespaces.append(frame.f_locals)
                frame = frame.f_back
            for namespace in reversed(namespaces):
                self._add_names(namespace)
            self._add_names({"__type_params__": getattr(source, "__type_params__", ())})

    def _add_names(self, names: Mapping[str, Any]) -> None:
        self._locals |= names
        self._locals |= {parameter.__name__: parameter for parameter in names.get("__type_params__", ())}

    def build_core_schema(self, hint: Any) -> tuple[Any, Any]:
        """Return the core schema of `hint` and its validator, which is None if Pydantic cannot compile a pattern."""
        adapter: pydantic.TypeAdapter[Any]
        try:
            adapter = pydantic.TypeAdapter(hint)
            adapter.rebuild(_types_namespace=self._locals)
        except pydantic_core.SchemaError:
            # An adapter stores its schema before it compiles it. A NewType accepts a config, unlike a TypedDict.
            wrapper = typing.cast("Any", typing.NewType("Deferred", hint))
            adapter = pydantic.TypeAdapter(wrapper, config={"defer_build": True})
            with suppress(pydantic_core.SchemaError):
                adapter.rebuild(_types_namespace=self._locals)
            return adapter.core_schema, None
        return adapter.core_schema, adapter.validator

    def resolve_annotation(self, annotation: Any) -> Any:
        holder = types.SimpleNamespace(__annotations__={"value": annotation})
        return typing.get_type_hints(holder, self._globals, self._locals, include_extras=True)["value"]

    def get_field_hints(self, hint: Any) -> dict[str, Any]:
        """Return the annotation of each field of a model, dataclass or TypedDict."""
        hint = _expand_alias(hint)
        if get_origin(hint) is Annotated:
            return self.get_field_hints(get_args(hint)[0])
        cls = get_origin(hint) or hint
        if issubclass(cls, pydantic.BaseModel):
            return {name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
        return typing.get_type_hints(cls, localns=self._locals, include_extras=True)

    def is_context(self, annotation: Any) -> bool:
        annotation = getattr(annotation, "__forward_arg__", annotation)
        if isinstance(annotation, str):
            # The type of the deps is often imported only under TYPE_CHECKING, and is not needed here.
            for source in (annotation, re.sub(r"\[.*\]", "", annotation)):
                try:
                    return self.is_context(self.resolve_annotation(source))
                except Exception:  # If this is an ordinary parameter, `Signature` reports the error.
                    continue
            return False
        annotation = _expand_alias(annotation)
        origin = get_origin(annotation)
        if origin is Annotated:
            return self.is_context(get_args(annotation)[0])
        if origin is Union:
            return any(map(self.is_context, get_args(annotation)))
        return (origin or annotation) is Context


def strip_qualifiers(hint: Any) -> Any:
    """Return `hint` without `Required`, `NotRequired` and `ReadOnly`."""
    return strip_qualifiers(get_args(hint)[0]) if get_origin(hint) in _QUALIFIERS else hint


def _expand_alias(hint: Any) -> Any:
    """Return the type that a `type` statement or a `NewType` stands for."""
    if isinstance(hint, typing.NewType):
        return _expand_alias(hint.__supertype__)
    alias = get_origin(hint) or hint
    if not isinstance(alias, typing.TypeAliasType):
        return hint
    type_arguments, value = dict(zip(alias.__type_params__, get_args(hint), strict=False)), alias.__value__
    if type_arguments and (parameters := getattr(value, "__parameters__", ())):
        value = value[tuple(type_arguments.get(parameter, Any) for parameter in parameters)]
    return _expand_alias(type_arguments.get(value, value) if isinstance(value, typing.TypeVar) else value)


def find_description(hint: Any) -> str | None:
    """Return the last string in the `Annotated` metadata of `hint`, which may be optional or an alias."""
    hint = _expand_alias(strip_qualifiers(hint))
    if get_origin(hint) is Annotated:
        inner, *metadata = get_args(hint)
        return next((item for item in reversed(metadata) if isinstance(item, str)), None) or find_description(inner)
    members = [member for member in get_args(hint) if member is not types.NoneType]
    return find_description(members[0]) if get_origin(hint) is Union and len(members) == 1 else None


def find_item_types(hint: Any) -> list[Any]:
    """Return the item type of each list, set or variable-length tuple that `hint` allows."""
    hint = _expand_alias(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return find_item_types(arguments[0])
    if origin is Union:
        return [item for member in arguments for item in find_item_types(member)]
    cls = origin or hint
    if isinstance(cls, type) and issubclass(cls, pydantic.RootModel):
        return find_item_types(cls.model_fields["root"].annotation)
    is_array = isinstance(cls, type) and issubclass(cls, Sequence | Set) and not issubclass(cls, str | bytes)
    return [arguments[0] if arguments else Any] if is_array else []


def find_classes(hint: Any) -> list[type]:
    nested_classes = [cls for argument in get_args(hint) for cls in find_classes(argument)]
    return [cls, *nested_classes] if isinstance(cls := get_origin(hint) or hint, type) else nested_classes
