"""Compare requests, histories and outcomes with the recorded facts."""

import anyio
from support import MODEL

from callstream import ContextOverflowError, LimitError, ModelError, RefusedError, Result, TruncatedError
from callstream.testing import refusal

from .facts import (
    FINAL_STOP_REASONS,
    HIDDEN,
    OVERFLOW_STOP_REASON,
    PAUSE_STOP_REASONS,
    find_markers,
    find_pending_server_calls,
    find_results,
    is_extension,
    join_text,
    list_blocks,
)

# Requests


def check_request(simulation, attempt):
    expect, messages = simulation.expect, attempt.request_messages
    replies = simulation.get_accepted_replies()
    earlier = simulation.attempts[simulation.first_prompt_attempt :]
    previous = earlier[-1] if earlier else replies[-1] if replies and not simulation.abandoned_server_calls else None
    if previous and not (
        attempt.is_reduced or previous.is_reduced or (previous.replaces_history and previous in replies)
    ):
        sent = previous.request_messages[:-1] if previous.is_summary else previous.request_messages
        expect(is_extension(messages, sent), 4, "a request changed the messages of the request before it")
    if not attempt.is_summary and not simulation.uses_server_compaction and not find_pending_server_calls(messages):
        expect(simulation.user_texts[0] in find_markers(messages), 4, "a request omitted the current prompt")
    if replies and replies[-1] in earlier and find_final_call(replies[-1].live_calls):
        is_steered = set(simulation.user_texts) - find_markers(replies[-1].request_messages)
        expect(is_steered, "of ends_run", "a request followed a successful call that ends the run")


def find_final_call(calls):
    return next((call for call in calls if call.get_option("ends_run") and call.result and not call.is_error), None)


# Histories


def check_sendable(simulation, messages):
    tools = simulation.api.requests[0]["tools"] if simulation.api.requests else []
    if abandoned := simulation.abandoned_server_calls:
        text = {"type": "text", "text": "An abandoned server call."}
        messages = [
            {"role": role, "content": [text if block in abandoned else block]} for role, block in list_blocks(messages)
        ]
    problem = refusal({"model": MODEL, "messages": messages, "tools": tools}, continuing=True)
    assert problem is None, f"invariant 4: {problem}"


def check_replies(simulation, messages, stop_time):
    """The history holds each accepted reply as it was sent, after exactly what its request held, and no other reply."""
    indexes = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    replies = [reply for reply in simulation.get_accepted_replies() if reply.content]
    if len(indexes) < len(replies) and replies[-1].epoch == simulation.epoch and replies[-1].close_time >= stop_time:
        replies.pop().is_complete = False  # It ended at the instant at which the run was stopped.
    assert len(indexes) <= len(replies), "invariant 5: a truncated or failed reply is in the history"
    assert len(indexes) == len(replies), "invariant 4: a reply was lost"
    start = 0
    for index, reply in zip(indexes, replies, strict=True):
        content = messages[index]["content"]
        if reply.is_summary:
            assert join_text(content).endswith(join_text(reply.content)), "invariant 4: a summary was changed"
        else:
            assert content == reply.content, "invariant 4: a reply was changed"
        if reply.request_messages and not reply.is_reduced:
            # After a summary, a request turns the result of an earlier background call into text.
            summarize = find_markers if start or simulation.abandoned_server_calls else list_blocks
            is_same = summarize(messages[start:index]) == summarize(reply.request_messages)
            assert is_same, "invariant 4: a request differs from the history since the last summary"
        start = index if reply.replaces_history else start


def check_history(simulation, messages, outcome):
    """The history can be sent, and reports what happened to each call."""
    check_sendable(simulation, messages)
    assert HIDDEN not in str(messages), "invariant 7: the model received an exception's message"
    is_finished = isinstance(outcome, Result) and not outcome.pending
    results, replies = find_results(messages), simulation.get_accepted_replies()
    for call in simulation.calls.values():
        if call.reply not in replies or call.is_invalidated:
            assert call.id not in results, "invariant 2: the history has a result from a discarded reply"
        elif call.name != "wait":
            is_current = call.reply in simulation.attempts[simulation.first_prompt_attempt :]
            check_result(simulation, call, results[call.id], is_final=is_finished and is_current)
    assert not simulation.violations, simulation.violations[0]
    if is_finished:
        texts = dict.fromkeys(block.get("text") for role, block in list_blocks(messages) if role == "user")
        user_texts = [text for text in texts if text in simulation.user_texts]
        assert user_texts == simulation.user_texts, "invariant 4: a user message was lost or reordered"


