"""What a run's new owner records before it continues. Nothing is stored if one of these functions raises."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from .._config import AgentConfig
from .._errors import RunExists
from .._state.log import RunLog
from .._state.plans import merge_plans
from .._state.records import CallDecided, PromptAdded, RunResumed, RunStarted
from .._tools.planning import CallPlanner
from ..events import Event
from .decisions import make_missing_tools_error, plan_edits


@dataclass(frozen=True, slots=True)
class Claim:
    """A run that this process now owns."""

    run_id: str
    lines: Sequence[str]
    config: AgentConfig
    planner: CallPlanner


type Opener = Callable[[Claim], Awaitable[tuple[RunLog, list[Event]]]]


async def start_run(started: RunStarted, claim: Claim) -> tuple[RunLog, list[Event]]:
    if claim.lines:
        raise RunExists(claim.run_id)
    log = RunLog()
    return log, log.append(started)


async def continue_conversation(started: RunStarted, claim: Claim) -> tuple[RunLog, list[Event]]:
    if not claim.lines:
        return await start_run(replace(started, is_conversation=True), claim)
    assert started.prompt is not None
    log = claim.config.log_cache.take(claim.run_id, claim.lines)
    settings = None if started.settings == log.state.settings else started.settings
    return log, log.append(PromptAdded(started.prompt, settings))


async def resume_run(
    decisions: list[CallDecided], shown_digests: Mapping[str, object], claim: Claim
) -> tuple[RunLog, list[Event]]:
    """Raises if a decision cannot apply, or if the agent lacks a tool that the run needs."""
    log = claim.config.log_cache.take(claim.run_id, claim.lines)
    decisions = log.state.select_new_decisions(decisions)
    if log.state.status == "finished":
        return log, []
    pending = log.state.get_pending_plans()
    digests = {call_id: call.plan.argument_digests for call_id, call in pending.items()}
    stale_ids = {call_id for call_id, shown in shown_digests.items() if shown != digests.get(call_id)}
    decisions = [decision for decision in decisions if decision.kind != "approve" or decision.call_id not in stale_ids]
    decisions = await plan_edits(decisions, pending, claim.config, claim.planner.environment)
    return log, await _take_over(log, decisions, claim)


async def resume_child(decisions: list[CallDecided], claim: Claim) -> tuple[RunLog, list[Event]]:
    """The parent has validated the decisions. One no longer applies if its call has been answered since."""
    log = claim.config.log_cache.take(claim.run_id, claim.lines)
    if log.state.status == "finished":
        return log, []
    pending = log.state.get_pending_plans()
    return log, await _take_over(log, [decision for decision in decisions if decision.call_id in pending], claim)


async def _take_over(log: RunLog, decisions: list[CallDecided], claim: Claim) -> list[Event]:
    # Decisions come first, so that an approval covers the values that were shown, and a change to them voids it.
    events = [event for decision in decisions for event in log.append(decision)]
    calls = [(call, call.block) for call in log.state.get_unfinished_calls() if call.block is not None]
    registry, background_names = claim.config.registry, log.state.get_background_tool_names()
    required_names = (
        {call.plan.name for call, _ in calls} | background_names | ({"wait"} if background_names else set())
    )
    available_names = registry.tools.keys() | (set() if registry.max_wait_seconds is None else {"wait"})
    if missing_names := required_names - available_names:
        raise make_missing_tools_error(claim.run_id, missing_names)
    changed_plans = []
    for call, block in calls:
        current = await claim.planner.plan_call(block, call.turn, stored=call.plan)
        if merge_plans(call.plan, current) != call.plan:
            changed_plans.append(current)
    return events + log.append(RunResumed(claim.config.settings, changed_plans))
