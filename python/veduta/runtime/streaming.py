"""Low latency for iterators that block, such as live video, with full throughput for the others.

Batching and reading ahead delay a result until later items arrive. A reader thread would avoid
that, but many iterators, such as database cursors, work only on the thread that created them.
The stream is therefore split into runs, and a run's results are all yielded before the next run is
read. A token bucket sets the run lengths: time spent blocked on the iterator earns credit, time
spent waiting for a finished run's results uses it, and a run ends whenever the credit is positive.
A slow iterator has runs of one item, and a fast one has a single run. Draining runs never takes
much longer in total than the iterator itself has blocked.
"""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter

# A shorter read is not counted as blocking, because it may be decoding or contention for the GIL.
_MIN_BLOCKING_SECONDS = 0.005
# It covers the frames that a camera has already buffered when reading starts.
_INITIAL_CREDIT_SECONDS = 0.05


def map_stream[Item, Result](
    map_run: Callable[[Iterator[Item]], Iterable[Result]], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield the results of `map_run` for consecutive runs of `items`, which are read on the calling
    thread. `map_run` must consume its whole run, and may read ahead within it.
    """
    items = iter(items)
    credit = _INITIAL_CREDIT_SECONDS
    is_exhausted, is_first_run = False, True
    # When the wait for the next result of a finished run began, or `None` during a run.
    drain_start: float | None

    def read_run() -> Iterator[Item]:
        nonlocal credit, drain_start, is_exhausted
        read_start = perf_counter()
        for item in items:
            if (read_seconds := perf_counter() - read_start) >= _MIN_BLOCKING_SECONDS:
                credit += read_seconds
            yield item
            read_start = perf_counter()
            if credit > 0:
                drain_start = read_start
                return
        is_exhausted = True

    while not is_exhausted:
        drain_start = None
        for result in map_run(read_run()):
            # The first run also pays for start-up, such as opening a network.
            if drain_start is not None and not is_first_run:
                credit -= perf_counter() - drain_start
            yield result
            if drain_start is not None:
                drain_start = perf_counter()
        is_first_run = False
