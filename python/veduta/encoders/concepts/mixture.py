"""Fitting the occluded background mixture. Its EM is in rust/veduta-mixture/src/em.rs."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from veduta import _native
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Float32Array
from veduta.runtime.progress import track_percentage
from veduta.runtime.validation import validate_integer, validate_positive


class BackgroundFit(NamedTuple):
    """`free_energy` has one value before EM, and one after each iteration."""

    mixture: SerialisedFields
    free_energy: list[float]
    converged: bool


@dataclass(frozen=True)
class BackgroundSettings:
    """See `veduta.OccludedBackground`. The default `min_deviation` suits square-rooted histograms.

    EM is initialised by k-means++. With `robust_start` it is initialised from the most useful half
    of 2 × `n_prototypes` median clusters, which avoids poor optima under heavy occlusion.
    """

    n_prototypes: int = 6
    max_iter: int = 50
    tol: float = 1e-4
    n_init: int = 3
    use_masks: bool = True
    min_deviation: float = 0.05
    robust_start: bool = False

    def __post_init__(self) -> None:
        for name in ("n_prototypes", "max_iter", "n_init"):
            validate_integer(name, getattr(self, name))
        validate_positive("tol", self.tol, allow_zero=True)
        validate_positive("min_deviation", self.min_deviation)

    def to_native(self) -> SimpleNamespace:
        """Return the attributes that rust/veduta-py/src/mixture.rs reads."""
        return SimpleNamespace(
            n_prototypes=self.n_prototypes,
            max_iter=self.max_iter,
            tol=self.tol,
            n_init=self.n_init,
            use_masks=self.use_masks,
            min_deviation=self.min_deviation,
            robust_start=self.robust_start,
        )

    def fit_mixture(self, rows: Float32Array, rng: np.random.Generator) -> BackgroundFit:
        """Return the best of `n_init` restarts on `rows`, (histograms, bins)."""
        with track_percentage("Fitting prototypes") as advance:
            fields = _native.fit_background(rows, self.to_native(), rng.integers(1 << 63), advance)
        return BackgroundFit(fields["mixture"], fields["free_energy"], fields["converged"])
