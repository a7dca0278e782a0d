"""Conversion of a file, a Pillow image or an array to a `DecodedPhoto`."""

import io
import math
import os
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from veduta.files.signatures import JPEG_SIGNATURE, RAW_SUFFIXES, detect_format
from veduta.images import bands, bit_depth, colour, formats, jpeg, wide_formats
from veduta.images.bands import BandLayout, StoredImage
from veduta.images.formats import FULL_SIZE, DecodeOptions
from veduta.images.orientation import make_upright, read_orientation, swaps_axes
from veduta.images.sidecars import NO_METADATA, BandMetadata, read_sidecars
from veduta.runtime.arrays import Array, UInt8Array
from veduta.runtime.errors import PhotoError

# Takes a file, its sidecars' metadata and a model's white level. None leaves the file to Pillow.
type Decoder = Callable[[IO[bytes], BandMetadata, int | None], StoredImage | None]

# With `min_area`, a file that must be decoded at full size is then reduced, but not below this.
_MIN_REDUCED_AREA = 1 << 20
# An AVIF's item properties are within this many bytes of its start.
_AVIF_HEADER_LENGTH = 1 << 14


class DecodedPhoto(NamedTuple):
    """What every decoder returns.

    `pixels` is upright sRGB or grey: C-contiguous, (H, W, 1 or 3), and possibly read-only. `size`
    is the (width, height) of the upright original, which exceeds that of `pixels` if they were
    downscaled. `valid_mask`, (H, W), is false at transparent and no-data pixels, and None if there
    are none. `orientation` has been applied. `estimated_white_level` is None unless the photo has
    over 8 bits and does not declare its depth.
    """

    pixels: UInt8Array
    size: formats.Size
    valid_mask: Array | None = None
    orientation: int = 1
    estimated_white_level: int | None = None
    has_more_pages: bool = False


def _decode_tiff(
    file: IO[bytes], metadata: BandMetadata, white_level: int | None
) -> StoredImage | None:
    from veduta.images import tiff

    return tiff.decode_tiff(file, metadata, white_level)


def _decode_avif(file: IO[bytes], _metadata: BandMetadata, _white_level: int | None) -> StoredImage:
    """Decode `file` with Pillow, and add the nclx box that it does not expose."""
    image = formats.load_image(formats.open_image(file))
    file.seek(0)
    if box := re.search(rb"colrnclx(.{4})", file.read(_AVIF_HEADER_LENGTH), re.DOTALL):
        keys = "color_primaries", "transfer_characteristics"
        image.info["nclx_profile"] = dict(zip(keys, struct.unpack(">2H", box[1]), strict=True))
    return StoredImage(image)


# JPEG has its own path, which reduces while it decodes. Pillow reads all other formats.
_DECODERS: dict[str | None, Decoder] = {
    "AVIF": _decode_avif,
    "JPEG2000": wide_formats.decode_jpeg2000,
    "PNG": wide_formats.decode_png,
    "PPM": wide_formats.decode_pnm,
    "TIFF": _decode_tiff,
}


def decode_file(file: IO[bytes], name: str, options: DecodeOptions, is_path: bool) -> DecodedPhoto:
    """Decode `file`. If its `name` `is_path`, the sidecar files beside it apply."""
    signature = formats.read_signature(file)
    is_jpeg = signature.startswith(JPEG_SIGNATURE)
    # A JPEG's sidecars do not affect its pixels.
    has_sidecars = is_path and (options.needs_mask or not is_jpeg)
    metadata = read_sidecars(name) if has_sidecars else NO_METADATA
    decoder = stored = None
    if is_jpeg:
        # A no-data value matches only the original pixels.
        image, size = jpeg.decode_jpeg(file.read(), FULL_SIZE if metadata.nodata else options)
        if isinstance(image, np.ndarray):
            if not (metadata.nodata or metadata.mask_path):
                return DecodedPhoto(image, size)
            image = colour.to_pillow_image(image)
    elif name[name.rfind(".") :].lower() in RAW_SUFFIXES:
        # Most raw files have a TIFF signature, and only their thumbnail would be decoded.
        raise ValueError("a camera raw file: export it as JPEG or TIFF")
    else:
        decoder = _DECODERS.get(detect_format(signature))
        stored = decoder(file, metadata, options.white_level) if decoder else None
        image = stored.image if stored else formats.load_image(formats.open_image(file))
        size = image.size
    # The TIFF decoder applies the mask file itself, to exclude its pixels from the white level.
    is_masked = stored is not None and decoder is _decode_tiff
    stored = stored or _wrap_pillow_image(image, metadata, options.white_level)
    if metadata.mask_path and not is_masked:
        from veduta.images import tiff

        mask = tiff.read_mask_file(metadata.mask_path, size[::-1])
        mask = bands.resize_mask(mask, image.size[::-1])
        stored = stored._replace(valid_mask=bands.combine_masks(stored.valid_mask, mask))
    return _finish_photo(stored, size, options)


