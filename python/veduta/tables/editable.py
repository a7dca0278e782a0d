"""`EditableTable`, a CSV that users also edit, and `TableSchema`, which gives it a row type."""

import codecs
import csv
import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from veduta.files.atomic import open_atomic
from veduta.runtime.errors import DataError
from veduta.tables.parsing import ParsedTable, Record, find_table, read_text

# The number of records that are encoded, and cached, together.
_BLOCK_SIZE = 512


class TableSchema[Row](ABC):
    """The columns of one kind of table, their conversion to and from `Row`, and its merge rule."""

    column_names: Sequence[str]
    # The error message for a file that is not such a table, after the file's path.
    mismatch_message: str
    # Whether streamed rows are flushed periodically, and not one by one.
    is_buffered = True

    @abstractmethod
    def find_header(self, records: list[Record]) -> int | None:
        """Return the index of the header among a file's leading `records`, or `None`."""

    @abstractmethod
    def locate_columns(self, table: ParsedTable, path: Path) -> dict[str, int]:
        """Return the index of each of `column_names` that `table` has, or raise `DataError`."""

    @abstractmethod
    def parse_row(self, cells: Mapping[str, str]) -> Row:
        """Return the row with these `cells`, by column name. Deleted columns are absent."""

    @abstractmethod
    def format_row(self, row: Row) -> list[str]:
        """Return the escaped cells of `row`, in the order of `column_names`."""

    def is_same_column(self, name: str, other_name: str) -> bool:
        """Return whether `locate_columns` would confuse two column names."""
        return name == other_name

    @abstractmethod
    def merge_rows(self, table: EditableTable[Row], new_rows: Mapping[str, Row]) -> dict[str, Row]:
        """Merge `new_rows` into `table`, and return the resulting rows. Both are by path cell."""


class EditableTable[Row]:
    """A CSV in memory. Saving preserves the user's rows, columns, column order and preamble.

    `records` has every cell of each row, and `column_indices` locates the schema's columns in them.
    """

    def __init__(
        self, schema: TableSchema[Row], table: ParsedTable, column_indices: dict[str, int]
    ) -> None:
        self.schema, self.column_indices = schema, column_indices
        self.preamble, self.header, self.records = table
        # The encoded blocks that are current, by index, and the block index of each record by ID.
        self._blocks: dict[int, bytes] = {}
        self._block_indices: dict[int, int] = {}

    @classmethod
    def from_rows(cls, schema: TableSchema[Row], rows: Iterable[Row] = ()) -> EditableTable[Row]:
        header = list(schema.column_names)
        records = [Record(0, schema.format_row(row)) for row in rows]
        column_indices = {name: index for index, name in enumerate(header)}
        return cls(schema, ParsedTable([], header, records), column_indices)

    @classmethod
    def from_file(cls, schema: TableSchema[Row], path: Path) -> EditableTable[Row]:
        if not (table := find_table(read_text(path), path, schema.find_header)):
            raise DataError(f"{path} {schema.mismatch_message}")
        return cls(schema, table, schema.locate_columns(table, path))

    def read_row(self, record: Record) -> Row:
        cells = {name: record.get_cell(index) for name, index in self.column_indices.items()}
        return self.schema.parse_row(cells)

    def read_rows(self) -> list[Row]:
        return [self.read_row(record) for record in self.records]

    def has_user_cells(self, record: Record) -> bool:
        """Return whether `record` has text outside the schema's columns."""
        schema_indices = self.column_indices.values()
        return any(cell.strip() for i, cell in enumerate(record.cells) if i not in schema_indices)

    def update_cells(self, record: Record, cells: Mapping[str, str]) -> None:
        """Set `cells` of `record` by column name. Columns that the table lacks are skipped."""
        width = len(self.header) or len(self.column_indices)
        record.cells.extend([""] * (width - len(record.cells)))
        for name, cell in cells.items():
            if name in self.column_indices:
                record.cells[self.column_indices[name]] = cell
        self._invalidate_block(record)

    def append_record(self, cells: Mapping[str, str]) -> Record:
        self.records.append(record := Record(0, []))
        self._block_indices[id(record)] = (len(self.records) - 1) // _BLOCK_SIZE
        self.update_cells(record, cells)
        return record

    def remove_record(self, record: Record) -> None:
        record.cells.clear()
        self._invalidate_block(record)

    def cache_blocks(self) -> None:
        """Encode every record now, so that each `save_table` encodes only the updated blocks."""
        self._block_indices = {id(r): i // _BLOCK_SIZE for i, r in enumerate(self.records)}
        self._blocks = dict(enumerate(self._encode_blocks()))

    def update_rows(self, updates: Iterable[tuple[Record | None, Row | None]]) -> None:
        """Replace `records` by one record per (record, row) pair, and add any missing columns.

        The row is written over the record's schema columns. A record of `None` is a new one, and
        a row of `None` leaves its record unchanged.
        """
        self._add_missing_columns()
        records, self._blocks, self._block_indices = [], {}, {}
        for record, row in updates:
            records.append(record or Record(0, []))
            cells = () if row is None else self.schema.format_row(row)
            self.update_cells(records[-1], dict(zip(self.schema.column_names, cells, strict=False)))
        self.records = records

    def save_table(self, path: Path, *, force_bom: bool = False) -> list[bytes]:
        """Write the table atomically, with commas, and return the file's content in blocks.

        Text that is not ASCII gets the byte-order mark that Excel needs.
        """
        # Excel's "sep=" line would name the wrong delimiter.
        preamble = [cells for _, cells in self.preamble if cells[0][:4].lower() != "sep="]
        blocks = [_encode_rows([*preamble, self.header]), *self._encode_blocks()]
        if force_bom or not all(map(bytes.isascii, blocks)):
            blocks.insert(0, codecs.BOM_UTF8)
        with open_atomic(path) as file:
            file.writelines(blocks)
        return blocks

    def _invalidate_block(self, record: Record) -> None:
        self._blocks.pop(self._block_indices.get(id(record), -1), None)

    def _encode_blocks(self) -> Iterator[bytes]:
        for index, start in enumerate(range(0, len(self.records), _BLOCK_SIZE)):
            block = self._blocks.get(index) or _encode_rows(
                cells for _, cells in self.records[start : start + _BLOCK_SIZE]
            )
            if id(self.records[start]) in self._block_indices:
                self._blocks[index] = block
            yield block

    def _add_missing_columns(self) -> None:
        # A user's cell may be to the right of the header's last one.
        width = max((len(record.cells) for record in self.records), default=0)
        self.header += [""] * (width - len(self.header))
        for name in self.schema.column_names:
            if name not in self.column_indices:
                self.header = [
                    f"my {other}" if self.schema.is_same_column(name, other) else other
                    for other in self.header
                ]
                self.column_indices[name] = len(self.header)
                self.header.append(name)


def _encode_rows(rows: Iterable[list[str]]) -> bytes:
    """A row without cells is omitted."""
    csv.writer(text := io.StringIO()).writerows(filter(None, rows))
    return text.getvalue().encode("utf-8", "replace")
