import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks
from veduta import ExemplarSVM


def generate_problem(positive_count, negative_count, feature_count, seed=0):
    labels = np.repeat([1, 0], [positive_count, negative_count])
    rows = (
        np.random.default_rng(seed).normal(size=(len(labels), feature_count))
        + 0.3 * labels[:, None]
    )
    return rows.astype(np.float32), labels


def compute_objective(svm, rows, labels, costs=(0.5, 0.01)):
    weights = svm.coef_[0].astype(float)
    margins = (2 * labels - 1) * (rows @ weights + svm.intercept_[0])
    return weights @ weights / 2 + np.where(labels, *costs) @ (1 - margins).clip(0)


def fit_libsvm(rows, labels, costs=(0.5, 0.01)):
    return SVC(kernel="linear", tol=1e-6, class_weight={1: costs[0], 0: costs[1]}).fit(rows, labels)


@given(
    st.integers(1, 12),
    st.integers(1, 400),
    st.integers(1, 80),
    st.sampled_from([0.01, 0.2, 1, 3]),
    st.sampled_from([(0.5, 0.01), (0.1, 0.1), (2, 0.001)]),
    st.integers(0, 10**6),
)
@example(9, 1, 20, 1, (2, 0.001), 4)
@example(8, 3, 21, 3, (2, 0.001), 20)
@example(3, 305, 1, 0.01, (0.5, 0.01), 852258)
def test_exemplar_svm_reaches_the_libsvm_optimum(
    positive_count, negative_count, feature_count, scale, costs, seed
):
    rows, labels = generate_problem(positive_count, negative_count, feature_count, seed)
    rows *= scale
    actual, expected = ExemplarSVM(*costs).fit(rows, labels), fit_libsvm(rows, labels, costs)
    optimum = compute_objective(expected, rows, labels, costs)
    assert compute_objective(actual, rows, labels, costs) <= optimum * 1.001 + 1e-4 * costs[0]
    assert np.allclose(actual.coef_, expected.coef_, atol=2e-3)


@pytest.mark.parametrize("shape", [(1, 3000, 1984), (200, 1500, 40)])
def test_exemplar_svm_matches_libsvm_after_many_mining_rounds(shape):
    rows, labels = generate_problem(*shape)
    actual, expected = ExemplarSVM().fit(rows, labels), fit_libsvm(rows, labels)
    assert np.allclose(actual.decision_function(rows), expected.decision_function(rows), atol=5e-3)


def test_exemplar_svm_is_invariant_to_translation():
    rows, labels = generate_problem(1, 500, 50)
    centred, shifted = ExemplarSVM().fit(rows, labels), ExemplarSVM().fit(rows + 1000, labels)
    assert np.allclose(centred.coef_, shifted.coef_, atol=1e-3)
    assert np.allclose(
        centred.decision_function(rows), shifted.decision_function(rows + 1000), atol=5e-3
    )


def test_exemplar_svm_gives_a_constant_score_on_identical_rows():
    rows, labels = np.ones((300, 4)), np.arange(300) == 0
    assert ExemplarSVM().fit(rows, labels).decision_function(rows) == pytest.approx(-1)


def test_exemplar_svm_converges_or_raises_on_large_overlapping_rows():
    rows, labels = generate_problem(3, 1000, 3)
    # The optimum is a constant score, at a hinge loss of 2 per positive.
    rows[:3] *= 0.1
    objective = compute_objective(ExemplarSVM().fit(30 * rows, labels), 30 * rows, labels)
    assert objective == pytest.approx(3, abs=0.01)
    with pytest.raises(ValueError, match="scale the rows down"):
        ExemplarSVM().fit(1e5 * rows, labels)


def test_exemplar_svm_terminates_with_a_tolerance_below_float32_precision():
    rows, labels = generate_problem(3, 800, 30)
    objective = compute_objective(ExemplarSVM(tol=1e-15).fit(rows, labels), rows, labels)
    assert objective == pytest.approx(
        compute_objective(fit_libsvm(rows, labels), rows, labels), rel=1e-4
    )


def test_exemplar_svm_is_invariant_to_thread_count():
    rows, labels = generate_problem(20, 2000, 100)
    serial, parallel = (ExemplarSVM(n_jobs=n_jobs).fit(rows, labels) for n_jobs in (1, 2))
    assert np.array_equal(serial.coef_, parallel.coef_)


@pytest.mark.parametrize(
    ("settings", "rows", "labels", "message"),
    [
        ({}, [[1], [2]], [1, 1], "1 class"),
        ({}, [[1], [2], [3]], [0, 1, 2], "3 class"),
        ({}, [[1], [np.nan]], [0, 1], "NaN"),
        ({}, [[1], [1e30]], [0, 1], "too large"),
        ({}, np.ones((20_002, 1)), np.arange(20_002) > 0, "ordinary linear SVM"),
        ({"C_negative": 0}, [[1], [2]], [0, 1], "C_negative"),
    ],
)
def test_exemplar_svm_rejects_invalid_input(settings, rows, labels, message):
    with pytest.raises(ValueError, match=message):
        ExemplarSVM(**settings).fit(rows, labels)


@parametrize_with_checks([ExemplarSVM()])
def test_exemplar_svm_passes_estimator_checks(estimator, check):
    check(estimator)
