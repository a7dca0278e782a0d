"""An exemplar SVM on HOG windows, against scikit-learn's two linear SVMs with the same costs."""

import math
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import veduta
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, LinearSVC
from threadpoolctl import threadpool_limits

from benches.common.datasets import locate_data
from benches.common.timing import Comparison

POSITIVE_COST = 0.5
NEGATIVE_COST = 0.01
WINDOWS_PER_PHOTO = 40


def sample_hog_windows(window_count: int) -> np.ndarray:
    """Return random windows of 8×8 cells from scene15's photos, one flattened window per row."""
    rng, samples = np.random.default_rng(0), []
    paths = rng.permutation(np.array(veduta.find_photos(locate_data("scene15/train"))))
    for path in paths[: math.ceil(window_count / WINDOWS_PER_PHOTO)]:
        windows = sliding_window_view(veduta.hog(path), (8, 8), axis=(0, 1))
        ys, xs = rng.integers(windows.shape[:2], size=(WINDOWS_PER_PHOTO, 2)).T
        samples.append(windows[ys, xs])
    return np.concatenate(samples)[:window_count].reshape(window_count, -1)


def measure_objective(svm, rows: np.ndarray, labels: np.ndarray) -> float:
    """Fit `svm`, and return its primal objective."""
    weights = svm.fit(rows, labels).coef_[0].astype(float)
    margins = (2 * labels - 1) * (rows @ weights + svm.intercept_[0])
    costs = np.where(labels, POSITIVE_COST, NEGATIVE_COST)
    return weights @ weights / 2 + costs @ (1 - margins).clip(0)


def generate_comparisons() -> Iterator[Comparison]:
    windows = sample_hog_windows(10_100)
    svm = veduta.ExemplarSVM(POSITIVE_COST, NEGATIVE_COST, n_jobs=1)
    costs = {1: POSITIVE_COST, 0: NEGATIVE_COST}
    baselines = {
        "scikit-learn's linear `SVC`": SVC(kernel="linear", class_weight=costs),
        # LinearSVC penalises the bias, which a larger `intercept_scaling` mostly cancels.
        "scikit-learn's `LinearSVC`": LinearSVC(
            loss="hinge", class_weight=costs, intercept_scaling=10, tol=1e-2, random_state=0
        ),
    }
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for positive_count, negative_count in (1, 1000), (1, 10_000), (10, 2000):
            rows = np.vstack([windows[:positive_count], windows[100 : 100 + negative_count]])
            labels = np.repeat([1, 0], [positive_count, negative_count])
            for baseline_name, baseline in baselines.items():
                yield Comparison(
                    f"Exemplar SVM: {positive_count} against {negative_count:,} HOG windows",
                    partial(svm.fit, rows, labels),
                    baseline_name,
                    partial(baseline.fit, rows, labels),
                    quality=f"objective {measure_objective(svm, rows, labels):.5f} "
                    f"against {measure_objective(baseline, rows, labels):.5f}",
                    is_headline=negative_count == 1000 and isinstance(baseline, SVC),
                )
