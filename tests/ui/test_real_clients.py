"""The real `ai` and `@ag-ui/client` packages, under Node, against a `ChatApp` that is mounted in FastAPI."""

import shutil
import subprocess
from pathlib import Path

import anyio
import httpx2
import pytest
from chat_support import authenticate, make_chat, make_tools, serve_app
from fastapi import FastAPI
from filelock import FileLock
from support import get_result_contents, make_agent

from callstream import tool
from callstream.journal import MemoryJournal
from callstream.testing import Call, Fault, Pause, Thinking
from callstream.ui import ChatApp

pytestmark = [pytest.mark.anyio, pytest.mark.node, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
CLIENTS_DIRECTORY = Path(__file__).parent / "clients"
NOTE = "note " * 10 + "GATE " * 10


@pytest.fixture(scope="session")
def installed_clients():
    if not (shutil.which("node") and (npm := shutil.which("npm"))):
        pytest.skip("needs node and npm on PATH")
    installed_lock_path = CLIENTS_DIRECTORY / "node_modules" / ".installed-lock.json"
    with FileLock(CLIENTS_DIRECTORY / ".install.lock"):  # pytest-xdist workers share the directory.
        lock = (CLIENTS_DIRECTORY / "package-lock.json").read_bytes()
        if not installed_lock_path.exists() or installed_lock_path.read_bytes() != lock:
            options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
            subprocess.run([npm, "ci", *options], cwd=CLIENTS_DIRECTORY, check=True)
            installed_lock_path.write_bytes(lock)


@pytest.fixture(params=["vercel", "ag_ui"])
def run_scenario(request, installed_clients):
    async def run_script(name, chat):
        async def open_gate():
            chat.gate.set()

        app = FastAPI(lifespan=chat.app.lifespan)
        app.add_api_route("/gate", open_gate, methods=["POST"])
        app.mount("/api", chat.app)
        async with serve_app(app) as url:
            with anyio.fail_after(60):
                command = ["node", CLIENTS_DIRECTORY / f"{request.param}.mjs", url, name]
                process = await anyio.run_process(command, check=False)
        assert process.returncode == 0, process.stderr.decode()
        assert not chat.api.refusals

    return run_script


@tool
async def save_note(text: str) -> str:
    """Save a note."""
    return "Saved."


class GatedTransport(httpx2.AsyncBaseTransport):
    """Suspends a reply inside a call's input, where a script cannot hold a `Pause`."""

    def __init__(self, transport, gate):
        self._transport, self._gate = transport, gate

    async def handle_async_request(self, request):
        response = await self._transport.handle_async_request(request)

        async def generate_lines():
            for line in (await response.aread()).splitlines(keepends=True):
                if b"GATE" in line:
                    await self._gate.wait()
                yield line

        return httpx2.Response(response.status_code, headers=response.headers, content=generate_lines())


def make_unfinished_call(text):
    return Call("save_note", f'{{"text": "{text}', closed=False)


KEPT_REPLY = ["Kept. ", Call("save_note", {"text": "a"})]


async def test_streaming(run_scenario):
    reply = [Thinking("Hmm."), "Saving. ", Call("save_note", {"text": NOTE})]
    chat = make_chat(reply, "Done.", "Welcome.", extra_tools=[save_note])
    transport = GatedTransport(chat.api.transport(), chat.gate)
    agent = chat.agent.with_options(client=chat.api.client(http_client=httpx2.AsyncClient(transport=transport)))
    chat.app = ChatApp(agent, authenticate=authenticate)
    await run_scenario("streaming", chat)
    assert len(chat.api.requests) == 3


async def test_retraction(run_scenario):
    gate = anyio.Event()
    discarded = [
        Thinking("Wrong thought."),
        "Wrong.",
        make_unfinished_call("note Wrong"),
        Pause(gate.wait),
        Fault("drop"),
    ]
    await run_scenario("retraction", make_chat(KEPT_REPLY, discarded, "Right.", gate=gate, extra_tools=[save_note]))


async def test_approval(run_scenario):
    chat = make_chat([Call("send_mail", {"to": "bob"}), Call("send_mail", {"to": "eve"})], "Done.")
    await run_scenario("approval", chat)
    assert chat.sent == ["bob"]
    assert get_result_contents(chat.api.requests[1]) == ["Sent to bob.", "Not run: the user denied this call. No."]


async def test_child_approval(run_scenario):
    sent, calls = [], [Call("send_mail", {"to": name}, id=name) for name in ("bob", "eve")]
    child, _ = make_agent(*calls, "Both sent.", tools=make_tools(sent, None))
    delegate = child.as_tool("delegate", "Delegate a task.")
    await run_scenario(
        "child_approval", make_chat(Call("delegate", {"task": "Mail."}, id="parent"), "Done.", extra_tools=[delegate])
    )
    assert sent == ["bob", "eve"]


async def test_approval_of_a_background_child(run_scenario):
    sent, is_parent_replying, is_child_paused = [], anyio.Event(), anyio.Event()
    call = [Pause(is_parent_replying.wait), Call("send_mail", {"to": "bob"}, id="bob")]
    child, _ = make_agent(call, "Sent.", tools=make_tools(sent, None))

    async def wait_until_child_is_paused():
        is_parent_replying.set()
        await is_child_paused.wait()

    class ObservedJournal(MemoryJournal):
        async def append(self, run_id, records, status):
            await super().append(run_id, records, status)
            if any('"call_suspended"' in record for record in records):
                is_child_paused.set()

    chat = make_chat(
        Call("delegate", {"task": "Mail."}, id="parent"),
        [Pause(wait_until_child_is_paused), "Waiting. "],
        "Done.",
        extra_tools=[child.as_tool("delegate", "Delegate a task.", background=True)],
        journal=ObservedJournal(),
    )
    await run_scenario("background_approval", chat)
    assert sent == ["bob"]


async def test_external_tool(run_scenario):
    calls = [Call("save_note", {"text": "a"}), Call("get_location", id="location")]
    chat = make_chat(calls, "Done.", extra_tools=[save_note])
    await run_scenario("external", chat)
    assert get_result_contents(chat.api.requests[1]) == ["Saved.", "Oslo"]


async def test_reconnect(run_scenario):
    gate = anyio.Event()
    reply = [Thinking("Hmm."), "First. ", Pause(gate.wait), "Second."]
    chat = make_chat(KEPT_REPLY, reply, gate=gate, extra_tools=[save_note])
    await run_scenario("reconnect", chat)
    assert len(chat.api.requests) == 2


async def test_stop(run_scenario):
    chat = make_chat(Call("export"))
    await run_scenario("stop", chat)
    assert len(chat.api.requests) == 1
