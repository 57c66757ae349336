"""300 concurrent runs under a rate limit, in a simulation of the documented token buckets, and the limiter's CPU.

The single-process scenarios use an in-process transport on a virtual clock, so no runner's CPU time affects them.
The two-process scenario uses a loopback server and the real clock.
"""

import asyncio
import logging
import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import anthropic
import anyio
from report import format_table, print_progress
from simulated_runners import FINAL_TEXT, RUNNER_BUILDERS, RunnerOptions, run_prompts
from virtual_clock import run_on_virtual_clock
from workloads import MODEL

from callstream._model.admission import Admission
from callstream.testing import Call, ScriptedAPI, by_turn

_RUN_COUNT = 300
_REQUESTS_PER_SECOND = 30
_FIRST_BYTE_SECONDS = 0.8
_REQUEST_LIMIT = {"requests_per_minute": 60 * _REQUESTS_PER_SECOND}
_PROMPT_CHARS = 4000
_REPLY_CHARS = 400


@dataclass(frozen=True)
class Scenario:
    title: str
    api_options: dict[str, Any]


SCENARIOS = [
    Scenario("30 requests a second", _REQUEST_LIMIT),
    Scenario("30,000 input tokens a second", {"input_tokens_per_minute": 1_800_000}),
    Scenario("1,500 output tokens a second", {"output_tokens_per_minute": 90_000}),
    Scenario("30 requests a second, no headers", {**_REQUEST_LIMIT, "rate_limit_headers": False}),
]


async def find_order(reference: str) -> str:
    """Look up an order by its reference."""
    return "Shipped."


def make_api(**api_options: Any) -> ScriptedAPI:
    script = by_turn(["x" * _REPLY_CHARS, Call("find_order", {"reference": "A-17"})], FINAL_TEXT)
    options = {"first_byte_seconds": _FIRST_BYTE_SECONDS, "burst_seconds": 1, "fragment_chars": _REPLY_CHARS}
    return ScriptedAPI(script, keep_requests=False, **options, **api_options)


async def run_batch(runner_name: str, client: anthropic.AsyncAnthropic, run_count: int) -> tuple[int, float]:
    """Return the number of failed runs, and the seconds that the batch took on the loop's clock."""
    run_prompt = RUNNER_BUILDERS[runner_name](client, RunnerOptions("You run a shop's help desk.", [find_order]))
    prompts = [f"Order {index}".ljust(_PROMPT_CHARS, ".") for index in range(run_count)]
    start_time = anyio.current_time()
    async with client:
        errors = await run_prompts(run_prompt, prompts, run_count)
    return len(errors), anyio.current_time() - start_time


def run_batch_in_process(url: str, start_barrier: Any) -> tuple[int, float]:
    client = ScriptedAPI().client(url)
    start_barrier.wait()
    return asyncio.run(run_batch("callstream", client, _RUN_COUNT // 2))


def format_row(
    title: str, runner_name: str, api: ScriptedAPI, failed_count: int, seconds: float, **limits: int
) -> list[str]:
    """The minimum time is what the bucket needs to refill all that was used, beyond its initial content."""
    usage = {
        "requests_per_minute": api.status_counts[200],
        "input_tokens_per_minute": api.billed_input_tokens,
        "output_tokens_per_minute": api.output_tokens,
    }
    min_seconds = max(60 * usage[name] / limits[name] - 1 for name in usage.keys() & limits.keys())
    timing = ["", ""] if failed_count else [f"{min_seconds:.1f} s", f"{seconds / min_seconds:.2f}x"]
    counts = [failed_count, api.status_counts[200], api.status_counts[429]]
    return [title, runner_name, *(f"{count:,}" for count in counts), f"{seconds:.1f} s", *timing]


def measure_two_processes() -> list[str]:
    api, context = make_api(**_REQUEST_LIMIT), multiprocessing.get_context("spawn")
    with api.serve() as url, context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        failed_counts, durations = zip(
            *pool.map(run_batch_in_process, [url] * 2, [manager.Barrier(2)] * 2), strict=True
        )
    title = "30 requests a second, two processes"
    return format_row(title, "callstream", api, sum(failed_counts), max(durations), **_REQUEST_LIMIT)


def build_rate_limit_table(
    runner_names: Sequence[str] = tuple(RUNNER_BUILDERS), *, has_two_processes: bool = True
) -> str:
    """Return a Markdown table with a caption. Peers run the first scenario only: none of them reads the headers."""
    rows = []
    logging.getLogger("strands").setLevel(logging.CRITICAL)  # It logs a traceback for each failed request.
    for scenario in SCENARIOS:
        for name in runner_names if scenario is SCENARIOS[0] else ["callstream"]:
            print_progress(f"{scenario.title}, {name}")
            api = make_api(**scenario.api_options)
            outcome = run_on_virtual_clock(run_batch(name, api.client(), _RUN_COUNT))
            rows.append(format_row(scenario.title, name, api, *outcome, **scenario.api_options))
    if has_two_processes:
        rows.append(measure_two_processes())
    caption = (
        f"A simulation of the documented rate limits: {_RUN_COUNT} concurrent runs of two requests, a bucket that "
        f"holds one second of its limit, and {_FIRST_BYTE_SECONDS} s to the first byte. "
        "Every runner is at its defaults."
    )
    columns = ["Limit", "Runner", "Failed runs", "Accepted", "429s", "Time", "Minimum time", "Time / minimum"]
    return f"{caption}\n\n{format_table(columns, rows)}"


async def measure_limiter_cpu(waiter_count: int, headers: dict[str, str]) -> float:
    """Return the CPU seconds per request of the limiter and the event loop, with no HTTP request or run."""
    client, body = ScriptedAPI().client(), {"model": MODEL, "messages": [{"role": "user", "content": "Hello."}]}

    async def pass_limiter() -> None:
        async with Admission(client, body, is_first_request=True, max_wait_seconds=300) as admission:
            admission.record_response(headers)

    await pass_limiter()
    start_time = time.process_time()
    async with anyio.create_task_group() as tasks:
        for _ in range(waiter_count):
            tasks.start_soon(pass_limiter)
    return (time.process_time() - start_time) / waiter_count


def build_limiter_cpu_table() -> str:
    """Return a Markdown table of CPU time per request, the lowest of three measurements."""
    limited = {"anthropic-ratelimit-requests-limit": "1800", "anthropic-ratelimit-requests-remaining": "0"}
    rows = []
    for title, count, headers in [
        ("No limit", 5000, {}),
        ("500 waiting", 500, limited),
        ("5,000 waiting", 5000, limited),
    ]:
        samples = [run_on_virtual_clock(measure_limiter_cpu(count, headers)) for _ in range(3)]
        rows.append([title, f"{min(samples) * 1e6:.0f} µs"])
    return format_table(["Requests in the limiter", "CPU per request"], rows)


if __name__ == "__main__":
    print(build_rate_limit_table(), build_limiter_cpu_table(), sep="\n\n")
