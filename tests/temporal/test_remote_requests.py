"""Retries, fallback, timeouts and decisions, where a run's steps are separate activities."""

import asyncio
import math

import pytest
from support import MODEL, filter_events, get_result_contents, make_agent
from temporal_support import fetch_histories, replay_histories, run_to_result

from callstream import Approve, LimitError, Limits, ModelError, ToolResult, events, tool
from callstream._state.log import RunLog
from callstream._state.texts import TEMPLATES
from callstream.temporal import _workflow
from callstream.testing import Call, HttpError, by_turn

pytest_plugins = ["temporal_server"]
pytestmark = [pytest.mark.anyio, pytest.mark.temporal]


async def echo(text: str = "") -> str:
    return text


async def test_throttling_is_reported_and_overload_moves_the_run_to_the_fallback_model(serve):
    seen, fallback = [], "claude-sonnet-4-6"
    script = HttpError(429), HttpError(529, headers={"retry-after": "60"}), Call("echo"), "Done."
    agent, api = make_agent(*script, tools=[echo], fallback_models=[fallback])
    result = await run_to_result(await serve(agent, on_event=lambda run_id, event: seen.append(event)))
    assert [request["model"] for request in api.requests] == [MODEL, MODEL, fallback, fallback]
    assert filter_events(events.RequestDelayed, seen)[0].reason == "rate_limit"
    assert result.usage.cost_usd == result.usage.by_model[fallback].cost_usd > 0


async def test_a_retry_after_that_one_run_received_applies_to_the_workers_other_runs(serve):
    agent, api = make_agent(HttpError(429, headers={"retry-after": "600"}), "Done.", limits=Limits(retry_timeout=60))
    remote = await serve(agent)
    for _ in range(2):
        with pytest.raises(ModelError):
            await run_to_result(remote)
    assert api.status_counts == {429: 1}


async def test_a_rejected_request_is_changed_and_sent_again(serve):
    too_long = HttpError(400, "prompt is too long: 30000 tokens > 20000 maximum")
    script = Call("read"), too_long, lambda request: "Done.", "Done."
    agent, api = make_agent(*script, tools=[tool(lambda: "r" * 100_000, name="read")])
    result = await run_to_result(await serve(agent))
    assert result.text == "Done." and len(str(api.requests[-1])) < len(str(api.requests[1])) * 0.7
    assert result.messages[2]["content"][0]["content"] == "r" * 100_000


async def test_a_worker_applies_each_entry_once_however_many_requests_follow(serve, monkeypatch):
    apply_entry, applied = RunLog.apply_entry, []
    monkeypatch.setattr(RunLog, "apply_entry", lambda log, entry: applied.append(entry) or apply_entry(log, entry))
    script = by_turn(*[Call("echo", {"text": "t" * 3_000})] * 10, "Done.")
    await run_to_result(await serve(make_agent(script, tools=[echo], api={"fragment_chars": 3_000})[0]))
    entry_count = 1 + 10 * 4 + 2
    assert len(applied) <= 4 * entry_count  # The workflow, the worker and the client, and at most one replay.


async def test_a_message_that_arrives_during_a_request_reaches_the_next_one(serve, queue):
    """The worker's cached log has the reply where the workflow's log has the message."""
    sent = []

    async def send_once(run_id, event):
        if isinstance(event, events.ReplyFinished) and not sent:
            sent.append(await remote.get(run_id).send("In French."))

    agent, api = make_agent(Call("echo"), "Done.", tools=[echo])
    remote = await serve(agent, on_event=send_once)
    result = await (await remote.start("p" * 20_000)).result()
    assert api.requests[1]["messages"] == result.messages[:-1] and "In French." in str(result.messages[2])


