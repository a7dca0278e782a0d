import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.utils.estimator_checks import parametrize_with_checks
from veduta import OccludedBackground, hsv_histograms, read_image

# Each maps a generator and the shapes (prototypes, bins) and (rows, bins) to the prototypes, their
# noise deviation and the foreground values.
DISTRIBUTIONS = {
    "uniform": lambda rng, b, t: (rng.uniform(0.2, 0.8, b), 0.03, rng.random(t)),
    "broad": lambda rng, b, t: (rng.random(b), 0.01, np.abs(rng.normal(0.5, 0.8, t))),
    "counts": lambda rng, b, t: (rng.uniform(50, 400, b), 15, rng.uniform(0, 1000, t)),
    "tiny": lambda rng, b, t: (rng.uniform(2e-7, 8e-7, b), 2e-8, rng.uniform(0, 1e-6, t)),
    "skewed": lambda rng, b, t: (rng.uniform(0.2, 0.8, b), 0.01, rng.exponential(0.5, t)),
    "sparse": lambda rng, b, t: (rng.dirichlet([0.3] * b[1], b[0]), 0.005, rng.uniform(0, 0.5, t)),
    "low contrast": lambda rng, b, t: (rng.dirichlet([2] * b[1], b[0]), 0.002, rng.random(t)),
}


def generate_rows(
    distribution="uniform", prototype_count=4, bins=24, row_count=800, occlusion_rate=0.2, seed=0
):
    """Return occluded rows, and their true prototypes, labels and masks."""
    rng = np.random.default_rng(seed)
    prototypes, noise, foreground = DISTRIBUTIONS[distribution](
        rng, (prototype_count, bins), (row_count, bins)
    )
    labels, masks = (
        rng.integers(prototype_count, size=row_count),
        rng.random((row_count, bins)) >= occlusion_rate,
    )
    values = np.where(masks, rng.normal(prototypes[labels], noise), foreground)
    return values.clip(0), prototypes, labels, masks


def match_prototypes(expected, actual):
    """Return the mean error of the optimal assignment, and its permutation of `actual`."""
    errors = np.sqrt(((expected[:, None] - actual) ** 2).mean(axis=2))
    pairs = linear_sum_assignment(errors)
    return errors[pairs].mean(), pairs[1]


@pytest.fixture(scope="module")
def model_and_rows():
    rows = generate_rows()[0]
    return OccludedBackground(4).fit(rows), rows


@given(
    st.sampled_from(list(DISTRIBUTIONS)),
    st.integers(1, 7),
    st.integers(1, 40),
    st.integers(7, 200),
    st.booleans(),
    st.integers(0, 10**6),
)
def test_free_energy_is_non_increasing(
    distribution, prototype_count, bins, row_count, use_masks, seed
):
    rows = generate_rows(distribution, 3, bins, row_count, seed=seed)[0]
    settings = {"n_init": 1, "use_masks": use_masks, "random_state": seed}
    energy = (
        OccludedBackground(prototype_count, max_iter=15, tol=0, **settings).fit(rows).free_energy_
    )
    assert len(energy) == 16
    assert np.diff(energy).max() <= 1e-5 * rows.size
    assert (
        np.diff(OccludedBackground(prototype_count, **settings).fit(rows).free_energy_) <= 0
    ).all()


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("prototype_count", "bins"), [(3, 16), (6, 34), (8, 128)])
@pytest.mark.slow
def test_fit_recovers_occluded_prototypes_better_than_a_gaussian_mixture(
    distribution, prototype_count, bins
):
    rows, prototypes, _, masks = generate_rows(distribution, prototype_count, bins, 1500, seed=bins)
    model = OccludedBackground(
        prototype_count, max_iter=50, tol=1e-4, n_init=3, random_state=0
    ).fit(rows)
    gaussians = GaussianMixture(prototype_count, covariance_type="diag", random_state=0)
    means = gaussians.fit(rows / rows.max()).means_ * rows.max()
    assert (
        match_prototypes(prototypes, model.prototypes_)[0]
        < match_prototypes(prototypes, means)[0] / 3
    )
    assert roc_auc_score(masks[:300].ravel(), model.masks(rows[:300]).ravel()) > 0.9


