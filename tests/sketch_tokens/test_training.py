"""Forest training: sampling, split selection, token descriptors and determinism."""

import numpy as np
import pytest
import veduta
from scipy.ndimage import distance_transform_edt
from sklearn.tree import DecisionTreeClassifier
from support import contour_reference as reference
from veduta import _native
from veduta.sketch_tokens.training import ContourSettings, PixelSampler

PHOTOS, BOUNDARIES = zip(*map(reference.generate_voronoi_photo, range(8)), strict=True)


def test_forest_depends_on_seed_and_not_on_thread_count():
    def train_to_bytes(seed, n_jobs):
        estimator = veduta.SketchTokens(
            n_tokens=8, n_trees=4, positives_per_token=150, negatives_per_photo=300,
            hard_negatives=True, balance_tokens=False, grey_share=0.3,
            random_state=seed, n_jobs=n_jobs,
        )  # fmt: skip
        return estimator.fit(PHOTOS[:3], BOUNDARIES[:3]).model_.document.to_bytes()

    assert train_to_bytes(0, 1) == train_to_bytes(0, 3) != train_to_bytes(1, 1)


def test_settings_serialise_under_the_released_keys():
    assert ContourSettings(1, 2, 3, 4, 5, 6, 7.0, 0.5, False, True, 8).to_fields() == {
        "n_tokens": 1, "n_trees": 2, "positives_per_token": 3, "negatives_per_photo": 4,
        "features_per_node": 5, "min_samples_leaf": 6, "contour_weight": 7.0, "grey_share": 0.5,
        "balance_tokens": False, "hard_negatives": True, "fast_trees": 8,
    }  # fmt: skip


def test_negatives_avoid_boundaries_and_follow_the_pilot_map():
    rng, settings = np.random.default_rng(0), ContourSettings(negatives_per_photo=400)
    positives = np.array([[0, 20, 20, 1]], np.uint32)
    boundaries = [BOUNDARIES[0][None].astype(np.uint8)]
    left_half = np.tile(np.arange(120) < 60, (90, 1))
    for pilot_maps, clearance, left_fraction in (None, 2, 0.5), ([left_half], 3, 0.97):
        samples = PixelSampler(positives, boundaries, settings, pilot_maps, rng).draw_samples(rng)
        _, ys, xs, _ = samples[samples[:, 3] == 0].T
        assert len(set(zip(ys, xs, strict=True))) == 400
        assert distance_transform_edt(~BOUNDARIES[0])[ys, xs].min() >= clearance
        assert (xs < 60).mean() == pytest.approx(left_fraction, abs=0.1)


@pytest.mark.parametrize(("seed", "contour_weight"), [(0, 0), (1, 0), (2, 1), (3, 1)])
def test_split_impurity_matches_scikit_learn(seed, contour_weight):
    ys, xs, classes = np.random.default_rng(seed).integers(0, [[90], [120], [5]], (3, 24))
    channels = _native.compute_contour_channels(PHOTOS[0])
    samples = np.column_stack([0 * ys, ys, xs, classes]).astype(np.uint32)
    [tree] = _native.grow_contour_trees([channels], [(0, samples)], 21_350, 5, contour_weight)
    matrix = reference.extract_features(channels, ys, xs)
    targets = np.column_stack([classes, classes > 0][: 1 + contour_weight])
    stump = DecisionTreeClassifier(max_depth=1, min_samples_leaf=5).fit(matrix, targets).tree_
    goes_left = matrix[:, tree["features"][0]] < tree["thresholds"][0]
    children = [*targets[goes_left].T, *targets[~goes_left].T]
    impurity = sum(len(child) - (np.bincount(child) ** 2).sum() / len(child) for child in children)
    expected = stump.impurity[1:] @ stump.n_node_samples[1:]
    assert impurity / targets.shape[1] == pytest.approx(expected)


def test_token_descriptor_matches_its_equations():
    patch = BOUNDARIES[0][20:55, 30:65].astype(np.uint8)
    assert patch.any()
    dy, dx = (derivative[1:-1, 1:-1] for derivative in np.gradient(np.pad(patch, 1).astype(float)))
    directions = np.exp(1j * np.pi / 4 * np.arange(25))
    radii = 5 * np.ceil(np.arange(25) / 8)[:, None, None]
    y, x = np.mgrid[-17:18, -17:18]
    variances = (np.maximum(radii, 5) / 2) ** 2
    kernels = np.exp(-(np.abs(x + 1j * y - radii * directions[:, None, None]) ** 2) / 2 / variances)
    rectified = [np.maximum(dx * unit.real + dy * unit.imag, 0) for unit in directions[:8]]
    expected = np.einsum("dyx,pyx->dp", rectified, kernels / variances).ravel()
    actual = _native.describe_boundary_patches(patch[None])[0]
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=1e-5)


def test_token_count_is_limited_by_distinct_patches():
    photo, boundaries = np.zeros((60, 60)), np.zeros((60, 60))
    photo[30:], boundaries[30] = 1, 1
    assert len(veduta.SketchTokens(n_trees=1).fit([photo], [boundaries]).tokens_) == 1


@pytest.mark.parametrize(
    ("settings", "photos", "boundaries", "message"),
    [
        ({"n_tokens": 255}, PHOTOS, BOUNDARIES, "n_tokens is 255"),
        ({"grey_share": 2}, PHOTOS, BOUNDARIES, "grey_share is 2"),
        ({}, PHOTOS, BOUNDARIES[:2], "8 photos and 2 ground truths"),
        ({}, PHOTOS[:1], [BOUNDARIES[0].T], "photo 0 is 120 x 90 pixels, but"),
        ({}, [PHOTOS[0][:20]], [BOUNDARIES[0][:20]], "needs 35 on each side"),
        ({}, PHOTOS[:1], [0 * BOUNDARIES[0]], "nothing to learn"),
    ],
)
def test_invalid_training_input_is_rejected(settings, photos, boundaries, message):
    with pytest.raises(ValueError, match=message):
        veduta.SketchTokens(**settings).fit(photos, boundaries)
