"""A map has the georeferencing that GDAL reads for its input."""

import sys

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import veduta
from PIL import Image
from rasterio.control import GroundControlPoint
from support.commands import run_veduta
from support.segmentation_data import generate_landscape, write_geotiff
from veduta.images.rasters import choose_map_suffix

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

PIXELS = generate_landscape(0)[0]
BANDS = PIXELS.transpose(2, 0, 1)
WORLD_FILE = "2\n0\n0\n-2\n101\n199\n"


def read_georeferencing(path):
    with rasterio.open(path) as dataset:
        points, points_crs = dataset.gcps
        positions = [(point.row, point.col, point.x, point.y) for point in points]
        assert positions or not dataset.transform.is_identity
        return dataset.shape, dataset.transform, dataset.crs, positions, points and points_crs


def write_inputs(directory):
    directory.mkdir()
    source = write_geotiff(directory / "tags.tif", BANDS)
    rasterio.shutil.copy(source, directory / "boxes.jp2", "JP2OpenJPEG")
    rasterio.shutil.copy(source, directory / "xml.png", "PNG")
    write_geotiff(directory / "baseline.TIFF", BANDS, profile="BASELINE")
    points = [GroundControlPoint(*point) for point in [(0, 0, 7, 9), (0, 9, 8, 9), (9, 0, 7, 8)]]
    for name, options in ("points", {"gcps": points, "crs": "EPSG:4326"}), ("centres", {}):
        with rasterio.open(
            write_geotiff(directory / f"{name}.tif", BANDS, **options), "r+"
        ) as file:
            file.update_tags(AREA_OR_POINT="Point")
    for name, suffix, orientation in (
        ("a.jpg", ".jgw", 1),
        ("b.jpg", ".wld", 6),
        ("c.tif", ".tfw", 8),
    ):
        (exif := Image.Exif())[274] = orientation
        Image.fromarray(PIXELS).save(directory / name, exif=exif)
        (directory / name).with_suffix(suffix).write_text(WORLD_FILE)
    return veduta.find_photos(directory)


@pytest.mark.slow
@pytest.mark.parametrize("is_tiled", [False, True])
def test_map_command_preserves_every_form_of_georeferencing(is_tiled, stripes_model, tmp_path):
    paths = write_inputs(tmp_path / "in")
    options = ["-m", stripes_model, "--tile=96", "--quick"] * is_tiled
    run_veduta(
        "map", tmp_path / "in", "-o", tmp_path / "out", "--report", tmp_path / "a.html", *options
    )
    assert len(paths) == 9
    for path in paths:
        actual = read_georeferencing(tmp_path / "out" / f"{path.stem}.tif")
        assert actual == read_georeferencing(path), path


def test_georeferenced_map_named_png_is_a_png_with_a_sidecar(tmp_path):
    source = write_geotiff(tmp_path / "in.tif", BANDS)
    (result := veduta.load_regions().map(source)).save(output := tmp_path / "map.png")
    assert np.array_equal(Image.open(output, formats=["PNG"]), result.labels)
    assert read_georeferencing(output) == read_georeferencing(source)


def test_region_map_without_rasterio_warns_and_is_a_png(tmp_path, monkeypatch):
    source = write_geotiff(tmp_path / "in.tif", BANDS)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.warns(UserWarning, match=r"\[geo\]"):
        assert veduta.load_regions().map(source).georeference is None
    assert choose_map_suffix(source, is_tiled=False) == ".png"
