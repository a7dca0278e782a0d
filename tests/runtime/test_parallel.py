import itertools
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import VEDUTA_COMMAND
from veduta import _native
from veduta.runtime.parallel import ExecutionContext, limit_threads, map_ordered
from veduta.runtime.progress import set_progress_listener

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

FORK_SCRIPT = """
import multiprocessing, sys
from veduta import SceneClassifier, read_labelled

data = read_labelled(sys.argv[1])

def train_and_predict():
    model = SceneClassifier("fast", n_jobs=2).fit(data.paths, data.labels).model_
    return [model.predict_proba(data.paths[:count], n_jobs=2).tolist() for count in (1, 36)]

expected = train_and_predict()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(train_and_predict).get(timeout=60) == expected == train_and_predict()
"""


@pytest.mark.slow
def test_training_and_predicting_work_after_fork(stripes):
    subprocess.run([sys.executable, "-c", FORK_SCRIPT, stripes], check=True, timeout=120)


QUOTA_SCRIPT = """
echo "0::/" > cgroup
mount --bind cgroup /proc/$$/cgroup && mount -t tmpfs none /sys/fs/cgroup || exit 77
touch /sys/fs/cgroup/cgroup.controllers; echo "100000 100000" > /sys/fs/cgroup/cpu.max
exec "$0" -c "from veduta.runtime.parallel import resolve_thread_count
print(*map(resolve_thread_count, (None, -1, 3)))"
"""


def test_default_thread_count_respects_the_cgroup_cpu_quota(tmp_path):
    # The mock cgroup files exist only in the child's own mount namespace.
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", QUOTA_SCRIPT, sys.executable]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if process.returncode == 77 or process.stderr.startswith("unshare"):
        pytest.skip("needs a mount namespace")
    assert process.stdout == "1 1 3\n", process.stderr


def sample_runnable_thread_counts(process):
    """Yield the number of runnable threads in `process`, which other load does not affect."""
    while process.poll() is None:
        try:
            states = [path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/stat")]
        except OSError:
            continue
        yield sum(state.rpartition(") ")[2][0] == "R" for state in states)
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("options", "environment"), [(["--jobs=1"], {}), ([], {"OMP_NUM_THREADS": "1"})]
)
@pytest.mark.parametrize("command", ["train", "predict"])
@pytest.mark.slow
def test_one_job_keeps_one_thread_runnable(
    stripes, stripes_model, tmp_path, command, options, environment
):
    model_options = ["--model", stripes_model] if command == "predict" else []
    process = subprocess.Popen(
        [*VEDUTA_COMMAND, command, stripes, "-o", tmp_path / "out", *model_options, *options],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "4", **environment},
    )
    samples = list(sample_runnable_thread_counts(process))
    assert process.returncode == 0
    # Two are runnable for a moment whenever one hands work to another.
    assert sum(count > 1 for count in samples) < 0.2 * len(samples)


@given(st.lists(st.integers(), max_size=100), st.integers(1, 4))
def test_map_items_equals_map_and_reports_every_item(items, n_jobs):
    tasks, steps = [], []

    def record_task(description, total):
        tasks.append((description, total))
        return nullcontext(steps.append)

    with set_progress_listener(record_task):
        results = list(ExecutionContext(n_jobs).map_items(str, items, "Formatting"))
    assert results == list(map(str, items))
    assert tasks == [("Formatting", len(items))] and sum(steps) == len(items)


def test_map_ordered_reads_a_bounded_number_of_items_ahead():
    items = itertools.count()
    with limit_threads(2):
        assert next(map_ordered(str, items)) == "0"
    assert next(items) <= 5


def test_thread_limit_applies_to_the_function_but_not_to_the_consumer():
    results = ExecutionContext(3).map_items(lambda _: _native.get_threads(), [None])
    assert (next(results), _native.get_threads()) == (3, 1)
