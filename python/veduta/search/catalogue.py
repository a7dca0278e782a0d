"""The file record of each row of an index, stored compactly, and its state on disk."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from veduta.files.paths import make_absolute
from veduta.files.serialisation import SerialisedFields
from veduta.files.tracking import DeletionDetector
from veduta.runtime.arrays import Array, UInt8Array, validate_array

# As in rsync, it separates a root directory from the rest of a path, which remains valid.
_ROOT_SEPARATOR = "/./"
# This many `stat` calls take milliseconds.
_MAX_PROBED_FILES = 1000


class FileStat(NamedTuple):
    size: int
    modified_ns: int


MISSING_FILE = FileStat(-1, -1)


class FileState(Enum):
    UNCHANGED = auto()
    # Only the modification time differs, as after copying, so the image may be the same.
    TOUCHED = auto()
    MODIFIED = auto()
    DELETED = auto()
    UNREACHABLE = auto()


class FileRecord(NamedTuple):
    """A photo's absolute `path`, and the `root_directory` of the search that found it. Both are
    `None` for a photo that was not given as a path.
    """

    path: Path | None = None
    stat: FileStat = FileStat(0, 0)
    root_directory: Path | None = None

    def exists(self) -> bool:
        return self.path is not None and stat_file(self.path) != MISSING_FILE

    def detect_state(
        self, deletions: DeletionDetector, is_root_mounted: Callable[[], bool]
    ) -> FileState:
        """Compare the record with the disk. A file's absence from `root_directory` proves a
        deletion only if `is_root_mounted()`, since another drive may now be at that path.
        """
        if self.path is None or (stat := stat_file(self.path)) == self.stat:
            return FileState.UNCHANGED
        if stat != MISSING_FILE:
            return FileState.TOUCHED if stat.size == self.stat.size else FileState.MODIFIED
        if deletions.is_deleted(self.path, self.root_directory if is_root_mounted() else None):
            return FileState.DELETED
        return FileState.UNREACHABLE


class PackedStrings:
    """Null-terminated file names in one byte array, which are decoded on access."""

    def __init__(self, tensor_name: str, buffer: UInt8Array) -> None:
        validate_tensor(tensor_name, buffer, np.uint8, (None,))
        if buffer[-1:].any():
            raise ValueError(f"{tensor_name} is not null-terminated")
        self.buffer = buffer
        self._offsets = np.r_[0, np.flatnonzero(buffer == 0) + 1]

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> PackedStrings:
        buffer = b"".join(os.fsencode(string) + b"\0" for string in strings)
        return cls("strings", np.frombuffer(buffer, np.uint8))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:
        start, end = self._offsets[index : index + 2]
        return os.fsdecode(self.buffer[start : end - 1].tobytes())

    def to_list(self) -> list[str]:
        return os.fsdecode(self.buffer.tobytes()).split("\0")[:-1]


@dataclass(frozen=True, eq=False)
class Catalogue:
    """A `FileRecord` per row, by column. A record without a path has an empty file name.

    `directories` are relative to `base_directory`. In a saved index that is the index's own
    directory, so that it can be moved together with its photos.
    """

    base_directory: Path
    directories: PackedStrings
    directory_indices: Array
    file_names: PackedStrings
    file_stats: Array

    def __post_init__(self) -> None:
        validate_tensor("folder_numbers", self.directory_indices, np.uint32, (len(self),))
        validate_tensor("stamps", self.file_stats, np.int64, (len(self), 2))
        if (self.directory_indices >= len(self.directories)).any():
            raise ValueError("folder_numbers has an index that is out of range")
        if (self.file_names.buffer == ord("/")).any():
            raise ValueError("names has a file name that contains a directory")

    def __len__(self) -> int:
        return len(self.file_names)

    @classmethod
    def from_records(cls, records: Sequence[FileRecord]) -> Catalogue:
        index_by_directory: dict[str, int] = {}
        directory_indices, file_names = [], []
        for path, _, root in records:
            directory, file_name = os.path.split(path or "")
            if root and (subdirectory := directory.removeprefix(str(root)).lstrip(os.sep)):
                directory = f"{root}{_ROOT_SEPARATOR}{subdirectory.replace(os.sep, '/')}"
            index = index_by_directory.setdefault(directory, len(index_by_directory))
            directory_indices.append(index)
            file_names.append(file_name)
        return cls(
            Path(),
            PackedStrings.from_strings(index_by_directory),
            np.array(directory_indices, np.uint32),
            PackedStrings.from_strings(file_names),
            np.array([record.stat for record in records], np.int64).reshape(-1, 2),
        )

    @classmethod
    def from_fields(cls, fields: SerialisedFields, base_directory: Path) -> Catalogue:
        directories = PackedStrings("folders", fields["folders"])
        names = PackedStrings("names", fields["names"])
        return cls(base_directory, directories, fields["folder_numbers"], names, fields["stamps"])

    def to_fields(self, base_directory: Path) -> SerialisedFields:
        """Serialise the catalogue for an index file in `base_directory`."""

        @cache
        def rebase_root(root: str) -> str:
            path = make_absolute(self.base_directory / root)
            with suppress(ValueError):  # on another Windows drive
                return root and os.path.relpath(path, base_directory).replace(os.sep, "/")
            return str(path)

        parts = (directory.partition(_ROOT_SEPARATOR) for directory in self.directories.to_list())
        directories = (rebase_root(root) + separator + rest for root, separator, rest in parts)
        return {
            "folders": PackedStrings.from_strings(directories).buffer,
            "folder_numbers": self.directory_indices,
            "names": self.file_names.buffer,
            "stamps": self.file_stats,
        }

    def get_record(self, row: int) -> FileRecord:
        location = self._resolve_directory(int(self.directory_indices[row]))
        return _build_record(location, self.file_names[row], self.file_stats[row].tolist())

    def list_records(self) -> list[FileRecord]:
        directories = list(map(self._resolve_directory, range(len(self.directories))))
        rows = zip(
            self.directory_indices.tolist(),
            self.file_names.to_list(),
            self.file_stats.tolist(),
            strict=True,
        )
        return [_build_record(directories[index], name, stat) for index, name, stat in rows]

    def has_existing_files(self) -> bool:
        """Probe a sample of the records. None exists if the index was moved without its photos."""
        rows = range(0, len(self), len(self) // _MAX_PROBED_FILES + 1)
        return any(self.get_record(row).exists() for row in rows)

    def _resolve_directory(self, index: int) -> tuple[Path, Path]:
        """Return the absolute path of `directories[index]`, and that of its root directory."""
        relative_root, _, subdirectory = self.directories[index].partition(_ROOT_SEPARATOR)
        root = make_absolute(self.base_directory / relative_root)
        return root / subdirectory, root


def _build_record(location: tuple[Path, Path], file_name: str, stat: Sequence[int]) -> FileRecord:
    directory, root = location
    return FileRecord(directory / file_name, FileStat(*stat), root) if file_name else FileRecord()


def stat_file(path: Path) -> FileStat:
    """Return `MISSING_FILE` if `path` cannot be accessed, for any reason."""
    try:
        status = path.stat()
    except OSError, ValueError:
        return MISSING_FILE
    return FileStat(status.st_size, status.st_mtime_ns)


def validate_tensor(
    name: str, array: Array, dtype: DTypeLike, shape: tuple[int | None, ...]
) -> None:
    """Raise `ValueError` unless `array`, which may be from a damaged file, has exactly this integer
    `dtype` and `shape`.
    """
    validate_array(name, array, shape, "iu")
    if array.dtype != dtype:
        raise ValueError(f"{name} has dtype {array.dtype}; expected {np.dtype(dtype)}")
