"""The cost of callstream's features through each interface, at a usual size and at ten times that size."""

import functools
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import INTERFACES, MAX_SAMPLE_COUNT, Harness, Measurement, create_schema_tool, open_harness
from report import ROOT, format_duration, format_table, print_progress
from runners import create_agent
from server import SUMMARY_PREFIX, select_workload
from shop_tools import READ_ONLY_TOOLS, TOOLS, save_rows, set_status
from workloads import ANSWER, CHILD_SYSTEM, Workload

from callstream import Agent, Limits, tool
from callstream.journal import Journal, PostgresJournal, SQLiteJournal

_TURN_COUNT = 8
_CONVERSATION_LENGTHS = (100, 1000)
_PROMPTS_PER_SAMPLE = 2
_INTERFACE_COLUMNS = [f"`{interface}`" for interface in INTERFACES]


@dataclass(frozen=True)
class Feature:
    title: str
    create_agent: Callable[[], Agent]
    script: str = "turns"
    size: int = _TURN_COUNT
    fragment_chars: int = 12
    expected_text: str = ANSWER


def create_compacting_agent() -> Agent:
    return create_agent(limits=Limits(context_tokens=4000))


def create_delegating_agent() -> Agent:
    return create_agent([create_agent(system=CHILD_SYSTEM).as_tool("delegate_task", "Delegate one task.")])


def create_pausing_agent() -> Agent:
    tools = [tool(f, read_only=f in READ_ONLY_TOOLS, approval=f is set_status) for f in TOOLS]
    return create_agent(tools)


def create_typed_rows_agent() -> Agent:
    """The call ends the run, because 100,000 rows exceed the context window of a further request."""
    return create_agent([tool(save_rows, ends_run=True)])


def create_schema_rows_agent() -> Agent:
    return create_agent([create_schema_tool(save_rows, "save_rows", ends_run=True)])


# The rows arrive in large fragments, so that the cost of the events does not hide the cost of validation.
FEATURES = [
    Feature("{} tool turns", create_agent),
    Feature("{} tool turns with compaction", create_compacting_agent, "compaction"),
    Feature("{} tool turns, each paused for an approval", create_pausing_agent),
    Feature("{} child agents of one tool turn", create_delegating_agent, "delegations"),
    Feature("{} rows, typed validation", create_typed_rows_agent, "rows", 10_000, 50_000, ""),
    Feature("{} rows, JSON Schema validation", create_schema_rows_agent, "rows", 10_000, 50_000, ""),
]


def run_feature(harness: Harness, feature: Feature, agent: Agent, interface: str) -> None:
    messages = harness.run_to_answer(agent, interface, feature.expected_text).messages
    if feature.script == "compaction" and not any(
        message["content"][-1].get("text", "").startswith(SUMMARY_PREFIX)
        for message in messages
        if message["role"] == "assistant"
    ):
        raise RuntimeError(f"The run's {len(messages)} messages contain no summary.")


def build_feature_table(row_filter: str = "", *, is_quick: bool = False) -> str:
    rows = []
    with open_harness(is_quick=is_quick) as harness:
        for feature in FEATURES:
            if row_filter not in feature.title:
                continue
            print_progress(feature.title.format(feature.size))
            agent, sizes = feature.create_agent(), (feature.size, 10 * feature.size)
            measurements = {
                (size, interface): Measurement(
                    Workload(feature.script, size, fragment_chars=feature.fragment_chars),
                    functools.partial(run_feature, harness, feature, agent, interface),
                )
                for size in sizes
                for interface in INTERFACES
            }
            medians = harness.measure_medians(measurements)
            for size in sizes:
                cells = [format_duration(medians[size, interface].cpu_seconds) for interface in INTERFACES]
                rows.append([feature.title.format(f"{size:,}"), *cells])
    return format_table(["CPU per run", *_INTERFACE_COLUMNS], rows)


def create_sqlite_journal(harness: Harness) -> SQLiteJournal:
    return SQLiteJournal(Path(harness.stack.enter_context(tempfile.TemporaryDirectory())) / "runs.db")


