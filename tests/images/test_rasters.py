"""One picture gives the same pixels and validity in any container, as a photo and as a mosaic."""

import io
import tempfile
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
import veduta
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp
from support.segmentation_data import write_geotiff
from veduta.images import formats, rasters
from veduta.images.formats import DecodeOptions
from veduta.images.loading import load_photo
from veduta.images.rasters import open_raster

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

RGB = np.random.default_rng(0).integers(1, 255, (40, 52, 3), np.uint8)
VALID_MASK = np.tri(40, 52, 20, dtype=bool)
# The dtype, the factor from 8 bits, and a no-data value.
DEPTHS = {
    "8 bits": ("uint8", 1, 0),
    "12 bits": ("uint16", 16, 65535),
    "16 bits": ("uint16", 257, 0),
    "signed": ("int16", 8, -9999),
    "floats": ("float32", 1 / 255, float(np.finfo(np.float32).min)),
}
UNSIGNED_DEPTHS = ["8 bits", "12 bits", "16 bits"]
MASK_FORMS = ["none", "nodata", "NODATA_VALUES", "alpha", "alpha and nodata", "external mask"]
TIFF_MASK_FORMS = [*MASK_FORMS, "internal mask", "alpha in band 5"]
# GDAL's driver, its options, and the depths and mask forms that it can store.
CONTAINERS = {
    "strips": ("GTiff", {}, DEPTHS, TIFF_MASK_FORMS),
    "tiles": ("GTiff", {"tiled": True, "compress": "lzw"}, DEPTHS, TIFF_MASK_FORMS),
    "planes": ("GTiff", {"interleave": "band", "compress": "zstd"}, DEPTHS, TIFF_MASK_FORMS),
    "BigTIFF": ("GTiff", {"bigtiff": "yes", "endianness": "big"}, DEPTHS, TIFF_MASK_FORMS),
    "LERC": ("GTiff", {"compress": "lerc"}, DEPTHS, TIFF_MASK_FORMS),
    "WebP": ("GTiff", {"compress": "webp", "webp_lossless": True}, ["8 bits"], MASK_FORMS),
    "PNG": ("PNG", {}, UNSIGNED_DEPTHS, MASK_FORMS),
    "JP2": ("JP2OpenJPEG", {"quality": 100, "reversible": True}, UNSIGNED_DEPTHS, MASK_FORMS),
}


def read_both_ways(path):
    """Return the pixels and mask of `path`, which must be equal as a photo and as a mosaic."""
    photo = load_photo(path, DecodeOptions(needs_mask=True))
    shape = photo.pixels.shape[:2]
    photo_mask = np.ones(shape, bool) if photo.valid_mask is None else photo.valid_mask
    with open_raster(path) as raster:
        assert raster.shape == shape
        for rows in slice(0, 7), slice(7, shape[0]):
            values, mask = raster.read_window((rows, slice(0, shape[1])))
            assert np.array_equal(values, photo.pixels[rows])
            assert (photo_mask[rows] == (True if mask is None else mask)).all()
    return photo.pixels, photo_mask


def write_picture(directory, pixels, valid_mask, container, depth, mask_form):
    driver, options, *_ = CONTAINERS[container]
    dtype, factor, nodata = DEPTHS[depth]
    bands = list((pixels.transpose(2, 0, 1) * float(factor)).astype(dtype))
    names = ["red", "green", "blue"] if len(bands) == 3 else ["gray"]
    if mask_form.lower().startswith("nodata"):
        bands = [np.where(valid_mask, band, nodata) for band in bands]
    if mask_form == "alpha in band 5" and len(bands) == 3:
        bands, names = [*bands, bands[0]], [*names, "undefined"]
    if mask_form.startswith("alpha"):
        bands, names = [*bands, valid_mask * (1 if factor < 1 else 255)], [*names, "alpha"]
    source = write_geotiff(directory / "source.tif", np.array(bands).astype(dtype))
    with rasterio.open(source, "r+") as dataset:
        dataset.colorinterp = [ColorInterp[name] for name in names]
        if mask_form.endswith("nodata"):
            dataset.nodata = nodata
        elif mask_form == "NODATA_VALUES":
            dataset.update_tags(NODATA_VALUES=" ".join([str(nodata)] * len(bands)))
    rasterio.shutil.copy(source, path := directory / "picture.image", driver, **options)
    if mask_form == "internal mask":
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(path, "r+") as dataset:
            dataset.write_mask(valid_mask)
    elif mask_form == "external mask":
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(source, "r+") as dataset:
            dataset.write_mask(valid_mask)
        Path(f"{source}.msk").rename(f"{path}.msk")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=25, deadline=None)
