"""Label maps as palette images, and the colours of their classes."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image

from veduta.images import formats
from veduta.runtime.arrays import Array, UInt8Array

type Colour = tuple[int, int, int]

# The value of a pixel with no label, or no data.
UNKNOWN_LABEL = 255
# After Okabe and Ito, and Tol: they are distinct in the common kinds of colour blindness.
_PALETTE = "56b4e9 009e73 e69f00 cc79a7 f0e442 0072b2 d55e00 882255 999999 332288 aadd88 663300"
# The golden ratio's fractional part, whose multiples are spread evenly around the hue circle.
_HUE_STEP = 0.618034


def read_label_map(path: Path) -> UInt8Array:
    return np.asarray(formats.read_image_file(path))


def build_palette_image(labels: UInt8Array, colours: tuple[Colour, ...]) -> Image.Image:
    """Return `labels`, (H, W), in mode P, with `UNKNOWN_LABEL` transparent."""
    image = Image.fromarray(labels)
    # With under 256 entries, Pillow would write fewer than the 8 bits that other programs expect.
    image.putpalette(bytes(value for colour in colours for value in colour).ljust(768, b"\0"))
    if labels.max() == UNKNOWN_LABEL:
        image.info["transparency"] = UNKNOWN_LABEL
    return image


def count_labels(labels: UInt8Array) -> Array:
    """Return the pixel count of each of the 256 values. `np.bincount` would first copy to int64."""
    return np.array(Image.fromarray(labels).histogram(), np.int64)


def format_css_colour(colour: Colour) -> str:
    return f"#{bytes(colour).hex()}"


def generate_colours(count: int, palette: str = _PALETTE) -> tuple[Colour, ...]:
    """Return `count` distinct colours, starting with the hexadecimal codes in `palette`."""
    colours = [tuple(bytes.fromhex(code)) for code in palette.split()]
    for index in range(len(colours), count):
        rgb = colorsys.hls_to_rgb(index * _HUE_STEP % 1, (0.35, 0.5, 0.7)[index % 3], 0.65)
        colours.append(tuple(round(255 * value) for value in rgb))
    return tuple((red, green, blue) for red, green, blue in colours[:count])
