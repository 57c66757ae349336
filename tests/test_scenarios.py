"""One set of loop scenarios, run unchanged in memory, on SQLite, on Postgres and on Temporal."""

import asyncio
import json
import threading
import uuid
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr
from support import assert_sendable, filter_events, get_result_contents, make_agent

from callstream import (
    Approve,
    Context,
    Deny,
    LimitError,
    Limits,
    ModelError,
    PendingCall,
    RefusedError,
    RunError,
    Tool,
    ToolError,
    ToolResult,
    TruncatedError,
    events,
    tool,
)
from callstream.journal import PostgresJournal, SQLiteJournal
from callstream.testing import Call, Fault, HttpError, Reply, by_turn, last_results

pytest_plugins = ["postgres_server", "temporal_server"]
pytestmark = pytest.mark.anyio


class LocalRun:
    """A run in this process, with the methods of a `RemoteRun`."""

    def __init__(self, agent, streamed, deps, seen):
        self.agent, self.deps, self.seen = agent, deps, seen
        self.streamed, self.task = streamed, asyncio.create_task(self.read_events(streamed, asyncio.Event()))

    async def read_events(self, streamed, entered):
        async with streamed:
            entered.set()
            async for event in streamed:
                self.seen.append(event)
        return streamed.result

    async def result(self):
        try:
            return await self.task
        except asyncio.CancelledError:
            raise RunError("The run was cancelled.", messages=self.streamed.messages) from None

    async def decide(self, decisions):
        streamed = self.agent.resume_stream(await self.task, decisions=decisions, deps=self.deps)
        task = asyncio.create_task(self.read_events(streamed, entered := asyncio.Event()))
        task.add_done_callback(lambda _: entered.set())
        await entered.wait()
        if task.done() and isinstance(task.exception(), ValueError):
            raise task.exception()
        self.streamed, self.task = streamed, task

    async def send(self, text):
        self.streamed.send(text)

    async def cancel(self):
        self.task.cancel()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def seen():
    return []


@pytest.fixture
def local(request, tmp_path, seen):
    match request.node.callspec.params["start"]:
        case "memory":
            journal = None
        case "sqlite":
            journal = SQLiteJournal(tmp_path / "runs.db")
        case "postgres":
            journal = PostgresJournal(request.getfixturevalue("postgres_url"))

    async def start(*script, deps=None, history=None, **options):
        agent, api = make_agent(*script, journal=journal, **options)
        return LocalRun(agent, agent.stream("Go.", deps=deps, history=history), deps, seen), api

    return start


@pytest.fixture
def remote(serve, seen):
    async def start(*script, deps=None, history=None, **options):
        agent, api = make_agent(*script, **options)
        served = await serve(
            agent,
            output=options.get("output"),
            deps=lambda run_id: deps,
            on_event=lambda run_id, event: seen.append(event),
            heartbeat_timeout=4,
        )
        return await served.start("Go.", history=history), api

    return start


@pytest.fixture(
    params=[
        "memory",
        "sqlite",
        pytest.param("postgres", marks=pytest.mark.postgres),
        pytest.param("temporal", marks=pytest.mark.temporal),
    ]
)
def start(request, anyio_backend):
    return request.getfixturevalue("remote" if request.param == "temporal" else "local")


async def pay(ctx: Context[list[int]], cents: int) -> str:
    ctx.deps.append(cents)
    ctx.progress("Paying")
    return f"Paid {cents}."


def make_pay_calls(*amounts):
    return [Call("pay", {"cents": cents}, id=f"toolu_{cents}") for cents in amounts]


def make_reply(tokens, *parts):
    return Reply(*parts, usage={"output_tokens": tokens})


