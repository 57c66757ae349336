"""Validate a caller's decisions, and turn them into records."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from .._config import AgentConfig
from .._errors import ToolDefinitionError, ToolError
from .._json import Json, check_bounds, to_json_value
from .._state.plans import find_changed_arguments
from .._state.records import CallDecided, CallPlan, PendingPlan
from .._tools.delegation import ChildAgentHandler
from .._tools.execution import convert_output
from .._tools.planning import CallEnvironment, CallPlanner
from .._tools.registry import ToolRegistry
from .._tools.results import to_content
from .._values import Approve, Decision, Deny, ToolResult


def read_decisions(decisions: Mapping[str, Decision] | None, max_chars: int | None) -> list[CallDecided]:
    if not isinstance(decisions, Mapping | None):
        raise TypeError(
            f"decisions must map call ids to decisions such as Approve(), not be a {type(decisions).__name__}."
        )
    return [_read_decision(call_id, decision, max_chars) for call_id, decision in (decisions or {}).items()]


async def plan_edits(
    decisions: Iterable[CallDecided],
    pending: Mapping[str, PendingPlan],
    config: AgentConfig,
    environment: CallEnvironment,
) -> list[CallDecided]:
    """Add its new plan to each approval with an edited input. Raises `ValueError` if an input is invalid."""
    planned = []
    for decision in decisions:
        call = pending[decision.call_id]
        if decision.kind == "approve":
            registry = _find_registry(config.registry, call, environment.run_id)
            if decision.edited_input is not None:
                planner = CallPlanner(registry, replace(environment, parent=None))
                decision = replace(decision, plan=await _plan_edit(decision.edited_input, call, planner))
        planned.append(decision)
    return planned


async def _plan_edit(edited_input: Json, call: PendingPlan, planner: CallPlanner) -> CallPlan:
    """Returns the plan that the approval covers."""
    plan = await planner.plan_call({**call.block, "input": edited_input}, 0, stored=call.plan)
    if plan.rejection_message:
        reason = plan.rejection_message.removeprefix("Not run: ")
        raise ValueError(f"The edited input of call {call.id!r} was rejected: {reason}")
    # If the tool has changed since the call was shown, the approver has seen only those changed values that the edit
    # states. The others get an empty digest, which matches no plan and so voids the approval.
    unedited = await planner.plan_call(call.block, 0, stored=call.plan)
    changed_names = find_changed_arguments(call.plan, plan if unedited.rejection_message else unedited)
    unseen_names = [name for name in changed_names if edited_input.get(name, ...) != (plan.arguments or {}).get(name)]
    digests = (plan.argument_digests or {}) | dict.fromkeys(unseen_names, "")
    return replace(plan, requires_approval=True, argument_digests=digests)


def _read_decision(call_id: str, decision: Decision, max_chars: int | None) -> CallDecided:
    match decision:
        case Approve(input=None):
            return CallDecided(call_id, "approve")
        case Approve(input=Mapping() as edited_input):
            try:
                check_bounds(edited_input := to_json_value(edited_input))
            except (ValueError, RecursionError) as error:
                raise ValueError(f"The edited input of call {call_id!r} is not valid JSON: {error}") from None
            return CallDecided(call_id, "approve", edited_input=edited_input)
        case Approve(input=other):
            raise ValueError(f"The edited input of call {call_id!r} must be a dict, not {type(other).__name__}.")
        case Deny(reason):
            return CallDecided(call_id, "deny", to_json_value(str(reason or "")))
        case ToolResult(value, is_error):
            try:
                content = to_content(value, max_chars=max_chars, text_only=is_error)
            except ToolError as error:
                raise ValueError(f"The result of call {call_id!r} cannot be sent: {error}") from None
            return CallDecided(call_id, "result", content, bool(is_error), convert_output(value, content))
    expected = "Approve() or Deny(reason), or ToolResult(value) for an external call"
    raise TypeError(f"The decision on {call_id!r} must be {expected}, not {decision!r}.")


def _find_registry(registry: ToolRegistry, call: PendingPlan, run_id: str) -> ToolRegistry:
    """Returns the tools of the agent that made the call, which may be a descendant."""
    for name in call.parent_tool_names:
        handler = tool.function if (tool := registry.tools.get(name)) else None
        if not isinstance(handler, ChildAgentHandler):
            raise make_missing_tools_error(run_id, [name])
        registry = handler.registry
    if call.plan.name not in registry.tools:
        raise make_missing_tools_error(run_id, [call.plan.name])
    return registry


def make_missing_tools_error(run_id: str, names: Iterable[str]) -> ToolDefinitionError:
    listed = ", ".join(map(repr, sorted(names))).replace("'wait'", "'wait' (which comes with background=True)")
    return ToolDefinitionError(f"Run {run_id!r} needs tools that this agent lacks: {listed}.")
