"""Broken streams, retries, unusable calls and stop reasons."""

import asyncio
import copy
import itertools
import typing

import anthropic
import anyio
import httpx2
import pytest
import trio.testing
from anthropic.lib.middleware import BetaAutoResumeMiddleware
from anthropic.types import StopReason
from anthropic.types.beta import BetaStopReason
from support import MODEL, assert_sendable, collect_events, encode_sse, filter_events, get_result_contents, make_agent

from callstream import (
    Agent,
    ContextOverflowError,
    LimitError,
    Limits,
    ModelError,
    RefusedError,
    RunError,
    ToolError,
    events,
    tool,
)
from callstream.journal import SQLiteJournal
from callstream.testing import Call, Fault, HttpError, Pause, Raw, Reply, ScriptedAPI, Thinking, last_results

pytestmark = pytest.mark.anyio

SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
FALLBACK = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}


@pytest.fixture
def executed_actions():
    return []


@pytest.fixture
def record_action(executed_actions):
    async def record_action(action: str = "") -> str:
        executed_actions.append(action)
        return "acted"

    return record_action


@pytest.mark.parametrize("loopback", [False, True])
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("drop", "connection_error"),
        ("end", "connection_error"),
        ("error", "overloaded_error"),
        ("silence", "timeout_error"),
    ],
)
async def test_a_broken_stream_is_discarded_and_resent(kind, reason, loopback, record_action, executed_actions):
    api = ScriptedAPI(
        ["Half", Call("record_action", {"action": "first"}), Fault(kind)],
        Call("record_action", {"action": "second"}),
        "Ok.",
    )
    with api.serve() as url:
        async with api.client(url if loopback else None, timeout=0.5 if kind == "silence" else 30) as client:
            emitted, result = await collect_events(Agent(MODEL, tools=[record_action], client=client).stream("Go."))
    assert executed_actions == ["second"] and "Half" not in str(result.messages)
    assert filter_events(events.ReplyDiscarded, emitted) == [events.ReplyDiscarded(reason, retrying=True)]
    assert result.usage.requests == 3


@pytest.mark.parametrize(
    ("line", "sdk_retries", "requests", "cause"),
    [
        (["Half", Fault("error")], 2, 5, anthropic.APIStatusError),
        (["Half", Fault("end")], 2, 5, anthropic.APIConnectionError),
        (HttpError(500), 2, 5, anthropic.InternalServerError),
        (HttpError(500), 0, 5, anthropic.InternalServerError),
        (HttpError(401), 2, 1, anthropic.AuthenticationError),
        (HttpError(400), 2, 1, anthropic.BadRequestError),
        (HttpError(429, code="enforced_spend_limit_reached"), 2, 1, anthropic.RateLimitError),
        (Fault("error", error="invalid_request_error"), 2, 1, anthropic.APIStatusError),
    ],
)
async def test_retries_are_bounded_and_not_multiplied(line, sdk_retries, requests, cause):
    api = ScriptedAPI(lambda request: line)
    with pytest.raises(ModelError) as caught:
        await Agent(MODEL, client=api.client(max_retries=sdk_retries)).run("Go.")
    assert len(api.requests) == requests
    assert isinstance(caught.value.__cause__, cause)
    assert caught.value.request_id.startswith("req_") and caught.value.request_id in str(caught.value)
    assert caught.value.messages == [{"role": "user", "content": "Go."}]


@pytest.mark.parametrize(("options", "seconds"), [({}, 300), ({"timeout": 45}, 45)])
async def test_the_idle_timeout_is_the_clients_read_timeout(options, seconds):
    read_timeouts = []

    def respond(request):
        async def body():
            read_timeouts.append(request.extensions["timeout"]["read"])
            yield GATEWAY

        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body())

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(respond), trust_env=False)
    await Agent(MODEL, client=ScriptedAPI().client(http_client=http, **options)).run("Go.")
    assert read_timeouts == [seconds]


