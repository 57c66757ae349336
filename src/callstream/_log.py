"""Structured log events. They never contain prompts, arguments, results or exception messages."""

import logging
import traceback
from typing import Any

lazy import structlog

_LOGGER_NAME = "callstream"
_stdlib_logger = logging.getLogger(_LOGGER_NAME)


def log_event(level: int, event: str, **fields: Any) -> None:
    """Emit `event` through structlog if the application has configured it, and through `logging` otherwise."""
    # structlog's default configuration prints to stdout, which a library must not do.
    if structlog.is_configured():
        getattr(structlog.get_logger(_LOGGER_NAME), logging.getLevelName(level).lower())(event, **fields)
    elif _stdlib_logger.isEnabledFor(level):
        pairs = " ".join(f"{key}={value!r}" for key, value in fields.items() if key != "traceback")
        suffix = f"\n{fields['traceback']}" if "traceback" in fields else ""
        _stdlib_logger.log(level, "%s %s%s", event, pairs, suffix, extra=fields)


def log_failure(event: str, error: BaseException, **fields: Any) -> None:
    """Emit `event` at level ERROR, with the type and the redacted traceback of `error`."""
    log_event(logging.ERROR, event, **fields, error=type(error).__name__, traceback=_format_redacted_traceback(error))


def _format_redacted_traceback(error: BaseException) -> str:
    """Format the frames and type names of `error` and its causes, without messages, which may quote arguments."""
    lines: list[str] = []
    pending, visited_ids = [error], set()
    while pending:
        if id(current := pending.pop()) not in visited_ids:
            visited_ids.add(id(current))
            lines[:0] = [*traceback.format_tb(current.__traceback__), type(current).__name__ + "\n"]
            pending += filter(None, [current.__cause__ or current.__context__])
            pending += current.exceptions if isinstance(current, BaseExceptionGroup) else ()
    return "Traceback (most recent call last):\n" + "".join(lines).rstrip()
