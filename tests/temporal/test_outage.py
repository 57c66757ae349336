"""Healthy workers with default settings, while the server is down or their threads are busy."""

import asyncio
import threading
import time

import pytest
from support import get_result_contents, make_agent
from temporal_support import fetch_histories, make_worker, run_to_result, wait_until
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client

from callstream import Approve, tool
from callstream.temporal import RemoteAgent
from callstream.testing import Call, by_turn, last_results

pytest_plugins = ["temporal_server"]
pytestmark = [pytest.mark.anyio, pytest.mark.temporal]

OUTAGE_SECONDS = 30
COMPUTE_SECONDS = 5


def make_single_call_reply(request):
    """The prompt names the tool to call, and the answer is the start of its result."""
    if results := last_results(request):
        return results[0]["content"][:20]
    prompt = request["messages"][0]["content"]
    name = prompt if isinstance(prompt, str) else prompt[0]["text"]
    return Call(name, {"task": "record"}, id="toolu_1")


@pytest.mark.timeout(180)
async def test_a_30_second_outage_loses_no_result_interrupts_no_handler_and_fails_no_waiter(persistent_server, queue):
    server_down, server_up, started, finished = asyncio.Event(), asyncio.Event(), [], []

    def make_tool(name, event, result):
        async def handle_call(task: str) -> str:
            started.append(name)
            await event.wait()
            finished.append(name)
            return result

        return tool(handle_call, name=name, timeout=None, approval=name == "guarded")

    child, child_api = make_agent(make_single_call_reply, tools=[make_tool("record", server_down, "Recorded.")])
    tools = [
        make_tool("short", server_down, "Short."),
        make_tool("large", server_down, "€" * 190_000),
        make_tool("long", server_up, "Long."),
        make_tool("guarded", server_down, "Guarded."),
        make_tool("late", server_down, "Late."),
        child.as_tool("delegate", "Records."),
    ]
    agent, api = make_agent(make_single_call_reply, tools=tools)
    client = await Client.connect(persistent_server.address)
    remote = RemoteAgent(client, "agent", task_queue=queue)
    async with make_worker(client, queue, agent), asyncio.TaskGroup() as tasks:
        undecided, decided = [await remote.start("guarded") for _ in range(2)]
        await asyncio.gather(undecided.result(), decided.result())
        runs = [await remote.start(name) for name in ("short", "large", "long", "delegate")]
        results = [tasks.create_task(run.result()) for run in runs]
        await wait_until(lambda: len(started) == 4)

        persistent_server.kill_process()
        server_down.set()
        pending = tasks.create_task(undecided.pending())
        decision = tasks.create_task(decided.decide({"toolu_1": Approve()}))
        late_run = tasks.create_task(remote.start("late"))
        await asyncio.sleep(OUTAGE_SECONDS)
        await asyncio.to_thread(persistent_server.start_process)
        await decision
        server_up.set()

        texts = [result.text for result in await asyncio.gather(*results, decided.result(), (await late_run).result())]
        assert texts == ["Short.", "€" * 20, "Long.", "Recorded.", "Guarded.", "Late."]
        assert [call.name for call in await pending] == ["guarded"]
    assert sorted(started) == sorted(finished) == ["guarded", "large", "late", "long", "record", "short"]
    assert (len(api.requests), len(child_api.requests)) == (13, 2)


async def test_60_cpu_bound_sync_handlers_stop_neither_heartbeats_nor_workflow_tasks(serve, client):
    """Each handler computes until the same deadline, so without a bound all of them would compete for the GIL."""
    start_times, barrier = [], asyncio.Barrier(60)

    async def start_together(call, proceed):
        await barrier.wait()
        return await proceed()

    def compute() -> str:
        start_times.append(time.monotonic())
        while time.monotonic() < start_times[0] + COMPUTE_SECONDS:
            pass
        return "Computed."

    agent, api = make_agent([Call("compute")] * 60, "Done.", tools=[compute], around_call=start_together)
    result = await run_to_result(await serve(agent))
    [history] = await fetch_histories(client, result.run_id)
    assert get_result_contents(api.requests[1]) == ["Computed."] * 60
    assert sum(start_time < start_times[0] + COMPUTE_SECONDS for start_time in start_times) <= 12
    assert EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED not in [event.event_type for event in history.events]


async def test_60_sync_handlers_that_wait_for_io_run_concurrently(serve):
    barrier = threading.Barrier(60, timeout=60)

    def wait_for_others() -> int:
        return barrier.wait()

    agent, api = make_agent(by_turn([Call("wait_for_others")] * 60, "Done."), tools=[wait_for_others])
    await run_to_result(await serve(agent))
    assert sorted(map(int, get_result_contents(api.requests[1]))) == list(range(60))
