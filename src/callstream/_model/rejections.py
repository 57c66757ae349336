"""Recognize the API errors from which a run can recover by changing its request."""

import re

from .._json import Json
from .._state.records import Rejection

# A history from another provider has thinking blocks with a foreign signature, or none.
_INVALID_THINKING = re.compile(
    r"bound to a different conversation|Invalid `signature` in `thinking`|thinking\.signature|signature is missing"
)
_MISSING_FILE = "File not found"
_MAX_TOKENS_OVERFLOW = re.compile(r"max_tokens`? exceeds? (?:the )?context limit(?:: (\d+) \+ \d+ > (\d+))?", re.I)
_CONTEXT_OVERFLOW = re.compile(
    r"(prompt|input) is too long|too many total text bytes|maximum context length|context.length.exceeded"
    r"|exceeds? the (available |model's )?context (size|window)",
    re.I,
)
_TOKEN_COUNTS = re.compile(r"(\d+) tokens > (\d+)")
_REQUEST_TOO_LARGE = re.compile(r"request.body.too.large|request.too.large|payload size exceeds", re.I)
_MEDIA_ERROR_CODES = ("image_dimensions_too_large", "media_download_failed", "media_processing_failed")
_MEDIA_ERROR = re.compile(
    r"\.(image|document|pdf)\.source\b|\.container_upload\b|could not process (the )?(image|pdf|document)"
    r"|\bimage (dimensions|exceeds|does not)"
    r"|\bPDF (pages|specified)|too (many|much) (images|documents|media)|unable to download the file",
    re.I,
)
_MAX_PIXELS = re.compile(r"(\d+) pixels")
# In a message, a path also names union members: `messages.2.content.0.tool_result.content.1.image.source`.
_BLOCK_PATH = re.compile(r"\bmessages\.(\d+)((?:(?:\.[a-z_]+)?\.content\.\d+)+)")


def classify_rejection(status_code: int | None, message: str, details: Json) -> Rejection | None:
    """`message` and `details` are the fields of the API's error object."""
    if status_code == 404 and _MISSING_FILE in message:
        return Rejection("media")
    if status_code not in (400, 413, 422):
        return None
    error_code = str(details.get("error_code", ""))
    if _INVALID_THINKING.search(message):
        return Rejection("thinking")
    if match := _MAX_TOKENS_OVERFLOW.search(message):
        return Rejection("max_tokens", **_parse_token_counts(match))
    if error_code in _MEDIA_ERROR_CODES or _MEDIA_ERROR.search(message):
        return _parse_media_rejection(message, details)
    if _CONTEXT_OVERFLOW.search(message):
        return Rejection("context", **_parse_token_counts(_TOKEN_COUNTS.search(message)))
    if status_code == 413 or _REQUEST_TOO_LARGE.search(f"{error_code} {message}"):
        return Rejection("size")
    return None


def _parse_token_counts(match: re.Match[str] | None) -> Json:
    return {"token_count": int(match[1]), "token_limit": int(match[2])} if match and match[1] else {}


def _parse_media_rejection(message: str, details: Json) -> Rejection:
    paths: list[list[str | int]] = []
    for message_index, block_path in _BLOCK_PATH.findall(str(details.get("paths") or message)):
        paths.append(["messages", int(message_index)])
        for block_index in re.findall(r"\d+", block_path):
            paths[-1] += ["content", int(block_index)]
    max_pixels = details.get("max_side_length_pixels")
    if type(max_pixels) is not int:
        max_pixels = int(match[1]) if (match := _MAX_PIXELS.search(message)) else None
    return Rejection("media", paths=paths, max_image_pixels=max_pixels)
