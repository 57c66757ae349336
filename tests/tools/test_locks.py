"""`lock=` excludes handlers across runs, agents, threads and event loops."""

import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from support import get_result_contents, make_agent

from callstream import tool
from callstream._tools import semaphore
from callstream.testing import Call

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def check_keys_are_removed():
    keys_before = set(vars(semaphore)["_semaphores"])
    yield
    assert vars(semaphore)["_semaphores"].keys() <= keys_before


async def run_calls(*tools, **options):
    """Call each tool once, in one reply of a new agent, and return the results."""
    agent, api = make_agent([Call(each.name) for each in tools], "Ok.", tools=set(tools), **options)
    await agent.run("Go.")
    return get_result_contents(api.requests[-1])


async def start_run(tasks, *tools):
    """Start a run, and return the list for its results once its call holds or awaits the lock."""
    call_reached, results = anyio.Event(), []

    async def report_call(call, proceed):
        call_reached.set()
        return await proceed()

    async def collect_results():
        results.extend(await run_calls(*tools, around_call=report_call))

    tasks.start_soon(collect_results)
    await call_reached.wait()
    await anyio.wait_all_tasks_blocked()
    return results


def test_key_excludes_sync_and_async_handlers_on_different_event_loops():
    balance = 0
    barrier = threading.Barrier(4, timeout=30)

    @tool(lock="balance")
    async def add_async() -> None:
        nonlocal balance
        previous = balance
        await anyio.sleep(0.002)
        balance = previous + 1

    @tool(lock="balance")
    def add_sync() -> None:
        anyio.from_thread.run(add_async)

    def run_loop(backend):
        barrier.wait()
        anyio.run(run_calls, *[add_async, add_sync] * 5, backend=backend)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_loop, ["asyncio", "trio"] * 2))
    assert balance == 40


async def test_waiters_run_in_arrival_order_and_a_cancelled_one_is_skipped():
    release, log = anyio.Event(), []

    def make_tool(index):
        async def append_index() -> None:
            await release.wait()
            log.append(index)

        return tool(append_index, lock="log")

    async with anyio.create_task_group() as tasks:
        await start_run(tasks, make_tool(0))
        async with anyio.create_task_group() as cancelled_tasks:
            await start_run(cancelled_tasks, make_tool("cancelled"))
            for index in range(1, 5):
                await start_run(tasks, make_tool(index))
            cancelled_tasks.cancel_scope.cancel()
        release.set()
    assert log == [0, 1, 2, 3, 4]


async def test_wait_for_a_live_holder_does_not_count_toward_the_timeout():
    release, log = anyio.Event(), []

    @tool(lock="file", timeout=0.01)
    async def write_file() -> None:
        log.append("written")

    async with anyio.create_task_group() as tasks:
        await start_run(tasks, tool(release.wait, lock="file"))
        await start_run(tasks, write_file)
        await anyio.sleep(0.05)
        assert log == []
        release.set()
    assert log == ["written"]


async def test_waiter_times_out_once_the_holder_is_abandoned():
    started, release = anyio.Event(), threading.Event()

    @tool(lock="abandoned")
    def block_thread() -> None:
        anyio.from_thread.run_sync(started.set)
        release.wait(30)

    async with anyio.create_task_group() as tasks, anyio.create_task_group() as holder_tasks:
        holder_tasks.start_soon(run_calls, block_thread)
        await started.wait()
        results = await start_run(tasks, tool(anyio.lowlevel.checkpoint, lock="abandoned", timeout=0.01))
        holder_tasks.cancel_scope.cancel()
    release.set()
    assert results[0].startswith("Not run: after 0.01 s its lock was still held")
    assert await run_calls(tool(lambda: "free", name="get_status", lock="abandoned")) == ["free"]


