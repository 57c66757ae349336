"""A shop's help desk over SQLite: parallel calls, and a truncated reply that is retried without refunding twice.

No API key is required: a scripted model calls the real tools. With --live, the agent uses the Claude API.
"""

import sqlite3
import sys

import anyio
from pydantic import BaseModel

from callstream import Agent, Context, ToolError, events, tool
from callstream.testing import Call, ScriptedAPI


class Order(BaseModel):
    number: int
    item: str
    cents: int


@tool(read_only=True)
async def find_order(ctx: Context[sqlite3.Connection], number: int) -> Order:
    """Look up an order.

    Args:
        number: The number printed on the receipt.
    """
    await anyio.sleep(0.1)  # Simulates a database across the network.
    row = ctx.deps.execute("SELECT item, cents FROM orders WHERE number = ?", (number,)).fetchone()
    if row is None:
        raise ToolError(f"There is no order {number}.")
    return Order(number=number, item=row[0], cents=row[1])


@tool(lock=lambda number: number)
async def refund_order(ctx: Context[sqlite3.Connection], number: int, reason: str) -> str:
    """Refund an order in full."""
    ctx.deps.execute("INSERT INTO refunds VALUES (?, ?)", (number, reason))
    return f"Refunded order {number}."


def make_scripted_api() -> ScriptedAPI:
    return ScriptedAPI(
        ["I'll look both up.", Call("find_order", {"number": 17}), Call("find_order", {"number": 18})],
        [
            "Refunding both.",
            Call("refund_order", {"number": 17, "reason": "The teapot arrived with its spout broken off."}),
            Call("refund_order", {"number": 18, "reason": "Two of the four cups arrived cracked, in the same parcel."}),
        ],
        "Orders 17 and 18 are refunded, $42.00 in all.",
    )


async def main() -> None:
    shop = sqlite3.connect(":memory:")
    shop.executescript(
        "CREATE TABLE orders (number, item, cents); CREATE TABLE refunds (number, reason);"
        "INSERT INTO orders VALUES (17, 'teapot', 2400), (18, 'cups', 1800);"
    )
    agent = Agent(
        "claude-opus-4-8",
        tools=[find_order, refund_order],
        system="You run a shop's help desk.",
        client=None if "--live" in sys.argv else make_scripted_api().client(),
        max_tokens=30,  # Deliberately low, to trigger a retry. Omit it in production.
    )
    print("Model: Claude" if "--live" in sys.argv else "Model: scripted")

    running_count, in_text = 0, False
    async with agent.stream("Orders 17 and 18 arrived broken. Refund them.", deps=shop) as run:
        async for event in run:
            if in_text and not isinstance(event, events.TextDelta):
                print()
            in_text = isinstance(event, events.TextDelta)
            match event:
                case events.TextDelta(text=text):
                    print(repr(text)[1:-1], end="", flush=True)  # repr escapes control characters.
                case events.ToolStarted(name=name, input=input):
                    running_count += 1
                    print(f"  started  {name}({input['number']!r}), {running_count} running")
                case events.ToolFinished(name=name, content=content, seconds=seconds):
                    running_count -= seconds > 0
                    print(f"  finished {name}: {content!r}")
                case events.ReplyDiscarded(reason=reason):
                    print(f"  discarded this reply ({reason}): none of its calls ran; retrying")

    (refund_count,) = shop.execute("SELECT count(*) FROM refunds").fetchone()
    print(f"{refund_count} refunds in the database, after {run.result.usage.requests} requests")
    shop.close()


if __name__ == "__main__":
    anyio.run(main)
