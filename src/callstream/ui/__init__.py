"""Serve an agent to chat front ends: the AI SDK's `useChat`, and AG-UI clients."""

from .._extras import require_extra

with require_extra("ui", "starlette"), require_extra("ui", "ag_ui"):
    from ._app import ChatApp
    from ._users import ChatUser, ConversationInfo

__all__ = ["ChatApp", "ChatUser", "ConversationInfo"]
