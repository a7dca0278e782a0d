"""Linear classifiers, whose linearity makes attribution exact. Each is fitted to a store's
standardised vectors with balanced classes, and also returns held-out scores. Ridge regression is in
rust/veduta-linear.

Ridge regression fits each class alone, though photos of beaches are also evidence about coasts.
Multivariate shrinkage, after Breiman and Friedman (1997), replaces each score by a sum of all
scores, weighted by their correlations C on held-out photos. With standard deviations σ,

    scores' = (scores − means) · diag(σ)^−t · ((1 − t) I + t C) · diag(σ')^−0.6t

where σ' are the standard deviations of the sums. The mixing coefficient t grows from 0 to 1 with
the held-out photos per class, and is reduced if their accuracy clearly falls. The map is linear, so
it is folded into the head.
"""

from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np

from veduta import _native
from veduta.features.extractor import FeatureExtractor
from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32
from veduta.runtime.progress import track_percentage

# The exact solver's time is quadratic in the rows, so the streaming one is faster beyond this.
MAX_EXACT_ROWS = 6000
_EXTRA_EXACT_ROWS_PER_CLASS = 12
# The exact solver's matrices then take 2 GB.
_MAX_ROWS_IN_MEMORY = 12_000
_BLOCK_ROWS = 512
# Many classes overlap more than few do, and need a larger penalty.
_BASE_CLASS_COUNT = 15
_PENALTY_PER_CLASS = 0.005
_MAX_ADDED_PENALTY = 0.45
# The mixing coefficient is 0.48 at 5 held-out photos per class, and 1 from 32.
_MIXING_PRIOR_PHOTOS = 8
_MIXING_GAIN = 1.25
_RESCALING_EXPONENT = 0.6


@dataclass(frozen=True, eq=False)
class RowTargets:
    """One value per row of a vector store. A fold index of −1 is never held out. `is_mined` marks
    the photos that supervised encoders were fitted on, whose held-out scores would be biased.
    """

    labels: IndexArray
    weights: Array
    fold_indices: IndexArray
    is_mined: Array

    @property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1

    def normalise_weights(self, mask: Array | bool = True) -> Array:
        """Return `weights` scaled to sum to 1 in each class, and zero outside `mask`."""
        weights = self.weights * mask
        return weights / np.bincount(self.labels, weights).clip(1e-9)[self.labels]


class LinearHead(NamedTuple):
    """`held_out_scores` are each row's scores from a fit without its fold, or NaN."""

    weights: Float32Array
    biases: Float32Array
    held_out_scores: Float32Array


def fit_ridge(
    store: _native.VectorStore, targets: RowTargets, penalty: float, seed: int
) -> LinearHead:
    class_count = targets.class_count
    row_weights = targets.normalise_weights() * targets.weights.sum() / class_count
    penalty += np.clip(
        _PENALTY_PER_CLASS * (class_count - _BASE_CLASS_COUNT), 0, _MAX_ADDED_PENALTY
    )
    max_exact_rows = MAX_EXACT_ROWS + _EXTRA_EXACT_ROWS_PER_CLASS * class_count
    with track_percentage("Fitting the classifier") as advance:
        fit = store.fit_ridge(
            class_count=class_count,
            labels=targets.labels.tolist(),
            penalties=(penalty / row_weights).tolist(),
            folds=targets.fold_indices.tolist(),
            is_mined=targets.is_mined.tolist(),
            max_exact_rows=min(max_exact_rows, _MAX_ROWS_IN_MEMORY),
            seed=seed,
            on_progress=advance,
        )
    return LinearHead(fit["weights"], fit["biases"], fit["held_out_scores"])


def fit_nearest_mean(store: _native.VectorStore, targets: RowTargets) -> LinearHead:
    """The nearest class mean m is the one that maximises m·x − ‖m‖²/2."""
    folds = targets.fold_indices
    one_hot = targets.labels == np.arange(targets.class_count)[:, None]

    def fit_means(mask: Array | bool) -> tuple[Float32Array, Float32Array]:
        weights = one_hot * targets.normalise_weights(mask)
        blocks = batched(range(len(store)), _BLOCK_ROWS)
        products = (
            _native.multiply_matrices(to_float32(weights[:, rows]), store.read_rows(rows))
            for rows in blocks
        )
        means = to_float32(sum(products))
        return means, -(means**2).sum(axis=1) / 2

    scores = np.full(one_hot.T.shape, np.nan, np.float32)
    for fold in np.unique(folds[(folds >= 0) & ~targets.is_mined]):
        rows = np.flatnonzero((folds == fold) & ~targets.is_mined)
        scores[rows] = _compute_scores(store, rows, *fit_means((folds != fold) & (folds >= 0)))
    return LinearHead(*fit_means(True), scores)


