"""CSV parsing for files that spreadsheets saved: any delimiter, and rows above the header."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from veduta.runtime.errors import DataError

DELIMITERS = ",;\t|"
# The number of leading records that are searched for a header, or sampled to identify a column.
SAMPLE_RECORD_COUNT = 30
# Appended to the text as a last record, which an unclosed quote would absorb.
_SENTINEL = "end of the table"


class Record(NamedTuple):
    """A non-blank CSV row, and the line on which it starts."""

    line_number: int
    cells: list[str]

    def get_cell(self, column: int | None) -> str:
        """Return the cell at index `column`, or "" if that is `None` or out of range."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""


class ParsedTable(NamedTuple):
    """The records above the header, the header's cells, and the records below it."""

    preamble: list[Record]
    header: list[str]
    records: list[Record]


def read_text(path: Path, extra_hint: str = "") -> str:
    """Return the text at `path`. If it is not UTF-8, raise a `DataError` ending in `extra_hint`."""
    return decode_text(path.read_bytes(), path, extra_hint)


def decode_text(content: bytes, path: Path, extra_hint: str = "") -> str:
    """Like `read_text`, for the `content` of `path`."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read().rstrip("\0\x1a")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError as error:
        raise DataError(f'{path} is not UTF-8 text: save it as "CSV UTF-8"{extra_hint}') from error
    return text


def find_table(
    text: str, path: Path, find_header: Callable[[list[Record]], int | None]
) -> ParsedTable | None:
    """Parse `text`, the content of `path`, with the first delimiter that `find_header` accepts.

    `find_header` receives the leading records. It returns the header's index, -1 for a table
    without a header, or `None` to reject the delimiter.
    """
    for delimiter in DELIMITERS:
        sample = list(islice(read_records(text, delimiter, path), SAMPLE_RECORD_COUNT))
        if (header_index := find_header(sample)) is None:
            continue
        *records, last_record = read_records(f"{text}\n{_SENTINEL}", delimiter, path)
        if last_record.cells != [_SENTINEL]:
            raise DataError(
                f"{path}, line {last_record.line_number}: a cell never ends; check the quotes"
            )
        if header_index < 0:
            uncommented = [record for record in records if not record.cells[0].startswith("# ")]
            return ParsedTable([], [], uncommented)
        header = records[header_index].cells
        # Concatenated files repeat the header.
        header_key = _normalise_cells(header)
        body = [
            record
            for record in records[header_index + 1 :]
            if _normalise_cells(record.cells[:1]) != header_key[:1]
            or _normalise_cells(record.cells) != header_key
        ]
        return ParsedTable(records[:header_index], header, body)
    return None


def read_records(text: str, delimiter: str, path: Path) -> Iterator[Record]:
    """Yield the non-blank rows of `text`. Error messages name `path`."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line_number}: {error}; check the quotes") from error


def normalise_column_name(name: str) -> str:
    """Return `name` in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


def find_column(name: str, header: list[str], path: Path) -> int | None:
    """Return the index of `name` in `header`, or `None`. A duplicate raises `DataError`."""
    if header.count(name) > 1:
        raise DataError(f"{path} has two columns called {name}: rename one")
    return header.index(name) if name in header else None


def _normalise_cells(cells: list[str]) -> list[str]:
    return [cell.strip(" \ufeff").lower() for cell in cells]
