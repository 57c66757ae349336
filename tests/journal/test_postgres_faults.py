"""`PostgresJournal` with stopped, killed and racing processes, server crashes and lost acknowledgements."""

import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import anyio
import pytest
from postgres_server import PASSWORD
from support import make_agent

from callstream import RunError, tool
from callstream.journal import JournalError, PostgresJournal, RunBusy
from callstream.testing import Call, by_turn

pytest_plugins = ["postgres_server"]
pytestmark = [pytest.mark.anyio, pytest.mark.postgres, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

REPLICA = """
import sys
from callstream import Agent, Approve, RunError, tool
from callstream.journal import PostgresJournal, RunBusy
from callstream.testing import Call, ScriptedAPI, by_turn

def send(to: str) -> str:
    print(to, flush=True)
    sys.stdin.readline()
    return "Sent."

url, mode = sys.argv[1:]
client = ScriptedAPI(by_turn(Call("send", {"to": "first"}), Call("send", {"to": "second"}), "Done.")).client()
journal = PostgresJournal(url, lease_duration=0.5 if mode == "start" else 60)
agent = Agent("scripted", tools=[tool(send, approval=mode == "approve")], client=client, journal=journal)
try:
    if mode == "start":
        agent.run_sync("Go.", run_id="a")
    else:
        print("ready", flush=True)
        agent.resume_sync("a", decisions={input(): Approve()})
except (RunBusy, RunError) as error:
    print(type(error).__name__)
"""


@pytest.fixture
def start_replica(postgres_url):
    with ExitStack() as stack:

        def start_process(mode):
            command = [sys.executable, "-c", REPLICA, postgres_url, mode]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process


def make_sending_agent(journal, on_send, **tool_options):
    def send(to: str) -> str:
        on_send(to)
        return "Sent."

    script = by_turn(Call("send", {"to": "first"}), Call("send", {"to": "second"}), "Done.")
    return make_agent(script, tools=[tool(send, **tool_options)], journal=journal)[0]


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL])
async def test_an_owner_that_lost_its_lease_starts_no_side_effect(postgres_url, start_replica, signal_number):
    owner, journal, sent = start_replica("start"), PostgresJournal(postgres_url), []
    assert owner.stdout.readline() == "first\n"
    owner.send_signal(signal_number)
    while not await journal.runs(status="interrupted"):
        await anyio.sleep(0.05)
    result = await make_sending_agent(journal, sent.append).resume("a")
    assert (result.text, sent) == ("Done.", ["second"]) and "Outcome unknown" in str(result.messages)
    records = await journal.read("a")
    owner.send_signal(signal.SIGCONT)
    assert owner.communicate("\n")[0] == ("RunError\n" if signal_number == signal.SIGSTOP else "")
    assert await journal.read("a") == records


async def test_two_processes_racing_on_one_approval_run_the_call_once(postgres_url, start_replica):
    replicas = [start_replica("approve") for _ in range(2)]
    paused = await make_sending_agent(PostgresJournal(postgres_url), print, approval=True).run("Go.", run_id="a")
    assert [replica.stdout.readline() for replica in replicas] == ["ready\n"] * 2
    for replica in replicas:
        print(paused.pending[0].id, file=replica.stdin, flush=True)
    assert sorted(replica.stdout.readline() for replica in replicas) == ["RunBusy\n", "first\n"]
    assert [replica.communicate("\n")[0] for replica in replicas] == ["", ""]


async def test_a_run_continues_through_a_server_crash(postgres_server, postgres_url, caplog):
    sent, crashed, journal = [], threading.Event(), PostgresJournal(postgres_url)

    def crash_once(to):
        sent.append(to)
        if not crashed.is_set():
            postgres_server.crash()
            crashed.set()

    def restart_after_a_failed_reconnection():
        crashed.wait()
        while "error connecting" not in caplog.text:
            time.sleep(0.01)
        postgres_server.start()

    agent = make_sending_agent(journal, crash_once)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, restart_after_a_failed_reconnection)
        result = await agent.run("Go.", run_id="a")
    assert (result.text, sent) == ("Done.", ["first", "second"])
    assert await journal.transcript("a") == result.messages and PASSWORD not in caplog.text


async def test_a_server_start_renews_leases_that_expired_during_the_outage(postgres_server, postgres_url):
    import psycopg

    owner = PostgresJournal(postgres_url, lease_duration=3600)
    await owner.claim("a")
    with psycopg.connect(postgres_url) as connection:
        connection.execute("UPDATE callstream_runs SET lease_renewed = now() - interval '1 day'")
    with pytest.raises(RunBusy):
        await PostgresJournal(postgres_url).claim("a")
    await owner.release("a")


