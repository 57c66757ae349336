"""An agent on Vertex AI, whose organisation policy forbids strict mode. The agent adapts, and still validates.

No credentials are required: a scripted model answers the SDK's real Vertex client. With --live it uses your Google
credentials and ANTHROPIC_VERTEX_PROJECT_ID.
"""

import sys

import httpx2
from anthropic import AsyncAnthropicVertex

from callstream import Agent
from callstream.testing import Call, HttpError, ScriptedAPI


def add_numbers(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def make_scripted_client() -> AsyncAnthropicVertex:
    policy = HttpError(400, "The organisation's policy disallows the feature structured_outputs.")
    api = ScriptedAPI(policy, Call("add_numbers", {"a": 19, "b": 23}), "It is 42.")
    http_client = httpx2.AsyncClient(transport=api.transport(), trust_env=False)
    return AsyncAnthropicVertex(region="global", project_id="demo", access_token="scripted", http_client=http_client)


if __name__ == "__main__":
    live = "--live" in sys.argv
    print("Model: Claude" if live else "Model: scripted")
    client = AsyncAnthropicVertex(region="global") if live else make_scripted_client()
    agent = Agent("claude-haiku-4-5@20251001", tools=[add_numbers], client=client)
    print(repr(agent.run_sync("What is 19 + 23?").text))
    print("Not strict:", agent.not_strict)
