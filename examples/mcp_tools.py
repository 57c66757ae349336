"""Use an MCP server's tools and report their progress. Requires the `mcp` extra.

No API key is required: a scripted model calls a real in-process MCP server. With --live, the agent uses the Claude API.
"""

import sys

import anyio
from mcp import Client
from mcp.server.mcpserver import Context, MCPServer

from callstream import Agent, events
from callstream.mcp import mcp_tools
from callstream.testing import Call, ScriptedAPI

server = MCPServer("library", log_level="WARNING")


@server.tool()
async def count_words(texts: list[str], ctx: Context) -> int:
    """Count the words in some texts."""
    total = 0
    for done, text in enumerate(texts, 1):
        total += len(text.split())
        await ctx.report_progress(done, len(texts))
    return total


async def main() -> None:
    live = "--live" in sys.argv
    print("Model: Claude" if live else "Model: scripted")
    api = ScriptedAPI(Call("library_count_words", {"texts": ["to be", "or not to be"]}), "There are 6 words.")

    async with Client(server) as client:  # Or a URL, or StdioServerParameters.
        tools = await mcp_tools(client, "library", timeout=30)
        agent = Agent("claude-opus-4-8", tools=tools, client=None if live else api.client())
        async with agent.stream("How many words are in 'to be' and 'or not to be'?") as run:
            async for event in run:
                match event:
                    case events.ToolProgress(name=name, done=done, total=total):
                        print(f"  {name}: {done} of {total}")
                    case events.ToolFinished(name=name, content=content):
                        print(f"  {name}: {content!r}")
    print(repr(run.result.text))


if __name__ == "__main__":
    anyio.run(main)
