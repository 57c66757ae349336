"""`Agent`: a model with its tools and settings. What runs it is imported on first use, to keep the import short."""

import copy
import functools
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypedDict, TypeForm, Unpack, overload

import anyio.lowlevel

from ._errors import ToolDefinitionError
from ._tools.tool import Tool, ToolOptions, tool
from ._values import Decision, Limits, ProcessState, Result, get_process_state
lazy from ._channel import Channel
lazy from ._config import AgentConfig, build_config
lazy from ._driver.blocking import run_blocking
lazy from ._driver.child import ChildAgent
lazy from ._driver.decisions import read_decisions
lazy from ._driver.driver import Driver
lazy from ._driver.opening import continue_conversation, resume_run, start_run
lazy from ._driver.recorder import JournalRecorder
lazy from ._driver.stream import StreamedRun
lazy from ._driver.sync_stream import SyncStreamedRun
lazy from ._inputs import Prompt, read_run_id, read_start
lazy from ._model.platforms import Client
lazy from ._tools.planning import AroundCall
lazy from .journal import Journal

type History = Iterable[Any] | None


class AgentOptions(TypedDict, total=False):
    """The options of `Agent`, except `output`, which determines its type."""

    model: str
    tools: Iterable[Any]
    system: str | Iterable[Mapping[str, Any]] | None
    max_tokens: int | None
    limits: Limits | None
    # Quoted, because TypedDict evaluates its annotations, which would resolve the lazy imports.
    client: "Client | None"  # noqa: UP037
    journal: "Journal | None"  # noqa: UP037
    around_call: "AroundCall | None"  # noqa: UP037
    params: Mapping[str, Any] | None
    fallback_models: Iterable[str]


class RunOptions(TypedDict, total=False):
    history: History
    """Earlier messages, such as `result.messages`."""
    deps: Any
    """What handlers receive as `ctx.deps`."""
    run_id: str | None
    conversation_id: str | None
    """Continue the journal's conversation of this id, or start it. It excludes `history` and `run_id`."""


class ResumeOptions(TypedDict, total=False):
    decisions: Mapping[str, Decision] | None
    """By the id of a pending call."""
    deps: Any


