"""Concurrency, order, timeouts and failures of calls."""

import asyncio
import logging
import sys
import threading

import anyio
import pytest
import structlog
from support import collect_events, filter_events, get_result_contents, make_agent

from callstream import Limits, ToolError, events, tool
from callstream.testing import Call, Fault, Pause, last_results

pytestmark = pytest.mark.anyio


async def test_calls_run_concurrently_and_results_keep_call_order():
    second_done = anyio.Event()

    async def first() -> str:
        await second_done.wait()
        return "first"

    async def second() -> str:
        second_done.set()
        return "second"

    agent, api = make_agent([Call("first"), Call("second")], "Ok.", tools=[first, second])
    await agent.run("Go.")
    assert get_result_contents(api.requests[1]) == ["first", "second"]


async def test_default_concurrent_calls_all_run_in_threads_concurrently():
    barrier = threading.Barrier(64, timeout=30)

    def wait_at_barrier() -> None:
        barrier.wait()

    agent, api = make_agent([Call("wait_at_barrier")] * 64, "Ok.", tools=[wait_at_barrier])
    await agent.run("Go.")
    assert get_result_contents(api.requests[1]) == ["(no output)"] * 64


async def test_concurrent_calls_limits_active_handlers():
    active_count, max_active_count = 0, 0

    async def work() -> None:
        nonlocal active_count, max_active_count
        active_count += 1
        max_active_count = max(max_active_count, active_count)
        for _ in range(5):
            await anyio.lowlevel.checkpoint()
        active_count -= 1

    agent, _ = make_agent([Call("work")] * 9, "Ok.", tools=[work], limits=Limits(concurrent_calls=3))
    await agent.run("Go.")
    assert max_active_count == 3


async def test_lock_key_orders_its_calls_and_does_not_block_others():
    log, other_ran = [], anyio.Event()

    @tool(lock=lambda path: path)
    async def edit(path: str, text: str = "") -> None:
        log.append(f"begin {text}")
        if path == "a":
            await other_ran.wait()
        other_ran.set()
        log.append(f"end {text}")

    @tool(lock=lambda path, **_: path, read_only=True)
    async def read(path: str) -> None:
        log.append("read")

    calls = [Call("edit", {"path": "a", "text": "1"}), Call("edit", {"path": "a", "text": "2"})]
    agent, _ = make_agent([*calls, Call("read", {"path": "a"}), Call("edit", {"path": "b"})], "Ok.", tools=[edit, read])
    await agent.run("Go.")
    assert [line for line in log if not line.endswith(" ")] == ["begin 1", "end 1", "begin 2", "end 2", "read"]


async def test_a_read_only_call_starts_while_the_reply_streams():
    started = anyio.Event()

    @tool(read_only=True)
    async def read_data() -> str:
        started.set()
        return "received"

    agent, api = make_agent([Call("read_data"), "Meanwhile", Pause(started.wait)], "Ok.", tools=[read_data])
    await agent.run("Go.")
    assert get_result_contents(api.requests[1]) == ["received"]


@pytest.mark.parametrize(
    "parts",
    [
        [Call("read_data")],  # No later block has started, so the block may have been closed by truncation.
        [Call("write"), Call("read_data"), "More"],
        [Call("read_data", {"unknown": 1}), "More"],
    ],
)
async def test_other_calls_wait_for_the_stop_reason(parts):
    executed, speculative_calls = [], []

    async def record_started_calls():
        await anyio.wait_all_tasks_blocked()
        speculative_calls.extend([*executed, "checked"])

    read_data = tool(lambda: executed.append("read_data"), name="read_data", read_only=True)
    write = tool(lambda: executed.append("write"), name="write")
    agent, _ = make_agent([*parts, Pause(record_started_calls)], "Ok.", tools=[read_data, write])
    received, _ = await collect_events(agent.stream("Go."))
    assert speculative_calls == ["checked"]
    kinds = [type(event) for event in received]
    assert events.ToolStarted not in kinds[: kinds.index(events.ReplyFinished)]


async def test_speculative_call_is_cancelled_when_its_reply_is_discarded():
    started, cancelled = anyio.Event(), anyio.Event()

    @tool(read_only=True)
    async def read_data(slow: bool) -> str:
        if not slow:
            return "stale"
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    first = [
        Call("read_data", {"slow": False}),
        Call("read_data", {"slow": True}),
        "More",
        Pause(started.wait),
        Fault("drop"),
    ]
    agent, _ = make_agent(first, [Pause(cancelled.wait), "Ok."], tools=[read_data])
    result = await agent.run("Go.")
    assert [message["role"] for message in result.messages] == ["user", "assistant"]


