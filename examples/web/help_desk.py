"""The agent and its tools."""

import json
from pathlib import Path

import anyio
from anthropic import AsyncAnthropic

from callstream import Agent, Context, ToolError, tool
from callstream.journal import SQLiteJournal

SIMULATED_LATENCY_SECONDS = 1.0
CARRIERS = ["Northern Freight", "City Couriers", "Parcel Post"]
ORDERS = {
    17: {"item": "teapot", "customer": "ada@example.com", "status": "delivered"},
    18: {"item": "kettle", "customer": "grace@example.com", "status": "shipped"},
}


@tool(read_only=True)
def find_order(number: int) -> dict[str, str]:
    """Look up an order."""
    if number not in ORDERS:
        raise ToolError(f"Order {number} does not exist.")
    return ORDERS[number]


@tool(read_only=True)
async def track_parcel(ctx: Context[Path], number: int) -> str:
    """Get the location of an order's parcel."""
    order = find_order(number)
    for index, carrier in enumerate(CARRIERS):
        ctx.progress(f"Querying {carrier}", done=index, total=len(CARRIERS))
        await anyio.sleep(SIMULATED_LATENCY_SECONDS)
    return "delivered" if order["status"] == "delivered" else "at the local depot, due tomorrow"


@tool(approval=True, eager_input_streaming=True, lock="outbox")
async def send_email(ctx: Context[Path], to: str, subject: str, body: str) -> str:
    """Send an email to a customer."""
    async with await anyio.open_file(ctx.deps, "a") as outbox:  # A file replaces the mail server.
        await outbox.write(json.dumps({"to": to, "subject": subject, "body": body}) + "\n")
    await anyio.sleep(
        SIMULATED_LATENCY_SECONDS
    )  # If the run stops before this acknowledgement, the outcome is unknown.
    return "Sent."


def create_agent(journal_path: Path, client: AsyncAnthropic | None) -> Agent:
    return Agent(
        "claude-opus-4-8",
        tools=[find_order, track_parcel, send_email],
        system="You assist the staff of a shop's help desk. Be brief.",
        client=client,
        journal=SQLiteJournal(journal_path),
    )
