import base64
import itertools
import os
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager

import mcp
import pytest
from mcp import types
from mcp.server.lowlevel import Server
from support import ROOT, assert_sendable, get_result_contents, make_agent

from callstream import ToolDefinitionError, events, tool
from callstream.mcp import mcp_tools
from callstream.testing import Call, last_results

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])  # Each server process takes 1 s to start.

SERVER_PATH = str(ROOT / "tests" / "mcp_server.py")
EMPTY_SCHEMA = {"type": "object", "properties": {}}
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1, 1)).decode()


def make_remote_tool(name, schema=EMPTY_SCHEMA, **fields):
    return types.Tool(name=name, input_schema=schema, **fields)


def make_text(text):
    return types.TextContent(text=text)


def make_client(*tools, response=None, page_size=100):
    """Return a client of a server that lists `tools` and responds to each call with `response` or the tool's name."""

    async def list_tools(ctx, params):
        start = int((params and params.cursor) or 0)
        end = start + page_size
        return types.ListToolsResult(tools=tools[start:end], next_cursor=str(end) if end < len(tools) else None)

    async def call_tool(ctx, params):
        if isinstance(response, Exception):
            raise response
        return response or types.CallToolResult(content=[make_text(params.name)])

    return mcp.Client(Server("test", on_list_tools=list_tools, on_call_tool=call_tool))


async def run_calls(tools, *calls):
    agent, api = make_agent(list(calls), "Done.", tools=tools)
    assert (await agent.run("Go.")).text == "Done."
    return last_results(api.requests[-1])


async def get_result_block(response):
    async with make_client(make_remote_tool("act"), response=response) as client:
        return (await run_calls(await mcp_tools(client), Call("act")))[0]


@contextmanager
def start_server(transport):
    """Yield the arguments with which `mcp.Client` connects to mcp_server.py."""
    if transport == "stdio":
        yield {"server": mcp.StdioServerParameters(command=sys.executable, args=[SERVER_PATH])}
        return
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        with subprocess.Popen(
            [sys.executable, SERVER_PATH, str(listener.fileno())], pass_fds=[listener.fileno()]
        ) as child:
            listener.close()
            try:
                yield {"server": url, "keep_open_on_network_error": True}
            finally:
                child.kill()


@asyncio_only
async def test_git_server_over_stdio(tmp_path, anyio_backend):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "a.txt").write_text("a")
    server = mcp.StdioServerParameters(
        command=sys.executable, args=["-m", "mcp_server_git", "-r", str(tmp_path)], env={"HOME": os.devnull}
    )
    repo = {"repo_path": str(tmp_path)}
    async with mcp.Client(server) as client:
        tools = {converted.name: converted for converted in await mcp_tools(client, trust_hints=True, lock="git")}
        assert tools.keys() == {remote.name for remote in (await client.list_tools()).tools}
        assert tools["git_status"].read_only and not tools["git_add"].read_only
        added, status, invalid, failed = await run_calls(
            tools.values(),
            Call("git_add", {**repo, "files": ["a.txt"]}),
            Call("git_status", repo),
            Call("git_add", {**repo, "files": "a.txt"}),
            Call("git_show", {**repo, "revision": "nowhere"}),
        )
    assert "is_error" not in added and "new file:   a.txt" in status["content"]
    assert invalid["content"].startswith("Not run: invalid input") and failed["is_error"]


@asyncio_only
@pytest.mark.parametrize(("transport", "mode"), [("stdio", "auto"), ("http", "auto"), ("http", "legacy")])
async def test_progress_cancellation_and_exit_of_server_process(transport, mode, anyio_backend):
    with start_server(transport) as settings:
        async with mcp.Client(**settings, mode=mode) as client:
            tools = await mcp_tools(client)
            assert (await run_calls(tools, Call("split", {"text": "a b"})))[0]["content"] == "a\nb"

            agent, _ = make_agent(Call("hang", id="toolu_1"), tools=tools)
            async with agent.stream("Go.") as run:
                async for event in run:
                    if isinstance(event, events.ToolProgress):
                        break
            assert event == events.ToolProgress("toolu_1", "hang", "Halfway.", 1, 2)
            assert_sendable(run.messages)
            assert (await run_calls(tools, Call("wait_for_cancellation")))[0]["content"] == "It was cancelled."

            (exit_result,) = await run_calls(tools, Call("die"))
            assert exit_result["is_error"] and "ConnectionClosedError. Outcome unknown" in exit_result["content"]
            assert (await run_calls(tools, Call("split", {"text": "a"})))[0]["is_error"]


