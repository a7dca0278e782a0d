"""Metadata of fitted encoders for reports and search, from the crate's `encoders` module."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32


@dataclass(frozen=True, eq=False)
class PatchDescription:
    """Arrays with one row per detector, sorted by class and then by rank.

    A detector's positives are the `example_boxes`, in fractions of the photo, in the training
    photos at the indices `example_photos`, where −1 is padding. HOG detectors have
    `orientation_weights`, one for each orientation of each cell.
    """

    classes: IndexArray
    example_photos: IndexArray
    example_boxes: Float32Array
    orientation_weights: Float32Array | None


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Background concepts. Unless they are on a network's cells, each has a row of `prototypes`:
    its hue, saturation, value and gradient histograms, at `histogram_slices`.

    A concept tree also has each concept's `peculiarity` map and level, from 0, and the mask
    `varying_bins` of the bins that vary between photos.
    """

    names: list[str]
    part_ends: list[int]
    prototypes: Float32Array
    peculiarity: Float32Array
    varying_bins: Array
    levels: IndexArray

    @property
    def histogram_slices(self) -> list[slice]:
        return list(starmap(slice, pairwise([0, *self.part_ends])))


@dataclass(frozen=True, eq=False)
class EncoderDescription:
    """`span` is the encoder's slice of the feature vector, and `settings` its serialised fields
    without arrays. The slice has one value per patch or concept, repeated for each pooling region.
    """

    family: str
    span: slice
    settings: dict[str, Any]
    patches: PatchDescription | None
    concepts: Vocabulary | None

    @property
    def length(self) -> int:
        return self.span.stop - self.span.start


@dataclass(frozen=True, eq=False)
class SectorLabels:
    """Arrays (rows, columns) for one photo: each sector's concept, its goodness of fit (higher is
    better), and the quadtree level at which it was labelled.
    """

    labels: IndexArray
    fit_scores: Float32Array
    levels: IndexArray

    def count_sectors(self, concept_count: int) -> IndexArray:
        """Return the number of sectors that each concept labels."""
        return np.bincount(self.labels.ravel(), minlength=concept_count)

    def compute_area_fractions(self, concept_count: int) -> Float32Array:
        """Return the concept occurrence vector: the fraction of the photo that each covers."""
        return to_float32(self.count_sectors(concept_count) / self.labels.size)


def group_concepts_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    """Map each distinct name to its indices in `names`."""
    groups: dict[str, list[int]] = {}
    for concept_index, name in enumerate(names):
        groups.setdefault(name, []).append(concept_index)
    return groups


def sum_fractions_by_name(fractions: Float32Array, names: Sequence[str]) -> dict[str, Float32Array]:
    """Sum the columns of `fractions`, (photos, concepts), that have the same name."""
    groups = group_concepts_by_name(names)
    return {name: fractions[:, columns].sum(axis=1) for name, columns in groups.items()}
