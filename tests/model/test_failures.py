"""Classification of failed requests."""

import json

import anthropic
import anyio
import httpx2
import pytest
import trio.testing
from support import MODEL, collect_events, filter_events, make_agent

from callstream import Agent, Limits, ModelError, events
from callstream._model.rejections import classify_rejection
from callstream._state.records import Rejection
from callstream.testing import Fault, HttpError, Raw, ScriptedAPI

MESSAGE = {"type": "message", "content": [{"type": "text", "text": "Hello."}], "stop_reason": "end_turn"}


def make_mock_agent(respond, **client_options):
    http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(respond), trust_env=False)
    return Agent(MODEL, client=ScriptedAPI().client(http_client=http_client, **client_options))


def run_on_virtual_clock(function, *arguments):
    return trio.run(function, *arguments, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.parametrize(
    ("line", "status_code", "error_type"),
    [
        (HttpError(401), 401, "authentication_error"),
        (HttpError(529), 529, "overloaded_error"),
        (["Half", Fault("error")], 529, "overloaded_error"),
        (["Half", Fault("error", error="rate_limit_error")], 429, "rate_limit_error"),
        (["Half", Fault("error", error="novel_error")], None, "novel_error"),
        (["Half", Fault("drop")], None, None),
    ],
)
def test_model_error_has_the_status_code_and_error_type(line, status_code, error_type):
    agent, api = make_agent(line, limits=Limits(retries=0))
    with pytest.raises(ModelError) as caught:
        agent.run_sync("Go.")
    assert (caught.value.status_code, caught.value.error_type, len(api.requests)) == (status_code, error_type, 1)


@pytest.mark.parametrize(
    "line",
    [
        HttpError(429, code="enforced_spend_limit_reached"),
        HttpError(429, code="contract_spend_limit_reached"),
        Fault("error", error="enforced_spend_limit_reached"),
        HttpError(529, headers={"x-should-retry": "false"}),
        HttpError(429, headers={"retry-after": "3600"}),
    ],
)
def test_permanent_throttling_fails_at_once(line):
    agent, api = make_agent(line, "Ok.")
    with pytest.raises(ModelError):
        agent.run_sync("Go.")
    assert len(api.requests) == 1


@pytest.mark.parametrize("status_code", [429, 500])
@pytest.mark.parametrize(
    "headers",
    [
        {"retry-after": "200"},
        {"retry-after-ms": "200000"},
        {"date": "Fri, 01 Jan 2027 00:00:00 GMT", "retry-after": "Fri, 01 Jan 2027 00:03:20 GMT"},
    ],
)
def test_retry_after_is_announced_and_obeyed_in_full(status_code, headers):
    times = []

    def respond(request):
        times.append(anyio.current_time())
        return httpx2.Response(200, json=MESSAGE) if times[1:] else httpx2.Response(status_code, headers=headers)

    emitted, result = run_on_virtual_clock(collect_events, make_mock_agent(respond).stream("Go."))
    assert result.text == "Hello." and 200 <= times[1] - times[0] < 205
    assert filter_events(events.RequestDelayed, emitted)[0].seconds == pytest.approx(200, abs=5)


def test_overload_is_retried_until_the_retry_timeout():
    times = []
    agent = make_mock_agent(lambda request: times.append(anyio.current_time()) or httpx2.Response(529))
    with pytest.raises(ModelError, match="retry_timeout"):
        run_on_virtual_clock(agent.run, "Go.")
    assert 280 <= times[-1] - times[0] <= 301


def test_stream_overload_spends_retries_only_after_content_has_begun():
    agent, _ = make_agent(*[Fault("error")] * 3, "Ok.", limits=Limits(retries=1))
    assert run_on_virtual_clock(agent.run, "Go.").text == "Ok."
    agent, api = make_agent(*[["Billed.", Fault("error")]] * 3, "Ok.", limits=Limits(retries=1))
    with pytest.raises(ModelError, match="overloaded_error"):
        run_on_virtual_clock(agent.run, "Go.")
    assert len(api.requests) == 2


def test_middleware_can_ask_for_a_retry():
    errors = [anthropic.RetryableError("The token service is busy.")]

    async def fail_once(request, call_next):
        if errors:
            raise RuntimeError("No token.") from errors.pop()
        return await call_next(request)

    agent = make_mock_agent(lambda request: httpx2.Response(200, json=MESSAGE), middleware=[fail_once])
    assert run_on_virtual_clock(agent.run, "Go.").text == "Hello."


def test_expired_access_token_is_replaced():
    tokens = iter(["expired", "valid"])

    def respond(request):
        return httpx2.Response(200 if request.headers["authorization"] == "Bearer valid" else 401, json=MESSAGE)

    client = anthropic.AsyncAnthropic(
        credentials=lambda **options: anthropic.AccessToken(token=next(tokens)),
        base_url="https://scripted.invalid",
        http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(respond), trust_env=False),
    )
    assert Agent(MODEL, client=client).run_sync("Go.").text == "Hello."


