"""The incremental update of an index: adding photos, and following those that changed on disk.

A moved photo is decoded again and identified by its file size and embedding, because whole sets of
uncompressed tiles have one size and modification time.
"""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veduta import _native
from veduta.files.discovery import has_photo_suffix, walk_files
from veduta.files.paths import make_absolute
from veduta.files.tracking import DeletionDetector, TrackedFile, compare_files
from veduta.images.sources import Photo, PhotoSource
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import ExecutionContext
from veduta.search.catalogue import FileRecord, FileState, stat_file
from veduta.search.embedding import Embedding, IndexRecord
from veduta.search.store import EmbeddingStore

MAX_PHOTOS = 10_000_000
# Two embeddings of one image have a higher cosine, so only such pairs are compared in full.
_MIN_MOVE_COSINE = 0.99
_WARNINGS = {
    FileState.DELETED: "dropped the photos that were deleted ({})",
    FileState.UNREACHABLE: "kept the photos that are unreachable ({}): if they were deleted, "
    "remove any empty directory that they left, and give a directory above it",
}


class PendingPhoto(NamedTuple):
    """A photo to embed. Unless it `is_requested`, it is added only as the target of a move."""

    file: FileRecord
    photo: Photo
    is_requested: bool = True


class IndexUpdate:
    """Compares the `files` of an index with the disk, and lists the photos to embed: new ones in
    `source`, changed ones, and any that may be the targets of moves.
    """

    def __init__(
        self,
        files: Sequence[FileRecord],
        source: PhotoSource,
        search_directories: Sequence[Path] | None = None,
    ) -> None:
        self._files, self._channel_order = list(files), source.channel_order
        self._states = _detect_states(files, search_directories or ())
        self._row_by_path = {file.path: row for row, file in enumerate(files) if file.path}
        self._pending: list[PendingPhoto] = []
        self._known_paths = set(self._row_by_path)
        self._has_new_roots = False
        for photo, file in zip(source, locate_photos(source, search_directories), strict=True):
            if file.path in self._row_by_path:
                self._widen_root(self._row_by_path[file.path], file.root_directory)
            else:
                self._enqueue_photo(PendingPhoto(file, photo))
        if self._states.count(FileState.UNCHANGED) + len(self._pending) > MAX_PHOTOS:
            raise DataError(f"an index holds at most {MAX_PHOTOS:,} photos: make several")
        # The rows whose images may now be at other paths.
        self._stale_rows = self._find_rows(
            FileState.DELETED, FileState.UNREACHABLE, FileState.TOUCHED, FileState.MODIFIED
        )
        for row in self._find_rows(FileState.TOUCHED, FileState.MODIFIED):
            if path := self._files[row].path:
                file = self._files[row]._replace(stat=stat_file(path))
                self._pending.append(PendingPhoto(file, path))
        stale_sizes = {self._files[row].stat.size for row in self._stale_rows}
        for file in _walk_root_directories(self._files) if stale_sizes else ():
            if file.path and file.stat.size in stale_sizes:
                self._enqueue_photo(PendingPhoto(file, file.path, is_requested=False))

    @property
    def pending_source(self) -> PhotoSource:
        return PhotoSource([pending.photo for pending in self._pending], self._channel_order)

    def reset_for_refit(self, min_photo_count: int) -> bool:
        """Make every photo pending and return true, if that would lose no row, and there are at
        least `min_photo_count` photos.
        """
        files = [self._files[row] for row in self._find_rows(FileState.UNCHANGED)]
        indexed_photos = [PendingPhoto(file, file.path) for file in files if file.path]
        can_refit = (
            len(indexed_photos) == len(files)
            and len(indexed_photos) + len(self._pending) >= min_photo_count
            and FileState.UNREACHABLE not in self._states
            and all(pending.is_requested for pending in self._pending)
        )
        if can_refit:
            self._pending[:0] = indexed_photos
            self._states, self._stale_rows, self._row_by_path = [], [], {}
        return can_refit

    def apply_to[Store: EmbeddingStore](
        self, store: Store, context: ExecutionContext, precomputed: Mapping[int, IndexRecord] = {}
    ) -> Store:
        """Return the updated `store`, which is the same object if there was nothing to update.

        `precomputed` has the records of some pending photos, by their indices in `pending_source`.
        """
        if not (self._pending or self._stale_rows or self._has_new_roots):
            return store
        embedded = list(self._embed_pending(store.embedding, context, precomputed))
        source_rows = self._find_moves(store, embedded)
        retained_rows = self._find_rows(FileState.UNCHANGED, FileState.UNREACHABLE)
        rows = {row: (self._files[row], store.get_record(row)) for row in retained_rows}
        missing_rows = set(self._find_rows(FileState.DELETED, FileState.UNREACHABLE))
        new_rows = []
        for index, (pending, record) in enumerate(embedded):
            source_row = source_rows.get(index)
            if pending.file.path in self._row_by_path:
                rows[self._row_by_path[pending.file.path]] = pending.file, record
            elif source_row in missing_rows:
                rows[source_row] = pending.file, record
                missing_rows.remove(source_row)
            # A moved photo gets a new row if another file now has its former path.
            elif source_row is not None or pending.is_requested:
                new_rows.append((pending.file, record))
        for state, message in _WARNINGS.items():
            if warned_rows := [row for row in self._find_rows(state) if row in missing_rows]:
                summary = f"{len(warned_rows):,}, such as {self._files[warned_rows[0]].path}"
                warnings.warn(message.format(summary), stacklevel=4)
        ordered_rows = [rows[row] for row in sorted(rows)]
        return store.from_rows(ordered_rows + new_rows, store.embedding, store.seed)

    def _find_rows(self, *states: FileState) -> list[int]:
        return [row for row, state in enumerate(self._states) if state in states]

    def _enqueue_photo(self, pending: PendingPhoto) -> None:
        if pending.file.path not in self._known_paths:
            self._pending.append(pending)
            if pending.file.path:
                self._known_paths.add(pending.file.path)

    def _widen_root(self, row: int, root_directory: Path | None) -> None:
        file = self._files[row]
        if file.root_directory and root_directory in file.root_directory.parents:
            self._files[row] = file._replace(root_directory=root_directory)
            self._has_new_roots = True

    def _embed_pending(
        self,
        embedding: Embedding,
        context: ExecutionContext,
        precomputed: Mapping[int, IndexRecord],
    ) -> Iterator[tuple[PendingPhoto, IndexRecord]]:
        """Yield the readable pending photos in order, and warn about requested unreadable ones."""
        indices = [index for index in range(len(self._pending)) if index not in precomputed]
        source = self.pending_source.select_photos(indices)
        loader = embedding.extractor.loader
        results = loader.map_batches(embedding.compute_records, source, context, "Indexing")
        result_by_index = {**precomputed, **dict(zip(indices, results, strict=True))}
        for index, pending in enumerate(self._pending):
            if not isinstance(result := result_by_index[index], PhotoError):
                yield pending, result
            elif pending.is_requested:
                warnings.warn(f"skipping {result}", stacklevel=5)

    def _find_moves(
        self, store: EmbeddingStore, embedded: Sequence[tuple[PendingPhoto, IndexRecord]]
    ) -> dict[int, int]:
        """Map the index in `embedded` of each moved photo to the row that it moved from."""
        stale_rows = np.array(self._stale_rows, np.intp)
        indices_by_size = defaultdict[int, list[int]](list)
        for stale_index, row in enumerate(self._stale_rows):
            indices_by_size[self._files[row].stat.size].append(stale_index)
        vectors_by_size = {
            size: store.vectors[stale_rows[indices]] for size, indices in indices_by_size.items()
        }

        def find_candidates(index: int) -> list[int]:
            (file, *_), record = embedded[index]
            # A file at an indexed path keeps that path's row, whatever its origin.
            if file.path in self._row_by_path or file.stat.size not in vectors_by_size:
                return []
            cosines = _native.compute_cosines(vectors_by_size[file.stat.size], record.vector)
            indices = indices_by_size[file.stat.size]
            return [indices[position] for position in np.flatnonzero(cosines > _MIN_MOVE_COSINE)]

        def is_same_image(stale_index: int, index: int) -> bool:
            return embedded[index][1].is_same_image(store.get_record(stale_rows.item(stale_index)))

        # The content key is constant, since an edit to a file's metadata changes its size.
        changes = compare_files(
            [TrackedFile(self._files[row].path, "image") for row in self._stale_rows],
            [TrackedFile(pending.file.path, "image") for pending, _ in embedded],
            is_same_image,
            find_candidates=find_candidates,
        )
        return {
            index: self._stale_rows[stale_index] for stale_index, index in changes.moved.items()
        }