def build_summed_score_head(
    store: _native.VectorStore, targets: RowTargets, extractor: FeatureExtractor
) -> LinearHead:
    """Score each class by the sum of its own patch detectors' features. Nothing is fitted."""
    feature_classes = []
    for encoder in extractor.encoders:
        if not encoder.patches:
            raise ValueError("a summed score needs every part to be patches, which have classes")
        feature_classes.append(np.resize(encoder.patches.classes, encoder.length))
    one_hot = np.concatenate(feature_classes) == np.arange(targets.class_count)[:, None]
    standardisation = store.compute_standardisation()
    weights = to_float32(one_hot / standardisation["scales"])
    biases = to_float32((one_hot * standardisation["mean"]).sum(axis=1))
    scores = _compute_scores(store, np.arange(len(store)), weights, biases)
    scores[(targets.fold_indices < 0) | targets.is_mined] = np.nan
    return LinearHead(weights, biases, scores)


def _compute_scores(
    store: _native.VectorStore, rows: IndexArray, weights: Float32Array, biases: Float32Array
) -> Float32Array:
    blocks = batched(rows.tolist(), _BLOCK_ROWS)
    products = [_native.multiply_matrices(store.read_rows(block), weights.T) for block in blocks]
    return np.vstack(products) + biases


def apply_multivariate_shrinkage(
    head: LinearHead, rows: IndexArray, labels: IndexArray, weights: Array
) -> LinearHead:
    """Mix the scores of `head`. `labels` and `weights` belong to its held-out `rows`, and the
    weights sum to the effective sample size.
    """
    scores, class_count = head.held_out_scores[rows], len(head.biases)
    means = to_float32(np.average(scores, axis=0, weights=weights))
    covariance = np.cov(scores.T, aweights=weights, bias=True) + 1e-9 * np.eye(class_count)
    # A class without held-out photos has a tiny variance, which would magnify its scores.
    absent_classes = np.setdiff1d(np.arange(class_count), labels)
    mean_variance = np.delete(covariance.diagonal(), absent_classes).mean()
    covariance[absent_classes] = covariance[:, absent_classes] = 0
    covariance[absent_classes, absent_classes] = mean_variance
    class_size = weights.sum() / class_count
    coefficient = min(1.0, _MIXING_GAIN * class_size / (class_size + _MIXING_PRIOR_PHOTOS))

    def weigh_correct_rows(matrix: Float32Array) -> Array:
        predicted = _native.multiply_matrices(scores - means, matrix).argmax(axis=1)
        return weights * (predicted == labels)

    mixing = _compute_mixing_matrix(covariance, coefficient)
    for factor in (0.5, 0.2, 0):
        candidate = _compute_mixing_matrix(covariance, factor * coefficient)
        gains = weigh_correct_rows(candidate) - weigh_correct_rows(mixing)
        if gains.sum() > np.linalg.norm(gains):
            mixing = candidate
    return LinearHead(
        _native.multiply_matrices(mixing.T, head.weights),
        (head.biases - means) @ mixing + means.mean(),
        _native.multiply_matrices(head.held_out_scores - means, mixing) + means.mean(),
    )


def _compute_mixing_matrix(covariance: Array, coefficient: float) -> Float32Array:
    deviations = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(deviations, deviations)
    mixing = (1 - coefficient) * np.eye(len(covariance)) + coefficient * correlation
    mixing /= deviations[:, None] ** coefficient

    def compute_mixed_deviations() -> Array:
        return np.sqrt((covariance @ mixing * mixing).sum(axis=0))

    mixing /= compute_mixed_deviations() ** (_RESCALING_EXPONENT * coefficient)
    return to_float32(mixing * deviations.mean() / compute_mixed_deviations().mean())
