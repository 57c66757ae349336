"""Start fetching a page as soon as a call's `path` is finished, while the model still writes the long `text`.

Only the harmless read starts early. The edit waits for the complete, valid call, and works without the prefetch too.

No API key is required: a scripted model calls the real tool. With --live, the agent uses the Claude API.
"""

import asyncio
import sys
import time

from callstream import Agent, Context, ToolError, events, tool
from callstream.testing import Call, ScriptedAPI


class Wiki:
    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        self.pages = {"tea/brewing": "# Brewing\n"}
        self.fetches: dict[str, asyncio.Task[str | None]] = {}
        self._tasks = tasks

    def fetch_page(self, path: str) -> asyncio.Task[str | None]:
        """Start fetching a page, or return the existing task for `path`."""
        if path not in self.fetches:
            self.fetches[path] = self._tasks.create_task(self._download_page(path))
        return self.fetches[path]

    async def _download_page(self, path: str) -> str | None:
        print_timed(f"fetching {path!r}")
        await asyncio.sleep(0.5)  # Simulates a slow server.
        print_timed(f"fetched {path!r}")
        return self.pages.get(path)


@tool(eager_input_streaming=True, lock=lambda path: path)
async def add_to_page(ctx: Context[Wiki], path: str, text: str) -> str:
    """Add text at the end of a wiki page."""
    page = await asyncio.shield(ctx.deps.fetch_page(path))  # A timeout of this call must not cancel a shared fetch.
    if page is None:
        raise ToolError("There is no such page.")
    ctx.deps.pages[path] = page + text
    del ctx.deps.fetches[path]  # Invalidate the cached page.
    return "Added."


START_TIME = time.perf_counter()


def print_timed(message: str) -> None:
    print(f"{time.perf_counter() - START_TIME:5.2f}s  {message}")


async def main() -> None:
    advice = "Green tea wants water at about 80 degrees, and two minutes. Black tea wants it boiling, and four. " * 3
    script = ScriptedAPI(Call("add_to_page", {"path": "tea/brewing", "text": advice}), "Done.", pace=0.03)
    agent = Agent("claude-opus-4-8", tools=[add_to_page], client=None if "--live" in sys.argv else script.client())
    print("Model: Claude" if "--live" in sys.argv else "Model: scripted")

    async with asyncio.TaskGroup() as tasks:
        wiki = Wiki(tasks)
        async with agent.stream("Add two paragraphs of advice to the page tea/brewing.", deps=wiki) as run:
            async for event in run:
                match event:
                    # `snapshot` may hold a prefix such as "tea/b". `finished` returns None until the value is complete.
                    case events.ToolInputDelta(name="add_to_page") if path := event.finished("path"):
                        wiki.fetch_page(path)
                    case events.ToolStarted():
                        print_timed("the input is complete, and the call starts")
                    case events.ToolFinished(seconds=seconds):
                        print_timed(f"the call took {seconds:.2f}s")


if __name__ == "__main__":
    asyncio.run(main())