@pytest.mark.parametrize(
    ("headers", "waits"),
    [({}, [0.5, 1, 2, 4, 8, 8]), ({"retry-after": "3"}, [3] * 6)],
)
def test_retries_back_off_and_obey_retry_after(headers, waits):
    times = []

    def respond(request):
        times.append(anyio.current_time())
        return httpx2.Response(500, headers=headers)

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(respond), trust_env=False)
    agent = Agent(MODEL, client=ScriptedAPI().client(http_client=http, max_retries=0), limits=Limits(retries=6))
    with pytest.raises(ModelError):
        trio.run(agent.run, "Go.", clock=trio.testing.MockClock(autojump_threshold=0))
    for wait, (sent, resent) in zip(waits, itertools.pairwise(times), strict=True):
        assert wait <= resent - sent <= 1.5 * wait


async def test_each_reply_has_its_own_retries(record_action):
    agent, _ = make_agent(
        *[Fault("drop"), Call("record_action")] * 3, "Ok.", tools=[record_action], limits=Limits(retries=1)
    )
    assert (await agent.run("Go.")).text == "Ok."


@pytest.mark.parametrize(
    "bad",
    [
        Call("record_action", '{"action": "x"'),
        Call("record_action", '{"action": "x"} trailing'),
        Call("record_action", '{"action": "x", "action": "y"}'),
        Call("record_action", '{"action": NaN}'),
        Call("record_action", '{"action": 1e999}'),
        Call("record_action", '{"action": "\\ud83d"}'),
        Call("record_action", '["x"]'),
        Call("record_action", '{"action":' + "[" * 100_000),
        Call("record_action", '{"action": "' + "x" * 8_000_000 + '"}'),
        Call("record_action", {"action": "x"}, closed=False),
    ],
    ids=lambda call: str(call.input)[:30],
)
async def test_a_call_with_unusable_json_fails_alone(bad, record_action, executed_actions):
    agent, api = make_agent(
        [bad, Call("record_action", {"action": "good"})],
        "Ok.",
        tools=[record_action],
        api={"fragment_chars": 10**6, "chars_per_token": 100},
    )
    result = await agent.run("Go.")
    assert executed_actions == ["good"]
    assert "not complete, valid JSON" in get_result_contents(api.requests[1])[0]
    assert result.messages[1]["content"][0]["input"] == {}


@pytest.mark.parametrize(
    "body",
    [
        b"data: " + b"x" * 33_000_000,
        encode_sse(
            *[{"type": "content_block_start", "index": n, "content_block": {"type": "x"}} for n in range(10_001)]
        ),
        b'data: {"type":"content_block_start","content_block":' + b"[" * 1000 + b"\n\n",
    ],
    ids=["size", "blocks", "nesting"],
)
async def test_an_oversized_reply_is_rejected_without_a_retry(body):
    agent, api = make_agent(Raw(body))
    with pytest.raises(ModelError, match="rejected because"):
        await agent.run("Go.")
    assert len(api.requests) == 1


async def test_auto_resume_continues_a_truncated_turn_without_billing_it_twice(record_action, executed_actions):
    reply = [
        "I will act twice.",
        Call("record_action", {"action": "a" * 40}),
        Call("record_action", {"action": "b" * 40}),
    ]
    reference_api = ScriptedAPI(reply, "Ok.", chars_per_token=1)
    await Agent(MODEL, tools=[record_action], client=reference_api.client()).run("Go.")
    executed_actions.clear()

    api = ScriptedAPI(reply, "Ok.", chars_per_token=1)
    client = api.client(middleware=[BetaAutoResumeMiddleware(max_resumes=50)])
    emitted, result = await collect_events(
        Agent(MODEL, tools=[record_action], client=client, max_tokens=10).stream("Go.")
    )
    assert sorted(executed_actions) == ["a" * 40, "b" * 40] and len(api.requests) > 10
    assert result.usage.output_tokens == reference_api.output_tokens
    assert "".join(event.text for event in filter_events(events.TextDelta, emitted)) == "I will act twice.Ok."
    assert "".join(event.fragment for event in filter_events(events.ToolInputDelta, emitted)).count("b") == 40


async def test_when_auto_resume_is_exhausted_the_incomplete_block_does_not_run(record_action, executed_actions):
    def build_reply(request):
        return Call("record_action", {"action": "a" * 40}) if request["max_tokens"] == 10 else "Ok."

    api = ScriptedAPI(build_reply, chars_per_token=1)
    client = api.client(middleware=[BetaAutoResumeMiddleware(max_resumes=1)])
    assert (await Agent(MODEL, tools=[record_action], client=client, max_tokens=10).run("Go.")).text == "Ok."
    assert executed_actions == []


