"""A slow build runs in the background and reports progress, while the model continues and the user steers.

No API key is required: a scripted model calls the real tools. With --live, the agent uses the Claude API.
"""

import sys
import time

import anyio

from callstream import Agent, Context, events, tool
from callstream.testing import Call, ScriptedAPI


@tool(background=True, timeout=3600)
def build_release(ctx: Context, target: str) -> str:
    """Build a release. This takes several minutes."""
    for done, stage in enumerate(["compiling", "linking", "packing"]):
        ctx.progress(stage, done=done, total=3)
        time.sleep(0.4)  # Simulates minutes of work.
    return f"Built {target}."


@tool(read_only=True)
async def list_changes() -> list[str]:
    """List what changed since the last release."""
    return ["Faster start", "Dark mode"]


def make_scripted_api() -> ScriptedAPI:
    return ScriptedAPI(
        Call("build_release", {"target": "2.0"}),
        Call("list_changes"),
        ["Notes: a faster start, and dark mode.", Call("wait")],
        ["Notes : un démarrage plus rapide, et un mode sombre.", Call("wait")],
        "Version 2.0 is built.",
    )


async def main() -> None:
    live = "--live" in sys.argv
    print("Model: Claude" if live else "Model: scripted")
    agent = Agent(
        "claude-opus-4-8", tools=[build_release, list_changes], client=None if live else make_scripted_api().client()
    )
    steered = False
    async with agent.stream("Build 2.0, and write its release notes meanwhile.") as run:
        async for event in run:
            match event:
                case events.ToolStarted(name="wait") if not steered:
                    print("steering: the notes in French too")
                    run.send("Give me the notes in French too.")
                    steered = True
                case events.ToolStarted(name=name):
                    print(f"started {name}")
                case events.ToolProgress(name=name, message=message, done=done, total=total):
                    print(f"  {name}: {message} ({done} of {total})")
                case events.ReplyFinished(content=content):
                    for text in [block["text"] for block in content if block["type"] == "text"]:
                        print(f"model: {text!r}")


if __name__ == "__main__":
    anyio.run(main)
