"""Measuring the time of functions, and the time and peak memory of commands."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

VEDUTA_COMMAND = sys.executable, "-m", "veduta"
_MIN_SAMPLE_COUNT = 7
_MAX_BUDGET_FACTOR = 20


@dataclass
class Comparison:
    """One job, run by veduta and optionally by a baseline, on the same input and thread count."""

    job_name: str
    run_veduta: Callable[[], object]
    baseline_name: str = ""
    run_baseline: Callable[[], object] | None = None
    thread_count: int = 1
    # Accuracy or agreement, printed beside the times.
    quality: str = ""
    # Whether this row represents its job in the manual.
    is_headline: bool = False


class CommandResult(NamedTuple):
    seconds: float
    peak_megabytes: float
    stdout: str


def measure_median_seconds(*jobs: Callable[[], object], budget_seconds: float = 1.5) -> list[float]:
    """Return the median time of each job. Runs are interleaved, so all have the same system load.

    Sampling continues past `budget_seconds`, for up to 20 times as long, until the first job has
    7 samples.
    """
    samples: list[list[float]] = [[] for _ in jobs]
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < budget_seconds * (
        _MAX_BUDGET_FACTOR if len(samples[0]) < _MIN_SAMPLE_COUNT else 1
    ):
        for job, durations in zip(jobs, samples, strict=True):
            deadline = time.perf_counter() + budget_seconds / 20
            while True:
                call_time = time.perf_counter()
                job()
                durations.append(time.perf_counter() - call_time)
                if time.perf_counter() > deadline:
                    break
    return [statistics.median(durations) for durations in samples]


def wait_for_process(process: subprocess.Popen) -> tuple[int, float]:
    """Return the wait status of `process`, and its peak resident memory in MB. Needs Unix."""
    _, status, usage = os.wait4(process.pid, 0)
    return status, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure_command(*arguments: object) -> CommandResult:
    """Run `veduta` with `arguments` in a subprocess, and exit if it fails."""
    start_time = time.perf_counter()
    command = [*VEDUTA_COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        stdout = process.stdout.read()
        status, peak_megabytes = wait_for_process(process)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return CommandResult(time.perf_counter() - start_time, peak_megabytes, stdout)


def format_duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"
