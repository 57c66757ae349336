"""The stored form of what the workflow, activities and clients exchange, apart from records.

Histories hold these payloads, so each decoder also reads what version 1 wrote.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Self

from .._event_codec import decode_event, encode_event
from .._json import Json, dump_json
from .._state import migration
from .._state.codec import PENDING_PLAN, PLAN, SETTINGS
from .._state.records import BudgetShared, CallDecided, PendingPlan, RunSettings
from .._state.tasks import CallTask
from .._values import PendingCall
from ..events import Event
from ._encoded_log import decode_records, encode_records


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    """A worker's settings for one agent. An execution records them when it starts, so that a replay sees the same."""

    run_settings: RunSettings
    templates: Mapping[str, str]
    publishes_events: bool
    task_queues: Mapping[str, str]
    heartbeat_timeout: float

    def encode(self) -> Json:
        return {
            **SETTINGS.encode(self.run_settings),
            "templates": dict(self.templates),
            "events": self.publishes_events,
            "task_queues": dict(self.task_queues),
            "heartbeat_timeout": self.heartbeat_timeout,
        }

    @classmethod
    def decode(cls, stored: Json) -> Self:
        fields = dict(stored)
        return cls(
            templates=fields.pop("templates", migration.TEMPLATES),
            publishes_events=fields.pop("events"),
            task_queues=fields.pop("task_queues"),
            heartbeat_timeout=fields.pop("heartbeat_timeout"),
            run_settings=SETTINGS.decode(fields),
        )


@dataclass(frozen=True, slots=True)
class CallInput:
    task: CallTask
    budget: BudgetShared
    dispatch_index: int = 0
    """How many earlier activities of this execution served the call."""
    child_entries: Sequence[str] = ()
    child_decisions: Sequence[CallDecided] = ()

    @property
    def dispatch_id(self) -> str:
        return f"{self.task.turn}/{self.task.plan.id}/{self.dispatch_index}"

    def encode(self) -> bytes:
        return _encode_json(
            {
                # The display values would repeat the input. The digests identify the approved arguments.
                "plan": PLAN.encode(replace(self.task.plan, arguments=None, normalized_input=None)),
                "block": self.task.block,
                "turn": self.task.turn,
                "left": encode_budget(self.budget),
                "dispatch": self.dispatch_index,
                "child_entries": self.child_entries,
                "child_decisions": encode_records(*self.child_decisions).decode(),
            }
        )

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        stored = json.loads(payload)
        plan = PLAN.decode(stored["plan"] if "plan" in stored else migration.upgrade_plan(stored["call"]))
        return cls(
            CallTask(plan, stored["block"], stored["turn"]),
            decode_budget(stored["left"]),
            stored.get("dispatch", 0),
            stored.get("child_entries", ()),
            _decode_decisions(stored.get("child_decisions", "")),
        )


@dataclass(frozen=True, slots=True)
class Edits:
    """The input of the activity that validates edited approvals, and its result."""

    decisions: Sequence[CallDecided] = ()
    pending: Sequence[PendingPlan] = ()
    error_message: str = ""

    def encode(self) -> bytes:
        decisions, pending = encode_records(*self.decisions).decode(), [*map(PENDING_PLAN.encode, self.pending)]
        return _encode_json({"decisions": decisions, "pending": pending, "error": self.error_message})

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        stored = json.loads(payload)
        pending = [*map(PENDING_PLAN.decode, stored["pending"])]
        return cls(_decode_decisions(stored["decisions"]), pending, stored["error"])


def encode_log_position(entry_count: int) -> bytes:
    """The input of a request whose log is too long to send with it. Unlike a size, it survives a format change."""
    return b"#%d" % entry_count


def decode_log_position(payload: bytes) -> int | None:
    return int(payload[1:]) if payload.startswith(b"#") else None


def encode_budget(budget: BudgetShared) -> Json:
    cost = None if budget.cost_usd is None else str(budget.cost_usd)
    stored = {"output_tokens": budget.output_tokens, "tool_calls": budget.tool_calls, "cost_usd": cost}
    return {name: amount for name, amount in stored.items() if amount is not None}


def decode_budget(stored: Json) -> BudgetShared:
    cost = Decimal(stored["cost_usd"]) if "cost_usd" in stored else None
    return BudgetShared(stored.get("output_tokens"), stored.get("tool_calls"), cost)


def encode_child_status(budget: BudgetShared, is_dispatch_suspended: bool) -> Json:
    return {"left": encode_budget(budget), "suspended": is_dispatch_suspended}


def decode_child_status(stored: Json) -> tuple[BudgetShared, bool]:
    return decode_budget(stored["left"]), stored["suspended"]


def encode_event_line(event: Event) -> bytes:
    return _encode_json([event.json_type, encode_event(event)]) + b"\n"


def decode_event_lines(payload: bytes) -> list[Event]:
    return [decode_event(fields) for _, fields in map(json.loads, payload.splitlines())]


def encode_pending_calls(calls: Iterable[PendingCall]) -> bytes:
    return _encode_json(
        [
            {
                "id": call.id,
                "name": call.name,
                "input": call.input,
                "kind": call.kind,
                "arguments": call.arguments,
                "parent_call_ids": call.parent_call_ids,
            }
            for call in calls
        ]
    )


def decode_pending_calls(payload: bytes) -> list[PendingCall]:
    return [
        PendingCall(
            call["id"],
            call["name"],
            call["input"],
            call.get("kind", "approval"),
            call.get("arguments", call["input"]),
            tuple(call.get("parent_call_ids", ())),
        )
        for call in json.loads(payload)
    ]


def _encode_json(value: object) -> bytes:
    return dump_json(value).encode()


def _decode_decisions(lines: str) -> list[CallDecided]:
    return [record for record in decode_records(lines.encode()) if isinstance(record, CallDecided)]
