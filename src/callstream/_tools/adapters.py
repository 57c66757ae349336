"""Expose the data and labels of types that Pydantic rejects, or serializes without their labels.

pandas, polars and numpy come from `sys.modules`: a value can only have one of their types if they are imported.
"""

import dataclasses
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
lazy from email.message import Message
lazy from email.policy import default as email_policy
lazy from http.cookies import Morsel

from .containers import get_fields

_CHUNK_LENGTH = 1024


class Fields:
    """Labelled values. A label may repeat, as a column name or an email header can."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        self.pairs = pairs


class Rows:
    """A lazy sequence, which is read only up to the size limit of the result."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self.rows = rows


def adapt_value(value: Any) -> Any:
    """Return a simpler value with the same data and labels, or `value` itself if no adapter applies."""
    kind = type(value)
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if (adapter := _ADAPTERS.get(package)) and (adapted := adapter(value, sys.modules[package])) is not value:
            return adapted
    if dataclasses.is_dataclass(kind):
        return Fields(get_fields(value).items())
    if isinstance(value, tuple) and hasattr(kind, "n_fields"):  # A struct sequence, such as os.stat_result.
        return {name: getattr(value, name) for name, item in vars(kind).items() if inspect.ismemberdescriptor(item)}
    if labels := get_row_labels(value):
        return Fields(zip(labels, value, strict=True))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(kind, "multi_items"):  # Headers and query parameters of httpx and Starlette.
        return Fields(value.multi_items())
    if hasattr(kind, "keys") and hasattr(kind, "__iter__") and not isinstance(value, Mapping):
        keys, items = list(value.keys()), list(value)  # A mapping iterates over keys, a database row over values.
        is_mapping = items == keys and not isinstance(value, Sequence)
        return Fields(zip(keys, [value[key] for key in keys] if is_mapping else items, strict=True))
    if hasattr(kind, "tolist") and kind is not memoryview:
        return value.tolist()
    return value


def get_row_labels(value: Any) -> Sequence[str]:
    """Return the field names of a named tuple or SQLAlchemy row, and an empty sequence for any other value."""
    if type(value).__name__ == "IsoCalendarDate":  # It has the attributes of a named tuple, but no `_fields`.
        return "year", "week", "weekday"
    return getattr(value, "_fields", ()) if isinstance(value, Sequence) else ()


def label_cursor_row(iterator: object, row: Any) -> Any:
    """If `iterator` is a DB-API cursor and `row` a plain tuple, return the row with its column names."""
    if type(row) is not tuple or not (hasattr(iterator, "fetchone") and hasattr(iterator, "description")):
        return row
    return build_object([(column[0], item) for column, item in zip(iterator.description, row, strict=True)])


def summarize_write_cursor(value: Any) -> Any:
    """Return the row count of a cursor whose statement has no rows, and any other value unchanged.

    Iterating over such a cursor raises in SQLAlchemy and psycopg, which would report a completed write as failed.
    """
    if not (hasattr(value, "fetchone") and hasattr(type(value), "rowcount")):
        return value
    has_rows = value.returns_rows if hasattr(value, "returns_rows") else getattr(value, "description", ()) is not None
    return value if has_rows else {"rowcount": value.rowcount}


def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | list[tuple[str, Any]]:
    """Return `pairs` as a dict, or unchanged if a key repeats."""
    unique = dict(pairs)
    return unique if len(unique) == len(pairs) else pairs


def _adapt_pandas(value: Any, pandas: Any) -> Any:
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.Timestamp | pandas.Timedelta):
        return value.isoformat()
    if isinstance(value, pandas.Period | pandas.Interval | pandas.api.extensions.ExtensionDtype):
        return str(value)
    if isinstance(value, pandas.Index):
        is_named = any(name is not None for name in value.names)
        return {"columns": list(value.names), "rows": Rows(_iterate_index(value))} if is_named else Rows(value)
    if isinstance(value, pandas.Series):
        return _adapt_pandas_frame(value.to_frame("value" if value.name is None else value.name), has_index=True)
    if isinstance(value, pandas.DataFrame):
        index = value.index
        is_default = isinstance(index, pandas.RangeIndex) and (index.name, index.start, index.step) == (None, 0, 1)
        return _adapt_pandas_frame(value, has_index=not is_default)
    return value


