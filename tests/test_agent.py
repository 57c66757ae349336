import asyncio
import contextvars
import copy
import gc
import os
import pickle
import signal
import threading
import weakref
from dataclasses import dataclass

import anthropic
import anyio
import pytest
from support import MODEL, assert_sendable, collect_events, filter_events, get_result_contents, make_agent

from callstream import Agent, Context, LimitError, Limits, ModelError, Usage, events, tool
from callstream.testing import Call, Pause, Reply, ScriptedAPI, Thinking, by_turn

pytestmark = pytest.mark.anyio


@tool
async def add(a: int, b: int) -> int:
    return a + b


async def test_a_run_calls_tools_and_returns_the_answer():
    agent, api = make_agent(
        ["Adding.", Call("add", {"a": 1, "b": 2}, id="toolu_1")], "It is 3.", tools=[add], system="Hi"
    )
    result = await agent.run("1 + 2?", run_id="sum")

    assert (result.text, result.output, result.stop_reason, result.run_id) == (
        "It is 3.",
        "It is 3.",
        "end_turn",
        "sum",
    )
    assert result.messages == [
        {"role": "user", "content": "1 + 2?"},
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": "Adding."},
                {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1, "b": 2}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "3"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "It is 3."}]},
    ]
    assert result.usage == Usage(requests=2, input_tokens=40, output_tokens=api.output_tokens, tool_calls=1)
    assert api.requests[0]["system"][0]["text"] == "Hi"
    assert api.requests[0]["tools"][0]["strict"] is True


async def test_stream_yields_events_in_order():
    agent, _ = make_agent([Thinking("Hm."), Call("add", {"a": 1, "b": 2})], "It is 3.", tools=[add])
    seen, result = await collect_events(agent.stream("1 + 2?"))

    kinds = [event.to_dict()["type"] for event in seen]
    assert [kind for kind in kinds if kind != "tool_input_delta"] == [
        "reply_started",
        "thinking_delta",
        "reply_finished",
        "tool_started",
        "tool_finished",
        "reply_started",
        "text_delta",
        "reply_finished",
    ]
    assert filter_events(events.ToolFinished, seen)[0].value == 3
    assert filter_events(events.TextDelta, seen)[0].to_json() == '{"type":"text_delta","text":"It is 3.","index":0}'
    assert result.messages[1]["content"][0] == {
        "type": "thinking",
        "thinking": "Hm.",
        "signature": "scripted-signature",
    }


async def test_changing_an_event_does_not_change_the_history():
    agent, _ = make_agent(Call("add", {"a": 1, "b": 2}), "3", tools=[add])
    async with agent.stream("Go.") as run:
        async for event in run:
            match event:
                case events.ToolStarted(input=input) | events.ReplyFinished(content=[input]):
                    input.clear()
    assert run.result.messages[1]["content"][0]["input"] == {"a": 1, "b": 2}


async def test_history_continues_a_conversation_and_is_not_changed():
    agent, api = make_agent("One.", "Two.")
    first = await agent.run("A")
    before = copy.deepcopy(first.messages)
    second = await agent.run([{"type": "text", "text": "B"}], history=first.messages)

    assert first.messages == before
    assert api.requests[1]["messages"] == [*before, {"role": "user", "content": [{"type": "text", "text": "B"}]}]
    assert second.usage.requests == 1


async def test_params_reach_the_request():
    params = {"betas": ["a-beta", "b-beta"], "metadata": {"user_id": "u"}, "brand_new": 1}
    agent, api = make_agent("Ok.", params=params)
    await agent.run("Go.")
    assert api.requests[0]["metadata"] == {"user_id": "u"}
    assert api.requests[0]["brand_new"] == 1
    assert "betas" not in api.requests[0]
    assert api.headers[0]["anthropic-beta"] == "a-beta,b-beta"


async def test_sdk_options_in_params_become_headers():
    agent, api = make_agent(
        "Ok.", params={"extra_headers": {"x-team": "a"}, "workspace_id": "w", "extra_body": {"x": 1}}
    )
    await agent.run("Go.")
    assert (api.headers[0]["x-team"], api.headers[0]["anthropic-workspace-id"]) == ("a", "w")
    assert api.requests[0]["x"] == 1


