"""The invariants in docs/reliability.md, under all faults at once.

Each seed creates a simulation (tests/simulation/) in virtual time. `tools/mutate.py` shows that its checks can fail.
For a longer search: `CALLSTREAM_SEEDS=5000 pytest tests/driver/test_invariants.py --timeout=0`.
"""

import logging
import os
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from simulation.clock import run_in_virtual_time, run_without_thread
from simulation.environment import Simulation
from simulation.facts import PRIVATE
from simulation.user import User
from support import ROOT

SEED_COUNT = int(os.environ.get("CALLSTREAM_SEEDS", "150"))
EXPECTED_COVERAGE = {
    *("answered", "paused", "stopped", "ends_run", "run_timeout", "summary", "server summary", "logged"),
    *("ModelError", "LimitError", "RefusedError", "TruncatedError", "RunError"),
    *("edit", "external result", "approval voided", "superseded", "pending in a child"),
}


async def run_simulation(backend, seed, coverage):
    simulation = Simulation(f"{backend} {seed}")
    await User(simulation, backend, coverage).run_conversation()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_invariants_hold(backend, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "callstream")
    monkeypatch.setattr("anyio.to_thread.run_sync", run_without_thread)
    monkeypatch.setattr("asyncio.to_thread", run_without_thread)
    coverage = Counter()

    def check_seed(seed):
        caplog.clear()
        run_in_virtual_time(backend, run_simulation, backend, seed, coverage)
        logged_text = str([vars(record) for record in caplog.records])
        assert PRIVATE not in logged_text, "invariant 7: a prompt, an argument or a result was logged"
        coverage["logged"] += len(caplog.records)

    for seed in range(SEED_COUNT):  # Hypothesis also seeds the retry jitter and trio's scheduler.
        settings(phases=[Phase.generate])(given(st.just(seed))(check_seed))()
    print(dict(coverage))
    assert not EXPECTED_COVERAGE - (+coverage).keys(), "the seeds no longer cover every feature and outcome"


def test_short_soak_passes():
    command = [sys.executable, ROOT / "tools" / "soak.py", "--runs=50", "--concurrency=10", "--read-timeout=0.3"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Every side effect happened once" in process.stdout
