"""The built graphs, against the publishers' implementations."""

import os
from importlib.resources import files

import numpy as np
import pytest
import veduta
from support import tiny_siglip
from support.backbone_samples import EXPECTED_PATH, TEXTS, embed_sample_photo, load_sample_pixels
from veduta.backbones.cache import load_backbone, load_vision_tower
from veduta.backbones.registry import PRETRAINED_SPECS, download_weights
from veduta.backbones.text_encoder import TextEncoder
from veduta.runtime.arrays import normalise_rows


def compute_cosines(actual, name):
    return (normalise_rows(actual) * normalise_rows(np.load(EXPECTED_PATH)[name])).sum(axis=-1)


def download_or_skip(name):
    if not os.environ.get("VEDUTA_TEST_HUB"):
        pytest.skip("set VEDUTA_TEST_HUB=1 to download 930 MB of networks")
    try:
        download_weights(PRETRAINED_SPECS[name])
    except veduta.BackboneError as error:
        pytest.skip(str(error))
    return PRETRAINED_SPECS[name]


@pytest.mark.parametrize("name", ["mobilenet", "mobilenetv4", "dinov2"])
def test_feature_maps_match_timm(name):
    exact, quantised = (
        load_vision_tower(download_or_skip(name), int8).network.run(load_sample_pixels(224))[
            ::3, ::3, :64
        ]
        for int8 in (False, True)
    )
    np.testing.assert_allclose(exact, np.load(EXPECTED_PATH)[name], atol=2e-3, rtol=2e-3)
    assert np.corrcoef(quantised.ravel(), exact.ravel())[0, 1] > 0.98


def test_siglip_embeddings_match_transformers():
    source = download_or_skip("siglip")
    assert (
        compute_cosines(embed_sample_photo(load_vision_tower(source, int8=False)), "siglip")
        > 0.99999
    )
    assert compute_cosines(embed_sample_photo(load_backbone("siglip")), "siglip") > 0.985
    assert compute_cosines(TextEncoder("siglip").embed_texts(TEXTS), "siglip text").min() > 0.99


def test_siglip_classifies_real_photos():
    download_or_skip("siglip")
    names = {"coffee.png": "cup of coffee", "chelsea.png": "cat", "rocket.jpg": "launch pad"}
    photos = [str(files("skimage.data") / name) for name in (*names, "motorcycle_left.png")]
    *predictions, unknown = veduta.learn_from_words(photos, list(names.values())).classify(photos)
    assert [(item.label, item.unsure) for item in predictions] == [
        (name, False) for name in names.values()
    ]
    assert unknown.reason == "fits no class"


def test_tiny_siglip_embeddings_match_transformers(tmp_path):
    directory = tiny_siglip.write_tiny_siglip(tmp_path / "noisy", 0.3)
    assert (
        compute_cosines(embed_sample_photo(load_vision_tower(directory, int8=False)), "tiny")
        > 0.99999
    )
    assert compute_cosines(embed_sample_photo(load_backbone(directory)), "tiny") > 0.99
    assert compute_cosines(TextEncoder(directory).embed_texts(["red"]), "tiny text").min() > 0.99
