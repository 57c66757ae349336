"""The scripted API's optional simulations, through the plain SDK client and on a virtual clock."""

import anthropic
import anyio
import pytest
from support import MODEL
from virtual_time import inline_worker_threads, make_virtual_backend  # noqa: F401

from callstream.testing import HttpError, ScriptedAPI, Thinking

pytestmark = pytest.mark.anyio
EPHEMERAL = {"type": "ephemeral"}


@pytest.fixture
def anyio_backend():
    return make_virtual_backend("trio")


def make_text(token_count, letter="x", cache_control=None):
    block = {"type": "text", "text": letter * 4 * token_count}
    return {**block, "cache_control": cache_control} if cache_control else block


async def send_request(api, content="Hi.", **fields):
    fields = {"model": MODEL, "max_tokens": 4000, "messages": [{"role": "user", "content": content}], **fields}
    async with api.client(max_retries=0).beta.messages.stream(**fields) as stream:
        return await stream.get_final_message(), stream.response.headers


async def get_input_usage(api, content="Hi.", **fields):
    usage = (await send_request(api, content, **fields))[0].usage
    return usage.input_tokens, usage.cache_creation_input_tokens or 0, usage.cache_read_input_tokens or 0


async def test_given_retry_after_replaces_the_default():
    api = ScriptedAPI(HttpError(429, headers={"Retry-After": "7", "x-trace": "a"}), HttpError(429))
    for expected in (("7", None, "a"), (None, "1", None)):
        with pytest.raises(anthropic.RateLimitError) as caught:
            await send_request(api)
        assert tuple(map(caught.value.response.headers.get, ("retry-after", "retry-after-ms", "x-trace"))) == expected


@pytest.mark.parametrize(("ttl", "ttl_seconds", "write_price"), [("5m", 300, 1.25), ("1h", 3600, 2)])
async def test_cache_entry_is_written_read_refreshed_and_expired(ttl, ttl_seconds, write_price):
    api = ScriptedAPI(lambda request: "Done.", cache=True)
    system = [make_text(2000, cache_control={**EPHEMERAL, "ttl": ttl})]
    assert await get_input_usage(api, system=system) == (1, 2000, 0)
    for _ in range(2):
        await anyio.sleep(ttl_seconds - 1)
        assert await get_input_usage(api, system=system) == (1, 0, 2000)
    assert api.billed_input_tokens == 3 + 2000 * write_price + 400
    assert await get_input_usage(api, system=system, model="another-model") == (1, 2000, 0)
    await anyio.sleep(ttl_seconds + 1)
    assert await get_input_usage(api, system=system) == (1, 2000, 0)


async def test_cache_writes_only_at_a_breakpoint_above_the_minimum():
    api = ScriptedAPI(lambda request: "Done.", cache=True)
    assert await get_input_usage(api, system=[make_text(1023, cache_control=EPHEMERAL)]) == (1024, 0, 0)
    for prompt in ("One.", "Two."):
        assert await get_input_usage(api, prompt, system=[make_text(2000)], cache_control=EPHEMERAL) == (0, 2001, 0)


@pytest.mark.parametrize(("block_count", "expected_read_tokens"), [(19, 2000), (20, 0)])
async def test_cache_lookback_is_twenty_blocks(block_count, expected_read_tokens):
    api = ScriptedAPI(lambda request: "Done.", cache=True)
    await send_request(api, [make_text(2000, cache_control=EPHEMERAL)])
    content = [make_text(2000), *[make_text(1)] * block_count]
    assert (await get_input_usage(api, content, cache_control=EPHEMERAL))[2] == expected_read_tokens


async def test_cache_entry_is_unreadable_until_its_response_begins():
    api = ScriptedAPI(lambda request: "Done.", cache=True, first_byte_seconds=1)
    read_tokens = {}

    async def send_after(seconds):
        await anyio.sleep(seconds)
        read_tokens[seconds] = (await get_input_usage(api, system=[make_text(2000, cache_control=EPHEMERAL)]))[2]

    async with anyio.create_task_group() as tasks:
        for seconds in (0, 0.9, 1.1):
            tasks.start_soon(send_after, seconds)
    assert read_tokens == {0: 0, 0.9: 0, 1.1: 2000}


