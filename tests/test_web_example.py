"""examples/web in headless Chromium, against a server on loopback."""

import importlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import anyio
import httpx2
import pytest
import uvicorn
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait
from support import ROOT

from callstream.testing import Call, Fault, HttpError, Pause, ScriptedAPI

EXAMPLE_DIRECTORY = ROOT / "examples" / "web"
EMAIL = {"to": "ada@example.com", "subject": "Order 17", "body": "A replacement leaves today."}
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1100,800",
]

pytestmark = [pytest.mark.browser, pytest.mark.node]


class Gate(threading.Event):
    """Suspends a scripted reply, on the server's event loop, until the test calls `set`."""

    def create_pause(self):
        async def wait_until_set():
            while not self.is_set():
                await anyio.sleep(0.02)

        return Pause(wait_until_set)


class Page:
    def __init__(self, driver):
        self.driver = driver

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(element => element.textContent)"
        return self.driver.execute_script(script, selector)

    def wait_until(self, predicate):
        try:
            return WebDriverWait(self.driver, 20, 0.05, [StaleElementReferenceException]).until(lambda _: predicate())
        except Exception as error:
            error.add_note(f"Page text: {self.get_texts('body')}")
            raise

    def wait_for(self, selector, text=""):
        script = "return [...document.querySelectorAll(arguments[0])].find(e => e.textContent.includes(arguments[1]))"
        return self.wait_until(lambda: self.driver.execute_script(script, selector, text))

    def wait_for_reply(self, text):
        self.wait_for("[aria-busy=false] .assistant", text)

    def click_button(self, text):
        self.wait_for("button", text).click()

    def send_message(self, text):
        self.wait_for("[aria-busy=false] .messages > *")
        self.wait_for("textarea").send_keys(text, Keys.ENTER)

    def get_draft(self):
        return self.wait_for("textarea").get_property("value")


@pytest.fixture(scope="module")
def example():
    if not shutil.which("npm"):
        pytest.skip("needs Node.js and npm on PATH")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
        module = importlib.import_module("app")
    module.build_page()
    return module


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and chromedriver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    root_flags = ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium's sandbox does not run as root.
    for flag in (*CHROMIUM_FLAGS, *root_flags, f"--user-data-dir={tmp_path_factory.mktemp('profile')}"):
        options.add_argument(flag)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SE_OFFLINE", "true")
        monkeypatch.setenv("SE_AVOID_STATS", "true")
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as chrome:
            yield chrome


@pytest.fixture
def page(driver):
    driver.get_log("browser")  # Discard the previous test's entries.
    yield Page(driver)
    for handle in driver.window_handles[1:]:
        driver.switch_to.window(handle)
        driver.close()
    driver.switch_to.window(driver.window_handles[0])
    driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    driver.get("about:blank")


