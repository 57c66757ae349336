"""A parent agent delegates two concurrent tasks to a child agent. One child needs an approval, which pauses the parent.

No API key is required: scripted models call the real tools. With --live, the agents use the Claude API.
"""

import sys

import anyio

from callstream import Agent, Approve, Limits, Result, StreamedRun, events, tool
from callstream.testing import Call, ScriptedAPI, last_results

HEIGHTS = {"Galdhøpiggen": 2469, "Ben Nevis": 1345}
saved_facts: list[str] = []


@tool(read_only=True)
async def get_height(mountain: str) -> int | None:
    """Look up a mountain's height in metres."""
    return HEIGHTS.get(mountain)


@tool(approval=True)
async def save_fact(text: str) -> str:
    """Add a fact to the shared notebook."""
    saved_facts.append(text)
    return f"Saved: {text}"


def script_researcher(request: dict) -> Call | str:
    task, results = str(request["messages"][0]["content"]), last_results(request)
    mountain = next(name for name in HEIGHTS if name in task)
    if not results:
        return Call("get_height", {"mountain": mountain})
    if "save" in task and results[0]["content"].isdigit():
        return Call("save_fact", {"text": f"{mountain} is {results[0]['content']} m high."})
    return results[0]["content"]


def make_editor_api() -> ScriptedAPI:
    tasks = ["Find the height of Galdhøpiggen.", "Find and save the height of Ben Nevis."]
    return ScriptedAPI([Call("research", {"task": task}) for task in tasks], "Galdhøpiggen is 1,124 m higher.")


async def print_events(run: StreamedRun[str]) -> Result[str]:
    async with run:
        async for event in run:
            match event:
                case events.ChildEvent(event=events.ToolStarted(name=name, input=input)):
                    print(f"  a child calls {name}({input!r})")
                case events.ToolFinished(content=content):
                    print(f"a child answers {content!r}")
    return run.result


async def main() -> None:
    live = "--live" in sys.argv
    print("Models: Claude" if live else "Models: scripted")
    researcher = Agent(
        "claude-haiku-4-5",
        tools=[get_height, save_fact],
        client=None if live else ScriptedAPI(script_researcher).client(),
    )
    editor = Agent(
        "claude-opus-4-8",
        tools=[researcher.as_tool("research", "Look up one fact, and save it if the task says so.")],
        limits=Limits(cost_usd=0.50),  # Shared by the parent and its child runs.
        client=None if live else make_editor_api().client(),
    )
    result = await print_events(editor.stream("Which is higher, Galdhøpiggen or Ben Nevis? Save Ben Nevis's height."))
    while result.pending:
        for call in result.pending:  # A real program would ask its user, for example with console.ask(result).
            print(f"approving {call.name}({call.arguments!r}), with the id {call.id!r}")
        decisions = {call.id: Approve() for call in result.pending}
        result = await print_events(editor.resume_stream(result, decisions=decisions))  # The child continues.

    print(f"{result.text!r}; saved facts: {saved_facts}")
    for model, usage in result.usage.by_model.items():
        print(f"{model}: {usage.requests} requests, ${usage.cost_usd:.4f} at list prices")


if __name__ == "__main__":
    anyio.run(main)
