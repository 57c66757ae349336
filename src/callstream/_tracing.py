"""OpenTelemetry spans that follow the GenAI conventions.

They hold names and counts. Content is added only under OpenTelemetry's opt-in variable, and exceptions never are.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import anthropic
from opentelemetry import trace

from ._json import Json, dump_json
from ._usage import Usage

Span = trace.Span | None
"""None while no tracer provider is set."""
SpanAttributes = dict[str, str]
"""The provider and model of an agent's requests."""

_tracer = trace.get_tracer("callstream")
_NO_SPAN = nullcontext()
_CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CAPTURE_IN_SPAN_VALUES = ("true", "span_only", "span_and_event")


def build_span_attributes(model: str, client: object) -> SpanAttributes:
    is_bedrock = isinstance(client, anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicBedrockMantle)
    is_vertex = isinstance(client, anthropic.AsyncAnthropicVertex)
    provider = "aws.bedrock" if is_bedrock else "gcp.vertex_ai" if is_vertex else "anthropic"
    return {"gen_ai.request.model": model, "gen_ai.provider.name": provider}


def start_run_span(attributes: SpanAttributes, run_id: str) -> AbstractContextManager[Span]:
    return _start_span("invoke_agent", "", {**attributes, "callstream.run.id": run_id})


def start_request_span(attributes: SpanAttributes) -> AbstractContextManager[Span]:
    """The SDK's span becomes its child, and has no usage because the SDK does not read the stream."""
    return _start_span("chat", attributes["gen_ai.request.model"], attributes)


def start_call_span(name: str, call_id: str) -> AbstractContextManager[Span]:
    attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id, "gen_ai.tool.type": "function"}
    return _start_span("execute_tool", name, attributes)


def record_usage(span: Span, usage: Usage, stop_reason: str = "") -> None:
    if span is not None:
        write_tokens, read_tokens = usage.cache_creation_input_tokens, usage.cache_read_input_tokens
        span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens + write_tokens + read_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
        span.set_attribute("gen_ai.usage.cache_write.input_tokens", write_tokens)
        span.set_attribute("gen_ai.usage.cache_read.input_tokens", read_tokens)
        if stop_reason:
            span.set_attribute("gen_ai.response.finish_reasons", [stop_reason])


def record_error(span: Span, error: BaseException | str | None) -> None:
    if span is not None and error is not None:
        span.set_attribute("error.type", error if isinstance(error, str) else type(error).__name__)
        span.set_status(trace.StatusCode.ERROR)


def record_request(span: Span, messages: Sequence[Json], system: str | Sequence[Json] | None = None) -> None:
    if span is not None and _is_capturing_content(span):
        converted = [{"role": message["role"], "parts": _convert_content(message["content"])} for message in messages]
        span.set_attribute("gen_ai.input.messages", dump_json(converted))
        if system:
            span.set_attribute("gen_ai.system_instructions", dump_json(_convert_content(system)))


def record_response(
    span: Span, message_id: str | None, model: str | None, content: list[Json], stop_reason: str
) -> None:
    if span is None:
        return
    if message_id:
        span.set_attribute("gen_ai.response.id", message_id)
    if model:
        span.set_attribute("gen_ai.response.model", model)
    if _is_capturing_content(span):
        message = {"role": "assistant", "parts": _convert_content(content), "finish_reason": stop_reason}
        span.set_attribute("gen_ai.output.messages", dump_json([message]))


def record_call(span: Span, arguments: Json, result: str | list[Json]) -> None:
    """`arguments` is the model's input, and `result` is the content that is sent back to it."""
    if span is not None and _is_capturing_content(span):
        span.set_attribute("gen_ai.tool.call.arguments", dump_json(arguments))
        span.set_attribute(
            "gen_ai.tool.call.result", result if isinstance(result, str) else dump_json(_convert_content(result))
        )


def _is_capturing_content(span: trace.Span) -> bool:
    return (
        span.is_recording() and os.environ.get(_CAPTURE_CONTENT_VARIABLE, "").strip().lower() in _CAPTURE_IN_SPAN_VALUES
    )


def _convert_content(content: str | Sequence[Json]) -> list[Json]:
    """Return the conventions' message parts for Messages API content."""
    return [{"type": "text", "content": content}] if isinstance(content, str) else [_convert_block(b) for b in content]


def _convert_block(block: Json) -> Json:
    match block:
        case {"type": "text", "text": text}:
            return {"type": "text", "content": text}
        case {"type": "thinking", "thinking": text}:
            return {"type": "reasoning", "content": text}
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "id": call_id, "name": name}:
            return {"type": "tool_call", "id": call_id, "name": name, "arguments": block.get("input")}
        case {"type": "tool_result", "tool_use_id": call_id}:
            content = block.get("content") or ""
            response = content if isinstance(content, str) else _convert_content(content)
            return {"type": "tool_call_response", "id": call_id, "response": response}
    return {"type": block["type"]}  # Media and server results can be megabytes long, and would repeat in every span.


def _start_span(operation: str, subject: str, attributes: dict[str, str]) -> AbstractContextManager[Span]:
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return _NO_SPAN
    return _tracer.start_as_current_span(
        f"{operation} {subject}".strip(),
        attributes={"gen_ai.operation.name": operation, **attributes},
        record_exception=False,  # Both would put the exception's message in the span.
        set_status_on_exception=False,
    )
