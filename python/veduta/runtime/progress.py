"""Progress events of long jobs. Nothing is displayed unless a listener is set."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

# Called with the number of steps completed since the previous call.
type ProgressCallback = Callable[[int], None]
# Called with a task's description and total step count.
type ProgressListener = Callable[[str, int], AbstractContextManager[ProgressCallback]]

_listener: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)


def track_progress(description: str | None, total: int) -> AbstractContextManager[ProgressCallback]:
    """Report a task of `total` steps: `with track_progress("Reading", 9) as advance: advance(1)`.

    A task whose `description` is `None` is not reported.
    """
    listener = _listener.get()
    if listener is None or description is None:
        return nullcontext(lambda step_count: None)
    return listener(description, total)


def track_percentage(description: str) -> AbstractContextManager[ProgressCallback]:
    """Report a task of 100 steps, which is how native calls count their progress."""
    return track_progress(description, 100)


def set_progress_listener(listener: ProgressListener) -> AbstractContextManager[object]:
    """Send the tasks that start inside the `with` block to `listener`."""
    return _listener.set(listener)
