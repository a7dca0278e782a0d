"""`ResumableTable`, an output CSV with a journal from which a killed run can continue.

New rows are appended to the journal, a CSV whose name ends in `.partial`. If it has every row at
the end, it is renamed. Otherwise its rows are merged into the output as that is at the end of the
run, because a user may edit the output meanwhile.
"""

import csv
import io
import os
import re
import shutil
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TextIO

from veduta.files.atomic import open_atomic, path_exists
from veduta.files.paths import normalise_path
from veduta.files.permissions import restrict_access
from veduta.files.tracking import DeletionDetector, FileChanges, TrackedFile, compare_files
from veduta.tables.editable import EditableTable, TableSchema
from veduta.tables.escaping import format_path_cells, unescape_path

UNREACHABLE_WARNING = "kept the rows of photos that are out of reach or not given"
DELETED_WARNING = "dropped the rows of photos that are gone"
DELETED_BUT_EDITED_WARNING = "kept the edited rows of photos that are gone"

_JOURNAL_DIGEST_LENGTH = 12
_FLUSH_INTERVAL_SECONDS = 0.2


class PhotoListing:
    """The `photos` of one run, which were found in `search_paths`.

    `cells` has their path cells, which are relative to `base_directory` unless that is `None`.
    `indices`, and `digests` as far as they are known, are by path cell.
    """

    def __init__(
        self, photos: Sequence[Path], base_directory: Path | None, search_paths: Sequence[Path] = ()
    ) -> None:
        self.photos, self.search_paths = photos, search_paths
        self.cells = format_path_cells(photos, base_directory)
        self.digests: dict[str, str] = {}
        self._base_directory = base_directory or Path()

    @cached_property
    def indices(self) -> dict[str, int]:
        return {cell: index for index, cell in enumerate(self.cells)}

    def get_photo(self, cell: str) -> Path:
        return self.photos[self.indices[cell]]

    def find_cell(self, path: str) -> str | None:
        """Return the element of `cells` of which `path` is a spelling, or `None`."""
        return path if path in self.indices else self._cells_by_key.get(self._compute_key(path))

    def has_file(self, path: str) -> bool:
        """Return whether the path cell `path` names an existing file, listed or not."""
        return os.path.exists(self._base_directory / unescape_path(path))  # noqa: PTH110

    def detect_changes(self, paths: Sequence[str], digests: Sequence[str]) -> FileChanges:
        """Compare the `paths` and `digests` of a table's rows with `photos`."""
        recorded = []
        for path, digest in zip(paths, digests, strict=True):
            cell = self.find_cell(path)
            # A file that still exists outside the listing was copied, not moved.
            can_match = digest and (cell or not self.has_file(path))
            recorded.append(TrackedFile(cell, digest if can_match else None))
        detector = DeletionDetector(self.search_paths)
        return compare_files(
            recorded,
            [TrackedFile(cell, self.digests.get(cell)) for cell in self.cells],
            is_deleted=lambda index: detector.is_deleted(
                self._base_directory / unescape_path(paths[index])
            ),
        )

    @cached_property
    def _cells_by_key(self) -> dict[str, str]:
        return {self._compute_key(cell): cell for cell in self.cells}

    def _compute_key(self, path: str) -> str:
        return normalise_path(self._base_directory / path.strip().replace("\\", "/"))


class RowWriter[Row]:
    """Appends rows to `file`, and flushes it as often as `schema` requires."""

    def __init__(self, file: TextIO, schema: TableSchema[Row]) -> None:
        self._file, self._schema, self._writer = file, schema, csv.writer(file)
        self._flush_time = time.monotonic()

    def write_header(self) -> None:
        self._writer.writerow(self._schema.column_names)

    def write_row(self, row: Row) -> None:
        self._writer.writerow(self._schema.format_row(row))
        is_due = time.monotonic() - self._flush_time > _FLUSH_INTERVAL_SECONDS
        if is_due or not self._schema.is_buffered:
            self._file.flush()
            self._flush_time = time.monotonic()


