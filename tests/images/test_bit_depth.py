"""High-bit-depth files and arrays decode to the 8-bit pixels that they were made from."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
import veduta
from PIL import Image, ImageCms
from veduta.images.formats import DecodeOptions
from veduta.images.loading import load_photo
from veduta.runtime.errors import PhotoError

codecs = pytest.importorskip("imagecodecs")

RGB = np.random.default_rng(0).integers(0, 256, (37, 50, 3), np.uint8)
GREY = RGB[:, :, :1]
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def widen_samples(pixels, bit_count):
    """Return `pixels` with `bit_count` bits. The added bits are sensor-like noise."""
    noise = np.random.default_rng(1).integers(0, 1 << (bit_count - 8), pixels.shape, np.uint16)
    return pixels.astype(np.uint16) << (bit_count - 8) | noise


def encode_tiff(samples, planar=False, **options):
    options.setdefault("photometric", "rgb" if samples.shape[2] > 2 else "minisblack")
    if samples.shape[2] > 1:
        options["planarconfig"] = "separate" if planar else "contig"
    stored = np.moveaxis(samples, 2, 0) if planar else samples
    tifffile.imwrite(file := io.BytesIO(), stored.squeeze(), **options)
    return file.getvalue()


def encode_png(samples, chunk_type=b"", body=b""):
    content = bytes(codecs.png_encode(np.ascontiguousarray(samples.squeeze())))
    checksum = struct.pack(">I", zlib.crc32(chunk_type + body))
    chunk = struct.pack(">I", len(body)) + chunk_type + body + checksum
    return content[:33] + chunk + content[33:] if chunk_type else content


def encode_pnm(samples, maximum=65535, plain=False):
    height, width, channels = samples.shape
    header = f"P{2 + (channels == 3) + 3 * (not plain)} {width} {height} {maximum}\n".encode()
    text = "# comment\n" + " ".join(map(str, samples.ravel()))
    return header + (text.encode() if plain else samples.astype(">u2").tobytes())


def encode_jp2(samples, **options):
    return bytes(codecs.jpeg2k_encode(np.ascontiguousarray(samples.squeeze()), level=0, **options))


def assert_decodes_to(photo, expected, tolerance=0):
    actual = load_photo(photo).pixels
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).max() <= tolerance


ENCODERS = {
    "array": lambda samples: samples,
    "png": encode_png,
    "pnm": encode_pnm,
    "plain pnm": lambda samples: encode_pnm(samples, plain=True),
    "jp2": encode_jp2,
    "tiff": encode_tiff,
    "planar": lambda samples: encode_tiff(samples, planar=True),
    "big-endian tiles": lambda samples: encode_tiff(samples, True, byteorder=">", tile=(16, 32)),
    "bigtiff": lambda samples: encode_tiff(samples, bigtiff=True, byteorder=">"),
    "lzw": lambda samples: encode_tiff(samples, compression="lzw", predictor=True),
    "signed": lambda samples: encode_tiff(samples.astype("i4")),
    "integral floats": lambda samples: encode_tiff(samples.astype("f4")),
    "opened png": lambda samples: Image.open(io.BytesIO(encode_png(samples))),
    "opened planar": lambda samples: Image.open(io.BytesIO(encode_tiff(samples, planar=True))),
}


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_bit_depth_decodes_to_the_8_bit_pixels(encoder, pixels):
    for bit_count in (8, 9, 10, 11, 12, 13, 14, 16):
        assert_decodes_to(ENCODERS[encoder](widen_samples(pixels, bit_count)), pixels)


@pytest.mark.parametrize("outlier", [6000, 17000, 65535])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_outliers_are_clipped(encoder, outlier):
    samples, expected = widen_samples(RGB, 12), RGB.copy()
    samples[:2, :2], expected[:2, :2] = outlier, 255
    assert_decodes_to(ENCODERS[encoder](samples), expected)


def test_few_negative_or_over_bright_values_are_clipped():
    integers, floats, expected = widen_samples(RGB, 12).astype("i4"), RGB / 255, RGB.copy()
    integers[0, :2], floats[0, :2], expected[0, :2] = (
        [[-2000], [70000]],
        [[-3], [2.3]],
        [[0], [255]],
    )
    for photo in encode_tiff(integers), encode_tiff(floats), floats:
        assert_decodes_to(photo, expected)


def test_sparse_highlights_are_not_outliers():
    pixels = RGB // 4
    pixels[0, :16] = np.arange(64, 256, 12)[:, None]
    assert_decodes_to(widen_samples(pixels, 12), pixels)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_model_white_level_applies_unless_the_photo_is_full_range(encoder):
    for pixels, bit_count in (RGB // 8, 12), (RGB, 16):
        photo = ENCODERS[encoder](widen_samples(pixels, bit_count))
        assert np.array_equal(load_photo(photo, DecodeOptions(white_level=4095)).pixels, pixels)


@pytest.mark.slow
def test_model_records_one_white_level_and_applies_it_to_each_photo(tmp_path):
    rng, labels = np.random.default_rng(0), ["day", "dusk"] * 6
    photos = [rng.integers(4096 >> 3 * (i % 2), size=(64, 64, 3), dtype="u2") for i in range(12)]
    veduta.SceneClassifier("fast", n_jobs=1).fit(photos, labels).model_.save(tmp_path / "model")
    model = veduta.load(tmp_path / "model")
    assert model.loader.preprocessing.white_level == 4095
    narrowed = [(photo >> 4).astype(np.uint8) for photo in photos]
    assert np.array_equal(model.predict_proba(photos[1:2]), model.predict_proba(narrowed[1:2]))
    assert veduta.map_mosaic(np.tile(photos[1], (2, 2, 1)), model, 64).shares["dusk"] == 1


def test_loaded_pillow_image_decodes_as_its_array():
    assert_decodes_to(Image.fromarray(widen_samples(GREY, 10)[:, :, 0]), GREY)


@pytest.mark.parametrize("factor", [1, 4, 1023 / 255, 16, 4095 / 255, 64, 256, 257])
def test_dark_photo_widened_from_8_bits_is_not_brightened(factor):
    dark_pixels = RGB // 8
    assert_decodes_to(np.rint(dark_pixels * float(factor)).astype(np.uint16), dark_pixels)
    assert_decodes_to(dark_pixels // 8 * np.uint16(257), dark_pixels // 8)


@pytest.mark.parametrize("pixels", [GREY // 8, RGB // 8], ids=["grey", "colour"])
def test_declared_bit_depth_overrides_the_estimate(pixels):
    samples_12_bit, samples_16_bit, channels = (
        widen_samples(pixels, 12),
        widen_samples(pixels, 16),
        pixels.shape[2],
    )
    for content in [
        encode_tiff(samples_12_bit, extratags=[(281, "H", 1, 4095)]),
        encode_tiff(samples_16_bit, extratags=[(281, "H", 1, 65535)]),
        encode_tiff(samples_16_bit, iccprofile=SRGB_PROFILE),
        encode_png(samples_12_bit, b"sBIT", bytes([12] * channels)),
        encode_png(samples_16_bit, b"sBIT", bytes([12] * channels)),
        encode_png(samples_16_bit, b"sRGB", b"\0"),
        encode_pnm(samples_12_bit, 4095),
        encode_jp2(samples_12_bit, bitspersample=12),
    ]:
        assert_decodes_to(content, pixels)
    assert_decodes_to(encode_pnm(np.rint(pixels / 255 * 1000), 1000), pixels)


@pytest.mark.parametrize(
    "encode", [encode_png, lambda samples: encode_tiff(samples, extrasamples=["unassalpha"])]
)
@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
@pytest.mark.parametrize("opaque", [1023, 65535])
def test_alpha_bit_depth_is_independent_of_colour(encode, pixels, opaque):
    alpha = np.where(np.tri(37, 50, dtype=bool), opaque, 0).astype(np.uint16)[:, :, None]
    actual = load_photo(encode(np.dstack([widen_samples(pixels, 10), alpha]))).pixels
    assert (actual == np.where(alpha, pixels, 255)).all()


def test_float_and_multi_band_tiffs_decode_to_the_8_bit_pixels():
    eight_bands = np.dstack([RGB, GREY, GREY, GREY, GREY, GREY])
    roles = "".join(
        f'<Item name="COLORINTERP" sample="{band}" role="colorinterp">{name}</Item>'
        for band, name in enumerate(["Blue", "Green", "Red"])
    )
    for content in [
        *(encode_tiff((RGB / 255).astype(dtype)) for dtype in ("f2", "f4", "f8")),
        encode_tiff(RGB / 255, planar=True, byteorder=">", compression="zlib"),
        encode_tiff(RGB, photometric="minisblack"),
        encode_tiff(RGB, planar=True, photometric="minisblack"),
        encode_tiff(eight_bands, extrasamples=[0] * 5),
        encode_tiff(widen_samples(eight_bands[:, :, :4], 12), planar=True, extrasamples=[0]),
        encode_tiff(
            eight_bands[:, :, [2, 1, 0, 3, 4]],
            photometric="minisblack",
            extratags=[(42112, "s", 0, f"<GDALMetadata>{roles}</GDALMetadata>")],
        ),
        encode_tiff(widen_samples(np.rot90(RGB), 12), extratags=[(274, "H", 1, 6)]),
        encode_tiff(widen_samples(np.dstack([~RGB, 0 * GREY]), 16), photometric="separated"),
    ]:
        assert_decodes_to(content, RGB)
    assert_decodes_to(encode_tiff(widen_samples(~GREY, 12), photometric="miniswhite"), GREY)
    assert_decodes_to(encode_tiff(RGB[:, :, :2], extrasamples=[0]), GREY)
    half_opaque = np.dstack([RGB / 510, np.full(GREY.shape, 0.5)])
    assert_decodes_to(encode_tiff(half_opaque, extrasamples=["assocalpha"]), RGB / 2 + 127.5, 2)


@pytest.mark.parametrize(("dtype", "nodata"), [("f4", np.nan), ("i2", -9999), ("u2", 65535)])
def test_nodata_is_black_and_excluded_from_the_white_level(dtype, nodata):
    samples, expected = widen_samples(RGB, 12).astype(dtype), RGB.copy()
    samples[:5], expected[:5] = nodata, 0
    assert_decodes_to(encode_tiff(samples, extratags=[(42113, "s", 0, str(nodata))]), expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encode_tiff(RGB.repeat(4, axis=2), photometric="minisblack"), "12 bands"),
        (encode_tiff(GREY * np.float32(3.3) - 70), "float values from -70"),
        (encode_tiff(widen_samples(RGB, 16))[:-100], "truncated"),
        (encode_tiff(widen_samples(RGB, 16))[:20], "truncated"),
        (encode_png(widen_samples(RGB, 10))[:-200], "truncated"),
        (encode_pnm(widen_samples(RGB, 10))[:-101], "truncated"),
    ],
    ids=range(6),
)
@pytest.mark.filterwarnings("ignore")
def test_undecodable_file_error_names_the_cause(content, cause):
    with pytest.raises(PhotoError, match=cause):
        load_photo(content)


SCRIPT_WITHOUT_CODECS = """
import pathlib, sys
sys.modules["imagecodecs"] = None
import numpy, veduta
for path in sorted(pathlib.Path().iterdir()):
    try:
        numpy.save(path.stem, veduta.read_image(path))
    except veduta.PhotoError as error:
        print(error)
    assert path.stem != "0" or "tifffile" not in sys.modules
