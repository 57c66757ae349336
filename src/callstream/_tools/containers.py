"""Uniform access to the items of the containers that a result can be built from."""

import copy
import dataclasses
import functools
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, ValuesView
from itertools import chain, repeat
from types import MappingProxyType
from typing import Any

import pydantic

from .core_schemas import list_core_nodes

SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
MAX_RESULT_DEPTH = 200
"""Below the recursion limits of Python and of Pydantic's serializer."""

_PLAIN_SCHEMA_TYPES = frozenset(
    {"none", "bool", "int", "float", "decimal", "str", "date", "time", "datetime", "timedelta", "uuid", "literal"}
    | {"enum", "list", "dict", "set", "frozenset", "nullable", "union", "tagged-union", "default", "definitions"}
    | {"definition-ref", "model", "model-fields", "model-field"}
)


def collect_types(value: Any) -> set[type]:
    """Return the types of `value` and of what it contains. Works level by level, so that most loops run in C."""
    kind = type(value)
    if kind in SCALAR_TYPES:
        return {kind}
    if kind is dict and (flat_types := {*map(type, value), *map(type, value.values())}) <= SCALAR_TYPES:
        return flat_types | {dict}
    all_types: set[type] = set()
    visited: dict[int, Any] = {}
    level: list[Any] = [value]
    while level:
        level_types = set(map(type, level))
        all_types |= level_types
        items_by_type = {
            kind: level if len(level_types) == 1 else [item for item in level if type(item) is kind]
            for kind in level_types
            if _needs_scan(kind)
        }
        level = []
        for kind, items in items_by_type.items():
            unique: dict[int, Any] = dict(zip(map(id, items), items, strict=True))
            for key in unique.keys() & visited.keys():
                del unique[key]
            visited |= unique
            level += chain.from_iterable(_iterate_group(kind, unique.values()))
            if kind is dict:
                all_types.update(map(type, set().union(*unique.values())))
    return all_types


@functools.lru_cache(maxsize=1024)
def _needs_scan(kind: type) -> bool:
    """False if `kind` is no container, or is a model whose schema allows only values that Pydantic serializes fully."""
    if not (issubclass(kind, pydantic.BaseModel) and kind.__pydantic_complete__):
        return _get_item_getter(kind) is not None
    return any(
        node["type"] not in _PLAIN_SCHEMA_TYPES
        or node.get("computed_fields")
        or node.get("config", {}).get("extra_fields_behavior") == "allow"
        for node in list_core_nodes(kind.__pydantic_core_schema__)
    )


def _iterate_group(kind: type, group: Collection[Any]) -> Iterator[Iterable[Any]]:
    """Yield the containers' items in any order. A model's `__dict__` may add the values of cached properties."""
    if dataclasses.is_dataclass(kind):
        return (map(getattr, group, repeat(name), repeat(None), strict=False) for name in _get_field_names(kind))
    if (
        issubclass(kind, pydantic.BaseModel)
        and kind.model_config.get("extra") != "allow"
        and len(_get_field_names(kind)) == len(kind.model_fields)
    ):
        return (model.__dict__.values() for model in group)
    return map(_get_item_getter(kind) or iter, group)


def get_items(value: Any) -> list[Any]:
    """Return the values that `value` directly contains: none if it is not a known container."""
    kind: type = type(value)
    getter = _get_item_getter(kind)
    return list(getter(value)) if getter else []


def replace_items(value: Any, items: list[Any]) -> Any:
    """Return a shallow copy of the container `value` that holds `items`, given in the order of `get_items`."""
    if isinstance(value, pydantic.BaseModel):
        return value.model_copy(update=dict(zip(get_fields(value), items, strict=True)))
    if dataclasses.is_dataclass(value):
        clone = copy.copy(value)
        for name, item in zip(get_fields(value), items, strict=True):
            object.__setattr__(clone, name, item)  # The class may be frozen.
        return clone
    if isinstance(value, Mapping):
        return dict(zip(value, items, strict=True))
    return value._make(items) if hasattr(value, "_make") else items


def get_fields(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass or Pydantic model by name, except those that are excluded from serialization."""
    kind: type = type(value)
    fields = {name: getattr(value, name, None) for name in _get_field_names(kind)}
    return fields | (value.model_extra or {}) if isinstance(value, pydantic.BaseModel) else fields


@functools.lru_cache(maxsize=1024)
def _get_field_names(kind: type) -> list[str]:
    if (fields := getattr(kind, "__pydantic_fields__", None)) is not None:
        return [name for name, field in fields.items() if not field.exclude]
    return [field.name for field in dataclasses.fields(kind)]


@functools.lru_cache(maxsize=1024)
def _get_item_getter(kind: type) -> Callable[[Any], Iterable[Any]] | None:
    if issubclass(kind, pydantic.BaseModel) or dataclasses.is_dataclass(kind):
        return lambda value: get_fields(value).values()
    if issubclass(kind, dict | frozendict | MappingProxyType | UserDict | ChainMap):  # Other mappings may do I/O.
        return kind.values
    if issubclass(kind, list | tuple | set | frozenset | deque | UserList | ValuesView):
        return iter
    return None
