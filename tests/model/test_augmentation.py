"""Rotated copies are added only where they do no harm."""

from dataclasses import replace

import numpy as np
import pytest
import veduta
from support.synthetic import generate_landscapes


def generate_furrows(photos_per_class):
    """Return photos of fine and coarse stripes at random angles, and their labels."""
    rng, (y, x), photos = np.random.default_rng(0), np.mgrid[:96, :96], []
    for period in (1.2, 2.6) * photos_per_class:
        angle = rng.uniform(0, np.pi)
        wave = np.sin((x * np.cos(angle) + y * np.sin(angle)) / period + rng.uniform(0, 6))
        photos.append((128 + 50 * wave + rng.normal(0, 15, x.shape)).astype(np.uint8))
    return photos, ["fine", "coarse"] * photos_per_class


@pytest.mark.parametrize("is_oriented", [False, True])
@pytest.mark.slow
def test_only_rotation_invariant_photos_get_rotated_copies(is_oriented):
    photos, labels = generate_landscapes(20, 0) if is_oriented else generate_furrows(20)
    preset = replace(veduta.PRESETS["fast"], n_augmented=0)
    rotated, upright = (
        veduta.SceneClassifier(replace(preset, n_rotated=count)).fit(photos, labels).model_
        for count in (99, 0)
    )
    assert (rotated.digest == upright.digest) == is_oriented


def test_classes_that_differ_by_orientation_stay_separable(stripes, stripes_model):
    photos = veduta.read_labelled(stripes)
    assert veduta.load(stripes_model).score(photos.paths, photos.labels) == 1