OUTCOMES = {
    "tool_use": "ran",
    "end_turn": "ran",
    "stop_sequence": "finished",
    "pause_turn": "continued",
    "compaction": "continued",
    "max_tokens": "continued",
    "server_timeout": "continued",
    "schema_enforcement_failed": "continued",
    "refusal": RefusedError,
    "model_context_window_exceeded": ContextOverflowError,
}


@pytest.mark.parametrize("reason", sorted({*typing.get_args(BetaStopReason), *typing.get_args(StopReason), "novel"}))
async def test_every_stop_reason_of_the_sdk_is_handled(reason, record_action, executed_actions):
    expected = RunError if reason == "novel" else OUTCOMES[reason]
    agent, api = make_agent(
        Reply("First.", Call("record_action"), stop=reason, stop_details={"type": reason}),
        "Next.",
        tools=[record_action],
    )
    if isinstance(expected, str):
        outcome = await agent.run("Go.")
        assert len(api.requests) == (1 if expected == "finished" else 2)
    else:
        with pytest.raises(RunError) as caught:
            await agent.run("Go.")
        outcome = caught.value
        assert type(outcome) is expected and len(outcome.messages) == 1
        assert outcome.details == {"type": "refusal"} if reason == "refusal" else reason in str(outcome)
    assert bool(executed_actions) == (expected == "ran")
    assert_sendable(outcome.messages)


async def test_a_paused_turn_is_resent_unchanged_and_its_text_is_joined():
    agent, api = make_agent(Reply("Looking. ", SEARCH, stop="pause_turn", container={"id": "c1"}), [FOUND, "Found."])
    assert (await agent.run("Go.")).text == "Looking. Found."
    assert api.requests[1]["messages"][-1] == {
        "role": "assistant",
        "content": [{"type": "text", "text": "Looking. "}, SEARCH],
    }
    assert api.requests[1]["container"] == "c1"


async def test_a_prompt_waits_while_a_server_tool_is_unfinished():
    agent, api = make_agent(Reply(SEARCH, stop="pause_turn"), HttpError(400), [FOUND, "Found."], "Second.")
    with pytest.raises(ModelError) as caught:
        await agent.run("Go.")
    result = await agent.run("And then?", history=caught.value.messages)
    assert result.text == "Second." and api.refusals == []
    assert api.requests[-1]["messages"][-1]["content"] == [{"type": "text", "text": "And then?"}]


async def test_a_fallback_invalidates_earlier_calls(record_action, executed_actions):
    before = [Thinking("Hm."), "Kept. ", Call("record_action", {"action": "void"}), SEARCH]
    agent, _ = make_agent([*before, FALLBACK, Call("record_action", {"action": "real"})], "Ok.", tools=[record_action])
    result = await agent.run("Go.")
    assert executed_actions == ["real"]
    assert [block["type"] for block in result.messages[1]["content"]] == ["text", "fallback", "tool_use"]


async def test_with_fallbacks_on_even_a_read_only_call_waits(record_action, executed_actions):
    reply = Reply(Call("record_action"), "More", Pause(anyio.wait_all_tasks_blocked), FALLBACK, "Ok.", stop="end_turn")
    agent, _ = make_agent(reply, tools=[tool(record_action, read_only=True)], params={"fallbacks": "default"})
    await agent.run("Go.")
    assert executed_actions == []


@pytest.mark.parametrize("reply", [[], "", " \n", ["", "Text.", ""]])
async def test_empty_replies_finish_and_the_history_can_continue(reply):
    agent, _ = make_agent(reply, "Next.")
    first = await agent.run("Go.")
    assert first.text == "".join(reply)
    assert (await agent.run("More.", history=first.messages)).text == "Next."


