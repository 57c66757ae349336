"""`SQLiteJournal`: locks, cancellation, resource use and the file."""

import asyncio
import gc
import shutil
import sqlite3
import stat
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import anyio
import pytest
from filelock import FileLock
from listing_suite import ListingSuite
from support import get_result_contents, make_agent

from callstream.journal import JournalError, RunBusy, SQLiteJournal
from callstream.testing import Call, JournalSuite

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def execute_sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


class TestSQLite(JournalSuite, ListingSuite):
    @pytest.fixture
    def open_journal(self, path):
        return lambda: SQLiteJournal(path)


def test_a_tool_that_reads_the_journal_files_does_not_release_the_lock(path):
    def read_files() -> str:
        for file in path.parent.rglob("*"):
            if file.is_file():
                file.read_bytes()
        code = "import anyio, sys; from callstream.journal import *; print(anyio.run(SQLiteJournal(sys.argv[1]).runs))"
        return subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True).stdout

    agent, api = make_agent(Call("read_files"), "Done.", tools=[read_files], journal=SQLiteJournal(path))
    result = agent.run_sync("Go.")
    assert "status='running'" in get_result_contents(api.requests[1])[0]
    assert anyio.run(SQLiteJournal(path).transcript, result.run_id) == result.messages


async def test_operations_do_not_use_the_default_thread_limiter(path):
    limiter = anyio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    try:
        assert await anyio.to_thread.run_sync(anyio.from_thread.run, SQLiteJournal(path).runs) == []
    finally:
        limiter.total_tokens = 40


async def test_the_event_loop_is_not_blocked_while_the_file_is_locked(path):
    agent, api = make_agent("Done.", journal=SQLiteJournal(path))
    await agent.journal.runs()
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(agent.run, "Go.")
            await anyio.wait_all_tasks_blocked()
            assert api.requests == []
            other.rollback()
    assert len(api.requests) == 1


FORK_BEFORE_EXIT = """
import anyio, os, sys
from callstream.journal import SQLiteJournal

anyio.run(SQLiteJournal(sys.argv[1]).claim, "a")
if os.fork():
    os._exit(0)
print("The child is running.", flush=True)
sys.stdin.read()
"""


def test_a_forked_child_does_not_inherit_ownership(path):
    command = [sys.executable, "-c", FORK_BEFORE_EXIT, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() and owner.wait() == 0
        assert anyio.run(SQLiteJournal(path).claim, "a") == []


FORK_DURING_WRITES = """
import anyio, os, signal, sys, threading
from callstream.journal import SQLiteJournal

journal, started = SQLiteJournal(sys.argv[1]), threading.Event()

async def write_run(name, count):
    await journal.claim(name)
    for number in range(count):
        await journal.append(name, [str(number)], "running")
        started.set()

async def write_runs():
    async with anyio.create_task_group() as tasks:
        for name in "xyz":
            tasks.start_soon(write_run, name, 50)

writer = threading.Thread(target=anyio.run, args=[write_runs])
writer.start()
started.wait()
for name in "abc":
    if not os.fork():
        signal.alarm(20)
        anyio.run(write_run, name, 50)
        os._exit(0)
assert [os.wait()[1] for _ in "abc"] == [0, 0, 0]
writer.join()
"""


def test_children_forked_during_writes_can_use_the_journal(path):
    subprocess.run([sys.executable, "-c", FORK_DURING_WRITES, path], check=True)
    for name in "abcxyz":
        assert anyio.run(SQLiteJournal(path).read, name) == [str(number) for number in range(50)]


def test_a_directory_is_rejected_as_path(tmp_path):
    with pytest.raises(ValueError, match="is a directory"):
        SQLiteJournal(tmp_path)


@pytest.mark.parametrize("exists", [False, True])
def test_files_are_private_and_deleted_text_is_overwritten(exists, tmp_path):
    path = tmp_path / "runs.db" if exists else tmp_path / "new directory" / "runs?#.db"
    if exists:
        path.touch(0o644)
    agent, _ = make_agent("Done.", journal=SQLiteJournal(path))
    agent.run_sync("My secret.", run_id="a")

    def read_all_files():
        return b"".join(file.read_bytes() for file in path.parent.iterdir() if file.is_file())

    assert not any(stat.S_IMODE(file.stat().st_mode) & 0o077 for file in path.parent.iterdir())
    assert b"My secret." in read_all_files()
    anyio.run(agent.journal.delete, "a")
    assert b"My secret." not in read_all_files()


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: execute_sql(path, "PRAGMA user_version = 99"), "version 99.*Upgrade"),
        (lambda path: execute_sql(path, "UPDATE records SET json = json_set(json, '$.version', 99)"), "99.*Upgrade"),
        (lambda path: execute_sql(path, "UPDATE records SET json = '{' WHERE position = 1"), "damaged|decode"),
        (lambda path: execute_sql(path, "DELETE FROM records WHERE position = 0"), "incomplete"),
        (lambda path: execute_sql(path, "PRAGMA application_id = 0"), "other program's database"),
        (lambda path: path.write_text("My notes."), "not a database"),
    ],
)
def test_an_unreadable_file_is_rejected_unmodified(corrupt_file, message, path):
    agent, _ = make_agent("Done.", journal=SQLiteJournal(path))
    agent.run_sync("Go.", run_id="a")
    corrupt_file(path)
    before = path.read_bytes()
    with pytest.raises(JournalError, match=message):
        agent.resume_sync("a")
    assert path.read_bytes() == before


async def store_run(journal, run_id):
    await journal.claim(run_id)
    await journal.append(run_id, ["1"], "paused")
    await journal.release(run_id)


