"""The documentation's code blocks run, its links resolve, and every example runs offline.

Set CALLSTREAM_DOCS_ROOT to another checkout to run that release's code blocks against this source.
"""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from run_page import CODE_BLOCK_PATTERN
from support import ROOT

from callstream.testing import ScriptedAPI

DOCS_ROOT = Path(os.environ.get("CALLSTREAM_DOCS_ROOT", ROOT)).resolve()
PAGES = [DOCS_ROOT / "README.md", *sorted((DOCS_ROOT / "docs").glob("*.md"))]
SERVER_PAGE_NAMES = {"scaling.md"}  # Run by tests/temporal, which starts a server.
CODE_PAGES = [
    page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text()) and page.name not in SERVER_PAGE_NAMES
]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


class ForkServer:
    """A client for fork_server.py, which it starts on demand."""

    process = None

    def run_script(self, argv, directory):
        """Assert that the script exits with 0, and return its stdout and stderr."""
        if self.process is None:
            command = [sys.executable, ROOT / "tests" / "fork_server.py"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.process = subprocess.Popen(command, **pipes, text=True, start_new_session=True)
        output_path, working_directory = directory / "output.txt", directory / "cwd"
        working_directory.mkdir()
        request = {"argv": argv, "directory": working_directory, "output_path": output_path}
        try:
            print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
            exit_code = int(self.process.stdout.readline())
        except BaseException:  # After a test timeout, the script's exit code must not reach the next test.
            self.stop_process()
            raise
        assert exit_code == 0, output_path.read_text()
        return output_path.read_text()

    def stop_process(self):
        if self.process is not None:
            with self.process:
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process = None


@pytest.fixture(scope="session")
def fork_server():
    server = ForkServer()
    yield server
    server.stop_process()


@pytest.fixture
def run_script(fork_server, tmp_path):
    return lambda *argv: fork_server.run_script(argv, tmp_path)


@pytest.mark.parametrize("page", CODE_PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, run_script):
    run_script(ROOT / "tests" / "run_page.py", page)


def test_failing_code_block_is_reported_with_its_line_number(run_script, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Title\n\n```python\n1 / 0\n```\n")
    with pytest.raises(AssertionError, match=r'(?s)page\.md", line 4.*ZeroDivisionError'):
        run_script(ROOT / "tests" / "run_page.py", page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    prose = re.sub(r"^```.*?^```$|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_example_runs_and_reports_a_scripted_model(example, run_script):
    arguments = ["--count", "20"] if example.stem == "batch" else []
    assert "scripted" in run_script(example, *arguments)


def test_quickstart_shows_parallel_calls_and_one_retry(run_script):
    output = run_script(ROOT / "examples" / "quickstart.py")
    assert "2 running" in output and output.count("discarded this reply (max_tokens)") == 1
    assert "2 refunds in the database" in output


def test_child_agent_example_pauses_inside_the_child(run_script):
    output = run_script(ROOT / "examples" / "child_agent.py")
    assert output.index("approving save_fact") < output.index("child calls save_fact")
    assert "saved facts: ['Ben Nevis is 1345 m high.']" in output


@pytest.mark.parametrize(
    ("check_name", "replacement_script", "api_options"),
    [
        ("cache_across_runs", [], {"cache": False}),
        ("rate_limit_headers", [], {"rate_limit_headers": False}),
        ("summary", ["A summary without the code.", "I do not know."], {}),
        ("changed_system_prompt_with_thinking", [], {"bind_thinking": False}),
    ],
)
def test_live_check_fails_if_the_api_behaves_differently(check_name, replacement_script, api_options, capsys):
    def make_api(*script, **options):
        return ScriptedAPI(*(replacement_script or script), **options | api_options)

    example = runpy.run_path(str(ROOT / "examples" / "live_check.py"))
    assert anyio.run(example["run_checks"], example["Checks"](make_api=make_api), [check_name]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_unknown_example_name_lists_examples_outside_node_modules(tmp_path):
    for name in ("examples/a.py", "examples/b/c.py", "examples/web/app.py", "examples/web/node_modules/d.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "tools").mkdir()
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    script = shutil.copy(ROOT / "tools" / "dev.py", tmp_path / "tools")
    process = subprocess.run([sys.executable, script, "example", "b"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "Unknown example 'b'. Available examples: a, b/c, web\n")
