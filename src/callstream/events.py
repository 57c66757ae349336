"""What a streamed run yields. Every event can be used in `match`, and has `to_dict()` and `to_json()`.

A reply emits `ReplyStarted`, its deltas, then `ReplyFinished` or `ReplyDiscarded`. A call that runs emits
`ToolStarted`, then `ToolFinished`. A call that is answered without running emits only `ToolFinished`.

`index` identifies a content block within its reply. It counts every block that started, so it is not an index into
`ReplyFinished.content`, which omits empty and invalidated blocks. Equality ignores it.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from ._json import Json, dump_json, to_json_value
from ._usage import Usage


class Change(NamedTuple):
    """One addition by a fragment. Applied in order to `{}`, the changes rebuild each snapshot."""

    kind: Literal["open", "append", "finish"]
    """`open` sets the value at `path` to `""`, `[]` or `{}`, `append` extends the string there, and `finish` sets the
    final value."""
    path: tuple[str | int, ...]
    value: Any


class _Preview(Protocol):
    def build_snapshot(self, fragment_index: int) -> Any: ...
    def get_changes(self, fragment_index: int) -> list[Change]: ...
    def is_finished(self, fragment_index: int, path: tuple[str | int, ...]) -> bool: ...
    def validate_value(self, fragment_index: int, key: str) -> Any: ...
    def validate_items(self, fragment_index: int, key: str, start: int) -> list[Any]: ...


class _Event:
    __slots__ = ()
    __match_args__: ClassVar[tuple[str, ...]]
    json_type: ClassVar[str]
    """The `"type"` of the JSON form. Clients and Temporal histories depend on it, so it never changes."""
    _non_json_fields: ClassVar[tuple[str, ...]] = ()

    def to_dict(self) -> Json:
        """Return the event as plain JSON data."""
        names = (name for name in self.__match_args__ if name not in self._non_json_fields)
        return {"type": self.json_type} | {name: to_json_value(getattr(self, name)) for name in names}

    def to_json(self) -> str:
        return dump_json(self.to_dict())


@dataclass(frozen=True, slots=True)
class ReplyStarted(_Event):
    """A response has begun. A request that fails earlier emits only `ReplyDiscarded`."""

    json_type = "reply_started"
    message_id: str
    """Empty if the server sent none."""
    model: str


@dataclass(frozen=True, slots=True)
class TextDelta(_Event):
    json_type = "text_delta"
    text: str
    index: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class ThinkingDelta(_Event):
    json_type = "thinking_delta"
    text: str
    index: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class CitationDelta(_Event):
    """A citation for the text block at `index`, in the API's JSON form."""

    json_type = "citation_delta"
    citation: Json
    index: int = field(default=0, compare=False)


class _JsonDelta(_Event):
    """One fragment of JSON, with the state of the value just after it. For display, never for execution.

    Nothing is parsed until it is read. Snapshots share their finished values, so do not modify them.
    The JSON form has `changes` and no `snapshot`, so that its size is proportional to the fragment.
    """

    __slots__ = ("_fragment_index", "_preview", "fragment", "index")
    fragment: str
    index: int
    _preview: _Preview
    _fragment_index: int

    @property
    def changes(self) -> list[Change]:
        """What this fragment added."""
        return self._preview.get_changes(self._fragment_index)

    def is_finished(self, *path: str | int) -> bool:
        """Return whether there is a value at `path` that can no longer change."""
        return self._preview.is_finished(self._fragment_index, path)

    def finished(self, argument: str) -> Any:
        """Return a property of the root object as its declared type, or None if it is unfinished or invalid."""
        return self._preview.validate_value(self._fragment_index, argument)

    def finished_items(self, argument: str, start: int = 0) -> list[Any]:
        """Return the finished items of a list property from `start`, as their declared type. Invalid ones are None."""
        return self._preview.validate_items(self._fragment_index, argument, start)

    def to_dict(self) -> Json:
        # The final value of a container or string would repeat the earlier changes.
        changes = [
            {"kind": kind, "path": list(path)}
            | ({} if kind == "finish" and isinstance(value, str | list | dict) else {"value": value})
            for kind, path, value in self.changes
        ]
        return super().to_dict() | {"changes": changes}

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__match_args__)
        return f"{type(self).__name__}({fields})"


class ToolInputDelta(_JsonDelta):
    """A fragment of a call's input."""

    __slots__ = ("call_id", "name")
    __match_args__ = ("call_id", "name", "fragment", "index")
    json_type = "tool_input_delta"

    def __init__(
        self, call_id: str, name: str, fragment: str, preview: _Preview, fragment_index: int, index: int = 0
    ) -> None:
        self.call_id = call_id
        self.name = name
        self.fragment = fragment
        self.index = index
        self._preview = preview
        self._fragment_index = fragment_index

    @property
    def snapshot(self) -> Json:
        """The input so far, with each open string, array and object closed. An incomplete key or number is omitted."""
        return self._preview.build_snapshot(self._fragment_index)  # type: ignore[no-any-return]


