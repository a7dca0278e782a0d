import sqlite3
from itertools import batched

import numpy as np
import pytest
import veduta
from hypothesis import given
from hypothesis import strategies as st
from veduta.runtime import streaming


class SimulatedStream:
    """Items that take `read_seconds` to arrive and `work_seconds` to process, on a fake clock.

    `lags` has, for each result, the number of later items that were read before it was yielded.
    """

    def __init__(self, read_seconds, work_seconds, start_up_seconds=0):
        self.now, self.read_count, self.run_count = 0, 0, 0
        self.results, self.lags = [], []

        def read_items():
            for index, seconds in enumerate(read_seconds):
                self.now += seconds
                self.read_count += 1
                yield index

        def map_run(run):
            for batch in batched(run, 8):
                self.now += work_seconds * len(batch) + (start_up_seconds if 0 in batch else 0)
                yield from batch
            self.run_count += 1

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(streaming, "perf_counter", lambda: self.now)
            for index in streaming.map_stream(map_run, read_items()):
                self.results.append(index)
                self.lags.append(self.read_count - index - 1)


@given(st.lists(st.sampled_from([0, 0.001, 0.03, 1]), max_size=60), st.floats(0, 0.2))
def test_map_stream_yields_every_result_in_order(read_seconds, work_seconds):
    assert SimulatedStream(read_seconds, work_seconds).results == list(range(len(read_seconds)))


@pytest.mark.parametrize("start_up_seconds", [0, 5])
def test_slow_iterator_gets_each_result_before_the_next_read(start_up_seconds):
    stream = SimulatedStream([0] * 4 + [0.03] * 100, 0.004, start_up_seconds)
    assert set(stream.lags) == {0}


def test_fast_iterator_is_batched_in_one_long_run():
    stream = SimulatedStream([0.001] * 1000, 0.01)
    assert stream.run_count <= 8 and max(stream.lags) == 7


def test_iterator_that_becomes_slow_is_drained():
    assert set(SimulatedStream([0] * 100 + [0.1] * 20, 0.004).lags[100:]) == {0}


def test_slow_model_keeps_batching_a_slightly_blocking_iterator():
    assert SimulatedStream([0.01] * 1000, 0.1).run_count < 200


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_classify_yields_each_frame_of_a_camera_before_reading_the_next(monkeypatch, n_jobs):
    frames = np.random.default_rng(0).integers(0, 256, (20, 48, 64, 3), np.uint8)
    read_frames = []
    monkeypatch.setattr(streaming, "perf_counter", lambda: len(read_frames) / 30)

    def read_camera():
        for frame in frames:
            read_frames.append(frame)
            yield frame

    model = veduta.bundled()
    predictions = model.classify(read_camera(), n_jobs=n_jobs)
    expected = model.predict_proba(frames)
    for index, (prediction, probabilities) in enumerate(zip(predictions, expected, strict=True)):
        assert len(read_frames) == index + 1
        assert np.array_equal(prediction.probabilities, probabilities)


def test_classify_reads_an_iterator_on_the_calling_thread(stripes):
    paths = [(str(path),) for path in veduta.find_photos(stripes)]
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE photos (path)")
    database.executemany("INSERT INTO photos VALUES (?)", paths)
    rows = database.execute("SELECT path FROM photos")
    predictions = list(veduta.bundled().classify((path for (path,) in rows), n_jobs=2))
    database.close()
    assert [prediction.error for prediction in predictions] == [None] * len(paths)
