"""Tests of `runs()` filters and paging, which every built-in store inherits beside `JournalSuite`."""

import pytest

from callstream.journal import RunNotFound


async def store_runs(journal, run_ids, status="finished"):
    for run_id in run_ids:
        await journal.claim(run_id)
        await journal.append(run_id, ["1"], status)
        await journal.release(run_id)


async def list_run_ids(journal, **filters):
    return [run.run_id for run in await journal.runs(**filters)]


class ListingSuite:
    async def test_status_filter_applies_before_limit(self, open_journal):
        journal = open_journal()
        await journal.claim("live")
        await journal.append("live", ["1"], "running")
        await store_runs(journal, ["done"])
        await store_runs(journal, ["crashed1", "crashed2"], "running")
        assert await list_run_ids(journal, status="interrupted", limit=1) == ["crashed1"]
        assert await list_run_ids(journal, status="interrupted", after="crashed1") == ["crashed2"]
        assert await list_run_ids(journal, status="running") == ["live"]
        assert await list_run_ids(journal, status="finished", limit=1) == ["done"]
        assert await list_run_ids(journal, status="paused") == []
        await journal.release("live")

    async def test_prefix_is_literal_and_case_sensitive(self, open_journal):
        journal, long_id = open_journal(), "x" * 300
        run_ids = ["ab", "a_b", "a%b", "A_", "a\\", "a*", "a\0b", "a\U0010ffffz", "é", long_id + "1", long_id + "2"]
        await store_runs(journal, run_ids)
        for prefix in ["", "a", "a_", "a%", "%", "A", "a\\", "a*", "a\0", "a\U0010ffff", "e", long_id + "2"]:
            expected = [run_id for run_id in run_ids if run_id.startswith(prefix)]
            assert await list_run_ids(journal, prefix=prefix) == expected

    async def test_pages_follow_creation_order(self, open_journal):
        journal = open_journal()
        await store_runs(journal, "ecadb")
        await store_runs(journal, "e")
        pages = [await list_run_ids(journal, limit=2, after=after) for after in (None, "c", "d", "b")]
        assert pages == [["e", "c"], ["a", "d"], ["b"], []]

    async def test_a_deleted_run_is_valid_as_after(self, open_journal):
        journal = open_journal()
        await store_runs(journal, "abcd")
        for run_id in "bd":
            await journal.delete(run_id)
        await store_runs(journal, "e")
        assert await list_run_ids(open_journal(), after="b") == ["c", "e"]
        assert await list_run_ids(open_journal(), after="d") == ["e"]
        with pytest.raises(RunNotFound):
            await journal.delete("b")
        await store_runs(journal, "b")
        assert await list_run_ids(journal) == ["a", "c", "e", "b"]
        assert await list_run_ids(journal, after="b") == []

    async def test_invalid_filters_are_rejected(self, open_journal):
        journal = open_journal()
        with pytest.raises(RunNotFound, match="unknown"):
            await journal.runs(after="unknown")
        for name, value in [("status", "done"), ("limit", 0), ("limit", 1.5), ("prefix", 1), ("after", b"a")]:
            with pytest.raises((ValueError, TypeError), match=f"{name} must be"):
                await journal.runs(**{name: value})
