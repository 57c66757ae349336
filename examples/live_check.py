"""Check callstream's assumptions against the real API: `live_check.py --live [--model ID] [--thinking-model ID]`.

That makes about 20 requests, billed to ANTHROPIC_API_KEY. Without --live, a scripted model answers.
"""

import argparse
import re
import sys
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import anthropic
import anyio
import httpx2
from pydantic import BaseModel, Field

from callstream import Agent, Approve, Limits, RunError, events, tool
from callstream.testing import Call, ScriptedAPI, Thinking

STORY = "The keeper of the lighthouse counted ships all night, and wrote each name in a book that nobody read. " * 2
RATE_LIMIT_HEADERS = [
    f"anthropic-ratelimit-{bucket}-{value}"
    for bucket in ("requests", "input-tokens", "output-tokens")
    for value in ("limit", "remaining")
]
SIMULATION_OPTIONS = {
    "cache": True,
    "bind_thinking": True,
    "requests_per_minute": 1000,
    "input_tokens_per_minute": 1_000_000,
    "output_tokens_per_minute": 100_000,
}


@dataclass
class Checks:
    """Each check returns None on success, or a description of the failure."""

    model: str = "claude-opus-4-8"
    thinking_model: str = "claude-opus-5-6"
    """A model that binds thinking signatures to the system prompt."""
    live: bool = False
    make_api: Callable[..., ScriptedAPI] = ScriptedAPI
    saved_texts: list[str] = field(default_factory=list)
    responses: list[httpx2.Response] = field(default_factory=list)
    http_clients: list[httpx2.AsyncClient] = field(default_factory=list)

    async def save_text(self, text: str) -> str:
        """Save a text."""
        self.saved_texts.append(text)
        await anyio.sleep(0.2)
        return "Saved."

    def make_agent(self, *script: Any, record_responses: bool = False, **options: Any) -> Agent[Any]:
        """A live check uses the default client, unless it needs the HTTP responses."""
        self.saved_texts.clear()
        self.responses.clear()
        api = None if self.live else self.make_api(*script, **SIMULATION_OPTIONS)
        client = api.client() if api else None
        if record_responses:
            http_client = httpx2.AsyncClient(
                transport=api.transport() if api else None,
                trust_env=self.live,
                event_hooks={"response": [self.record_response]},
            )
            self.http_clients.append(http_client)
            client = (api.client if api else anthropic.AsyncAnthropic)(http_client=http_client)
        return Agent(**{"model": self.model, "client": client} | options)

    async def record_response(self, response: httpx2.Response) -> None:
        self.responses.append(response)

    async def check_strict_calls(self) -> str | None:
        agent = self.make_agent(
            [Call("save_text", {"text": "a"}), Call("save_text", {"text": "b"})], "Done.", tools=[self.save_text]
        )
        await agent.run("Save the text 'a', and separately the text 'b'.")
        is_success = sorted(self.saved_texts) == ["a", "b"] and not agent.not_strict
        return None if is_success else f"saved {self.saved_texts}, not strict {agent.not_strict}"

    async def check_truncation_with_previews(self) -> str | None:
        tools = [tool(self.save_text, eager_input_streaming=True)]
        agent = self.make_agent(Call("save_text", {"text": STORY}), "Done.", tools=tools, max_tokens=20)
        async with agent.stream(f"Save exactly this text: {STORY}") as run:
            run_events = [event async for event in run]
        truncation_count = run_events.count(events.ReplyDiscarded("max_tokens", retrying=True))
        previews = [event.snapshot.get("text") for event in run_events if isinstance(event, events.ToolInputDelta)]
        return (
            None
            if truncation_count == 1 and self.saved_texts == previews[-1:] != []
            else f"{truncation_count} truncations, saved {self.saved_texts}"
        )

    async def check_typed_output(self) -> str | None:
        class Sum(BaseModel):
            total: int = Field(ge=0)

        result = await self.make_agent('{"total": 5}', output=Sum).run("What is 2 + 3?")
        return None if result.output == Sum(total=5) else result.text

    async def check_approval(self) -> str | None:
        agent = self.make_agent(Call("save_text", {"text": "a"}), "Done.", tools=[tool(self.save_text, approval=True)])
        paused = await agent.run("Save the text 'a'.")
        if self.saved_texts or not paused.pending:
            return "the run did not pause"
        await agent.resume(paused, decisions={call.id: Approve() for call in paused.pending})
        return None if self.saved_texts == ["a"] else f"saved {self.saved_texts}"

    async def check_background_call(self) -> str | None:
        tools = [tool(self.save_text, background=True)]
        agent = self.make_agent(Call("save_text", {"text": "a"}), Call("wait"), "Done.", tools=tools)
        result = await agent.run("Save the text 'a', and tell me when it is saved.")
        blocks = [block for message in result.messages[1:] for block in message["content"]]
        statuses = [block["status"] for block in blocks if "status" in block]
        return None if statuses == ["running", "completed"] else f"statuses {statuses}"

    async def check_cache_across_runs(self) -> str | None:
        # A unique prefix cannot be cached already. About 5,000 tokens exceed every model's minimum for caching.
        agent = self.make_agent("One.", "Two.", system=f"Session {uuid.uuid4()}. Answer in one word.\n{STORY * 100}")
        written_tokens = (await agent.run("Say 'one'.")).usage.cache_creation_input_tokens
        read_tokens = (await agent.run("Say 'two'.")).usage.cache_read_input_tokens
        return None if read_tokens >= written_tokens > 0 else f"wrote {written_tokens} tokens, read {read_tokens}"

    async def check_rate_limit_headers(self) -> str | None:
        await self.make_agent("Hello.", record_responses=True).run("Say 'hello'.")
        invalid_names = [name for name in RATE_LIMIT_HEADERS if not self.responses[-1].headers.get(name, "").isdigit()]
        return f"missing or not an integer: {invalid_names}" if invalid_names else None

    async def check_summary(self) -> str | None:
        def repeat_code(request: dict) -> str:
            return f"The door code is {''.join(re.findall(r'code is (\d+)', str(request['messages']))[:1])}."

        # About 8,700 tokens, which is above the threshold for a summary: 80% of context_tokens.
        history = [
            {"role": "user", "content": f"The door code is 4817. I will ask for it after this story.\n{STORY * 170}"},
            {"role": "assistant", "content": "Noted."},
        ]
        agent = self.make_agent(repeat_code, tools=[self.save_text], limits=Limits(context_tokens=10_000))
        async with agent.stream("What is the door code?", history=history) as run:
            summaries = [event.summary async for event in run if isinstance(event, events.ContextCompacted)]
        is_success = len(summaries) == 1 and "4817" in summaries[0] and "4817" in run.result.text
        return None if is_success else f"summaries {summaries}, answer {run.result.text}"

    async def check_changed_system_prompt_with_thinking(self) -> str | None:
        agent = self.make_agent(
            [Thinking("Apply the sieve."), "168"],
            "167",
            record_responses=True,
            model=self.thinking_model,
            system="Answer with a number.",
            params={"thinking": {"type": "adaptive"}},
        )
        first = await agent.run("How many primes are below 1,000? Think it through, and verify the count.")
        if not any(block["type"] == "thinking" for block in first.messages[-1]["content"]):
            return "the first reply has no thinking block"
        await agent.with_options(system="Answer briefly.").run("How many of them are odd?", history=first.messages)
        statuses = [response.status_code for response in self.responses if response.status_code in (200, 400)]
        return None if statuses == [200, 400, 200] else f"expected HTTP statuses [200, 400, 200], got {statuses}"


CHECK_NAMES = [name.removeprefix("check_") for name in vars(Checks) if name.startswith("check_")]


async def run_checks(checks: Checks, names: Iterable[str] = CHECK_NAMES) -> int:
    """Return the exit status."""
    print(f"Model: {checks.model if checks.live else 'scripted'}")
    exit_status = 0
    for name in names:
        try:
            failure = await getattr(checks, f"check_{name}")()
        except RunError as error:
            failure = str(error)
        print(f"{name.replace('_', ' ')}: {'ok' if failure is None else f'FAILED {failure!r}'}")
        exit_status |= failure is not None
    for http_client in checks.http_clients:
        await http_client.aclose()
    return exit_status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--live", action="store_true")
    parser.add_argument("--model", default=Checks.model, help="default: %(default)s")
    parser.add_argument("--thinking-model", default=Checks.thinking_model, help="default: %(default)s")
    sys.exit(anyio.run(run_checks, Checks(**vars(parser.parse_args()))))
