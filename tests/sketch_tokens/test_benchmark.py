"""The boundary benchmark, against the official results and against SciPy."""

import numpy as np
import pytest
import veduta
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from skimage.morphology import thin
from support import contour_reference as reference
from veduta import _native
from veduta.sketch_tokens.benchmark import compute_scores, has_thick_contours
from veduta.sketch_tokens.ground_truth import pair_ground_truths

PHOTO, BOUNDARIES = reference.generate_voronoi_photo(1, (200, 260))


def test_scores_match_the_official_known_answer(data):
    directory = data("bsds500-known-answer")
    pairs, _ = pair_ground_truths(directory / "png", directory / "groundTruth")
    scores = veduta.score_contours(list(pairs), list(pairs.values()), thresholds=5)
    assert scores.suppressed == 0
    assert (scores.ods, scores.ois, scores.ap) == pytest.approx(
        (0.704628, 0.708698, 0.307627), abs=1e-3
    )
    expected = np.loadtxt(directory / "test_2" / "eval_bdry_thr.txt")
    np.testing.assert_allclose(np.c_[scores.recall, scores.precision], expected[:, 1:3], atol=1e-3)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=24), elements=st.booleans()))
def test_thinning_matches_scikit_image(mask):
    # With a diagonal below 134 pixels, matched pixels must coincide.
    expected = thin(mask).astype(np.uint8)
    counts = _native.count_boundary_matches(mask.astype(np.uint8), expected[None], [1])
    assert counts.tolist() == [[expected.sum()] * 4]


def test_match_counts_agree_with_scipy():
    strengths = np.rint(255 * veduta.contours(PHOTO)).astype(np.uint8)
    strengths[np.random.default_rng(0).random(BOUNDARIES.shape) < 0.03] = 150
    truth = np.array([BOUNDARIES, np.roll(BOUNDARIES, (2, 1), (0, 1))], np.uint8)
    actual = _native.count_boundary_matches(strengths, truth, [40, 140, 200])
    expected = reference.count_matches(strengths, truth, [40, 140, 200])
    np.testing.assert_array_equal(actual[:, [0, 1, 3]], expected[:, [0, 1, 3]])
    # Matchings of equal cost can use different pixels.
    np.testing.assert_allclose(actual[:, 2], expected[:, 2], rtol=0.02)


def test_compute_scores_matches_a_worked_example():
    counts = np.array([[[8, 10, 4, 10], [4, 10, 8, 10]], [[8, 10, 4, 10], [4, 10, 8, 10]]])
    scores = compute_scores(counts, np.array([0.25, 0.75]))
    assert (scores.ods, scores.threshold) == pytest.approx((0.6, 0.5), abs=3e-3)
    assert scores.ois == pytest.approx(2 * 0.8 * 0.4 / 1.2)
    assert scores.ap == pytest.approx(0.41 * 0.6)


def test_perfect_map_scores_1_and_empty_map_scores_0():
    assert veduta.score_contours([BOUNDARIES * 1.0], [BOUNDARIES], thresholds=3).ods == 1
    scores = veduta.score_contours([BOUNDARIES * 0.0], [BOUNDARIES], thresholds=1)
    assert (scores.ods, scores.ois, scores.ap) == (0, 0, 0)


def test_thick_maps_are_suppressed_before_scoring():
    thick_map, thin_map = veduta.contours(PHOTO), veduta.contours(PHOTO, thin=True)
    thick_scores = veduta.score_contours([thick_map], [BOUNDARIES], thresholds=9)
    thin_scores = veduta.score_contours([thin_map], [BOUNDARIES], thresholds=9)
    assert (thick_scores.suppressed, thin_scores.suppressed) == (1, 0)
    assert thick_scores.ods == pytest.approx(thin_scores.ods, abs=0.01)
    with pytest.warns(UserWarning, match="map 0: not suppressed"):
        veduta.score_contours([thick_map], [BOUNDARIES], thresholds=1, suppress=False)


@pytest.mark.slow
def test_thick_contours_are_detected_on_real_photos(data):
    for path in sorted(data("bsds500/images/val").glob("*.jpg"))[::4]:
        for is_thin in False, True:
            strengths = np.rint(255 * veduta.contours(path, is_thin)).astype(np.uint8)
            assert has_thick_contours(strengths) != is_thin


@pytest.mark.parametrize(
    ("strengths", "message"), [(255 * ~BOUNDARIES, "bright"), (BOUNDARIES, "0 to 255")]
)
def test_inverted_or_binary_map_warns(strengths, message):
    with pytest.warns(UserWarning, match=message):
        veduta.score_contours([strengths.astype(np.uint8)], [BOUNDARIES], thresholds=1)


@pytest.mark.parametrize("form", ["array", "image", "png", "tif", "pgm"])
def test_dim_16_bit_map_is_not_rescaled(form, tmp_path):
    levels = np.random.default_rng(0).integers(600, 9000, BOUNDARIES.shape)
    strengths = (BOUNDARIES * levels).astype(np.uint16)
    contour_map = strengths if form == "array" else Image.fromarray(strengths)
    if form not in ("array", "image"):
        contour_map.save(contour_map := tmp_path / f"map.{form}")
    actual, expected = (
        veduta.score_contours([scored_map], [BOUNDARIES], thresholds=9)
        for scored_map in (contour_map, (strengths >> 8).astype(np.uint8))
    )
    assert actual.recall.tolist() == expected.recall.tolist()
    assert actual.recall[0] > 0 == actual.recall[1]
    assert veduta.read_image(contour_map).max() > 128
