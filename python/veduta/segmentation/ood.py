"""A region model's out-of-distribution (OOD) detector. rust/veduta/src/regions.rs has its score.

The score has two terms in a photo's mean hidden activations. The squared distance from the training
photos' mean detects gross outliers, but a room is as near to that mean as an unusual street is. So
a linear discriminant is added, between the training photos and outliers that are synthesised from
them (outlier exposure): rotated copies, which have the same textures in an unknown layout, and
dead-leaves images, which have flat surfaces and straight edges. The threshold is a quantile of
cross-validated scores.
"""

from collections.abc import Sequence
from itertools import batched

import numpy as np
from PIL import Image, ImageDraw

from veduta import _native
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Array, UInt8Array, to_float32

_MAX_PHOTO_COUNT = 256
_BATCH_SIZE = 32
_FOLD_COUNT = 5
_UPRIGHT_VIEW_COUNT = 2
# Rotated copies are outliers if they score above this fraction of the held-out photos.
_MIN_ROTATION_AUC = 0.8
# The ridge that is added to the covariance of the standardised activations.
_RIDGE = 1.0
# The weight of the mean squared z-score, beside a discriminant that is 0 at the inliers' mean and 1
# at the outliers'.
_DISTANCE_WEIGHT = 0.1
_QUANTILE = 0.95
# Near-duplicate photos would otherwise give a threshold that flags every other photo.
_MIN_THRESHOLD = 0.33
# The threshold with too few photos for cross-validation.
_FEW_PHOTOS_THRESHOLD = 0.8
_DEAD_LEAVES_SIZE = (256, 192)


def fit_ood_detector(
    network: SerialisedFields,
    examples: Sequence[_native.RegionExample],
    area: int,
    is_grey: bool,
    rng: np.random.Generator,
) -> SerialisedFields:
    """Return the fields of `schema::RegionOodDetector` for `network`, trained on `examples`."""
    indices = rng.permutation(len(examples))[:_MAX_PHOTO_COUNT].tolist()
    empty_mask, batches = np.zeros((1, 1), np.uint8), []
    for batch in batched(indices, _BATCH_SIZE, strict=False):
        views = [
            _native.RegionExample(view, empty_mask, area)
            for index in batch
            for view in _generate_views(examples[index].pixels, is_grey, rng)
        ]
        summaries = _native.compute_region_summaries(network, views, area)
        batches.append(summaries.reshape(len(batch), -1, summaries.shape[1]))
    return _fit_detector(np.vstack(batches).astype(float))


def _generate_views(pixels: UInt8Array, is_grey: bool, rng: np.random.Generator) -> list[Array]:
    """Return `pixels`, a second upright view, two rotated views, and a dead-leaves image.

    Each group has greyscale views, so that the discriminant does not depend on saturation.
    """
    dead_leaves = _generate_dead_leaves(rng)
    views = [
        pixels,
        _convert_to_grey(pixels[:, ::-1]),
        np.rot90(pixels, rng.integers(1, 4)),
        _convert_to_grey(np.rot90(pixels, rng.integers(1, 4))),
        _convert_to_grey(dead_leaves) if is_grey or rng.random() < 0.5 else dead_leaves,
    ]
    return list(map(np.ascontiguousarray, views))


def _convert_to_grey(pixels: UInt8Array) -> UInt8Array:
    if pixels.shape[2] == 1:
        return pixels
    return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]


def _generate_dead_leaves(rng: np.random.Generator) -> UInt8Array:
    """Draw overlapping parallelograms of log-uniform sizes and muted colours, with sensor noise."""
    count = rng.integers(20, 150)
    sizes = np.sort(np.exp(rng.uniform(np.log(2), np.log(60), count)))[::-1]
    half_sides = sizes[:, None] * np.exp(rng.normal(0, 0.5, (count, 2)))
    corners = half_sides[:, None] * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    corners[..., 1] += rng.normal(0, 0.2, (count, 1)) * corners[..., 0]
    corners += rng.random((count, 1, 2)) * _DEAD_LEAVES_SIZE
    colours = rng.integers(20, 240, (count + 1, 1)) + rng.normal(0, 15, (count + 1, 3))
    background, *fills = map(tuple, colours.clip(0, 255).astype(int).tolist())
    # It is drawn at twice the size and reduced, for anti-aliasing.
    image = Image.new("RGB", (2 * _DEAD_LEAVES_SIZE[0], 2 * _DEAD_LEAVES_SIZE[1]), background)
    drawing = ImageDraw.Draw(image)
    for points, fill in zip((2 * corners).reshape(count, -1).tolist(), fills, strict=True):
        drawing.polygon(points, fill)
    noise = rng.integers(-4, 5, (*_DEAD_LEAVES_SIZE[::-1], 1), np.int16)
    return (np.asarray(image.reduce(2)) + noise).clip(0, 255).astype(np.uint8)


def _fit_detector(summaries: Array) -> SerialisedFields:
    """`summaries` has shape (photos, views, hidden units), in the order of `_generate_views`."""
    inlier_count, threshold = _UPRIGHT_VIEW_COUNT, _FEW_PHOTOS_THRESHOLD
    if len(summaries) >= _FOLD_COUNT:
        scores = _cross_validate_scores(summaries, inlier_count)
        # In aerial photos and the like, rotated copies are inliers.
        if np.mean(scores[:, inlier_count, None] > scores[:, 0]) < _MIN_ROTATION_AUC:
            inlier_count = summaries.shape[1] - 1
            scores = _cross_validate_scores(summaries, inlier_count)
        threshold = max(_MIN_THRESHOLD, float(np.quantile(scores[:, 0], _QUANTILE)))
    centre, scale, direction = map(to_float32, _fit_score(summaries, inlier_count))
    return {"centre": centre, "scale": scale, "direction": direction, "threshold": threshold}


def _cross_validate_scores(summaries: Array, inlier_count: int) -> Array:
    """Return the held-out score of every view, shape (photos, views)."""
    folds, scores = np.arange(len(summaries)) % _FOLD_COUNT, np.empty(summaries.shape[:2])
    for fold in range(_FOLD_COUNT):
        centre, scale, direction = _fit_score(summaries[folds != fold], inlier_count)
        offsets = summaries[folds == fold] - centre
        scores[folds == fold] = np.square(scale * offsets).sum(axis=2) + offsets @ direction
    return scores


def _fit_score(summaries: Array, inlier_count: int) -> tuple[Array, Array, Array]:
    """Return `centre`, `scale` and `direction`. The first `inlier_count` views are inliers."""
    photo_count, _, unit_count = summaries.shape
    centre, variances = summaries[:, 0].mean(axis=0), summaries[:, 0].var(axis=0)
    # Regularisation, because few photos underestimate the variance.
    variances += 0.1 * variances.mean() + np.square(centre).mean() / photo_count + 1e-6
    deviations = np.sqrt(variances)
    standardised = (summaries - centre) / deviations
    inliers, outliers = (
        views.reshape(-1, unit_count) for views in np.split(standardised, [inlier_count], 1)
    )
    covariance = (np.cov(inliers.T) + np.cov(outliers.T)) / 2 + _RIDGE * np.eye(unit_count)
    difference = outliers.mean(axis=0) - inliers.mean(axis=0)
    weights = np.linalg.solve(covariance, difference)
    direction = weights / max(weights @ difference, 1e-6) / deviations
    return centre, np.sqrt(_DISTANCE_WEIGHT / unit_count) / deviations, direction
