"""A user who runs, streams, steers, cancels, decides, redeploys, resumes and sends follow-up prompts."""

import asyncio
import copy
import math
from contextlib import suppress

import anyio
from anthropic.types.beta import BetaToolUseBlock

from callstream import Approve, Deny, Result, RunError, ToolResult, events

from . import oracle
from .clock import TICK
from .facts import find_pending_server_calls, join_text
from .tools import VERSIONS

HANG_SECONDS = 10**6


class UserAbort(Exception):
    """Raised by the user's code inside `async with`."""


class User:
    def __init__(self, simulation, backend, coverage):
        self.simulation, self.random, self.backend, self.coverage = simulation, simulation.random, backend, coverage
        self.pending_calls = []

    async def run_conversation(self):
        simulation, random, history = self.simulation, self.random, []
        uses_conversation_id = simulation.journal and random.random() < 0.5
        if not uses_conversation_id and random.random() < 0.2:
            simulation.history_replies = [reply := simulation.model.make_foreign_reply()]
            history = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": reply.content}]
        for number in range(random.randint(1, 3)):
            prompt, earlier_replies, superseded = (
                simulation.make_marker(),
                simulation.history_replies,
                self.pending_calls,
            )
            simulation.model.repeated_input = {"marker": simulation.make_marker()} if random.random() < 0.05 else None
            simulation.user_texts, simulation.first_prompt_attempt = [prompt], len(simulation.attempts)
            for call in simulation.calls.values():
                call.is_superseded = True
            if uses_conversation_id:
                self.run_id, simulation.abandoned_server_calls = "conversation", find_pending_server_calls(history)
                outcome, messages = await self.run_once("run", "stream", prompt, conversation_id=self.run_id)
                await self.check_superseded_calls(superseded)
            else:
                self.run_id, simulation.first_log_attempt = f"run-{number}", len(simulation.attempts)
                argument = copy.deepcopy(history)
                if argument and not number:
                    argument[1]["content"] = [BetaToolUseBlock(**block) for block in argument[1]["content"]]
                original = copy.deepcopy(argument)
                outcome, messages = await self.run_once("run", "stream", prompt, history=argument, run_id=self.run_id)
                assert argument == original, "invariant 4: the caller's history was changed"
            messages = await self.resume_repeatedly(outcome, messages)
            if messages is None:  # Cancelled with no stream and no journal, so there is no history to continue.
                simulation.history_replies = earlier_replies
            else:
                history = messages

    async def resume_repeatedly(self, outcome, messages):
        simulation, random = self.simulation, self.random
        for _ in range(5):
            is_resumable = outcome.pending if isinstance(outcome, Result) else simulation.journal
            if not is_resumable or random.random() < 0.15:
                break
            if random.random() < 0.4:
                simulation.deploy_tools(random.choice(VERSIONS))
            run = self.run_id if simulation.journal else outcome
            if self.pending_calls and random.random() < 0.2:
                await self.check_invalid_decision(run, random.choice(self.pending_calls))
            decisions = {call.id: self.decide_call(call) for call in self.pending_calls if random.random() < 0.9}
            outcome, messages = await self.run_once("resume", "resume_stream", run, decisions=decisions)
        return messages

    # Decisions

    def get_expected_call(self, pending):
        return self.simulation.calls[pending.id.rpartition("/")[2]]

    def decide_call(self, pending):
        call, random = self.get_expected_call(pending), self.random
        if random.random() < 0.2:
            call.is_denied = True
            return Deny(self.simulation.make_marker())
        if pending.kind == "external":
            call.result, call.is_error = self.simulation.make_marker(), random.random() < 0.2
            self.coverage["external result"] += 1
            return ToolResult(call.result, is_error=call.is_error)
        call.approved_arguments, call.approval_count = [dict(pending.arguments)], call.approval_count + 1
        if random.random() < 0.7:
            return Approve()
        amount = pending.input["amount"] + 1
        call.edited_input = pending.input | {"amount": amount}
        # The edit covers the value that it states, and that value under the validator whose effect was shown.
        validated_amount = amount * pending.arguments["amount"] // pending.input["amount"]
        call.approved_arguments = [pending.arguments | {"amount": value} for value in (amount, validated_amount)]
        self.coverage["edit"] += 1
        return Approve(input=call.edited_input)

    async def check_invalid_decision(self, run, pending):
        decisions = [ToolResult("x"), Approve(input=pending.input | {"ticks": -1})]
        if pending.kind == "external":
            decisions = [Approve(input=pending.input | {"amount": 0})]
        await self.check_rejection(run, pending.id, self.random.choice(decisions), pending.id)

    async def check_superseded_calls(self, superseded):
        for pending in superseded:
            self.coverage["superseded"] += 1
            await self.check_rejection(self.run_id, pending.id, Approve(), "superseded")

    async def check_rejection(self, run, call_id, decision, expected_text):
        error_message = ""
        try:
            await self.simulation.agent.resume(run, decisions={call_id: decision}, deps=self.simulation)
        except (ValueError, RunError) as error:
            error_message = str(error) if isinstance(error, ValueError) else ""
        assert expected_text in error_message, f"invariant 8: {decision} on {call_id} was not rejected"

    def check_pending_call(self, pending):
        simulation, call = self.simulation, self.get_expected_call(pending)
        assert not call.is_superseded, "invariant 8: a call is still pending after a new prompt"
        assert call.is_valid and call.is_accepted, "invariant 1: an invalid call is pending"
        assert call.get_option(pending.kind) and not (call.is_denied or call.result), "a decided call is pending"
        assert pending.input == (call.edited_input or call.input), "invariant 8: a pending call has other input"
        parent_call = call.reply.parent_call
        assert pending.parent_call_ids == ((parent_call.id,) if parent_call else ())
        self.coverage["pending in a child"] += bool(parent_call)
        if pending.kind == "external" and call.get_option("approval"):
            assert pending.arguments in call.approved_arguments, "invariant 8: an external call has unapproved values"
        elif call.approved_arguments:
            has_changed = pending.arguments not in call.approved_arguments or call.edited_input
            assert has_changed and simulation.deployment_count > 1, "an approval was lost"
            call.approved_arguments = []
            self.coverage["approval voided"] += 1

    # One run or resume

    async def run_once(self, method_name, streaming_method_name, *arguments, **options):
        """Return the result or error, which is None if the user stopped the run, and the history."""
        simulation, random = self.simulation, self.random
        simulation.epoch, simulation.epoch_start_time = simulation.epoch + 1, anyio.current_time()
        self.stream, self.stop_time, task_count = None, math.inf, len(anyio.get_running_tasks())
        timeout = random.choice([1, 2, 3, 5, 8, 13, 21, 34, 55, 89]) * TICK if random.random() < 0.25 else HANG_SECONDS
        outcome, options["deps"] = None, simulation

        async def call_agent():
            if random.random() < 0.4:
                return await getattr(simulation.agent, method_name)(*arguments, **options)
            return await self.read_stream(getattr(simulation.agent, streaming_method_name)(*arguments, **options))

        try:
            if self.backend == "asyncio" and random.random() < 0.5:
                async with asyncio.timeout(timeout):
                    outcome = await call_agent()
            else:
                with anyio.fail_after(timeout):
                    outcome = await call_agent()
        except RunError as error:
            outcome = error
        except TimeoutError:
            assert timeout < HANG_SECONDS, "the run hung"
            self.stop_time = min(self.stop_time, simulation.epoch_start_time + timeout)
        except UserAbort:
            pass
        await self.check_cleanup(min(self.stop_time, simulation.epoch_start_time + timeout), task_count)
        return outcome, await self.check_epoch(outcome)

    async def check_cleanup(self, stop_time, task_count):
        simulation = self.simulation
        assert not simulation.violations, simulation.violations[0]
        for refusal in simulation.api.refusals + simulation.child_api.refusals:
            raise AssertionError(f"invariant 4: {refusal}")
        stop_time = stop_time if self.stream else min(stop_time, simulation.get_deadline())
        assert anyio.current_time() <= stop_time + 4 * TICK, "the run was slow to stop"
        assert not (simulation.running_calls or simulation.open_response_count), "a handler or a response was leaked"
        assert not (simulation.journal and simulation.journal.claimed_run_ids), "the run is still claimed"
        await anyio.sleep(TICK)  # The event loop finalizes the transport's generators.
        assert len(anyio.get_running_tasks()) == task_count, "a task was leaked"

    async def check_epoch(self, outcome):
        """Return the history."""
        simulation, journal = self.simulation, self.simulation.journal
        has_timed_out = anyio.current_time() > simulation.get_deadline()
        simulation.was_interrupted |= outcome is None or has_timed_out
        messages = outcome.messages if outcome else self.stream.messages if self.stream else None
        self.pending_calls = outcome.pending if isinstance(outcome, Result) else []
        if journal:
            stored, stored_pending = await journal.transcript(self.run_id), await journal.pending(self.run_id)
            assert messages in (None, stored), "invariant 4: the journal has a different history"
            assert self.pending_calls == stored_pending or not isinstance(outcome, Result)
            messages, self.pending_calls = stored, stored_pending
        if messages:
            oracle.check_replies(simulation, messages, min(self.stop_time, simulation.get_deadline()))
            oracle.check_history(simulation, messages, outcome)
        if outcome:
            oracle.check_outcome(simulation, outcome)
        for pending in self.pending_calls:
            self.check_pending_call(pending)
        simulation.history_replies = simulation.get_accepted_replies()
        self.record_coverage(outcome)
        return messages

    def record_coverage(self, outcome):
        name = type(outcome).__name__ if outcome else "stopped"
        if isinstance(outcome, Result):
            name = "paused" if outcome.pending else "answered" if outcome.output == outcome.text else "ends_run"
        self.coverage["run_timeout" if isinstance(outcome, RunError) and "run_timeout" in str(outcome) else name] += 1
        for reply in self.simulation.history_replies:
            if reply.epoch == self.simulation.epoch and reply.replaces_history:
                self.coverage["summary" if reply.is_summary else "server summary"] += 1

    async def read_stream(self, streamed):
        simulation, random = self.simulation, self.random
        remaining_event_count = random.randrange(1, 41) if random.random() < 0.25 else math.inf
        is_slow, displayed_text = random.random() < 0.3, ""
        async with streamed as run:
            self.stream = run
            async for event in run:
                displayed_text = handle_event(event, displayed_text)
                if random.random() < 0.1:
                    oracle.check_sendable(simulation, run.messages)
                if random.random() < 0.015:
                    with suppress(RuntimeError):  # The run has ended.
                        run.send(text := simulation.make_marker())
                        simulation.user_texts.append(text)
                if not (remaining_event_count := remaining_event_count - 1):
                    self.stop_time = anyio.current_time()
                    if random.random() < 0.5:
                        raise UserAbort
                    return None
                if is_slow:
                    await anyio.sleep(random.choice([0, 1, 4]) * TICK)
        return run.result


def handle_event(event, displayed_text):
    """Return the text now displayed. Mutating an event must affect no call and no history."""
    match event:
        case events.TextDelta(text):
            return displayed_text + text
        case events.ReplyDiscarded():
            return ""
        case events.ReplyFinished(content=content):
            assert displayed_text == join_text(content), "invariant 6: the displayed text is not the accepted text"
            for block in content:
                block.get("input", {}).clear()
            return ""
        case events.ToolInputDelta() if event.is_finished():
            with suppress(AttributeError):
                event.snapshot.clear()
        case events.ToolStarted(input=input):
            input.clear()
        case events.ApprovalNeeded():
            event.input.clear()
            event.arguments.clear()
    return displayed_text