async def test_deps_and_contextvars_reach_sync_handlers_in_a_thread():
    @dataclass
    class Shop:
        name: str

    user = contextvars.ContextVar("user")

    def describe_context(ctx: Context[Shop]) -> list:
        return [ctx.deps.name, ctx.call_id, ctx.run_id, user.get(), threading.get_ident() != loop_thread]

    loop_thread = threading.get_ident()
    user.set("ada")
    agent, api = make_agent(by_turn(Call("describe_context", id="toolu_1"), "Ok."), tools=[describe_context])
    await agent.run("Go.", deps=Shop("corner"), run_id="r")
    assert get_result_contents(api.requests[1]) == ['["corner","toolu_1","r","ada",true]']
    assert api.requests[0]["tools"][0]["input_schema"]["properties"] == {}

    agent.run_sync("Go.", deps=Shop("corner"), run_id="r")  # From inside a running loop, as in a notebook.
    assert get_result_contents(api.requests[3]) == get_result_contents(api.requests[1])


async def test_one_agent_serves_many_runs_at_once():
    def make_first_call(request):
        return Call("add", {"a": int(request["messages"][0]["content"]), "b": 0})

    agent, _ = make_agent(by_turn(make_first_call, lambda request: get_result_contents(request)[0]), tools=[add])
    answers = {}

    async def run_prompt(number):
        answers[number] = (await agent.run(str(number))).text

    async with anyio.create_task_group() as tasks:
        for number in range(30):
            tasks.start_soon(run_prompt, number)
    assert answers == {number: str(number) for number in range(30)}


def test_run_sync_can_be_called_again_on_pooled_connections():
    api = ScriptedAPI(lambda request: "Ok.")
    with api.serve() as url:
        agent = Agent(MODEL, client=api.client(url, max_retries=0), limits=Limits(retries=0))
        assert [agent.run_sync("Go.").text for _ in range(3)] == ["Ok."] * 3


def test_ctrl_c_stops_run_sync_and_its_handler():
    stopped = threading.Event()

    async def hang() -> None:
        os.kill(os.getpid(), signal.SIGINT)
        try:
            await anyio.sleep_forever()
        finally:
            stopped.set()

    agent, _ = make_agent(Call("hang"), tools=[hang])
    with pytest.raises(KeyboardInterrupt):
        agent.run_sync("Go.")
    assert stopped.is_set()


async def test_the_default_client_is_built_from_the_environment_and_closed(monkeypatch):
    closed = []
    close = anthropic.AsyncAnthropic.close

    async def record_close(self):
        await close(self)
        closed.append(self.is_closed())

    monkeypatch.setattr(anthropic.AsyncAnthropic, "close", record_close)
    api = ScriptedAPI("Ok.")
    with api.serve() as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (await Agent(MODEL).run("Go.")).text == "Ok."
    assert closed == [True]


async def test_a_missing_key_says_what_to_set(monkeypatch, tmp_path):
    with ScriptedAPI().serve() as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
        with pytest.raises(ModelError, match="Set the ANTHROPIC_API_KEY"):
            await Agent(MODEL).run("Go.")


@pytest.mark.parametrize(
    ("limits", "requests", "ran"),
    [(Limits(turns=2), 2, 4), (Limits(tool_calls=3), 2, 3), (Limits(output_tokens=16), 2, 4)],
)
async def test_a_limit_raises_with_the_history_so_far(limits, requests, ran):
    agent, api = make_agent(lambda request: [Call("add", {"a": 1, "b": 2})] * 2, tools=[add], limits=limits)
    with pytest.raises(LimitError, match="Limits") as caught:
        await agent.run("Go.")
    assert len(api.requests) == caught.value.usage.requests == requests
    assert str(caught.value.messages).count("'content': '3'") == ran
    assert_sendable(caught.value.messages)


async def test_the_output_token_limit_caps_max_tokens():
    agent, api = make_agent("word " * 100, limits=Limits(output_tokens=20))
    with pytest.raises(LimitError, match="output_tokens"):
        await agent.run("Go.")
    assert [request["max_tokens"] for request in api.requests] == [20]


async def test_an_error_in_the_body_of_the_block_is_not_wrapped():
    agent, _ = make_agent(["Hello", Pause(anyio.sleep_forever)])
    with pytest.raises(ZeroDivisionError):
        async with agent.stream("Go.") as run:
            async for _ in run:
                raise ZeroDivisionError
    with pytest.raises(RuntimeError, match="has not finished"):
        _ = run.result


def test_native_asyncio_cancellation_passes_through():
    async def main():
        started = asyncio.Event()

        async def hang() -> None:
            started.set()
            await anyio.sleep_forever()

        agent, _ = make_agent(lambda request: Call("hang"), tools=[hang])
        for start in (lambda: agent.run("Go."), lambda: collect_events(agent.stream("Go."))):
            started.clear()
            task = asyncio.create_task(start())
            await started.wait()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())


