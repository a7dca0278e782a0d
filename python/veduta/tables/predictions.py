"""The schema of the predictions CSV, and its merge rule, which preserves every user edit."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from veduta.runtime.errors import DataError
from veduta.tables.class_names import group_by_spreadsheet_value, parse_spreadsheet_value
from veduta.tables.editable import EditableTable, TableSchema
from veduta.tables.escaping import escape_text, unescape_text
from veduta.tables.parsing import ParsedTable, Record, find_column, normalise_column_name
from veduta.tables.resumable import (
    DELETED_BUT_EDITED_WARNING,
    DELETED_WARNING,
    UNREACHABLE_WARNING,
    PhotoListing,
    warn_about_rows,
)

LABELLED_BY_MODEL = "model"
LABELLED_BY_USER = "person"
ANSWERED_BY_QUICK_MODEL = "quick model"
ANSWERED_BY_NETWORK = "network"
REASON_LOW_CONFIDENCE = "close call"
REASON_NO_CLASS = "fits no class"
# The user's label was for an earlier image at the same path.
_REASON_PHOTO_CHANGED = "photo changed"
# Any other text in the column `reason` is a user's comment.
_MODEL_REASONS = (REASON_LOW_CONFIDENCE, "unfamiliar", "blank", REASON_NO_CLASS, "untaught class")

# Spreadsheets save Booleans in the language of their locale.
_TRUE_WORDS = (
    "true 1 1.0 wahr vrai vero verdadero verdadeiro waar sant sann sand tosi prawda pravda igaz "
    "doğru истина"
)
_FALSE_WORDS = (
    "false 0 0.0 falsch faux falso onwaar falskt usann falsk epätosi fałsz nepravda hamis yanliş "
    "ложь"
)
_BOOLEANS = dict.fromkeys(_TRUE_WORDS.split(), "true")
_BOOLEANS |= dict.fromkeys(_FALSE_WORDS.split(), "false")
_CERTAIN_VALUES = ("", "false", "no", "n", "ok", "sure", "-")
# The difference in a confidence between CPUs.
_CONFIDENCE_TOLERANCE = 1e-3
# The same, after a spreadsheet has rounded it to two decimal places.
_ROUNDED_CONFIDENCE_TOLERANCE = 6e-3
# Every other column is escaped as text.
_VERBATIM_COLUMNS = ("path", "confidence", "unsure", "digest")
# Two of these normalised names identify a predictions CSV from which columns were deleted.
_IDENTIFYING_COLUMNS = frozenset(
    {"confidence", "unsure", "runnerup", "error", "guess", "labelledby", "digest"}
)

_STALE_REVIEW_WARNING = "photos changed after their review, and need another"
_STALE_LABEL_WARNING = "photos changed after they were labelled, so the rows are now marked unsure"


class PredictionRow(NamedTuple):
    """One photo's unescaped cells. The fields are the CSV's columns, by name and in order.

    Users edit `label` and `unsure`. `guess` and `reason` record the model's values for those two,
    so that an edit can be detected. An unreadable photo has only `path` and `error`. Files from
    version 0.1 have no columns after `error`.
    """

    path: str
    label: str = ""
    confidence: str = ""
    unsure: str = ""
    runner_up: str = ""
    error: str = ""
    reason: str = ""
    guess: str = ""
    labelled_by: str = ""
    digest: str = ""
    answered_by: str = ""

    @classmethod
    def from_cells(cls, cells: Mapping[str, str]) -> PredictionRow:
        """Parse `cells`, by column name, and undo a spreadsheet's reformatting."""
        fields = {name: unescape_text(cells[name].strip()) for name in cls._fields if name in cells}
        fields["path"] = cells.get("path", "")
        fields["digest"] = fields.get("digest", "").lower()
        # Deleting a column is not an edit of its cells, so infer the model's values.
        unsure = fields.get("unsure", "true" if fields.get("reason") else "false")
        fields["unsure"] = _BOOLEANS.get(unsure.lower(), unsure)
        if "reason" not in fields and fields.get("guess") and fields["unsure"] == "true":
            fields["reason"] = REASON_LOW_CONFIDENCE
        row = cls(**fields)
        # "0,93" would be text in a comma-separated file.
        if (confidence := row.parse_confidence()) is not None:
            return row._replace(confidence=f"{confidence:.4f}")
        return row

    @classmethod
    def from_record(cls, record: Record, column_indices: Mapping[str, int]) -> PredictionRow:
        return cls.from_cells({name: record.get_cell(i) for name, i in column_indices.items()})

    def is_predicted(self) -> bool:
        """Return whether the row has a model's output. Error rows and users' new rows do not."""
        return bool(self.confidence or self.runner_up or self.guess or self.digest)

    def has_failed(self) -> bool:
        """Return whether the photo was unreadable. With a `confidence`, `error` is a comment."""
        return bool(self.error) and not self.confidence

    def is_signed(self) -> bool:
        return self.labelled_by.lower() not in ("", LABELLED_BY_MODEL)

    def is_user_labelled(self) -> bool:
        """Return whether a user signed, added, relabelled, confirmed or flagged this row."""
        if self.is_signed():
            return True
        if not self.is_predicted():
            return bool(self.label)
        if self.unsure not in ("true", "false"):
            return True
        if not self.guess:
            return bool(self.label) and self.label == self.runner_up
        is_flag_edited = (self.unsure == "true") != (self.reason in _MODEL_REASONS)
        return is_flag_edited or not _is_same_label(self.label, self.guess)

    def is_uncertain(self) -> bool:
        """Return whether `label` is uncertain. A user's label overrides the model's flag."""
        if is_marked_certain(self.unsure):
            return False
        is_model_flag = self.reason in _MODEL_REASONS if self.guess else self.is_predicted()
        return not (self.unsure == "true" and is_model_flag and self.is_user_labelled())

    def parse_confidence(self) -> float | None:
        """Return `confidence` as a number from 0 to 1, or `None` if it is not one."""
        if not (match := re.fullmatch(r"(\d*[.,]?\d+(?:[eE][-+]?\d+)?)\s*(%?)", self.confidence)):
            return None
        confidence = float(match[1].replace(",", ".")) / (100 if match[2] else 1)
        return confidence if confidence <= 1 else None

    def has_same_confidence(self, new_row: PredictionRow) -> bool:
        """Return whether the two confidences are equal to the precision of this row's."""
        if (confidence := self.parse_confidence()) is None:
            return False
        is_rounded = round(confidence, 2) == confidence
        tolerance = _ROUNDED_CONFIDENCE_TOLERANCE if is_rounded else _CONFIDENCE_TOLERANCE
        return abs(confidence - float(new_row.confidence)) <= tolerance

    def has_same_prediction(self, new_row: PredictionRow) -> bool:
        """Return whether `guess`, `runner_up` and `confidence`, where present, match `new_row`."""
        label_pairs = ((self.guess, new_row.guess), (self.runner_up, new_row.runner_up))
        return (self.parse_confidence() is None or self.has_same_confidence(new_row)) and all(
            not old or parse_spreadsheet_value(old) == parse_spreadsheet_value(new)
            for old, new in label_pairs
        )


