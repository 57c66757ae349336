"""Plain JSON data: the only form in which messages are kept."""

import math
from collections.abc import Mapping
from typing import Any

import jiter
import pydantic
import pydantic_core

Json = dict[str, Any]

MAX_DEPTH = 100
"""The maximum nesting depth of a call's input: above real use, and below the recursion limits of validators."""


def parse_json(text: str) -> Any:
    """Parse JSON that the model wrote. Anything incomplete, ambiguous or unsendable is a `ValueError`."""
    value = jiter.from_json(text.encode(), allow_inf_nan=False, catch_duplicate_keys=True)
    check_bounds(value)
    return value


def check_bounds(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        next_level: list[Any] = []
        for item in level:
            item_type = type(item)
            if item_type is dict:
                next_level += item.values()
            elif item_type is list:
                next_level += item
            elif item_type is float and not math.isfinite(item):  # 1e999 parses, but cannot be sent back.
                raise ValueError("a number is out of range")
        if not next_level:
            return
        level = next_level
    raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")


def copy_json(value: Any) -> Any:
    """A deep copy of data that is already plain JSON."""
    return jiter.from_json(pydantic_core.to_json(value))


def to_json_value(value: Any) -> Any:
    """A deep copy of a caller's data as plain JSON, with SDK objects in the form that the API accepts."""
    if isinstance(value, str):
        return replace_surrogates(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {to_json_value(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, pydantic.BaseModel):
        return to_json_value(value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False))
    return pydantic_core.to_jsonable_python(value)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates (as `os.listdir` can return), which cannot be encoded in a request."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def truncate_text(text: str, max_length: int) -> str:
    """Returns the start of `text`, for quoting in a message."""
    return text if len(text) <= max_length else text[:max_length] + "…"


def dump_json(value: Any) -> str:
    return pydantic_core.to_json(value).decode()
