"""Tools written for the SDK's runner, unchanged."""

import base64
import datetime
import itertools
import struct
import threading
import uuid
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated

import anyio
import pytest
from anthropic import beta_async_tool, beta_tool
from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool
from anthropic.tools import ToolError
from anthropic.tools.browser import BetaAbstractBrowserToolset20260801
from anthropic.tools.computer import BetaAsyncAbstractComputerToolset20260801
from anthropic.tools.memory import BetaAsyncLocalFilesystemMemoryTool, BetaLocalFilesystemMemoryTool
from pydantic import BaseModel, Field
from support import call_once, get_result_contents, make_agent

from callstream import Context, Limits, ToolDefinitionError, tool
from callstream.testing import Call, last_results

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1, 1)).decode()
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
BASH = {"type": "bash_20250124", "name": "bash"}


def make_image_block(data=PNG, media_type="image/png"):
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


class Stay(BaseModel):
    day: datetime.date
    nights: int = 1


@beta_tool
def book(stay: Stay) -> str:
    """Book a room.

    Args:
        stay: When.
    """
    return f"{stay.day:%A}, {stay.nights}"


@beta_async_tool(name="book", description="Book a room.")
async def book_async(stay: Stay) -> str:
    return book.func(stay)


@pytest.mark.parametrize("sdk_tool", [book, book_async])
def test_input_is_strict_typed_and_validated(sdk_tool):
    result, definition = call_once(sdk_tool, {"stay": {"day": "2027-01-04"}})
    assert result["content"] == "Monday, 1"
    assert (definition["name"], definition["description"], definition["strict"]) == ("book", "Book a room.", True)
    for input, expected_text in [
        ({}, "stay"),
        ({"stay": {"day": "2027-01-04"}, "room": 1}, "room"),
        ({"stay": {"day": "2027-01-04", "nigths": 3}}, "nigths"),
        ({"stay": {"day": "soon"}}, "stay.day"),
    ]:
        result, _ = call_once(sdk_tool, input)
        assert result["is_error"] and result["content"].startswith("Not run") and expected_text in result["content"]


def test_definition_fields_are_preserved_and_options_can_be_added():
    fields = {"cache_control": {"type": "ephemeral"}, "eager_input_streaming": True, "input_examples": [{"n": 1}]}

    @beta_tool(strict=False, **fields)
    def count(n: int) -> str:
        return str(n)

    _, definition = call_once(count, {"n": 1})
    assert fields.items() <= definition.items() and "strict" not in definition
    agent, api = make_agent(Call("tally", {"n": 1}), tools=[tool(count, name="tally", approval=True)])
    assert [call.name for call in agent.run_sync("Go.").pending] == ["tally"]
    assert api.requests[0]["tools"] == [{**definition, "name": "tally"}]


def test_composed_schema_allows_additional_properties():
    parts = [{"properties": {key: {"type": "integer"}}} for key in "ab"]
    converted = beta_tool(lambda **keys: str(keys), name="act", input_schema={"type": "object", "allOf": parts})
    assert call_once(converted, {"a": 1, "b": 2})[0]["content"] == "{'a': 1, 'b': 2}"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([{"type": "text", "text": "A"}, make_image_block()], [{"type": "text", "text": "A"}, make_image_block()]),
        (iter([{"type": "text", "text": ""}]), [{"type": "text", "text": "(no output)"}]),
        ([make_image_block(media_type="image/jpeg")], [make_image_block()]),
        ([make_image_block("AAAA")], "The image is not a readable PNG, JPEG, GIF or WebP file."),
        ([{"type": "tool_reference", "tool_name": "act"}], [{"type": "tool_reference", "tool_name": "act"}]),
        ([{"type": "row"}], '[{"type":"row"}]'),
        (None, "(no output)"),
    ],
)
def test_result_is_converted_to_content(value, expected):
    assert call_once(beta_tool(lambda: value, name="act"))[0]["content"] == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ToolError("No room."), "No room."),
        (ToolError([{"type": "text", "text": "See:"}, make_image_block()]), "See: [image]"),
        (KeyError("secret"), "The tool failed with KeyError."),
        (None, "The tool failed with ValueError."),
    ],
)
def test_only_a_tool_errors_text_reaches_the_model(error, expected):
    def act() -> str:
        raise error or Stay(day="secret")

    async def act_async() -> str:
        return act()

    for converted in (beta_tool(act), beta_async_tool(act_async)):
        result, _ = call_once(converted)
        assert result["is_error"] and result["content"] == expected


def test_sync_tools_run_concurrently():
    barrier = threading.Barrier(2, timeout=30)
    agent, api = make_agent([Call("meet")] * 2, "Done.", tools=[beta_tool(lambda: str(barrier.wait()), name="meet")])
    agent.run_sync("Go.")
    assert sorted(get_result_contents(api.requests[1])) == ["0", "1"]


