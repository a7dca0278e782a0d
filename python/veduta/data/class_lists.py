"""Parsing of class lists: an argument, a text file, a table, JSON, or a labelling tool's file."""

import csv
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from veduta.runtime.errors import DataError
from veduta.tables.parsing import (
    DELIMITERS,
    ParsedTable,
    Record,
    find_table,
    normalise_column_name,
    read_text,
)

# The first line of a labelme class list. It is not a class, and has no mask value.
IGNORE_LABEL = "__ignore__"

_NAME_COLUMNS = (
    "class", "classes", "label", "name", "classname", "classnames", "classlabel", "labelname",
    "labels", "names", "category", "categories", "categoryname",
)  # fmt: skip
_DESCRIPTION_COLUMNS = ("description", "prompt", "caption", "text")
_VALUE_COLUMNS = (
    "value", "pixelvalue", "id", "index", "classid", "classindex", "labelid", "categoryid",
)  # fmt: skip
_COLOUR_COLUMNS = ("colour", "color", "hex", "rgb")
_CHANNEL_COLUMNS = (("r", "red"), ("g", "green"), ("b", "blue"))
_KNOWN_COLUMNS = frozenset(
    _NAME_COLUMNS + _DESCRIPTION_COLUMNS + _VALUE_COLUMNS + _COLOUR_COLUMNS
).union(*_CHANNEL_COLUMNS)
_DESCRIPTION_SEPARATOR = re.compile(r"\s*[=\t]\s*|:\s+")
# CVAT's labelmap.txt has `name:r,g,b:parts:actions`, and CamVid's list has `r g b name`.
_COLOUR_LINES = (
    re.compile(r"(?P<name>[^=\t]+?):(?P<colour>\d+, ?\d+, ?\d+|(?=:.*:))(:[^:]*){0,2}"),
    re.compile(r"(?P<colour>\d+ \d+ \d+)\s+(?P<name>[^=]+)"),
)
_LIST_PUNCTUATION = re.compile(r"^[-*•]\s+|\s*[,;]+$")
_JSON_START = re.compile(r"""\s*[\[{]\s*["'{]""")


class ClassEntry(NamedTuple):
    """One item of a class list. `value` and `colour` identify the class in segmentation masks."""

    name: str
    description: str = ""
    value: int | None = None
    colour: str = ""


def list_class_entries(classes: Iterable[str] | Mapping[str, str]) -> list[ClassEntry]:
    """Return the entries of a list of names, a mapping to descriptions, or a string.

    A string is a file's path, or entries of the form `name` or `name=description`. They are
    separated by commas, or by lines in a file. A description with commas needs a file, quotes
    around its entry, or semicolons between the entries.
    """
    if isinstance(classes, str):
        entries = _parse_argument(classes)
    else:
        items = classes.items() if isinstance(classes, Mapping) else ((n, "") for n in classes)
        entries = [ClassEntry(name, text or "") for name, text in items]
        if not all(isinstance(field, str) for entry in entries for field in entry[:2]):
            raise DataError("classes and their descriptions must be text")
    entries = [entry._replace(name=entry.name.strip()) for entry in entries]
    return [entry for entry in entries if entry.name != IGNORE_LABEL]


def _parse_argument(argument: str) -> list[ClassEntry]:
    if _JSON_START.match(argument):
        return _parse_json(argument, "the class list")
    path = Path(argument)
    if path.suffix.lower() in (".txt", ".csv", ".tsv", ".json") or path.is_file():
        return _read_entries(path)
    separator = next((character for character in "\n;" if character in argument.strip()), ",")
    texts = _split_entries(argument, separator)
    is_described = [bool(_DESCRIPTION_SEPARATOR.search(text)) for text in texts]
    if separator == "," and is_described != sorted(is_described) and '"' not in argument:
        raise DataError(
            "a comma after a description may be part of it: put semicolons between the classes"
        )
    return list(map(_parse_entry, texts))


