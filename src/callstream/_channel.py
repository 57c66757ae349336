"""The bounded queue between a run and the consumer of its events."""

from collections import deque

from ._event_loop import LoopEvent, create_event
from .events import ChildEvent, Event

_CAPACITY = 1024


class Channel:
    """`put` never blocks, so a slow consumer cannot cause a timeout. The model step applies backpressure by calling
    `wait_for_capacity`: only one chunk's events and one reply's calls can exceed the capacity.

    anyio's memory stream would cost one event loop iteration for each event.
    """

    def __init__(self) -> None:
        self.queue: deque[Event] = deque()
        self.overflow: dict[str, Event] = {}  # By call id: the latest progress since the queue became full.
        self._is_closed = False
        self._wakeup_event: LoopEvent | None = None
        self._idle_event: LoopEvent | None = None

    @property
    def is_full(self) -> bool:
        return len(self.queue) >= _CAPACITY

    @property
    def is_idle(self) -> bool:
        """Whether the consumer has read every event and is waiting for another."""
        return self._wakeup_event is not None

    def put(self, event: Event) -> None:
        self.queue.append(event)
        if self._wakeup_event is not None:
            self._wake_consumer()

    def put_progress(self, call_id: str, event: Event) -> None:
        if self.is_full:
            self.overflow[call_id] = event
        else:
            self.overflow.pop(call_id, None)
            self.put(event)

    def end_progress(self, call_id: str) -> None:
        if event := self.overflow.pop(call_id, None):
            self.put(event)

    def close(self) -> None:
        self._is_closed = True
        self._wake_consumer()

    def get_idle_event(self) -> LoopEvent:
        if self._idle_event is None or self._idle_event.is_set():
            self._idle_event = create_event()
        return self._idle_event

    async def wait_for_capacity(self) -> None:
        if not self.is_idle:
            await self.get_idle_event().wait()

    async def get(self) -> Event | None:
        """Return the next event, or None after the last."""
        while not self.queue:
            if self.overflow:
                return self.overflow.pop(next(iter(self.overflow)))
            if self._is_closed:
                return None
            if self._idle_event is not None:
                self._idle_event.set()
                self._idle_event = None
            self._wakeup_event = self._wakeup_event or create_event()
            await self._wakeup_event.wait()
        return self.queue.popleft()

    def _wake_consumer(self) -> None:
        if self._wakeup_event is not None:
            self._wakeup_event.set()
            self._wakeup_event = None


class ChildChannel(Channel):
    """Forwards a child agent's events to the parent's channel, whose backpressure then applies to the child."""

    def __init__(self, parent: Channel, call_id: str, name: str) -> None:
        self._parent = parent
        self._call_id = call_id
        self._name = name

    @property
    def is_full(self) -> bool:
        return self._parent.is_full

    @property
    def is_idle(self) -> bool:
        return True  # A child has no `send()`, so it can finish before its events are consumed.

    def put(self, event: Event) -> None:
        self._parent.put(ChildEvent(self._call_id, self._name, event))

    def put_progress(self, call_id: str, event: Event) -> None:
        self._parent.put_progress(f"{self._call_id}/{call_id}", ChildEvent(self._call_id, self._name, event))

    def end_progress(self, call_id: str) -> None:
        self._parent.end_progress(f"{self._call_id}/{call_id}")

    async def wait_for_capacity(self) -> None:
        await self._parent.wait_for_capacity()
