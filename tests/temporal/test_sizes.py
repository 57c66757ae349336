"""Long runs and large records, against the server's default limits."""

import asyncio
import json
from itertools import accumulate

import pytest
from support import assert_sendable, get_result_contents, make_agent
from temporal_support import fetch_histories, replay_histories, run_to_result
from temporalio.api.enums.v1 import EventType

from callstream import Approve, LimitError, Limits, ModelError, RunError, tool
from callstream._state.context import ContextWindow
from callstream.temporal import _activities, _transfer, _workflow
from callstream.testing import Call, by_turn

pytest_plugins = ["temporal_server"]
pytestmark = [pytest.mark.anyio, pytest.mark.temporal]

COARSE_STREAM = {"fragment_chars": 100_000, "chars_per_token": 1000}
UNLIMITED = Limits(turns=None, result_chars=None)


async def read(chars: int) -> str:
    return "r" * chars


async def write(text: str) -> int:
    return len(text)


@pytest.mark.timeout(300)
async def test_200_turns_and_over_5_mb_in_a_linear_history_that_replays(serve, client):
    """A history that repeated the log for each request would hold over 30 MB for the small results alone."""
    replies = [*[Call("read", {"chars": 1_000})] * 198, [Call("read", {"chars": 450_000})] * 12]
    # The run ends in a pause, because a worker replays a closed run for each page that the client reads.
    script, tools = by_turn(*replies, Call("write", {"text": ""})), [read, tool(write, approval=True)]
    agent, api = make_agent(script, tools=tools, limits=UNLIMITED, api={"keep_requests": False})
    run = await (await serve(agent)).start("Go.")
    result = await run.result()
    transcript_bytes, histories = len(json.dumps(result.messages)), await fetch_histories(client, run.run_id)
    stored_bytes = sum(event.ByteSize() for history in histories for event in history.events)
    assert (result.pending[0].name, result.usage.requests, api.refusals) == ("write", 200, [])
    assert transcript_bytes > 5 * 2**20 and stored_bytes < 1.25 * transcript_bytes
    await replay_histories(*histories)


async def test_continuing_as_new_loses_no_message_and_no_open_call(serve, client):
    """A call's input is in the history twice, so these make Temporal suggest it, with a log of over 2 MB to copy."""
    writes, written = [Call("write", {"text": "w" * 90_000})] * 10, []

    async def guarded() -> str:
        return "Approved."

    async def write(text: str) -> None:
        written.append(text)

    script = writes, writes, [Call("guarded", id="toolu_1"), *writes], "Done."
    tools = [tool(write, lock="file"), tool(guarded, approval=True)]
    agent, _ = make_agent(by_turn(*script), tools=tools, api=COARSE_STREAM)
    run, sent_texts = await (await serve(agent)).start("Go."), []
    result_task = asyncio.create_task(run.result())
    while not result_task.done():
        sent_texts.append(f"Note {len(sent_texts)}.")
        await run.send(sent_texts[-1])
        await asyncio.wait([result_task], timeout=0.02)
    assert [call.id for call in (await result_task).pending] == ["toolu_1"]
    await run.decide({"toolu_1": Approve()})
    result, histories = await run.result(), await fetch_histories(client, run.run_id)
    blocks = [block for message in result.messages[1:] for block in message["content"]]
    assert [block["text"] for block in blocks if block.get("text", "").startswith("Note")] == sent_texts
    assert len(histories) > 1 and len(written) == 30 and "Approved." in [block.get("content") for block in blocks]
    await replay_histories(*histories)


async def test_a_run_that_is_never_idle_stops_dispatching_until_it_can_continue_as_new(serve, client, monkeypatch):
    monkeypatch.setattr(_workflow, "_MAX_HISTORY_EVENTS", 60)
    monkeypatch.setattr(_workflow.workflow.Info, "is_continue_as_new_suggested", lambda info: True)
    script = [Call("read", {"chars": count}) for count in range(1, 41)], "Done."
    agent, api = make_agent(*script, tools=[read], limits=Limits(concurrent_calls=8))
    run = await (await serve(agent)).start("Go.")
    await run.result()
    histories = await fetch_histories(client, run.run_id)
    assert get_result_contents(api.requests[1]) == ["r" * count for count in range(1, 41)]
    assert len(histories) > 1 and max(len(history.events) for history in histories) < 130


async def test_messages_to_a_paused_run_make_it_continue_as_new_and_count_towards_its_size(serve, client, monkeypatch):
    monkeypatch.setattr(_workflow, "_MAX_HISTORY_EVENTS", 90)
    monkeypatch.setattr(_workflow, "MAX_RUN_BYTES", 100_000)
    monkeypatch.setattr(_workflow.workflow.Info, "is_continue_as_new_suggested", lambda info: True)
    script = by_turn(Call("read", {"chars": 1}, id="toolu_1"), "Done.")
    remote = await serve(make_agent(script, tools=[tool(read, approval=True)])[0])
    run, oversized_run = await remote.start("Go."), await remote.start("Go.")
    for _ in range(20):
        assert len((await run.result()).pending) == 1
        await run.send("Hello?")
    await run.decide({"toolu_1": Approve()})
    result, histories = await run.result(), await fetch_histories(client, run.run_id)
    assert [block.get("text") or block["content"] for block in result.messages[2]["content"]] == ["r", *["Hello?"] * 20]
    assert max(len(history.events) for history in histories) < 60
    await replay_histories(*histories)
    await oversized_run.send("s" * 100_000)
    with pytest.raises(LimitError, match="100,000 bytes"):
        await oversized_run.result()


