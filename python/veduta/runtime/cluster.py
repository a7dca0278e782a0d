"""A `BatchExecutor` for a Dask cluster that the user has started."""

import pickle
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice, takewhile
from typing import Any

from veduta.runtime.errors import import_extra

distributed = import_extra("distributed", "dask", "--scheduler")

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 60
# Keeps each thread busy during transfers, and while a slow batch blocks the ordered output.
_PENDING_BATCHES_PER_THREAD = 4
_DISCONNECTION_ERRORS = CancelledError, distributed.comm.CommClosedError


def map_on_cluster[Batch, Result](
    function: Callable[[Batch], Result], batches: Iterable[Batch], address: str
) -> Iterator[Result]:
    """Yield `function(batch)` lazily and in order, on the cluster whose scheduler is at `address`.

    `function` is pickled, and sent once to each worker, including workers that join later. The
    batches of a worker that dies are retried on another. A cluster failure raises
    `ConnectionError`.
    """
    plugin_name = f"veduta-{secrets.token_hex(8)}"
    tasks = (partial(_call_cached_function, plugin_name, batch) for batch in batches)
    with closing(connect_client(address)) as client, _cache_function(client, plugin_name, function):
        try:
            yield from _run_tasks(client, tasks)
        except distributed.KilledWorker as error:
            raise ConnectionError(
                "the same batch killed several workers: give them more memory"
            ) from error
        except Exception as error:
            # Dask reports a lost scheduler with several types, which `function` can raise too.
            if client.status == "running" and not isinstance(error, _DISCONNECTION_ERRORS):
                raise
            raise ConnectionError(f"lost the scheduler at {address}: start it again") from error


def _run_tasks(client: Any, tasks: Iterator[Callable[[], object]]) -> Iterator[Any]:
    """Yield the results of `tasks` in order, with a bounded number submitted ahead."""
    pending: deque[Any] = deque()
    while True:
        # The worker count changes during a run, and may drop to zero.
        max_pending = _PENDING_BATCHES_PER_THREAD * max(1, sum(client.nthreads().values()))
        for task in islice(tasks, max(0, max_pending - len(pending))):
            pending.append(client.submit(task, pure=False))
        if not pending:
            return
        yield pending.popleft().result()
        # One request per result would limit the throughput of a large cluster.
        finished = list(takewhile(lambda future: future.status == "finished", pending))
        for result in client.gather(finished):
            pending.popleft()
            yield result


def connect_client(address: str) -> Any:
    """Return a Dask client once its scheduler has a worker, or raise `ConnectionError`."""
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"no Dask scheduler answers at {address}: check it, in the form tcp://host:8786"
        ) from error
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
    except TimeoutError as error:
        client.close()
        raise ConnectionError(
            f"the scheduler at {address} has no workers: start some with 'dask worker'"
        ) from error
    return client


class FunctionCachePlugin(distributed.WorkerPlugin):  # type: ignore[name-defined]
    """Caches a function on every worker. `Client.scatter` would lose it when its workers died."""

    def __init__(self, function: object) -> None:
        self.pickled_function = pickle.dumps(function)

    def setup(self, worker: object) -> None:
        self.function = pickle.loads(self.pickled_function)


@contextmanager
def _cache_function(client: Any, plugin_name: str, function: object) -> Iterator[None]:
    try:
        client.register_plugin(FunctionCachePlugin(function), name=plugin_name)
    except ImportError as error:
        raise ConnectionError(
            f"the cluster cannot load the work ({error}): install this version of veduta on it"
        ) from error
    try:
        yield
    finally:
        if client.status == "running":
            with suppress(OSError):
                client.unregister_worker_plugin(plugin_name)


def _call_cached_function(plugin_name: str, batch: object) -> object:
    return distributed.get_worker().plugins[plugin_name].function(batch)
