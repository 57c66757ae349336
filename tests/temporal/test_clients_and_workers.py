"""Behaviour that only Temporal has: several clients, workers and task queues, and the user's own workflows."""

import asyncio
import dataclasses
import itertools
import logging
import time
import zlib
from contextlib import suppress
from datetime import timedelta

import pytest
from support import get_result_contents, make_agent
from temporal_support import make_worker, run_to_result
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import PayloadCodec
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker
from user_workflow import Greet

from callstream import Approve, Context, Deny, Limits, ModelError, PendingCall, RunError, events, tool
from callstream.journal import RunExists, RunNotFound
from callstream.temporal import AgentPlugin, RemoteAgent, _transfer
from callstream.testing import Call, HttpError, Pause, by_turn

pytest_plugins = ["temporal_server"]
pytestmark = [pytest.mark.anyio, pytest.mark.temporal]

PAY = Call("pay", id="toolu_1")


@pytest.fixture
def contexts():
    return []


@pytest.fixture
def pay(contexts):
    async def pay(ctx: Context) -> None:
        contexts.append(ctx)

    return pay


async def test_a_pause_survives_its_worker_and_a_decision_applies_once(client, queue, serve, pay, contexts):
    agent, _ = make_agent(PAY, "Done.", tools=[tool(pay, approval=True)])
    async with make_worker(client, queue, agent):
        first = await RemoteAgent(client, "agent", task_queue=queue).start("Go.")
        await first.result()
    description = (await client.get_workflow_handle(first.run_id).describe()).raw_description
    assert not description.pending_activities and not description.HasField("pending_workflow_task")

    run = (await serve(agent)).get(first.run_id)
    assert await run.pending() == [PendingCall("toolu_1", "pay", {})]
    with pytest.raises(ValueError, match=r"No call 'typo'.*toolu_1"):
        await run.decide({"toolu_1": Approve(), "typo": Approve()})
    assert len((await run.result()).pending) == 1 and contexts == []
    await asyncio.gather(*[run.decide({"toolu_1": Approve()}) for _ in range(5)])
    assert {result.text for result in await asyncio.gather(*[run.result() for _ in range(20)])} == {"Done."}
    await run.decide({"toolu_1": Approve()})
    with pytest.raises(ValueError, match="already approved"):
        await run.decide({"toolu_1": Deny()})
    await run.cancel()
    assert len(contexts) == 1 and await run.pending() == []


async def test_a_paused_run_can_be_cancelled(serve, pay, contexts):
    run = await (await serve(make_agent(PAY, tools=[tool(pay, approval=True)])[0])).start("Go.")
    await run.result()
    await run.cancel()
    with pytest.raises(RunError, match="cancelled") as raised:
        await run.result()
    with pytest.raises(RuntimeError, match="nothing was sent"):
        await run.decide({"toolu_1": Approve()})
    assert get_result_contents({"messages": raised.value.messages})[0].startswith("Not run") and contexts == []


async def test_cancelling_a_request_is_not_a_model_error(serve):
    requested = asyncio.Event()
    agent, _ = make_agent(lambda request: requested.set() or ["Hm.", Pause(600)], limits=Limits(retries=0))
    run = await (await serve(agent, heartbeat_timeout=3)).start("Go.")
    await requested.wait()
    await run.cancel()
    with pytest.raises(RunError, match="cancelled") as raised:
        await run.result()
    assert raised.value.messages == [{"role": "user", "content": "Go."}]


async def test_a_terminated_run_reports_the_reason(serve, client, pay):
    run = await (await serve(make_agent(PAY, tools=[tool(pay, approval=True)])[0])).start("Go.")
    await run.result()
    await client.get_workflow_handle(run.run_id).terminate(reason="An operator did it.")
    with pytest.raises(RunError, match="An operator did it") as raised:
        await run.result()
    assert len(raised.value.messages) == 3


async def test_a_message_that_waits_for_a_worker_can_be_timed_out(client, queue):
    run = await RemoteAgent(client, "agent", task_queue=queue).start("Go.")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run.send("Hello?"), 0.3)