async def test_a_cancel_while_the_log_is_being_copied_keeps_the_history(serve, queue, monkeypatch):
    async def cancel_and_download(handle):
        await remote.get(queue).cancel()
        return await _transfer.download_log(handle)

    monkeypatch.setattr(_activities, "download_log", cancel_and_download)
    monkeypatch.setattr(_workflow, "_MAX_HISTORY_EVENTS", 36)
    monkeypatch.setattr(_workflow.workflow.Info, "is_continue_as_new_suggested", lambda info: True)
    remote = await serve(make_agent(Call("read", {"chars": 600_000}), tools=[read], limits=UNLIMITED)[0])
    with pytest.raises(RunError, match="cancelled") as raised:
        await (await remote.start("Go.", run_id=queue)).result()
    assert get_result_contents({"messages": raised.value.messages}) == ["r" * 600_000]


async def test_open_activities_are_bounded_even_if_calls_are_not(serve, client, monkeypatch):
    monkeypatch.setattr(_workflow, "_MAX_OPEN_ACTIVITIES", 3)
    agent, _ = make_agent(
        [Call("read", {"chars": 1})] * 10, "Done.", tools=[read], limits=Limits(concurrent_calls=None)
    )
    result = await run_to_result(await serve(agent))
    [history] = await fetch_histories(client, result.run_id)
    deltas = {EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED: 1, EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED: -1}
    assert max(accumulate(deltas.get(event.event_type, 0) for event in history.events)) == 3
    assert result.usage.tool_calls == 10


async def test_a_history_a_reply_a_result_and_the_outcome_may_each_pass_2_mb(serve, monkeypatch):
    history = [{"role": "user", "content": "é" * 1_250_000}, {"role": "assistant", "content": "Hm."}]
    script = ["t" * 2_500_000, Call("read", {"chars": 2_500_000})], "Done."
    agent, api = make_agent(*script, tools=[read], limits=UNLIMITED, api=COARSE_STREAM)
    monkeypatch.setattr(ContextWindow, "prepare_request", lambda *arguments, **options: False)  # Send everything.
    result = await (await (await serve(agent)).start("Go.", history=history)).result()
    assert result.messages[:2] == history and result.messages[3]["content"][0]["text"] == "t" * 2_500_000
    assert result.messages[4]["content"][0]["content"] == "r" * 2_500_000
    assert result.messages[:-1] == api.requests[1]["messages"]


async def test_a_call_that_cannot_fit_becomes_an_error_result(serve):
    calls = [*[Call("write", {"text": "w" * 600_000})] * 2, Call("read", {"chars": 8_000_000})]
    agent, api = make_agent(calls, "Done.", tools=[read, write], limits=UNLIMITED, api=COARSE_STREAM)
    await run_to_result(await serve(agent))
    accepted, oversized_input, oversized_output = get_result_contents(api.requests[1])
    assert accepted == "600000" and "1,000,000 bytes" in oversized_input and "8,000,000 bytes" in oversized_output


async def test_a_reply_that_cannot_fit_fails_without_a_retry(serve):
    agent, api = make_agent("t" * 8_000_000, api=COARSE_STREAM)
    with pytest.raises(ModelError, match="8,000,000 bytes"):
        await run_to_result(await serve(agent))
    assert len(api.requests) == 1


async def test_a_run_past_the_size_limit_fails_with_its_history(serve, monkeypatch):
    """Together these results would pass the 50 MB at which Temporal terminates a workflow."""
    for module in (_transfer, _workflow):  # Fewer pages: a worker replays a closed run for each one.
        monkeypatch.setattr(module, "PAGE_BYTES", 1_900_000)
    agent, api = make_agent([Call("read", {"chars": 6_100_000})] * 9, tools=[read], limits=UNLIMITED)
    remote = await serve(agent)
    with pytest.raises(ValueError, match="16,000,000"):
        await remote.start("p" * 16_000_000)
    run = await remote.start("Go.")
    with pytest.raises(ValueError, match="1,000,000"):
        await run.send("s" * 1_000_000)
    with pytest.raises(LimitError, match="16,000,000 bytes") as raised:
        await run.result()
    prefixes = sorted(content[:7] for content in get_result_contents({"messages": raised.value.messages}))
    assert prefixes == ["Outcome"] * 6 + ["rrrrrrr"] * 3
    assert_sendable(raised.value.messages, api.requests[0]["tools"])
