"""The linear heads and their held-out scores, against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestCentroid
from veduta import _native
from veduta.model import heads

RNG = np.random.default_rng(0)
LABELS = RNG.choice(3, 300, p=[0.6, 0.3, 0.1])
VECTORS = (RNG.normal(size=(300, 400)) + RNG.normal(size=(3, 400))[LABELS] / 4 + 5).astype("f")
FOLDS = np.where(np.arange(300) < 270, np.arange(300) % 5, -1)
TARGETS = heads.RowTargets(LABELS, np.ones(300), FOLDS, np.zeros(300, bool))


@pytest.fixture(params=["exact", "streamed from disk"])
def store(request, monkeypatch):
    max_bytes = 10**9
    if request.param != "exact":
        monkeypatch.setattr(heads, "MAX_EXACT_ROWS", 100)
        max_bytes = 100_000
    block = {"weight": 1, "equalise_variance": False, "supervised": False}
    store = _native.VectorStore([block | {"length": 100}, block | {"length": 300}], max_bytes)
    store.extend(VECTORS)
    return store


def test_ridge_and_its_held_out_scores_match_refitting_in_scikit_learn(store):
    head, vectors = heads.fit_ridge(store, TARGETS, 0.5, seed=0), store.read_rows(range(300))
    targets, weights = 2 * np.eye(3)[LABELS] - 1, 100 / np.bincount(LABELS)[LABELS]

    def compute_reference_scores(mask):
        return Ridge(0.5).fit(vectors[mask], targets[mask], weights[mask]).predict(vectors)

    expected = compute_reference_scores(np.ones(300, bool))
    np.testing.assert_allclose(vectors @ head.weights.T + head.biases, expected, atol=0.02)
    for fold in range(5):
        expected = compute_reference_scores((FOLDS >= 0) & (fold != FOLDS))[fold == FOLDS]
        np.testing.assert_allclose(head.held_out_scores[fold == FOLDS], expected, atol=0.03)
    assert np.isnan(head.held_out_scores[FOLDS < 0]).all()


def test_nearest_mean_matches_scikit_learn(store):
    head, vectors = heads.fit_nearest_mean(store, TARGETS), store.read_rows(range(300))
    expected = NearestCentroid().fit(vectors, LABELS).predict(vectors)
    np.testing.assert_array_equal((vectors @ head.weights.T + head.biases).argmax(axis=1), expected)
    reference = NearestCentroid().fit(vectors[FOLDS > 0], LABELS[FOLDS > 0])
    expected = reference.predict(vectors[FOLDS == 0])
    np.testing.assert_array_equal(head.held_out_scores[FOLDS == 0].argmax(axis=1), expected)


def test_held_out_similarities_exclude_the_fold_of_each_row(store):
    actual = store.compute_held_out_similarities(FOLDS.tolist(), 280)
    for row in (0, 131, 269):
        products = VECTORS[row] * VECTORS[FOLDS[row] != FOLDS].mean(axis=0)
        np.testing.assert_allclose(actual[row], [products[:100].sum(), products[100:].sum()], 1e-4)
    assert actual.shape == (280, 2) and np.isnan(actual[270:]).all()


@pytest.mark.parametrize(("noise", "min_gain"), [(0.5, 0.05), (0.01, -0.02)])
def test_shrinkage_removes_noise_and_does_no_harm_without_it(noise, min_gain):
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(40, 5)), np.arange(4000) % 40
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    vectors = np.hstack([rng.normal(centres[labels], 0.1), rng.normal(0, noise, (4000, 40))])
    # Each class's weights also read one feature that is pure noise.
    weights = np.hstack([centres, np.eye(40)]).astype(np.float32)
    scores = (vectors @ weights.T - 1).astype(np.float32)
    head = heads.LinearHead(weights, np.full(40, -1, np.float32), scores)
    shrunk = heads.apply_multivariate_shrinkage(head, np.arange(2000), labels[:2000], np.ones(2000))
    np.testing.assert_allclose(
        vectors @ shrunk.weights.T + shrunk.biases, shrunk.held_out_scores, atol=1e-4
    )
    before, after = (
        (item.held_out_scores.argmax(axis=1) == labels)[2000:].mean() for item in (head, shrunk)
    )
    assert after > before + min_gain