"""


def test_without_imagecodecs_common_files_decode_and_others_name_the_extra(tmp_path):
    lzw = {"compression": "lzw"}
    readable = [
        (encode_tiff(RGB, **lzw), RGB),
        (encode_tiff(widen_samples(RGB, 16), planar=True, **lzw), RGB),
        (encode_tiff(widen_samples(RGB, 10), planar=True, compression="zlib", predictor=True), RGB),
        (encode_tiff(widen_samples(RGB, 10), byteorder=">", predictor=True, **lzw), RGB),
        (encode_tiff(widen_samples(np.rot90(RGB), 10), extratags=[(274, "H", 1, 6)], **lzw), RGB),
        (encode_tiff(widen_samples(GREY, 12), byteorder=">", **lzw), GREY),
        (encode_tiff(GREY / np.float32(255), predictor=True, **lzw), GREY),
        (
            encode_tiff(np.dstack([RGB, GREY]), planar=True, extrasamples=[0], compression="zlib"),
            RGB,
        ),
    ]
    unsupported = [
        encode_tiff(widen_samples(RGB, 10), planar=True, **lzw),
        encode_tiff(RGB, planar=True, photometric="minisblack", **lzw),
        encode_tiff(RGB / np.float32(255), **lzw),
        encode_tiff(GREY / np.float32(255), byteorder=">", **lzw),
        encode_jp2(widen_samples(RGB, 16)),
    ]
    for index, content in enumerate([content for content, _ in readable] + unsupported):
        (tmp_path / f"{index}.photo").write_bytes(content)
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT_WITHOUT_CODECS], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.stderr, process.stdout.count("[codecs]")) == ("", len(unsupported)), (
        process.stdout
    )
    for index, (_, expected) in enumerate(readable):
        assert (np.load(tmp_path / f"{index}.npy") == expected).all(), index
