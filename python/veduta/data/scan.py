"""`DatasetScan`: the one pass over a collection of photos that precedes training and auditing."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from veduta import _native
from veduta.data import duplicates
from veduta.data.shortcuts import PhotoAttributes, Shortcut, find_shortcuts
from veduta.images.bit_depth import combine_white_levels
from veduta.images.boxes import Box
from veduta.images.formats import DecodeOptions
from veduta.images.loading import DIGEST_LENGTH, LoadedPhoto, map_photo_batches
from veduta.images.sources import PhotoSource
from veduta.runtime.arrays import Array, IndexArray, UInt8Array
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import BATCH_SIZE, ExecutionContext

_DECODE_OPTIONS = DecodeOptions(min_area=128 * 128)
# In bytes: a perceptual hash for `group_duplicates`, and a luma thumbnail for `group_bursts`.
_FINGERPRINT_LENGTH = 16 * 16
_THUMBNAIL_LENGTH = 32 * 32
# The channels of a grey photo that was saved in colour differ by less than this.
_MIN_CHANNEL_DIFFERENCE = 6
_MIN_COLOUR_FRACTION = 0.25
# Scanning a photo is fast, so tasks are large, unless that leaves too few to balance the load.
_MAX_BATCH_SIZE = 4 * BATCH_SIZE
_MIN_TASK_COUNT = 16


@dataclass(frozen=True, eq=False)
class DatasetScan:
    """The scan of a `PhotoSource`.

    `readable_indices` are the source's photos that could be decoded, and `errors` maps the other
    indices to their errors. All other fields, and all arguments and results of methods, have one
    row per readable photo. `thumbnails` has no columns if the scan was made without them.
    `white_level` is shared by the photos of over 8 bits that do not declare their depth, if any.
    """

    readable_indices: IndexArray
    errors: dict[int, PhotoError]
    digests: UInt8Array
    fingerprints: UInt8Array
    thumbnails: UInt8Array
    has_colour: Array
    attributes: Sequence[PhotoAttributes]
    white_level: int | None = None

    @cached_property
    def duplicate_group_ids(self) -> IndexArray:
        """For each photo, the row of the first of its exact and near duplicates."""
        return duplicates.group_duplicates(self.digests, self.fingerprints)

    def find_burst_groups(self, labels: IndexArray, rows: IndexArray) -> IndexArray:
        """Return `duplicate_group_ids` merged with the bursts among the photos at `rows`."""
        burst_ids = duplicates.group_bursts(self.thumbnails[rows], labels[rows])
        return duplicates.merge_groups(self.duplicate_group_ids, rows, rows[burst_ids])

    def find_shortcuts(
        self, labels: IndexArray, classes: Sequence[Any], ignore: Sequence[Box] = ()
    ) -> list[Shortcut]:
        """Return the shortcuts outside `ignore`. `labels` index `classes`, or are -1 to skip."""
        return find_shortcuts(self.attributes, labels, classes, ignore)

    def is_greyscale(self, labels: IndexArray) -> bool:
        """Return whether most classes have too few colour photos to learn their colours from.

        A model trained with colour in only a few classes would take any colour as evidence of them.
        """
        class_sizes, colour_counts = np.bincount(labels), np.bincount(labels, self.has_colour)
        min_counts = np.maximum(_MIN_COLOUR_FRACTION * class_sizes, np.minimum(class_sizes, 2))
        return bool((colour_counts >= min_counts)[class_sizes > 0].mean() < 0.5)


class _PhotoScan(NamedTuple):
    digest: bytes
    fingerprint: bytes
    thumbnail: bytes
    has_colour: bool
    attributes: PhotoAttributes
    white_level: int | None


def scan_photos(
    source: PhotoSource,
    context: ExecutionContext,
    *,
    warn_unreadable: bool = True,
    allow_empty: bool = False,
    with_thumbnails: bool = True,
) -> DatasetScan:
    """Decode each photo of `source` once, at a reduced size.

    Raises `DataError` if no photo is readable, unless `allow_empty`. `warn_unreadable` gives one
    warning per unreadable photo. Only `find_burst_groups` needs `with_thumbnails`.
    """
    results = map_photo_batches(
        partial(_scan_photo, with_thumbnails),
        list,
        source,
        context,
        options=_DECODE_OPTIONS,
        description="Reading photos",
        batch_size=min(max(len(source) // _MIN_TASK_COUNT, 1), _MAX_BATCH_SIZE),
    )
    scans, errors = dict[int, _PhotoScan](), dict[int, PhotoError]()
    for index, result in enumerate(results):
        if isinstance(result, PhotoError):
            errors[index] = result
        else:
            scans[index] = result
    if not scans and not allow_empty:
        raise DataError(f"no photo could be read; the first was {errors[0]}")
    if warn_unreadable:
        for error in errors.values():
            warnings.warn(f"skipping {error}", stacklevel=2)
    rows = list(scans.values())
    thumbnail_length = _THUMBNAIL_LENGTH if with_thumbnails else 0
    return DatasetScan(
        np.fromiter(scans, np.intp),
        errors,
        _stack_bytes([row.digest for row in rows], DIGEST_LENGTH),
        _stack_bytes([row.fingerprint for row in rows], _FINGERPRINT_LENGTH),
        _stack_bytes([row.thumbnail for row in rows], thumbnail_length),
        np.array([row.has_colour for row in rows], bool),
        [row.attributes for row in rows],
        combine_white_levels(row.white_level for row in rows),
    )


def _scan_photo(with_thumbnail: bool, photo: LoadedPhoto) -> _PhotoScan:
    pixels = photo.pixels
    return _PhotoScan(
        photo.digest,
        _native.compute_fingerprint(pixels).tobytes(),
        _native.compute_thumbnail(pixels).tobytes() if with_thumbnail else b"",
        _has_colour(pixels),
        PhotoAttributes(photo.size, photo.read_metadata(), _native.compute_edge_signature(pixels)),
        photo.estimated_white_level,
    )


def _has_colour(pixels: UInt8Array) -> bool:
    """Return whether red or blue differs from green in every fourth row and column of `pixels`."""
    if pixels.shape[2] == 1:
        return False
    # Channel planes make NumPy's inner loops long.
    planes = pixels[::4, ::4].transpose(2, 0, 1).astype(np.int16, order="C")
    return bool(np.abs(planes[::2] - planes[1]).max() >= _MIN_CHANNEL_DIFFERENCE)


def _stack_bytes(rows: list[bytes], row_length: int) -> UInt8Array:
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), row_length)
