"""A terminal coding agent whose conversation continues after Ctrl-C and a restart.

Each working directory has one conversation. Without a directory, the agent uses a temporary one and stores nothing.
No API key is required: a scripted model calls the real tools. With --live, the agent uses the Claude API.

The file tools reject paths outside the working directory. Commands start in it but are not sandboxed, so each one
requires approval, as does each edit.
"""

import argparse
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio

from callstream import Agent, Context, RunError, StreamedRun, ToolError, console, tool
from callstream.journal import JournalError, RunNotFound, SQLiteJournal
from callstream.testing import Call, ScriptedAPI, last_results

MAX_FILE_BYTES = 150_000
MAX_OUTPUT_BYTES = 30_000
SAMPLE_PROMPT = "Write greeting.py and run it."
SYSTEM_PROMPT = "You are a coding agent. Paths are relative to the project. Read a file before you edit it."


def resolve_path(working_directory: Path, path: str) -> Path:
    """Resolve `path`, including its symbolic links, and reject it if it is outside `working_directory`."""
    resolved_path = (working_directory / path).resolve()
    if not resolved_path.is_relative_to(working_directory):
        raise ToolError(f"path {path!r} is outside the working directory.")
    return resolved_path


def read_text(file_path: Path) -> str:
    if not file_path.is_file():
        raise ToolError(f"{file_path.name!r} does not exist or is not a regular file.")
    if file_path.stat().st_size > MAX_FILE_BYTES:
        raise ToolError(f"{file_path.name!r} is larger than {MAX_FILE_BYTES} bytes. Use run_bash for a part of it.")
    return file_path.read_text(newline="")  # Preserve CRLF, so that an edit changes only the matched text.


# With one lock key, calls run in the model's order, so a command sees the edit that precedes it in the same reply.
@tool(read_only=True, lock="files")
def read_file(ctx: Context[Path], path: str) -> str:
    """Read a UTF-8 text file."""
    return read_text(resolve_path(ctx.deps, path))


@tool(approval=True, eager_input_streaming=True, lock="files")
def edit_file(ctx: Context[Path], path: str, old_text: str, new_text: str) -> str:
    """Replace old_text, which must occur exactly once, with new_text. An empty old_text creates a new file."""
    file_path = resolve_path(ctx.deps, path)
    if not old_text:
        if file_path.exists():
            raise ToolError(f"old_text is empty, but {path!r} already exists.")
        file_path.parent.mkdir(parents=True, exist_ok=True)
        file_path.write_bytes(new_text.encode())
        return f"Created {path}."
    text = read_text(file_path)
    if (match_count := text.count(old_text)) != 1:
        raise ToolError(f"old_text must occur exactly once in {path!r}, but occurs {match_count} times.")
    file_path.write_bytes(text.replace(old_text, new_text).encode())
    return f"Edited {path}."


