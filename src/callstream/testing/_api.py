"""The scripted API: validates each request, applies the simulated limits, and sends the script's next response."""

import json
import threading
import traceback
import uuid
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import anthropic
import httpx2

from .._json import Json
from .._model.cross_loop import SharedClock
from . import _transport
from ._cache import InputUsage, PromptCache
from ._prompt import count_tokens, list_prompt_blocks
from ._rate_limits import RateLimitBuckets
from ._render import Position, RenderedReply, RenderOptions, RequestContext
from ._rules import refusal
from ._script import HttpError, Raw, Reply, ScriptEntry, ScriptResponse
from ._thinking import verify_bindings
from ._transport import Response

_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 403: "permission_error"}
_ERROR_TYPES |= {404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error", 529: "overloaded_error"}
_NOMINAL_TOKENS_PER_MESSAGE = 10


class ScriptedAPI:
    """Each request consumes the next entry of the script. A function as the last entry serves all later requests.

    A reply truncated at `max_tokens` is sent again if the same messages are resent with a higher `max_tokens`.
    """

    def __init__(
        self,
        *script: ScriptEntry,
        fragment_chars: int = 12,
        pace: float = 0.0,
        chars_per_token: int = 4,
        close_cut_blocks: bool = False,
        max_tokens: int = 128_000,
        keep_requests: bool = True,
        first_byte_seconds: float = 0.0,
        cache: bool = False,
        min_cache_tokens: int = 1024,
        requests_per_minute: int | None = None,
        input_tokens_per_minute: int | None = None,
        output_tokens_per_minute: int | None = None,
        burst_seconds: float = 60.0,
        rate_limit_headers: bool = True,
        context_window: int | None = None,
        bind_thinking: bool = False,
    ) -> None:
        """
        Args:
            fragment_chars: The characters in each delta.
            pace: Seconds between events.
            chars_per_token: Converts characters to tokens. Input is counted this way only with `cache`,
                `input_tokens_per_minute` or `context_window`, and is otherwise 10 tokens per message.
            close_cut_blocks: Whether a truncated block gets its stop event. The real API does both.
            max_tokens: The model's maximum. A request above it is rejected.
            keep_requests: False keeps memory constant in long tests.
            first_byte_seconds: The delay before a successful response begins. Errors are immediate.
            cache: Simulate the prompt cache, and report its reads and writes in `usage`.
            min_cache_tokens: The shortest prefix that is cached.
            requests_per_minute: A token bucket for each model. A request above it gets a 429 with `retry-after`,
                and does not consume a script entry.
            input_tokens_per_minute: Likewise. Cache reads do not count.
            output_tokens_per_minute: Likewise. A reply is charged when it begins.
            burst_seconds: Each bucket's capacity, in seconds of refill. 1 enforces the limits per second.
            rate_limit_headers: Whether responses have the `anthropic-ratelimit-*` headers of those buckets.
            context_window: A longer prompt is rejected, and a reply that reaches it is truncated.
            bind_thinking: Reject a thinking block if the system prompt, tools or earlier messages have changed.
        """
        limits = {
            "requests": requests_per_minute,
            "input-tokens": input_tokens_per_minute,
            "output-tokens": output_tokens_per_minute,
        }
        self._limits_per_minute = {name: limit for name, limit in limits.items() if limit is not None}
        for name, limit in self._limits_per_minute.items():
            if not limit > 0:
                raise ValueError(f"{name.replace('-', '_')}_per_minute must be positive or None, got {limit!r}.")
        self.requests: list[Json] = []
        """The body of every request, rejected ones included."""
        self.headers: list[dict[str, str]] = []
        self.refusals: list[str] = []
        """The message of each 400 that the API's rules caused."""
        self.status_counts: Counter[int] = Counter()
        """The number of responses with each HTTP status."""
        self.output_tokens = 0
        """The billed total over all replies."""
        self.billed_input_tokens = 0.0
        """The total in base input tokens: a cache read counts 0.1, and a write 1.25 (5 minutes) or 2 (1 hour)."""
        self._script = deque(script)
        self._render_options = RenderOptions(fragment_chars, chars_per_token, close_cut_blocks)
        self._pace = pace
        self._max_tokens = max_tokens
        self._keep_requests = keep_requests
        self._first_byte_seconds = first_byte_seconds
        self._cache = PromptCache(min_cache_tokens) if cache else None
        self._burst_seconds = burst_seconds
        self._sends_rate_limit_headers = rate_limit_headers
        self._context_window = context_window
        self._binds_thinking = bind_thinking
        self._counts_input = cache or input_tokens_per_minute is not None or context_window is not None
        self._buckets_by_model: dict[str, RateLimitBuckets] = {}
        self._lock = threading.Lock()  # Guards the clock, the cache and the buckets. Never held while a script runs.
        self._clock = SharedClock()
        self._last_truncated: tuple[Json, Reply] | None = None
        self._resumable: dict[str, tuple[Reply, Position]] = {}
        self._has_paused = False
        self._script_error: HttpError | None = None
        # One object for all clients, because the rate limiter identifies an in-process server by its transport.
        self._transport = _transport.Transport(self._handle_request)

    def client(self, url: str | None = None, **options: Any) -> anthropic.AsyncAnthropic:
        """Return a real SDK client with a dummy key, connected in process or to the `url` from `serve`."""
        if "http_client" not in options:
            # Without trust_env=False, a proxy variable could route the request off this machine.
            transport = self.transport() if url is None else httpx2.AsyncHTTPTransport(verify=False)
            options["http_client"] = httpx2.AsyncClient(transport=transport, trust_env=False)
        return anthropic.AsyncAnthropic(api_key="scripted", base_url=url or "http://scripted.invalid", **options)

    def transport(self) -> httpx2.AsyncBaseTransport:
        """Return the in-process transport, for a custom client."""
        return self._transport

    def serve(self, port: int = 0) -> AbstractContextManager[str]:
        """Serve the script on 127.0.0.1 from a thread: `with api.serve() as url`."""
        return _transport.serve_on_loopback(self._handle_request, port)

    def _handle_request(self, body: bytes, headers: Mapping[str, str]) -> Response:
        request = json.loads(body)
        if self._keep_requests:
            self.requests.append(request)
            self.headers.append(dict(headers))
        response = self._build_response(request, headers)
        with self._lock:
            self.status_counts[response.status] += 1
            if self._limits_per_minute and self._sends_rate_limit_headers:
                now = self._clock.get_time()
                response.headers = self._get_buckets(request, now).build_headers(now) | response.headers
        return response

    def _build_response(self, request: Json, headers: Mapping[str, str]) -> Response:
        resumption_token = (request.get("resumption") or {}).get("token") or ""
        is_continuation = self._has_paused or resumption_token in self._resumable
        if message := refusal(request, max_tokens=self._max_tokens, continuing=is_continuation):
            return self._reject_request(message)
        prompt = list_prompt_blocks(request) if self._counts_input or self._binds_thinking else []
        signature_suffix, message = verify_bindings(request, prompt, headers) if self._binds_thinking else ("", None)
        if message:
            return self._reject_request(message)
        token_counts = [_NOMINAL_TOKENS_PER_MESSAGE * len(request["messages"])]
        if self._counts_input:
            token_counts = [count_tokens(item.block, self._render_options.chars_per_token) for item in prompt]
        input_tokens, window = sum(token_counts), self._context_window
        if window is not None and input_tokens > window:
            return self._reject_request(f"prompt is too long: {input_tokens} tokens > {window} maximum")

        with self._lock:
            now = self._clock.get_time()
            usage = InputUsage(input_tokens)
            if self._cache:
                usage = self._cache.compute_usage(request, prompt, token_counts, now)
            buckets = self._get_buckets(request, now)
            if error := buckets.admit_request(input_tokens - usage.read_tokens, now):
                return _build_error_response(error)
        resumed = self._resumable.pop(resumption_token, None)
        scripted, start = resumed or (self._pop_response(request), Position())
        if isinstance(scripted, HttpError):
            return _build_error_response(scripted)
        with self._lock:
            self.billed_input_tokens += usage.billed_tokens
            if self._cache:
                self._cache.write_entries(usage, now, now + self._first_byte_seconds)

        response = Response(200, _build_headers("text/event-stream", {}), [], self._pace, self._first_byte_seconds)
        if isinstance(scripted, Raw):
            response.items = [scripted.body] if isinstance(scripted.body, bytes) else scripted.body
            return response
        context = RequestContext(usage.to_json(), None if window is None else window - input_tokens, signature_suffix)
        rendered = self._render_reply(_to_reply(scripted), request, context, start)
        response.items = rendered.items

        def charge_output() -> None:
            with self._lock:
                buckets.charge_bucket("output-tokens", rendered.output_tokens, self._clock.get_time())

        response.on_start = charge_output if self._limits_per_minute else None
        return response

    def _reject_request(self, message: str) -> Response:
        self.refusals.append(message)
        return _build_error_response(HttpError(400, message))

    def _get_buckets(self, request: Json, now: float) -> RateLimitBuckets:
        model = request.get("model", "")
        if model not in self._buckets_by_model:
            self._buckets_by_model[model] = RateLimitBuckets(self._limits_per_minute, self._burst_seconds, now)
        return self._buckets_by_model[model]

    def _render_reply(self, reply: Reply, request: Json, context: RequestContext, start: Position) -> RenderedReply:
        rendered = RenderedReply(reply, request, context, self._render_options, start)
        self.output_tokens += rendered.output_tokens
        self._has_paused |= reply.stop in ("pause_turn", "compaction")
        if rendered.truncation and "resumption" in request:
            self._resumable[rendered.resumption_token] = (reply, rendered.truncation)
        self._last_truncated = (request, reply) if rendered.truncation else None
        return rendered

    def _pop_response(self, request: Json) -> ScriptResponse:
        if self._script_error:
            return self._script_error
        is_last_function = len(self._script) == 1 and callable(self._script[0])
        if self._last_truncated and not is_last_function:
            previous, reply = self._last_truncated
            if previous["messages"] == request["messages"] and previous["max_tokens"] < request["max_tokens"]:
                return reply
        if not self._script:
            return HttpError(400, "The script has no reply left for this request.")
        entry = self._script[0] if is_last_function else self._script.popleft()
        try:
            return entry(request) if callable(entry) else entry
        except BaseException as error:  # If it propagated, a failed assertion would be retried as a connection error.
            self._script_error = HttpError(400, f"The script failed:\n{''.join(traceback.format_exception(error))}")
            if isinstance(error, KeyboardInterrupt):
                raise
            return self._script_error


def by_turn(*entries: ScriptEntry) -> Callable[[Json], ScriptResponse]:
    """Return a script entry that indexes `entries` by the request's assistant message count, repeating the last.

    It is stateless, so it serves concurrent runs, and a run that is resumed in another process.
    """

    def select_response(request: Json) -> ScriptResponse:
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        entry = entries[min(turn, len(entries) - 1)]
        return entry(request) if callable(entry) else entry

    return select_response


def last_results(request: Json) -> list[Json]:
    """Return the `tool_result` blocks of a request's last message."""
    content = request["messages"][-1].get("content", [])
    return [] if isinstance(content, str) else [block for block in content if block["type"] == "tool_result"]


def _to_reply(scripted: Any) -> Reply:
    if isinstance(scripted, Reply):
        return scripted
    return Reply(*scripted) if isinstance(scripted, Sequence) and not isinstance(scripted, str) else Reply(scripted)


def _build_headers(content_type: str, overrides: Mapping[str, str]) -> dict[str, str]:
    overrides = {name.lower(): str(value) for name, value in overrides.items()}
    headers = {"request-id": f"req_{uuid.uuid4().hex[:24]}", "content-type": content_type}
    if "retry-after" not in overrides:
        headers["retry-after-ms"] = "1"  # The SDK and callstream both obey it, so tests of faults do not wait.
    return headers | overrides


def _build_error_response(error: HttpError) -> Response:
    details = {"details": {"error_code": error.code}} if error.code else {}
    error_type = error.type or _ERROR_TYPES.get(error.status, "api_error")
    body = json.dumps({"type": "error", "error": {"type": error_type, "message": error.message, **details}})
    return Response(error.status, _build_headers("application/json", error.headers), [body.encode()])
