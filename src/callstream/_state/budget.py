"""A run's usage, and the limits that it is checked against."""

from dataclasses import replace
from typing import Any

from .._usage import Usage
from .._values import Limits
from .records import BudgetShared

_SHARED_LIMITS = ("output_tokens", "tool_calls", "cost_usd")  # Named alike in Limits, Usage and BudgetShared.


class Budget:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.usage = Usage()
        self.turn_count = 0
        self._parent_limits: dict[str, Any] = {}

    def add_calls(self, count: int) -> None:
        self.usage = replace(self.usage, tool_calls=self.usage.tool_calls + count)

    def set_parent_limits(self, remaining: BudgetShared) -> None:
        self._parent_limits = self._convert_to_limits(remaining)

    def has_parent_limits(self, remaining: BudgetShared) -> bool:
        """Whether applying this record would change nothing."""
        return self._parent_limits == self._convert_to_limits(remaining)

    def get_limit(self, name: str) -> Any:
        own, shared = getattr(self.limits, name), self._parent_limits.get(name)
        return own if shared is None else shared if own is None else min(own, shared)

    def get_remaining(self, name: str) -> Any:
        if (limit := self.get_limit(name)) is None:
            return None
        used = getattr(self.usage, name)
        return 0 if used is None else max(limit - used, 0)  # Fail closed: a cost is None if a price is unknown.

    def get_shared_remainder(self) -> BudgetShared:
        return BudgetShared(*map(self.get_remaining, _SHARED_LIMITS))

    def find_reached_limit(self) -> str | None:
        """Returns the name of a limit that allows no further request."""
        if not is_within_limit(self.turn_count + 1, self.limits.turns):
            return "turns"
        return next((name for name in ("output_tokens", "cost_usd") if self.get_remaining(name) == 0), None)

    def _convert_to_limits(self, remaining: BudgetShared) -> dict[str, Any]:
        return {
            name: (getattr(self.usage, name) or 0) + amount
            for name in _SHARED_LIMITS
            if (amount := getattr(remaining, name)) is not None
        }


def is_within_limit(count: float, limit: float | None) -> bool:
    return limit is None or count <= limit
