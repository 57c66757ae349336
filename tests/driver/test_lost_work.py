"""Faults after which the wrong call would run, or finished work would be lost."""

import threading
from typing import Annotated

import anyio
import pytest
from pydantic import AfterValidator
from support import get_result_contents, make_agent

from callstream import ModelError, RunError, tool
from callstream.journal import MemoryJournal
from callstream.testing import Call, Reply

pytestmark = pytest.mark.anyio


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    return tool(lambda: sent.append(1) or "Sent.", name="send")


async def test_a_removed_tool_does_not_run(send, sent):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "send"}}
    history = [{"role": "user", "content": "Go."}, {"role": "system", "content": [removal]}]
    agent, api = make_agent(Call("send"), "Done.", tools=[send])
    await agent.run(None, history=history)
    assert sent == [] and "has been removed" in get_result_contents(api.requests[1])[0]


async def test_a_wait_call_with_broken_json_does_not_run(send):
    agent, api = make_agent(Call("wait", '{"timeout_seconds": '), "Done.", tools=[tool(send, background=True)])
    await agent.run("Go.")
    assert "not complete, valid JSON" in get_result_contents(api.requests[1])[0]


async def test_complete_calls_run_after_a_gateways_end_turn(send, sent):
    agent, _ = make_agent(Reply(Call("send"), stop="end_turn"), "Done.", tools=[send])
    assert (await agent.run("Go.")).text == "Done." and sent == [1]


@pytest.mark.parametrize("incomplete", [Call("send", closed=False), Call("send", '{"a')])
async def test_an_incomplete_call_after_a_gateways_end_turn_raises(send, sent, incomplete):
    agent, _ = make_agent(Reply(Call("send"), incomplete, stop="end_turn"), tools=[send])
    with pytest.raises(ModelError, match="end_turn"):
        await agent.run("Go.")
    assert sent == []


async def test_a_failing_release_does_not_replace_the_error_of_a_failing_append(send, sent):
    class BrokenJournal(MemoryJournal):
        async def append(self, run_id, records, status):
            if sent:
                raise OSError("The disk is full.")

        async def release(self, run_id):
            raise OSError("The disk is gone.")

    with pytest.raises(RunError, match="disk is full") as raised:
        await make_agent(Call("send"), tools=[send], journal=BrokenJournal())[0].run("Go.")
    assert get_result_contents({"messages": raised.value.messages}) == ["Sent."]


async def test_a_blocked_journal_does_not_hold_up_a_cancellation():
    class BlockedJournal(MemoryJournal):
        async def append(self, run_id, records, status):
            scope.cancel()
            await anyio.sleep_forever()

    agent, _ = make_agent(journal=BlockedJournal())
    start_time = anyio.current_time()
    with anyio.CancelScope() as scope:
        await agent.run("Go.", run_id="run")
    assert anyio.current_time() - start_time < 30  # Half the timeout of a write that is not cancelled.
    assert await agent.journal.claim("run") == []


async def test_a_slow_validator_does_not_stall_other_runs():
    other_run_finished = threading.Event()

    async def check(value: Annotated[bool, AfterValidator(lambda _: other_run_finished.wait(20))]) -> bool:
        return value

    agent, api = make_agent(Call("check", {"value": False}), "Done.", tools=[check])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(agent.run, "Go.")
        await anyio.wait_all_tasks_blocked()
        await make_agent("Done.")[0].run("Go.")
        other_run_finished.set()
    assert get_result_contents(api.requests[1]) == ["true"]


async def test_a_forced_tool_choice_is_not_repeated_for_a_history_that_has_its_result(send, sent):
    def reply(request):
        return Call("send") if request.get("tool_choice", {}).get("type") == "any" else "Done."

    agent, _ = make_agent(reply, tools=[send], params={"tool_choice": {"type": "any"}})
    result = await agent.run("Go.")
    assert (await agent.run(None, history=result.messages[:-1])).text == "Done." and sent == [1]
