"""Placement of prompt cache breakpoints."""

import json

import pytest
from support import make_agent

from callstream import tool
from callstream.journal import MemoryJournal
from callstream.testing import Call, HttpError

SHORT_LIVED = {"type": "ephemeral"}
LONG_LIVED = {"type": "ephemeral", "ttl": "1h"}
TOOL_SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
ACT = tool(lambda: None, name="act")


def make_marked_text(text, control=SHORT_LIVED):
    return {"type": "text", "text": text, "cache_control": control}


def count_breakpoints(request):
    return json.dumps(request).count('"cache_control"')


def send_request(prompt="Go.", history=None, **options):
    agent, api = make_agent("Ok.", **options)
    agent.run_sync(prompt, history=history)
    (request,) = api.requests
    return request


def test_one_shot_prompt_marks_only_the_system_prompt():
    request = send_request(system="Rules.")
    assert request["system"] == [make_marked_text("Rules.")] and count_breakpoints(request) == 1
    assert count_breakpoints(send_request()) == 0


def test_agent_with_tools_marks_the_prefix_and_the_last_block():
    request = send_request(system="Rules.", tools=[ACT])
    assert request["system"] == [make_marked_text("Rules.")] and request["cache_control"] == SHORT_LIVED
    assert count_breakpoints(request) == 2


def test_without_a_system_prompt_the_last_loaded_tool_is_marked():
    request = send_request(tools=[TOOL_SEARCH, ACT, tool(lambda: None, name="later", defer_loading=True)])
    assert [definition.get("cache_control") for definition in request["tools"]] == [None, SHORT_LIVED, None]


@pytest.mark.parametrize(
    "options",
    [
        {"history": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]},
        {"params": {"cache_control": SHORT_LIVED}},
    ],
    ids=["history", "explicit"],
)
def test_last_block_is_marked_without_tools_if_a_later_request_is_expected(options):
    assert send_request(**options)["cache_control"] == SHORT_LIVED


def test_first_prompt_of_a_conversation_marks_the_last_block():
    agent, api = make_agent("Ok.", journal=MemoryJournal())
    agent.run_sync("Go.", conversation_id="chat")
    assert api.requests[0]["cache_control"] == SHORT_LIVED


def test_caching_can_be_turned_off():
    request = send_request(system="Rules.", tools=[ACT], params={"cache_control": None})
    assert request["system"] == "Rules." and count_breakpoints(request) == 0


@pytest.mark.parametrize("marked_count", range(7))
def test_newest_user_breakpoints_are_kept_within_the_limit(marked_count):
    history = []
    for index in range(marked_count):
        history += [
            {"role": "user", "content": [make_marked_text(str(index))]},
            {"role": "assistant", "content": "Ok."},
        ]
    agent, api = make_agent(Call("act"), "Ok.", system=[make_marked_text("Rules.")], tools=[ACT])
    result = agent.run_sync("Go.", history=history)
    for request in api.requests:
        assert count_breakpoints(request) == min(marked_count + 2, 4)
        marked_indexes = [index for index in range(marked_count) if count_breakpoints(request["messages"][2 * index])]
        assert marked_indexes == list(range(marked_count))[-3:]
    assert result.messages[: len(history)] == history


def test_excess_breakpoints_within_one_message_are_removed():
    request = send_request([make_marked_text(str(index)) for index in range(6)], system="Rules.")
    assert [count_breakpoints(block) for block in request["messages"][0]["content"]] == [0, 0, 1, 1, 1, 1]
    assert count_breakpoints(request) == 4


def test_long_lifetime_never_follows_a_short_one():
    request = send_request(system=[make_marked_text("Rules.")], params={"cache_control": LONG_LIVED})
    assert request["cache_control"] == SHORT_LIVED
    request = send_request([make_marked_text("Manual.", LONG_LIVED), "Go."], system="Rules.")
    assert request["system"] == [make_marked_text("Rules.", LONG_LIVED)]


def test_turn_longer_than_the_lookback_also_marks_the_end_of_the_previous_request():
    agent, api = make_agent([Call("act")] * 12, "Ok.", tools=[ACT])
    result = agent.run_sync("Go.")
    assert api.requests[1]["messages"][0]["content"] == [make_marked_text("Go.")]
    assert count_breakpoints(result.messages) == 0


def test_endpoint_without_caching_is_learned():
    rejection = HttpError(400, "cache_control: Extra inputs are not permitted")
    agent, api = make_agent(rejection, "Ok.", "Ok.", tools=[ACT])
    agent.run_sync("Go.")
    agent.run_sync("Go.")
    assert [count_breakpoints(request) for request in api.requests] == [2, 0, 0]
