"""Validation of presets, and the decoding that they select."""

from dataclasses import replace

import numpy as np
import pytest
import veduta
from PIL import Image
from support.patterns import generate_patterns
from veduta.images.loading import load_photo


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classifier": "svn"}, "classifier is 'svn'"),
        ({"classifier": "summed score"}, "every part to be patches"),
        ({"parts": ()}, "one or more"),
    ],
)
def test_invalid_preset_is_rejected(change, message):
    photos, labels = generate_patterns(3, seed=1)
    with pytest.raises(ValueError, match=message):
        veduta.SceneClassifier(replace(veduta.PRESETS["fast"], **change)).fit(photos, labels)


@pytest.mark.parametrize("size", [(2048, 1536), (3264, 2448)])
def test_fast_preset_decodes_a_camera_jpeg_from_its_block_means(size, tmp_path):
    path = tmp_path / "camera.jpg"
    Image.fromarray(generate_patterns(1)[0][0]).resize(size).save(path, quality=92)
    pixels = load_photo(path, veduta.PRESETS["fast"].preprocessing.decode_options).pixels
    assert np.abs(pixels.astype(int) - Image.open(path).reduce(8)).mean() < 2
