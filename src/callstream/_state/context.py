"""Keep requests inside the context window: decide when to summarise, and when to reduce a request.

Sizes are fractions of the window. Between summaries a request only grows, unless the API rejects it.
"""

import math
from collections.abc import Callable, Sequence

from .._json import Json
from . import reduction, summaries
from .history import find_last_turn, to_blocks
from .records import Rejection, RunSettings
from .texts import Texts
from .view import RequestView

_SUMMARY_THRESHOLD = 0.8
_MAX_REQUEST_SIZE = 0.93  # The rest is for the reply.
_REDUCED_SIZE = 0.72  # Below the threshold, so that the model reads shortened results before they are summarised.
_SUMMARY_GAIN, _MIN_SUMMARY_GAIN = 0.2, 0.05
_MIN_REPLY_TOKENS = 1024
_MIN_WINDOW_TOKENS = 4096
_MAX_SUMMARY_ATTEMPTS = 2


class ContextWindow:
    def __init__(self, texts: Texts) -> None:
        self.view = RequestView()
        self.current_request: list[Json] = []
        """What the user has said since the last prompt. It is never left out."""
        self.has_summary = False
        self.summary_attempt_count = 0
        self.summary_messages: list[Json] = []
        """Of the latest request for a summary."""
        self._texts = texts
        self._model: Sequence[str] = ()
        self._window = math.inf
        self._reported_window = math.inf
        self._window_includes_reply = False
        self._uses_server_compaction = False
        self._summary_scale = 1.0
        self._follows_summary = False
        self._measured_request_tokens = self._accepted_tokens = 0.0

    def apply_settings(self, settings: RunSettings, model_index: int) -> None:
        windows = settings.context_windows
        window = min(windows[model_index], settings.limits.context_tokens or math.inf) if windows else math.inf
        model = settings.models[model_index : model_index + 1]
        if (model, window) != (self._model, self._window):
            self._model = model
            self._window, self._reported_window, self._window_includes_reply = window, math.inf, False
        self._uses_server_compaction = settings.uses_server_compaction
        self.view.prefix_bytes = settings.prefix_bytes
        if settings.background_tool_names != self.view.background_tool_names:
            self.view.background_tool_names = settings.background_tool_names
            self.view.replace_messages(self.view.get_messages())

    def add_message(self, message: Json) -> None:
        is_summary = summaries.is_summary_message(message)
        if is_summary or (self._uses_server_compaction and summaries.has_server_summary(message)):
            system_messages = [old for old in self.view.get_messages() if old["role"] == "system"]
            first = summaries.convert_to_user_message(message) if is_summary else message
            self.view.replace_messages(
                [first, *system_messages] if is_summary else [*system_messages, first], keep_report=False
            )
            self.has_summary, self._follows_summary = True, is_summary
            self.summary_attempt_count, self._summary_scale = 0, 1.0
        else:
            self.view.add_message(message)

    def start_prompt(self, blocks: list[Json]) -> None:
        self.current_request, self.summary_attempt_count = list(blocks), 0
        self._follows_summary, self._measured_request_tokens = False, 0.0

    def record_reply(self, context_tokens: int) -> None:
        self.view.report_tokens(context_tokens)
        self._accepted_tokens = self.view.count_tokens()
        if self._follows_summary:  # Only the API knows the size of a PDF in the current request.
            self._follows_summary = False
            self._measured_request_tokens = self.view.count_min_tokens(self.current_request)

    def get_max_tokens_cap(self) -> int | None:
        if not self._window_includes_reply:
            return None
        return max(int(self._reported_window - self.view.count_tokens() * 1.02), _MIN_REPLY_TOKENS)

    def prepare_request(self, *, can_summarize: Callable[[], bool]) -> bool:
        """Reduce the view if it cannot fit. Returns whether the request must ask for a summary."""
        window = self._get_window()
        if self.view.count_tokens() <= _SUMMARY_THRESHOLD * window:
            return False
        if self.view.count_standalone_tokens(self.current_request) > window:
            return False  # No reduction can help. The API decides, since this is only an estimate.
        if self.view.count_tokens() > _MAX_REQUEST_SIZE * window:
            self._fit_latest_results()
        if self.view.count_tokens() > _SUMMARY_THRESHOLD * window and self._is_summary_useful() and can_summarize():
            self.summary_messages = self._build_summary_messages()
            return True
        if self.view.count_tokens() > _MAX_REQUEST_SIZE * window and not self._uses_server_compaction:
            self._reduce_view()
        return False

    def _build_summary_messages(self) -> list[Json]:
        """The reduction applies to this request alone, and may shorten the current request, which is repeated after."""
        messages = self.view.get_messages()
        excess = self.view.estimate_excess(_MAX_REQUEST_SIZE * self._get_window() * self._summary_scale)
        if excess > 0:  # Start with the last turn, so that the cached prefix stays intact.
            parts = reduction.find_parts(messages, start=find_last_turn(messages))
            shortened, remainder = reduction.shorten_largest(
                messages, parts, excess, self._texts.render("text_omitted")
            )
            messages = shortened if remainder < 1 else reduction.reduce_messages(self._texts, messages, excess, set())
        request = RequestView()
        request.replace_messages([*messages, {"role": "user", "content": self._texts.render("summary_request")}])
        return request.get_messages()

    def _fit_latest_results(self) -> None:
        """If one turn's results take most of the window, a summary cannot make room for them."""
        messages = self.view.get_messages()
        parts = [p for p in reduction.find_parts(messages, start=find_last_turn(messages)) if p.is_tool_result]
        excess = self.view.estimate_excess(_REDUCED_SIZE * self._get_window())
        result_tokens = sum(part.token_count for part in parts if not part.is_media)
        if result_tokens - excess > (self.view.estimate_tokens() - excess) / 3:
            self.view.replace_messages(
                reduction.shorten_largest(messages, parts, excess, self._texts.render("text_omitted"))[0]
            )

    def _is_summary_useful(self) -> bool:
        if self._uses_server_compaction or self.summary_attempt_count >= _MAX_SUMMARY_ATTEMPTS:
            return False
        window, required = self._get_window(), self._count_required_tokens()
        # Beside a large request a smaller gain must do, or messages would be left out without a summary.
        min_gain = max(min(_SUMMARY_GAIN, (_MAX_REQUEST_SIZE - required / window) / 2), _MIN_SUMMARY_GAIN)
        return self.view.has_reply and self.view.count_tokens() - required > min_gain * window

    def recover_from_overflow(self, rejection: Rejection, was_summary: bool, can_summarize: Callable[[], bool]) -> bool:
        """Learn the real size from the rejection. Returns whether the next request will differ."""
        if self._window == math.inf:
            return False
        if rejection.token_limit:
            self._reported_window = rejection.token_limit
        elif not was_summary and self.view.count_tokens() / 2 <= self._accepted_tokens >= _MIN_WINDOW_TOKENS:
            # Some platforms give no counts. The window lies between the last accepted size and this one.
            self._reported_window = min(self._reported_window, self._accepted_tokens)
        window = self._get_window()
        if rejection.kind == "max_tokens" and rejection.token_count and rejection.token_limit:
            self._window_includes_reply = True
            if rejection.token_limit - rejection.token_count >= _MIN_REPLY_TOKENS:
                self.view.report_tokens(rejection.token_count)
                return True
        if was_summary:
            self._summary_scale *= 0.7
            return True
        # Without a count from the API, assume the smallest overflow. A second rejection reduces the request further.
        self.view.report_tokens(max(rejection.token_count or 1.1 * window, 1.01 * _SUMMARY_THRESHOLD * window))
        if self.view.count_standalone_tokens(self.current_request) > window and not self.view.has_reply:
            return self._reduce_view()
        estimate = self.view.estimate_tokens()
        if self.prepare_request(can_summarize=can_summarize):
            return True
        return self.view.estimate_tokens() < estimate or self._reduce_view()

    def _reduce_view(self) -> bool:
        window, required = self._get_window(), self._count_required_tokens()
        excess = self.view.estimate_excess(max(_REDUCED_SIZE * window, required + (window - required) / 3))
        return self.view.update_messages(
            reduction.reduce_messages(self._texts, self.view.get_messages(), excess, self.get_protected_identities())
        )

    def _get_window(self) -> float:
        return min(self._window, self._reported_window)

    def _count_required_tokens(self) -> float:
        return max(self.view.count_standalone_tokens(self.current_request), self._measured_request_tokens)

    def get_protected_identities(self) -> set[int]:
        return set(map(reduction.get_content_identity, self.current_request))


def find_current_request(messages: list[Json]) -> list[Json]:
    """Returns what the user said last in a history that is continued without a prompt."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "user":
            blocks = [block for block in to_blocks(messages[index]["content"]) if block["type"] != "tool_result"]
            if blocks:
                return blocks[1:] if index and summaries.is_summary_message(messages[index - 1]) else blocks
    return []
