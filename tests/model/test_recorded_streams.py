import itertools
import json
import random

import pytest
from support import filter_events, make_agent

from callstream import Limits, RefusedError, RunError, TruncatedError, events
from callstream.testing import Raw

pytestmark = pytest.mark.anyio


def generate_chunkings(body):
    yield [body]
    yield [body[offset : offset + 1] for offset in range(len(body))]
    offsets = sorted(random.Random(len(body)).sample(range(len(body)), min(len(body), 40)))
    yield [body[a:b] for a, b in itertools.pairwise([0, *offsets, len(body)])]


async def replay_stream(chunks):
    """Return the events of one request, and the run's result or error."""
    agent, _ = make_agent(Raw(chunks), limits=Limits(turns=1, retries=0))
    received_events = []
    try:
        async with agent.stream("Go.") as run:
            async for event in run:
                received_events.append(event)
    except RunError as error:
        return received_events, error
    return received_events, run.result


def remove_nulls(value):
    if isinstance(value, dict):
        return {key: remove_nulls(item) for key, item in value.items() if item is not None}
    return [remove_nulls(item) for item in value] if isinstance(value, list) else value


def assert_matches_message(received_events, outcome, expected):
    content = [block for block in expected["content"] if block["type"] != "text" or block["text"]]
    text = "".join(block["text"] for block in content if block["type"] == "text")
    assert "".join(event.text for event in filter_events(events.TextDelta, received_events)) == text
    iterations = expected["usage"].get("iterations") or [expected["usage"]]
    for key in ("input_tokens", "output_tokens"):
        assert getattr(outcome.usage, key) == max(expected["usage"][key], sum(part[key] for part in iterations))
    if expected["stop_reason"] == "refusal":
        assert type(outcome) is RefusedError and remove_nulls(outcome.details) == remove_nulls(
            expected.get("stop_details")
        )
    elif expected["stop_reason"] == "max_tokens":
        assert type(outcome) is TruncatedError and outcome.partial_text == text
    else:
        (reply,) = filter_events(events.ReplyFinished, received_events)
        assert remove_nulls(reply.content) == remove_nulls(content)
        citations = [citation for block in reply.content for citation in block.get("citations") or ()]
        assert [event.citation for event in filter_events(events.CitationDelta, received_events)] == citations
        server_inputs = [block["input"] for block in reply.content if block["type"].endswith("_tool_use")]
        assert [event.input for event in filter_events(events.ServerToolStarted, received_events)] == server_inputs
        assert reply.stop_reason == expected["stop_reason"]
        assert content == [] or outcome.messages[1]["content"] == reply.content


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_each_recording_assembles_to_the_sdks_message(recordings, subtests, anyio_backend):
    paths = sorted((recordings / "streams").glob("*.json"))
    assert len(paths) >= 159
    for path in paths:
        with subtests.test(path.stem):
            for chunks in generate_chunkings(path.with_suffix(".sse").read_bytes()):
                assert_matches_message(*await replay_stream(chunks), json.loads(path.read_text()))


# The streams that the SDK cannot assemble: the accepted block types, or the reason for discarding the reply.
EXPECTED_OUTCOMES = {
    "llamacpp-cut": "max_tokens",
    "llamacpp-follow-up": ["text"],
    "llamacpp-parallel": ["tool_use", "tool_use"],
    "llamacpp-tool-call": ["tool_use"],
    "sdkpy-incomplete-partial-json-response": "max_tokens",
    "vercel-spliced-message-start": "connection_error",
}


async def test_each_recording_without_a_message_has_its_own_expectation(recordings):
    paths = [path for path in (recordings / "streams").glob("*.sse") if not path.with_suffix(".json").exists()]
    assert {path.stem for path in paths} == set(EXPECTED_OUTCOMES)
    for path in paths:
        for chunks in generate_chunkings(path.read_bytes()):
            received_events, outcome = await replay_stream(chunks)
            if isinstance(EXPECTED_OUTCOMES[path.stem], str):
                assert received_events[-1] == events.ReplyDiscarded(EXPECTED_OUTCOMES[path.stem], retrying=False)
                assert len(outcome.messages) == 1
            else:
                blocks = outcome.messages[1]["content"]
                assert [block["type"] for block in blocks] == EXPECTED_OUTCOMES[path.stem]
                assert all(block.get("text") or block["input"].keys() == {"city"} for block in blocks)