async def test_a_call_and_an_answer_with_their_events(start, seen):
    earlier = [{"role": "user", "content": "Grüß dich.\n"}, {"role": "assistant", "content": "Hello."}]
    run, api = await start(
        make_reply(3, *make_pay_calls(5)), make_reply(4, "Done."), tools=[pay], deps=(paid := []), history=earlier
    )
    result = await run.result()
    assert (result.output, result.stop_reason, result.pending, paid) == ("Done.", "end_turn", [], [5])
    assert (result.usage.requests, result.usage.output_tokens, result.usage.tool_calls) == (2, 7, 1)
    assert result.messages[:-1] == api.requests[1]["messages"] and result.messages[:2] == earlier
    kinds = [type(event).__name__ for event in seen if not isinstance(event, events.ToolInputDelta)]
    assert kinds == [
        "ReplyStarted",
        "ReplyFinished",
        "ToolStarted",
        "ToolProgress",
        "ToolFinished",
        "ReplyStarted",
        "TextDelta",
        "ReplyFinished",
    ]


async def test_calls_run_at_once_and_are_answered_in_order(start):
    barrier = threading.Barrier(3, timeout=30)

    def wait_for_all(name: str) -> str:
        barrier.wait()
        return name

    run, api = await start([Call("wait_for_all", {"name": name}) for name in "abc"], "Done.", tools=[wait_for_all])
    await run.result()
    assert get_result_contents(api.requests[1]) == ["a", "b", "c"]


async def test_calls_on_one_lock_run_in_order(start):
    run, _ = await start(make_pay_calls(1, 2, 3, 4), "Done.", tools=[tool(pay, lock="ledger")], deps=(paid := []))
    await run.result()
    assert paid == [1, 2, 3, 4]


async def test_errors_become_results(start):
    async def fail(how: str) -> None:
        if how == "timeout":
            await asyncio.Event().wait()
        raise {"tool_error": ToolError("No such order."), "cancelled": asyncio.CancelledError()}.get(
            how, KeyError("key")
        )

    calls = [Call("fail", {"how": how}) for how in ("tool_error", "exception", "timeout", "cancelled")]
    tools = [pay, tool(fail, timeout=0.05)]
    run, api = await start([*calls, Call("pay", {"cents": "a"}), Call("pya")], "Sorry.", tools=tools)
    assert (await run.result()).text == "Sorry."
    expected = "No such order.", "with KeyError.", "Timed out", "CancelledError", "invalid input", "no tool named"
    assert [text in found for text, found in zip(expected, get_result_contents(api.requests[1]), strict=True)] == [
        True
    ] * 6


@pytest.mark.parametrize("fault", ["truncation", "drop"])
async def test_a_discarded_reply_runs_nothing(start, fault, seen):
    reply = [*make_pay_calls(1, 2), "A long goodbye. " * 20]
    script = [reply] if fault == "truncation" else [[*reply, Fault("drop")], reply]
    options = {"max_tokens": 40} if fault == "truncation" else {}
    run, api = await start(*script, "Done.", tools=[pay], deps=(paid := []), **options)
    assert (await run.result()).text == "Done."
    assert sorted(paid) == [1, 2] and len(api.requests) == 3 and len(filter_events(events.ReplyDiscarded, seen)) == 1


async def test_limits_retries_bounds_the_attempts(start):
    run, api = await start(by_turn([Fault("error", error="api_error")]), limits=Limits(retries=2))
    with pytest.raises(ModelError, match="Gave up after 3 attempts") as raised:
        await run.result()
    assert len(api.requests) == 3 and raised.value.request_id.startswith("req_")


@pytest.mark.parametrize(
    ("line", "limits", "kind", "attributes"),
    [
        (HttpError(400), {}, ModelError, {}),
        (Reply("No.", stop="refusal", stop_details={"type": "x"}), {}, RefusedError, {"details": {"type": "x"}}),
        (Reply("Half", stop="max_tokens"), {"retries": 0}, TruncatedError, {"partial_text": "Half"}),
        ("Never asked for.", {"turns": 1}, LimitError, {}),
    ],
    ids=["model", "refused", "truncated", "limit"],
)
async def test_an_error_carries_the_history_and_the_usage(start, line, limits, kind, attributes):
    run, api = await start(make_pay_calls(5), line, tools=[pay], deps=[], limits=Limits(**limits))
    with pytest.raises(kind) as raised:
        await run.result()
    assert (
        get_result_contents({"messages": raised.value.messages}) == ["Paid 5."] and raised.value.usage.tool_calls == 1
    )
    assert attributes.items() <= vars(raised.value).items()
    assert_sendable(raised.value.messages, api.requests[0]["tools"])


