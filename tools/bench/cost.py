"""Billed input tokens, in a simulation of the documented prompt cache rules. It runs on a virtual clock."""

from collections.abc import Sequence
from dataclasses import dataclass

from report import format_table, print_progress
from simulated_runners import FINAL_TEXT, RUNNER_BUILDERS, RunnerOptions, run_prompts
from virtual_clock import run_on_virtual_clock

from callstream.testing import Call, ScriptedAPI, by_turn

_FIRST_BYTE_SECONDS = 0.8
_CHARS_PER_TOKEN = 4
_RESULT_TOKENS = 400


@dataclass(frozen=True)
class Job:
    title: str
    run_count: int
    concurrency: int
    system_tokens: int
    prompt_tokens: int
    tool_turn_count: int


JOBS = [
    Job("200 one-shot documents of 1,500 tokens, 6,000 of system, 50 at once", 200, 50, 6000, 1500, 0),
    Job("60 runs of 2 tool turns, 8,000 of system, 20 at once", 60, 20, 8000, 50, 2),
    Job("20 runs at once of 1 tool turn, 20,000 of system", 20, 20, 20_000, 50, 1),
    Job("One run of 40 tool turns", 1, 1, 3000, 50, 40),
]


def make_text(label: str, token_count: int) -> str:
    return label.ljust(token_count * _CHARS_PER_TOKEN, ".")


async def read_record(record_id: int) -> str:
    """Read one record."""
    return make_text(f"Record {record_id}", _RESULT_TOKENS)


def measure_billed_tokens(job: Job, runner_name: str, *, is_caching: bool) -> float:
    """Return the job's input in base tokens. Raises unless every run made exactly the expected requests."""
    calls = [Call("read_record", {"record_id": turn}) for turn in range(job.tool_turn_count)]
    api = ScriptedAPI(
        by_turn(*calls, FINAL_TEXT), cache=True, first_byte_seconds=_FIRST_BYTE_SECONDS, keep_requests=False
    )
    options = RunnerOptions(make_text("Instructions", job.system_tokens), [read_record] if calls else [], is_caching)
    prompts = [make_text(f"Prompt {index}", job.prompt_tokens) for index in range(job.run_count)]
    run_prompt = RUNNER_BUILDERS[runner_name](api.client(), options)
    if errors := run_on_virtual_clock(run_prompts(run_prompt, prompts, job.concurrency)):
        raise ExceptionGroup(f"{runner_name} failed {len(errors)} runs of {job.title!r}", errors[:1])
    if api.status_counts != (expected := {200: job.run_count * (job.tool_turn_count + 1)}):
        raise RuntimeError(f"{runner_name} received {dict(api.status_counts)} in {job.title!r}, expected {expected}.")
    return api.billed_input_tokens


def build_cost_table(runner_names: Sequence[str] = tuple(RUNNER_BUILDERS), jobs: Sequence[Job] = JOBS) -> str:
    """Return a Markdown table with a caption. `runner_names` must have "callstream" and at least one peer."""
    peer_names = [name for name in runner_names if name != "callstream"]
    rows = []
    for job in jobs:
        print_progress(job.title)
        own_tokens = measure_billed_tokens(job, "callstream", is_caching=False)
        peer_tokens = [
            [measure_billed_tokens(job, name, is_caching=is_caching) for is_caching in (False, True)]
            for name in peer_names
        ]
        ratio = min(map(min, peer_tokens)) / own_tokens
        cells = [" / ".join(f"{tokens / 1000:,.0f}" for tokens in pair) for pair in peer_tokens]
        rows.append([job.title, f"{own_tokens / 1000:,.0f}", *cells, f"{ratio:.2f}x"])
    caption = (
        f"A simulation of the documented cache rules, with {_FIRST_BYTE_SECONDS} s to the first byte and "
        f"{_RESULT_TOKENS} tokens per tool result. Input in thousands of base tokens: callstream at its defaults, "
        "and each peer at its defaults / with its caching on."
    )
    return f"{caption}\n\n{format_table(['Job', 'callstream', *peer_names, 'Cheapest peer / callstream'], rows)}"


if __name__ == "__main__":
    print(build_cost_table())
