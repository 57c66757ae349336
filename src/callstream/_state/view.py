"""The messages of the next request: the history since its last summary, repaired, with its size in tokens."""

from collections.abc import Iterable, Sequence

from .._json import Json
from .reduction import BYTES_PER_TOKEN, estimate_tokens
from .repair import RequestMessages

_MAX_GROWTH_RATIO = 2.0
_MIN_PLAUSIBLE_RATIO = 1 / 8  # Some gateways report zero or a constant.


class RequestView:
    """The size is the API's last count, adjusted by the estimated size of what was added or removed since."""

    def __init__(self, prefix_bytes: int = 0) -> None:
        self.messages = RequestMessages()
        self.prefix_bytes = prefix_bytes
        self.background_tool_names: Sequence[str] | None = None
        self.has_reply = False
        self._message_tokens = 0
        self._last_report: tuple[float, float] | None = None  # The API's count, and the estimate at that time.
        self._growth_ratio = 1.0

    def add_message(self, message: Json) -> None:
        self.messages.add(message)
        self._message_tokens += estimate_tokens(message.get("content") or "")
        self.has_reply |= message["role"] == "assistant"

    def replace_messages(self, messages: Iterable[Json], *, keep_report: bool = True) -> None:
        self.messages, self._message_tokens, self.has_reply = RequestMessages(self.background_tool_names), 0, False
        self._last_report = self._last_report if keep_report else None
        for message in messages:
            self.add_message(message)

    def update_messages(self, messages: list[Json]) -> bool:
        """Replace the messages if they differ, and return whether they did."""
        if is_changed := messages != self.get_messages():
            self.replace_messages(messages)
        return is_changed

    def get_messages(self) -> list[Json]:
        return self.messages.get_messages()

    def report_tokens(self, token_count: float) -> None:
        estimate = self.estimate_tokens()
        self._last_report = (token_count, estimate) if token_count >= estimate * _MIN_PLAUSIBLE_RATIO else None
        if self._last_report is not None:  # Otherwise keep the ratio that a rejection has reported.
            self._growth_ratio = min(max(token_count / estimate, 1.0), _MAX_GROWTH_RATIO)

    def estimate_tokens(self) -> int:
        return self._message_tokens + self.prefix_bytes // BYTES_PER_TOKEN + 1

    def count_tokens(self) -> float:
        estimate = self.estimate_tokens()
        if self._last_report is None:
            return estimate * self._growth_ratio
        reported, estimate_then = self._last_report
        if estimate < estimate_then:
            return reported * estimate / estimate_then
        return reported + (estimate - estimate_then) * self._growth_ratio

    def estimate_excess(self, max_tokens: float) -> float:
        """Returns how many estimated tokens must be removed for `count_tokens` to be at most `max_tokens`."""
        if self._last_report is None:
            return self.estimate_tokens() - max_tokens / self._growth_ratio
        reported, estimate_then = self._last_report
        if max_tokens < reported:
            return self.estimate_tokens() - estimate_then * max_tokens / reported
        return self.estimate_tokens() - estimate_then - (max_tokens - reported) / self._growth_ratio

    def count_min_tokens(self, blocks: list[Json]) -> float:
        """Returns a lower bound, from the API's count, on the size of a request that holds nothing but `blocks`."""
        return self.count_tokens() - (self._message_tokens - estimate_tokens(blocks)) * _MAX_GROWTH_RATIO

    def count_standalone_tokens(self, blocks: list[Json]) -> float:
        """Returns the size of a request that holds nothing but `blocks`."""
        return (estimate_tokens(blocks) + self.prefix_bytes // BYTES_PER_TOKEN) * self._growth_ratio
