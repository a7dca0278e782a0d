"""Detection of a label table's header, and of its path, directory, label and group columns."""

import re
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from veduta.files.discovery import has_photo_suffix
from veduta.runtime.errors import DataError
from veduta.tables.class_names import parse_spreadsheet_value
from veduta.tables.parsing import (
    SAMPLE_RECORD_COUNT,
    ParsedTable,
    Record,
    find_column,
    find_table,
    normalise_column_name,
)

type _CellPredicate = Callable[[str], bool]

# Normalised column names, in order of preference.
_PATH_NAMES = (
    "path", "filepath", "imagepath", "file", "filename", "image", "photo", "imagename", "imagefile",
    "img", "imgpath", "fname", "picture", "url", "imageurl",
)  # fmt: skip
_ID_NAMES = ("imageid", "photoid", "fileid", "name", "id")
_DIRECTORY_NAMES = ("relativepath", "folder", "subfolder", "directory", "dir", "folderpath", "path")
_LABEL_NAMES = ("label", "class", "category", "classname", "labelname", "categoryname", "labels")
# If a table has two of these, the user must choose.
_FALLBACK_LABEL_NAMES = (
    "annotation", "categories", "choice", "classes", "classification", "habitat", "scene",
    "species", "subject", "tag", "tags", "target", "type", "labelid", "classid", "categoryid",
)  # fmt: skip
_NON_LABEL_NAMES = ("", "unnamed0", "index", "group", "unsure", "digest", "split", *_ID_NAMES)
_NUMBERED_LABEL_NAME = re.compile(r"(label|class|category|tag)\d+")
_TRUE_VALUES = (1, "true", "yes", "y", "x")
_BOOLEAN_VALUES = (*_TRUE_VALUES, 0, -1, "", "false", "no", "n")


class ColumnOverrides(NamedTuple):
    """The column names that the user gave."""

    path: str | None = None
    label: str | None = None
    directory: str | None = None
    group: str | None = None


class ColumnMapping(NamedTuple):
    """Column indices. If `is_one_hot`, each of `labels` is a class, named by its header cell."""

    path: int
    labels: list[int]
    is_one_hot: bool = False
    directory: int | None = None
    group: int | None = None
    unsure: int | None = None
    digest: int | None = None


def is_path_column_name(cell: str) -> bool:
    return normalise_column_name(cell) in (*_PATH_NAMES, *_ID_NAMES)


def is_label_column_name(cell: str) -> bool:
    return normalise_column_name(cell) in (*_LABEL_NAMES, *_FALLBACK_LABEL_NAMES)


def is_true_cell(cell: str) -> bool:
    """Return whether a `cell` of a one-hot column marks its photo as that column's class."""
    return parse_spreadsheet_value(cell.lower()) in _TRUE_VALUES


def find_label_table(
    text: str, source: Path, overrides: ColumnOverrides, is_photo: _CellPredicate
) -> ParsedTable | None:
    """Return the table in `text`, recognised by its column names or else by a column of photos."""
    path_names, label_names = {*_PATH_NAMES, *_ID_NAMES}, {*_LABEL_NAMES, *_FALLBACK_LABEL_NAMES}
    if overrides.path:
        path_names = {normalise_column_name(overrides.path)}
    if overrides.label:
        label_names = {normalise_column_name(overrides.label)}
    for find_header in (
        partial(_find_header_by_names, [path_names, label_names]),
        partial(_find_header_above_photos, _has_suffix),
        partial(_find_header_by_names, [path_names]),
        partial(_find_header_above_photos, lambda cell: not _has_suffix(cell) and is_photo(cell)),
    ):
        if table := find_table(text, source, find_header):
            return table
    return None


def map_columns(
    table: ParsedTable, source: Path, overrides: ColumnOverrides, is_photo: _CellPredicate
) -> ColumnMapping:
    """Return the role of each column of `table`, or raise `DataError` if one is ambiguous."""
    header = list(map(normalise_column_name, table.header))
    options = "--path-column", "--label-column", "--folder-column", "--group-column"
    overridden_columns = [
        None if name is None else _find_overridden_column(name, option, table, source)
        for name, option in zip(overrides, options, strict=True)
    ]
    if not header:
        return _map_headerless_columns(table, source)
    path, label, directory, group = overridden_columns

    def find_named_columns(names: Iterable[str]) -> list[int]:
        columns = (find_column(name, header, source) for name in names)
        return [column for column in columns if column is not None]

    def find_unused_column(names: Iterable[str]) -> int | None:
        used_columns = path, *overridden_columns
        return next((c for c in find_named_columns(names) if c not in used_columns), None)

    all_columns = range(len(header))
    path_columns, id_columns = find_named_columns(_PATH_NAMES), find_named_columns(_ID_NAMES)
    for predicate, columns in (
        (_has_suffix, path_columns),
        (is_photo, path_columns),
        (_has_suffix, all_columns),
        (is_photo, [*id_columns, *all_columns]),
        (lambda cell: True, path_columns + id_columns),
    ):
        if path is None:
            path = _find_matching_column(table, predicate, columns)
    if path is None:
        raise _build_ambiguity_error(table, source, "file names", "--path-column")
    if directory is None:
        directory = find_unused_column(_DIRECTORY_NAMES)
        if directory is not None and _has_matching_cell(table, _has_suffix, directory):
            directory = None
    group = find_unused_column(["group"]) if group is None else group
    unsure, digest = find_unused_column(["unsure"]), find_unused_column(["digest"])
    mapping = ColumnMapping(path, [], False, directory, group, unsure, digest)
    if label is not None:
        return mapping._replace(labels=[label])
    return _add_label_columns(mapping, find_unused_column(_LABEL_NAMES), table, source)