@pytest.fixture
def start_server(example, tmp_path, monkeypatch):
    """Serve the app in a thread with the given script, or with the example's own."""

    def start_thread(*script, port=0):
        api = ScriptedAPI(*script or [sys.modules["scripted_model"].select_response])
        listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
        server = example.Server(uvicorn.Config(example.create_app(tmp_path, api.client()), log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return api, f"http://127.0.0.1:{listener.getsockname()[1]}"

    monkeypatch.setattr("help_desk.SIMULATED_LATENCY_SECONDS", 0)
    with ExitStack() as stack:
        yield start_thread


@pytest.fixture
def open_app(page, start_server):
    def serve_and_open(*script):
        api, url = start_server(*script)
        page.driver.get(url)
        return api

    return serve_and_open


@pytest.fixture
def server_process(example, tmp_path):
    """For tests that send a signal. They restart with `start_server`, which shares only the data directory."""
    command = [sys.executable, EXAMPLE_DIRECTORY / "app.py", "--port", "0", "--data", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            first_line = process.stdout.readline()
            assert first_line.startswith("Model: scripted. Open http://127.0.0.1:")
            yield process, httpx2.URL(first_line.split()[-1])
        finally:
            process.kill()


def read_outbox(data_directory):
    path = data_directory / "outbox.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_restart_while_paused_keeps_the_draft_and_sends_the_email_once(server_process, start_server, page, tmp_path):
    process, url = server_process
    page.driver.get(str(url))
    page.wait_for("header", "Scripted model")
    page.click_button("Order 17 arrived broken")
    page.wait_for_reply("Needs approval")
    displayed_values = page.get_texts("[data-tool=send_email] dd")
    process.kill()
    process.wait()

    page.click_button("Approve")
    page.wait_for("[role=alert]", "Your decision was not confirmed. The server could not be reached.")
    page.send_message("Are you there?")
    page.wait_for("[role=alert]", "Your message was not sent. The server could not be reached.")
    page.wait_until(lambda: len(page.get_texts(".user")) == 1)
    assert page.get_draft() == "Are you there?"

    start_server(port=url.port)
    page.wait_for("button", "Approve")  # The page recovers without a reload.
    page.driver.refresh()
    assert page.get_draft() == "Are you there?" and read_outbox(tmp_path) == []
    page.click_button("Approve")
    page.wait_for_reply("The email is on its way.")
    assert [list(email.values()) for email in read_outbox(tmp_path)] == [displayed_values]


def test_page_reconnects_to_a_run_that_a_shutdown_interrupted(server_process, start_server, page):
    process, url = server_process
    page.driver.get(str(url))
    page.click_button("Where is order 18?")
    page.wait_for(".tool-call footer", "Querying")
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[0] and process.returncode == 0
    page.wait_for("[role=alert]", "Reconnecting")
    start_server(port=url.port)
    page.wait_for_reply("due tomorrow")
    page.wait_until(lambda: page.get_texts("[role=alert], .tool-call .badge") == ["Done"])
    assert len(page.get_texts(".markdown")) == 2


def test_message_whose_response_was_lost_is_not_left_to_be_sent_again(open_app, page):
    api = open_app("Received.")
    page.driver.execute_script("""
        const originalFetch = fetch;
        window.fetch = async (url, options) => {
            const response = await originalFetch(url, options);
            if (options?.method === "POST") throw new TypeError("Failed to fetch");
            return response;
        };
    """)
    page.send_message("Hello.")
    page.wait_for_reply("Received.")
    assert page.get_draft() == "" and page.get_texts("[role=alert], .user") == ["Hello."]
    assert len(api.requests) == 1


def test_reload_during_a_stream_restores_the_preview_and_follows_the_run(open_app, page):
    gate = Gate()
    partial_call = Call("send_email", '{"to": "ada@example.com", "body": "A repl', closed=False)
    api = open_app(["First attempt.", partial_call, gate.create_pause(), Fault("drop")], "Second attempt.")
    page.send_message("Write to Ada.")
    page.wait_for("dd", "A repl")
    page.driver.refresh()
    page.wait_for("dd", "A repl")
    assert page.get_texts(".user, .markdown, .tool-call .badge") == ["Write to Ada.", "First attempt.", "Writing"]
    gate.set()
    page.wait_for_reply("Second attempt.")
    assert page.get_texts(".message") == ["Write to Ada.", "Second attempt."]
    assert len(api.requests) == 2


def test_second_tab_follows_the_stream_and_first_tab_shows_its_decision(open_app, page, tmp_path):
    gate = Gate()
    open_app(["Drafting.", gate.create_pause(), Call("send_email", EMAIL)], "It is sent.")
    page.send_message("Write to Ada.")
    page.wait_for(".assistant", "Drafting.")
    first_tab, url = page.driver.current_window_handle, page.driver.current_url
    page.driver.switch_to.new_window("tab")
    page.driver.get(url)
    page.wait_for(".assistant", "Drafting.")
    gate.set()
    page.click_button("Approve")
    page.wait_for_reply("It is sent.")
    page.driver.switch_to.window(first_tab)
    page.wait_for_reply("It is sent.")
    assert page.get_texts(".tool-call :is(.badge, button)") == ["Done"]
    assert read_outbox(tmp_path) == [EMAIL]


def test_follow_up_has_history_and_conversations_are_separate(open_app, page):
    api = open_app()
    page.send_message("Where is order 18?")
    page.wait_for_reply("due tomorrow")
    first_cost = page.get_texts(".cost")
    page.send_message("What did I ask?")
    page.wait_for_reply("You began with: Where is order 18?")
    assert first_cost < page.get_texts(".cost") and first_cost[0].startswith("$0.0")
    page.wait_for("nav a", "New conversation").click()
    page.wait_for(".welcome")
    page.send_message("Hello.")
    page.wait_for_reply("You began with: Hello.")
    assert len(api.requests[-1]["messages"]) == 1
    page.wait_for("nav a", "Where is order 18?").click()
    page.wait_for_reply("due tomorrow")
    assert page.get_texts(".user") == ["Where is order 18?", "What did I ask?"]


def test_stop_during_a_call_reports_an_unknown_outcome(open_app, page, tmp_path, monkeypatch):
    api = open_app(Call("send_email", EMAIL), "Check the outbox.")
    monkeypatch.setattr("help_desk.SIMULATED_LATENCY_SECONDS", 600)
    page.send_message("Write to Ada.")
    page.click_button("Approve")
    page.wait_until(lambda: read_outbox(tmp_path))
    page.click_button("Stop")
    page.wait_for_reply("Outcome unknown")
    page.driver.refresh()
    page.wait_for_reply("You stopped this reply.")
    assert page.get_texts(".tool-call .badge") == ["Outcome unknown"] and len(api.requests) == 1
    page.send_message("Was it sent?")
    page.wait_for_reply("Check the outbox.")
    assert read_outbox(tmp_path) == [EMAIL]


def test_rate_limit_wait_is_shown_and_escape_stops_it(open_app, page):
    open_app(HttpError(429, headers={"retry-after": "60"}))
    page.send_message("Hello.")
    page.wait_for("[role=status]", "Waiting for the rate limit")
    page.wait_for("textarea").send_keys(Keys.ESCAPE)
    page.wait_for_reply("You stopped this reply.")
    assert page.get_texts("[role=status]") == []


def test_keyboard_denies_a_call_and_a_new_message_supersedes_one_on_a_phone(open_app, page, tmp_path):
    metrics = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    call = Call("send_email", EMAIL | {"body": "x" * 300})
    open_app(call, call, "Understood.")
    page.send_message("Write to Ada.")
    page.wait_for_reply("Needs approval")
    keys = ActionChains(page.driver).key_down(Keys.SHIFT).send_keys(Keys.TAB * 2).key_up(Keys.SHIFT)
    keys.send_keys(Keys.ENTER).perform()
    page.wait_until(lambda: page.get_texts("[aria-busy=false] .tool-call .badge") == ["Denied", "Needs approval"])
    ActionChains(page.driver).send_keys("Never mind.", Keys.ENTER).perform()
    page.wait_for_reply("Understood.")
    page.driver.refresh()
    page.wait_for_reply("Understood.")
    assert page.get_texts(".tool-call :is(.badge, button)") == ["Denied", "Not run"] and read_outbox(tmp_path) == []
    assert page.wait_for(".message-log").get_property("scrollWidth") <= 360
    assert not page.wait_for("nav").is_displayed()
    page.wait_for("main .menu-button").click()
    assert page.wait_for("nav a", "Write to Ada.").is_displayed()


def test_model_text_is_not_rendered_as_html_and_a_failure_is_a_sentence(open_app, page):
    html = "<img src=x><script>document.title = 'changed'</script><b>bold</b>"
    markdown = "![chart](/chart.png) [link](javascript:void(0))"
    email = EMAIL | {"to": "ada\u202e@example.com", "body": html}
    open_app([html, markdown, Call("send_email", email)], HttpError(401, "internal detail"))
    page.send_message(html)
    page.wait_for_reply("Needs approval")
    assert page.get_texts(".user, .markdown") == [html, f"{html}[Image: chart] link"]
    assert page.get_texts("dd") == ["ada\\u{202e}@example.com", "Order 17", html]
    assert page.get_texts("#root :is(img, script, b), main a[href]") == []
    assert page.driver.get_log("browser") == []
    page.click_button("Deny")
    error_text = page.wait_for("[aria-busy=false] .notice[data-tone=danger]").text
    assert error_text.endswith(".") and "internal detail" not in error_text and "{" not in error_text


def test_server_rejects_other_host_names_and_sets_a_content_security_policy(open_app, page):
    open_app()
    with httpx2.Client(base_url=page.driver.current_url.partition("#")[0], trust_env=False) as client:
        assert client.get("/api/overview", headers={"host": "other.example"}).status_code == 400
        assert "default-src 'self'" in client.get("/").headers["content-security-policy"]


def test_build_without_node_names_the_requirement(example, tmp_path, monkeypatch):
    monkeypatch.setattr("page_build.PAGE_DIRECTORY", tmp_path / "dist")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"requires Node\.js 26"):
        example.build_page()