@given(data=st.data(), seed=st.integers(0, 999), is_grey=st.booleans())
def test_every_container_depth_and_mask_form_decodes_as_in_gdal(container, data, seed, is_grey):
    depth, mask_form = (data.draw(st.sampled_from(list(v))) for v in CONTAINERS[container][2:])
    rng = np.random.default_rng(seed)
    pixels = rng.integers(1, 255, (33, 47, 1 if is_grey and container != "WebP" else 3), np.uint8)
    valid_mask = rng.random((33, 47)) < (2 if mask_form == "none" else 0.7)
    with tempfile.TemporaryDirectory() as directory:
        path = write_picture(Path(directory), pixels, valid_mask, container, depth, mask_form)
        actual_pixels, actual_mask = read_both_ways(path)
        with rasterio.open(path) as dataset:
            gdal_samples = dataset.read(out_dtype=float)[: pixels.shape[2]].transpose(1, 2, 0)
            # GDAL's own mask omits alpha beside a no-data value, past four bands, or as floats.
            has_alpha = mask_form.startswith("alpha")
            gdal_mask = (dataset.read(dataset.count) if has_alpha else dataset.dataset_mask()) > 0
    assert np.array_equal(actual_mask, gdal_mask) and np.array_equal(actual_mask, valid_mask)
    assert (actual_pixels == np.rint(gdal_samples / DEPTHS[depth][1]))[valid_mask].all()
    assert (actual_pixels == pixels)[valid_mask].all()


def test_read_window_orders_bands_by_colour_interpretation(tmp_path):
    y, x = np.mgrid[:390, :610]
    path = write_geotiff(
        tmp_path / "in.tif", np.uint8([x, y, x + y, 0 * x]), photometric="minisblack"
    )
    with rasterio.open(path, "r+") as dataset:
        dataset.colorinterp = [ColorInterp[name] for name in ("blue", "green", "red", "undefined")]
    with open_raster(path) as raster:
        pixels = raster.read_window(window := np.s_[5:40, 7:90])
    assert pixels.valid_mask is None
    assert (pixels.values == np.dstack([x + y, y, x])[window]).all()


@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(16)])
def test_infrared_tagged_as_alpha_is_neither_blended_nor_a_mask(factor, tmp_path):
    infrared = RGB[..., 1] // 2
    infrared[:5] = 0
    bands = (np.dstack([RGB, infrared]) * VALID_MASK[..., None] * factor).transpose(2, 0, 1)
    write_geotiff(tmp_path / "geo.tif", bands, photometric="rgb", alpha="yes")
    tifffile.imwrite(tmp_path / "plain.tif", bands.transpose(1, 2, 0), photometric="rgb")
    for path in tmp_path.iterdir():
        pixels, valid_mask = read_both_ways(path)
        assert np.array_equal(valid_mask, VALID_MASK) and (pixels == RGB)[VALID_MASK].all()


def test_alpha_gradient_in_a_tiff_is_composited_as_in_a_png(tmp_path):
    image = Image.fromarray(RGB)
    image.putalpha(Image.linear_gradient("L").rotate(90).resize(image.size))
    for name in "a.png", "a.tif":
        image.save(tmp_path / name)
    assert np.array_equal(*map(veduta.read_image, tmp_path.iterdir()))


@pytest.mark.parametrize("nodata", ["-3.40282e+38", "-3.4028234663852886e+38", "-3.4e38"])
def test_rounded_float_nodata_is_invalid(nodata, tmp_path):
    samples = np.where(VALID_MASK[..., None], RGB / 255, np.finfo("f").min).astype("f")
    tags = [(42113, "s", 0, nodata), (33922, "d", 6, (0, 0, 0, 5, 5, 0))]
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", extratags=tags)
    assert np.array_equal(read_both_ways(tmp_path / "a.tif")[1], VALID_MASK)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_transparency_follows_the_exif_orientation(suffix, orientation, tmp_path):
    image = Image.fromarray(np.dstack([RGB, VALID_MASK * np.uint8(255)]))
    image.getexif()[274] = orientation
    image.save(path := tmp_path / f"a.{suffix}", exif=image.getexif())
    expected = np.asarray(ImageOps.exif_transpose(image))
    pixels, valid_mask = read_both_ways(path)
    assert np.array_equal(valid_mask, expected[..., 3] > 0)
    assert (pixels == expected[..., :3])[valid_mask].all()