async def test_paginated_listing_has_unique_names_in_stable_order():
    names = ["a.b", "a_b", "a/b", "files.read", "x" * 200, "x" * 201, "天气", "时间"]
    async with make_client(*map(make_remote_tool, names), page_size=3) as client:
        tools = await mcp_tools(client, "fs")
        results = await run_calls(tools, *[Call(converted.name) for converted in tools])
    assert [result["content"] for result in results] == sorted(names)
    assert (tools[2].name, tools[3].name) == ("fs_a_b", "fs_files_read")
    async with make_client(*map(make_remote_tool, names[::-1])) as client:
        assert [converted.name for converted in await mcp_tools(client, "fs")] == [
            converted.name for converted in tools
        ]


async def test_cyclic_or_endless_pagination_terminates():
    def make_server(cursors):
        async def list_tools(ctx, params):
            return types.ListToolsResult(tools=[make_remote_tool("act")], next_cursor=str(next(cursors)))

        return Server("test", on_list_tools=list_tools)

    async with mcp.Client(make_server(itertools.cycle("ab"))) as client:
        assert [converted.name for converted in await mcp_tools(client)] == ["act"]
    async with mcp.Client(make_server(itertools.count())) as client:
        with pytest.raises(ToolDefinitionError, match="had not ended after 1000 pages"):
            await mcp_tools(client)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"a": {"type": "text"}}},
        {"type": "object", "properties": {"a": {"$ref": "#/$defs/missing"}}},
        {"type": "object", "properties": {"a": {"type": "string", "pattern": "("}}},
    ],
)
async def test_invalid_tool_is_logged_and_omitted(schema, caplog):
    async with make_client(make_remote_tool("bad", schema), make_remote_tool("good")) as client:
        (converted,) = await mcp_tools(client)
        assert (await run_calls([converted], Call("good")))[0]["content"] == "good"
    assert "mcp_tool_skipped tool='bad'" in caplog.text


async def test_invalid_listing_error_names_the_path():
    async def corrupt_listing(ctx, call_next):
        result = await call_next(ctx)
        return {**result, "tools": [{"name": "bad", "inputSchema": {}}]} if ctx.method == "tools/list" else result

    client = make_client(make_remote_tool("act"))
    client.server.middleware.append(corrupt_listing)
    async with client:
        with pytest.raises(ToolDefinitionError, match=r"breaks the protocol at 'tools\.0\.inputSchema\.type'"):
            await mcp_tools(client)


async def test_hints_require_trust_hints_and_options_override_them():
    reads = make_remote_tool("reads", annotations=types.ToolAnnotations(read_only_hint=True))
    sets = make_remote_tool("sets", annotations=types.ToolAnnotations(idempotent_hint=True))
    async with make_client(reads, sets, make_remote_tool("acts")) as client:

        async def get_flags(**options):
            return [
                (converted.read_only, converted.options["idempotent"])
                for converted in await mcp_tools(client, **options)
            ]

        assert await get_flags() == [(False, False)] * 3
        assert await get_flags(trust_hints=True) == [(False, False), (True, False), (False, True)]
        assert await get_flags(trust_hints=True, read_only=False, idempotent=False) == [(False, False)] * 3
        with pytest.raises(ToolDefinitionError, match="'aproval' is not an option"):
            await mcp_tools(client, aproval=True)


async def test_approval_for_all_tools_or_for_one():
    async with make_client(make_remote_tool("act", annotations=types.ToolAnnotations(read_only_hint=True))) as client:
        for_all = await mcp_tools(client, trust_hints=True, approval=True)
        for tools in (for_all, [tool(converted, approval=True) for converted in await mcp_tools(client)]):
            agent, _ = make_agent(Call("act"), tools=tools)
            assert [call.name for call in (await agent.run("Go.")).pending] == ["act"]


async def test_images_and_resources():
    def make_resource(**fields):
        kind = types.TextResourceContents if "text" in fields else types.BlobResourceContents
        return types.EmbeddedResource(resource=kind(uri="file:///a", **fields))

    content = [
        types.ImageContent(data=PNG, mime_type="image/jpeg"),
        make_resource(blob=base64.b64encode(b"%PDF-1.7").decode(), mime_type="application/pdf"),
        make_resource(text="Words."),
        make_resource(blob=base64.b64encode(b"a,b").decode(), mime_type="text/csv"),
        types.ResourceLink(uri="file:///b", name="b"),
        types.ImageContent(data="AAAA", mime_type="image/svg+xml"),
        types.AudioContent(data="AAAA", mime_type="audio/wav"),
        make_text(""),
    ]
    image, document, *texts = (await get_result_block(types.CallToolResult(content=content)))["content"]
    assert image["source"] == {"type": "base64", "media_type": "image/png", "data": PNG}
    assert document["source"]["media_type"] == "application/pdf"
    assert [block["text"] for block in texts] == [
        "[Resource file:///a]\nWords.",
        "a,b",
        "[Link to resource file:///b: b]",
        "[Left out: image (image/svg+xml). The image is not a readable PNG, JPEG, GIF or WebP file.]",
        "[Left out: audio (audio/wav). The model cannot read this type.]",
        "(no output)",
    ]


