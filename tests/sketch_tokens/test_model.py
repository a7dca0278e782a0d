"""Channels, trees and suppression against reference implementations, and the bundled forest."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import veduta
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from support import contour_reference as reference
from veduta import _native
from veduta.sketch_tokens.model import BUNDLED_MODEL_PATH, ContourModel, load_bundled_model

PHOTO, _ = reference.generate_voronoi_photo(0)


def replace_fields(model, **changes):
    fields = model.document.get()
    for name, value in changes.items():
        (fields["trees"] if name in fields["trees"] else fields)[name] = value
    return ContourModel(_native.Document(fields))


def assert_is_upsampled(strengths, grid):
    bilinear = ndimage.map_coordinates(grid, np.mgrid[:90, :120] / 2, order=1, mode="nearest")
    expected = reference.blur_triangle(bilinear, 1)
    np.testing.assert_allclose(strengths[1:-1, 1:-1], expected[1:-1, 1:-1], atol=3e-5)


@pytest.fixture(scope="module")
def small_model():
    return reference.truncate_forest(load_bundled_model(), 3)


@pytest.fixture(scope="module")
def tree_probabilities(small_model):
    ys, xs = np.mgrid[:90:2, :120:2].reshape(2, -1)
    matrix = reference.extract_features(_native.compute_contour_channels(PHOTO), ys, xs)
    return reference.predict_per_tree(small_model, matrix).reshape(3, 45, 60, -1)


@pytest.mark.parametrize("shape", [(90, 120), (1, 1), (3, 50), (41, 2)])
def test_channels_match_the_reference(shape):
    photo = np.ascontiguousarray(PHOTO[: shape[0], : shape[1]])
    channels = _native.compute_contour_channels(photo)
    errors = np.abs(channels[:, :14] - reference.compute_channels(photo))
    # Two colours' gradients can tie, and the square root magnifies errors near zero.
    assert np.quantile(errors, 0.995) < 1
    assert errors.mean() < 0.3
    means = ndimage.uniform_filter(channels[:, :14].astype(float), (9, 1, 9))
    np.testing.assert_array_equal(channels[4:-4, 14:28, 4:-4], np.rint(means[4:-4, :, 4:-4]))
    assert not channels[:, 28].any()


def test_greyscale_photo_gives_the_same_map_as_three_equal_channels():
    grey = PHOTO[:, :, 1]
    assert np.abs(veduta.contours(grey) - veduta.contours(np.dstack([grey] * 3))).mean() < 1e-3


def test_probabilities_and_map_are_the_mean_over_trees(small_model, tree_probabilities):
    expected = tree_probabilities.mean(axis=0)
    actual = small_model.compute_token_probabilities(PHOTO)
    np.testing.assert_allclose(actual, np.roll(expected, -1, 2), atol=1e-6)
    assert_is_upsampled(small_model.detect_contours(PHOTO), 1 - expected[:, :, 0])


def test_early_exit_skips_trees_after_a_low_probability(small_model, tree_probabilities):
    first, second, _ = 1 - tree_probabilities[..., 0]
    expected = np.where(first < 0.03, first, (first + second) / 2)
    assert_is_upsampled(replace_fields(small_model, fast_trees=2).detect_contours(PHOTO), expected)


def test_non_maximum_suppression_matches_the_reference():
    expected = reference.suppress_non_maxima(veduta.contours(PHOTO))
    assert (np.abs(veduta.contours(PHOTO, thin=True) - expected) > 1e-6).mean() < 1e-3


def test_map_is_invariant_to_tile_boundaries_and_thread_count(small_model):
    photo = np.tile(PHOTO, (7, 10, 1))[:613, :1101].copy()
    untiled = small_model._forest.predict_strengths(_native.compute_contour_channels(photo), 3)
    tiled = 1 - small_model.compute_token_probabilities(photo, 3)[:, :, -1]
    np.testing.assert_allclose(tiled, untiled, atol=3e-5)
    # The photo is periodic, so the map must be too, wherever the tiles meet.
    strengths = veduta.contours(photo, n_jobs=1)
    np.testing.assert_array_equal(strengths[40:-130, 40:-160], strengths[130:-40, 160:-40])
    np.testing.assert_array_equal(strengths, veduta.contours(photo, n_jobs=3))


@given(
    st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3]), st.booleans(), st.booleans()
)
def test_any_photo_size_gives_a_valid_map(height, width, channel_count, thin, best):
    strengths = veduta.contours(PHOTO[:height, :width, :channel_count], thin, best=best)
    assert (strengths.shape, strengths.dtype) == ((height, width), np.float32)
    assert 0 <= strengths.min() <= strengths.max() <= 1


@pytest.mark.parametrize("colour", [0, 128, 255, (255, 0, 0), (20, 90, 200)])
def test_uniform_photo_has_no_contours(colour):
    assert veduta.contours(np.full((50, 60, 3), colour, np.uint8)).max() < 0.05


def test_every_photo_type_gives_the_same_map(tmp_path):
    Image.fromarray(PHOTO).save(tmp_path / "a.png")
    expected = veduta.contours(PHOTO)
    for photo in tmp_path / "a.png", Image.fromarray(PHOTO), PHOTO / 255, np.asfortranarray(PHOTO):
        np.testing.assert_array_equal(veduta.contours(photo), expected)
    np.testing.assert_array_equal(veduta.contours(PHOTO[:, :, ::-1], channel_order="bgr"), expected)


def test_model_round_trips_through_file_and_pickle(small_model, tmp_path):
    small_model.save(tmp_path / "m.veduta")
    expected = small_model.detect_contours(PHOTO)
    for copy in tmp_path / "m.veduta", pickle.loads(pickle.dumps(small_model)):
        np.testing.assert_array_equal(veduta.contours(PHOTO, model=copy), expected)


@pytest.mark.parametrize(
    ("field", "corrupt", "message"),
    [
        ("features", lambda array: np.where(array == array[0], 30_000, array), "unknown feature"),
        ("features", lambda array: np.sort(array)[::-1].copy(), "incomplete"),
        ("thresholds", lambda array: array + 600, "out of range"),
        ("thresholds", lambda array: array[1:], "length"),
        ("leaf_counts", np.zeros_like, "empty"),
        ("leaf_counts", lambda array: array.astype(np.float32), "dtype uint8"),
        ("tokens", lambda array: array[:5], "unknown token"),
    ],
)
def test_corrupt_trees_are_rejected_on_load(small_model, field, corrupt, message):
    array = small_model.document.get("/trees").get(field, small_model.tokens)
    with pytest.raises(ValueError, match=message):
        replace_fields(small_model, **{field: corrupt(array)})


def test_forest_with_all_splits_before_leaves_is_valid(small_model):
    features = np.sort(small_model.document.get("/trees/features"))
    assert replace_fields(small_model, features=features).detect_contours(PHOTO).max() <= 1


def test_oversized_probability_array_is_rejected(small_model):
    with pytest.raises(ValueError, match="use a step above 1"):
        small_model.compute_token_probabilities(np.zeros((3000, 3000), np.uint8), step=1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_24_megapixels_need_under_a_gigabyte_and_no_scikit_learn():
    script = """
import sys, numpy, veduta
veduta.contours(numpy.full((4000, 6000, 3), 90, "uint8"), thin=True, n_jobs=2)
assert not {"sklearn", "scipy"} & set(sys.modules)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 1_000_000


@pytest.mark.parametrize(("mode", "min_ods"), [("RGB", 0.72), ("L", 0.69)])
@pytest.mark.slow
def test_bundled_forest_is_small_and_accurate(data, mode, min_ods):
    assert BUNDLED_MODEL_PATH.stat().st_size <= 10_000_000
    directory = data("bsds500")
    paths = sorted((directory / "images" / "test").glob("*.jpg"))[::8]
    maps = [veduta.contours(Image.open(path).convert(mode), thin=True) for path in paths]
    truths = [directory / "groundTruth" / "test" / f"{path.stem}.mat" for path in paths]
    assert veduta.score_contours(maps, truths, thresholds=9).ods > min_ods