async def test_a_run_terminated_before_any_worker_started_it_reports_the_reason(client, queue):
    run = await RemoteAgent(client, "agent", task_queue=queue).start("Go.")
    await client.get_workflow_handle(run.run_id).terminate(reason="An operator did it.")
    with pytest.raises(RunError, match="An operator did it"):
        await run.result()


@pytest.mark.parametrize("name", ["run_slowly", "helper"], ids=["a large result", "a child agent"])
async def test_a_call_that_ends_as_the_only_worker_shuts_down_keeps_its_result(client, queue, serve, name):
    started = asyncio.Event()

    async def run_slowly(task: str) -> str:
        started.set()
        await activity.wait_for_worker_shutdown()
        return "Saved" * 120_000

    child, _ = make_agent(Call("run_slowly", {"task": "Go."}), "Saved", tools=[run_slowly])
    tools, limits = [run_slowly, child.as_tool("helper", "Helps.")], Limits(result_chars=None, tool_calls=9)
    agent, api = make_agent(Call(name, {"task": "Go."}), "Done.", tools=tools, limits=limits)
    async with make_worker(client, queue, agent, worker={"graceful_shutdown_timeout": timedelta(seconds=8)}):
        run = await RemoteAgent(client, "agent", task_queue=queue).start("Go.")
        await started.wait()
    await serve(agent)
    result = await run.result()
    assert get_result_contents(api.requests[1]) == ["Saved" * 120_000 if name == "run_slowly" else "Saved"]
    assert result.usage.requests == (2 if name == "run_slowly" else 4)


async def test_a_cancel_while_its_events_are_handled_keeps_a_calls_result(serve):
    finished = asyncio.Event()

    async def on_event(run_id, event):
        if isinstance(event, events.ToolFinished):
            finished.set()
            await asyncio.Event().wait()

    agent, _ = make_agent(PAY, tools=[tool(lambda: "Paid.", name="pay")])
    run = await (await serve(agent, on_event=on_event, heartbeat_timeout=3)).start("Go.")
    await finished.wait()
    await run.cancel()
    with pytest.raises(RunError, match="cancelled") as raised:
        await run.result()
    assert get_result_contents({"messages": raised.value.messages}) == ["Paid."]


async def test_a_handler_that_returns_when_it_is_cancelled_keeps_its_result(serve):
    started = asyncio.Event()

    async def pay() -> str:
        started.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "Paid."

    run = await (await serve(make_agent(PAY, tools=[pay])[0])).start("Go.")
    await started.wait()
    await run.cancel()
    with pytest.raises(RunError, match="cancelled") as raised:
        await run.result()
    assert get_result_contents({"messages": raised.value.messages}) == ["Paid."]


async def test_a_cancelled_error_from_a_callback_is_an_ordinary_error(serve, queue, pay, contexts):
    async def raise_cancelled_error(*arguments):
        raise asyncio.CancelledError

    agent, _ = make_agent(PAY, "Done.", tools=[pay], limits=Limits(retries=0))
    assert (await run_to_result(await serve(agent, on_event=raise_cancelled_error))).text == "Done." and len(
        contexts
    ) == 1
    with pytest.raises(ModelError, match="failed with CancelledError"):
        await run_to_result(await serve(agent, queue=f"{queue}-deps", deps=raise_cancelled_error))


async def test_heartbeats_continue_during_an_idle_stream_and_a_sync_handler(serve):
    def run_slowly() -> str:
        time.sleep(3.5)
        return "Slow."

    streaming, streaming_api = make_agent([Pause(3.5), "Done."])
    calling, calling_api = make_agent(Call("run_slowly"), "Done.", tools=[run_slowly])
    runs = [
        await (await serve(streaming, heartbeat_timeout=2)).start("Go."),
        await (await serve(calling, queue=f"other-{id(calling)}", heartbeat_timeout=2)).start("Go."),
    ]
    assert [(await run.result()).text for run in runs] == ["Done."] * 2
    assert len(streaming_api.requests) == 1 and get_result_contents(calling_api.requests[1]) == ["Slow."]