async def test_descendants_reenter_the_key_and_exclude_each_other_and_other_runs():
    log, started, release = [], anyio.Event(), anyio.Event()

    @tool(lock="repository")
    async def commit() -> None:
        log.append("begin")
        started.set()
        await release.wait()
        log.append("end")

    children = [make_agent(Call("commit"), "Ok.", tools=[commit])[0] for _ in range(2)]
    child_tools = [child.as_tool(f"child_{index}", "Commit.") for index, child in enumerate(children)]
    parent, _ = make_agent([Call(each.name, {"task": "Go."}) for each in child_tools], "Ok.", tools=child_tools)
    root, _ = make_agent(
        Call("parent", {"task": "Go."}), "Ok.", tools=[parent.as_tool("parent", "", lock="repository")]
    )
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(root.run, "Go.")
        await started.wait()
        await start_run(tasks, tool(lambda: log.append("other"), name="other", lock="repository"))
        release.set()
    assert log == ["begin", "end", "begin", "end", "other"]


async def test_nested_run_sync_reenters_the_key():
    @tool(lock="nested")
    def run_child() -> str:
        agent, api = make_agent(Call("get_status"), "Ok.", tools=[tool(lambda: "ok", name="get_status", lock="nested")])
        agent.run_sync("Go.")
        return get_result_contents(api.requests[-1])[0]

    assert await run_calls(run_child) == ["ok"]


async def test_task_that_outlives_its_parent_call_does_not_reenter_the_key():
    start_child, release, log = anyio.Event(), anyio.Event(), []

    @tool(lock="detached")
    async def write_file() -> None:
        log.append(release.is_set())

    async def run_detached():
        await start_child.wait()
        await start_run(tasks, write_file)
        release.set()

    @tool(lock="detached")
    async def start_task() -> None:
        tasks.start_soon(run_detached)

    async with anyio.create_task_group() as tasks:
        await run_calls(start_task)
        await start_run(tasks, tool(release.wait, lock="detached"))
        start_child.set()
    assert log == [True]


async def test_opposite_lock_order_in_nested_runs_fails_one_call():
    both_started, results = anyio.Event(), []

    def make_parent(parent_key, child_key):
        async def run_child() -> None:
            await both_started.wait()
            results.extend(await run_calls(tool(lambda: "ok", name="get_status", lock=child_key)))

        return tool(run_child, lock=parent_key, timeout=None)

    async with anyio.create_task_group() as tasks:
        await start_run(tasks, make_parent("a", "b"))
        await start_run(tasks, make_parent("b", "a"))
        both_started.set()
    assert "would deadlock" in results[0] and results[1] == "ok"


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_sync_run_fails_a_call_whose_key_is_held_on_the_event_loop_that_it_blocks(is_streamed):
    release = anyio.Event()
    agent, api = make_agent(Call("get_status"), "Ok.", tools=[tool(lambda: "ok", name="get_status", lock="blocked")])
    async with anyio.create_task_group() as tasks:
        await start_run(tasks, tool(release.wait, lock="blocked"))
        if is_streamed:
            with agent.stream_sync("Go.") as run:
                list(run)
        else:
            agent.run_sync("Go.")
        release.set()
    assert "an event loop that run_sync blocks" in get_result_contents(api.requests[-1])[0]


async def test_run_sync_overtakes_a_waiter_on_the_event_loop_that_it_blocks():
    is_held, release, log = threading.Event(), threading.Event(), []

    @tool(lock="overtaken")
    def hold_key() -> None:
        is_held.set()
        release.wait(30)

    async def release_once_queued(call, proceed):
        async def release_holder():
            await anyio.lowlevel.checkpoint()
            release.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(release_holder)
            return await proceed()

    later_tool = tool(lambda: log.append("later"), name="later", lock="overtaken")
    agent, _ = make_agent(Call("later"), "Ok.", tools=[later_tool], around_call=release_once_queued)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(anyio.run, run_calls, hold_key)
        assert is_held.wait(30)
        async with anyio.create_task_group() as tasks:
            await start_run(tasks, tool(lambda: log.append("earlier"), name="earlier", lock="overtaken"))
            agent.run_sync("Go.")
    assert log == ["later", "earlier"]
