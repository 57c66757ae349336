"""The stored form of records."""

import json
import zlib
from typing import get_args

import pytest
from support import make_agent

from callstream import Approve, Deny, tool
from callstream._state import codec, records, texts
from callstream._state.log import replay_log
from callstream.journal import JournalError, MemoryJournal
from callstream.testing import Call, Reply

pytestmark = pytest.mark.anyio


async def store_lines(lines):
    journal = MemoryJournal()
    await journal.claim("run")
    await journal.append("run", lines, "paused")
    await journal.release("run")
    return journal


def sign_entry(stored):
    body = json.dumps({key: value for key, value in stored.items() if key != "crc32"})[:-1]
    return f'{body},"crc32":"{zlib.crc32(body.encode()):08x}"}}'


@pytest.fixture
async def paused():
    paid = []
    pay = tool(lambda cents: paid.append(cents), name="pay", approval=True)
    agent, _ = make_agent(Call("pay", {"cents": 100}, id="toolu_1"), "Done.", tools=[pay], journal=MemoryJournal())
    await agent.run("Go.", run_id="run")
    return agent, await agent.journal.read("run"), paid


async def test_no_flipped_bit_goes_unnoticed(paused):
    _, lines, _ = paused
    line = lines[-1].encode()
    for index in range(len(line)):
        for bit in range(7):
            damaged = line[:index] + bytes([line[index] ^ 1 << bit]) + line[index + 1 :]
            with pytest.raises(JournalError):
                codec.decode_entry(damaged.decode())


async def test_a_damaged_record_is_named_and_nothing_runs(paused):
    agent, lines, paid = paused
    journal = await store_lines([*lines[:-1], lines[-1].replace('"cents":100', '"cents":900')])
    with pytest.raises(JournalError, match=r"record 2 of run 'run'.*checksum"):
        await agent.with_options(journal=journal).resume("run", decisions={"toolu_1": Approve()})
    assert paid == []


@pytest.mark.parametrize("path", [(), ("data",), ("data", "calls", 0), ("data", "usage")])
async def test_an_unknown_field_is_rejected(paused, path):
    _, lines, _ = paused
    stored = holder = json.loads(lines[-1])
    assert await (await store_lines([*lines[:-1], sign_entry(stored)])).pending("run")
    for key in path:
        holder = holder[key]
    holder["from_a_later_release"] = 1
    with pytest.raises(JournalError, match="does not know"):
        await (await store_lines([*lines[:-1], sign_entry(stored)])).pending("run")


async def test_a_reply_is_stored_with_its_id_model_and_raw_usage(paused):
    data = json.loads(paused[1][-1])["data"]
    assert data["message_id"].startswith("msg_") and data["model"] == paused[0].model
    assert data["raw_usage"]["output_tokens"] > 0


async def test_rewording_every_template_changes_no_stored_history(monkeypatch):
    def fail() -> None:
        raise ValueError

    pay = tool(lambda: "Paid.", name="pay", approval=True)
    script = Reply("Half", stop="max_tokens"), Call("pay", id="toolu_1"), *[Call("fail")] * 3, "Done."
    agent, api = make_agent(*script, tools=[pay, fail], journal=MemoryJournal())
    result = await agent.resume(await agent.run("Go.", run_id="run"), decisions={"toolu_1": Deny("No.")})
    assert all(text in json.dumps(api.requests[-1]) for text in ("truncated", "denied", "Repeating"))
    for name in list(texts.TEMPLATES):
        monkeypatch.setitem(texts.TEMPLATES, name, "Reworded.")
    assert await agent.journal.transcript("run") == result.messages


def test_every_record_type_has_a_stored_name():
    assert codec.RECORD_TYPES.keys() == set(get_args(records.Record))


@pytest.mark.parametrize(("retries", "attempts", "status"), [(4, 3, "failed"), (10, 3, "running"), (2, 2, "failed")])
def test_version_1_counts_the_attempts_of_the_sdk(retries, attempts, status):
    stored = {
        "RunStarted": {"history": [], "prompt": "Go.", "limits": {"retries": retries}},
        "SendRequest": {},
        "RequestFailed": {"reason": "api_error", "message": "Down.", "retryable": True, "attempts": attempts},
    }
    lines = [json.dumps({"version": 1, "type": name, "data": data}) for name, data in stored.items()]
    assert replay_log("run", lines).state.status == status
