"""Fitting the concept quadtree. The algorithm is in rust/veduta-mixture/src/quadtree.rs."""

from dataclasses import dataclass

import numpy as np

from veduta import _native
from veduta.encoders.concepts.mixture import BackgroundSettings
from veduta.features.feature_maps import HistogramGridSpec
from veduta.features.preprocessing import Preprocessing
from veduta.features.sampling import Sample
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Float32Array
from veduta.runtime.progress import track_percentage
from veduta.runtime.validation import validate_integer, validate_positive


@dataclass(frozen=True)
class ConceptTreeSettings:
    """See `veduta.ConceptTree`, and `veduta.OccludedBackground` for `min_deviation` and `n_init`.

    `max_photos` limits the fit to the first photos of the sample.
    """

    n_prototypes: int = BackgroundSettings.n_prototypes
    max_level: int = 3
    tau: float = 0.25
    texture: bool = False
    use_masks: bool = True
    min_deviation: float = BackgroundSettings.min_deviation
    n_init: int = BackgroundSettings.n_init
    max_photos: int | None = None

    def __post_init__(self) -> None:
        validate_integer("n_prototypes", self.n_prototypes, maximum=256)
        validate_integer("max_level", self.max_level, maximum=5)
        validate_positive("tau", self.tau)

    @property
    def cells(self) -> HistogramGridSpec:
        """The finest grid."""
        texture_levels = (1,) if self.texture else ()
        return HistogramGridSpec(1 << (self.max_level - 1), texture_levels=texture_levels)

    def compute_histograms(self, sample: Sample) -> Float32Array:
        return sample.collect_rows(self.cells.compute_histograms, "Measuring colours")

    def fit_encoder(self, sample: Sample, rng: np.random.Generator) -> SerialisedFields:
        sample = sample.take_first(self.max_photos or len(sample))
        return self.fit_tree(self.compute_histograms(sample), rng)

    def fit_tree(self, histograms: Float32Array, rng: np.random.Generator) -> SerialisedFields:
        """Return the encoder for `histograms` on the finest grid: (photos, side, side, bins)."""
        settings = BackgroundSettings(
            self.n_prototypes,
            n_init=self.n_init,
            use_masks=self.use_masks,
            min_deviation=self.min_deviation,
        ).to_native()
        cells, seed = self.cells.to_fields(), rng.integers(1 << 63)
        with track_percentage("Discovering concepts") as advance:
            tree = _native.fit_concept_tree(histograms, cells, self.tau, settings, seed, advance)
        return {"$type": "concept tree", "cells": cells, "tau": self.tau, **tree}


# Colour and texture on an 8×8 grid, which is easier to interpret than the paper's 4×4 colours.
# Every sector is split: a concept for a large sector mixes sky with land, and with a fixed camera
# it would cover the whole view.
INTERPRETABLE_TREE_SETTINGS = ConceptTreeSettings(
    n_prototypes=20, max_level=4, tau=1e-6, texture=True, n_init=1
)
# A tree reads colour from pyramid level 0, and texture from level 1.
TREE_PREPROCESSING = Preprocessing(levels=2)