class FaultyProxy:
    """Forwards loopback connections to the test server, and can drop the reply to one statement."""

    def __init__(self, server_port):
        self.is_refusing = False
        self.trigger = None
        """The reply to the next request that contains these bytes is dropped."""
        self.disconnects = True
        self.dropped_count = 0
        self._server_port = server_port
        self._triggered_events = []
        self._sockets = [listener := socket.create_server(("127.0.0.1", 0))]
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, args=[listener], daemon=True).start()

    def disconnect_clients(self):
        shut_down_sockets(self._sockets[1:])

    def drop_replies_on_open_connections(self):
        self.disconnects = False
        for triggered in list(self._triggered_events):
            triggered.set()

    def close(self):
        shut_down_sockets(self._sockets)
        for connection in self._sockets:
            connection.close()

    def _accept_connections(self, listener):
        with suppress(OSError):
            while True:
                client = listener.accept()[0]
                if self.is_refusing:
                    client.close()
                    continue
                server, triggered = socket.create_connection(("127.0.0.1", self._server_port)), threading.Event()
                self._sockets += [client, server]
                for target in (self._forward_requests, self._forward_replies):
                    threading.Thread(target=target, args=[client, server, triggered], daemon=True).start()

    def _forward_requests(self, client, server, triggered):
        with suppress(OSError):
            while data := client.recv(65536):
                if self.trigger and self.trigger in data:
                    self.trigger = None
                    triggered.set()
                server.sendall(data)
        shut_down_sockets([server])

    def _forward_replies(self, client, server, triggered):
        ready_count = 0
        with suppress(OSError):
            while data := server.recv(65536):
                is_ready = data.endswith(b"Z\0\0\0\x05I")  # ReadyForQuery, which the server sends after the commit.
                if not triggered.is_set():
                    ready_count += is_ready
                    if is_ready and ready_count == 2:  # After startup and the session's settings, it is open.
                        self._triggered_events.append(triggered)
                    client.sendall(data)
                elif is_ready:
                    self.dropped_count += 1
                    if self.disconnects:
                        break
        shut_down_sockets([client])


def shut_down_sockets(sockets):
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(postgres_server, postgres_url):
    proxy = FaultyProxy(postgres_server.port)
    proxy.url = postgres_url.replace(f":{postgres_server.port}/", f":{proxy.port}/")
    yield proxy
    proxy.close()


@pytest.mark.parametrize(
    ("trigger", "disconnects"),
    [
        (b"lock_timeout", False),
        (b"CREATE TABLE", True),
        (b"INSERT INTO callstream_runs", True),
        (b"first record", True),
        (b"second record", True),
        (b"second record", False),
        (b"WITH unused", True),
        (b"WITH tombstone", True),
    ],
)
async def test_a_commit_whose_acknowledgement_is_lost_takes_effect_once(proxy, trigger, disconnects, monkeypatch):
    monkeypatch.setattr("callstream.journal._postgres_database._FIRST_ATTEMPT_TIMEOUT_SECONDS", 0.5)
    journal, proxy.trigger, proxy.disconnects = PostgresJournal(proxy.url), trigger, disconnects
    assert await journal.claim("a") == []
    await journal.append("a", ["first record"], "running")
    await journal.append("a", ["second record", "3"], "running")
    await journal.append("a", ["4"], "finished")
    await journal.release("a")
    assert await journal.read("a") == ["first record", "second record", "3", "4"]
    await journal.delete("a")
    assert (await journal.runs(), proxy.dropped_count) == ([], 1)
    await journal.aclose()


async def test_one_unresponsive_connection_replaces_the_whole_pool(proxy, monkeypatch):
    monkeypatch.setattr("callstream.journal._postgres_database._FIRST_ATTEMPT_TIMEOUT_SECONDS", 0.5)
    journal = PostgresJournal(proxy.url)
    async with anyio.create_task_group() as tasks:
        for _ in range(200):
            tasks.start_soon(journal.runs)
    proxy.drop_replies_on_open_connections()
    assert (await journal.runs(), proxy.dropped_count) == ([], 1)
    await journal.aclose()


async def test_an_outage_longer_than_retry_timeout_fails_the_run_with_its_messages(proxy, postgres_url):
    sent, journal = [], PostgresJournal(proxy.url, retry_timeout=1.5, lease_duration=0.5)

    def start_outage(to):
        sent.append(to)
        proxy.is_refusing = True
        proxy.disconnect_clients()

    with pytest.raises(RunError, match=r"retry_timeout=1\.5") as raised:
        await make_sending_agent(journal, start_outage).run("Go.", run_id="a")
    assert sent == ["first"] and "Sent." in str(raised.value.messages) and PASSWORD not in str(raised.value)
    await journal.aclose()
    assert (await make_sending_agent(PostgresJournal(postgres_url), sent.append).resume("a")).text == "Done."
    assert sent == ["first", "second"]


async def test_an_append_after_one_with_an_unknown_outcome_is_rejected(proxy):
    journal = PostgresJournal(proxy.url)
    await journal.claim("a")
    proxy.trigger, proxy.disconnects = b"first record", False
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(journal.append, "a", ["first record"], "running")
        while not proxy.dropped_count:
            await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    proxy.disconnect_clients()
    with pytest.raises(JournalError, match="Claim the run again"):
        await journal.append("a", ["second record"], "running")
    await journal.release("a")
    assert await journal.claim("a") == ["first record"]
    await journal.aclose()