@pytest.mark.parametrize("exit_mode", ["raise_interrupt", "cancel"])
async def test_stopping_keeps_results_and_distinguishes_unstarted_from_interrupted_calls(exit_mode):
    stopped = []

    @tool(lock="one")
    async def run_step(name: str) -> str:
        if name == "hangs":
            try:
                await anyio.sleep_forever()
            finally:
                stopped.append(name)
        return "done"

    agent, _ = make_agent([Call("run_step", {"name": name}) for name in ("ends", "hangs", "waits")], tools=[run_step])
    tasks = len(anyio.get_running_tasks())
    with anyio.CancelScope() as scope:
        async with agent.stream("Go.") as run:
            async for event in run:
                assert_sendable(run.messages)
                if isinstance(event, events.ToolStarted) and event.input["name"] == "hangs":
                    if exit_mode == "raise_interrupt":
                        break
                    scope.cancel()
    assert scope.cancelled_caught == (exit_mode == "cancel")
    assert stopped == ["hangs"] and len(anyio.get_running_tasks()) == tasks
    assert [text.split(":")[0] for text in get_result_contents({"messages": run.messages})] == [
        "done",
        "Outcome unknown",
        "Not run",
    ]


async def test_exiting_mid_stream_releases_the_connection():
    api = ScriptedAPI(["Hello", Fault("silence")], "Ok.")
    with api.serve() as url:
        http = httpx2.AsyncClient(limits=httpx2.Limits(max_connections=1), trust_env=False, verify=False)
        async with api.client(url, http_client=http, timeout=5, max_retries=0) as client:
            agent = Agent(MODEL, client=client, limits=Limits(retries=0))
            async with agent.stream("Go.") as run:
                await anext(run)
            assert (await agent.run("Again.")).text == "Ok."