class OutputDelta(_JsonDelta):
    """A fragment of a typed answer. It follows the `TextDelta` of the same text, and its first change sets the root."""

    __slots__ = ()
    __match_args__ = ("fragment", "index")
    json_type = "output_delta"

    def __init__(self, fragment: str, preview: _Preview, fragment_index: int, index: int = 0) -> None:
        self.fragment = fragment
        self.index = index
        self._preview = preview
        self._fragment_index = fragment_index

    @property
    def snapshot(self) -> Any:
        """The unvalidated answer so far, as JSON data of any type. None until the root value has begun."""
        return self._preview.build_snapshot(self._fragment_index)


@dataclass(frozen=True, slots=True)
class ServerToolStarted(_Event):
    """The model has called a tool that the API runs, such as web search."""

    json_type = "server_tool_started"
    call_id: str
    name: str
    input: Json
    index: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class ServerToolFinished(_Event):
    """The result of a server tool. It can arrive in a later reply than its call."""

    json_type = "server_tool_finished"
    call_id: str
    block_type: str
    """For example, `web_search_tool_result`."""
    content: Any
    is_error: bool
    index: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class ToolStarted(_Event):
    json_type = "tool_started"
    call_id: str
    name: str
    input: Json


@dataclass(frozen=True, slots=True)
class ToolProgress(_Event):
    """From `ctx.progress`. While the event queue is full, only the latest of each call is retained."""

    json_type = "tool_progress"
    call_id: str
    name: str
    message: str
    done: float | None = None
    total: float | None = None


@dataclass(frozen=True, slots=True)
class ToolFinished(_Event):
    json_type = "tool_finished"
    call_id: str
    name: str
    content: str | list[Json]
    """The result that is sent to the model."""
    is_error: bool
    seconds: float = 0.0
    value: Any = field(default=None, repr=False)
    """The handler's return value, untruncated. Omitted from the JSON."""
    error: BaseException | None = field(default=None, repr=False)
    """The handler's exception. Omitted from the JSON."""

    _non_json_fields = ("value", "error")


@dataclass(frozen=True, slots=True)
class ReplyFinished(_Event):
    """The reply is now part of the history."""

    json_type = "reply_finished"
    stop_reason: str
    content: list[Json]
    """The accepted blocks. A call that was previewed and is missing here will not run."""
    usage: Usage


@dataclass(frozen=True, slots=True)
class ReplyDiscarded(_Event):
    """Remove everything that this reply displayed. Its read-only calls, if any had started, are cancelled."""

    json_type = "reply_discarded"
    reason: str
    """A stop reason such as `max_tokens`, an API error type, `connection_error`, `invalid_output` or `fallback`."""
    retrying: bool


@dataclass(frozen=True, slots=True)
class RequestDelayed(_Event):
    """The next request waits for a rate limit, an overloaded API, a retry backoff or a cold prompt cache."""

    json_type = "request_delayed"
    reason: str
    seconds: float
    """The expected wait."""


@dataclass(frozen=True, slots=True)
class ContextCompacted(_Event):
    """Later requests start from this summary. The history keeps every message."""

    json_type = "context_compacted"
    summary: str
    tokens_before: int
    tokens_after: int
    """An estimate."""


@dataclass(frozen=True, slots=True)
class ApprovalNeeded(_Event):
    """The run has paused, and can be resumed with a decision on this call. These are its last events."""

    json_type = "approval_needed"
    call_id: str
    name: str
    input: Json
    kind: Literal["approval", "external"] = "approval"
    arguments: Json = field(default_factory=dict)
    parent_call_ids: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ChildEvent(_Event):
    """An event of the agent that serves this call: see `Agent.as_tool`."""

    json_type = "child_event"
    call_id: str
    name: str
    event: Event

    _non_json_fields = ("event",)

    def to_dict(self) -> Json:
        return super().to_dict() | {"event": self.event.to_dict()}


Event = (
    ReplyStarted
    | TextDelta
    | ThinkingDelta
    | CitationDelta
    | ToolInputDelta
    | OutputDelta
    | ServerToolStarted
    | ServerToolFinished
    | ToolStarted
    | ToolProgress
    | ToolFinished
    | ReplyFinished
    | ReplyDiscarded
    | RequestDelayed
    | ContextCompacted
    | ApprovalNeeded
    | ChildEvent
)
