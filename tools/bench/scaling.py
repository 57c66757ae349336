"""The growth of callstream's CPU time with the size of the input, for each kind of tool and consumer."""

import functools
import inspect
import io
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyio.from_thread import start_blocking_portal
from harness import Harness, Measurement, Operation, create_schema_tool, create_schema_tools, open_harness
from report import format_duration, format_table, print_progress
from runners import create_agent, read_previews
from shop_tools import READ_ONLY_TOOLS, TOOLS, executed_markers, record_call
from workloads import MODEL, PROMPT, Workload
lazy import mcp
lazy from rich.console import Console

from callstream import Agent, tool
lazy from callstream.console import show
lazy from callstream.mcp import mcp_tools


def prepare_stream(harness: Harness, size: int, preview_attribute: str = "snapshot", **options: Any) -> Operation:
    return functools.partial(harness.portal.call, read_previews, create_agent(**options), preview_attribute)


def prepare_changes(harness: Harness, size: int) -> Operation:
    return prepare_stream(harness, size, "changes")


def prepare_trio(harness: Harness, size: int) -> Operation:
    portal = harness.stack.enter_context(start_blocking_portal("trio"))
    return functools.partial(portal.call, read_previews, create_agent())


def prepare_sync_tools(harness: Harness, size: int) -> Operation:
    def create_sync_tool(function: Any) -> Any:
        def handle_call(**arguments: Any) -> str:
            return record_call(next(iter(arguments.values())))

        vars(handle_call)["__signature__"] = inspect.signature(function)
        return tool(handle_call, name=function.__name__, read_only=function in READ_ONLY_TOOLS)

    return prepare_stream(harness, size, tools=[*map(create_sync_tool, TOOLS)])


def prepare_schema_tools(harness: Harness, size: int) -> Operation:
    return prepare_stream(harness, size, tools=create_schema_tools())


def prepare_console(harness: Harness, size: int) -> Operation:
    agent = create_agent()
    create_console = functools.partial(Console, force_terminal=True, width=120, height=40, _environ={})
    return lambda: harness.portal.call(lambda: show(agent.stream(PROMPT), console=create_console(file=io.StringIO())))


def prepare_mcp_tools(harness: Harness, size: int) -> Operation:
    async def record_marker(call: Any, proceed: Any) -> Any:
        """The handler runs in the MCP server's process, so its marker is read from the result."""
        result = await proceed()
        executed_markers.append(str(result).partition("Done: ")[2].partition(".")[0])
        return result

    server = mcp.StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])
    tools = harness.portal.call(mcp_tools, harness.enter_async_context(mcp.Client(server)))
    return prepare_stream(harness, size, tools=tools, around_call=record_marker)


def prepare_definitions(harness: Harness, size: int, create_tool: Callable[..., Any] = tool) -> Operation:
    functions = [TOOLS[index % len(TOOLS)] for index in range(size)]
    return lambda: Agent(MODEL, tools=[create_tool(f, name=f"tool_{index}") for index, f in enumerate(functions)])


@dataclass(frozen=True)
class Case:
    title: str
    prepare_operation: Callable[[Harness, int], Operation] = prepare_stream
    script: str | None = "turns"
    """None if the case sends no request."""
    size: int = 8


CASES = [
    Case("{} tool turns"),
    Case("{} tool turns on trio", prepare_trio),
    Case("{} tool turns, sync tools", prepare_sync_tools),
    Case("{} tool turns, JSON Schema tools", prepare_schema_tools),
    Case("{} tool turns, MCP tools over stdio", prepare_mcp_tools),
    Case("{} tool turns, shown in the console", prepare_console),
    Case("{} calls in one reply", script="calls", size=100),
    Case("A string of {} characters, reading `changes`", prepare_changes, "string", 100_000),
    Case("A string of {} characters, reading `snapshot`", script="string", size=100_000),
    Case("A string of {} characters, shown in the console", prepare_console, "string", 100_000),
    Case("{} rows (100 KB), reading `changes`", prepare_changes, "rows", 1900),
    Case("{} rows (100 KB), reading `snapshot`", script="rows", size=1900),
    Case("Defining {} typed tools", prepare_definitions, None, 100),
    Case(
        "Defining {} JSON Schema tools",
        functools.partial(prepare_definitions, create_tool=create_schema_tool),
        None,
        100,
    ),
]


def build_scaling_table(row_filter: str = "", *, is_quick: bool = False) -> str:
    """A sample of the usual size is ten consecutive runs.

    One run can end before the garbage collector's first full collection, and omit a cost that the larger size has.
    """
    rows = []
    with open_harness(is_quick=is_quick) as harness:
        for case in CASES:
            if row_filter not in case.title:
                continue
            print_progress(title := case.title.format(f"{case.size:,}"))
            measurements = {
                size: Measurement(
                    Workload(case.script, size) if case.script else Workload("turns", 0),
                    case.prepare_operation(harness, size),
                    run_count,
                )
                for size, run_count in ((case.size, 10), (10 * case.size, 1))
            }
            usual, large = (sample.cpu_seconds for sample in harness.measure_medians(measurements).values())
            rows.append([title, format_duration(usual), format_duration(large), f"{large / usual:.1f}x"])
    return format_table(["Case", "CPU", "CPU at ten times the size", "Growth"], rows)
