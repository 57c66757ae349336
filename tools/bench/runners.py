"""The compared runners, each configured as its documentation advises, with its default transport.

Each is a context manager that yields a function, which performs one streamed run and reads every event. Clients take
the server's URL and the dummy key from the environment. Imports are local, so a process loads only its own library.
"""

import asyncio
import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from shop_tools import READ_ONLY_TOOLS, TOOLS
from workloads import MAX_TOKENS, MODEL, PROMPT, SYSTEM, Call, StreamSummary, Workload, format_call_id
lazy import anthropic
lazy import httpx2

type Run = Callable[[], Awaitable[StreamSummary | None]]

_REQUEST_FIELDS: dict[str, Any] = {"model": MODEL, "max_tokens": MAX_TOKENS, "system": SYSTEM, "stream": True}


def create_agent(tools: list[Any] | None = None, **options: Any) -> Any:
    from callstream import Agent, tool

    if tools is None:
        tools = [tool(function, read_only=function in READ_ONLY_TOOLS) for function in TOOLS]
    return Agent(MODEL, **{"tools": tools, "system": SYSTEM, "max_tokens": MAX_TOKENS, **options})


async def read_previews(agent: Any, preview_attribute: str = "snapshot") -> StreamSummary:
    from callstream.events import TextDelta, ToolInputDelta

    texts, char_count, previews = [], 0, {}
    async with agent.stream(PROMPT) as stream:
        async for event in stream:
            if isinstance(event, ToolInputDelta):
                previews[event.name] = getattr(event, preview_attribute)  # A preview is parsed when it is read.
                char_count += len(event.fragment)
            elif isinstance(event, TextDelta):
                texts.append(event.text)
    return StreamSummary("".join(texts), char_count)


@asynccontextmanager
async def open_callstream(workload: Workload) -> AsyncIterator[Run]:
    """The default client, which `async with` keeps open between samples, as every peer's client is."""
    async with create_agent() as agent:
        yield functools.partial(read_previews, agent)


@asynccontextmanager
async def open_sdk_runner(workload: Workload, *, use_aiohttp: bool = False) -> AsyncIterator[Run]:
    fields = {**_REQUEST_FIELDS, "tools": [anthropic.beta_async_tool(function) for function in TOOLS]}
    fields["run_tools_eagerly"] = workload.script == "slow"  # In other workloads it costs CPU and saves no time.

    async def run() -> StreamSummary:
        texts, char_count = [], 0
        async for stream in client.beta.messages.tool_runner(messages=[{"role": "user", "content": PROMPT}], **fields):
            async for event in stream:
                if event.type == "input_json":  # Its `snapshot` is already built.
                    char_count += len(event.partial_json)
                elif event.type == "text":
                    texts.append(event.text)
        return StreamSummary("".join(texts), char_count)

    http_client = anthropic.DefaultAioHttpClient() if use_aiohttp else None
    async with anthropic.AsyncAnthropic(http_client=http_client) as client:
        yield run


@asynccontextmanager
async def open_chatlas(workload: Workload) -> AsyncIterator[Run]:
    from chatlas import Chat, ChatAnthropic

    async def run() -> StreamSummary:
        chat = idle_chats.pop()
        texts = [text async for text in await chat.stream_async(PROMPT)]
        chat.set_turns([])
        idle_chats.append(chat)
        return StreamSummary("".join(texts), None)

    async with ChatAnthropic(model=MODEL, max_tokens=MAX_TOKENS) as template:
        for function in TOOLS:
            template.register_tool(function)
        # A chat holds one conversation. These share one client and are reused, like the other runners' agents.
        idle_chats = [Chat(template.provider, SYSTEM) for _ in range(workload.concurrency)]
        for chat in idle_chats:
            chat.set_tools(template.get_tools())
        yield run


@asynccontextmanager
async def open_pydantic_ai(workload: Workload) -> AsyncIterator[Run]:
    from pydantic_ai import Agent, PartDeltaEvent, ToolCallPartDelta, UsageLimits
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    async def run() -> StreamSummary:
        char_count = 0
        async with agent.run_stream_events(PROMPT, usage_limits=UsageLimits(request_limit=None)) as stream:
            async for event in stream:
                if isinstance(event, PartDeltaEvent) and isinstance(event.delta, ToolCallPartDelta):
                    char_count += len(event.delta.args_delta)
        return StreamSummary(event.result.output, char_count)

    async with anthropic.AsyncAnthropic() as client:
        model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client))
        settings = {"max_tokens": MAX_TOKENS}  # Server-held threads are off by default, and cost it more CPU.
        agent = Agent(model, name="shop", tools=TOOLS, instructions=SYSTEM, model_settings=settings)
        yield run


