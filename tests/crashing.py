"""Journaled runs that can kill their own process: `python crashing.py ACTION SCENARIO DIRECTORY [POSTGRES_URL]`.

Each stored record is a kill point, as are the start and end of each handler. A run's id is its kill point, such as
`record-5` or `handler-2`. It logs to DIRECTORY/ID.log, one JSON array per line. The run `complete` is not killed.
"""

import gc
import itertools
import json
import os
import re
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

import anyio

from callstream import Agent, Approve, Context, Limits, tool
from callstream.journal import MemoryJournal, RunBusy, SQLiteJournal
from callstream.testing import Call, Fault, ScriptedAPI

SUMMARY_STEP_COUNT = 5
TOOL_OPTIONS = {
    "read": {"read_only": True},
    "send": {"lock": "mail"},
    "put": {"idempotent": True},
    "pay": {"approval": True},
    "build": {"background": True},
    "watch": {"background": True, "idempotent": True},
}


def make_call(label):
    """A label is a tool's name and a suffix, such as `send_1`."""
    return Call(label.partition("_")[0], {"label": label}, id=f"toolu_{label}")


def count_replies(request):
    return sum(message["role"] == "assistant" for message in request["messages"])


class Scenario:
    """Scripts keep no state, so that any process can continue a run."""

    def __init__(self, directory, run_id="complete", *, is_resume=False):
        self.run_id, self.is_resume = run_id, is_resume
        self.log_path = directory / f"{run_id}.log"
        self.point_counts = Counter()
        self.api = self.create_api()

    def create_api(self):
        return ScriptedAPI(self.respond)

    def create_agent(self, **options):
        tools = [tool(self.handle_call, name=name, **own_options) for name, own_options in TOOL_OPTIONS.items()]
        return Agent("scripted", tools=tools, client=self.api.client(), **options)

    def write_log(self, *fields):
        with open(self.log_path, "a") as file:
            file.write(json.dumps(fields) + "\n")

    def reaches_kill_point(self, kind):
        self.point_counts[kind] += 1
        return self.run_id == f"{kind}-{self.point_counts[kind]}" and not self.is_resume

    def kill_process(self, kind):
        self.write_log("killed", kind)
        os.kill(os.getpid(), signal.SIGKILL)

    def make_reply(self, key, *calls):
        """The reply's text is `key`, which identifies its request in the log."""
        self.write_log("request", key)
        return [key, *calls]

    async def handle_call(self, ctx: Context, label: str) -> str:
        if self.reaches_kill_point("handler"):
            self.kill_process("handler")
        self.write_log("effect", label, ctx.idempotency_key)
        result = await self.compute_result(label)
        if self.reaches_kill_point("handler"):
            self.kill_process("handler")
        return result

    async def compute_result(self, label):
        await anyio.lowlevel.checkpoint()
        return f"Finished {label}."


class ToolsScenario(Scenario):
    """Every kind of tool, and a dropped connection."""

    def respond(self, request):
        if len(self.api.requests) == 2 and not self.is_resume:
            return Fault("drop")
        calls_by_turn = [
            map(make_call, ["read_1", "read_2", "send_1", "send_2", "put_1"]),
            map(make_call, ["pay_1", "send_3", "build_1"]),
            [make_call("read_3"), Call("wait", id="toolu_wait")],
        ]
        turn = count_replies(request)
        return self.make_reply(f"turn {turn}", *calls_by_turn[turn]) if turn < 3 else self.make_reply(f"done {turn}")


class ChildrenScenario(Scenario):
    """Two parallel child agents, each with an ordinary call and an approval."""

    def create_agent(self, **options):
        delegate = super().create_agent().as_tool("delegate", "Delegate a task.")
        return Agent("scripted", tools=[delegate], client=self.api.client(), **options)

    def respond(self, request):
        task = re.search("parent|left|right", json.dumps(request["messages"][0]))[0]
        if count_replies(request):
            self.write_log("last_message", request["messages"][-1])
            return self.make_reply(f"done {task}")
        if task == "parent":
            calls = [Call("delegate", {"task": name}, id=f"toolu_{name}") for name in ("left", "right")]
            return self.make_reply("start parent", *calls)
        return self.make_reply(f"start {task}", make_call(f"send_{task}"), make_call(f"pay_{task}"))


