"""Send one streaming request through the SDK's public routes, with the SDK's own retries off."""

import functools
import inspect
import json
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any, NamedTuple

import anthropic
import anyio
import httpx2
from anthropic.resources.messages import DEPRECATED_MODELS
from opentelemetry import trace

from .._json import Json
from .builder import Request
from .clients import CLOSE_TIMEOUT_SECONDS
from .platforms import Client
from .sse import BrokenStreamError

_BETA_HEADER = "anthropic-beta"
_HEADERS_BY_OPTION = {"user_profile_id": "anthropic-user-profile-id", "workspace_id": "anthropic-workspace-id"}
_OVERRIDABLE_ATTRIBUTES = {
    *("auth_headers", "default_headers", "default_query", "user_agent", "custom_auth"),
    *("close", "copy", "with_options"),
}
"""A subclass that overrides only these cannot observe which route a request takes."""
_REQUIRED_FIELDS = ("model", "max_tokens", "messages", "stream")


class ResponseStream(NamedTuple):
    """The receiver must call `close`."""

    response: httpx2.Response
    chunks: AsyncGenerator[bytes]

    async def close(self) -> None:
        """Release the connection, even during cancellation."""
        if inspect.getasyncgenstate(self.chunks) != inspect.AGEN_CLOSED or not self.response.is_closed:
            with anyio.move_on_after(CLOSE_TIMEOUT_SECONDS, shield=True):
                await self.chunks.aclose()
                await self.response.aclose()


async def open_stream(client: Client, request: Request) -> ResponseStream:
    send = _post_encoded if _can_post_directly(client, request) else _call_create
    if request.required_betas:
        request = replace(request, sdk_options=_add_required_betas(client, request))
    try:
        return await send(client, request)
    except anthropic.AuthenticationError:
        if not (isinstance(client, anthropic.AsyncAnthropic) and client.credentials is not None):
            raise
    # The SDK has discarded the expired access token, and relies on one retry to send its replacement.
    return await send(client, request)


def _add_required_betas(client: Client, request: Request) -> Json:
    """Return the SDK options with the required betas appended to whichever of the user's settings is in effect.

    The SDK does not merge them: `extra_headers` replaces `betas`, which replaces the client's default header.
    """
    options = dict(request.sdk_options)
    extra_headers = options.pop("extra_headers", None) or {}
    settings = [value for name, value in client.default_headers.items() if name.lower() == _BETA_HEADER]
    settings += [",".join(map(str, options["betas"]))] if "betas" in options else []
    settings += [value for name, value in extra_headers.items() if name.lower() == _BETA_HEADER]
    user_betas = settings[-1].split(",") if settings and isinstance(settings[-1], str) else []
    options["betas"] = list(dict.fromkeys(filter(None, [*map(str.strip, user_betas), *request.required_betas])))
    if other_headers := {name: value for name, value in extra_headers.items() if name.lower() != _BETA_HEADER}:
        options["extra_headers"] = other_headers
    return options


def _can_post_directly(client: Client, request: Request) -> bool:
    """Return whether `create` would only send the body. tests/model/test_routes.py compares the two routes."""
    client_class: type = type(client)
    return (
        _inherits_request_methods(client_class)
        and not client.middleware
        and request.sdk_options.get("extra_headers") != {}  # The documented way to select `create`.
        and request.fields["model"] not in DEPRECATED_MODELS  # `create` warns about these.
        and not _starts_sdk_span(client)
    )


@functools.lru_cache(maxsize=64)
def _inherits_request_methods(client_class: type) -> bool:
    """Return False for a class that could read or rewrite the JSON body, as the cloud clients do."""
    base = anthropic.AsyncAnthropic
    added_names = {name for cls in client_class.__mro__ if cls not in base.__mro__ for name in vars(cls)}
    return issubclass(client_class, base) and not any(
        hasattr(base, name) and not name.startswith("__") for name in added_names - _OVERRIDABLE_ATTRIBUTES
    )


def _starts_sdk_span(client: Client) -> bool:
    """Only `create` starts the SDK's span, whose attributes come from the JSON body."""
    options = client.open_telemetry
    # With a global tracer provider, every request is already inside one of callstream's spans.
    return options["traces"]["enabled"] and (
        options.get("tracer_provider") is not None or trace.get_current_span().get_span_context().is_valid
    )


async def _post_encoded(client: Client, request: Request) -> ResponseStream:
    """Bypass `create`, which copies and encodes the whole history for each request."""
    post: Any = client.post
    url, options = _build_messages_url(str(client.base_url)), _convert_to_post_options(request.sdk_options)
    response = await post(url, cast_to=httpx2.Response, content=request.encode_body(), options=options, stream=True)
    return ResponseStream(response, response.aiter_bytes())


@functools.lru_cache(maxsize=64)
def _build_messages_url(base_url: str) -> str:
    """The SDK would resolve a relative path in the same way, but for each request."""
    url = httpx2.URL(base_url)
    return str(url.copy_with(raw_path=url.raw_path + b"v1/messages"))


def _convert_to_post_options(sdk_options: Json) -> Json:
    """Return the options of `post` that are equivalent to these arguments of `create`."""
    headers = {header: sdk_options[name] for name, header in _HEADERS_BY_OPTION.items() if name in sdk_options}
    if "betas" in sdk_options:
        headers[_BETA_HEADER] = ",".join(map(str, sdk_options["betas"]))
    headers |= {name.lower(): value for name, value in (sdk_options.get("extra_headers") or {}).items()}
    timeout = sdk_options.get("timeout", anthropic.not_given)  # The SDK would deep-copy the default.
    return {"max_retries": 0, "headers": headers, "params": sdk_options.get("extra_query") or {}, "timeout": timeout}


async def _call_create(client: Client, request: Request) -> ResponseStream:
    body = request.body
    resource_class: Any = type(client.beta.messages)
    create = resource_class(_ClientWithoutRetries(client)).with_streaming_response.create
    required = {name: body[name] for name in _REQUIRED_FIELDS}
    response = await create(**required, extra_body=body, **request.sdk_options).__aenter__()
    if "amazon.eventstream" in response.headers.get("content-type", ""):  # Bedrock, unless the client has middleware.
        return ResponseStream(response.http_response, _convert_aws_frames(response))
    return ResponseStream(response.http_response, response.http_response.aiter_bytes())


class _ClientWithoutRetries:
    """A proxy that adds `max_retries=0` to each request.

    `client.with_options(max_retries=0)` would call the constructor, whose signature a subclass may have changed, and
    the copy would miss later changes to the client's credentials.
    """

    def __init__(self, client: Client) -> None:
        self._client: Any = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def post(self, path: str, *, options: Json, **arguments: Any) -> Any:
        return await self._client.post(path, options={**options, "max_retries": 0}, **arguments)


async def _convert_aws_frames(response: anthropic.AsyncAPIResponse[Any]) -> AsyncGenerator[bytes]:
    """Yield server-sent events. The SDK's JSON parser accepts values that cannot be sent back, so ours reparses."""
    try:
        async for event in await response.parse(to=anthropic.AsyncStream[object]):
            yield b"data: %b\n\n" % json.dumps(event).encode()
    except anthropic.AnthropicError, ImportError:
        raise
    except Exception as error:  # botocore has a separate type for a bad checksum, length and payload.
        raise BrokenStreamError(f"a frame is damaged ({type(error).__name__})") from error
