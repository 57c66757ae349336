"""The AI SDK's UI messages and UI message stream."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, StrictBool
from pydantic.alias_generators import to_camel

from .._json import Json
from .._values import Approve, Deny, ToolResult
from ._commands import (
    REWRITE_MESSAGE,
    Command,
    RequestError,
    make_attachment_error,
    make_image_block,
    make_user_message,
    validate_input,
)
from ._encoder import Events, SentPart, SentStep, TurnEncoder
from ._turns import CallPart, CallState, TextPart, Turn
from ._view import ConversationView

_AUTOMATIC_APPROVAL_SUFFIX = ":automatic"
_FINISH_REASONS = {"finished": "stop", "paused": "tool-calls"}


class _Model(BaseModel, alias_generator=to_camel):
    pass


class _Approval(_Model):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class _Part(_Model):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    tool_call_id: str = ""
    state: str = ""
    approval: _Approval | None = None
    output: Any = None
    error_text: str | None = None
    preliminary: bool | None = None


class _Message(_Model):
    id: str = ""
    role: str
    parts: list[_Part]


class VercelRequest(_Model):
    id: str
    messages: list[Json]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None

    def read_message(self) -> _Message:
        """Returns the one message that the request is about. The others are not even validated."""
        if self.trigger == "regenerate-message":
            raise RequestError(400, REWRITE_MESSAGE)
        if not self.messages:
            raise RequestError(400, "messages is empty.")
        matches = (message for message in reversed(self.messages) if self.message_id in (None, message.get("id")))
        return validate_input(_Message, next(matches, self.messages[-1]), "message")

    def build_command(self, message: _Message) -> Command:
        if message.role == "user":
            blocks = [_read_user_part(part) for part in message.parts if not part.type.startswith("data-")]
            return Command(make_user_message(message.id, blocks, is_edit_if_known=self.message_id is not None))
        command = Command()
        for part in message.parts if message.role == "assistant" else ():
            if part.state == "approval-responded" and (approval := part.approval) and approval.approved is not None:
                if not approval.id.endswith(_AUTOMATIC_APPROVAL_SUFFIX):
                    command.approvals[approval.id] = Approve() if approval.approved else Deny(approval.reason or "")
            elif part.state == "output-available" and not part.preliminary:
                command.results[part.tool_call_id] = ToolResult(part.output)
            elif part.state == "output-error":
                command.results[part.tool_call_id] = ToolResult(part.error_text or "The tool failed.", is_error=True)
        if not (command.approvals or command.results):
            raise RequestError(400, "The request has no new user message, approval or tool result.")
        return command


def _read_user_part(part: _Part) -> Json:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    if part.type == "file" and part.media_type.startswith("image"):
        return make_image_block(part.url)
    raise make_attachment_error()


class VercelEncoder(TurnEncoder):
    headers: ClassVar = {"x-vercel-ai-ui-message-stream": "v1"}
    terminator = b"data: [DONE]\n\n"

    def __init__(self, view: ConversationView, continued: _Message | None = None) -> None:
        """The client appends the stream to `continued` if that is an assistant message."""
        super().__init__(view)
        self._message_id = _get_message_id(self.turn)
        self._approval_ids: set[str] = set()  # Those that the client's parts hold.
        self._has_empty_step = False
        if continued is not None and continued.role == "assistant":
            if continued.id in map(_get_message_id, self.earlier_turns):
                raise RequestError(409, "The conversation has newer messages. Reload it.")
            self._message_id = continued.id or self._message_id
            self._approval_ids = {part.approval.id for part in continued.parts if part.approval}
            step_count = sum(part.type == "step-start" for part in continued.parts)
            self.skip_steps(max(step_count, 1), {part.tool_call_id for part in continued.parts})

    def start_stream(self) -> Events:
        yield {"type": "start", "messageId": self._message_id}

    def finish_stream(self) -> Events:
        if self.turn.status == "stopped":
            yield {"type": "abort"}
        yield {"type": "finish", "finishReason": _FINISH_REASONS.get(self.turn.status, "other")}

    def fail_stream(self, message: str) -> Events:
        yield {"type": "error", "errorText": message}

    def update_metadata(self, metadata: Json) -> Events:
        yield {"type": "message-metadata", "messageMetadata": metadata}

    def start_step(self, step_index: int) -> Events:
        if not self._has_empty_step:
            yield {"type": "start-step"}
        self._has_empty_step = False

    def finish_step(self, step_index: int) -> Events:
        yield {"type": "finish-step"}

    def retract_step(self, step_index: int, step: SentStep) -> Events:
        self._has_empty_step = True  # The client keeps the step's marker.
        yield {"type": "reset-step"}

    def open_part(self, step_index: int, part: TextPart | CallPart) -> Events:
        if isinstance(part, TextPart):  # At most one text part is open, so the step identifies it.
            yield {"type": f"{part.kind}-start", "id": str(step_index)}
        else:
            yield {"type": "tool-input-start", "toolCallId": part.id, "toolName": part.name, "providerExecuted": True}

    def extend_part(self, step_index: int, part: TextPart | CallPart, delta: str) -> Events:
        if isinstance(part, TextPart):
            yield {"type": f"{part.kind}-delta", "id": str(step_index), "delta": delta}
        else:
            yield {"type": "tool-input-delta", "toolCallId": part.id, "inputTextDelta": delta}

    def close_part(self, step_index: int, sent: SentPart) -> Events:
        if isinstance(part := sent.part, TextPart):
            yield {"type": f"{part.kind}-end", "id": str(step_index)}
        elif part.get_state(self.turn.status) not in ("approval", "external"):
            yield _build_input_chunk(part, is_external=False)

    def update_call(self, step_index: int, call: CallPart, state: CallState) -> Events:
        # For a call of an earlier step, the client would add a second part.
        if state == "external" or (state == "approval" and step_index == len(self.sent_steps) - 1):
            yield _build_input_chunk(call, is_external=state == "external")
        if state in ("approval", "waiting", "denied"):
            approval = _build_approval(call, state)
            if state == "approval" or approval["id"] not in self._approval_ids:
                request = {"type": "tool-approval-request", "approvalId": approval["id"], "toolCallId": call.id}
                yield request | ({"isAutomatic": True} if state == "waiting" else {})
            if state != "approval":
                answer = {key: approval[key] for key in ("approved", "reason") if key in approval}
                yield {"type": "tool-approval-response", "approvalId": approval["id"]} | answer
        if result := _build_result(call, state):
            # providerExecuted keeps the client from posting an answered external call again.
            yield {"type": f"tool-{result.pop('state')}", "toolCallId": call.id, "providerExecuted": True} | result

    def report_progress(self, call: CallPart, progress: Json) -> Events:
        yield {"type": "tool-output-available", "toolCallId": call.id, "output": progress, "preliminary": True}


def build_messages(view: ConversationView) -> list[Json]:
    messages: list[Json] = []
    for turn in view.turns:
        parts: list[Json] = []
        for step in turn.steps:
            parts.append({"type": "step-start"})
            for part in step.parts:
                if isinstance(part, CallPart):
                    parts.append(_build_tool_part(part, part.get_state(turn.status)))
                else:
                    parts.append(
                        {"type": part.kind, "text": part.text, "state": "done" if step.is_accepted else "streaming"}
                    )
        messages += (
            {"id": turn.message_id, "role": "user", "parts": [*map(_build_user_part, turn.prompt)]},
            {"id": _get_message_id(turn), "role": "assistant", "parts": parts, "metadata": turn.build_metadata()},
        )
    return messages


def _get_message_id(turn: Turn) -> str:
    return f"assistant-{turn.index}"


def _build_user_part(block: Json) -> Json:
    if block["type"] != "image":
        return {"type": "text", "text": block.get("text", "")}
    if "url" in (source := block["source"]):
        return {"type": "file", "mediaType": "image/*", "url": source["url"]}
    return {
        "type": "file",
        "mediaType": source["media_type"],
        "url": f"data:{source['media_type']};base64,{source['data']}",
    }


def _build_input_chunk(call: CallPart, *, is_external: bool) -> Json:
    """The client runs a call that is not `providerExecuted`, so that is sent only once the call is pending."""
    chunk = {"type": "tool-input-available", "toolCallId": call.id, "toolName": call.name, "input": call.input}
    return chunk | {"providerExecuted": not is_external}


def _build_approval(call: CallPart, state: CallState) -> Json:
    if state == "waiting":
        # The client posts approvals only if every other call of the step has a result or an approval.
        return {"id": call.id + _AUTOMATIC_APPROVAL_SUFFIX, "approved": True, "isAutomatic": True}
    approval: Json = {"id": call.approval_id or call.id}
    if state == "denied":
        approval |= {"approved": False} | (
            {"reason": call.decision.content} if call.decision and call.decision.content else {}
        )
    return approval


def _build_result(call: CallPart, state: CallState) -> Json:
    match state:
        case "succeeded":
            return {"state": "output-available", "output": call.output}
        case "denied":
            return {"state": "output-denied"}
        case "failed":
            return {"state": "output-error", "errorText": call.get_output_text(state)}
        case "outcome_unknown" | "not_run":
            return {
                "state": "output-error",
                "errorText": call.get_output_text(state),
                "toolMetadata": {"outcome": state},
            }
    return {}


def _build_tool_part(call: CallPart, state: CallState) -> Json:
    part: Json = {"type": f"tool-{call.name}", "toolCallId": call.id, "providerExecuted": state != "external"}
    if state == "streaming":
        return part | {"state": "input-streaming"}
    part |= {"state": "input-available", "input": call.input}
    if state in ("approval", "waiting", "denied"):
        part["state"] = "approval-requested" if state == "approval" else "approval-responded"
        part["approval"] = _build_approval(call, state)
    elif state == "active" and call.progress is not None:
        part |= {"state": "output-available", "output": call.progress, "preliminary": True}
    return part | _build_result(call, state)
