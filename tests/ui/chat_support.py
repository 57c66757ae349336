"""An app under test, and a minimal client for both protocols."""

import json
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace
from urllib.parse import quote, unquote

import anyio
import httpx2
import uvicorn
from support import make_agent

from callstream import Context, tool
from callstream.journal import MemoryJournal
from callstream.ui import ChatApp, ChatUser

PNG_DATA = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


async def authenticate(request):
    user_id = unquote(request.headers.get("x-user", "ada"))
    return ChatUser(user_id, deps=f"deps of {user_id}") if user_id else None


def make_tools(sent, gate):
    @tool(approval=True)
    async def send_mail(to: str, urgent: bool = False) -> str:
        """Send a mail."""
        sent.append(to)
        return f"Sent to {to}."

    @tool
    async def export(ctx: Context) -> str:
        """Export the data."""
        sent.append("export")
        ctx.progress("Halfway", done=1, total=2)
        await gate.wait()
        return f"Exported with {ctx.deps}."

    @tool(external=True)
    async def get_location() -> str:
        """Ask the browser for its location."""

    return [send_mail, export, get_location]


def make_chat(*script, journal=None, gate=None, extra_tools=(), app_options=None, **options):
    sent, journal, gate = [], MemoryJournal() if journal is None else journal, gate or anyio.Event()
    agent, api = make_agent(*script, tools=[*make_tools(sent, gate), *extra_tools], journal=journal, **options)
    app = ChatApp(agent, authenticate=authenticate, **(app_options or {}))
    transport = httpx2.ASGITransport(app)
    client = Client(httpx2.AsyncClient(transport=transport, base_url="http://chat.invalid", trust_env=False))
    return SimpleNamespace(app=app, agent=agent, api=api, sent=sent, journal=journal, gate=gate, client=client)


@asynccontextmanager
async def serve_app(app):
    """Serve `app` with uvicorn on loopback, on this event loop. Yields the URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server._serve, [listener])  # noqa: SLF001  `serve` would replace the signal handlers.
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True


def make_user_message(text, message_id=None):
    return {"id": message_id or f"id of {text}", "role": "user", "parts": [{"type": "text", "text": text}]}


def parse_events(response):
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def get_text(chunks):
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")


def get_tool_parts(message):
    return [part for part in message["parts"] if "toolCallId" in part]


def answer_approvals(message, approved=True, **fields):
    """Return `message` as the client posts it after the user has decided."""
    parts = [
        part | {"state": "approval-responded", "approval": part["approval"] | {"approved": approved} | fields}
        if part.get("state") == "approval-requested"
        else part
        for part in message["parts"]
    ]
    return message | {"parts": parts}


class Client:
    def __init__(self, http, user="ada", chat_id="c1"):
        self.http, self.chat_id, self.headers = http, chat_id, {"x-user": quote(user)}
        self.path = f"/vercel/{quote(chat_id, safe='')}"

    def with_ids(self, user, chat_id="c1"):
        return Client(self.http, user, chat_id)

    async def post_messages(self, *messages, **fields):
        body = {"id": self.chat_id, "messages": messages, "trigger": "submit-message"} | fields
        return await self.http.post("/vercel", json=body, headers=self.headers)

    async def post_ag_ui(self, *messages, **fields):
        body = {"threadId": self.chat_id, "runId": "r1", "messages": messages} | fields
        return await self.http.post("/ag-ui", json=body, headers=self.headers)

    async def send_text(self, text):
        return parse_events(await self.post_messages(make_user_message(text)))

    async def get_messages(self):
        return (await self.http.get(f"{self.path}/messages", headers=self.headers)).json()

    async def get_last_message(self):
        return (await self.get_messages())[-1]

    async def get_stream(self):
        return await self.http.get(f"{self.path}/stream", headers=self.headers)

    async def stop_run(self):
        return await self.http.post(f"{self.path}/cancel", json={}, headers=self.headers)

    async def wait_until_displayed(self, text):
        with anyio.fail_after(20):
            while text not in json.dumps(await self.get_messages()):
                await anyio.sleep(0.01)


class OpenRequest:
    """A request whose response is read one ASGI message at a time. Until then, the app's `send` blocks."""

    def __init__(self, app, path, body=None):
        self._app, self._body = app, [] if body is None else [json.dumps(body).encode()]
        self._scope = {"type": "http", "method": "GET" if body is None else "POST", "path": path, "query_string": b""}
        self._scope |= {"headers": [(b"content-type", b"application/json")]}
        self._sender, self._receiver = anyio.create_memory_object_stream()
        self._disconnected = anyio.Event()
        self.events = []

    async def _receive(self):
        if self._body:
            return {"type": "http.request", "body": self._body.pop()}
        await self._disconnected.wait()
        return {"type": "http.disconnect"}

    async def _run_app(self):
        with self._sender:
            await self._app(self._scope, self._receive, self._sender.send)

    async def read_until(self, text):
        with anyio.fail_after(20):
            async for message in self._receiver:
                body = message.get("body", b"").decode()
                self.events += [json.loads(line[6:]) for line in body.split("\n") if line.startswith("data: {")]
                if text in body:
                    return
        raise AssertionError(f"The stream ended without {text!r}: {self.events}")

    @classmethod
    @asynccontextmanager
    async def open(cls, app, path, body=None):
        """Leaving the block disconnects."""
        request = cls(app, path, body)
        with request._receiver:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(request._run_app)
                yield request
                request._disconnected.set()


def open_prompt(app, text="Go."):
    return OpenRequest.open(app, "/vercel", {"id": "c1", "messages": [make_user_message(text)]})


def open_stream(app):
    return OpenRequest.open(app, "/vercel/c1/stream")
