"""The two ways to reach a script: an in-process transport, and an HTTP server on loopback."""

import asyncio
import contextvars
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import anyio
import httpx2

from .._model.endpoints import reset_loopback_port
from ._render import StreamItem, encode_event
from ._script import Fault, Pause


@dataclass
class Response:
    status: int
    headers: dict[str, str]
    items: Sequence[StreamItem | bytes]
    pace: float = 0.0
    first_byte_seconds: float = 0.0
    on_start: Callable[[], None] | None = None

    async def wait_for_first_byte(self) -> None:
        if self.first_byte_seconds:
            await anyio.sleep(self.first_byte_seconds)
        if self.on_start:
            self.on_start()


RequestHandler = Callable[[bytes, Mapping[str, str]], Response]


async def _stream_body(
    response: Response, wait_for_disconnect: Callable[[], Awaitable[object]]
) -> AsyncIterator[bytes]:
    for item in response.items:
        if isinstance(item, Pause):
            await (item.until() if callable(item.until) else anyio.sleep(item.until))
        elif isinstance(item, Fault):
            if item.kind == "error":
                yield encode_event({"type": "error", "error": {"type": item.error, "message": "Scripted error."}})
            elif item.kind == "silence":
                await wait_for_disconnect()
            elif item.kind == "drop":
                raise httpx2.ReadError("The scripted connection was dropped.")
            return
        else:
            if response.pace:
                await anyio.sleep(response.pace)
            yield item if isinstance(item, bytes) else encode_event(item)


class Transport(httpx2.AsyncBaseTransport):
    def __init__(self, handle_request: RequestHandler) -> None:
        self._handle_request = handle_request

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await anyio.lowlevel.checkpoint()
        response = self._handle_request(await request.aread(), request.headers)
        await response.wait_for_first_byte()

        async def raise_read_timeout() -> None:
            with anyio.move_on_after(request.extensions.get("timeout", {}).get("read")):
                await anyio.sleep_forever()
            raise httpx2.ReadTimeout("The scripted connection sent no data before the read timeout.")

        return httpx2.Response(
            response.status, headers=response.headers, content=_stream_body(response, raise_read_timeout)
        )


@contextmanager
def serve_on_loopback(handle_request: RequestHandler, port: int) -> Iterator[str]:
    connections: set[asyncio.Task[None]] = set()

    def accept_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(task := loop.create_task(_serve_connection(handle_request, reader, writer)))
        task.add_done_callback(connections.discard)

    async def stop_server() -> None:
        server.close()
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)
        await loop.shutdown_asyncgens()

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="scripted-api", daemon=True)
    thread.start()
    try:
        start_coroutine = asyncio.start_server(accept_connection, "127.0.0.1", port, backlog=2048)
        # Use an empty context, or anyio would detect the caller's backend, which may be trio.
        server = contextvars.Context().run(asyncio.run_coroutine_threadsafe, start_coroutine, loop).result()
        try:
            bound_port = server.sockets[0].getsockname()[1]
            reset_loopback_port(bound_port)
            yield f"http://127.0.0.1:{bound_port}"
        finally:
            asyncio.run_coroutine_threadsafe(stop_server(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _serve_connection(
    handle_request: RequestHandler, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """The subset of HTTP/1.1 that the SDK needs: requests with content-length, and one chunk per event."""
    try:
        with suppress(ConnectionError, asyncio.IncompleteReadError, httpx2.ReadError):
            while True:
                lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[1:-2]
                headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
                response = handle_request(await reader.readexactly(int(headers.get("content-length", 0))), headers)
                await response.wait_for_first_byte()
                head = "".join(f"{name}: {value}\r\n" for name, value in response.headers.items())
                writer.write(f"HTTP/1.1 {response.status} \r\n{head}transfer-encoding: chunked\r\n\r\n".encode())
                async for chunk in _stream_body(response, wait_for_disconnect=reader.read):
                    writer.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunk else b"")
                    await writer.drain()
                writer.write(b"0\r\n\r\n")
    finally:
        writer.close()
