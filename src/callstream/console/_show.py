"""Consume a streamed run and redraw it at a fixed frame rate."""

import sys
from contextlib import nullcontext

import anyio
from rich.console import Console
from rich.live import Live

from .._driver.stream import StreamedRun
from .._errors import RunError
from .._values import Result
from ._renderer import Renderer
from ._text import Lines

_FRAME_SECONDS = 0.08


async def show[Output](run: StreamedRun[Output], *, console: Console | None = None) -> Result[Output]:
    """Show a run as it happens, and return its result: `result = await show(agent.stream(...))`.

    It enters `run` itself, and raises what the run raises. Where the output is not a terminal, it writes plain lines.
    """
    console = console or Console()
    renderer = Renderer(console)
    # A tool's prints appear above the live lines, unless the stream is redirected elsewhere.
    live = Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        redirect_stderr=sys.stderr.isatty(),
    )

    def draw_frame() -> None:
        final_lines, live_lines = renderer.render_frame()
        live.update(Lines(live_lines))
        with console:  # One write, to avoid flicker.
            if renderer.is_live:
                live.refresh()
            if final_lines:
                console.print(Lines(final_lines), crop=False)

    try:
        with live if renderer.is_live else nullcontext():
            async with run:
                while True:
                    with anyio.move_on_after(_FRAME_SECONDS) as frame_scope:
                        async for event in run:
                            renderer.handle_event(event)
                    if not frame_scope.cancelled_caught:
                        break
                    draw_frame()
        result = run.result
        renderer.close("Paused" if result.pending else "Finished", result.usage)
        return result
    except RunError as error:
        renderer.close(type(error).__name__, error.usage)
        raise
    except BaseException:
        renderer.close("Stopped", None)
        raise
    finally:
        console.print(Lines(renderer.render_frame()[0]), crop=False)
