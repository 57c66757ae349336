"""Which tools, and whether the output format, are sent in strict mode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._errors import ToolDefinitionError
from .._json import Json
from .._schema.strict import StrictCost, compute_strict_cost
from .registry import AnyTool
from .strict_budget import choose_strict_tools
from .tool import Tool

MAX_STRICT_DOWNGRADES = 4
"""The downgrades keep half of the optionally strict tools, a quarter, none, and then drop the output format."""


@dataclass(frozen=True, slots=True)
class StrictPlan:
    definitions: list[Json]
    output_format: Json | None
    """The strict schema for `output_config.format`, or None if the request does not use that field."""
    not_strict: Mapping[str, str]
    """The reason, by tool name, for each tool that is sent without `strict: true`."""


class StrictPolicy:
    """A pure function from a downgrade count to a `StrictPlan`, for one set of tools on one model."""

    def __init__(self, declarations: Sequence[AnyTool | Json], output_format: Json | None, limits: StrictCost) -> None:
        self._declarations = declarations
        tools = {item.name: item for item in declarations if isinstance(item, Tool)}
        self._not_strict = {name: reason for name, item in tools.items() if (reason := item.not_strict_because)}
        costs = {
            name: compute_strict_cost(item.definition()["input_schema"])
            for name, item in tools.items()
            if name not in self._not_strict
        }
        required_costs = [costs.pop(name) for name, item in tools.items() if item.options.get("strict")]
        required_costs += [
            compute_strict_cost(item.get("input_schema", {}))
            for item in declarations
            if isinstance(item, dict) and item.get("strict")
        ]
        if not (used := sum(required_costs, StrictCost())).is_within_limits(limits):
            raise ToolDefinitionError(
                f"The {used.tools} tools that set strict=True have {used.optional} optional and {used.unions} union "
                f"parameters. This model allows {limits.tools}, {limits.optional} and {limits.unions}. Remove "
                "strict=True from some: they then stay strict as far as the limits allow."
            )
        self._output_format = None
        if output_format and (total := used + compute_strict_cost(output_format, tools=0)).is_within_limits(limits):
            self._output_format, used = output_format, total
        chosen = choose_strict_tools(costs, {name for name in costs if tools[name].read_only}, limits - used)
        self._not_strict |= {
            name: "the request's limits for strict tools are used up" for name in costs if name not in chosen
        }
        # A downgrade removes tools from the end: the most expensive to compile first, and read-only ones among equals.
        self._ranked_names = sorted(
            (name for name in costs if name in chosen),
            key=lambda name: (costs[name].optional + 2 * costs[name].unions, tools[name].read_only),
        )

    def build_plan(self, downgrade_count: int) -> StrictPlan:
        strict_count = len(self._ranked_names) >> downgrade_count if downgrade_count < MAX_STRICT_DOWNGRADES - 1 else 0
        not_strict = self._not_strict | dict.fromkeys(
            self._ranked_names[strict_count:], "the API refused the request with it strict"
        )
        definitions = [
            item.definition(strict=item.name not in not_strict) if isinstance(item, Tool) else item
            for item in self._declarations
        ]
        output_format = self._output_format if downgrade_count < MAX_STRICT_DOWNGRADES else None
        return StrictPlan(definitions, output_format, not_strict)
