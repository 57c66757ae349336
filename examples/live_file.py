"""Show a file line by line while the model writes it. It is saved only once the call is complete.

No API key is required: a scripted model calls the real tool. With --live, the agent uses the Claude API.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from callstream import Agent, Context, ToolError, events, tool
from callstream.testing import Call, ScriptedAPI

SCRIPTED_FILE = '''\
def primes(limit: int) -> list[int]:
    """The primes below `limit`, by the sieve of Eratosthenes."""
    found, crossed = [], set()
    for number in range(2, limit):
        if number not in crossed:
            found.append(number)
            crossed.update(range(number * number, limit, number))
    return found
'''


@tool(eager_input_streaming=True)
def write_file(ctx: Context[Path], name: str, text: str) -> str:
    """Save a file in the project's directory."""
    path = (ctx.deps / name).resolve()
    if path.parent != ctx.deps:
        raise ToolError("name must be a file name without a directory.")
    return f"Saved {path.write_text(text, encoding='utf-8')} characters."


def escape_control_characters(text: str) -> str:
    """Prevent the terminal from interpreting escape sequences in model output."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def main() -> None:
    script = ScriptedAPI(Call("write_file", {"name": "primes.py", "text": SCRIPTED_FILE}), "Done.", pace=0.04)
    agent = Agent("claude-opus-4-8", tools=[write_file], client=None if "--live" in sys.argv else script.client())
    print("Model: Claude" if "--live" in sys.argv else "Model: scripted")

    fragment_counts: dict[str, int] = defaultdict(int)
    with (
        tempfile.TemporaryDirectory() as directory,
        agent.stream_sync("Write primes.py, with a short sieve.", deps=Path(directory).resolve()) as run,
    ):
        for event in run:
            match event:
                case events.ToolInputDelta(call_id=call_id):
                    fragment_counts[call_id] += 1
                    for change in event.changes:  # Incremental, so the cost per fragment is constant.
                        match change:
                            case ("finish", ("name",), str(name)):
                                print(f"--- {escape_control_characters(name)}")
                            case ("append", ("text",), text):
                                print(escape_control_characters(text), end="", flush=True)
                case events.ReplyDiscarded():
                    print("\n--- discarded: nothing above was saved")
                case events.ToolFinished(call_id=call_id, content=content):
                    print(f"--- shown in {fragment_counts[call_id]} fragments. {content!r}")


if __name__ == "__main__":
    main()
