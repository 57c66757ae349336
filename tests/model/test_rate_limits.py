"""Many runs on one rate limit, and outages. Times are virtual unless a test uses threads."""

import asyncio
import functools
import multiprocessing
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import anthropic
import anyio
import httpx2
import pytest
from support import MODEL, collect_events, filter_events, make_agent
from virtual_time import anyio_backend, inline_worker_threads, make_virtual_backend, run_batch, run_concurrently  # noqa: F401

from callstream import Agent, Limits, ModelError
from callstream.events import RequestDelayed
from callstream.testing import Call, Fault, HttpError, ScriptedAPI, by_turn

pytestmark = pytest.mark.anyio
FALLBACK_MODEL = "claude-haiku-4-5"
TWO_REQUESTS = by_turn(Call("find_order"), "Done.")
ONE_PER_SECOND = {"requests_per_minute": 60, "burst_seconds": 1}
LONG_THROTTLE = HttpError(429, headers={"retry-after": "1000"})
on_one_backend = pytest.mark.parametrize("anyio_backend", [make_virtual_backend("asyncio")], ids=["asyncio"])


async def find_order() -> str:
    return "Shipped."


def make_outage(seconds, failure):
    """Return a script entry that fails until `seconds` from now."""
    end_time = anyio.current_time() + seconds
    return lambda request: failure if anyio.current_time() < end_time else "Done."


def get_prompt(request):
    content = request["messages"][0]["content"]
    return content if isinstance(content, str) else content[0]["text"]


async def run_after(seconds, agent, prompt="Go."):
    await anyio.sleep(seconds)
    return await agent.run(prompt)


@on_one_backend
@pytest.mark.parametrize(
    "limit",
    [
        {"requests_per_minute": 1800},
        {"input_tokens_per_minute": 1_800_000},
        {"output_tokens_per_minute": 180_000},
        {"requests_per_minute": 1800, "rate_limit_headers": False},
    ],
    ids=["requests", "input_tokens", "output_tokens", "no_headers"],
)
async def test_300_runs_finish_near_the_limit_with_few_429s(limit):
    respond = by_turn(["x" * 400, Call("find_order")], "x" * 400)
    options = {"burst_seconds": 1, "first_byte_seconds": 0.8, "fragment_chars": 400, "keep_requests": False}
    agent, api = make_agent(respond, tools=[find_order], api=options | limit)
    seconds = await run_batch(agent, 300, prompt="x" * 4000)
    used = {"requests": 600, "input_tokens": api.billed_input_tokens, "output_tokens": api.output_tokens}
    name, limit_per_minute = next(iter(limit.items()))
    assert seconds <= 1.15 * (60 * used[name.removesuffix("_per_minute")] / limit_per_minute - 1)
    assert api.status_counts[200] == 600 and api.status_counts[429] < 60


@on_one_backend
@pytest.mark.parametrize(("has_cache", "max_seconds"), [(True, 5), (False, 55)])
async def test_prefix_counts_toward_the_input_limit_only_if_it_is_not_cached(has_cache, max_seconds):
    options = {"cache": has_cache, "input_tokens_per_minute": 600_000, "burst_seconds": 2, "first_byte_seconds": 0.8}
    agent, api = make_agent(TWO_REQUESTS, tools=[find_order], system="x" * 20_000, api=options)
    assert await run_batch(agent, 50) < max_seconds
    assert api.status_counts == {200: 100}


@on_one_backend
async def test_two_limiters_on_one_limit_both_adapt():
    api = ScriptedAPI(lambda request: "Done.", requests_per_minute=600, burst_seconds=10)
    agents = [Agent(MODEL, client=api.client().with_options(api_key=key)) for key in ("first", "second")]
    outcomes, seconds = await run_concurrently(*(functools.partial(run_batch, agent, 150) for agent in agents))
    assert max(outcomes) == seconds < 30 and api.status_counts[429] < 100


