"""The inputs whose reference outputs are in tests/backbones/networks/expected.npz."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image
from veduta.encoders.pooling import serialise_attention_pooling
from veduta.features.extractor import FeatureExtractor
from veduta.features.preprocessing import PhotoLoader, Preprocessing

EXPECTED_PATH = Path(__file__).parents[1] / "backbones" / "networks" / "expected.npz"
TEXTS = ["a photo of a kitchen.", "A Picture of  a café's red door, at night!"]
TINY_TOKENS = [[0, 0, 0, 0, 2, 0] + [1] * 10]


def load_sample_pixels(side):
    """It reads a PNG, because JPEG decoders differ."""
    return np.asarray(Image.open(files("skimage.data") / "coffee.png").resize((side, side)))


def embed_sample_photo(backbone):
    loader = PhotoLoader.from_backbone(Preprocessing(network_input=backbone.input_size), backbone)
    extractor = FeatureExtractor.from_encoders(loader, [serialise_attention_pooling(backbone)])
    return extractor.encode_batch(loader.load_batch([load_sample_pixels(backbone.input_size[0])]))[
        0
    ]