async def test_a_typed_answer_is_asked_for_again(start):
    class Total(BaseModel):
        cents: int

    run, _ = await start('{"cents": "a"}', '{"cents": 5}', output=Total)
    assert (await run.result()).output == Total(cents=5)


async def test_approvals(start, seen):
    tools = [tool(pay, approval=lambda cents: cents > 100)]
    run, api = await start(make_pay_calls(500, 5, 700, 900), "Done.", tools=tools, deps=(paid := []))
    paused = await run.result()
    assert paused.pending == [
        PendingCall(f"toolu_{cents}", "pay", {"cents": cents}, "approval", {"cents": cents})
        for cents in (500, 700, 900)
    ]
    assert_sendable(paused.messages)
    await run.decide({"toolu_500": Approve(), "toolu_700": Deny("Too much.")})
    assert [call.id for call in (await run.result()).pending] == ["toolu_900"] and paid == [5, 500]
    await run.decide({"toolu_500": Approve(), "toolu_900": Approve()})
    assert (await run.result()).output == "Done." and paid == [5, 500, 900]
    denied = "Not run: the user denied this call. Too much."
    assert get_result_contents(api.requests[1]) == ["Paid 500.", "Paid 5.", denied, "Paid 900."]
    assert [event.input["cents"] for event in filter_events(events.ApprovalNeeded, seen)] == [500, 700, 900, 900]
    assert denied in [event.content for event in filter_events(events.ToolFinished, seen)]


async def test_steering_follows_the_results(start):
    started, sent = asyncio.Event(), asyncio.Event()

    async def slow() -> str:
        started.set()
        await sent.wait()
        return "Slow."

    run, api = await start(Call("slow"), "Done.", tools=[slow])
    await started.wait()
    await run.send("In French.")
    sent.set()
    await run.result()
    result, text = api.requests[1]["messages"][-1]["content"]
    assert result["content"] == "Slow." and text == {"type": "text", "text": "In French."}
    with pytest.raises(RuntimeError, match="nothing was sent"):
        await run.send("Late.")


async def test_a_background_call_is_waited_for(start):
    go = asyncio.Event()

    async def build() -> str:
        await go.wait()
        return "Built."

    async def release() -> None:
        go.set()

    script = Call("build"), Call("wait", {"timeout_seconds": 0}), [Call("wait"), Call("release")], "Done."
    run, api = await start(*script, tools=[tool(build, background=True), release])
    assert (await run.result()).text == "Done."
    assert (
        last_results(api.requests[1])[0]["status"] == "running"
        and "no new result" in get_result_contents(api.requests[2])[0]
    )
    assert get_result_contents(api.requests[3])[:2] == ["Built.", "A result is ready."]


async def test_cancellation_reaches_handlers_and_leaves_a_sendable_history(start):
    started, stopped = asyncio.Event(), []

    async def hang() -> None:
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    tools = [tool(pay, lock="one"), tool(hang, lock="one")]
    run, api = await start([*make_pay_calls(1), Call("hang"), *make_pay_calls(2)], tools=tools, deps=(paid := []))
    await started.wait()
    await run.cancel()
    with pytest.raises(RunError, match="cancelled") as raised:
        await run.result()
    done, interrupted, never = get_result_contents({"messages": raised.value.messages})
    assert done == "Paid 1." and "unknown" in interrupted and "Not run" in never and (stopped, paid) == ([True], [1])
    assert_sendable(raised.value.messages, api.requests[0]["tools"])


async def test_a_child_agent_shares_its_parents_limits(start, seen):
    child, child_api = make_agent(by_turn(make_reply(40, Call("pay", {"cents": 1}))), tools=[pay])
    ask, tools = make_reply(20, Call("helper", {"task": "Pay."})), [child.as_tool("helper", "Pays.")]
    run, _ = await start(ask, tools=tools, deps=(paid := []), limits=Limits(output_tokens=100))
    with pytest.raises(LimitError, match="output_tokens") as raised:
        await run.result()
    assert [request["max_tokens"] for request in child_api.requests] == [80, 40] and paid == [1, 1]
    assert (raised.value.usage.output_tokens, raised.value.usage.tool_calls) == (100, 3)
    assert filter_events(events.ChildEvent, seen)


