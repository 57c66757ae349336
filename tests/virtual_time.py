"""Run a test on a virtual clock, with asyncio and with trio."""

import functools
import runpy

import anyio
import pytest
from support import ROOT
from trio.testing import MockClock

_virtual_clock = runpy.run_path(str(ROOT / "tools" / "bench" / "virtual_clock.py"))


def make_virtual_backend(name):
    """Return a value for the `anyio_backend` fixture."""
    if name == "trio":
        return name, {"clock": MockClock(autojump_threshold=0)}
    return name, {"loop_factory": _virtual_clock["VirtualClockLoop"]}


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return make_virtual_backend(request.param)


@pytest.fixture(autouse=True)
def inline_worker_threads():
    """A virtual clock would jump while a thread works."""
    with _virtual_clock["patch_anyio_threads"]():
        yield


async def run_concurrently(*functions):
    """Return each function's result or exception, and the seconds until the last one returned."""
    outcomes = [None] * len(functions)

    async def store_outcome(index):
        try:
            outcomes[index] = await functions[index]()
        except Exception as error:
            outcomes[index] = error

    start_time = anyio.current_time()
    async with anyio.create_task_group() as tasks:
        for index in range(len(functions)):
            tasks.start_soon(store_outcome, index)
    return outcomes, anyio.current_time() - start_time


async def run_batch(agent, run_count, prompt="Go."):
    """Assert that `run_count` concurrent runs succeed, and return the seconds that they took."""
    functions = [functools.partial(agent.run, f"{index} {prompt}") for index in range(run_count)]
    outcomes, seconds = await run_concurrently(*functions)
    assert [outcome for outcome in outcomes if isinstance(outcome, Exception)] == []
    return seconds
