"""Opening an image file by its signature, whatever its suffix, within a pixel limit."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, NamedTuple

from PIL import ExifTags, Image

from veduta.files import signatures
from veduta.runtime.errors import import_extra

# (width, height) in pixels.
type Size = tuple[int, int]

MAX_PIXELS = 250_000_000
# All bands are decoded together, so the pixel limit does not bound their memory.
_MAX_DECODED_BYTES = 16 * MAX_PIXELS

# One lock per process ID, because a lock inherited through fork may never be released.
_setting_locks: dict[int, threading.Lock] = {}


class DecodeOptions(NamedTuple):
    """How far a decoder may reduce a photo. The defaults decode it at full size.

    With `min_area`, a large file is downscaled to at least that many pixels. With `draft`, a
    JPEG's 8×8 block means suffice if they number two thirds of `min_area`. `grey` requests luma.
    `white_level` replaces the estimate for a photo of over 8 bits that does not declare its depth.
    `needs_mask` also looks for a JPEG's sidecar files, which affect only its validity mask.
    """

    min_area: int | None = None
    draft: bool = False
    grey: bool = False
    white_level: int | None = None
    needs_mask: bool = False


FULL_SIZE = DecodeOptions()


def read_signature(file: IO[bytes]) -> bytes:
    """Return the first `SIGNATURE_LENGTH` bytes of `file`, and rewind it."""
    file.seek(0)
    signature = file.read(signatures.SIGNATURE_LENGTH)
    file.seek(0)
    return signature


def open_image(file: IO[bytes]) -> Image.Image:
    """Parse the header of `file`. Unlike `Image.open`, this ignores Pillow's global pixel limit."""
    signature = read_signature(file)
    match signatures.detect_format(signature):
        case None:
            raise ValueError(_describe_unsupported_file(signature))
        case "HEIC":
            heif = import_extra("pillow_heif", "heic", "HEIC")
            with _override_setting(heif.options, "DECODE_THREADS", 1):
                return heif.HeifImageFile(file)
        case "AVIF":
            avif = import_module("PIL.AvifImagePlugin")
            with _override_setting(avif, "DEFAULT_MAX_THREADS", 1):
                return avif.AvifImageFile(file)
        case "WEBP":
            # WebP allocates its pixels on opening, so Pillow's limit must stay in force.
            return Image.OPEN["WEBP"][0](file, "")
        case "JPEG":
            # JPEG's registered factory also parses later frames, and warns of their errors.
            factory = import_module("PIL.JpegImagePlugin").JpegImageFile
        case format_name:
            factory = Image.OPEN[format_name][0]
    with _override_setting(Image, "MAX_IMAGE_PIXELS", None):
        return factory(file, "")


def load_image(image: Image.Image) -> Image.Image:
    """Decode the pixels of an `image` from `open_image`, and return it."""
    validate_size(*image.size)
    if tags := getattr(image, "tag_v2", None):
        # Pillow applies its lower pixel limit to a TIFF whose buffer is not yet allocated.
        stored_size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        image.im = Image.new(image.mode, stored_size, None).im
    image.load()
    return image


def read_image_file(path: Path) -> Image.Image:
    """Decode the file at `path` as stored, without colour conversion or rotation."""
    with path.open("rb") as file:
        return load_image(open_image(file))


def validate_size(width: int, height: int) -> None:
    """Raise `ValueError` unless the pixel count is from 1 to `MAX_PIXELS`."""
    if width * height == 0:
        raise ValueError(f"the photo is {width} x {height} pixels, so it is empty")
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"{width} x {height} pixels is over the limit of {MAX_PIXELS // 10**6} megapixels: "
            "use a smaller copy"
        )


def validate_byte_count(byte_count: int) -> None:
    """Raise `ValueError` if an image's decoded bands would take too many bytes."""
    if byte_count > _MAX_DECODED_BYTES:
        gigabytes = _MAX_DECODED_BYTES // 10**9
        raise ValueError(f"its bands take over {gigabytes} GB: use a smaller copy")


def _describe_unsupported_file(signature: bytes) -> str:
    if not signature:
        return "the file is empty"
    if signature.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the photo: run git lfs pull"
    if signature.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "a web page, not a photo: download it again"
    return "not a photo in a known format: save it as JPEG, PNG or TIFF"


@contextmanager
def _override_setting(module: object, name: str, value: object) -> Iterator[None]:
    """Set the global `module.name`, which a decoder reads on opening a file, under a lock."""
    with _setting_locks.setdefault(os.getpid(), threading.Lock()):
        previous_value = getattr(module, name)
        setattr(module, name, value)
        try:
            yield
        finally:
            setattr(module, name, previous_value)
