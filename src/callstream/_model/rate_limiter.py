"""The queue of requests that wait for one endpoint's `RatePolicy`, across threads and event loops.

There is no background task. Whoever changes the state dispatches the queue, and in each event loop one waiter holds
a timer, so a loop that is blocked or closed cannot stall the others. All other waiters sleep until they are woken,
which makes each operation O(log n), amortized.
"""

import heapq
import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .cross_loop import SharedClock, Signal
from .rate_policy import Permit, RatePolicy, RequestEstimate, Throttle

_MAX_CONSECUTIVE_CONTINUATIONS = 8  # Then one new run is admitted, so that new runs cannot starve.
_MIN_TIMER_SECONDS = 0.001  # A shorter timer can round to zero and spin on a virtual clock.


class ThrottleTimeoutError(Exception):
    """429 or 529 responses blocked the endpoint for longer than the request may wait. It was not sent."""

    def __init__(self, throttle: Throttle, retry_after_seconds: float | None) -> None:
        self.throttle = throttle
        self.retry_after_seconds = retry_after_seconds
        self.status_code = 529 if throttle == "overload" else 429
        self.error_type = "overloaded_error" if throttle == "overload" else "rate_limit_error"
        retry_after = f", and retry-after ends in {retry_after_seconds:.1f} s" if retry_after_seconds else ""
        super().__init__(
            f"The request was not sent: the API answered {self.error_type} (HTTP {self.status_code}) to the latest "
            f"requests for this model{retry_after}."
        )


@dataclass(slots=True, eq=False)
class QueueEntry:
    """One request's parameters and its progress through the queue."""

    is_first_request: bool
    max_wait_seconds: float | None
    fallback_wait_seconds: float | None
    on_delay: Callable[[Throttle, float], None] | None
    uncached_tokens: float = 0.0
    warm_prefix_tokens: float = 0.0
    waited_seconds: float = 0.0
    """The part of the wait that fell in the latest blocked interval. Earlier intervals ended in a success."""
    permit: Permit | None = None
    error: ThrottleTimeoutError | None = None
    arrival_time: float = 0.0
    signal: Signal | None = None
    """None unless the entry is queued."""
    pending_delay: tuple[Throttle, float] | None = None


type _EntrySet = OrderedDict[QueueEntry, None]


@dataclass(slots=True)
class _LoopWaiters:
    timer_owner: QueueEntry
    timer_deadline: float = math.inf
    entries: _EntrySet = field(default_factory=OrderedDict)


