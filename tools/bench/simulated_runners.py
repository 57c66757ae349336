"""Each runner for the cost and rate limit simulations: a system prompt, a prompt per run, and optional caching.

Caching is the cheapest setting that the library documents for the job, so a one-shot job does not cache its prompts.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anthropic
import anyio
from workloads import MAX_TOKENS, MODEL

type RunPrompt = Callable[[str], Awaitable[str]]
"""Runs one conversation to its end, and returns the final text."""

FINAL_TEXT = "Done."
_CACHE_CONTROL = {"type": "ephemeral"}


@dataclass(frozen=True)
class RunnerOptions:
    system: str
    tools: list[Callable[..., Any]]
    is_caching: bool = False


def build_callstream(client: anthropic.AsyncAnthropic, options: RunnerOptions) -> RunPrompt:
    from callstream import Agent

    agent = Agent(MODEL, tools=options.tools, system=options.system, client=client, max_tokens=MAX_TOKENS)

    async def run_prompt(prompt: str) -> str:
        return (await agent.run(prompt)).text

    return run_prompt


def build_sdk(client: anthropic.AsyncAnthropic, options: RunnerOptions) -> RunPrompt:
    # The scripted API has no server-held threads. They shorten the upload, but the whole context is still billed.
    fields: dict[str, Any] = {"model": MODEL, "max_tokens": MAX_TOKENS, "system": options.system, "thread": False}
    fields["tools"] = [anthropic.beta_async_tool(function) for function in options.tools]
    if options.is_caching:
        fields["system"] = [{"type": "text", "text": options.system, "cache_control": _CACHE_CONTROL}]
        fields |= {"cache_control": _CACHE_CONTROL} if options.tools else {}

    async def run_prompt(prompt: str) -> str:
        runner = client.beta.messages.tool_runner(messages=[{"role": "user", "content": prompt}], stream=True, **fields)
        return (await runner.until_done()).content[0].text

    return run_prompt


def build_pydantic_ai(client: anthropic.AsyncAnthropic, options: RunnerOptions) -> RunPrompt:
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client))
    settings: dict[str, Any] = {"max_tokens": MAX_TOKENS}
    if options.is_caching:
        settings["cache"] = True if options.tools else {"messages": False}
    agent = Agent(model, name="shop", tools=options.tools, instructions=options.system, model_settings=settings)

    async def run_prompt(prompt: str) -> str:
        async with agent.run_stream_events(prompt, usage_limits=UsageLimits(request_limit=None)) as stream:
            return [event async for event in stream][-1].result.output

    return run_prompt


def build_langchain(client: anthropic.AsyncAnthropic, options: RunnerOptions) -> RunPrompt:
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

    model = ChatAnthropic(model=MODEL, max_tokens=MAX_TOKENS, async_client=client, streaming=True)
    middleware = [AnthropicPromptCachingMiddleware()] if options.is_caching else []
    agent = create_agent(model, tools=options.tools, system_prompt=options.system, middleware=middleware)

    async def run_prompt(prompt: str) -> str:
        state = await agent.ainvoke({"messages": [{"role": "user", "content": prompt}]}, {"recursion_limit": 10_000})
        return state["messages"][-1].text

    return run_prompt


def build_strands(client: anthropic.AsyncAnthropic, options: RunnerOptions) -> RunPrompt:
    from strands import Agent, tool
    from strands.models.anthropic import AnthropicModel
    from strands.models.model import CacheConfig

    config = {"cache_config": CacheConfig(messages_ttl=bool(options.tools))} if options.is_caching else {}
    model = AnthropicModel(client=client, model_id=MODEL, max_tokens=MAX_TOKENS, **config)
    tools = [tool(function) for function in options.tools]

    async def run_prompt(prompt: str) -> str:
        # Without context_manager=False it could discard history, and would no longer do the same job.
        agent = Agent(model, system_prompt=options.system, tools=tools, callback_handler=None, context_manager=False)
        return str(await agent.invoke_async(prompt)).strip()

    return run_prompt


RUNNER_BUILDERS = {
    "callstream": build_callstream,
    "SDK runner": build_sdk,
    "pydantic-ai": build_pydantic_ai,
    "LangChain": build_langchain,
    "Strands": build_strands,
}


async def run_prompts(run_prompt: RunPrompt, prompts: list[str], concurrency: int) -> list[Exception]:
    """Return the exception of each run that failed or ended with the wrong text."""
    errors: list[Exception] = []
    remaining_prompts = iter(prompts)

    async def run_worker() -> None:
        for prompt in remaining_prompts:
            try:
                if (text := await run_prompt(prompt)) != FINAL_TEXT:
                    errors.append(ValueError(f"The final text is {text!r}, expected {FINAL_TEXT!r}."))
            except Exception as error:
                errors.append(error)

    async with anyio.create_task_group() as tasks:
        for _ in range(concurrency):
            tasks.start_soon(run_worker)
    return errors