def _adapt_pandas_frame(frame: Any, *, has_index: bool) -> dict[str, Any]:
    """With `has_index`, the levels of the index become the first columns."""
    columns, rows = list(frame.columns), frame.itertuples(index=False, name=None)
    if has_index:
        rows = rows if columns else [()] * len(frame)
        rows = ((*labels, *row) for labels, row in zip(_iterate_index(frame.index), rows, strict=True))
        columns = ["index" if name is None else name for name in frame.index.names] + columns
    table = {"columns": columns, "rows": Rows(rows)}
    level_names = list(frame.columns.names)
    return {"column_levels": level_names, **table} if any(name is not None for name in level_names) else table


def _iterate_index(index: Any) -> Iterable[tuple[Any, ...]]:
    return zip(*(index.get_level_values(level) for level in range(index.nlevels)), strict=True)


def _adapt_polars(value: Any, polars: Any) -> Any:
    if isinstance(value, polars.DataType):
        return str(value)
    if isinstance(value, polars.Series):
        return value.to_frame()
    if isinstance(value, polars.DataFrame):
        return {"columns": value.columns, "rows": Rows(value.iter_rows())}
    return value


def _adapt_numpy(value: Any, numpy: Any) -> Any:
    if isinstance(value, numpy.dtype):
        return str(value)
    if isinstance(value, numpy.ndarray) and value.ndim:
        if value.ndim == 1 and value.dtype.kind in "biuf":  # tolist() is much faster than adapting each element.
            chunks = (value[start : start + _CHUNK_LENGTH].tolist() for start in range(0, len(value), _CHUNK_LENGTH))
            return Rows(chain.from_iterable(chunks))
        return Rows(numpy.asarray(value) if isinstance(value, numpy.matrix) else value)
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return value
    if value.dtype.names:
        return Fields((name, value[name]) for name in value.dtype.names)
    # item() returns a bare integer for nanosecond times, and the value itself for an extended-precision number.
    if value.dtype.char in "MmgG":
        return None if str(value) == "NaT" else str(value)
    return value.tolist()


def _adapt_email(value: Any, _: Any) -> Any:
    if not isinstance(value, Message):
        return value
    headers = Fields((name, str(email_policy.header_fetch_parse(name, str(text)))) for name, text in value.raw_items())
    return {"headers": headers, "body": _get_email_body(value)}


def _get_email_body(message: Any) -> Any:
    """Return the parts of a multipart message, or else the payload with its transfer encoding and charset decoded."""
    payload = message.get_payload()
    if not isinstance(payload, str) or not (payload.isascii() or "\ufffd" in payload):
        return payload
    data = message.get_payload(decode=True)
    with suppress(LookupError, UnicodeError):
        return data.decode(message.get_content_charset("utf-8"))
    return data.decode(errors="replace") if message.get_content_maintype() == "text" else data


def _adapt_cookie(value: Any, _: Any) -> Any:
    """A `Morsel` is a dict of the cookie's attributes, without its value."""
    if not isinstance(value, Morsel):
        return value
    return {"value": value.value} | {name: item for name, item in value.items() if item != ""}


def _adapt_sqlalchemy(value: Any, sqlalchemy: Any) -> Any:
    """A `URL` is a named tuple that holds the password. Its `str` masks it."""
    return str(value) if isinstance(value, sqlalchemy.engine.URL) else value


_ADAPTERS = {
    "pandas": _adapt_pandas,
    "polars": _adapt_polars,
    "numpy": _adapt_numpy,
    "email": _adapt_email,
    "http": _adapt_cookie,
    "sqlalchemy": _adapt_sqlalchemy,
}
