"""Grouping the shots of one burst."""

import numpy as np
import pytest
import veduta
from support.scenes import generate_clouds, generate_shot
from veduta._native import compute_thumbnail
from veduta.data.duplicates import group_bursts


def find_burst_ids(photos, labels):
    thumbnails = [compute_thumbnail(veduta.read_image(photo)) for photo in photos]
    return group_bursts(np.stack(thumbnails), np.array(labels))


@pytest.mark.slow
def test_shots_and_mirror_images_form_one_group_among_many_photos():
    rng = np.random.default_rng(0)
    originals = [generate_clouds(rng) for _ in range(30)]
    photos = [generate_shot(pixels, rng)[:, ::step] for step in (1, 1, -1) for pixels in originals]
    photos += [generate_clouds(rng, 40) for _ in range(2500)]
    expected = np.r_[np.tile(np.arange(30), 3), np.arange(90, len(photos))]
    np.testing.assert_array_equal(find_burst_ids(photos, [0] * len(photos)), expected)


def test_fixed_camera_with_changing_labels_is_not_a_burst():
    rng = np.random.default_rng(0)
    pixels = generate_clouds(rng)
    frames = [generate_shot(pixels, rng) for _ in range(6)]
    assert find_burst_ids(frames, [0, 0, 0, 0, 0, 1]).tolist() == [0] * 6
    assert find_burst_ids(frames, [0, 0, 0, 0, 1, 1]).tolist() == list(range(6))


def test_blank_photos_and_featureless_horizons_are_not_grouped():
    rng = np.random.default_rng(0)
    horizons = np.where(np.arange(96)[:, None] < 40, 200, 60) + rng.normal(0, 5, (8, 96, 96))
    photos = [*horizons.astype(np.uint8), *np.zeros((2, 9, 9), np.uint8)]
    assert find_burst_ids(photos, [0] * 10).tolist() == list(range(10))
