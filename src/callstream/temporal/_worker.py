"""Add an agent to a Temporal worker."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.plugin import SimplePlugin
from temporalio.worker import WorkerConfig

from .._agent import Agent, get_config
from .._json import Json
from .._state.texts import TEMPLATES
from . import _names
from ._activities import Activities, MakeDeps
from ._admission import ThreadAdmission
from ._attempt import OnEvent
from ._payloads import WorkerSettings
from ._workflow import MAX_TIMER_SECONDS, AgentWorkflow

_MAX_HEARTBEAT_INTERVAL_SECONDS = 2.0  # Cancellation reaches an activity only in the response to a heartbeat.


class AgentPlugin(SimplePlugin):
    """Serves one agent: `Worker(client, task_queue=..., plugins=[AgentPlugin(name, agent)])`. Also for a `Replayer`."""

    def __init__(
        self,
        name: str,
        agent: Agent[Any],
        *,
        deps: MakeDeps | None = None,
        on_event: OnEvent | None = None,
        task_queues: Mapping[str, str] | None = None,
        heartbeat_timeout: float = 90.0,
    ) -> None:
        """
        Args:
            name: The name by which clients address the agent.
            agent: Its `journal` is not used, since Temporal stores the records.
            deps: `(run_id)`, sync or async. Returns `ctx.deps`, and is called for each request and each call.
            on_event: `(run_id, event)`, sync or async. Called on the worker where the event arises.
            task_queues: By tool name, the queue for its calls. A worker with this plugin must serve that queue.
            heartbeat_timeout: Seconds without a heartbeat after which a worker counts as lost. It also bounds the
                server outage that running requests and calls survive.
        """
        if not isinstance(agent, Agent):
            raise TypeError(f"AgentPlugin takes a name and then an Agent, not {type(agent).__name__}.")
        config = self._config = get_config(agent)
        if deps is not None and not callable(deps):
            raise TypeError("deps must be a function of the run id, such as `lambda run_id: shop`.")
        if on_event is not None and not callable(on_event):
            raise TypeError(f"on_event must be a function of (run_id, event), not {type(on_event).__name__}.")
        # The workflow uses the following values, and Temporal retries a workflow task that raises without limit.
        for tool_name, queue in (task_queues or {}).items():
            if tool_name not in config.registry.tools:
                raise ValueError(f"task_queues names {tool_name!r}, which is not one of the agent's tools.")
            if not isinstance(queue, str):
                raise TypeError(f"task_queues[{tool_name!r}] must be a string, not {type(queue).__name__}.")
        if not (isinstance(heartbeat_timeout, int | float) and heartbeat_timeout >= 1):
            raise ValueError(f"heartbeat_timeout must be a number of seconds, at least 1, not {heartbeat_timeout!r}.")
        heartbeat_timeout = min(heartbeat_timeout, MAX_TIMER_SECONDS)
        self._agent_name, self._make_deps, self._on_event = name, deps, on_event
        self._heartbeat_interval = min(heartbeat_timeout / 5, _MAX_HEARTBEAT_INTERVAL_SECONDS)
        self._settings = WorkerSettings(
            config.settings, TEMPLATES, on_event is not None, task_queues or {}, heartbeat_timeout
        ).encode()
        super().__init__(
            f"callstream.{name}",
            workflows=lambda others: list(dict.fromkeys([*(others or ()), AgentWorkflow])),  # One for all agents.
            run_context=self._hold_client,
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        # By default the worker delays a heartbeat for 80% of its timeout.
        interval = timedelta(seconds=self._heartbeat_interval)
        config["max_heartbeat_throttle_interval"] = min(
            config.get("max_heartbeat_throttle_interval", interval), interval
        )
        activities = list(config.get("activities") or ())
        registry = next((other for other in activities if isinstance(other, _AgentRegistry)), None)
        if registry is None:
            activities.append(registry := _AgentRegistry())
        registry.settings[self._agent_name] = self._settings
        agent_activities = Activities(
            self._config, self._make_deps, self._on_event, self._heartbeat_interval, registry.admission
        )
        config["activities"] = [*activities, *agent_activities.define_activities(self._agent_name)]
        return super().configure_worker(config)

    @asynccontextmanager
    async def _hold_client(self) -> AsyncIterator[None]:
        """Keep the default client's connections open between activities."""
        async with self._config.resources.hold_client():
            yield


@activity.defn(name=_names.SETTINGS_ACTIVITY)
class _AgentRegistry:
    """One for all agents of a worker, since a local activity that a worker lacks would be retried forever."""

    def __init__(self) -> None:
        self.settings: dict[str, Json] = {}
        self.admission = ThreadAdmission()

    async def __call__(self, agent_name: str) -> Json:
        return self.settings.get(agent_name, {})
