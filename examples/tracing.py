"""Print the OpenTelemetry spans of one run as a tree. A real program would add its own exporter instead.

No API key is required: a scripted model calls the real tool. With --live, the agent uses the Claude API.
"""

import sys
from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from callstream import Agent
from callstream.testing import Call, ScriptedAPI


def count_stock(item: str) -> int:
    """Count how many of an item are left."""
    with trace.get_tracer("shop").start_as_current_span("SELECT stock"):
        return 4


def print_tree(spans: Sequence[ReadableSpan], parent: int | None = None, indent: str = "") -> None:
    for span in spans:
        if (span.parent and span.parent.span_id) == parent and span.context:
            tokens = (span.attributes or {}).get("gen_ai.usage.output_tokens")
            print(f"{indent}{span.name}" + (f": {tokens} output tokens" if tokens else ""))
            print_tree(spans, span.context.span_id, indent + "  ")


def main() -> None:
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)

    live = "--live" in sys.argv
    print("Model: Claude" if live else "Model: scripted")
    client = None if live else ScriptedAPI(Call("count_stock", {"item": "teapot"}), "Four are left.").client()
    Agent("claude-opus-4-8", tools=[count_stock], client=client).run_sync("Any teapots?")
    print_tree(exporter.get_finished_spans())


if __name__ == "__main__":
    main()
