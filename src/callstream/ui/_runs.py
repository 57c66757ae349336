"""Start, follow and stop the runs of conversations, independently of any protocol or connection.

The journal's claim is the only lock, so the same code serves one process and several replicas.
"""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress

import anyio
import sniffio
from anyio.abc import TaskGroup

from .._errors import RunBusy
from ._commands import Command, RequestError
from ._live import LiveRun, NoChange, Operation
from ._stop_requests import delete_stop_request, store_stop_request
from ._stored import ConversationCache, StoredConversation
from ._turns import Turn
from ._users import Chat, ChatKey
from ._view import ConversationView

_POLL_INTERVAL_SECONDS = 0.5
_RETRY_INTERVAL_SECONDS = 0.1
_BUSY_TIMEOUT_SECONDS = 1.0
"""An owner stores its last record slightly before it releases the run."""
_STOP_TIMEOUT_SECONDS = 20.0
"""Longer than the default lease of a dead replica."""


class Subscription:
    """One client's position in a conversation. It buffers nothing: the client reads the shared view."""

    def __init__(self, runs: RunManager, chat: Chat) -> None:
        self.stored = runs.cache.get_conversation(chat)
        self.live: LiveRun | None = None
        self._runs = runs
        self.chat = chat

    @property
    def view(self) -> ConversationView:
        return self.live.view if self.live else self.stored.view

    async def refresh_view(self) -> None:
        """Prefer a run of this process, which also has the unstored part of the reply. Takes no lock."""
        if (live := self._runs.live_runs.get(self.chat.key)) is None:
            await self.stored.update()
        self.live = live

    async def try_operation(self, operation: Operation) -> bool:
        """Returns False if the run has an owner, or if the operation no longer changes anything."""
        if self.live is None:
            with suppress(RunBusy, NoChange):
                self.live = await self._runs.start_run(self.chat, self.stored, operation)
                return True
        return False

    async def wait_for_change(self, version: int | None, merge_seconds: float, timeout: float) -> None:
        """`version` is the result of `get_version` when the view was last read. Continues a run without an owner."""
        if self.live is not None:
            with anyio.move_on_after(timeout):
                await self.live.wait_for_change(version, merge_seconds)
        elif not await self.try_operation("continue"):
            await anyio.sleep(_POLL_INTERVAL_SECONDS)
            await self.refresh_view()

    def get_version(self) -> int | None:
        return self.live.version if self.live else None

    def get_last_turn(self) -> Turn | None:
        return self.view.turns[-1] if self.view.turns else None


class RunManager:
    def __init__(self) -> None:
        self.live_runs: dict[ChatKey, LiveRun] = {}
        self.cache = ConversationCache()
        self._task_group: TaskGroup | None = None
        self._detached_tasks: set[asyncio.Future[None]] = set()

    @asynccontextmanager
    async def own_runs(self) -> AsyncIterator[None]:
        """Leaving the block interrupts the runs that were started within it."""
        if self._task_group is not None:
            raise RuntimeError("The lifespan of this ChatApp is already running.")
        try:
            async with anyio.create_task_group() as self._task_group:
                try:
                    yield
                finally:
                    self._task_group.cancel_scope.cancel()
                    self._task_group = None
        except BaseExceptionGroup as group:  # Runs raise nothing, so this is the block's own exception.
            raise group.exceptions[0] from group.exceptions[0].__cause__

    async def subscribe(self, chat: Chat) -> Subscription:
        subscription = Subscription(self, chat)
        await subscription.refresh_view()
        return subscription

    async def submit_command(self, chat: Chat, command: Command) -> Subscription:
        """Apply what is new in `command`. The last turn of the result is the one that answers it."""
        subscription = await self.subscribe(chat)
        deadline = anyio.current_time() + _BUSY_TIMEOUT_SECONDS
        while command.select_changes(subscription.view) and not await subscription.try_operation(command):
            if anyio.current_time() > deadline:
                raise RequestError(409, "A reply is still in progress. Wait for it to end, or stop it.")
            await anyio.sleep(_RETRY_INTERVAL_SECONDS)
            await subscription.refresh_view()
        return subscription

    async def stop_run(self, chat: Chat) -> None:
        """Returns when the last turn can no longer continue, and that is stored."""
        subscription = await self.subscribe(chat)
        turn_count, has_stored_request = len(subscription.view.turns), False
        try:
            with anyio.move_on_after(_STOP_TIMEOUT_SECONDS):
                while (turn := subscription.get_last_turn()) and turn.status in ("running", "paused"):
                    if turn.index >= turn_count:
                        break
                    await subscription.try_operation("stop")
                    if subscription.live is not None:
                        await subscription.live.stop_and_wait()
                    else:
                        has_stored_request = True
                        await store_stop_request(chat, turn)
                    await anyio.sleep(_RETRY_INTERVAL_SECONDS)
                    subscription = await self.subscribe(chat)
                return
            raise RequestError(503, f"The reply did not stop within {_STOP_TIMEOUT_SECONDS:g} s. Try again.")
        finally:
            if has_stored_request:
                with anyio.move_on_after(_BUSY_TIMEOUT_SECONDS, shield=True):
                    await delete_stop_request(chat)

    async def start_run(self, chat: Chat, stored: StoredConversation, operation: Operation) -> LiveRun:
        live = LiveRun(chat, stored, operation)
        self._start_task(functools.partial(live.run, self.live_runs))
        await live.wait_until_open()
        return live

    def _start_task(self, function: Callable[[], Coroutine[None, None, None]]) -> None:
        if self._task_group is not None:
            self._task_group.start_soon(function)
        elif sniffio.current_async_library() == "asyncio":
            # A mounted app receives no lifespan events. The event loop then cancels the task when it closes.
            self._detached_tasks.add(task := asyncio.create_task(function()))
            task.add_done_callback(self._detached_tasks.discard)
        else:
            raise RuntimeError(
                "On trio, ChatApp requires its lifespan. Pass lifespan=chat.lifespan to the app that mounts it, "
                "or use `async with chat.lifespan():`."
            )
