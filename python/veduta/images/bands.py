"""The interpretation of a file's stored bands as 8-bit pixels and a validity mask.

A decoder supplies samples and a `BandLayout`. `measure_scaling` reads statistics from a subsample
of the whole image, and `render_pixels` then converts any window of it. Photos and mosaics both
take these two steps, so they get the same pixels.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from veduta.images import bit_depth, colour
from veduta.images.bit_depth import FULL_RANGE
from veduta.runtime.arrays import Array, UInt8Array

# Statistics are taken from at least this many pixels, and fewer than four times as many.
_MIN_SUBSAMPLE_AREA = 1 << 18
# Alpha is mostly opaque or transparent. A band with more intermediate values may be infrared.
_MAX_PARTIAL_ALPHA_FRACTION = 0.25
# The median second difference of a constant or a gradient, in 8-bit levels, is below this.
_MIN_INFRARED_TEXTURE = 0.75


class MaskedPixels(NamedTuple):
    """C-contiguous `values`, (H, W, 1 or 3), and `valid_mask`, (H, W) or None if all have data."""

    values: UInt8Array
    valid_mask: Array | None


class StoredImage(NamedTuple):
    """A decoder's output, in the file's orientation. The alpha of `image` adds to `valid_mask`."""

    image: Image.Image
    valid_mask: Array | None = None
    estimated_white_level: int | None = None
    has_more_pages: bool = False


class Scaling(NamedTuple):
    """The values of white and of opaque alpha. `opaque_level` is None if no band is real alpha.

    `estimated_white_level` is the image's own estimate, or None if it needs none.
    """

    white_level: int
    opaque_level: int | None = None
    estimated_white_level: int | None = None


@dataclass(frozen=True, eq=False)
class BandLayout:
    """What a file says about its bands, which are indexed from 0.

    `nodata` maps bands to their no-data values. `nominal_white_level` applies unless the data
    exceeds it, and otherwise `declared_white_level` does. With `may_have_infrared`, `alpha_band`
    is alpha only if its values are like alpha, since GDAL gives that tag to any fourth band.
    """

    colour_bands: Sequence[int]
    alpha_band: int | None = None
    nodata: Mapping[int, float] = field(default_factory=dict)
    declared_white_level: int | None = None
    nominal_white_level: int | None = None
    palette: UInt8Array | None = None
    profile: bytes | None = None
    is_inverted: bool = False
    is_premultiplied: bool = False
    is_georeferenced: bool = False
    may_have_infrared: bool = False

    @property
    def bands(self) -> list[int]:
        """The bands that the last axis of `samples` holds in the methods below."""
        return [*self.colour_bands, *([] if self.alpha_band is None else [self.alpha_band])]

    def measure_scaling(
        self, samples: Array, mask: Array | None, model_white_level: int | None
    ) -> Scaling:
        """Return the scaling of an image from a subsample of it, and of its stored `mask`."""
        has_data = combine_masks(mask, self.find_data(samples))
        rows = samples.reshape(-1, samples.shape[-1]) if has_data is None else samples[has_data]
        colours = rows[:, : len(self.colour_bands)]
        if self.alpha_band is None:
            return self._choose_white_level(colours, model_white_level)
        alpha = np.nan_to_num(rows[:, -1], posinf=0, neginf=0)
        scaling = self._choose_white_level(colours[alpha > 0], model_white_level)
        opaque_level = _choose_opaque_level(alpha, scaling.white_level)
        if self.may_have_infrared and self._is_infrared(colours, alpha, opaque_level):
            return scaling
        return scaling._replace(opaque_level=opaque_level)

    def render_pixels(self, samples: Array, mask: Array | None, scaling: Scaling) -> MaskedPixels:
        """Convert `samples`, (H, W, `bands`), to sRGB or grey, with transparency over white."""
        colours = samples[..., : len(self.colour_bands)]
        has_data = self.find_data(samples)
        if self.palette is not None:
            pixels = self.palette.take(colours[..., 0], axis=0, mode="clip")
        else:
            if has_data is not None and samples.dtype != np.uint8:
                colours = np.where(has_data[..., None], colours, 0)
            pixels = bit_depth.scale_to_uint8(colours, scaling.white_level)
        pixels = ~pixels if self.is_inverted else pixels
        alpha = is_visible = None
        if scaling.opaque_level:
            alpha = np.nan_to_num(samples[..., -1], posinf=0, neginf=0)
            is_visible, alpha = alpha > 0, bit_depth.scale_to_uint8(alpha, scaling.opaque_level)
        elif self.alpha_band is not None:
            # Infrared is zero over water too, but every band is zero outside the surveyed area.
            is_visible = np.logical_or.reduce(np.moveaxis(samples, 2, 0) != 0)
        pixels = colour.convert_array_to_srgb(pixels, self.profile, alpha, self.is_premultiplied)
        return MaskedPixels(pixels, combine_masks(mask, has_data, is_visible))

    def find_data(self, samples: Array) -> Array | None:
        """Return the mask of the pixels that are finite and not no-data, or None if all are."""
        planes = np.moveaxis(samples, -1, 0)[: len(self.colour_bands)]
        is_finite = has_data = None
        if samples.dtype.kind == "f":
            is_finite = np.logical_and.reduce(np.isfinite(planes))
        if self.nodata.keys() >= set(self.colour_bands):
            # A pixel with the no-data value in only some bands is merely dark or bright there.
            has_data = ~np.logical_and.reduce([
                _match_nodata(plane, self.nodata[band])
                for plane, band in zip(planes, self.colour_bands, strict=True)
            ])  # fmt: skip
        return combine_masks(is_finite, has_data)

    def _choose_white_level(self, colours: Array, model_white_level: int | None) -> Scaling:
        if colours.dtype == np.uint8 or self.palette is not None:
            return Scaling(min(self.declared_white_level or 255, 255))
        if (levels := bit_depth.convert_to_levels(colours.ravel())) is None:
            return Scaling(1)
        nominal_level = self.nominal_white_level
        if nominal_level and bit_depth.count_significant_bits(levels) <= nominal_level.bit_length():
            return Scaling(nominal_level)
        # A profile defines the range, and low CMYK values mean a light photo, not few bits.
        if self.declared_white_level or self.profile or len(self.colour_bands) == 4:
            return Scaling(self.declared_white_level or FULL_RANGE)
        estimate = bit_depth.estimate_white_level(levels)
        white_level = model_white_level or estimate
        if white_level < estimate and bit_depth.is_full_range(levels, white_level):
            white_level = FULL_RANGE
        return Scaling(white_level, None, estimate if levels.size else None)

    def _is_infrared(self, colours: Array, alpha: Array, opaque_level: int) -> bool:
        partial_values = alpha[(alpha > 0) & (alpha < opaque_level)]
        surveyed_count = np.count_nonzero(alpha) + np.count_nonzero(colours[alpha == 0].any(axis=1))
        if len(partial_values) <= max(_MAX_PARTIAL_ALPHA_FRACTION * surveyed_count, 2):
            return False
        texture = np.abs(np.diff(partial_values * (255 / min(opaque_level, alpha.max())), 2))
        return self.is_georeferenced or bool(np.median(texture) >= _MIN_INFRARED_TEXTURE)


def render_image(
    samples: Array, layout: BandLayout, model_white_level: int | None, mask: Array | None = None
) -> StoredImage:
    """Convert all of an image's `samples`, (H, W, stored bands), whose stored mask is `mask`."""
    if layout.bands != list(range(samples.shape[2])):
        samples = samples[..., layout.bands]
    step = choose_subsample_step(samples.shape)
    scaling = layout.measure_scaling(
        samples[::step, ::step], None if mask is None else mask[::step, ::step], model_white_level
    )
    pixels, valid_mask = layout.render_pixels(samples, mask, scaling)
    return StoredImage(colour.to_pillow_image(pixels), valid_mask, scaling.estimated_white_level)


