"""A worker that serves a shop's help desk. Start one or more, then run client.py.

    temporal server start-dev --ip 127.0.0.1
    python examples/temporal/worker.py

It needs no key: a scripted model drives the real tools. With --live the same agent uses Claude.
"""

import asyncio
import os
import sys
from contextlib import suppress
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import Worker

from callstream import Agent, Context, ToolError, events, tool
from callstream.temporal import AgentPlugin
from callstream.testing import Call, ScriptedAPI, by_turn, last_results

PRICES = {17: 2400, 18: 1800}  # A substitute for a database that every worker can reach.


@tool(read_only=True)
async def get_price(ctx: Context[dict[int, int]], number: int) -> int:
    """Return the price of an order in cents."""
    if number not in ctx.deps:
        raise ToolError(f"There is no order {number}.")
    return ctx.deps[number]


@tool(approval=True)
async def refund(number: int, cents: int) -> str:
    """Refund an order."""
    return f"Refunded {cents} cents for order {number}."


def make_scripted_api() -> ScriptedAPI:
    """`by_turn` is stateless, so any worker can serve any turn."""
    return ScriptedAPI(
        by_turn(
            Call("get_price", {"number": 17}),
            Call("refund", {"number": 17, "cents": 2400}),
            lambda request: last_results(request)[0]["content"],
        )
    )


def print_event(run_id: str, event: events.Event) -> None:
    if isinstance(event, events.ToolFinished):
        print(f"{run_id!r}: {event.name!r} returned {event.content!r}", flush=True)


async def main() -> None:
    is_live = "--live" in sys.argv
    agent = Agent(
        "claude-opus-4-8", tools=[get_price, refund], client=None if is_live else make_scripted_api().client()
    )
    worker = Worker(
        await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "127.0.0.1:7233")),
        task_queue="shop",
        plugins=[AgentPlugin("help-desk", agent, deps=lambda run_id: PRICES, on_event=print_event)],
        graceful_shutdown_timeout=timedelta(seconds=30),  # Calls that are running at Ctrl-C may finish.
    )
    async with worker:
        print(f"Serving help-desk. Model: {'Claude' if is_live else 'scripted'}", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
