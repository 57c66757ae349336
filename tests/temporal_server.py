"""A pytest plugin with a Temporal development server and workers for it. Its fixtures need the asyncio backend."""

import asyncio
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import AsyncExitStack

import pytest
from temporalio.client import Client
from temporalio.worker import Worker

from callstream.temporal import AgentPlugin, RemoteAgent

for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:  # Never use a developer's own server.
    del os.environ[name]

DYNAMIC_CONFIG = [
    "frontend.enableServerVersionCheck=false",
    'history.workflowIdReuseMinimalInterval="0s"',  # By default each continue-as-new takes up to 1 s.
    "history.transferProcessorMaxPollRPS=1000",  # By default each consecutive task waits for up to 50 ms.
    # Each test has a new task queue, for which the server would create four partitions.
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
]
MAX_START_ATTEMPTS = 5


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class TemporalServer:
    """A real server on loopback, with Temporal's default limits. With `is_persistent` its data survives a restart."""

    def __init__(self, directory, *, is_persistent=False):
        if not shutil.which("temporal"):
            pytest.skip("needs `temporal` on PATH: conda-forge's temporalio-cli")
        self.address = None
        self._log_path = directory / "temporal.log"
        self._command = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        self._command += [f"--dynamic-config-value={setting}" for setting in DYNAMIC_CONFIG]
        if is_persistent:
            self._command += ["--db-filename", directory / "temporal.db"]

    def __enter__(self):
        self.start_process()
        return self

    def __exit__(self, *exception_info):
        self.kill_process()

    def start_process(self):
        """A restart keeps the address. The server selects its ports before it binds them, and exits if one is taken."""
        environment = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "GOGC": "300"}
        for _ in range(MAX_START_ATTEMPTS):
            address = self.address or f"127.0.0.1:{find_free_port()}"
            command = [*self._command, "--port", address.split(":")[1]]
            with self._log_path.open("w") as log:
                self._process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
            if self._wait_until_ready():
                self.address = address
                return
        pytest.fail(f"The Temporal server exited at startup:\n{self._log_path.read_text()}")

    def _wait_until_ready(self):
        """Return False if the process exited."""
        try:
            # "Metrics:" is the last line that the server prints when it is ready.
            while self._process.poll() is None and "Metrics:" not in self._log_path.read_text():
                time.sleep(0.05)
        except BaseException:
            self.kill_process()
            raise
        return self._process.poll() is None

    def kill_process(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    with TemporalServer(tmp_path_factory.mktemp("temporal")) as server:
        yield server.address


@pytest.fixture
def persistent_server(tmp_path):
    """A server for one test, which can kill and restart it."""
    with TemporalServer(tmp_path, is_persistent=True) as server:
        yield server


@pytest.fixture
async def client(address):
    return await Client.connect(address)


@pytest.fixture
def queue():
    return f"queue-{uuid.uuid4().hex}"


@pytest.fixture
async def serve(client, queue):
    """A function that starts a worker for an agent in this process, and returns the `RemoteAgent` for it."""

    async def serve_agent(agent, *, output=None, queue=queue, worker=None, **options):
        plugins = [AgentPlugin("agent", agent, **options)]
        instance = Worker(task_queue=queue, plugins=plugins, **{"client": client, **(worker or {})})
        task = asyncio.create_task(instance.run())
        stack.push_async_callback(lambda: asyncio.gather(instance.shutdown(), task))
        return RemoteAgent(client, "agent", task_queue=queue, output=output)

    async with AsyncExitStack() as stack:
        yield serve_agent