class RateLimiter:
    def __init__(self) -> None:
        self.is_cache_effective: bool | None = None
        """None until usage shows it. A gateway may ignore breakpoints, and a model may need a longer prefix."""
        # Reentrant, because the garbage collector can finalize an abandoned request while the lock is held.
        self._lock = threading.RLock()
        self._clock = SharedClock()
        self._policy = RatePolicy()
        self._new_runs: _EntrySet = OrderedDict()
        self._continuations: _EntrySet = OrderedDict()
        self._consecutive_continuations = 0
        self._waiters_by_loop: dict[Any, _LoopWaiters] = {}
        self._unnotified: dict[Throttle, _EntrySet] = {"rate_limit": OrderedDict(), "overload": OrderedDict()}
        self._deadlines: list[tuple[float, int, QueueEntry]] = []  # A heap of lower bounds, with lazy deletion.
        self._sequence = itertools.count()

    @property
    def needs_input_estimate(self) -> bool:
        return self._policy.needs_input_estimate

    async def acquire_permit(self, entry: QueueEntry) -> None:
        """Wait until `entry.permit` is set. The caller must call `release_entry` afterwards, even if this raises."""
        with self._lock:
            now = entry.arrival_time = self._clock.get_time()
            if not self._waiters_by_loop:
                self._policy.reset_if_idle(now)
                if self._policy.get_ready_time(self._get_estimate(entry), now)[0] <= now:
                    entry.permit = self._policy.admit_request(self._get_estimate(entry), now, was_queued=False)
                    return
            self._enqueue_entry(entry)
        while True:
            with self._lock:
                now = self._clock.get_time()
                next_time = self._dispatch_queue(now, entry)
                if entry.signal is None:
                    break
                signal = entry.signal = Signal()
                delay, entry.pending_delay = entry.pending_delay, None
                timeout_seconds = None
                if (waiters := self._waiters_by_loop[signal.loop]).timer_owner is entry:
                    waiters.timer_deadline, timeout_seconds = next_time, max(next_time - now, _MIN_TIMER_SECONDS)
            if delay and entry.on_delay:
                entry.on_delay(*delay)
            await signal.wait(timeout_seconds)
        if entry.error:
            raise entry.error

    def record_response(self, permit: Permit, headers: Mapping[str, str]) -> None:
        with self._lock:
            now = self._clock.get_time()
            self._policy.record_response(permit, headers, now)
            self._dispatch_queue(now)

    def record_throttle(
        self, permit: Permit, throttle: Throttle, retry_after_seconds: float | None, headers: Mapping[str, str]
    ) -> None:
        with self._lock:
            now = self._clock.get_time()
            self._policy.record_throttle(permit, throttle, retry_after_seconds, headers, now)
            self._dispatch_queue(now)

    def release_entry(self, entry: QueueEntry, usage: tuple[int, int] | None) -> None:
        with self._lock:
            now = self._clock.get_time()
            if entry.signal:
                self._dequeue_entry(entry, now)
            elif entry.permit:
                self._policy.release_permit(entry.permit, usage, now)
            self._dispatch_queue(now)

    def _dispatch_queue(self, now: float, caller: QueueEntry | None = None) -> float:
        """Admit, expire and notify waiters. Return the time of the next dispatch. `caller` is already awake."""
        next_time = self._expire_entries(now)
        while entry := self._get_next_entry():
            ready_time, reason = self._policy.get_ready_time(self._get_estimate(entry), now)
            if ready_time > now:
                if reason:
                    self._notify_entries(reason, ready_time - now, caller)
                next_time = min(next_time, ready_time)
                break
            is_overtaking = bool(self._new_runs) and not entry.is_first_request
            self._consecutive_continuations = self._consecutive_continuations + 1 if is_overtaking else 0
            signal = self._dequeue_entry(entry, now)
            entry.permit = self._policy.admit_request(self._get_estimate(entry), now, was_queued=True)
            if not signal.set():
                self._policy.release_permit(entry.permit, None, now)
                entry.permit = None
        for waiters in self._waiters_by_loop.values():
            if next_time < waiters.timer_deadline - _MIN_TIMER_SECONDS and waiters.timer_owner is not caller:
                waiters.timer_deadline = next_time
                _wake_entry(waiters.timer_owner)
        return next_time

    def _get_estimate(self, entry: QueueEntry) -> RequestEstimate:
        prefix_tokens = entry.warm_prefix_tokens if self.is_cache_effective is False else 0
        return RequestEstimate(entry.uncached_tokens + prefix_tokens, entry.is_first_request)

    def _get_next_entry(self) -> QueueEntry | None:
        if self._new_runs and self._consecutive_continuations >= _MAX_CONSECUTIVE_CONTINUATIONS:
            return next(iter(self._new_runs))
        return next(iter(self._continuations or self._new_runs), None)

    def _enqueue_entry(self, entry: QueueEntry) -> None:
        entry.signal = Signal()
        (self._new_runs if entry.is_first_request else self._continuations)[entry] = None
        self._waiters_by_loop.setdefault(entry.signal.loop, _LoopWaiters(entry)).entries[entry] = None
        if entry.on_delay:
            for entries in self._unnotified.values():
                entries[entry] = None
        timeouts = [seconds for seconds in (entry.max_wait_seconds, entry.fallback_wait_seconds) if seconds is not None]
        if timeouts:
            heapq.heappush(self._deadlines, (entry.arrival_time + min(timeouts), next(self._sequence), entry))

    def _dequeue_entry(self, entry: QueueEntry, now: float) -> Signal:
        signal, entry.signal = entry.signal, None
        assert signal is not None
        waiters = self._waiters_by_loop[signal.loop]
        for entries in (self._new_runs, self._continuations, waiters.entries, *self._unnotified.values()):
            entries.pop(entry, None)
        if not waiters.entries:
            del self._waiters_by_loop[signal.loop]
        elif waiters.timer_owner is entry:
            # The newest waiter leaves last. The dispatch that follows every removal wakes it to start its timer.
            waiters.timer_owner, waiters.timer_deadline = next(reversed(waiters.entries)), math.inf
        if len(self._deadlines) > 2 * (len(self._new_runs) + len(self._continuations)):
            self._deadlines = [item for item in self._deadlines if item[2].signal]
            heapq.heapify(self._deadlines)
        blocked_start = max(entry.arrival_time, self._policy.blocked_start)
        entry.waited_seconds = max(0.0, min(now, self._policy.blocked_end) - blocked_start)
        return signal

    def _expire_entries(self, now: float) -> float:
        """Fail the entries that are blocked past their deadline. Return the next time at which one can be."""
        policy = self._policy
        if now >= policy.blocked_end:
            return math.inf
        earliest_send_time = max(now, policy.retry_time)
        while self._deadlines and self._deadlines[0][0] <= earliest_send_time:
            _, sequence_number, entry = heapq.heappop(self._deadlines)
            if entry.signal is None:
                continue
            deadline = self._get_deadline(entry, earliest_send_time)
            if deadline > earliest_send_time:
                heapq.heappush(self._deadlines, (deadline, sequence_number, entry))
            else:
                signal = self._dequeue_entry(entry, now)
                retry_after_seconds = policy.retry_time - now if policy.retry_time > now else None
                entry.error = ThrottleTimeoutError(policy.throttle, retry_after_seconds)
                signal.set()
        return self._deadlines[0][0] if self._deadlines else math.inf

    def _get_deadline(self, entry: QueueEntry, earliest_send_time: float) -> float:
        deadline, outage = math.inf, self._policy.outage
        if entry.max_wait_seconds is not None:
            deadline = max(entry.arrival_time, self._policy.blocked_start) + entry.max_wait_seconds
        if entry.fallback_wait_seconds is not None:
            # Without an overload this is a lower bound: one could begin with the next request.
            overload_start = earliest_send_time + _MIN_TIMER_SECONDS
            if outage and outage.overload_start is not None:
                overload_start = max(entry.arrival_time, outage.overload_start)
            deadline = min(deadline, overload_start + entry.fallback_wait_seconds)
        return deadline

    def _notify_entries(self, reason: Throttle, head_seconds: float, caller: QueueEntry | None) -> None:
        """Each entry is notified at most once per reason, so an alternating reason cannot wake the whole queue."""
        entries = self._unnotified[reason]
        while entries:
            queue_length = len(self._new_runs) + len(self._continuations)
            index = queue_length - len(entries)
            entry, _ = entries.popitem(last=False)
            if not entry.is_first_request:
                index = min(index, len(self._continuations) - 1)
            interval = self._policy.get_request_interval(self._get_estimate(entry))
            entry.pending_delay = reason, head_seconds + index * interval
            if entry is not caller:
                _wake_entry(entry)


def _wake_entry(entry: QueueEntry) -> None:
    if entry.signal:
        entry.signal.set()
