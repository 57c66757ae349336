"""The default SDK clients. All runs on one event loop share one, which is closed when its last holder exits."""

import asyncio
import atexit
import functools
import math
import os
import re
import ssl
import sys
import urllib.request
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any
lazy import ctypes

import anthropic
import anyio
import anyio.lowlevel
import httpx2

CLOSE_TIMEOUT_SECONDS = 5

# The SDK lowers the read timeout of a stream to 300 s only on httpx2. An explicit value applies to both transports.
_TIMEOUT = httpx2.Timeout(600, connect=5, read=300)
# With the SDK's 5 s expiry, a slow tool or a pause between prompts would cost a TLS handshake.
_LIMITS = httpx2.Limits(max_connections=1000, max_keepalive_connections=1000, keepalive_expiry=30)
_UPLOAD_CHUNK_BYTES = 128 * 1024
_CLIENT_VARIABLE = re.compile(r"ANTHROPIC_|SSL_CERT_|OTEL_|(?i:\w+_proxy$)")
_PLAIN_HTTP_PROXY = re.compile(r"(http://)?[^/@]+/?")

type _Environment = tuple[tuple[str, str], ...]


@dataclass(slots=True)
class _SharedClient:
    client: anthropic.AsyncAnthropic
    holder_count: int = 0


# Keyed by event loop, then by the variables that a client reads at construction. Only a loop's own thread
# changes its entry, so no lock is needed.
_clients: dict[Hashable, dict[_Environment, _SharedClient]] = {}
_persistent_loops: set[asyncio.AbstractEventLoop] = set()


@asynccontextmanager
async def hold_default_client() -> AsyncIterator[anthropic.AsyncAnthropic]:
    """Yield the running event loop's default client, and keep it open until the block exits."""
    loop = anyio.lowlevel.current_token().native_token
    environment = tuple((name, os.environ.get(name, "")) for name in filter(_CLIENT_VARIABLE.match, os.environ))
    if (shared := _clients.get(loop, {}).get(environment)) is None:
        shared = _SharedClient(anthropic.AsyncAnthropic(http_client=_create_http_client(loop), timeout=_TIMEOUT))
        _clients.setdefault(loop, {})[environment] = shared
    shared.holder_count += 1
    try:
        yield shared.client
    finally:
        shared.holder_count -= 1
        if not shared.holder_count:
            await _close_idle_clients(loop, keep=shared if loop in _persistent_loops else None)


def keep_clients_open(loop: asyncio.AbstractEventLoop) -> None:
    """Keep the latest default client of `loop` open between runs. `loop` must run until the process exits."""
    _persistent_loops.add(loop)


async def _close_idle_clients(loop: Hashable, keep: _SharedClient | None = None) -> None:
    clients = _clients.get(loop, {})
    idle_keys = [key for key, shared in clients.items() if not shared.holder_count and shared is not keep]
    idle_clients = [clients.pop(key).client for key in idle_keys]
    if not clients:
        _clients.pop(loop, None)
    for client in idle_clients:
        with anyio.move_on_after(CLOSE_TIMEOUT_SECONDS, shield=True):
            await client.close()


@atexit.register
def _close_persistent_clients() -> None:
    for loop in _persistent_loops & _clients.keys():
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(_close_idle_clients(loop), loop).result(CLOSE_TIMEOUT_SECONDS)


def _leak_inherited_clients() -> None:
    """Prevent finalization in a forked child: it would unregister the parent's sockets from their shared epoll."""
    if _clients:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(_clients)))
    _clients.clear()
    _persistent_loops.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leak_inherited_clients)


def _create_http_client(loop: Hashable) -> httpx2.AsyncClient:
    # aiohttp has no SOCKS support, and the SDK passes it proxy credentials through a deprecated parameter.
    proxy_urls = [url for scheme, url in urllib.request.getproxies().items() if scheme in ("http", "https", "all")]
    use_aiohttp = isinstance(loop, asyncio.AbstractEventLoop) and all(map(_PLAIN_HTTP_PROXY.fullmatch, proxy_urls))
    ssl_context = _create_ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    return (_AiohttpClient if use_aiohttp else anthropic.DefaultAsyncHttpxClient)(verify=ssl_context, limits=_LIMITS)


@functools.lru_cache(maxsize=4)
def _create_ssl_context(*cache_key: str | None) -> ssl.SSLContext:
    """Cached because loading the certificates takes more CPU than a short run."""
    return httpx2.create_ssl_context()


class _AiohttpClient(anthropic.DefaultAioHttpClient):
    """Uploads large bodies in chunks: aiohttp has no write timeout, and warns about a `bytes` body above 1 MB."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if int(request.headers.get("content-length", 0)) <= _UPLOAD_CHUNK_BYTES:
            return await super().send(request, **options)
        with anyio.CancelScope() as scope:
            stream = _ChunkedUpload(await request.aread(), scope, request.extensions["timeout"].get("write"))
            upload = httpx2.Request(
                request.method, request.url, headers=request.headers, stream=stream, extensions=request.extensions
            )
            return await super().send(upload, **options)
        raise httpx2.WriteTimeout("The server stopped reading the request body.", request=request)


@dataclass
class _ChunkedUpload(httpx2.AsyncByteStream):
    """Cancels `scope` if writing one chunk takes longer than `write_timeout` seconds."""

    content: bytes
    scope: anyio.CancelScope
    write_timeout: float | None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for offset in range(0, len(self.content), _UPLOAD_CHUNK_BYTES):
            self.scope.deadline = anyio.current_time() + (self.write_timeout or math.inf)
            yield self.content[offset : offset + _UPLOAD_CHUNK_BYTES]
        self.scope.deadline = math.inf
