"""Comparing detectors: ranking them on held-out photos, and normalising their scores.

With p_r(y) the fraction of class y among a detector's top r matches, the entropy-rank curve (Juneja
et al. 2013) is H(r) = −Σ_y p_r(y) log₂ p_r(y), and the impurity curve is 1 − p_r(target class). A
lower mean is better. Entropy also rewards a patch that is common to a few classes; impurity does
not. Entropy ignores which class the matches have, so the target must also be the most frequent.

For max pooling, each detector's best score is standardised over the training photos. The sum S_c
over class c's detectors is then calibrated to a_c·S_c + b_c by multinomial logistic regression.
Without that, classes whose patches are common, such as rooms, are seldom predicted.
"""

import numpy as np

from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32

CRITERIA = ("entropy", "impurity")
# It keeps log a_c and b_c near 0 when there are few photos.
_CALIBRATION_PENALTY = 0.5


def compute_rank_curves(
    scores: Float32Array, labels: IndexArray, target_label: int, max_rank: int, criterion: str
) -> tuple[Array, Array]:
    """Return the curves, (detectors, `max_rank`), and which detectors may represent the class.

    `scores` is (photos, matches, detectors), with −∞ for an excluded match. A match is weighted by
    the inverse of its class's photo count.
    """
    flat_scores = scores.reshape(-1, scores.shape[2]).T
    order = np.argsort(-flat_scores, axis=1, stable=True)[:, :max_rank]
    match_labels = labels[order // scores.shape[1]]
    is_valid = np.isfinite(np.take_along_axis(flat_scores, order, 1))
    weights = is_valid / np.bincount(labels)[match_labels]
    totals = weights.cumsum(axis=1).clip(1e-12)

    def compute_fractions(label: int) -> Array:
        return (weights * (match_labels == label)).cumsum(axis=1) / totals

    purity = compute_fractions(target_label)
    is_eligible = purity[:, -1] > 0
    if criterion == "impurity":
        return 1 - purity, is_eligible
    entropy = np.zeros_like(purity)
    for fractions in map(compute_fractions, np.unique(match_labels)):
        entropy -= fractions * np.log2(fractions.clip(1e-12))
        is_eligible &= fractions[:, -1] <= purity[:, -1] + 1e-9
    return entropy, is_eligible


def select_diverse_detectors(
    order: IndexArray, similarities: Float32Array, detector_count: int, max_similarity: float
) -> IndexArray:
    """Return the first `detector_count` of `order`, with near-duplicates moved to the end."""
    selected, skipped = list[int](), list[int]()
    nearest_similarities = np.full(len(order), -np.inf)
    for candidate in order:
        if len(selected) < detector_count and nearest_similarities[candidate] <= max_similarity:
            selected.append(candidate)
            nearest_similarities = np.maximum(nearest_similarities, similarities[candidate])
        else:
            skipped.append(candidate)
    return np.array((selected + skipped)[:detector_count])


def fit_score_normalisation(
    scores: Float32Array, has_positive: Array, detector_labels: IndexArray, labels: IndexArray
) -> Float32Array:
    """Return (2, detectors): the shift to subtract from each best score, and its divisor.

    `scores` is (photos, detectors). `has_positive` marks the photos that a detector was fitted to.
    """
    means, deviations = scores.mean(axis=0), scores.std(axis=0).clip(1e-6)
    classes, class_indices = np.unique(detector_labels, return_inverse=True)
    membership = class_indices[:, None] == np.arange(len(classes))
    sums = np.where(has_positive, 0, (scores - means) / deviations) @ membership.astype(float)
    sum_deviations = sums.std(axis=0).clip(1)
    slopes, offsets = _fit_calibration(sums / sum_deviations, labels[:, None] == classes)
    gains = slopes / sum_deviations
    # A factor common to all classes changes no decision, and keeps values near unit variance.
    divisors = deviations * (gains.mean() / gains)[class_indices]
    shifts = deviations * (offsets / gains / membership.sum(axis=0))[class_indices]
    return to_float32([means - shifts, divisors])


def _fit_calibration(sums: Array, targets: Array) -> tuple[Array, Array]:
    """Return a_c > 0 and b_c for one-hot `targets`, with the classes weighted equally."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    weights = (targets / targets.mean(axis=0)).mean(axis=1, keepdims=True)

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        log_slopes, offsets = parameters.reshape(2, -1)
        scaled_sums = sums * np.exp(log_slopes)
        log_probabilities = log_softmax(scaled_sums + offsets, axis=1)
        errors = weights * (np.exp(log_probabilities) - targets)
        gradient = np.r_[(errors * scaled_sums).sum(axis=0), errors.sum(axis=0)]
        penalty = _CALIBRATION_PENALTY * parameters @ parameters
        loss = penalty - (weights * log_probabilities)[targets].sum()
        return loss, gradient + 2 * _CALIBRATION_PENALTY * parameters

    result = minimize(compute_loss, np.zeros(2 * targets.shape[1]), jac=True, method="L-BFGS-B")
    log_slopes, offsets = result.x.reshape(2, -1)
    return np.exp(log_slopes), offsets
