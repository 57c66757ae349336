"""AG-UI's run input and events. A step is one assistant message, preceded by at most one reasoning message."""

import itertools
from collections.abc import Iterator

from ag_ui import core
from pydantic import BaseModel, Field, StrictBool

from .._json import Json, dump_json
from .._values import Approve, Deny, ToolResult
from ._commands import (
    Command,
    RequestError,
    UserMessage,
    make_attachment_error,
    make_image_block,
    make_user_message,
    validate_input,
)
from ._encoder import Events, SentPart, SentStep, TurnEncoder
from ._turns import CallPart, CallState, TextPart, Turn
from ._view import ConversationView

_RESULT_STATES = ("succeeded", "failed", "denied", "outcome_unknown", "not_run")
_EVENT_PREFIXES = {"text": "TEXT_MESSAGE", "reasoning": "REASONING_MESSAGE"}
_ROLES = {"text": "assistant", "reasoning": "reasoning"}
_RESPONSE_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class _Answer(BaseModel):
    approved: StrictBool
    reason: str | None = None
    edited_arguments: object = Field(None, alias="editedArgs")


def build_command(request: core.RunAgentInput) -> Command:
    messages = [message for message in request.messages if message.role in ("user", "assistant", "tool")]
    last = messages[-1] if messages else None
    command = Command(_read_user_message(last) if isinstance(last, core.UserMessage) else None)
    for entry in request.resume or ():
        command.approvals[entry.interrupt_id] = _read_answer(entry)
    for message in itertools.takewhile(lambda message: message.role != "user", reversed(messages)):
        if isinstance(message, core.ToolMessage):
            content = message.content if isinstance(message.content, str) else _join_text(message.content)
            command.results.setdefault(message.tool_call_id, ToolResult(message.error or content, bool(message.error)))
    return command


def _read_answer(entry: core.ResumeEntry) -> Approve | Deny:
    if entry.status == "cancelled":
        return Deny()
    answer = validate_input(_Answer, entry.payload, "payload")
    if answer.approved and answer.edited_arguments is not None:
        raise RequestError(400, "editedArgs is not supported. Approve the call as it is, or deny it with a reason.")
    return Approve() if answer.approved else Deny(answer.reason or "")


def _read_user_message(message: core.UserMessage) -> UserMessage:
    parts = [core.TextPart(text=message.content)] if isinstance(message.content, str) else message.content
    return make_user_message(message.id, [*map(_read_part, parts)], is_edit_if_known=True)


def _read_part(part: core.ContentPart) -> Json:
    match part:
        case core.TextPart(text=text):
            return {"type": "text", "text": text}
        case core.ImagePart(source=core.UrlSource(value=url)):
            return make_image_block(url)
        case core.ImagePart(source=core.DataSource(value=data, mime_type=media_type)):
            return make_image_block(f"data:{media_type};base64,{data}")
    raise make_attachment_error()


def _join_text(parts: list[core.ContentPart]) -> str:
    if not all(isinstance(part, core.TextPart) for part in parts):
        raise RequestError(400, "The content of a tool message must be text.")
    return "\n".join(part.text for part in parts if isinstance(part, core.TextPart))


def build_run_event(event_type: str, request: core.RunAgentInput) -> Json:
    return {"type": event_type, "threadId": request.thread_id, "runId": request.run_id}


