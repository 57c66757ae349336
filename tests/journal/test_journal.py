"""How an agent uses a journal."""

import asyncio
import json

import anyio
import pytest
from listing_suite import ListingSuite
from support import MODEL, assert_sendable, get_result_contents, make_agent

from callstream import Agent, Approve, LimitError, Limits, ModelError, RunError, tool
from callstream.journal import MemoryJournal, RunBusy, RunExists, RunNotFound, SQLiteJournal
from callstream.testing import Call, HttpError, JournalSuite, ScriptedAPI, by_turn

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    async def send(to: str = "a") -> str:
        sent.append(to)
        return "Sent."

    return send


class TestMemory(JournalSuite, ListingSuite):
    @pytest.fixture
    def open_journal(self):
        journal = MemoryJournal()
        return lambda: journal


class TestStoreWithoutFilters(JournalSuite):
    @pytest.fixture
    def open_journal(self):
        class UnfilteredJournal(MemoryJournal):
            async def runs(self):
                return await super().runs()

        journal = UnfilteredJournal()
        return lambda: journal


async def test_suite_rejects_a_store_without_ownership():
    class NonExclusiveJournal(MemoryJournal):
        async def claim(self, run_id):
            return await self.read(run_id)

    with pytest.raises(AssertionError):
        await JournalSuite().test_a_run_has_one_owner(NonExclusiveJournal)


async def test_a_finished_run_resumes_to_its_result_and_its_id_cannot_be_reused(path, send, sent):
    agent, api = make_agent(Call("send"), "[1]", tools=[send], output=list[int], journal=SQLiteJournal(path))
    result = await agent.run("Go.", run_id="a")
    assert await agent.resume("a") == result and result.output == [1]
    with pytest.raises(RunExists, match="'a' already exists"):
        await agent.run("Go.", run_id="a")
    with pytest.raises(RunNotFound, match="no run 'b'"):
        async with agent.resume_stream("b"):
            pass
    assert (len(api.requests), sent) == (2, ["a"])
    assert [(run.run_id, run.status) for run in await agent.journal.runs()] == [("a", "finished")]


async def test_a_failed_run_resumes_where_it_failed(path, send, sent):
    api, journal = ScriptedAPI(Call("send"), HttpError(401), Call("send"), "Done."), SQLiteJournal(path)
    agent = Agent(MODEL, tools=[send], client=api.client(), journal=journal, limits=Limits(turns=2))
    with pytest.raises(ModelError) as raised:
        await agent.run("Go.")
    assert (await journal.runs())[0].status == "failed"
    with pytest.raises(LimitError):
        await agent.resume(raised.value.run_id)
    result = await Agent(MODEL, tools=[send], client=api.client(), journal=journal).resume(raised.value.run_id)
    assert result.text == "Done." and len(sent) == 2 and api.requests[1] == api.requests[2]


async def test_a_run_that_failed_output_validation_repeats_the_request(path):
    agent, _ = make_agent("no", "[1]", output=list[int], limits=Limits(retries=0), journal=SQLiteJournal(path))
    with pytest.raises(LimitError):
        await agent.run("Go.", run_id="a")
    assert (await agent.resume("a")).output == [1]


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize("failing_index", range(6))
async def test_a_failed_write_stops_the_run_before_the_next_side_effect(failing_index, is_committed, path, send, sent):
    class FailingJournal(SQLiteJournal):
        append_count, sent_at_failure = 0, None

        async def append(self, *arguments):
            self.append_count += 1
            if self.append_count - 1 != failing_index or is_committed:
                await super().append(*arguments)
            if self.append_count - 1 == failing_index:
                self.sent_at_failure = list(sent)
                raise OSError("No space left on device")

    script = by_turn(Call("send", {"to": "a"}), Call("send", {"to": "b"}), "Done.")
    agent, _ = make_agent(script, tools=[send], journal=FailingJournal(path))
    with pytest.raises(RunError, match=r"journal could not be written.*No space") as raised:
        await agent.run("Go.", run_id="a")
    assert sent == agent.journal.sent_at_failure
    assert json.dumps(raised.value.messages).count("Sent.") == len(sent)
    assert_sendable(raised.value.messages)
    if failing_index or is_committed:
        assert (await agent.resume("a")).text == "Done." and len(sent) == len(set(sent))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_during_an_append_stores_results_and_releases_the_run(path, send, sent):
    class CancellingJournal(SQLiteJournal):
        async def append(self, run_id, records, status):
            if any('"call_finished"' in record for record in records):
                task.cancel()
                await asyncio.sleep(0)
            await super().append(run_id, records, status)

    agent, api = make_agent(Call("send"), "Done.", tools=[send], journal=CancellingJournal(path))
    task = asyncio.create_task(agent.run("Go.", run_id="a"))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await agent.journal.runs())[0].status == "interrupted"
    await agent.resume("a")
    assert get_result_contents(api.requests[-1]) == ["Sent."] and sent == ["a"]


async def test_a_live_run_cannot_be_resumed_or_started_again(path):
    async def claim_again() -> str:
        other = Agent(MODEL, client=api.client(), journal=SQLiteJournal(path))
        for attempt in (other.resume("a"), other.run("Go.", run_id="a")):
            with pytest.raises(RunBusy, match="in progress elsewhere"):
                await attempt
        return "Rejected."

    agent, api = make_agent(Call("claim_again"), "Done.", tools=[claim_again], journal=SQLiteJournal(path))
    await agent.run("Go.", run_id="a")
    assert get_result_contents(api.requests[1]) == ["Rejected."]


async def test_a_call_whose_start_was_recorded_but_never_executed_runs_on_resume(path, send, sent):
    agent, _ = make_agent(
        Call("send", id="toolu_1"), "Done.", tools=[tool(send, approval=True)], journal=SQLiteJournal(path)
    )
    await agent.run("Go.", run_id="a")
    async with agent.resume_stream("a", decisions={"toolu_1": Approve()}) as run:
        pass
    assert sent == [] and run.messages == await agent.journal.transcript("a") and "Not run" in str(run.messages)
    assert (await agent.resume("a")).text == "Done." and sent == ["a"]


async def test_a_stored_output_that_fails_validation_raises_run_error(path):
    await make_agent("Text.", journal=SQLiteJournal(path))[0].run("Go.", run_id="a")
    with pytest.raises(RunError, match="fails validation") as raised:
        await make_agent(output=list[int], journal=SQLiteJournal(path))[0].resume("a")
    assert len(raised.value.messages) == 2


def test_storage_grows_linearly(path, send):
    sizes = []
    for turns in (8, 80):
        agent, _ = make_agent(*[Call("send")] * turns, "Done.", tools=[send], journal=SQLiteJournal(path))
        records = anyio.run(agent.journal.read, agent.run_sync("Go.").run_id)
        sizes.append(len("".join(records)))
    assert sizes[1] < 10.5 * sizes[0]
