import json
import logging
import re
from typing import Annotated, Any

import anyio
import pytest
from pydantic import BaseModel, Field
from support import MODEL, ROOT, call_once, make_agent

from callstream import Agent, ModelError, Tool, ToolDefinitionError, tool
from callstream.testing import HttpError

TOO_COMPLEX = HttpError(400, "Schema is too complex for compilation.")


class Node(BaseModel):
    children: list[Node]


def make_typed_tool(hint):
    def handler(value): ...

    handler.__annotations__ = {"value": hint}
    return tool(handler)


def make_sized_tool(name, optional=0, unions=0, **options):
    properties = {f"o{n}": {"type": "string"} for n in range(optional)}
    required = {f"u{n}": {"type": ["string", "null"]} for n in range(unions)}
    schema = {"type": "object", "properties": properties | required, "required": list(required)}
    return Tool.from_schema(name, "", schema, print, **options)


def get_strict_names(request):
    return [definition["name"] for definition in request["tools"] if definition.get("strict")]


def test_constraints_move_into_the_description():
    target = make_typed_tool(Annotated[list[Annotated[str, Field(pattern="^a+$", max_length=3)]], Field(min_length=2)])
    assert target.definition()["input_schema"]["properties"]["value"] == {
        "type": "array",
        "items": {"type": "string", "pattern": "^a+$", "description": 'Must also satisfy: {"maxLength":3}'},
        "minItems": 1,
        "description": 'Must also satisfy: {"minItems":2}',
    }


@pytest.mark.parametrize(
    ("hint", "value", "reason"),
    [
        (dict[str, int], {"a": 1}, "value allows arbitrary keys"),
        (list[Any], [1, {}], "value[] allows any value"),
        (Node, {"children": [{"children": []}]}, "value.children[] is recursive"),
    ],
)
def test_unsupported_schema_is_sent_non_strict(hint, value, reason, caplog):
    caplog.set_level(logging.INFO, "callstream")
    target = make_typed_tool(hint)
    result, definition = call_once(target, {"value": value})
    assert target.not_strict_because == reason
    assert "strict" not in definition and not result.get("is_error")
    assert sum(reason in line for line in caplog.messages) == 1


@pytest.mark.parametrize(
    ("tools", "relaxed"),
    [
        ([make_sized_tool("reader", read_only=True), *(make_sized_tool(f"t{n}") for n in range(20))], {"reader"}),
        ([make_sized_tool("big", 20), *(make_sized_tool(f"t{n}", 3) for n in range(8))], {"big"}),
        ([make_sized_tool("a", 13), make_sized_tool("b", 13, read_only=True)], {"b"}),
        ([make_sized_tool("a", 13, read_only=True, strict=True), make_sized_tool("b", 13)], {"b"}),
        ([make_sized_tool("a", unions=9), make_sized_tool("b", 12, 8), make_sized_tool("c", 12, 8)], {"a"}),
    ],
)
def test_as_few_tools_as_possible_are_relaxed(tools, relaxed):
    agent, api = make_agent("Ok.", tools=tools)
    agent.run_sync("Go.")
    assert set(agent.not_strict) == relaxed
    assert len(api.requests) == 1 and len(get_strict_names(api.requests[0])) == len(tools) - len(relaxed)


def test_newer_models_have_higher_strict_limits():
    agent, _ = make_agent("Ok.", model="claude-opus-5-6", tools=[make_sized_tool(f"t{n}", 5, 5) for n in range(30)])
    assert agent.run_sync("Go.").text == "Ok." and agent.not_strict == {}


def test_strict_true_beyond_the_limits_is_a_definition_error():
    with pytest.raises(ToolDefinitionError, match="25 optional"):
        Agent(MODEL, tools=[make_sized_tool("a", 25, strict=True)])


@pytest.mark.parametrize("max_strict_tools", [0, 1, 5, 10, 19])
def test_complexity_rejection_disables_strict_for_later_runs(max_strict_tools):
    def build_reply(request):
        return TOO_COMPLEX if len(get_strict_names(request)) > max_strict_tools else "Ok."

    agent, api = make_agent(build_reply, tools=[make_sized_tool(f"t{n}", 1) for n in range(20)])
    agent.run_sync("Go.")
    request_count = len(api.requests)
    agent.run_sync("Go.")
    assert 2 <= request_count <= 5 and len(api.requests) == request_count + 1
    assert json.dumps(api.requests[-1]["tools"]) == json.dumps(api.requests[-2]["tools"])


def test_relaxing_costs_at_most_four_extra_requests():
    agent, api = make_agent(
        lambda request: TOO_COMPLEX, tools=[make_sized_tool(f"t{n}") for n in range(20)], output=int
    )
    with pytest.raises(ModelError, match="too complex"):
        agent.run_sync("Go.")
    assert len(api.requests) == 5


def test_a_platform_without_strict_costs_one_extra_request():
    rejection = HttpError(400, "tools.0.custom.strict: Extra inputs are not permitted")
    agent, api = make_agent(rejection, "Ok.", tools=[make_sized_tool(f"t{n}") for n in range(20)])
    agent.run_sync("Go.")
    assert get_strict_names(api.requests[1]) == []


@pytest.mark.anyio
async def test_concurrent_rejections_disable_strict_once():
    def build_reply(request):
        return TOO_COMPLEX if len(get_strict_names(request)) > 10 else "Ok."

    agent, _ = make_agent(build_reply, tools=[make_sized_tool(f"t{n}") for n in range(20)])
    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(agent.run, "Go.")
    assert len(agent.not_strict) == 10


def test_every_recorded_server_produces_a_valid_request(recordings):
    total = expressible = 0
    for path in (recordings / "tool-schemas").glob("*.json"):
        definitions = json.loads(path.read_text())
        tools = [Tool.from_schema(t["name"], t["description"], t["input_schema"], print) for t in definitions]
        agent, api = make_agent("Ok.", tools=tools)
        agent.run_sync("Go.")
        assert api.refusals == [], path.name
        for target in tools:  # Only 20 tools of a request are strict, so check each strict schema separately too.
            single_tool_agent, api = make_agent("Ok.", tools=[target], model="claude-opus-5-6")
            single_tool_agent.run_sync("Go.")
            assert api.refusals == [], target.name
        total += len(tools)
        expressible += sum(target.not_strict_because is None for target in tools)
    assert total == 277
    assert re.search(rf"\b{expressible} of 277\b", (ROOT / "docs" / "tools.md").read_text()), expressible
