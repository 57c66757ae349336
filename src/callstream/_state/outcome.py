"""What a run returns or raises."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._errors import RunError
from .._json import dump_json
from .._values import ProcessState, Result
from ..events import ApprovalNeeded
from .run import RunState
from .turns import Failure


def build_result(
    state: RunState, run_id: str, parse_output: Callable[[str], Any] | None, process_state: ProcessState | None = None
) -> Result[Any] | RunError:
    """Call this once the run is no longer running. `parse_output` is None for an agent without an output type."""
    process_state = process_state or ProcessState()
    failure, pending, output = state.get_failure(), state.get_pending_calls(), state.text
    if not (failure or pending):
        try:
            output = _get_output(state, parse_output, process_state)
        except Exception as error:  # It was valid when it arrived, so the type or a validator has changed since.
            failure = Failure(RunError, f"The stored answer fails validation against output=: {type(error).__name__}.")
    if failure:
        return build_error(state, run_id, failure, process_state)
    return Result(
        text=state.text,
        messages=state.build_messages(),
        usage=state.usage,
        stop_reason=state.stop_reason,
        run_id=run_id,
        pending=pending,
        _output=output,
        process_state=process_state,
    )


def build_error(state: RunState, run_id: str, failure: Failure, process_state: ProcessState) -> RunError:
    error = failure.error_class(failure.message, messages=state.build_messages(), usage=state.usage, run_id=run_id)
    vars(error).update(failure.attributes, tool_calls=process_state.tool_calls)
    return error


def build_pause_events(state: RunState) -> list[ApprovalNeeded]:
    """A driver emits these once the run can be resumed."""
    return [
        ApprovalNeeded(call.id, call.name, call.input, call.kind, call.arguments, call.parent_call_ids)
        for call in state.get_pending_calls()
    ]


def _get_output(state: RunState, parse_output: Callable[[str], Any] | None, process_state: ProcessState) -> Any:
    if (final := state.get_final_result()) is None:
        return parse_output(state.final_text) if parse_output else state.text
    if process_state.final_call is not None:
        return process_state.final_call.value
    if parse_output:  # Another process ran the call, so only JSON is left. The tool's value need not be of this type.
        with suppress(Exception):
            return parse_output(dump_json(final.output))
    return final.output
