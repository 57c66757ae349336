"""Soak test: concurrent runs against a scripted API on loopback that injects faults into 20% of its replies.

python3 tools/dev.py python tools/soak.py [--runs 5000] [--concurrency 500]

Exits with 1 after an incorrect, repeated or missing side effect, an incorrect answer or a rejected history, or if
memory use or the file descriptor count grows. For Linux and macOS.
"""

import argparse
import gc
import multiprocessing
import os
import random
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import anthropic
import anyio
import httpx2

from callstream import Agent, Context, ModelError, TruncatedError, tool
from callstream.testing import Call, Fault, HttpError, Reply, ScriptedAPI

FAULTS = ["drop", "end", "error", "silence", "http", "max_tokens", "schema_enforcement_failed", "invalid_json"]
ROUND_COUNT = 5
MAX_IDLE_CONNECTIONS = 20


@dataclass
class Order:
    number: int
    effects: list[tuple[str, int]] = field(default_factory=list)


@tool(read_only=True)
async def find_order(number: int) -> str:
    return "found"


@tool
def charge_order(ctx: Context[Order], number: int) -> str:  # Runs in a worker thread.
    ctx.deps.effects.append(("charge", number))
    return "charged"


@tool
async def ship_order(ctx: Context[Order], number: int) -> str:
    ctx.deps.effects.append(("ship", number))
    return "shipped"


def serve_api(pipe: Connection) -> None:
    """Send the server's URL on `pipe`, serve until a message arrives, then send the fault counts and rejections."""
    generator, counts = random.Random(0), Counter[str]()

    def make_reply(request: dict[str, Any]) -> Reply | HttpError:
        first, *rest = [message["content"] for message in request["messages"]]
        number = int(first if isinstance(first, str) else first[0]["text"])
        results = [block.get("content") for content in rest for block in content]
        names = (
            ["find_order", "charge_order"]
            if "charged" not in results
            else ["ship_order"]
            if "shipped" not in results
            else []
        )
        faults = [fault for fault in FAULTS if names or fault != "invalid_json"]
        fault = generator.choice(faults) if generator.random() < 0.2 else "ok"
        counts[fault] += 1
        if fault == "http":
            return HttpError(529)
        if fault == "invalid_json":
            return Reply(*[Call(name, f'{{"number": {-number}') for name in names])
        # A faulty reply negates the order number, so executing or returning any part of it is detected.
        number = number if fault == "ok" else -number
        parts = [*[Call(name, {"number": number}) for name in names], f"Order {number} is done."]
        match fault:
            case "drop" | "end" | "error" | "silence":
                return Reply(*parts, Fault(fault, after=generator.randrange(1, 4 * len(parts) + 2)))
        return Reply(*parts, stop=None if fault == "ok" else fault)

    api = ScriptedAPI(make_reply, keep_requests=False)
    with api.serve() as url:
        pipe.send(url)
        pipe.recv()
    pipe.send((counts, api.refusals))


class ResourceSample(NamedTuple):
    run_count: int
    block_count: int
    peak_mb: float
    descriptor_count: int


def sample_resources(run_count: int) -> ResourceSample:
    gc.collect()
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return ResourceSample(run_count, sys.getallocatedblocks(), peak_mb, len(os.listdir("/dev/fd")))


async def run_soak(url: str, run_count: int, concurrency: int, read_timeout: float) -> list[str]:
    """Return a description of each failure."""
    failures: list[str] = []
    exhausted_counts = Counter[str]()
    pool = httpx2.Limits(max_connections=concurrency, max_keepalive_connections=MAX_IDLE_CONNECTIONS)
    http = httpx2.AsyncClient(limits=pool, trust_env=False, verify=False)
    client = anthropic.AsyncAnthropic(api_key="scripted", base_url=url, http_client=http, timeout=read_timeout)
    agent = Agent("claude-opus-4-8", tools=[find_order, charge_order, ship_order], client=client)

    async def run_order(order: Order, prompt: str | None, history: list[dict[str, Any]]) -> str:
        if order.number % 2:
            return (await agent.run(prompt, history=history, deps=order)).text
        async with agent.stream(prompt, history=history, deps=order) as streamed:
            async for _ in streamed:
                pass
        return streamed.result.text

    async def process_orders(numbers: Iterator[int]) -> None:
        for number in numbers:
            order = Order(number)
            try:
                text = await run_order(order, str(number), [])
            except (ModelError, TruncatedError) as error:  # Consecutive faults can exhaust the retries.
                exhausted_counts[type(error).__name__] += 1
                text = await run_order(order, None, error.messages)
            if order.effects != [("charge", number), ("ship", number)] or text != f"Order {number} is done.":
                failures.append(f"Order {number} had the effects {order.effects} and the answer {text!r}.")

    samples = [sample_resources(0)]
    print(f"{'runs':>6} {'live allocations':>17} {'peak MB':>8} {'descriptors':>12}")
    async with client:
        for round_number in range(1, ROUND_COUNT + 1):
            numbers = iter(range(samples[-1].run_count + 1, (last := run_count * round_number // ROUND_COUNT) + 1))
            async with anyio.create_task_group() as tasks:
                for _ in range(concurrency):
                    tasks.start_soon(process_orders, numbers)
            samples.append(sample_resources(last))
            print("{:>6} {:>17,} {:>8.1f} {:>12}".format(*samples[-1]), flush=True)
    await anyio.sleep(0.1)  # The event loop closes sockets a moment later.
    before, _, warm, *_, end = samples
    final_descriptor_count = sample_resources(run_count).descriptor_count
    print(
        f"Descriptors before the runs: {before.descriptor_count}. After closing the client: {final_descriptor_count}."
    )
    print(f"Runs that exhausted their retries and continued from their history: {dict(exhausted_counts) or 0}.")

    # The margin allows for pooled connections and idle threads. A leaked run would hold hundreds of allocations.
    if (
        end.block_count - warm.block_count > 10_000 + end.run_count - warm.run_count
        or end.peak_mb > 1.15 * warm.peak_mb
    ):
        failures.append("Memory grew.")
    if final_descriptor_count > before.descriptor_count or any(
        sample.descriptor_count > before.descriptor_count + MAX_IDLE_CONNECTIONS for sample in samples
    ):
        failures.append("Descriptors were left open.")
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--concurrency", type=int, default=500)
    parser.add_argument("--read-timeout", type=float, default=10, help="seconds without data before a request fails")
    options = parser.parse_args()
    if not 0 < options.concurrency * ROUND_COUNT <= options.runs:
        parser.error(f"--concurrency must be positive, and --runs at least {ROUND_COUNT} times as large")
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        del os.environ[name]
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2 * options.concurrency), hard_limit))

    pipe, child_pipe = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve_api, args=[child_pipe], daemon=True)
    server.start()
    child_pipe.close()
    url, start_time = pipe.recv(), time.perf_counter()
    failures = anyio.run(run_soak, url, options.runs, options.concurrency, options.read_timeout)
    pipe.send("stop")
    counts, refusals = pipe.recv()
    server.join()

    replies, faulty = counts.total(), counts.total() - counts.pop("ok")
    print(f"{options.runs:,} runs, {options.concurrency} concurrent, in {time.perf_counter() - start_time:.0f} s.")
    print(f"{replies:,} scripted replies, {faulty:,} faulty: {dict(sorted(counts.items()))}")
    failures += [f"The API rejected a history: {refusal}" for refusal in refusals]
    print("\n".join(failures[:20]) or "Every side effect happened once. Memory and descriptors did not grow.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
