"""The CPU time and memory of a `ChatApp` server while many clients stream at once.

The server is a process of its own: uvicorn, `ChatApp` and `SQLiteJournal`. The clients and the scripted Messages API
are in this process, so their work is not counted.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvicorn
from measure import get_peak_memory
from report import format_table
from starlette.requests import Request

from callstream import Agent
from callstream.journal import SQLiteJournal
from callstream.testing import ScriptedAPI
from callstream.ui import ChatApp, ChatUser

CLIENT_COUNT = 200
FRAGMENT_COUNT = 250
FRAGMENT_INTERVAL_SECONDS = 0.02
_FRAGMENT = "lorem ipsum "
_PATHS = {"AI SDK": "/vercel", "AG-UI": "/ag-ui"}


@dataclass
class _Counters:
    streaming_count: int = 0
    peak_streaming_count: int = 0
    delta_count: int = 0


def build_ui_table() -> str:
    """Returns a Markdown table with one row for each protocol."""
    columns = ["Protocol", "Peak streams", "Wall time", "Server CPU", "CPU per reply", "Idle RSS", "Peak RSS"]
    rows = []
    api = ScriptedAPI(
        lambda request: _FRAGMENT * FRAGMENT_COUNT,
        fragment_chars=len(_FRAGMENT),
        pace=FRAGMENT_INTERVAL_SECONDS,
        keep_requests=False,
    )
    with api.serve() as api_url:
        for name, path in _PATHS.items():
            print(f"ChatApp: {CLIENT_COUNT} {name} clients", file=sys.stderr)
            rows.append([name, *_measure_protocol(api_url, path)])
    return format_table([*columns, "Deltas per reply"], rows)


def _measure_protocol(api_url: str, path: str) -> list[str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
    environment |= {"ANTHROPIC_API_KEY": "scripted", "ANTHROPIC_BASE_URL": api_url, "NO_PROXY": "127.0.0.1"}
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(
            [sys.executable, __file__, directory], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        ) as server,
    ):
        assert server.stdin is not None and server.stdout is not None

        def read_server_usage() -> list[float]:
            server.stdin.write(b"\n")
            server.stdin.flush()
            return json.loads(server.stdout.readline())

        url = f"http://127.0.0.1:{int(server.stdout.readline())}{path}"
        asyncio.run(_run_clients(url, ["warm-up"]))  # Excludes lazy imports.
        (initial_cpu_seconds, idle_bytes), start_time = read_server_usage(), time.perf_counter()
        counters = asyncio.run(_run_clients(url, [f"chat-{index}" for index in range(CLIENT_COUNT)]))
        wall_seconds, (cpu_seconds, peak_bytes) = time.perf_counter() - start_time, read_server_usage()
    cpu_seconds -= initial_cpu_seconds
    return [
        str(counters.peak_streaming_count),
        f"{wall_seconds:.1f} s",
        f"{cpu_seconds:.1f} s",
        f"{cpu_seconds / CLIENT_COUNT * 1000:.0f} ms",
        f"{idle_bytes / 1e6:.0f} MB",
        f"{peak_bytes / 1e6:.0f} MB",
        f"{counters.delta_count / CLIENT_COUNT:.0f}",
    ]


async def _run_clients(url: str, chat_ids: list[str]) -> _Counters:
    counters = _Counters()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session, asyncio.TaskGroup() as tasks:
        for chat_id in chat_ids:
            tasks.create_task(_stream_reply(session, url, chat_id, counters))
    return counters


async def _stream_reply(session: aiohttp.ClientSession, url: str, chat_id: str, counters: _Counters) -> None:
    if url.endswith("/vercel"):
        body = {"id": chat_id, "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "Go."}]}]}
    else:
        body = {"threadId": chat_id, "runId": "r", "messages": [{"id": "m", "role": "user", "content": "Go."}]}
    deltas: list[str] = []
    async with session.post(url, json=body, raise_for_status=True) as response:
        async for line in response.content:
            if b'"delta":' in line:
                counters.streaming_count += not deltas
                counters.peak_streaming_count = max(counters.peak_streaming_count, counters.streaming_count)
                deltas.append(json.loads(line.removeprefix(b"data: "))["delta"])
    counters.streaming_count -= 1
    counters.delta_count += len(deltas)
    if "".join(deltas) != _FRAGMENT * FRAGMENT_COUNT:
        raise RuntimeError(f"Chat {chat_id!r} received an incomplete reply.")


async def _run_server(directory: Path) -> None:
    """Prints its port, and then its CPU time and peak RSS for each line of stdin. Exits when stdin closes."""

    async def authenticate(request: Request) -> ChatUser:
        return ChatUser("user")

    app = ChatApp(Agent("claude-opus-4-8", journal=SQLiteJournal(directory / "runs.db")), authenticate=authenticate)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    listener = socket.create_server(("127.0.0.1", 0), backlog=2 * CLIENT_COUNT)
    server_task = asyncio.create_task(server.serve([listener]))
    print(listener.getsockname()[1], flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps([time.process_time(), get_peak_memory()]), flush=True)
    server.should_exit = True
    await server_task


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(_run_server(Path(sys.argv[1])))
    else:
        print(build_ui_table())
