"""Run every crate's criterion benchmarks, and print their median times.

Peak f32 throughput is measured with register-only multiply-adds. The int8 peak is taken as four
times that: the limit with VNNI, which AVX2 cannot reach.
"""

import json
import shutil
import subprocess

from benches import ROOT_DIRECTORY
from benches.common.doc_tables import build_parser, format_table
from benches.common.timing import format_duration

RESULT_DIRECTORY = ROOT_DIRECTORY / "target" / "criterion"
CRITERION_OPTIONS = "--warm-up-time=0.2 --measurement-time=0.5 --sample-size=10 --nresamples=1000"
# Prefixes of the groups whose throughput counts multiply-adds.
MULTIPLY_ADD_GROUPS = "peak", "depth", "750"


def run_criterion() -> None:
    shutil.rmtree(RESULT_DIRECTORY, ignore_errors=True)
    sources = sorted(ROOT_DIRECTORY.glob("rust/*/benches/*.rs"))
    targets = [f"--bench={source.stem}" for source in sources]
    command = ["cargo", "bench", "--workspace", "--exclude=veduta-py", *targets]
    subprocess.run([*command, "--", *CRITERION_OPTIONS.split()], cwd=ROOT_DIRECTORY, check=True)


def read_results() -> tuple[dict[str, float], dict[str, float]]:
    """Return the median seconds and, where counted, the multiply-adds per second, by id."""
    durations, throughputs = {}, {}
    for path in sorted(RESULT_DIRECTORY.glob("**/new/benchmark.json")):
        benchmark = json.loads(path.read_text())
        estimates = json.loads(path.with_name("estimates.json").read_text())
        name, seconds = benchmark["full_id"], estimates["median"]["point_estimate"] / 1e9
        durations[name] = seconds
        if benchmark["group_id"].startswith(MULTIPLY_ADD_GROUPS):
            throughputs[name] = benchmark["throughput"]["Elements"] / seconds
    return durations, throughputs


def format_results(durations: dict[str, float], throughputs: dict[str, float]) -> str:
    # An id that is specific to an instruction set ends with its name.
    peaks = {
        name.split()[-1]: throughput
        for name, throughput in throughputs.items()
        if name.startswith("peak")
    }
    rows = []
    for name, seconds in durations.items():
        throughput_cells = "", ""
        if throughput := throughputs.get(name):
            peak = peaks.get(name.split()[-1], max(peaks.values())) * (1 if "f32" in name else 4)
            throughput_cells = f"{throughput / 1e9:.0f}", f"{throughput / peak:.0%}"
        rows.append([name, format_duration(seconds), *throughput_cells])
    header = "Benchmark", "Time", "Billion multiply-adds per second", "Fraction of peak"
    return format_table(header, rows)


if __name__ == "__main__":
    build_parser(__doc__).parse_args()
    run_criterion()
    print(format_results(*read_results()))
