"""Seeds: the windows from which detectors are initialised.

A scorer gives each window of a photo a seed score, where −∞ excludes it. The seeds are the best of
some randomly drawn windows, after non-maximum suppression.
"""

from collections.abc import Callable

import numpy as np

from veduta import _native
from veduta.runtime.arrays import Array, Float32Array, IndexArray, UInt8Array, to_float32
from veduta.sketch_tokens.model import load_bundled_model

# Maps the pixels of a pyramid's first level, and the photo's windows, to one score per window.
type SeedScorer = Callable[[UInt8Array, _native.Windows], Array]

CONTOUR_THRESHOLD = 0.7
# For non-maximum suppression of seeds and of matches.
MAX_OVERLAP = 0.5


def score_uniformly(pixels: UInt8Array, windows: _native.Windows) -> Array:
    return np.zeros(len(windows))


def score_cell_energy(pixels: UInt8Array, windows: _native.Windows) -> Array:
    """HOG is contrast-normalised, so with HOG cells this favours uniform texture."""
    return windows.compute_energies()


def score_gradient_energy(pixels: UInt8Array, windows: _native.Windows) -> Array:
    """Return each window's mean squared difference between adjacent pixels."""
    values = to_float32(pixels).reshape(*pixels.shape[:2], -1)
    dx = np.diff(values, axis=1, append=values[:, -1:])
    dy = np.diff(values, axis=0, append=values[-1:])
    return compute_box_means(np.einsum("yxc->yx", dx**2 + dy**2, dtype=float), windows.get_boxes())


def score_contour_density(pixels: UInt8Array, windows: _native.Windows) -> Array:
    """Return each window's fraction of Sketch Tokens contour pixels (Yang et al. 2016)."""
    is_contour = load_bundled_model().detect_contours(pixels) > CONTOUR_THRESHOLD
    fractions = compute_box_means(is_contour, windows.get_boxes())
    return np.where(fractions > 0, fractions, -np.inf)


SEED_SCORERS: dict[str, SeedScorer] = {
    "random": score_uniformly,
    "cells": score_cell_energy,
    "gradient": score_gradient_energy,
    "contour": score_contour_density,
}


def compute_box_means(values: Array, boxes: Float32Array) -> Array:
    """Return the mean of the 2D map `values` in each of `boxes`, from its integral image."""
    table = np.pad(values.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
    left, top, right, bottom = np.rint(boxes * np.tile(values.shape[::-1], 2)).astype(int).T
    sums = table[bottom, right] - table[top, right] - table[bottom, left] + table[top, left]
    return sums / ((right - left) * (bottom - top)).clip(1)


def select_seeds(
    boxes: Float32Array, scores: Array, seed_count: int, draw_count: int, rng: np.random.Generator
) -> IndexArray:
    """Return up to `seed_count` of `draw_count` random windows, best first. If `scores` excludes
    every window, all are scored equally.
    """
    if not np.isfinite(scores).any():
        scores = np.zeros(len(boxes))
    candidates = rng.permutation(np.flatnonzero(np.isfinite(scores)))[:draw_count]
    selected = _native.suppress_non_maxima(
        boxes[candidates], to_float32(scores[candidates]), MAX_OVERLAP, seed_count
    )
    return candidates[selected]
