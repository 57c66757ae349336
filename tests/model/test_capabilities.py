"""One run's error changes other runs' requests only if a retry proved it to be a fact about the endpoint."""

import anthropic
import httpx2
import pytest
from support import MODEL, make_agent

from callstream import Agent, Approve, ModelError, tool
from callstream.journal import MemoryJournal
from callstream.testing import Call, HttpError, ScriptedAPI

TOO_COMPLEX = HttpError(400, "Schema is too complex for compilation.")
NO_CACHING = HttpError(400, "messages.0.content.0.text.cache_control: Extra inputs are not permitted")


def make_tools(count, **options):
    return [tool(lambda: "Done.", name=f"tool_{index}", **options) for index in range(count)]


def count_strict_tools(request):
    return sum(bool(definition.get("strict")) for definition in request["tools"])


@pytest.mark.parametrize("error", [TOO_COMPLEX, NO_CACHING, HttpError(400, "max_tokens: 128000 > 10, which is")])
def test_downgrade_is_discarded_if_the_retry_fails(error):
    agent, api = make_agent(lambda request: error if "Bad." in str(request) else "Ok.", tools=make_tools(4))
    agent.run_sync("Go.")
    with pytest.raises(ModelError):
        agent.run_sync("Bad.")
    agent.run_sync("Go.")
    assert api.requests[-1] == api.requests[0] and agent.not_strict == {}
    assert 3 < len(api.requests) <= 6


@pytest.mark.parametrize(
    "message",
    [
        "Tool 'check_grammar' not found in provided tools",
        "system.0.cache_control.ephemeral.tll: Extra inputs are not permitted",
    ],
)
def test_unrelated_error_is_not_retried(message):
    agent, api = make_agent(HttpError(400, message), "Ok.", tools=make_tools(1))
    with pytest.raises(ModelError):
        agent.run_sync("Go.")
    assert len(api.requests) == 1


def test_run_keeps_its_tools_after_another_run_confirms_a_downgrade():
    script = Call("tool_0", id="toolu_1"), TOO_COMPLEX, "Other run.", "Resumed.", "New run."
    agent, api = make_agent(*script, tools=make_tools(4, approval=True), journal=MemoryJournal())
    paused = agent.run_sync("Go.")
    agent.run_sync("Go.")
    agent.resume_sync(paused.run_id, decisions={"toolu_1": Approve()})
    agent.run_sync("Go.")
    assert [count_strict_tools(request) for request in api.requests] == [4, 4, 2, 4, 2]
    assert len(agent.not_strict) == 2


def test_downgraded_run_keeps_its_tools_when_a_new_agent_resumes_it():
    api = ScriptedAPI(TOO_COMPLEX, Call("tool_0", id="toolu_1"), "Resumed.")
    options = {"tools": make_tools(4, approval=True), "journal": MemoryJournal(), "client": api.client()}
    paused = Agent(MODEL, **options).run_sync("Go.")
    Agent(MODEL, **options).resume_sync(paused.run_id, decisions={"toolu_1": Approve()})
    assert [count_strict_tools(request) for request in api.requests] == [4, 2, 2]


def test_copy_of_an_agent_inherits_only_the_downgrades_that_apply_to_it():
    agent, api = make_agent(TOO_COMPLEX, lambda request: "Ok.", tools=make_tools(4), api={"max_tokens": 8192})
    agent.run_sync("Go.")
    api.requests.clear()
    agent.with_options(system="Be brief.").run_sync("Go.")
    agent.with_options(tools=make_tools(3)).run_sync("Go.")
    agent.with_options(model="claude-opus-4-7").run_sync("Go.")
    sent = [(request["max_tokens"], count_strict_tools(request)) for request in api.requests]
    assert sent == [(8192, 2), (8192, 3), (128_000, 4), (8192, 4)]


def test_client_subclass_gets_the_claude_api_limits_and_no_sdk_retries():
    api = ScriptedAPI(HttpError(500), "Ok.")

    class CompanyClient(anthropic.AsyncAnthropic):
        def __init__(self):
            http_client = httpx2.AsyncClient(transport=api.transport(), trust_env=False)
            super().__init__(api_key="dummy", base_url="http://scripted.invalid", http_client=http_client)

    client = CompanyClient()
    Agent("claude-opus-5-6", tools=make_tools(30), client=client).run_sync("Go.")
    assert count_strict_tools(api.requests[0]) == 30 and client.max_retries == 2
    assert [headers["x-stainless-retry-count"] for headers in api.headers] == ["0", "0"]
