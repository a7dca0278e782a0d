"""`map_mosaic`: a scene model over a large image, and GeoTIFF input and output."""

import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import rasterio
import veduta
from PIL import Image
from rasterio.control import GroundControlPoint
from support.segmentation_data import (
    MOSAIC_CRS,
    MOSAIC_LABELS,
    MOSAIC_PIXELS,
    MOSAIC_TRANSFORM,
    MOSAIC_VALID_MASK,
    write_geotiff,
)
from veduta import _native
from veduta.backbones.session import Network
from veduta.runtime.progress import set_progress_listener
from veduta.segmentation import tiling

BACKBONE_MODEL_PATH = Path(__file__).parents[1] / "compatibility/formats/2/onnx-backbone.veduta"


@pytest.fixture(scope="module")
def model(stripes_model):
    return veduta.load(stripes_model)


@pytest.fixture(scope="module")
def quick_map(model):
    return veduta.map_mosaic(MOSAIC_PIXELS, model, 128, quick=True)


def test_map_mosaic_resolves_boundaries_finer_than_a_tile(model, quick_map):
    result = veduta.map_mosaic(MOSAIC_PIXELS, model, 128)
    assert (result.labels == MOSAIC_LABELS).mean() > 0.96
    assert (quick_map.labels == MOSAIC_LABELS).mean() > 0.94
    assert result.shares["upright"] == (result.labels == 2).mean()
    assert not result.unfamiliar


def test_map_mosaic_is_invariant_to_chunk_size_and_thread_count(model, quick_map, monkeypatch):
    result = veduta.map_mosaic(MOSAIC_PIXELS, model, 128, quick=True, n_jobs=3)
    assert (result.labels == quick_map.labels).all()
    monkeypatch.setattr(tiling, "_CHUNK_AREA", 60_000)
    monkeypatch.setattr(tiling, "_UNMIXING_SIZE", 5)
    result = veduta.map_mosaic(MOSAIC_PIXELS, model, 128, quick=True)
    assert (result.labels == quick_map.labels).mean() > 0.99


def test_backbone_receives_the_windows_that_numpy_slicing_gives(monkeypatch):
    model, inputs, run_network = veduta.load(BACKBONE_MODEL_PATH), [], Network.run

    def record_input(network, pixels):
        inputs.append(pixels.tobytes())
        return run_network(network, pixels)

    monkeypatch.setattr(Network, "run", record_input)
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    veduta.map_mosaic(pixels, model, 64, n_jobs=2)
    actual_inputs = sorted(inputs)
    inputs.clear()
    full_windows = [pixels[:, x : x + 64] for x in (0, 16, 32)]
    mirrored_windows = [
        np.pad(pixels[y : y + 32, x : x + 32], ((0, 32), (0, 32), (0, 0)), "symmetric")
        for y in range(0, 33, 16)
        for x in range(0, 65, 16)
    ]
    model.predict(full_windows + mirrored_windows)
    assert inputs and actual_inputs == sorted(inputs)


def test_backbone_error_propagates_with_its_type(monkeypatch):
    def raise_error(network, pixels):
        raise ZeroDivisionError

    monkeypatch.setattr(Network, "run", raise_error)
    with pytest.raises(ZeroDivisionError):
        veduta.map_mosaic(MOSAIC_PIXELS, veduta.load(BACKBONE_MODEL_PATH), 256)


def test_keyboard_interrupt_cancels_a_chunk_and_writes_no_output(model, tmp_path):
    percentages = []

    def raise_interrupt(percentage):
        percentages.append(percentage)
        raise KeyboardInterrupt

    with (
        set_progress_listener(lambda description, total: nullcontext(raise_interrupt)),
        pytest.raises(KeyboardInterrupt),
    ):
        veduta.map_mosaic(MOSAIC_PIXELS, model, 32, tmp_path / "map.png")
    assert sum(percentages) < 100 and not list(tmp_path.iterdir())