async def test_run_timeout_raises_with_the_history(start):
    async def hang() -> None:
        await asyncio.Event().wait()

    run, api = await start([*make_pay_calls(1), Call("hang")], tools=[pay, hang], deps=[], limits=Limits(run_timeout=2))
    with pytest.raises(LimitError, match="run_timeout") as raised:
        await run.result()
    assert get_result_contents({"messages": raised.value.messages})[1].startswith("Outcome unknown")
    assert_sendable(raised.value.messages, api.requests[0]["tools"])


async def test_a_summary_replaces_the_context(start, seen):
    script = [Call("read")] * 3 + ["Read three pages.", "Done."]
    tools = [tool(lambda: "page" * 1_150, name="read")]
    run, api = await start(*script, tools=tools, limits=Limits(context_tokens=4_000), api={"context_window": 4_000})
    result = await run.result()
    assert [event.summary for event in filter_events(events.ContextCompacted, seen)] == ["Read three pages."]
    assert (result.text, len(api.requests[-1]["messages"]), len(result.messages)) == ("Done.", 2, 11)


# Pending calls


async def test_the_handler_receives_the_generated_default_and_the_secret_that_were_approved(start):
    received = []

    async def create(name: str, key: uuid.UUID = Field(default_factory=uuid.uuid4), token: SecretStr = SecretStr("s3")):  # noqa: B008
        received.append((str(key), token.get_secret_value()))

    run, _ = await start(Call("create", {"name": "a"}), "Done.", tools=[tool(create, approval=True)])
    (call,) = (await run.result()).pending
    assert call.input == {"name": "a"} and call.arguments.keys() == {"name", "key", "token"}
    assert "s3" not in call.arguments["token"]
    await run.decide({call.id: Approve()})
    assert (await run.result()).text == "Done." and received == [(call.arguments["key"], "s3")]


@pytest.mark.parametrize("change_count", [1, 2])
async def test_a_value_that_changes_after_approval_is_pending_again_and_then_fails(start, change_count):
    hosts, deployed = ["staging"], []

    async def deploy(alias: Annotated[str, AfterValidator(lambda alias: hosts[-1])]) -> None:
        deployed.append(alias)

    run, api = await start(Call("deploy", {"alias": "a"}, id="toolu_1"), "Done.", tools=[tool(deploy, approval=True)])
    assert (await run.result()).pending[0].arguments == {"alias": "staging"}
    hosts.append("production")
    await run.decide({"toolu_1": Approve()})
    assert (await run.result()).pending[0].arguments == {"alias": "production"} and deployed == []
    hosts += ["elsewhere"] * (change_count - 1)
    await run.decide({"toolu_1": Approve()})
    assert (await run.result()).text == "Done." and deployed == (["production"] if change_count == 1 else [])
    assert ("alias changed" in get_result_contents(api.requests[1])[0]) == (change_count == 2)


async def test_an_edit_is_validated_and_reported_to_the_model(start):
    run, api = await start(make_pay_calls(500), "Done.", tools=[tool(pay, approval=True)], deps=(paid := []))
    await run.result()
    with pytest.raises(ValueError, match="cents"):
        await run.decide({"toolu_500": Approve(input={"cents": "many"})})
    assert len((await run.result()).pending) == 1
    await run.decide({"toolu_500": Approve(input={"cents": 50})})
    result = await run.result()
    assert paid == [50] and result.messages[1]["content"][0]["input"] == {"cents": 500}
    note, content = get_result_contents(api.requests[1])[0].split("\n\n")
    assert "changed" in note and note.endswith('{"cents":50}') and content == "Paid 50."


