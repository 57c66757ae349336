"""Background calls, progress and steering."""

import threading

import anyio
import pytest
from support import assert_sendable, collect_events, filter_events, get_result_contents, make_agent

from callstream import Approve, Context, Limits, ModelError, ToolDefinitionError, ToolError, events, tool
from callstream.journal import SQLiteJournal
from callstream.testing import Call, Fault, HttpError, Pause, last_results, refusal

pytestmark = pytest.mark.anyio

WAIT = {"type": "wait_20261101", "name": "wait", "max_wait_seconds": 600}
BUILD = Call("build", id="toolu_build")


class Builder:
    """A background tool that ends when told to."""

    def __init__(self, **options):
        self.go, self.started, self.runs = anyio.Event(), anyio.Event(), 0

        async def build(fail: bool = False) -> str:
            self.runs += 1
            self.started.set()
            await self.go.wait()
            if fail:
                raise ToolError("It broke.")
            return "Built."

        self.tool = tool(build, background=True, **options)

    async def finish(self):
        self.go.set()
        await anyio.wait_all_tasks_blocked()


async def ping() -> str:
    return "Pong."


def get_statuses(request):
    return [(block.get("status"), block["content"]) for block in last_results(request) if "status" in block]


@pytest.mark.parametrize(("fail", "outcome"), [(False, ("completed", "Built.")), (True, ("failed", "It broke."))])
async def test_the_model_continues_and_waits_for_the_result(fail, outcome):
    builder = Builder()
    call = Call("build", {"fail": fail})
    agent, api = make_agent(call, Call("ping"), Call("wait"), "Done.", tools=[builder.tool, ping])
    async with agent.stream("Build.") as run:
        async for event in run:
            if isinstance(event, events.ToolStarted) and event.name == "wait":
                builder.go.set()
    assert run.result.text == "Done." and run.result.usage.tool_calls == 2
    assert all(WAIT.items() <= request["tools"][-1].items() for request in api.requests)
    assert [status for status, _ in get_statuses(api.requests[1])] == ["running"]
    assert get_result_contents(api.requests[2]) == ["Pong."]
    assert get_statuses(api.requests[3]) == [outcome] and len(last_results(api.requests[3])) == 2


@pytest.mark.parametrize("reply", ["I'll tell you when it is built.", []])
async def test_a_run_does_not_end_while_a_call_is_open(reply):
    builder = Builder()
    agent, api = make_agent(BUILD, reply, "It is built.", tools=[builder.tool])
    async with agent.stream("Build.") as run:
        async for event in run:
            if isinstance(event, events.ReplyFinished) and event.stop_reason == "end_turn":
                await builder.finish()
    assert run.result.text == "It is built." and get_statuses(api.requests[2]) == [("completed", "Built.")]


async def test_a_wait_ends_at_its_timeout_even_at_the_concurrency_limit():
    builder = Builder()
    script = BUILD, Call("wait", {"timeout_seconds": 0}), [Pause(builder.finish), "Hm."], "Done."
    agent, api = make_agent(*script, tools=[builder.tool], limits=Limits(concurrent_calls=1, tool_calls=1))
    assert (await agent.run("Build.")).text == "Done."
    assert "no new result" in get_result_contents(api.requests[2])[0]


async def test_a_wait_for_nothing_returns_at_once():
    agent, api = make_agent(Call("wait"), "Done.", tools=[Builder().tool])
    await agent.run("Go.")
    assert get_result_contents(api.requests[1]) == ["No call is running."]


async def test_a_background_call_times_out():
    agent, api = make_agent(BUILD, Call("wait"), "Done.", "Done.", tools=[Builder(timeout=0.05).tool])
    await agent.run("Build.")
    [(status, content)] = [found for request in api.requests[2:] for found in get_statuses(request)]
    assert status == "failed" and "Timed out" in content


