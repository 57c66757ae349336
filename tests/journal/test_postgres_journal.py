"""`PostgresJournal` on a real server: the protocol, leases, configuration and resource use."""

import asyncio
import gc
import logging
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from listing_suite import ListingSuite, store_runs
from postgres_server import PASSWORD
from support import make_agent

from callstream.journal import JournalError, PostgresJournal, RunBusy
from callstream.testing import Call, JournalSuite, by_turn

psycopg = pytest.importorskip("psycopg")
pytest_plugins = ["postgres_server"]
pytestmark = [pytest.mark.anyio, pytest.mark.postgres]


class TestPostgres(JournalSuite, ListingSuite):
    @pytest.fixture
    def open_journal(self, postgres_url):
        return lambda: PostgresJournal(postgres_url)


def execute_sql(url, query):
    with psycopg.connect(url, autocommit=True, application_name="test") as connection:
        cursor = connection.execute(query)
        return cursor.fetchall() if cursor.description else None


def count_connections(url):
    name = url.rpartition("application_name=")[2]
    return execute_sql(url, f"SELECT count(*) FROM pg_stat_activity WHERE application_name = '{name}'")[0][0]


def wait_until(predicate):
    """Poll the server's state. pytest's timeout ends a wait that never succeeds."""
    while not predicate():
        time.sleep(0.01)


