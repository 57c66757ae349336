import io
import re
import runpy
import subprocess
import sys

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console
from support import ROOT, get_result_contents, make_agent

from callstream import Approve, Context, Deny, Limits, ModelError, ToolError, ToolResult, console, tool
from callstream.testing import Call, Fault, HttpError, Pause, Reply, Thinking

get_screen_lines = runpy.run_path(str(ROOT / "tools" / "console_picture.py"))["get_screen_lines"]

UNSAFE_TEXT = "[red]x[/] \x1b[2J\x9b1m\u202e\r\x07"
ESCAPED_TEXT = r"[red]x[/] \x1b[2J\x9b1m\u202e\r\x07"
RICH_CODES = re.compile(r"\r?\x1b\[2K|\r?\x1b\[1A|\x1b\[\?25[hl]\r?")


class Screen(io.StringIO):
    """A terminal without colours, or a pipe."""

    def __init__(self, terminal=True, width=100, height=24):
        super().__init__()
        size = {"width": width, "height": height}
        self.console = Console(file=self, force_terminal=terminal, color_system=None, _environ={}, **size)
        self._write_event = None

    def write(self, text):
        if self._write_event:
            self._write_event.set()
        return super().write(text)

    @property
    def lines(self):
        return [line.rstrip() for line in get_screen_lines(self.getvalue() + "\n")]

    def count_matches(self, pattern):
        return sum(bool(re.search(pattern, line)) for line in self.lines)

    async def wait_until(self, pattern):
        with anyio.fail_after(20):
            while not self.count_matches(pattern):
                self._write_event = anyio.Event()
                await self._write_event.wait()

    def pause_until(self, pattern):
        return Pause(lambda: self.wait_until(pattern))

    async def show(self, agent):
        return await console.show(agent.stream("Go."), console=self.console)

    @property
    def is_restored(self):
        return re.findall(r"\x1b\[\?25([hl])", self.getvalue()) == ["l", "h"]


@tool(read_only=True)
async def look(at: str = "") -> str:
    return "seen"


@pytest.mark.anyio
async def test_text_arguments_and_progress_show_before_they_end():
    screen = Screen()

    async def work(ctx: Context, path: str) -> str:
        ctx.progress("copying", done=2, total=5)
        await screen.wait_until(r'^running work path="a.txt"  2/5 copying +\d.\ds$')
        return "copied"

    first = ["Half a line", screen.pause_until("^  Half a line$"), Call("work", {"path": "a.txt"})]
    broken = [Call("work", '{"n": [1, "x"], "path": "grow', closed=False)]
    broken += [screen.pause_until(r'^writing work n=\[1,"x"\] path=grow$'), Fault("drop")]
    agent, _ = make_agent(broken, [*first, screen.pause_until("^waiting work")], "All done.", tools=[work])
    assert (await screen.show(agent)).text == "All done."
    assert [line[:7] for line in screen.lines[:6]] == ["dropped", "Reply d", "Waiting", "  Half ", "done   ", "  All d"]
    assert (
        screen.count_matches("^done .*  copied")
        == screen.count_matches(r"^Finished after .*: 3 requests, 1 call, \d+ tokens in")
        == 1
    )
    assert screen.is_restored


@pytest.mark.anyio
async def test_finished_speculative_call_is_dropped_with_its_reply():
    screen = Screen()
    speculative_reply = [Call("look", {"at": "a"}), "And", screen.pause_until("^done    look"), Fault("drop")]
    await screen.show(make_agent(speculative_reply, "Sorry.", tools=[look])[0])
    assert (screen.count_matches("^done"), screen.count_matches('^dropped look at="a"')) == (0, 1)
    assert screen.count_matches(r"^Reply discarded \(connection_error\); asking again.$")
    model, call = ({m.start() for m in re.finditer("┅", x)} for x in screen.lines if x.startswith(("model", "look")))
    assert call and call < model  # On the timeline, the call lies inside the discarded stream.


@pytest.mark.anyio
async def test_child_agent_shows_in_its_row():
    screen = Screen()
    first = [Call("look"), {"type": "text", "text": ""}, screen.pause_until(r"^running helper .*  > look")]
    child, _ = make_agent(
        first, ["Found \x1bit", screen.pause_until(r"^running helper .*> Found \\x1bit")], tools=[look]
    )
    helper = child.as_tool(name="helper", description="Helps.")
    (parameter,) = helper.definition()["input_schema"]["required"]
    await screen.show(make_agent(Call("helper", {parameter: "Find it."}), "Ok.", tools=[helper])[0])
    assert screen.count_matches("^done") == screen.count_matches(r"^done    helper .*  Found \\x1bit") == 1


