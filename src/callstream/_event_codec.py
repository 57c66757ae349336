"""Events as JSON and back, for forwarding them between processes. Preview events are not supported."""

import dataclasses
from typing import Any, get_args

from ._json import Json
from ._usage import decode_usage, encode_usage
from .events import ChildEvent, Event, ReplyFinished

_EVENT_CLASSES: dict[str, Any] = {cls.json_type: cls for cls in get_args(Event) if dataclasses.is_dataclass(cls)}  # type: ignore[union-attr]


def encode_event(event: Event) -> Json:
    """Return `event.to_dict()`, with usage in its stored form so that the cost survives."""
    match event:
        case ReplyFinished():
            return event.to_dict() | {"usage": encode_usage(event.usage)}
        case ChildEvent():
            return event.to_dict() | {"event": encode_event(event.event)}
    return event.to_dict()


def decode_event(data: Json) -> Event:
    """Read the output of `encode_event` or `to_dict`. Raise `ValueError` for an unknown type or wrong fields."""
    fields = dict(data)
    if (json_type := fields.pop("type", None)) not in _EVENT_CLASSES:
        raise ValueError(f"Cannot decode an event with type={json_type!r}.")
    try:
        for name, decode in (("usage", decode_usage), ("event", decode_event), ("parent_call_ids", tuple)):
            if name in fields:
                fields[name] = decode(fields[name])
        event: Event = _EVENT_CLASSES[json_type](**fields)
    except TypeError as error:
        raise ValueError(f"Cannot decode a {json_type} event: {error}") from None
    return event