def test_fit_recovers_a_rare_prototype_and_the_peculiarity_maps():
    rng = np.random.default_rng(0)
    prototypes, peculiarity = rng.uniform(0.2, 0.8, (3, 30)), rng.choice([0.5, 0.95], (3, 30))
    labels = rng.choice(3, 4000, p=[0.7, 0.27, 0.03])
    is_salient = rng.random((4000, 30)) < peculiarity[labels]
    rows = np.where(is_salient, rng.normal(prototypes[labels], 0.01), rng.random((4000, 30)))
    model = OccludedBackground(3).fit(rows)
    order = match_prototypes(prototypes, model.prototypes_)[1]
    assert adjusted_rand_score(labels, model.predict(rows)) > 0.99
    assert model.weights_[order] == pytest.approx([0.7, 0.27, 0.03], abs=0.02)
    assert np.abs(model.peculiarity_[order] - peculiarity).mean() < 0.04


def test_model_without_masks_matches_a_diagonal_gaussian_mixture():
    rng = np.random.default_rng(0)
    means, deviations = rng.uniform(2, 4, (3, 5)), rng.uniform(0.2, 0.45, (3, 5))
    labels = rng.choice(3, 3000, p=[0.5, 0.3, 0.2])
    rows = rng.normal(means[labels], deviations[labels])
    settings = {"tol": 1e-7, "max_iter": 300, "n_init": 3, "random_state": 0}
    actual = OccludedBackground(3, use_masks=False, **settings).fit(rows)
    expected = GaussianMixture(3, covariance_type="diag", **settings).fit(rows)
    order = match_prototypes(expected.means_, actual.prototypes_)[1]
    assert actual.prototypes_[order] == pytest.approx(expected.means_, abs=1e-3)
    assert actual.deviations_[order] ** 2 == pytest.approx(expected.covariances_, abs=1e-3)
    assert actual.predict_proba(rows)[:, order] == pytest.approx(
        expected.predict_proba(rows), abs=5e-3
    )
    assert actual.score(rows) == pytest.approx(expected.score(rows), abs=1e-4)
    assert actual.description_length(rows) == pytest.approx(expected.bic(rows) / 2, abs=0.5)
    assert (actual.masks(rows) > 0.9999).all()


def test_inference_matches_the_equations(model_and_rows):
    model, rows = model_and_rows
    values, alpha = rows[:, None], model.peculiarity_
    background = alpha * norm.pdf(values, model.prototypes_, model.deviations_)
    occluded = (1 - alpha) * norm.pdf(values, model.foreground_mean_, model.foreground_deviation_)
    joint = np.log(model.weights_) + np.log(background + occluded).sum(axis=2)
    assert np.allclose(model.score_samples(rows), logsumexp(joint, axis=1), atol=1e-3)
    assert np.allclose(model.masks(rows, True), background / (background + occluded), atol=1e-4)
    assert model.free_energy_[-1] == pytest.approx(-logsumexp(joint, axis=1).sum(), rel=1e-5)
    ratios = model.foreground_deviation_ / np.ptp(rows)
    assert ((ratios > 0.599) & (ratios < 1.001)).all()


@pytest.mark.parametrize(
    ("prototype_count", "distribution"), [(1, "uniform"), (3, "sparse"), (5, "counts")]
)
def test_description_length_finds_the_number_of_prototypes(prototype_count, distribution):
    model = OccludedBackground("mdl", max_prototypes=7).fit(
        generate_rows(distribution, prototype_count)[0]
    )
    assert model.n_prototypes_ == prototype_count