async def test_a_retry_resends_the_same_messages_and_the_result_follows():
    builder = Builder()
    agent, api = make_agent(BUILD, [Pause(builder.finish), Fault("drop")], "Hm.", "Done.", tools=[builder.tool])
    await agent.run("Build.")
    assert api.requests[1]["messages"] == api.requests[2]["messages"]
    assert get_statuses(api.requests[3]) == [("completed", "Built.")]


async def test_a_failed_run_keeps_the_background_result():
    builder = Builder()

    def refuse(request):
        builder.go.set()
        return HttpError(400)

    agent, _ = make_agent(BUILD, Call("ping"), refuse, tools=[builder.tool, ping])
    with pytest.raises(ModelError) as raised:
        await agent.run("Build.")
    assert_sendable(raised.value.messages, [WAIT, builder.tool.definition()])
    assert get_result_contents({"messages": raised.value.messages}) == ["Built.", "Pong."]


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_cancelled_background_call_is_unknown_unless_it_can_be_run_again(idempotent, tmp_path):
    builder, journal = Builder(idempotent=idempotent), SQLiteJournal(tmp_path / "runs.db")
    agent, api = make_agent(BUILD, Call("wait"), "Done.", tools=[builder.tool], journal=journal)
    async with agent.stream("Build.") as run:
        async for event in run:
            if isinstance(event, events.ToolStarted) and event.name == "wait":
                break
    assert_sendable(run.messages, api.requests[0]["tools"])
    [(status, content)] = get_statuses({"messages": run.messages})
    assert status == "failed" and "unknown" in content

    builder.go.set()
    assert (await agent.resume(run.run_id)).text == "Done."
    assert get_statuses(api.requests[-1]) == [("completed", "Built.") if idempotent else (status, content)]
    assert builder.runs == 1 + idempotent


async def test_a_background_call_that_needs_approval_gets_no_running_status():
    builder = Builder(approval=True)
    agent, api = make_agent([BUILD, Call("wait")], [Pause(builder.finish), "Hm."], "Done.", tools=[builder.tool])
    paused = await agent.run("Build.")
    assert len(api.requests) == 1 and builder.runs == 0
    assert (await agent.resume(paused, decisions={"toolu_build": Approve()})).text == "Done."


async def test_a_call_from_code_execution_stays_in_the_foreground():
    caller = {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}
    block = {"type": "tool_use", "id": "toolu_1", "name": "ping", "input": {}, "caller": caller}
    agent, api = make_agent(block, "Done.", tools=[tool(ping, background=True, allowed_callers=[caller["type"]])])
    await agent.run("Go.")
    assert last_results(api.requests[1]) == [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "Pong."}]


async def test_the_name_wait_is_reserved_only_beside_background_tools():
    agent, api = make_agent(Call("wait"), "Done.", tools=[tool(ping, name="wait")])
    await agent.run("Go.")
    assert get_result_contents(api.requests[1]) == ["Pong."]
    with pytest.raises(ToolDefinitionError, match="'wait'"):
        make_agent(tools=[tool(ping, name="wait"), Builder().tool])


@pytest.mark.parametrize(
    ("tools", "results", "problem"),
    [
        ([WAIT], [{"status": "running"}, {"status": "running"}, {"status": "failed"}], None),
        ([], [{"status": "running"}], "needs the `wait_20261101` tool"),
        ([WAIT], [{"status": "running"}, {"status": "failed", "is_error": True}], "cannot be sent together"),
        ([WAIT], [{"status": "running"}, {"status": "completed"}, {}], "unexpected `tool_use_id`"),
    ],
)
def test_the_scripted_api_enforces_the_rules_of_background_calls(tools, results, problem):
    call = {"type": "tool_use", "id": "toolu_1", "name": "ping", "input": {}}
    messages = [{"role": "user", "content": "Go."}]
    for number, result in enumerate(results):
        block = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "x", **result}
        messages += [
            {"role": "assistant", "content": "Hm." if number else [call]},
            {"role": "user", "content": [block]},
        ]
    found = refusal({"messages": messages, "tools": [tool(ping).definition(), *tools]})
    assert found is None if problem is None else problem in found


