"""Options that are validated when a tool is defined."""

import pytest

from callstream import Tool, ToolDefinitionError, tool

SCHEMA = {"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]}


def ask_user(question: str) -> str:
    return question


@pytest.mark.parametrize("option", ["external", "ends_run"])
def test_option_is_rejected_with_background(option):
    with pytest.raises(ToolDefinitionError, match=f"{option}=True .* background=True"):
        tool(tool(ask_user, background=True), **{option: True})


@pytest.mark.parametrize("option", ["external", "ends_run"])
def test_option_must_be_boolean(option):
    with pytest.raises(ToolDefinitionError, match=f"{option} must be True or False, got function"):
        tool(ask_user, **{option: lambda question: True})


def test_external_tool_is_never_read_only():
    assert not tool(ask_user, external=True, read_only=True).read_only


def test_reconfigured_tool_keeps_its_function_and_options():
    reconfigured = tool(tool(ask_user, external=True, ends_run=True), approval=True)
    assert (reconfigured.function, reconfigured.is_external, reconfigured.ends_run) == (ask_user, True, True)


def test_schema_tool_requires_a_handler_unless_it_is_external():
    external_tool = Tool.from_schema("ask_user", "Ask the user.", SCHEMA, external=True)
    assert external_tool.definition()["input_schema"]["required"] == ["question"]
    with pytest.raises(TypeError, match="no handler"):
        external_tool({"question": "Why?"})
    with pytest.raises(ToolDefinitionError, match=r"its handler is None.*external=True"):
        Tool.from_schema("ask_user", "Ask the user.", SCHEMA)
    with pytest.raises(ToolDefinitionError, match=r"its handler is None.*external=True"):
        tool(external_tool, external=False)


def test_read_only_none_means_false():
    tools = [tool(lambda: None, name="first", read_only=None), tool(lambda: None, name="second")]
    assert [each.read_only for each in tools] == [False, False]