@asynccontextmanager
async def open_langchain(workload: Workload) -> AsyncIterator[Run]:
    from langchain import agents
    from langchain_anthropic import ChatAnthropic

    async def run() -> StreamSummary:
        texts, char_count, input = [], 0, {"messages": [{"role": "user", "content": PROMPT}]}
        async for message, _ in agent.astream(input, {"recursion_limit": 10_000}, stream_mode="messages"):
            if chunks := getattr(message, "tool_call_chunks", None):
                char_count += sum(len(chunk["args"] or "") for chunk in chunks)
            else:
                texts.append(message.text)
        return StreamSummary("".join(texts), char_count)

    async with anthropic.AsyncAnthropic() as client:
        model = ChatAnthropic(model=MODEL, max_tokens=MAX_TOKENS, async_client=client)
        agent = agents.create_agent(model, tools=TOOLS, system_prompt=SYSTEM)
        yield run


@asynccontextmanager
async def open_strands(workload: Workload) -> AsyncIterator[Run]:
    from strands import Agent, tool
    from strands.models.anthropic import AnthropicModel

    async def run() -> StreamSummary:
        char_count, agent = 0, idle_agents.pop()
        async for event in agent.stream_async(PROMPT):
            if "current_tool_use" in event:
                char_count += len(event["delta"]["toolUse"]["input"])
        agent.messages.clear()
        agent.event_loop_metrics = type(agent.event_loop_metrics)()
        idle_agents.append(agent)
        return StreamSummary(str(event["result"]), char_count)

    async with anthropic.AsyncAnthropic() as client:
        model = AnthropicModel(client=client, model_id=MODEL, max_tokens=MAX_TOKENS)
        options = {"tools": [tool(function) for function in TOOLS], "callback_handler": None, "context_manager": False}
        # An agent holds one conversation. These are reused, like the other runners' agents.
        idle_agents = [Agent(model, system_prompt=SYSTEM, **options) for _ in range(workload.concurrency)]
        yield run


def _list_tool_definitions() -> list[Any]:
    return [anthropic.beta_async_tool(function).to_dict() for function in TOOLS]


@asynccontextmanager
async def open_handwritten_loop(workload: Workload) -> AsyncIterator[Run]:
    """A minimal loop over the SDK's raw events, with no validation, previews, limits or error handling."""
    fields = {**_REQUEST_FIELDS, "tools": _list_tool_definitions()}
    handlers = {function.__name__: function for function in TOOLS}

    async def execute_call(call: dict[str, Any]) -> dict[str, Any]:
        content = await handlers[call["name"]](**call["input"])
        return {"type": "tool_result", "tool_use_id": call["id"], "content": content}

    async def run() -> StreamSummary:
        char_count, messages = 0, [{"role": "user", "content": PROMPT}]
        while True:
            blocks, fragments = [], []
            async for event in await client.messages.create(messages=messages, **fields):
                if event.type == "content_block_delta":
                    fragments.append(event.delta.text if event.delta.type == "text_delta" else event.delta.partial_json)
                elif event.type == "content_block_start":
                    blocks.append(event.content_block.to_dict())
                elif event.type == "content_block_stop":
                    text, fragments = "".join(fragments), []
                    is_call = blocks[-1]["type"] == "tool_use"
                    blocks[-1] |= {"input": json.loads(text)} if is_call else {"text": text}
                    char_count += len(text) if is_call else 0
            if not (calls := [block for block in blocks if block["type"] == "tool_use"]):
                return StreamSummary(blocks[-1]["text"], char_count)
            results = await asyncio.gather(*map(execute_call, calls))
            messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]

    async with anthropic.AsyncAnthropic() as client:
        yield run


@asynccontextmanager
async def open_transport_only(workload: Workload) -> AsyncIterator[Run]:
    """The SDK's client on aiohttp sends pre-encoded requests, and discards the response bytes."""
    body = {**_REQUEST_FIELDS, "tools": _list_tool_definitions(), "messages": [{"role": "user", "content": PROMPT}]}
    requests = []
    for turn, reply in enumerate(workload.replies):
        requests.append(json.dumps(body).encode())
        calls = {format_call_id(turn, index): part for index, part in enumerate(reply) if isinstance(part, Call)}
        uses = [{"type": "tool_use", "id": id, "name": call.name, "input": call.input} for id, call in calls.items()]
        results = [{"type": "tool_result", "tool_use_id": id, "content": "x" * 230} for id in calls]
        body["messages"] += [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]

    async def run() -> None:
        for request in requests:
            response = await client.post("/v1/messages", content=request, cast_to=httpx2.Response, stream=True)
            async for _ in response.aiter_bytes():
                pass

    async with anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient()) as client:
        yield run


PEERS = {
    "SDK runner": open_sdk_runner,
    "chatlas": open_chatlas,
    "pydantic-ai": open_pydantic_ai,
    "LangChain": open_langchain,
    "Strands": open_strands,
}
TRANSPORT_ONLY = "Transport only"
REFERENCES = {
    "SDK runner on aiohttp": functools.partial(open_sdk_runner, use_aiohttp=True),
    "Hand-written loop": open_handwritten_loop,
    TRANSPORT_ONLY: open_transport_only,
}
RUNNERS = {"callstream": open_callstream, **PEERS, **REFERENCES}
