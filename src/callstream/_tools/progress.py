"""Deliver `ctx.progress` reports from any thread to the run's event channel."""

import threading
from functools import partial
from typing import Any

from .._channel import Channel
from .._event_loop import get_scheduler
from ..events import ToolProgress


class Progress:
    """Serves one call. Reports from an abandoned thread after `end` are dropped."""

    def __init__(self, channel: Channel, call_id: str, name: str) -> None:
        self._channel = channel
        self._call_id = call_id
        self._name = name
        self._has_ended = False
        self._loop_thread_id = threading.get_ident()
        self._schedule = get_scheduler()

    def __call__(self, message: str, done: float | None, total: float | None) -> None:
        event = ToolProgress(self._call_id, self._name, message, _to_number(done), _to_number(total))
        if threading.get_ident() == self._loop_thread_id:
            self._deliver_event(event)
        else:
            self._schedule(partial(self._deliver_event, event))

    def end(self) -> None:
        self._has_ended = True
        self._channel.end_progress(self._call_id)

    def _deliver_event(self, event: ToolProgress) -> None:
        if not self._has_ended:
            self._channel.put_progress(self._call_id, event)


def _to_number(value: Any) -> float | None:
    """Convert in the handler's thread, so that an invalid value fails the call and not the event consumer."""
    return value if value is None or type(value) is int else float(value)
