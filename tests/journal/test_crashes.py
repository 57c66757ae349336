"""Real processes that are killed with SIGKILL, or that race each other."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass

import pytest
from support import ROOT

pytest_plugins = ["postgres_server"]
pytestmark = [pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL"), pytest.mark.timeout(600)]

COMMAND = [sys.executable, ROOT / "tests" / "crashing.py"]
RETRY_SAFE_TOOLS = ("read", "put", "watch")
TOOLS_LABELS = {"read_1", "read_2", "read_3", "send_1", "send_2", "send_3", "put_1", "pay_1", "build_1"}


@dataclass
class KilledRun:
    kill_point_kind: str
    log_before: list
    log_after: list
    stored_at_kill: list
    messages: list
    usage: dict

    @property
    def results(self):
        """The last result of each call. Those of a child agent are only in its requests."""
        messages = [line[1] for line in select_lines(self.log_before + self.log_after, "last_message")] + self.messages
        blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
        return {block["tool_use_id"]: block["content"] for block in blocks if block["type"] == "tool_result"}


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def select_lines(log, *prefix):
    return [line for line in log if tuple(line[: len(prefix)]) == prefix]


def select_records(records, type_name):
    """Return the data of the records of one type, including those of child agents."""
    selected = []
    for record in records:
        if record["type"] == "child":
            selected += select_records(map(json.loads, record["data"]["entries"]), type_name)
        elif record["type"] == type_name:
            selected.append(record["data"])
    return selected


def kill_and_resume(scenario_name, directory, labels, *journal_arguments):
    """Check what must hold after every kill, and return the runs."""
    subprocess.run([*COMMAND, "kill", scenario_name, directory, *journal_arguments], check=True)
    runs, unknown_labels = [], set()
    for path in directory.glob("*.log"):
        log = read_log(path)
        if kills := select_lines(log, "killed"):
            index, (_, messages, usage, _, refusals) = log.index(kills[0]), log[-1]
            stored_at_kill = select_lines(log[index:], "claimed")[0][1]
            run = KilledRun(kills[0][1], log[:index], log[index:], stored_at_kill, messages, usage)
            assert not refusals and messages[-1]["content"][0]["text"].startswith("done"), path
            stored_keys = {reply["content"][0]["text"] for reply in select_records(stored_at_kill, "reply")}
            assert not stored_keys & {key for _, key in select_lines(run.log_after, "request")}, path
            unknown_labels |= {label for label in labels if check_call(run, label) == "unknown"}
            runs.append(run)
    assert unknown_labels == {label for label in labels if not label.startswith(RETRY_SAFE_TOOLS)}
    assert sum(run.kill_point_kind == "handler" for run in runs) >= 2 * len(labels)
    assert {len(run.stored_at_kill) for run in runs} >= set(range(1, 25))
    return runs


def check_call(run, label):
    """Return whether the call's outcome is "known" or "unknown"."""
    call_id = f"toolu_{label}"
    accepted_ids = {
        call["id"] for reply in select_records(run.stored_at_kill, "reply") for call in reply.get("calls", ())
    }
    has_started, has_finished = (
        any(record["call_id"] == call_id for record in select_records(run.stored_at_kill, type_name))
        for type_name in ("call_started", "call_finished")
    )
    keys_before, keys_after = (
        [line[2] for line in select_lines(log, "effect", label)] for log in (run.log_before, run.log_after)
    )
    assert has_started or not keys_before, f"{label} ran before its start was durable"
    assert len(keys_before) <= 1 and len({*keys_before, *keys_after}) <= 1, f"the idempotency key of {label} changed"
    result = run.results[call_id]
    if has_started and not has_finished and not label.startswith(RETRY_SAFE_TOOLS):
        assert not keys_after and result.startswith("Outcome unknown"), label
        return "unknown"
    assert len(keys_after) == (0 if has_finished and call_id in accepted_ids else 1), label
    assert result.startswith(f"Finished {label}."), label
    return "known"


def test_kill_at_every_point_repeats_and_loses_nothing_on_sqlite(tmp_path):
    kill_and_resume("tools", tmp_path, TOOLS_LABELS)


@pytest.mark.postgres
def test_kill_at_every_point_repeats_and_loses_nothing_on_postgres(tmp_path, postgres_url):
    kill_and_resume("tools", tmp_path, TOOLS_LABELS, postgres_url)


def test_kill_at_every_point_of_parallel_children_preserves_effects_and_usage(tmp_path):
    runs = kill_and_resume("children", tmp_path, {"send_left", "pay_left", "send_right", "pay_right"})
    billed_output_tokens = read_log(tmp_path / "complete.log")[-1][3]
    for run in runs:
        assert run.usage == {"requests": 6, "output_tokens": billed_output_tokens, "tool_calls": 6}
        assert (run.results["toolu_left"], run.results["toolu_right"]) == ("done left", "done right")


def test_kill_at_every_point_around_a_summary_with_open_background_calls(tmp_path):
    labels = {"build_1", "watch_1", *(f"send_{step}" for step in range(1, 6))}
    for run in kill_and_resume("summary", tmp_path, labels):
        assert "summary after step" in json.dumps(run.messages)
    assert "build (toolu_build_1), watch (toolu_watch_1)" in json.dumps(read_log(tmp_path / "complete.log")[-1][1])


def test_two_processes_racing_on_one_approval_run_the_call_once(tmp_path):
    subprocess.run([*COMMAND, "pause", "tools", tmp_path], check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*COMMAND, "race", "tools", tmp_path], **pipes) for _ in range(2)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    for process in processes:
        print(file=process.stdin, flush=True)
    assert sorted(process.communicate()[0] for process in processes) in (["busy\n", "done 3\n"], ["done 3\n"] * 2)
    assert Counter(line[1] for line in select_lines(read_log(tmp_path / "complete.log"), "effect")) == Counter(
        TOOLS_LABELS
    )
