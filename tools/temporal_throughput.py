"""Measure runs per second on a local Temporal server, with one worker process and with two.

    python3 tools/dev.py python tools/temporal_throughput.py [--write]

It needs `temporal` on PATH. --write puts the table into docs/scaling.md.
"""

import argparse
import asyncio
import multiprocessing
import os
import platform
import re
import shutil
import statistics
import sys
import time
import uuid
from multiprocessing.connection import Connection
from pathlib import Path

import temporalio
from temporalio.client import Client
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import Worker

from callstream import Agent
from callstream.temporal import AgentPlugin, RemoteAgent
from callstream.testing import Call, ScriptedAPI, by_turn

PAGE_PATH = Path(__file__).resolve().parent.parent / "docs" / "scaling.md"
CONCURRENT_RUNS = 50


async def add(a: int, b: int) -> int:
    return a + b


def run_worker(address: str, queue: str, pipe: Connection) -> None:
    """Answer each True on the pipe with the CPU seconds used so far, and stop at False."""

    async def serve_agent() -> None:
        api = ScriptedAPI(by_turn(Call("add", {"a": 1, "b": 2}), "It is 3."), keep_requests=False)
        plugin = AgentPlugin("adder", Agent("claude-opus-4-8", tools=[add], client=api.client()))
        async with Worker(await Client.connect(address), task_queue=queue, plugins=[plugin]):
            while await asyncio.to_thread(pipe.recv):
                pipe.send(time.process_time())

    asyncio.run(serve_agent())


async def run_batch(agent: RemoteAgent, runs: int) -> list[str]:
    semaphore = asyncio.Semaphore(CONCURRENT_RUNS)

    async def run_agent() -> str:
        async with semaphore:
            result = await (await agent.start("Add 1 and 2.")).result()
        assert result.messages[2]["content"][0]["content"] == "3" and result.text == "It is 3."
        return result.run_id

    return await asyncio.gather(*[run_agent() for _ in range(runs)])


async def measure_throughput(client: Client, worker_count: int, runs: int, rounds: int) -> str:
    queue, pipes = uuid.uuid4().hex, [multiprocessing.Pipe() for _ in range(worker_count)]
    spawn, address = multiprocessing.get_context("spawn"), client.service_client.config.target_host
    processes = [
        spawn.Process(target=run_worker, args=(address, queue, worker_end), daemon=True) for _, worker_end in pipes
    ]
    for process, (_, worker_end) in zip(processes, pipes, strict=True):
        process.start()
        worker_end.close()

    def get_cpu_seconds() -> float:
        for parent_end, _ in pipes:
            parent_end.send(True)
        return sum(parent_end.recv() for parent_end, _ in pipes)

    agent, rates = RemoteAgent(client, "adder", task_queue=queue), []
    get_cpu_seconds()  # Returns once every worker is up.
    sample_run_id, *_ = await run_batch(agent, min(runs, CONCURRENT_RUNS))
    initial_cpu_seconds = get_cpu_seconds()
    for _ in range(rounds):
        start_time = time.perf_counter()
        await run_batch(agent, runs)
        rates.append(runs / (time.perf_counter() - start_time))
    cpu = (get_cpu_seconds() - initial_cpu_seconds) / (runs * rounds)
    for process, (parent_end, _) in zip(processes, pipes, strict=True):
        parent_end.send(False)
        process.join()
    history = (await client.get_workflow_handle(sample_run_id).fetch_history()).events
    rate = f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"
    stored = f"{len(history)} events, {sum(event.ByteSize() for event in history) / 1000:.0f} kB"
    return f"| {worker_count} | {rate} | {cpu * 1000:.0f} ms | {stored} |"


async def main(workers: list[int], runs: int, rounds: int, write: bool) -> None:
    server = shutil.which("temporal") or sys.exit("Put `temporal` on PATH: conda-forge's temporalio-cli has it.")
    os.environ["TEMPORAL_VERSION_CHECK_DISABLED"] = "1"
    arguments = ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
    environment = await WorkflowEnvironment.start_local(
        dev_server_existing_path=server, dev_server_extra_args=arguments
    )
    async with environment:
        rows = [await measure_throughput(environment.client, worker_count, runs, rounds) for worker_count in workers]
    report = "\n".join(
        [
            "| Worker processes | Runs per second | Worker CPU per run | History per run |\n|---|---|---|---|",
            *rows,
            f"\nMedian and range of {rounds} rounds of {runs} runs, {CONCURRENT_RUNS} concurrent, on {os.cpu_count()} "
            f"{platform.machine()} cores, with Python {platform.python_version()} and temporalio "
            f"{temporalio.__version__}.\n",
        ]
    )
    print(report)
    if write:
        PAGE_PATH.write_text(
            re.sub(r"(?s)(?<=<!-- measured -->\n).*(?=<!-- /measured -->)", report, PAGE_PATH.read_text())
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2], help="worker process counts to measure")
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true")
    asyncio.run(main(**vars(parser.parse_args())))
