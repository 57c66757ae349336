"""The default client against loopback servers: aiohttp on asyncio and httpx2 on trio must behave the same."""

import base64
import datetime
import ipaddress
import os
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support import MODEL, encode_sse

from callstream import Agent, Limits, ModelError
from callstream.testing import Fault, HttpError, Pause, ScriptedAPI

# The SDK leaves the inner iterators of an unfinished body to the garbage collector, which trio reports.
pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error", "ignore:Async generator")]

NO_RETRIES = Limits(retries=0)
REPLY = encode_sse(
    {"type": "message_start", "message": {"content": [{"type": "text", "text": "Ok."}], "stop_reason": "end_turn"}},
    {"type": "message_stop"},
)


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")


class Handler(BaseHTTPRequestHandler):
    """Answers as the API, whether it is addressed as the origin server or as a proxy."""

    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        self.server.requests.append(self)
        self.server.body_sizes.append(len(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("content-length", len(REPLY))
        self.end_headers()
        self.wfile.write(REPLY)

    def handle(self):
        with suppress(OSError):
            super().handle()
        self.server.disconnected.set()

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_http(ssl_context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.body_sizes, server.disconnected = [], [], threading.Event()
        server.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.server_port}"
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server(monkeypatch):
    with serve_http() as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        yield server


def count_connections(server):
    return len({request.client_address for request in server.requests})


async def test_transport_is_aiohttp_only_on_asyncio(server, anyio_backend, monkeypatch):
    import aiohttp

    calls, request = [], aiohttp.ClientSession.request
    monkeypatch.setattr(
        aiohttp.ClientSession, "request", lambda *a, **k: calls.append(k["timeout"]) or request(*a, **k)
    )
    await Agent(MODEL).run("Go.")
    assert [timeout.sock_read for timeout in calls] == ([300] if anyio_backend == "asyncio" else [])
    assert server.requests[0].headers["x-stainless-read-timeout"] == "300"


async def test_connection_is_closed_after_the_last_run(server):
    await Agent(MODEL).run("Go.")
    assert server.disconnected.wait(10)


async def test_agent_context_keeps_the_connection_between_runs(server):
    async with Agent(MODEL) as agent:
        await agent.run("Go.")
        await agent.with_options(system="Be brief.").run("Go.")
    assert len(server.requests) == 2 and count_connections(server) == 1
    assert server.disconnected.wait(10)


async def test_run_reuses_the_connection_of_a_concurrent_run(server):
    async with Agent(MODEL).stream("Go.") as outer_run:
        await anext(outer_run)
        await anyio.wait_all_tasks_blocked()
        await Agent(MODEL).run("Go.")
    assert len(server.requests) == 2 and count_connections(server) == 1


def test_sync_runs_reuse_the_connection_until_the_api_key_changes(server, monkeypatch):
    for api_key in ("first", "first", "second"):
        monkeypatch.setenv("ANTHROPIC_API_KEY", api_key)
        Agent(MODEL).run_sync("Go.")
    assert count_connections(server) == 2 and server.requests[0] is server.requests[1]
    assert "second" in str(server.requests[2].headers) and server.disconnected.wait(10)


FORK_PROGRAM = f"""
import os, sys, warnings
from callstream import Agent

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
agent = Agent({MODEL!r}, params={{"timeout": 10}})
agent.run_sync("Go.")
if not (child_pid := os.fork()):
    sys.exit(agent.run_sync("Go.").text != "Ok.")
assert os.waitpid(child_pid, 0)[1] == 0
agent.run_sync("Go.")
"""


def test_forked_child_uses_its_own_connection_and_exit_prints_no_warning(server):
    process = subprocess.run([sys.executable, "-Wdefault", "-c", FORK_PROGRAM], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    before_fork, in_child, after_fork = server.requests
    assert before_fork is after_fork is not in_child


async def test_120_runs_stream_at_once(monkeypatch):
    run_count, started_count, all_started = 120, 0, None

    async def wait_for_all_runs():  # Runs on the server's event loop.
        nonlocal started_count, all_started
        started_count, all_started = started_count + 1, all_started or anyio.Event()
        if started_count == run_count:
            all_started.set()
        await all_started.wait()

    api = ScriptedAPI(lambda request: ["Ok.", Pause(wait_for_all_runs)])
    with api.serve() as url, anyio.fail_after(60):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        agent = Agent(MODEL)
        async with anyio.create_task_group() as task_group:
            for _ in range(run_count):
                task_group.start_soon(agent.run, "Go.")
    assert len(api.requests) == run_count


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("credentials", ["", "ada:secret"])
async def test_proxy_variable_routes_the_request(server, variable, credentials, monkeypatch):
    with serve_http() as proxy:
        monkeypatch.setenv(variable, proxy.url.replace("//", f"//{credentials}@") if credentials else proxy.url)
        await Agent(MODEL).run("Go.")
    (request,) = proxy.requests
    assert request.path == f"{server.url}/v1/messages" and not server.requests
    expected = f"Basic {base64.b64encode(credentials.encode()).decode()}" if credentials else None
    assert request.headers["proxy-authorization"] == expected


async def test_no_proxy_variable_bypasses_the_proxy(server, monkeypatch):
    with serve_http() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        await Agent(MODEL).run("Go.")
    assert len(server.requests) == 1 and not proxy.requests


async def test_https_proxy_variable_is_asked_for_a_tunnel(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url.replace("http:", "https:"))
    with serve_http() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        with pytest.raises(ModelError, match=r"501.*CONNECT"):
            await Agent(MODEL, limits=NO_RETRIES).run("Go.")


def write_certificate(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, one_day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - one_day, now + one_day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    encoding = serialization.Encoding.PEM
    private_bytes = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(encoding) + private_bytes)


async def test_certificate_variable_decides_which_server_is_trusted(tmp_path, monkeypatch):
    write_certificate(path := tmp_path / "server.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    agent = Agent(MODEL, limits=NO_RETRIES)
    with serve_http(context) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        with pytest.raises(ModelError, match="certificate verify failed"):
            await agent.run("Go.")
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        assert (await agent.run("Go.")).text == "Ok."


async def test_large_request_is_sent_whole_without_a_warning(server):
    await Agent(MODEL).run("x" * 2_000_000)
    assert server.body_sizes[0] > 2_000_000


@pytest.mark.parametrize("prompt_length", [1, 12_000_000], ids=["read", "write"])
async def test_unresponsive_server_times_out(prompt_length, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(ModelError, match=r"timed out after 0\.2s"):
            await Agent(MODEL, limits=NO_RETRIES, params={"timeout": 0.2}).run("x" * prompt_length)


@pytest.mark.parametrize(
    ("line", "cause_name", "status_code"),
    [
        (["Half", Fault("drop")], "APIConnectionError", None),
        (["Half", Fault("end")], "APIConnectionError", None),
        (["Half", Fault("silence")], "APITimeoutError", None),
        (["Half", Fault("error")], "APIStatusError", 529),
        (HttpError(429), "RateLimitError", 429),
        (HttpError(500), "InternalServerError", 500),
    ],
)
async def test_errors_are_classified_the_same_on_both_transports(line, cause_name, status_code, monkeypatch):
    api = ScriptedAPI(line)
    with api.serve() as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        params = {"timeout": 0.5} if cause_name == "APITimeoutError" else {}
        with pytest.raises(ModelError) as caught:
            await Agent(MODEL, limits=NO_RETRIES, params=params).run("Go.")
    assert (type(caught.value.__cause__).__name__, caught.value.status_code) == (cause_name, status_code)
    assert len(api.requests) == 1
