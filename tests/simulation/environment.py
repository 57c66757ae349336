"""One seed's configuration, agent and recorded facts."""

import math
from random import Random

import anyio
import httpx2
from anthropic.lib.middleware import BetaAutoResumeMiddleware
from support import MODEL

from callstream import Agent, Limits
from callstream.journal import MemoryJournal
from callstream.testing import ScriptedAPI

from .clock import TICK
from .facts import CODE_EXECUTION, PRIVATE
from .model import CHILD_TOOL_NAMES, CONTEXT_WINDOW, ScriptedModel
from .tools import make_tools, observe_delegation
from .transport import ObservedTransport


class SlowJournal(MemoryJournal):
    def __init__(self, write_seconds):
        super().__init__()
        self.write_seconds, self.claimed_run_ids = write_seconds, set()

    async def claim(self, run_id):
        self.claimed_run_ids.add(run_id)
        return await super().claim(run_id)

    async def append(self, run_id, records, status):
        await anyio.sleep(self.write_seconds)
        await super().append(run_id, records, status)

    async def release(self, run_id):
        self.claimed_run_ids.remove(run_id)
        await super().release(run_id)


class Simulation:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.violations = []  # An assertion inside a handler or a script would only become an error result.
        self.attempts = []
        self.calls = {}
        self.running_calls = set()
        self.open_response_count = self.marker_count = self.deployment_count = 0
        self.retry_time = 0.0  # The latest `retry-after` that was sent.

        self.history_replies = []  # The replies that belong in the history when the epoch starts.
        self.first_log_attempt = 0  # Indexes into `attempts`: of the current log, and of the current prompt.
        self.first_prompt_attempt = 0
        self.user_texts = []  # The current prompt and the steering messages after it.
        self.abandoned_server_calls = []  # Superseded by a conversation's prompt. Requests convert them to text.
        self.epoch = 0
        self.epoch_start_time = 0.0
        self.was_interrupted = False

        self.uses_auto_resume = random.random() < 0.15
        self.uses_fallbacks = random.random() < 0.2
        self.uses_server_compaction = random.random() < 0.3
        self.limits = self._choose_limits()
        self.journal = SlowJournal(random.choice([0, TICK])) if random.random() < 0.6 else None
        self.model = ScriptedModel(self)
        self.api = ScriptedAPI(
            self.model.respond, fragment_chars=90, chars_per_token=1, close_cut_blocks=random.random() < 0.5
        )
        self.client = self.api.client(
            http_client=httpx2.AsyncClient(transport=ObservedTransport(self), trust_env=False),
            max_retries=2,  # The oracle's attempt counts show that callstream disables these.
            middleware=[BetaAutoResumeMiddleware(max_resumes=2)] if self.uses_auto_resume else [],
            timeout=20,
        )
        self.child_api = ScriptedAPI(self.model.respond_to_child, fragment_chars=1000)
        self.child_client = self.child_api.client()
        params = {"cache_control": None}
        if self.uses_fallbacks:
            params["fallbacks"] = "default"
        if self.uses_server_compaction:
            params["context_management"] = {"edits": [{"type": "compact_20260112"}]}
        self.agent = Agent(
            MODEL,
            client=self.client,
            max_tokens=random.choice([None, 400]),
            limits=self.limits,
            journal=self.journal,
            around_call=observe_delegation,
            params=params,
        )
        self.deploy_tools("original")

    def deploy_tools(self, version):
        self.deployment_count, tools = self.deployment_count + 1, make_tools(version)
        child_limits = Limits(concurrent_calls=self.limits.concurrent_calls)
        child_tools = [tools[name] for name in CHILD_TOOL_NAMES]
        child = Agent(MODEL, client=self.child_client, tools=child_tools, limits=child_limits)
        server_tool = {"type": CODE_EXECUTION, "name": "code_execution"}
        delegate = child.as_tool("delegate", "Delegate a task.")
        self.agent = self.agent.with_options(tools=[*tools.values(), delegate, server_tool])

    def expect(self, condition, invariant, message):
        if not condition:
            self.violations.append(f"invariant {invariant}: {message}")

    def make_marker(self):
        self.marker_count += 1
        return f"{PRIVATE}{self.marker_count}."

    def get_deadline(self):
        return self.epoch_start_time + (self.limits.run_timeout or math.inf)

    def check_deadline(self, subject):
        """The margin is for one journal write and the transport's delay."""
        is_in_time = anyio.current_time() <= self.get_deadline() + 2 * TICK
        self.expect(is_in_time, "of limits", f"{subject} started after Limits.run_timeout")

    def get_accepted_replies(self):
        new_replies = [attempt for attempt in self.attempts if attempt.epoch == self.epoch and attempt.is_accepted]
        return self.history_replies + new_replies

    def _choose_limits(self):
        random = self.random
        optional_limits = {
            "turns": 3,
            "retries": random.choice([0, 1]),
            "tool_calls": 4,
            "output_tokens": 1500,
            "retry_timeout": 2,
            "run_timeout": random.choice([5, 8, 13, 21, 34, 55, 89]) * TICK,
        }
        return Limits(
            max_tokens_ceiling=1200,
            context_tokens=CONTEXT_WINDOW,
            concurrent_calls=random.choice([1, 2, 64, 64]),
            **{name: value for name, value in optional_limits.items() if random.random() < 0.1},
        )
