"""The public names. Removing or renaming one needs an upgrade step in CHANGELOG.md."""

import importlib
from typing import get_args

import pytest

from callstream import events

EXPORTS = {
    "callstream": """Agent Approve Context ContextOverflowError Deny Document Image LimitError Limits ModelError
        PendingCall RefusedError Result RunError SearchResult StreamedRun SyncStreamedRun Tool ToolCall
        ToolDefinitionError ToolError ToolResult TruncatedError Usage events tool""",
    "callstream.console": "ask show",
    "callstream.journal": """Journal JournalError MemoryJournal PostgresJournal RunBusy RunExists RunInfo RunNotFound
        SQLiteJournal Status""",
    "callstream.temporal": "AgentPlugin RemoteAgent RemoteRun",
    "callstream.testing": """Call Fault HttpError JournalSuite Pause Raw Reply ScriptedAPI Thinking by_turn last_results
        refusal""",
}
EVENTS = """ApprovalNeeded ChildEvent CitationDelta ContextCompacted OutputDelta ReplyDiscarded ReplyFinished
    ReplyStarted RequestDelayed ServerToolFinished ServerToolStarted TextDelta ThinkingDelta ToolFinished
    ToolInputDelta ToolProgress ToolStarted"""


@pytest.mark.parametrize("name", EXPORTS)
def test_exported_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(EXPORTS[name].split())
    assert all(hasattr(module, export) for export in module.__all__)


def test_event_names():
    assert sorted(event.__name__ for event in get_args(events.Event)) == EVENTS.split()