async def test_rewording_a_template_changes_no_run_in_flight(serve, monkeypatch):
    async def reword_template() -> None:
        monkeypatch.setitem(TEMPLATES, "call_limit", "Reworded.")

    original = TEMPLATES["call_limit"]
    agent, _ = make_agent(
        Call("reword_template"), Call("echo"), tools=[reword_template, echo], limits=Limits(tool_calls=1)
    )
    with pytest.raises(LimitError) as raised:
        await run_to_result(await serve(agent, worker={"max_cached_workflows": 0}))
    assert get_result_contents({"messages": raised.value.messages}) == [original]


async def test_time_paused_does_not_count_towards_run_timeout(serve, client):
    script = by_turn(Call("echo", id="toolu_1"), "Done.")
    agent, _ = make_agent(script, tools=[tool(echo, approval=True)], limits=Limits(run_timeout=600))
    run = await (await serve(agent)).start("Go.")
    await run.result()
    await run.decide({"toolu_1": Approve()})
    await run.result()
    [history] = await fetch_histories(client, run.run_id)
    names = [event.WhichOneof("attributes").removesuffix("_event_attributes") for event in history.events]
    expected = ["timer_started", "timer_canceled", "workflow_execution_update_accepted", "timer_started"]
    assert [name for name in names if name in expected][:4] == expected
    await replay_histories(history)


async def test_continuing_as_new_does_not_restart_run_timeout(serve, client, monkeypatch):
    monkeypatch.setattr(_workflow, "_MAX_HISTORY_EVENTS", 45)
    monkeypatch.setattr(_workflow.workflow.Info, "is_continue_as_new_suggested", lambda info: True)
    agent, _ = make_agent(Call("echo"), "Done.", tools=[echo], limits=Limits(run_timeout=600))
    histories = await fetch_histories(client, (await run_to_result(await serve(agent))).run_id)
    timers = [event.timer_started_event_attributes for history in histories for event in history.events]
    first, second, *_ = [timer.start_to_fire_timeout.ToMilliseconds() for timer in timers if timer.timer_id]
    assert first == 600_000 > second


async def test_timeouts_beyond_the_range_of_temporals_durations_do_not_expire(serve):
    agent, _ = make_agent(Call("echo"), "Done.", tools=[echo], limits=Limits(run_timeout=1e30))
    assert (await run_to_result(await serve(agent, heartbeat_timeout=math.inf))).text == "Done."


async def test_one_of_two_concurrent_edits_applies(serve):
    agent, api = make_agent(Call("echo", id="toolu_1"), "Done.", tools=[tool(echo, approval=True)])
    run = await (await serve(agent)).start("Go.")
    await run.result()
    edits = [run.decide({"toolu_1": Approve(input={"text": text})}) for text in ("first", "second")]
    outcomes = await asyncio.gather(*edits, return_exceptions=True)
    await run.result()
    assert outcomes.count(None) == 1 and any("already approved" in str(outcome) for outcome in outcomes)
    assert ("first", "second")[outcomes.index(None)] in str(get_result_contents(api.requests[1]))


async def test_a_large_call_can_be_approved_with_an_edit_and_an_external_result_is_truncated(serve):
    seen, text = [], "t" * 950_000
    calls = [Call("measure", {"text": text}, id="toolu_1"), Call("echo", id="toolu_2")]

    async def measure(text: str) -> int:
        return len(text)

    tools = [tool(measure, approval=True), tool(echo, external=True)]
    stream = {"fragment_chars": 100_000, "chars_per_token": 1000}
    agent, _ = make_agent(calls, "Done.", tools=tools, api=stream, limits=Limits(result_chars=1_000))
    run = await (await serve(agent, on_event=lambda run_id, event: seen.append(event))).start("Go.")
    assert (await run.result()).pending == await run.pending()
    await run.decide({"toolu_2": ToolResult("r" * 5_000)})
    await run.decide({"toolu_1": Approve(input={"text": text + "!"})})
    measured, external = (await run.result()).messages[2]["content"]
    assert "950001" in str(measured) and len(external["content"]) < 1_200
    assert filter_events(events.ApprovalNeeded, seen)[0].arguments == {"text": text}
