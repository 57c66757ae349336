"""Read a JSON request, and write a turn as server-sent events."""

import itertools
import json
from collections.abc import AsyncIterator, Iterable
from typing import Any, NoReturn

import anyio
import pydantic_core
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from .._json import Json, to_json_value
from .._log import log_failure
from ._commands import RequestError
from ._encoder import TurnEncoder
from ._runs import Subscription

COMMON_HEADERS = {"cache-control": "no-store, no-transform", "x-content-type-options": "nosniff"}

_MEDIA_TYPE = "text/event-stream"
_KEEP_ALIVE_SECONDS = 15.0
_MIN_MERGE_SECONDS = 0.05
_MAX_MERGE_SECONDS = 1.0
_MERGE_SECONDS_PER_CHARACTER = 1e-5
"""A client parses a call's whole input again for each delta, so the interval grows with that input."""


def check_content_type(request: Request) -> None:
    """A page of another origin cannot send this type without a CORS preflight."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError(415, "Content-Type must be application/json.")


async def read_json_body(request: Request, max_bytes: int) -> Any:
    check_content_type(request)
    body = bytearray()
    async for chunk in request.stream():
        if len(body) + len(chunk) > max_bytes:
            raise RequestError(413, f"The request body exceeds the limit of {max_bytes:,} bytes.")
        body += chunk
    try:
        try:
            return pydantic_core.from_json(body, allow_inf_nan=False)
        except ValueError:  # It rejects lone surrogates, which a browser sends for a truncated emoji.
            return to_json_value(json.loads(body, parse_constant=_reject_constant))
    except ValueError, RecursionError:
        raise RequestError(400, "The request body is not valid JSON, or is nested too deeply.") from None


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON.")


def build_event_response(events: Iterable[Json]) -> Response:
    return Response(_encode_events(events), media_type=_MEDIA_TYPE, headers=COMMON_HEADERS)


def build_stream_response(subscription: Subscription, encoder: TurnEncoder) -> Response:
    headers = COMMON_HEADERS | encoder.headers | {"x-accel-buffering": "no"}
    return StreamingResponse(_stream_turn(subscription, encoder), media_type=_MEDIA_TYPE, headers=headers)


async def _stream_turn(subscription: Subscription, encoder: TurnEncoder) -> AsyncIterator[bytes]:
    """Each batch is encoded without a checkpoint, so it reflects one state of the view."""
    turn, events, last_write_time = encoder.turn, encoder.start_stream(), anyio.current_time()
    while turn.status == "running":
        version = subscription.get_version()
        batch = _encode_events(itertools.chain(events, encoder.encode_changes(turn)))
        if batch or anyio.current_time() - last_write_time >= _KEEP_ALIVE_SECONDS:
            yield batch or b": keep-alive\n\n"
            last_write_time = anyio.current_time()
        merge_seconds = _MIN_MERGE_SECONDS + encoder.streaming_input_length * _MERGE_SECONDS_PER_CHARACTER
        try:
            await subscription.wait_for_change(version, min(merge_seconds, _MAX_MERGE_SECONDS), _KEEP_ALIVE_SECONDS)
            turn = subscription.view.turns[turn.index]
        except Exception as error:
            log_failure("chat_stream_failed", error, run_id=subscription.chat.run_id)
            yield _encode_events(encoder.fail_stream("The server cannot continue this reply.")) + encoder.terminator
            return
    ending = encoder.fail_stream(turn.error_message) if turn.error_message else encoder.finish_stream()
    yield _encode_events(itertools.chain(events, encoder.encode_changes(turn), ending)) + encoder.terminator


def _encode_events(events: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % pydantic_core.to_json(event, inf_nan_mode="null") for event in events)