def decode_pillow_image(image: Image.Image, white_level: int | None = None) -> DecodedPhoto:
    """Decode `image` at full size, or raise `PhotoError`."""
    try:
        formats.validate_size(*image.size)
        file = copy_undecoded_file(image)
        stored = _DECODERS[image.format](file, NO_METADATA, white_level) if file else None
        if stored is None:
            image.load()
            stored = _wrap_pillow_image(image, NO_METADATA, white_level)
        return _finish_photo(stored, stored.image.size, FULL_SIZE)
    except Exception as error:  # decoders raise nearly every type for damaged files
        name = getattr(image, "filename", "") or "Pillow image"
        raise PhotoError(os.fsdecode(name), describe_error(error)) from error


def convert_array(
    photo: object, channel_order: str, white_level: int | None = None
) -> DecodedPhoto:
    """Convert the array `photo` to RGB order and 8 bits, copying it only if necessary."""
    if not hasattr(photo, "__array__"):
        raise TypeError(
            "a photo is a path, bytes, a binary file, a Pillow image or an array, "
            f"not {type(photo).__name__}"
        )
    array = np.asarray(photo)
    samples = array[:, :, None] if array.ndim == 2 else array
    if samples.ndim != 3 or samples.shape[2] not in (1, 3, 4):
        raise ValueError(
            f"the photo has shape {array.shape}; use (height, width) or (height, width, channels) "
            "with 1, 3 or 4 channels"
        )
    height, width, channel_count = samples.shape
    formats.validate_size(width, height)
    bit_depth.validate_array(samples)
    if channel_order == "bgr" and channel_count > 1:
        samples = samples.take([2, 1, 0, 3][:channel_count], axis=2)
    if samples.dtype.kind == "f":
        samples = bit_depth.scale_to_uint8(samples, 1)
    if samples.dtype != np.uint8:
        stored = bands.render_image(samples, bands.build_default_layout(channel_count), white_level)
    elif channel_count == 4:
        stored = StoredImage(Image.fromarray(samples))
    else:
        return DecodedPhoto(np.ascontiguousarray(samples), (width, height))
    return _finish_photo(stored, (width, height), FULL_SIZE)


def describe_error(error: Exception) -> str:
    """Return the cause of a decoding `error` as one line for the user."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if isinstance(error, MemoryError):
        return "not enough memory to decode it"
    message = " ".join(str(error).split())
    is_end_of_file = isinstance(error, EOFError | struct.error)
    if is_end_of_file or message == "not enough image data" or "truncated" in message.lower():
        return "the file is truncated: copy it again"
    if message == "unknown pixel mode":
        return "a TIFF with a rare kind of channels: save it as 8-bit or 16-bit RGB"
    if type(error) is ValueError or isinstance(error, ImportError):
        return message
    return f"the file is damaged ({message})"


def copy_undecoded_file(image: Any) -> IO[bytes] | None:
    """Return a copy of the file of an `image` that is unloaded and that Pillow may misread."""
    is_unloaded = getattr(image, "tile", None) and image.tell() == 0
    if not is_unloaded or image.format not in _DECODERS:
        return None
    if image.fp is None:  # its `with` block has ended
        if image.filename:
            return io.BytesIO(Path(os.fsdecode(image.filename)).read_bytes())
        if image.format == "AVIF":  # Pillow has read the whole file
            return None
        raise ValueError("it was closed before it was loaded: keep it open, or give its path")
    image.fp.seek(0)
    return io.BytesIO(image.fp.read())


def _wrap_pillow_image(
    image: Image.Image, metadata: BandMetadata, white_level: int | None
) -> StoredImage:
    """Apply the no-data values of `metadata`, and reduce the modes I, I;16 and F to 8 bits."""
    is_wide = image.mode.startswith(("I", "F"))
    if not (is_wide or metadata.nodata):
        return StoredImage(image)
    samples = np.atleast_3d(np.asarray(image))
    layout = replace(bands.build_default_layout(samples.shape[2]), nodata=metadata.nodata)
    if not is_wide:
        return StoredImage(image, layout.find_data(samples))
    tags = getattr(image, "tag_v2", {})
    layout = BandLayout(
        [0],
        nodata=metadata.nodata,
        declared_white_level=4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else None,
        profile=image.info.get("icc_profile"),
        is_inverted=tags.get(ExifTags.Base.PhotometricInterpretation) == 0,
    )
    stored = bands.render_image(samples, layout, white_level)
    stored.image.getexif()[ExifTags.Base.Orientation] = read_orientation(image)
    return stored


def _finish_photo(stored: StoredImage, size: formats.Size, options: DecodeOptions) -> DecodedPhoto:
    """Convert `stored`, whose full `size` is given, to sRGB, reduce it and make it upright."""
    orientation = read_orientation(stored.image)
    image, alpha = colour.convert_to_srgb(stored.image)
    is_visible = None if alpha is None else np.asarray(alpha) > 0
    valid_mask = bands.combine_masks(stored.valid_mask, is_visible)
    if options.min_area is not None:
        factor = math.isqrt(image.width * image.height // max(options.min_area, _MIN_REDUCED_AREA))
        image = image.reduce(factor) if factor > 1 else image
    if valid_mask is not None:
        valid_mask = bands.resize_mask(valid_mask, image.size[::-1])
        valid_mask = np.ascontiguousarray(make_upright(valid_mask, orientation))
    return DecodedPhoto(
        colour.to_pixel_array(make_upright(image, orientation), options.grey),
        size[::-1] if swaps_axes(orientation) else size,
        valid_mask,
        orientation,
        stored.estimated_white_level,
        stored.has_more_pages,
    )
