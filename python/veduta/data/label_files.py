"""Labels from a file: a table, veduta's predictions, or lines of `file label` or `class/file`."""

import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from veduta.data import label_tables
from veduta.data.label_tables import ColumnMapping, ColumnOverrides
from veduta.data.path_resolver import PathResolver, includes_directory, split_name
from veduta.files.digests import digest_files
from veduta.files.discovery import has_photo_suffix, is_archive
from veduta.files.exclusion import is_excluded_under
from veduta.files.signatures import PHOTO_SUFFIXES
from veduta.files.tracking import TrackedFile, compare_files
from veduta.runtime.errors import DataError
from veduta.tables import class_names, parsing, predictions
from veduta.tables.class_names import MISSING_LABELS, LabelRecord, build_multi_label_error
from veduta.tables.escaping import unescape_text
from veduta.tables.parsing import ParsedTable, Record, normalise_column_name

_SUFFIX_PATTERN = "|".join(map(re.escape, sorted(PHOTO_SUFFIXES)))
_FILE_AND_LABEL = re.compile(rf'(.+?(?:{_SUFFIX_PATTERN})"?)\s+(.+)', re.IGNORECASE)
# A JSON or Python list, optionally inside Label Studio's {"choices": ...}.
_LIST_LITERAL = re.compile(r"""(?:\{\s*["']\w+["']\s*:\s*)?\[\s*((?:["'\d].*)?)\]\s*\}?""")
_LIST_ITEM = re.compile(r""""([^"]*)"|'([^']*)'|([\d.]+)""")
_DIGEST = re.compile(r"sha256:[0-9a-f]{16}")


class _Row(NamedTuple):
    """A photo in a label file. `name` is its path as written. `class/file` has no `label`."""

    line_number: int
    name: str
    label: str | None
    group: str = ""
    is_uncertain: bool = False
    is_pseudo_labelled: bool = False
    digest: str = ""


def read_label_file(source: Path, root: Path, overrides: ColumnOverrides) -> list[LabelRecord]:
    """Return the photos in `source` that have a usable label. Warnings count the other rows."""
    resolver = PathResolver(root)
    rows, model_classes = _parse_rows(source, resolver, overrides)
    rows = _filter_usable_rows(rows, model_classes, source)
    origins = [f"{source}, line {row.line_number}" for row in rows]
    paths = resolver.resolve_names([row.name for row in rows], origins)
    paths_by_index = {
        index: path
        for index, path in _verify_digests(rows, paths, source).items()
        if not is_excluded_under(path, root)
    }
    if not paths_by_index:
        raise DataError(f"every photo in {source} is excluded: check --exclude")
    records = [
        _infer_label_from_path(row.name, path, root, origin)
        if row.label is None
        else LabelRecord(path, row.label, row.group, row.is_pseudo_labelled, origin)
        for index, (row, origin) in enumerate(zip(rows, origins, strict=True))
        if (path := paths_by_index.get(index))
    ]
    first_origins: dict[str, str] = {}
    for record in records:
        first_origins.setdefault(unicodedata.normalize("NFC", record.label), record.origin)
    if splits := class_names.find_split_names(first_origins.keys() - model_classes):
        raise DataError(
            f"{source} gives splits ({', '.join(splits)}) as classes: "
            "list one split, with each photo's class"
        )
    class_names.validate_spellings(first_origins, [model_classes])
    if rows[0].label is None:
        class_names.warn_about_nested_classes(records, source)
    else:
        class_names.validate_single_labels(first_origins, model_classes)
    return records


def _verify_digests(rows: list[_Row], paths: list[Path], source: Path) -> dict[int, Path]:
    """Return the photo of each row, by index, omitting rows whose digest is of a replaced photo.

    If photos have exchanged names, each row follows its digest.
    """
    indices = [index for index, row in enumerate(rows) if _DIGEST.fullmatch(row.digest)]
    files = list(dict.fromkeys(paths[index] for index in indices))
    digests = digest_files(files)
    changes = compare_files(
        [TrackedFile(paths[index], rows[index].digest) for index in indices],
        list(map(TrackedFile, files, digests, strict=True)),
    )
    paths_by_index = dict(enumerate(paths))
    paths_by_index.update((indices[row], files[file]) for row, file in changes.moved.items())
    # A file without a digest is reported as unreadable when it is decoded.
    replaced = [indices[row] for row, file in changes.modified.items() if digests[file]]
    for index in replaced:
        del paths_by_index[index]
    if replaced:
        description = (
            f"rows whose photos have changed or been replaced since their digests were recorded "
            f"({len(replaced):,}, such as {paths[replaced[0]]} on line "
            f"{rows[replaced[0]].line_number}): update the file with 'veduta predict --resume', "
            "or clear the digest of each row whose label still applies"
        )
        if not paths_by_index:
            raise DataError(f"{source} has only {description}")
        warnings.warn(f"{source}: left out {description}", stacklevel=3)
    return paths_by_index