@pytest.mark.parametrize(
    ("texts", "data", "expected"),
    [
        ([], {"n": 1}, '{"n":1}'),
        (['{ "n": 1 }'], {"n": 1}, '{ "n": 1 }'),
        (["1"], {"result": "1"}, "1"),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        (["Found one."], {"result": [7]}, 'Found one.\n{"result":[7]}'),
        ([], {"result": []}, '{"result":[]}'),
        ([], None, "(no output)"),
    ],
)
async def test_structured_content_is_sent_once(texts, data, expected):
    response = types.CallToolResult(content=list(map(make_text, texts)), structured_content=data)
    assert (await get_result_block(response))["content"] == expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (
            types.CallToolResult(
                content=[make_text("No."), types.ImageContent(data=PNG, mime_type="image/png")], is_error=True
            ),
            "No.",
        ),
        (types.CallToolResult(content=[], is_error=True), "The MCP server reported an error, without a message."),
        (mcp.MCPError(types.INVALID_PARAMS, "No such id."), "The MCP server refused the call: No such id."),
        (
            mcp.MCPError(types.INTERNAL_ERROR, "Disk full.", {"free_bytes": 0}),
            'The MCP server reported error -32603: Disk full. {"free_bytes":0}\n'
            "Outcome unknown: it may have taken effect.",
        ),
    ],
)
async def test_error_text_reaches_the_model(response, expected):
    result = await get_result_block(response)
    assert result["is_error"] and result["content"] == expected


@pytest.mark.parametrize(
    ("data", "content_type", "expected"),
    [
        ("Grüße, 9 €".encode("iso-8859-15"), 'Text/Plain; Charset="ISO-8859-15"', "Grüße, 9 €"),
        ("<a>東京</a>".encode("shift_jis"), "application/xml;charset=Shift_JIS", "<a>東京</a>"),
        ("é".encode("utf-16"), "text/plain", "é"),
        ("[1]".encode("utf-8-sig"), "application/ld+json; charset=utf-8", "[1]"),
        (b"caf\xe9", "text/plain", "[This text is not valid Unicode. Undecodable bytes appear as U+FFFD.]\ncaf\ufffd"),
        (
            b"abc",
            "text/plain; charset=hex",
            "[This text has the unknown charset 'hex' and was read as UTF-8. Undecodable bytes appear as U+FFFD.]\nabc",
        ),
    ],
)
async def test_text_blob_is_decoded_with_its_charset(data, content_type, expected):
    resource = types.BlobResourceContents(uri="file:///a", blob=base64.b64encode(data).decode(), mime_type=content_type)
    response = types.CallToolResult(content=[types.EmbeddedResource(resource=resource)])
    assert (await get_result_block(response))["content"] == expected


async def test_result_that_violates_output_schema_reaches_the_model():
    remote = make_remote_tool("act", output_schema={"type": "object", "required": ["id"]})
    async with make_client(remote, response=types.CallToolResult(content=[make_text("Saved.")])) as client:
        (result,) = await run_calls(await mcp_tools(client), Call("act"))
        assert (result["content"], result.get("is_error")) == ("Saved.", None)
        with pytest.raises(RuntimeError, match="output schema"):  # The program's own calls are still validated.
            await client.call_tool("act")


async def test_closed_or_foreign_loop_client_gives_named_error():
    async with make_client(make_remote_tool("act")) as client:
        tools = await mcp_tools(client)
        agent, api = make_agent(Call("act"), "Done.", tools=tools)
        agent.run_sync("Go.")
        assert "on another event loop" in get_result_contents(api.requests[-1])[0]
        with pytest.raises(TypeError, match="not ClientSession"):
            await mcp_tools(client.session)
    assert "closed its MCP client" in (await run_calls(tools, Call("act")))[0]["content"]


@asyncio_only
async def test_task_only_tool_is_omitted(anyio_backend):
    client = make_client(
        make_remote_tool("slow", execution=types.ToolExecution(task_support="required")), make_remote_tool("act")
    )
    async with mcp.Client(client.server, mode="legacy") as client:
        assert [converted.name for converted in await mcp_tools(client)] == ["act"]


def test_missing_extra_error_names_the_extra():
    code = "import sys; sys.modules['mcp'] = None; import callstream.mcp"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "callstream[mcp]" in process.stderr