class Agent[Output = str]:
    """Immutable, reusable, and safe for many runs at once."""

    def __init__(
        self,
        model: str,
        *,
        tools: Iterable[Any] = (),
        system: str | Iterable[Mapping[str, Any]] | None = None,
        client: Client | None = None,
        max_tokens: int | None = None,
        output: TypeForm[Output] | None = None,
        limits: Limits | None = None,
        journal: Journal | None = None,
        around_call: AroundCall | None = None,
        params: Mapping[str, Any] | None = None,
        fallback_models: Iterable[str] = (),
    ) -> None:
        """
        Args:
            model: The model's id on the client's platform.
            tools: Tools, plain functions, the SDK's own tools, and dicts for server tools.
            system: The system prompt, as text or blocks.
            client: Any async client of the `anthropic` SDK. By default, runs on one event loop share one.
            max_tokens: For the first request. A truncated reply is retried at the maximum, which is also the default.
            output: The type of `result.output`.
            limits: Bounds on each run.
            journal: Where runs are recorded, so that they can be resumed by id after a pause or a crash.
            around_call: `async (call, proceed)`. What it returns or raises counts as the handler's.
            params: Any other request field, and `betas`. `{"cache_control": None}` turns prompt caching off.
            fallback_models: Models to use, in order, while the first is overloaded.
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        self._config = build_config(options)
        self._client_holds: dict[object, list[AbstractAsyncContextManager[Client]]] = {}  # By event loop.

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("output", "not_strict") or name in AgentOptions.__optional_keys__:
            raise AttributeError(f"Agent.{name} is read-only. agent.with_options(...) returns a changed copy.")
        super().__setattr__(name, value)

    @property
    def model(self) -> str:
        return str(self._config.options["model"])

    @property
    def limits(self) -> Limits:
        return self._config.settings.limits

    @property
    def journal(self) -> Journal | None:
        journal: Journal | None = self._config.options["journal"]
        return journal

    @property
    def not_strict(self) -> dict[str, str]:
        """The tools that are sent without `strict: true`, each with the reason. Their input is still validated."""
        return self._config.resources.get_not_strict(self._config.model)

    @overload
    def with_options(self, **options: Unpack[AgentOptions]) -> Self: ...
    @overload
    def with_options(self, *, output: None, **options: Unpack[AgentOptions]) -> Agent[str]: ...
    @overload
    def with_options[T](self, *, output: TypeForm[T], **options: Unpack[AgentOptions]) -> Agent[T]: ...
    def with_options(self, **options: Any) -> Agent[Any]:
        """Returns a copy with these options replaced. It shares the client, rate limiter and learned capabilities."""
        if unknown := options.keys() - self._config.options.keys():
            raise TypeError(f"with_options() got an unexpected keyword argument {min(unknown)!r}.")
        agent = copy.copy(self)
        vars(agent).update(_config=build_config({**self._config.options, **options}, self._config), _client_holds={})
        return agent

    async def __aenter__(self) -> Self:
        """Keep the default client's connections open between runs."""
        await (hold := self._config.resources.hold_client()).__aenter__()
        self._client_holds.setdefault(anyio.lowlevel.current_token().native_token, []).append(hold)
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        holds = self._client_holds[loop := anyio.lowlevel.current_token().native_token]
        if len(holds) == 1:
            del self._client_holds[loop]
        await holds.pop().__aexit__(None, None, None)

    async def run(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Result[Output]:
        """Run until the model answers or a call needs a decision. Raises a `RunError` if it cannot."""
        return await self._start(prompt, None, **options).run()

    def run_sync(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Result[Output]:
        """`run` for sync code. It works even where an event loop is running, as in a notebook."""
        return run_blocking(self._start(prompt, None, **options).run)

    def stream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> StreamedRun[Output]:
        """`run` with events: `async with agent.stream(...) as run: async for event in run: ...`."""
        return StreamedRun(self._start(prompt, Channel(), **options))

    def stream_sync(self, prompt: Prompt, **options: Unpack[RunOptions]) -> SyncStreamedRun[Output]:
        """`stream` for sync code: `with agent.stream_sync(...) as run: for event in run: ...`."""
        return SyncStreamedRun(self._start(prompt, Channel(), **options))

    async def resume(self, run: str | Result[Any], **options: Unpack[ResumeOptions]) -> Result[Output]:
        """Continue a paused result, or a run in the journal that is paused, failed or was interrupted."""
        return await self._resume(run, None, **options).run()

    def resume_sync(self, run: str | Result[Any], **options: Unpack[ResumeOptions]) -> Result[Output]:
        """`resume` for sync code."""
        return run_blocking(self._resume(run, None, **options).run)

    def resume_stream(self, run: str | Result[Any], **options: Unpack[ResumeOptions]) -> StreamedRun[Output]:
        """`resume` with events, as in `stream`."""
        return StreamedRun(self._resume(run, Channel(), **options))

    def resume_stream_sync(self, run: str | Result[Any], **options: Unpack[ResumeOptions]) -> SyncStreamedRun[Output]:
        """`resume_stream` for sync code."""
        return SyncStreamedRun(self._resume(run, Channel(), **options))

    def as_tool(self, name: str, description: str, **options: Unpack[ToolOptions]) -> Tool[..., Any]:
        """Returns this agent as a tool that takes a task and returns its output.

        Its run is part of the calling run: it shares `deps` and limits, and pauses and is journaled with it.
        """
        writers = [own.name for own in self._config.registry.tools.values() if not own.read_only]
        if writers and (options.get("read_only") or options.get("idempotent")):
            raise ToolDefinitionError(
                f"Tool {name!r} cannot be read_only or idempotent: it could be run again, and the agent's tool "
                f"{writers[0]!r} is not read_only."
            )
        options.setdefault("timeout", None)  # The child has limits and timeouts of its own.
        return tool(ChildAgent(self._config, name), name=name, description=description, **options)

    def _start(
        self,
        prompt: Prompt,
        channel: Channel | None,
        /,
        *,
        history: History = None,
        deps: Any = None,
        run_id: str | None = None,
        conversation_id: str | None = None,
    ) -> Driver:
        if conversation_id is None:
            run_id, open_run = read_run_id(run_id), start_run
        elif history is not None or run_id is not None:
            raise ValueError(
                "conversation_id excludes history and run_id: the journal holds the history under that id."
            )
        elif self.journal is None:
            raise ValueError("conversation_id requires a journal, such as Agent(..., journal=SQLiteJournal(path)).")
        elif prompt is None:
            raise ValueError("conversation_id requires a prompt. To continue without one, use resume(conversation_id).")
        else:
            run_id, open_run = read_run_id(conversation_id, "conversation_id"), continue_conversation
        opener = functools.partial(open_run, read_start(prompt, history, self._config.settings))
        return Driver(self._config, run_id, deps, opener, JournalRecorder(self.journal, run_id), channel)

    def _resume(
        self,
        run: str | Result[Any],
        channel: Channel | None,
        /,
        *,
        decisions: Mapping[str, Decision] | None = None,
        deps: Any = None,
    ) -> Driver:
        if not isinstance(run, str | Result):
            raise TypeError(f"resume takes a run id or a paused Result, not {type(run).__name__}.")
        run_id = read_run_id(run if isinstance(run, str) else run.run_id)
        paused = ProcessState() if isinstance(run, str) else get_process_state(run)
        if (journal := self.journal if paused.journal is None else paused.journal) is None:
            raise ValueError("This agent has no journal, so it can resume only a paused Result, and not a copy of one.")
        opener = functools.partial(
            resume_run, read_decisions(decisions, self.limits.result_chars), paused.argument_digests
        )
        driver = Driver(self._config, run_id, deps, opener, JournalRecorder(journal, run_id), channel)
        driver.earlier_final_call = paused.final_call
        return driver


def get_config(agent: Agent[Any]) -> AgentConfig:
    """For the integrations that run an agent's steps themselves."""
    return agent._config  # noqa: SLF001  The class is defined in this module.
