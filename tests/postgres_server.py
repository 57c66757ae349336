"""A real Postgres server on loopback, one per pytest process.

Set `pytest_plugins = ["postgres_server"]` in a test module, and mark the tests `postgres`.
PYTEST_DONT_REWRITE: a test module may import this one before pytest loads it as a plugin.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

PASSWORD = "test-password-5f3a"


def find_binary_directory():
    """Debian does not put the server's programs on PATH."""
    candidates = [shutil.which("pg_ctl"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), reverse=True)]
    directories = (Path(candidate).resolve().parent for candidate in candidates if candidate)
    return next((directory for directory in directories if (directory / "initdb").exists()), None)


class PostgresServer:
    def __init__(self, binary_directory, directory):
        self._binary_directory, self._directory = binary_directory, directory
        self._user_options = {}
        if os.geteuid() == 0:  # Postgres refuses to run as root.
            shutil.chown(directory, "nobody")
            self._user_options = {"user": "nobody", "group": 65534, "extra_groups": []}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        password_file = directory / "password"
        password_file.write_text(PASSWORD)
        password_file.chmod(0o644)
        options = ["--username=callstream", "--auth=password", "--encoding=UTF8", "--locale=C", "--no-sync"]
        self._run_program("initdb", f"--pwfile={password_file}", *options)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c shared_buffers=16MB"
        # Crash recovery would otherwise sync every file that initdb wrote. A test cannot lose power.
        self._run_program("pg_ctl", "start", "--wait", "--log=server.log", "-o", f"{options} -c fsync=off")

    def crash(self):
        """Stop without a checkpoint, so that the next start replays the write-ahead log."""
        self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def get_url(self, database):
        return f"postgresql://callstream:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create_url(self):
        """Return a URL whose `search_path` is a new, empty schema, which is faster to create than a database."""
        import psycopg

        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.get_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.get_url('postgres')}?options=-csearch_path%3D{name}&application_name={name}"

    def _run_program(self, name, *arguments):
        command = [self._binary_directory / name, "--pgdata", self._directory / "data", *arguments]
        process = subprocess.run(command, cwd=self._directory, capture_output=True, text=True, **self._user_options)
        assert process.returncode == 0, process.stdout + process.stderr


@pytest.fixture(scope="session")
def postgres_server():
    pytest.importorskip("psycopg_pool", reason="needs the postgres extra")
    if (binary_directory := find_binary_directory()) is None:
        pytest.skip("needs initdb and pg_ctl on PATH or in /usr/lib/postgresql/*/bin")
    # The unprivileged user cannot enter pytest's temporary directory.
    with tempfile.TemporaryDirectory(prefix="callstream-postgres-") as directory:
        server = PostgresServer(binary_directory, Path(directory))
        server.start()
        yield server
        server.crash()


@pytest.fixture
def postgres_url(postgres_server):
    """The `conninfo` of an empty journal."""
    return postgres_server.create_url()
