"""Thresholds for out-of-distribution (OOD) detection. rust/veduta/src/ood.rs defines the score.

Photos of unknown classes overlap the least typical photos of the known ones, so detecting most of
them means flagging about a quarter of the known.
"""

from typing import NamedTuple

import numpy as np

from veduta import _native
from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32

# Of the held-out photos that are flagged, at least this fraction is under its OOD threshold.
_MIN_OOD_FRACTION = 0.88
# If top scores vary by less than this fraction of their mean, classes are distinct enough for a new
# one to stand out. The spreads are then widened, so few known photos fall under the threshold.
_MIN_SCORE_VARIATION = 0.33
_MAX_SPREAD_WIDENING = 4
_MAX_RELATIVE_THRESHOLD = -0.45
# A smaller variation of the similarities, as a fraction of their mean, is rounding error.
_MIN_SIMILARITY_VARIATION = 0.02
# A threshold follows its class's mean only halfway, as a varied class attracts more unknown photos.
_CLASS_MEAN_WEIGHT = 0.5
_PRIOR_PHOTOS = 3
_MIN_REFERENCE_PHOTOS = 4


class OodDetector(NamedTuple):
    """`centres` and `spreads` have one value per encoder, and `thresholds` one per class."""

    centres: list[float]
    spreads: list[float]
    score_spread: float
    thresholds: list[float]


def fit_ood_detector(
    scores: Float32Array,
    similarities: Float32Array,
    labels: IndexArray,
    is_low_confidence: Array,
    is_reference: Array,
    target_rate: float,
) -> tuple[OodDetector, Array, Array]:
    """Fit thresholds at which `target_rate` of photos are OOD or have low confidence.

    The arrays have one row per held-out photo, and `scores` include the class offsets. Statistics
    come from the `is_reference` photos, which no encoder was fitted on: the others' Fisher vectors
    sum to nearly zero, which makes them less similar to each other than new photos are.

    Return the detector, the mask of photos under its thresholds, and the mask of the photos that
    would be unsure if they were new. Its mean is the unsure rate to expect.
    """
    if is_reference.sum() < _MIN_REFERENCE_PHOTOS:
        is_reference = np.ones_like(is_reference)
    margins = (scores.max(axis=1) - scores.mean(axis=1))[is_reference]
    score_spread = float(max(margins.std(), _MIN_SCORE_VARIATION * margins.mean(), 1e-6))
    widening = min(score_spread / (margins.std() + 1e-6), _MAX_SPREAD_WIDENING)
    means, deviations = similarities[is_reference].mean(0), similarities[is_reference].std(0)
    deviations = np.maximum(deviations, _MIN_SIMILARITY_VARIATION * np.abs(means))
    centres, spreads = means.tolist(), to_float32((deviations + 1e-6) * widening).tolist()
    in_distribution = _native.compute_in_distribution_scores(
        scores, similarities, centres, spreads, score_spread
    )

    class_count, overall_mean = scores.shape[1], in_distribution[is_reference].mean()
    labels, residuals = labels[is_reference], in_distribution[is_reference] - overall_mean
    counts = np.bincount(labels, minlength=class_count) + _PRIOR_PHOTOS
    class_shifts = _CLASS_MEAN_WEIGHT * np.bincount(labels, residuals, class_count) / counts
    levels = overall_mean + class_shifts
    relative_scores = in_distribution - levels[scores.argmax(axis=1)]
    # A quantile of few photos is uncertain, and flagging too many is the safer error.
    standard_error = min(0.1, (target_rate * (1 - target_rate) / is_reference.sum()) ** 0.5)
    floored_scores = np.where(is_low_confidence, relative_scores.min(), relative_scores)
    threshold = max(
        np.quantile(floored_scores[is_reference], target_rate + standard_error),
        np.quantile(
            relative_scores[is_reference], _MIN_OOD_FRACTION * target_rate + standard_error
        ),
    )
    threshold = min(threshold, _MAX_RELATIVE_THRESHOLD)
    is_ood = relative_scores < threshold
    detector = OodDetector(centres, spreads, score_spread, to_float32(levels + threshold).tolist())
    # The other photos' scores are biased, so they are flagged by rank at the reference rate.
    other_rows = np.flatnonzero(~is_reference)
    ranked_rows = other_rows[np.argsort(relative_scores[other_rows], stable=True)]
    is_unsure = is_low_confidence | (is_ood & is_reference)
    is_unsure[ranked_rows[: round(is_ood[is_reference].mean() * len(other_rows))]] = True
    return detector, is_ood, is_unsure
