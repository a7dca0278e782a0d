"""Parser of concept names: a table with the columns `concept,name`, or lines such as `3 sky`."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from veduta.runtime.errors import DataError
from veduta.tables.class_names import MISSING_LABELS, normalise_class_name
from veduta.tables.escaping import unescape_text
from veduta.tables.parsing import (
    DELIMITERS,
    Record,
    find_column,
    normalise_column_name,
    read_records,
    read_text,
)

_NUMBER_COLUMN_NAMES = ("concept", "conceptnumber", "conceptid", "number", "no", "id")
_NAME_COLUMN_NAMES = ("name", "conceptname", "label")
_NUMBER = r"'?(?:concept[\s_]*)?#?(\d{1,6})(?:[.,]0+)?"
_NUMBER_CELL = re.compile(_NUMBER, re.IGNORECASE)
_TEXT_LINE = re.compile(rf"{_NUMBER}(?:\s*(?:->|[:=)–—-]|\.(?!\d))\s*|\s+)(\D.*)?", re.IGNORECASE)
_SECOND_NUMBER = re.compile(r"(^|[,;&]|\band\b)\s*\d+([\s:=]|$)")

# The location (file and line), the concept's number, and the cell with its name.
type _Entry = tuple[str, int, str]


def read_concept_names(path: Path, concept_count: int | None = None) -> dict[int, str]:
    """Return the names at `path` by concept number, 1 to `concept_count`, without blank ones."""
    names: dict[int, str] = {}
    spellings: dict[str, str] = {}
    text = unicodedata.normalize("NFC", read_text(path))
    for location, number, cell in _parse_entries(text, path):
        name = " ".join(unescape_text(cell.strip()).split())
        if "\n" in cell.strip():
            raise DataError(f"{location}: a name spans lines; check the quotes")
        if name.lower() in MISSING_LABELS:
            continue
        if concept_count is not None and not 1 <= number <= concept_count:
            raise DataError(f"{location}: there is no concept {number}; use 1 to {concept_count}")
        if names.setdefault(number, name) != name:
            raise DataError(
                f"{location}: concept {number} is already {names[number]!r}; keep one name"
            )
        if (spelling := spellings.setdefault(normalise_class_name(name), name)) != name:
            raise DataError(f"{location}: {name!r} is also written {spelling!r}; spell it one way")
    if not names:
        raise DataError(f"{path} names no concept: write lines such as 3,sky")
    return names


def _parse_entries(text: str, path: Path) -> Iterator[_Entry]:
    for delimiter in DELIMITERS:
        records = read_records(text, delimiter, path)
        for _, header in records:
            if columns := _locate_columns(header, path):
                for record in records:
                    if record.cells != header and (
                        entry := _parse_record(record, columns, len(header), path)
                    ):
                        yield entry
                return
    for line_number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line.strip(DELIMITERS) or re.match(r"#(?!\d)", line):
            continue
        if entry := _parse_record(Record(line_number, _split_line(line, path)), (0, 1), 2, path):
            location, _, name = entry
            if _SECOND_NUMBER.search(name):
                raise DataError(f"{location}: several concepts; give each its own line")
            yield entry


def _locate_columns(header: list[str], path: Path) -> tuple[int, int] | None:
    """Return the indices of the number and name columns, if `header` has both."""
    header = list(map(normalise_column_name, header))
    number_column, name_column = (
        next((name for name in accepted_names if name in header), None)
        for accepted_names in (_NUMBER_COLUMN_NAMES, _NAME_COLUMN_NAMES)
    )
    if number_column is None or name_column is None:
        return None
    for column_name in (number_column, name_column):
        find_column(column_name, header, path)  # raises for a duplicate
    return header.index(number_column), header.index(name_column)


def _split_line(line: str, path: Path) -> list[str]:
    """Return the cells of a line in a file without a header."""
    for delimiter in DELIMITERS:
        for _, cells in read_records(line, delimiter, path):
            if _NUMBER_CELL.fullmatch(cells[0].strip()):
                return cells
    match = _TEXT_LINE.fullmatch(line)
    return [match[1], (match[2] or "").strip('"')] if match else [line]


def _parse_record(
    record: Record, columns: tuple[int, int], column_count: int, path: Path
) -> _Entry | None:
    location = f"{path}, line {record.line_number}"
    if any(map(str.strip, record.cells[column_count:])):
        raise DataError(
            f"{location}: {len(record.cells)} cells for {column_count} columns; "
            "put quotes around a name that holds the separator"
        )
    number, name = map(record.get_cell, columns)
    if match := _NUMBER_CELL.fullmatch(number.strip()):
        return location, int(match[1]), name
    if not (number + name).strip():
        return None
    raise DataError(
        f"{location}: {number[:60]!r} is not a concept's number; write lines such as 3,sky"
    )
