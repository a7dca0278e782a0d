"""Temperature scaling of held-out scores s, and the confidence threshold for `unsure`.

    probabilities = softmax(β (s + offsets))

Least squares shrinks a rare class's scores towards the other classes', though it ranks photos well.
The offsets undo that. They and β minimise the class-balanced log loss, with a normal prior on each
β·offset, and with the label smoothing of Platt's method, which keeps β finite.
"""

from typing import NamedTuple

import numpy as np

from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32

# Confident predictions must be 95% correct, so held-out ones must reach 96% with a margin.
_MAX_ERROR_RATE = 0.04
_ERROR_Z_SCORE = 1.6
_CONFIDENCE_THRESHOLD_RANGE = (0.7, 0.96)
# A class with fewer groups gets less weight, or its few photos would set the temperature for all.
_MIN_GROUPS_PER_CLASS = 5
_MAX_ITERATIONS = 100
_TOLERANCE = 1e-3


class TemperatureScaling(NamedTuple):
    inverse_temperature: float
    offsets: Float32Array

    def compute_probabilities(self, scores: Array) -> Array:
        return _apply_softmax(self.inverse_temperature * (scores + self.offsets))


def compute_balanced_weights(labels: IndexArray, group_ids: IndexArray) -> Array:
    """Return photo weights that are equal in total for each class, and for each group of a class.
    They sum to the effective sample size.
    """
    pairs, pair_indices, pair_sizes = np.unique(
        np.stack([labels, group_ids]), axis=1, return_inverse=True, return_counts=True
    )
    weights = 1 / np.bincount(pairs[0])[pairs[0]].clip(_MIN_GROUPS_PER_CLASS)
    return (weights * weights.sum() / (weights**2).sum() / pair_sizes)[pair_indices.ravel()]


def fit_temperature_scaling(
    scores: Float32Array, labels: IndexArray, weights: Array, with_offsets: bool
) -> TemperatureScaling:
    """Fit the scaling that best predicts `labels` from held-out `scores` (photos, classes)."""
    one_hot = labels[:, None] == np.arange(scores.shape[1])
    # The prior is that all classes have the same mean score on their negative photos.
    negative_means = (scores * ~one_hot).sum(axis=0, dtype=np.float64) / (~one_hot).sum(axis=0)
    offsets = -negative_means * with_offsets
    # A class without held-out photos is excluded, or the loss would push its offset down.
    is_present = one_hot.any(axis=0)
    centred = to_float32((scores + offsets)[:, is_present])
    centred -= centred.mean(axis=1, keepdims=True)
    deviation = max(float(centred.std()), 1e-6)
    slope, shifts = _minimise_log_loss(
        centred / deviation, one_hot[:, is_present], to_float32(weights), with_offsets
    )
    # Uninformative scores give a small slope, and dividing by it would amplify noise.
    offsets[is_present] += shifts * deviation / max(slope, 1)
    return TemperatureScaling(slope / deviation, to_float32(offsets - offsets.mean()))


def _minimise_log_loss(
    scores: Float32Array, one_hot: Array, weights: Float32Array, with_shifts: bool
) -> tuple[float, Float32Array]:
    """Return the slope and class shifts, by Newton steps on log(slope) and on each shift."""
    class_count = one_hot.shape[1]
    smoothing = 1 / (float(weights.sum()) + 2)
    target_score = (1 - smoothing) * float(weights @ scores[one_hot])
    target_mass = (1 - smoothing) * (weights @ one_hot) + smoothing * weights.sum() / class_count
    slope, shifts = 1.0, np.zeros(class_count, np.float32)
    for _ in range(_MAX_ITERATIONS):
        probabilities = _apply_softmax(slope * scores + shifts)
        means = np.einsum("ij,ij->i", probabilities, scores)
        mean_squares = np.einsum("ij,ij,ij->i", probabilities, scores, scores)
        variance = float(weights @ (mean_squares - means**2))
        slope_step = (target_score - weights @ means) / (slope * variance + 1e-9)
        slope_step = float(np.clip(slope_step, -0.5, 0.5))
        slope = float(np.clip(slope * np.exp(slope_step), 1e-3, 1e3))
        probabilities = _apply_softmax(slope * scores + shifts)
        # Twice its diagonal bounds the Hessian, so all shifts can be updated at once.
        curvature = 2 * weights @ (probabilities * (1 - probabilities)) + 1
        gradient = target_mass - weights @ probabilities - shifts
        shift_steps = with_shifts * (gradient / curvature).clip(-1, 1)
        shifts += shift_steps
        if max(abs(slope_step), np.abs(shift_steps).max()) < _TOLERANCE:
            break
    return slope, shifts


def compute_confidence_threshold(confidences: Array, is_correct: Array, weights: Array) -> float:
    """Return the lowest `confidences` value at which the upper bound on the weighted error rate
    is at most 0.04, clipped to [0.7, 0.96].

    Errors are the mean of the observed and the expected ones, which halves the noise.
    """
    order = np.argsort(-confidences, kind="stable")
    errors = np.cumsum((weights * (2 - confidences - is_correct) / 2)[order])
    upper_bounds = (errors + _ERROR_Z_SCORE * np.sqrt(errors + 0.25)) / np.cumsum(weights[order])
    threshold = confidences[order][upper_bounds <= _MAX_ERROR_RATE].min(initial=1)
    return float(np.clip(threshold, *_CONFIDENCE_THRESHOLD_RANGE))


def _apply_softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
