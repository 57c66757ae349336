"""The SDK's real cloud clients, with dummy credentials, on a transport that uses each platform's wire format."""

import base64
import json
import os
import struct
import zlib

import anthropic
import httpx2
import pytest
from support import collect_events, filter_events, get_result_contents

from callstream import Agent, ModelError, events, tool
from callstream.testing import Call, Fault, Reply, ScriptedAPI, Thinking, by_turn

pytestmark = pytest.mark.anyio

AWS = {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "us-east-1"}
CLIENTS = {
    "bedrock": (anthropic.AsyncAnthropicBedrock, AWS, "us.anthropic.claude-haiku-4-5-20251001-v1:0"),
    "mantle": (anthropic.AsyncAnthropicBedrockMantle, AWS, "anthropic.claude-haiku-4-5"),
    "vertex": (
        anthropic.AsyncAnthropicVertex,
        {"region": "global", "project_id": "shop", "access_token": "dummy"},
        "claude-haiku-4-5@20251001",
    ),
    "foundry": (anthropic.AsyncAnthropicFoundry, {"api_key": "dummy"}, "claude-haiku-4-5"),
}
ADD_THEN_ANSWER = by_turn([Thinking("Sum."), Call("add", {"a": 1, "b": 2})], "It is 3 €.")


@pytest.fixture(autouse=True)
def clear_cloud_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "CLOUD_ML_"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def add(a: int, b: int) -> int:
    return a + b


def encode_frame(event):
    """One message of the AWS event stream encoding."""
    if event["type"] == "error":
        names = {":message-type": "exception", ":exception-type": event["error"]["type"]}
        payload = {"message": event["error"]["message"]}
    else:
        names = {":message-type": "event", ":event-type": "chunk"}
        payload = {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}
    header_bytes = b"".join(
        bytes([len(k)]) + k.encode() + struct.pack(">BH", 7, len(v)) + v.encode() for k, v in names.items()
    )
    body = json.dumps(payload).encode()
    message = struct.pack(">II", 16 + len(header_bytes) + len(body), len(header_bytes))
    message += struct.pack(">I", zlib.crc32(message)) + header_bytes + body
    return message + struct.pack(">I", zlib.crc32(message))


class Platform(httpx2.AsyncBaseTransport):
    """A script behind a platform's framing and error format. `reject` returns the message of a 400, or None."""

    def __init__(self, name, *script, reject=lambda body: None, encode=encode_frame, model=None, **client_options):
        self.name, self.api, self.reject, self.encode = name, ScriptedAPI(*script), reject, encode
        self.sent = []
        client_class, credentials, default_model = CLIENTS[name]
        self.model = model or default_model
        http = httpx2.AsyncClient(transport=self, trust_env=False)
        self.client = client_class(
            **credentials, base_url="http://platform.invalid", http_client=http, **client_options
        )

    def make_agent(self, tools=(add,), **options):
        return Agent(self.model, tools=tools, client=self.client, **options)

    async def handle_async_request(self, request):
        self.sent.append(request)
        if message := self.reject(json.loads(request.content)):
            body = {"bedrock": {"message": message}, "vertex": [{"error": {"code": 400, "message": message}}]}
            default_body = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
            return httpx2.Response(400, json=body.get(self.name, default_body), headers={"x-amzn-requestid": "aws-1"})
        response = await self.api.transport().handle_async_request(request)
        if self.name != "bedrock" or response.status_code != 200:
            return response
        headers = {"content-type": "application/vnd.amazon.eventstream", "retry-after-ms": "1"}
        return httpx2.Response(200, headers=headers, content=self._encode_frames(response))

    async def _encode_frames(self, response):
        async for chunk in response.aiter_bytes():
            data = self.encode(json.loads(chunk.partition(b"data: ")[2]))
            yield data[:9]
            yield data[9:]


@pytest.mark.parametrize(
    ("name", "path", "in_body"),
    [
        ("bedrock", "/model/us.anthropic.claude-haiku-4-5-20251001-v1:0/invoke-with-response-stream", set()),
        ("mantle", "/v1/messages", {"model", "stream"}),
        ("vertex", "/models/claude-haiku-4-5@20251001:streamRawPredict", {"stream"}),
        ("foundry", "/v1/messages", {"model", "stream"}),
    ],
)
async def test_run_with_default_settings_succeeds(name, path, in_body):
    platform = Platform(name, ADD_THEN_ANSWER)
    emitted, result = await collect_events(platform.make_agent().stream("Add."))
    assert result.text == "It is 3 €." and result.usage.requests == len(platform.sent) == 2
    assert filter_events(events.ToolInputDelta, emitted)[-1].snapshot == {"a": 1, "b": 2}
    last = platform.api.requests[-1]
    assert platform.sent[-1].url.path.endswith(path) and last.keys() & {"model", "stream"} == in_body
    assert get_result_contents(last) == ["3"] and last["max_tokens"] == 64_000 and last["tools"][0]["strict"]
    assert "cache_control" not in last and last["messages"][-1]["content"][-1]["cache_control"]
    assert "cache_control" not in json.dumps(result.messages)


