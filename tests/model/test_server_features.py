"""Server tools, tool search, calls from code execution, and compaction."""

import json

import anthropic
import httpx2
import pytest
from support import MODEL, get_result_contents, make_agent

from callstream import Agent, Approve, Document, ModelError, Tool, ToolDefinitionError, Usage, tool
from callstream.testing import Call, HttpError, Raw, Reply, ScriptedAPI, last_results, refusal

CODE = {"type": "code_execution_20260120", "name": "code_execution"}
SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
PROGRAM = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "..."}}
OUTPUT = {"type": "code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": {"stdout": "6"}}
SUMMARY = {"type": "compaction", "content": "So far.", "encrypted_content": "opaque"}


def double(n: int) -> int:
    return 2 * n


def make_code_call(n, name="double"):
    caller = {"type": CODE["type"], "tool_id": PROGRAM["id"]}
    return {"type": "tool_use", "id": f"toolu_{n}", "name": name, "input": {"n": n}, "caller": caller}


def get_blocks(request):
    contents = [message["content"] for message in request["messages"]]
    return [block for content in contents if isinstance(content, list) for block in content]


def get_marked_texts(request):
    return [block.get("text") for block in get_blocks(request) if "cache_control" in block]


def test_a_deferred_tool_is_found_and_called_and_the_tool_list_never_changes():
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": SEARCH["name"], "input": {"query": "double"}}
    references = [{"type": "tool_reference", "tool_name": "double"}]
    found = {"type": "tool_search_tool_result", "tool_use_id": "srvtoolu_1", "content": {"tool_references": references}}
    tools = [SEARCH, tool(double, defer_loading=True)]
    agent, api = make_agent([search, found, Call("double", {"n": 2})], "Four.", tools=tools)
    assert agent.run_sync("Go.").usage.tool_calls == 1
    first, second = api.requests
    assert first["tools"] == second["tools"] and first["tools"][0] == {**SEARCH, "cache_control": {"type": "ephemeral"}}
    assert first["tools"][1]["defer_loading"] and first["tools"][1]["strict"]
    assert second["messages"][1]["content"][:2] == [search, found] and get_result_contents(second) == ["4"]


def test_deferred_tools_count_against_the_strict_limits():
    agent, api = make_agent(
        "Ok.", tools=[SEARCH, *[tool(double, name=f"t{n}", defer_loading=True) for n in range(300)]]
    )
    agent.run_sync("Go.")
    assert len(agent.not_strict) == 280 and not api.refusals


@pytest.mark.parametrize(
    ("tools", "problem"),
    [
        ([tool(double, defer_loading=True)], "Every tool sets defer_loading"),
        ([SEARCH, tool(double, defer_loading=True, cache_control={"type": "ephemeral"})], "'double' sets both"),
    ],
)
def test_deferring_that_the_api_would_reject_fails_at_definition(tools, problem):
    with pytest.raises(ToolDefinitionError, match=problem):
        make_agent(tools=tools)


def test_calls_from_code_are_validated_and_answered_in_their_container():
    def report(n: int) -> Document:
        return Document(f"Report {n}.")

    tools = [CODE, *[tool(function, allowed_callers=[CODE["type"]]) for function in (double, report)]]
    agent, api = make_agent(
        Reply(PROGRAM, make_code_call(1), make_code_call("x"), container={"id": "box"}),
        make_code_call(2, "report"),
        [OUTPUT, "Six."],
        tools=tools,
    )
    assert agent.run_sync("Go.").text == "Six."
    assert [request.get("container") for request in api.requests] == [None, "box", "box"]
    assert api.requests[1]["messages"][1]["content"][1] == make_code_call(1)
    doubled, invalid = get_result_contents(api.requests[1])
    assert doubled == "2" and invalid.startswith("Not run: invalid input")
    assert get_result_contents(api.requests[2]) == [[{"type": "text", "text": "Report 2."}]]
    assert agent.not_strict == dict.fromkeys(["double", "report"], "it can be called from code execution")
    with pytest.raises(ToolDefinitionError, match="strict=True, but it can be called from code execution"):
        tool(double, allowed_callers=[CODE["type"]], strict=True)


@pytest.mark.parametrize(
    ("allowed", "direct_runs", "code_runs"),
    [(None, True, False), (["code_execution_20260521"], False, True), (["direct", CODE["type"]], True, True)],
)
def test_a_call_runs_only_for_an_allowed_caller(allowed, direct_runs, code_runs):
    tools = [CODE, tool(double, **({"allowed_callers": allowed} if allowed else {}))]
    agent, api = make_agent([Call("double", {"n": 1}), PROGRAM, make_code_call(1)], [OUTPUT, "Done."], tools=tools)
    agent.run_sync("Go.")
    assert [content == "2" for content in get_result_contents(api.requests[1])] == [direct_runs, code_runs]


@pytest.mark.parametrize("on_foundry", [False, True])
def test_no_breakpoint_goes_on_a_call_from_code_or_its_result(on_foundry):
    api = ScriptedAPI(
        ["Coding.", PROGRAM, make_code_call(0)], [make_code_call(n) for n in range(1, 13)], [OUTPUT, "Done."]
    )
    http = httpx2.AsyncClient(transport=api.transport())
    foundry = anthropic.AsyncAnthropicFoundry(api_key="dummy", base_url="http://foundry.invalid", http_client=http)
    tools = [CODE, tool(double, allowed_callers=[CODE["type"]])]
    assert Agent(MODEL, tools=tools, client=foundry if on_foundry else api.client()).run_sync("Go.").text == "Done."
    assert get_marked_texts(api.requests[-1]) == ["Coding."] and not api.refusals


