"""An MCP server for test_mcp.py. It serves stdio, or streamable HTTP on the listening socket given as an argument."""

import os
import socket
import sys

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("test", log_level="CRITICAL")
cancellation_events = []


@server.tool()
def split(text: str) -> list[str]:
    """Split a text into words."""
    return text.split()


@server.tool()
async def hang(ctx: Context) -> str:
    cancellation_events.append(event := anyio.Event())
    try:
        await ctx.report_progress(1, 2, "Halfway.")
        await anyio.sleep_forever()
    finally:
        event.set()


@server.tool()
async def wait_for_cancellation() -> str:
    await cancellation_events[-1].wait()
    return "It was cancelled."


@server.tool()
async def die() -> str:
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        server.run()
    else:
        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
