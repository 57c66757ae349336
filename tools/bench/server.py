"""A scripted Messages API on loopback. It runs in a separate process, so its CPU time is not measured.

It is stateless: the URL path names the workload, and the last call id in the request identifies the turn. This also
serves server-held threads, whose requests contain only the latest results.
"""

import asyncio
import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from workloads import CHILD_SYSTEM, CHILD_WORKLOAD, Workload, build_events, format_call_id, list_calls

SUMMARY_PREFIX = "The last completed call is "
_SUMMARY_REQUEST = b"Write a summary of this conversation"
_RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_BYTES_PER_TOKEN = 4


@contextlib.contextmanager
def run_server() -> Iterator[str]:
    """Yield the server's URL."""
    with subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def select_workload(url: str, workload: Workload) -> None:
    """Point every default client that this process creates from now on at `workload` on the server at `url`."""
    os.environ.update(ANTHROPIC_BASE_URL=url + workload.url_path, ANTHROPIC_API_KEY="scripted")


def _encode_response(events: list[dict[str, Any]]) -> list[bytes]:
    """Return one HTTP chunk per event."""
    frames = [f"event: {e['type']}\ndata: {json.dumps(e, separators=(',', ':'))}\n\n".encode() for e in events]
    chunks = [b"%x\r\n%s\r\n" % (len(frame), frame) for frame in frames]
    return [_RESPONSE_HEAD + chunks[0], *chunks[1:-1], chunks[-1] + b"0\r\n\r\n"]


@functools.cache
def _encode_turn(workload: Workload, turn: int) -> list[bytes]:
    return _encode_response(build_events(turn, workload.replies[turn], workload.fragment_chars))


def build_response(workload: Workload, body: bytes) -> list[bytes]:
    """Raises `ValueError` if the request lacks a tool result."""
    if CHILD_SYSTEM.encode() in body:
        workload = CHILD_WORKLOAD
    id_offset = body.rfind(b"toolu_")
    turn = int(body[id_offset + 6 : id_offset + 18]) + 1 if id_offset >= 0 else 0
    if workload.script == "compaction":
        # The summary replaces the history, so it carries the call id that identifies the turn.
        reply = [SUMMARY_PREFIX + format_call_id(turn - 1, 0)] if _SUMMARY_REQUEST in body else workload.replies[turn]
        return _encode_response(build_events(turn, reply, workload.fragment_chars, len(body) // _BYTES_PER_TOKEN))
    first_turn = turn - 1 if b'"previous_message_id"' in body else 0
    expected_count = sum(len(list_calls(reply)) for reply in workload.replies[first_turn:turn])
    if (result_count := body.count(b'"tool_result"')) != expected_count:
        raise ValueError(f"Request {turn + 1} has {result_count} tool results, expected {expected_count}.")
    return _encode_turn(workload, turn)


async def _handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            body = await reader.readexactly(int(re.findall(r"(?i)content-length: (\d+)", head)[0]))
            workload = Workload.parse_url_path(head.split()[1])
            try:
                chunks = build_response(workload, body)
            except ValueError as error:
                writer.write(f"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\n{error}".encode())
                return
            start_time = loop.time()
            for index, chunk in enumerate(chunks if workload.event_interval else [b"".join(chunks)]):
                await asyncio.sleep(start_time + index * workload.event_interval - loop.time())
                writer.write(chunk)


async def _serve_until_stdin_closes() -> None:
    server = await asyncio.start_server(_handle_connection, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # The pipe also closes if the parent is killed.


if __name__ == "__main__":
    asyncio.run(_serve_until_stdin_closes())
