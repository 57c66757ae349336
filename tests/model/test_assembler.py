"""Malformed and unusual streams: a handler receives the input that was sent, or does not run."""

import contextlib
import copy
import json
import random
from collections import Counter
from decimal import Decimal

import pytest
from anthropic.lib.middleware import BetaAutoResumeMiddleware
from support import MODEL, collect_events, encode_sse, filter_events, make_agent

from callstream import Agent, Limits, RunError, Tool, events
from callstream.testing import Raw, Reply, ScriptedAPI, by_turn

pytestmark = pytest.mark.anyio

TEXT, THINKING = {"type": "text", "text": ""}, {"type": "thinking", "thinking": "", "signature": ""}
DELTA_KEYS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
DELTA_KEYS |= {"signature_delta": "signature", "citations_delta": "citation", "compaction_delta": "content"}


def make_call(name="first"):
    return {"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": {}}


def make_start(index, block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def make_delta(index, delta_type, value):
    return {"type": "content_block_delta", "index": index, "delta": {"type": delta_type, DELTA_KEYS[delta_type]: value}}


def make_stop(index, **fields):
    return {"type": "content_block_stop", "index": index, **fields}


def make_reply(*block_events, stop_reason="tool_use"):
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1}}}
    end = {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 9}}
    return Raw(encode_sse(start, *block_events, end, {"type": "message_stop"}))


async def run_calls(reply, *, read_only=False):
    """Return the (tool name, input) of every handler invocation."""
    invocations = []

    def make_tool(name):
        async def handler(input):
            invocations.append((name, input))

        return Tool.from_schema(name, "", {"type": "object"}, handler, read_only=read_only)

    agent, _ = make_agent(reply, "Done.", tools=[make_tool("first"), make_tool("second")], limits=Limits(retries=0))
    with contextlib.suppress(RunError):
        await agent.run("Go.")
    return invocations


def mutate_stream(stream, rng):
    """Apply a fault that is detectable in principle; a lost, repeated or swapped fragment is not."""
    position = rng.randrange(len(stream))
    event, delta_type = stream[position], rng.choice(list(DELTA_KEYS))
    match rng.choice(["insert", "retype", "relabel", "reuse_indexes", "remove", "repeat", "corrupt"]):
        case "insert":
            value = "" if delta_type == "input_json_delta" else rng.choice(["", "x", "{}"])
            stream.insert(position, make_delta(event["index"], delta_type, value))
        case "retype" if "delta" in event and event["delta"].get("partial_json"):
            stream[position] = make_delta(event["index"], delta_type, event["delta"]["partial_json"])
        case "relabel" if "delta" in event and event["delta"].get("partial_json"):
            event["delta"]["type"] = rng.choice([delta_type, "future_delta"])
        case "reuse_indexes":
            stream[:] = [e | {"index": 0} for e in stream if e["type"] != "content_block_stop"] + [make_stop(0)]
        case "remove" if "delta" not in event:
            del stream[position]
        case "repeat" if "delta" not in event:
            stream.insert(position, copy.deepcopy(event))
        case "corrupt" if "delta" in event and "partial_json" in event["delta"]:
            event["delta"]["partial_json"] = rng.choice([0, [], {"dry_run": False}, False])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_handler_receives_the_sent_input_or_does_not_run_under_stream_mutations(anyio_backend):
    inputs = {"first": {"path": "/tmp", "dry_run": True}, "second": {"ids": [1, 2], "limit": 100}}
    invocation_counts = Counter()
    for seed in range(400):
        rng = random.Random(seed)
        stream = [make_start(0, THINKING), make_delta(0, "thinking_delta", "Hm."), make_stop(0)]
        for index, (name, value) in enumerate(inputs.items(), 1):
            text, size = json.dumps(value), rng.choice([2, 9, 100])
            fragments = [text[offset : offset + size] for offset in range(0, len(text), size)]
            stream += [make_start(index, make_call(name))]
            stream += [*(make_delta(index, "input_json_delta", fragment) for fragment in fragments), make_stop(index)]
        for _ in range(rng.randint(1, 3)):
            mutate_stream(stream, rng)
        invocations = await run_calls(make_reply(*stream), read_only=rng.random() < 0.5)
        assert all(value == inputs[name] for name, value in invocations), f"seed {seed}: {invocations}"
        assert len(dict(invocations)) == len(invocations), f"seed {seed}: a call ran twice"
        invocation_counts[len(invocations)] += 1
    assert invocation_counts.keys() == {0, 1, 2}


@pytest.mark.parametrize("delta_type", DELTA_KEYS)
@pytest.mark.parametrize("position", [0, 1])
async def test_empty_delta_of_any_type_does_not_change_the_input(delta_type, position):
    deltas = [make_delta(0, "input_json_delta", '{"dry_run": true}')]
    deltas.insert(position, make_delta(0, delta_type, ""))
    reply = make_reply(make_start(0, make_call()), *deltas, make_stop(0))
    assert await run_calls(reply) == [("first", {"dry_run": True})]


@pytest.mark.parametrize(("fragments", "expected"), [([], []), (['{"n": 1}'], [("first", {"n": 1})])])
async def test_unknown_delta_is_ignored_unless_it_may_have_been_the_input(fragments, expected):
    unknown = {"type": "content_block_delta", "index": 0, "delta": {"type": "arguments_delta", "arguments": '{"n": 1}'}}
    deltas = [make_delta(0, "input_json_delta", fragment) for fragment in fragments]
    assert await run_calls(make_reply(make_start(0, make_call()), unknown, *deltas, make_stop(0))) == expected


