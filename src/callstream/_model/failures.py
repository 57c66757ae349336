"""Classify the exception of a failed request. The state decides whether and when to retry."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Literal

import anthropic
import httpx2

from .._json import Json, truncate_text
from .._state.records import RequestFailed
from .assembler import StreamedAPIError
from .reader import UnexpectedBodyError
from .rejections import classify_rejection
from .sse import BrokenStreamError, ReplyTooLargeError

# An error inside a stream arrives with HTTP 200, so its status follows from its type.
_STATUS_BY_ERROR_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "enforced_spend_limit_reached": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
    # Bedrock's exception names, in lower case.
    "validationexception": 400,
    "modeltimeoutexception": 408,
    "modelstreamerrorexception": 424,
    "throttlingexception": 429,
    "internalserverexception": 500,
    "serviceunavailableexception": 503,
}
_TRANSIENT_STATUS_CODES = (408, 409, 429)
_TRANSIENT_ERROR_TYPES = ("modelstreamerrorexception",)
_OVERLOAD_ERROR_TYPES = ("overloaded_error", "serviceunavailableexception")
_MAX_MESSAGE_CHARS = 2000  # A proxy's error page can be very long, and each failure is stored.
_MISSING_KEY_MESSAGE = "No API key was found. Set the ANTHROPIC_API_KEY environment variable, or pass client= to Agent."


def convert_to_sdk_error(error: Exception, response: httpx2.Response | None) -> Exception:
    """Return the exception that the SDK would have raised if it had read the stream."""
    if response is not None and isinstance(error, StreamedAPIError):
        return anthropic.APIStatusError(str(error), response=response, body=error.args[0])
    if response is not None and isinstance(error, BrokenStreamError | httpx2.DecodingError):
        return anthropic.APIConnectionError(message=f"The stream broke: {error}.", request=response.request)
    return error


def classify_error(error: Exception, response: httpx2.Response | None) -> RequestFailed:
    """`response` is the successful response whose body was being read, if there was one."""
    cause = _find_sdk_cause(error)
    if isinstance(cause, anthropic.APIStatusError):
        return _classify_status_error(cause)
    headers = response.headers if response is not None else httpx2.Headers()
    reason, message = type(error).__name__, f"{type(error).__name__}: {error}"
    if isinstance(cause, anthropic.APIConnectionError):
        reason = "timeout_error" if isinstance(cause, anthropic.APITimeoutError) else "connection_error"
        message = cause.message
    elif isinstance(error, ReplyTooLargeError):
        reason, message = "reply_too_large", f"The reply was rejected because {error}."
    elif isinstance(error, UnexpectedBodyError):
        reason, message = "unexpected_response", str(error)
    elif isinstance(error, TypeError) and "authentication method" in str(error):
        reason, message = "authentication_error", _MISSING_KEY_MESSAGE
    return RequestFailed(
        reason,
        message,
        is_retryable=cause is not None and headers.get("x-should-retry") != "false",
        retry_after_seconds=_parse_retry_after(headers),
        request_id=get_request_id(headers),
    )


def get_request_id(headers: httpx2.Headers) -> str | None:
    request_id: str | None = headers.get("request-id") or headers.get("x-amzn-requestid")
    return request_id


def get_error_message(error: anthropic.APIStatusError) -> str:
    return str(_get_error_object(error).get("message") or error.message)


def _find_sdk_cause(error: BaseException | None) -> Exception | None:
    """As in the SDK's retry policy, middleware may wrap a retryable error with `raise ... from`."""
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        if isinstance(error, anthropic.APIStatusError | anthropic.APIConnectionError | anthropic.RetryableError):
            return error
        visited_ids.add(id(error))
        error = error.__cause__
    return None


def _classify_status_error(error: anthropic.APIStatusError) -> RequestFailed:
    headers, error_object, message = error.response.headers, _get_error_object(error), get_error_message(error)
    details = details if isinstance(details := error_object.get("details"), dict) else {}
    error_type = str(error_object.get("type") or headers.get("x-amzn-errortype", "").partition(":")[0]) or None
    type_key = (error_type or "").lower()
    is_mid_stream = error.response.is_success
    status_code = _STATUS_BY_ERROR_TYPE.get(type_key) if is_mid_stream else error.status_code

    is_transient = (
        status_code in _TRANSIENT_STATUS_CODES
        or (status_code or 0) >= 500
        or type_key in _TRANSIENT_ERROR_TYPES
        or (headers.get("x-should-retry") == "true" and not is_mid_stream)
    )
    is_spend_limit = "spend_limit" in f"{type_key} {details.get('error_code')}"
    is_retryable = is_transient and not is_spend_limit and headers.get("x-should-retry") != "false"
    throttle: Literal["rate_limit", "overload"] | None = None
    if is_retryable and status_code == 429:
        throttle = "rate_limit"
    elif is_retryable and (status_code == 529 or type_key in _OVERLOAD_ERROR_TYPES):
        throttle = "overload"

    reason = error_type or f"http_{error.status_code}"
    return RequestFailed(
        reason,
        f"The API answered {reason}: {truncate_text(message, _MAX_MESSAGE_CHARS)}",
        is_retryable=is_retryable,
        retry_after_seconds=_parse_retry_after(headers),
        request_id=get_request_id(headers),
        status_code=status_code,
        error_type=error_type,
        throttle=throttle,
        rejection=classify_rejection(status_code, message, details),
    )


def _get_error_object(error: anthropic.APIStatusError) -> Json:
    """Vertex wraps the body in a list, Bedrock omits the `error` key, and some gateways send a string under it."""
    body = error.body[0] if isinstance(error.body, list) and error.body else error.body
    error_object = body.get("error", body) if isinstance(body, dict) else None
    return error_object if isinstance(error_object, dict) else {"message": error_object}


def _parse_retry_after(headers: httpx2.Headers) -> float | None:
    for name, unit_seconds in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit_seconds) < math.inf:
                return seconds
    if retry_at := _parse_http_date(headers.get("retry-after")):
        # Measuring from the server's own date cancels any clock skew.
        return max((retry_at - (_parse_http_date(headers.get("date")) or datetime.now(UTC))).total_seconds(), 0.0)
    return None


def _parse_http_date(value: str | None) -> datetime | None:
    try:
        parsed = parsedate_to_datetime(value or "")
    except ValueError, OverflowError:
        return None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
