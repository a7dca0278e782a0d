"""Sector histograms against OpenCV, and the occluded model's EM against NumPy and scikit-learn."""

import warnings
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import cv2
import numpy as np
import veduta
from PIL import Image
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits
from veduta import _native
from veduta.encoders.concepts.mixture import BackgroundSettings
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.parallel import limit_threads

from benches.common.datasets import locate_data
from benches.common.timing import Comparison

HSV_RANGES = (0, 180), (0, 256), (0, 256)
ROW_COUNT = 12_800
BIN_COUNT = 128
PROTOTYPE_COUNT = 6
FIT_ITERATION_COUNT = 20
# A native run ends with one extra E-step, which is a small overhead at this many iterations.
EM_ITERATION_COUNT = 10


def compute_opencv_histograms(pixels: np.ndarray, bins: tuple[int, ...], joint: bool) -> np.ndarray:
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
    ys, xs = ([length * edge // 4 for edge in range(5)] for length in pixels.shape[:2])
    counts = []
    for sector in (hsv[slice(*y), slice(*x)] for y in pairwise(ys) for x in pairwise(xs)):
        if joint:
            ranges = sum(HSV_RANGES, ())
            counts.append(cv2.calcHist([sector], [0, 1, 2], None, bins, ranges).ravel())
        else:
            counts += [
                cv2.calcHist([sector], [channel], None, [bins[channel]], HSV_RANGES[channel])
                for channel in range(3)
            ]
    histograms = np.concatenate(counts).reshape(4, 4, -1)
    return histograms / histograms.sum(axis=2, keepdims=True)


def compare_histograms() -> Iterator[Comparison]:
    photo = Image.open(locate_data("bsds500/images/test/100007.jpg"))
    for size in (256, 256), (640, 480), (4000, 3000):
        pixels = np.asarray(photo.resize(size))
        for bins, joint in ((18, 8, 8), False), ((8, 4, 4), True):
            run_veduta = partial(veduta.hsv_histograms, pixels, bins=bins, joint=joint)
            run_baseline = partial(compute_opencv_histograms, pixels, bins, joint)
            intersection = np.minimum(run_veduta(), run_baseline()).sum(axis=2).mean()
            yield Comparison(
                f"4×4 {'joint' if joint else 'concatenated'} HSV histograms of {size[0]}×{size[1]}",
                run_veduta,
                "OpenCV `cvtColor` + `calcHist`",
                run_baseline,
                quality=f"{intersection:.1%} of counts agree (OpenCV rounds hue to 2°)",
                is_headline=size == (640, 480) and not joint,
            )


def run_numpy_iteration(
    rows: np.ndarray, mixture: SerialisedFields
) -> tuple[float, list[np.ndarray]]:
    """Return the free energy and the updated parameters, in float32, for `rows` in [0, 1]."""

    def compute_density(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        peak = np.float32(0.3989423) / deviation
        return peak * np.exp(np.float32(-0.5) / deviation**2 * (rows[:, None] - mean) ** 2)

    def compute_moments(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        total = weights.sum(axis=0)
        mean = np.einsum("tbi,ti->bi", weights, rows) / total
        mean_square = np.einsum("tbi,ti->bi", weights, rows**2) / total
        return total, mean, np.sqrt((mean_square - mean**2).clip(0))

    occlusion = mixture["occlusion"]
    background = occlusion["peculiarity"] * compute_density(mixture["means"], mixture["deviations"])
    foreground = compute_density(occlusion["means"], occlusion["deviations"])
    marginal = background + (1 - occlusion["peculiarity"]) * foreground
    log_joint = np.log(marginal).sum(axis=2) + np.log(mixture["weights"])
    log_likelihoods = logsumexp(log_joint, axis=1, keepdims=True)
    posteriors = np.exp(log_joint - log_likelihoods)
    weights = posteriors[:, :, None] * background / marginal
    total, means, deviations = compute_moments(weights)
    _, foreground_mean, foreground_spread = compute_moments(1 - weights.sum(axis=1, keepdims=True))
    counts = posteriors.sum(axis=0)
    parameters = [means, deviations, foreground_mean, foreground_spread.clip(0.6, 1)]
    parameters += [counts / len(rows), total / counts[:, None]]
    return -log_likelihoods.sum(dtype=float), parameters


def compare_iterations(rows: np.ndarray, description: str, is_headline: bool) -> Comparison:
    initial_settings = BackgroundSettings(PROTOTYPE_COUNT, max_iter=1)
    mixture = initial_settings.fit_mixture(rows, np.random.default_rng(0)).mixture

    def run_native_iterations(iteration_count: int) -> SerialisedFields:
        settings = BackgroundSettings(PROTOTYPE_COUNT, max_iter=iteration_count, tol=0).to_native()
        with limit_threads(1):
            return _native.fit_background(rows, settings, 0, lambda *_: None, mixture)["mixture"]

    _, (expected_means, *_) = run_numpy_iteration(rows, mixture)
    max_difference = np.abs(run_native_iterations(1)["means"] - expected_means).max()
    return Comparison(
        f"{EM_ITERATION_COUNT} EM iterations, {PROTOTYPE_COUNT} {description} prototypes, "
        f"{len(rows):,}×{rows.shape[1]}",
        partial(run_native_iterations, EM_ITERATION_COUNT),
        "The same equations in NumPy, float32",
        lambda: [run_numpy_iteration(rows, mixture) for _ in range(EM_ITERATION_COUNT)],
        quality=f"prototypes within {max_difference:.0e}",
        is_headline=is_headline,
    )


def compare_mixtures() -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    # Rows from a flat Dirichlet have some posterior under every prototype, so none is skipped.
    for bin_count in BIN_COUNT, 34:
        rows = rng.dirichlet(np.ones(bin_count), ROW_COUNT).astype(np.float32)
        yield compare_iterations(rows / rows.max(), "overlapping", bin_count == BIN_COUNT)
    prototypes = rng.uniform(0.2, 0.8, (PROTOTYPE_COUNT, BIN_COUNT))
    rows = rng.normal(prototypes[rng.integers(PROTOTYPE_COUNT, size=ROW_COUNT)], 0.05).clip(0, 1)
    rows = np.where(rng.random(rows.shape) < 0.2, rng.random(rows.shape), rows).astype(np.float32)
    yield compare_iterations(rows, "well-separated", is_headline=False)
    options = {"max_iter": FIT_ITERATION_COUNT, "tol": 0, "n_init": 1, "random_state": 0}
    baseline = GaussianMixture(
        PROTOTYPE_COUNT, covariance_type="diag", init_params="k-means++", **options
    )
    for use_masks in True, False:
        model = veduta.OccludedBackground(PROTOTYPE_COUNT, use_masks=use_masks, n_jobs=1, **options)
        yield Comparison(
            f"A fit of {FIT_ITERATION_COUNT} iterations on the same rows, "
            f"masks {'on' if use_masks else 'off'}",
            partial(model.fit, rows),
            "scikit-learn's diagonal `GaussianMixture`",
            partial(baseline.fit, rows),
            quality=f"log-likelihood {model.fit(rows).score(rows):.1f} "
            f"against {baseline.fit(rows).score(rows):.1f}",
        )


def generate_comparisons() -> Iterator[Comparison]:
    cv2.setNumThreads(1)
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield from compare_histograms()
        yield from compare_mixtures()
