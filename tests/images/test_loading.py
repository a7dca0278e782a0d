"""Decoding of files, arrays and Pillow images by `load_photo`."""

import hashlib
import io
import json
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import veduta
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from veduta import _native
from veduta.files.discovery import find_photos
from veduta.images.formats import DecodeOptions
from veduta.images.loading import load_photo
from veduta.runtime.errors import PhotoError

GREY_OPTIONS = DecodeOptions(grey=True)


@pytest.fixture(scope="module")
def image():
    noise = np.random.default_rng(0).integers(40, 216, (6, 8, 3), np.uint8)
    return Image.fromarray(noise).resize((163, 121), Image.Resampling.BICUBIC)


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, int) - np.asarray(expected, int)).mean()


@pytest.mark.slow
def test_photo_variants_match_their_manifest(data, tmp_path):
    source = min(data("bsds500/images/train").glob("*.jpg"))
    tool = data("../tools/photo_variants.py")
    subprocess.run([sys.executable, tool, source, tmp_path], check=True)
    reference = Image.open(tmp_path / "reference.png")
    luma = np.asarray(reference.convert("L"))[:, :, None]
    photo_paths = find_photos(tmp_path)
    for entry in json.loads((tmp_path / "manifest.json").read_text()):
        path, group = tmp_path / entry["file"], entry["group"]
        assert (path in photo_paths) == (group != "junk"), entry
        if group == "bad":
            with pytest.raises(PhotoError, match=r"empty|truncated|web page|LFS"):
                veduta.read_image(path)
        elif group == "odd":
            assert veduta.read_image(path).shape == (*Image.open(path).size[::-1], 3)
        elif group != "junk":
            expected = reference if group == "same" else luma
            assert compute_mean_error(veduta.read_image(path), expected) < 6, entry
            assert compute_mean_error(load_photo(path, GREY_OPTIONS).pixels, luma) < 6, entry
            reduced = load_photo(path, DecodeOptions(min_area=2000))
            assert reduced.size == reference.size, entry
            resized = Image.fromarray(veduta.read_image(path)).resize(reduced.pixels.shape[1::-1])
            assert compute_mean_error(reduced.pixels, resized) < 10, entry
            with Image.open(path) as image:
                assert np.array_equal(load_photo(image).pixels, load_photo(path).pixels), entry


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True}])
def test_plain_jpegs_decode_as_in_pillow(image, tmp_path, mode, options):
    path = tmp_path / "a.jpg"
    image.convert(mode).save(path, **options)
    assert np.array_equal(load_photo(path).pixels.squeeze(), Image.open(path))
    assert (
        compute_mean_error(
            load_photo(path, GREY_OPTIONS).pixels[:, :, 0], Image.open(path).convert("L")
        )
        < 0.5
    )


@pytest.mark.parametrize("orientation", [None, 1, 6])
@pytest.mark.parametrize(
    ("min_area", "reduction"), [(1, 8), (300, 8), (301, 4), (4000, 2), (10**6, 1)]
)
def test_jpegs_are_reduced_as_far_as_min_area_allows(
    image, tmp_path, orientation, min_area, reduction
):
    exif = Image.Exif()
    exif[274] = orientation
    image.save(tmp_path / "a.jpg", quality=95, subsampling=0, exif=exif if orientation else b"")
    photo = load_photo(tmp_path / "a.jpg", DecodeOptions(min_area))
    expected = np.rot90(image.reduce(reduction), -1 if orientation == 6 else 0)
    assert photo.size == ((121, 163) if orientation == 6 else (163, 121))
    assert photo.pixels.shape == expected.shape
    assert compute_mean_error(photo.pixels, expected) < 6


