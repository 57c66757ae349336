import json

import pytest
from support import assert_sendable, collect_events, filter_events, make_agent

from callstream import Limits, TruncatedError, events, tool
from callstream.testing import Call, Reply, Thinking

pytestmark = pytest.mark.anyio


def get_max_tokens(api):
    return [request["max_tokens"] for request in api.requests]


@pytest.mark.parametrize("close_cut_blocks", [False, True])
async def test_a_reply_truncated_at_every_position_does_each_side_effect_once_on_complete_input(close_cut_blocks):
    paid, looked = [], []

    def send_payment(to: str = "nobody", amount: int = 0) -> None:
        paid.append((to, amount))

    @tool(read_only=True)
    async def read_value(key: str = "default") -> None:
        looked.append(key)

    inputs = [{"key": "whole"}, {"to": "ada", "amount": 1200}, {"to": "bob", "amount": 75}]
    reply = [
        Thinking("Plan."),
        "Paying.",
        *map(Call, ["read_value", "send_payment", "send_payment"], inputs, strict=True),
        "Sent.",
    ]
    length = len("Plan.Paying.Sent.") + sum(len(json.dumps(input)) for input in inputs)
    style = {"chars_per_token": 1, "fragment_chars": 3, "close_cut_blocks": close_cut_blocks}

    for max_tokens in range(1, length):
        paid.clear()
        agent, api = make_agent(reply, "Ok.", tools=[send_payment, read_value], max_tokens=max_tokens, api=style)
        emitted, result = await collect_events(agent.stream("Go."))
        assert sorted(paid) == [("ada", 1200), ("bob", 75)]
        assert get_max_tokens(api) == [max_tokens, 128_000, 128_000]
        assert api.requests[0]["messages"] == api.requests[1]["messages"]
        assert filter_events(events.ReplyDiscarded, emitted) == [events.ReplyDiscarded("max_tokens", retrying=True)]
        assert result.usage.output_tokens == max_tokens + length + len("Ok.")
    assert set(looked) == {"whole"}


async def test_a_truncated_reply_whose_calls_all_parse_is_still_discarded():
    executed = []
    agent, _ = make_agent(
        Reply(Call("record_action"), stop="max_tokens"),
        "Ok.",
        tools=[tool(lambda: executed.append(1), name="record_action")],
    )
    assert (await agent.run("Go.")).text == "Ok."
    assert not executed


@pytest.mark.parametrize(
    ("model", "limits", "expected"),
    [
        ("claude-opus-4-8", None, 128_000),
        ("claude-haiku-4-5-20251001", None, 64_000),
        ("claude-opus-4-8", Limits(max_tokens_ceiling=9000), 9000),
    ],
)
async def test_without_max_tokens_a_run_starts_at_the_ceiling(model, limits, expected):
    agent, api = make_agent("Ok.", model=model, limits=limits)
    await agent.run("Go.")
    assert get_max_tokens(api) == [expected]


async def test_a_lower_maximum_is_learned_once():
    agent, api = make_agent(lambda request: "Ok.", model="some-other-model", api={"max_tokens": 8192})
    await agent.run("Go.")
    await agent.run("Go.")
    assert get_max_tokens(api) == [128_000, 8192, 8192]


async def test_the_raised_value_lasts_for_one_run():
    agent, api = make_agent("long " * 20, "Ok.", max_tokens=5)
    await agent.run("Go.")
    await agent.run("Go.")
    assert get_max_tokens(api) == [5, 128_000, 5]


async def test_at_the_ceiling_the_model_is_asked_for_a_shorter_reply():
    agent, api = make_agent("long " * 20, "Short.", limits=Limits(max_tokens_ceiling=5))
    result = await agent.run("Go.")
    assert result.text == "Short."
    assert "smaller tool calls" in api.requests[1]["messages"][-1]["content"][0]["text"]
    assert api.requests[1]["messages"][0] == api.requests[0]["messages"][0]


async def test_when_retries_are_exhausted_the_error_carries_the_partial_text():
    agent, api = make_agent(lambda request: "long " * 20, max_tokens=2, limits=Limits(max_tokens_ceiling=5))
    with pytest.raises(TruncatedError) as caught:
        await agent.run("Go.")
    assert get_max_tokens(api) == [2, 5, 5, 5]
    assert caught.value.partial_text == "long " * 4
    assert caught.value.usage.output_tokens == 17
    assert all(message["role"] == "user" for message in caught.value.messages)
    assert_sendable(caught.value.messages)