class AgUiEncoder(TurnEncoder):
    def __init__(self, view: ConversationView, request: core.RunAgentInput) -> None:
        super().__init__(view)
        self._request = request
        self._client_message_ids = {message.id for message in request.messages}
        self._reasoning_id = next((message.id for message in request.messages if message.role == "reasoning"), None)
        step_count = 0
        while _get_message_id("assistant", self.turn, step_count) in self._client_message_ids:
            step_count += 1
        self.skip_steps(step_count, view.calls)

    def start_stream(self) -> Events:
        yield build_run_event("RUN_STARTED", self._request) | {"protocolVersion": core.PROTOCOL_VERSION}
        yield self._build_snapshot()

    def finish_stream(self) -> Events:
        outcome: Json = {"type": "cancelled" if self.turn.status == "stopped" else "success"}
        if self.turn.status == "paused":
            yield self._build_snapshot()  # It replaces the model's input with the exact arguments.
            calls = [(call, call.get_state("paused")) for call in self.turn.get_calls()]
            if interrupts := [_build_interrupt(call) for call, state in calls if state == "approval"]:
                outcome = {"type": "interrupt", "interrupts": interrupts}
            else:
                outcome["pendingToolCallIds"] = [call.id for call, state in calls if state == "external"]
        yield build_run_event("RUN_FINISHED", self._request) | {"outcome": outcome}

    def fail_stream(self, message: str) -> Events:
        yield {"type": "RUN_ERROR", "message": message}

    def update_metadata(self, metadata: Json) -> Events:
        yield {"type": "CUSTOM", "name": "status", "value": metadata}

    def retract_step(self, step_index: int, step: SentStep) -> Events:
        for sent in step.parts.values():  # The client rejects RUN_FINISHED while any part is open.
            if not sent.is_closed:
                yield from self._end_part(step_index, sent.part)
        yield self._build_snapshot()

    def open_part(self, step_index: int, part: TextPart | CallPart) -> Events:
        if isinstance(part, CallPart):
            event = {"type": "TOOL_CALL_START", "toolCallId": part.id, "toolCallName": part.name}
            yield event | {"parentMessageId": _get_message_id("assistant", self.turn, step_index)}
            return
        event = self._build_text_event(step_index, part, "START") | {"role": _ROLES[part.kind]}
        if part.kind == "reasoning":
            self._reasoning_id = event["messageId"]
            yield {"type": "REASONING_START", "messageId": event["messageId"]}
        yield event

    def extend_part(self, step_index: int, part: TextPart | CallPart, delta: str) -> Events:
        if isinstance(part, CallPart):
            yield {"type": "TOOL_CALL_ARGS", "toolCallId": part.id, "delta": delta}
        else:
            yield self._build_text_event(step_index, part, "CONTENT") | {"delta": delta}

    def close_part(self, step_index: int, sent: SentPart) -> Events:
        if isinstance(sent.part, CallPart) and not sent.fragment_count:
            yield from self.extend_part(step_index, sent.part, dump_json(sent.part.input))
        yield from self._end_part(step_index, sent.part)

    def update_call(self, step_index: int, call: CallPart, state: CallState) -> Events:
        if state in _RESULT_STATES:
            result = _build_result(self.turn, step_index, call, state)
            if result["id"] not in self._client_message_ids:
                self._client_message_ids.add(result["id"])
                fields = {key: result[key] for key in ("toolCallId", "content", "metadata")}
                yield {"type": "TOOL_CALL_RESULT", "messageId": result["id"]} | fields

    def report_progress(self, call: CallPart, progress: Json) -> Events:
        yield {"type": "CUSTOM", "name": "progress", "value": {"toolCallId": call.id} | progress}

    def _build_text_event(self, step_index: int, part: TextPart, suffix: str) -> Json:
        message_id = _get_message_id(_ROLES[part.kind], self.turn, step_index)
        return {"type": f"{_EVENT_PREFIXES[part.kind]}_{suffix}", "messageId": message_id}

    def _end_part(self, step_index: int, part: TextPart | CallPart) -> Events:
        if isinstance(part, CallPart):
            yield {"type": "TOOL_CALL_END", "toolCallId": part.id}
            return
        yield (event := self._build_text_event(step_index, part, "END"))
        if part.kind == "reasoning":
            yield event | {"type": "REASONING_END"}

    def _build_snapshot(self) -> Json:
        """The earlier turns, and as much of this one as the client has received and may keep."""
        messages = [message for turn in self.earlier_turns for message in _build_messages(turn, len(turn.steps))]
        current = [*_build_messages(self.turn, len(self.sent_steps))]
        unsent_ids = {message["id"] for message in current if message["role"] == "tool"} - self._client_message_ids
        messages += (message for message in current if message["id"] not in unsent_ids)
        # Results of a retracted step are sent again with its retry.
        self._client_message_ids = {message["id"] for message in messages}
        if self._reasoning_id is not None and not any(message["role"] == "reasoning" for message in messages):
            # The client removes reasoning messages only if the snapshot has one.
            messages.append({"id": self._reasoning_id, "role": "reasoning", "content": ""})
        return {"type": "MESSAGES_SNAPSHOT", "messages": messages}


def _get_message_id(role: str, turn: Turn, step_index: int) -> str:
    return f"{role}-{turn.index}-{step_index}"


def _build_messages(turn: Turn, step_count: int) -> Iterator[Json]:
    is_plain_text = [block["type"] for block in turn.prompt] == ["text"]
    content = turn.prompt[0]["text"] if is_plain_text else [*map(_build_user_part, turn.prompt)]
    yield {"id": turn.message_id, "role": "user", "content": content}
    for index, step in enumerate(turn.steps[:step_count]):
        calls = [part for part in step.parts if isinstance(part, CallPart)]
        for kind, role in reversed(_ROLES.items()):
            text = "".join(part.text for part in step.parts if isinstance(part, TextPart) and part.kind == kind)
            fields: Json = {"content": text} if text else {}
            if calls and role == "assistant":
                fields["toolCalls"] = [*map(_build_call, calls)]
            if fields:
                yield {"id": _get_message_id(role, turn, index), "role": role} | fields
        for call in calls:
            if (state := call.get_state(turn.status)) in _RESULT_STATES:
                yield _build_result(turn, index, call, state)


def _build_user_part(block: Json) -> Json:
    if block["type"] != "image":
        return {"type": "text", "text": block.get("text", "")}
    if "url" in (source := block["source"]):
        return {"type": "image", "source": {"type": "url", "value": source["url"]}}
    return {"type": "image", "source": {"type": "data", "value": source["data"], "mimeType": source["media_type"]}}


def _build_call(call: CallPart) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": dump_json(call.input)}}


def _build_result(turn: Turn, step_index: int, call: CallPart, state: CallState) -> Json:
    message = {"id": f"{_get_message_id('tool', turn, step_index)}-{call.id}", "role": "tool", "toolCallId": call.id}
    return message | {"content": call.get_output_text(state), "metadata": {"outcome": state}}


def _build_interrupt(call: CallPart) -> Json:
    interrupt = {"id": call.approval_id, "reason": "tool_call", "toolCallId": call.id}
    return interrupt | {"responseSchema": _RESPONSE_SCHEMA, "metadata": {"name": call.name, "arguments": call.input}}
