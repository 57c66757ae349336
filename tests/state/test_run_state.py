"""`RunState`, driven by lists of records."""

from dataclasses import replace

import pytest
from anthropic.types.beta import BetaStopReason

from callstream import Limits, Usage, events
from callstream._state import records as r
from callstream._state.run import RunState
from callstream._state.stop_reasons import ACTIONS

SETTINGS = r.RunSettings(Limits(), context_windows=(200_000,))
STARTED = r.RunStarted([], "Go.", SETTINGS)
REQUEST = r.SendRequest()
OVERLOADED = r.RequestFailed("overloaded_error", "Overloaded.", True, throttle="overload", waited_seconds=6)


def replay_records(*records):
    state = RunState()
    for record in records:
        state.apply(record)
    return state


def make_reply(*plans):
    content = [{"type": "tool_use", "id": plan.id, "name": plan.name, "input": {}} for plan in plans]
    return r.ReplyReceived(content, "tool_use", Usage(requests=1), plans, runs_calls=True)


def make_plan(call_id, **fields):
    return r.CallPlan(call_id, "pay", **fields)


def make_started(**limits):
    return replace(STARTED, settings=replace(SETTINGS, limits=Limits(**limits)))


def get_results(state):
    return [block["content"] for block in state.build_messages()[-1]["content"]]


def test_every_stop_reason_of_the_sdk_has_an_action():
    assert set(BetaStopReason.__args__) <= ACTIONS.keys()


def test_apply_returns_the_events_of_its_record():
    state = replay_records(STARTED, REQUEST)
    emitted = state.apply(make_reply(make_plan("a", rejection_message="Invalid.")))
    assert [type(event) for event in emitted] == [events.ReplyFinished, events.ToolFinished]
    assert state.apply(REQUEST) == []


def test_resume_skips_finished_calls():
    reply = make_reply(make_plan("a"), make_plan("b"))
    state = replay_records(
        STARTED, REQUEST, reply, r.RunCall("a"), r.CallFinished("a", "Paid."), r.RunResumed(SETTINGS)
    )
    assert state.get_next_steps() == [r.RunCall("b")]


@pytest.mark.parametrize("loss", [r.RunResumed(SETTINGS), r.CallInterrupted("a")], ids=["owner", "worker"])
@pytest.mark.parametrize("is_retry_safe", [False, True])
def test_a_lost_call_restarts_only_if_it_is_retry_safe(loss, is_retry_safe):
    state = replay_records(
        STARTED, REQUEST, make_reply(make_plan("a", is_retry_safe=is_retry_safe)), r.RunCall("a"), loss
    )
    assert state.get_next_steps() == [r.RunCall("a") if is_retry_safe else REQUEST]


def test_a_retry_safe_call_is_attempted_three_times():
    attempt = r.RunCall("a"), r.CallInterrupted("a")
    state = replay_records(STARTED, REQUEST, make_reply(make_plan("a", is_retry_safe=True)), *attempt * 3)
    assert state.get_next_steps() == [REQUEST] and get_results(state)[0].startswith("Outcome unknown")


@pytest.mark.parametrize(
    "recovery",
    [
        [r.RunResumed(SETTINGS, [make_plan("a", requires_approval=True)])],
        [r.RunCall("a"), r.CallReplanned(make_plan("a", requires_approval=True))],
    ],
    ids=["new owner", "another worker"],
)
def test_a_newly_required_approval_pauses_the_run(recovery):
    state = replay_records(STARTED, REQUEST, make_reply(make_plan("a")), *recovery)
    assert state.status == "paused" and [call.id for call in state.get_pending_calls()] == ["a"]


def test_calls_with_one_lock_key_start_in_order():
    plans = make_plan("a", lock_key="k"), make_plan("b", lock_key="k"), make_plan("c")
    state = replay_records(STARTED, REQUEST, make_reply(*plans))
    assert state.get_next_steps() == [r.RunCall("a"), r.RunCall("c")]


def test_only_leading_read_only_calls_start_while_the_reply_streams():
    plans = make_plan("a", is_read_only=True), make_plan("b"), make_plan("c", is_read_only=True)
    state = replay_records(STARTED, REQUEST, *map(r.CallParsed, plans))
    assert state.get_next_steps() == [r.RunCall("a")]
    state.apply(r.RunCall("a"))
    state.apply(r.RequestFailed("connection_error", "Dropped.", True))
    assert not state.is_active("a")


