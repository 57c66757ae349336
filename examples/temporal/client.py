"""Start a run on the workers of worker.py, and decide on its refund. Pass a run id to continue an earlier run."""

import asyncio
import os
import sys

from temporalio.client import Client

from callstream import Approve, Deny
from callstream.temporal import RemoteAgent


async def main() -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "127.0.0.1:7233"))
    agent = RemoteAgent(client, "help-desk", task_queue="shop")
    run = agent.get(sys.argv[1]) if sys.argv[1:] else await agent.start("Order 17 arrived broken. Refund it.")
    print(run.run_id)

    while (result := await run.result()).pending:
        call = result.pending[0]
        print(f"Allow {call.name}({call.input!r})? [y/n] ", end="", flush=True)
        if not (answer := await asyncio.to_thread(sys.stdin.readline)):
            print("\nNo answer. The run stays paused: pass its id to this script to decide later.")
            return
        await run.decide(
            {call.id: Approve() if answer.strip().lower() == "y" else Deny("The operator denied the refund.")}
        )
    print(repr(result.text))


if __name__ == "__main__":
    asyncio.run(main())
