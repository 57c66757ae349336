import copy
import dataclasses
import pickle
from typing import Annotated

import anyio
import pytest
from anthropic import beta_tool
from pydantic import Field, SecretStr
from support import MODEL, assert_sendable, collect_events, filter_events, get_result_contents, make_agent

from callstream import (
    Agent,
    Approve,
    Context,
    Deny,
    LimitError,
    Limits,
    PendingCall,
    Tool,
    ToolDefinitionError,
    events,
    tool,
)
from callstream.journal import MemoryJournal, RunBusy, SQLiteJournal
from callstream.testing import Call, Pause, ScriptedAPI

pytestmark = pytest.mark.anyio


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(approval=lambda cents: cents > 100)
    async def pay(cents: int, account: str = "") -> str:
        paid.append(cents)
        return f"Paid {cents}."

    return pay


@pytest.fixture(params=["no journal", "sqlite"])
def journal(request, tmp_path):
    return SQLiteJournal(tmp_path / "runs.db") if request.param == "sqlite" else None


def make_pay_calls(*amounts):
    return [Call("pay", {"cents": cents}, id=f"toolu_{cents}") for cents in amounts]


async def test_siblings_run_and_the_call_waits_for_its_decision(pay, paid, journal):
    agent, api = make_agent(make_pay_calls(500, 5, 700, 900), "Done.", tools=[pay], journal=journal)
    paused = await agent.run("Pay.")
    assert paid == [5]
    assert paused.pending == [
        PendingCall(f"toolu_{cents}", "pay", {"cents": cents}, "approval", {"cents": cents, "account": ""})
        for cents in (500, 700, 900)
    ]
    assert_sendable(paused.messages)
    with pytest.raises(RuntimeError, match="paused for approval of pay"):
        paused.output  # noqa: B018

    still = await agent.resume(paused, decisions={"toolu_500": Approve(), "toolu_700": Deny("Too much.")})
    assert paid == [5, 500] and [call.id for call in still.pending] == ["toolu_900"] and len(api.requests) == 1
    done = await agent.resume(still, decisions={"toolu_900": Approve()})
    assert (done.output, done.pending, done.usage.requests, paid) == ("Done.", [], 2, [5, 500, 900])
    denied = "Not run: the user denied this call. Too much."
    assert get_result_contents(api.requests[1]) == ["Paid 500.", "Paid 5.", denied, "Paid 900."]


async def test_later_calls_with_the_same_lock_key_wait_too(pay, paid):
    agent, _ = make_agent(make_pay_calls(1, 500, 2), "Done.", tools=[tool(pay, lock="ledger")])
    paused = await agent.run("Pay.")
    assert paid == [1] and len(paused.pending) == 1
    await agent.resume(paused, decisions={"toolu_500": Approve()})
    assert paid == [1, 500, 2]


def push(branch: str, force: bool = True, note: str | None = None) -> str:
    """Push."""
    return "Pushed."


SCHEMA = {"type": "object", "properties": {"branch": {"type": "string"}, "force": {"default": True}, "note": {}}}


@pytest.mark.parametrize(
    "defined_tool", [tool(push), beta_tool(push), Tool.from_schema("push", "", SCHEMA, lambda input: "Ok.")]
)
@pytest.mark.parametrize(
    "rule",
    [
        lambda branch: branch == "main",
        lambda branch, force, note: branch == "main" and force and note is None,
        lambda **arguments: arguments["branch"] == "main" and arguments["force"],
    ],
)
def test_a_predicate_gets_arguments_by_name_for_every_kind_of_tool(defined_tool, rule):
    agent, _ = make_agent(
        [Call("push", {"branch": name}) for name in ("main", "dev")], tools=[tool(defined_tool, approval=rule)]
    )
    assert [call.input for call in agent.run_sync("Go.").pending] == [{"branch": "main"}]
    with pytest.raises(ToolDefinitionError, match=r"takes 'input'.*branch"):
        tool(defined_tool, approval=lambda input: False)


