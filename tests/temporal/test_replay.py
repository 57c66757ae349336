"""Stored histories. If one of these tests fails, an upgrade would break runs in flight."""

import json
from pathlib import Path

import pytest
from temporal_support import replay_histories
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.worker import Interceptor, WorkflowInboundInterceptor
from temporalio.workflow import NondeterminismError

from callstream._state.log import replay_log
from callstream.temporal import _workflow

pytestmark = pytest.mark.anyio

DIRECTORY = Path(__file__).parent


def read_history(name):
    return WorkflowHistory.from_json("run", (DIRECTORY / f"history-{name}.json").read_text())


async def replay_state(history):
    """Return the state that a client would read from the replayed workflow."""
    instances = []

    class CaptureInstance(WorkflowInboundInterceptor):
        async def execute_workflow(self, input):
            instances.append(workflow.instance())
            return await super().execute_workflow(input)

    class CapturingInterceptor(Interceptor):
        def workflow_interceptor_class(self, input):
            return CaptureInstance

    await replay_histories(history, interceptors=[CapturingInterceptor()])
    return replay_log("run", instances[0].get_log_page(0).decode().splitlines()).state


@pytest.mark.parametrize(("version", "name"), [("v1", "paused"), ("v1", "retries"), ("v1", "lost"), ("v2", "edits")])
async def test_a_stored_history_replays_to_the_same_messages(version, name):
    """`lost` has a lost call, an exhausted retry policy and a wait that timed out, with `on_event` set."""
    expected = json.loads((DIRECTORY / f"history-{version}-expected.json").read_text())[name]
    state = await replay_state(read_history(f"{version}-{name}"))
    assert state.build_messages() == expected["transcript"]
    assert [[call.id, call.name, call.input] for call in state.get_pending_calls()] == expected["pending"]
    assert {counter: getattr(state.usage, counter) for counter in expected["usage"]} == expected["usage"]


async def test_a_change_to_the_commands_fails_the_replay(monkeypatch):
    """This history has an approval, a denial, a user message, a background call and a wait."""
    await replay_histories(read_history("v1"))
    monkeypatch.setattr(_workflow, "_MAX_OPEN_ACTIVITIES", 1)
    with pytest.raises(NondeterminismError):
        await replay_histories(read_history("v1"))
