import json

import anyio
import pytest
from support import MODEL, assert_sendable, get_result_contents, make_agent

from callstream import Agent, Approve, Context, LimitError, Limits, ModelError, RefusedError, tool
from callstream.journal import MemoryJournal, RunBusy, SQLiteJournal
from callstream.testing import Call, HttpError, Pause, Reply, Thinking, last_results

pytestmark = pytest.mark.anyio


@pytest.fixture
def journal():
    return MemoryJournal()


def call_then_answer(request):
    return "Done." if last_results(request) else Call("act", id="toolu_same")


async def test_a_conversation_is_one_log_under_its_id(tmp_path):
    agent, api = make_agent("One.", "Two.", journal=SQLiteJournal(tmp_path / "runs.db"))
    await agent.run("First.", conversation_id="c1")
    result = await agent.with_options(journal=SQLiteJournal(tmp_path / "runs.db")).run("Second.", conversation_id="c1")
    assert (result.run_id, result.text, result.usage.requests, len(result.messages)) == ("c1", "Two.", 1, 4)
    assert len(api.requests[1]["messages"]) == 3 and await agent.journal.transcript("c1") == result.messages
    assert (await agent.resume("c1")).text == "Two."
    await agent.journal.delete("c1")
    assert await agent.journal.runs() == []


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [("Go.", {"history": []}, "excludes"), ("Go.", {"run_id": "a"}, "excludes"), (None, {}, "requires a prompt")],
)
async def test_invalid_options_are_named(journal, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        await make_agent(journal=journal)[0].run(prompt, conversation_id="c1", **options)


async def test_a_conversation_requires_a_journal():
    with pytest.raises(ValueError, match="requires a journal"):
        await make_agent()[0].run("Go.", conversation_id="c1")


async def test_limits_count_from_each_prompt_and_idempotency_keys_stay_distinct(journal):
    keys = []

    async def act(ctx: Context) -> None:
        keys.append(ctx.idempotency_key)

    agent, _ = make_agent(call_then_answer, tools=[act], journal=journal, limits=Limits(turns=2, tool_calls=1))
    for _ in range(3):
        assert (await agent.run("Go.", conversation_id="c1")).usage.tool_calls == 1
    assert len(set(keys)) == 3


async def test_one_of_two_concurrent_prompts_is_busy(journal):
    finished = anyio.Event()
    agent, _ = make_agent([Pause(finished.wait), "One."], journal=journal)
    async with agent.stream("First.", conversation_id="c1") as run:
        with pytest.raises(RunBusy):
            await agent.run("Second.", conversation_id="c1")
        finished.set()
        assert [event async for event in run]
    assert "Second." not in json.dumps(await journal.transcript("c1"))


@pytest.mark.parametrize("in_child", [False, True])
async def test_a_prompt_supersedes_pending_calls_for_good(journal, in_child):
    refunds = []
    tools, call = [tool(lambda: refunds.append(1), name="refund", approval=True)], Call("refund", id="toolu_1")
    if in_child:
        tools, call = [make_agent(call, tools=tools)[0].as_tool("helper", "Helps.")], Call("helper", {"task": "Go."})
    agent, api = make_agent(call, "Understood.", tools=tools, journal=journal)
    paused = await agent.run("Refund it.", conversation_id="c1")
    assert (await agent.run("Wait, no.", conversation_id="c1")).pending == await journal.pending("c1") == []
    assert "not run" in json.dumps(api.requests[1]["messages"][2]).lower()
    for target in (paused, "c1"):
        with pytest.raises(ValueError, match="superseded"):
            await agent.resume(target, decisions={paused.pending[0].id: Approve()})
    assert refunds == []


@pytest.mark.parametrize("background", [False, True])
async def test_after_a_cancellation_the_model_is_told_what_has_an_unknown_outcome(journal, background):
    async def act() -> None:
        await anyio.wait_all_tasks_blocked()
        scope.cancel()
        await anyio.sleep_forever()

    def reply(request):
        if "Again." in json.dumps(request["messages"]):
            return "Checked."
        return [Pause(anyio.sleep_forever)] if last_results(request) else Call("act")

    agent, api = make_agent(reply, tools=[tool(act, background=background)], journal=journal)
    with anyio.CancelScope() as scope:
        await agent.run("Go.", conversation_id="c1")
    result = await agent.run("Again.", conversation_id="c1")
    assert result.text == "Checked."
    assert get_result_contents({"messages": result.messages[:3]})[0].startswith("Outcome unknown")
    assert_sendable(result.messages, api.requests[0]["tools"])


@pytest.mark.parametrize("error", [ModelError, LimitError])
async def test_the_next_prompt_works_after_a_failure(journal, error):
    first = HttpError(400) if error is ModelError else Call("act")
    tools = [tool(lambda: "Acted.", name="act")]
    agent, _ = make_agent(first, "Fine.", tools=tools, journal=journal, limits=Limits(turns=1))
    with pytest.raises(error):
        await agent.run("Go.", conversation_id="c1")
    assert (await agent.run("Again.", conversation_id="c1")).text == "Fine."


@pytest.mark.parametrize("params", [{}, {"thinking": {"type": "adaptive"}}])
async def test_a_changed_agent_costs_one_rejected_request_per_conversation(journal, params):
    def reply(request):
        return [Thinking("Hm."), "Done." if len(request["messages"]) > 1 else Call("act", id="toolu_1")]

    act = tool(lambda: "Acted.", name="act", description="Old.", approval=True)
    agent, api = make_agent(reply, tools=[act], journal=journal, params=params, api={"bind_thinking": True})
    await agent.run("Go.", conversation_id="c1")
    changed = agent.with_options(tools=[tool(act, description="New.")], system="Be brief.")
    assert (await changed.resume("c1", decisions={"toolu_1": Approve()})).text == "Done."
    for _ in range(3):
        result = await changed.run("More.", conversation_id="c1")
    assert len(api.refusals) == 1 and json.dumps(result.messages).count('"Hm."') == 5


async def test_each_message_is_stored_once(journal):
    agent, _ = make_agent(lambda request: "An answer. " * 40, journal=journal, api={"keep_requests": False})
    for _ in range(50):
        result = await agent.run("A question. " * 20, conversation_id="c1")
    stored = "".join(await journal.read("c1"))
    assert stored.count("A question. ") == 50 * 20 and len(stored) < 3 * len(json.dumps(result.messages))


async def test_the_journal_alone_determines_the_next_request(journal):
    first, api = make_agent(lambda request: "Noted.", journal=journal)
    second = Agent(MODEL, client=api.client(), journal=journal)
    async with first.stream("One.", conversation_id="c1") as run:
        assert [event async for event in run]
    run.result.messages[1]["content"][0]["text"] = "Changed by the caller."
    await second.run("Two.", conversation_id="c1")
    await first.run("Three.", conversation_id="c1")
    assert len(api.requests[-1]["messages"]) == 5 and "Changed" not in json.dumps(api.requests[-1])
    assert len(run.messages) == 2
    await journal.delete("c1")
    await second.run("Anew.", conversation_id="c1")
    await first.run("Again.", conversation_id="c1")
    assert len(api.requests[-1]["messages"]) == 3


async def test_a_prompt_abandons_a_server_call_in_which_the_previous_prompt_failed(journal):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    agent, api = make_agent(Reply(search, stop="pause_turn"), Reply(stop="refusal"), "Fine.", journal=journal)
    with pytest.raises(RefusedError):
        await agent.run("Search.", conversation_id="c1")
    assert (await agent.run("Another topic.", conversation_id="c1")).text == "Fine."
    assert "Another topic." in json.dumps(api.requests[-1])


async def test_an_expired_container_fails_only_one_prompt(journal):
    def reply(request):
        return HttpError(400, "The container has expired.") if request.get("container") else "Fine."

    agent, _ = make_agent(Reply("Ran it.", container={"id": "container_1"}), reply, journal=journal)
    await agent.run("Run it.", conversation_id="c1")
    with pytest.raises(ModelError):
        await agent.run("Again.", conversation_id="c1")
    assert (await agent.run("Again.", conversation_id="c1")).text == "Fine."


async def test_a_conversation_outlives_the_removal_of_a_background_tool(journal):
    async def build() -> None:
        await announced.wait()

    announced = anyio.Event()
    script = Call("build"), lambda request: announced.set() or "Fine."
    agent, api = make_agent(*script, tools=[tool(build, background=True)], journal=journal)
    await agent.run("Build.", conversation_id="c1")
    assert (await agent.with_options(tools=[]).run("Thanks.", conversation_id="c1")).text == "Fine."
    assert api.refusals == []
