"""Record history-v2-edits.json and its expected outcome: `PYTHONPATH=tests python tests/temporal/record_history.py`.

Run it only while format version 2 is unreleased. Afterwards the fixture represents runs in flight.
"""

import asyncio
import json
import tempfile
from pathlib import Path

from support import make_agent
from temporal_server import TemporalServer
from temporal_support import make_worker
from temporalio.client import Client

from callstream import Approve, Limits, ToolResult, tool
from callstream.temporal import RemoteAgent
from callstream.testing import Call, HttpError

DIRECTORY = Path(__file__).parent


async def pay(cents: int) -> str:
    return f"Paid {cents}."


async def record_history(address):
    """A throttled request, an external call, a child agent with an edited approval, a user message and a timer."""
    child, _ = make_agent(Call("pay", {"cents": 500}), "Child done.", tools=[tool(pay, approval=True)])
    tools = [child.as_tool("delegate", "Pays."), tool(pay, external=True)]
    calls = [Call("delegate", {"task": "Pay."}), Call("pay", {"cents": 1})]
    agent, _ = make_agent(HttpError(429), calls, "Done.", tools=tools, limits=Limits(run_timeout=600))
    client = await Client.connect(address, identity="recorder")
    async with make_worker(client, "queue", agent, on_event=lambda run_id, event: None):
        run = await RemoteAgent(client, "agent", task_queue="queue").start("Go.", run_id="run")
        approval, external = (await run.result()).pending
        await run.send("In French.")
        await run.decide({approval.id: Approve(input={"cents": 400}), external.id: ToolResult("Paid by hand.")})
        result = await run.result()
    history = (await client.get_workflow_handle("run").fetch_history()).to_json_dict()
    usage = {"requests": result.usage.requests, "tool_calls": result.usage.tool_calls}
    expected = {"edits": {"transcript": result.messages, "pending": [], "usage": usage}}
    for name, content in (("history-v2-edits", history), ("history-v2-expected", expected)):
        (DIRECTORY / f"{name}.json").write_text(json.dumps(content, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, TemporalServer(Path(directory)) as server:
        asyncio.run(record_history(server.address))
