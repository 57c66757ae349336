"""The scripted models: a random, faulty one for the agent under test, and a fault-free one for its child agent."""

import json

import anyio

from callstream.testing import Call, Fault, HttpError, Reply, Thinking

from .facts import (
    CODE_EXECUTION,
    OVERFLOW_STOP_REASON,
    TOOL_OPTIONS,
    Attempt,
    ExpectedCall,
    find_pending_server_calls,
    list_blocks,
)
from .oracle import check_request, check_result

FAULT_KINDS = ["http", "stream", "stream", "long_text", "stop_reason"]
FALLBACK_BLOCK = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
CONTEXT_WINDOW = 200_000
CHILD_TOOL_NAMES = ["write", "write_locked", "put", "pay", "ask"]
TOOL_WEIGHTS = dict.fromkeys([*TOOL_OPTIONS, "wait", "missing"], 1)
TOOL_WEIGHTS |= {
    "put_with_approval": 2,
    "read": 8,
    "write": 4,
    "query": 2,
    "write_locked": 2,
    "put": 3,
    "pay": 3,
    "build": 3,
    "delegate": 2,
}


class ScriptedModel:
    def __init__(self, simulation):
        self.simulation, self.random = simulation, simulation.random
        self.fault_rate = self.random.choice([0.1, 0.3, 0.3, 0.8])
        self.fault_kinds = self.random.choice([FAULT_KINDS, FAULT_KINDS, [self.random.choice(FAULT_KINDS)]])
        self.full_context_rate = self.random.choice([0, 0, 0.3])
        self.repeated_input = None  # If set, every call has this invalid input.
        self.parts = []

    def make_foreign_reply(self):
        """Return a reply from another runner's history. Its call has no result, and must never run."""
        self.attempt = Attempt(self.simulation.epoch)
        self.attempt.content = [self._make_call()[1]]
        return self.attempt

    def respond(self, request):
        simulation, random, messages = self.simulation, self.random, request["messages"]
        attempt = self.attempt = Attempt(simulation.epoch, messages, anyio.current_time(), anyio.current_time())
        attempt.is_summary = "Write a summary" in list_blocks(messages)[-1][1].get("text", "")
        attempt.is_reduced = any(
            other.stop_reason == OVERFLOW_STOP_REASON for other in simulation.attempts[simulation.first_log_attempt :]
        )
        check_request(simulation, attempt)
        simulation.attempts.append(attempt)
        fault_kind = random.choice(self.fault_kinds) if random.random() < self.fault_rate else None
        if fault_kind == "http":
            return self._make_http_error()
        self.parts = []
        self._add_preamble(messages)
        stop_reason = self._add_body()
        stop_reason = self._add_fault(fault_kind) or stop_reason
        is_context_full = random.random() < self.full_context_rate
        return Reply(
            *self.parts,
            stop=stop_reason,
            usage={"input_tokens": int(0.81 * CONTEXT_WINDOW)} if is_context_full else None,
            container={"id": "container"} if random.random() < 0.05 else None,
        )

    def respond_to_child(self, request):
        simulation, blocks = self.simulation, [block for _, block in list_blocks(request["messages"])]
        task = blocks[0]["text"]
        if results := [block for block in blocks if block["type"] == "tool_result"]:
            for result in results:
                check_result(simulation, simulation.calls[result["tool_use_id"]], result, is_final=True)
            return f"Result of {task}"
        parent_call = next(call for call in simulation.calls.values() if call.input == {"task": task})
        simulation.expect(not parent_call.is_superseded, 8, f"the child of superseded {parent_call.id} sent a request")
        has_progress = any(
            call.reply.parent_call is parent_call and (call.start_epochs or call.approval_count)
            for call in simulation.calls.values()
        )
        simulation.expect(not has_progress, 3, f"the child of {parent_call.id} requested a finished reply again")
        attempt = Attempt(simulation.epoch, parent_call=parent_call, stop_reason="tool_use", is_complete=True)
        for name in self.random.sample(CHILD_TOOL_NAMES, 2):
            self._register_call(attempt, name).is_closed = True
        return [Call(call.name, call.input, id=call.id) for call in attempt.calls]

    def _make_http_error(self):
        attempt, random = self.attempt, self.random
        attempt.is_permanent_error = random.random() < 0.2
        status = random.choice([400, 401, 403] if attempt.is_permanent_error else [429, 500, 529])
        attempt.is_throttled = status in (429, 529)
        if not attempt.is_throttled or random.random() < 0.5:
            return HttpError(status)
        seconds = random.choice([1, 1, 1, 100, 400])
        self.simulation.retry_time = max(self.simulation.retry_time, anyio.current_time() + seconds)
        return HttpError(status, headers={"retry-after": str(seconds)})

    def _add_preamble(self, messages):
        simulation, random = self.simulation, self.random
        server_calls = find_pending_server_calls(messages)
        if random.random() < 0.1 and not (server_calls or simulation.uses_auto_resume):
            self.parts.append(Thinking("Declined."))
            self._add_text(simulation.make_marker())
            for _ in range(random.randrange(3)):
                self.parts.append(self._make_call()[0])
                self.attempt.calls[-1].is_invalidated = True
            self._add_block(FALLBACK_BLOCK)
        for block in server_calls:
            self._add_block({"type": f"{block['name']}_tool_result", "tool_use_id": block["id"], "content": []})
        if random.random() < 0.2:
            signature = simulation.make_marker()
            self._add_block({"type": "thinking", "thinking": "Hm.", "signature": signature}, Thinking("Hm.", signature))

    def _add_body(self):
        """Return the stop reason."""
        simulation, random = self.simulation, self.random
        # That middleware resends a truncated reply unchanged and continues pauses itself, so it gets regular replies.
        is_regular = simulation.uses_auto_resume
        weights = [1, 6, 0, 0] if self.attempt.is_summary else [110 if self.repeated_input else 10, 6, 2, 1]
        kind = random.choices(["calls", "answer", "pause", "empty"], weights)[0]
        if kind != "empty" and (kind != "calls" or random.random() < 0.5):
            self._add_text(simulation.make_marker())
        if random.random() < 0.1 and not is_regular:
            self._add_text("")
        if kind == "calls":
            for _ in range(random.choice([1, 1, 2, 3, 4])):
                part, block = self._make_call()
                if block["name"] == "query" and self.attempt.calls[-1].is_valid and not is_regular:
                    server_call = self._add_server_call("code_execution")
                    part = block = {**block, "caller": {"type": CODE_EXECUTION, "tool_id": server_call["id"]}}
                self._add_block(block, part)
            return "end_turn" if random.random() < 0.1 else "tool_use"  # Some gateways report `end_turn`.
        if kind == "pause" and not is_regular:
            if simulation.uses_server_compaction and not self.attempt.content[:-1] and random.random() < 0.7:
                self._add_block({"type": "compaction", "content": simulation.make_marker()})
                return "compaction"
            self._add_server_call("web_search")
            return "pause_turn"
        return random.choice(["end_turn", "end_turn", "stop_sequence"])

    def _add_fault(self, kind):
        """Return a replacement for the stop reason, or None."""
        random = self.random
        if kind == "long_text":
            self._add_text(self.simulation.make_marker() + "x" * random.choice([400, 1200, 1200]))
        elif kind == "stream":
            error = random.choice(["overloaded_error", "api_error", "api_error", "invalid_request_error"])
            event_count = random.randrange(4 + 3 * len(self.parts))
            fault_kind = random.choice(["drop", "end", "end", "error", "silence"])
            self.parts.append(Fault(fault_kind, after=event_count, error=error))
        elif kind == "stop_reason":
            reasons = ["max_tokens", "server_timeout", "schema_enforcement_failed", "tool_use", "end_turn"]
            reason = random.choice([*reasons, *reasons, "refusal", OVERFLOW_STOP_REASON, OVERFLOW_STOP_REASON, "novel"])
            has_server_call = any(block["type"] == "server_tool_use" for block in self.attempt.content)
            return "max_tokens" if reason == "end_turn" and has_server_call else reason  # No turn ends during one.
        return None

    def _add_block(self, block, part=None):
        self.parts.append(part or block)
        self.attempt.content.append(block)

    def _add_text(self, text):
        self.parts.append(text)
        self.attempt.content += [{"type": "text", "text": text}] if text else []

    def _add_server_call(self, name):
        block = {"type": "server_tool_use", "id": f"srvtoolu_{self.simulation.marker_count}", "name": name, "input": {}}
        self._add_block(block)
        return block

    def _register_call(self, attempt, name):
        simulation, random = self.simulation, self.random
        input = {"marker": simulation.make_marker(), "ticks": random.choice([0, 0, 1, 3, 10, 60]), "amount": 1}
        input["behavior"] = random.choices(["succeed", "reject", "crash", "hang"], [12, 1, 2, 1])[0]
        call = ExpectedCall(f"toolu_{simulation.marker_count}", name, input, attempt, is_valid=name != "missing")
        simulation.calls[call.id] = call
        attempt.calls.append(call)
        return call

    def _make_call(self):
        """Return the part for the script, and the block that belongs in the history."""
        random = self.random
        call = self._register_call(self.attempt, *random.choices([*TOOL_WEIGHTS], [*TOOL_WEIGHTS.values()]))
        text, sends_stop_event = None, True
        if self.repeated_input:
            call.name, call.input, call.is_valid = "write", self.repeated_input, False
        elif call.name == "wait":
            call.input = {"timeout_seconds": 1}
        elif call.name == "delegate":
            call.input = {"task": call.input["marker"]}
        elif random.random() < 0.2:
            input, text = call.input, json.dumps(call.input)
            call.is_valid, defect = False, 0 if self.simulation.uses_auto_resume else random.randrange(4)
            if defect == 0:
                invalid_inputs = [input | {"ticks": -1}, input | {"behavior": "?"}, {"marker": input["marker"]}, {}]
                call.input, text = random.choice(invalid_inputs), None
            elif defect == 1:
                call.input, sends_stop_event = {}, False
            else:
                too_deep = text[:-1] + ', "more": ' + "[" * 101 + "]" * 101 + "}"
                truncated = text[: random.randrange(1, len(text))]
                call.input, call.has_valid_json = {}, False
                text = random.choice([text[:-1], text[:-1], truncated, text + "}", f"[{text}]", too_deep])
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.input}
        return Call(call.name, text or call.input, id=call.id, closed=sends_stop_event), block