async def test_a_lock_follows_the_edited_input(start):
    tools = [tool(pay, approval=True, lock=lambda cents: cents % 2)]
    run, _ = await start(make_pay_calls(1, 2), "Done.", tools=tools, deps=(paid := []))
    await run.result()
    await run.decide({"toolu_2": Approve(input={"cents": 3})})
    assert len((await run.result()).pending) == 1 and paid == []
    await run.decide({"toolu_1": Approve()})
    assert (await run.result()).text == "Done." and paid == [1, 3]


async def test_external_calls(start):
    ask = Tool.from_schema("ask", "", {"type": "object", "properties": {"cents": {"type": "integer"}}}, external=True)
    calls = [Call("ask", id=f"toolu_{name}") for name in "abc"]
    tools = [ask, tool(pay, external=True, approval=True)]
    run, api = await start([*calls, *make_pay_calls(5)], "Done.", tools=tools, deps=(paid := []))
    assert [call.kind for call in (await run.result()).pending] == ["external"] * 3 + ["approval"]
    for wrong_decisions in ({"toolu_a": Approve()}, {"toolu_5": ToolResult("Paid.")}):
        with pytest.raises(ValueError, match="must be"):
            await run.decide(wrong_decisions)
    await run.decide({"toolu_a": ToolResult({"n": 1}), "toolu_b": ToolResult("No.", True), "toolu_c": Deny()})
    await run.result()
    await run.decide({"toolu_5": Approve()})
    assert [(call.id, call.kind) for call in (await run.result()).pending] == [("toolu_5", "external")]
    await run.decide({"toolu_5": ToolResult("Paid elsewhere.")})
    assert (await run.result()).text == "Done." and paid == []
    results = [(block["content"], block.get("is_error", False)) for block in last_results(api.requests[1])]
    denied = "Not run: the user denied this call."
    assert results == [('{"n":1}', False), ("No.", True), (denied, True), ("Paid elsewhere.", False)]


async def test_a_successful_call_ends_the_run_with_its_value(start):
    async def submit(total: int) -> dict[str, int]:
        if total < 0:
            raise ToolError("total must not be negative.")
        return {"total": total}

    script = Call("submit", {"total": -1}), [Call("submit", {"total": 5}), *make_pay_calls(5)]
    run, api = await start(*script, tools=[tool(submit, ends_run=True), pay], deps=(paid := []))
    result = await run.result()
    assert (result.output, paid, len(api.requests)) == ({"total": 5}, [5], 2)
    assert_sendable(result.messages, api.requests[0]["tools"])


async def test_pending_calls_of_descendants_surface_and_decisions_go_back_down(start):
    wrapped = []

    async def around_call(call, proceed):
        wrapped.append(call.name)
        return await proceed()

    tools = [tool(pay, approval=lambda cents: cents > 100)]
    clerk, clerk_api = make_agent(by_turn(make_pay_calls(1, 500), "Paid."), tools=tools)
    ask_clerk = Call("clerk", {"task": "Pay."}, id="toolu_clerk")
    manager, _ = make_agent(by_turn(ask_clerk, "Paid."), tools=[clerk.as_tool("clerk", "Pays.")])
    calls = [Call("manager", {"task": "Pay."}, id=f"toolu_{name}") for name in "ab"]
    tools = [manager.as_tool("manager", "Manages.")]
    run, _ = await start(calls, "Done.", tools=tools, deps=(paid := []), around_call=around_call)
    first, second = (await run.result()).pending
    assert (first.parent_call_ids, second.parent_call_ids) == (("toolu_a", "toolu_clerk"), ("toolu_b", "toolu_clerk"))
    assert first.id != second.id and first.arguments == {"cents": 500} and paid == [1, 1]
    with pytest.raises(ValueError, match="cents"):
        await run.decide({first.id: Approve(input={})})
    await run.decide({first.id: Approve(input={"cents": 400})})
    assert (await run.result()).pending == [second] and paid == [1, 1, 400]
    await run.decide({second.id: Deny("Once is enough.")})
    result = await run.result()
    assert (result.text, paid, wrapped.count("pay"), len(clerk_api.requests)) == ("Done.", [1, 1, 400], 3, 4)
    assert (result.usage.requests, result.usage.tool_calls) == (10, 8)
    assert "Once is enough." in json.dumps(clerk_api.requests[-1])