@pytest.mark.parametrize("sync", [False, True])
async def test_progress_reaches_the_consumer_while_the_call_runs(sync):
    heard = threading.Event()

    def work(ctx: Context) -> bool:
        ctx.progress("Halfway", done=1, total=2)
        return heard.wait(30)

    async def async_work(ctx: Context) -> bool:
        ctx.progress("Halfway", done=1, total=2)
        return await anyio.to_thread.run_sync(heard.wait, 30)

    tools = [tool(work if sync else async_work, name="work")]
    agent, api = make_agent(Call("work", id="toolu_1"), "Done.", tools=tools)
    async with agent.stream("Go.") as run:
        async for event in run:
            if event == events.ToolProgress("toolu_1", "work", "Halfway", 1, 2):
                heard.set()
    assert get_result_contents(api.requests[1]) == ["true"]


async def test_progress_that_is_not_a_number_fails_its_own_call():
    async def work(ctx: Context) -> None:
        ctx.progress(done="3")
        ctx.progress(done="some")

    seen, _ = await collect_events(make_agent(Call("work"), "Done.", tools=[work])[0].stream("Go."))
    assert [event.done for event in filter_events(events.ToolProgress, seen)] == [3.0]
    assert filter_events(events.ToolFinished, seen)[0].content == "The tool failed with ValueError."


async def test_high_frequency_progress_is_bounded_and_ends_on_the_latest():
    async def work(ctx: Context) -> None:
        for done in range(20_000):
            ctx.progress(done=done)

    agent, _ = make_agent(Call("work"), "Done.", Call("work"), "Done.", tools=[work])
    seen, _ = await collect_events(agent.stream("Go."))
    reports = filter_events(events.ToolProgress, seen)
    assert len(reports) < 2000 and reports[-1].done == 19_999
    assert isinstance(seen[seen.index(reports[-1]) + 1], events.ToolFinished)
    assert (await agent.run("Nobody listens.")).text == "Done."


async def test_steering_follows_the_results():
    sent = anyio.Event()

    async def slow() -> str:
        await sent.wait()
        return "Slow."

    agent, api = make_agent(Call("slow"), "Done.", tools=[slow])
    async with agent.stream("Go.") as run:
        async for event in run:
            if isinstance(event, events.ToolStarted):
                run.send("In French.")
                sent.set()
    result, text = api.requests[1]["messages"][-1]["content"]
    assert result["content"] == "Slow." and text == {"type": "text", "text": "In French."}
    with pytest.raises(RuntimeError, match="nothing was sent"):
        run.send("Late.")


async def test_steering_is_not_lost_when_the_model_has_finished_before_the_consumer():
    asked = anyio.Event()
    agent, api = make_agent(lambda request: asked.set() or "Hello.", "Bonjour.")
    async with agent.stream("Greet.") as run:
        await asked.wait()
        await anyio.wait_all_tasks_blocked()
        assert run.result.text == "Hello."
        async for event in run:
            if isinstance(event, events.ReplyFinished) and len(api.requests) == 1:
                run.send("In French.")
    assert run.result.text == "Bonjour." and run.result.messages[2]["content"][0]["text"] == "In French."


async def test_steering_ends_a_wait():
    builder = Builder()
    agent, api = make_agent(BUILD, Call("wait"), [Pause(builder.finish), "Yes."], "Done.", tools=[builder.tool])
    async with agent.stream("Build.") as run:
        async for event in run:
            if isinstance(event, events.ToolStarted) and event.name == "wait":
                run.send("Still there?")
    assert api.requests[2]["messages"][-1]["content"][-1]["text"] == "Still there?"


async def test_steering_survives_a_pause():
    agent, api = make_agent(Call("ping", id="toolu_1"), "Done.", tools=[tool(ping, approval=True)])
    async with agent.stream("Go.") as run:
        async for event in run:
            if isinstance(event, events.ReplyFinished):
                run.send("In French.")
    await agent.resume(run.result, decisions={"toolu_1": Approve()})
    assert api.requests[1]["messages"][-1]["content"][-1]["text"] == "In French."
