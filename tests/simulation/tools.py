"""The tools, in the versions between which a deployment switches. Handlers check the invariants when they start."""

import functools
import itertools
from typing import Annotated, Literal

import anyio
import pydantic

from callstream import Context, ToolError, tool

from .clock import TICK
from .facts import HIDDEN, TOOL_OPTIONS

VERSIONS = ["original", "changed_default", "new_parameter", "new_validator"]

Ticks = Annotated[int, pydantic.Field(ge=0)]
Behavior = Literal["succeed", "reject", "crash", "hang"]
GeneratedToken = Annotated[int, pydantic.Field(default_factory=itertools.count().__next__)]
ScaledAmount = Annotated[int, pydantic.AfterValidator(lambda amount: amount * 100)]


@functools.cache
def make_tools(version):
    """Only the tools that require approval differ between versions."""
    return {name: make_tool(name, version if "approval" in options else None) for name, options in TOOL_OPTIONS.items()}


def make_tool(name, version):
    amount_type = ScaledAmount if version == "new_validator" else int

    async def handle_call(ctx: Context, marker: str, ticks: Ticks, behavior: Behavior, amount: int) -> str:
        return await run_handler(**locals())

    async def handle_approved_call(
        ctx: Context,
        marker: str,
        ticks: Ticks,
        behavior: Behavior,
        amount: amount_type,
        token: GeneratedToken,
        dry_run: bool = version != "changed_default",
    ) -> str:
        return await run_handler(**locals())

    async def handle_extended_call(
        ctx: Context,
        marker: str,
        ticks: Ticks,
        behavior: Behavior,
        amount: int,
        token: GeneratedToken,
        dry_run: bool = True,
        cascade: bool = True,
    ) -> str:
        return await run_handler(**locals())

    handler = {None: handle_call, "new_parameter": handle_extended_call}.get(version, handle_approved_call)
    return tool(handler, name=name, timeout=30, **TOOL_OPTIONS[name])


async def run_handler(ctx, **arguments):
    simulation = ctx.deps
    call = simulation.calls[ctx.call_id]
    check_permission(simulation, call, arguments)
    check_scheduling(simulation, call)
    call.start_epochs.append(simulation.epoch)
    simulation.running_calls.add(call)
    behavior = arguments["behavior"]
    try:
        if arguments["ticks"] or behavior == "hang":
            await anyio.sleep(3600 if behavior == "hang" else arguments["ticks"] * TICK)
    finally:
        simulation.running_calls.remove(call)
    call.is_error = behavior != "succeed"
    if behavior == "crash":
        call.result = "The tool failed with OSError."
        raise OSError(HIDDEN + arguments["marker"])
    call.result = f"Result of {arguments['marker']}"
    if behavior == "reject":
        raise ToolError(call.result)
    return call.result


async def observe_delegation(tool_call, proceed):
    """An `around_call`, because the handler of a child agent's tool is callstream's own."""
    simulation = tool_call.context.deps
    call = simulation.calls[tool_call.id]
    if call.name != "delegate":
        return await proceed()
    simulation.expect(call.is_accepted and call.is_valid, 1, f"{call.id} started a child without being accepted")
    simulation.expect(not call.result, 3, f"{call.id} started a child that had finished")
    call.start_epochs.append(simulation.epoch)
    try:
        call.result = await proceed()
    except Exception as error:
        has_shared_limit = simulation.limits.tool_calls or simulation.limits.output_tokens
        simulation.expect(has_shared_limit, 4, f"the child of {call.id} failed with {error!r}")
        call.result, call.is_error = "Delegation failed.", True
        raise ToolError(call.result) from None
    return call.result


def check_permission(simulation, call, arguments):
    expect, reply = simulation.expect, call.reply
    expect(call.is_valid and call.is_closed, 1, f"{call.id} ran, but is incomplete or invalid")
    expect(not call.get_option("external"), 1, f"{call.id} ran, but is external")
    expect(not call.is_superseded, 8, f"{call.id} ran after a new prompt superseded it")
    if call.get_option("approval"):
        expect(arguments in call.approved_arguments, 8, f"{call.id} got {arguments}, not {call.approved_arguments}")
    else:
        expect(arguments == call.input, 1, f"{call.id} ran with other input than was sent")
    if not call.get_option("read_only"):
        expect(call.is_accepted, "1 and 3", f"{call.id} took effect, but its reply was not accepted")
    elif not call.is_accepted:
        can_start_early = all(
            other.is_valid and other.get_option("read_only") and not other.get_option("approval")
            for other in reply.calls[: reply.calls.index(call)]
        )
        can_start_early &= call.has_successor and not (simulation.uses_fallbacks or reply.is_summary)
        expect(can_start_early, 2, f"{call.id} started too early")
    if call.start_epochs:
        is_retry_safe = call.get_option("read_only") or call.get_option("idempotent")
        expect(
            is_retry_safe and not call.result and simulation.epoch not in call.start_epochs, 3, f"{call.id} ran twice"
        )


def check_scheduling(simulation, call):
    running = simulation.running_calls
    if call.get_option("lock"):
        simulation.expect(
            not any(other.get_option("lock") for other in running), "of locks", f"{call.id} shared a lock"
        )
    siblings = [other for other in running if other.is_accepted and other.reply.parent_call is call.reply.parent_call]
    simulation.expect(len(siblings) < simulation.limits.concurrent_calls, "of limits", f"{call.id} exceeded the limit")
    simulation.check_deadline(call.id)
