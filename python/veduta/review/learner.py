"""The classifier that is refitted after each label: ridge regression on embedded points.

With X the labelled points and a constant column, Y their one-hot labels, and P the one-hot prior
predictions that the review started from, if any:

    W      = (XᵀX + λI)⁻¹ Xᵀ (Y − βP)
    scores = points · W + βP

The prior weight β is the one with the lowest leave-one-out error, which has a closed form. One
round of self-training follows: W is refitted with a sample of the collection added, with its
sharpened scores as targets. That moves decision boundaries into low-density regions. Held-out
scores and influences are those of the first fit, which has no pseudo-labels.

The points with the smallest margins are often similar, and one label would resolve many. Read as a
Gaussian process, the scores of points Z have the covariance V = λ·Z(XᵀX + λI)⁻¹Zᵀ, and a label for
point i reduces the variance of point j by V_ij² / (V_ii + λ), whatever that label is. So a batch is
selected greedily, to minimise the variance of low-margin points (Cohn, Ghahramani and Jordan 1996).
"""

import numpy as np

from veduta import _native
from veduta.model.calibration import TemperatureScaling, fit_temperature_scaling
from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32

_RIDGE_PENALTY = 0.5
_BIAS_FEATURE = 0.3
_PRIOR_WEIGHTS = 1.0, 0.6, 0.3, 0.1, 0.0
# The total weight of the pseudo-labels, as a multiple of that of the labels.
_PSEUDO_LABEL_WEIGHT = 3
_PSEUDO_LABEL_INVERSE_TEMPERATURE = 8
# With fewer labels, the prior weight and the temperature are not fitted, and nothing self-trains.
_MIN_LABELS_FOR_TUNING = 10
_DEFAULT_INVERSE_TEMPERATURE = 3.0
# A batch is selected among this many points with the smallest margins.
_CANDIDATE_COUNT = 300
# A candidate's weight is exp(−margin / _MARGIN_SCALE).
_MARGIN_SCALE = 0.5


class RidgeLearner:
    """Fits `labels` of the `labelled_rows` of `points`, and self-trains on `sample_rows`.

    `priors` has a class index for every point, or −1. `scores` and `predictions` have a row per
    point, and `held_out_scores` a row per label.
    """

    def __init__(
        self,
        points: Float32Array,
        labelled_rows: IndexArray,
        labels: IndexArray,
        priors: IndexArray,
        class_count: int,
        sample_rows: IndexArray,
    ) -> None:
        self._points, self._labelled_rows, self._labels = points, labelled_rows, labels
        design, classes = self._build_design(labelled_rows), np.arange(class_count)
        gram = _RIDGE_PENALTY * np.eye(design.shape[1])
        if len(labels):
            gram += _native.compute_gram(to_float32(design.T))
        self._inverse_gram = np.linalg.inv(gram)
        pseudoinverse = self._inverse_gram @ design.T
        leverages = np.einsum("ij,ji->i", design, pseudoinverse)[:, None]
        one_hot_labels = to_float32(labels[:, None] == classes)
        one_hot_priors = to_float32(priors[labelled_rows, None] == classes)

        def compute_residuals(prior_weight: float) -> Array:
            targets = one_hot_labels - prior_weight * one_hot_priors
            return targets - design @ (pseudoinverse @ targets)

        def compute_held_out_error(prior_weight: float) -> float:
            return np.square(compute_residuals(prior_weight) / (1 - leverages)).sum()

        can_tune, prior_weight = len(labels) >= _MIN_LABELS_FOR_TUNING, _PRIOR_WEIGHTS[0]
        if can_tune and one_hot_priors.any():
            prior_weight = min(_PRIOR_WEIGHTS, key=compute_held_out_error)
        self._residuals = compute_residuals(prior_weight)
        self.held_out_scores = to_float32(one_hot_labels - self._residuals / (1 - leverages))
        targets = one_hot_labels - prior_weight * one_hot_priors
        weights = pseudoinverse @ targets
        has_examples = np.isin(classes, np.r_[labels, priors])
        if can_tune and len(sample_rows := np.setdiff1d(sample_rows, labelled_rows)):
            sample_design = to_float32(self._build_design(sample_rows))
            prior_scores = prior_weight * (priors[sample_rows, None] == classes)
            sample_scores = sample_design @ weights + prior_scores
            odds = has_examples * np.exp(_PSEUDO_LABEL_INVERSE_TEMPERATURE * sample_scores)
            pseudo_targets = odds / odds.sum(axis=1, keepdims=True) - prior_scores
            row_weight = min(1, _PSEUDO_LABEL_WEIGHT * len(labels) / len(sample_rows))
            weights = np.linalg.solve(
                gram + row_weight * _native.compute_gram(to_float32(sample_design.T)),
                design.T @ targets + row_weight * sample_design.T @ pseudo_targets,
            )
        self.scores = _native.multiply_matrices(points, to_float32(weights[:-1]))
        self.scores += to_float32(_BIAS_FEATURE * weights[-1])
        self.scores[priors >= 0, priors[priors >= 0]] += prior_weight
        # A class with neither labels nor priors is never predicted.
        self.scores[:, ~has_examples] = -1
        self.predictions = self.scores.argmax(axis=1)

    def compute_margins(self) -> Float32Array:
        """Return each point's highest score minus its second highest."""
        second, first = np.partition(self.scores, -2, axis=1)[:, -2:].T
        return first - second

    def select_informative_batch(self, rows_by_margin: IndexArray, count: int) -> IndexArray:
        """Return the `count` points to label next, among rows in order of ascending margin."""
        candidates = rows_by_margin[:_CANDIDATE_COUNT]
        design = self._build_design(candidates)
        weights = np.exp(-self.compute_margins()[candidates] / _MARGIN_SCALE)
        covariance = _RIDGE_PENALTY * design @ self._inverse_gram @ design.T
        selected: list[int] = []
        for _ in range(min(count, len(candidates))):
            variances = np.diag(covariance) + _RIDGE_PENALTY
            gains = weights * (weights @ covariance**2) / variances
            gains[selected] = -1
            selected.append(best := int(gains.argmax()))
            covariance -= np.outer(covariance[best], covariance[best] / variances[best])
        return np.r_[candidates[selected], rows_by_margin[_CANDIDATE_COUNT:]][:count]

    def compute_probabilities(self) -> Array:
        """Calibrate `scores` on the labelled points. Most are hard, so this is underconfident."""
        labels = self._labels
        if len(labels) >= _MIN_LABELS_FOR_TUNING and len(np.unique(labels)) > 1:
            weights = np.ones(len(labels))
            scaling = fit_temperature_scaling(self.held_out_scores, labels, weights, False)
        else:
            offsets = np.zeros(self.scores.shape[1], np.float32)
            scaling = TemperatureScaling(_DEFAULT_INVERSE_TEMPERATURE, offsets)
        return scaling.compute_probabilities(self.scores)

    def compute_influences(self, row: int) -> Array:
        """Return each labelled point's contribution to the score of the prediction for `row`."""
        products = self._build_design(self._labelled_rows) @ self._build_design(np.array([row]))[0]
        return products * self._residuals[:, self.predictions[row]] / _RIDGE_PENALTY

    def _build_design(self, rows: IndexArray) -> Array:
        """Return the points at `rows` as float64, with a constant last column."""
        points = self._points[rows].astype(float)
        return np.pad(points, ((0, 0), (0, 1)), constant_values=_BIAS_FEATURE)
