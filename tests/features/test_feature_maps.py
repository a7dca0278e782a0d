"""HOG against VLFeat, and colour histograms against `colorsys`."""

import colorsys
import ctypes
import ctypes.util
import os

import numpy as np
import pytest
import veduta
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.datasets import load_sample_image
from veduta.features.feature_maps import PixelCells
from veduta.features.preprocessing import PhotoLoader, Preprocessing

PHOTO = load_sample_image("china.jpg")


@pytest.fixture(scope="module")
def vlfeat_hog():
    if not (name := ctypes.util.find_library("vl")):
        (pytest.fail if os.environ.get("VEDUTA_REQUIRE_ALL_TESTS") else pytest.skip)(
            "needs VLFeat (libvlfeat1)"
        )
    library, size, pointer = ctypes.CDLL(name), ctypes.c_ulonglong, ctypes.c_void_p
    library.vl_hog_new.restype = pointer

    def compute_hog(image, cell_size):
        planes = np.ascontiguousarray(np.atleast_3d(image).transpose(2, 0, 1), np.float32)
        state = pointer(library.vl_hog_new(1, size(9), 0))
        library.vl_hog_put_image(
            state, pointer(planes.ctypes.data), *map(size, planes.shape[::-1]), size(cell_size)
        )
        cells = np.empty(
            (31, library.vl_hog_get_height(state), library.vl_hog_get_width(state)), np.float32
        )
        library.vl_hog_extract(state, pointer(cells.ctypes.data))
        library.vl_hog_delete(state)
        return cells.transpose(1, 2, 0)

    return compute_hog


@pytest.mark.parametrize("cell_size", [4, 5, 8])
@pytest.mark.parametrize("image", [PHOTO, PHOTO[:, :, 1], PHOTO[100:137, 200:251], PHOTO[:9, :8]])
def test_hog_agrees_with_vlfeat(vlfeat_hog, image, cell_size):
    np.testing.assert_allclose(
        veduta.hog(image, cell_size), vlfeat_hog(image, cell_size), atol=1e-5
    )


def test_hog_is_invariant_to_memory_layout_and_dtype():
    view = PHOTO[::2, ::-3]
    expected = veduta.hog(view.copy())
    for variant in (view, np.asfortranarray(view), view / 255, view.astype(np.uint16) * 257):
        np.testing.assert_array_equal(veduta.hog(variant), expected)
    np.testing.assert_array_equal(veduta.hog(view[:, :, ::-1], channel_order="bgr"), expected)


@given(arrays(np.uint8, st.tuples(st.integers(1, 20), st.integers(1, 20), st.sampled_from([1, 3]))))
def test_small_images_give_valid_feature_maps(image):
    cells = veduta.hog(image)
    assert cells.shape == (*((side + 4) // 8 for side in image.shape[:2]), 31)
    assert ((cells >= 0) & (cells < 0.5)).all()
    np.testing.assert_allclose(veduta.hsv_histograms(image).sum(axis=2), np.ones((4, 4)), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: veduta.hog(np.full((9, 9), np.nan)), ValueError, "NaN"),
        (lambda: veduta.hog(np.zeros((9, 9, 5), np.uint8)), ValueError, "shape"),
        (lambda: veduta.hog(np.zeros((9, 9), complex)), TypeError, "complex"),
        (lambda: veduta.hog(PHOTO, cell_size=0), ValueError, "cell_size"),
        (lambda: veduta.hsv_histograms(PHOTO, grid=(0, 4)), ValueError, "grid"),
        (lambda: veduta.hsv_histograms(PHOTO, grid=(10**6, 10**6)), ValueError, "grid"),
        (lambda: veduta.hsv_histograms(PHOTO, bins=(300, 8, 8)), ValueError, "bins"),
    ],
)
def test_descriptors_reject_invalid_input(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_hsv_histograms_agree_with_colorsys():
    crop = PHOTO[150:190, 100:160]
    hue, saturation, value = np.array(
        [colorsys.rgb_to_hsv(*pixel) for pixel in crop.reshape(-1, 3).tolist()]
    ).T
    bins = (18 * hue + 1e-9, 18 + (8 * saturation + 1e-9).clip(max=7), 26 + value / 32)
    expected = np.bincount(np.concatenate(bins).astype(int), minlength=34) / (3 * len(hue))
    np.testing.assert_allclose(veduta.hsv_histograms(crop, (1, 1))[0, 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "kind", ["hog", "gradients", "ridges", "patterns", "colours", "colour gradients"]
)
def test_mirroring_permutes_cells(kind):
    spec, image = PixelCells(kind, levels=(0,)), PHOTO[:256, :256]
    original, mirrored = (
        spec.compute_grids([photo])[0]
        for photo in PhotoLoader(Preprocessing()).load_batch([image, image[:, ::-1]])
    )
    difference = np.abs(
        original[40:44, 8:12].ravel()[spec.compute_mirror_permutation(4)]
        - mirrored[40:44, -12:-8].ravel()
    )
    # Vertical gradients, in HOG's bins 4, 5, 13, 14, 22 and 23, have no mirror-image bin.
    assert np.quantile(difference, 0.6 if kind == "hog" else 1) < 0.005
