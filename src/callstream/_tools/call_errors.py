"""What the model and the log are told about a call's exception."""

import logging
from typing import Any

from .._errors import RunError, ToolError
from .._log import log_event, log_failure
from .results import UnserializableResultError, shorten_text

_MAX_ERROR_CHARS = 20_000


def describe_error(error: BaseException, max_chars: int | None = None) -> str:
    """Only a `ToolError` is meant for the model. The message of any other exception may be private."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:  # From a handler's own task group.
        error = error.exceptions[0]
    if isinstance(error, ToolError) and str(error).strip():
        return shorten_text(str(error), min(max_chars or _MAX_ERROR_CHARS, _MAX_ERROR_CHARS))
    has_run_calls = isinstance(error, RunError) and error.usage.tool_calls  # As when a child agent fails.
    suffix = " Its earlier calls may have taken effect." if has_run_calls else ""
    return f"The tool failed with {type(error).__name__}.{suffix}"


def log_call_event(event: str, error: Exception | None, **fields: Any) -> None:
    if error is None:
        log_event(logging.INFO, event, **fields)
    elif isinstance(error, ToolError) and not isinstance(error, UnserializableResultError):
        log_event(logging.INFO, event, **fields, error=type(error).__name__)
    else:
        log_failure(event, error, **fields)
