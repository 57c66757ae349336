"""`ChatApp`: the routes, and authentication for all of them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from ag_ui.core import RunAgentInput
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from .._agent import Agent
from .._errors import JournalError, ToolDefinitionError
from .._json import dump_json
from .._log import log_failure
from ..journal import Journal
from . import _ag_ui, _vercel
from ._commands import DecisionError, RequestError, validate_input
from ._http import COMMON_HEADERS, build_event_response, build_stream_response, check_content_type, read_json_body
from ._runs import RunManager
from ._users import Chat, ChatUser, ConversationInfo, build_run_id, list_conversations

type _Handler = Callable[[Request, ChatUser], Awaitable[Response]]


class ChatApp:
    """An ASGI app that serves an agent's conversations to `useChat` and to AG-UI clients."""

    def __init__(
        self,
        agent: Agent[Any],
        *,
        authenticate: Callable[[Request], Awaitable[ChatUser | None]],
        max_body_bytes: int = 16 * 1024 * 1024,
    ) -> None:
        """
        Args:
            agent: It must have a journal, which stores the conversations.
            authenticate: Called for every request. It returns the user, or None for a 401.
            max_body_bytes: A larger request gets a 413.
        """
        if not isinstance(agent, Agent):
            raise TypeError(f"agent must be an Agent, not {type(agent).__name__}.")
        if agent.journal is None:
            raise ValueError(
                "ChatApp requires an agent with a journal, such as Agent(..., journal=SQLiteJournal(path))."
            )
        if not callable(authenticate):
            raise TypeError("authenticate must be an async function from a request to a ChatUser or None.")
        if type(max_body_bytes) is not int or max_body_bytes < 1:
            raise ValueError(f"max_body_bytes must be a positive integer, not {max_body_bytes!r}.")
        self._agent = agent
        self._journal = agent.journal
        self._authenticate = authenticate
        self._max_body_bytes = max_body_bytes
        self._runs = RunManager()
        routes = [
            self._build_route("POST", "/vercel", self._post_vercel),
            self._build_route("GET", "/vercel/{id:path}/stream", self._get_stream),
            self._build_route("GET", "/vercel/{id:path}/messages", self._get_messages),
            self._build_route("POST", "/vercel/{id:path}/cancel", self._post_cancel),
            self._build_route("POST", "/ag-ui", self._post_ag_ui),
            self._build_route("POST", "/ag-ui/{id:path}/cancel", self._post_cancel),
        ]
        self._router = Router(routes, lifespan=self.lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # An app that mounts this one has its own handler for an `HTTPException` from `authenticate`.
        app = self._router if "app" in scope else ExceptionMiddleware(self._router)
        await app(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Own the runs. An app that mounts this one passes it on: `FastAPI(lifespan=chat.lifespan)`."""
        async with self._agent, self._runs.own_runs():
            yield

    async def list_conversations(self, user: ChatUser, *, limit: int = 50) -> list[ConversationInfo]:
        """Returns the user's conversations, most recently updated first."""
        return await list_conversations(self._get_journal(user), user, limit)

    def _get_journal(self, user: ChatUser) -> Journal:
        return self._journal if user.agent is None or user.agent.journal is None else user.agent.journal

    def _get_chat(self, user: ChatUser, chat_id: str) -> Chat:
        return Chat(build_run_id(user, chat_id), user.agent or self._agent, self._get_journal(user), user.deps)

    def _build_route(self, method: str, path: str, handler: _Handler) -> Route:
        async def handle_request(request: Request) -> Response:
            if (user := await self._authenticate(request)) is None:
                return _build_error_response(401, "Authentication is required.")
            if not isinstance(user, ChatUser):
                raise TypeError(f"authenticate must return a ChatUser or None, not {type(user).__name__}.")
            try:
                return await handler(request, user)
            except RequestError as error:
                return _build_error_response(error.status_code, str(error))
            except ClientDisconnect:
                return _build_error_response(400, "The request body is incomplete.")
            except (JournalError, ToolDefinitionError) as error:
                log_failure("chat_request_failed", error, route=path)
                return _build_error_response(503, "The server cannot load or continue this conversation.")

        return Route(path, handle_request, methods=[method])

    async def _post_vercel(self, request: Request, user: ChatUser) -> Response:
        body = validate_input(_vercel.VercelRequest, await read_json_body(request, self._max_body_bytes))
        chat, message = self._get_chat(user, body.id), body.read_message()
        subscription = await self._runs.submit_command(chat, body.build_command(message))
        if not subscription.view.turns:
            raise DecisionError("The conversation has no pending call.")
        return build_stream_response(subscription, _vercel.VercelEncoder(subscription.view, message))

    async def _get_stream(self, request: Request, user: ChatUser) -> Response:
        subscription = await self._runs.subscribe(self._get_chat(user, request.path_params["id"]))
        if not subscription.view.turns:
            return Response(status_code=204, headers=COMMON_HEADERS)
        return build_stream_response(subscription, _vercel.VercelEncoder(subscription.view))

    async def _get_messages(self, request: Request, user: ChatUser) -> Response:
        subscription = await self._runs.subscribe(self._get_chat(user, request.path_params["id"]))
        body = dump_json(_vercel.build_messages(subscription.view))
        return Response(body, media_type="application/json", headers=COMMON_HEADERS)

    async def _post_cancel(self, request: Request, user: ChatUser) -> Response:
        headers = request.headers
        # The route has no body, so it needs no content type unless a browser sent it from another origin.
        if "content-type" in headers or ("origin" in headers and headers.get("sec-fetch-site") != "same-origin"):
            check_content_type(request)
        await self._runs.stop_run(self._get_chat(user, request.path_params["id"]))
        return Response(status_code=204, headers=COMMON_HEADERS)

    async def _post_ag_ui(self, request: Request, user: ChatUser) -> Response:
        body = validate_input(RunAgentInput, await read_json_body(request, self._max_body_bytes))
        chat, started = self._get_chat(user, body.thread_id), _ag_ui.build_run_event("RUN_STARTED", body)
        try:
            subscription = await self._runs.submit_command(chat, _ag_ui.build_command(body))
        except DecisionError as error:  # The protocol reports an invalid answer to an interrupt in the stream.
            return build_event_response([started, {"type": "RUN_ERROR", "message": str(error), "code": "not_pending"}])
        if not subscription.view.turns:
            return build_event_response([started, _ag_ui.build_run_event("RUN_FINISHED", body)])
        return build_stream_response(subscription, _ag_ui.AgUiEncoder(subscription.view, body))


def _build_error_response(status_code: int, message: str) -> Response:
    """Plain text, because `useChat` displays the body as the error's message."""
    return PlainTextResponse(message, status_code, headers=COMMON_HEADERS)