@pytest.mark.parametrize("subsampling", ["grey", "4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize(
    "options",
    [
        {"quality": 30},
        {"quality": 100},
        {"quality": 92, "optimize": True},
        {"quality": 92, "restart_marker_blocks": 7},
        {"quality": 75, "progressive": True},
    ],
)
@pytest.mark.slow
def test_block_means_match_libjpeg(image, subsampling, options):
    noise = np.random.default_rng(0).normal(0, np.linspace(0, 40, 1001), (603, 1001))
    pixels = np.asarray(image.resize((1001, 603))) + noise[:, :, None]
    noisy_image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    if subsampling == "grey":
        noisy_image.convert("L").save(file := io.BytesIO(), "JPEG", **options)
    else:
        noisy_image.save(file := io.BytesIO(), "JPEG", subsampling=subsampling, **options)
    luma, colours = Image.open(file), Image.open(file)
    luma.draft("L", (1, 1))
    colours.draft(None, (1, 1))
    content = file.getvalue()
    difference = _native.decode_jpeg_block_means(content, True)[:, :, 0] - np.asarray(luma, int)
    assert np.abs(difference).max() <= (2 if "progressive" in options else 0)
    # For subsampled chroma, libjpeg has more detail than block means hold.
    tolerance = 3 if subsampling in ("4:2:2", "4:2:0") or "progressive" in options else 0.01
    assert (
        compute_mean_error(_native.decode_jpeg_block_means(content, False).squeeze(), colours)
        < tolerance
    )
    assert _native.decode_jpeg_block_means(content[:-100], True) is None


@pytest.mark.parametrize(("mode", "options"), [("CMYK", {}), ("RGB", {"keep_rgb": True})])
def test_cmyk_and_rgb_jpegs_are_reduced_by_libjpeg(image, tmp_path, mode, options):
    image.convert(mode).save(tmp_path / "a.jpg", **options)
    photo = load_photo(tmp_path / "a.jpg", DecodeOptions(min_area=1))
    assert compute_mean_error(photo.pixels, image.reduce(8)) < 3


def test_large_bmp_is_reduced_and_digested_from_its_file(image, tmp_path):
    path = tmp_path / "a.bmp"
    image.resize((2400, 1800)).save(path)
    photo = load_photo(path, DecodeOptions(min_area=100_000))
    assert (photo.size, photo.pixels.shape) == ((2400, 1800), (900, 1200, 3))
    assert photo.digest == hashlib.sha256(path.read_bytes()).digest()[:16]


def test_arrays_of_every_dtype_and_layout_match_the_file(image, tmp_path):
    image.save(tmp_path / "a.png")
    rgb = veduta.read_image(tmp_path / "a.png")
    assert rgb.flags.writeable
    assert load_photo(rgb).pixels is rgb
    opaque = np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)])
    for photo, order in [
        (rgb / 255, "rgb"),
        ((rgb / 255).astype(np.float32), "rgb"),
        (rgb * np.uint16(257), "rgb"),
        ((rgb * np.uint16(257)).astype(">u2"), "rgb"),
        (np.asfortranarray(rgb), "rgb"),
        (rgb.repeat(2, axis=1)[:, ::2], "rgb"),
        (rgb[:, :, ::-1], "bgr"),
        (opaque, "rgb"),
        (opaque[:, :, [2, 1, 0, 3]], "bgr"),
        (image, "bgr"),
    ]:
        loaded = load_photo(photo, channel_order=order)
        assert loaded.pixels.flags.c_contiguous
        assert np.array_equal(loaded.pixels, rgb)
        luma = load_photo(photo, GREY_OPTIONS, order)
        assert np.array_equal(luma.pixels[:, :, 0], image.convert("L"))
        assert luma.digest == loaded.digest == load_photo(rgb).digest
    assert load_photo(rgb.reshape(163, 121, 3)).digest != load_photo(rgb).digest


@pytest.mark.parametrize(
    ("photo", "error_type", "cause"),
    [
        (np.zeros((8, 8), np.int64), TypeError, "int64"),
        (np.zeros((8, 8), bool), TypeError, "bool"),
        ([[1, 2]], TypeError, "list"),
        (None, TypeError, "NoneType"),
        (np.zeros((3, 8, 8), np.uint8), ValueError, r"\(3, 8, 8\)"),
        (np.zeros(8, np.uint8), ValueError, "shape"),
        (np.zeros((0, 8), np.uint8), ValueError, "empty"),
        (np.full((8, 8), np.nan), ValueError, "NaN"),
        (np.full((8, 8), 255.0), ValueError, r"\[0, 1\]"),
    ],
)
def test_invalid_array_error_names_the_cause(photo, error_type, cause):
    with pytest.raises(error_type, match=cause):
        load_photo(photo)


