import numpy as np
import pytest
from veduta._native import compute_fingerprint, compute_thumbnail
from veduta.data.scan import scan_photos
from veduta.images.loading import load_photo
from veduta.images.sources import PhotoSource
from veduta.runtime.errors import DataError
from veduta.runtime.parallel import ExecutionContext

pytestmark = pytest.mark.filterwarnings("error")

COLOUR = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
GREY = np.random.default_rng(1).integers(0, 256, (50, 30, 1), np.uint8)
UNREADABLE = b"not a photo"


def scan_list(photos, n_jobs=1, **options):
    return scan_photos(PhotoSource.from_collection(photos), ExecutionContext(n_jobs), **options)


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_scan_has_one_row_per_readable_photo(n_jobs):
    photos = [COLOUR, UNREADABLE, GREY, GREY.repeat(3, axis=2), COLOUR]
    with pytest.warns(UserWarning, match="skipping photo 1: not a photo") as warnings:
        scan = scan_list(photos, n_jobs)
    assert len(warnings) == 1
    assert (scan.readable_indices.tolist(), list(scan.errors)) == ([0, 2, 3, 4], [1])
    for row, index in enumerate(scan.readable_indices):
        photo = load_photo(photos[index])
        assert (bytes(scan.digests[row]), scan.attributes[row].size) == (photo.digest, photo.size)
        assert np.array_equal(scan.fingerprints[row], compute_fingerprint(photo.pixels))
        assert np.array_equal(scan.thumbnails[row], compute_thumbnail(photo.pixels))
    assert scan.has_colour.tolist() == [True, False, False, True]
    assert scan.duplicate_group_ids.tolist() == [0, 1, 1, 0]


def test_scan_can_omit_warnings_and_thumbnails():
    scan = scan_list([UNREADABLE, COLOUR], warn_unreadable=False, with_thumbnails=False)
    assert (list(scan.errors), scan.thumbnails.shape) == ([0], (1, 0))


def test_scan_without_readable_photos_raises_unless_allowed():
    with pytest.raises(DataError, match="no photo could be read; the first was photo 0"):
        scan_list([UNREADABLE])
    scan = scan_list([UNREADABLE], warn_unreadable=False, allow_empty=True)
    assert len(scan.digests) == len(scan.duplicate_group_ids) == 0


def test_is_greyscale_requires_colour_in_half_of_the_classes():
    scan = scan_list([COLOUR, COLOUR, GREY, GREY, GREY, GREY])
    assert scan.is_greyscale(np.array([0, 0, 1, 1, 2, 2]))
    assert not scan.is_greyscale(np.array([0, 0, 1, 1, 1, 1]))
