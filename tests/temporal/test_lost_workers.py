"""A worker process receives SIGKILL in the middle of a step, and a worker in this process continues the run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, get_result_contents
from temporal_support import wait_until
from worker_process import make_ledger_worker

from callstream.temporal import RemoteAgent
from callstream.testing import Call, Fault, ScriptedAPI

pytest_plugins = ["temporal_server"]
pytestmark = [pytest.mark.anyio, pytest.mark.temporal]

BEFORE, AFTER = (Call("charge", {"name": name}) for name in ("before", "after"))


@pytest.fixture
def run_with_kill(client, address, queue, tmp_path):
    ledger_path = tmp_path / "ledger"
    ledger_path.touch()
    python_path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])

    def read_rows():
        return [line.split() for line in ledger_path.read_text().splitlines()]

    async def run_with_kill(*script, kill_at):
        """Kill the worker once it writes `kill_at`. Return the result, the API and the (label, key, pid) rows."""
        api = ScriptedAPI(*script)
        with api.serve() as url:
            arguments = address, queue, url, str(ledger_path)
            command = [sys.executable, Path(__file__).with_name("worker_process.py"), *arguments]
            with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": python_path}) as process:
                try:
                    run = await RemoteAgent(client, "agent", task_queue=queue).start("Go.")
                    await wait_until(lambda: any(row[0] == kill_at for row in read_rows()))
                finally:
                    process.kill()
            async with await make_ledger_worker(*arguments):
                return await run.result(), api, read_rows()

    return run_with_kill


async def test_a_call_is_not_repeated_and_its_outcome_is_unknown(run_with_kill):
    killed = Call("charge", {"name": "killed", "blocks": True})
    result, api, rows = await run_with_kill(BEFORE, killed, AFTER, "Done.", kill_at="killed")
    assert result.text == "Done." and [row[0] for row in rows] == ["before", "killed", "after"]
    assert get_result_contents(api.requests[2])[0].startswith("Outcome unknown") and len(api.requests) == 4


async def test_an_idempotent_call_is_repeated_on_another_worker_with_the_same_key(run_with_kill):
    killed = Call("charge_once", {"name": "killed", "blocks": True})
    _, api, (before, first, second) = await run_with_kill(BEFORE, killed, "Done.", kill_at="killed")
    assert before[1] != first[1] == second[1] and first[2] != second[2]
    assert get_result_contents(api.requests[2]) == ["Charged killed."]


async def test_a_request_is_retried_once_and_its_reply_is_discarded(run_with_kill):
    script = [BEFORE, "Hm.", Fault("silence")], AFTER, "Done."
    result, api, rows = await run_with_kill(*script, kill_at="TextDelta")
    assert result.text == "Done." and [row[0] for row in rows] == ["TextDelta", "ReplyDiscarded", "after"]
    assert len(api.requests) == 3 and api.requests[0] == api.requests[1]


async def test_a_child_agent_continues_on_another_worker_without_repeating_a_step(run_with_kill):
    child_script = BEFORE, Call("charge", {"name": "killed", "blocks": True}), AFTER, "Child done."
    result, api, rows = await run_with_kill(Call("delegate", {"task": "Go."}), *child_script, "Done.", kill_at="killed")
    assert [row[0] for row in rows] == ["before", "killed", "after"] and rows[1][2] != rows[2][2]
    assert get_result_contents(api.requests[3])[0].startswith("Outcome unknown")
    assert get_result_contents(api.requests[5]) == ["Child done."]
    assert (result.text, result.usage.requests, result.usage.tool_calls) == ("Done.", 6, 4)
