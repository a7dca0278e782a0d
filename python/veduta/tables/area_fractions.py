"""The schema of shares.csv, which has the fraction of each photo's area that each class covers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from veduta.runtime.errors import DataError
from veduta.tables import resumable
from veduta.tables.editable import EditableTable, TableSchema
from veduta.tables.escaping import escape_text, format_fraction_column_names, unescape_text
from veduta.tables.parsing import ParsedTable, Record
from veduta.tables.resumable import PhotoListing


class AreaFractionRow(NamedTuple):
    """One photo's row. `fractions` has a column per class, and every other field names a column.

    `fractions` is empty if the photo could not be read. `map` is the path of the label map,
    relative to the table. `model` identifies the model and its settings.
    """

    path: str
    fractions: Sequence[float] = ()
    unfamiliar: bool = False
    error: str = ""
    map: str = ""
    digest: str = ""
    model: str = ""


_TRAILING_COLUMNS = AreaFractionRow._fields[2:]
_TEXT_COLUMNS = _TRAILING_COLUMNS[1:]


class AreaFractionSchema(TableSchema[AreaFractionRow]):
    mismatch_message = (
        "is not as 'veduta map' wrote it: restore its first row, with one name per column, "
        "or give another directory"
    )
    # A row may be all that records a map which took minutes to compute.
    is_buffered = False

    def __init__(self, classes: Sequence[str], listing: PhotoListing | None = None) -> None:
        self._listing = listing or PhotoListing([], None)
        # After a merge, the `map` cells that no row has any longer.
        self.orphaned_maps: set[str] = set()
        self._class_columns = format_fraction_column_names(classes, ("path", *_TRAILING_COLUMNS))
        self.column_names = ["path", *self._class_columns, *_TRAILING_COLUMNS]

    def find_header(self, records: list[Record]) -> int | None:
        return 0 if records and {"path", "model"} <= set(records[0].cells) else None

    def locate_columns(self, table: ParsedTable, path: Path) -> dict[str, int]:
        names = list(filter(None, table.header))
        if len(set(names)) < len(names):
            raise DataError(f"{path} {self.mismatch_message}")
        return {name: table.header.index(name) for name in self.column_names if name in names}

    def parse_row(self, cells: Mapping[str, str]) -> AreaFractionRow:
        """A row with a missing column or an invalid number has no `fractions`."""
        text = {name: unescape_text(cells.get(name, "")) for name in _TEXT_COLUMNS}
        try:
            fractions = [_parse_fraction(cells[name]) for name in self._class_columns]
        except KeyError, ValueError:
            fractions = []
        return AreaFractionRow(
            cells.get("path", ""),
            fractions if cells.keys() >= set(_TRAILING_COLUMNS) else [],
            cells.get("unfamiliar", "").lower() == "true",
            **text,
        )

    def format_row(self, row: AreaFractionRow) -> list[str]:
        fractions = [f"{fraction:.6f}" for fraction in row.fractions]
        return [
            row.path,
            *(fractions or [""] * len(self._class_columns)),
            "" if row.error and not fractions else str(row.unfamiliar).lower(),
            *(escape_text(getattr(row, name)) for name in _TEXT_COLUMNS),
        ]

    def merge_rows(
        self, table: EditableTable[AreaFractionRow], new_rows: Mapping[str, AreaFractionRow]
    ) -> dict[str, AreaFractionRow]:
        """As for predictions, a row follows its photo's content to a new path, and is dropped only
        if the photo was deleted and the row has no user's text.
        """
        listing, rows = self._listing, table.read_rows()
        listing.digests.update((cell, row.digest) for cell, row in new_rows.items())
        changes = listing.detect_changes([row.path for row in rows], [row.digest for row in rows])
        matches = changes.unchanged | changes.moved
        matched_cells = {listing.cells[photo_index] for photo_index in matches.values()}
        deleted_indices, merged_rows = set(changes.deleted), {}
        updates: list[tuple[Record | None, AreaFractionRow | None]] = []
        paths_by_warning: dict[str, list[str]] = defaultdict(list)
        for index, (record, row) in enumerate(zip(table.records, rows, strict=True)):
            cell = listing.cells[matches[index]] if index in matches else row.path
            cell = listing.find_cell(cell) or cell
            comment = row.error if row.fractions else ""
            is_edited = bool(comment) or table.has_user_cells(record) or not row.model
            if index not in matches and cell in matched_cells and not is_edited:
                continue  # another photo was moved to this path, and its row with it
            if new_row := new_rows.get(cell):
                # A user may have corrected the fractions. Those without a map are approximate.
                if row.fractions and row.digest == new_row.digest and (row.map or not new_row.map):
                    new_row = new_row._replace(fractions=row.fractions)
                merged_rows[cell] = new_row = new_row._replace(error=new_row.error or comment)
            elif cell not in listing.indices and row.path.strip():
                warning = resumable.UNREACHABLE_WARNING
                if index in deleted_indices:
                    warning = resumable.DELETED_BUT_EDITED_WARNING
                    warning = warning if is_edited else resumable.DELETED_WARNING
                paths_by_warning[warning].append(row.path)
                if warning == resumable.DELETED_WARNING:
                    continue
            elif index in changes.moved:
                table.update_cells(record, {"path": cell})
            updates.append((record, new_row))
        added_cells = [cell for cell in new_rows if cell not in merged_rows]
        added_cells.sort(key=lambda cell: listing.indices.get(cell, 0))
        table.update_rows([*updates, *((None, new_rows[cell]) for cell in added_cells)])
        self.orphaned_maps = {row.map for row in rows} - {row.map for row in table.read_rows()}
        resumable.warn_about_rows(paths_by_warning)
        return dict(new_rows) | merged_rows


def _parse_fraction(cell: str) -> float:
    """A spreadsheet may have saved `cell` with a decimal comma, or as a percentage."""
    number = cell.strip().replace(",", ".")
    return float(number[:-1]) / 100 if number.endswith("%") else float(number)