class PredictionSchema(TableSchema[PredictionRow]):
    """The predictions of a model of `classes` for the photos of `listing`."""

    column_names: Sequence[str] = PredictionRow._fields
    mismatch_message = "is not as 'veduta predict' writes it: choose another output"

    def __init__(self, classes: Iterable[str] = (), listing: PhotoListing | None = None) -> None:
        self._listing = listing or PhotoListing([], None)
        self._classes = set(classes)
        # Only the model can tell which class a spreadsheet saved as 1.1, if 1.10 is one too.
        classes_by_value = {
            value: names[0]
            for value, names in group_by_spreadsheet_value(self._classes).items()
            if len(names) == 1
        }
        self._unambiguous_classes = set(classes_by_value.values())

        @cache
        def restore_class(cell: str) -> str:
            return classes_by_value.get(parse_spreadsheet_value(cell), cell)

        self.restore_class = restore_class

    def find_header(self, records: list[Record]) -> int | None:
        return find_prediction_header(records)

    def locate_columns(self, table: ParsedTable, path: Path) -> dict[str, int]:
        return locate_prediction_columns(table, path)

    def is_same_column(self, name: str, other_name: str) -> bool:
        return normalise_column_name(name) == normalise_column_name(other_name)

    def parse_row(self, cells: Mapping[str, str]) -> PredictionRow:
        """Class names that a spreadsheet has changed, such as 01 to 1, are restored."""
        row = PredictionRow.from_cells(cells)
        return row._replace(
            label=self.restore_class(row.label),
            guess=self.restore_class(row.guess),
            runner_up=self.restore_class(row.runner_up),
        )

    def format_row(self, row: PredictionRow) -> list[str]:
        return [
            cell if name in _VERBATIM_COLUMNS else escape_text(cell)
            for name, cell in zip(row._fields, row, strict=True)
        ]

    def is_current(self, row: PredictionRow) -> bool:
        """Return whether `row` has a prediction for the content that is now at its path."""
        digest = self._listing.digests.get(self._listing.find_cell(row.path) or "")
        return bool(row.digest) and row.digest == digest and not row.has_failed()

    def is_reusable(self, row: PredictionRow) -> bool:
        """Return whether the photo of `row`, from a finished CSV, need not be predicted again."""
        return self.is_current(row) and row.guess in self._unambiguous_classes

    def merge_rows(
        self, table: EditableTable[PredictionRow], new_rows: Mapping[str, PredictionRow]
    ) -> dict[str, PredictionRow]:
        """A row follows its photo's content to a new path. It is dropped only if the photo was
        deleted and the row is unedited. The result has one row per listed photo.
        """
        listing, rows = self._listing, table.read_rows()
        listing.digests.update((cell, row.digest) for cell, row in new_rows.items())
        indices = [listing.indices[cell] for row in rows if (cell := listing.find_cell(row.path))]
        was_sorted = all(first <= second for first, second in pairwise(indices))
        changes = listing.detect_changes([row.path for row in rows], [row.digest for row in rows])
        for row_index, photo_index in changes.moved.items():
            rows[row_index] = rows[row_index]._replace(path=listing.cells[photo_index])
        deleted_indices = set(changes.deleted)
        added_cells = {listing.find_cell(row.path) for row in rows if not row.digest and row.label}
        current_cells = {listing.find_cell(row.path) for row in rows if self.is_current(row)}

        updates: list[tuple[Record | None, PredictionRow]] = []
        rows_by_cell: dict[str, PredictionRow] = {}
        paths_by_warning: dict[str, list[str]] = defaultdict(list)
        for row_index, (record, row) in enumerate(zip(table.records, rows, strict=True)):
            if (cell := listing.find_cell(row.path)) is None:
                warning = UNREACHABLE_WARNING
                if row_index in deleted_indices:
                    is_edited = _has_comments(table, record, row) or row.is_user_labelled()
                    warning = DELETED_BUT_EDITED_WARNING if is_edited else DELETED_WARNING
                if row.path.strip():  # otherwise the row is only a comment
                    paths_by_warning[warning].append(row.path)
                if warning != DELETED_WARNING:
                    updates.append((record, row))
                continue
            # A user labelled a renamed photo under its new name.
            is_duplicate = row_index in changes.moved and cell in added_cells
            if is_duplicate and not (row.is_user_labelled() or _has_comments(table, record, row)):
                continue
            new_row = new_rows.get(cell)
            # The photo is a link to an unmounted drive.
            is_unreachable = new_row and new_row.error and not listing.has_file(row.path)
            if new_row and is_unreachable and row.confidence:
                paths_by_warning[UNREACHABLE_WARNING].append(row.path)
                rows_by_cell[cell] = new_row
            elif new_row:
                old_row, row = row, self._merge_row(row, new_row)
                if row.reason == _REASON_PHOTO_CHANGED:
                    paths_by_warning[_STALE_LABEL_WARNING].append(row.path)
                elif old_row.is_user_labelled() and not row.is_user_labelled():
                    paths_by_warning[_STALE_REVIEW_WARNING].append(row.path)
                # Another photo was moved to this path, and its row with it.
                is_superseded = (
                    cell in current_cells and old_row.digest and not self.is_current(old_row)
                )
                if is_superseded and row == new_row and not _has_comments(table, record, old_row):
                    continue
                if not row.error:
                    row = row._replace(**get_comments(old_row))
            updates.append((record, row := _mark_user_label(row)))
            if cell not in rows_by_cell or (
                row.is_user_labelled() and not (row.is_uncertain() or is_unreachable)
            ):
                rows_by_cell[cell] = row
        for cell in sorted(new_rows.keys() - rows_by_cell.keys(), key=listing.indices.__getitem__):
            rows_by_cell[cell] = new_rows[cell]
            updates.append((None, new_rows[cell]))
        table.update_rows(self._sort_updates(updates) if was_sorted else updates)
        warn_about_rows(paths_by_warning)
        return rows_by_cell

    def _merge_row(self, row: PredictionRow, new_row: PredictionRow) -> PredictionRow:
        """Return `new_row` with the user's edits from `row`."""
        if new_row.error:
            is_retained = row.is_user_labelled()
            return row._replace(confidence="", error=new_row.error) if is_retained else new_row
        # Editing a photo's metadata changes its digest, but not its prediction.
        if row.digest == new_row.digest or row.has_same_prediction(new_row):
            return _merge_unchanged_image(row, new_row)
        if row.guess:
            is_relabelled = row.label != row.guess
        else:
            # Without `guess`, preserve any label that a user may have entered.
            is_relabelled = row.label != new_row.label and (
                row.is_user_labelled()
                or row.label not in self._classes
                or row.has_same_confidence(new_row)
            )
        if not (is_relabelled and row.label):
            return new_row
        return new_row._replace(
            label=row.label,
            unsure="true",
            reason=_REASON_PHOTO_CHANGED,
            labelled_by=LABELLED_BY_USER,
        )

    def _sort_updates(
        self, updates: list[tuple[Record | None, PredictionRow]]
    ) -> list[tuple[Record | None, PredictionRow]]:
        """Sort into the listing's order. A row without a photo stays after its predecessor."""
        keys, photo_index = [], -1
        for update_index, (_, row) in enumerate(updates):
            cell = self._listing.find_cell(row.path)
            photo_index = self._listing.indices[cell] if cell else photo_index
            keys.append((photo_index, update_index))
        return [updates[update_index] for _, update_index in sorted(keys)]


