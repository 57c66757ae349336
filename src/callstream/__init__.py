"""An async tool runner for Claude."""

from . import events
from ._agent import Agent
from ._errors import (
    ContextOverflowError,
    LimitError,
    ModelError,
    RefusedError,
    RunError,
    ToolDefinitionError,
    ToolError,
    TruncatedError,
)
from ._tools.context import Context
from ._tools.media import Document, Image, SearchResult
from ._tools.tool import Tool, tool
from ._usage import Usage
from ._values import Approve, Deny, Limits, PendingCall, Result, ToolResult
lazy from ._driver.stream import StreamedRun
lazy from ._driver.sync_stream import SyncStreamedRun
lazy from ._tools.planning import ToolCall

__all__ = [
    "Agent",
    "Approve",
    "Context",
    "ContextOverflowError",
    "Deny",
    "Document",
    "Image",
    "LimitError",
    "Limits",
    "ModelError",
    "PendingCall",
    "RefusedError",
    "Result",
    "RunError",
    "SearchResult",
    "StreamedRun",
    "SyncStreamedRun",
    "Tool",
    "ToolCall",
    "ToolDefinitionError",
    "ToolError",
    "ToolResult",
    "TruncatedError",
    "Usage",
    "events",
    "tool",
]
