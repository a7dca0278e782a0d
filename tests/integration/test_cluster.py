"""A real scheduler and two worker processes, on loopback."""

import itertools
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from support.commands import run_veduta
from support.tiny_siglip import write_swatches

distributed = pytest.importorskip("distributed")

from veduta.runtime import cluster  # noqa: E402

pytestmark = pytest.mark.slow


class Cluster:
    def __init__(self, directory, processes):
        self.processes, self.workers = processes, []
        scheduler_file = directory / "scheduler.json"
        self.directory, self.file_options = directory, ["--scheduler-file", scheduler_file]
        self.scheduler = self.start_process(
            "dask_scheduler", "--port=0", "--dashboard-address=127.0.0.1:0"
        )
        while not (scheduler_file.exists() and scheduler_file.read_text().endswith("}")):
            assert self.scheduler.poll() is None
            time.sleep(0.05)
        self.address = json.loads(scheduler_file.read_text())["address"]

    def start_process(self, program, *arguments):
        # Workers unpickle `SquareTask` from this module.
        paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        common_options = ["--host=127.0.0.1", "--no-dashboard", *self.file_options]
        process = subprocess.Popen(
            [sys.executable, "-m", f"distributed.cli.{program}", *common_options, *arguments],
            env={
                **os.environ,
                "PYTHONPATH": paths,
                "DASK_TEMPORARY_DIRECTORY": str(self.directory),
            },
            cwd=self.directory,
            stderr=subprocess.DEVNULL,
        )
        self.processes.callback(process.wait)
        self.processes.callback(process.kill)
        return process

    def start_workers(self, count):
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        options = ["--nthreads=1", "--no-nanny", "--dashboard-address=127.0.0.1:0"]
        while len(self.workers) < count:
            self.workers.append(self.start_process("dask_worker", *options))
        with distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=60)
        return self


@pytest.fixture(scope="module")
def dask_cluster(tmp_path_factory):
    with ExitStack() as processes:
        yield Cluster(tmp_path_factory.mktemp("dask"), processes)


class SquareTask:
    """Returns a number's square, the process ID, and how often that process unpickled a task."""

    unpickle_count = 0

    def __init__(self):
        self.weights = bytes(3_000_000)

    def __setstate__(self, state):
        SquareTask.unpickle_count += 1

    def __call__(self, number):
        time.sleep(0.03)
        return number * number, os.getpid(), SquareTask.unpickle_count


def test_results_are_ordered_after_a_worker_is_killed(dask_cluster):
    killed_worker, surviving_worker = dask_cluster.start_workers(2).workers
    results = []
    for result in cluster.map_on_cluster(SquareTask(), range(120), dask_cluster.address):
        results.append(result)
        if result[1] == killed_worker.pid:
            killed_worker.kill()
    squares, process_ids, unpickle_counts = zip(*results, strict=True)
    assert list(squares) == [number * number for number in range(120)]
    assert set(process_ids) == {killed_worker.pid, surviving_worker.pid}
    assert process_ids[-1] == surviving_worker.pid
    assert set(unpickle_counts) == {1}


def test_batches_are_consumed_lazily_and_wait_for_a_new_worker(dask_cluster):
    numbers, workers = itertools.count(), dask_cluster.start_workers(1).workers
    with closing(cluster.map_on_cluster(SquareTask(), numbers, dask_cluster.address)) as results:
        assert next(results)[0] == 0
        next_number = next(numbers)
        assert next_number <= 4 * len(workers)
        for worker in workers:
            worker.kill()
            worker.wait()
        (new_worker,) = dask_cluster.start_workers(1).workers
        squares, process_ids, _ = zip(*itertools.islice(results, 20), strict=True)
    assert list(squares) == [number * number for number in range(1, 22) if number != next_number]
    assert process_ids[-1] == new_worker.pid


def test_train_and_predict_match_local_results(dask_cluster, stripes, stripes_model, tmp_path):
    scheduler_options = ["--scheduler", dask_cluster.start_workers(2).address]
    model = tmp_path / "remote.veduta"
    run_veduta(
        "train", stripes.name, "-o", model, "--preset=fast", *scheduler_options, cwd=stripes.parent
    )
    remote_result = run_veduta("predict", ".", "--model", model, *scheduler_options, cwd=stripes)
    assert remote_result.stderr.splitlines()[-1].startswith("36 photos: 36 labelled")
    assert "Warning" not in remote_result.stderr
    assert (
        remote_result.stdout
        == run_veduta("predict", ".", "--model", stripes_model, cwd=stripes).stdout
    )


def test_task_exception_reaches_the_caller(dask_cluster):
    with pytest.raises(ValueError, match="invalid literal"):
        list(cluster.map_on_cluster(int, ["1", "x"], dask_cluster.start_workers(1).address))
    with pytest.raises(FileNotFoundError):
        list(cluster.map_on_cluster(os.stat, ["missing"], dask_cluster.address))


def test_batch_that_kills_its_workers_raises_connection_error(tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    with ExitStack() as processes, pytest.raises(ConnectionError, match="more memory"):
        list(
            cluster.map_on_cluster(
                os._exit, [1], Cluster(tmp_path, processes).start_workers(1).address
            )
        )


def test_lost_scheduler_raises_connection_error(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 1)
    with ExitStack() as processes:
        local_cluster = Cluster(tmp_path, processes)
        monkeypatch.setattr(cluster, "WORKER_TIMEOUT_SECONDS", 0.2)
        with pytest.raises(ConnectionError, match="no workers"):
            cluster.connect_client(local_cluster.address)
        with pytest.raises(ConnectionError, match="lost the scheduler"):
            for _ in cluster.map_on_cluster(
                SquareTask(), range(1000), local_cluster.start_workers(1).address
            ):
                local_cluster.scheduler.kill()
    with pytest.raises(ConnectionError, match="no Dask scheduler"):
        cluster.connect_client(local_cluster.address)


def test_sort_matches_local_results(dask_cluster, siglip_directory, tmp_path):
    photos = write_swatches(tmp_path / "photos", {"red": 200, "blue": 200})
    arguments = "sort", photos, "--classes", "red,blue", "--backbone", siglip_directory
    remote_csv = run_veduta(*arguments, "--scheduler", dask_cluster.start_workers(2).address).stdout
    assert remote_csv == run_veduta(*arguments).stdout and ",quick model" in remote_csv