def check_result(simulation, call, result, *, is_final):
    """`is_final` means that the call can no longer be waiting for its turn."""
    text, is_error = result["content"], bool(result.get("is_error") or result.get("status") == "failed")
    description = f"the result of {call.id} is {text!r}"
    has_edit_note = text.startswith("The user changed the input")
    simulation.expect(has_edit_note == bool(call.edited_input), 8, f"{description}, for edit {call.edited_input}")
    text = text.partition("\n\n")[2] if has_edit_note else text
    if call.result and call.is_accepted:
        simulation.expect(text.startswith(call.result) and is_error == call.is_error, 4, description)
        return
    if call.start_epochs and call.is_accepted:
        prefixes = ["Outcome unknown", "Stopped: the agent" if call.name == "delegate" else "Timed out"]
    elif call.is_denied:
        prefixes = ["Not run: the user denied"]
    else:
        prefixes = ["Not run", "There is no tool"]
        if is_final and call.is_valid and call.is_accepted:
            prefixes = ["Not run: the run reached its limit"] if simulation.limits.tool_calls else []
            prefixes += ["Not run: the value of"] if call.approval_count > 1 else []
        # A start is recorded before the journal write and the wait for a lock, and a stop can come in between.
        if simulation.was_interrupted and (simulation.journal or call.get_option("lock")):
            prefixes.append("Outcome unknown")
    simulation.expect(is_error and text.startswith(tuple(prefixes)), 4, description)


# Outcomes


def check_outcome(simulation, outcome):
    """An answer is complete. An error has a cause, and is raised only after recovery was tried."""
    limits, attempts = simulation.limits, simulation.attempts[simulation.first_prompt_attempt :]
    last = attempts[-1] if attempts else None
    match outcome:
        case Result(pending=[]):
            check_answer(outcome, [attempt for attempt in attempts if not attempt.is_summary])
        case Result():
            pass  # The user checks each pending call.
        case RefusedError():
            assert last.stop_reason == "refusal"
        case TruncatedError():
            is_at_ceiling = simulation.api.requests[-1]["max_tokens"] == limits.max_tokens_ceiling
            assert last.stop_reason == "max_tokens" and (is_at_ceiling or limits.output_tokens), "no retry was made"
        case LimitError() if "run_timeout" in str(outcome):
            assert anyio.current_time() >= simulation.get_deadline()
        case LimitError():
            name = next((name for name in ("turns", "tool_calls", "output_tokens") if name in str(outcome)), None)
            assert getattr(limits, name) not in (None, 100) if name else "repeating" in str(outcome)
        case ContextOverflowError():
            assert last.stop_reason == OVERFLOW_STOP_REASON
        case ModelError():
            check_model_error(simulation, outcome)
        case _:
            assert last.stop_reason == "novel" and "novel" in str(outcome)
    for attempt in attempts[:-1]:
        is_permanent = attempt.is_permanent_error or attempt.has_incomplete_call
        assert not (is_permanent and attempt.epoch == simulation.epoch), "a permanent error was retried"


def check_answer(result, attempts):
    last = attempts[-1]
    assert last.is_accepted, "invariant 5: a discarded reply was returned as the answer"
    if final_call := find_final_call(last.live_calls):
        assert result.output == final_call.result, "invariant 5: the output is not that of the call that ended the run"
        return
    is_finished = last.stop_reason in FINAL_STOP_REASONS and not last.runs_calls
    assert is_finished, "invariant 5: an unfinished reply was returned as the answer"
    turn = [last]
    for earlier in reversed([attempt for attempt in attempts[:-1] if attempt.is_accepted]):
        if earlier.stop_reason not in PAUSE_STOP_REASONS:
            break
        turn.insert(0, earlier)
    assert result.text == "".join(join_text(reply.content) for reply in turn), "invariant 5: the text is incomplete"


def check_model_error(simulation, error):
    limits, failures, start_time = simulation.limits, [], simulation.epoch_start_time
    for attempt in simulation.attempts:
        if attempt.epoch == simulation.epoch and attempt.is_accepted:
            failures, start_time = [], attempt.close_time
        elif attempt.epoch == simulation.epoch:
            failures.append(attempt)
    retried_stop_reasons = ("server_timeout", "schema_enforcement_failed")
    failure_count = sum(
        not attempt.is_throttled
        and (
            not attempt.is_complete
            or attempt.stop_reason in retried_stop_reasons
            or (attempt.stop_reason == "tool_use" and not attempt.is_summary)
        )
        for attempt in failures
    )
    assert failure_count <= limits.retries + 1, "there were more attempts than Limits.retries allows"
    if "retry_timeout" in str(error):
        next_attempt_time = max(simulation.retry_time, anyio.current_time() + 1)
        assert next_attempt_time - start_time >= limits.retry_timeout, "it did not wait for Limits.retry_timeout"
    elif limits.retries:
        is_permanent = failures[-1].is_permanent_error or failures[-1].has_incomplete_call
        assert is_permanent or failure_count > limits.retries, "a transient error was not retried"
