"""The process-wide registry of rate limiters and cache state, by server, credentials and model."""

import hashlib
import os
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx2

from .._json import Json
from .cache_warming import CacheWarmer
from .rate_limiter import RateLimiter

_MAX_ENDPOINT_COUNT = 1024  # The least recently used is evicted.
_MAX_WRAPPER_DEPTH = 8
_ACCOUNT_ATTRIBUTES = ("api_key", "auth_token", "aws_access_key", "aws_profile", "project_id", "workspace_id")
_ACCOUNT_HEADERS = {"x-api-key", "api-key", "authorization", "anthropic-workspace-id"}


class _EndpointKey(NamedTuple):
    host: str
    port: int | None
    transport_id: int | None
    digest: bytes
    """Of the URL, the credentials and the model, so that the registry holds no secret."""


@dataclass(slots=True)
class Endpoint:
    transport_reference: weakref.ref[Any] | None
    rate_limiter: RateLimiter = field(default_factory=RateLimiter)
    cache_warmer: CacheWarmer = field(default_factory=CacheWarmer)


_lock = threading.Lock()
_endpoints: OrderedDict[_EndpointKey, Endpoint] = OrderedDict()


def get_endpoint(client: Any, body: Json, sdk_options: Json) -> Endpoint:
    """`client` is any of the SDK's async clients. `sdk_options` can override its credentials and workspace."""
    url, transport = client.base_url, _find_in_process_transport(client)
    is_fast_mode = body.get("speed") == "fast"  # It has its own rate limits and its own cache entries.
    identity = [str(url), body["model"], is_fast_mode, sdk_options.get("workspace_id")]
    identity += [getattr(client, name, None) for name in _ACCOUNT_ATTRIBUTES]
    headers = (*client.default_headers.items(), *(sdk_options.get("extra_headers") or {}).items())
    identity += [value for name, value in headers if name.lower() in _ACCOUNT_HEADERS and type(value) is str]
    digest = hashlib.sha256(ascii(identity).encode()).digest()
    key = _EndpointKey(url.host, url.port, None if transport is None else id(transport), digest)
    with _lock:
        endpoint = _endpoints.get(key)
        # A new transport can have the id of one that was garbage collected.
        if endpoint is None or (endpoint.transport_reference and endpoint.transport_reference() is not transport):
            endpoint = _endpoints[key] = Endpoint(None if transport is None else weakref.ref(transport))
        _endpoints.move_to_end(key)
        if len(_endpoints) > _MAX_ENDPOINT_COUNT:
            _endpoints.popitem(last=False)
        return endpoint


def reset_loopback_port(port: int) -> None:
    """Discard what was learned from the previous server on this port."""
    with _lock:
        for key in [key for key in _endpoints if key.port == port and key.host in ("127.0.0.1", "localhost")]:
            del _endpoints[key]


def _find_in_process_transport(client: Any) -> object | None:
    """Return the transport if it is itself the server, as a mock is, or None if it reaches the network.

    Mocks commonly share a URL and a dummy key, and one test's 429 must not delay another test.
    """
    try:
        transport: object = client._client._transport_for_url(client.base_url)  # noqa: SLF001 (no public accessor)
    except AttributeError:
        return None
    for _ in range(_MAX_WRAPPER_DEPTH):
        # The SDK's aiohttp transport is in a private module that imports aiohttp.
        if type(transport) is httpx2.AsyncHTTPTransport or type(transport).__name__ == "AiohttpTransport":
            return None
        attributes = getattr(transport, "__dict__", {}).values()
        inner = next((value for value in attributes if isinstance(value, httpx2.AsyncBaseTransport)), None)
        if inner is None:
            break
        transport = inner
    return None if isinstance(transport, httpx2.AsyncHTTPTransport) else transport


def _reset_after_fork() -> None:
    """The parent's waiters do not exist in the child, and one of its threads may have held a lock."""
    global _lock, _endpoints
    _lock, _endpoints = threading.Lock(), OrderedDict()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