async def test_bedrock_client_with_middleware_streams_server_sent_events():
    class PassThrough(anthropic.Middleware):
        async def handle_async(self, request, call_next):
            return await call_next(request)

    platform = Platform("bedrock", ADD_THEN_ANSWER, middleware=[PassThrough()])
    assert (await platform.make_agent().run("Add.")).text == "It is 3 €."


@pytest.mark.parametrize("name", CLIENTS)
async def test_eager_streaming_is_a_beta_on_bedrock_and_a_field_elsewhere(name):
    platform = Platform(name, "Done.")
    await platform.make_agent([tool(add, eager_input_streaming=True)], params={"betas": ["mine"]}).run("Add.")
    (request,) = platform.api.requests
    assert ("eager_input_streaming" in request["tools"][0]) == (name != "bedrock")
    if name == "bedrock":
        assert request["anthropic_beta"] == ["mine", "fine-grained-tool-streaming-2025-05-14"]


def is_strict(body):
    return any(definition.get("strict") for definition in body["tools"])


@pytest.mark.parametrize(
    ("name", "predicate", "message"),
    [
        ("bedrock", is_strict, "tools.0.custom.strict: Extra inputs are not permitted"),
        ("mantle", is_strict, "tools.0.custom.strict: Extra inputs are not permitted"),
        ("bedrock", is_strict, "tools.0.custom: For 'integer' type, property 'x' is not supported"),
        ("vertex", is_strict, "tools.0.custom: For 'integer' type, property 'x' is not supported"),
        ("vertex", is_strict, "Organization Policy constraint violated: a disallowed feature structured_outputs"),
        ("foundry", is_strict, "structured_outputs not supported in your workspace."),
        ("bedrock", lambda body: "cache_control" in str(body), "Your request did not allow prompt caching."),
        ("bedrock", lambda body: body["anthropic_version"] != "bedrock-2023-05-31", "Invalid API version: 2026-10-21"),
        (
            "bedrock",
            lambda body: body["max_tokens"] > 32_000,
            "The maximum tokens you requested exceeds the model limit of 32000. Try again with a lower value.",
        ),
        ("foundry", lambda body: body["max_tokens"] > 64_000, "max_tokens: 128000 > 64000, which is the maximum"),
    ],
)
async def test_a_rejected_default_costs_an_agent_one_request(name, predicate, message):
    platform = Platform(name, ADD_THEN_ANSWER, reject=lambda body: predicate(body) and message, model="my-deployment")
    agent = platform.make_agent()
    assert [(await agent.run("Add.")).text for _ in range(2)] == ["It is 3 €."] * 2
    assert len(platform.sent) == 5


@pytest.mark.parametrize("name", CLIENTS)
async def test_any_other_rejection_is_reported_with_the_platform_message(name):
    platform = Platform(name, reject=lambda body: "No such model.")
    with pytest.raises(ModelError, match=r"The API answered \w+: No such model\.") as caught:
        await platform.make_agent().run("Add.")
    assert len(platform.sent) == 1 and caught.value.request_id == "aws-1"


@pytest.mark.parametrize(
    "fault",
    [
        Fault("error", error="throttlingException"),
        Fault("error", error="modelStreamErrorException"),
        Fault("error", error="serviceUnavailableException"),
        Fault("drop"),
        Fault("end"),
    ],
    ids=lambda fault: fault.error if fault.kind == "error" else fault.kind,
)
async def test_a_bedrock_stream_that_breaks_is_retried_and_none_of_it_runs(fault):
    executed = []
    platform = Platform("bedrock", Reply(Call("note", {"n": 1}), fault), Call("note", {"n": 2}), "Done.")

    def note(n: int) -> None:
        executed.append(n)

    assert (await platform.make_agent([note]).run("Go.")).text == "Done." and executed == [2]


async def test_a_permanent_bedrock_exception_frame_ends_the_run():
    platform = Platform("bedrock", Reply("So", Fault("error", error="validationException")))
    with pytest.raises(ModelError, match="validationException: Scripted error"):
        await platform.make_agent().run("Go.")
    assert len(platform.sent) == 1


@pytest.mark.parametrize(
    "damaged",
    [
        lambda event: encode_frame(event)[:-4] + b"\0\0\0\0",
        lambda event: encode_frame({**event, "delta": {"type": "text_delta", "text": "\ud800"}}),
    ],
    ids=["checksum", "lone surrogate"],
)
async def test_a_damaged_bedrock_frame_is_retried(damaged):
    platform = Platform(
        "bedrock", "Bad.", "Good.", encode=lambda e: damaged(e) if "Bad." in str(e) else encode_frame(e)
    )
    assert (await platform.make_agent().run("Go.")).text == "Good."