@pytest.mark.parametrize("failure", [HttpError(529), Fault("error")], ids=["status", "mid_stream"])
async def test_60_second_overload_fails_none_of_200_runs(failure):
    agent, api = make_agent(make_outage(60, failure))
    assert await run_batch(agent, 200) < 70
    assert len(api.requests) - 200 < (100 if isinstance(failure, HttpError) else 250)


@on_one_backend
async def test_runs_behind_a_probe_fail_at_retry_timeout_without_a_request():
    agent, api = make_agent(lambda request: HttpError(529), limits=Limits(retry_timeout=30))
    outcomes, seconds = await run_concurrently(*[functools.partial(agent.run, "Go.")] * 100)
    assert {(type(error), error.status_code, error.error_type) for error in outcomes} == {
        (ModelError, 529, "overloaded_error")
    }
    assert 29 <= seconds <= 31 and len(api.requests) < 100


async def test_retry_after_applies_to_every_run_and_fails_those_that_cannot_wait():
    send_times = []

    def record_time(request):
        send_times.append(anyio.current_time())
        return "Done." if len(send_times) > 1 else HttpError(429, headers={"retry-after": "90"})

    agent, api = make_agent(record_time)
    short_timeout_agent = Agent(MODEL, client=api.client(), limits=Limits(retry_timeout=30))

    async def assert_immediate_failure():
        with anyio.fail_after(2), pytest.raises(ModelError) as caught:
            await run_after(1, short_timeout_agent)
        return caught.value

    (first, second, error), _ = await run_concurrently(
        lambda: run_after(0, agent), lambda: run_after(1, agent), assert_immediate_failure
    )
    assert (first.text, second.text, error.status_code) == ("Done.", "Done.", 429)
    assert len(send_times) == 3 and send_times[1] - send_times[0] >= 90 - 1e-6


@pytest.mark.parametrize("has_headers", [True, False])
@on_one_backend
async def test_pacing_does_not_count_toward_retry_timeout_or_fallback(has_headers):
    options = {"limits": Limits(retry_timeout=10), "fallback_models": [FALLBACK_MODEL]}
    agent, api = make_agent(
        lambda request: "Done.", api=ONE_PER_SECOND | {"rate_limit_headers": has_headers}, **options
    )
    assert await run_batch(agent, 60) > 50
    assert {request["model"] for request in api.requests} == {MODEL}


@pytest.mark.parametrize(
    ("params", "is_shared"),
    [
        ({"extra_headers": {"Authorization": "Bearer other"}}, False),
        ({"workspace_id": "other"}, False),
        ({"speed": "fast"}, False),
        ({"speed": "standard", "extra_headers": {"x-trace": "1"}}, True),
    ],
)
async def test_params_can_select_another_rate_limit(params, is_shared):
    agent, api = make_agent(LONG_THROTTLE, "Done.")
    await run_concurrently(lambda: agent.run("Go."))
    await run_concurrently(lambda: agent.with_options(params=params).run("Go."))
    assert api.status_counts[200] == (0 if is_shared else 1)


async def test_retry_timeout_reports_the_last_response_to_the_run():
    error = HttpError(429, "The limit is 50 requests a minute.", headers={"request-id": "req_1"})
    agent, _ = make_agent(lambda request: error)
    with pytest.raises(ModelError, match=r"50 requests a minute.*retry_timeout") as raised:
        await agent.run("Go.")
    assert raised.value.request_id == "req_1" and isinstance(raised.value.__cause__, anthropic.RateLimitError)


async def test_runs_in_progress_precede_new_runs():
    agent, api = make_agent(TWO_REQUESTS, tools=[find_order], api=ONE_PER_SECOND)
    await agent.run("Reports the limit.")
    await run_batch(agent, 10)
    assert [len(request["messages"]) for request in api.requests] == [1, 3] * 11


@on_one_backend
async def test_new_run_is_not_starved_by_runs_in_progress():
    def respond(request):
        return "Done." if get_prompt(request) == "New." or len(request["messages"]) > 40 else Call("find_order")

    agent, api = make_agent(respond, tools=[find_order], api=ONE_PER_SECOND)
    await run_concurrently(lambda: run_batch(agent, 3), lambda: run_after(10, agent, "New."))
    prompts = [get_prompt(request) for request in api.requests]
    assert len(prompts) > 60 and 12 < prompts.index("New.") < 35


