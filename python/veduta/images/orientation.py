"""EXIF orientations, from 1 to 8, applied to Pillow images and to arrays."""

from contextlib import suppress
from typing import Any, cast

from PIL import ExifTags, Image

from veduta.runtime.arrays import Array

# The transposition that makes a photo upright, by orientation.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_orientation(image: Image.Image) -> int:
    """Return the orientation in the EXIF or XMP of `image`, or 1 if it has none."""
    # As in image viewers, a photo with damaged metadata keeps its stored orientation.
    with suppress(Exception):
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _TRANSPOSITIONS:
            return int(orientation)
    return 1


def swaps_axes(orientation: int) -> bool:
    return orientation >= 5


def make_upright[Pixels: Image.Image | Array](stored: Pixels, orientation: int) -> Pixels:
    """Return an image or a view of an array, (H, W, …), as a viewer shows it."""
    pixels: Any = stored
    if orientation == 1:
        return stored
    if isinstance(stored, Image.Image):
        return cast("Pixels", pixels.transpose(_TRANSPOSITIONS[orientation]))
    pixels = pixels.swapaxes(0, 1) if swaps_axes(orientation) else pixels
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return cast("Pixels", pixels[::row_step, ::column_step])


def restore_orientation[Pixels: Image.Image | Array](upright: Pixels, orientation: int) -> Pixels:
    """Invert `make_upright`."""
    return make_upright(upright, {6: 8, 8: 6}.get(orientation, orientation))
