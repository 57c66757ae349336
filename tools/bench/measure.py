"""Sampling of CPU time, wall time and memory."""

import gc
import multiprocessing
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple


class Sample(NamedTuple):
    cpu_seconds: float
    """Summed over all threads of the process."""
    wall_seconds: float
    peak_memory_bytes: float
    """The peak resident set size since the process started."""


def get_peak_memory() -> int:
    """Return the peak resident set size in bytes."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts at the parent process's value.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_sample(operation: Callable[[], object], run_count: int = 1) -> Sample:
    """Return the mean of `run_count` consecutive calls."""
    gc.collect()  # The collector stays enabled, but a sample must not include the previous sample's garbage.
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    for _ in range(run_count):
        operation()
    cpu_seconds, wall_seconds = time.process_time() - cpu_start, time.perf_counter() - wall_start
    return Sample(cpu_seconds / run_count, wall_seconds / run_count, get_peak_memory())


def compute_median(samples: Iterable[Sample]) -> Sample:
    return Sample(*map(statistics.median, zip(*samples, strict=True)))


def interleave_samplers[Key: Hashable](
    samplers: Mapping[Key, Callable[[], Sample]], max_sample_count: int, time_budget: float = 1.0
) -> dict[Key, Sample]:
    """Return each sampler's median. They run round-robin, so that a change in the machine's load affects all alike.

    A sampler gets at least one sample, and no more once it has used `time_budget` seconds of wall time.
    """
    samples: dict[Key, list[Sample]] = {key: [] for key in samplers}
    elapsed_seconds = dict.fromkeys(samplers, 0.0)
    for _ in range(max_sample_count):
        for key, sampler in samplers.items():
            if elapsed_seconds[key] < time_budget:
                start_time = time.perf_counter()
                samples[key].append(sampler())
                elapsed_seconds[key] += time.perf_counter() - start_time
    return {key: compute_median(values) for key, values in samples.items()}


def create_worker_process() -> ProcessPoolExecutor:
    """Return an executor with one new interpreter, which inherits none of this process's modules or objects."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
