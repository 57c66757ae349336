"""Serialize a result to JSON text. A value keeps its labels, or is replaced by a placeholder that names its type."""

import dataclasses
import datetime
import decimal
import functools
import math
import uuid
from collections import OrderedDict, UserString
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from enum import Enum
from typing import Any

import pydantic
import pydantic_core

from .._errors import ToolError
from .._json import replace_surrogates
from .adapters import Fields, Rows, adapt_value, build_object, get_row_labels
from .containers import MAX_RESULT_DEPTH, SCALAR_TYPES, collect_types, get_items, replace_items

TRUNCATION_MARKER = "[... remaining items not read ...]"

_MAX_CYCLE_COUNT = 10_000  # The number of paths through a densely linked graph is exponential.
_NATIVE_LEAF_TYPES = SCALAR_TYPES | {
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
    *(decimal.Decimal, uuid.UUID),
}
_NATIVE_TYPES = _NATIVE_LEAF_TYPES | {dict, list, tuple, set, frozenset}


class UnserializableResultError(ToolError):
    """No part of a result can be sent. Unlike other `ToolError`s, this is a fault in the handler."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"The call ran, but its result cannot be sent: {self.reason}."


def to_text(value: Any, max_chars: int | None) -> str:
    """Return a string unchanged and any other value as JSON. Iterators must have been read by `IteratorReader`.

    `max_chars` bounds only the expansion of compact values, such as ranges, arrays and data frames.
    """
    if (text := dump_native_value(value)) is not None:
        return text
    converter = _Converter(max_chars)
    converted = converter.convert_value(value)
    if converter.first_failure and not converter.has_data:
        raise UnserializableResultError(converter.first_failure)
    return _dump_json(converted)


def dump_native_value(value: Any) -> str | None:
    """The fast path of `to_text`. Returns None if `value` holds an iterator, a block or a non-native value."""
    if value is None or isinstance(value, str):
        return "" if value is None else str.__str__(value)
    if all(map(_is_native_type, collect_types(value))):
        with suppress(pydantic_core.PydanticSerializationError):  # A lone surrogate, a cycle or a failing serializer.
            return _dump_json(value)
    return None


def format_placeholder(reason: str) -> str:
    return f"[omitted: {reason}]"


def _dump_json(value: Any) -> str:
    return pydantic_core.to_json(value, inf_nan_mode="strings").decode()


@functools.lru_cache(maxsize=1024)
def _is_native_type(kind: type) -> bool:
    """Whether Pydantic serializes `kind` without losing labels. Its handling of subclasses loses them."""
    if getattr(kind, "__pydantic_computed_fields__", None):
        return False  # collect_types does not see their values.
    if issubclass(kind, Iterator | AsyncIterator):
        return False
    return kind in _NATIVE_TYPES or issubclass(kind, Enum | pydantic.BaseModel) or dataclasses.is_dataclass(kind)


class _Converter:
    """Converts one result to values of native types."""

    def __init__(self, max_chars: int | None) -> None:
        self.has_data = False
        self.first_failure: str | None = None
        self._remaining_chars = math.inf if max_chars is None else max_chars
        self._row_depth = 0
        self._ancestor_ids: set[int] = set()
        self._cycle_count = 0

    def convert_value(self, value: Any) -> Any:
        if type(value) in _NATIVE_LEAF_TYPES:
            self.has_data = True
            if self._row_depth:
                self._remaining_chars -= len(value) if type(value) is str else 1
            return replace_surrogates(value) if type(value) is str else value
        self.has_data |= type(value) in _NATIVE_TYPES and not value
        type_name = type(value).__name__
        if id(value) in self._ancestor_ids:
            self._cycle_count += 1
            if self._cycle_count > _MAX_CYCLE_COUNT:
                raise UnserializableResultError(f"it has over {_MAX_CYCLE_COUNT:,} circular references to {type_name}")
            return self._make_placeholder(f"circular reference to {type_name}")
        if len(self._ancestor_ids) >= MAX_RESULT_DEPTH:
            raise UnserializableResultError(f"a {type_name} is nested deeper than {MAX_RESULT_DEPTH} levels")
        self._ancestor_ids.add(id(value))
        try:
            return self._convert_object(value)
        except ToolError:
            raise
        except Exception:  # The message and the value's repr may hold secrets, so only the type is reported.
            return self._make_placeholder(f"{type_name} is not serializable")
        finally:
            self._ancestor_ids.remove(id(value))

    def _convert_object(self, value: Any) -> Any:
        if type(value) not in _NATIVE_TYPES and not isinstance(value, Fields | Rows):
            if isinstance(value, Iterator | AsyncIterator):
                raise TypeError("Reading an iterator here would be outside the call's timeout.")
            if hasattr(type(value), "__pydantic_serializer__"):
                return self._convert_model(value)
            if (adapted := adapt_value(value)) is not value:
                return self.convert_value(adapted)
        match value:
            case Fields():
                return self._convert_pairs(value.pairs)
            case Rows():
                return self._convert_rows(value.rows)
            case bytes() | bytearray() | memoryview():
                return self._convert_bytes(value)
            case Enum():
                return self.convert_value(value.value)
            case str() | UserString():
                return self.convert_value(str.__str__(value.data if isinstance(value, UserString) else value))
            case int():
                return self.convert_value(int(value))
            case float():
                return self.convert_value(float(value))
            case dict() if not isinstance(value, OrderedDict):  # A multi-valued subclass hides values from items().
                return self._convert_pairs(dict.items(value))
            case Mapping():
                return self._convert_pairs(value.items())
            case list() | tuple() | Set() | ValuesView():
                return [self.convert_value(item) for item in value]
            case _ if isinstance(value, Sequence):
                return self._convert_rows(value)
        return self.convert_value(pydantic_core.to_jsonable_python(value))

    def _convert_pairs(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        return build_object([(self._convert_key(key), self.convert_value(item)) for key, item in pairs])

    def _convert_key(self, key: Any) -> str:
        if type(key) is str:
            return replace_surrogates(key)
        converted = pydantic_core.to_jsonable_python(self.convert_value(key))
        return converted if isinstance(converted, str) else _dump_json(converted)

    def _convert_rows(self, rows: Iterable[Any]) -> list[Any]:
        converted: list[Any] = []
        self._row_depth += 1
        try:
            for row in rows:
                if self._remaining_chars < 0:
                    return [*converted, TRUNCATION_MARKER]
                converted.append(self.convert_value(row))
                self._remaining_chars -= 1
            return converted
        finally:
            self._row_depth -= 1

    def _convert_bytes(self, data: bytes | bytearray | memoryview) -> Any:
        try:
            return self.convert_value(bytes(data).decode())
        except UnicodeDecodeError:
            return self._make_placeholder(f"{type(data).__name__} of length {len(data):,} is not UTF-8 text")

    def _convert_model(self, model: Any) -> Any:
        """Always use the model's own serializer, which may exclude, rename or mask fields."""
        serializer = model.__pydantic_serializer__
        dump = functools.partial(
            serializer.to_python, mode="json", by_alias=True, warnings=False, fallback=self.convert_value
        )
        try:
            dumped = dump(model)
        except ValueError, TypeError:
            dumped = dump(self._replace_invalid_values(model))
        return self.convert_value(_restore_labels(model, dumped))

    def _replace_invalid_values(self, value: Any) -> Any:
        """Return a copy of `value` without what Pydantic fails on: binary data, lone surrogates and NaT."""
        if type(value) in (str, bytes, bytearray) or type(value).__name__ == "NaTType":
            return self.convert_value(value)
        items = get_items(value)
        return replace_items(value, list(map(self._replace_invalid_values, items))) if items else value

    def _make_placeholder(self, reason: str) -> str:
        self.first_failure = self.first_failure or reason
        return format_placeholder(reason)


