"""A plain client receives a pre-encoded body. Only the CPU time may differ from a call to `create`."""

import json

import anthropic
import httpx2
import pytest
from anthropic.resources.beta.messages import AsyncMessages
from anthropic.resources.messages import DEPRECATED_MODELS
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import MODEL

from callstream import Agent
from callstream._model import transport
from callstream.testing import Call, HttpError, ScriptedAPI

pytestmark = pytest.mark.anyio


@pytest.fixture
def create_calls(monkeypatch):
    calls, create = [], AsyncMessages.create
    monkeypatch.setattr(AsyncMessages, "create", lambda *args, **kwargs: calls.append(1) or create(*args, **kwargs))
    return calls


async def echo(text: str, scale: float) -> str:
    return text


async def capture_requests(model=MODEL, params=None, client_class=anthropic.AsyncAnthropic, **options):
    api, sent = ScriptedAPI(HttpError(529), Call("echo", {"text": 'é😀\n"\u2028', "scale": 1e-7}), "Ok."), []

    async def record_request(request):
        sent.append(request)

    http = httpx2.AsyncClient(transport=api.transport(), trust_env=False, event_hooks={"request": [record_request]})
    client = client_class(api_key="scripted", base_url="http://scripted.invalid/gateway", http_client=http, **options)
    assert (await Agent(model, tools=[echo], client=client, params=params).run("Go.")).text == "Ok."
    return sent


def normalize_request(request):
    # The first tells the SDK itself how to wrap the response. The second follows how a float is formatted.
    ignored_headers = ("x-stainless-raw-response", "content-length")
    headers = {name: value for name, value in request.headers.items() if name not in ignored_headers}
    body = json.loads(request.content)
    for message in body["messages"][1:]:
        for block in message["content"]:
            block.pop("id", None), block.pop("tool_use_id", None)  # The script generates new ids.
    return request.method, request.url, headers, request.extensions, body, json.dumps(body["tools"])


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"betas": ["one", "two"], "metadata": {"user_id": "u"}},
        {"betas": [], "extra_headers": None, "extra_query": None},
        {"timeout": 7, "extra_query": {"q": anthropic.omit, "r": "a b"}},
        {"betas": ["one"], "extra_headers": {"Anthropic-Beta": "two", "X-Team": anthropic.omit, "x-trace": "1"}},
        {"workspace_id": "w", "user_profile_id": "p"},
        {"workspace_id": "w", "extra_headers": {"Anthropic-Workspace-Id": "other"}},
    ],
)
@pytest.mark.parametrize(
    "options",
    [{}, {"timeout": 7}, {"default_headers": {"anthropic-beta": "mine", "x-team": "a"}, "default_query": {"q": "1"}}],
)
async def test_both_routes_send_the_same_requests_with_the_same_timeouts(params, options, create_calls, monkeypatch):
    direct = await capture_requests(params=params, **options)
    assert not create_calls
    monkeypatch.setattr(transport, "_can_post_directly", lambda client, request: False)
    through_create = await capture_requests(params=params, **options)
    assert len(create_calls) == len(through_create) == 3  # The SDK did not retry the 529.
    assert list(map(normalize_request, direct)) == list(map(normalize_request, through_create))
    assert direct[-1].extensions["timeout"]["read"] == {**options, **params}.get("timeout", 300)


async def test_middleware_sees_the_body_as_json():
    models = []

    async def record_model(request, call_next):
        models.append(request.json["model"])
        return await call_next(request)

    await capture_requests(middleware=[record_model])
    assert models == [MODEL] * 3


async def test_subclass_that_only_configures_the_client_skips_create(create_calls):
    class TeamClient(anthropic.AsyncAnthropic):
        def __init__(self, **options):
            super().__init__(**options, timeout=7)

        def get_team(self):
            return "a"

        @property
        def default_headers(self):
            return {**super().default_headers, "x-team": self.get_team()}

    sent = await capture_requests(client_class=TeamClient)
    assert sent[-1].headers["x-team"] == "a" and not create_calls


async def test_subclass_can_rewrite_the_body():
    class MetadataMixin:
        async def _prepare_options(self, options):
            options.json_data["metadata"] = {"user_id": "u"}
            return options

    class TeamClient(MetadataMixin, anthropic.AsyncAnthropic):
        pass

    sent = await capture_requests(client_class=TeamClient)
    assert json.loads(sent[-1].content)["metadata"] == {"user_id": "u"}


async def test_a_client_with_its_own_tracer_provider_still_makes_spans():
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    await capture_requests(open_telemetry={"tracer_provider": provider})
    assert len(spans.get_finished_spans()) == 3


@pytest.mark.parametrize("has_sdk_spans", [True, False])
async def test_active_trace_needs_create_only_if_the_sdk_propagates_it(has_sdk_spans, create_calls):
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(0xABC, 1, is_remote=True))):
        sent = await capture_requests(open_telemetry={"traces": {"enabled": has_sdk_spans}})
    assert bool(create_calls) == ("traceparent" in sent[-1].headers) == has_sdk_spans


async def test_the_sdk_still_warns_of_a_deprecated_model():
    with pytest.warns(DeprecationWarning, match="deprecated"):
        await capture_requests(model=next(iter(DEPRECATED_MODELS)))


async def test_empty_extra_headers_select_create(create_calls):
    await Agent(MODEL, client=ScriptedAPI("Done.").client(), params={"extra_headers": {}}).run("Go.")
    assert create_calls == [1]
