"""The names that Temporal stores in histories. Changing a value breaks runs in flight."""

from enum import StrEnum

WORKFLOW = "callstream.run"
SETTINGS_ACTIVITY = "callstream.settings"
PAUSED_MEMO = "callstream_paused"
"""True while the run waits for a decision. Clients watch the history for changes to it."""
FORMAT_2_PATCH = "callstream-format-2"

SUBMIT_UPDATE = "post"
RESERVE_UPDATE = "reserve"
RUN_CLOSED = "The run is over, so nothing was sent. Start another with history=result.messages."
"""The result of `SUBMIT_UPDATE` for a run that accepts no more records."""

PAGE_SIGNAL = "page"
CHILD_RECORDS_SIGNAL = "child_records"
VERSION_1_USAGE_SIGNAL = "spend"

LOG_QUERY = "log"
INPUT_QUERY = "input"
PENDING_QUERY = "pending"
SETTINGS_QUERY = "settings"
CHILD_STATUS_QUERY = "child_status"
VERSION_1_BUDGET_QUERY = "left"

RUN_ERROR_TYPE = "RunError"
LIMIT_ERROR_TYPE = "LimitError"


class ActivityKind(StrEnum):
    SEND_REQUEST = "request"
    RUN_CALL = "call"
    PLAN_EDITS = "plan_edits"
    PUBLISH_EVENTS = "tell"
    COPY_LOG = "carry"

    def format_name(self, agent_name: str) -> str:
        return f"callstream.{agent_name}.{self}"