@pytest.mark.parametrize("bit_count", [1, 2, 4])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_geotiff_of_under_8_bits_has_full_contrast(bit_count, photometric, tmp_path):
    levels = RGB[..., 0] >> (8 - bit_count)
    path = write_geotiff(tmp_path / "a.tif", [levels], nbits=bit_count, photometric=photometric)
    expected = levels * (255 // (2**bit_count - 1))
    actual = read_both_ways(path)[0][..., 0]
    assert np.array_equal(actual, ~expected if photometric == "miniswhite" else expected)


def test_palette_cmyk_and_jpeg_geotiffs_decode_alike_as_photo_and_mosaic(tmp_path):
    path = write_geotiff(tmp_path / "palette.tif", [RGB[..., 0] * VALID_MASK], nodata=0)
    with rasterio.open(path, "r+") as dataset:
        dataset.write_colormap(1, {value: (value, 9, 255 - value) for value in range(256)})
    pixels, valid_mask = read_both_ways(path)
    assert np.array_equal(valid_mask, VALID_MASK)
    assert (pixels[..., 2] == ~RGB[..., 0])[VALID_MASK].all()
    inks = np.dstack([~RGB, 0 * RGB[..., 0]]).transpose(2, 0, 1)
    path = write_geotiff(tmp_path / "cmyk.tif", inks, photometric="cmyk")
    assert np.array_equal(read_both_ways(path)[0], RGB)
    bands = np.broadcast_to(np.uint8([200, 90, 40])[:, None, None], (3, 32, 32))
    for nodata in None, 0:
        options = {"compress": "jpeg", "photometric": "ycbcr", "nodata": nodata}
        pixels, _ = read_both_ways(write_geotiff(tmp_path / "jpeg.tif", bands, **options))
        assert np.abs(pixels - [200, 90, 40]).max() <= 2


@pytest.mark.parametrize("band_count", [3, 4])
def test_jpeg_2000_with_untagged_bands_is_read_as_a_tiff_is(band_count, tmp_path):
    options = {"dtype": "uint8", "quality": 100, "reversible": True}
    with rasterio.open(
        tmp_path / "a.jp2", "w", "JP2OpenJPEG", 52, 40, band_count, **options
    ) as file:
        file.colorinterp = [ColorInterp.undefined] * band_count
        file.write(np.dstack([RGB, RGB]).transpose(2, 0, 1)[:band_count])
    if band_count == 3:
        assert np.array_equal(veduta.read_image(tmp_path / "a.jp2"), RGB)
    else:
        with pytest.raises(veduta.PhotoError, match="4 bands"):
            veduta.read_image(tmp_path / "a.jp2")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("samples", [RGB, RGB * np.uint16(16)], ids=["8 bits", "12 bits"])
@pytest.mark.parametrize("subifds", [0, 1])
def test_leading_thumbnail_is_skipped_and_further_pages_are_reported(samples, subifds):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(RGB[::4, ::4], subfiletype=1, subifds=subifds or None)
        writer.write(samples)
    assert np.array_equal(veduta.read_image(file), RGB)
    tifffile.imwrite(file := io.BytesIO(), np.stack([samples, samples // 2]), photometric="rgb")
    with pytest.warns(UserWarning, match="several pages"):
        assert np.array_equal(veduta.read_image(file), RGB)


def test_tile_limit_is_checked_before_any_pixel_is_read(stripes_model, tmp_path, monkeypatch):
    model = veduta.load(stripes_model)
    write_geotiff(tmp_path / "a.tif", [RGB[..., 0] * np.uint16(16)])
    Image.fromarray(RGB).save(tmp_path / "a.png")
    monkeypatch.delattr(rasters, "_read_bands")
    monkeypatch.delattr(formats, "load_image")
    for path in tmp_path.iterdir():
        with pytest.raises(veduta.PhotoError, match="larger than the picture"):
            veduta.map_mosaic(path, model, 128)


@pytest.fixture
def server(monkeypatch):
    """Yields the URL of a server on 127.0.0.1, and the list of the paths requested from it."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

        def do_HEAD(self):
            self.do_GET()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "2")
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}/a.tif", requested_paths
        http_server.shutdown()


@pytest.mark.parametrize("prefix", ["", "/vsicurl/"])
@pytest.mark.parametrize("reference", ["tag", ".aux.xml", ".ovr", ".msk"])
def test_overview_or_mask_url_is_not_requested(reference, prefix, server, stripes_model, tmp_path):
    url, requested_paths = prefix + server[0], server[1]
    path = write_geotiff(tmp_path / "a.tif", [RGB[..., 0] * np.uint16(16)])
    if reference == "tag":
        with rasterio.open(path, "r+") as dataset:
            dataset.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=url)
    elif reference == ".aux.xml":
        Path(f"{path}.aux.xml").write_text(
            f'<PAMDataset><SRS>{url}</SRS><Metadata domain="OVERVIEWS">'
            f'<MDI key="OVERVIEW_FILE">{url}</MDI></Metadata></PAMDataset>'
        )
    else:
        Path(f"{path}{reference}").write_text(
            '<VRTDataset rasterXSize="52" rasterYSize="40">'
            '<Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>'
            '<VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
            f"<SourceFilename>{url}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
        )
    output = tmp_path / "map.tif"
    with (
        pytest.raises(veduta.PhotoError, match="its mask") if reference == ".msk" else nullcontext()
    ):
        veduta.map_mosaic(path, veduta.load(stripes_model), 40, output, quick=True)
        rasters.read_overviews(path, output, 10)
        veduta.load_regions().map(path).save(output)
    assert not requested_paths