async def test_a_replys_calls_are_distributed_over_the_workers(serve, address):
    barrier = asyncio.Barrier(2)

    async def get_location(ctx: Context[str]) -> str:
        await barrier.wait()
        return ctx.deps

    agent, api = make_agent([Call("get_location")] * 2, "Done.", tools=[get_location])
    for name in "ab":
        worker = {"max_concurrent_activities": 1, "client": await Client.connect(address)}
        remote = await serve(agent, deps=lambda run_id, name=name: name, worker=worker)
    await (await remote.start("Go.")).result()
    assert sorted(get_result_contents(api.requests[1])) == ["a", "b"]


async def test_a_tool_runs_on_its_own_queue_with_that_workers_deps(serve, queue):
    async def get_location(ctx: Context[str]) -> str:
        return f"{ctx.deps} on {activity.info().task_queue}"

    async def make_deps(run_id):
        return f"A GPU for {run_id}"

    agent, api = make_agent(
        [Call("get_location"), Call("render")], "Done.", tools=[get_location, tool(get_location, name="render")]
    )
    await serve(agent, queue=f"{queue}-gpu", deps=make_deps)
    remote = await serve(agent, deps=lambda run_id: "A CPU", task_queues={"render": f"{queue}-gpu"})
    run = await remote.start("Go.")
    await run.result()
    assert get_result_contents(api.requests[1]) == [f"A CPU on {queue}", f"A GPU for {run.run_id} on {queue}-gpu"]


async def test_a_call_pauses_if_the_tool_on_its_worker_now_requires_approval(serve, queue, pay, contexts):
    agent, api = make_agent(PAY, "Done.", tools=[pay])
    await serve(make_agent(tools=[tool(pay, approval=True)])[0], queue=f"{queue}-new")
    run = await (await serve(agent, task_queues={"pay": f"{queue}-new"})).start("Go.")
    assert [call.id for call in (await run.result()).pending] == ["toolu_1"] and contexts == []
    await run.decide({"toolu_1": Approve()})
    assert (await run.result()).text == "Done." and len(contexts) == 1 and len(api.requests) == 2


async def test_a_run_id_is_unique_and_idempotency_keys_differ_if_it_is_reused(serve, client, queue, pay, contexts):
    remote = await serve(make_agent(by_turn(PAY, "Done."), tools=[pay])[0])
    await (await remote.start("Go.", run_id=queue)).result()
    with pytest.raises(RunExists):
        await remote.start("Go.", run_id=queue)
    started = (await client.get_workflow_handle(queue).fetch_history()).events[0]
    arguments = await client.data_converter.decode(started.workflow_execution_started_event_attributes.input.payloads)
    await client.execute_workflow("callstream.run", args=arguments, id=queue, task_queue=queue)
    assert contexts[0].call_id == contexts[1].call_id and contexts[0].idempotency_key != contexts[1].idempotency_key


async def test_unknown_run_ids_and_agent_names_raise(serve, client, queue):
    remote = await serve(make_agent()[0])
    user_workflow = await client.start_workflow("Payroll", id=queue, task_queue=f"{queue}-user")
    for run in map(remote.get, ["no-such-run", user_workflow.id]):
        for method in (run.result, run.pending, run.cancel, lambda run=run: run.send("Hi.")):
            with pytest.raises(RunNotFound, match=run.run_id):
                await method()
    assert not (await user_workflow.describe()).raw_description.workflow_extended_info.cancel_requested
    for prompt in ("Go.", "p" * 15_000_000):
        with pytest.raises(RunError, match="no agent named 'typo'"):
            await (await RemoteAgent(client, "typo", task_queue=queue).start(prompt)).result()


