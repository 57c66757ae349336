"""Conformance tests for the `Journal` protocol, which the tests of any store can inherit."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from .._agent import Agent
from .._errors import RunBusy, RunExists, RunNotFound
from .._tools.tool import tool
from .._values import Approve
from ..journal._protocol import Journal
from ._api import ScriptedAPI
from ._script import Call

type JournalFactory = Callable[[], Journal]


class JournalSuite:
    """Subclass this in a pytest module as `Test...`, mark it `anyio`, and give it a fixture named `open_journal`:
    a function that returns another handle on one store each time, as a new process would. The store starts empty.

    It cannot check that a write survives a power cut, or that a killed process releases its runs.
    """

    async def test_an_unknown_run_has_no_records(self, open_journal: JournalFactory) -> None:
        journal = open_journal()
        assert await journal.read("a") == await journal.claim("a") == []
        await journal.release("a")
        assert await journal.runs() == []
        await _assert_raises(RunNotFound, journal.delete("a"))

    async def test_records_are_read_unchanged_and_in_order(self, open_journal: JournalFactory) -> None:
        writer, reader = open_journal(), open_journal()
        records = ['{"b": 1,  "a": "é 🙂 \\u0000"}', f'"{"x" * 3_000_000}"', "1", "1", *map(str, range(20))]
        await writer.claim("a")
        for batch in (records[:1], records[1:]):
            await writer.append("a", batch, "running")
        assert await reader.read("a") == records
        await writer.release("a")
        assert await reader.claim("a") == records
        await reader.release("a")

    async def test_runs_with_similar_or_unusual_ids_are_isolated(self, open_journal: JournalFactory) -> None:
        journal, run_ids = open_journal(), ["run", "Run", "run ", "../run", "r%", "'; --", "é", "1", "01", "x" * 500]

        async def write_run(run_id: str) -> None:
            await journal.claim(run_id)
            for _ in range(3):
                await journal.append(run_id, [str(run_ids.index(run_id))], "finished")
            await journal.release(run_id)

        async with anyio.create_task_group() as tasks:
            for run_id in run_ids:
                tasks.start_soon(write_run, run_id)
        assert [await journal.read(run_id) for run_id in run_ids] == [
            [str(number)] * 3 for number in range(len(run_ids))
        ]

    async def test_a_run_has_one_owner(self, open_journal: JournalFactory) -> None:
        journals, owners = [open_journal() for _ in range(4)], list[Journal]()

        async def try_claim(journal: Journal) -> None:
            with suppress(RunBusy):
                await journal.claim("a")
                owners.append(journal)

        async with anyio.create_task_group() as tasks:
            for journal in journals * 2:
                tasks.start_soon(try_claim, journal)
        assert len(owners) == 1
        await owners[0].append("a", ["1"], "paused")
        for journal in journals:
            await _assert_raises(RunBusy, journal.claim("a"))
            await _assert_raises(RunBusy, journal.delete("a"))
        await owners[0].release("a")

    async def test_runs_are_listed_with_their_status(self, open_journal: JournalFactory) -> None:
        journal, other = open_journal(), open_journal()
        for run_id in "ba":
            await journal.claim(run_id)
            await journal.append(run_id, ["1"], "running")
        await journal.append("b", ["2"], "paused")
        assert [(run.run_id, run.status) for run in await other.runs()] == [("b", "paused"), ("a", "running")]
        for run_id in "ba":
            await journal.release(run_id)
        assert [run.status for run in await other.runs()] == ["paused", "interrupted"]

    async def test_deleting_a_run_preserves_other_runs(self, open_journal: JournalFactory) -> None:
        journal = open_journal()
        for run_id in "ab":
            await journal.claim(run_id)
            await journal.append(run_id, [run_id], "finished")
            await journal.release(run_id)
        await open_journal().delete("b")
        assert [run.run_id for run in await journal.runs()] == ["a"]
        assert (await journal.read("a"), await journal.claim("b")) == (["a"], [])
        await journal.release("b")

    async def test_an_agent_pauses_and_resumes(self, open_journal: JournalFactory) -> None:
        tools = [tool(lambda: "Sent.", name="send", approval=True)]
        client = ScriptedAPI(Call("send", id="toolu_1"), "Done.").client()
        first, second = (Agent("scripted", tools=tools, client=client, journal=open_journal()) for _ in range(2))
        await first.run("Go.", run_id="a")
        assert [call.id for call in await open_journal().pending("a")] == ["toolu_1"]
        await _assert_raises(RunExists, second.run("Again.", run_id="a"))
        result = await second.resume("a", decisions={"toolu_1": Approve()})
        assert result.output == "Done." and await open_journal().transcript("a") == result.messages


async def _assert_raises(error_type: type[Exception], operation: Awaitable[object]) -> None:
    with suppress(error_type):
        await operation
        raise AssertionError(f"{error_type.__name__} was not raised")
