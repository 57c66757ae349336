"""The hold on a cold prompt prefix, and the bill that results. Times are virtual."""

import anyio
import httpx2
import pytest
from support import MODEL, collect_events, filter_events, make_agent
from virtual_time import anyio_backend, inline_worker_threads, make_virtual_backend, run_batch, run_concurrently  # noqa: F401

from callstream import Agent, ModelError
from callstream._model import cache_warming
from callstream.events import RequestDelayed
from callstream.testing import Call, HttpError, ScriptedAPI, by_turn

pytestmark = pytest.mark.anyio
LONG_TEXT = "x" * 8000
CACHE_CONTROL = {"type": "ephemeral"}


def make_timed_agent(*, first_byte_seconds=1, system=LONG_TEXT, **options):
    """Return an agent, its API, and a list that receives the time of each request in seconds from now."""
    start_time, send_times = anyio.current_time(), []

    def record_time(request):
        send_times.append(round(anyio.current_time() - start_time, 2))
        return "Done."

    api_options = {"cache": True, "first_byte_seconds": first_byte_seconds}
    return *make_agent(record_time, system=system, api=api_options, **options), send_times


async def test_cold_prefix_is_written_once_and_is_then_warm_until_it_expires():
    agent, api, send_times = make_timed_agent()
    await run_batch(agent, 5)
    assert send_times == [0, 1, 1, 1, 1]
    assert api.billed_input_tokens == pytest.approx(2000 * 1.25 + 4 * 200, abs=20)
    for idle_seconds, expected_seconds in [(290, 1), (290, 1), (310, 2)]:
        await anyio.sleep(idle_seconds)
        assert await run_batch(agent, 5) == pytest.approx(expected_seconds)


async def test_one_hour_entry_stays_warm_for_an_hour():
    agent, _, _ = make_timed_agent(params={"cache_control": {**CACHE_CONTROL, "ttl": "1h"}})
    await agent.run("Go.")
    await anyio.sleep(3500)
    assert await run_batch(agent, 5) == pytest.approx(1)


@pytest.mark.parametrize("options", [{"system": "Be brief."}, {"system": None}, {"params": {"cache_control": None}}])
async def test_prefix_that_is_not_cached_causes_no_hold(options):
    agent, _, send_times = make_timed_agent(**options)
    await run_batch(agent, 5)
    assert send_times == [0] * 5


async def test_hold_ends_after_five_seconds():
    agent, _, send_times = make_timed_agent(first_byte_seconds=60)
    await run_batch(agent, 4)
    assert send_times == [0, 5, 5, 5]


async def test_hold_ends_when_the_first_request_is_cancelled():
    agent, _, send_times = make_timed_agent()

    async def run_until_cancelled():
        with anyio.move_on_after(0.5):
            await agent.run("Cancelled.")

    async def run_later_batch():
        await anyio.sleep(0.1)
        await run_batch(agent, 3)

    await run_concurrently(run_until_cancelled, run_later_batch)
    assert send_times == [0, 0.5, 0.5, 0.5]


async def test_hold_ends_when_the_first_request_fails():
    api = ScriptedAPI(HttpError(400), lambda request: "Done.")

    async def respond_slowly(request):
        await anyio.sleep(1)
        return await api.transport().handle_async_request(request)

    client = api.client(http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(respond_slowly)))
    agent = Agent(MODEL, system=LONG_TEXT, client=client)
    outcomes, seconds = await run_concurrently(*[lambda: agent.run("Go.")] * 4)
    assert sum(isinstance(outcome, ModelError) for outcome in outcomes) == 1
    assert seconds == pytest.approx(2)


async def test_hold_is_shared_by_agents_with_the_same_prefix_and_model():
    agent, api, send_times = make_timed_agent()
    others = [(MODEL, LONG_TEXT), (MODEL, "y" * 8000), ("claude-haiku-4-5", LONG_TEXT * 3)]
    agents = [agent, *(Agent(model, system=system, client=api.client()) for model, system in others)]
    await run_concurrently(*(lambda agent=agent: agent.run("Go.") for agent in agents))
    assert send_times == [0, 0, 0, 1]


async def test_breakpoint_in_a_shared_prompt_is_held_too():
    agent, _, send_times = make_timed_agent(system=None)
    document = {"type": "text", "text": LONG_TEXT, "cache_control": CACHE_CONTROL}
    prompts = [[document, {"type": "text", "text": f"Question {index}."}] for index in range(3)]
    await run_concurrently(*(lambda prompt=prompt: agent.run(prompt) for prompt in prompts))
    assert send_times == [0, 1, 1]


async def test_only_a_held_run_reports_a_delay():
    agent, _, _ = make_timed_agent()
    outcomes, _ = await run_concurrently(*[lambda: collect_events(agent.stream("Go."))] * 2)
    reasons = [[event.reason for event in filter_events(RequestDelayed, events)] for events, _ in outcomes]
    assert sorted(reasons) == [[], ["cache_warming"]]


async def test_first_response_also_reports_the_rate_limit():
    options = {"first_byte_seconds": 1, "requests_per_minute": 300, "burst_seconds": 1}
    agent, api = make_agent(lambda request: "Done.", system=LONG_TEXT, api=options)
    await run_batch(agent, 40)
    assert api.status_counts == {200: 40}


async def read_record(record_id: int) -> str:
    return "x" * 1600


@pytest.mark.parametrize("anyio_backend", [make_virtual_backend("asyncio")], ids=["asyncio"])
@pytest.mark.parametrize(
    ("run_count", "concurrency", "system_tokens", "prompt_tokens", "turn_count", "max_billed_tokens"),
    [
        (200, 50, 6000, 1500, 0, 765_000 / 1.7),
        (60, 20, 8000, 50, 2, 401_000 / 1.7),
        (20, 20, 20_000, 50, 1, 553_000 / 4),
        (1, 1, 3000, 50, 40, 71_500),
    ],
)
async def test_bill_meets_the_benchmark_target(
    run_count, concurrency, system_tokens, prompt_tokens, turn_count, max_billed_tokens
):
    """Each maximum is the bill of the cheapest caching peer in tools/bench/cost.py, divided by the target ratio."""
    script = by_turn(*(Call("read_record", {"record_id": turn}) for turn in range(turn_count)), "Done.")
    options = {"system": "x" * 4 * system_tokens, "tools": [read_record] if turn_count else []}
    agent, api = make_agent(script, api={"cache": True, "first_byte_seconds": 0.8, "keep_requests": False}, **options)
    prompts = (str(index).ljust(4 * prompt_tokens, ".") for index in range(run_count))

    async def run_worker():
        for prompt in prompts:
            await agent.run(prompt)

    await run_concurrently(*[run_worker] * concurrency)
    assert api.status_counts == {200: run_count * (turn_count + 1)}
    assert api.billed_input_tokens <= max_billed_tokens


async def test_prefix_is_hashed_once_for_the_later_requests_of_all_runs(monkeypatch):
    async def find_order() -> str:
        return "Shipped."

    scans, list_blocks = [], cache_warming.list_prompt_blocks
    monkeypatch.setattr(cache_warming, "list_prompt_blocks", lambda *args: scans.append(1) or list_blocks(*args))
    agent, api = make_agent(by_turn(*[Call("find_order")] * 3, "Done."), tools=[find_order], system="x" * 8000)
    await run_batch(agent, 2)
    assert (len(api.requests), len(scans)) == (8, 3)