def create_postgres_journal(harness: Harness) -> PostgresJournal | None:
    """Start the test suite's Postgres server on loopback. Returns None if Postgres is not installed."""
    sys.path.append(str(ROOT / "tests"))
    from postgres_server import PostgresServer, find_binary_directory

    if (binary_directory := find_binary_directory()) is None:
        print_progress("Skipping Postgres, because initdb was not found")
        return None
    server = PostgresServer(binary_directory, Path(harness.stack.enter_context(tempfile.TemporaryDirectory())))
    server.start()
    harness.stack.callback(server.crash)
    journal = PostgresJournal(server.create_url())
    harness.stack.callback(harness.portal.call, journal.aclose)
    return journal


def measure_conversation(harness: Harness, prompt_count: int) -> list[str]:
    """Return a table row. The samples themselves extend the conversation by fewer than 50 prompts."""
    print_progress(f"A conversation of {prompt_count} prompts")
    select_workload(harness.url, workload := Workload("turns", 0))
    agent = create_agent(journal=(journal := create_sqlite_journal(harness)))
    send_prompt = functools.partial(harness.run_to_answer, conversation_id="chat")
    for _ in range(prompt_count):
        result = send_prompt(agent, "run_sync")
    if len(result.messages) != 2 * prompt_count:
        raise RuntimeError(f"The conversation has {len(result.messages)} messages, expected {2 * prompt_count}.")
    stored_bytes = sum(len(record.encode()) for record in harness.portal.call(journal.read, "chat"))
    operations = {interface: functools.partial(send_prompt, agent, interface) for interface in INTERFACES}
    medians = harness.measure_medians(
        {name: Measurement(workload, operation, _PROMPTS_PER_SAMPLE) for name, operation in operations.items()}
    )
    new_agents = [create_agent(journal=journal) for _ in range(MAX_SAMPLE_COUNT + 1)]
    medians |= harness.measure_medians({"new": Measurement(workload, lambda: send_prompt(new_agents.pop(), "run"))})
    cells = [format_duration(sample.cpu_seconds) for sample in medians.values()]
    return [f"{prompt_count:,}", *cells, f"{stored_bytes / prompt_count:,.0f}"]


def build_conversation_table(*, is_quick: bool = False) -> str:
    with open_harness(is_quick=is_quick) as harness:
        rows = [measure_conversation(harness, prompt_count) for prompt_count in _CONVERSATION_LENGTHS]
    return format_table(["Earlier prompts", *_INTERFACE_COLUMNS, "`run`, new agent", "Stored bytes per prompt"], rows)


def build_journal_table(*, is_quick: bool = False) -> str:
    rows = []
    with open_harness(is_quick=is_quick) as harness:
        journals: dict[str, Journal] = {"SQLite": create_sqlite_journal(harness)}
        if postgres_journal := create_postgres_journal(harness):
            journals["Postgres"] = postgres_journal
        agents = {name: create_agent(journal=journal) for name, journal in journals.items()} | {"": create_agent()}
        for turn_count in (_TURN_COUNT, 10 * _TURN_COUNT):
            print_progress(f"Journals, {turn_count} turns")
            measurements = {
                (name, interface): Measurement(
                    Workload("turns", turn_count), functools.partial(harness.run_to_answer, agent, interface)
                )
                for interface in INTERFACES
                for name, agent in agents.items()
            }
            medians = harness.measure_medians(measurements)
            for name in journals:
                pairs = [(medians[name, interface], medians["", interface]) for interface in INTERFACES]
                added_seconds = [journaled.cpu_seconds - baseline.cpu_seconds for journaled, baseline in pairs]
                added_seconds.append(pairs[0][0].wall_seconds - pairs[0][1].wall_seconds)
                cells = [format_duration(seconds / turn_count) for seconds in added_seconds]
                rows.append([f"{name}, {turn_count} turns", *cells])
    return format_table(["CPU added per turn", *_INTERFACE_COLUMNS, "`run`, wall time"], rows)
