"""Model-generated code calls a client tool several times concurrently.

No API key is required: a scripted model simulates Claude and its container, and the tool is real. With --live, the
agent uses the Claude API.
"""

import sys

from callstream import Agent, tool
from callstream.testing import Reply, ScriptedAPI

CODE_EXECUTION_TYPE = "code_execution_20260120"
SALES = {"north": [120, 135, 160], "south": [200, 190, 205]}


@tool(allowed_callers=[CODE_EXECUTION_TYPE], read_only=True)
async def get_sales(region: str) -> list[int]:
    """Get the monthly sales of "north" or "south", as a JSON list of integers."""
    print(f"  get_sales({region!r})")
    return SALES[region]


def make_scripted_api() -> ScriptedAPI:
    program = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "..."}}
    call = {"type": "tool_use", "name": "get_sales", "caller": {"type": CODE_EXECUTION_TYPE, "tool_id": "srvtoolu_1"}}
    calls = [{**call, "id": f"toolu_{region}", "input": {"region": region}} for region in SALES]
    output = {"type": "code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": {"stdout": "north"}}
    return ScriptedAPI(Reply(program, *calls, container={"id": "container_1"}), [output, "The north grew most."])


if __name__ == "__main__":
    live = "--live" in sys.argv
    print("Model: Claude" if live else "Model: scripted")
    tools = [{"type": CODE_EXECUTION_TYPE, "name": "code_execution"}, get_sales]
    agent = Agent("claude-opus-4-8", tools=tools, client=None if live else make_scripted_api().client())
    print(repr(agent.run_sync("Which region grew most?").text))