@pytest.mark.parametrize(
    "options",
    [
        {"deps": "shop"},
        {"on_event": []},
        {"task_queues": {"typo": "gpu"}},
        {"task_queues": {"pay": 1}},
        {"heartbeat_timeout": 0},
        {"heartbeat_timeout": timedelta(seconds=90)},
    ],
)
def test_invalid_options_raise(options, pay):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        AgentPlugin("agent", make_agent(tools=[pay])[0], **options)


@pytest.mark.parametrize("prompt", ["Go.", "p" * 600_000], ids=["inline", "paged"])
async def test_a_start_whose_response_was_lost_returns_its_own_run_and_no_other(
    serve, client, queue, monkeypatch, prompt
):
    start_workflow, attempt_numbers = client.start_workflow, itertools.count()

    async def lose_every_other_response(*arguments, **options):
        if next(attempt_numbers) % 2:
            return await start_workflow(*arguments, **options)
        with suppress(WorkflowAlreadyStartedError):
            await start_workflow(*arguments, **options)
        raise RPCError("The connection broke.", RPCStatusCode.UNAVAILABLE, b"")

    monkeypatch.setattr(client, "start_workflow", lose_every_other_response)
    agent, api = make_agent("Done.")
    remote = await serve(agent)
    assert (await (await remote.start(prompt, run_id=queue)).result()).text == "Done."
    with pytest.raises(RunExists):
        await remote.start(prompt, run_id=queue)
    assert len(api.requests) == 1


async def test_a_start_whose_client_was_lost_during_the_upload_fails(serve, client, queue, monkeypatch):
    async def drop_connection(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(_transfer, "_UPLOAD_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr("temporalio.client.WorkflowHandle.signal", drop_connection)
    remote = await serve(make_agent()[0])
    with pytest.raises(ConnectionError):
        await remote.start("p" * 1_000_000, run_id=queue)
    with pytest.raises(RunError, match="did not arrive in full"):
        await remote.get(queue).result()


class CompressionCodec(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"zlib"}, data=zlib.compress(p.SerializeToString())) for p in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(zlib.decompress(payload.data)) for payload in payloads]


async def test_no_content_is_exposed_with_a_users_workflow_converter_and_codec(address, queue, caplog):
    caplog.set_level(logging.INFO)
    secret = "".join(["sec", "ret"] * 20)

    def raise_with_secret(*arguments):
        raise KeyError(secret)

    async def fail(text: str) -> None:
        raise_with_secret()

    script = Call("fail", {"text": secret}, id="toolu_1"), HttpError(400, secret)
    plugins = [
        AgentPlugin("one", make_agent(*script, tools=[tool(fail, approval=True)])[0], on_event=raise_with_secret),
        AgentPlugin("two", make_agent(limits=Limits(retries=1))[0], deps=raise_with_secret),
    ]
    converter = dataclasses.replace(pydantic_data_converter, payload_codec=CompressionCodec())
    client = await Client.connect(address, data_converter=converter)
    async with Worker(client, task_queue=queue, workflows=[Greet], plugins=plugins):
        assert await client.execute_workflow(Greet.run, id=queue, task_queue=queue) == "Sandboxed: True"
        one, two = [await RemoteAgent(client, name, task_queue=queue).start(secret) for name in ("one", "two")]
        await one.result()
        assert await (await client.get_workflow_handle(one.run_id).describe()).memo() == {"callstream_paused": True}
        with pytest.raises(ValueError, match=secret):
            await one.decide({secret: Approve()})
        await one.decide({"toolu_1": Approve()})
        with pytest.raises(ModelError, match=secret):
            await one.result()
        with pytest.raises(ModelError, match=r"The worker failed with KeyError\. Gave up after 2 attempts"):
            await two.result()
    assert await (await client.get_workflow_handle(one.run_id).describe()).memo() == {"callstream_paused": False}
    for run in (one, two):
        history = await client.get_workflow_handle(run.run_id).fetch_history()
        assert secret.encode() not in b"".join(event.SerializeToString() for event in history.events)
    assert secret not in caplog.text and "on_event_failed" in caplog.text and "activity_failed" in caplog.text
