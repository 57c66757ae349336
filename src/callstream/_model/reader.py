"""Read the body of a successful response into an assembler."""

import math
from collections.abc import Awaitable, Callable

import anthropic
import anyio
import jiter

from .assembler import Assembler
from .sse import MAX_REPLY_SIZE, BrokenStreamError, Decoder, ReplyTooLargeError
from .transport import ResponseStream

_DRAIN_TIMEOUT_SECONDS = 1.0
_LEADING_PADDING = b"\xef\xbb\xbf \t\r\n"  # The byte order mark and whitespace.


class UnexpectedBodyError(Exception):
    """A successful response holds neither events nor a message. A retry would reach the same server."""

    def __init__(self, stream: ResponseStream, description: str) -> None:
        response = stream.response
        super().__init__(
            f"Expected an event stream from {response.request.url.host}, but the HTTP {response.status_code} response "
            f"(content-type {response.headers.get('content-type')!r}) is {description}. Check the client's base_url "
            "and any proxy or gateway."
        )


class ReplyReader:
    """The idle timeout is the client's read timeout."""

    def __init__(self, stream: ResponseStream, assembler: Assembler) -> None:
        self._stream = stream
        self._assembler = assembler
        self._has_events = False
        self.has_content = False
        """Whether a content block has started, so that the request is billed even if it fails."""

    async def read_reply(self, after_chunk: Callable[[], Awaitable[None] | None]) -> None:
        """`after_chunk` may return an awaitable, which pauses reading until it completes."""
        # The format is sniffed, because gateways mislabel their bodies.
        first_chunk = b""
        async for chunk in self._stream.chunks:
            if first_chunk := chunk.lstrip(_LEADING_PADDING):
                break
        if first_chunk.startswith(b"<"):
            raise UnexpectedBodyError(self._stream, "HTML or XML")
        if first_chunk.startswith((b"{", b"[")):
            self._assembler.feed_message(await self._read_json(first_chunk))
        else:
            await self._read_events(first_chunk, after_chunk)
            if not self._has_events and "event" not in self._stream.response.headers.get("content-type", "event"):
                raise UnexpectedBodyError(self._stream, "not an event stream" if first_chunk else "empty")
        if self._assembler.stop_reason is None:
            raise BrokenStreamError("it ended before a stop reason")

    async def _read_events(self, chunk: bytes, after_chunk: Callable[[], Awaitable[None] | None]) -> None:
        decoder, assembler, chunks = Decoder(), self._assembler, self._stream.chunks
        with anyio.CancelScope() as scope:
            try:
                while chunk:
                    batch = decoder.feed(chunk)
                    if batch and not self.has_content:
                        self._has_events = True
                        self.has_content = any(event.get("type") == "content_block_start" for event in batch)
                    assembler.feed(batch)
                    if not assembler.is_ended:
                        if (pause := after_chunk()) is not None:
                            await pause
                    elif scope.deadline == math.inf:
                        # Reading to the end lets the connection be reused, but does not justify a long wait.
                        scope.deadline = anyio.current_time() + _DRAIN_TIMEOUT_SECONDS
                    chunk = await anext(chunks, b"")
            except anthropic.APIConnectionError:
                if not assembler.is_ended:
                    raise
        assembler.feed(decoder.finish())

    async def _read_json(self, first_chunk: bytes) -> object:
        """Return the message or error from a gateway that ignored `stream: true`."""
        content = bytearray(first_chunk)
        async for chunk in self._stream.chunks:
            content += chunk
            if len(content) > MAX_REPLY_SIZE:
                raise ReplyTooLargeError(f"its JSON body is larger than {MAX_REPLY_SIZE:,} bytes")
        try:
            body = jiter.from_json(bytes(content), allow_inf_nan=False)
        except ValueError as error:
            raise UnexpectedBodyError(self._stream, f"invalid JSON ({error})") from None
        match body:
            case {"content": list(), "stop_reason": str()} | {"error": dict() | str()}:
                return body
        raise UnexpectedBodyError(self._stream, "JSON that is not a complete Messages API message")
