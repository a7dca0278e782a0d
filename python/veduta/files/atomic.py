"""Atomic file replacement, and the locks that give an output one writer at a time."""

import errno
import os
import secrets
import stat
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from veduta.files.permissions import apply_permissions

# The errors of a file system without locks, and of a lock file that this account may not use.
_LOCK_UNAVAILABLE_ERRORS = (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only if the `with` block succeeds.

    A symbolic link is written through. The file keeps its owner and mode: see `apply_permissions`.
    """
    # Unlike `realpath`, `stat` obeys the system's restrictions on following other accounts' links.
    if path_exists(Path(path)) and not stat.S_ISREG(mode := Path(path).stat().st_mode):
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        raise OSError(code, "Not a regular file", os.fspath(path))
    target_path = Path(os.path.realpath(path))
    temporary_path = target_path.with_name(f".veduta-{secrets.token_hex(6)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            apply_permissions(temporary_path, target_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def write_csv(path: str | os.PathLike[str], text: str) -> None:
    """Write `text` atomically as UTF-8, with the BOM that Excel needs if it is not ASCII."""
    with open_atomic(path) as file:
        file.write(text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))


def path_exists(path: Path, *, follow_symlinks: bool = True) -> bool:
    """Like `Path.exists`, but raise `OSError` if `path` is forbidden or its server is down."""
    try:
        path.stat(follow_symlinks=follow_symlinks)
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def get_lock_path(output: Path) -> Path:
    """Return the hidden lock file of the file or directory `output`.

    It is on the same file system, so that other accounts and machines see it.
    """
    if (output := output.resolve()).is_dir():
        return output / ".veduta.lock"
    # A checksum keeps the name short. It is case-folded for case-insensitive file systems.
    checksum = zlib.crc32(os.fsencode(output.name.casefold()))
    return output.parent / f".veduta-{checksum:08x}.lock"


@contextmanager
def acquire_lock(output: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Lock `output` for writing. If another process holds the lock, call `on_wait` and block.

    The operating system releases the lock of a process that is killed.
    """
    from filelock import unlock_descriptor

    path, descriptor = get_lock_path(output), None
    try:
        descriptor = _lock_file(path, on_wait)
    except OSError as error:
        if error.errno not in _LOCK_UNAVAILABLE_ERRORS:
            raise
        message = f"cannot lock {output} ({error.strerror}): start no second run on it"
        warnings.warn(message, stacklevel=3)
    try:
        yield
    finally:
        if descriptor is not None:
            # POSIX must unlink the file while it is locked. Windows can only once it is closed.
            with suppress(OSError):
                path.unlink()
            with suppress(OSError):
                unlock_descriptor(descriptor)  # a forked process may have a copy
            os.close(descriptor)
            if os.name == "nt":
                with suppress(OSError):
                    path.unlink()


def _lock_file(path: Path, on_wait: Callable[[], None]) -> int:
    """Return a locked descriptor of `path`. `FileLock` rejects the files of other accounts."""
    from filelock import lock_descriptor

    while True:
        try:
            descriptor = _open_lock_file(path)
        except FileNotFoundError:
            if path.parent.is_dir():  # its holder has just unlinked it
                continue
            raise
        try:
            if not lock_descriptor(descriptor, blocking=False):
                on_wait()
                on_wait = lambda: None  # noqa: E731
                lock_descriptor(descriptor)
            if os.path.samestat(os.fstat(descriptor), path.lstat()):
                return descriptor
        except FileNotFoundError:  # the previous holder unlinked it
            pass
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _open_lock_file(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        # In a sticky directory, O_CREAT is refused for another account's file.
        flags = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
        try:
            return os.open(path, os.O_RDWR | flags)
        except PermissionError:
            return os.open(path, os.O_RDONLY | flags)
    with suppress(OSError):
        os.fchmod(descriptor, 0o666)  # other accounts must be able to acquire it
    return descriptor
