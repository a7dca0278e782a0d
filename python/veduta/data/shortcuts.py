"""Shortcuts: attributes that separate classes without being part of the scene.

A model uses the easiest cue available (shortcut learning), and held-out photos do not reveal it,
since they have the same cue. The attributes tested here are a photo's size, its JPEG quality, its
camera, and watermarks near a border.

Each attribute is binary. It is a shortcut if most photos of some classes have it, few photos of the
other classes do, and Pearson's χ² test over all classes is significant.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from veduta.data import watermarks
from veduta.data.splits import split_runs
from veduta.images.boxes import Box, compute_area, enclose_boxes, format_box, intersect_boxes
from veduta.images.formats import Size
from veduta.images.metadata import NOT_JPEG, FileMetadata
from veduta.runtime.arrays import Array, IndexArray, UInt8Array

# The predicate of a message, such as "are not JPEGs", and which photos it is true of.
type _Candidate = tuple[str, Array]

_MIN_PHOTOS_PER_CLASS = 5
# The fraction of a class's photos that must have an attribute, and of the others' that may.
_MIN_FILE_ATTRIBUTE_RATE = 0.75
_MIN_WATERMARK_RATE = 0.5
_MAX_RATE_IN_OTHER_CLASSES = 0.2
# Two classes of ten photos reach this when eight of one and none of the other have the attribute.
_MIN_Z_SCORE = 3.3
# Classes whose median areas or qualities are closer than this are not split by a threshold.
_MIN_AREA_RATIO = 2.0
_MIN_QUALITY_GAP = 8
_MAX_LISTED_CLASSES = 3
_MAX_REGION_SHORTCUTS = 3


class PhotoAttributes(NamedTuple):
    """What shortcut detection needs of a photo. An array or a Pillow image has no `metadata`."""

    size: Size
    metadata: FileMetadata | None
    edge_signature: UInt8Array


@dataclass(frozen=True)
class Shortcut:
    """An attribute that most photos of `classes` have, and few others.

    `kind` is "size", "quality", "camera" or "region". Only a region has `boxes`, which cover it:
    one for a stamp, and one per side for a frame.
    """

    kind: str
    classes: tuple[Any, ...]
    message: str
    boxes: tuple[Box, ...] = ()


def find_shortcuts(
    photos: Sequence[PhotoAttributes],
    labels: IndexArray,
    classes: Sequence[Any],
    ignore: Sequence[Box],
) -> list[Shortcut]:
    """Return up to three regions outside `ignore`, and up to one shortcut of each other kind.

    `labels`, one per photo, index `classes`. Photos with a negative label are skipped.
    """
    photos, labels = list(compress(photos, labels >= 0)), labels[labels >= 0]
    if len(np.unique(labels)) < 2:
        return []
    edge_signatures = np.stack([photo.edge_signature for photo in photos])
    return [
        *_find_region_shortcuts(edge_signatures, labels, classes, ignore),
        *_find_file_shortcuts(photos, labels, classes),
    ]


def _find_affected_classes(
    has_attribute: Array, labels: IndexArray, min_rate: float
) -> tuple[int, ...]:
    """Return the labels that `has_attribute` separates from the rest, if it is significant."""
    classes, class_indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    counts, overall_rate = np.bincount(class_indices, has_attribute), has_attribute.mean()
    is_frequent = counts >= min_rate * sizes
    is_affected = is_frequent & (sizes >= _MIN_PHOTOS_PER_CLASS)
    other_count, other_size = counts[~is_frequent].sum(), sizes[~is_frequent].sum()
    if (
        not is_affected.any()
        or other_size < _MIN_PHOTOS_PER_CLASS
        or other_count > _MAX_RATE_IN_OTHER_CLASSES * other_size
    ):
        return ()
    squared_residuals = (counts - overall_rate * sizes) ** 2 / sizes
    chi_square = squared_residuals.sum() / (overall_rate * (1 - overall_rate))
    # The cube root of χ² is nearly normal (Wilson and Hilferty), which avoids importing SciPy.
    degrees_of_freedom = len(sizes) - 1
    variance = 2 / (9 * degrees_of_freedom)
    z_score = ((chi_square / degrees_of_freedom) ** (1 / 3) - 1 + variance) / variance**0.5
    return tuple(classes[is_affected].tolist()) if z_score >= _MIN_Z_SCORE else ()


def _split_by_class(labels: IndexArray) -> list[IndexArray]:
    """Return the rows of each class that has at least `_MIN_PHOTOS_PER_CLASS` photos."""
    class_rows = split_runs(np.argsort(labels, stable=True), labels)
    return [rows for rows in class_rows if len(rows) >= _MIN_PHOTOS_PER_CLASS]


def _build_message(class_names: Sequence[Any], predicate: str, hint: str) -> str:
    names = [repr(str(name)) for name in class_names]
    if len(names) > _MAX_LISTED_CLASSES + 1:
        names[_MAX_LISTED_CLASSES:] = [f"{len(names) - _MAX_LISTED_CLASSES:,} more classes"]
    subject = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    return (
        f"most photos of {subject} {predicate}, unlike the rest, so a model may learn that in "
        f"place of the scene: {hint}"
    )


def _find_file_shortcuts(
    photos: Sequence[PhotoAttributes], labels: IndexArray, classes: Sequence[Any]
) -> Iterator[Shortcut]:
    sizes = [photo.size for photo in photos]
    qualities = [photo.metadata.quality for photo in photos if photo.metadata]
    cameras = [photo.metadata.camera for photo in photos if photo.metadata]
    file_labels = labels[[photo.metadata is not None for photo in photos]]
    for kind, propose, values, value_labels, hint in (
        ("size", _propose_sizes, sizes, labels, "bring all photos to one size"),
        ("quality", _propose_qualities, qualities, file_labels, "save all photos alike"),
        ("camera", _propose_cameras, cameras, file_labels, "use each camera for each class"),
    ):
        for predicate, mask in propose(values, value_labels):
            if affected := _find_affected_classes(mask, value_labels, _MIN_FILE_ATTRIBUTE_RATE):
                names = tuple(classes[label] for label in affected)
                message = _build_message(names, predicate, f"mix the classes' sources, or {hint}")
                yield Shortcut(kind, names, message)
                break


def _propose_sizes(sizes: Sequence[Any], labels: IndexArray) -> Iterator[_Candidate]:
    # One camera makes both portrait and landscape files.
    sizes = [(max(size), min(size)) for size in sizes]
    for (long_side, short_side), mask in _find_dominant_values(sizes, labels):
        yield f"are {long_side} x {short_side} pixels", mask
    areas = np.prod(sizes, axis=1)
    if log_threshold := _find_threshold(np.log(areas), labels, np.log(_MIN_AREA_RATIO)):
        megapixels = float(f"{np.exp(log_threshold) / 1e6:.2g}")
        yield from _sort_by_frequency(
            (f"have under {megapixels:g} megapixels", areas < megapixels * 1e6),
            (f"have {megapixels:g} megapixels or more", areas >= megapixels * 1e6),
        )


def _propose_qualities(values: Sequence[Any], labels: IndexArray) -> Iterator[_Candidate]:
    for quality, mask in _find_dominant_values(values, labels):
        yield "are not JPEGs" if quality == NOT_JPEG else f"have JPEG quality {quality}", mask
    qualities = np.array(values)
    is_jpeg = qualities != NOT_JPEG
    if threshold := round(_find_threshold(qualities[is_jpeg], labels[is_jpeg], _MIN_QUALITY_GAP)):
        yield from _sort_by_frequency(
            (f"have a JPEG quality under {threshold}", is_jpeg & (qualities < threshold)),
            (f"have a JPEG quality of {threshold} or more", qualities >= threshold),
        )


def _propose_cameras(cameras: Sequence[Any], labels: IndexArray) -> Iterator[_Candidate]:
    for camera, mask in _find_dominant_values(cameras, labels):
        yield f"come from the camera {camera!r}" if camera else "name no camera", mask


def _sort_by_frequency(*candidates: _Candidate) -> list[_Candidate]:
    return sorted(candidates, key=lambda candidate: candidate[1].sum())


def _find_dominant_values(values: Sequence[Any], labels: IndexArray) -> Iterator[tuple[Any, Array]]:
    """Yield each value that most photos of some class have, with the mask of its photos.

    The rarest is first, so that a message names the outlying class and not all the others.
    """
    totals, dominant_values = Counter(values), set()
    codes = {value: code for code, value in enumerate(totals)}
    encoded_values = np.array([codes[value] for value in values])
    for rows in _split_by_class(labels):
        ((value, count),) = Counter(values[row] for row in rows).most_common(1)
        if count >= _MIN_FILE_ATTRIBUTE_RATE * len(rows):
            dominant_values.add(value)
    for value in sorted(dominant_values, key=lambda value: (totals[value], not value, value)):
        yield value, encoded_values == codes[value]


def _find_threshold(values: Array, labels: IndexArray, min_gap: float) -> float:
    """Return the midpoint of the widest gap between class medians, or 0 if under `min_gap`."""
    medians = np.sort([np.median(values[rows]) for rows in _split_by_class(labels)])
    gaps = np.diff(medians)
    return float(medians[gaps.argmax()] + gaps.max() / 2) if gaps.max(initial=0) >= min_gap else 0


def _find_region_shortcuts(
    edge_signatures: UInt8Array, labels: IndexArray, classes: Sequence[Any], ignore: Sequence[Box]
) -> Iterator[Shortcut]:
    is_visible = watermarks.build_visibility_mask(ignore)
    candidates = [
        watermark
        for rows in _split_by_class(labels)
        for watermark in watermarks.find_watermarks(edge_signatures[rows], is_visible)
    ]
    boxes_by_classes = defaultdict[tuple[int, ...], list[Box]](list)
    for watermark in _merge_watermarks(candidates):
        has_watermark = watermark.match_signatures(edge_signatures)
        if affected := _find_affected_classes(has_watermark, labels, _MIN_WATERMARK_RATE):
            boxes_by_classes[affected].append(watermark.box)
    for affected, boxes in list(boxes_by_classes.items())[:_MAX_REGION_SHORTCUTS]:
        names = tuple(classes[label] for label in affected)
        predicate = (
            f"have a fixed mark {_describe_position(boxes)}, such as a date stamp, logo or border"
        )
        options = " ".join(f"--ignore {format_box(box)}" for box in boxes)
        message = _build_message(names, predicate, f"blank it with {options}")
        yield Shortcut("region", names, message, tuple(boxes))


def _merge_watermarks(candidates: Sequence[watermarks.Watermark]) -> list[watermarks.Watermark]:
    """Return the strongest of each set of overlapping `candidates`, enlarged to cover the rest."""
    merged: list[watermarks.Watermark] = []
    for candidate in sorted(candidates, key=lambda watermark: -watermark.evidence):
        for index, stronger in enumerate(merged):
            overlap = compute_area(intersect_boxes(candidate.box, stronger.box))
            total_area = compute_area(candidate.box) + compute_area(stronger.box)
            enclosing_box = enclose_boxes(candidate.core_box, stronger.box)
            # Two sides of a frame overlap too, but a box around both would cover the whole photo.
            if overlap and compute_area(enclosing_box) <= 1.5 * total_area:
                merged[index] = stronger._replace(box=enclosing_box)
                break
        else:
            merged.append(candidate)
    return merged


def _describe_position(boxes: Sequence[Box]) -> str:
    left, top, right, bottom = boxes[0]
    x, y = (left + right) / 2, (top + bottom) / 2
    sides = compress(("top", "bottom", "left", "right"), (y < 0.35, y > 0.65, x < 0.35, x > 0.65))
    position = " ".join(sides)
    return f"at the {position}" if position and len(boxes) == 1 else "near the edges"
