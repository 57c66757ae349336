"""The exceptions that callstream defines.

ToolError              a handler's message for the model
ToolDefinitionError    an invalid tool, detected before any request
RunError               a run that ended without an answer
├── TruncatedError
├── RefusedError
├── LimitError
└── ModelError
    └── ContextOverflowError
JournalError           a journal that cannot load or store a run
├── RunBusy
├── RunExists
└── RunNotFound
"""

from collections.abc import Sequence

from ._json import Json
from ._usage import Usage
from .events import ToolFinished


class ToolError(Exception):
    """Raise this in a handler to tell the model what went wrong. Of any other exception it sees only the type."""


class ToolDefinitionError(Exception):
    """A tool, or a set of tools, that cannot work as written."""


class RunError(Exception):
    """A run ended without an answer. `messages` can be sent again as `history`."""

    def __init__(
        self, message: str, *, messages: Sequence[Json] = (), usage: Usage | None = None, run_id: str = ""
    ) -> None:
        super().__init__(message)
        self.messages = list(messages)
        self.usage = usage or Usage()
        self.run_id = run_id
        self.tool_calls: list[ToolFinished] = []
        """The calls that this process ran since the run started or resumed. Copies and pickles leave them out."""

    def __reduce__(self) -> tuple[object, ...]:
        # A handler's value or exception may not be picklable.
        return type(self), self.args, vars(self) | {"tool_calls": []}


class TruncatedError(RunError):
    """The reply did not fit in the highest `max_tokens` available."""

    partial_text: str = ""
    """The text of the last truncated reply. It is not in `messages`."""


class RefusedError(RunError):
    """The model declined. Nothing in that reply ran, and it is not in `messages`."""

    details: Json | None = None
    """The API's `stop_details`."""


class LimitError(RunError):
    """The run reached one of its `Limits`, or kept repeating a failing call."""


class ModelError(RunError):
    """A request failed permanently. The SDK's error is the `__cause__`."""

    request_id: str | None = None
    status_code: int | None = None
    """The HTTP status of the error, or for a mid-stream error the status that belongs to its type."""
    error_type: str | None = None
    """The API's error type, such as `overloaded_error`."""


class ContextOverflowError(ModelError):
    """The request is too large, and the only content left to remove is the user's current prompt."""


class JournalError(Exception):
    """The journal cannot be used as asked. Nothing was run."""


class RunBusy(JournalError):
    """Another task or process owns the run."""

    def __str__(self) -> str:
        return f"Run {self.args[0]!r} is in progress elsewhere. Try again when it has paused or ended."


class RunExists(JournalError):
    def __str__(self) -> str:
        return f"Run {self.args[0]!r} already exists. To start a new run, choose another run_id."


class RunNotFound(JournalError):
    def __str__(self) -> str:
        return f"There is no run {self.args[0]!r}."