@pytest.mark.anyio
@pytest.mark.parametrize("size", [1, 100])
async def test_windows_line_ends_and_new_emoji_are_ordinary_text(size):
    screen = Screen(terminal=False)
    await screen.show(make_agent("a\r\nb \U0001fa77", api={"fragment_chars": size})[0])
    assert screen.lines[:2] == ["  a", "  b \U0001fa77"]


@pytest.mark.anyio
async def test_piped_output_is_plain_lines():
    screen, search = Screen(terminal=False), {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    reply = [Thinking("Hm."), "One.\n\ndone    forged", search | {"input": {"q": "x"}}, found, Call("look")]
    await screen.show(make_agent(reply, "word " * 50, tools=[look])[0])
    assert screen.getvalue().isascii() and "\x1b" not in screen.getvalue()
    assert [re.sub(r" \d\.\ds$", "", line) for line in screen.lines[:8]] == [
        "  Hm.",
        "  One.",
        "",
        "  done    forged",
        'server  web_search q="x"',
        "running look",
        "done    look  seen",
        "  " + " ".join(["word"] * 50),
    ]


@pytest.mark.anyio
@pytest.mark.parametrize("terminal", [True, False])
async def test_control_characters_from_the_model_or_a_tool_are_escaped(terminal):
    screen = Screen(terminal, width=300)

    async def fail(ctx: Context, **anything: str):
        ctx.progress(UNSAFE_TEXT)
        if terminal:
            await screen.wait_until("^running .*  " + re.escape(ESCAPED_TEXT))
        raise ToolError(UNSAFE_TEXT)

    calls = [Call("fail", {UNSAFE_TEXT: UNSAFE_TEXT}), Call(UNSAFE_TEXT, {"a": UNSAFE_TEXT})]
    agent, _ = make_agent(
        [Call("fail", {UNSAFE_TEXT: [UNSAFE_TEXT]}, id=UNSAFE_TEXT), Fault("error", error="overloaded_error")],
        [Thinking(UNSAFE_TEXT), UNSAFE_TEXT, *calls],
        [Fault("error", error=UNSAFE_TEXT)],
        tools=[fail],
        api={"fragment_chars": 1},
    )
    with pytest.raises(ModelError):
        await screen.show(agent)
    assert RICH_CODES.sub("", screen.getvalue()).replace("\n", "").isprintable()
    assert screen.lines.count("  " + ESCAPED_TEXT.replace(r"\r", "")) == 2  # Prose loses its carriage returns.
    assert (
        screen.count_matches(f"^failed  {re.escape(ESCAPED_TEXT)}")
        == screen.count_matches(f"^failed  fail .*  {re.escape(ESCAPED_TEXT)}")
        == 1
    )


@given(st.text("ab 語\n\u0301", min_size=1), st.integers(1, 9), st.integers(6, 30))
def test_wrapped_text_loses_nothing_and_fits(text, fragment_chars, width):
    screen = Screen(width=width)
    anyio.run(screen.show, make_agent(f"{text}.", api={"fragment_chars": fragment_chars})[0])
    lines = get_screen_lines(screen.getvalue())[:-2]
    assert "".join(line[2:] for line in lines) == f"{text}.".replace("\n", "")
    assert max(map(cell_len, lines)) <= width


@pytest.mark.anyio
async def test_hundred_calls_and_long_text_stay_inside_the_screen():
    screen = Screen(width=60, height=12)
    calls = [Call("hold", {"text": "語" * 300}) for _ in range(100)]
    reply = ["x" * 20_000, screen.pause_until("xxx"), *calls, screen.pause_until(r"^\+92 more$")]
    agent, _ = make_agent(reply, "Ok.", tools=[tool(lambda text: text, name="hold")], api={"fragment_chars": 100})
    await screen.show(agent)
    assert screen.count_matches("^done    hold") == 100 and screen.count_matches(r"^hold \(100\) ") == 1
    cursor_up = "\x1b[1A\x1b[2K"
    assert cursor_up * 8 in screen.getvalue() and cursor_up * 11 not in screen.getvalue()
    assert max(map(cell_len, RICH_CODES.sub("\n", screen.getvalue()).split("\n")[:-2])) <= 60


@pytest.mark.anyio
async def test_output_size_is_independent_of_argument_size():
    screen = Screen()
    call = Call("look", '{"at": "' + "y" * 300_000 + "the end", closed=False)
    reply = [call, screen.pause_until("^writing look at=y+the end$"), Fault("drop")]
    await screen.show(make_agent(reply, "Ok.", tools=[look], api={"fragment_chars": 50})[0])
    assert screen.count_matches("^dropped look") and len(screen.getvalue()) < 30_000


@pytest.mark.anyio
async def test_error_is_raised_as_itself_and_the_terminal_restored():
    screen = Screen()
    with pytest.raises(ModelError):
        await screen.show(make_agent(HttpError(401))[0])
    assert screen.is_restored and screen.count_matches("^ModelError after")


@pytest.mark.anyio
async def test_cancelling_restores_the_terminal():
    screen = Screen()
    agent, _ = make_agent(Call("hang"), tools=[tool(anyio.sleep_forever, name="hang")])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(screen.show, agent)
        await screen.wait_until("^running hang")
        tasks.cancel_scope.cancel()
    assert (
        screen.is_restored
        and screen.count_matches("^stopped hang  outcome unknown")
        and screen.count_matches("^Stopped after")
    )
    assert not screen.count_matches("^running")


@pytest.mark.anyio
async def test_delay_shows_its_reason_and_a_countdown():
    screen = Screen()
    agent, _ = make_agent(HttpError(429, headers={"retry-after": "30"}), "Ok.")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(screen.show, agent)
        await screen.wait_until(r"^Next request in \d\d\.\ds$")
        tasks.cancel_scope.cancel()
    assert screen.count_matches(r"^Waiting about \d\d\.\ds \(rate limit\)\.$") >= 1
    assert screen.lines[0] == "Request failed (rate_limit_error); asking again."
    assert not screen.count_matches("^Next request")


@pytest.mark.anyio
async def test_compaction_shows_the_token_counts():
    screen = Screen(terminal=False)
    first_reply = Reply(Call("look"), usage={"input_tokens": 50_000})
    agent, _ = make_agent(first_reply, "Summary.", "Ok.", tools=[look], limits=Limits(context_tokens=20_000))
    await screen.show(agent)
    assert screen.count_matches(r"^Context compacted from 50,\d+ to about [\d,]+ tokens\.$") == 1


def test_output_that_is_not_unicode_gets_question_marks():
    file = io.TextIOWrapper(io.BytesIO(), "ascii")
    agent, _ = make_agent(Call("look", {"at": "é" * 99}), "Tromsø", tools=[look])
    anyio.run(lambda: console.show(agent.stream("Go."), console=Console(file=file)))
    assert b"  Troms?\n" in file.buffer.getvalue()


# Approvals


@tool(approval=True)
def send(text: str) -> str:
    return "sent"


@pytest.mark.parametrize(
    ("stdin_text", "expected"),
    [
        ("y\n", Approve()),
        (" YES \n", Approve()),
        ("\n", Deny("The user said no.")),
        ("n\n", Deny("The user said no.")),
        ("yesterday's list is wrong\n", Deny("yesterday's list is wrong")),
        ("", Deny("Nobody was there to approve it.")),
    ],
)
def test_only_yes_approves_and_only_one_call(stdin_text, expected, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(stdin_text))
    screen = Screen()
    agent, api = make_agent(
        [Call("send", {"text": "1"}, id="a"), Call("send", {"text": "2"}, id="b")], "Ok.", tools=[send]
    )
    paused = anyio.run(screen.show, agent)
    assert screen.count_matches("^paused  send .*needs approval") == 2 and screen.count_matches("^Paused after")
    decisions = console.ask(paused, console=screen.console)
    assert decisions == {"a": expected, "b": Deny("Nobody was there to approve it.")}
    anyio.run(lambda: console.show(agent.resume_stream(paused, decisions=decisions), console=screen.console))
    assert (
        get_result_contents(api.requests[-1]).count("sent")
        == screen.count_matches("^done    send")
        == (expected == Approve())
    )


@pytest.mark.anyio
async def test_approved_background_call_stays_visible_after_the_next_reply():
    screen = Screen()

    @tool(approval=True, background=True)
    async def deploy() -> str:
        await screen.wait_until("^  Second.")
        return "deployed"

    agent, _ = make_agent(Call("deploy", id="a"), [Call("look")], "Second.", "Ok.", tools=[deploy, look])
    paused = await agent.run("Go.")
    await console.show(agent.resume_stream(paused, decisions={"a": Approve()}), console=screen.console)
    assert (screen.count_matches("^dropped"), screen.count_matches("^done    deploy  deployed")) == (0, 1)


def test_whole_input_is_shown_as_escaped_text(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    screen = Screen(width=60)
    text = "long " * 2000 + "[red]\x1b\x9b\u202e\u200b\ufe0f\U000e0041\n" + r"\x9b end"
    console.ask(make_agent(Call("send", {"text": text}), tools=[send])[0].run_sync("Go."), console=screen.console)
    _, title, *body, question, _ = screen.getvalue().split("\n")
    assert title == "Approval 1 of 1: send" and question.startswith("Run it?")
    assert all(line.startswith("  | ") and len(line) <= 60 for line in body)
    escaped_text = r"[red]\u001b\x9b\u202e\u200b\ufe0f\U000e0041\n\\x9b end"
    assert "".join(line[4:] for line in body) == '{  "text": "' + "long " * 2000 + escaped_text + '"}'


def ask_with_input(paused, stdin_text, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(stdin_text))
    screen = Screen(terminal=False)
    return console.ask(paused, console=screen.console), screen


@tool(approval=True)
def transfer(account: str, cents: int, dry_run: bool = False) -> str:
    return f"{account} {cents} {dry_run}"


def test_edit_changes_only_the_given_arguments_and_shows_defaults(monkeypatch):
    agent, api = make_agent(Call("transfer", {"account": "A", "cents": 900}, id="a"), "Ok.", tools=[transfer])
    paused = agent.run_sync("Go.")
    decisions, screen = ask_with_input(paused, 'e\n{cents\n[5]\n{"cents": 5}\ny\n', monkeypatch)
    assert decisions == {"a": Approve(input={"account": "A", "cents": 5})}
    patterns = ["Invalid JSON", "Expected a JSON object", '"cents": 900', '"cents": 5', '"dry_run": false']
    assert [screen.count_matches(pattern) for pattern in patterns] == [1, 1, 1, 1, 2]
    agent.resume_sync(paused, decisions=decisions)
    assert "A 5 False" in str(get_result_contents(api.requests[-1]))


@pytest.mark.parametrize("stdin_text", ["e\n", 'e\n{"cents": 5}\n', 'e\n{"cents": 5}\n\n'])
def test_unconfirmed_edit_denies(stdin_text, monkeypatch):
    agent, _ = make_agent(Call("transfer", {"account": "A", "cents": 900}, id="a"), tools=[transfer])
    assert type(ask_with_input(agent.run_sync("Go."), stdin_text, monkeypatch)[0]["a"]) is Deny


@pytest.mark.parametrize(
    ("stdin_text", "expected"),
    [
        ("no\n", ToolResult("no")),
        ("/error The printer is offline.\n", ToolResult("The printer is offline.", is_error=True)),
        ("\n", Deny("The user said no.")),
    ],
)
def test_external_call_takes_the_typed_line_as_its_result(stdin_text, expected, monkeypatch):
    @tool(external=True)
    def ask_user(question: str) -> str: ...

    agent, _ = make_agent(Call("ask_user", {"question": UNSAFE_TEXT}, id="a"), "Ok.", tools=[ask_user])
    run_screen = Screen(width=200)
    paused = anyio.run(run_screen.show, agent)
    decisions, screen = ask_with_input(paused, stdin_text, monkeypatch)
    assert decisions == {"a": expected} and run_screen.count_matches("^paused .*needs a result") == 1
    assert screen.count_matches("^External call 1 of 1: ask_user$") == 1
    assert screen.getvalue().replace("\n", "").isprintable()
    assert agent.resume_sync(paused, decisions=decisions).text == "Ok."


# Examples


def run_example(name):
    command = [sys.executable, ROOT / "examples" / name]
    return subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout


def test_file_example_shows_the_file_before_it_is_saved():
    assert re.search(
        r"--- primes.py\ndef primes.*return found\n--- shown in \d\d fr", run_example("live_file.py"), re.S
    )


def test_prefetch_starts_once_and_before_the_call():
    output = run_example("prefetch.py")
    assert re.findall("fetching .*|the call starts", output) == ["fetching 'tea/brewing'", "the call starts"]
