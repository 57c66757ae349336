"""Shared test helpers."""

import json
from pathlib import Path

from callstream import Agent
from callstream.testing import Call, ScriptedAPI, last_results, refusal

ROOT = Path(__file__).parent.parent
MODEL = "claude-opus-4-8"


def make_agent(*script, api=None, model=MODEL, **options):
    """Return an agent and the `ScriptedAPI` that serves `script` to it. `api` holds options for `ScriptedAPI`."""
    api = ScriptedAPI(*script, **(api or {}))
    return Agent(model, client=api.client(), **options), api


async def collect_events(streamed):
    """Return all events of a streamed run, and its result."""
    async with streamed as run:
        events = [event async for event in run]
    return events, run.result


def filter_events(event_type, events):
    return [event for event in events if isinstance(event, event_type)]


def get_result_contents(request):
    return [block["content"] for block in last_results(request)]


def call_once(tool, input=None, **options):
    """Call `tool` once through a scripted model. Return the result block and the tool definition that was sent."""
    agent, api = make_agent(lambda request: _make_single_call_reply(request, input or {}), tools=[tool], **options)
    agent.run_sync("Go.")
    assert not api.refusals
    return last_results(api.requests[-1])[0], api.requests[-1]["tools"][0]


def _make_single_call_reply(request, input):
    return "Done." if last_results(request) else Call(request["tools"][0]["name"], input)


def assert_sendable(messages, tools=()):
    request = {"model": MODEL, "max_tokens": 1024, "messages": messages, "tools": list(tools)}
    assert refusal(request, continuing=True) is None


def encode_sse(*events):
    return b"".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events)
