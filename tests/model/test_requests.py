"""The fields of a request, as a function of the agent's settings and the run's state."""

import json

import anthropic
import pydantic
import pydantic_core
import pytest
from support import collect_events, filter_events, make_agent

from callstream import Agent, Document, Limits, ModelError, events, tool
from callstream.journal import MemoryJournal
from callstream.testing import Call, HttpError, Reply, ScriptedAPI, Thinking, by_turn

ACT = tool(lambda: "Done.", name="act")
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SIGNATURE_MISMATCH = HttpError(400, "messages.1.content.0: The thinking block is bound to a different conversation.")
BINDING_BETA = "thinking-binding-controls-2026-08-01"


class Total(pydantic.BaseModel):
    amount: int


@pytest.mark.parametrize("forced", [{"type": "any"}, {"type": "tool", "name": "act"}])
def test_forced_tool_choice_lasts_until_a_call_is_accepted(forced):
    choice = {**forced, "disable_parallel_tool_use": True}
    agent, api = make_agent(HttpError(500), Call("act"), "Ok.", tools=[ACT], params={"tool_choice": choice})
    agent.run_sync("Go.")
    relaxed = {"type": "auto", "disable_parallel_tool_use": True}
    assert [request["tool_choice"] for request in api.requests] == [choice, choice, relaxed]


@pytest.mark.parametrize("sentinel", [anthropic.omit, anthropic.not_given])
def test_sdk_sentinels_in_params_are_omitted(sentinel):
    params = dict.fromkeys(["thinking", "betas", "timeout", "system", "extra_body"], sentinel)
    agent, api = make_agent("Ok.", params={**params, "metadata": {"user_id": sentinel}})
    agent.run_sync("Go.")
    assert api.requests[0].keys() == {"model", "max_tokens", "messages", "stream", "metadata"}
    assert api.requests[0]["metadata"] == {} and "anthropic-beta" not in api.headers[0]


def test_param_of_the_wrong_type_is_named():
    with pytest.raises(TypeError, match="system must be a string, or a list of blocks"):
        make_agent(system=["Rules."])
    with pytest.raises(TypeError, match=r"params\['tool_choice'\] must be a mapping, not str"):
        make_agent(params={"tool_choice": "any"})


def test_citations_move_the_output_schema_into_the_system_prompt():
    fetch = tool(lambda: Document("Total: 3.", citations=True), name="fetch")
    agent, api = make_agent(Call("fetch"), '{"amount": 3}', tools=[fetch], output=Total)
    assert agent.run_sync("Go.").output == Total(amount=3)
    before, after = api.requests
    assert "format" in before["output_config"] and "system" not in before
    assert "output_config" not in after and '"amount"' in after["system"][0]["text"]


def test_fallback_model_has_its_own_limits():
    tools = [tool(lambda: None, name=f"tool_{index}") for index in range(30)]
    overloaded = HttpError(529, headers={"retry-after": "30"})
    agent, api = make_agent(
        overloaded, "Ok.", model="claude-opus-5-6", fallback_models=["claude-haiku-4-5"], tools=tools
    )
    agent.run_sync("Go.")
    sent = [(r["model"], r["max_tokens"], json.dumps(r).count('"strict"')) for r in api.requests]
    assert sent == [("claude-opus-5-6", 128_000, 30), ("claude-haiku-4-5", 64_000, 20)]


@pytest.mark.parametrize("options", [{"model": "my-deployment"}, {"fallback_models": ["my-deployment"]}])
def test_cost_limit_with_an_unknown_price_fails_before_any_request(options):
    agent, api = make_agent("Ok.", limits=Limits(cost_usd=1), **options)
    with pytest.raises(ModelError, match=r"cost_usd.*'my-deployment'"):
        agent.run_sync("Go.")
    assert not api.requests


