"""`LabelTable`, a review's CSV in memory, indexed by photo.

Columns and paths are resolved as for `train`. A photo's key is its `normalise_path`.
"""

import os
import sys
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path

from veduta.data import label_tables
from veduta.data.path_resolver import PathResolver, includes_directory
from veduta.files.digests import digest_file
from veduta.files.paths import normalise_path
from veduta.runtime.errors import DataError
from veduta.tables import predictions
from veduta.tables.class_names import MISSING_LABELS, parse_spreadsheet_value
from veduta.tables.editable import EditableTable
from veduta.tables.escaping import escape_text, format_path_cells, unescape_path, unescape_text
from veduta.tables.parsing import ParsedTable, Record, find_table
from veduta.tables.predictions import PredictionRow, PredictionSchema

# For each row of one photo, the cells that a review may edit, by column name.
type PhotoCells = list[dict[str, str]]

_CLASS_COLUMNS = ("label", "guess", "runner_up")
_EDITED_COLUMNS = (*_CLASS_COLUMNS, "unsure", "reason", "labelled_by", "confidence", "digest")
_COLUMN_OVERRIDES = label_tables.ColumnOverrides()


class LabelTable:
    """The `text` of the file at `path`: a predictions CSV, or any table of paths and labels.

    `labels` are the users' and `pseudo_labels` the model's, by key and in file order. `photo_keys`
    are the review's photos. Spellings of `classes` that a spreadsheet changed are restored.
    """

    def __init__(
        self, path: Path, text: str, photo_keys: Collection[str], classes: Collection[str]
    ) -> None:
        self._path, self._resolver = path, PathResolver(path.parent)
        self.content, self._directory_column = self._parse_text(text)
        self._restore_class_names(classes)
        self._records_by_key: dict[str, list[Record]] = {}
        keys, unmatched_rows = self._resolve_keys(photo_keys)
        for key, record in zip(keys, self.content.records, strict=True):
            self._records_by_key.setdefault(key, []).append(record)
        self.labels: dict[str, str] = {}
        self.pseudo_labels: dict[str, str] = {}
        for key in self._records_by_key:
            self._index_labels(key)
        self.content.cache_blocks()
        if records := [self.content.records[i] for i in unmatched_rows if keys[i] in self.labels]:
            warnings.warn(
                f"{path}, line {records[0].line_number}: {self._read_name(records[0])!r} is not "
                f"found, so its label is kept but not used ({len(records):,} such in all)",
                stacklevel=2,
            )

    def get_cells(self, key: str) -> PhotoCells:
        indices = self.content.column_indices
        return [
            {name: record.get_cell(indices[name]) for name in _EDITED_COLUMNS if name in indices}
            for record in self._records_by_key.get(key, ())
        ]

    def find_labelled_digests(self) -> set[str]:
        rows = (cells for key in self.labels for cells in self.get_cells(key))
        return {digest for cells in rows if (digest := cells.get("digest"))}

    def change_cells(self, key: str, photo: Path, old: PhotoCells, new: PhotoCells) -> None:
        """Write the cells of `new` that differ from `old`, so that other edits of a row remain.

        A missing row is appended. If `new` is empty, a row is removed unless a user added to it.
        """
        records = self._records_by_key.setdefault(key, [])
        if new and not records:
            [path_cell] = format_path_cells([photo], self._path.parent)
            records.append(self.content.append_record({"path": path_cell}))
            old = []
        for index, record in enumerate(list(records)):
            old_cells = old[min(index, len(old) - 1)] if old else {}
            cells = new[min(index, len(new) - 1)] if new else dict.fromkeys(old_cells, "")
            changes = {name: cell for name, cell in cells.items() if cell != old_cells.get(name)}
            if "reason" in predictions.get_comments(self.content.read_row(record)):
                changes.pop("reason", None)
            self.content.update_cells(record, changes)
            if not new and sum(map(bool, record.cells)) == 1:
                records.remove(record)
                self.content.remove_record(record)
        self._index_labels(key)

    def build_labelled_cells(self, key: str, photo: Path, label: str) -> PhotoCells:
        """Return the photo's cells with a user's `label`."""
        has_author_column = "labelled_by" in self.content.column_indices
        new_cells = []
        for cells in self.get_cells(key) or [{}]:
            row = PredictionRow.from_cells(cells)
            # Without that column, only a cleared flag distinguishes the row from a prediction.
            changes = {"label": escape_text(label), "unsure": "false" * has_author_column}
            if "reason" not in predictions.get_comments(row):
                changes["reason"] = ""
            if not row.is_signed():
                changes["labelled_by"] = predictions.LABELLED_BY_USER
            if has_author_column and row.digest and digest_file(photo) not in ("", row.digest):
                # The label is for the current image, and the prediction for an earlier one.
                changes |= {"digest": digest_file(photo), "guess": "", "runner_up": ""}
                changes["confidence"] = ""
            new_cells.append(cells | changes)
        indices = self.content.column_indices
        return [{name: cells[name] for name in cells if name in indices} for cells in new_cells]

    def build_renamed_cells(self, name: str, new_name: str) -> dict[str, PhotoCells]:
        """Return the new cells of each photo that has the class `name` in any column, by key."""
        indices = self.content.column_indices
        columns = {column: indices[column] for column in _CLASS_COLUMNS if column in indices}

        @cache
        def is_renamed(cell: str) -> bool:
            return _parse_class(cell) == name

        def rename_cells(cells: dict[str, str]) -> dict[str, str]:
            changes = {c: escape_text(new_name) for c in columns if is_renamed(cells[c])}
            # Merging two classes must not turn a correction into a prediction, or the reverse.
            row, new_row = map(PredictionRow.from_cells, (cells, cells | changes))
            if row.is_user_labelled() and not new_row.is_user_labelled():
                signature = {"labelled_by": predictions.LABELLED_BY_USER}
                changes |= signature if "labelled_by" in cells else {"unsure": ""}
            elif new_row.is_user_labelled() and not row.is_user_labelled():
                changes["runner_up"] = ""
            return cells | changes

        return {
            key: list(map(rename_cells, self.get_cells(key)))
            for key, records in self._records_by_key.items()
            if any(is_renamed(record.get_cell(i)) for record in records for i in columns.values())
        }

    def _index_labels(self, key: str) -> None:
        rows = list(map(self.content.read_row, self._records_by_key[key]))
        pseudo_label = next((row.guess or row.label for row in rows if row.is_predicted()), "")
        for labels, label in (self.labels, find_label(rows)), (self.pseudo_labels, pseudo_label):
            if label:
                labels[key] = sys.intern(label)  # scans of the values then stay in the CPU cache
            else:
                labels.pop(key, None)

    def _parse_text(self, text: str) -> tuple[EditableTable[PredictionRow], int | None]:
        """Return the table, and the index of a column that has each photo's directory."""
        path, schema, is_photo = self._path, PredictionSchema(), self._resolver.is_resolvable
        if table := find_table(text, path, predictions.find_prediction_header):
            return EditableTable(schema, table, schema.locate_columns(table, path)), None
        message = f"{path} has no columns called path and label: rename them, or name another file"
        table = label_tables.find_label_table(
            text if text.strip() else "path,label", path, _COLUMN_OVERRIDES, is_photo
        )
        if not table:
            raise DataError(message)
        # Columns are recognised by their cells too, so an empty table needs a placeholder row.
        sample = table.records or [Record(0, ["?"] * len(table.header))]
        try:
            columns = label_tables.map_columns(
                ParsedTable([], table.header, sample), path, _COLUMN_OVERRIDES, is_photo
            )
        except DataError as error:
            raise DataError(message) from error
        # `train` reads a lone column of any name as labels, but writing there could destroy notes.
        label_column_name = table.header[columns.labels[0]] if table.header else "label"
        if columns.is_one_hot or not label_tables.is_label_column_name(label_column_name):
            raise DataError(message)
        indices = {"path": columns.path, "label": columns.labels[0]}
        if columns.unsure is not None:
            indices["unsure"] = columns.unsure
        return EditableTable(schema, table, indices), columns.directory

    def _restore_class_names(self, classes: Collection[str]) -> None:
        """Undo a spreadsheet's changes, such as 01 to 1, so that one class has one spelling."""
        records, indices = self.content.records, self.content.column_indices
        predicted_cells = {record.get_cell(indices.get("guess")) for record in records} - {""}
        known_values = set(map(parse_spreadsheet_value, classes))
        other_classes = (
            name
            for name in map(_parse_class, predicted_cells)
            if parse_spreadsheet_value(name) not in known_values
        )
        restore_class = PredictionSchema([*classes, *other_classes]).restore_class
        for column in indices.keys() & _CLASS_COLUMNS:
            index = indices[column]
            replacements = {
                cell: escape_text(restore_class(name))
                for cell in {record.get_cell(index) for record in records}
                if restore_class(name := unescape_text(cell.strip())) != name
            }
            for record in records if replacements else ():
                if replacement := replacements.get(record.get_cell(index)):
                    record.cells[index] = replacement

    def _resolve_keys(self, photo_keys: Collection[str]) -> tuple[list[str], list[int]]:
        """Return the key of each record's photo, and the indices of the records without a file."""
        path, records = self._path, self.content.records
        names = list(map(self._read_name, records))
        directory = os.path.realpath(path.parent)  # as the system resolves ".." in a name
        files = [
            os.path.join(directory, unescape_path(name.strip()).replace("\\", "/"))  # noqa: PTH118
            for name in names
        ]
        missing_rows = [
            row
            for row, file in enumerate(files)
            if names[row].strip() and not os.path.isfile(file)  # noqa: PTH113
        ]
        if missing_rows:
            origins = [f"{path}, line {record.line_number}" for record in records]
            matches = self._resolver.find_paths(names, origins)
            for row in missing_rows:
                files[row] = os.fspath(matches[row] or files[row])
            missing_rows = [row for row in missing_rows if not matches[row]]
        keys = list(map(normalise_path, files))
        if all(key in photo_keys for key in keys):
            return keys, missing_rows
        # The table and the review may reach a photo through different links to its directory.
        resolve_directory = cache(os.path.realpath)

        def resolve_key(key: str) -> tuple[str, str]:
            directory, _, name = key.rpartition(os.sep)
            return resolve_directory(directory), name

        aliases = {resolve_key(key): key for key in photo_keys}
        keys = [key if key in photo_keys else aliases.get(resolve_key(key), key) for key in keys]
        return keys, missing_rows

    def _read_name(self, record: Record) -> str:
        name = record.get_cell(self.content.column_indices["path"])
        directory = record.get_cell(self._directory_column).strip()
        if directory and not includes_directory(name, directory):
            return f"{directory}/{name.strip()}"
        return name


def find_label(rows: Iterable[PredictionRow]) -> str:
    """Return the first label in `rows` that a user gave and did not flag as uncertain, or ""."""
    for row in rows:
        if row.is_user_labelled() and not row.is_uncertain():
            label = unicodedata.normalize("NFC", row.label)
            if label.lower() not in MISSING_LABELS:
                return label
    return ""


def is_same_state(cells: PhotoCells, other_cells: PhotoCells) -> bool:
    """Return whether two versions of a photo's rows differ at most in formatting and comments."""
    return cells == other_cells or (
        set(map(_extract_state, cells)) == set(map(_extract_state, other_cells))
    )


def _extract_state(cells: Mapping[str, str]) -> tuple[object, ...]:
    row = PredictionRow.from_cells(cells)
    flags = row.is_user_labelled(), row.is_uncertain()
    return row.label, row.guess, row.runner_up, row.labelled_by, *flags


def _parse_class(cell: str) -> str:
    return unicodedata.normalize("NFC", unescape_text(cell.strip()))
