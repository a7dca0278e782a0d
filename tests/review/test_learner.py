"""The review's ridge classifier."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from veduta.review.learner import RidgeLearner


def test_scores_and_held_out_scores_match_scikit_learn():
    points = np.random.default_rng(0).normal(0, 0.3, (40, 8)).astype(np.float32)
    rows, labels = np.arange(20), np.arange(20) % 3
    learner = RidgeLearner(points, rows, labels, np.full(40, -1), 3, sample_rows=rows)
    design = np.c_[points, [0.3] * 40]

    def fit_reference(rows):
        return Ridge(0.5, fit_intercept=False).fit(design[rows], np.eye(3)[labels[rows]])

    np.testing.assert_allclose(learner.scores, fit_reference(rows).predict(design), atol=1e-4)
    expected_held_out = fit_reference(rows[1:]).predict(design[:1])
    np.testing.assert_allclose(learner.held_out_scores[:1], expected_held_out, atol=1e-4)
    total_influence = learner.compute_influences(30).sum()
    assert total_influence == pytest.approx(learner.scores[30].max(), abs=1e-4)


def test_informative_batch_avoids_duplicate_points():
    points = np.float32([[1, 0, 0, 0], [0, 1, 0, 0], *[[0, 0, 1, 0]] * 3, *[[0.05, 0, 0, 1]] * 3])
    learner = RidgeLearner(points, np.arange(2), np.arange(2), np.full(8, -1), 2, np.arange(8))
    rows_by_margin = 2 + np.argsort(learner.compute_margins()[2:], stable=True)
    assert rows_by_margin[:2].max() < 5 <= learner.select_informative_batch(rows_by_margin, 2).max()