def run_python(code, *arguments):
    process = subprocess.run([sys.executable, "-X", "dev", "-c", code, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


async def test_nul_large_records_and_long_ids_round_trip(postgres_url):
    journal, run_id = PostgresJournal(postgres_url), "\0" + "".join(map(str, range(5000)))
    records = ["a\0b", "", "\\x00", "NULL", "🙂" * 5_000_000]
    await journal.claim(run_id)
    await journal.append(run_id, records, "paused")
    assert await journal.read(run_id) == records
    assert [run.run_id for run in await journal.runs()] == [run_id]
    await journal.aclose()


async def test_replicas_that_start_together_create_the_schema_once(postgres_url):
    async with anyio.create_task_group() as tasks:
        for run_id in "abcdefgh":
            tasks.start_soon(store_runs, PostgresJournal(postgres_url), run_id)
    assert len(await PostgresJournal(postgres_url).runs()) == 8
    assert execute_sql(postgres_url, "SELECT version FROM callstream_schema") == [(1,)]


async def test_a_newer_schema_is_rejected(postgres_url):
    await PostgresJournal(postgres_url).runs()
    execute_sql(postgres_url, "UPDATE callstream_schema SET version = 99")
    with pytest.raises(JournalError, match=r"99.*Upgrade"):
        await PostgresJournal(postgres_url).claim("a")


async def test_delete_removes_the_records_the_id_and_expired_tombstones(postgres_url):
    journal = PostgresJournal(postgres_url)
    await store_runs(journal, "ab")
    await journal.delete("a")
    execute_sql(postgres_url, "UPDATE callstream_runs SET updated = now() - interval '2 days'")
    await journal.delete("b")
    assert execute_sql(postgres_url, "SELECT id FROM callstream_runs") == [(None,)]
    assert execute_sql(postgres_url, "SELECT * FROM callstream_records") == []


def test_1000_live_runs_use_at_most_10_connections(postgres_url):
    started, observed, journal = [], [], PostgresJournal(postgres_url)

    async def run_all():
        all_started = anyio.Event()

        async def wait_for_all() -> str:
            started.append(None)
            if len(started) == 1000:
                observed.extend([len(await journal.runs(status="running")), count_connections(postgres_url)])
                all_started.set()
            await all_started.wait()
            return "Started."

        agent, _ = make_agent(by_turn(Call("wait_for_all"), "Done."), tools=[wait_for_all], journal=journal)
        async with anyio.create_task_group() as tasks:
            for _ in range(1000):
                tasks.start_soon(agent.run, "Go.")
        assert len(await journal.runs(status="finished")) == 1000

    anyio.run(run_all)
    assert observed[0] == 1000 and 1 <= observed[1] <= 10


def test_one_journal_serves_run_sync_and_concurrent_event_loops(postgres_url):
    barrier = threading.Barrier(3, timeout=30)

    def wait_for_others() -> int:
        return barrier.wait()

    script = by_turn(Call("wait_for_others"), "Done.")
    agent, _ = make_agent(script, tools=[wait_for_others], journal=PostgresJournal(postgres_url))
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(anyio.run, agent.run, "Go.", backend=name) for name in ("asyncio", "trio")]
        results = [agent.run_sync("Go."), *(future.result() for future in futures)]
    assert not barrier.broken
    assert [agent.resume_sync(result.run_id).text for result in results] == ["Done."] * 3


async def test_the_lease_is_renewed_while_the_event_loop_is_blocked(postgres_url):
    journal = PostgresJournal(postgres_url, lease_duration=0.5)
    await journal.claim("a")
    query = "SELECT lease_renewed > updated + lease_duration FROM callstream_runs"
    wait_until(lambda: execute_sql(postgres_url, query) == [(True,)])
    await journal.append("a", ["1"], "paused")
    await journal.release("a")


def expire_leases(url):
    execute_sql(url, "UPDATE callstream_runs SET lease_duration = '0'")


async def test_an_expired_lease_is_valid_until_another_owner_claims_the_run(postgres_url):
    first, second = PostgresJournal(postgres_url), PostgresJournal(postgres_url)
    await first.claim("a")
    expire_leases(postgres_url)
    await first.append("a", ["1"], "running")
    assert await second.claim("a") == ["1"]
    with pytest.raises(RunBusy):
        await first.append("a", ["stale"], "finished")
    await first.release("a")
    with pytest.raises(RunBusy):
        await first.claim("a")
    await second.append("a", ["2"], "paused")
    assert await first.read("a") == ["1", "2"]
    await second.release("a")


async def test_operations_waiting_for_a_lock_are_cancellable(postgres_url):
    journal = PostgresJournal(postgres_url)
    await store_runs(journal, ["stored"])
    await journal.claim("live")
    with psycopg.connect(postgres_url) as blocker:
        blocker.execute("LOCK callstream_runs")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(journal.claim, "new")
            tasks.start_soon(journal.delete, "stored")
            tasks.start_soon(journal.release, "live")
            await anyio.wait_all_tasks_blocked()
            wait_until(lambda: execute_sql(postgres_url, "SELECT count(*) FROM pg_locks WHERE NOT granted") == [(3,)])
            tasks.cancel_scope.cancel()
    assert [await journal.claim(run_id) for run_id in ("new", "stored", "live")] == [[], ["1"], []]
    await journal.aclose()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_claim_cancelled_at_any_point_releases_the_run(postgres_url):
    journal = PostgresJournal(postgres_url)
    await store_runs(journal, "a")
    for iteration_count in range(1, 100):
        task = asyncio.create_task(journal.claim("a"))
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        if task.cancelled():
            assert await journal.claim("a") == ["1"]
        await journal.release("a")


async def test_aclose_releases_runs_and_connections_and_the_journal_reconnects(postgres_url):
    journal = PostgresJournal(postgres_url, lease_duration=3600)
    await journal.claim("a")
    await journal.append("a", ["1"], "running")
    await journal.aclose()
    wait_until(lambda: count_connections(postgres_url) == 0)
    assert [run.status for run in await journal.runs()] == ["interrupted"]


def test_garbage_collection_closes_the_connections(postgres_url):
    journal = PostgresJournal(postgres_url)
    anyio.run(store_runs, journal, "a")
    assert count_connections(postgres_url) > 0
    del journal
    wait_until(lambda: gc.collect() >= 0 and count_connections(postgres_url) == 0)


FORK_AND_EXIT = """
import anyio, os, sys, warnings
from callstream.journal import JournalError, PostgresJournal

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
journal = PostgresJournal(sys.argv[1], lease_duration=3600)
anyio.run(journal.claim, "parent")
if not os.fork():
    for operation, *arguments in [(journal.claim, "parent"), (journal.append, "parent", ["child"], "running")]:
        try:
            anyio.run(operation, *arguments)
        except JournalError as error:
            print(type(error).__name__)
    anyio.run(journal.release, "parent")
    anyio.run(journal.claim, "child")
    anyio.run(journal.append, "child", ["1"], "running")
    sys.exit()
assert os.wait()[1] == 0
anyio.run(journal.append, "parent", ["2"], "running")
"""


def test_a_forked_child_has_its_own_leases_and_exit_releases_them_silently(postgres_url):
    process = run_python(FORK_AND_EXIT, postgres_url)
    assert (process.stdout.split(), process.stderr) == (["RunBusy", "JournalError"], "")
    journal = PostgresJournal(postgres_url)
    assert [run.run_id for run in anyio.run(lambda: journal.runs(status="interrupted"))] == ["child", "parent"]
    assert anyio.run(journal.read, "parent") == ["2"]


WITHOUT_EXTRA = """
import sys
import callstream.journal
assert not {"sqlite3", "filelock", "psycopg"} & set(sys.modules)
sys.modules["psycopg"] = None
from callstream.journal import *
try:
    callstream.journal.PostgresJournal("host=127.0.0.1")
except ModuleNotFoundError as error:
    print(error)
"""


def test_stores_are_imported_lazily_and_a_missing_extra_is_named():
    assert "callstream[postgres]" in run_python(WITHOUT_EXTRA).stdout


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(PASSWORD, f"{PASSWORD}-wrong", "password authentication failed"), ("/postgres?", "/absent?", "does not exist")],
)
def test_a_permanent_connection_error_is_named_without_the_password(postgres_url, caplog, old, new, message):
    caplog.set_level(logging.DEBUG)
    journal = PostgresJournal(postgres_url.replace(old, new), retry_timeout=3600)
    with pytest.raises(JournalError, match=message) as raised:
        anyio.run(journal.claim, "a")
    anyio.run(journal.aclose)
    assert PASSWORD not in "".join([*traceback.format_exception(raised.value), caplog.text, repr(journal)])
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    "conninfo",
    [
        "postgresql://user:hunter2@x@127.0.0.1/db",
        "postgresql://user:12/hunter2@127.0.0.1/db",
        "postgresql://user:hunter2%zz@127.0.0.1/db",
        "postgresql+psycopg://user:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=a hunter2",
    ],
)
def test_a_malformed_conninfo_is_rejected_without_quoting_it(conninfo):
    with pytest.raises(ValueError, match="conninfo must be") as raised:
        PostgresJournal(conninfo)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(("name", "value"), [("pool_size", 1), ("lease_duration", 0), ("retry_timeout", None)])
def test_invalid_options_are_rejected(name, value):
    with pytest.raises(ValueError, match=name):
        PostgresJournal("host=127.0.0.1", **{name: value})
