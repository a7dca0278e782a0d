"""Fitting a Fisher encoder: PCA of the windows, their position as two more values, and a
mirror-symmetric Gaussian mixture. The equations are in rust/veduta-mixture.
"""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from veduta import _native
from veduta.features.feature_maps import FeatureMapSpec, PixelCells
from veduta.features.pca import Projection, fit_pca, sample_windows
from veduta.features.sampling import Sample
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Float32Array
from veduta.runtime.parallel import map_ordered
from veduta.runtime.progress import track_percentage
from veduta.runtime.validation import validate_integer

# A vocabulary gains from many photos, but not from many windows of each.
_MAX_PHOTOS = 1000
_PCA_WINDOW_COUNT = 10_000
# The energy of a window of pure noise, which normalisation must not amplify.
_CONTRAST_FLOOR = 30.0


@dataclass(frozen=True)
class FisherSettings:
    """See `veduta.FisherEncoder`. Windows are `window` × `window` cells, `stride` cells apart.

    `position_weight` is relative to the descriptors' standard deviation, and `band_weight` to the
    whole photo's weight. `contrast_floor` is as in `Projection`. The mixture is fitted to
    `n_descriptors` descriptors per component.
    """

    cells: FeatureMapSpec
    window: int = 3
    stride: int = 1
    n_components: int = 64
    n_dimensions: int = 48
    bands: int = 3
    mirror: bool = True
    position_weight: float = 0.5
    contrast_floor: float | None = None
    band_weight: float = 1 / 3
    n_descriptors: int = 1500

    def __post_init__(self) -> None:
        validate_integer("n_components", self.n_components, maximum=1024)
        validate_integer("n_dimensions", self.n_dimensions, 3, 256)
        validate_integer("n_descriptors", self.n_descriptors)
        validate_integer("bands", self.bands, maximum=8)

    def fit_encoder(self, sample: Sample, rng: np.random.Generator) -> SerialisedFields:
        photo_windows = sample.take_first(_MAX_PHOTOS).collect_items(
            lambda batch: self.cells.extract_windows(batch, self.window, self.stride),
            "Learning textures",
        )
        projection = self._fit_projection(sample_windows(photo_windows, rng, _PCA_WINDOW_COUNT))
        native_projection = projection.to_native(self.window)
        quota = -(-self.n_components * self.n_descriptors // len(photo_windows))
        window_indices = [rng.permutation(len(windows))[:quota] for windows in photo_windows]

        def project_windows(photo_index: int) -> Float32Array:
            (descriptors,) = native_projection.project_windows([photo_windows[photo_index]])
            return descriptors[window_indices[photo_index]]

        descriptors = np.concatenate(list(map_ordered(project_windows, range(len(photo_windows)))))
        seed = rng.integers(1 << 63)
        with track_percentage("Fitting a vocabulary") as advance:
            mixture = _native.fit_vocabulary(
                descriptors, projection.odd_length, self.n_components, seed, advance
            )
        return {
            "$type": "fisher vectors",
            "cells": self.cells.to_fields(),
            "window": self.window,
            "stride": self.stride,
            "bands": self.bands,
            "band_weight": self.band_weight,
            "projection": projection.to_fields(),
            "mixture": mixture,
        }

    def _fit_projection(self, windows: Float32Array) -> Projection:
        if self.contrast_floor is not None:
            windows /= np.sqrt((windows**2).sum(axis=1, keepdims=True) + self.contrast_floor)
        permutation = self.cells.compute_mirror_permutation(self.window) if self.mirror else None
        basis = fit_pca(windows, permutation)
        components = np.arange(min(self.n_dimensions - 2, windows.shape[1]))
        gain = 1 / max(sqrt(basis.variances[components].sum()), 1e-3)
        return basis.build_projection(components, gain, self.position_weight, self.contrast_floor)


# Tuned settings for each kind of cell. Their levels are those of `OCTAVE_PREPROCESSING`.
DENSE_SIFT = FisherSettings(
    PixelCells("gradients", (0,)), window=4, stride=2, contrast_floor=_CONTRAST_FLOOR
)
COARSE_SIFT = replace(
    DENSE_SIFT, cells=PixelCells("gradients", (1,)), stride=1, n_components=48, n_dimensions=64
)
RIDGES = replace(COARSE_SIFT, cells=PixelCells("ridges", (1,)), n_components=32, n_dimensions=48)
# The finest texture carries little spatial information, so it has no bands.
SOFT_LBP = FisherSettings(PixelCells("patterns", (0, 1)), stride=2, n_components=48, bands=1)
HOG = FisherSettings(
    PixelCells("hog", (1, 2), cell_size=6, noise=3.0), window=4, n_components=32, n_dimensions=64
)
COLOURS = FisherSettings(PixelCells("colours", (1,)), n_components=32, n_dimensions=32)
COLOUR_GRADIENTS = replace(COARSE_SIFT, cells=PixelCells("colour gradients", (1,)), n_components=32)