def _find_header_by_names(name_sets: list[set[str]], records: list[Record]) -> int | None:
    """Return the index of the first record above any photo with a name from each of `name_sets`."""
    for index, (_, cells) in enumerate(records):
        if any(map(_has_suffix, cells)):
            break
        names = set(map(normalise_column_name, cells))
        if _count_filled_cells(cells) > 1 and all(names & name_set for name_set in name_sets):
            return index
    return None


def _find_header_above_photos(is_photo: _CellPredicate, records: list[Record]) -> int | None:
    """Return the index of the record above the first photo, or -1 if that is not a header."""
    for index, (_, cells) in enumerate(records):
        if cells[0].startswith("#") or not any(map(is_photo, cells)):
            continue
        if len(cells) < 2:
            break
        header = records[index - 1].cells if index else []
        is_header = _count_filled_cells(header) > 1 and not header[0].startswith("# ")
        return index - 1 if is_header else -1
    return None


def _find_overridden_column(name: str, option: str, table: ParsedTable, source: Path) -> int:
    header = list(map(normalise_column_name, table.header))
    if (column := find_column(normalise_column_name(name), header, source)) is None:
        detail = f"its columns are {', '.join(table.header)}" if header else "it has no header"
        raise DataError(f"{source} has no column {name!r} for {option}: {detail}")
    return column


def _map_headerless_columns(table: ParsedTable, source: Path) -> ColumnMapping:
    for line_number, cells in table.records:
        if any(map(str.strip, cells[2:])):
            raise DataError(
                f"{source}, line {line_number}: more than a photo and one label; "
                "add a header with the columns path and label"
            )
    path = _find_matching_column(table, _has_suffix, range(2)) or 0
    return ColumnMapping(path, [1 - path])


def _add_label_columns(
    mapping: ColumnMapping, named_column: int | None, table: ParsedTable, source: Path
) -> ColumnMapping:
    """Find the labels among the unused columns. `named_column` has one of `_LABEL_NAMES`."""
    header = list(map(normalise_column_name, table.header))
    used_columns = mapping.path, mapping.directory, mapping.group
    candidates = [
        column
        for column, name in enumerate(header)
        if column not in used_columns and name not in _NON_LABEL_NAMES
    ]
    numbered_columns = [c for c in candidates if _NUMBERED_LABEL_NAME.fullmatch(header[c])]
    if named_column is not None:
        stem = header[named_column]
        extra_columns = [c for c in numbered_columns if header[c].rstrip("0123456789") == stem]
        return mapping._replace(labels=[named_column, *extra_columns])
    first_non_boolean = {
        column: next((row for row in table.records if not _is_boolean(row.get_cell(column))), None)
        for column in candidates
    }
    boolean_columns = [column for column in candidates if first_non_boolean[column] is None]
    fallback_columns = [
        c for c in candidates if header[c] in _FALLBACK_LABEL_NAMES and c not in boolean_columns
    ]
    if len(fallback_columns) == 1:
        return mapping._replace(labels=fallback_columns)
    # Beside other columns, booleans may be flags such as "blurred", unless every row has one set.
    is_exhaustive = all(
        any(is_true_cell(row.get_cell(column)) for column in boolean_columns)
        for row in table.records
    )
    if len(boolean_columns) > 1 and (boolean_columns == candidates or is_exhaustive):
        return mapping._replace(labels=boolean_columns, is_one_hot=True)
    if len(candidates) == 1 and header[candidates[0]] not in _FALLBACK_LABEL_NAMES:
        name = table.header[candidates[0]]
        warnings.warn(f"{source}: taking the column {name!r} for the labels", stacklevel=2)
    if numbered_columns or len(candidates) == 1:
        return mapping._replace(labels=numbered_columns or candidates)
    for column, record in first_non_boolean.items():
        cells = filter(None, (row.get_cell(column) for row in table.records))
        if record and 2 * sum(map(_is_boolean, cells)) > len(table.records):
            raise DataError(
                f"{source}, line {record.line_number}: {record.get_cell(column)!r} under "
                f"{table.header[column]} is neither 0 nor 1; correct it, or give --label-column"
            )
    raise _build_ambiguity_error(table, source, "labels", "--label-column")


def _find_matching_column(
    table: ParsedTable, predicate: _CellPredicate, columns: Iterable[int]
) -> int | None:
    return next(
        (column for column in columns if _has_matching_cell(table, predicate, column)), None
    )


def _has_matching_cell(table: ParsedTable, predicate: _CellPredicate, column: int) -> bool:
    return any(predicate(row.get_cell(column)) for row in table.records[:SAMPLE_RECORD_COUNT])


def _build_ambiguity_error(table: ParsedTable, source: Path, role: str, option: str) -> DataError:
    return DataError(
        f"{source}: cannot tell which column holds the {role} ({', '.join(table.header)}); "
        f"name it with {option}"
    )


def _is_boolean(cell: str) -> bool:
    return parse_spreadsheet_value(cell.lower()) in _BOOLEAN_VALUES


def _has_suffix(cell: str) -> bool:
    return has_photo_suffix(cell.strip().partition("?")[0])


def _count_filled_cells(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
