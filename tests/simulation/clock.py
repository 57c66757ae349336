"""Virtual time for both backends."""

import asyncio
import selectors

import anyio
import trio.testing

TICK = 1 / 64  # Every delay is a multiple, so that events often coincide.


class VirtualTimeSelector(selectors.DefaultSelector):
    """The asyncio equivalent of trio's `MockClock`: it advances the clock instead of waiting for a timer."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return super().select(None if timeout is None else 0)


def create_virtual_time_loop():
    loop = asyncio.SelectorEventLoop(selector := VirtualTimeSelector())
    loop.time = lambda: selector.now
    return loop


def run_in_virtual_time(backend, function, *arguments):
    if backend == "asyncio":
        return anyio.run(function, *arguments, backend_options={"loop_factory": create_virtual_time_loop})
    return trio.run(function, *arguments, clock=trio.testing.MockClock(autojump_threshold=0))


async def run_without_thread(function, *arguments, **options):
    """Replaces `anyio.to_thread.run_sync`. While a real thread ran, the clock would advance to the next timeout."""
    await anyio.lowlevel.checkpoint()
    return function(*arguments)
