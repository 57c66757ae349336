"""Worker threads are bounded, and process exit waits for sync handlers that have side effects."""

import signal
import subprocess
import sys
import threading

import anyio
import pytest
from support import get_result_contents, make_agent

from callstream import tool
from callstream._tools import threads
from callstream.testing import Call

pytestmark = pytest.mark.anyio


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(threads, "MAX_THREADS", 2)


def make_caller(*tools):
    return make_agent([Call(each.name) for each in tools], "Ok.", tools=set(tools))


async def run_calls(*tools):
    agent, api = make_caller(*tools)
    await agent.run("Go.")
    return get_result_contents(api.requests[-1])


def run_calls_sync(*tools):
    agent, api = make_caller(*tools)
    agent.run_sync("Go.")
    return get_result_contents(api.requests[-1])


async def test_threads_are_bounded_across_runs():
    release, saturated, thread_ids = threading.Event(), anyio.Event(), []

    @tool
    def block_thread() -> None:
        thread_ids.append(threading.get_ident())
        if len(thread_ids) >= 128 and not release.is_set():
            anyio.from_thread.run_sync(saturated.set)
        release.wait(30)

    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(run_calls, *[block_thread] * 50)
        await saturated.wait()
        await anyio.wait_all_tasks_blocked()
        started_count = len(thread_ids)
        release.set()
    assert (started_count, len(thread_ids)) == (128, 200)


async def test_wait_for_a_thread_does_not_count_toward_the_timeout(two_threads):
    saturated, release = anyio.Event(), threading.Event()
    barrier = threading.Barrier(2, lambda: anyio.from_thread.run_sync(saturated.set), timeout=30)

    @tool
    def block_thread() -> None:
        barrier.wait()
        release.wait(30)

    @tool
    async def release_after_timeout() -> None:
        await anyio.sleep(0.6)
        release.set()

    get_status = tool(lambda: release.is_set(), name="get_status", timeout=0.5)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_calls, block_thread, block_thread)
        await saturated.wait()
        assert (await run_calls(get_status, release_after_timeout))[0] == "true"


async def test_recursive_run_sync_does_not_exhaust_the_pool(two_threads):
    def make_tool(depth):
        return tool(lambda: sum(map(int, run_calls_sync(*[make_tool(depth - 1)] * 3))) if depth else 1, name="count")

    assert await run_calls(*[make_tool(2)] * 3) == ["9"] * 3


async def test_lock_holder_gets_a_thread_when_all_threads_wait_for_its_lock(two_threads):
    get_status = tool(lambda: "ok", name="get_status", lock="shared")
    barrier = threading.Barrier(2, timeout=30)

    @tool
    def run_child() -> str:
        barrier.wait()
        return run_calls_sync(get_status)[0]

    assert await run_calls(run_child, run_child, get_status) == ["ok"] * 3


async def test_pool_of_abandoned_threads_fails_a_call_after_its_timeout(two_threads):
    release = threading.Event()
    block_thread = tool(lambda: release.wait(30), name="block_thread", timeout=0.2)
    results = await run_calls(block_thread, block_thread, block_thread)
    release.set()
    assert min(results).startswith("Not run: after 0.2 s all 2 worker threads")
    assert await run_calls(tool(lambda: "ok", name="get_status")) == ["ok"]


EXIT_SCRIPT = """
import sys, threading
from callstream import Agent, tool
from callstream._tools import threads
from callstream.testing import Call, ScriptedAPI

mode = sys.argv[1]
if mode == "exit_timeout":
    threads.EXIT_TIMEOUT_SECONDS = 0.1

@tool(timeout=None if "interrupt" in mode else 0.3)
def write_file() -> None:
    try:
        print("started", flush=True)
        open(0, "rb", buffering=0).read(1)
    finally:
        print("finished", flush=True)

@tool(timeout=0.3, read_only=True)
def read_forever() -> None:
    threading.Event().wait()

api = ScriptedAPI([Call("write_file"), Call("read_forever")], "Ok.")
Agent("claude-opus-4-8", tools=[write_file, read_forever], client=api.client()).run_sync("Go.")
"""


@pytest.mark.parametrize("mode", ["timeout", "interrupt", "second_interrupt", "exit_timeout"])
def test_exit_waits_for_sync_handler_with_side_effects(mode):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", EXIT_SCRIPT, mode], text=True, **pipes) as process:
        assert process.stdout.readline() == "started\n"
        if "interrupt" in mode:
            process.send_signal(signal.SIGINT)
        notice = next((line for line in process.stderr if line.startswith("callstream: waiting")), "")
        assert notice.endswith(": write_file\n")
        should_finish = mode in ("timeout", "interrupt")
        if should_finish:
            process.stdin.close()
        elif mode == "second_interrupt":
            process.send_signal(signal.SIGINT)
        process.wait(20)
        assert process.stdout.read() == ("finished\n" if should_finish else "")
        assert ("exiting before" in process.stderr.read()) == (mode in ("second_interrupt", "exit_timeout"))