def test_throttling_spends_the_retry_timeout_and_not_the_retries():
    started = make_started(retries=1, retry_timeout=30)
    assert replay_records(started, *[REQUEST, OVERLOADED] * 4).get_next_steps() == [REQUEST]
    assert "retry_timeout" in replay_records(started, *[REQUEST, OVERLOADED] * 5).get_failure().message


@pytest.mark.parametrize(("retry_after", "status"), [(200, "running"), (301, "failed")])
def test_retry_after_is_obeyed_in_full_or_fails_at_once(retry_after, status):
    state = replay_records(STARTED, REQUEST, replace(OVERLOADED, retry_after_seconds=retry_after, waited_seconds=0))
    assert state.status == status
    if status == "running":
        state.apply(REQUEST)
        assert state.build_request_task().options.delay_seconds == retry_after


def test_ten_seconds_of_overload_move_the_run_to_the_next_model_for_good():
    started = replace(STARTED, settings=replace(SETTINGS, context_windows=(200_000, 200_000)))
    state = replay_records(started, REQUEST, OVERLOADED, REQUEST)
    assert state.build_request_task().options.model_index == 0
    for record in (OVERLOADED, REQUEST, make_reply(make_plan("a", rejection_message="Invalid.")), REQUEST):
        state.apply(record)
    assert state.build_request_task().options.model_index == 1


def test_a_child_obeys_the_smaller_of_its_own_and_the_shared_limit():
    state = replay_records(make_started(output_tokens=500), r.BudgetShared(output_tokens=80), REQUEST)
    assert state.build_request_task().options.remaining_output_tokens == 80
    state.apply(r.BudgetShared(output_tokens=900))
    assert state.get_shared_budget().output_tokens == 500


def test_a_timeout_stops_every_step():
    reply = make_reply(make_plan("a", lock_key="k"), make_plan("b", lock_key="k"))
    state = replay_records(make_started(run_timeout=1), REQUEST, reply, r.RunCall("a"), r.RunTimedOut())
    assert (state.status, state.get_next_steps(), state.is_active("a")) == ("failed", [], False)
    assert [text.partition(":")[0] for text in get_results(state)] == ["Outcome unknown", "Not run"]


def test_a_result_that_arrives_with_the_timeout_is_kept():
    records = REQUEST, make_reply(make_plan("a")), r.RunCall("a"), r.RunTimedOut(), r.CallFinished("a", "Paid.")
    assert get_results(replay_records(make_started(run_timeout=1), *records)) == ["Paid."]


def test_a_stop_fails_the_run_and_its_pending_calls_stay_unapprovable():
    reply = make_reply(make_plan("a"), make_plan("b", requires_approval=True))
    state = replay_records(STARTED, r.PromptIdentified("m1"), REQUEST, reply, r.RunCall("a"), r.RunStopped())
    assert (state.status, state.get_next_steps(), state.is_active("a")) == ("failed", [], False)
    assert [text.partition(":")[0] for text in get_results(state)] == ["Outcome unknown", "Not run"]
    state.apply(r.RunResumed(SETTINGS))
    with pytest.raises(ValueError, match="No call 'b' is waiting"):
        state.select_new_decisions([r.CallDecided("b", "approve")])


def test_a_stop_after_the_answer_changes_nothing():
    answer = r.ReplyReceived([{"type": "text", "text": "Done."}], "end_turn")
    assert replay_records(STARTED, REQUEST, answer, r.RunStopped()).status == "finished"


@pytest.mark.parametrize(("was_delegation", "step"), [(True, r.RunCall("a")), (False, REQUEST)])
def test_a_lost_call_continues_only_if_it_started_as_a_child_agent(was_delegation, step):
    reply, current = make_reply(make_plan("a", is_delegation=was_delegation)), make_plan("a", is_delegation=True)
    state = replay_records(STARTED, REQUEST, reply, r.RunCall("a"), r.RunResumed(SETTINGS, [current]))
    assert state.get_next_steps() == [step]
