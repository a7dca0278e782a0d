"""Labelled photos from class directories, tables and lists, alone or merged."""

import os
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from veduta.data import manifest, provenance
from veduta.data.label_files import read_label_file
from veduta.data.label_tables import ColumnOverrides
from veduta.files import discovery
from veduta.files.atomic import path_exists
from veduta.files.digests import find_identical_files
from veduta.files.exclusion import is_excluded
from veduta.runtime.errors import DataError
from veduta.tables import class_names
from veduta.tables.class_names import LabelRecord

_MAX_DECIMAL_CLASSES = 20
_MIN_PHOTOS_PER_CODE = 3


@dataclass(frozen=True)
class LabelledPhotos:
    """Photos with one label each, as `read_labelled` returns them.

    Parameters
    ----------
    paths : list of Path
        The photos.
    labels : list of str
        The class of each photo.
    groups : list of str or None
        The group of each photo, or None if no source has groups. Group names are shared between
        classes, so a site is never split. A photo without a group has its path as its group.
    empty_classes : tuple of str
        The class directories that contain no photo.
    guessed : list of bool or None
        Which labels are pseudo-labels (a model's predictions), or None if none is. Pseudo-labels
        may be used for training, but never for evaluation.

    Examples
    --------
    >>> data = veduta.read_labelled("labelled")
    >>> data.paths[0].parent.name, data.labels[0]
    ('level', 'level')
    >>> data.groups is None and data.guessed is None
    True
    """

    paths: list[Path]
    labels: list[str]
    groups: list[str] | None = None
    empty_classes: tuple[str, ...] = ()
    guessed: list[bool] | None = None


def read_labelled(
    source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    root: str | os.PathLike[str] | None = None,
    *,
    path_column: str | None = None,
    label_column: str | None = None,
    folder_column: str | None = None,
    group_column: str | None = None,
) -> LabelledPhotos:
    """Read labels from class directories, tables or lists. Warnings name whatever is skipped.

    A photo that is in several sources, even as a copy, counts once, and a user's label takes
    precedence over a pseudo-label.

    Parameters
    ----------
    source : path or iterable of paths
        Each is a directory of class directories, a CSV such as `path,label[,group]`, or a list of
        `class/file` or `file label` lines.
    root : path, optional
        The base directory of the paths in a label file. The default is that file's directory.
    path_column, label_column, folder_column, group_column : str, optional
        The names of the columns with the file names, the labels, each file's directory and the
        groups. By default, common column names are recognised.

    Returns
    -------
    LabelledPhotos
        The photos in the order of their sources, with labels, groups and pseudo-label flags.

    Raises
    ------
    DataError
        If a source is invalid, or users have given one photo different labels.

    Examples
    --------
    >>> data = veduta.read_labelled("labelled")
    >>> len(data.paths), sorted(set(data.labels))
    (36, ['level', 'slanted', 'upright'])
    >>> len(veduta.read_labelled(["labelled", "labelled"]).paths)
    36
    """
    overrides = ColumnOverrides(path_column, label_column, folder_column, group_column)
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not sources:
        raise DataError("there is no source of labels: give a directory or a file")
    if root is not None and not Path(root).is_dir():
        raise DataError(f"root {root} is not a directory: check the path")
    records, source_indices, empty_classes = list[LabelRecord](), list[int](), set[str]()
    for source_index, path in enumerate(map(Path, sources)):
        if not path_exists(path):
            raise DataError(f"{path} does not exist: check the path")
        if path.is_dir():
            source_records, source_empty_classes = _read_class_directories(path)
            empty_classes.update(source_empty_classes)
        else:
            root_directory = path.parent if root is None else Path(root)
            source_records = read_label_file(path, root_directory, overrides)
        for record in source_records:
            records.append(record._replace(label=unicodedata.normalize("NFC", record.label)))
            source_indices.append(source_index)
    _validate_spellings(records, source_indices)
    records = _merge_copies(*_merge_same_files(records, source_indices))
    labels = [record.label for record in records]
    is_pseudo_labelled = [record.is_pseudo_labelled for record in records]
    class_names.warn_about_spreadsheet_collisions(labels)
    return LabelledPhotos(
        [record.path for record in records],
        labels,
        _collect_groups(records),
        tuple(sorted(empty_classes - set(labels))),
        is_pseudo_labelled if any(is_pseudo_labelled) else None,
    )