async def test_the_input_is_shown_as_the_handler_will_read_it(pay, paid, journal):
    agent, _ = make_agent(Call("pay", {"cents": "500"}), tools=[pay], journal=journal)
    paused = await agent.run("Pay.")
    assert paused.pending[0].input == (await agent.resume(paused)).pending[0].input == {"cents": 500}


async def test_a_predicate_that_raises_requires_approval(pay, paid):
    agent, _ = make_agent(make_pay_calls(1), tools=[tool(pay, approval=lambda cents: 1 / 0)])
    assert len((await agent.run("Pay.")).pending) == 1 and paid == []


async def test_a_read_only_call_that_needs_approval_does_not_start_early(pay, paid):
    reply = [*make_pay_calls(500), "More.", Pause(anyio.wait_all_tasks_blocked)]
    agent, _ = make_agent(reply, tools=[tool(pay, read_only=True)])
    assert len((await agent.run("Pay.")).pending) == 1 and paid == []


async def test_invalid_input_is_never_pending(pay):
    agent, _ = make_agent(Call("pay", {"cents": "many"}), "Sorry.", tools=[tool(pay, approval=True)])
    assert (await agent.run("Pay.")).output == "Sorry."


async def test_the_decision_covers_the_input_that_was_shown(pay, paid, journal):
    agent, _ = make_agent(make_pay_calls(500), "Done.", tools=[pay], journal=journal)
    paused = await agent.run("Pay.")
    paused.pending[0].input["cents"] = paused.messages[1]["content"][0]["input"]["cents"] = 99_999
    await agent.resume(paused, decisions={"toolu_500": Approve()})
    assert paid == [500]


async def test_a_reused_call_id_does_not_inherit_a_decision(pay, paid):
    again = Call("pay", {"cents": 99_999}, id="toolu_500")
    agent, _ = make_agent(make_pay_calls(500), again, tools=[pay], limits=Limits(turns=2))
    with pytest.raises(LimitError):
        await agent.resume(await agent.run("Pay."), decisions={"toolu_500": Approve()})
    assert paid == [500]


async def test_resuming_the_same_pause_twice_runs_the_call_once(pay, paid, journal):
    agent, api = make_agent(make_pay_calls(500), "Done.", tools=[pay], journal=journal)
    paused, outcomes = await agent.run("Pay."), []

    async def approve():
        try:
            outcomes.append((await agent.resume(paused, decisions={"toolu_500": Approve()})).output)
        except RunBusy:
            outcomes.append("busy")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(approve)
        tasks.start_soon(approve)
    await approve()
    assert paid == [500] and len(api.requests) == 2 and outcomes.count("Done.") >= 2
    with pytest.raises(ValueError, match="already approved"):
        await agent.resume(paused, decisions={"toolu_500": Deny()})


async def test_a_bad_decision_is_an_error_and_nothing_is_applied(pay, paid, journal):
    agent, _ = make_agent(make_pay_calls(500), "Done.", tools=[pay], journal=journal)
    paused = await agent.run("Pay.")
    with pytest.raises(ValueError, match=r"No call 'typo'.*toolu_500"):
        await agent.resume(paused, decisions={"toolu_500": Approve(), "typo": Approve()})
    for wrong in (True, "no", Approve, None):
        with pytest.raises(TypeError, match=r"Approve\(\) or Deny"):
            await agent.resume(paused, decisions={"toolu_500": wrong})
    assert len((await agent.resume(paused)).pending) == 1 and paid == []


async def test_streamed_runs_emit_the_pause_once_the_run_can_be_resumed(pay, paid, journal):
    agent, _ = make_agent(make_pay_calls(500), "Done.", tools=[pay], journal=journal)
    async with agent.stream("Pay.") as run:
        async for event in run:
            if isinstance(event, events.ApprovalNeeded):
                assert event == events.ApprovalNeeded(
                    "toolu_500", "pay", {"cents": 500}, "approval", {"cents": 500, "account": ""}
                )
                seen, done = await collect_events(agent.resume_stream(run.result, decisions={event.call_id: Approve()}))
    assert done.output == "Done." and paid == [500]
    assert [event.content for event in filter_events(events.ToolFinished, seen)] == ["Paid 500."]