async def test_cancelled_waiters_leave_the_queue():
    agent, api = make_agent(lambda request: "Done.", api=ONE_PER_SECOND)
    await agent.run("Reports the limit.")

    async def run_until_cancelled():
        with anyio.move_on_after(0.5):
            await agent.run("Cancelled.")

    # A cancelled waiter owns the queue's timer, which must pass to the remaining one.
    outcomes, seconds = await run_concurrently(*[run_until_cancelled] * 20, lambda: run_after(0.1, agent))
    assert outcomes[-1].text == "Done." and seconds < 1.2 and len(api.requests) == 2


async def test_request_delayed_reports_the_reason_and_expected_wait():
    agent, _ = make_agent(lambda request: "Done.", api=ONE_PER_SECOND)
    events, _ = await collect_events(agent.stream("Reports the limit."))
    assert filter_events(RequestDelayed, events) == []

    async def measure_delay():
        start_time = anyio.current_time()
        events, _ = await collect_events(agent.stream("Go."))
        (event,) = filter_events(RequestDelayed, events)
        return event.reason, event.seconds / (anyio.current_time() - start_time)

    outcomes, _ = await run_concurrently(*[measure_delay] * 5)
    assert outcomes == [("rate_limit", pytest.approx(1, abs=0.1))] * 5


async def test_unlimited_runs_are_not_delayed():
    agent, _ = make_agent(lambda request: "Done.")
    assert await run_batch(agent, 100) == 0


async def test_withheld_responses_do_not_deadlock_a_burst():
    api, all_arrived, arrival_count = ScriptedAPI(lambda request: "Done."), anyio.Event(), 0

    async def respond_after_barrier(request):
        nonlocal arrival_count
        if (arrival_count := arrival_count + 1) == 200:
            all_arrived.set()
        await all_arrived.wait()
        return await api.transport().handle_async_request(request)

    http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(respond_after_barrier))
    assert await run_batch(Agent(MODEL, client=api.client(http_client=http_client)), 200) < 1


@on_one_backend
async def test_overloaded_runs_move_to_the_fallback_model_and_stay():
    def respond(request):
        return HttpError(529) if request["model"] == MODEL else TWO_REQUESTS(request)

    agent, api = make_agent(respond, tools=[find_order], fallback_models=[FALLBACK_MODEL])
    assert 9 <= await run_batch(agent, 100) <= 16
    assert sum(request["model"] == MODEL for request in api.requests) < 100
    assert {request["max_tokens"] for request in api.requests if request["model"] == FALLBACK_MODEL} == {64_000}
    assert [request["model"] for request in api.requests if len(request["messages"]) > 1] == [FALLBACK_MODEL] * 100


@pytest.mark.parametrize(("failure", "seconds"), [(HttpError(529), 5), (HttpError(429), 30)], ids=["short", "429"])
@on_one_backend
async def test_short_overload_or_rate_limit_does_not_change_the_model(failure, seconds):
    agent, api = make_agent(make_outage(seconds, failure), fallback_models=[FALLBACK_MODEL])
    await run_batch(agent, 40)
    assert {request["model"] for request in api.requests} == {MODEL}


def assert_throttled(client, model=MODEL):
    with pytest.raises(ModelError) as caught:
        Agent(model, client=client).run_sync("Go.")
    assert caught.value.status_code == 429


def test_limiter_is_shared_by_server_key_and_model():
    api = ScriptedAPI(LONG_THROTTLE, lambda request: "Done.")
    assert_throttled(api.client())
    assert_throttled(api.client())
    assert len(api.requests) == 1
    for client, model in [
        (api.client(), FALLBACK_MODEL),
        (api.client().with_options(api_key="another"), MODEL),
        (ScriptedAPI("Done.").client(), MODEL),
    ]:
        assert Agent(model, client=client).run_sync("Go.").text == "Done."


