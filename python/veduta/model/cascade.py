"""The confidence threshold under which a cascade's first stage defers a photo to its final stage.

A held-out photo's regret is the accuracy that is lost if the first stage does not defer it. That
stage accepts photos in order of confidence while their total regret, as a fraction of all photos,
is within a tolerance. Regret is the mean of the observed and the expected loss, which halves the
noise.
"""

import numpy as np

from veduta import _native
from veduta.model.calibration import compute_balanced_weights
from veduta.model.stage import FittedStage
from veduta.runtime.arrays import Array, IndexArray

_MAX_ACCURACY_LOSS = 0.0015
# It exceeds every confidence.
_DEFER_ALL_THRESHOLD = 2.0


def compute_deferral_threshold(
    confidences: Array, regrets: Array, weights: Array, tolerance: float
) -> float:
    """Return the lowest `confidences` value at which the regret stays within `tolerance`."""
    order = np.argsort(-confidences, kind="stable")
    losses = np.maximum.accumulate(np.cumsum((weights * regrets)[order])) / weights.sum()
    return float(confidences[order][losses <= tolerance].min(initial=1))


def fit_cascade(
    first: FittedStage, final: FittedStage, labels: IndexArray, duplicate_group_ids: IndexArray
) -> tuple[_native.Stage, FittedStage]:
    """Return the `first` stage with its threshold, and `final` with the held-out predictions of
    the whole cascade. `labels` and `duplicate_group_ids` have one value per training photo.
    """
    indices, first_rows, final_rows = np.intersect1d(
        first.held_out_indices, final.held_out_indices, return_indices=True
    )
    if not len(indices):
        return first.stage.with_cascade_threshold(_DEFER_ALL_THRESHOLD), final
    labels, is_ood = labels[indices], first.is_ood[first_rows]
    first_probabilities = first.probabilities[first_rows]
    final_probabilities = final.probabilities[final_rows]
    confidences, predicted = first_probabilities.max(axis=1), first_probabilities.argmax(axis=1)
    observed_loss = (final_probabilities.argmax(1) == labels).astype(float) - (predicted == labels)
    expected_loss = final_probabilities.max(1) - final_probabilities[range(len(labels)), predicted]
    regrets = np.where(is_ood, 0, (observed_loss + expected_loss) / 2)
    weights = compute_balanced_weights(labels, duplicate_group_ids[indices])
    threshold = compute_deferral_threshold(confidences, regrets, weights, _MAX_ACCURACY_LOSS)
    # A prediction that the first stage would flag as unsure is always deferred.
    threshold = max(threshold, first.stage.min_confidence)
    is_deferred = is_ood | (confidences < threshold)
    is_unsure = is_deferred & final.is_unsure[final_rows]
    return first.stage.with_cascade_threshold(threshold), final._replace(
        held_out_indices=indices,
        probabilities=np.where(is_deferred[:, None], final_probabilities, first_probabilities),
        is_unsure=is_unsure,
        is_ood=is_deferred & final.is_ood[final_rows],
        unsure_rate=float(is_unsure.mean()),
        deferral_rate=float(is_deferred.mean()),
    )