def test_resume_sync_takes_fresh_deps():
    @tool(approval=True)
    def note(ctx: Context[list[str]], text: str) -> None:
        ctx.deps.append(text)

    agent, _ = make_agent(Call("note", {"text": "hi"}), "Done.", tools=[note])
    paused, notes = agent.run_sync("Go.", deps=None), []
    agent.resume_sync(paused, decisions={paused.pending[0].id: Approve()}, deps=notes)
    assert notes == ["hi"]


async def test_resuming_without_the_tool_raises_and_loses_nothing(pay, paid, journal):
    api = ScriptedAPI(make_pay_calls(500), "Done.")
    agent, bare = (Agent(MODEL, tools=tools, client=api.client(), journal=journal) for tools in ([pay], []))
    paused = await agent.run("Pay.")
    with pytest.raises(ToolDefinitionError, match="lacks: 'pay'"):
        await bare.resume(paused, decisions={"toolu_500": Approve()})
    assert len((await agent.resume(paused)).pending) == 1 and paid == []


async def test_an_approval_added_while_the_run_was_paused_applies(pay, paid):
    api = ScriptedAPI(make_pay_calls(500, 2), "Done.")
    before = Agent(MODEL, tools=[tool(pay, lock="ledger")], client=api.client())
    after = Agent(MODEL, tools=[tool(pay, lock="ledger", approval=True)], client=api.client())
    result = await after.resume(await before.run("Pay."), decisions={"toolu_500": Approve()})
    assert paid == [500] and [call.id for call in result.pending] == ["toolu_2"]


async def test_a_call_that_the_new_tool_rejects_does_not_run(pay, paid):
    api = ScriptedAPI(make_pay_calls(500, 2), "Done.")
    before = Agent(MODEL, tools=[tool(pay, lock="ledger")], client=api.client())
    after = Agent(MODEL, tools=[tool(pay, lock=lambda: 1 / 0, approval=True)], client=api.client())
    await after.resume(await before.run("Pay."), decisions={"toolu_500": Approve()})
    assert paid == [] and all("ZeroDivisionError" in content for content in get_result_contents(api.requests[1]))


async def test_a_lock_added_while_the_run_was_paused_applies(pay, paid):
    api = ScriptedAPI(make_pay_calls(500, 600))
    before, after = (Agent(MODEL, tools=[tool(pay, lock=lock)], client=api.client()) for lock in (None, "ledger"))
    await after.resume(await before.run("Pay."), decisions={"toolu_600": Approve()})
    assert paid == []


async def test_a_run_with_background_results_needs_their_tools(pay, paid):
    async def build() -> None:
        await asked.wait()

    asked = anyio.Event()
    api = ScriptedAPI(Call("build"), lambda request: asked.set() or make_pay_calls(500))
    paused = await Agent(MODEL, tools=[pay, tool(build, background=True)], client=api.client()).run("Go.")
    for tools, lacks in (([pay], "'build', 'wait'"), ([pay, build], "lacks: 'wait'")):
        with pytest.raises(ToolDefinitionError, match=lacks):
            await Agent(MODEL, tools=tools, client=api.client()).resume(paused, decisions={"toolu_500": Approve()})
    assert paid == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda result: pickle.loads(pickle.dumps(result))])
async def test_a_copy_of_a_paused_result_cannot_run_a_call_twice(duplicate, pay, paid, journal):
    agent, _ = make_agent(make_pay_calls(500), "Done.", tools=[pay], journal=journal)
    paused, decisions = await agent.run("Pay."), {"toolu_500": Approve()}
    duplicated = duplicate(paused)
    assert duplicated == paused and dataclasses.asdict(paused)["pending"][0]["input"] == {"cents": 500}
    await agent.resume(paused, decisions=decisions)
    if journal:
        assert (await agent.resume(duplicated, decisions=decisions)).text == "Done."
    else:
        with pytest.raises(ValueError, match="not a copy"):
            await agent.resume(duplicated, decisions=decisions)
    assert paid == [500]


