"""Soak test of long runs and conversations, against a scripted model with default context settings.

python3 tools/dev.py python tools/soak_context.py [--turns 1000] [--messages 1000]

The results of one run total a context window for every 50 turns, while a background call stays open. Then a
conversation is stored in memory and in SQLite. Exits with 1 after a repeated or missing side effect, more than one
rejected request, or a log that is three times the size of its transcript.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import anyio
import httpx2

from callstream import Agent, Limits, tool
from callstream.journal import Journal, MemoryJournal, SQLiteJournal
from callstream.testing import Call, ScriptedAPI

MODEL = "claude-haiku-4-5"
WINDOW_TOKENS = 200_000
CHARS_PER_TOKEN = 4
RESULT_CHARS = WINDOW_TOKENS * CHARS_PER_TOKEN // 50
SAMPLE_COUNT = 10


class TimedTransport(httpx2.AsyncBaseTransport):
    """Measures the CPU time in which the scripted API parses and validates requests."""

    def __init__(self, api: ScriptedAPI) -> None:
        self._transport = api.transport()
        self.cpu_seconds = 0.0

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        start_time = time.process_time()
        response = await self._transport.handle_async_request(request)
        self.cpu_seconds += time.process_time() - start_time
        return response


async def soak_run(turn_count: int) -> list[str]:
    """Return a description of each failure."""
    effects: list[int] = []
    summarized_steps: list[int] = []
    last_step_finished, watch_result_sent = anyio.Event(), anyio.Event()

    @tool
    async def run_step(number: int) -> str:
        effects.append(number)
        if number == turn_count:
            last_step_finished.set()
        return f"Finished step {number}.".ljust(RESULT_CHARS, "x")

    @tool(background=True, timeout=None)
    async def watch_steps() -> str:
        effects.append(0)
        await last_step_finished.wait()
        return "The watch has ended."

    def make_reply(request: dict[str, Any]) -> str | Call:
        """Progress is read from the request, so a lost result or summary repeats a step."""
        matches = (re.findall(r"Finished step (\d+)", json.dumps(message)) for message in reversed(request["messages"]))
        step = int(next(filter(None, matches), ["0"])[-1])
        if step == turn_count and "The watch has ended." in json.dumps(request["messages"]):
            watch_result_sent.set()
        if "Write a summary" in json.dumps(request["messages"][-1]):
            summarized_steps.append(step)
            return f"Finished step {step}."
        if not step and len(request["messages"]) == 1:
            return Call("watch_steps")
        return Call("run_step", {"number": step + 1}) if step < turn_count else "Done."

    api = ScriptedAPI(make_reply, context_window=WINDOW_TOKENS, chars_per_token=CHARS_PER_TOKEN, keep_requests=False)
    agent = Agent(MODEL, tools=[run_step, watch_steps], client=api.client(), limits=Limits(turns=turn_count + 3))
    start_time = time.process_time()
    result = await agent.run("Run every step.")
    print(
        f"{turn_count:,} turns with {turn_count / 50:g} windows of results: {len(summarized_steps)} summaries, "
        f"{len(api.refusals)} rejected requests, {time.process_time() - start_time:.1f} s of CPU with the scripted API."
    )
    checks = {
        "A side effect was repeated or is missing.": effects == list(range(turn_count + 1)),
        "More than one request was rejected.": len(api.refusals) <= 1,
        "The answer is incorrect.": result.text == "Done.",
        "The background call's result was lost.": watch_result_sent.is_set(),
    }
    return [failure for failure, has_passed in checks.items() if not has_passed]


async def soak_conversation(journal: Journal, message_count: int) -> list[str]:
    """Each message is a prompt of 100 characters, to which the reply has 400."""
    api = ScriptedAPI(lambda request: "word " * 80, fragment_chars=100, keep_requests=False)
    transport = TimedTransport(api)
    client = api.client(http_client=httpx2.AsyncClient(transport=transport, trust_env=False))
    agent, cpu_seconds = Agent(MODEL, client=client, journal=journal), []
    for number in range(1, message_count + 1):
        start_time = time.process_time() - transport.cpu_seconds
        await agent.run(f"Message {number}.".ljust(100, "x"), conversation_id="chat")
        cpu_seconds.append(time.process_time() - transport.cpu_seconds - start_time)
    stored_bytes = sum(len(record.encode()) for record in await journal.read("chat"))
    transcript_bytes = len(json.dumps(await journal.transcript("chat"), separators=(",", ":")))
    timings = ", ".join(
        f"{statistics.median(cpu_seconds[:count][-SAMPLE_COUNT:]) * 1000:.1f} ms at {count:,}"
        for count in (message_count // 10, message_count)
    )
    print(
        f"{type(journal).__name__}: CPU per message {timings}, without the scripted API. "
        f"{stored_bytes:,} bytes of records, "
        f"{stored_bytes / transcript_bytes:.2f} times the transcript."
    )
    return [] if stored_bytes < 3 * transcript_bytes else ["The log is at least three times its transcript."]


async def run_soaks(turn_count: int, message_count: int) -> list[str]:
    failures = await soak_run(turn_count) + await soak_conversation(MemoryJournal(), message_count)
    with tempfile.TemporaryDirectory() as directory:
        return failures + await soak_conversation(SQLiteJournal(Path(directory, "runs.db")), message_count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=1000)
    parser.add_argument("--messages", type=int, default=1000)
    options = parser.parse_args()
    if options.turns < 1 or options.messages < 10:
        parser.error("--turns must be at least 1, and --messages at least 10")
    failures = anyio.run(run_soaks, options.turns, options.messages)
    print("\n".join(failures) or "Every side effect happened once.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
