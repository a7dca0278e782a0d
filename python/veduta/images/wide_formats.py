"""Decoders for the PNG, PNM and JPEG 2000 files whose samples Pillow would misread.

Pillow keeps only the high byte of colour samples, which is black for 12-bit data, and does not
expose the declared depth. Each decoder returns None for a file that Pillow reads correctly.
"""

import io
import re
import struct
from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import Image

from veduta.images import bands, bit_depth, formats
from veduta.images.bands import BandLayout, StoredImage
from veduta.images.bit_depth import FULL_RANGE
from veduta.images.sidecars import BandMetadata
from veduta.runtime.arrays import Array
from veduta.runtime.errors import import_extra

# Given the opposite byte order, Pillow keeps each sample's low byte. libtiff returns native order,
# which is little-endian on every supported platform.
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B"}
_JPEG2000_CODESTREAM_START = b"\xff\x4f\xff\x51"
# The start of a `colr` box's content, for two enumerated colour spaces (T.800, I.5.3.3).
_JPEG2000_GREY = re.compile(rb"colr\x01..\0\0\0\x11", re.DOTALL)
_JPEG2000_CMYK = re.compile(rb"colr\x01..\0\0\0\x0c", re.DOTALL)
_JPEG2000_ALPHA_TYPES = (1, 2)


def read_samples(
    image: Any, file: IO[bytes], model_white_level: int | None, needs_exact_values: bool
) -> Array:
    """Decode an unloaded PNG or compressed TIFF `image` to (H, W, channels), keeping 16 bits.

    The low bytes of full-range RGB stay zero, unless it `needs_exact_values`.
    """
    tile = image.tile[0]
    raw_mode, *other_arguments = [tile.args] if isinstance(tile.args, str) else tile.args
    samples = np.atleast_3d(np.asarray(formats.load_image(image)))
    if samples.dtype != np.uint8 or ";16" not in raw_mode:
        return samples
    samples = np.left_shift(samples, 8, dtype=np.uint16)
    step = bands.choose_subsample_step(samples.shape)
    subsample = samples[::step, ::step]
    if (
        needs_exact_values
        or (samples.shape[2] == 4 and samples[..., 3].min() < 0xFF00)
        or not bit_depth.is_full_range(subsample[..., :3], model_white_level)
    ):
        # Grey with alpha has no opposite byte order, but its four bytes can be read as RGBA.
        is_grey_alpha = raw_mode == "LA;16B"
        raw_mode = "RGBA" if is_grey_alpha else raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]
        reopened_image: Any = formats.open_image(file)
        reopened_image.tile = [tile._replace(args=(raw_mode, *other_arguments))]
        low_bytes = np.asarray(formats.load_image(reopened_image))
        samples |= low_bytes[..., [1, 1, 1, 3]] if is_grey_alpha else low_bytes
    elif samples.shape[2] == 4:
        samples[..., 3] = FULL_RANGE
    return samples


def decode_png(
    file: IO[bytes], metadata: BandMetadata, white_level: int | None
) -> StoredImage | None:
    image: Any = formats.open_image(file)
    if not image.tile or ";16" not in image.tile[0].args:
        return None
    significant_bits, colour_key = _read_significant_bits(file), image.info.get("transparency")
    needs_exact_values = colour_key is not None or bool(metadata.nodata)
    samples = read_samples(image, file, white_level, needs_exact_values)
    if colour_key is not None:
        samples = np.dstack([samples, (samples != colour_key).any(axis=2)])
    layout = replace(
        bands.build_default_layout(samples.shape[2]),
        nodata=metadata.nodata,
        profile=image.info.get("icc_profile"),
        # The standard requires scaling up to 16 bits, but not every encoder does it.
        nominal_white_level=significant_bits and (1 << significant_bits) - 1,
        declared_white_level=FULL_RANGE if significant_bits or "srgb" in image.info else None,
    )
    return _render_with_orientation(samples, layout, white_level, image)


