"""Journals that earlier releases wrote open and resume with exactly the same history.

Each fixture was written by the release of its format version, and must never be regenerated with newer code. The JSON
file beside a database holds what that release reports for each run. A run id that ends in `/before-request` or
`/during-request` is a copy of a run, truncated just before or after its last request record.
"""

import json
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest
from pydantic import BaseModel
from support import ROOT, make_agent

from callstream import Approve, Deny, ModelError, ToolError, tool
from callstream._state.codec import RECORD_TYPES
from callstream.journal import SQLiteJournal
from callstream.testing import Call, by_turn

pytestmark = pytest.mark.anyio

FIXTURES = ROOT / "tests" / "fixtures"
FIXTURE_NAMES = {1: "journal-v1-complete", 2: "journal-v2"}
EXPECTED_RUNS = {key: json.loads((FIXTURES / f"{name}.json").read_text()) for key, name in FIXTURE_NAMES.items()}
# The API rejects a request with duplicate call ids, so version 1 has no successful resume to compare with.
REUSED_ID_RUNS = ["reused-id", "reused-id/before-request"]
VERSION_1_RECORD_TYPES = {
    "RunStarted",
    "SendRequest",
    "CallSeen",
    "ReplyReceived",
    "RequestFailed",
    "RunCall",
    "CallWithdrawn",
    "CallFinished",
    "Decided",
    "Steered",
    "ChildSpent",
    "Resumed",
}


class Count(BaseModel):
    count: int


@pytest.fixture
def anyio_backend():
    return "asyncio"


def open_fixture_copy(name, directory):
    return SQLiteJournal(shutil.copy(FIXTURES / name, directory))


def make_tools(executed):
    """The tools that the stored runs use. Each handler appends `[name, argument]` to `executed`."""

    def make_tool(name, **options):
        async def handle_call(value: int = 0) -> str:
            executed.append([name, value])
            if name == "fail":
                raise ToolError("Disk full.")
            return f"{name} returned {value}."

        return tool(handle_call, name=name, description=name, **options)

    child, _ = make_agent(
        by_turn([Call("write", id="toolu_w"), Call("pay", id="toolu_p")], "Helped."),
        tools=[make_tool("write"), make_tool("pay", approval=True)],
    )
    return [
        child.as_tool("helper", "Helps."),
        make_tool("ask", external=True),
        make_tool("submit", ends_run=True),
        make_tool("read", read_only=True),
        make_tool("write"),
        make_tool("fail"),
        make_tool("pay", approval=True),
        make_tool("append", lock="file", approval=lambda value: value == 1),
        make_tool("build", background=True),
        make_tool("delegate"),
    ]


async def resume_run(journal, run_id, decisions):
    """Return the result of resuming a run, the scripted API that answered it, and the calls that were executed."""
    executed, is_typed = [], run_id.startswith("typed")
    agent, api = make_agent(
        lambda request: '{"count": 1}' if is_typed else "Resumed.",
        tools=make_tools(executed),
        output=Count if is_typed else None,
        journal=journal,
        params={"cache_control": None},  # Cache breakpoints are part of the request, not of the history.
    )
    decisions = {call_id: Approve() if reason is None else Deny(reason) for call_id, reason in decisions.items()}
    return await agent.resume(run_id, decisions=decisions), api, executed


@pytest.mark.parametrize(
    ("version", "type_names"), [(1, VERSION_1_RECORD_TYPES), (2, [name for name, _ in RECORD_TYPES.values()])]
)
def test_fixture_has_every_record_type(version, type_names, tmp_path):
    with closing(sqlite3.connect(shutil.copy(FIXTURES / f"{FIXTURE_NAMES[version]}.db", tmp_path))) as connection:
        records = [json.loads(text) for (text,) in connection.execute("SELECT json FROM records")]
    records += [
        json.loads(line) for record in records if record["type"] == "child" for line in record["data"]["entries"]
    ]
    assert {(record["version"], record["type"]) for record in records} == {(version, name) for name in type_names}


@pytest.mark.parametrize("version", FIXTURE_NAMES)
async def test_fixture_lists_every_run_with_its_status(version, tmp_path):
    runs = await open_fixture_copy(f"{FIXTURE_NAMES[version]}.db", tmp_path).runs()
    expected = [(run_id, run["status"]) for run_id, run in EXPECTED_RUNS[version].items()]
    assert [(run.run_id, run.status) for run in runs] == expected


@pytest.mark.parametrize(
    ("version", "run_id"),
    [(version, run_id) for version, runs in EXPECTED_RUNS.items() for run_id in runs if run_id not in REUSED_ID_RUNS],
)
async def test_run_opens_and_resumes_with_the_same_history(version, run_id, tmp_path):
    journal, expected = open_fixture_copy(f"{FIXTURE_NAMES[version]}.db", tmp_path), EXPECTED_RUNS[version][run_id]
    assert await journal.transcript(run_id) == expected["transcript"]
    assert [[call.id, call.name, call.input] for call in await journal.pending(run_id)] == expected["pending"]

    result, api, executed = await resume_run(journal, run_id, expected["decisions"])
    assert (api.requests[0]["messages"] if api.requests else None) == expected["first_request"]
    assert sorted(executed) == expected["executed"]
    assert {name: getattr(result.usage, name) for name in expected["usage"]} == expected["usage"]
    assert await journal.transcript(run_id) == result.messages


@pytest.mark.parametrize("run_id", REUSED_ID_RUNS)
async def test_version_1_call_with_a_reused_id_is_never_executed(run_id, tmp_path):
    journal, expected = open_fixture_copy("journal-v1-complete.db", tmp_path), EXPECTED_RUNS[1][run_id]["transcript"]
    assert (await journal.transcript(run_id), await journal.pending(run_id)) == (expected, [])

    executed = []
    agent, api = make_agent(lambda request: "Resumed.", tools=make_tools(executed), journal=journal)
    with suppress(ModelError):
        await agent.resume(run_id)
    assert api.requests and executed == []
    assert (await journal.transcript(run_id))[: len(expected)] == expected


async def test_basic_fixture_opens_and_resumes_with_the_same_history(tmp_path):
    journal, recipients = open_fixture_copy("journal-v1.db", tmp_path), []
    transcripts = json.loads((FIXTURES / "journal-v1.json").read_text())
    assert {run.status: await journal.transcript(run.run_id) for run in await journal.runs()} == transcripts

    async def send(to: str) -> str:
        recipients.append(to)
        return "Sent."

    tools = [tool(send, approval=True), tool(send, name="hang")]
    agent, _ = make_agent(lambda request: "Resumed.", tools=tools, journal=journal)
    finished = await agent.resume("finished")
    assert (finished.text, finished.usage.requests, finished.messages) == ("Nearly.Done.", 8, transcripts["finished"])

    for run_id in ("failed", "interrupted"):
        result = await agent.resume(run_id)
        assert (result.text, result.messages[:-1]) == ("Resumed.", transcripts[run_id])
    result = await agent.resume("paused", decisions={"toolu_send": Approve()})
    assert (result.text, result.messages[:-2], recipients) == ("Resumed.", transcripts["paused"][:-1], ["ada"])