def test_json_message_is_read_whatever_its_content_type_and_chunks():
    call = {"type": "tool_use", "id": "toolu_1", "name": "double", "input": {"number": 2}}
    body = b"\n " + json.dumps({**MESSAGE, "content": [call], "stop_reason": "tool_use"}).encode()

    def double(number: int) -> int:
        return 2 * number

    agent, _ = make_agent(Raw([bytes([byte]) for byte in body]), Raw(json.dumps(MESSAGE).encode()), tools=[double])
    result = agent.run_sync("Go.")
    assert result.text == "Hello." and result.tool_calls[0].value == 4


@pytest.mark.parametrize(
    ("content_type", "body", "expected"),
    [
        ("text/html", b"\n<!doctype html><title>Sign in</title>", "'text/html'.* is HTML"),
        ("application/json", b'{"choices": []}', "JSON that is not a complete Messages API message"),
        ("application/json", b'{"content": [', "invalid JSON"),
        ("application/json", b'{"error": {"type": "permission_error", "message": "No access."}}', "No access"),
        ("application/json", b'{"error": "No access."}', "No access"),
        ("text/plain", b"OK", "'text/plain'.* is not an event stream"),
    ],
)
def test_unexpected_body_is_named_without_a_retry(content_type, body, expected):
    requests = []
    response = httpx2.Response(200, headers={"content-type": content_type}, content=body)
    with pytest.raises(ModelError, match=expected):
        make_mock_agent(lambda request: requests.append(request) or response).run_sync("Go.")
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("status_code", "message", "details", "expected"),
    [
        (400, "prompt is too long: 1136590 tokens > 1000000 maximum", {}, Rejection("context", 1136590, 1000000)),
        (400, "Input is too long for requested model.", {}, Rejection("context")),
        (413, "Prompt is too long", {}, Rejection("context")),
        (413, "<html>Request Entity Too Large</html>", {}, Rejection("size")),
        (400, "Request payload size exceeds the limit: 31457280 bytes.", {}, Rejection("size")),
        (
            400,
            "input length and `max_tokens` exceed context limit: 90000 + 128000 > 200000",
            {},
            Rejection("max_tokens", 90000, 200000),
        ),
        (400, "Could not process image", {}, Rejection("media", paths=[])),
        (400, "A maximum of 100 PDF pages may be provided.", {}, Rejection("media", paths=[])),
        (
            400,
            "messages.2.content.0.tool_result.content.1.image.source.base64.data: At least one of the image "
            "dimensions exceed max allowed size for many-image requests: 2000 pixels",
            {},
            Rejection("media", paths=[["messages", 2, "content", 0, "content", 1]], max_image_pixels=2000),
        ),
        (
            400,
            "New wording.",
            {
                "error_code": "image_dimensions_too_large",
                "max_side_length_pixels": 8000,
                "paths": ["messages.0.content.1", "messages.12.content.1.content.0"],
            },
            Rejection(
                "media",
                paths=[["messages", 0, "content", 1], ["messages", 12, "content", 1, "content", 0]],
                max_image_pixels=8000,
            ),
        ),
        (400, "messages.1.content.0: The block is bound to a different conversation.", {}, Rejection("thinking")),
        (400, "messages.1.content.0.text: Field required", {}, None),
        (500, "Could not process image", {}, None),
    ],
)
def test_recoverable_rejections_are_recognized(status_code, message, details, expected):
    assert classify_rejection(status_code, message, details) == expected
