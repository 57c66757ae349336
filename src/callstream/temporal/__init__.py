"""Run an agent on a fleet of Temporal workers: `AgentPlugin` serves it, and `RemoteAgent` starts and finds its runs."""

from .._extras import require_extra

with require_extra("temporal", "temporalio"):
    from ._client import RemoteAgent, RemoteRun
    from ._worker import AgentPlugin

__all__ = ["AgentPlugin", "RemoteAgent", "RemoteRun"]
