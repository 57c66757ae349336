"""Extract 2,000 invoices as typed values, with a progress bar and a running cost.

Interrupt it at any point, even with `kill -9`, and start it again: finished runs are read from the journal and are not
billed twice. Delete the output directory to start over.

No API key is required: a scripted model simulates the prompt cache and a rate limit, and the cost is what the real
model would charge for those tokens.
"""

import argparse
import re
from decimal import Decimal
from pathlib import Path

import anyio
from pydantic import BaseModel
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from callstream import Agent, Result, RunError, Usage
from callstream.journal import RunExists, SQLiteJournal
from callstream.testing import ScriptedAPI

MAX_CONCURRENT_RUNS = 100  # Bounds memory. The rate limit needs no setting: callstream reads it from the headers.
VENDOR_NAMES = [f"Vendor {index:03} Ltd" for index in range(400)]
SYSTEM = "Extract the invoice. Spell the vendor as in this list:\n" + "\n".join(VENDOR_NAMES)


class Invoice(BaseModel):
    number: int
    vendor: str
    total_cents: int


def make_document(number: int) -> str:
    return f"Invoice {number} from {VENDOR_NAMES[number % len(VENDOR_NAMES)]}. Amount due: ${number + 10}.50."


def script_reply(request: dict) -> str:
    match = re.search(r"Invoice (\d+) from (.*?)\. Amount due: \$(\d+)\.(\d\d)", str(request["messages"]))
    return Invoice(number=match[1], vendor=match[2], total_cents=match[3] + match[4]).model_dump_json()


async def extract_invoice(agent: Agent[Invoice], number: int) -> Result[Invoice]:
    run_id = f"invoice-{number}"
    try:
        return await agent.run(make_document(number), run_id=run_id)
    except RunExists:
        return await agent.resume(run_id)  # Sends no request if the run had finished.


async def main(count: int, output_directory: Path) -> None:
    print("Model: scripted")
    output_directory.mkdir(parents=True, exist_ok=True)
    api = ScriptedAPI(script_reply, cache=True, first_byte_seconds=0.2, requests_per_minute=6000, burst_seconds=1)
    journal = SQLiteJournal(output_directory / "runs.db")
    agent = Agent("claude-opus-4-8", system=SYSTEM, output=Invoice, client=api.client(), journal=journal)
    remaining_numbers, invoices, usage = iter(range(count)), {}, Usage()
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("${task.fields[cost]:.4f}"))
    progress_task = progress.add_task("Extracting", total=count, cost=Decimal(0))

    async def run_worker() -> None:
        nonlocal usage
        for number in remaining_numbers:
            try:
                result = await extract_invoice(agent, number)
                invoices[number] = result.output
                usage += result.usage
            except RunError as error:  # The next start retries it.
                progress.console.print(f"Invoice {number} failed: {error}", markup=False)
                usage += error.usage
            progress.update(progress_task, advance=1, cost=usage.cost_usd)

    with progress:
        async with anyio.create_task_group() as tasks:
            for _ in range(MAX_CONCURRENT_RUNS):
                tasks.start_soon(run_worker)

    output_path = output_directory / "invoices.jsonl"
    output_path.write_text("".join(f"{invoices[number].model_dump_json()}\n" for number in sorted(invoices)))
    print(f"Wrote {len(invoices)} of {count} invoices to {output_path}, for ${usage.cost_usd:.4f} in total.")
    print(f"This process sent {len(api.requests)} requests, and {api.status_counts[429]} were rate limited.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="the number of invoices (default: %(default)s)")
    parser.add_argument("--output-directory", type=Path, default=Path("batch-output"), help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        anyio.run(main, arguments.count, arguments.output_directory)
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. Run the same command to resume.") from None
