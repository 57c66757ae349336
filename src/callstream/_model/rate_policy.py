"""Decide when the next request to one endpoint may be sent. No I/O, lock or clock: every method takes the time.

A request must pass four checks:

- the pause after a 429 or 529, and during an outage the interval between probes;
- the three buckets that the response headers report;
- the adaptive rate, if a 429 showed that the buckets are absent or insufficient;
- a slow-start window on unanswered requests, so that a burst cannot outrun the first 429. It also doubles on a
  timer, so a server that withholds its responses delays a burst by a logarithmic time and cannot deadlock it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .rate_buckets import AdaptiveRate, HeaderBucket, Reservation

type Throttle = Literal["rate_limit", "overload"]

_INITIAL_WINDOW = 32
_WINDOW_DOUBLING_SECONDS = 0.2  # About the round trip of a 429.
_FAST_WINDOW_DOUBLING_SECONDS = 0.05  # For an endpoint that reports its limits and has never throttled.
_DEFAULT_PAUSE_SECONDS = 0.5
_MIN_PAUSE_SECONDS = 0.001
_MAX_BACKOFF_SECONDS = 5.0
_MAX_SHARED_RETRY_AFTER_SECONDS = 3600.0  # One bad header must not disable the endpoint for the life of the process.
_PROBE_TIMEOUT_SECONDS = 2.0  # An unanswered probe blocks the next one for this long.
_STREAM_CONFIRMATION_SECONDS = 1.0  # After a mid-stream throttle, a stream must last this long to end the outage.
_REPEAT_INTERVAL_SECONDS = 10.0
_IDLE_RESET_SECONDS = 60.0
_MIN_GUESSED_REQUEST_COUNT = 2
_INITIAL_OUTPUT_TOKENS = 256
_SMOOTHING_FACTOR = 0.2


class RequestEstimate(NamedTuple):
    input_tokens: float
    is_first_request: bool


@dataclass(slots=True, eq=False)
class Permit:
    """One admitted request."""

    index: int
    sent_time: float
    estimate: RequestEstimate
    reservations: list[Reservation]
    was_queued: bool
    is_answered: bool = False
    is_accepted: bool = False


@dataclass(slots=True)
class Outage:
    """From a throttled request until the success of a later one."""

    first_index: int
    overload_start: float | None = None
    is_probing: bool = False
    is_mid_stream: bool = False
    probe_index: int = 0
    next_probe_time: float = -math.inf
    recovery_time: float = math.inf


class RatePolicy:
    def __init__(self) -> None:
        self.throttle: Throttle = "rate_limit"
        """The cause of the latest blocked interval."""
        self.blocked_start = self.blocked_end = -math.inf
        """The latest interval in which throttling blocked requests and none succeeded. It ends at inf while probing."""
        self.retry_time = -math.inf
        """The end of the server's retry-after."""
        self.outage: Outage | None = None
        self._backoff_end = -math.inf
        self._buckets = (
            HeaderBucket("requests", rounding_error=1),
            HeaderBucket("input-tokens", rounding_error=500),
            HeaderBucket("output-tokens", rounding_error=500, is_charged_on_arrival=False),
        )
        self._adaptive_rate: AdaptiveRate | None = None
        self._input_token_ratio = 1.0
        # By `is_first_request`: a first reply and a reply to tool results differ systematically in length.
        self._mean_output_tokens: dict[bool, float] = {}
        self._window: float = _INITIAL_WINDOW
        self._window_doubling_time: float | None = None
        self._unanswered_count = 0
        self._has_response = False
        self._last_index = 0
        self._last_sent_time = -math.inf
        self._recent_request_count = 0.0  # Decays with a time constant of one second.
        self._last_throttle_index = 0
        self._last_throttle_time = -math.inf

    @property
    def needs_input_estimate(self) -> bool:
        return not self._has_response or bool(self._buckets[1].rate)

    def get_ready_time(self, estimate: RequestEstimate, now: float) -> tuple[float, Throttle | None]:
        """Return when to ask again (`now` or earlier: send it) and the reason, which is None for slow start."""
        ready_time = max(self.retry_time, self._backoff_end)
        if (outage := self.outage) and outage.is_probing:
            if outage.recovery_time <= now:
                self._end_outage(now)
                ready_time = self.retry_time
            else:
                ready_time = min(max(ready_time, outage.next_probe_time), outage.recovery_time)
        if ready_time > now:
            return ready_time, self.throttle
        for bucket, cost in zip(self._buckets, self._get_costs(estimate), strict=True):
            if bucket.rate:
                ready_time = max(ready_time, bucket.get_ready_time(cost))
        if self._adaptive_rate:
            ready_time = max(ready_time, self._adaptive_rate.get_ready_time())
        if ready_time > now:
            return ready_time, "rate_limit"
        if self._unanswered_count >= self._window:
            if self._window_doubling_time is None:
                is_healthy = self._buckets[0].rate and not self._last_throttle_index
                interval = _FAST_WINDOW_DOUBLING_SECONDS if is_healthy else _WINDOW_DOUBLING_SECONDS
                self._window_doubling_time = now + interval
            if self._window_doubling_time > now:
                return self._window_doubling_time, None
            self._window, self._window_doubling_time = 2 * self._unanswered_count, None
        return now, None

    def get_request_interval(self, estimate: RequestEstimate) -> float:
        """Return the seconds between such requests at the sustained rate."""
        costs = zip(self._buckets, self._get_costs(estimate), strict=True)
        intervals = [cost / bucket.rate for bucket, cost in costs if bucket.rate]
        return max([*intervals, 1 / self._adaptive_rate.rate if self._adaptive_rate else 0.0])

    def reset_if_idle(self, now: float) -> None:
        """Discard what throttling implied, once it is too old to describe the server."""
        if now - max(self._last_sent_time, self.retry_time) > _IDLE_RESET_SECONDS:
            self._adaptive_rate = None
            if self.outage:
                self._end_outage(now)

    def admit_request(self, estimate: RequestEstimate, now: float, *, was_queued: bool) -> Permit:
        self._last_index += 1
        self._unanswered_count += 1
        self._recent_request_count = self._recent_request_count * math.exp(min(0, self._last_sent_time - now)) + 1
        self._last_sent_time = now
        if self._adaptive_rate:
            self._adaptive_rate.record_request(now)
        if self.outage:
            self.outage.probe_index, self.outage.next_probe_time = self._last_index, now + _PROBE_TIMEOUT_SECONDS
        costs = zip(self._buckets, self._get_costs(estimate), strict=True)
        reservations = [bucket.reserve_cost(cost, now) for bucket, cost in costs]
        return Permit(self._last_index, now, estimate, reservations, was_queued)

    def record_response(self, permit: Permit, headers: Mapping[str, str], now: float) -> None:
        self._mark_answered(permit)
        permit.is_accepted = self._has_response = True
        self._apply_headers(permit, headers, now)
        # One second of the request limit is a safe burst however the limit is enforced.
        self._window = max(self._window + 1, self._buckets[0].rate)
        if self._adaptive_rate and permit.index > self._last_throttle_index:
            self._adaptive_rate.record_success()
            if self._adaptive_rate.is_obsolete:
                self._adaptive_rate = None
        if (outage := self.outage) and permit.index > outage.first_index:
            if outage.is_mid_stream:
                outage.recovery_time = min(outage.recovery_time, now + _STREAM_CONFIRMATION_SECONDS)
            else:
                self._end_outage(now)

    def record_throttle(
        self, permit: Permit, throttle: Throttle, retry_after: float | None, headers: Mapping[str, str], now: float
    ) -> None:
        if retry_after is not None:
            retry_after = min(retry_after, _MAX_SHARED_RETRY_AFTER_SECONDS)
        is_mid_stream, permit.is_accepted = permit.is_accepted, False
        self._mark_answered(permit)
        is_bucket_empty = self._apply_headers(permit, headers, now)
        if retry_after is not None:
            self.retry_time = max(self.retry_time, now + retry_after)
        # Requests that were in flight together report one event, so only the first of them changes the estimates.
        is_new_event = permit.index > self._last_throttle_index
        if not (is_new_event or self.outage or now < self.retry_time):
            return

        if (outage := self.outage) is None:
            outage = self.outage = Outage(permit.index)
            self.blocked_start = now
        else:
            self.blocked_start += max(0, now - self.blocked_end)  # Time in which requests were paced is excluded.
            outage.is_probing |= is_new_event
        if throttle == "overload" and outage.overload_start is None:
            outage.overload_start, outage.is_probing = now, True
        self.throttle = "rate_limit" if outage.overload_start is None else "overload"
        outage.is_mid_stream, outage.recovery_time = is_mid_stream, math.inf
        if is_new_event:
            pause = _DEFAULT_PAUSE_SECONDS if retry_after is None else max(retry_after, _MIN_PAUSE_SECONDS)
            self._backoff_end = now + max(pause, min((now - self.blocked_start) / 2, _MAX_BACKOFF_SECONDS))
            outage.next_probe_time = -math.inf
            # An isolated 429's headers have corrected the buckets. A repeat shows that the buckets are insufficient.
            is_repeat = now - self._last_throttle_time < _REPEAT_INTERVAL_SECONDS
            if throttle == "rate_limit" and (is_repeat or self._adaptive_rate or not is_bucket_empty):
                self._estimate_rate(permit, pause, now)
            self._window, self._window_doubling_time = _INITIAL_WINDOW, None
            self._last_throttle_index, self._last_throttle_time = self._last_index, now
        self.blocked_end = math.inf if outage.is_probing else max(self.retry_time, self._backoff_end, now)

    def release_permit(self, permit: Permit, usage: tuple[int, int] | None, now: float) -> None:
        """`usage` is the input and output tokens that counted toward the limits, if known."""
        self._mark_answered(permit)
        if outage := self.outage:
            if permit.is_accepted and permit.index > outage.first_index:
                self._end_outage(now)
            elif permit.index == outage.probe_index:
                outage.next_probe_time = -math.inf
        actual_costs = (None, *usage) if usage else (None, None, None) if permit.is_accepted else (None, None, 0)
        for bucket, reservation, actual_cost in zip(self._buckets, permit.reservations, actual_costs, strict=True):
            bucket.settle_reservation(reservation, actual_cost, now)
        if usage and permit.is_accepted:
            input_tokens, output_tokens = usage
            if permit.estimate.input_tokens:
                # Clamped, so that one unexpected cache miss cannot inflate every later estimate.
                ratio = min(input_tokens / permit.estimate.input_tokens, 4 * max(self._input_token_ratio, 1))
                self._input_token_ratio += _SMOOTHING_FACTOR * (ratio - self._input_token_ratio)
            mean = self._mean_output_tokens.get(permit.estimate.is_first_request, output_tokens)
            self._mean_output_tokens[permit.estimate.is_first_request] = mean + _SMOOTHING_FACTOR * (
                output_tokens - mean
            )

    def _get_costs(self, estimate: RequestEstimate) -> tuple[float, float, float]:
        means = self._mean_output_tokens
        output_tokens = means.get(estimate.is_first_request, means.get(True, _INITIAL_OUTPUT_TOKENS))
        return 1, estimate.input_tokens * self._input_token_ratio, output_tokens

    def _mark_answered(self, permit: Permit) -> None:
        if not permit.is_answered:
            permit.is_answered = True
            self._unanswered_count -= 1
            if not self._unanswered_count:
                self._window_doubling_time = None

    def _apply_headers(self, permit: Permit, headers: Mapping[str, str], now: float) -> bool:
        """Return whether the headers report an empty bucket."""
        is_bucket_empty = False
        for bucket, reservation in zip(self._buckets, permit.reservations, strict=True):
            is_bucket_empty |= bucket.apply_headers(headers, reservation, permit.sent_time, now)
        return is_bucket_empty

    def _estimate_rate(self, permit: Permit, pause: float, now: float) -> None:
        accepted_count = permit.index - self._last_throttle_index - 1
        elapsed_seconds = permit.sent_time - self._last_throttle_time
        if self._adaptive_rate is None or not permit.was_queued:
            guessed_rate = max(self._recent_request_count, _MIN_GUESSED_REQUEST_COUNT) / min(pause, 1)
            self._adaptive_rate = None
            if header_interval := self.get_request_interval(permit.estimate):
                guessed_rate = max(guessed_rate, 1 / header_interval)
            self._adaptive_rate = AdaptiveRate(guessed_rate, now, is_measured=False)
        elif accepted_count and elapsed_seconds > 0:
            # The server's bucket was empty at both 429s, so what it accepted in between is its refill.
            self._adaptive_rate = self._adaptive_rate.with_measurement(accepted_count / elapsed_seconds, now)

    def _end_outage(self, now: float) -> None:
        self.outage, self._backoff_end = None, -math.inf
        self.blocked_end = max(min(self.blocked_end, now), self.retry_time)
