"""Tools written for the SDK's runner, unchanged: a `@beta_tool` function and the memory tool.

No API key is required: a scripted model calls the real tools. With --live, the agent uses the Claude API.
"""

import sys
import tempfile
from pathlib import Path

from anthropic import beta_tool
from anthropic.tools.memory import BetaLocalFilesystemMemoryTool

from callstream import Agent
from callstream.testing import Call, ScriptedAPI


@beta_tool
def get_weather(city: str) -> str:
    """Get the current weather."""
    return f"4 °C in {city}"


if __name__ == "__main__":
    live = "--live" in sys.argv
    print("Model: Claude" if live else "Model: scripted")
    note = {"command": "create", "path": "/memories/user.md", "file_text": "Lives in Oslo."}
    api = ScriptedAPI([Call("memory", note), Call("get_weather", {"city": "Oslo"})], "Noted. It is 4 °C there.")

    with tempfile.TemporaryDirectory() as directory:
        tools = [get_weather, BetaLocalFilesystemMemoryTool(directory)]
        agent = Agent("claude-opus-4-8", tools=tools, client=None if live else api.client())
        print(repr(agent.run_sync("Remember that I live in Oslo. How cold is it?").text))
        print("Memory:", [path.read_text() for path in Path(directory).rglob("*") if path.is_file()])
