"""One HTTP attempt: wait for admission, send the request, read the response, and classify any failure."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import anthropic
import anyio
import httpx2

from .._state.records import RequestFailed
from .._state.tasks import RequestOptions
from .._usage import Usage
from .admission import Admission
from .assembler import Assembler
from .blocks import StreamedBlock
from .builder import Request
from .cache_warming import find_prefixes
from .failures import classify_error, convert_to_sdk_error
from .platforms import Client
from .rate_limiter import ThrottleTimeoutError
from .reader import ReplyReader
from .transport import open_stream

# This 429 concerns one request's schemas, not the rate limit that all runs share.
_SCHEMA_RATE_LIMIT_CODE = "schema_compilation_rate_limit_exceeded"


class Attempt:
    assembler: Assembler
    """Set together with `response`."""
    blocks: list[StreamedBlock]
    """Set once `send` has succeeded."""

    def __init__(self, client: Client, request: Request, options: RequestOptions) -> None:
        self._client = client
        self._options = options
        self._reader: ReplyReader | None = None
        self._final_usage: Usage | None = None
        self.request = request
        self.response: httpx2.Response | None = None
        """Only a response with a success status."""
        self.error: Exception | None = None

    def get_usage(self) -> Usage:
        """Return the usage so far. It can be called at any time, and after a cancellation."""
        if self._final_usage is not None:
            return self._final_usage
        if self.response is None:
            return Usage()
        return (
            self.assembler.get_usage().with_fixed_cost() if self._options.requires_price else self.assembler.get_usage()
        )

    async def send(
        self,
        *,
        create_assembler: Callable[[bool], Assembler],
        after_chunk: Callable[[], Awaitable[None] | None],
        on_delay: Callable[[str, float], None] | None,
        throttled_seconds: float,
    ) -> RequestFailed | None:
        """Return None on success.

        `create_assembler` receives whether the request uses resumption. `throttled_seconds` is the part of the
        options' wait limits that has already been spent.
        """
        body, is_first_request = self.request.body, self._options.is_first_request
        admission = Admission(
            self._client,
            body,
            is_first_request=is_first_request,
            prefixes=find_prefixes(body, is_first_request=True)
            if is_first_request
            else self.request.prefix.cacheable_prefixes,
            sdk_options=self.request.sdk_options,
            max_wait_seconds=_subtract_seconds(self._options.max_wait_seconds, throttled_seconds),
            fallback_wait_seconds=_subtract_seconds(self._options.fallback_wait_seconds, throttled_seconds),
            on_delay=on_delay,
        )
        try:
            async with admission:
                start_time = anyio.current_time()
                try:
                    await self._exchange(admission, create_assembler, after_chunk)
                    return None
                except Exception as error:
                    failure = self._record_failure(error, admission)
                    throttled_seconds += anyio.current_time() - start_time if failure.throttle else 0
        except ThrottleTimeoutError as error:
            self.error = error
            failure = RequestFailed(
                error.error_type,
                str(error),
                is_retryable=True,
                retry_after_seconds=error.retry_after_seconds,
                status_code=error.status_code,
                error_type=error.error_type,
                throttle=error.throttle,
            )
        return replace(failure, usage=self.get_usage(), waited_seconds=throttled_seconds + admission.waited_seconds)

    async def _exchange(
        self,
        admission: Admission,
        create_assembler: Callable[[bool], Assembler],
        after_chunk: Callable[[], Awaitable[None] | None],
    ) -> None:
        stream = await open_stream(self._client, self.request)
        try:
            admission.record_response(stream.response.headers)
            # The SDK's auto-resume middleware adds the field after this module has built the body.
            sent_betas = stream.response.request.headers.get("anthropic-beta", "")
            self.assembler = create_assembler("resumption" in self.request.fields or "resumption-" in sent_betas)
            self.response, self._reader = stream.response, ReplyReader(stream, self.assembler)
            await self._reader.read_reply(after_chunk)
            self.blocks = self.assembler.finish()
        finally:
            usage = self._final_usage = self.get_usage()
            admission.record_usage(
                input_tokens=usage.input_tokens + usage.cache_creation_input_tokens,
                output_tokens=usage.output_tokens,
                cache_tokens=usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            )
            await stream.close()

    def _record_failure(self, error: Exception, admission: Admission) -> RequestFailed:
        self.error = error = convert_to_sdk_error(error, self.response)
        failure = classify_error(error, self.response)
        if failure.throttle and getattr(error, "error_code", None) != _SCHEMA_RATE_LIMIT_CODE:
            headers = None
            if self.response is None and isinstance(error, anthropic.APIStatusError):
                headers = error.response.headers
            admission.record_throttle(failure.throttle, failure.retry_after_seconds, headers)
        if self._reader is not None and self._reader.has_content:
            # Unlike a 429 or 529, this attempt is billed, so it must count against `Limits.retries`.
            return replace(failure, throttle=None)
        return failure


def _subtract_seconds(limit_seconds: float | None, spent_seconds: float) -> float | None:
    return None if limit_seconds is None else max(limit_seconds - spent_seconds, 0.0)