def build_default_layout(channel_count: int) -> BandLayout:
    """Return the layout of grey or RGB, followed by alpha if `channel_count` is even."""
    if channel_count % 2:
        return BandLayout(range(channel_count))
    return BandLayout(range(channel_count - 1), channel_count - 1)


def select_colour_bands(bands: list[int]) -> list[int]:
    """Return the one or three of a file's `bands` to display when it does not name its colours."""
    if len(bands) > 3:
        raise ValueError(
            f"a file of {len(bands)} bands that does not say which are red, green and blue: "
            "export three bands, or one"
        )
    # A second band is usually a mask. GIS software often stores RGB as three grey bands.
    return bands if len(bands) == 3 else bands[:1]


def choose_subsample_step(shape: Sequence[int]) -> int:
    """Return the row and column step of the subsample that `measure_scaling` takes."""
    return max(math.isqrt(shape[0] * shape[1] // _MIN_SUBSAMPLE_AREA), 1)


def combine_masks(*masks: Array | None) -> Array | None:
    """Return the intersection of `masks`. None stands for a mask that is true everywhere."""
    combined = None
    for mask in masks:
        if mask is not None and not mask.all():
            combined = np.ascontiguousarray(mask) if combined is None else combined & mask
    return combined


def resize_mask(mask: Array, shape: Sequence[int]) -> Array:
    """Resample boolean `mask` to the height and width in `shape`, by nearest neighbour."""
    if mask.shape == tuple(shape[:2]):
        return mask
    rows, columns = (
        (2 * np.arange(length) + 1) * old_length // (2 * length)
        for length, old_length in zip(shape[:2], mask.shape, strict=True)
    )
    return mask[np.ix_(rows, columns)]


def _match_nodata(plane: Array, nodata: float) -> Array:
    if plane.dtype.kind != "f" or not math.isfinite(nodata):
        return np.asarray(plane == (int(nodata) if nodata.is_integer() else nodata))
    # The value is stored as text, in which the extreme floats have as few as two digits.
    tolerance = abs(nodata) * (1e-2 if abs(nodata) > 1e30 else 5e-7)
    with np.errstate(over="ignore"):
        return (plane >= nodata - tolerance) & (plane <= nodata + tolerance)


def _choose_opaque_level(alpha: Array, white_level: int) -> int:
    """Opaque is 1, 255 or the maximum of any greater depth, whatever the depth of the colours."""
    maximum = min(math.ceil(alpha.max(initial=1)), FULL_RANGE)
    if maximum == 1 or (maximum >= 255 and (maximum + 1).bit_count() == 1):
        return maximum
    return white_level if maximum <= white_level else 255 if maximum < 255 else FULL_RANGE
