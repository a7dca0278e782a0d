"""The JPEG quality and the camera name in a file's header."""

import struct
from contextlib import suppress
from typing import IO, NamedTuple

from PIL import ExifTags, Image

from veduta.files.signatures import JPEG_SIGNATURE
from veduta.images import formats

NOT_JPEG = 0

_QUANTISATION_MARKER = 0xDB
_EXIF_MARKER = 0xE1
_START_OF_SCAN_MARKER = 0xDA
# The sum of the luminance table in annex K of the JPEG standard, which is libjpeg's quality 50.
_QUALITY_50_TABLE_SUM = 3688
_MAX_SEGMENT_COUNT = 64
_MAX_CAMERA_NAME_LENGTH = 60


class FileMetadata(NamedTuple):
    """`quality` is from 1 to 100 on libjpeg's scale, or `NOT_JPEG`. `camera` may be empty."""

    quality: int
    camera: str


def read_file_metadata(file: IO[bytes]) -> FileMetadata:
    """Parse the header of `file` without decoding pixels. Damaged metadata counts as missing."""
    quality, camera = NOT_JPEG, ""
    with suppress(Exception):
        if not formats.read_signature(file).startswith(JPEG_SIGNATURE):
            image = formats.open_image(file)
            # Pillow would decode a PNG to look for metadata after its pixels.
            if image.format != "PNG" or "exif" in image.info:
                camera = _format_camera_name(image.getexif())
            return FileMetadata(quality, camera)
        # Pillow's JPEG parser takes several times as long as this loop.
        file.seek(2)
        for _ in range(_MAX_SEGMENT_COUNT):
            marker, length = struct.unpack(">xBH", file.read(4))
            if marker == _START_OF_SCAN_MARKER:
                break
            segment = file.read(max(length - 2, 0))
            if marker == _QUANTISATION_MARKER and quality == NOT_JPEG:
                table = struct.unpack_from(">64H" if segment[0] >> 4 else "64B", segment, 1)
                quality = _estimate_quality(sum(table))
            elif marker == _EXIF_MARKER and segment.startswith(b"Exif"):
                with suppress(Exception):
                    exif = Image.Exif()
                    exif.load(segment)
                    camera = _format_camera_name(exif)
    return FileMetadata(quality, camera)


def _estimate_quality(table_sum: int) -> int:
    if table_sum <= 64:
        return 100
    scale = table_sum / _QUALITY_50_TABLE_SUM
    return max(round(100 - 50 * scale if scale <= 1 else 50 / scale), 1)


def _format_camera_name(exif: Image.Exif) -> str:
    make, model = (
        str(exif.get(tag, "")).strip("\0 ") for tag in (ExifTags.Base.Make, ExifTags.Base.Model)
    )
    model_includes_make = model.lower().startswith(make.lower().partition(" ")[0])
    return (model if model_includes_make else f"{make} {model}").strip()[:_MAX_CAMERA_NAME_LENGTH]
