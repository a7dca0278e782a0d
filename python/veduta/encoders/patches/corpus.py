"""The window descriptors that patch mining works on, and the search for matches among them."""

from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np

from veduta import _native
from veduta.encoders.patches.seeding import MAX_OVERLAP
from veduta.features.pca import Projection
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Array, Float32Array, IndexArray, normalise_rows, to_float32

# Short native calls keep Ctrl-C responsive.
_PHOTOS_PER_CALL = 32


class WindowIndices(NamedTuple):
    """Windows of a corpus, as two index arrays of the same shape. Photo −1 is padding."""

    photos: IndexArray
    windows: Array


class PhotoSplit(NamedTuple):
    """The indices of the photos that detectors are fitted to, and of those that rank them."""

    training: IndexArray
    validation: IndexArray


@dataclass(frozen=True, eq=False)
class PatchSpace:
    """The descriptor space of detectors: raw windows, or whitened ones if there is a `projection`.

    A whitened window d is divided by √(‖d‖² + norm_floor), so a nearly blank one matches nothing.
    """

    window_size: int
    projection: Projection | None = None
    norm_floor: float = 0.0

    @property
    def odd_length(self) -> int:
        return self.projection.odd_length if self.projection else 0

    def serialise_whitening(self) -> SerialisedFields | None:
        if self.projection is None:
            return None
        return {"projection": self.projection.to_fields(), "norm_floor": self.norm_floor}

    def compute_descriptors(
        self, photo_windows: list[_native.Windows]
    ) -> list[_native.Descriptors]:
        projection = self.projection.to_native(self.window_size) if self.projection else None
        return [
            descriptors
            for batch in batched(photo_windows, _PHOTOS_PER_CALL)
            for descriptors in _native.compute_descriptors(batch, projection, self.norm_floor)
        ]

    def compute_similarities(self, detectors: Float32Array) -> Float32Array:
        """Return the cosine of each pair of rows, with one mirrored if that is higher."""
        even, odd = np.hsplit(normalise_rows(detectors), [detectors.shape[1] - self.odd_length])
        return even @ even.T + np.abs(odd @ odd.T)


@dataclass(frozen=True, eq=False)
class Corpus:
    """The descriptors and label of each sampled photo. Photo indices in this package refer to
    `photos`, and `source_indices` maps them to the training photos.
    """

    space: PatchSpace
    photos: list[_native.Descriptors]
    labels: IndexArray
    source_indices: IndexArray
    split: PhotoSplit

    def select_positive_photos(self, label: int) -> IndexArray:
        return self.split.training[self.labels[self.split.training] == label]

    def select_negative_photos(self, label: int) -> IndexArray:
        return self.split.training[self.labels[self.split.training] != label]

    def gather_descriptors(self, indices: WindowIndices) -> Float32Array:
        photos, windows = indices.photos.ravel(), indices.windows.ravel()
        order = np.argsort(photos, stable=True)
        groups = np.split(order, np.flatnonzero(np.diff(photos[order])) + 1)
        blocks = [
            self.photos[photos[group[0]]].dequantise_windows(windows[group].tolist())
            for group in groups
        ]
        return np.concatenate(blocks)[np.argsort(order)].reshape(*indices.photos.shape, -1)

    def gather_boxes(self, indices: WindowIndices) -> Float32Array:
        """Return the box of each window, and zeros for padding."""
        photos, windows = indices
        boxes = np.zeros((*photos.shape, 4), np.float32)
        for photo in np.unique(photos[photos >= 0]):
            boxes[photos == photo] = self.photos[photo].get_boxes()[windows[photos == photo]]
        return boxes

    def find_matches(
        self, detectors: Float32Array, photo_indices: IndexArray, limit: int = 1
    ) -> tuple[Float32Array, Array]:
        """Return the scores and windows, each (photos, `limit`, detectors), of the best matches
        after non-maximum suppression. A missing match has score −∞ and window −1.
        """
        segment_count = 1 if self.space.projection else self.space.window_size
        bank = _native.Detectors(to_float32(detectors), segment_count, self.space.odd_length)
        matches = [
            bank.find_top_matches(batch, limit, MAX_OVERLAP)
            if limit > 1
            else bank.find_best_in_photo(batch)
            for batch in batched([self.photos[index] for index in photo_indices], _PHOTOS_PER_CALL)
        ]
        scores, windows = map(np.concatenate, zip(*matches, strict=True))
        return scores, windows

    def find_top_windows(
        self, detectors: Float32Array, photo_indices: IndexArray, match_count: int
    ) -> WindowIndices:
        """Return the best matches, at most one per photo: (detectors, `match_count`)."""
        scores, windows = (array[:, 0].T for array in self.find_matches(detectors, photo_indices))
        best = np.argsort(-scores, axis=1, stable=True)[:, :match_count]
        return WindowIndices(photo_indices[best], np.take_along_axis(windows, best, 1))
