import subprocess
import sys
import threading

import anyio
import pytest
from support import filter_events, make_agent

from callstream import Approve, ModelError, events, tool
from callstream.journal import MemoryJournal, RunNotFound
from callstream.testing import Call, HttpError, Pause


def join_text(seen):
    return "".join(event.text for event in filter_events(events.TextDelta, seen))


def test_a_run_pauses_and_resumes():
    send = tool(lambda: "Sent.", name="send", approval=True)
    agent, _ = make_agent(Call("send"), "Done. " * 5_000, tools=[send], journal=MemoryJournal())
    with agent.stream_sync("Go.", conversation_id="c1") as run:
        *_, last = run
    with agent.resume_stream_sync(run.result, decisions={last.call_id: Approve()}) as resumed:
        assert join_text(resumed) == resumed.result.text == "Done. " * 5_000
    assert (resumed.run_id, resumed.usage.requests, len(resumed.messages)) == ("c1", 2, 4)


def test_leaving_the_block_stops_the_run():
    stopped = threading.Event()

    async def hang() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            stopped.set()

    with make_agent(Call("hang"), tools=[hang])[0].stream_sync("Go.") as run:
        next(event for event in run if isinstance(event, events.ToolStarted))
    assert stopped.is_set() and "Outcome unknown" in run.messages[-1]["content"][0]["content"]


def test_usage_includes_a_cancelled_reply():
    with make_agent(["word " * 80, Pause(anyio.sleep_forever)])[0].stream_sync("Go.") as run:
        text = ""
        while len(text) < 400:
            text += join_text([next(run)])
        assert run.usage.output_tokens == 100
    assert (run.usage.requests, run.usage.output_tokens) == (1, 100)


def test_send_answers_the_last_event():
    with make_agent("One.", "Two.")[0].stream_sync("Go.") as run:
        for event in run:
            if isinstance(event, events.ReplyFinished) and event.content[0]["text"] == "One.":
                run.send("More.")
    assert run.result.text == "Two."


def test_errors_are_raised_unwrapped():
    agent, _ = make_agent(HttpError(400), "Done.", journal=MemoryJournal())
    with pytest.raises(ModelError), agent.stream_sync("Go.") as run:
        list(run)
    with pytest.raises(RunNotFound), agent.resume_stream_sync("unknown"):
        pass
    with pytest.raises(KeyError), agent.stream_sync("Go."):
        raise KeyError
    with pytest.raises(RuntimeError, match="Enter the run first"):
        list(agent.stream_sync("Go."))


@pytest.mark.anyio
async def test_it_works_inside_a_running_event_loop():
    with make_agent("Done.")[0].stream_sync("Go.") as run:
        assert join_text(run) == "Done."


def test_an_async_tool_can_steer_its_run():
    async def steer() -> None:
        run.send("Be brief.")

    agent, api = make_agent(Call("steer"), "Done.", tools=[steer])
    run = agent.stream_sync("Go.")  # The tool can start before `with` would bind the name.
    with run:
        (finished,) = filter_events(events.ToolFinished, list(run))
    assert finished.error is None and "Be brief." in str(api.requests[1]["messages"][-1])


def test_a_generator_that_is_finalized_on_the_event_loop_stops_its_run():
    """The garbage collector closes an abandoned generator on whichever thread triggers a collection."""
    stopped = threading.Event()

    async def wait_until_cancelled():
        try:
            await anyio.sleep_forever()
        finally:
            stopped.set()

    def generate_text():
        with make_agent(["Partial", Pause(wait_until_cancelled)])[0].stream_sync("Go.") as run:
            yield from (event for event in run if isinstance(event, events.TextDelta))

    async def close_generator() -> None:
        generator.close()

    next(generator := generate_text())
    make_agent(Call("close_generator"), "Done.", tools=[close_generator])[0].run_sync("Go.")
    assert stopped.wait(10)


def test_the_interpreter_exits_while_a_generator_is_suspended_in_the_block():
    program = """
from callstream import Agent
from callstream.testing import Pause, ScriptedAPI

def generate_events():
    with Agent("claude-opus-4-8", client=ScriptedAPI(["Partial", Pause(600)]).client()).stream_sync("Go.") as run:
        yield from run

next(generator := generate_events())
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=30)
    assert (process.returncode, process.stderr) == (0, "")