def _parse_rows(
    source: Path, resolver: PathResolver, overrides: ColumnOverrides
) -> tuple[list[_Row], set[str]]:
    """Return the rows of `source`, and the model's classes if it is a file of predictions."""
    text = _read_text(source)
    if table := parsing.find_table(text, source, predictions.find_prediction_header):
        if not _has_user_label_column(table, source, overrides):
            return _parse_predictions(table, source, overrides)
        columns = label_tables.map_columns(table, source, overrides, resolver.is_resolvable)
        return list(_parse_table(table, columns._replace(unsure=None), source)), set()
    # The file names in a list may contain commas.
    if not any(map(resolver.resolve_literal, text.split("\n", 2)[:2])):
        table = label_tables.find_label_table(text, source, overrides, resolver.is_resolvable)
    if not table:
        return list(_parse_list(text, source, resolver)), set()
    if not table.records:
        return [], set()
    columns = label_tables.map_columns(table, source, overrides, resolver.is_resolvable)
    return list(_parse_table(table, columns, source)), set()


def _read_text(source: Path) -> str:
    if is_archive(source.name):
        raise DataError(f"{source} is an archive: unpack it, and give what it contains")
    if has_photo_suffix(source.name):
        raise DataError(
            f"{source} is a photo: give a directory of class directories, or a CSV of labels"
        )
    text = parsing.read_text(source, ", or give a directory of class directories")
    if re.match(r'\s*(\[\s*)?\{\s*"|\s*<[?a-z]', text):
        raise DataError(f"{source} is JSON or XML: export the labels as CSV")
    return text


def _has_user_label_column(table: ParsedTable, source: Path, overrides: ColumnOverrides) -> bool:
    """Return whether `overrides.label` names a column that a user added to the predictions."""
    column_name = normalise_column_name(overrides.label or "label")
    standard_names = set(map(normalise_column_name, predictions.PredictionRow._fields))
    if column_name in set(map(normalise_column_name, table.header)) - standard_names:
        return True
    if column_name != "label":  # the option may be meant for another source
        warnings.warn(f"{source} holds predictions, so its labels are those in label", stacklevel=2)
    return False


def _parse_predictions(
    table: ParsedTable, source: Path, overrides: ColumnOverrides
) -> tuple[list[_Row], set[str]]:
    """Return the rows, and the model's classes, which are exempt from checks of their names."""
    column_indices = predictions.locate_prediction_columns(table, source)
    header = list(map(normalise_column_name, table.header))
    group_name = normalise_column_name(overrides.group or "group")
    group_column = parsing.find_column(group_name, header, source)
    rows, model_classes = [], set()
    for record in table.records:
        row = predictions.PredictionRow.from_record(record, column_indices)
        model_classes |= {row.guess, row.runner_up}
        group = record.get_cell(group_column).strip()
        flags = row.is_uncertain(), not row.is_user_labelled()
        rows.append(_Row(record.line_number, row.path, row.label, group, *flags, row.digest))
    return rows, {unicodedata.normalize("NFC", name) for name in model_classes if name}


def _parse_table(table: ParsedTable, columns: ColumnMapping, source: Path) -> Iterator[_Row]:
    column_count = len(table.header) or 2
    for record in table.records:
        origin = f"{source}, line {record.line_number}"
        if any(map(str.strip, record.cells[column_count:])):
            raise DataError(
                f"{origin}: {len(record.cells)} cells for {column_count} columns; "
                "give a photo one label, and put quotes around a name that contains the separator"
            )
        labels = sorted(_parse_labels(record, columns, table.header))
        if len(labels) > 1:
            raise build_multi_label_error(origin, ", ".join(labels))
        name, directory = record.get_cell(columns.path), record.get_cell(columns.directory).strip()
        if directory and not includes_directory(name, directory):
            name = f"{directory}/{name.strip()}"
        group = record.get_cell(columns.group).strip()
        is_uncertain = not predictions.is_marked_certain(record.get_cell(columns.unsure))
        digest = record.get_cell(columns.digest).strip().lower()
        yield _Row(record.line_number, name, "".join(labels), group, is_uncertain, digest=digest)