@pytest.mark.parametrize(
    ("option", "limit", "expected_remaining"),
    [("requests_per_minute", 12, "1"), ("input_tokens_per_minute", 14_400, "1000")],
)
async def test_bucket_rejects_until_retry_after_without_consuming_the_script(option, limit, expected_remaining):
    api = ScriptedAPI("One.", "Two.", "Three.", burst_seconds=10, **{option: limit})
    _, headers = await send_request(api, [make_text(1200)])
    prefix = f"anthropic-ratelimit-{option.removesuffix('_per_minute').replace('_', '-')}"
    assert (headers[f"{prefix}-limit"], headers[f"{prefix}-remaining"]) == (str(limit), expected_remaining)
    await send_request(api, [make_text(1200)])
    with pytest.raises(anthropic.RateLimitError) as caught:
        await send_request(api, [make_text(1200)])
    assert caught.value.response.headers["retry-after"] == "5"
    await anyio.sleep(5)
    assert (await send_request(api, [make_text(1200)]))[0].content[0].text == "Three."
    assert api.status_counts == {200: 3, 429: 1}


async def test_output_bucket_is_charged_for_generated_tokens_and_headers_are_optional():
    api = ScriptedAPI(lambda request: "x" * 480, output_tokens_per_minute=60, rate_limit_headers=False)
    _, headers = await send_request(api)
    assert not [name for name in headers if "ratelimit" in name]
    with pytest.raises(anthropic.RateLimitError, match="output-tokens") as caught:
        await send_request(api)
    assert caught.value.response.headers["retry-after"] == "61"


def test_nonpositive_limit_is_rejected():
    with pytest.raises(ValueError, match="input_tokens_per_minute must be positive"):
        ScriptedAPI(input_tokens_per_minute=0)


async def test_context_window_rejects_a_prompt_and_truncates_a_reply():
    api = ScriptedAPI("y" * 100, context_window=1000)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 1001 tokens > 1000 maximum"):
        await send_request(api, [make_text(1001)])
    message, _ = await send_request(api, [make_text(990)])
    assert (message.stop_reason, message.content[0].text) == ("model_context_window_exceeded", "y" * 40)


async def test_thinking_signature_binds_the_prefix():
    api = ScriptedAPI(lambda request: [Thinking("Hm."), "Done."], bind_thinking=True)
    messages = [{"role": "user", "content": "Start."}]
    for _ in range(3):
        reply, _ = await send_request(api, messages=messages, system="Original.")
        messages.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
        messages.append({"role": "user", "content": "Continue."})

    def remove_thinking(*indexes):
        return [{**m, "content": m["content"][1:]} if i in indexes else m for i, m in enumerate(messages)]

    marked_prompt = {"role": "user", "content": [{"text": "Start.", "type": "text", "cache_control": EPHEMERAL}]}
    binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    escape = {"thinking": {"type": "adaptive", **binding}, "betas": ["thinking-binding-controls-2026-08-01"]}
    original = {"messages": messages, "system": "Original."}
    for change in (
        {"messages": [marked_prompt, *messages[1:]]},
        {"messages": remove_thinking(1)},
        {"messages": remove_thinking(1, 3, 5), "system": "Edited."},
        {"system": "Edited.", **escape},
    ):
        await send_request(api, **original | change)
    for change in (
        {"system": "Edited."},
        {"tools": [{"name": "added", "input_schema": {"type": "object"}}]},
        {"messages": messages[2:]},
        {"messages": remove_thinking(3)},
    ):
        with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
            await send_request(api, **original | change)
    for change in ({"betas": []}, {"thinking": {"type": "disabled", **binding}}):
        with pytest.raises(anthropic.BadRequestError, match="block_binding"):
            await send_request(api, **original | escape | change)