def test_mock_transports_with_one_key_and_url_are_independent():
    request_counts = [0] * 5

    def respond(index, request):
        request_counts[index] += 1
        return httpx2.Response(429, headers={"retry-after": "1000"})

    for index in range(5):
        http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(functools.partial(respond, index)))
        assert_throttled(
            anthropic.AsyncAnthropic(api_key="dummy", base_url="http://mock.invalid", http_client=http_client)
        )
    assert request_counts == [1] * 5


def test_loopback_clients_share_a_limiter_until_the_port_is_reused():
    first_api, second_api = ScriptedAPI(LONG_THROTTLE), ScriptedAPI("Done.")
    with first_api.serve() as url:
        assert_throttled(first_api.client(url))
        assert_throttled(first_api.client(url))
    with second_api.serve(httpx2.URL(url).port) as url:
        assert Agent(MODEL, client=second_api.client(url)).run_sync("Go.").text == "Done."
    assert len(first_api.requests) == 1


def test_forked_child_starts_with_a_new_limiter():
    api = ScriptedAPI(LONG_THROTTLE, "Done.")
    assert_throttled(api.client())
    agent = Agent(MODEL, client=api.client())
    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(agent.run("Go.")))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()
    process.join()
    assert process.exitcode == 0
    assert_throttled(api.client())


def test_probe_in_one_event_loop_releases_waiters_in_other_threads():
    waiter_count, delayed = 3, threading.Semaphore(0)
    probe_arrived = threading.Event()

    def respond_to_probe(request):
        probe_arrived.set()
        assert all(delayed.acquire(timeout=30) for _ in range(waiter_count))
        return "Done."

    async def run_waiter():
        async with agent.stream("Go.") as run:
            async for event in run:
                if isinstance(event, RequestDelayed) and event.reason == "overload":
                    delayed.release()
        return run.result

    agent, api = make_agent(HttpError(529), respond_to_probe, lambda request: "Done.")
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(agent.run_sync, "Probe.")]
        assert probe_arrived.wait(30)
        futures += [pool.submit(anyio.run, run_waiter, backend=backend) for backend in ("asyncio", "trio", "trio")]
        assert [future.result().text for future in futures] == ["Done."] * 4
    assert api.status_counts == {529: 1, 200: 4}


def test_limiter_survives_a_change_of_clock():
    agent, api = make_agent(lambda request: "Done.", api=ONE_PER_SECOND)
    for name in ("trio", "asyncio", "trio"):
        backend, options = make_virtual_backend(name)
        assert 3.5 < anyio.run(run_batch, agent, 5, backend=backend, backend_options=options) < 10
    assert api.status_counts[200] == 15


def test_registry_is_bounded_and_holds_no_api_key():
    from callstream._model import endpoints

    api = ScriptedAPI()
    client = api.client()
    first_endpoint = endpoints.get_endpoint(client, {"model": MODEL}, {})
    for index in range(1100):
        client.api_key = f"secret-{index}"
        endpoints.get_endpoint(client, {"model": MODEL}, {})
    assert endpoints.get_endpoint(api.client(), {"model": MODEL}, {}) is not first_endpoint
    assert "secret-" not in repr(vars(endpoints))


@pytest.mark.parametrize("retry_after", [{"retry-after": "0"}, {"retry-after-ms": "1"}])
async def test_throttle_that_bypasses_the_limiter_still_backs_off(retry_after):
    error = HttpError(429, code="schema_compilation_rate_limit_exceeded", headers=retry_after)
    agent, api = make_agent(*[error] * 100, limits=Limits(retry_timeout=60))
    with pytest.raises(ModelError, match="retry_timeout"):
        await agent.run("Go.")
    assert len(api.requests) < 40


async def test_overload_after_content_moves_to_the_fallback_model():
    def respond(request):
        return ["Partial", Fault("error")] if request["model"] == MODEL else "Done."

    agent, api = make_agent(respond, fallback_models=[FALLBACK_MODEL], limits=Limits(retries=2))
    assert (await agent.run("Go.")).text == "Done."
    assert [request["model"] for request in api.requests] == [MODEL] * 3 + [FALLBACK_MODEL]
