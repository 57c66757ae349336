"""The only parts of a request that are trusted, and their validation against the server's conversation."""

import base64
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import BaseModel, ValidationError

from .._errors import ToolError
from .._json import Json, truncate_text
from .._tools.media import Image
from .._values import Approve, Decision, Deny, ToolResult
from ._view import ConversationView

REWRITE_MESSAGE = "Editing or regenerating a message is not supported. Send a new message instead."

_IMAGE_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MAX_MESSAGE_ID_LENGTH = 256


class RequestError(Exception):
    """A rejected request, which changed nothing. The message is sent to the client."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code


class DecisionError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(409, message)


@dataclass(frozen=True, slots=True)
class UserMessage:
    id: str
    content: list[Json]
    is_edit_if_known: bool
    """Whether the reuse of a stored message's id, with other content, asks to replace that message."""


@dataclass(frozen=True, slots=True)
class Command:
    """What a client asks for. With nothing new in it, the client only follows the last turn."""

    message: UserMessage | None = None
    approvals: dict[str, Approve | Deny] = field(default_factory=dict)
    """By approval id."""
    results: dict[str, ToolResult] = field(default_factory=dict)
    """By call id. Clients also echo the results of the server's tools, so only pending external calls count."""

    def select_changes(self, view: ConversationView) -> UserMessage | dict[str, Decision]:
        """Returns the new message, or else the new decisions by call id. A repeated request has none."""
        if self.message is None or not _is_new_message(self.message, view):
            return self._select_decisions(view)
        if any(isinstance(decision, Approve) for decision in self.approvals.values()):
            raise RequestError(400, "A request cannot both approve a call and send a new message.")
        return self.message

    def _select_decisions(self, view: ConversationView) -> dict[str, Decision]:
        is_open = bool(view.turns) and view.turns[-1].status in ("running", "paused")
        calls_by_approval_id = {call.approval_id: call for call in view.calls.values()}
        decisions: dict[str, Decision] = {}
        for approval_id, decision in self.approvals.items():
            call = calls_by_approval_id.get(approval_id)
            if call and call.pending and call.pending.kind == "approval" and is_open:
                decisions[call.id] = decision
            elif call is None or not (call.decision or (call.pending and call.pending.kind == "external")):
                raise DecisionError(f"Approval {truncate_text(approval_id, 100)!r} is not pending.")
            elif (was_denied := call.outcome == "denied") != isinstance(decision, Deny):
                raise DecisionError(f"The call to {call.name} was already {'denied' if was_denied else 'approved'}.")
        for call_id, result in self.results.items():
            if is_open and (call := view.calls.get(call_id)) and call.pending and call.pending.kind == "external":
                decisions[call_id] = result
        return decisions


def validate_input[Model: BaseModel](model: type[Model], value: object, *path: str) -> Model:
    """`path` names `value` in the error message. It is empty for the whole body."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        location = ".".join(map(str, (*path, *problem["loc"]))) or "body"
        message = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        raise RequestError(400, f"The request is invalid at {truncate_text(f'{location}: {message}', 200)}.") from None


def make_user_message(message_id: str, blocks: list[Json], *, is_edit_if_known: bool) -> UserMessage:
    if len(message_id) > _MAX_MESSAGE_ID_LENGTH:
        raise RequestError(400, f"A message id must have at most {_MAX_MESSAGE_ID_LENGTH} characters.")
    if not (content := [block for block in blocks if block["type"] != "text" or block["text"].strip()]):
        raise RequestError(400, "The message is empty.")
    return UserMessage(message_id, content, is_edit_if_known)


def make_image_block(url: str) -> Json:
    if url.startswith("https://"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    header, _, data = url.partition(";base64,")
    if not header.startswith("data:") or (media_type := header.removeprefix("data:")) not in _IMAGE_MEDIA_TYPES:
        raise make_attachment_error()
    try:
        decoded = base64.b64decode(data, validate=True)
    except ValueError:
        decoded = b""
    if not decoded:
        raise RequestError(400, "The data of an attached image is empty or is not valid base64.")
    with suppress(ToolError):  # A browser derives the type from the file name, and the API rejects a wrong one.
        return Image(decoded).block
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def make_attachment_error() -> RequestError:
    return RequestError(400, "An attachment must be a PNG, JPEG, GIF or WebP image, as base64 data or an https URL.")


def _is_new_message(message: UserMessage, view: ConversationView) -> bool:
    turn = next((turn for turn in reversed(view.turns) if turn.message_id == message.id), None)
    if turn is None or (turn.prompt != message.content and not message.is_edit_if_known):
        return True
    if turn is not view.turns[-1] or turn.prompt != message.content:
        raise RequestError(400, REWRITE_MESSAGE)
    return False