def validate_discrete_labels(labels: Sequence[str], source: Path) -> None:
    """Raise `DataError` if `labels` are decimal measurements. Codes such as 1.1 and 1.2 pass if
    there are at most `_MAX_DECIMAL_CLASSES` of them, and most label several photos.
    """
    counts = {
        (label, value): count
        for label, count in Counter(labels).items()
        if isinstance(value := class_names.parse_spreadsheet_value(label), float)
    }
    decimals = [label for label, value in counts if not value.is_integer()]
    is_sparse = 2 * sum(count < _MIN_PHOTOS_PER_CODE for count in counts.values()) > len(counts)
    is_numeric = 2 * sum(counts.values()) > len(labels)
    if decimals and is_numeric and (len(counts) > _MAX_DECIMAL_CLASSES or is_sparse):
        raise DataError(
            f"{source}: the labels are decimal numbers ({len(counts):,} values, such as "
            f"{decimals[0]}), not classes: bin them into a few named ranges, or if they are class "
            "codes, prefix each with a letter"
        )


def find_split_directories(directory: Path) -> list[Path]:
    """Return the subdirectories such as train/ and test/, if `directory` contains splits."""
    entries = filter(discovery.is_directory, discovery.list_entries(directory))
    split_names = class_names.find_split_names(entry.name for entry in entries)
    return [directory / name for name in split_names if not is_excluded(directory / name)]


def _read_class_directories(source: Path) -> tuple[list[LabelRecord], list[str]]:
    """Return the records of `source/class/[group/]…/photo`, and the classes without photos."""
    if splits := find_split_directories(source):
        example = max(splits, key=lambda split: "train" in split.name.lower())
        raise DataError(
            f"{source} contains splits ({', '.join(split.name for split in splits)}), not classes: "
            f"give one of them, such as {example}"
        )
    directories, top_level_photos, archives = [], [], []
    for entry in discovery.list_entries(source):
        if is_excluded(entry):
            continue
        if discovery.is_directory(entry):
            if _is_class_directory(source / entry.name):
                directories.append(source / entry.name)
        elif discovery.is_photo(entry):
            top_level_photos.append(entry.name)
        elif discovery.is_archive(entry.name) and not (source / entry.name.split(".")[0]).is_dir():
            archives.append(entry.name)
    records = _list_class_photos(source, directories)
    if not records:
        hint = "put each class's photos in a directory of its own"
        if top_level_photos:
            raise DataError(f"{source} has photos but no class directories: {hint}")
        searched_directories = directories if directories and not archives else [source]
        raise discovery.build_no_photos_error(searched_directories, hint)
    empty_classes = sorted({path.name for path in directories} - {r.label for r in records})
    for name in empty_classes:
        archives += discovery.walk_files(source / name, lambda e: discovery.is_archive(e.name))
    _warn_about_skipped_files(source, "photos in no class directory", top_level_photos)
    _warn_about_skipped_files(source, "archives to unpack", archives)
    if empty_classes:
        warnings.warn(f"{source}: left out empty classes: {', '.join(empty_classes)}", stacklevel=2)
    class_names.warn_about_nested_classes(records, source)
    return records, empty_classes


def _is_class_directory(directory: Path) -> bool:
    """Return False, with a warning, for a `directory` of uncertain or unlabelled photos."""
    is_unsure = directory.name == manifest.UNSURE_DIRECTORY_NAME
    if is_unsure and manifest.is_manifest_missing(directory.parent):
        message = (
            f"left out {directory}, and took the rest for a model's guesses, since nothing records "
            "which were moved by hand: sort into the directory again with the same model and "
            f"--resume, or remove {directory.name} once you have checked them all"
        )
    elif is_unsure or directory.name.lower().strip("_") in class_names.UNLABELLED_NAMES:
        message = f"left out {directory}: move its photos to their classes"
    else:
        return True
    warnings.warn(message, stacklevel=3)
    return False


def _list_class_photos(source: Path, directories: list[Path]) -> list[LabelRecord]:
    """Return the photos in class `directories`, except those linked from another class."""
    photos = discovery.collect_photos(directories, is_requested=False)
    pseudo_labelled_files = _find_pseudo_labelled_files(source, photos)
    classes_by_real_path = {path.resolve(): path for path in directories if not path.is_symlink()}
    real_directories = set(classes_by_real_path)
    for link in filter(Path.is_symlink, directories):
        if real_directories.isdisjoint(link.resolve().parents):
            classes_by_real_path.setdefault(link.resolve(), link)

    @cache
    def find_class_directory(directory: Path) -> Path | None:
        real_path = Path(os.path.realpath(directory))
        ancestors = real_path, *real_path.parents
        return next(filter(None, map(classes_by_real_path.get, ancestors)), None)

    records, cross_class_links, origin = [], [], str(source)
    for path in photos:
        label, *subdirectories, _ = path.parts[len(source.parts) :]
        target = Path(os.path.realpath(path)) if path.is_symlink() else path
        if (directory := find_class_directory(target.parent)) and directory.name != label:
            cross_class_links.append(path)
            continue
        group = next(iter(subdirectories), "")
        records.append(LabelRecord(path, label, group, path in pseudo_labelled_files, origin))
    _warn_about_skipped_files(source, "links to another class's photos", cross_class_links)
    return records


