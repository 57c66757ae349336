"""Helpers for the Temporal tests."""

import asyncio
from datetime import timedelta

from support import make_agent
from temporalio.worker import Replayer, Worker

from callstream.temporal import AgentPlugin


def make_worker(client, queue, agent, *, worker=None, **options):
    """Return a worker for a test to stop. Its workflows move to another worker after 1 s instead of 10 s."""
    return Worker(
        client,
        task_queue=queue,
        plugins=[AgentPlugin("agent", agent, **options)],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        **(worker or {}),
    )


async def run_to_result(remote_agent, **options):
    return await (await remote_agent.start("Go.", **options)).result()


async def wait_until(predicate):
    while not predicate():
        await asyncio.sleep(0.05)


async def fetch_histories(client, run_id):
    """Return the history of each execution, oldest first."""
    histories = [await client.get_workflow_handle(run_id).fetch_history()]
    while previous_id := histories[0].events[0].workflow_execution_started_event_attributes.continued_execution_run_id:
        histories.insert(0, await client.get_workflow_handle(run_id, run_id=previous_id).fetch_history())
    return histories


async def replay_histories(*histories, interceptors=()):
    """The agent has no tools and no script, so no step can run again."""
    replayer = Replayer(workflows=[], plugins=[AgentPlugin("agent", make_agent()[0])], interceptors=interceptors)
    for history in histories:
        await replayer.replay_workflow(history)
