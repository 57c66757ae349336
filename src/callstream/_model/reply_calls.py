"""Plan the calls of one reply: each once, and as early as it is known to be complete."""

from collections import deque
from collections.abc import Callable

from .._state.records import CallParsed, CallPlan
from .._state.tasks import RequestTask
from .._tools.planning import CallPlanner
from .blocks import StreamedBlock


class ReplyCalls:
    def __init__(
        self, planner: CallPlanner, task: RequestTask, on_call_parsed: Callable[[CallParsed], None] | None
    ) -> None:
        """With `on_call_parsed`, calls are planned while the reply streams, so that read-only ones can start."""
        self._planner = planner
        self._task = task
        self._on_call_parsed = on_call_parsed
        self._plans: dict[str, CallPlan] = {}
        self.complete_blocks: deque[StreamedBlock] = deque()
        """The calls that `report_complete_calls` has yet to plan."""
        self.on_call_complete = self.complete_blocks.append if on_call_parsed else None

    async def report_complete_calls(self) -> None:
        while self._on_call_parsed and self.complete_blocks:
            block = self.complete_blocks.popleft()
            if block.json["id"] not in self._task.open_call_ids:
                self._on_call_parsed(CallParsed(await self.plan_call(block)))

    async def plan_call(self, block: StreamedBlock) -> CallPlan:
        if (call_id := block.json["id"]) not in self._plans:
            self._plans[call_id] = await self._planner.plan_call(
                block.json,
                self._task.turn,
                json_error=block.json_error,
                removed_tool_names=self._task.removed_tool_names,
            )
        return self._plans[call_id]