def is_marked_certain(unsure_cell: str) -> bool:
    """Return whether a cell of the column `unsure` is blank or negative."""
    value = unsure_cell.strip().lower()
    return _BOOLEANS.get(value, value) in _CERTAIN_VALUES


def is_prediction_header(header: Iterable[str]) -> bool:
    names = set(map(normalise_column_name, header))
    has_required_columns = {"path", "label"} <= names or "runnerup" in names
    return has_required_columns and len(names & _IDENTIFYING_COLUMNS) > 1


def find_prediction_header(records: list[Record]) -> int | None:
    return next((i for i, record in enumerate(records) if is_prediction_header(record.cells)), None)


def locate_prediction_columns(table: ParsedTable, path: Path) -> dict[str, int]:
    """Return the column index of each field of `PredictionRow` that `table` has."""
    header, fields = list(map(normalise_column_name, table.header)), PredictionRow._fields
    indices = {
        name: index
        for name in fields
        if (index := find_column(normalise_column_name(name), header, path)) is not None
    }
    for name in sorted({"path", "label"} - indices.keys()):
        raise DataError(f"{path} holds predictions, and no column called {name}: restore it")
    # In a file from version 0.1, a single later column such as `reason` was added by a user.
    if len(later_columns := indices.keys() & fields[fields.index("reason") :]) == 1:
        del indices[later_columns.pop()]
    return indices


