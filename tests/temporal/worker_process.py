"""A worker process for tests to kill: `worker_process.py ADDRESS QUEUE API_URL LEDGER_PATH`."""

import asyncio
import os
import sys
import time
from pathlib import Path

from temporal_support import make_worker
from temporalio.client import Client

from callstream import Agent, Context, events, tool
from callstream.testing import ScriptedAPI


def append_row(ledger_path, label, key="-"):
    with open(ledger_path, "a") as file:
        print(label, key, os.getpid(), file=file)


def charge(ctx: Context[str], name: str, blocks: bool = False) -> str:
    is_repeat = ctx.idempotency_key in Path(ctx.deps).read_text()
    append_row(ctx.deps, name, ctx.idempotency_key)
    if blocks and not is_repeat:
        time.sleep(600)
    return f"Charged {name}."


async def make_ledger_worker(address, queue, api_url, ledger_path):
    def record_event(run_id, event):
        if event == events.TextDelta("Hm.") or isinstance(event, events.ReplyDiscarded):
            append_row(ledger_path, type(event).__name__)

    tools = [charge, tool(charge, name="charge_once", idempotent=True)]
    child = Agent("claude-opus-4-8", tools=tools, client=ScriptedAPI().client(api_url))
    agent = child.with_options(tools=[*tools, child.as_tool("delegate", "Charges.")])
    options = {"deps": lambda run_id: ledger_path, "on_event": record_event, "heartbeat_timeout": 3}
    return make_worker(await Client.connect(address), queue, agent, **options)


async def main():
    await (await make_ledger_worker(*sys.argv[1:])).run()


if __name__ == "__main__":
    asyncio.run(main())
