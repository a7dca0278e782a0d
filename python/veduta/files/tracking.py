"""Change detection between the files that an output recorded and the files that exist now."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from veduta.files.discovery import is_directory_empty


class TrackedFile(NamedTuple):
    """A file's comparison keys. `content_key`, such as a digest or a size, is equal for files of
    equal content. A key of `None` matches no other file.
    """

    path: Hashable
    content_key: Hashable


@dataclass
class FileChanges:
    """The result of `compare_files`.

    Each index of `recorded` is in exactly one of the first five fields, and the dictionaries map it
    to an index of `current`. `added` has the indices of `current` that nothing maps to.
    """

    unchanged: dict[int, int] = field(default_factory=dict)
    modified: dict[int, int] = field(default_factory=dict)
    moved: dict[int, int] = field(default_factory=dict)
    deleted: list[int] = field(default_factory=list)
    unreachable: list[int] = field(default_factory=list)
    added: list[int] = field(default_factory=list)


def compare_files(
    recorded: Sequence[TrackedFile],
    current: Sequence[TrackedFile],
    is_same_content: Callable[[int, int], bool] = lambda recorded_index, current_index: True,
    *,
    is_deleted: Callable[[int], bool] = lambda recorded_index: True,
    find_candidates: Callable[[int], Iterable[int]] | None = None,
) -> FileChanges:
    """Match the `recorded` files, whose paths may repeat, to the `current` ones. No file is read.

    Two files have the same content if their content keys are equal and
    `is_same_content(recorded_index, current_index)` confirms it. A current file without an
    unchanged record has moved from the first unmatched record with its content. If many files have
    one key, `find_candidates(current_index)` can shortlist the recorded indices to try.
    A record that matches neither a path nor a content is deleted if `is_deleted(recorded_index)`,
    and otherwise unreachable.
    """

    def match_content(recorded_index: int, current_index: int) -> bool:
        key = recorded[recorded_index].content_key
        has_same_key = key is not None and key == current[current_index].content_key
        return has_same_key and is_same_content(recorded_index, current_index)

    changes = FileChanges()
    indices_by_path = {file.path: i for i, file in enumerate(current) if file.path is not None}
    # Each value is an ordered set of recorded indices.
    unmatched_by_key: dict[Hashable, dict[int, None]] = defaultdict(dict)
    for recorded_index, file in enumerate(recorded):
        current_index = indices_by_path.get(file.path)
        if current_index is not None and match_content(recorded_index, current_index):
            changes.unchanged[recorded_index] = current_index
        else:
            unmatched_by_key[file.content_key][recorded_index] = None

    unchanged_indices = set(changes.unchanged.values())
    for current_index, file in enumerate(current):
        unmatched = unmatched_by_key.get(file.content_key)
        if not unmatched or current_index in unchanged_indices:
            continue
        for recorded_index in find_candidates(current_index) if find_candidates else unmatched:
            if recorded_index in unmatched and match_content(recorded_index, current_index):
                changes.moved[recorded_index] = current_index
                del unmatched[recorded_index]
                break

    for recorded_index, file in enumerate(recorded):
        if recorded_index in changes.unchanged or recorded_index in changes.moved:
            continue
        if file.path in indices_by_path:
            changes.modified[recorded_index] = indices_by_path[file.path]
        elif is_deleted(recorded_index):
            changes.deleted.append(recorded_index)
        else:
            changes.unreachable.append(recorded_index)
    matched_indices = unchanged_indices.union(changes.modified.values(), changes.moved.values())
    changes.added = [index for index in range(len(current)) if index not in matched_indices]
    return changes


class DeletionDetector:
    """Distinguishes deleted files from unreachable ones, given this run's `search_paths`.

    A missing file is unreachable if its nearest existing ancestor is empty, is a broken link or
    was not searched, because an unmounted drive has those effects.
    """

    def __init__(self, search_paths: Iterable[Path] = ()) -> None:
        self._search_paths = {path.resolve() for path in search_paths}
        self._search_parents = {path.parent for path in self._search_paths}
        self._is_reachable = cache(self._probe_directory)

    def is_deleted(self, path: Path, root_directory: Path | None = None) -> bool:
        """`root_directory`, under which `path` was once found, counts as a search path."""
        try:
            path.lstat()
        except FileNotFoundError, NotADirectoryError:
            return self._is_reachable(path.parent, root_directory)
        except OSError, ValueError:  # permission is denied, or a network drive does not respond
            pass
        return False

    def _probe_directory(self, directory: Path, root_directory: Path | None) -> bool:
        try:
            nearest = next(filter(os.path.lexists, (directory, *directory.parents)))
            ancestors = (nearest, *nearest.parents)
            was_searched = (
                root_directory in ancestors
                or not self._search_paths.isdisjoint(map(Path.resolve, ancestors))
                or (nearest == directory and directory.resolve() in self._search_parents)
            )
            return was_searched and not is_directory_empty(nearest)
        except OSError, ValueError, StopIteration:
            return False
