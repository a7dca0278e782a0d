"""Validation and locking of outputs, before a long job starts.

No output may be an input, its directory must be writable, and no other run may write it until the
job ends. A job that updates its output therefore validates it first, and reads it afterwards.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from veduta.files.atomic import acquire_lock, get_lock_path
from veduta.runtime.errors import DataError

type InputPaths = Iterable[str | os.PathLike[str] | None]

RESUME_HINT = "(--resume continues from here)"
# Each lock keeps a file open, so more outputs than this are locked by their common directory.
_MAX_LOCK_COUNT = 8

_lock_function: ContextVar[Callable[[Path], None] | None] = ContextVar("lock", default=None)


@contextmanager
def hold_output_locks(on_wait: Callable[[Path], None]) -> Iterator[None]:
    """Hold the locks that `lock_output` takes inside the `with` block until the block ends.

    `on_wait` is called with an output that another run has locked, before waiting for that run.
    """
    lock_paths: set[Path] = set()

    def acquire_once(output: Path) -> None:
        if (lock_path := get_lock_path(output)) not in lock_paths:
            stack.enter_context(acquire_lock(output, partial(on_wait, output)))
            lock_paths.add(lock_path)

    with ExitStack() as stack, _lock_function.set(acquire_once):
        yield


def lock_output(output: Path) -> None:
    """Lock the file or directory `output`. Outside `hold_output_locks` this does nothing."""
    if acquire_once := _lock_function.get():
        acquire_once(output)


def validate_outputs(
    paths: Iterable[Path], inputs: InputPaths = (), *, overwrite: bool, byte_count: int = 0
) -> None:
    """Create the directories of the files `paths`, and lock them.

    Raises `DataError` if one is among `inputs`, or exists without `overwrite`, and `OSError` unless
    about `byte_count` bytes can be written.
    """
    paths = list(paths)
    existing_paths = list(filter(os.path.lexists, paths))
    # The inputs may be millions of photos, so they are examined only if an output exists.
    input_ids = {_get_file_id(path) for path in inputs if path} - {None} if existing_paths else ()
    for path in existing_paths:
        if _get_file_id(path) in input_ids:
            raise DataError(f"{path} is an input: choose another output")
        if path.exists() and not path.is_file():
            kind = "a directory" if path.is_dir() else "not an ordinary file"
            raise DataError(f"{path} is {kind}: give a file name as the output")
    if not overwrite:
        _reject_existing(existing_paths)
    directories = list(dict.fromkeys(path.parent for path in paths))
    for directory in directories:
        validate_directory(directory, byte_count)
    if len(paths) > _MAX_LOCK_COUNT:
        lock_output(Path(os.path.commonpath(directories)))
    else:
        # A global lock order prevents deadlock between runs.
        for path in sorted(paths, key=get_lock_path):
            lock_output(path)
    if not overwrite:
        _reject_existing(paths)  # the run that held the lock may have created them


def validate_directory(directory: Path, byte_count: int = 0) -> None:
    """Create `directory` if necessary, and raise unless it is writable with `byte_count` free."""
    if directory.exists() and not directory.is_dir():
        raise DataError(f"{directory} is a file, not a directory: choose another output")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Only an actual write detects quotas, read-only mounts and Windows permissions.
        with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
            probe.write(b"\0")
        usage = shutil.disk_usage(directory)
        # Some network file systems report a total size of zero.
        if usage.total and usage.free < byte_count:
            raise OSError(errno.ENOSPC, f"about {byte_count / 1e6:,.1f} MB of space is needed")
    except OSError as error:
        description = f"cannot write in {directory.absolute()}"
        raise OSError(error.errno, error.strerror, description) from error


def _reject_existing(paths: Iterable[Path]) -> None:
    for path in filter(os.path.lexists, paths):
        raise DataError(f"{path} exists: give --overwrite to replace it")


def _get_file_id(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
