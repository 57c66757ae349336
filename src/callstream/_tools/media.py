"""The explicit types for results that are not text or data.

They are validated on construction, so that invalid media fails one call instead of every later request.
"""

import base64
import codecs
import os
import struct
from collections.abc import Buffer, Sequence
from contextlib import suppress
from typing import IO

from .._errors import ToolError
from .._json import Json, to_json_value

type BinarySource = Buffer | os.PathLike[str] | IO[bytes]

_MAX_IMAGE_BYTES = 3_750_000  # 5 MB as base64, the limit on Bedrock and Vertex.
_MAX_IMAGE_PIXELS = 8000
_MAX_FILE_BYTES = 15_000_000  # 20 MB as base64, the smallest request limit of any platform.


class Block:
    """One content block of a result. Return it alone, or in a list with strings and other blocks."""

    def __init__(self, block: Json) -> None:
        self.block: Json = to_json_value(block)

    def __repr__(self) -> str:
        return f"<{self.block.get('type')} block>"


class Image(Block):
    """A PNG, JPEG, GIF or WebP image: bytes, a `Path`, a binary file, or a URL for the API to fetch."""

    def __init__(self, data: BinarySource | None = None, *, url: str | None = None) -> None:
        if data is None:
            super().__init__({"type": "image", "source": _make_url_source(url)})
            return
        data = read_bytes(data)
        try:
            media_type, width, height = _parse_image_header(data)
        except ValueError, IndexError, struct.error:
            raise ToolError("The image is not a readable PNG, JPEG, GIF or WebP file.") from None
        if len(data) > _MAX_IMAGE_BYTES or not 0 < min(width, height) <= max(width, height) <= _MAX_IMAGE_PIXELS:
            raise ToolError(
                f"The image is {width} by {height} pixels and {len(data):,} bytes. "
                f"The limits are {_MAX_IMAGE_PIXELS} pixels a side and {_MAX_IMAGE_BYTES:,} bytes."
            )
        super().__init__({"type": "image", "source": _make_base64_source(media_type, data)})


class Document(Block):
    """Plain text as `str`, a PDF as `bytes`, a `Path` of a PDF or UTF-8 text file, or the URL of a PDF."""

    def __init__(
        self,
        data: str | BinarySource | None = None,
        *,
        url: str | None = None,
        title: str | None = None,
        citations: bool = False,
    ) -> None:
        if isinstance(data, os.PathLike):
            data = _decode_unless_pdf(read_bytes(data))
        if data is None:
            source = _make_url_source(url)
        elif isinstance(data, str):
            source = {"type": "text", "media_type": "text/plain", "data": data if data.strip() else "(empty)"}
        elif _is_pdf(data := read_bytes(data)):
            source = _make_base64_source("application/pdf", data)
        else:
            raise ToolError("The document is not a PDF file. Pass plain text as str.")
        title_field = {"title": title[:500]} if title else {}
        super().__init__({"type": "document", "source": source, **title_field, **_make_citations_field(citations)})


class SearchResult(Block):
    """Passages from one source. With `citations`, the model can cite each passage."""

    def __init__(self, *, source: str, title: str, text: str | Sequence[str], citations: bool = False) -> None:
        passages = [passage for passage in ([text] if isinstance(text, str) else text) if passage.strip()]
        content = [{"type": "text", "text": passage} for passage in passages or ["(empty)"]]
        metadata = {"source": source or "unknown", "title": title or "untitled"}
        super().__init__({"type": "search_result", **metadata, "content": content, **_make_citations_field(citations)})


def find_texts(block: Json) -> list[tuple[Json, str]]:
    """Return the location of each text in `block`, as a dict and a key."""
    if block["type"] == "search_result":
        return [(passage, "text") for passage in block["content"]]
    if block["type"] == "document" and block["source"]["type"] == "text":
        return [(block["source"], "data")]
    return [(block, "text")] if block["type"] == "text" else []


def read_bytes(source: BinarySource) -> bytes:
    """Return the content of `source`. A file that no request could hold is rejected without being read in full."""
    if isinstance(source, os.PathLike):
        with open(source, "rb") as file:
            return read_bytes(file)
    data = source.read(_MAX_FILE_BYTES + 1) if hasattr(source, "read") else source
    if not isinstance(data, Buffer):
        raise TypeError(f"data must be bytes, a pathlib.Path or a binary file, got {type(source).__name__}.")
    if len(content := bytes(data)) > _MAX_FILE_BYTES:
        raise ToolError(f"The file exceeds the limit of {_MAX_FILE_BYTES:,} bytes.")
    return content


def detect_encoding(data: bytes) -> str:
    """Return the encoding that the byte order mark of `data` indicates, or UTF-8."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024]


def _decode_unless_pdf(data: bytes) -> str | bytes:
    if data.lstrip().startswith(b"%PDF-"):
        return data
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := data.decode(detect_encoding(data))):
            return text
    if _is_pdf(data):  # The header may follow other bytes.
        return data
    raise ToolError("The document is neither a PDF file nor UTF-8 text.")


def _make_citations_field(enabled: bool) -> Json:
    return {"citations": {"enabled": True}} if enabled else {}


def _make_url_source(url: str | None) -> Json:
    if url is None or not url.startswith(("https://", "http://")):
        raise ValueError("data is None, so url must be an http or https URL.")
    return {"type": "url", "url": url}


def _make_base64_source(media_type: str, data: bytes) -> Json:
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}


def _parse_image_header(data: bytes) -> tuple[str, int, int]:
    """Return the media type, width and height. The API rejects a media type that does not match the bytes."""
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        width, height = struct.unpack_from(">II", data, 16)
        return "image/png", width, height
    if data.startswith((b"GIF87a", b"GIF89a")):
        width, height = struct.unpack_from("<HH", data, 6)
        return "image/gif", width, height
    if data.startswith(b"RIFF") and data[8:15] == b"WEBPVP8":
        if data[15:16] == b"X":
            return "image/webp", int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
        if data[15:16] == b"L":
            (bits,) = struct.unpack_from("<I", data, 21)
            return "image/webp", (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        width, height = struct.unpack_from("<HH", data, 26)
        return "image/webp", width & 0x3FFF, height & 0x3FFF
    offset = 2
    while data.startswith(b"\xff\xd8") and data[offset] == 0xFF:
        marker = data[offset + 1]
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):  # A frame header.
            height, width = struct.unpack_from(">HH", data, offset + 5)
            return "image/jpeg", width, height
        offset += 1 if marker == 0xFF else 2 + struct.unpack_from(">H", data, offset + 2)[0]
    raise ValueError("unknown format")
