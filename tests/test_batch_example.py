"""examples/batch.py resumes after SIGKILL, and requests no finished extraction again."""

import json
import re
import subprocess
import sys
import time

import anyio
from support import ROOT

from callstream.journal import SQLiteJournal


def count_finished_runs(path):
    return sum(run.status == "finished" for run in anyio.run(SQLiteJournal(path).runs)) if path.exists() else 0


def test_batch_resumes_after_sigkill(tmp_path):
    command = [sys.executable, ROOT / "examples" / "batch.py", "--output-directory", tmp_path, "--count"]
    # The first process has more invoices than it can finish before the signal, on any machine.
    with subprocess.Popen([*command, "100000"], stdout=subprocess.DEVNULL) as process:
        try:
            while not count_finished_runs(tmp_path / "runs.db"):
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()
    runs = anyio.run(SQLiteJournal(tmp_path / "runs.db").runs)
    finished_count = sum(run.status == "finished" for run in runs)
    invoice_count = max(int(run.run_id.removeprefix("invoice-")) for run in runs) + 10

    output = subprocess.run([*command, str(invoice_count)], capture_output=True, text=True, check=True).stdout
    sent_count, throttled_count = map(int, re.search(r"sent (\d+) requests, and (\d+)", output).groups())
    assert 0 < sent_count - throttled_count <= invoice_count - finished_count
    assert float(re.search(r"for \$([\d.]+) in total", output)[1]) > 0
    invoices = [json.loads(line) for line in (tmp_path / "invoices.jsonl").read_text().splitlines()]
    assert [(invoice["number"], invoice["total_cents"]) for invoice in invoices] == [
        (number, (number + 10) * 100 + 50) for number in range(invoice_count)
    ]
