"""Mutation test of tests/driver/test_invariants.py: break each invariant in a copy of the source, and expect a failure.

python3 tools/dev.py python tools/mutate.py

Exits with 1 if the unchanged source fails, an edit no longer applies, or a mutant survives.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PACKAGE_DIRECTORY = ROOT / "src" / "callstream"
TEST_ID = f"{ROOT}/tests/driver/test_invariants.py::test_invariants_hold"


class Mutant(NamedTuple):
    invariant: int
    description: str
    path: str
    old: str
    new: str


MUTANTS = [
    Mutant(1, "repair truncated JSON", "_json.py", "catch_duplicate_keys=True", "partial_mode=True"),
    Mutant(1, "run a truncated reply", "_state/stop_reasons.py", '"max_tokens": "truncate"', '"max_tokens": "run"'),
    Mutant(2, "start a call when it closes", "_model/assembler.py", "len(self._blocks) - 1", "len(self._blocks)"),
    Mutant(2, "overtake a waiting call", "_state/intake.py", "self._speculative_call_count = None", "pass"),
    Mutant(2, "keep a discarded call running", "_driver/driver.py", "self._handles.pop(call_id).cancel()", "pass"),
    Mutant(3, "start every call early", "_state/intake.py", "plan.is_read_only and ", ""),
    Mutant(3, "repeat any call on resume", "_state/calls.py", " or not can_restart", ""),
    Mutant(
        3,
        "restart a child agent",
        "_driver/child.py",
        "await self._scope.parent.load_child_log(self._call_id)",
        "[], []",
    ),
    Mutant(4, "omit open calls", "_state/run.py", "self._calls.build_final_results()", "[]"),
    Mutant(4, "keep empty text", "_state/turns.py", "history.remove_empty_text_blocks(reply.content)", "reply.content"),
    Mutant(4, "report a started call as not run", "_state/calls.py", '"outcome_unknown" if call.start_count else ', ""),
    Mutant(
        4, "resend what the server summarised", "_state/context.py", "summaries.has_server_summary(message)", "False"
    ),
    Mutant(
        5,
        "treat the end of the body as the end of the turn",
        "_model/reader.py",
        'raise BrokenStreamError("it ended before a stop reason")',
        'self._assembler.stop_reason = "end_turn"',
    ),
    Mutant(
        5, "return a truncated answer", "_state/stop_reasons.py", '"max_tokens": "truncate"', '"max_tokens": "finish"'
    ),
    Mutant(
        5,
        "accept end_turn with an incomplete call",
        "_model/step.py",
        'block.json_error and stop_reason != "tool_use"',
        "False",
    ),
    Mutant(6, "share the history's blocks with events", "_state/turns.py", "copy_json(content)", "content"),
    Mutant(7, "send an exception's message", "_tools/call_errors.py", "with {type(error).__name__}.", "with {error}."),
    Mutant(
        7, "log results", "_tools/execution.py", '"call_finished", error,', '"call_finished", error, result=content,'
    ),
    Mutant(8, "ignore changed arguments", "_state/plans.py", "if before is None or after is None", "if True"),
    Mutant(
        8, "ignore a new parameter", "_state/plans.py", "in before | after if", "in before.keys() & after.keys() if"
    ),
    Mutant(
        8,
        "run the input from before an edit",
        "_state/pending.py",
        "decision.edited_input is not None and",
        "False and",
    ),
    Mutant(8, "let an edit cover a changed tool", "_driver/decisions.py", 'dict.fromkeys(unseen_names, "")', "{}"),
    Mutant(8, "keep pending calls after a new prompt", "_state/run.py", "self._pending.supersede_calls()", "pass"),
    Mutant(
        8,
        "accept a decision on a superseded call",
        "_state/pending.py",
        "elif call_id in self._superseded_ids:",
        "elif call_id in self._superseded_ids:\n                continue\n            elif False:",
    ),
]


def run_test(mutant: Mutant | None) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as directory:
        package_copy = shutil.copytree(PACKAGE_DIRECTORY, Path(directory, "callstream"))
        if mutant is not None:
            path = package_copy / mutant.path
            path.write_text(path.read_text().replace(mutant.old, mutant.new))
        command = [
            sys.executable,
            "-m",
            "pytest",
            TEST_ID,
            "-x",
            "--tb=line",
            "--show-capture=no",
            "-pno:cacheprovider",
        ]
        environment = os.environ | {"PYTHONPATH": directory}
        return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def main() -> int:
    stale_mutants = [one for one in MUTANTS if (PACKAGE_DIRECTORY / one.path).read_text().count(one.old) != 1]
    for mutant in stale_mutants:
        print(f"{mutant.path} must contain {mutant.old!r} exactly once. Update the mutant {mutant.description!r}.")
    if stale_mutants:
        return 1
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        baseline, *processes = pool.map(run_test, [None, *MUTANTS])
    if baseline.returncode:
        print(f"The test fails on the unchanged source:\n{baseline.stdout}{baseline.stderr}")
        return 1
    caught_count = 0
    for mutant, process in zip(MUTANTS, processes, strict=True):
        # Only the oracle's verdict counts: an edit that crashes the runner shows nothing about the checks.
        verdict = re.search(r"^E +AssertionError: (invariant .*)", process.stdout, re.MULTILINE)
        caught_count += verdict is not None
        print(f"{mutant.invariant}. {mutant.description}")
        print(f"   caught by {verdict[1][:100]}" if verdict else "   NOT CAUGHT")
        if process.returncode and not verdict:
            print(process.stdout + process.stderr)
    print(f"The unchanged source passes. {caught_count} of {len(MUTANTS)} mutants were caught.")
    return int(caught_count < len(MUTANTS))


if __name__ == "__main__":
    sys.exit(main())
