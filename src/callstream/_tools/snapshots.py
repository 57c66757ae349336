"""Convert validated arguments to JSON for an approver, and to digests that are stable across processes.

Pydantic's serializers are not used for models: `exclude=True` or a custom serializer would hide a value that the
handler receives.
"""

import base64
import dataclasses
import enum
import hashlib
import json
import math
import re
from collections import deque
from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

import pydantic
import pydantic_core

from .._json import MAX_DEPTH, Json, replace_surrogates

SECRET_MASK = "**********"
_SECRET_TYPES = (pydantic.Secret, pydantic.SecretStr, pydantic.SecretBytes)
_MEMORY_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


class Snapshot(NamedTuple):
    display: Any
    """JSON, with secrets masked."""
    state: Any
    """JSON with type names and unmasked secrets. It is only hashed, never stored."""


class Snapshotter:
    def __init__(self, random_secrets: Collection[Any] = ()) -> None:
        """`random_secrets` differ in every process and cannot be stored, so their values stay out of the state."""
        self._random_secret_ids = {id(secret) for secret in random_secrets}
        self._ancestor_ids: set[int] = set()
        self.secrets: list[Any] = []
        """Every secret that was found."""

    def take_snapshot(self, value: Any) -> Snapshot:
        """Never raises, because a default can be any object."""
        type_name = type(value).__name__
        display = state = f"<{type_name}>"
        if id(value) not in self._ancestor_ids and len(self._ancestor_ids) <= MAX_DEPTH:
            self._ancestor_ids.add(id(value))
            with suppress(Exception):
                display, state = self._convert_value(value)
            self._ancestor_ids.remove(id(value))
        return Snapshot(display, [type_name, state])

    def _convert_value(self, value: Any) -> tuple[Any, Any]:
        if isinstance(value, enum.Enum):
            return self.take_snapshot(value.value)
        if isinstance(value, _SECRET_TYPES):
            self.secrets.append(value)
            is_random = id(value) in self._random_secret_ids
            return SECRET_MASK, None if is_random else self.take_snapshot(value.get_secret_value()).state
        if (fields := get_fields(value)) is not None:
            display, state = self._convert_mapping(fields)
            if isinstance(value, pydantic.RootModel):
                display = display["root"]
            return display, [state, self._convert_mapping(_get_undeclared_attributes(value, fields))[1]]
        if isinstance(value, Mapping):
            return self._convert_mapping(value)
        if isinstance(value, list | tuple | deque | Set):
            items = [self.take_snapshot(item) for item in value]
            if isinstance(value, Set):  # The iteration order depends on the process's hash seed.
                items.sort(key=lambda item: json.dumps(item.state))
            return [item.display for item in items], [item.state for item in items]
        with suppress(ValueError):
            scalar = _convert_scalar(value)
            return scalar, scalar
        # The attributes of an unknown object, such as a client, may be credentials: hash them, but do not display them.
        text = replace_surrogates(_MEMORY_ADDRESS.sub("0x", repr(value)))
        attributes = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
        scalars = {name: item for name, item in attributes.items() if isinstance(item, str | int | float | None)}
        has_repr = any("__repr__" in vars(base) for base in type(value).__mro__[:-1])
        text = text if has_repr else f"<{type(value).__name__}>"
        return text, [text, self._convert_mapping(scalars)[1]]

    def _convert_mapping(self, mapping: Mapping[Any, Any]) -> tuple[Json, Any]:
        display: Json = {}
        state = []
        for key, item in mapping.items():
            key_snapshot, item_snapshot = self.take_snapshot(key), self.take_snapshot(item)
            label = key_snapshot.display if isinstance(key_snapshot.display, str) else json.dumps(key_snapshot.display)
            display[f"{label} ({len(display)})" if label in display else label] = item_snapshot.display
            state.append([key_snapshot.state, item_snapshot.state])
        return display, sorted(state, key=lambda entry: json.dumps(entry[0]))


def summarize_arguments(arguments: Json, random_secrets: Collection[Any] = ()) -> tuple[Json, dict[str, str]]:
    """Return the display value and the digest of each argument."""
    display_arguments, digests = {}, {}
    for name, value in arguments.items():
        snapshotter = Snapshotter(random_secrets)
        display_arguments[name], state = snapshotter.take_snapshot(value)
        digest = hashlib.sha256(json.dumps(state).encode()).digest()
        if snapshotter.secrets:  # Digests are stored, so make a dictionary attack on a weak secret expensive.
            digest = hashlib.scrypt(digest, salt=name.encode(), n=2**13, r=8, p=1, dklen=32)
        digests[name] = digest.hex()
    return display_arguments, digests


def get_fields(value: Any) -> Json | None:
    """Return the fields of a model, dataclass or named tuple by name, and None for any other value."""
    if isinstance(value, pydantic.BaseModel):
        return {name: item for name, item in vars(value).items() if name in type(value).model_fields} | (
            value.model_extra or {}
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None


def _get_undeclared_attributes(value: Any, fields: Json) -> Json:
    """Return the attributes that a validator or `__post_init__` may have set beside the fields."""
    if not isinstance(value, pydantic.BaseModel):
        return {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in fields}
    declarations = value.__private_attributes__
    return {
        name: item
        for name, item in (value.__pydantic_private__ or {}).items()
        if name not in declarations or declarations[name].default_factory is None
    }


def _convert_scalar(value: Any) -> Any:
    """Raises `ValueError` for a type that has no JSON form."""
    if isinstance(value, str):
        return replace_surrogates(str.__str__(value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, bytes | bytearray):
        with suppress(UnicodeDecodeError):
            return value.decode()
        return {"base64": base64.b64encode(value).decode()}
    if hasattr(value, "__next__"):
        raise ValueError("serializing an iterator would consume it")
    return pydantic_core.to_jsonable_python(value)
