"""Validate a call, and describe it to the run state as a `CallPlan`."""

import difflib
import functools
import hashlib
from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import anyio
import anyio.to_thread

from .._errors import ToolError
from .._json import Json, copy_json, truncate_text
from .._state.history import is_from_code
from .._state.records import CallPlan
from .call_errors import describe_error, log_call_event
from .context import Context
from .delegation import CallScope, ChildAgentHandler, ParentRun
from .handler import get_lock_key
from .inputs import InvalidInputError
from .progress import Progress
from .registry import ToolRegistry
from .tool import Tool

_VALIDATION_TIMEOUT_SECONDS = 30


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A complete, valid call, as `around_call` receives it."""

    id: str
    name: str
    input: Json
    """As the model wrote it, or as the approver edited it."""
    arguments: Json
    """As the handler will receive them: validated, typed, and by parameter name."""
    tool: Tool[..., Any]
    context: Context


type AroundCall = Callable[[ToolCall, Callable[[], Awaitable[Any]]], Awaitable[Any]]


class PreparedCall(NamedTuple):
    plan: CallPlan
    call: ToolCall
    is_from_code: bool


@dataclass(frozen=True, slots=True)
class CallEnvironment:
    """What the calls of one run have in common."""

    run_id: str
    deps: Any
    parent: ParentRun | None = None
    """None where calls are only validated."""
    around_calls: Sequence[AroundCall] = ()
    key_suffix: str = ""
    """Keeps idempotency keys distinct where a run id can be used again."""


class CallPlanner:
    """Serves one run. It holds each call's typed arguments until the call runs, so that validators run once."""

    def __init__(self, registry: ToolRegistry, environment: CallEnvironment) -> None:
        self.environment = environment
        self._registry = registry
        self._prepared_calls: dict[str, PreparedCall] = {}

    async def plan_call(
        self,
        block: Json,
        turn: int,
        *,
        json_error: str | None = None,
        removed_tool_names: Container[str] = (),
        stored: CallPlan | None = None,
    ) -> CallPlan:
        """`stored` is the call's earlier plan, whose generated defaults are reused."""
        call_id, name = block["id"], block["name"]
        self._prepared_calls.pop(call_id, None)
        try:
            if name in removed_tool_names:
                raise ToolError(f"Not run: the tool {truncate_text(name, 128)!r} has been removed.")
            is_wait = name == "wait" and self._registry.max_wait_seconds is not None
            if not is_wait and name not in self._registry.tools:
                closest = ", ".join(difflib.get_close_matches(name[:128], self._registry.tools, n=5, cutoff=0))
                raise ToolError(f"There is no tool named {truncate_text(name, 128)!r}. Closest: {closest or 'none'}.")
            if json_error:
                reason = truncate_text(json_error, 200)
                raise ToolError(f"Not run: the input is not complete, valid JSON ({reason}). Call again.")
            if is_wait:
                return self._plan_wait(block)
            self._prepared_calls[call_id] = prepared = await self._prepare_call(block, turn, stored)
        except Exception as error:
            # An unknown name is the model's text, which must stay out of the log.
            self._log("call_refused", error, turn, call_id, name if name in self._registry.tools else None)
            unexpected = f"Not run: checking the input raised {type(error).__name__}."
            return CallPlan(call_id, name, describe_error(error) if isinstance(error, ToolError) else unexpected)
        return prepared.plan

    def take_prepared_call(self, call_id: str) -> PreparedCall | None:
        return self._prepared_calls.pop(call_id, None)

    def evict_arguments(self, *, keep: Container[str]) -> None:
        self._prepared_calls = {key: call for key, call in self._prepared_calls.items() if key in keep}

    def close(self) -> None:
        """Break the reference cycle with the run, so that its messages and `deps` are freed without a GC pass."""
        self._prepared_calls.clear()
        self.environment = replace(self.environment, parent=None)

    def _plan_wait(self, block: Json) -> CallPlan:
        requested, maximum = block["input"].get("timeout_seconds"), self._registry.max_wait_seconds or 0
        seconds = max(0, min(requested, maximum)) if isinstance(requested, int | float) else maximum
        return CallPlan(block["id"], block["name"], is_retry_safe=True, wait_timeout_seconds=seconds)

    async def _prepare_call(self, block: Json, turn: int, stored: CallPlan | None) -> PreparedCall:
        tool, from_code = self._registry.tools[block["name"]], is_from_code(block)
        if not tool.accepts_caller(from_code=from_code):
            raise ToolError(f"Not run: {tool.name} cannot be called {'from code' if from_code else 'directly'}.")
        required_approval = stored is not None and stored.requires_approval
        resolved = None
        if tool.options.get("approval") or tool.is_external or required_approval:
            defaults = stored.generated_defaults if stored else None
            resolved = await _validate(tool, functools.partial(tool.input_schema.resolve, block["input"], defaults))
            arguments = resolved.arguments
        else:
            arguments = await _validate(tool, functools.partial(tool.input_schema.validate, block["input"]))
        context = self._make_context(tool, block["id"], turn)
        # Only `around_call` exposes the input to user code, which must not be able to change the history.
        call_input = copy_json(block["input"]) if self.environment.around_calls else block["input"]
        call = ToolCall(block["id"], tool.name, call_input, arguments, tool, context)
        plan = CallPlan(
            call.id,
            call.name,
            is_read_only=bool(tool.read_only),
            lock_key=get_lock_key(tool, arguments, context),
            requires_approval=resolved is not None and self._requires_approval(call, turn),
            is_retry_safe=bool(tool.read_only or tool.options.get("idempotent")),
            # The API accepts the status `running` only for a call that the model made directly.
            is_background=bool(tool.options.get("background")) and not from_code,
            is_external=tool.is_external,
            is_delegation=isinstance(tool.function, ChildAgentHandler),
            ends_run=tool.ends_run,
        )
        if resolved is not None and (plan.requires_approval or plan.is_external or required_approval):
            plan = replace(
                plan,
                normalized_input=None if resolved.normalized_input == block["input"] else resolved.normalized_input,
                arguments=resolved.display_arguments,
                argument_digests=resolved.digests,
                generated_defaults=resolved.generated_defaults,
            )
        return PreparedCall(plan, call, from_code)

    def _make_context(self, tool: Tool[..., Any], call_id: str, turn: int) -> Context:
        environment, scope, progress = self.environment, None, None
        key_source = f"{environment.run_id}{environment.key_suffix}\n{turn}\n{call_id}"
        idempotency_key = hashlib.sha256(key_source.encode()).hexdigest()[:32]
        if (parent := environment.parent) is not None:
            scope = CallScope(parent, environment.around_calls, isinstance(tool.function, ChildAgentHandler))
            progress = Progress(parent.channel, call_id, tool.name) if parent.channel else None
        return Context(environment.deps, call_id, environment.run_id, idempotency_key, scope, progress)

    def _requires_approval(self, call: ToolCall, turn: int) -> bool:
        try:
            return bool(call.tool.requires_approval(call.arguments, call.context))
        except Exception as error:  # Fail closed: require approval if the predicate raises.
            self._log("approval_check_failed", error, turn, call.id, call.name)
            return True

    def _log(self, event: str, error: Exception, turn: int, call_id: str, name: str | None) -> None:
        log_call_event(event, error, run_id=self.environment.run_id, turn=turn, tool=name, call_id=call_id)


async def _validate[T](tool: Tool[..., Any], validate: Callable[[], T]) -> T:
    """Validation that can be slow runs in a thread, so that it cannot stall the other runs on this event loop."""
    try:
        if not tool.input_schema.may_block:
            return validate()
        with anyio.move_on_after(_VALIDATION_TIMEOUT_SECONDS):
            return await anyio.to_thread.run_sync(validate, abandon_on_cancel=True)
    except InvalidInputError as error:
        raise ToolError(f"Not run: invalid input for {tool.name}.\n{error}") from None
    raise ToolError(f"Not run: validating the input of {tool.name} took more than {_VALIDATION_TIMEOUT_SECONDS} s.")