def test_fitting_to_samples_recovers_the_model(model_and_rows):
    model = model_and_rows[0]
    rows, labels = model.sample(3000)
    assert (model.predict(rows) == labels).mean() > 0.99
    assert np.bincount(labels) / 3000 == pytest.approx(model.weights_, abs=0.03)
    assert match_prototypes(model.prototypes_, clone(model).fit(rows).prototypes_)[0] < 0.005


def test_restarts_keep_the_best_fit_on_any_thread_count():
    rows = generate_rows("skewed", 8, row_count=3000)[0]
    single_start = OccludedBackground(5, n_init=1).fit(rows)
    serial, parallel = (OccludedBackground(5, n_jobs=n_jobs).fit(rows) for n_jobs in (1, 2))
    assert serial.free_energy_[-1] <= single_start.free_energy_[-1]
    assert np.array_equal(serial.prototypes_, parallel.prototypes_)


def test_pickling_preserves_predictions(model_and_rows):
    model, rows = model_and_rows
    expected = model.predict_proba(rows)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict_proba(rows), expected)


def test_real_prototypes_keep_most_of_their_mass(data):
    paths = sorted(data("scene8/train").rglob("*.jpg"))[::8]
    model = OccludedBackground().fit([hsv_histograms(read_image(path)) for path in paths])
    assert model.weights_ @ model.prototypes_.sum(axis=1) > 0.7


@pytest.mark.parametrize("use_masks", [True, False])
@pytest.mark.parametrize(
    "rows",
    [
        np.zeros((20, 5)),
        np.full((6, 1), 1e9),
        np.tile([0.2, 0.3, 0.5], (30, 1)),
        np.eye(2, dtype=bool).repeat(10, axis=0),
        np.c_[generate_rows()[0], np.zeros(800), np.ones(800)],
        np.r_[generate_rows()[0], np.full((1, 24), 1e11)],
        hsv_histograms(np.full((40, 40, 3), (200, 30, 30), np.uint8)),
        hsv_histograms(np.random.default_rng(0).integers(256, size=(40, 40), dtype=np.uint8)),
    ],
    ids=["zeros", "one bin", "identical", "emptied", "constant", "outlier", "one colour", "grey"],
)
def test_degenerate_rows_give_finite_results(rows, use_masks):
    model = OccludedBackground(use_masks=use_masks).fit(rows)
    parameters = model.weights_, model.prototypes_, model.deviations_, model.peculiarity_
    results = model.score_samples(rows), model.masks(rows), model.sample(5)[0], model.free_energy_
    assert all(np.isfinite(values).all() for values in (*parameters, *results))
    assert model.predict_proba(rows + 1e6).sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1.0, np.nan]] * 9, "NaN"),
        ([[1.0, np.inf]] * 9, "infinity"),
        ([[1, -2]] * 9, "negative count -2"),
        ([[1, 2]] * 5, "5 rows cannot fit 6 prototypes"),
        ([[1e20, 1]] * 9, "scale it"),
        ([1, 2, 3], "one histogram per row"),
        (np.zeros((0, 4)), "one histogram per row"),
    ],
)
def test_fit_rejects_invalid_rows(rows, message):
    with pytest.raises(ValueError, match=message):
        OccludedBackground().fit(rows)


@pytest.mark.parametrize(
    "setting",
    [
        {"n_prototypes": 0},
        {"n_prototypes": "auto"},
        {"tol": -1},
        {"min_deviation": 0},
        {"n_init": 0},
    ],
)
def test_fit_rejects_invalid_parameters(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        OccludedBackground(**setting).fit(generate_rows()[0])


def test_predict_requires_a_fitted_model_and_matching_bin_count(model_and_rows):
    with pytest.raises(NotFittedError):
        OccludedBackground().predict(model_and_rows[1])
    with pytest.raises(ValueError, match="24"):
        model_and_rows[0].predict(np.ones((2, 5)))


@parametrize_with_checks([OccludedBackground(2), OccludedBackground("mdl", use_masks=False)])
def test_occluded_background_passes_estimator_checks(estimator, check):
    check(estimator)
