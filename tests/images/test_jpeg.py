"""A truncated JPEG is rejected whatever bytes follow it, and a complete one never is."""

import io
import struct

import numpy as np
import pytest
from PIL import Image
from veduta.images.formats import DecodeOptions
from veduta.images.loading import load_photo
from veduta.runtime.errors import PhotoError

END_MARKER = b"\xff\xd9"
EMPTY_EXIF = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0"
WIDTH = 203
HEIGHT = 137
DECODE_OPTIONS = [
    DecodeOptions((WIDTH // reduction) * (HEIGHT // reduction), grey=grey)
    for reduction in (1, 2, 4, 8)
    for grey in (False, True)
]
parametrize_encodings = pytest.mark.parametrize(
    ("mode", "save_options"),
    [
        ("RGB", {}),
        ("RGB", {"optimize": True, "subsampling": 0}),
        ("RGB", {"progressive": True}),
        ("RGB", {"restart_marker_blocks": 5}),
        ("RGB", {"progressive": True, "restart_marker_rows": 1}),
        ("RGB", {"exif": EMPTY_EXIF}),
        ("L", {"optimize": True}),
        ("L", {"progressive": True}),
        ("CMYK", {}),
    ],
)


def generate_image(seed=0):
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(30, 226, (6, 8, 3), np.uint8)).resize((WIDTH, HEIGHT))
    noise = rng.normal(0, 8, (HEIGHT, WIDTH, 3))
    return Image.fromarray((smooth + noise).clip(0, 255).astype(np.uint8))


def encode_jpeg(image, file_format="JPEG", **options):
    image.save(file := io.BytesIO(), file_format, quality=85, **options)
    return file.getvalue()


def generate_suffixes(length):
    """Yield what may replace the last `length` bytes of a truncated file."""
    noise = np.random.default_rng(length).bytes(length)
    yield from (b"", END_MARKER, END_MARKER + noise, noise)
    yield from (encode_jpeg(generate_image(1)), b"\xff\xd3" + END_MARKER)
    for pattern in b"\0", b"\xff", b" ", b"\xde\xad\xbe\xef", b"Not found. ":
        padding = pattern * length
        yield from (padding, padding + END_MARKER, padding * 9 + END_MARKER)


@parametrize_encodings
@pytest.mark.slow
def test_truncated_file_is_rejected_or_decodes_as_the_complete_file(mode, save_options):
    content = encode_jpeg(generate_image().convert(mode), **save_options)
    expected_pixels = {options: load_photo(content, options).pixels for options in DECODE_OPTIONS}
    lengths = [offset for offset in range(len(content)) if content.startswith(b"\xff\xda", offset)]
    lengths += [int(fraction * len(content)) for fraction in (0.1, 0.4, 0.7, 0.9, 0.97)]
    for length in lengths:
        for suffix in generate_suffixes(len(content) - length):
            for options, expected in expected_pixels.items():
                try:
                    actual = load_photo(content[:length] + suffix, options).pixels
                except PhotoError as error:
                    # Another file after a truncated header makes the header invalid instead.
                    assert "truncated" in error.cause or suffix[:2] == b"\xff\xd8", length
                else:
                    # Block means need only the first scan of a progressive file.
                    assert np.array_equal(actual, expected), (length, suffix[:8], options)


@parametrize_encodings
@pytest.mark.parametrize("flat_level", [None, 0, 128, 255])
@pytest.mark.slow
def test_complete_file_decodes_as_in_pillow_despite_trailing_data(mode, save_options, flat_level):
    # Each height ends the data at another bit, and flat areas encode to repeating bytes.
    for height in range(9, HEIGHT, 8):
        image = generate_image().crop((0, 0, WIDTH, height))
        if flat_level is not None:
            image.paste((flat_level,) * 3, (0, 16, *image.size))
        content = encode_jpeg(image.convert(mode), **save_options)
        decoded_image = Image.open(io.BytesIO(content)).convert(mode.replace("CMYK", "RGB"))
        expected = np.atleast_3d(decoded_image)
        reduced_shape = load_photo(content, DecodeOptions(min_area=1)).pixels.shape
        suffixes = [END_MARKER + trailer for trailer in (b"", bytes(999), content[:700])]
        suffixes += [extra + END_MARKER for extra in (b"\xff\xff", b"\xff\xfe\0\4hi", b"\xff\xd0")]
        if flat_level is None:
            suffixes += [bytes(999) + END_MARKER, b"camera junk" + END_MARKER, b"", bytes(999)]
        for index, suffix in enumerate(suffixes):
            variant = content.removesuffix(END_MARKER) + suffix
            assert np.array_equal(load_photo(variant).pixels, expected), (height, index)
            assert load_photo(variant, DecodeOptions(min_area=1)).pixels.shape == reduced_shape


def build_samsung_trailer(payload):
    block = b"\0\0\x01\x0a" + payload
    directory = b"SEFH" + struct.pack("<II4sII", 106, 1, block[:4], len(block), len(block))
    return block + directory + struct.pack("<I", len(directory)) + b"SEFT"


@pytest.mark.parametrize("is_progressive", [False, True])
@pytest.mark.parametrize(
    "ending",
    [
        b"\xff\xdc\0\4" + HEIGHT.to_bytes(2) + END_MARKER,
        b"\xff\xe5\0\4ab\xff\xff\xed\0\2" + END_MARKER,
        build_samsung_trailer(b"Image_UTC_Data1500000000000"),
        build_samsung_trailer(np.random.default_rng(0).bytes(9000)),
    ],
    ids=["line count", "application data", "trailer", "trailer with a video"],
)
def test_segment_or_trailer_after_the_scan_is_accepted_unless_truncated(ending, is_progressive):
    image = generate_image()
    image.paste("white", (0, 64, WIDTH, HEIGHT))
    content = encode_jpeg(image, progressive=is_progressive)
    for options in DECODE_OPTIONS:
        actual = load_photo(content[:-2] + ending, options).pixels
        assert np.array_equal(actual, load_photo(content, options).pixels)
        with pytest.raises(PhotoError, match="truncated"):
            load_photo(content[: len(content) // 2] + ending, options)


def test_truncation_check_ignores_thumbnails_and_later_frames():
    image = generate_image()
    with_thumbnail = encode_jpeg(image, exif=EMPTY_EXIF + encode_jpeg(image.reduce(8)))
    two_frames = encode_jpeg(image, "MPO", save_all=True, append_images=[generate_image(1)])
    for content in (with_thumbnail, two_frames, two_frames[:-2000]):
        assert np.array_equal(load_photo(content).pixels, Image.open(io.BytesIO(with_thumbnail)))
    with pytest.raises(PhotoError, match="truncated"):
        load_photo(with_thumbnail[:-2000] + bytes(2000))


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_lossless_file_is_exact_for_any_decode_options(mode):
    codecs = pytest.importorskip("imagecodecs")
    image = generate_image().convert(mode)
    content = bytes(codecs.jpeg8_encode(np.asarray(image), lossless=True))
    for options in DECODE_OPTIONS:
        expected = image.convert("L") if options.grey else image
        assert np.array_equal(load_photo(content, options).pixels.squeeze(), expected)
        with pytest.raises(PhotoError, match="truncated"):
            load_photo(content[:-999] + END_MARKER, options)


def test_12_bit_file_error_names_the_bit_depth():
    codecs = pytest.importorskip("imagecodecs")
    content = codecs.jpeg8_encode(np.asarray(generate_image(), np.uint16) << 4, bitspersample=12)
    with pytest.raises(PhotoError, match="12 bits"):
        load_photo(content)
