"""Parallel execution under one thread limit for native code, Python workers and BLAS.

The limit is thread-local, and is 1 outside `limit_threads`. Worker threads therefore make
single-threaded native calls, and nested `map_ordered` calls do not oversubscribe the CPU.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, islice
from numbers import Integral
from typing import Any

from veduta import _native
from veduta.runtime.progress import track_progress
from veduta.runtime.streaming import map_stream

# A lazy, order-preserving `map(function, batches)`: `map_ordered` or `cluster.map_on_cluster`.
type BatchExecutor = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

WORKER_THREAD_PREFIX = "veduta"
# Photos per task. It amortises Python's overhead, while a batch's feature maps still fit in cache.
BATCH_SIZE = 8
# Shorter inputs run one item per task, which balances the load better.
_MIN_BATCHED_ITEM_COUNT = 8 * BATCH_SIZE


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`.

    `None` is every core up to `OMP_NUM_THREADS`, and -1 is every core. In a container, the core
    count is its CPU quota.
    """
    if n_jobs is None:
        core_count = _native.count_available_cores()
        limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return min(core_count, int(limit)) if limit.isdecimal() and int(limit) > 0 else core_count
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs is {n_jobs!r}; use a positive number, or -1 for every core")
    return int(n_jobs) if n_jobs > 0 else max(1, _native.count_available_cores() + 1 + int(n_jobs))


@contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """Let this thread's native calls and `map_ordered` calls use `n_jobs` threads."""
    previous_count = _native.set_threads(resolve_thread_count(n_jobs))
    try:
        yield
    finally:
        _native.set_threads(previous_count)


@contextmanager
def limit_training_threads(n_jobs: int | None) -> Iterator[None]:
    """`limit_threads`, with BLAS on one thread because its rounding depends on its thread count."""
    from threadpoolctl import threadpool_limits

    with limit_threads(n_jobs), threadpool_limits(1):
        yield


def map_ordered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `function(item)` in order, under the current thread limit.

    At most two items per thread are read ahead. A single item runs on the calling thread, so that
    its native calls can use every thread.
    """
    thread_count = _native.get_threads()
    items = iter(items)
    first_items = list(islice(items, 2))
    items = chain(first_items, items)
    if thread_count == 1 or len(first_items) < 2:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(thread_count, WORKER_THREAD_PREFIX)
    try:
        yield from executor.map(function, items, buffersize=2 * thread_count)
    finally:
        # Not waiting lets Ctrl-C end a command promptly.
        executor.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class ExecutionContext:
    """Where a job's batches run: on `n_jobs` local threads, unless `executor` sends them to a
    cluster. Functions given to such an executor must be picklable.
    """

    n_jobs: int | None = None
    executor: BatchExecutor = map_ordered

    @classmethod
    def from_current_thread(cls) -> ExecutionContext:
        """Return a local context with the thread limit that is now in force."""
        return cls(_native.get_threads())

    def map_batches[Item, Result](
        self,
        function: Callable[[Sequence[Item]], Sequence[Result]],
        items: Iterable[Item],
        description: str | None = None,
        *,
        total: int = 0,
        batch_size: int = BATCH_SIZE,
        may_block: bool = False,
    ) -> Iterator[Result]:
        """Yield one result per item, lazily and in order. `function` maps a batch of up to
        `batch_size` items to their results. Progress is reported as `description`, out of `total`.

        If `may_block`, results of local threads are not held back while `items` is slow.
        The thread limit is not in force while the consumer of the iterator runs.
        """
        thread_count = resolve_thread_count(self.n_jobs)

        def map_run(run: Iterable[Item]) -> Iterator[Sequence[Result]]:
            return self.executor(function, batched(run, batch_size))

        is_paced = may_block and self.executor is map_ordered
        result_batches = map_stream(map_run, items) if is_paced else map_run(items)
        with track_progress(description, total) as advance:
            while True:
                with limit_threads(thread_count):
                    results = next(result_batches, None)
                if results is None:
                    return
                advance(len(results))
                yield from results

    def map_items[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        description: str | None = None,
        batch_size: int | None = None,
    ) -> Iterator[Result]:
        """Yield `function(item)` for each of `items`, as `map_batches` does."""
        return self.map_batches(
            partial(_apply_to_each, function),
            items,
            description,
            total=len(items),
            batch_size=batch_size or choose_batch_size(len(items)),
        )


def choose_batch_size(item_count: int) -> int:
    """Return the batch size for `item_count` items that gain nothing from sharing a native call."""
    return BATCH_SIZE if item_count > _MIN_BATCHED_ITEM_COUNT else 1


def _apply_to_each[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    return [function(item) for item in items]
