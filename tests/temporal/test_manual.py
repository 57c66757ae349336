"""The manual page, the example and the benchmark, each in its own processes."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT

pytest_plugins = ["temporal_server"]
pytestmark = pytest.mark.temporal


@pytest.fixture
def process_options(address, tmp_path):
    return {"env": os.environ | {"TEMPORAL_ADDRESS": address}, "cwd": tmp_path, "text": True}


@pytest.fixture
def run_python(process_options):
    def run_python(*arguments, input=""):
        process = subprocess.run([sys.executable, *arguments], input=input, capture_output=True, **process_options)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run_python


def test_the_code_on_the_page_runs(run_python):
    assert run_python(ROOT / "tests" / "run_page.py", ROOT / "docs" / "scaling.md") == "Order 17 is refunded.\n"


def test_the_example_pauses_and_a_second_client_approves(run_python, process_options):
    directory = ROOT / "examples" / "temporal"
    command = [sys.executable, directory / "worker.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **process_options) as worker:
        try:
            assert "scripted" in worker.stdout.readline()
            run_id, *lines = run_python(directory / "client.py").splitlines()
            assert "stays paused" in lines[-1] and "'get_price' returned '2400'" in worker.stdout.readline()
            assert "Refunded 2400 cents for order 17." in run_python(directory / "client.py", run_id, input="y\n")
        finally:
            worker.kill()


def test_the_benchmark_prints_a_row_of_measurements(run_python):
    output = run_python(ROOT / "tools" / "temporal_throughput.py", "--workers", "1", "--runs", "5", "--rounds", "1")
    assert re.findall(r"^\| (\d) \| \d+ .* \d+ events", output, re.MULTILINE) == ["1"]
