"""A run whose events can be read as they happen."""

from types import TracebackType
from typing import Self

import anyio

from .._inputs import Prompt, read_steering
from .._json import Json, copy_json
from .._usage import Usage
from .._values import Result
from ..events import Event
from .driver import Driver

_NOT_ENTERED_MESSAGE = "Enter the run first: `async with agent.stream(...) as run`."


class StreamedRun[Output = str]:
    """Use it with `async with`, and iterate over it. Leaving the block stops the run."""

    def __init__(self, driver: Driver) -> None:
        assert driver.channel is not None
        self._driver = driver
        self._channel = driver.channel
        self._is_entered = False
        self._result: Result[Output] | None = None
        self._error: Exception | None = None
        self._was_error_raised = False

    @property
    def run_id(self) -> str:
        return self._driver.run_id

    @property
    def messages(self) -> list[Json]:
        """The conversation so far, in a form that can be sent: calls without a result are answered with an error."""
        self._check_entered()
        messages: list[Json] = copy_json(self._result.messages if self._result else self._driver.state.build_messages())
        return messages

    @property
    def usage(self) -> Usage:
        """The usage so far, with an estimate for the reply that is streaming. It stays readable after the block."""
        if self._result is not None:  # The driver's state may already serve the conversation's next prompt.
            return self._result.usage
        return self._driver.get_usage() if self._is_entered else Usage()

    @property
    def result(self) -> Result[Output]:
        """How the run ended. Raises its error if it failed, and `RuntimeError` if it has not ended."""
        if self._error is not None:
            self._was_error_raised = True
            raise self._error
        if self._result is not None:
            return self._result
        if not self._driver.is_idle:
            raise RuntimeError("The run has not finished. Iterate over all its events first, or read run.messages.")
        self._was_error_raised = True
        return self._driver.build_result()

    def send(self, text: Prompt) -> None:
        """Steer the run: `text` joins the next request, after any results. The model answers even if it had finished.

        Call it on the run's event loop. It raises `RuntimeError` once the run is over.
        """
        record = read_steering(text)
        if self._driver.is_closed:
            raise RuntimeError(
                f"Run {self.run_id!r} is over, so nothing was sent. Start a new run with history=run.messages."
            )
        self._driver.post(record)

    async def __aenter__(self) -> Self:
        if self._is_entered:
            raise RuntimeError("A streamed run can be entered only once. Call agent.stream() again.")
        self._is_entered = True
        await self._driver.open()
        self._tasks = await anyio.create_task_group().__aenter__()
        self._scope = anyio.CancelScope()
        self._tasks.start_soon(self._drive)
        return self

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._scope.cancel()  # The group's own scope would hit this task too, and could swallow an asyncio cancel.
        try:  # The group is not given the body's exception, which it would wrap in an ExceptionGroup.
            await self._tasks.__aexit__(None, None, None)
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
        if error is None and not self._was_error_raised and (self._error is not None or self._driver.is_idle):
            self.result  # noqa: B018  A failure that the caller has not read is raised here.

    def __aiter__(self) -> Self:
        self._check_entered()
        return self

    async def __anext__(self) -> Event:
        if self._channel.queue:
            return self._channel.queue.popleft()
        if (event := await self._channel.get()) is not None:
            return event
        if self._error is not None:
            self._was_error_raised = True
            raise self._error
        raise StopAsyncIteration

    def _check_entered(self) -> None:
        if not self._is_entered:
            raise RuntimeError(_NOT_ENTERED_MESSAGE)

    async def _drive(self) -> None:
        try:
            with self._scope:
                self._result = await self._driver.finish()
        except Exception as error:
            self._error = error
        finally:
            self._channel.close()
