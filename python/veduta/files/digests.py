"""Content digests, which identify a photo whatever its path."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from veduta.runtime.parallel import ExecutionContext

# At 64 bits, a collision is unlikely in any photo collection.
_DIGEST_BYTE_COUNT = 8
# Photos of equal size nearly always differ within this prefix, so the rest need not be read.
_PREFIX_BYTE_COUNT = 4096
_BATCH_SIZE = 32


def format_digest(sha256: bytes) -> str:
    """Return the first 8 bytes of `sha256` in hex. The prefix stops spreadsheets from parsing the
    digest as a number.
    """
    return f"sha256:{sha256[:_DIGEST_BYTE_COUNT].hex()}"


def digest_file(path: Path) -> str:
    """Return the formatted digest of the file at `path`, or "" if it cannot be read."""
    with suppress(OSError):
        if path.is_file():  # opening a named pipe would block
            with path.open("rb") as file:
                return format_digest(hashlib.file_digest(file, "sha256").digest())
    return ""


def digest_files(paths: Sequence[Path], context: ExecutionContext | None = None) -> list[str]:
    """Return `digest_file` of each path. Without `context`, the current thread limit applies."""
    if not paths:
        return []
    context = context or ExecutionContext.from_current_thread()
    return list(context.map_items(digest_file, paths, "Checking photos", _BATCH_SIZE))


def find_identical_files(
    paths: Sequence[Path], is_relevant: Callable[[list[int]], bool]
) -> list[list[int]]:
    """Return the indices of each group of byte-identical files for which `is_relevant` is true.

    Groups are split by size, then by prefix, then by digest, and an irrelevant group is not read
    further. So `is_relevant` must be true for every superset of a relevant group.
    """
    groups: Iterable[list[int]] = [list(range(len(paths)))]
    for compute_key in (os.path.getsize, _digest_prefix, digest_file):
        subgroups: dict[Hashable, list[int]] = defaultdict(list)
        for group_index, group in enumerate(filter(is_relevant, groups)):
            for index in group:
                try:
                    if key := compute_key(paths[index]):
                        subgroups[group_index, key].append(index)
                except OSError, ValueError:  # reported when the photo is decoded
                    continue
        groups = [group for group in subgroups.values() if len(group) > 1]
    return list(filter(is_relevant, groups))


def _digest_prefix(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.sha256(file.read(_PREFIX_BYTE_COUNT)).digest()
