"""A user's own workflow. It needs its own module, which the sandbox imports again."""

from temporalio import workflow


@workflow.defn
class Greet:
    @workflow.run
    async def run(self) -> str:
        return f"Sandboxed: {workflow.unsafe.in_sandbox()}"
