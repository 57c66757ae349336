"""A help desk chat on ChatApp and the AI SDK's useChat. Building the page requires Node.js 26.

No API key is required: a scripted model calls the real tools. With --live, the agent uses the Claude API.
There is no login, so the server binds to loopback only.
"""

import argparse
import socket
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import uvicorn
from anthropic import AsyncAnthropic
from help_desk import create_agent
from page_build import PAGE_DIRECTORY, build_page
from scripted_model import create_scripted_client
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from callstream.ui import ChatApp, ChatUser

PAGE_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
}


def create_app(data_directory: Path, scripted_client: AsyncAnthropic | None) -> Starlette:
    """If `scripted_client` is None, the agent uses the Claude API."""

    async def authenticate(request: Request) -> ChatUser:
        # A deployed app verifies a session cookie here, and returns None if it is invalid.
        return ChatUser("local", deps=data_directory / "outbox.jsonl")

    chat = ChatApp(create_agent(data_directory / "conversations.sqlite", scripted_client), authenticate=authenticate)

    async def get_page(request: Request) -> Response:
        return FileResponse(PAGE_DIRECTORY / "index.html", headers=PAGE_HEADERS)

    async def get_overview(request: Request) -> Response:
        infos = await chat.list_conversations(await authenticate(request))
        conversations = [asdict(info) | {"updated": info.updated.isoformat()} for info in infos]
        return JSONResponse({"isScripted": scripted_client is not None, "conversations": conversations})

    return Starlette(
        routes=[
            Route("/", get_page),
            Mount("/assets", StaticFiles(directory=PAGE_DIRECTORY / "assets")),
            Route("/api/overview", get_overview),
            Mount("/api", chat),
        ],
        # Prevent DNS rebinding: a page on another host name that resolves to 127.0.0.1 would be same-origin.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
        lifespan=chat.lifespan,
    )


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Disconnect clients first, or Ctrl-C would wait for open streams. Their runs continue after a restart."""
        for connection in list(self.server_state.connections):
            connection.transport.close()
        await super().shutdown(sockets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--live", action="store_true", help="use the Claude API, with ANTHROPIC_API_KEY")
    parser.add_argument("--port", type=int, default=8000, help="0 selects a free port")
    parser.add_argument("--data", type=Path, help="the directory for the journal and the outbox")
    options = parser.parse_args()
    # Separate defaults, so that Claude never continues a scripted conversation.
    data_directory = options.data or Path(__file__).parent / "data" / ("live" if options.live else "scripted")
    build_page()
    data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    app = create_app(data_directory, None if options.live else create_scripted_client())
    try:
        listener = socket.create_server(("127.0.0.1", options.port))
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {options.port}: {error}. Select another port with --port.")
    with listener, suppress(KeyboardInterrupt):
        model = "Claude" if options.live else "scripted"
        print(f"Model: {model}. Open http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    main()