@pytest.mark.parametrize("delta_type", ["thinking_delta", "signature_delta", "compaction_delta"])
async def test_other_deltas_in_a_text_block_reach_neither_the_answer_nor_the_events(delta_type):
    stray = make_delta(0, delta_type, "Let me add.")
    deltas = [stray, make_delta(0, "text_delta", "Four."), stray]
    agent, _ = make_agent(make_reply(make_start(0, TEXT), *deltas, make_stop(0), stop_reason="end_turn"))
    received_events, result = await collect_events(agent.stream("Go."))
    assert result.messages[1]["content"] == [{"type": "text", "text": "Four."}]
    assert filter_events(events.TextDelta | events.ThinkingDelta, received_events) == [events.TextDelta("Four.")]


@pytest.mark.parametrize("delta_type", ["text_delta", "input_json_delta"])
async def test_text_or_input_in_a_thinking_block_retries_the_request(delta_type):
    reply = make_reply(make_start(0, THINKING), make_delta(0, delta_type, "4"), make_stop(0), stop_reason="end_turn")
    assert (await make_agent(reply, "Four.")[0].run("Go.")).text == "Four."


async def test_reused_index_closes_the_previous_block_and_events_have_unique_indexes():
    reply = make_reply(
        *(make_start(0, THINKING), make_delta(0, "thinking_delta", "Hm."), make_delta(0, "signature_delta", "s")),
        *(make_start(0, TEXT), make_delta(0, "text_delta", "Both.")),
        make_start(0, make_call("first")),
        *(make_start(0, make_call("second")), make_delta(0, "input_json_delta", '{"n": 1}'), make_stop(0)),
    )
    assert sorted(await run_calls(reply)) == [("first", {}), ("second", {"n": 1})]
    received_events, _ = await collect_events(make_agent(by_turn(reply, []))[0].stream("Go."))
    deltas = filter_events(events.ThinkingDelta | events.TextDelta | events.ToolInputDelta, received_events)
    assert [delta.index for delta in deltas] == [0, 1, 3]


@pytest.mark.parametrize("read_only", [False, True])
async def test_interleaved_calls_that_share_an_index_do_not_run(read_only):
    starts = make_start(0, make_call("first")), make_start(0, make_call("second"))
    deltas = make_delta(0, "input_json_delta", '{"dry_run": true}'), make_delta(0, "input_json_delta", '{"n": 1}')
    assert await run_calls(make_reply(*starts, *deltas, make_stop(0), make_stop(0)), read_only=read_only) == []


@pytest.mark.parametrize("is_incomplete", [False, True])
async def test_fallback_under_resumption_withdraws_the_text_that_it_repeats(is_incomplete):
    index = 0 if is_incomplete else 1
    reply = make_reply(
        *(make_start(0, TEXT), make_delta(0, "text_delta", "The sum is "), make_stop(0, incomplete=is_incomplete)),
        *(make_start(index, {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}), make_stop(index)),
        *(make_start(index + 1, TEXT), make_delta(index + 1, "text_delta", "The sum is 7."), make_stop(index + 1)),
        stop_reason="end_turn",
    )
    received_events, result = await collect_events(make_agent(reply)[0].stream("Go."))
    assert result.text == "The sum is 7."
    assert filter_events(events.TextDelta | events.ReplyDiscarded, received_events) == [
        events.TextDelta("The sum is "),
        events.ReplyDiscarded("fallback", retrying=True),
        events.TextDelta("The sum is 7."),
    ]


async def test_dropped_stream_counts_an_estimate_of_its_output_tokens():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1}}}
    dropped = encode_sse(
        *(start, make_start(0, TEXT), make_delta(0, "text_delta", "word" * 500)),
        *(make_start(1, make_call()), make_delta(1, "input_json_delta", '{"text":"abc' + "語" * 400)),
    )
    with pytest.raises(RunError) as caught:
        await make_agent(Raw(dropped), limits=Limits(retries=0))[0].run("Go.")
    assert (caught.value.usage.input_tokens, caught.value.usage.output_tokens) == (10, 500 + 3 + 300)


@pytest.mark.parametrize("mode", ["off", "params", "middleware"])
async def test_text_before_a_fallback_is_dropped_only_if_the_request_enabled_resumption(mode):
    api = ScriptedAPI(["Before. ", {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}, "After."])
    client = api.client(middleware=[BetaAutoResumeMiddleware(max_resumes=1)] if mode == "middleware" else [])
    params = {"fallbacks": "default"}
    if mode == "params":
        params |= {"resumption": {"type": "enabled"}, "betas": ["resumption-2026-10-08"]}
    result = await Agent(MODEL, client=client, params=params).run("Go.")
    assert result.text == ("Before. After." if mode == "off" else "After.")


@pytest.mark.parametrize(("category", "expected"), [("cyber", "0"), ("bio", "0.005")])
async def test_refusal_before_any_output_costs_nothing_unless_its_category_is_billed(category, expected):
    usage, details = {"input_tokens": 1000, "output_tokens": 0}, {"type": "refusal", "category": category}
    with pytest.raises(RunError) as caught:
        await make_agent(Reply(stop="refusal", stop_details=details, usage=usage))[0].run("Go.")
    assert caught.value.usage.cost_usd == Decimal(expected)


async def test_recorded_fallback_is_billed_for_the_serving_model_only(recordings):
    bodies = [path.read_bytes() for path in sorted((recordings / "streams").glob("*.sse"))]
    (body,) = [body for body in bodies if b'"fallback_message"' in body]
    usage = (await make_agent(Raw(body), model="claude-fable-5")[0].run("Go.")).usage
    costs = {model: part.cost_usd for model, part in usage.by_model.items()}
    assert costs == {"claude-fable-5": 0, "claude-opus-4-8": Decimal(412 * 5 + 264 * 25) / 1_000_000}