def test_transparency_is_composited_over_white(tmp_path):
    Image.new("RGBA", (4, 4), (0, 0, 200, 0)).save(tmp_path / "alpha.png")
    Image.new("P", (4, 4)).save(tmp_path / "palette.gif", transparency=0)
    Image.new("LA", (4, 4), (0, 0)).save(tmp_path / "grey.png")
    assert [veduta.read_image(path).min() for path in find_photos(tmp_path)] == [255] * 3


def test_srgb_profile_leaves_pixels_unchanged(image, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    image.save(tmp_path / "a.png", icc_profile=profile)
    assert np.array_equal(veduta.read_image(tmp_path / "a.png"), image)


@pytest.mark.parametrize("suffix", ["heic", "avif", "jp2", "ppm", "webp", "png", "tif"])
def test_exif_orientation_is_applied_in_every_format(image, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    exif[274] = 6
    stored = image.transpose(Image.Transpose.ROTATE_90)
    if suffix == "heic":
        stored.info["exif"] = exif.tobytes()
        heif = pytest.importorskip("pillow_heif")
        # Registering the plugin here would hide a reader that depends on it.
        heif.encode("RGB", stored.size, stored.tobytes(), path, exif=exif.tobytes(), quality=90)
    elif suffix in ("jp2", "ppm"):
        image.save(path)
    else:
        stored.save(path, exif=exif)
        assert ImageOps.exif_transpose(Image.open(path)).size == image.size
    assert compute_mean_error(veduta.read_image(path), image) < 6
    assert load_photo(path).size == image.size


def test_heic_without_pillow_heif_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(PhotoError, match=r"\[heic\]"):
        load_photo(tmp_path / "a.heic")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_pillow_pixel_limit_is_neither_applied_nor_changed(image, tmp_path, monkeypatch, suffix):
    exif = Image.Exif()
    exif[0x112] = 1
    image.save(tmp_path / f"a.{suffix}", exif=exif)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert load_photo(tmp_path / f"a.{suffix}").size == image.size
    assert Image.MAX_IMAGE_PIXELS == 100


def test_photo_over_the_pixel_limit_is_rejected_from_its_header(image, tmp_path):
    image.save(tmp_path / "a.png")
    image.save(tmp_path / "a.jpg")
    png, jpeg = (bytearray((tmp_path / name).read_bytes()) for name in ("a.png", "a.jpg"))
    struct.pack_into(">II", png, 16, 20000, 20000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 20000, 20000)
    for content in (png, jpeg):
        (tmp_path / "huge").write_bytes(content)
        with pytest.raises(PhotoError, match=r"20000 x 20000 .* 250 megapixels"):
            load_photo(tmp_path / "huge")


def test_unreadable_path_error_names_the_cause(image, tmp_path):
    image.save(tmp_path / "raw.NEF", "TIFF")
    causes = {"missing.jpg": "no such file", "raw.NEF": "camera raw"}
    if os.name == "posix":
        os.mkfifo(tmp_path / "pipe.jpg")
        causes |= {"pipe.jpg": "pipe", ".": "a (folder|directory), not a photo"}
    for name, cause in causes.items():
        with pytest.raises(PhotoError, match=cause):
            load_photo(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@given(offset=st.integers(0, 700), byte=st.integers(0, 255), length_fraction=st.floats(0.5, 1.5))
def test_corrupt_file_decodes_or_raises_photo_error(
    image, tmp_path_factory, file_format, offset, byte, length_fraction
):
    image.save(buffer := io.BytesIO(), file_format)
    content = bytearray(buffer.getvalue())
    content[offset % len(content)] = byte
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content[: int(length_fraction * len(content))])
    try:
        assert load_photo(path).pixels.shape[2] in (1, 3)
    except PhotoError as error:
        assert error.cause