@pytest.fixture(params=["writer", "reader", "journal"])
def lock_database(request, path):
    """A context manager that locks the file as another program's transaction, or another journal process, would."""

    @contextmanager
    def lock_with_sqlite():
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE" if request.param == "writer" else "BEGIN")
            connection.execute("SELECT * FROM runs").fetchall()
            yield

    return (lambda: FileLock(f"{path}-locks/turn")) if request.param == "journal" else lock_with_sqlite


async def test_operations_waiting_for_a_lock_are_cancelled_without_effect(path, lock_database):
    journal = SQLiteJournal(path)
    await store_run(journal, "stored")
    await journal.claim("live")
    with lock_database():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(journal.claim, "new")
            tasks.start_soon(journal.append, "live", ["cancelled"], "running")
            tasks.start_soon(journal.delete, "stored")
            tasks.start_soon(journal.read, "stored")
            tasks.start_soon(journal.runs)
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
    await journal.append("live", ["2"], "running")
    assert [await journal.read("live"), await journal.claim("stored"), await journal.claim("new")] == [["2"], ["1"], []]


async def test_release_and_run_busy_do_not_wait_for_the_database(path, lock_database):
    journal = SQLiteJournal(path)
    await journal.claim("a")
    with lock_database():
        with pytest.raises(RunBusy):
            await SQLiteJournal(path).claim("a")
        await journal.release("a")
        assert not list(path.parent.glob("*-locks/*.claim"))
    assert await journal.claim("a") == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_claim_cancelled_by_asyncio_releases_the_run(path, lock_database):
    journal = SQLiteJournal(path)
    await journal.runs()
    with lock_database():
        task = asyncio.create_task(journal.claim("a"))
        await anyio.wait_all_tasks_blocked()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert await journal.claim("a") == []


async def test_an_append_cancelled_after_it_started_is_followed_by_the_next(path):
    started, cancelled = threading.Event(), threading.Event()

    class BlockingRecords(list):
        def __iter__(self):
            started.set()
            cancelled.wait()
            return super().__iter__()

    journal = SQLiteJournal(path)
    await journal.claim("a")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(journal.append, "a", BlockingRecords(["1"]), "running")
        await anyio.to_thread.run_sync(started.wait)
        tasks.cancel_scope.cancel()
    cancelled.set()
    await journal.append("a", ["2"], "running")
    assert await journal.read("a") == ["1", "2"]


async def test_a_file_that_stays_locked_raises_after_the_timeout(path, lock_database, monkeypatch):
    monkeypatch.setattr("callstream.journal._sqlite_database.BUSY_TIMEOUT_SECONDS", 0)
    journal = SQLiteJournal(path)
    await journal.runs()
    with lock_database(), pytest.raises(JournalError, match="locked by another process"):
        await journal.claim("a")
    assert await journal.claim("a") == []


async def test_only_one_owner_can_append_after_the_lock_directory_is_removed(path):
    first = SQLiteJournal(path)
    await first.claim("a")
    shutil.rmtree(f"{path}-locks")
    path.rename(other_path := path.with_name("moved.db"))  # Another path has its own locks, as another process does.
    await store_run(SQLiteJournal(other_path), "a")
    other_path.rename(path)
    with pytest.raises(RunBusy):
        await first.append("a", ["2", "2"], "running")
    assert (await first.read("a"), (await first.runs())[0].status) == (["1"], "paused")


async def test_a_failed_append_does_not_fail_others_in_its_transaction(path, lock_database):
    journal = SQLiteJournal(path)
    for run_id in "abc":
        await journal.claim(run_id)

    async def append_invalid_record():
        with pytest.raises(JournalError):
            await journal.append("b", ["1", object()], "running")

    async with anyio.create_task_group() as tasks:
        with lock_database():
            tasks.start_soon(journal.append, "a", ["1"], "running")
            tasks.start_soon(append_invalid_record)
            tasks.start_soon(journal.append, "c", ["1"], "running")
            await anyio.wait_all_tasks_blocked()
    assert [await journal.read(run_id) for run_id in "abc"] == [["1"], [], ["1"]]


async def test_ownership_outlives_the_journal_object(path):
    await SQLiteJournal(path).claim("a")
    gc.collect()
    with pytest.raises(RunBusy):
        await SQLiteJournal(path).claim("a")


async def test_append_requires_a_claim(path):
    with pytest.raises(JournalError, match="requires a claim on run 'a'"):
        await SQLiteJournal(path).append("a", ["1"], "running")


MANY_RUNS = """
import anyio, resource, sys
from callstream import Agent
from callstream.journal import SQLiteJournal
from callstream.testing import Call, ScriptedAPI, by_turn

RUN_COUNT = 1100
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

async def main():
    started, all_started = [], anyio.Event()

    async def wait_for_all() -> str:
        started.append(None)
        if len(started) == RUN_COUNT:
            await Agent("scripted", client=ScriptedAPI("Done.").client(), journal=SQLiteJournal(sys.argv[1])).run("Go.")
            all_started.set()
        await all_started.wait()
        return "Started."

    client = ScriptedAPI(by_turn(Call("wait_for_all"), "Done.")).client()
    agents = [
        Agent("scripted", tools=[wait_for_all], client=client, journal=SQLiteJournal(sys.argv[1])) for _ in range(4)
    ]
    async with anyio.create_task_group() as tasks:
        for agent in agents * (RUN_COUNT // len(agents)):
            tasks.start_soon(agent.run, "Go.")

anyio.run(main)
"""


def test_1100_live_runs_and_a_nested_run_fit_in_1024_descriptors(path):
    subprocess.run([sys.executable, "-c", MANY_RUNS, path], check=True)
    assert [run.status for run in anyio.run(SQLiteJournal(path).runs)] == ["finished"] * 1101
    assert sorted(file.name for file in path.parent.glob("*-locks/*")) == ["claims", "turn"]