async def test_usage_counts_cache_and_compaction_tokens():
    iterations = [
        {"type": "compaction", "input_tokens": 1000, "output_tokens": 50},
        {"type": "message", "input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 7},
    ]
    agent, _ = make_agent(Reply("Ok.", usage={"iterations": iterations, "cache_read_input_tokens": 7}))
    assert (await agent.run("Go.")).usage == Usage(1, 1010, 51, 0, 7)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Agent(MODEL, client=anthropic.Anthropic(api_key="x", base_url="http://127.0.0.1:1")), "async client"),
        (lambda: Agent(MODEL, params={"max_tokens": 5}), "pass max_tokens= to Agent"),
        (lambda: Agent(MODEL, max_tokens=0), "positive integer"),
        (lambda: Limits(turns=0), "at least 1"),
        (lambda: Limits(run_timeout=float("nan")), "finite number"),
        (lambda: Limits(cost_usd="1"), "finite number"),
        (lambda: Agent(MODEL, fallback_models="claude-haiku-4-5"), "list of model ids"),
        (lambda: Agent(MODEL).with_options(sistem="Hi"), "sistem"),
        (lambda: make_agent()[0].run_sync("  "), "prompt is empty"),
        (lambda: make_agent()[0].run_sync(None), "at least one is required"),
        (lambda: make_agent()[0].run_sync([{"role": "user", "content": "Hi"}]), "Pass messages as history="),
        (lambda: make_agent()[0].run_sync("Hi", history=["Hello"]), r"history\[0\] is not a message"),
        (lambda: make_agent()[0].run_sync("Hi", history="Hello"), "list of messages"),
    ],
)
def test_invalid_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_finished_run_is_freed_without_a_gc_pass(streamed):
    class Connection:
        pass

    agent, _ = make_agent(Call("add", {"a": 1, "b": 2}), "It is 3.", tools=[add])
    deps = Connection()
    reference = weakref.ref(deps)
    gc.disable()
    try:
        await (collect_events(agent.stream("Go.", deps=deps)) if streamed else agent.run("Go.", deps=deps))
        del deps
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["model", "limits", "journal", "system", "tools", "not_strict"])
def test_attributes_are_read_only(name):
    with pytest.raises(AttributeError, match="read-only"):
        setattr(Agent(MODEL), name, None)


async def test_with_options_returns_a_changed_copy_on_the_same_client():
    agent, api = make_agent("One.", "2", "Three.", tools=iter([add]), system="Old.")
    changed = agent.with_options(model="claude-haiku-4-5", system=None, output=int)
    assert [(await each.run("Go.")).output for each in (agent, changed, agent)] == ["One.", 2, "Three."]
    assert [request["model"] for request in api.requests] == [MODEL, changed.model, MODEL]
    assert "Old." not in str(api.requests[1]) and api.requests[1]["tools"][0]["name"] == "add"


async def test_tool_calls_expose_values_and_exceptions_but_stay_out_of_copies():
    error = KeyError(threading.Lock())

    async def fail() -> None:
        raise error

    calls = [Call("add", {"a": 1, "b": 2}), Call("fail")]
    agent, _ = make_agent(by_turn(calls, "Done."), tools=[tool(add, lock="a"), tool(fail, lock="a")])
    result = await agent.run("Go.")
    with pytest.raises(LimitError) as raised:
        await agent.with_options(limits=Limits(turns=1)).run("Go.")
    for outcome in (result, raised.value):
        assert [(call.value, call.error) for call in outcome.tool_calls] == [(3, None), (None, error)]
        duplicate = pickle.loads(pickle.dumps(outcome))
        assert (duplicate.messages, duplicate.tool_calls) == (outcome.messages, [])


async def test_run_timeout_during_a_reply_keeps_the_history_and_the_usage():
    script = Call("add", {"a": 1, "b": 2}), ["word " * 80, Pause(anyio.sleep_forever)]
    agent, _ = make_agent(*script, tools=[add], limits=Limits(run_timeout=1.5))
    with pytest.raises(LimitError, match="run_timeout") as raised:
        await agent.run("Go.")
    assert get_result_contents({"messages": raised.value.messages}) == ["3"] and raised.value.usage.output_tokens > 100


async def test_cost_usd_stops_the_next_request():
    reply = Reply(Call("add", {"a": 1, "b": 2}), usage={"input_tokens": 100_000})
    agent, api = make_agent(lambda request: reply, tools=[add], limits=Limits(cost_usd=1.2))
    with pytest.raises(LimitError, match="cost_usd") as raised:
        await agent.run("Go.")
    assert len(api.requests) == 3 and 1.5 < raised.value.usage.cost_usd < 1.6
