"""Move data of any size through payloads that Temporal limits to 2 MB.

Large data leaves the workflow by paged queries, which are not part of its history. It enters by signals, and a
reference replaces it in the payload, so each record is in the history once. Temporal's external storage would need a
store to be set up, and would hold a copy of the transcript for each request.
"""

import functools
import itertools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from temporalio import workflow
from temporalio.client import WorkflowHandle

from . import _names
from ._rpc import retry_rpc

type Handle = WorkflowHandle[Any, Any]

PAGE_BYTES = 500_000  # Temporal warns at 512 KiB.
MAX_INLINE_BYTES = 1_000_000
"""For data that is not paged: one message from a client, or the input of one reply's calls."""
MAX_STEP_BYTES = 8_000_000
MAX_RUN_BYTES = 16_000_000
"""A history can reach twice the log's size before it continues as new, and Temporal terminates a workflow at 50 MB."""

_UPLOAD_TIMEOUT_SECONDS = 60


def make_payload(data: bytes) -> bytes:
    """Returns `data` if it fits in one page, and otherwise a reference to pass to `upload_pages`."""
    return data if len(data) <= PAGE_BYTES else f"@{uuid.uuid4().hex} {len(data)}".encode()


def is_reference(payload: bytes) -> bool:
    return payload.startswith(b"@")


async def upload_pages(handle: Handle, payload: bytes, data: bytes) -> None:
    for offset in range(0, _get_upload_size(payload), PAGE_BYTES):
        arguments = [payload, data[offset : offset + PAGE_BYTES], offset]
        await retry_rpc(functools.partial(handle.signal, _names.PAGE_SIGNAL, args=arguments))


async def download_log(handle: Handle, offset: int = 0) -> bytes:
    """The log is append-only, so its pages are consistent even while the run continues."""
    return await _download_pages(handle, _names.LOG_QUERY, offset)


async def download_input(handle: Handle, payload: bytes) -> bytes:
    """Resolve a payload from `Transfers.share_input`."""
    return await _download_pages(handle, _names.INPUT_QUERY, 0, payload) if is_reference(payload) else payload


class Transfers:
    """The workflow's side of uploads and downloads."""

    def __init__(self) -> None:
        self._uploads: dict[bytes, bytearray] = {}
        self._inputs: dict[bytes, bytes] = {}
        self._input_ids = itertools.count()

    def reserve_upload(self, reference: bytes, log_size: int) -> bool:
        """Concurrent large results must not overflow the history. If this fails, the run will pass MAX_RUN_BYTES."""
        if log_size + sum(map(_get_upload_size, {*self._uploads, reference})) > MAX_RUN_BYTES + MAX_STEP_BYTES:
            return False
        self._uploads.setdefault(reference, bytearray())  # Pages arrive first if the sender's update timed out.
        return True

    def add_page(self, reference: bytes, page: bytes, offset: int | None) -> None:
        """`offset` identifies a page that was sent twice. Version 1 sent none."""
        data = self._uploads.setdefault(reference, bytearray())
        if offset in (None, len(data)):
            data += page

    async def wait_for_upload(self, payload: bytes) -> bytes:
        """Raises `TimeoutError` if pages are missing. Only a workflow's start precedes its pages."""
        if size := _get_upload_size(payload):
            data = self._uploads.setdefault(payload, bytearray())
            if len(data) < size:
                await workflow.wait_condition(lambda: len(data) >= size, timeout=_UPLOAD_TIMEOUT_SECONDS)
        return self.take_upload(payload)

    def take_upload(self, payload: bytes) -> bytes:
        return bytes(self._uploads.pop(payload, b"")) if is_reference(payload) else payload

    @contextmanager
    def share_input(self, data: bytes, max_inline_bytes: int) -> Iterator[bytes]:
        """Yields an activity's payload: `data`, or a reference that can be downloaded until the block exits."""
        reference = b"@%d" % next(self._input_ids)
        self._inputs[reference] = data
        try:
            yield data if len(data) <= max_inline_bytes else reference
        finally:
            del self._inputs[reference]

    def get_input_page(self, reference: bytes, offset: int) -> bytes:
        return self._inputs[reference][offset : offset + PAGE_BYTES]


def _get_upload_size(payload: bytes) -> int:
    return int(payload.split()[1]) if is_reference(payload) else 0


async def _download_pages(handle: Handle, query: str, offset: int, *arguments: object) -> bytes:
    pages: list[bytes] = []
    while not pages or len(pages[-1]) == PAGE_BYTES:
        page_arguments = [*arguments, offset + PAGE_BYTES * len(pages)]
        pages.append(await retry_rpc(functools.partial(handle.query, query, args=page_arguments, result_type=bytes)))
    return b"".join(pages)
