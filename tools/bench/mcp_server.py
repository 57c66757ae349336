"""The twelve tools as an MCP server on stdio."""

from mcp.server.mcpserver import MCPServer
from shop_tools import TOOLS

if __name__ == "__main__":
    server = MCPServer("shop", log_level="CRITICAL")
    for function in TOOLS:
        server.tool()(function)
    server.run()