def _parse_labels(record: Record, columns: ColumnMapping, header: list[str]) -> set[str]:
    labels = set()
    for column in columns.labels:
        cell = record.get_cell(column).strip()
        if columns.is_one_hot:
            labels.add(header[column].strip() if label_tables.is_true_cell(cell) else "")
        elif match := _LIST_LITERAL.fullmatch(cell):
            labels.update(_decode_escapes("".join(item)) for item in _LIST_ITEM.findall(match[1]))
        else:
            labels.add(unescape_text(cell))
    if columns.is_one_hot:
        return labels - {""}
    return {label for label in labels if label.lower() not in MISSING_LABELS}


def _decode_escapes(text: str) -> str:
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text).strip()


def _parse_list(text: str, source: Path, resolver: PathResolver) -> Iterator[_Row]:
    lines = [(line_number, line.strip()) for line_number, line in enumerate(text.split("\n"), 1)]
    lines = [(line_number, line) for line_number, line in lines if line and line[0] != "#"]
    if not lines:
        raise DataError(f"{source} is empty: list the photos in it")
    _, first_line = lines[0]
    if any(map(label_tables.is_path_column_name, (first_line, first_line.split()[0]))):
        del lines[0]
    # If no line has a photo suffix, one line that resolves decides the format of all.
    has_suffixes = any(re.search(_SUFFIX_PATTERN, line, re.IGNORECASE) for _, line in lines)
    bare_lines = [] if has_suffixes else [line for _, line in lines]
    has_bare_paths = any(map(resolver.is_resolvable, bare_lines))
    has_bare_names = any(resolver.is_resolvable(line.split()[0]) for line in bare_lines)
    for line_number, line in lines:
        if has_bare_paths or has_photo_suffix(line.strip('"')):
            yield _Row(line_number, line, None)
            continue
        match = re.fullmatch(r"(\S+)\s*(.*)" if has_bare_names else _FILE_AND_LABEL, line)
        if not match:
            raise DataError(
                f"{source}, line {line_number}: {line[:60]!r} is neither a header with the columns "
                "path and label, nor a photo written as class/file.jpg or file.jpg label"
            )
        name, label = match.groups()
        if re.fullmatch(r"[-\d.]+(\s+[-\d.]+)+", label):
            raise build_multi_label_error(f"{source}, line {line_number}", label)
        yield _Row(line_number, name, label.strip('"'))


def _filter_usable_rows(rows: list[_Row], model_classes: set[str], source: Path) -> list[_Row]:
    usable_rows, skipped_lines = [], defaultdict(list)
    has_labels = any(row.label is not None for row in rows)
    for row in rows:
        label, line_number = row.label or "", row.line_number
        may_be_placeholder = has_labels and label not in model_classes
        if "\n" in label:
            raise DataError(f"{source}, line {line_number}: a label spans lines; check the quotes")
        if may_be_placeholder and label.lower() in MISSING_LABELS:
            skipped_lines["with no label"].append(line_number)
        elif not row.name.strip():
            raise DataError(f"{source}, line {line_number}: label {label!r} has no path; add one")
        elif row.is_uncertain or (may_be_placeholder and label.lower() == "unsure"):
            skipped_lines["marked unsure (clear that cell to use a row)"].append(line_number)
        else:
            usable_rows.append(row)
    for reason, line_numbers in sorted(skipped_lines.items(), reverse=True):
        count = "1 row" if len(line_numbers) == 1 else f"{len(line_numbers)} rows"
        message = f"{source}: left out {count} {reason}, from line {line_numbers[0]}"
        warnings.warn(message, stacklevel=2)
    if not usable_rows:
        raise DataError(f"{source} has no row with a usable label: fill in the label column")
    return usable_rows


def _infer_label_from_path(name: str, path: Path, root: Path, origin: str) -> LabelRecord:
    """Return the record of a `class/[group/]…/file` line, `name`, that resolved to `path`."""
    absolute_path, root = path.absolute(), root.absolute()
    parts = absolute_path.relative_to(root).parts if absolute_path.is_relative_to(root) else ()
    if os.pardir in parts or len(parts := parts[-len(split_name(name)) :]) < 2:
        raise DataError(
            f"{origin}: {name!r} does not start with its class; "
            "write class/file.jpg, and give the directory of the classes with --root"
        )
    label, *subdirectories, _ = parts
    return LabelRecord(path, label, subdirectories[0] if subdirectories else "", False, origin)
