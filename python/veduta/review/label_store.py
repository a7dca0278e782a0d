"""`LabelStore`, the CSV of a review, which a user or another process may edit concurrently.

Each write takes a lock, parses the file again only if its bytes have changed, and replaces it.
A spreadsheet that opened the file earlier saves it without the later writes, so the store keeps a
history of them, and applies those again. Concurrent reviews share that history through a log.
"""

import json
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from veduta.files.atomic import acquire_lock, open_atomic, path_exists
from veduta.files.paths import normalise_path
from veduta.files.permissions import restrict_access
from veduta.review.label_table import LabelTable, PhotoCells, find_label, is_same_state
from veduta.tables.parsing import decode_text
from veduta.tables.predictions import PredictionRow
from veduta.tables.review_metadata import get_review_directory

# Comparing in blocks that fit the CPU cache avoids allocating a second copy of the file.
_BLOCK_BYTE_COUNT = 1 << 16


class PhotoEdit(NamedTuple):
    """A photo's cells before and after one write."""

    old: PhotoCells
    new: PhotoCells


# The edits of one write, by key.
type Revision = dict[str, PhotoEdit]


class LabelStore:
    """The table at `path`, in a review of `photos`, which are by key: their `normalise_path`.

    `classes` are the names that are known in advance. `version` increases with every change.
    """

    def __init__(
        self, path: Path, photos: Mapping[str, Path] = {}, classes: Collection[str] = ()
    ) -> None:
        self.path, self.version, self._photos, self._classes = path, 0, photos, set(classes)
        self._history: list[Revision] = []
        # The current cells of each photo in `_history`, including users' later edits.
        self._latest_cells: dict[str, PhotoCells] = {}
        self._log_path = get_review_directory(path) / "edits.jsonl"
        self._log_offset = self._log_path.stat().st_size if self._log_path.exists() else 0
        # What `_table` corresponds to, or `None` if it must be read again.
        self._content: list[bytes] | None = None
        self._file_stat: tuple[int, ...] | None = None
        self.reload_labels()

    @property
    def labels(self) -> dict[str, str]:
        return self._table.labels

    @property
    def pseudo_labels(self) -> dict[str, str]:
        return self._table.pseudo_labels

    def reload_labels(self) -> None:
        """Read the file again if it has changed."""
        if self._file_stat != self._stat_file():
            with self._lock_table():
                pass

    def write_labels(self, labels: Mapping[Path, str]) -> Revision:
        """Save a user's `labels`. A label of "" changes nothing."""
        with self._lock_table() as table:
            keys = {normalise_path(photo): photo for photo, label in labels.items() if label}
            return self._write_cells({
                key: table.build_labelled_cells(key, photo, labels[photo])
                for key, photo in keys.items()
            })  # fmt: skip

    def rename_class(self, name: str, new_name: str) -> Revision:
        """Rename a class in labels and predictions alike. A prediction remains one."""
        with self._lock_table() as table:
            self._classes.add(new_name)
            return self._write_cells(table.build_renamed_cells(name, new_name))

    def revert_revision(self, revision: Revision) -> None:
        """Restore the cells that `revision` replaced, except in rows that were edited since."""
        with self._lock_table() as table:
            edits = {
                key: edit
                for key, edit in revision.items()
                if is_same_state(table.get_cells(key), edit.new)
            }
            self._write_cells(
                {key: edit.old for key, edit in edits.items()},
                {key: edit.new for key, edit in edits.items()},
            )

    @contextmanager
    def _lock_table(self) -> Iterator[LabelTable]:
        """Yield the current table. After an exception, the next call reads the file again."""
        with acquire_lock(self.path, lambda: None):
            try:
                self._read_log()
                self._file_stat = self._stat_file()
                # A timestamp is too coarse to show that nothing would be overwritten.
                if not self._has_same_content():
                    content = self.path.read_bytes() if self._file_stat else b""
                    text = decode_text(content, self.path)
                    self._table = LabelTable(self.path, text, self._photos, self._classes)
                    starts = range(0, len(content), _BLOCK_BYTE_COUNT)
                    self._content = [content[i : i + _BLOCK_BYTE_COUNT] for i in starts]
                    self.version += 1
                    self._restore_lost_edits()
                yield self._table
            except BaseException:
                self._content = self._file_stat = None
                raise

    def _has_same_content(self) -> bool:
        if self._content is None or not self._file_stat:
            return self._content == []
        with self.path.open("rb") as file:
            has_prefix = all(file.read(len(block)) == block for block in self._content)
            return has_prefix and not file.read(1)

    def _write_cells(
        self, new_cells: Mapping[str, PhotoCells], old_cells: Mapping[str, PhotoCells] = {}
    ) -> Revision:
        """Save `new_cells` as one revision, where they differ from `old_cells` or the current."""
        table, revision = self._table, {}
        for key, cells in new_cells.items():
            previous_cells = table.get_cells(key)
            table.change_cells(key, self._get_photo(key), old_cells.get(key, previous_cells), cells)
            if (cells := table.get_cells(key)) != previous_cells:
                revision[key] = PhotoEdit(previous_cells, cells)
        if revision:
            self._save_table()
            self._record_revision(revision)
            self._append_to_log(revision)
        return revision

    def _save_table(self) -> None:
        self._content = self._table.content.save_table(self.path)
        self._file_stat, self.version = self._stat_file(), self.version + 1

    def _record_revision(self, revision: Revision) -> None:
        self._history.append(revision)
        for key, edit in revision.items():
            self._latest_cells[key] = edit.new
            self._classes.add(_find_label(edit.new))
        self._classes.discard("")

    def _restore_lost_edits(self) -> None:
        """Apply again the revisions that the file's writer had not read, and any lost labels."""
        table = self._table
        cells = {key: table.get_cells(key) for key in self._latest_cells}
        # The writer read the revision that explains the file with the fewest manual edits.
        gains = (
            sum(
                is_same_state(cells[key], edit.new) - is_same_state(cells[key], edit.old)
                for key, edit in revision.items()
            )
            for revision in self._history
        )
        _, read_count = max((score, i) for i, score in enumerate(accumulate(gains, initial=0)))
        stale_cells = {
            key: edit.old
            for revision in self._history[read_count:]
            for key, edit in revision.items()
            if is_same_state(cells[key], edit.old)
        }
        restored_count, digests = 0, table.find_labelled_digests() if self._history else set()
        for key, latest in self._latest_cells.items():
            if cells[key]:
                is_lost = key in stale_cells
            else:  # `--resume` moves the row of a renamed photo, which must not be duplicated
                is_lost = bool(_find_label(latest)) and (
                    self._get_photo(key).exists() or latest[0].get("digest") not in digests
                )
            if is_lost and not is_same_state(cells[key], latest):
                table.change_cells(key, self._get_photo(key), stale_cells.get(key, []), latest)
                restored_count += 1
        if restored_count:
            self._save_table()
        self._latest_cells |= {key: rows for key in cells if (rows := table.get_cells(key))}
        if restored_count:
            warnings.warn(
                f"{self.path} was saved without {restored_count:,} of the changes made here, "
                "which are now put back: open it again before you edit it",
                stacklevel=5,
            )

    def _read_log(self) -> None:
        """Record the revisions that other reviews have written since the last call."""
        with suppress(OSError), self._log_path.open("rb") as file:
            file.seek(min(self._log_offset, self._log_path.stat().st_size))
            for line in file:
                with suppress(ValueError):  # a kill truncated the line
                    edits = json.loads(line).items()
                    self._record_revision({key: PhotoEdit(*edit) for key, edit in edits})
            self._log_offset = file.tell()

    def _append_to_log(self, revision: Revision) -> None:
        with suppress(OSError):  # the labels are saved already
            if not self._log_path.exists():
                self._log_path.parent.mkdir(exist_ok=True)
                with restrict_access([self.path]), open_atomic(self._log_path):
                    self._log_offset = 0
            with self._log_path.open("ab") as file:
                self._log_offset = file.tell() + file.write(f"\n{json.dumps(revision)}".encode())

    def _get_photo(self, key: str) -> Path:
        return self._photos.get(key) or Path(key)

    def _stat_file(self) -> tuple[int, ...]:
        if not path_exists(self.path):
            return ()
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _find_label(cells: Iterable[Mapping[str, str]]) -> str:
    return find_label(map(PredictionRow.from_cells, cells))
