"""Record the values of default factories, and replay them when the same input is validated after a pause.

A value is stored in its display form, so no secret is stored and nothing is unpickled. Replay is best effort: the
argument digests detect any value that it could not restore.
"""

import base64
import copy
import datetime
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic_core import core_schema

from .._json import Json, dump_json
from .snapshots import SECRET_MASK, Snapshotter, get_fields


@dataclass(eq=False)
class ConstantFactory:
    """A default factory that returns the same object on every call, as a Python default does."""

    value: Any

    def __call__(self) -> Any:
        return self.value


class DefaultRecorder:
    """The generated defaults of one validation, keyed by field label and occurrence index."""

    def __init__(self, stored_values: Json | None) -> None:
        self._stored_values = stored_values or {}
        self._occurrence_counts: Counter[str] = Counter()
        self.values: Json = {}
        self.random_secrets: list[Any] = []

    def record_value(self, label: str, value: Any, factory: Callable[[], Any]) -> Any:
        """Return the stored replacement for the newly generated `value`, or else `value`."""
        key = f"{label}#{self._occurrence_counts[label]}"
        self._occurrence_counts[label] += 1
        if key in self._stored_values:
            value = _restore_value(value, self._stored_values[key])
        snapshotter = Snapshotter()
        display = snapshotter.take_snapshot(value).display
        if display not in ([], {}):
            self.values[key] = display
        if snapshotter.secrets:
            # A second call distinguishes a random token from a configured credential, whose change must be detected.
            second = Snapshotter()
            second.take_snapshot(factory())
            self.random_secrets += [secret for secret in snapshotter.secrets if secret not in second.secrets]
        return value


active_recorder: ContextVar[DefaultRecorder] = ContextVar("active_recorder")


def intercept_default_factories(node: Json, label: str) -> Any:
    """A transform for `map_core_schema` that routes each generated default through `active_recorder`."""
    factory = node.get("default_factory")
    if factory is not None and not isinstance(factory, ConstantFactory):

        def generate_default(*data: Any) -> Any:
            return active_recorder.get().record_value(label, factory(*data), lambda: factory(*data))

        return node | {"default_factory": generate_default}
    if node.get("custom_init"):  # A custom `__init__` calls the class's own validator, not the rewritten one.
        ref = node.pop("ref", None)
        return core_schema.no_info_after_validator_function(_record_unset_fields, node, ref=ref)
    return node


def _record_unset_fields(value: Any) -> Any:
    if isinstance(value, pydantic.BaseModel):
        attributes = vars(value)
        for name, field in type(value).model_fields.items():
            if field.default_factory is None or name in value.model_fields_set:
                _record_unset_fields(attributes.get(name))
                continue
            attributes[name] = active_recorder.get().record_value(
                f"{type(value).__name__}.{name}",
                attributes[name],
                lambda field=field: field.get_default(call_default_factory=True, validated_data=attributes),  # type: ignore[misc]
            )
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _record_unset_fields(item)
    return value


def _restore_value(template: Any, stored: Any) -> Any:
    """Convert the display value `stored` to the type of `template`. Returns `template` if that is impossible."""
    with suppress(Exception):
        if Snapshotter().take_snapshot(template).display == stored:
            return template
        if (fields := get_fields(template)) is not None:
            stored = {"root": stored} if isinstance(template, pydantic.RootModel) else stored
            fields = {name: _restore_value(item, stored[name]) for name, item in fields.items()}
            if isinstance(template, tuple):
                return type(template)(**fields)
            restored = copy.copy(template)
            for name, item in fields.items():
                object.__setattr__(restored, name, item)  # The class may be frozen.
            return restored
        if type(template) is dict and template.keys() == stored.keys():
            return {key: _restore_value(item, stored[key]) for key, item in template.items()}
        if type(template) in (list, tuple, set, frozenset) and len(template) == len(stored):
            return type(template)(map(_restore_value, template, stored, strict=True))
        if isinstance(template, bytes) and isinstance(stored, dict):
            return base64.b64decode(stored["base64"])
        if SECRET_MASK not in (text := dump_json(stored)):
            restored = pydantic.TypeAdapter(type(template)).validate_json(text)
            has_timezone = isinstance(template, datetime.datetime) and template.tzinfo
            return restored.astimezone(template.tzinfo) if has_timezone else restored
    return template