def test_segmenter_rejects_mismatched_arguments(model):
    segmenter = _native.MosaicSegmenter((64, 64), 3, 64, 1, 1 << 20, 64)
    (chunk,) = segmenter.plan_labelling()
    (foreign_chunk,) = _native.MosaicSegmenter((64, 99), 3, 64, 1, 1 << 20, 64).plan_labelling()
    pixels = np.zeros((64, 64, 1), np.uint8)
    for arguments, expected_message in [
        ((chunk, pixels[1:], None), "the chunk's size, 64×64"),
        ((chunk, pixels, np.ones((32, 128), bool)), "valid_mask must have"),
        ((foreign_chunk, pixels, None), "not planned for this mosaic"),
    ]:
        with pytest.raises(ValueError, match=expected_message):
            segmenter.classify_chunk(model.native, {}, *arguments, None)
    with pytest.raises(ValueError, match="call unmix_scores"):
        segmenter.label_chunk(chunk, pixels, None)


@pytest.mark.parametrize(
    ("bands", "options"),
    [
        (
            [MOSAIC_PIXELS * MOSAIC_VALID_MASK] * 3,
            {"nodata": 0, "tiled": True, "compress": "deflate"},
        ),
        (
            [MOSAIC_PIXELS] * 3 + [np.uint8(255) * MOSAIC_VALID_MASK],
            {"photometric": "rgb", "alpha": "yes"},
        ),
        ([np.where(MOSAIC_VALID_MASK, MOSAIC_PIXELS.astype("u2") << 4, 65535)], {"nodata": 65535}),
        (
            [np.where(MOSAIC_VALID_MASK, MOSAIC_PIXELS.astype("i2") << 3, -9999)] * 3,
            {"nodata": -9999},
        ),
        (
            [np.where(MOSAIC_VALID_MASK, MOSAIC_PIXELS / 255, np.nan).astype("f")],
            {"nodata": np.nan},
        ),
    ],
    ids=["no-data", "alpha", "12 bits", "signed", "floats"],
)
def test_geotiff_map_preserves_georeferencing_and_nodata(bands, options, model, tmp_path):
    source = write_geotiff(tmp_path / "in.tif", bands, **options)
    result = veduta.map_mosaic(source, model, 128, tmp_path / "out.tif", quick=True)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        labels = dataset.read(1)
        assert dataset.crs == MOSAIC_CRS and dataset.nodata == 255
        assert dataset.transform == rasterio.Affine(*MOSAIC_TRANSFORM)
        assert dataset.colormap(1)[2][:3] == result.colours[2]
        assert dataset.tags(1)["CLASS_2"] == "upright"
    assert ((labels != 255) == MOSAIC_VALID_MASK).all()
    assert (labels == MOSAIC_LABELS)[MOSAIC_VALID_MASK].mean() > 0.93
    assert result.shares["level"] == pytest.approx((labels[MOSAIC_VALID_MASK] == 0).mean())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.tif", "out.tif"]


def test_geotiff_map_preserves_control_points_and_world_files(model, tmp_path):
    coordinates = [(0, 0, 7, 9), (0, 600, 8, 9), (300, 0, 7, 8)]
    points = [GroundControlPoint(*point) for point in coordinates]
    write_geotiff(tmp_path / "points.tif", [MOSAIC_PIXELS], gcps=points, crs="EPSG:4326")
    Image.fromarray(MOSAIC_PIXELS).save(tmp_path / "world.tif")
    (tmp_path / "world.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    for name in "points", "world":
        veduta.map_mosaic(tmp_path / f"{name}.tif", model, 390, tmp_path / f"{name} map.tif")
    with rasterio.open(tmp_path / "points map.tif") as dataset:
        assert [point.x for point in dataset.gcps[0]] == [7, 8, 7]
        assert dataset.gcps[1] == "EPSG:4326"
    with rasterio.open(tmp_path / "world map.tif") as dataset:
        assert dataset.transform == rasterio.Affine(2, 0, 100, 0, -2, 200)


def test_geotiff_without_rasterio_raises_import_error(model, tmp_path, monkeypatch):
    source = write_geotiff(tmp_path / "in.tif", [MOSAIC_PIXELS])
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(ImportError, match=r"\[geo\]"):
        veduta.map_mosaic(source, model, 128)
