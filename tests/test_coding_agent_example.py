"""examples/coding_agent.py: its tools in process, and Ctrl-C and a restart in a subprocess."""

import os
import runpy
import select
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from support import ROOT

from callstream import Agent, Approve
from callstream.journal import SQLiteJournal
from callstream.testing import Call, ScriptedAPI, last_results

SCRIPT_PATH = ROOT / "examples" / "coding_agent.py"
EXAMPLE = runpy.run_path(str(SCRIPT_PATH))
APPROVAL_PROMPT = "[y]es"
INPUT_PROMPT = "\n> "


class AgentProcess(subprocess.Popen):
    def read_until(self, expected_text):
        output = ""
        while not output.endswith(expected_text):
            character = self.stdout.read(1)
            assert character, f"The process exited before printing {expected_text!r}:\n{output}"
            output += character
        return output

    def send_line(self, line, *, until):
        print(line, file=self.stdin, flush=True)
        return self.read_until(until)

    def interrupt_and_exit(self):
        self.send_signal(signal.SIGINT)
        assert "Interrupted" in self.read_until(INPUT_PROMPT)
        output, _ = self.communicate()
        assert self.returncode == 0, output


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def start_agent(project, tmp_path):
    def start_process():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        environment = os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
        process = AgentProcess([sys.executable, SCRIPT_PATH, project], **pipes, env=environment, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start_process


def run_approved_call(project, name, **arguments):
    api = ScriptedAPI(Call(name, arguments), "Done.")
    agent = Agent("claude-opus-4-8", tools=[EXAMPLE[name]], client=api.client())
    result = agent.run_sync("Go.", deps=project)
    if result.pending:
        agent.resume_sync(result, decisions={result.pending[0].id: Approve()}, deps=project)
    return last_results(api.requests[-1])[0]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_conversation_continues_after_interrupts_and_restarts(start_agent, project, tmp_path):
    os.mkfifo(project / "fifo")
    process = start_agent()
    process.read_until(INPUT_PROMPT)
    process.send_line("!echo started >> log; sleep 100 > fifo; echo finished >> log", until=APPROVAL_PROMPT)
    process.interrupt_and_exit()
    assert not (project / "log").exists()

    process = start_agent()
    assert "sleep 100" in process.read_until(APPROVAL_PROMPT)
    process.send_line("y", until="")
    with (project / "fifo").open() as fifo:  # Blocks until the command opens it.
        process.interrupt_and_exit()
        assert select.select([fifo], [], [], 20)[0], "The command's child still has the FIFO open."

    process = start_agent()
    assert "Continuing a conversation" in process.read_until(INPUT_PROMPT)
    assert "Messages before this one: 0" not in process.send_line("Write it.", until=APPROVAL_PROMPT)
    process.send_line("y", until=APPROVAL_PROMPT)
    assert "The command has finished." in process.send_line("y", until=INPUT_PROMPT)
    assert (project / "log").read_text() == "started\n"
    journal = SQLiteJournal(tmp_path / "state" / "callstream" / "coding-agent.sqlite")
    transcript = await journal.transcript(f"scripted:{project}")
    assert "unknown" in str(transcript[2]) and "Hello, world!" in str(transcript[-2])


@pytest.mark.parametrize("path", ["../outside.txt", "link", "{parent}/outside.txt"])
def test_file_tools_reject_paths_outside_the_working_directory(project, path):
    outside_path = project.parent / "outside.txt"
    outside_path.write_text("original")
    (project / "link").symlink_to(outside_path)
    path = path.format(parent=project.parent)
    read_result = run_approved_call(project, "read_file", path=path)
    edit_result = run_approved_call(project, "edit_file", path=path, old_text="original", new_text="changed")
    assert all("outside the working directory" in str(result["content"]) for result in (read_result, edit_result))
    assert outside_path.read_text() == "original"


@pytest.mark.parametrize(
    ("old_text", "expected_bytes"), [("b", b"a\r\nx\r\na"), ("a", b"a\r\nb\r\na"), ("", b"a\r\nb\r\na")]
)
def test_edit_replaces_only_a_unique_match(project, old_text, expected_bytes):
    (project / "file").write_bytes(b"a\r\nb\r\na")
    result = run_approved_call(project, "edit_file", path="file", old_text=old_text, new_text="x")
    assert (project / "file").read_bytes() == expected_bytes
    assert result.get("is_error", False) == (old_text != "b")


def test_command_output_is_bounded_and_excludes_the_api_key(project, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    result = run_approved_call(project, "run_bash", command='seq 100000; echo "key=$ANTHROPIC_API_KEY."; exit 3')
    content = result["content"]
    assert content.startswith("Exit code 3") and "bytes omitted" in content and len(content) < 31_000
    assert "key=." in content
