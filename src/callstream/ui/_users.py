"""Users, and the ids under which their conversations are stored."""

import inspect
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote, unquote

from .._agent import Agent
from .._json import truncate_text
from .._state.codec import decode_entry
from .._state.history import join_text, to_blocks
from .._state.records import RunStarted
from ..journal import Journal
from ._commands import RequestError

type ChatKey = tuple[int, str]

_MAX_CHAT_ID_LENGTH = 256
_MAX_TITLE_LENGTH = 80


@dataclass(frozen=True, slots=True)
class ChatUser:
    """What `authenticate` returns for a signed-in user."""

    id: str
    """Stable and unique. Every conversation id is scoped to it."""
    deps: Any = None
    """What handlers receive as `ctx.deps`."""
    agent: Agent[Any] | None = None
    """Replaces the app's agent for this request. Without a journal of its own, it uses the app's."""

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not self.id:
            raise ValueError(f"ChatUser.id must be a non-empty string, not {self.id!r}.")
        if not isinstance(self.agent, Agent | None):
            raise TypeError(f"ChatUser.agent must be an Agent or None, not {type(self.agent).__name__}.")


@dataclass(frozen=True, slots=True)
class ConversationInfo:
    id: str
    """The chat id or thread id that the client chose."""
    title: str
    """The start of the first prompt."""
    status: str
    """As in `RunInfo`."""
    updated: datetime


@dataclass(frozen=True, slots=True)
class Chat:
    """One user's conversation, and what is needed to run it."""

    run_id: str
    agent: Agent[Any]
    journal: Journal
    deps: Any

    @property
    def key(self) -> ChatKey:
        """Users can have different journals, in which the same run id means different conversations."""
        return id(self.journal), self.run_id


def build_run_id(user: ChatUser, chat_id: str) -> str:
    if not 0 < len(chat_id) <= _MAX_CHAT_ID_LENGTH or min(chat_id) < " ":
        raise RequestError(
            400, f"The chat id must have 1 to {_MAX_CHAT_ID_LENGTH} characters, and no control character."
        )
    return _build_prefix(user) + _escape_id(chat_id)


async def list_conversations(journal: Journal, user: ChatUser, limit: int) -> list[ConversationInfo]:
    if type(limit) is not int or limit < 1:
        raise ValueError(f"limit must be a positive integer, not {limit!r}.")
    prefix = _build_prefix(user)
    filters = {"prefix": prefix} if "prefix" in inspect.signature(journal.runs).parameters else {}
    runs = [run for run in await journal.runs(**filters) if run.run_id.startswith(prefix)]
    conversations = []
    for run in sorted(runs, key=lambda run: run.updated, reverse=True)[:limit]:
        lines = await journal.read(run.run_id)
        if lines and isinstance(started := decode_entry(lines[0]).record, RunStarted):
            text = join_text(to_blocks(started.prompt or []))[: 10 * _MAX_TITLE_LENGTH]
            title = truncate_text(" ".join(text.split()), _MAX_TITLE_LENGTH)
            conversations.append(
                ConversationInfo(unquote(run.run_id.removeprefix(prefix)), title, run.status, run.updated)
            )
    return conversations


def _build_prefix(user: ChatUser) -> str:
    return f"chat/{_escape_id(user.id)}/"


def _escape_id(text: str) -> str:
    """Injective, and the result has no `/`, so two different pairs of ids never share a run id."""
    return quote(text, safe="", errors="surrogatepass")
