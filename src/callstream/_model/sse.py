"""Split a server-sent event stream into the API's events, a chunk at a time.

The SSE libraries decode line by line and are 2.5 times slower. This decoder splits whole frames and parses their bytes.
"""

from jiter import from_json

from .._json import Json

MAX_REPLY_SIZE = 32_000_000
"""No request can be larger, so a larger reply could never be sent back."""
_CARRIAGE_RETURN = ord("\r")  # Searching bytes for an int is several times faster than for bytes.


class BrokenStreamError(Exception):
    """The stream violated the API's grammar. The request can be retried."""


class ReplyTooLargeError(Exception):
    """The reply exceeded a documented size limit. The request is not retried."""


class Decoder:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []  # Of the incomplete frame.
        self._size = 0
        self._ends_with_carriage_return = False

    def feed(self, chunk: bytes) -> list[Json]:
        if self._ends_with_carriage_return or _CARRIAGE_RETURN in chunk:
            remainder = chunk.removeprefix(b"\n") if self._ends_with_carriage_return else chunk
            self._ends_with_carriage_return = chunk.endswith(b"\r")
            chunk = remainder.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self._pieces:
            ends_frame = b"\n\n" in chunk or (chunk.startswith(b"\n") and self._pieces[-1].endswith(b"\n"))
            if not ends_frame:
                self._buffer_piece(chunk)
                return []
            chunk, self._pieces, self._size = b"".join([*self._pieces, chunk]), [], 0
        frames = chunk.split(b"\n\n")
        if remainder := frames.pop():
            self._buffer_piece(remainder)
        events = []
        for frame in frames:
            try:  # Nearly every frame is one `event:` line and one `data:` line.
                event = from_json(frame.partition(b"\ndata:")[2], allow_inf_nan=False, cache_mode="keys")
            except ValueError:
                event = _parse_frame(frame)
            if type(event) is dict:
                events.append(event)
        return events

    def finish(self) -> list[Json]:
        """Return the last event if the server omitted the blank line after it."""
        try:
            return self.feed(b"\n\n\n")
        except BrokenStreamError:
            return []  # The body was truncated inside an event, which is detected as a missing stop reason.

    def _buffer_piece(self, piece: bytes) -> None:
        if piece:
            self._pieces.append(piece)
            self._size += len(piece)
        if self._size > MAX_REPLY_SIZE:
            raise ReplyTooLargeError(f"one event is larger than {MAX_REPLY_SIZE:,} bytes")


def _parse_frame(frame: bytes) -> object:
    lines = frame.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    data = b"\n".join(line[5:] for line in lines if line.startswith(b"data:")).strip()
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        # Comments and `[DONE]` are harmless. Skipping a malformed event would silently lose part of the reply.
        if "recursion limit" in str(error):
            raise ReplyTooLargeError("one event nests deeper than 200 levels") from None
        if data.startswith(b"{") or b"content_block" in frame:
            raise BrokenStreamError(f"an event is not valid JSON ({error})") from None
        return None