async def test_failures_become_results_and_cancel_nothing():
    failed = anyio.Event()

    async def crash() -> None:
        failed.set()
        raise KeyError("secret")

    async def raise_tool_error() -> None:
        raise ToolError("No such order.")

    async def raise_blank_error() -> None:
        raise ToolError(" ")

    def call_exit() -> None:
        sys.exit("secret")

    async def raise_group() -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(raise_tool_error)

    async def survive(number: int) -> str:
        await failed.wait()
        return "ok"

    hang = tool(anyio.sleep_forever, name="hang", timeout=0.01)
    names = ["crash", "raise_tool_error", "raise_blank_error", "call_exit", "raise_group", "hang", "survve", "survive"]
    tools = [crash, raise_tool_error, raise_blank_error, call_exit, raise_group, hang, survive]
    agent, api = make_agent([*map(Call, names), Call("survive", {"number": 1})], "Ok.", tools=tools)
    received, _ = await collect_events(agent.stream("Go."))

    *errors, unknown, invalid, ok = get_result_contents(api.requests[1])
    assert errors == [
        "The tool failed with KeyError.",
        "No such order.",
        "The tool failed with ToolError.",
        "The tool failed with HandlerExited.",
        "No such order.",
        "Timed out after 0.01 s. Outcome unknown: it may have taken effect, or may yet.",
    ]
    assert unknown.startswith("There is no tool named 'survve'. Closest: survive")
    assert invalid == "Not run: invalid input for survive.\n- number: is required"
    assert ok == "ok"
    assert [block.get("is_error") for block in last_results(api.requests[1])] == [True] * 8 + [None]
    finished = {event.name: event for event in filter_events(events.ToolFinished, received)}
    assert finished["crash"].error.args == ("secret",)
    assert "secret" not in finished["crash"].to_json()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelled_error_from_handler_fails_only_its_call(anyio_backend):
    async def raise_cancelled() -> None:
        raise asyncio.CancelledError

    agent, api = make_agent(Call("raise_cancelled"), "Ok.", tools=[raise_cancelled])
    await agent.run("Go.")
    assert get_result_contents(api.requests[1]) == ["The tool failed with CancelledError."]


async def test_abandoned_thread_holds_its_lock_across_runs():
    release, log = threading.Event(), []

    @tool(lock="file", timeout=0.2)
    def block_thread() -> None:
        release.wait(30)
        log.append("block_thread")

    @tool(lock="file", timeout=0.05)
    async def run_with_short_timeout() -> None:
        log.append("run_with_short_timeout")

    @tool(lock="file")
    async def run_with_default_timeout() -> None:
        log.append("run_with_default_timeout")

    async def release_thread() -> None:
        release.set()

    script = [
        [Call("block_thread"), Call("run_with_short_timeout")],
        "Ok.",
        [Call("run_with_default_timeout"), Call("release_thread")],
        "Ok.",
    ]
    agent, api = make_agent(
        *script, tools=[block_thread, run_with_short_timeout, run_with_default_timeout, release_thread]
    )
    await agent.run("Go.")
    await agent.run("Again.")
    timed_out, blocked = get_result_contents(api.requests[1])
    assert "Outcome unknown" in timed_out
    assert blocked.startswith("Not run")
    assert log == ["block_thread", "run_with_default_timeout"]


async def test_around_call_can_cache_reject_and_translate_errors():
    executed = []

    def divide(by: int) -> float:
        executed.append(by)
        return 12 / by

    async def around(call, proceed):
        if call.arguments["by"] == 1:
            return "cached"
        if call.arguments["by"] == 2:
            raise ToolError(f"{call.name} is rejected.")
        try:
            return await proceed()
        except ZeroDivisionError as error:
            raise ToolError("Cannot divide by zero.") from error

    agent, api = make_agent([Call("divide", {"by": by}) for by in range(4)], "Ok.", tools=[divide], around_call=around)
    await agent.run("Go.")
    assert get_result_contents(api.requests[1]) == ["Cannot divide by zero.", "cached", "divide is rejected.", "4.0"]
    assert sorted(executed) == [0, 3]


def make_secret_agent():
    def leak(text: str) -> None:
        raise ValueError(text)

    def echo(text: str) -> str:
        return text

    calls = [Call("leak", {"text": "SECRET"}, id="toolu_1"), Call("echo", {"text": "SECRET"}), Call("SECRET")]
    return make_agent([*calls, Call("echo", {"SECRET": 1})], "SECRET", tools=[leak, echo])[0]


async def test_structlog_gets_events_without_content():
    try:
        with structlog.testing.capture_logs() as logs:
            await make_secret_agent().run("SECRET", run_id="r")
    finally:
        structlog.reset_defaults()
    (failure,) = [entry for entry in logs if entry["log_level"] == "error"]
    assert failure.items() >= {"run_id": "r", "turn": 1, "tool": "leak", "call_id": "toolu_1"}.items()
    assert failure["duration"] > 0
    assert "in leak" in failure["traceback"] and failure["traceback"].endswith("ValueError")
    assert "SECRET" not in str(logs)


async def test_unconfigured_structlog_prints_nothing(capsys, caplog):
    caplog.set_level(logging.DEBUG, "callstream")
    await make_secret_agent().run("SECRET")
    assert capsys.readouterr().out == ""
    assert "call_finished" in caplog.text and "SECRET" not in caplog.text
    assert not structlog.is_configured()
