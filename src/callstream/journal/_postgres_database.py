"""Run statements on a pool of Postgres connections, and retry them through an outage."""

import asyncio
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Self

from .._errors import JournalError
from .._extras import require_extra
from . import _postgres_schema as schema

with require_extra("postgres", "psycopg"), require_extra("postgres", "psycopg_pool"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
    from psycopg_pool import AsyncConnectionPool, PoolTimeout

type Rows = list[tuple[Any, ...]]

_FIRST_ATTEMPT_TIMEOUT_SECONDS = 4
_DEFAULT_PARAMETERS = {"connect_timeout": 5, "fallback_application_name": "callstream"}
# libpq reports no SQLSTATE for a failed connection. A message in another language is retried until `retry_timeout`.
_PERMANENT_CONNECT_ERROR = re.compile(
    r'authentication failed|no password supplied|pg_hba\.conf|(database|role) ".*" does not exist|invalid \w+ value'
)
# libpq would parse part of such a password as the host, port or database name, which error messages quote.
_UNESCAPED_PASSWORD = re.compile(r"postgres(ql)?://[^/@]*[/@][^?]*@")


def parse_conninfo(conninfo: str) -> dict[str, Any]:
    with suppress(psycopg.Error, UnicodeError):  # The parser's message can quote the password.
        if not _UNESCAPED_PASSWORD.match(conninfo):
            return _DEFAULT_PARAMETERS | conninfo_to_dict(conninfo)
    raise ValueError(
        "conninfo must be a postgresql:// URL or key=value pairs. In a URL, percent-encode @, / and % in the password."
    )


class PostgresDatabase:
    """All methods run on one asyncio event loop."""

    def __init__(self, parameters: dict[str, Any], *, pool_size: int, retry_timeout: float) -> None:
        self.has_schema = False
        self._password = parameters.get("password")
        self._retry_timeout = retry_timeout
        self._schema_lock = asyncio.Lock()
        self._slots = asyncio.Semaphore(pool_size - 1)  # One connection is reserved for lease renewal.
        self._last_error = ""
        self._connect_errors = connect_errors = list[psycopg.Error]()

        class Connection(psycopg.AsyncConnection[Any]):
            """Keeps the last connection error, which the pool only logs."""

            @classmethod
            async def connect(cls, *args: Any, **kwargs: Any) -> Self:
                try:
                    connection = await super().connect(*args, **kwargs)
                except psycopg.Error as error:
                    connect_errors[:] = [error]
                    raise
                connect_errors.clear()
                with _abort_after(connection, _FIRST_ATTEMPT_TIMEOUT_SECONDS):
                    await connection.execute(schema.CONFIGURE_SESSION)
                return connection

        self._pool = AsyncConnectionPool(
            connection_class=Connection,
            kwargs={**parameters, "autocommit": True, "client_encoding": "UTF8"},
            min_size=0,
            max_size=pool_size,
            open=False,
            timeout=1,
            max_idle=60,
            reconnect_timeout=1,  # The pool's exponential backoff would notice a restart only after leases expire.
        )

    async def open(self) -> None:
        await self._pool.open()

    async def close(self) -> None:
        await self._pool.close(timeout=0.1)

    async def execute(self, query: str, parameters: Mapping[str, Any], *, is_renewal: bool = False) -> Rows:
        """Run an idempotent statement, and raise `JournalError` if it has not succeeded within `retry_timeout`."""
        try:
            async with asyncio.timeout(self._retry_timeout), nullcontext() if is_renewal else self._slots:
                if not self.has_schema:
                    await self._prepare_schema()
                return await self._execute_with_retries(query, parameters)
        except TimeoutError:
            cause = _describe_error(self._connect_errors[0]) if self._connect_errors else self._last_error
            problem = f"no success within retry_timeout={self._retry_timeout} s. {cause}"
        except psycopg.Error as error:
            problem = _describe_error(error)
        # Raised outside the handler: psycopg's exceptions hold the password, and their details can quote a record.
        if self._password:
            problem = problem.replace(self._password, "***")
        raise JournalError(f"The Postgres journal cannot be used: {problem}".rstrip())

    async def _prepare_schema(self) -> None:
        async with self._schema_lock:
            if self.has_schema:
                return
            errors = psycopg.errors
            try:
                rows = await self._execute_with_retries(schema.SELECT_VERSION)
            except errors.UndefinedTable:
                # Creation is one transaction, so a conflict means that another replica has completed it.
                with suppress(errors.DuplicateTable, errors.DuplicateObject, errors.UniqueViolation):
                    await self._execute_with_retries(schema.CREATE_SCHEMA)
                rows = await self._execute_with_retries(schema.SELECT_VERSION)
            if (versions := [version for (version,) in rows]) != [schema.SCHEMA_VERSION]:
                raise JournalError(
                    f"Table callstream_schema has version {versions}, and this release supports "
                    f"{schema.SCHEMA_VERSION}. Upgrade callstream."
                )
            self.has_schema = True

    async def _execute_with_retries(self, query: str, parameters: Mapping[str, Any] | None = None) -> Rows:
        delay, attempt_timeout = 0.01, _FIRST_ATTEMPT_TIMEOUT_SECONDS
        while True:
            try:
                return await self._execute_once(query, parameters, attempt_timeout)
            except PoolTimeout:
                if self._connect_errors and _PERMANENT_CONNECT_ERROR.search(str(self._connect_errors[0])):
                    raise self._connect_errors.pop() from None
            except psycopg.OperationalError as error:
                self._last_error = _describe_error(error)
                attempt_timeout *= 2  # A large record on a slow network may need longer.
                await asyncio.sleep(delay)
                delay = min(2 * delay, 0.25)

    async def _execute_once(self, query: str, parameters: Mapping[str, Any] | None, timeout: float) -> Rows:
        async with self._pool.connection() as connection:
            try:
                with _abort_after(connection, timeout):
                    cursor = await connection.execute(query, parameters, binary=parameters is not None)
                    return await cursor.fetchall() if cursor.description else []
            finally:
                if connection.broken:  # The idle connections have probably failed too, and each would cost a timeout.
                    await self._pool.drain()


@contextmanager
def _abort_after(connection: psycopg.AsyncConnection[Any], timeout: float) -> Iterator[None]:
    timer = asyncio.get_running_loop().call_later(timeout, _abort_connection, connection)
    try:
        yield
    finally:
        timer.cancel()


def _abort_connection(connection: psycopg.AsyncConnection[Any]) -> None:
    """Fail the pending statement now. Cancelling it would wait for a reply from the unresponsive server."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=socket.dup(connection.fileno())) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


def _describe_error(error: psycopg.Error) -> str:
    return f"{type(error).__name__}: {error.diag.message_primary or str(error).partition('\n')[0]}"
