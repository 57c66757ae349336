"""Responses from proxies and gateways that deviate from the API's."""

import httpx2
import pytest
from anthropic import AsyncAnthropic
from support import MODEL, encode_sse, make_agent

from callstream import Agent, Limits, ModelError
from callstream.testing import Raw


def make_events(final_usage):
    usage = {"input_tokens": 100, "cache_read_input_tokens": 2000, "output_tokens": 1}
    return [
        {"type": "message_start", "message": {"id": "msg_1", "model": MODEL, "content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Done."}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7, **final_usage}},
        {"type": "message_stop"},
    ]


@pytest.mark.parametrize(
    ("final_usage", "expected"),
    [
        ({"input_tokens": 0}, (100, 2000)),
        ({"input_tokens": 0, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}, (100, 2000)),
        ({"input_tokens": 2100, "cache_read_input_tokens": 0}, (2100, 0)),
    ],
)
def test_placeholder_zeros_do_not_erase_the_input_tokens(final_usage, expected):
    agent, _ = make_agent(Raw(encode_sse(*make_events(final_usage))))
    usage = agent.run_sync("Go.").usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (*expected, 7)


def test_error_event_after_message_stop_does_not_discard_the_reply():
    error = {"type": "error", "error": {"type": "api_error", "message": "The upstream connection closed."}}
    agent, api = make_agent(Raw(encode_sse(*make_events({}), error)))
    assert agent.run_sync("Go.").text == "Done." and len(api.requests) == 1


def test_error_page_is_truncated_in_the_message():
    transport = httpx2.MockTransport(lambda request: httpx2.Response(502, html="<h1>Bad gateway</h1>" + "x" * 100_000))
    http_client = httpx2.AsyncClient(transport=transport, trust_env=False)
    client = AsyncAnthropic(api_key="dummy", base_url="http://gateway.invalid", http_client=http_client)
    with pytest.raises(ModelError, match="Bad gateway") as raised:
        Agent(MODEL, client=client, limits=Limits(retries=0)).run_sync("Go.")
    assert len(str(raised.value)) < 2100