@pytest.mark.parametrize(
    ("model", "params"), [("claude-opus-5-6", {}), ("claude-opus-4-8", {"thinking": {"type": "adaptive"}})]
)
def test_thinking_recovery_asks_the_api_to_drop_blocks_and_then_strips_them(model, params):
    script = [Thinking("Plan."), Call("act")], SIGNATURE_MISMATCH, SIGNATURE_MISMATCH, "Ok."
    agent, api = make_agent(*script, model=model, tools=[ACT], params=params)
    result = agent.run_sync("Go.")
    dropping, stripped = api.requests[2:]
    assert dropping["thinking"] == {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert api.headers[2]["anthropic-beta"] == BINDING_BETA and "Plan." in str(dropping)
    assert "Plan." not in str(stripped) and "Plan." in str(result.messages)


@pytest.mark.parametrize(
    ("params", "client_options"),
    [
        ({"betas": ["mine"]}, {}),
        ({"extra_headers": {"Anthropic-Beta": "mine"}}, {}),
        ({}, {"default_headers": {"anthropic-beta": "mine"}}),
    ],
)
def test_thinking_recovery_keeps_the_betas_of_the_user(params, client_options):
    api = ScriptedAPI([Thinking("Plan."), Call("act")], SIGNATURE_MISMATCH, "Ok.")
    Agent("claude-opus-5-6", tools=[ACT], params=params, client=api.client(**client_options)).run_sync("Go.")
    assert [headers["anthropic-beta"] for headers in api.headers] == ["mine", "mine", f"mine,{BINDING_BETA}"]


def test_thinking_recovery_strips_blocks_at_once_if_thinking_is_off():
    script = [Thinking("Plan."), Call("act")], SIGNATURE_MISMATCH, "Ok."
    agent, api = make_agent(*script, tools=[ACT], params={"thinking": {"type": "disabled"}})
    agent.run_sync("Go.")
    assert api.requests[2]["thinking"] == {"type": "disabled"} and "Plan." not in str(api.requests[2])


@pytest.mark.anyio
@pytest.mark.parametrize(("server_tools", "expected_choice"), [([], None), ([WEB_SEARCH], {"type": "none"})])
async def test_summary_request_keeps_the_prefix_and_emits_no_text(server_tools, expected_choice):
    agent, api = make_agent(
        Reply(Call("act"), usage={"input_tokens": 50_000}),
        "The summary.",
        '{"amount": 3}',
        tools=[ACT, *server_tools],
        system="Rules.",
        output=Total,
        limits=Limits(context_tokens=40_000),
    )
    emitted, result = await collect_events(agent.stream("Go."))
    first, summary, _ = api.requests
    assert (summary["tools"], summary["system"]) == (first["tools"], first["system"])
    assert summary.get("tool_choice") == expected_choice and "output_config" not in summary
    assert "cache_control" in summary["messages"][0]["content"][0] and "cache_control" not in summary
    assert "".join(event.text for event in filter_events(events.TextDelta, emitted)) == result.text == '{"amount": 3}'


@pytest.fixture
def encoded_messages(monkeypatch):
    encoded_messages, to_json = [], pydantic_core.to_json

    def record_messages(value, **options):
        if isinstance(value, dict) and value.keys() & {"role", "messages"}:
            encoded_messages.extend(value.get("messages", [value]))
        return to_json(value, **options)

    monkeypatch.setattr(pydantic_core, "to_json", record_messages)
    return encoded_messages


def test_a_prompt_does_not_encode_its_conversation_again(encoded_messages):
    agent, api = make_agent(*["Ok."] * 20, journal=MemoryJournal())
    for index in range(20):
        result = agent.run_sync(f"Prompt {index}.", conversation_id="chat")
    assert api.requests[-1]["messages"] == result.messages[:-1]
    assert len(result.messages) - 1 <= len(encoded_messages) <= 2 * len(result.messages)


def test_each_message_is_encoded_once_per_run(encoded_messages):
    agent, api = make_agent(by_turn(*[Call("act")] * 30, "Ok."), tools=[ACT])
    result = agent.run_sync("Go.")
    assert api.requests[-1]["messages"] == result.messages[:-1]
    assert len(result.messages) - 1 <= len(encoded_messages) <= 2 * len(result.messages)
