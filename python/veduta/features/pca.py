"""PCA of windows, with each component even or odd under a horizontal flip.

A flip permutes a window's values by P. Counting every window with its mirror image makes the
covariance commute with P, so each principal component is even (Pv = v) or odd (Pv = −v). Flipping
a projected window then only negates its odd values, which come last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from veduta import _native
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32

# Many times the length of a window, which is enough to estimate a whitening transform.
_DEFAULT_WINDOW_COUNT = 20_000


@dataclass(frozen=True, eq=False)
class Projection:
    """descriptor = gain · window @ weights + (1, x − ½, y − ½) @ offsets, at the window's centre.

    The gain is (‖window‖² + contrast_floor)^−½, or 1 if `contrast_floor` is `None`. The last
    `odd_length` values of a descriptor are odd.
    """

    weights: Float32Array
    offsets: Float32Array
    odd_length: int
    contrast_floor: float | None

    def to_fields(self) -> SerialisedFields:
        return {
            "weights": self.weights,
            "offsets": self.offsets,
            "odd_length": self.odd_length,
            "contrast_floor": self.contrast_floor,
        }

    def to_native(self, window_size: int) -> _native.Projection:
        return _native.Projection(self.weights, self.offsets, window_size, self.contrast_floor)


@dataclass(frozen=True)
class PcaBasis:
    """`components` has one unit vector per column, in order of decreasing `variances`."""

    mean: Array
    components: Array
    variances: Array
    is_odd: Array

    def build_projection(
        self,
        component_indices: IndexArray,
        gains: Array | float = 1.0,
        position_weight: float = 0.0,
        contrast_floor: float | None = None,
    ) -> Projection:
        """Project onto some components, times `gains`. A nonzero `position_weight` adds x and y."""
        weights = (self.components * gains)[:, component_indices]
        offsets = np.zeros((3, len(component_indices)))
        offsets[0] = -self.mean @ weights
        is_odd = self.is_odd[component_indices]
        if position_weight:
            weights = np.pad(weights, ((0, 0), (0, 2)))
            offsets = np.hstack([offsets, position_weight * np.eye(3)[:, 1:]])
            is_odd = np.append(is_odd, [self.is_odd.any(), False])
        order = np.argsort(is_odd, stable=True)
        matrices = to_float32(weights[:, order]), to_float32(offsets[:, order])
        return Projection(*matrices, int(is_odd.sum()), contrast_floor)


def sample_windows(
    photo_windows: Sequence[_native.Windows],
    rng: np.random.Generator,
    window_count: int = _DEFAULT_WINDOW_COUNT,
) -> Float32Array:
    """Return about `window_count` random windows as rows, equally many from each photo."""
    quota = -(-window_count // len(photo_windows))
    photo_rows = [
        windows.dequantise_windows(rng.permutation(len(windows))[:quota].tolist())
        for windows in photo_windows
    ]
    return np.concatenate(photo_rows)


def fit_pca(windows: Float32Array, mirror_permutation: IndexArray | None) -> PcaBasis:
    """Fit the rows of `windows`, and their mirror images if there is a `mirror_permutation`."""
    identity = np.eye(windows.shape[1])
    indices = np.arange(len(identity))
    mirrored = indices if mirror_permutation is None else mirror_permutation
    mean = windows.mean(axis=0, dtype=np.float64)
    mean = (mean + mean[mirrored]) / 2
    covariance = _native.compute_gram((windows - to_float32(mean)).T) / len(windows)
    variances, components, is_odd = [], [], []
    for sign, column_mask in ((1, indices <= mirrored), (-1, indices < mirrored)):
        subspace = (identity + sign * identity[mirrored])[:, column_mask]
        subspace /= np.linalg.norm(subspace, axis=0)
        eigenvalues, eigenvectors = np.linalg.eigh(subspace.T @ covariance @ subspace)
        variances.append(eigenvalues.clip(0))
        components.append(subspace @ eigenvectors)
        is_odd.append(np.full(len(eigenvalues), sign < 0))
    order = np.argsort(-np.concatenate(variances), stable=True)
    return PcaBasis(
        mean, *(np.hstack(parts)[..., order] for parts in (components, variances, is_odd))
    )
