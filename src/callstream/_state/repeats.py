"""Detect a model that keeps making the same failing call."""

import json
from collections.abc import Iterable
from dataclasses import replace

from .calls import OpenCall
from .texts import Texts

_WARNING_COUNT = 3


class RepeatedFailureDetector:
    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        self._failure_counts: dict[tuple[str, str, str], int] = {}

    def record_turn(self, calls: Iterable[OpenCall]) -> str | None:
        """Count one turn's failures, and add the warning where it is due. Returns a tool's name if the run must end."""
        counts: dict[tuple[str, str, str], int] = {}
        repeated_tool_name, has_success = None, False
        for call in calls:
            if call.result is None or call.block is None or not call.result.is_error:
                has_success = True
                continue
            key = (call.plan.name, json.dumps(call.block["input"], sort_keys=True), str(call.result.content))
            counts[key] = self._failure_counts.get(key, 0) + 1
            if counts[key] == _WARNING_COUNT:
                warning = self._texts.render("repeat_warning", count=_WARNING_COUNT)
                call.result = replace(call.result, content=f"{call.result.content}\n\n{warning}")
            elif counts[key] > _WARNING_COUNT:
                repeated_tool_name = call.plan.name
        # A success resets the counts: failing tests between successful edits are not a loop.
        self._failure_counts = counts if has_success else self._failure_counts | counts
        return repeated_tool_name
