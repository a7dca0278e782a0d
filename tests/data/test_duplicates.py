import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from veduta import find_photos
from veduta._native import compute_fingerprint
from veduta.data.duplicates import group_duplicates, merge_groups
from veduta.images.loading import load_photo
from veduta.runtime.parallel import limit_threads


def group_images(images):
    photos = [load_photo(image) for image in images]
    fingerprints = np.stack([compute_fingerprint(photo.pixels) for photo in photos])
    return group_duplicates([photo.digest for photo in photos], fingerprints).tolist()


def group_fingerprints(fingerprints):
    unique_digests = np.arange(len(fingerprints))[:, None].view(np.uint8)
    return group_duplicates(unique_digests, fingerprints.astype(np.uint8))


def recompress_image(image, scale, quality):
    size = round(image.width * scale), round(image.height * scale)
    image.resize(size).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def match_all_pairs(laplacians, tolerance, noise_rms):
    rows = laplacians.reshape(len(laplacians), -1)
    energies = (rows**2).sum(axis=1)
    limits = tolerance**2 * np.minimum.outer(energies, energies) + noise_rms**2 * rows.shape[1]
    return cdist(rows, rows, "sqeuclidean") <= limits


def group_by_brute_force(fingerprints):
    grids = fingerprints.reshape(-1, 16, 16)
    neighbours = sum(np.roll(grids, shift, axis) for shift in (-1, 1) for axis in (1, 2))
    laplacians = (4 * grids - neighbours)[:, 1:-1, 1:-1]
    is_textured = (laplacians**2).mean(axis=(1, 2)) >= 16
    is_match = np.outer(is_textured, is_textured) & match_all_pairs(laplacians, 0.3, 0)
    is_match &= match_all_pairs(laplacians[:, 4:10, 4:10], 0.4, 2)
    _, components = connected_components(is_match)
    return np.unique(components, return_index=True)[1][components]


@pytest.fixture(scope="module")
def originals(data):
    paths = find_photos(data("scene8/train"))[::3]
    return [Image.fromarray(load_photo(path).pixels) for path in paths]


@pytest.mark.parametrize(("scale", "quality"), [(1, 30), (0.37, 60), (1.5, 75)])
@pytest.mark.slow
def test_resized_and_recompressed_copies_are_grouped(originals, scale, quality):
    copies = [recompress_image(image, scale, quality) for image in originals]
    assert group_images(originals + copies) == [*range(len(originals))] * 2


def test_scans_on_the_same_mount_are_not_grouped(originals):
    scans = [Image.new("RGB", (256, 256), "white") for _ in originals]
    for scan, image in zip(scans, originals, strict=True):
        scan.paste(image.resize((128, 128)), (64, 64))
    assert len(set(group_images(scans))) == len(scans)


def test_flat_photos_are_grouped_only_if_identical():
    rng = np.random.default_rng(0)
    dark_photos = [rng.integers(0, 6, (64, 64), np.uint8) for _ in range(3)]
    gradients = [np.tile(np.arange(64, dtype=np.uint8) * slope, (64, 1)) for slope in (0, 1, 2)]
    assert group_images([*dark_photos, *gradients, dark_photos[0]]) == [0, 1, 2, 3, 4, 5, 0]


def test_copies_are_grouped_in_a_large_collection_and_in_a_large_group():
    rng = np.random.default_rng(0)
    originals = rng.integers(20, 230, (10_000, 256))
    copied_rows = np.r_[np.arange(1000), np.zeros(2000, int)]
    copies = originals[copied_rows] + rng.integers(-20, 21, (len(copied_rows), 256))
    expected = np.r_[np.arange(len(originals)), copied_rows]
    assert np.array_equal(group_fingerprints(np.r_[originals, copies]), expected)


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_groups_match_brute_force_near_every_threshold(n_jobs):
    rng = np.random.default_rng(0)
    contrasts = rng.choice([1, 2, 5, 30, 100], (200, 1))
    originals = 128 + contrasts * rng.uniform(-1, 1, (200, 256))
    originals.reshape(-1, 16, 16)[::4, 4:12, 4:12] = 128
    noise = contrasts * rng.uniform(0, 0.45, (2, 200, 1)) * rng.uniform(-1, 1, (2, 200, 256))
    fingerprints = np.r_[originals, *(originals + noise)].clip(0, 255).astype(int)
    expected = group_by_brute_force(fingerprints)
    assert 300 < len(set(expected)) < 500
    with limit_threads(n_jobs):
        assert np.array_equal(group_fingerprints(fingerprints), expected)


def test_fingerprints_of_the_wrong_length_are_rejected():
    with pytest.raises(ValueError, match="256"):
        group_fingerprints(np.zeros((3, 255)))


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), min_size=1, max_size=40))
def test_merge_groups_matches_scipy_connected_components(pairs):
    left, right = np.array(pairs).T
    _, expected = connected_components(coo_array((np.ones(len(left)), (left, right)), (30, 30)))
    group_ids = merge_groups(np.arange(30), left, right)
    assert np.array_equal(group_ids[:, None] == group_ids, expected[:, None] == expected)
