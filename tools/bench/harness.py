"""Runs callstream through each of its four interfaces, and samples verified runs."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal
from measure import Sample, interleave_samplers, measure_sample
from server import run_server, select_workload
from shop_tools import READ_ONLY_TOOLS, TOOLS
from workloads import ANSWER, PROMPT, Workload

from callstream import Agent, Approve, Result, Tool, tool

INTERFACES = ("run", "run_sync", "stream", "stream_sync")
_RESUME_METHODS = dict(zip(INTERFACES, ("resume", "resume_sync", "resume_stream", "resume_stream_sync"), strict=True))
MAX_SAMPLE_COUNT = 5

type Operation = Callable[[], object]


@dataclass(frozen=True)
class Measurement:
    workload: Workload
    operation: Operation
    """Performs one run of `workload`."""
    run_count: int = 1
    """Consecutive runs per sample."""


@dataclass(frozen=True)
class Harness:
    url: str
    portal: BlockingPortal
    stack: ExitStack
    """Closes the resources of the measured cases."""
    is_quick: bool

    def enter_async_context[T](self, manager: AbstractAsyncContextManager[T]) -> T:
        return self.stack.enter_context(self.portal.wrap_async_context_manager(manager))

    def run_to_answer(self, agent: Agent, interface: str, expected_text: str = ANSWER, **options: Any) -> Result:
        """Run `agent` through `interface`, and approve every pending call."""
        result = self._call_method(interface, getattr(agent, interface), PROMPT, **options)
        while result.pending:
            decisions = {call.id: Approve() for call in result.pending}
            resume = getattr(agent, _RESUME_METHODS[interface])
            result = self._call_method(interface, resume, result, decisions=decisions)
        if result.text != expected_text:
            raise RuntimeError(f"result.text is {result.text!r}, expected {expected_text!r}.")
        return result

    def measure_medians[Key: Hashable](self, measurements: Mapping[Key, Measurement]) -> dict[Key, Sample]:
        """Return the median cost of one run for each measurement. The first one also runs once as a warm-up."""

        def take_sample(measurement: Measurement) -> Sample:
            select_workload(self.url, measurement.workload)
            sample = measure_sample(measurement.operation, measurement.run_count)
            measurement.workload.verify_calls(measurement.run_count)
            return sample

        samplers = {key: functools.partial(take_sample, measurement) for key, measurement in measurements.items()}
        take_sample(replace(next(iter(measurements.values())), run_count=1))
        return interleave_samplers(samplers, 1 if self.is_quick else MAX_SAMPLE_COUNT)

    def _call_method(self, interface: str, method: Any, *arguments: Any, **options: Any) -> Result:
        call = functools.partial(method, *arguments, **options)
        match interface:
            case "run":
                return self.portal.call(call)
            case "run_sync":
                return call()
            case "stream":
                return self.portal.call(_consume_stream, call())
        with call() as stream:
            for _ in stream:
                pass
            return stream.result


async def _consume_stream(stream: Any) -> Result:
    async with stream:
        async for _ in stream:
            pass
        return stream.result


@contextmanager
def open_harness(*, is_quick: bool) -> Iterator[Harness]:
    with run_server() as url, start_blocking_portal() as portal, ExitStack() as stack:
        yield Harness(url, portal, stack, is_quick)


def create_schema_tool(function: Any, name: str, **options: Any) -> Tool[..., Any]:
    """Return a JSON Schema tool that is equivalent to the typed tool of `function`."""

    async def handle_call(arguments: dict[str, Any]) -> Any:
        return await function(**arguments)

    return Tool.from_schema(
        name, function.__doc__, _get_schema(function), handle_call, read_only=function in READ_ONLY_TOOLS, **options
    )


def create_schema_tools() -> list[Tool[..., Any]]:
    return [create_schema_tool(function, function.__name__) for function in TOOLS]


@functools.cache
def _get_schema(function: Any) -> dict[str, Any]:
    return tool(function).definition(strict=False)["input_schema"]