def _merge_unchanged_image(row: PredictionRow, new_row: PredictionRow) -> PredictionRow:
    # Files from version 0.1 have no `guess`, so an edited label is detectable only now.
    if row.is_predicted() and not row.guess and (row.label or not row.digest):
        # A row with a training label does not record whether the model is uncertain.
        is_flag_hidden = new_row.labelled_by == LABELLED_BY_USER and row.unsure == "true"
        reason = row.reason or (REASON_LOW_CONFIDENCE if is_flag_hidden else new_row.reason)
        row = row._replace(guess=new_row.guess, reason=reason)
    if not row.is_user_labelled():
        return new_row
    row = _mark_user_label(row)
    is_confirmation = row.label == row.guess and row.has_same_prediction(new_row)
    return new_row._replace(
        label=new_row.guess if is_confirmation else row.label,
        unsure=row.unsure,
        reason=row.reason,
        labelled_by=row.labelled_by,
    )


def _mark_user_label(row: PredictionRow) -> PredictionRow:
    """If `row` is user-labelled, set `labelled_by`, and clear the model's uncertainty flag."""
    if not row.is_user_labelled():
        return row
    if not row.is_uncertain():
        unsure = "false" if row.unsure == "true" else row.unsure
        row = row._replace(unsure=unsure, reason=get_comments(row).get("reason", ""))
    return row if row.is_signed() else row._replace(labelled_by=LABELLED_BY_USER)


def get_comments(row: PredictionRow) -> dict[str, str]:
    """Return the text that a user entered in `error` and `reason`, by column name."""
    comments = {}
    if row.error and not row.has_failed():
        comments["error"] = row.error
    if row.reason and row.reason not in (*_MODEL_REASONS, _REASON_PHOTO_CHANGED):
        comments["reason"] = row.reason
    return comments


def _has_comments(table: EditableTable[PredictionRow], record: Record, row: PredictionRow) -> bool:
    return table.has_user_cells(record) or any(map(str.strip, get_comments(row).values()))


def _is_same_label(label: str, other_label: str) -> bool:
    return label == other_label or (
        unicodedata.normalize("NFC", label.strip())
        == unicodedata.normalize("NFC", other_label.strip())
    )
