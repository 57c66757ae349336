"""callstream and its peers on the same workloads, each runner in its own process."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from measure import Sample, compute_median, create_worker_process, interleave_samplers, measure_sample
from report import format_duration, format_table, print_progress
from runners import PEERS, REFERENCES, RUNNERS, TRANSPORT_ONLY
from server import run_server, select_workload
from workloads import StreamSummary, Workload, compute_critical_path

_COMPARISON_COUNT = 3
_MAX_SAMPLE_COUNT = 15
_WARMUP_WORKLOAD = Workload("turns", 4)


@dataclass(frozen=True)
class Row:
    title: str
    workload: Workload
    metric: Literal["CPU", "peak memory", "wall time"] = "CPU"

    def get_value(self, sample: Sample) -> float:
        values = {"CPU": sample.cpu_seconds, "peak memory": sample.peak_memory_bytes, "wall time": sample.wall_seconds}
        return values[self.metric]

    def format_value(self, value: float) -> str:
        return f"{value / 1e6:.0f} MB" if self.metric == "peak memory" else format_duration(value)


_CONCURRENT_WORKLOAD = Workload("turns", 2, event_interval=0.02, concurrency=200)
ROWS = [
    Row("4 tool turns", Workload("turns", 4)),
    Row("80 tool turns", Workload("turns", 80)),
    Row("One 96 KB string", Workload("string", 96_000)),
    Row("1,200 nested rows", Workload("rows", 1200)),
    Row("200 paced runs at once", _CONCURRENT_WORKLOAD),
    Row("200 paced runs at once", _CONCURRENT_WORKLOAD, "peak memory"),
    Row("6 slow read-only calls", Workload("slow", 6, event_interval=0.02), "wall time"),
]

type Figures = dict[Row, dict[str, float]]


class Worker:
    """One runner on one workload, with the event loop that owns its connections."""

    def __init__(self, runner_name: str, url: str, workload: Workload) -> None:
        select_workload(url, workload)
        self._workload, self._executes_calls = workload, runner_name != TRANSPORT_ONLY
        self._loop, self._stack = asyncio.Runner(), AsyncExitStack()
        self._run = self._loop.run(self._stack.enter_async_context(RUNNERS[runner_name](workload)))

    def take_sample(self) -> Sample:
        summaries: list[StreamSummary] = []

        async def run_concurrently() -> None:
            summaries.extend(await asyncio.gather(*(self._run() for _ in range(self._workload.concurrency))))

        sample = measure_sample(lambda: self._loop.run(run_concurrently()))
        if self._executes_calls:
            self._workload.verify_calls(self._workload.concurrency)
            for summary in summaries:
                self._workload.verify_stream(summary)
        return sample

    def close(self) -> None:
        self._loop.run(self._stack.aclose())
        self._loop.close()


_workers: dict[str, Worker] = {}  # In a runner's process, its only worker.


def _open_worker(runner_name: str, url: str, workload: Workload) -> None:
    _workers[runner_name] = Worker(runner_name, url, workload)


def _sample_worker(runner_name: str) -> Sample:
    return _workers[runner_name].take_sample()


def _close_worker(runner_name: str) -> None:
    _workers.pop(runner_name).close()


def run_comparison(
    url: str, workloads: list[Workload], runner_names: Sequence[str], max_sample_count: int
) -> dict[Workload, dict[str, Sample]]:
    def call_in_every_process(function: object, *arguments: object) -> None:
        for future in [process.submit(function, name, *arguments) for name, process in processes.items()]:
            future.result()

    def take_sample(name: str) -> Sample:
        return processes[name].submit(_sample_worker, name).result()

    def measure_workload(workload: Workload, sample_count: int) -> dict[str, Sample]:
        call_in_every_process(_open_worker, url, workload)
        medians = interleave_samplers({name: functools.partial(take_sample, name) for name in processes}, sample_count)
        call_in_every_process(_close_worker)
        return medians

    with ExitStack() as stack:
        processes = {name: stack.enter_context(create_worker_process()) for name in runner_names}
        measure_workload(_WARMUP_WORKLOAD, 2)
        # Peak memory never decreases, so the workload that reports it runs first.
        ordered = sorted(workloads, key=lambda workload: workload != _CONCURRENT_WORKLOAD)
        return {workload: measure_workload(workload, max_sample_count) for workload in ordered}


def measure_figures(rows: list[Row], runner_names: Sequence[str], *, is_quick: bool) -> Figures:
    samples = defaultdict[Workload, list[dict[str, Sample]]](list)
    with run_server() as url:
        for index in range(1 if is_quick else _COMPARISON_COUNT):
            print_progress(f"Comparison {index + 1}")
            # The wall time row consists of fixed delays, so repeating it would add time and no precision.
            workloads = list(dict.fromkeys(row.workload for row in rows if row.metric != "wall time" or not index))
            comparison = run_comparison(url, workloads, runner_names, 3 if is_quick else _MAX_SAMPLE_COUNT)
            for workload, samples_by_runner in comparison.items():
                samples[workload].append(samples_by_runner)
    figures: Figures = {}
    for row in rows:
        medians = {
            name: compute_median(by_runner[name] for by_runner in samples[row.workload]) for name in runner_names
        }
        figures[row] = {name: row.get_value(sample) for name, sample in medians.items()}
        if row.metric == "wall time" and TRANSPORT_ONLY in runner_names:  # Its own time excludes the tools.
            figures[row][TRANSPORT_ONLY] = compute_critical_path(row.workload)
    return figures


def format_regions(figures: Figures, runner_names: Sequence[str]) -> dict[str, str]:
    def format_values(names: list[str]) -> str:
        rows = [[row.title, row.metric, *(row.format_value(figures[row][name]) for name in names)] for row in figures]
        return format_table(["Workload", "Metric", *names], rows)

    own_names = ["callstream"] if "callstream" in runner_names else []
    peer_names = [name for name in PEERS if name in runner_names]
    regions = {"comparison": format_values([*own_names, *peer_names])}
    if own_names and peer_names:
        ratio_rows = []
        for row, values in figures.items():
            best_name = min(peer_names, key=values.__getitem__)
            ratio_rows.append([row.title, row.metric, best_name, f"{values[best_name] / values['callstream']:.2f}x"])
        regions["ratios"] = format_table(["Workload", "Metric", "Best peer", "Best peer / callstream"], ratio_rows)
    if reference_names := [name for name in REFERENCES if name in runner_names]:
        regions["references"] = format_values([*own_names, *reference_names])
    return regions


def draw_chart(figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    names, colors = ["callstream", *PEERS], ["#c2410c", *["#64748b"] * len(PEERS)]
    rows = [row for row in figures if row.metric != "peak memory"]
    chart = Figure(figsize=(10, 6.6), layout="constrained")
    chart.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
    chart.suptitle("Each library at its defaults, against a scripted model. Shorter is better.")
    for axes, row in zip(chart.subplots(len(rows) // 2, 2).flat, rows, strict=True):
        bars = axes.barh(names, [figures[row][name] for name in names], color=colors)
        axes.bar_label(bars, [row.format_value(figures[row][name]) for name in names], padding=3, fontsize=9)
        axes.set_title(f"{row.title}: {row.metric}", loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xmargin=0.2)
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path, dpi=110)
