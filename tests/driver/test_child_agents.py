import json

import anyio
import pytest
from pydantic import BaseModel
from support import collect_events, filter_events, get_result_contents, make_agent

from callstream import Approve, Context, LimitError, Limits, ToolDefinitionError, events, tool
from callstream.testing import Call, HttpError, Reply, by_turn

pytestmark = pytest.mark.anyio

ASK = Call("helper", {"task": "Count."}, id="toolu_ask")


async def count(ctx: Context[list[int]]) -> int:
    ctx.deps.append(1)
    ctx.progress("Counting")
    return len(ctx.deps)


def make_reply(tokens, *parts):
    return Reply(*parts, usage={"output_tokens": tokens})


async def test_a_child_shares_deps_events_and_usage():
    class Total(BaseModel):
        total: int

    child, child_api = make_agent(
        make_reply(10, Call("count")), make_reply(20, '{"total": 1}'), tools=[count], output=Total
    )
    parent, api = make_agent(make_reply(1, ASK), make_reply(2, "One."), tools=[child.as_tool("helper", "Counts.")])
    seen, result = await collect_events(parent.stream("Go.", deps=[]))
    assert child_api.requests[0]["messages"] == [{"role": "user", "content": "Count."}]
    assert get_result_contents(api.requests[1]) == ['{"total":1}']
    assert (result.usage.requests, result.usage.output_tokens, result.usage.tool_calls) == (4, 33, 2)
    inner = filter_events(events.ChildEvent, seen)
    assert {(event.call_id, event.name) for event in inner} == {("toolu_ask", "helper")}
    assert {events.ToolProgress, events.ToolFinished, events.TextDelta} <= {type(event.event) for event in inner}
    assert json.loads(inner[0].to_json())["event"]["type"] == "reply_started"
    assert "".join(event.text for event in filter_events(events.TextDelta, seen)) == "One."


@pytest.mark.parametrize("depth", [1, 2])
async def test_children_at_any_depth_share_the_limit_of_calls(depth):
    agent, _ = make_agent(by_turn(Call("count")), tools=[count])
    fan_out = by_turn([Call("helper", {"task": "Count."})] * 3, Call("count"))
    for level in range(depth):
        limits = Limits(tool_calls=30 if level == depth - 1 else None)
        agent, _ = make_agent(fan_out, tools=[agent.as_tool("helper", "Counts."), count], limits=limits)
    counted = []
    with pytest.raises(LimitError, match="tool_calls") as raised:
        await agent.run("Go.", deps=counted)
    assert raised.value.usage.tool_calls == 30 and len(counted) == 30 - (3 if depth == 1 else 12)


async def test_a_child_stops_at_the_parents_limit_of_tokens():
    child, child_api = make_agent(by_turn(make_reply(40, Call("count"))), tools=[count])
    parent, _ = make_agent(
        make_reply(20, ASK), tools=[child.as_tool("helper", "Counts.")], limits=Limits(output_tokens=100)
    )
    with pytest.raises(LimitError, match="output_tokens") as raised:
        await parent.run("Go.", deps=[])
    assert [request["max_tokens"] for request in child_api.requests] == [80, 40]
    assert raised.value.usage.output_tokens == 100


async def test_a_failed_child_is_an_error_result_and_is_billed():
    child, _ = make_agent(make_reply(10, Call("count")), HttpError(400, "A secret."), tools=[count])
    parent, api = make_agent(make_reply(1, ASK), make_reply(1, "No luck."), tools=[child.as_tool("helper", "Counts.")])
    assert (await parent.run("Go.", deps=[])).usage.output_tokens == 12
    assert get_result_contents(api.requests[1]) == [
        "The tool failed with ModelError. Its earlier calls may have taken effect."
    ]


async def test_cancellation_reaches_the_childs_handlers():
    stopped = []

    async def hang() -> None:
        try:
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            stopped.append(True)

    child, _ = make_agent(Call("hang"), tools=[hang])
    parent, _ = make_agent(ASK, tools=[child.as_tool("helper", "Hangs.")])
    with anyio.CancelScope() as scope:
        await parent.run("Go.")
    assert stopped == [True]


async def test_a_child_that_an_ordinary_handler_calls_cannot_pause_but_is_billed():
    child, _ = make_agent(make_reply(10, Call("count")), tools=[tool(count, approval=True)])

    async def consult(ctx: Context) -> str:
        return await child.as_tool("helper", "Counts.")(ctx, "Count.")

    parent, api = make_agent(make_reply(1, Call("consult")), make_reply(1, "No."), tools=[consult])
    result = await parent.run("Go.", deps=(counted := []))
    assert "needs a decision on count" in get_result_contents(api.requests[1])[0]
    assert (result.pending, result.usage.output_tokens, counted) == ([], 12, [])


async def test_the_parents_around_call_can_block_a_childs_call():
    async def around_call(call, proceed):
        return "Blocked." if call.name == "count" else await proceed()

    child, child_api = make_agent(Call("count"), "None.", tools=[count])
    parent, _ = make_agent(ASK, "Done.", tools=[child.as_tool("helper", "Counts.")], around_call=around_call)
    await parent.run("Go.", deps=(counted := []))
    assert counted == [] and get_result_contents(child_api.requests[1]) == ["Blocked."]


async def test_a_childs_approval_is_voided_when_its_tool_changes():
    def make_parent(default):
        async def purge(ctx: Context, dry_run: bool = default) -> None:
            ctx.deps.append(dry_run)

        child, _ = make_agent(by_turn(Call("purge"), "Purged."), tools=[tool(purge, approval=True)])
        return make_agent(by_turn(ASK, "Done."), tools=[child.as_tool("helper", "Purges.")])[0]

    result, purged = await make_parent(True).run("Go."), []
    result = await make_parent(False).resume(result, decisions={result.pending[0].id: Approve()}, deps=purged)
    assert result.pending[0].arguments == {"dry_run": False} and purged == []
    result = await make_parent(False).resume(result, decisions={result.pending[0].id: Approve()}, deps=purged)
    assert result.text == "Done." and purged == [False]


@pytest.mark.parametrize("option", ["read_only", "idempotent"])
def test_only_a_child_with_read_only_tools_can_be_retry_safe(option):
    assert make_agent(tools=[tool(count, read_only=True)])[0].as_tool("helper", "Counts.", **{option: True})
    with pytest.raises(ToolDefinitionError, match="'count' is not read_only"):
        make_agent(tools=[count])[0].as_tool("helper", "Counts.", **{option: True})