async def test_deciding_one_call_at_a_time_stores_a_linear_amount(pay):
    sizes = []
    for count in (5, 50):
        agent, _ = make_agent(make_pay_calls(*range(500, 500 + count)), "Done.", tools=[pay], journal=MemoryJournal())
        result = await agent.run("Pay.")
        while result.pending:
            result = await agent.resume(result, decisions={result.pending[0].id: Approve()})
        sizes.append(len("".join(await agent.journal.read(result.run_id))))
    assert sizes[1] < 10 * sizes[0]


async def test_without_a_journal_only_a_paused_result_resumes():
    agent, _ = make_agent("Done.")
    done = await agent.run("Go.")
    for run in (done, done.run_id):
        with pytest.raises(ValueError, match="no journal"):
            await agent.resume(run)


def purge_v1(ctx: Context, table: str, dry_run: bool = True) -> None: ...


def purge_with_new_default(ctx: Context, table: str, dry_run: bool = False) -> None:
    ctx.deps.append({"table": table, "dry_run": dry_run})


def purge_with_new_parameter(ctx: Context, table: str, dry_run: bool = True, cascade: bool = True) -> None:
    ctx.deps.append({"table": table, "dry_run": dry_run, "cascade": cascade})


@pytest.mark.parametrize("still_requires_approval", [True, False])
@pytest.mark.parametrize("changed", [purge_with_new_default, purge_with_new_parameter])
async def test_an_approval_does_not_cover_values_that_changed(changed, still_requires_approval, journal):
    call, received = Call("purge", {"table": "users"}, id="toolu_1"), []
    agent, _ = make_agent(call, "Done.", tools=[tool(purge_v1, name="purge", approval=True)], journal=journal)
    deployed = agent.with_options(tools=[tool(changed, name="purge", approval=still_requires_approval)])
    stale = await agent.run("Go.")
    for _ in range(2):  # As after a double click.
        paused = await deployed.resume(stale, decisions={"toolu_1": Approve()}, deps=received)
    assert received == [] and paused.pending[0].arguments != {"table": "users", "dry_run": True}
    await deployed.resume(paused, decisions={"toolu_1": Approve()}, deps=received)
    assert received == [paused.pending[0].arguments]


@pytest.mark.parametrize("edit", [{"table": "logs"}, {"table": "logs", "dry_run": False}])
async def test_an_edit_covers_a_changed_default_only_if_it_states_the_value(edit):
    call, received = Call("purge", {"table": "users"}, id="toolu_1"), []
    agent, _ = make_agent(call, "Done.", tools=[tool(purge_v1, name="purge", approval=True)])
    deployed = agent.with_options(tools=[tool(purge_with_new_default, name="purge", approval=True)])
    result = await deployed.resume(await agent.run("Go."), decisions={"toolu_1": Approve(input=edit)}, deps=received)
    arguments = [{"table": "logs", "dry_run": False}]
    assert (received, [call.arguments for call in result.pending]) == (
        (arguments, []) if "dry_run" in edit else ([], arguments)
    )


async def test_an_edited_secret_stays_masked_for_the_model():
    def log_in(token: Annotated[SecretStr, Field(alias="apiToken")]) -> None: ...

    call = Call("log_in", {"apiToken": "guess"}, id="toolu_1")
    agent, api = make_agent(call, "Done.", tools=[tool(log_in, approval=True)])
    await agent.resume(await agent.run("Go."), decisions={"toolu_1": Approve(input={"apiToken": "hunter2"})})
    assert "changed" in get_result_contents(api.requests[1])[0] and "hunter2" not in str(api.requests)


async def test_an_external_call_stays_external_when_its_tool_gains_a_handler(pay, paid):
    agent, _ = make_agent(make_pay_calls(5), tools=[tool(pay, external=True)])
    result = await agent.with_options(tools=[pay]).resume(await agent.run("Pay."))
    assert [call.kind for call in result.pending] == ["external"] and paid == []


async def test_the_value_that_ends_the_run_keeps_its_type_across_a_pause(pay):
    submit = tool(lambda: {1, 2}, name="submit", ends_run=True)
    agent, _ = make_agent([Call("submit"), *make_pay_calls(500)], tools=[pay, submit])
    assert (await agent.resume(await agent.run("Go."), decisions={"toolu_500": Approve()})).output == {1, 2}
