"""Child agents, whose records travel from an activity to the workflow."""

import asyncio
from decimal import Decimal

import pytest
from support import get_result_contents, make_agent
from temporal_support import fetch_histories, replay_histories, run_to_result
from temporalio import activity
from temporalio.client import WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from callstream import Approve, Context, LimitError, Limits, tool
from callstream.temporal import _workflow
from callstream.testing import Call, Reply, by_turn

pytest_plugins = ["temporal_server"]
pytestmark = [pytest.mark.anyio, pytest.mark.temporal]

DELEGATE = Call("delegate", {"task": "Pay."})


@pytest.fixture
def payments():
    return []


@pytest.fixture
def pay(payments):
    async def pay(cents: int = 1) -> None:
        payments.append(cents)

    return pay


def make_parent(child, calls=DELEGATE, tools=(), **options):
    return make_agent(by_turn(calls, "Done."), tools=[child.as_tool("delegate", "Pays."), *tools], **options)


async def test_concurrent_children_share_one_budget(serve, pay, payments):
    child, _ = make_agent(by_turn(Call("pay")), tools=[pay])
    result = await run_to_result(await serve(make_parent(child, [DELEGATE] * 3, limits=Limits(tool_calls=15))[0]))
    assert result.usage.tool_calls == 3 + len(payments) and 12 <= len(payments) <= 12 + 2


async def test_a_child_counts_towards_the_cost_limit(serve, pay, payments):
    child, _ = make_agent(by_turn(Reply(Call("pay"), usage={"output_tokens": 40_000})), tools=[pay])
    with pytest.raises(LimitError, match="cost_usd") as raised:
        await run_to_result(await serve(make_parent(child, limits=Limits(cost_usd=1.5))[0]))
    assert len(payments) == 2 and Decimal(2) < raised.value.usage.cost_usd < Decimal("2.1")


async def test_the_usage_of_a_child_that_a_handler_calls_is_counted(serve):
    delegate = make_agent("Child done.")[0].as_tool("delegate", "Answers.")

    async def ask(ctx: Context) -> str:
        return await delegate(ctx, "Go.")

    result = await run_to_result(await serve(make_agent(Call("ask"), "Done.", tools=[ask])[0]))
    assert result.usage.requests == 3


async def test_a_child_whose_activity_was_replaced_starts_no_further_call(serve, client, payments):
    """The server ends the first activity without its worker's knowledge, as a heartbeat timeout does."""
    first_activity_ids, first_activity_ended = [], asyncio.Event()

    async def fail_activity() -> None:
        first_activity_ids.append(activity.info().activity_id)
        asyncio.current_task().add_done_callback(lambda task: first_activity_ended.set())
        await client.get_async_activity_handle(task_token=activity.info().task_token).fail(TimeoutError())

    async def pay() -> None:
        payments.append(activity.info().activity_id)

    tools = [tool(fail_activity, lock="ledger"), tool(pay, lock="ledger")]
    child, child_api = make_agent(by_turn([Call("fail_activity"), Call("pay")], "Child done."), tools=tools)
    agent, api = make_parent(child)
    await run_to_result(await serve(agent))
    await first_activity_ended.wait()
    assert len(first_activity_ids) == 1 and first_activity_ids[0] not in payments
    # If the first activity's record of starting `pay` reaches the workflow with the failure, nothing may run that call.
    is_outcome_unknown = get_result_contents(child_api.requests[-1])[1].startswith("Outcome unknown")
    assert len(payments) == (0 if is_outcome_unknown else 1)
    assert get_result_contents(api.requests[1]) == ["Child done."]


async def test_a_signal_whose_response_was_lost_is_applied_once(serve, pay, payments, monkeypatch):
    send_signal, failed_signals = WorkflowHandle.signal, set()

    async def lose_first_response(handle, name, **options):
        await send_signal(handle, name, **options)
        if name not in failed_signals:
            failed_signals.add(name)
            raise RPCError("The connection broke.", RPCStatusCode.UNAVAILABLE, b"")

    monkeypatch.setattr(WorkflowHandle, "signal", lose_first_response)
    script = by_turn(["t" * 600_000, Call("pay", {"cents": 5})], "Child done.")
    stream = {"fragment_chars": 100_000, "chars_per_token": 1000}
    child, child_api = make_agent(script, tools=[tool(pay, approval=True)], api=stream)
    run = await (await serve(make_parent(child)[0])).start("Go.")
    await run.decide({call.id: Approve() for call in (await run.result()).pending})
    assert (await run.result()).usage.requests == 4 and payments == [5] and len(failed_signals) == 2
    assert child_api.requests[1]["messages"][1]["content"][0]["text"] == "t" * 600_000


async def test_a_child_is_suspended_so_that_a_long_history_can_continue_as_new(
    serve, client, pay, payments, monkeypatch
):
    monkeypatch.setattr(_workflow, "_MAX_HISTORY_EVENTS", 70)
    monkeypatch.setattr(_workflow.workflow.Info, "is_continue_as_new_suggested", lambda info: True)
    script = by_turn(*[Call("pay", {"cents": cents}) for cents in range(10)], "Paid.")
    grandchild, grandchild_api = make_agent(script, tools=[pay])
    result = await run_to_result(await serve(make_parent(make_parent(grandchild)[0])[0]))
    histories = await fetch_histories(client, result.run_id)
    assert payments == list(range(10)) and len(grandchild_api.requests) == 11 and result.usage.requests == 15
    assert len(histories) > 1 and max(len(history.events) for history in histories) < 100
    await replay_histories(*histories)
