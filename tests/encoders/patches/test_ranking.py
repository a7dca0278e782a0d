import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy
from veduta.encoders.patches.ranking import (
    compute_rank_curves,
    fit_score_normalisation,
    select_diverse_detectors,
)


@given(st.integers(2, 5), st.integers(1, 4), st.integers(1, 12), st.integers(0, 10**6))
def test_rank_curves_match_their_definitions(class_count, match_count, max_rank, seed):
    rng, labels = np.random.default_rng(seed), np.arange(class_count).repeat(7)
    scores = rng.normal(size=(len(labels), match_count, 3)).astype(np.float32)
    scores[0] = -np.inf
    entropies, is_eligible = compute_rank_curves(scores, labels, 1, max_rank, "entropy")
    impurities, _ = compute_rank_curves(scores, labels, 1, max_rank, "impurity")
    for detector in range(3):
        pairs = zip(scores[:, :, detector].ravel(), labels.repeat(match_count), strict=True)
        top = [label for _, label in sorted(pairs, reverse=True)[:max_rank]]
        histograms = [
            np.bincount(top[:rank], minlength=class_count) for rank in range(1, max_rank + 1)
        ]
        assert entropies[detector] == pytest.approx(
            [entropy(row, base=2) for row in histograms], abs=1e-9
        )
        assert impurities[detector] == pytest.approx([1 - row[1] / row.sum() for row in histograms])
        assert is_eligible[detector] == (histograms[-1][1] == histograms[-1].max())


def test_selection_ranks_near_duplicates_last():
    similarities = np.eye(4, dtype=np.float32)
    similarities[[2, 0], [0, 2]] = 0.9
    order = np.array([2, 0, 3, 1])
    assert select_diverse_detectors(order, similarities, 2, 0.5).tolist() == [2, 3]
    assert select_diverse_detectors(order, similarities, 9, 0.5).tolist() == [2, 3, 1, 0]


def test_score_normalisation_calibrates_the_sums_of_classes():
    # Class 0's detectors also fire on class 1, so uncalibrated sums misclassify class 1.
    rng, labels, detector_labels = np.random.default_rng(0), np.arange(900) % 3, np.arange(30) // 10
    strengths = np.array([[1, 0, 0], [1, 0.8, 0], [0, 0, 3]])
    scores = (
        rng.normal(strengths[labels][:, detector_labels], 0.5) * rng.uniform(1, 9, 30)
        + detector_labels
    )

    def compute_accuracy(means, divisors):
        sums = ((scores - means) / divisors).reshape(900, 3, 10).sum(axis=2)
        return np.mean(sums.argmax(axis=1) == labels)

    calibrated = compute_accuracy(
        *fit_score_normalisation(scores, np.zeros(scores.shape, bool), detector_labels, labels)
    )
    assert calibrated > 0.98 > compute_accuracy(scores.mean(axis=0), scores.std(axis=0))