def test_an_interrupt_from_an_async_tool_reaches_the_sync_caller_and_later_runs_work():
    async def raise_interrupt() -> None:
        raise KeyboardInterrupt

    agent, _ = make_agent(Call("raise_interrupt"), "Ok.", tools=[raise_interrupt])
    with pytest.raises(KeyboardInterrupt):
        agent.run_sync("Go.")
    assert agent.run_sync("Again.").text == "Ok."


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("cancels_run", [True, False])
async def test_a_call_whose_task_asyncio_cancels_is_unknown_and_not_failed(cancels_run, tmp_path):
    """When `asyncio.run` ends it cancels every task, in no particular order."""
    started, journal = asyncio.Queue(), SQLiteJournal(tmp_path / "runs.db")

    async def send_payment() -> None:
        started.put_nowait(asyncio.current_task())
        await anyio.sleep_forever()

    agent, _ = make_agent(Call("send_payment"), "Ok.", tools=[send_payment], journal=journal)
    run = asyncio.create_task(agent.run("Go.", run_id="run"))
    (await started.get()).cancel()
    if cancels_run:
        run.cancel()
    await asyncio.wait([run])
    assert (await journal.transcript("run"))[2]["content"][0]["content"].startswith("Outcome unknown")
    assert run.cancelled() == cancels_run


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("exit_mode", ["run", "raise_interrupt"])
async def test_an_asyncio_cancel_is_never_lost_at_any_loop_iteration(exit_mode):
    """It must not be mistaken for the driver's cancellation of the remaining tasks at the end of the run."""

    @tool(read_only=True)
    async def read_value() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await skip_iterations(10)

    async def skip_iterations(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def run_agent():
        if exit_mode == "run":
            return await agent.run("Go.")
        async with agent.stream("Go.") as run:
            await anext(run)

    reply = Reply(Call("read_value"), "Done.", Pause(lambda: skip_iterations(5)), stop="stop_sequence")
    agent, _ = make_agent(lambda request: reply, tools=[read_value])
    await run_agent()
    for delay in itertools.count():
        task = asyncio.create_task(run_agent())
        await skip_iterations(delay)
        if not task.cancel():
            break
        await asyncio.wait([task])
        assert task.cancelled(), f"lost after {delay} event loop iterations"
    assert delay > 5


def make_failing_tool():
    async def raise_error(n: int = 0) -> None:
        raise ToolError("No.")

    return raise_error


async def test_a_repeated_failing_call_gets_one_warning_and_then_ends_the_run():
    agent, api = make_agent(lambda request: Call("raise_error"), tools=[make_failing_tool()])
    with pytest.raises(LimitError, match="same failing call to 'raise_error'") as caught:
        await agent.run("Go.")
    assert len(api.requests) == 4
    assert str(caught.value.messages).count("Repeating it will end the run") == 1
    assert_sendable(caught.value.messages)


async def test_failing_again_after_other_work_is_not_a_repeated_failure(record_action):
    agent, _ = make_agent(
        *[Call("raise_error"), Call("record_action")] * 6, "Ok.", tools=[make_failing_tool(), record_action]
    )
    assert (await agent.run("Go.")).text == "Ok."


@pytest.mark.parametrize("after", [[], [{"role": "user", "content": "Never mind."}]])
async def test_an_open_call_in_an_sdk_history_is_answered_as_not_run(after, record_action, executed_actions):
    request = {"model": MODEL, "max_tokens": 99, "messages": [{"role": "user", "content": "Go."}]}
    async with ScriptedAPI(["", "Acting.", Call("record_action")]).client().beta.messages.stream(**request) as stream:
        message = await stream.get_final_message()
    for assistant in (message, {"role": "assistant", "content": message.content}):
        history = [*request["messages"], assistant, *after]
        before = copy.deepcopy(history)
        agent, api = make_agent("Ok.", tools=[record_action])
        await agent.run("Go on.", history=history)
        assert last_results({"messages": api.requests[0]["messages"][:3]})[0]["content"].startswith("Not run")
        assert history == before and executed_actions == []


async def test_a_stalled_consumer_applies_backpressure_and_causes_no_timeout():
    reached_the_end = []

    async def record_end():
        reached_the_end.append(True)

    api = ScriptedAPI(["x" * 5000, Pause(record_end)], fragment_chars=1)
    async with Agent(MODEL, client=api.client(timeout=0.01)).stream("Go.") as run:
        await anext(run)
        await anyio.wait_all_tasks_blocked()
        assert not reached_the_end
        assert len([event async for event in run]) == 5001
    assert run.result.usage.requests == 1


async def test_an_unread_error_is_raised_on_exit():
    agent, _ = make_agent(HttpError(401))
    with pytest.raises(ModelError):
        async with agent.stream("Go.") as run:
            await anext(run)
            await anyio.wait_all_tasks_blocked()


GATEWAY = (
    b'\xef\xbb\xbfdata:{"type":"message_start","message":{}}\n\n'
    b": keep-alive\n\n"
    b'event: novel\ndata: {"type":"novel"}\n\n'
    b'data: {"type":"content_block_start","index":0,\ndata: "content_block":{"type":"text"}}\n\n'
    b'id: 4\ndata: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"Hi"}}\nevent: x\n\n'
    b'data: {"type":"content_block_start","index":1,"content_block":{"type":"novel","x":1}}\n\n'
    b'data: {"type":"content_block_delta","index":1,"delta":{"type":"other_delta","y":2}}\n\n'
    b'data: {"type":"message_delta","delta":{"stop_reason":"end_turn"}}\n\n'
    b"data: [DONE]"
)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
async def test_gateway_event_syntax_parses_whole_and_bytewise(newline):
    body = GATEWAY.replace(b"\n", newline)
    agent, _ = make_agent(Raw(body), Raw([bytes([byte]) for byte in body]))
    for _ in range(2):
        result = await agent.run("Go.")
        assert result.messages[1]["content"] == [{"type": "text", "text": "Hi"}, {"type": "novel", "x": 1}]


async def test_a_damaged_event_is_never_skipped():
    agent, _ = make_agent(Raw(GATEWAY.replace(b'"Hi"', b'"Hi')), "Whole.")
    assert (await agent.run("Go.")).text == "Whole."


@pytest.mark.parametrize(
    "call", [Call("record_action", '{"action": "x"'), Call("record_action", {"action": "x"}, closed=False)]
)
async def test_end_turn_with_an_incomplete_call_raises_and_runs_nothing(call, record_action, executed_actions):
    agent, api = make_agent(Reply(Call("record_action"), call, stop="end_turn"), "Ok.", tools=[record_action])
    with pytest.raises(ModelError, match="end_turn, but its call to 'record_action' is incomplete"):
        await agent.run("Go.")
    assert executed_actions == [] and len(api.requests) == 1