@tool(approval=True, eager_input_streaming=True, lock="files", timeout=120)
async def run_bash(ctx: Context[Path], command: str) -> str:
    """Run a bash command in the project directory, and return its exit code and the end of its output."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
    # A file, unlike a pipe, does not keep the call waiting for a background process that inherited it.
    with tempfile.TemporaryFile() as output_file:
        # Not anyio.open_process: a cancellation during that await would leave the command's children running.
        with subprocess.Popen(
            ["bash", "-c", command],
            cwd=ctx.deps,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output_file,
            stderr=output_file,
            start_new_session=True,
        ) as process:
            try:
                exit_code = await anyio.to_thread.run_sync(process.wait, abandon_on_cancel=True)
            finally:  # Kill the process group, so that no child outlives the call, a timeout or Ctrl-C.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        omitted_bytes = output_file.seek(max(0, output_file.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES))
        marker = f"[{omitted_bytes} bytes omitted]\n" if omitted_bytes else ""
        return f"Exit code {exit_code}\n{marker}{output_file.read().decode(errors='replace')}"


def select_scripted_reply(request: dict[str, Any]) -> list[str | Call]:
    """Derive the reply from the request alone, so that the script continues in a new process."""
    messages = request["messages"]
    content = messages[-1]["content"]
    if prompt := content if isinstance(content, str) else content[-1].get("text"):
        introduction = f"I am a scripted model. Messages before this one: {len(messages) - 1}."
        if prompt.startswith("!"):
            return [introduction, Call("run_bash", {"command": prompt[1:]})]
        return [introduction, Call("read_file", {"path": "greeting.py"})]
    is_error = last_results(request)[0].get("is_error", False)
    match messages[-2]["content"][-1]["name"], is_error:
        case "read_file", True:
            source = 'def greet(name: str) -> str:\n    return f"Hello, {name}!"\n\n\nprint(greet("world"))\n'
            return ["I'll create it.", Call("edit_file", {"path": "greeting.py", "old_text": "", "new_text": source})]
        case "read_file" | "edit_file", False:
            return ["Now I'll run it.", Call("run_bash", {"command": "python3 greeting.py"})]
    return ["That call was denied or failed, so I stopped." if is_error else "The command has finished."]


def run_turn(agent: Agent, run: StreamedRun[str], working_directory: Path) -> None:
    """Show `run` and prompt for its approvals. After an error or Ctrl-C, the conversation accepts another prompt."""
    try:
        result = anyio.run(console.show, run)
        while result.pending:
            decisions = console.ask(result)
            result = anyio.run(console.show, agent.resume_stream(result, decisions=decisions, deps=working_directory))
    except KeyboardInterrupt:
        print("\nInterrupted. Press Ctrl-C again to exit.")
    except (RunError, JournalError) as error:
        print(f"{type(error).__name__}: {str(error)!r}")  # repr escapes terminal control characters.


def run_conversation(working_directory: Path, journal_path: Path, *, live: bool, first_prompt: str = "") -> None:
    journal_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    journal = SQLiteJournal(journal_path)
    agent = Agent(
        "claude-opus-4-8",
        tools=[read_file, edit_file, run_bash],
        system=SYSTEM_PROMPT,
        client=None if live else ScriptedAPI(select_scripted_reply, pace=0.02, keep_requests=False).client(),
        journal=journal,
    )
    conversation_id = f"{'live' if live else 'scripted'}:{working_directory}"
    print("Model: Claude" if live else "Model: scripted. It writes and runs greeting.py, or runs !COMMAND.")
    print(f"Working directory: {working_directory}")
    with suppress(RunNotFound):
        print(f"Continuing a conversation of {len(anyio.run(journal.transcript, conversation_id))} messages.")
        if anyio.run(journal.pending, conversation_id):
            run_turn(agent, agent.resume_stream(conversation_id, deps=working_directory), working_directory)
    prompt = first_prompt
    while True:
        if prompt:
            run = agent.stream(prompt, conversation_id=conversation_id, deps=working_directory)
            run_turn(agent, run, working_directory)
        prompt = input("\n> ").strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", nargs="?", type=Path, help="the working directory (default: a temporary one)")
    parser.add_argument("--live", action="store_true", help="use the Claude API, with ANTHROPIC_API_KEY")
    options = parser.parse_args()
    if options.directory and not options.directory.is_dir():
        parser.error(f"{options.directory} is not a directory")
    with suppress(EOFError, KeyboardInterrupt):
        if options.directory:
            state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
            journal_path = state_directory / "callstream" / "coding-agent.sqlite"
            run_conversation(options.directory.resolve(), journal_path, live=options.live)
        else:
            print("Pass a directory to keep the files and the conversation.")
            with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as state:
                journal_path = Path(state, "journal.sqlite")
                run_conversation(Path(project).resolve(), journal_path, live=options.live, first_prompt=SAMPLE_PROMPT)
    print()


if __name__ == "__main__":
    main()
