"""The value types of which a script is composed."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from .._json import Json


@dataclass(frozen=True)
class Call:
    """A `tool_use` block. Pass `input` as a string to send exactly that text, valid JSON or not."""

    name: str
    input: Mapping[str, Any] | str = field(default_factory=dict)
    _: KW_ONLY
    id: str | None = None
    closed: bool = True
    """False omits its `content_block_stop`."""


@dataclass(frozen=True)
class Thinking:
    text: str
    signature: str = "scripted-signature"


@dataclass(frozen=True)
class Pause:
    """Suspend the stream for a number of seconds, or until an async function returns: `Pause(event.wait)`."""

    until: float | Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class Fault:
    """Interrupt the stream at this position in the reply, or after `after` events."""

    kind: Literal["drop", "end", "error", "silence"]
    """A reset connection, a premature end of the body, an `error` event, or an open socket with no data."""
    _: KW_ONLY
    after: int | None = None
    error: str = "overloaded_error"


Part = str | Call | Thinking | Pause | Fault | Mapping[str, Any]
"""A string is a text block. A mapping is any other block, sent whole in its start event."""


class Reply:
    """One reply. A part or a list of parts is equivalent when the options are not needed."""

    def __init__(self, *parts: Part, stop: str | None = None, usage: Json | None = None, **delta: Any) -> None:
        """`stop` defaults to `tool_use` or `end_turn`. `delta` holds other `message_delta` fields."""
        self.parts = parts
        self.stop = stop or ("tool_use" if any(map(_is_call, parts)) else "end_turn")
        self.usage = usage or {}
        self.delta = delta


@dataclass(frozen=True)
class HttpError:
    status: int
    message: str = "Scripted error."
    _: KW_ONLY
    type: str | None = None
    code: str | None = None
    """Sent as `error.details.error_code`."""
    headers: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Response headers. A `retry-after` or `retry-after-ms` replaces the default of 1 ms."""


@dataclass(frozen=True)
class Raw:
    """A response body as given, such as a recording: whole, or as a list of chunks."""

    body: bytes | Sequence[bytes]


ScriptResponse = Part | Sequence[Part] | Reply | HttpError | Raw
ScriptEntry = ScriptResponse | Callable[[Json], ScriptResponse]


def _is_call(part: Part) -> bool:
    return isinstance(part, Call) or (isinstance(part, Mapping) and part.get("type") == "tool_use")
