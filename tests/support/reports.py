"""Input data for report tests, and extraction of the images in a rendered page."""

import base64
import io
import re

import numpy as np
from PIL import Image
from veduta import Part, Preset
from veduta.encoders.concepts.encoders import SoftConceptSettings
from veduta.encoders.patches.mining import PatchSettings
from veduta.features.feature_maps import HistogramGridSpec

_GRID = HistogramGridSpec(7, texture_levels=(0,))
# As with a backbone, its patches are not HOG and its concepts are not colour histograms.
BACKBONE_LIKE_PRESET = Preset(
    "backbone-like",
    (
        Part(PatchSettings(_GRID, 1, n_candidates=20, n_patches=5)),
        Part(SoftConceptSettings(_GRID, 6, n_dimensions=8)),
    ),
    mined_share=0.5,
)


def extract_images(text):
    """Return the images of all data URIs in `text`."""
    payloads = re.findall(r"data:image/\w+;base64,([^\"]+)", text)
    return [Image.open(io.BytesIO(base64.b64decode(payload))) for payload in payloads]


def get_patch_description(model):
    return next((encoder.patches for encoder in model.extractor.encoders if encoder.patches), None)


def write_meadows(directory):
    """Write 10 PNGs of smooth blue above noisy green. `n.png` is (2 + n % 5) / 8 blue."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(10):
        pixels = np.array([50, 120, 40]) * rng.uniform(0.4, 1.6, (256, 256, 1))
        pixels[: 32 * (2 + index % 5)] = 140, 185, 240
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    return directory