def _restore_field_labels(original: Any, dumped: dict[str, Any]) -> dict[str, Any]:
    kind = type(original)
    names_by_key = {field.serialization_alias: name for name, field in getattr(kind, "__pydantic_fields__", {}).items()}
    names_by_key |= {field.alias: name for name, field in getattr(kind, "__pydantic_computed_fields__", {}).items()}
    return {
        key: _restore_labels(getattr(original, names_by_key.get(key, key), None), item)
        if isinstance(item, list | dict)
        else item
        for key, item in dumped.items()
    }


def _is_dumped_verbatim(original: Any, dumped: Any) -> bool:
    """Whether `original` is of a subclass that has labels, and no custom serializer has changed or masked its items."""
    if type(original) in _NATIVE_TYPES or not all(map(_is_comparable_type, collect_types(original))):
        return False
    return bool(dumped == (dict(original) if isinstance(original, dict) else list(original)))


def _is_comparable_type(kind: type) -> bool:
    return kind in SCALAR_TYPES or issubclass(kind, tuple | dict)  # `==` on an array or a frame gives no bool.


def _restore_labels(original: Any, dumped: Any) -> Any:
    """Return `dumped` with field names for the named tuples of `original`, which Pydantic dumps as lists."""
    if not isinstance(dumped, list | dict):
        return dumped
    if isinstance(original, pydantic.RootModel):
        return _restore_labels(original.root, dumped)
    if isinstance(original, pydantic.BaseModel) or dataclasses.is_dataclass(original):
        return _restore_field_labels(original, dumped) if isinstance(dumped, dict) else dumped
    items = get_items(original)
    if len(items) != len(dumped):
        return dumped
    if isinstance(original, tuple | dict) and _is_dumped_verbatim(original, dumped):
        return original  # The converter labels it as it does outside a model.
    if isinstance(dumped, dict):
        return dict(zip(dumped, map(_restore_labels, items, dumped.values(), strict=True), strict=True))
    restored, labels = list(map(_restore_labels, items, dumped, strict=True)), get_row_labels(original)
    # A custom serializer may have reordered the fields, and then the labels do not apply.
    if labels and all(
        item == new for item, new in zip(items, restored, strict=True) if type(item) in (str, int, float)
    ):
        return dict(zip(labels, restored, strict=True))
    return restored