@pytest.mark.parametrize("marked", [1, 2])
def test_the_scripted_api_rejects_a_breakpoint_on_a_call_from_code_or_its_result(marked):
    call = make_code_call(1)
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "2"}
    turns = [("user", "Go."), ("assistant", [PROGRAM, call]), ("user", [result])]
    request = {"messages": [{"role": role, "content": content} for role, content in turns]}
    assert refusal(request) is None
    request["messages"][marked]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    assert "a call from code" in refusal(request)


def test_a_new_run_finds_the_container_of_code_that_is_still_waiting():
    tools = [CODE, tool(double, allowed_callers=[CODE["type"]])]
    script = Reply(PROGRAM, make_code_call(1), container={"id": "box"}), HttpError(401), [OUTPUT, "Two."], "Hello."
    agent, api = make_agent(*script, tools=tools)
    with pytest.raises(ModelError) as raised:
        agent.run_sync("Go.")
    agent.run_sync("Hi.", history=agent.run_sync(None, history=raised.value.messages).messages)
    assert [request.get("container") for request in api.requests] == [None, "box", "box", None]


def test_a_container_with_skills_keeps_them():
    skills = {"skills": [{"type": "anthropic", "skill_id": "xlsx"}]}
    script = Reply(PROGRAM, stop="pause_turn", container={"id": "box"}), [OUTPUT, "Done."]
    agent, api = make_agent(*script, tools=[CODE], params={"container": skills})
    agent.run_sync("Go.")
    assert [request["container"] for request in api.requests] == [skills, {**skills, "id": "box"}]


@pytest.mark.parametrize("pauses", [False, True])
def test_compaction_is_echoed_and_counted(pauses):
    compacting = {"type": "compaction", "input_tokens": 900, "output_tokens": 50, "cache_read_input_tokens": 7}
    answering = {"input_tokens": 60, "output_tokens": 5}
    call, zero_usage = Call("double", {"n": 1}), {"input_tokens": 0, "output_tokens": 0}
    script = [Reply(SUMMARY, call, usage={**answering, "iterations": [compacting, {"type": "message", **answering}]})]
    if pauses:
        script = [Reply(SUMMARY, stop="compaction", usage={**zero_usage, "iterations": [compacting]})]
        script += [Reply(call, usage=answering)]
    edits = [{"type": "clear_tool_uses_20250919"}, {"type": "compact_20260112", "pause_after_compaction": pauses}]
    params = {"betas": ["context-management-2025-06-27", "compact-2026-01-12"], "context_management": {"edits": edits}}
    agent, api = make_agent(*script, Reply("Two.", usage=answering), tools=[double], params=params)
    result = agent.run_sync("Go.")
    assert result.text == "Two." and SUMMARY in get_blocks(api.requests[-1])
    assert result.usage == Usage(len(api.requests), 1020, 60, cache_read_input_tokens=7, tool_calls=1)
    assert all(request["context_management"] == {"edits": edits} for request in api.requests)
    assert all(headers["anthropic-beta"].split(",") == params["betas"] for headers in api.headers)


def load_recorded_streams(recordings, *names):
    return [Raw((recordings / "streams" / f"{name}.sse").read_bytes()) for name in names]


def test_recorded_calls_from_code(recordings):
    script = load_recorded_streams(
        recordings, *[f"vercel-programmatic-tool-calling-1-t{turn}" for turn in (0, 1, 2, 14)]
    )
    schema = {"type": "object", "properties": {"player": {"type": "string"}}}
    roll = Tool.from_schema("rollDie", "", schema, lambda input: input, allowed_callers=["code_execution_20250825"])
    agent, api = make_agent(*script, tools=[CODE, roll])
    assert agent.run_sync("Play.").stop_reason == "end_turn"
    players = [json.loads(result["content"])["player"] for r in api.requests for result in last_results(r)]
    assert players == ["player1", "player2", "player1"]
    assert all(request["container"].startswith("container_") for request in api.requests[1:])


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("vercel-compaction-1", (60_385 + 612, 522 + 2819, 0)),
        ("pydantic-compaction-usage-with-cache-streaming", (100 + 181, 83 + 8, 55_096)),
        ("pydantic-advisor-tool-stream", (1128 + 2543 + 1283, 135 + 18 + 10, 0)),
    ],
)
def test_recorded_usage_includes_every_iteration(recordings, name, counts):
    usage = make_agent(*load_recorded_streams(recordings, name))[0].run_sync("Go.").usage
    assert (usage.input_tokens, usage.output_tokens, usage.cache_read_input_tokens) == counts


def test_a_call_from_code_that_waits_for_approval_resumes_in_its_container():
    tools = [CODE, tool(double, allowed_callers=[CODE["type"]], approval=True)]
    agent, api = make_agent(Reply(PROGRAM, make_code_call(3), container={"id": "box"}), [OUTPUT, "Six."], tools=tools)
    assert agent.resume_sync(agent.run_sync("Go."), decisions={"toolu_3": Approve()}).text == "Six."
    assert api.requests[1]["container"] == "box" and get_result_contents(api.requests[1]) == ["6"]
