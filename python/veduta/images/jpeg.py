"""JPEG decoding at a reduced size, with detection of truncated files.

libjpeg fills the rest of an image with grey when it meets a marker early, and Pillow hides its
warning. But when its input ends without a marker, it waits for more ("I/O suspension" in its
manual). So it is given the data without the end marker, and whether it then suspends shows whether
blocks are missing, at no cost to a complete file.
"""

import io
from typing import Any

from PIL import Image

from veduta import _native
from veduta.images import colour, formats
from veduta.runtime.arrays import UInt8Array

_MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "CMYK"}
# libjpeg reads up to 64 bits ahead. These are all ones, which is not a valid Huffman code.
_LOOKAHEAD_PADDING = b"\xff\x00" * 8
_END_MARKER = b"\xff\xd9"
# The byte count that Pillow's decoder returns when it has finished.
_DECODER_FINISHED = -1


def decode_jpeg(
    content: bytes, options: formats.DecodeOptions
) -> tuple[Image.Image | UInt8Array, formats.Size]:
    """Return the image in `content`, reduced as far as `options` allow, and its full size.

    It is an array if it needs no more conversion, and otherwise an image with the file's metadata.
    """
    layout = _parse_layout(content)
    metadata = formats.open_image(io.BytesIO(content)).info if layout.has_metadata else {}
    mode = _MODES_BY_CHANNEL_COUNT[layout.channel_count]
    # libjpeg neither reduces a lossless file nor converts its colours, and Pillow would overrun
    # the smaller buffer. An ICC profile needs all channels, even for grey output.
    reduction = 1 if layout.is_lossless else _choose_reduction(*layout.size, options)
    if options.grey and mode == "RGB" and not layout.is_lossless:
        mode = mode if colour.build_srgb_transform(metadata.get("icc_profile"), mode) else "L"
    if (
        reduction == 8
        and (means := _native.decode_jpeg_block_means(content, mode == "L")) is not None
    ):
        if not metadata:
            return means, layout.size
        image = colour.to_pillow_image(means)
    else:
        image = _decode_with_libjpeg(content, layout, mode, reduction)
    image.info = metadata
    if metadata or mode == "CMYK" or layout.is_lossless:
        return image, layout.size
    return colour.to_pixel_array(image), layout.size


def _parse_layout(content: bytes) -> _native.JpegLayout:
    if (layout := _native.parse_jpeg_layout(content)) is None:
        raise EOFError
    formats.validate_size(*layout.size)
    if layout.bits_per_sample != 8 or layout.channel_count not in _MODES_BY_CHANNEL_COUNT:
        raise ValueError(
            f"a JPEG with {layout.channel_count} x {layout.bits_per_sample} bits a pixel: "
            "save it as PNG or TIFF"
        )
    if not layout.has_every_scan:
        raise EOFError
    return layout


def _choose_reduction(width: int, height: int, options: formats.DecodeOptions) -> int:
    """Return the largest of the factors 8, 4, 2 and 1 that leaves `options.min_area` pixels."""
    if options.min_area is not None:
        # Block means are so fast that it pays to upscale them slightly, as at 3 megapixels.
        for factor, area_fraction in (8, 2 / 3 if options.draft else 1), (4, 1), (2, 1):
            if (width // factor) * (height // factor) >= max(area_fraction * options.min_area, 1):
                return factor
    return 1


def _decode_with_libjpeg(
    content: bytes, layout: _native.JpegLayout, mode: str, reduction: int
) -> Image.Image:
    width, height = layout.size
    image = Image.new(mode, (-(-width // reduction), -(-height // reduction)), None)
    view = memoryview(content)
    if layout.is_arithmetic:
        # The arithmetic decoder cannot suspend, so it needs the end marker.
        if not _IncrementalDecoder(image, reduction).feed_bytes(view):
            raise EOFError
        return image
    if layout.suspected_padding:
        # The file is truncated if its scan is complete only with the suspected padding.
        is_complete_without_padding, is_complete_with_padding = (
            _IncrementalDecoder(image, reduction).feed_scan(view[:end])
            for end in layout.suspected_padding
        )
        if is_complete_with_padding and not is_complete_without_padding:
            raise EOFError
    decoder = _IncrementalDecoder(image, reduction)
    is_complete = decoder.feed_scan(view[: layout.end], _LOOKAHEAD_PADDING)
    if not (is_complete and decoder.feed_bytes(_END_MARKER)):
        raise EOFError
    return image


class _IncrementalDecoder:
    """A libjpeg decoder that fills `image` from successive chunks of a file."""

    def __init__(self, image: Image.Image, reduction: int) -> None:
        # As in Pillow, CMYK is assumed to be inverted, which is how Adobe writes it.
        raw_mode = "CMYK;I" if image.mode == "CMYK" else image.mode
        # `Image.frombytes` does the same, but does not return the number of bytes consumed.
        self._libjpeg: Any = Image._getdecoder(image.mode, "jpeg", (raw_mode, "", reduction, 0))
        self._libjpeg.setimage(image.im, (0, 0, *image.size))
        self._pending = b""
        self._is_finished = False

    def feed_bytes(self, *chunks: bytes | memoryview) -> bool:
        """Decode as far as `chunks` allow, and return whether the image is complete."""
        if not self._is_finished:
            buffer = b"".join((self._pending, *chunks))
            consumed_count, error_code = self._libjpeg.decode(buffer)
            self._is_finished = consumed_count == _DECODER_FINISHED
            if self._is_finished and error_code:
                raise OSError("its JPEG data cannot be decoded")
            self._pending = b"" if self._is_finished else buffer[consumed_count:]
        return self._is_finished

    def feed_scan(self, *chunks: bytes | memoryview) -> bool:
        """Decode `chunks`, and return whether they contain every block of the last scan."""
        if self.feed_bytes(*chunks):
            return True
        # A multi-scan file gives no pixels before the end marker. While searching for it, libjpeg
        # consumes even a single byte, whereas within a scan it waits for several.
        return not self._pending and (self.feed_bytes(b"\0") or not self._pending)