def locate_photos(
    photos: Iterable[Photo], search_directories: Sequence[Path] | None = None
) -> list[FileRecord]:
    """Return each photo's file record.

    Its root is the outermost of `search_directories` that contains it, on the same drive. They
    default to the photos' common directory.
    """
    paths = [Path(photo) if isinstance(photo, str | os.PathLike) else None for photo in photos]
    if search_directories is None:
        search_directories = []
        directories = {path.parent for path in paths if path}
        with suppress(ValueError):  # no files, or several Windows drives
            search_directories = [Path(os.path.commonpath(map(make_absolute, directories)))]
    search_roots = {directory.resolve() for directory in search_directories}

    @cache
    def resolve_directory(directory: Path) -> tuple[Path, Path]:
        real_directory = directory.resolve()
        ancestors = [real_directory, *real_directory.parents[:-1]]
        while len(ancestors) > 1 and ancestors[-1] not in search_roots:
            ancestors.pop()
        return real_directory, next(filter(os.path.ismount, ancestors), ancestors[-1])

    def build_record(path: Path) -> FileRecord:
        directory, root = resolve_directory(path.parent)  # a link to a file keeps its own name
        return FileRecord(directory / path.name, stat_file(path), root)

    return [build_record(path) if path else FileRecord() for path in paths]


def _detect_states(
    files: Sequence[FileRecord], search_directories: Iterable[Path]
) -> list[FileState]:
    """A root directory with none of its several files left may be another drive's mount point."""
    deletions = DeletionDetector(search_directories)
    mounted_roots = {file.root_directory for file in files if file.exists()}
    if mounted_roots:
        file_counts = Counter(file.root_directory for file in files)
        mounted_roots |= {root for root, count in file_counts.items() if count == 1}
    return [
        file.detect_state(deletions, partial(mounted_roots.__contains__, file.root_directory))
        for file in files
    ]


def _walk_root_directories(files: Iterable[FileRecord]) -> Iterator[FileRecord]:
    """Yield every photo that is now under the root directory of one of `files`."""
    roots = {file.root_directory for file in files if file.root_directory}
    for root in sorted(root for root in roots if roots.isdisjoint(root.parents)):
        with suppress(OSError):
            paths = walk_files(root, lambda entry: has_photo_suffix(entry.name))
            yield from locate_photos(paths, [root])
