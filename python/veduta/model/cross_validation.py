"""Grouped cross-validation: the folds, and the accuracy estimate from held-out predictions.

Accuracy is the mean over classes. Its 95% interval is Korn and Graubard's: Wilson's interval at the
effective sample size that gives the observed variance between groups, reduced further if there are
few groups. The accuracy of a class without held-out photos may be anywhere from 0 to 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from veduta.data.duplicates import group_by_key, merge_groups_by_key
from veduta.data.scan import DatasetScan
from veduta.data.splits import assign_folds
from veduta.images.sources import Photo
from veduta.model.evaluation import compute_wilson_interval
from veduta.runtime.arrays import Array, IndexArray

# Training on 95% of the photos costs no measurable accuracy.
_MAX_FOLDS = 20
_MIN_HELD_OUT_PHOTOS = 20
_Z_SCORE = 1.96
# Folds share training photos, so their errors vary more than independent ones would (Bates, Hastie
# and Tibshirani 2024). The factor was measured on training photos.
_VARIANCE_INFLATION = 1.3


@dataclass(frozen=True, eq=False)
class FoldAssignment:
    """The arrays have one value per photo. `fold_indices` is −1 for a pseudo-labelled photo. No
    group spans two folds. A duplicate group holds near-duplicates and the photos of one burst.

    If most classes have a single group, groups are split so that calibration has held-out data.
    `is_independent` is then false, and the folds cannot estimate accuracy on new scenes.
    """

    fold_indices: IndexArray
    group_ids: IndexArray
    duplicate_group_ids: IndexArray
    fold_count: int
    is_independent: bool

    def select_photos(self, indices: IndexArray) -> FoldAssignment:
        return replace(
            self,
            fold_indices=self.fold_indices[indices],
            group_ids=self.group_ids[indices],
            duplicate_group_ids=self.duplicate_group_ids[indices],
        )


@dataclass(frozen=True, eq=False)
class HeldOutPredictions:
    """Cross-validated predictions, with a row for each of `photos`. `labels` are class indices.
    `training_photos` are all the training photos, in the order of the model's digests.
    """

    photos: list[Photo]
    labels: IndexArray
    probabilities: Array
    unsure: Array
    training_photos: Sequence[Photo] = ()


def split_into_folds(
    scan: DatasetScan,
    labels: IndexArray,
    groups: Array | None,
    is_pseudo_labelled: Array,
    rng: np.random.Generator,
) -> FoldAssignment:
    """Assign folds by the coarsest grouping under which enough classes have two groups: the
    user's `groups`, bursts, near-duplicates or identical files.
    """
    labelled = np.flatnonzero(~is_pseudo_labelled)
    files = group_by_key(map(bytes, scan.digests))
    duplicates, bursts = scan.duplicate_group_ids, scan.find_burst_groups(labels, labelled)
    sites = bursts if groups is None else merge_groups_by_key(bursts, groups.tolist())

    groupings = [(sites, bursts), (bursts, bursts), (duplicates, duplicates), (files, files)]
    counts = [count_groups_per_class(labels[labelled], ids[labelled]) for ids, _ in groupings]
    testable_counts = np.array([(group_counts > 1).sum() for group_counts in counts])
    min_testable_count = max(testable_counts[-1] / 2, min(2, testable_counts[-1]))
    level = int(np.argmax(testable_counts >= min_testable_count))
    group_ids, duplicate_group_ids = groupings[level]
    # With no more folds than a class has groups, each fold removes about as much of every class.
    group_counts = counts[level][counts[level] > 1]
    fold_count = min(_MAX_FOLDS, int(np.median(group_counts))) if len(group_counts) else 2
    folds = np.full(len(labels), -1)
    folds[labelled] = assign_folds(labels[labelled], None, group_ids[labelled], fold_count, rng)
    return FoldAssignment(folds, group_ids, duplicate_group_ids, fold_count, level == 0)


def count_groups_per_class(
    labels: IndexArray, group_ids: IndexArray, class_count: int = 0
) -> IndexArray:
    return np.bincount(np.unique(np.stack([labels, group_ids]), axis=1)[0], minlength=class_count)


def select_encoder_photos(labels: IndexArray, fold_indices: IndexArray, fraction: float) -> Array:
    """Return the mask of the photos that encoders are fitted on: about `fraction` of the folds,
    and more if a class would be missing. Pseudo-labelled photos serve only a class with no others.
    """
    folds = np.unique(fold_indices[fold_indices >= 0])
    fold_count = min(round(fraction * len(folds)), len(folds) - (fraction < 1))
    mask = np.isin(fold_indices, folds[: max(1, fold_count)])
    for label in np.setdiff1d(labels, labels[mask]):
        in_class = labels == label
        if not mask[in_class].any():
            last_fold = fold_indices[in_class].max()
            mask |= in_class if last_fold < 0 else fold_indices == last_fold
    return mask


def estimate_accuracy(held_out: HeldOutPredictions, folds: FoldAssignment) -> dict[str, Any]:
    """Return the accuracy keys of the training record. `folds` covers only the held-out photos."""
    labels, class_count = held_out.labels, held_out.probabilities.shape[1]
    is_correct = held_out.probabilities.argmax(axis=1) == labels
    class_sizes = np.bincount(labels, minlength=class_count)
    recalls = np.bincount(labels, is_correct, class_count) / class_sizes.clip(1)
    accuracy = interval = None
    if len(labels) >= _MIN_HELD_OUT_PHOTOS:
        accuracy = float(recalls[class_sizes > 0].mean())
        size = _compute_effective_size(is_correct - recalls[labels], accuracy, labels, folds)
        low, high = compute_wilson_interval(accuracy * size, size)
        # The final model trains on every fold, and the error rate falls about as 1/√(photos).
        high = 1 - (1 - high) * (1 - 1 / folds.fold_count) ** 0.5
        tested_fraction = float((class_sizes > 0).mean())
        interval = [tested_fraction * low, tested_fraction * high + 1 - tested_fraction]
    return {
        "held_out_photos": len(labels),
        "class_held_out_accuracy": [
            float(recall) if count else None
            for recall, count in zip(recalls, class_sizes, strict=True)
        ],
        "held_out_accuracy": accuracy,
        "held_out_interval": interval,
    }


def _compute_effective_size(
    residuals: Array, accuracy: float, labels: IndexArray, folds: FoldAssignment
) -> float:
    class_sizes, group_counts = np.bincount(labels), count_groups_per_class(labels, folds.group_ids)
    weights = 1 / (np.count_nonzero(class_sizes) * class_sizes[labels])
    min_size, max_size = (
        float(1 / (np.bincount(group_ids, weights) ** 2).sum())
        for group_ids in (folds.group_ids, folds.duplicate_group_ids)
    )
    # Bessel's correction, since each class's mean was subtracted from its residuals.
    correction = np.sqrt(group_counts / (group_counts - 1).clip(1))[labels]
    variance = (np.bincount(folds.group_ids, weights * residuals * correction) ** 2).sum()
    if variance < 1e-12:
        return min_size / _VARIANCE_INFLATION
    degrees_of_freedom = max(min_size - 1, 1)
    t_quantile = _Z_SCORE + 2.4 / degrees_of_freedom + 3 / degrees_of_freedom**2
    size = accuracy * (1 - accuracy) / variance * (_Z_SCORE / t_quantile) ** 2
    return float(np.clip(size, min_size, max_size)) / _VARIANCE_INFLATION
