"""The API's three token buckets, for one model."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from ._script import HttpError


class _Bucket:
    def __init__(self, limit_per_minute: int, burst_seconds: float, now: float) -> None:
        self.limit_per_minute = limit_per_minute
        self.rate = limit_per_minute / 60
        self.level = self.capacity = max(1, self.rate * burst_seconds)
        self._level_time = now

    def refill_level(self, now: float) -> None:
        self.level = min(self.capacity, self.level + self.rate * (now - self._level_time))
        self._level_time = now


class RateLimitBuckets:
    def __init__(self, limits_per_minute: Mapping[str, int], burst_seconds: float, now: float) -> None:
        """The keys of `limits_per_minute` are among "requests", "input-tokens" and "output-tokens"."""
        self._buckets = {name: _Bucket(limit, burst_seconds, now) for name, limit in limits_per_minute.items()}

    def admit_request(self, input_tokens: int, now: float) -> HttpError | None:
        """Charge the request, or return its 429. A cost above a bucket's capacity needs a full bucket."""
        required_levels = {"requests": 1, "input-tokens": input_tokens, "output-tokens": 1}
        for name, bucket in self._buckets.items():
            bucket.refill_level(now)
            wait_seconds = (min(required_levels[name], bucket.capacity) - bucket.level) / bucket.rate
            if wait_seconds > 1e-6:
                message = f"This request would exceed the rate limit of {bucket.limit_per_minute} {name} per minute."
                return HttpError(429, message, headers={"retry-after": str(math.ceil(wait_seconds))})
        self.charge_bucket("requests", 1, now)
        self.charge_bucket("input-tokens", input_tokens, now)
        return None

    def charge_bucket(self, name: str, amount: int, now: float) -> None:
        if bucket := self._buckets.get(name):
            bucket.refill_level(now)
            bucket.level -= amount

    def build_headers(self, now: float) -> dict[str, str]:
        headers = {}
        for name, bucket in self._buckets.items():
            bucket.refill_level(now)
            remaining = int(max(0, bucket.level))
            full_time = datetime.now(UTC) + timedelta(seconds=(bucket.capacity - bucket.level) / bucket.rate)
            prefix = f"anthropic-ratelimit-{name}"
            headers[f"{prefix}-limit"] = str(bucket.limit_per_minute)
            headers[f"{prefix}-remaining"] = str(remaining if name == "requests" else round(remaining, -3))
            headers[f"{prefix}-reset"] = f"{full_time:%Y-%m-%dT%H:%M:%SZ}"
        return headers
