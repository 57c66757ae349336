"""With the real OpenTelemetry SDK. In a subprocess, since a process can set its provider only once."""

import json
import os
import subprocess
import sys

import anyio
import httpx2
import pytest
from anthropic import AsyncAnthropicVertex
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import MODEL, make_agent

from callstream import Agent, ModelError, ToolError, tool
from callstream.testing import Call, Fault, HttpError, Reply, ScriptedAPI, by_turn

CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


async def collect_spans():

    def look(what: str) -> str:
        with trace.get_tracer("app").start_as_current_span("query"):
            return "SECRET result"

    async def fail() -> None:
        raise ToolError("SECRET failure")

    child, _ = make_agent(by_turn("SECRET answer"))
    usage = {"input_tokens": 5, "cache_read_input_tokens": 100, "output_tokens": 7}
    calls = Call("look", {"what": "SECRET"}), Call("fail"), Call("helper", {"task": "SECRET"}), Call("SECRET")
    tools = [tool(look, read_only=True), fail, child.as_tool("helper", "Helps.")]
    agent, _ = make_agent(by_turn(Reply(*calls, usage=usage), "SECRET"), tools=tools, system="SECRET")
    await agent.run("Before any provider is set.")

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(agent.run, "SECRET prompt")
    http = httpx2.AsyncClient(transport=ScriptedAPI(Fault("drop"), HttpError(400)).transport())
    vertex = AsyncAnthropicVertex(region="global", project_id="dummy", access_token="dummy", http_client=http)
    with pytest.raises(ModelError):
        await Agent(MODEL, client=vertex).run("SECRET prompt")
    return [json.loads(s.to_json()) | {"scope": s.instrumentation_scope.name} for s in exporter.get_finished_spans()]


def run_traced_program(backend, capture_content):
    environment = {name: value for name, value in os.environ.items() if name != CAPTURE_VARIABLE}
    environment |= {CAPTURE_VARIABLE: capture_content} if capture_content else {}
    return subprocess.check_output([sys.executable, __file__, backend], env=environment, text=True)


def test_content_is_recorded_under_the_opt_in_variable():
    spans = json.loads(run_traced_program("asyncio", "SPAN_ONLY"))
    call = next(span["attributes"] for span in spans if span["name"] == "execute_tool look")
    assert json.loads(call["gen_ai.tool.call.arguments"]) == {"what": "SECRET"}
    assert call["gen_ai.tool.call.result"] == "SECRET result"
    requests = [span["attributes"] for span in spans if span["scope"] == "callstream"]
    request = next(item for item in requests if call["gen_ai.tool.call.id"] in item.get("gen_ai.input.messages", ""))
    prompt, calls, results = json.loads(request["gen_ai.input.messages"])
    assert prompt == {"role": "user", "parts": [{"type": "text", "content": "SECRET prompt"}]}
    call_id = call["gen_ai.tool.call.id"]
    assert calls["parts"][0] == {"type": "tool_call", "id": call_id, "name": "look", "arguments": {"what": "SECRET"}}
    assert results["parts"][0] == {"type": "tool_call_response", "id": call_id, "response": "SECRET result"}
    parts = [{"type": "text", "content": "SECRET"}]
    assert json.loads(request["gen_ai.system_instructions"]) == parts
    expected_output = [{"role": "assistant", "parts": parts, "finish_reason": "end_turn"}]
    assert json.loads(request["gen_ai.output.messages"]) == expected_output


@pytest.mark.parametrize(("backend", "capture_content"), [("asyncio", None), ("trio", "EVENT_ONLY")])
def test_spans_nest_under_concurrency_with_usage_and_without_content(backend, capture_content):
    output = run_traced_program(backend, capture_content)
    spans = json.loads(output)
    assert "SECRET" not in output

    def get_children(parent):
        return [span for span in spans if span["parent_id"] == (parent and parent["context"]["span_id"])]

    def build_tree(span):
        name = "sdk" if span["scope"].startswith(("anthropic", "com.anthropic")) else span["name"]
        return [
            name,
            span["attributes"].get("error.type") if name != "sdk" else None,
            *sorted(map(build_tree, get_children(span)), key=str),
        ]

    chat = [f"chat {MODEL}", None, ["sdk", None]]
    *runs, failed = get_children(None)
    assert [build_tree(run) for run in runs] == 3 * [
        [
            *("invoke_agent", None, chat, chat),
            ["execute_tool fail", "ToolError"],
            ["execute_tool helper", None, ["invoke_agent", None, chat]],
            ["execute_tool look", None, ["query", None]],
        ]
    ]
    assert build_tree(failed)[1] == "ModelError" and failed["status"] == {"status_code": "ERROR"}
    assert [request[1] for request in build_tree(failed)[2:]] == ["connection_error", "invalid_request_error"]
    assert {span["attributes"]["gen_ai.provider.name"] for span in [failed, *get_children(failed)]} == {"gcp.vertex_ai"}
    first = next(span["attributes"] for span in get_children(runs[0]) if span["name"] == chat[0])
    assert (first["gen_ai.usage.input_tokens"], first["gen_ai.usage.output_tokens"]) == (105, 7)
    assert first["gen_ai.response.id"].startswith("msg_") and first["gen_ai.response.model"] == MODEL
    assert first["gen_ai.response.finish_reasons"] == ["tool_use"]
    assert runs[0]["attributes"]["gen_ai.usage.input_tokens"] == 105 + 10 + 30


if __name__ == "__main__":
    print(json.dumps(anyio.run(collect_spans, backend=sys.argv[1])))