@dataclass
class ResumableTable[Row]:
    """The output at `path`. Call `append_row` inside `open_journal`, and then `commit_rows`.

    `resumed_rows`, by path cell, are carried over from an earlier journal. If `is_update`, the rows
    are merged into the existing output, which they otherwise replace.
    """

    schema: TableSchema[Row]
    listing: PhotoListing
    path: Path
    journal_path: Path
    resumed_rows: Mapping[str, Row]
    is_update: bool
    other_text: Iterable[str] = ()

    def __post_init__(self) -> None:
        # Without a merge, the journal becomes the output and no row is held in memory.
        self.needs_merge = self.is_update or bool(self.resumed_rows)
        self._new_rows = dict(self.resumed_rows)
        # Excel needs a byte-order mark for non-ASCII text, but it breaks simple scripts. The
        # journal needs it in advance, so `other_text` has any other values that rows may hold.
        self._force_bom = not all(map(str.isascii, (*self.listing.cells, *self.other_text)))

    @contextmanager
    def open_journal(self) -> Iterator[None]:
        """Start the journal with `resumed_rows`. After an exception it is deleted if empty."""
        journal = EditableTable.from_rows(self.schema, self._new_rows.values())
        with restrict_access([self.path]):
            journal.save_table(self.journal_path, force_bom=self._force_bom)
        empty_size = None if self._new_rows else self.journal_path.stat().st_size
        try:
            with self.journal_path.open(
                "a", encoding="utf-8", errors="replace", newline=""
            ) as file:
                self._writer = RowWriter(file, self.schema)
                yield
                file.flush()
                os.fsync(file.fileno())
        except BaseException as error:
            if self.journal_path.stat().st_size == empty_size:
                self.journal_path.unlink()
            if isinstance(error, OSError) and error.errno and not error.filename:
                error.filename = str(self.path)
            raise

    def append_row(self, cell: str, row: Row) -> None:
        """Write the `row` of the photo whose path cell is `cell` to the journal."""
        self._writer.write_row(row)
        if self.needs_merge:
            self._new_rows[cell] = row

    def commit_rows(self) -> dict[str, Row]:
        """Write the output and remove the journal. Return the result of any merge, by path cell."""
        if not self.needs_merge:
            if os.path.lexists(self.path):  # a rename would lose its link, owner and mode
                with self.journal_path.open("rb") as journal, open_atomic(self.path) as file:
                    shutil.copyfileobj(journal, file)
                self.journal_path.unlink()
            else:
                self.journal_path.replace(self.path)
            return {}
        table = (
            EditableTable.from_file(self.schema, self.path)
            if self.is_update
            else EditableTable.from_rows(self.schema)
        )
        rows = self.schema.merge_rows(table, self._new_rows)
        table.save_table(self.path, force_bom=self._force_bom)
        self.journal_path.unlink()
        return rows


def warn_about_rows(paths_by_warning: Mapping[str, Sequence[str]]) -> None:
    for warning, paths in paths_by_warning.items():
        warnings.warn(f"{warning} ({len(paths):,}, such as {paths[0]})", stacklevel=3)


def read_journal[Row](schema: TableSchema[Row], path: Path) -> list[Row]:
    """Return the complete rows of the journal at `path`, which may be truncated at any byte."""
    if not path_exists(path):
        return []
    text = path.read_bytes().decode("utf-8-sig", "replace")
    try:
        records = list(csv.reader(io.StringIO(text, newline="")))
    except csv.Error:
        return []
    is_last_row_complete = not schema.is_buffered and text.endswith("\r\n")
    return [
        schema.parse_row(dict(zip(records[0], cells, strict=True)))
        for cells in records[1 : None if is_last_row_complete else -1]
        if len(cells) == len(records[0])
    ]


def get_journal_path(output_path: Path, model_digest: str, *, is_update: bool) -> Path:
    """Return the journal of an output whose rows do not name their model: the file name does."""
    suffix = ".update.partial" if is_update else ".partial"
    return Path(f"{output_path}.{model_digest[:_JOURNAL_DIGEST_LENGTH]}{suffix}")


def find_journals(output_path: Path) -> list[Path]:
    """Return the existing files that `get_journal_path` names, for any model."""
    pattern = re.compile(
        rf"{re.escape(output_path.name)}\.[0-9a-f]{{{_JOURNAL_DIGEST_LENGTH}}}(\.update)?\.partial"
    )
    paths = output_path.parent.glob("*.partial")
    return sorted(path for path in paths if pattern.fullmatch(path.name))
