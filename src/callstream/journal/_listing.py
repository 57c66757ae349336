"""What the built-in stores' `runs()` methods share."""

from typing import Literal, get_args

from .._state.records import Status

type ListedStatus = Status | Literal["interrupted"]

TOMBSTONE_SECONDS = 24 * 60 * 60
"""How long a store keeps the sort position of a deleted run, so that its id stays valid as `after`."""

_STATUSES = (*get_args(Status), "interrupted")


def validate_filters(status: object, prefix: object, limit: object, after: object) -> None:
    if status is not None and status not in _STATUSES:
        raise ValueError(f"status must be None or one of {_STATUSES}, got {status!r}.")
    if limit is not None and (type(limit) is not int or not 0 < limit < 2**63):
        raise ValueError(f"limit must be None or a positive 64-bit integer, got {limit!r}.")
    for name, value in (("prefix", prefix), ("after", after)):
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be None or a str, got {type(value).__name__}.")