class SummaryScenario(Scenario):
    """Results that exceed the context window in total, while two background calls are open."""

    def create_api(self):
        return ScriptedAPI(self.respond, context_window=4000)

    def create_agent(self, **options):
        return super().create_agent(limits=Limits(context_tokens=4000), **options)

    def respond(self, request):
        text = json.dumps(request["messages"])
        step = max(map(int, re.findall(r"step (\d+)", text)), default=0)
        if "Write a summary" in json.dumps(request["messages"][-1]):
            return self.make_reply(f"summary after step {step}")
        if step == SUMMARY_STEP_COUNT:
            return self.make_reply(f"done {count_replies(request)}")
        labels = [f"send_{step + 1}", *([] if step else ["build_1", "watch_1"])]
        return self.make_reply(f"step {step + 1}", *map(make_call, labels))

    async def compute_result(self, label):
        # The log is shared between processes, as an event could not be.
        while not label.startswith("send") and f'"step {SUMMARY_STEP_COUNT}"' not in self.log_path.read_text():
            await anyio.sleep(0.005)
        return f"Finished {label}." + " data" * (700 if label.startswith("send") else 0)


SCENARIOS = {"tools": ToolsScenario, "children": ChildrenScenario, "summary": SummaryScenario}


class KillingJournal:
    def __init__(self, journal, scenario):
        self.journal, self.scenario, self.release = journal, scenario, journal.release

    async def claim(self, run_id):
        records = await self.journal.claim(run_id)
        self.scenario.write_log("claimed", [*map(json.loads, records)])
        return records

    async def append(self, run_id, records, status):
        for record_count in range(1, len(records) + 1):  # The boundaries inside a batch are kill points too.
            if self.scenario.reaches_kill_point("record"):
                await self.journal.append(run_id, records[:record_count], status)
                self.scenario.kill_process("record")
        await self.journal.append(run_id, records, status)


async def run_scenario(scenario, create_journal):
    agent = scenario.create_agent(journal=KillingJournal(create_journal(), scenario))
    result = None if scenario.is_resume else await agent.run("You are the parent.", run_id=scenario.run_id)
    with anyio.fail_after(60):
        while result is None or result.pending:
            decisions = {call.id: Approve() for call in result.pending} if result else {}
            try:
                result = await agent.resume(scenario.run_id, decisions=decisions)
            except RunBusy:  # The killed process's Postgres lease has not expired yet.
                await anyio.sleep(0.05)
    usage = {name: getattr(result.usage, name) for name in ("requests", "output_tokens", "tool_calls")}
    scenario.write_log("ended", result.messages, usage, scenario.api.output_tokens, scenario.api.refusals)


def run_in_fork(scenario, create_journal):
    """Return the exit code. A fork is a real process that needs no imports."""
    if process_id := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    try:
        anyio.run(run_scenario, scenario, create_journal)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def kill_at_every_point(scenario_class, directory, create_journal):
    """All kills come before all resumes, so that Postgres leases expire together."""
    anyio.run(run_scenario, scenario_class(directory), MemoryJournal)  # This also fills the caches that forks inherit.
    gc.freeze()
    killed_run_ids = []
    for kind in ("record", "handler"):
        for run_id in (f"{kind}-{number}" for number in itertools.count(1)):
            if (exit_code := run_in_fork(scenario_class(directory, run_id), create_journal)) != -signal.SIGKILL:
                break
            killed_run_ids.append(run_id)
        assert exit_code == 0, f"Run {run_id} exited with {exit_code}."
    for run_id in killed_run_ids:
        exit_code = run_in_fork(scenario_class(directory, run_id, is_resume=True), create_journal)
        assert exit_code == 0, f"The resumed run {run_id} exited with {exit_code}."


async def race_on_approval(agent):
    print("ready", flush=True)
    input()
    try:
        print((await agent.resume("complete", decisions={"toolu_pay_1": Approve()})).output)
    except RunBusy:
        print("busy")


def main(action, scenario_name, directory, postgres_url=None):
    scenario_class, directory = SCENARIOS[scenario_name], Path(directory)
    if postgres_url:
        from callstream.journal import PostgresJournal

    def create_journal():
        return (
            PostgresJournal(postgres_url, lease_duration=0.5) if postgres_url else SQLiteJournal(directory / "runs.db")
        )

    if action == "kill":
        return kill_at_every_point(scenario_class, directory, create_journal)
    agent = scenario_class(directory).create_agent(journal=create_journal())
    return agent.run_sync("Go.", run_id="complete") if action == "pause" else anyio.run(race_on_approval, agent)


if __name__ == "__main__":
    main(*sys.argv[1:])
