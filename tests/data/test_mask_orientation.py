"""Masks without an EXIF orientation, for photos that have one."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from veduta import DataError
from veduta.data.mask_orientation import align_mask, validate_orientations
from veduta.data.masks import Mask

LABELS = np.pad(np.ones((10, 15), np.uint8), ((0, 20), (0, 25)))


def align_labels(labels, orientation, contrast=200):
    source = Image.new("L", (1, 1))
    source.getexif()[0x112] = orientation
    photo = SimpleNamespace(pixels=contrast * LABELS[..., None], size=(40, 30))
    return align_mask(Mask(labels), "m.png", photo, source)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("orientation", "turn_count"), [(1, 0), (3, 0), (6, 0), (6, 1), (8, 3)])
def test_unambiguous_mask_is_aligned_with_the_upright_photo(orientation, turn_count):
    labels, evidence = align_labels(np.rot90(LABELS, turn_count), orientation)
    validate_orientations([evidence] if evidence else [])
    np.testing.assert_array_equal(labels, LABELS)


def test_equal_sized_mask_of_the_stored_pixels_is_rejected():
    with pytest.raises(DataError, match=r"m\.png.*stored pixels"):
        validate_orientations([align_labels(np.rot90(LABELS, 2), 3)[1]])


def test_undecidable_mask_warns_unless_other_masks_match_the_stored_pixels():
    _, evidence = align_labels(LABELS, 3, contrast=0)
    with pytest.warns(UserWarning, match="taken as upright"):
        validate_orientations([evidence])
    with pytest.raises(DataError, match="stored pixels"):
        validate_orientations([evidence, align_labels(np.rot90(LABELS), 6)[1]])