def _find_pseudo_labelled_files(source: Path, photos: list[Path]) -> set[Path]:
    if manifest.is_manifest_missing(source):
        return set(photos)
    if path_exists(source / manifest.MANIFEST_NAME):
        entries = manifest.scan_sorted_directory(source)
        return {source / entry.file for entry in entries if entry.is_pseudo_labelled}
    if files := provenance.find_copied_pseudo_labels(source, photos):
        warnings.warn(
            f"{source}: photos copied from a sorted directory count as a model's guesses "
            f"({len(files):,}, such as {min(files)}): once you have checked them, delete the "
            f"hidden files {provenance.PROVENANCE_PATTERN} beside them",
            stacklevel=3,
        )
    return files


def _warn_about_skipped_files(source: Path, description: str, files: Sequence[object]) -> None:
    if files:
        message = f"{source}: left out {description} ({len(files)}, such as {files[0]})"
        warnings.warn(message, stacklevel=3)


def _validate_spellings(records: Sequence[LabelRecord], source_indices: Sequence[int]) -> None:
    """Reject a label that two sources spell differently, unless one source has both spellings."""
    first_origins, labels_by_source = dict[str, str](), defaultdict(set)
    for record, source_index in zip(records, source_indices, strict=True):
        first_origins.setdefault(record.label, record.origin)
        labels_by_source[source_index].add(record.label)
    class_names.validate_spellings(first_origins, labels_by_source.values())


def _merge_same_files(
    records: list[LabelRecord], source_indices: list[int]
) -> tuple[list[LabelRecord], list[int]]:
    """Keep one of `records`, and its source index, for each file. Symbolic links are followed."""
    resolve_directory = cache(os.path.realpath)
    indices_by_file = defaultdict(list)
    for index, (path, *_) in enumerate(records):
        directory, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)  # noqa: PTH114
        indices_by_file[resolve_directory(directory), name].append(index)
    selected_indices = sorted(
        _select_record(records, indices) if len(indices) > 1 else indices[0]
        for indices in indices_by_file.values()
    )
    return [records[i] for i in selected_indices], [source_indices[i] for i in selected_indices]


def _merge_copies(records: list[LabelRecord], source_indices: list[int]) -> list[LabelRecord]:
    """Of each set of byte-identical files, keep the `records` of one source with one label."""
    keys = list(zip(source_indices, (record.label for record in records), strict=True))

    def has_several_keys(indices: list[int]) -> bool:
        return len({keys[index] for index in indices}) > 1

    dropped_indices, conflicts = set[int](), []
    for indices in find_identical_files([record.path for record in records], has_several_keys):
        user_indices = [index for index in indices if not records[index].is_pseudo_labelled]
        if has_several_keys(user_indices) and len({source_indices[i] for i in user_indices}) == 1:
            # Published datasets have a few of these, and `check` must be able to list them.
            conflicts.append([records[index] for index in user_indices])
            dropped_indices |= set(indices) - set(user_indices)
        else:
            selected_key = keys[_select_record(records, indices)]
            dropped_indices |= {index for index in indices if keys[index] != selected_key}
    if conflicts:
        example = " = ".join(f"{record.path} ({record.label})" for record in conflicts[0][:3])
        warnings.warn(
            f"copies of one photo have several labels ({len(conflicts)} such, as {example}): "
            "keep one label a photo",
            stacklevel=3,
        )
    return [record for index, record in enumerate(records) if index not in dropped_indices]


def _select_record(records: list[LabelRecord], indices: list[int]) -> int:
    """Return which of one photo's `indices` to keep: the first user label, or else the last.

    If that record has no group, it is replaced in `records` by one with the others' first group.
    Conflicting user labels raise `DataError`.
    """
    user_indices = [index for index in indices if not records[index].is_pseudo_labelled]
    selected_index = user_indices[0] if user_indices else indices[-1]
    selected = records[selected_index]
    for record in (records[index] for index in user_indices):
        if record.label != selected.label:
            raise class_names.build_multi_label_error(
                record.origin,
                f"{record.path} is {record.label!r} here, and {selected.label!r} in "
                f"{selected.origin}",
            )
    group = selected.group or next((records[i].group for i in indices if records[i].group), "")
    records[selected_index] = selected._replace(group=group)
    return selected_index


def _collect_groups(records: Sequence[LabelRecord]) -> list[str] | None:
    if not any(record.group for record in records):
        return None
    # Treating "North" and "north" as one site can only make a split stricter.
    first_spellings: dict[str, str] = {}
    return [
        first_spellings.setdefault(class_names.normalise_class_name(record.group), record.group)
        if record.group
        else str(record.path)
        for record in records
    ]