@pytest.mark.anyio
async def test_context_manager_tools_are_entered_once():
    entered = []

    @beta_tool(name="first")
    @contextmanager
    def first():
        entered.append("first")
        yield lambda: "1"

    @beta_async_tool(input_schema={"type": "object", "properties": {}})
    @asynccontextmanager
    async def second():
        async def run() -> str:
            return "2"

        entered.append("second")
        yield run

    agent, api = make_agent([Call("first"), Call("second")] * 2, "Done.", tools=[first, second])
    await agent.run("Go.")
    assert get_result_contents(api.requests[1]) == ["1", "2"] * 2 and entered == ["first", "second"]


@pytest.mark.anyio
@pytest.mark.parametrize("kind", [BetaLocalFilesystemMemoryTool, BetaAsyncLocalFilesystemMemoryTool])
async def test_memory_commands_are_validated_and_keep_their_order(kind, tmp_path):
    def make_command(name, **fields):
        return Call("memory", {"command": name, "path": "/memories/n", **fields})

    edits = [make_command("str_replace", old_str=f"<{n}>", new_str=f"<{n + 1}>") for n in range(10)]
    invalid_calls = [
        make_command("create"),
        make_command("delete", force=True),
        make_command("wipe"),
        make_command("view", path="/elsewhere"),
    ]
    agent, api = make_agent(
        [make_command("create", file_text="<0>"), *edits, *invalid_calls], "Done.", tools=[kind(str(tmp_path))]
    )
    await agent.run("Go.")
    assert api.requests[0]["tools"] == [{"type": "memory_20250818", "name": "memory", **BREAKPOINT}]
    assert (tmp_path / "memories" / "n").read_text() == "<10>"
    failures = [result["content"] for result in last_results(api.requests[1]) if result.get("is_error")]
    for failure, expected_text in zip(
        failures, ["file_text", "force", "one of view, create", "must start with"], strict=True
    ):
        assert expected_text in failure


def make_builtin_tool(definition, handler):
    class BuiltinTool(BetaAsyncBuiltinFunctionTool):
        def to_dict(self):
            return definition

        async def call(self, input):
            return await handler()

    return BuiltinTool()


@pytest.mark.anyio
async def test_builtin_tools_share_their_order_within_a_run_and_not_across_runs():
    edit_count, both_editing, log = 0, anyio.Event(), []

    async def edit_file():
        nonlocal edit_count
        edit_count += 1
        if edit_count == 2:
            await anyio.wait_all_tasks_blocked()
            both_editing.set()
        await both_editing.wait()

    async def run_command():
        log.append(both_editing.is_set())

    editor = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}
    tools = [make_builtin_tool(editor, edit_file), make_builtin_tool(BASH, run_command)]
    async with anyio.create_task_group() as tasks:
        for _ in range(2):
            tasks.start_soon(make_agent([Call(editor["name"]), Call("bash")], "Done.", tools=tools)[0].run, "Go.")
    assert log == [True, True]


def test_image_block_accepts_a_path_as_data(tmp_path):
    (path := tmp_path / "chart.png").write_bytes(base64.b64decode(PNG))
    assert call_once(beta_tool(lambda: [make_image_block(path)], name="act"))[0]["content"] == [make_image_block()]


def test_handler_receives_the_generated_default_that_was_displayed():
    @beta_tool
    def create_order(order_id: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)]) -> str:
        return str(order_id)

    converted = tool(create_order)
    resolved = converted.input_schema.resolve({})
    assert converted.bind_handler(resolved.arguments, Context(None))() == resolved.display_arguments["order_id"]


def test_endless_iterator_is_truncated():
    result, _ = call_once(beta_tool(lambda: itertools.count(), name="act"), limits=Limits(result_chars=200))
    assert result["content"].startswith("[0,1,2,") and "remaining items not read" in result["content"]


@pytest.mark.anyio
async def test_builtin_tool_subclass_runs_calls_in_order():
    log = []

    class Bash(BetaAsyncBuiltinFunctionTool):
        def to_dict(self):
            return BASH

        async def call(self, input):
            log.append(input["command"])
            await anyio.lowlevel.checkpoint()
            log.append("end")

    calls = [Call("bash", {"command": command}) for command in "ab"]
    agent, api = make_agent(calls, "Done.", tools=[tool(tool(Bash()), timeout=5)])
    await agent.run("Go.")
    assert api.requests[0]["tools"] == [BASH | BREAKPOINT] and log == ["a", "end", "b", "end"]
    with pytest.raises(ToolDefinitionError, match="Anthropic defines its name"):
        tool(Bash(), name="shell")


class Browser(BetaAbstractBrowserToolset20260801):
    def _browser_state(self, context): ...


class Computer(BetaAsyncAbstractComputerToolset20260801): ...


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Browser, "toolsets are not supported"),
        (Computer, "toolsets are not supported"),
        (lambda: {"type": "browser_toolset_20260801"}, "toolsets are not supported"),
        (lambda: {"type": "computer_toolset_20260801"}, "toolsets are not supported"),
        (lambda: BASH, "a dict has no handler"),
        (lambda: {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}, "a dict has no handler"),
        (lambda: {"type": "memory_20250818", "name": "memory"}, "a dict has no handler"),
    ],
)
def test_tool_without_handler_is_rejected(make, message):
    with pytest.raises(ToolDefinitionError, match=message):
        make_agent(tools=[make()])
