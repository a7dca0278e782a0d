"""Permissions of outputs: a file is no more readable than the photos that it is derived from."""

import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_source_paths: ContextVar[Collection[str | os.PathLike[str]]] = ContextVar("sources", default=())


@contextmanager
def restrict_access(sources: Iterable[object]) -> Iterator[None]:
    """Make the files that this thread writes atomically in the `with` block unreadable to accounts
    that cannot read all of `sources`. Items that are not paths, such as arrays, are ignored.
    """
    with _source_paths.set([item for item in sources if isinstance(item, str | os.PathLike)]):
        yield


def apply_permissions(new_path: Path, target_path: Path) -> None:
    """Give the empty file `new_path` the owner, mode and extended attributes of `target_path`, if
    that exists, and then apply `restrict_access`. Some file systems support none of these.
    """
    with suppress(OSError):
        status = target_path.stat()
        if hasattr(os, "chown"):
            # Only root may change the owner, but a member of the group may change the group.
            for owner_and_group in (-1, status.st_gid), (status.st_uid, -1):
                with suppress(OSError):
                    os.chown(new_path, *owner_and_group)
        shutil.copystat(target_path, new_path)
        os.utime(new_path)
    status = new_path.stat()
    if denied_bits := status.st_mode & _find_denied_bits(target_path, status.st_gid):
        with suppress(OSError):
            new_path.chmod(stat.S_IMODE(status.st_mode) & ~denied_bits)


def _find_denied_bits(target_path: Path, group_id: int) -> int:
    """Return the mode bits that `restrict_access` denies to `target_path`, of group `group_id`."""
    denied_bits, directories = 0, set()

    def deny_unless_allowed(status: os.stat_result, group_bit: int, other_bit: int) -> int:
        allows_group, allows_others = status.st_mode & group_bit, status.st_mode & other_bit
        if allows_group and allows_others:
            return 0
        is_same_group = allows_group and status.st_gid == group_id
        return stat.S_IRWXO if is_same_group else stat.S_IRWXG | stat.S_IRWXO

    for source in _source_paths.get():
        with suppress(OSError, ValueError):  # nothing is derived from a missing file
            if stat.S_ISLNK((status := os.lstat(source)).st_mode):
                status = os.lstat(source := os.path.realpath(source))
            denied_bits |= deny_unless_allowed(status, stat.S_IRGRP, stat.S_IROTH)
            directories.add(os.path.split(source)[0])
    ancestors = {path for name in directories for path in Path(name, "_").resolve().parents}
    # A directory that contains the target protects it too.
    for directory in ancestors.difference(target_path.parents):
        with suppress(OSError):
            denied_bits |= deny_unless_allowed(directory.stat(), stat.S_IXGRP, stat.S_IXOTH)
    return denied_bits