def _read_entries(path: Path) -> list[ClassEntry]:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json" or _JSON_START.match(text):
        return _parse_json(text, str(path))
    if suffix in (".yaml", ".yml", ".toml", ".xml"):
        raise DataError(f"{path} is {suffix[1:].upper()}: give a text file with one class per line")
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    lines = [line for line in lines if not line.lower().startswith(("#", "sep="))]
    first_cells = re.split(f"[{DELIMITERS}]", lines[0]) if len(lines) > 1 else [""]
    has_header = _KNOWN_COLUMNS.issuperset(map(normalise_column_name, first_cells))
    may_be_table = suffix in (".csv", ".tsv") or (has_header and len(first_cells) > 1)
    if may_be_table and (table := find_table(text, path, _find_header)):
        return _parse_table(table, path)
    if has_header and normalise_column_name(lines[0]) in _NAME_COLUMNS:
        del lines[0]
    if len(lines) == 1:
        return list(map(_parse_entry, _split_entries(lines[0], ";" if ";" in lines[0] else ",")))
    if suffix != ".csv":
        return [_parse_entry(_LIST_PUNCTUATION.sub("", line)) for line in lines]
    separator = next((character for character in ";\t" if lines and character in lines[0]), ",")
    rows = [_split_entries(line, separator) for line in lines]
    return [
        _parse_entry(line if "=" in name else f"{name}={', '.join(filter(None, other_cells))}")
        for line, (name, *other_cells) in zip(lines, rows, strict=True)
    ]


def _find_header(records: list[Record]) -> int | None:
    for index, record in enumerate(records):
        # With the wrong delimiter, `class;name` is one cell that would normalise to `classname`.
        cells = [cell for cell in record.cells if set(DELIMITERS).isdisjoint(cell)]
        columns = set(map(normalise_column_name, cells))
        if not columns.isdisjoint(_NAME_COLUMNS):
            return index
        if len(cells) > 1 and not columns.isdisjoint(("description", "prompt", "id", "classid")):
            return index
    return None


def _parse_table(table: ParsedTable, path: Path) -> list[ClassEntry]:
    header = list(map(normalise_column_name, table.header))

    def find_columns(names: Iterable[str]) -> list[int]:
        return [header.index(name) for name in names if name in header]

    def get_cell(row: Record, columns: list[int]) -> str:
        return row.get_cell(columns[0]).strip() if columns else ""

    name_columns = find_columns(_NAME_COLUMNS) or find_columns(
        name for name in header if name and name not in _KNOWN_COLUMNS
    )
    value_columns = find_columns(_VALUE_COLUMNS)
    # In a table such as `label,name`, the numeric column holds the values.
    if len(name_columns) > 1 and all(
        get_cell(row, name_columns).isdecimal() for row in table.records
    ):
        value_columns.append(name_columns.pop(0))
    name_columns = name_columns or value_columns
    entries = []
    for row in table.records:
        entry = _parse_entry(get_cell(row, name_columns))
        value = get_cell(row, value_columns)
        channels = [get_cell(row, find_columns(names)) for names in _CHANNEL_COLUMNS]
        entries.append(
            ClassEntry(
                entry.name,
                get_cell(row, find_columns(_DESCRIPTION_COLUMNS)) or entry.description,
                int(float(value)) if re.fullmatch(r"-?\d{1,9}(\.0+)?", value) else None,
                get_cell(row, find_columns(_COLOUR_COLUMNS)) or " ".join(channels).strip(),
            )
        )
        if not entry.name:
            raise DataError(f"{path}, line {row.line_number}: the class has no name")
    return entries


def _parse_json(text: str, source_name: str) -> list[ClassEntry]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{source_name} is not valid JSON: {error}") from error
    match document:
        case list() if all(isinstance(name, str) for name in document):
            return list(map(ClassEntry, document))
        case dict() if all(isinstance(item, str) for item in document.values()):
            return [ClassEntry(*item) for item in document.items()]
        case dict() if all(isinstance(item, int) for item in document.values()):
            return [ClassEntry(name, value=value) for name, value in document.items()]
    raise DataError(
        f"{source_name} is JSON, but not a list of class names, nor an object that maps each name "
        "to a description, colour or value"
    )


def _split_entries(text: str, separator: str) -> list[str]:
    if separator == "\n":
        return [line for line in text.splitlines() if line.strip()]
    return next(csv.reader([text.strip()], delimiter=separator, skipinitialspace=True), [])


def _parse_entry(text: str) -> ClassEntry:
    for pattern in _COLOUR_LINES:
        if match := pattern.fullmatch(text.strip()):
            return ClassEntry(match["name"], colour=match["colour"])
    if quoted := re.fullmatch(r'\s*"([^"]*)"\s*', text):
        text = quoted[1]
    name, description, *_ = [*_DESCRIPTION_SEPARATOR.split(text, maxsplit=1), ""]
    return ClassEntry(name, description)
