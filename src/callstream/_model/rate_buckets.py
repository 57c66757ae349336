"""Local models of the server's rate limits: token buckets from response headers, and a rate inferred from 429s."""

import math
from collections.abc import Mapping
from typing import NamedTuple

# Requests do not reach the server at the intervals at which they were sent, so this much refill stays unused.
_JITTER_MARGIN_SECONDS = 0.15
_NO_MARGIN_COST_FACTOR = 1.05  # Replaces the margin where one request takes the whole bucket.
_MAX_RATE_REDUCTION = 0.7  # So that a 429 that is unrelated to the rate cannot collapse a measured rate.


class Reservation(NamedTuple):
    cost: float
    total_cost: float
    """The sum of all reservations up to and including this one."""
    concurrent_cost: float
    """The sum of the earlier reservations that were still open."""


class HeaderBucket:
    """Mirrors one `anthropic-ratelimit-{name}-*` bucket. It limits nothing until a response reports it."""

    def __init__(self, name: str, *, rounding_error: float, is_charged_on_arrival: bool = True) -> None:
        self.rate = 0.0
        """Units per second."""
        self._limit_header = f"anthropic-ratelimit-{name}-limit"
        self._remaining_header = f"anthropic-ratelimit-{name}-remaining"
        self._rounding_error = rounding_error
        self._is_charged_on_arrival = is_charged_on_arrival
        self._capacity = self._level = self._level_time = 0.0
        self._total_cost = self._open_cost = 0.0

    def get_ready_time(self, cost: float) -> float:
        """A cost above the capacity is ready when the bucket is full."""
        required_level = min(cost + self.rate * _JITTER_MARGIN_SECONDS, self._capacity)
        if required_level <= self._level:
            return -math.inf
        return self._level_time + (required_level - self._level) / self.rate

    def reserve_cost(self, cost: float, now: float) -> Reservation:
        has_margin = cost + self.rate * _JITTER_MARGIN_SECONDS <= self._capacity
        self._adjust_level(-cost if has_margin else -cost * _NO_MARGIN_COST_FACTOR, now)
        self._total_cost += cost
        reservation = Reservation(cost, self._total_cost, self._open_cost)
        self._open_cost += cost
        return reservation

    def settle_reservation(self, reservation: Reservation, actual_cost: float | None, now: float) -> None:
        self._open_cost -= reservation.cost
        if actual_cost is not None:
            self._adjust_level(reservation.cost - actual_cost, now)

    def apply_headers(self, headers: Mapping[str, str], reservation: Reservation, sent_time: float, now: float) -> bool:
        """Correct the model from a response. Return whether the headers show too little for another such request."""
        try:
            limit, remaining = float(headers[self._limit_header]), float(headers[self._remaining_header])
        except KeyError, ValueError:
            return False
        if not (1 <= limit < math.inf and math.isfinite(remaining)):
            return False
        self._adjust_level(0, now)
        is_first_report, self.rate = not self.rate, limit / 60
        # The limit may be enforced per second, so only the highest reported level is known to be a safe burst.
        charged_cost = reservation.cost if self._is_charged_on_arrival else 0
        self._capacity = min(limit, max(self._capacity, self.rate, remaining + charged_cost))

        # `remaining` is stale, and concurrent requests reach the server in any order, so it gives only bounds.
        reported_level = remaining - (self._total_cost - reservation.total_cost)
        refill = self.rate * (now - sent_time)
        lower_bound = reported_level - reservation.concurrent_cost - (reservation.cost - charged_cost)
        upper_bound = max(0, reported_level + refill + self._rounding_error)
        if is_first_report:
            # A request that would overdraw the bucket on arrival is rejected, but output can overdraw it.
            level = max(0, lower_bound + refill) if self._is_charged_on_arrival else lower_bound
        else:
            level = min(max(self._level, lower_bound - self._rounding_error), upper_bound)
        self._level = min(level, self._capacity)
        return remaining < reservation.cost + self._rounding_error

    def _adjust_level(self, amount: float, now: float) -> None:
        if self.rate:
            refilled_level = min(self._capacity, self._level + self.rate * (now - self._level_time))
            self._level = min(self._capacity, refilled_level + amount)
        self._level_time = now


class AdaptiveRate:
    """Paces requests after a 429 that no header predicted: there are none, or another process shares the limit.

    The rate starts just below `base_rate` and grows quadratically with each success, so it stays near the estimate
    for a while and then leaves a wrong estimate quickly.
    """

    def __init__(self, base_rate: float, now: float, *, is_measured: bool) -> None:
        self._base_rate = base_rate
        self._is_measured = is_measured
        self._success_count = 0
        # The success count at which the rate reaches `base_rate`. A guess is left sooner than a measurement.
        self._plateau_count = max(5, 2 * base_rate) if is_measured else base_rate
        self._burst_seconds = 0.8 if is_measured else 0.1
        self._paid_until = now

    @property
    def rate(self) -> float:
        return self._base_rate * (0.9 + 0.1 * (self._success_count / self._plateau_count) ** 2)

    @property
    def is_obsolete(self) -> bool:
        return self.rate > 10 * self._base_rate

    def with_measurement(self, measured_rate: float, now: float) -> AdaptiveRate:
        min_rate = _MAX_RATE_REDUCTION * self.rate if self._is_measured else 0
        return AdaptiveRate(max(measured_rate, min_rate), now, is_measured=True)

    def get_ready_time(self) -> float:
        return self._paid_until

    def record_request(self, now: float) -> None:
        self._paid_until = max(self._paid_until, now - self._burst_seconds) + 1 / self.rate

    def record_success(self) -> None:
        self._success_count += 1
