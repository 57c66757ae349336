import copy
import json
import pickle
import typing

import pytest
from support import MODEL, collect_events, filter_events, make_agent

from callstream import Usage, events
from callstream._event_codec import decode_event, encode_event
from callstream.testing import Call, Fault

USAGE = Usage.from_response({"input_tokens": 1000, "output_tokens": 100}, MODEL)
FORWARDED_EVENTS = [
    events.ToolStarted("t1", "pay", {"cents": 5}),
    events.ToolFinished("t1", "pay", [{"type": "text", "text": "Paid."}], False, 0.5),
    events.ReplyFinished("end_turn", [{"type": "text", "text": "Hi."}], USAGE),
    events.ReplyDiscarded("invalid_output", True),
    events.RequestDelayed("rate_limit", 1.5),
    events.ContextCompacted("Summary.", 900, 100),
    events.ApprovalNeeded("t1", "pay", {"cents": 5}, "external", {"cents": 5, "note": ""}, ("t0",)),
]


def test_json_type_names_are_stable():
    assert [event_class.json_type for event_class in typing.get_args(events.Event)] == [
        *("reply_started", "text_delta", "thinking_delta", "citation_delta", "tool_input_delta", "output_delta"),
        *("server_tool_started", "server_tool_finished", "tool_started", "tool_progress", "tool_finished"),
        *("reply_finished", "reply_discarded", "request_delayed", "context_compacted", "approval_needed"),
        "child_event",
    ]


@pytest.mark.parametrize("event", FORWARDED_EVENTS, ids=lambda event: event.json_type)
def test_forwarded_event_survives_a_json_round_trip(event):
    for original in (event, events.ChildEvent("t0", "helper", event)):
        assert decode_event(json.loads(json.dumps(encode_event(original)))) == original
        assert decode_event(json.loads(original.to_json())) == original


def test_encoded_reply_keeps_its_cost_and_public_json_has_only_counters():
    event = events.ChildEvent("t0", "helper", events.ReplyFinished("end_turn", [], USAGE))
    assert decode_event(encode_event(event)).event.usage.cost_usd == USAGE.cost_usd > 0
    assert list(event.to_dict()["event"]["usage"].values()) == [1, 1000, 100, 0, 0, 0]


@pytest.mark.parametrize(
    "data", [{}, {"type": "tool_input_delta"}, {"type": "text_delta"}, {"type": "text_delta", "text": "", "extra": 1}]
)
def test_malformed_event_is_rejected(data):
    with pytest.raises(ValueError, match="Cannot decode"):
        decode_event(data)


@pytest.mark.anyio
async def test_preview_event_can_be_copied_after_it_was_read():
    received_events, _ = await collect_events(make_agent(Call("save", {"text": "x" * 30}), "Ok.")[0].stream("Go."))
    delta = filter_events(events.ToolInputDelta, received_events)[1]
    assert delta.snapshot == copy.deepcopy(delta).snapshot == pickle.loads(pickle.dumps(delta)).snapshot != {}


@pytest.mark.anyio
async def test_server_tool_calls_results_and_citations_are_emitted_as_copies():
    citation = {"type": "web_search_result_location", "url": "https://example.com", "cited_text": "Sunny."}
    error = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
    blocks = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": error},
        {"type": "server_tool_use", "id": "srvtoolu_2", "name": "web_search", "input": {"query": "weather"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_2", "content": []},
        {"type": "text", "text": "Sunny.", "citations": [citation]},
    ]
    event_classes = events.ServerToolStarted | events.ServerToolFinished | events.CitationDelta
    async with make_agent(blocks)[0].stream("Go.") as run:
        received_events = [event async for event in run if isinstance(event, event_classes)]
    assert received_events == [
        events.ServerToolStarted("srvtoolu_1", "web_search", {"query": "Oslo"}),
        events.ServerToolFinished("srvtoolu_1", "web_search_tool_result", error, True),
        events.ServerToolStarted("srvtoolu_2", "web_search", {"query": "weather"}),
        events.ServerToolFinished("srvtoolu_2", "web_search_tool_result", [], False),
        events.CitationDelta(citation),
    ]
    assert [event.index for event in received_events] == [0, 1, 2, 3, 4]
    for value in (received_events[0].input, received_events[1].content, received_events[4].citation):
        value.clear()
    assert run.messages[1]["content"] == blocks


@pytest.mark.anyio
async def test_each_attempt_starts_with_reply_started():
    received_events, _ = await collect_events(make_agent(["Hal", Fault("drop")], ["", "Hi."])[0].stream("Go."))
    received_events = [event for event in received_events if not isinstance(event, events.RequestDelayed)]
    assert [event.json_type for event in received_events] == [
        *("reply_started", "text_delta", "reply_discarded"),
        *("reply_started", "text_delta", "reply_finished"),
    ]
    first, second = filter_events(events.ReplyStarted, received_events)
    assert first.model == second.model == MODEL and first.message_id != second.message_id
    assert received_events[4].to_json() == '{"type":"text_delta","text":"Hi.","index":1}'
