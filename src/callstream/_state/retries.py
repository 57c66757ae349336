"""The one retry layer: whether, when and on which model a failed request is tried again."""

from dataclasses import dataclass

from .budget import is_within_limit
from .records import RequestFailed, RunSettings

_FALLBACK_SECONDS = 10.0
_OVERLOADED_STATUS_CODE = 529
_MAX_TRUNCATION_RETRIES = 2  # Each is billed for the model's maximum of output tokens.
_MAX_RECOVERIES = 8


@dataclass(slots=True)
class Attempts:
    """The failed attempts at one reply."""

    settings: RunSettings
    model_index: int = 0
    delay_seconds: float = 0.0
    delay_reason: str = ""
    failure_count: int = 0
    _throttle_count: int = 0
    _truncation_count: int = 0
    _recovery_count: int = 0
    _throttled_seconds: float = 0.0
    _overloaded_seconds: float = 0.0

    def get_max_wait_seconds(self) -> float | None:
        timeout = self.settings.limits.retry_timeout
        return None if timeout is None else max(timeout - self._throttled_seconds, 0.0)

    def get_fallback_wait_seconds(self) -> float | None:
        has_next_model = self.model_index + 1 < len(self.settings.context_windows)
        return max(_FALLBACK_SECONDS - self._overloaded_seconds, 0.0) if has_next_model else None

    def schedule_retry(self, failure: RequestFailed) -> str | None:
        """Returns None if the request is to be retried, and otherwise the error message."""
        self.failure_count += 1 + failure.sdk_retry_count
        limits = self.settings.limits
        attempts = f" Gave up after {self.failure_count} attempts." if self.failure_count > 1 else ""
        if not failure.is_retryable or limits.retries == 0:
            return failure.message + attempts
        delay = failure.retry_after_seconds
        if delay is None:
            delay = 0.5 * 2 ** min(self.failure_count - 1, 4)
        if failure.throttle:
            self._throttle_count += 1
            self._throttled_seconds += failure.waited_seconds
            # A floor that grows from 1 ms to 5 s, so that a retry-after near 0 cannot cause a busy loop.
            delay = max(delay, 0.001 * 1.5 ** min(self._throttle_count - 1, 21))
        elif not is_within_limit(self.failure_count - self._throttle_count + failure.sdk_retry_count, limits.retries):
            if failure.status_code != _OVERLOADED_STATUS_CODE or self.get_fallback_wait_seconds() is None:
                return failure.message + attempts
            self._select_next_model()  # An overload after content has begun is billed, so it spends retries.
            return None
        max_wait = self.get_max_wait_seconds()
        if failure.throttle == "overload" and (fallback_wait := self.get_fallback_wait_seconds()) is not None:
            self._overloaded_seconds += failure.waited_seconds
            fallback_wait -= failure.waited_seconds
            if (failure.retry_after_seconds or 0) >= fallback_wait or not is_within_limit(delay, max_wait):
                self._select_next_model()
                return None
            delay = min(delay, fallback_wait)
        if max_wait is not None:
            if (failure.retry_after_seconds or 0) > max_wait or (failure.throttle and not max_wait):
                timeout = f"Limits.retry_timeout ({limits.retry_timeout:g} s)"
                return f"{failure.message}{attempts} The next attempt would start after {timeout}."
            delay = min(delay, max_wait) if failure.throttle else delay
        self.delay_seconds, self.delay_reason = delay, failure.throttle or failure.reason
        return None

    def allow_truncation_retry(self) -> bool:
        self._truncation_count += 1
        return self._truncation_count <= _MAX_TRUNCATION_RETRIES and is_within_limit(
            self._truncation_count, self.settings.limits.retries
        )

    def allow_recovery(self) -> bool:
        """A changed request is not a retry, so `Limits.retries` does not apply."""
        self._recovery_count += 1
        return self._recovery_count <= _MAX_RECOVERIES

    def _select_next_model(self) -> None:
        self.model_index += 1
        self._overloaded_seconds = self._throttle_count = self.failure_count = 0