def decode_pnm(
    file: IO[bytes], metadata: BandMetadata, white_level: int | None
) -> StoredImage | None:
    image: Any = formats.open_image(file)
    formats.validate_size(*image.size)
    (tile,) = image.tile
    if image.mode not in ("I", "RGB") or tile.args == "RGB":
        return None
    if (maximum := FULL_RANGE if tile.args == "I;16B" else tile.args[-1]) <= 255:
        return None
    shape = image.height, image.width, len(image.getbands())
    sample_count = shape[0] * shape[1] * shape[2]
    file.seek(tile.offset)
    if tile.codec_name == "ppm_plain":
        samples = np.fromstring(re.sub(rb"#.*", b"", file.read()), np.uint16, sep=" ")
    else:
        content = file.read(2 * sample_count)
        samples = np.frombuffer(content, ">u2", len(content) // 2)
    if len(samples) < sample_count:
        raise EOFError
    # Most encoders write 65535 whatever the data, so only another maximum declares a white level.
    declared_level = None if maximum == FULL_RANGE else maximum
    layout = BandLayout(range(shape[2]), None, metadata.nodata, declared_level)
    return bands.render_image(samples[:sample_count].reshape(shape), layout, white_level)


def decode_jpeg2000(
    file: IO[bytes], metadata: BandMetadata, white_level: int | None
) -> StoredImage | None:
    file.seek(0)
    content = file.read()
    if (start := content.find(_JPEG2000_CODESTREAM_START)) < 0:
        raise EOFError
    # The SIZ segment (T.800, A.5.1).
    right, bottom, left, top, band_count, depth = struct.unpack_from(">8x4I16xHB", content, start)
    formats.validate_size(right - left, bottom - top)
    formats.validate_byte_count((right - left) * (bottom - top) * band_count * 2)
    header, bit_count = content[:start], depth % 128 + 1
    is_cmyk, is_grey = (bool(space.search(header)) for space in (_JPEG2000_CMYK, _JPEG2000_GREY))
    if bit_count <= 8 and (is_cmyk or band_count < (3 if is_grey else 4)):
        return None
    if band_count > 1 and (is_cmyk or bit_count > 16):
        raise ValueError(
            f"a rare kind of {bit_count}-bit JPEG 2000 file: save it as RGB, or as TIFF"
        )
    layout = replace(
        _read_jpeg2000_bands(header, band_count, is_grey),
        nodata=metadata.nodata,
        declared_white_level=None if bit_count == 16 else (1 << min(bit_count, 16)) - 1,
        is_georeferenced=has_jpeg2000_georeference(header),
        may_have_infrared=band_count > 2,
    )
    image = formats.open_image(file) if band_count <= 4 else None
    if image and (band_count == 1 or bit_count <= 8):
        # Pillow refuses several bands that are tagged as grey, but the codestream has no tags.
        source = formats.open_image(io.BytesIO(content[start:])) if is_grey else image
        samples = np.atleast_3d(np.asarray(formats.load_image(source)))
        # It has shifted the significant bits to the high end.
        samples = samples >> max(8 * samples.itemsize - bit_count, 0)
    else:
        # In colour, Pillow's rounding also overflows the brightest samples to black.
        purpose = f"a JPEG 2000 file with {band_count} bands of {bit_count} bits"
        codecs = import_extra("imagecodecs", "codecs", purpose)
        samples = codecs.jpeg2k_decode(content, planar=False, numthreads=1)
    return _render_with_orientation(samples, layout, white_level, image)


def has_jpeg2000_georeference(content: Any) -> bool:
    """Return whether `content`, bytes or a memory map, has a GeoJP2 or GMLJP2 box."""
    identifiers = b"uuid\xb1\x4b\xf8\xbd\x08\x3d\x4b\x43", b"lbl gml.data"
    return any(content.find(identifier) >= 0 for identifier in identifiers)


def _read_jpeg2000_bands(header: bytes, band_count: int, is_grey: bool) -> BandLayout:
    alpha_band = band_count - 1 if band_count == 2 or (band_count == 4 and not is_grey) else None
    # The channel definition box has each band's index, type and colour (T.800, I.5.3.6).
    if (offset := header.find(b"cdef" + band_count.to_bytes(2))) >= 0:
        channels = struct.iter_unpack(">3H", header[offset + 6 :][: 6 * band_count])
        alpha_band = next((i for i, kind, _ in channels if kind in _JPEG2000_ALPHA_TYPES), None)
    others = [band for band in range(band_count) if band != alpha_band]
    return BandLayout(bands.select_colour_bands(others if is_grey else others[:3]), alpha_band)


def _read_significant_bits(file: IO[bytes]) -> int | None:
    """Return the first channel's depth from a PNG's sBIT chunk, or None if it has none."""
    file.seek(8)
    while True:
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type == b"IDAT":
            return None
        if chunk_type == b"sBIT":
            return min(ord(file.read(1)), 16)
        file.seek(length + 4, 1)


def _render_with_orientation(
    samples: Array, layout: BandLayout, white_level: int | None, original: Image.Image | None
) -> StoredImage:
    stored = bands.render_image(samples, layout, white_level)
    if original:
        # `layout` has already applied these two.
        applied_keys = "transparency", "icc_profile"
        stored.image.info = {k: v for k, v in original.info.items() if k not in applied_keys}
    return stored
