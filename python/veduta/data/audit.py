"""Dataset auditing: class counts, unreadable files, duplicates, group leakage and shortcuts."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from veduta.data.labels import LabelledPhotos, find_split_directories, read_labelled
from veduta.data.scan import DatasetScan, scan_photos
from veduta.files import discovery
from veduta.images.boxes import Box, validate_boxes
from veduta.images.sources import PhotoSource
from veduta.runtime.parallel import ExecutionContext, limit_threads


class _Entry(NamedTuple):
    """A photo of the dataset `source`. Its `label` is empty if it has none."""

    source: str
    path: Path
    label: str


def audit(
    sources: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    root: str | os.PathLike[str] | None = None,
    *,
    path_column: str | None = None,
    label_column: str | None = None,
    folder_column: str | None = None,
    group_column: str | None = None,
    ignore: Iterable[Sequence[float]] = (),
    n_jobs: int | None = None,
) -> dict[str, Any]:
    """Decode every photo of each source, and return what `veduta check --json` prints.

    Parameters
    ----------
    sources : path or iterable of paths
        The datasets, each as `read_labelled` takes it. A directory of splits counts as one dataset
        per split, and a directory without subdirectories as an unlabelled dataset.
    root : path, optional
        The base directory of the paths in a label file. The default is that file's directory.
    path_column, label_column, folder_column, group_column : str, optional
        The names of a table's columns, as for `read_labelled`.
    ignore : iterable of (left, top, right, bottom)
        Boxes that training will blank, in fractions of the upright photo. No shortcut is reported
        inside them.
    n_jobs : int, optional
        The number of threads. The default is every core.

    Returns
    -------
    dict
        `sets` (the counts of each dataset), `unreadable` (paths and causes), `exact_duplicates`,
        `near_duplicates`, `groups_across_sets` and `shortcuts` (attributes that separate the
        classes of a dataset without being part of the scene, each with `source`, `kind`,
        `classes`, `message` and `boxes`).

    Examples
    --------
    >>> findings = veduta.audit(["labelled"])
    >>> findings["sets"][0]["classes"]
    {'level': 12, 'slanted': 12, 'upright': 12}
    >>> findings["unreadable"], findings["shortcuts"]
    ([], [])
    """
    boxes = validate_boxes(ignore)
    read_dataset = partial(
        read_labelled,
        root=root,
        path_column=path_column,
        label_column=label_column,
        folder_column=folder_column,
        group_column=group_column,
    )
    datasets = {
        str(path): dataset
        for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)
        for path, dataset in _read_datasets(Path(source), read_dataset)
    }
    entries = [
        _Entry(source, path, label)
        for source, dataset in datasets.items()
        for path, label in zip(dataset.paths, dataset.labels, strict=True)
    ]
    scan = scan_photos(
        PhotoSource([entry.path for entry in entries]),
        ExecutionContext(n_jobs),
        warn_unreadable=False,
        allow_empty=True,
        with_thumbnails=False,
    )
    readable_entries = [entries[index] for index in scan.readable_indices]
    digests = list(map(bytes, scan.digests))
    with limit_threads(n_jobs):
        duplicate_groups = _find_repeated_keys(scan.duplicate_group_ids.tolist())
    group_counts = Counter(name for dataset in datasets.values() for name in _get_groups(dataset))
    return {
        "sets": [_describe_dataset(source, dataset) for source, dataset in datasets.items()],
        "unreadable": [
            {"path": str(entries[index].path), "error": error.cause}
            for index, error in scan.errors.items()
        ],
        "exact_duplicates": [
            _describe_duplicates([readable_entries[row] for row in rows])
            for rows in _find_repeated_keys(digests)
        ],
        "near_duplicates": [
            _describe_duplicates([readable_entries[row] for row in rows])
            for rows in duplicate_groups
            if len({digests[row] for row in rows}) > 1
        ],
        "groups_across_sets": sorted(name for name, count in group_counts.items() if count > 1),
        "shortcuts": [
            shortcut
            for source in datasets
            for shortcut in _describe_shortcuts(source, readable_entries, scan, boxes)
        ],
    }


def _read_datasets(
    source: Path, read_dataset: Callable[[Path], LabelledPhotos]
) -> Iterator[tuple[Path, LabelledPhotos]]:
    if not source.is_dir():
        yield source, read_dataset(source)
        return
    for directory in find_split_directories(source) or [source]:
        if any(map(discovery.is_directory, discovery.list_entries(directory))):
            yield directory, read_dataset(directory)
        elif photos := discovery.find_photos(directory):
            yield directory, LabelledPhotos(photos, [""] * len(photos))
        else:
            raise discovery.build_no_photos_error([directory])


def _find_repeated_keys(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices of each key that occurs more than once."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return [indices for indices in indices_by_key.values() if len(indices) > 1]


def _get_groups(dataset: LabelledPhotos) -> set[str]:
    """Return the named groups. A photo without a group has its path as one."""
    return set(dataset.groups) - set(map(str, dataset.paths)) if dataset.groups else set()


def _describe_dataset(source: str, dataset: LabelledPhotos) -> dict[str, Any]:
    return {
        "source": source,
        "photos": len(dataset.paths),
        "classes": dict(sorted(Counter(filter(None, dataset.labels)).items())),
        "empty_classes": list(dataset.empty_classes),
        "groups": len(_get_groups(dataset)),
    }


def _describe_duplicates(entries: list[_Entry]) -> dict[str, Any]:
    return {
        "paths": [str(entry.path) for entry in entries],
        "labels": [entry.label or None for entry in entries],
        "across_sets": len({entry.source for entry in entries}) > 1,
        "labels_differ": len({entry.label for entry in entries} - {""}) > 1,
    }


def _describe_shortcuts(
    source: str, entries: Sequence[_Entry], scan: DatasetScan, ignore: Sequence[Box]
) -> list[dict[str, Any]]:
    names = [entry.label if entry.source == source else "" for entry in entries]
    classes = sorted(set(names) - {""})
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_indices.get(name, -1) for name in names], np.intp)
    return [
        {
            "source": source,
            "kind": shortcut.kind,
            "classes": list(shortcut.classes),
            "message": shortcut.message,
            "boxes": list(map(list, shortcut.boxes)),
        }
        for shortcut in scan.find_shortcuts(labels, classes, ignore)
    ]
