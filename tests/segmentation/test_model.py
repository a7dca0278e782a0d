"""`RegionModel` inference, with the bundled model."""

import io

import numpy as np
import pytest
import tifffile
import veduta
from PIL import Image
from support.segmentation_data import generate_landscape


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 3), (47, 61)])
def test_map_returns_labels_of_the_photo_shape(shape):
    assert veduta.load_regions().map(np.zeros(shape, np.uint8)).labels.shape == shape


def test_shares_yields_an_error_in_place_of_an_unreadable_photo():
    model, (pixels, _) = veduta.load_regions(), generate_landscape(0)
    first, error, last = model.shares(iter([pixels, b"not a photo", pixels]))
    assert isinstance(error, veduta.PhotoError)
    assert first.labels is None and first.shares == last.shares
    assert first.shares == pytest.approx(model.map(pixels).shares, abs=0.05)


def test_bundled_model_generalises_to_scene_datasets(data):
    model = veduta.load_regions()

    def measure_photos(directory):
        return list(model.shares(sorted(data(directory).iterdir())[:40]))

    def compute_mean_fraction(scene, region):
        return np.mean([result.shares[region] for result in measure_photos(f"scene8/test/{scene}")])

    def compute_ood_rate(directory):
        return np.mean([result.unfamiliar for result in measure_photos(directory)])

    for scene, region in {"coast": "water", "forest": "tree", "tall_building": "building"}.items():
        assert compute_mean_fraction(scene, region) > 0.2
    assert compute_mean_fraction("forest", "water") < 0.05
    assert compute_ood_rate("scene8/test/highway") < 0.15
    assert compute_ood_rate("scene15/test/Bedroom") > 0.7


def test_invalid_pixels_are_255_and_affect_neither_labels_nor_shares():
    regions, pixels = veduta.load_regions(), generate_landscape(0)[0]
    alpha = np.zeros(pixels.shape[:2], np.uint8)
    alpha[:40] = 255
    result = regions.map(transparent := np.dstack([pixels, alpha]))
    assert np.array_equal(result.labels == 255, alpha == 0)
    assert result.shares["sky"] == (result.labels[:40] == 0).mean()
    tags = [(42113, "s", 0, "0")]
    tifffile.imwrite(file := io.BytesIO(), pixels * (alpha > 0)[..., None], extratags=tags)
    assert np.array_equal(regions.map(file).labels, result.labels)
    coarse, empty = regions.shares(iter([Image.fromarray(transparent), 0 * transparent]))
    assert coarse.shares == pytest.approx(result.shares, abs=0.05)
    assert "has data" in empty.cause


@pytest.mark.slow
def test_region_model_and_index_record_the_white_level_and_exclude_invalid_pixels(tmp_path):
    masks, alpha = [], np.full((96, 128), 4095, np.uint16)
    alpha[60:] = 0
    for seed in range(6):
        pixels, mask = generate_landscape(seed)
        samples = np.dstack([pixels * np.uint16(16), alpha])
        tifffile.imwrite(tmp_path / f"{seed}.tif", samples, photometric="rgb")
        masks.append(mask)
    photos = veduta.find_photos(tmp_path)
    settings = veduta.RegionSettings(min_view_count=16, max_view_count=16)
    regions = veduta.train_regions(photos, masks, ["air", "field"], settings=settings, n_jobs=1)
    assert regions.decode_options.white_level == 4095
    index = veduta.SceneIndex.build(photos, n_jobs=1)
    assert index.embedding.extractor.loader.preprocessing.white_level == 4095
    expected = [list(result.shares.values()) for result in veduta.load_regions().shares(photos)]
    assert np.abs(index.region_shares / 255 - expected).max() < 0.1
