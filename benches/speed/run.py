"""Time veduta against its baselines.

Each suite runs in its own process: once with the CPU's best instruction set and, if that is
AVX-512, once with veduta and the baselines limited to AVX2. Every row is written to
benches/out/speed.md. Once all suites have results, the headline rows go to docs/benchmarks.md.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import threadpool_limits
from veduta import _native

from benches import OUTPUT_DIRECTORY, ROOT_DIRECTORY
from benches.common.doc_tables import build_parser, format_table, write_block
from benches.common.timing import format_duration, measure_median_seconds

SUITES_BY_BLOCK = {
    "speed-commands": ["commands", "fits"],
    "speed-library": ["models", "search", "photos"],
    "speed-methods": ["patches", "exemplar", "background", "contours", "products"],
}
SUITES = sorted(suite for suites in SUITES_BY_BLOCK.values() for suite in suites)
AVX2_VARIABLES = {
    "VEDUTA_SIMD": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "OPENCV_CPU_DISABLE": "AVX512-SKX",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
# The first two slow the baselines' BLAS, and the last makes every command recompile its modules.
EXCLUDED_VARIABLES = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"
BASELINE_PACKAGES = (
    "numpy pillow scikit-learn scikit-image opencv-contrib-python-headless torch onnxruntime"
)


class Measurement(NamedTuple):
    job_name: str
    thread_count: int
    baseline_name: str
    quality: str
    is_headline: bool
    seconds: float
    baseline_seconds: float | None = None

    @property
    def key(self) -> tuple[str, int, str]:
        return self.job_name, self.thread_count, self.baseline_name

    def format_speedup(self) -> str:
        if not self.baseline_seconds:
            return ""
        return f"{float(f'{self.baseline_seconds / self.seconds:.2g}'):g}"


def measure_suite(suite: str, result_path: Path) -> None:
    measurements = []
    for comparison in import_module(f"benches.speed.{suite}").generate_comparisons():
        jobs = filter(None, (comparison.run_veduta, comparison.run_baseline))
        with threadpool_limits(comparison.thread_count):
            durations = measure_median_seconds(*jobs)
        measurement = Measurement(
            comparison.job_name,
            comparison.thread_count,
            comparison.baseline_name,
            comparison.quality,
            comparison.is_headline,
            *durations,
        )
        measurements.append(measurement)
        speedup, duration = measurement.format_speedup(), format_duration(measurement.seconds)
        cells = speedup.rjust(5), duration.rjust(8), *measurement.key, measurement.quality
        print(*cells, sep=" | ", flush=True)
    result_path.write_text(json.dumps(measurements))


def read_measurements(run_name: str) -> list[Measurement]:
    path = OUTPUT_DIRECTORY / f"{run_name}.json"
    return [Measurement(*row) for row in json.loads(path.read_text())] if path.exists() else []


def format_report(suites: list[str], headlines_only: bool) -> str:
    """Return a table of the suites' measurements, without empty columns."""
    rows = []
    for suite in suites:
        avx2_speedups = {
            measurement.key: measurement.format_speedup()
            for measurement in read_measurements(f"{suite}-avx2")
        }
        rows += [
            (
                measurement.job_name,
                measurement.thread_count,
                format_duration(measurement.seconds),
                measurement.baseline_name,
                measurement.format_speedup(),
                avx2_speedups.get(measurement.key, ""),
                measurement.quality,
            )
            for measurement in read_measurements(suite)
            if measurement.is_headline or not headlines_only
        ]
    header = "Job", "Threads", "Time", "Baseline", "Ratio", "On AVX2", "Quality"
    columns = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return format_table(
        [header[column] for column in columns],
        [[row[column] for column in columns] for row in rows],
    )


def describe_machine() -> str:
    cpu, cpuinfo_path = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        pairs = (line.partition(":") for line in cpuinfo_path.read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in pairs}
        if "model name" in fields:
            cpu = f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in BASELINE_PACKAGES.split())
    return (
        f"{cpu}, {os.cpu_count()} cores, {_native.get_instruction_set()}; "
        f"Python {platform.python_version()}, {versions}."
    )


def write_reports() -> None:
    full_report = f"{format_report(SUITES, headlines_only=False)}\n\n{describe_machine()}\n"
    (OUTPUT_DIRECTORY / "speed.md").write_text(full_report, "utf-8")
    if missing_suites := [suite for suite in SUITES if not read_measurements(suite)]:
        print(f"docs/benchmarks.md is not updated: no results for {', '.join(missing_suites)}")
        return
    for block_name, suites in SUITES_BY_BLOCK.items():
        write_block("benchmarks.md", block_name, format_report(suites, headlines_only=True))
    write_block("benchmarks.md", "speed-machine", describe_machine())


def run_suites(suites: list[str], include_avx2: bool) -> None:
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    inherited = {key: value for key, value in os.environ.items() if key not in EXCLUDED_VARIABLES}
    environments = {"": inherited}
    if include_avx2 and _native.get_instruction_set() == "avx512":
        environments["-avx2"] = inherited | AVX2_VARIABLES
    for suite in suites:
        (OUTPUT_DIRECTORY / f"{suite}-avx2.json").unlink(missing_ok=True)
        for suffix, environment in environments.items():
            print(f"{suite}{suffix}", flush=True)
            result_path = OUTPUT_DIRECTORY / f"{suite}{suffix}.json"
            command = [sys.executable, "-m", "benches.speed.run", suite, "--result", result_path]
            subprocess.run(command, cwd=ROOT_DIRECTORY, env=environment, check=True)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, help="default: all")
    parser.add_argument("--no-avx2", action="store_true", help="skip the run limited to AVX2")
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.result:
        measure_suite(arguments.suites[0], arguments.result)
    else:
        run_suites(arguments.suites or SUITES, include_avx2=not arguments.no_avx2)
        write_reports()


if __name__ == "__main__":
    main()
