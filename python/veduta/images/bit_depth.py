"""The white level of high-bit-depth samples, and their scaling to 8 bits.

Cameras, scanners and satellites store 8 to 14 significant bits in 16, usually without declaring
it. The white level is then the maximum of the fewest bits that hold the samples, apart from
outliers such as hot pixels and glints, which are clipped.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np

from veduta.runtime.arrays import Array, UInt8Array

FULL_RANGE = 0xFFFF

# Sensors give at most 14 bits unless they give 16, so anything brighter is full range.
_MAX_SENSOR_BITS = 14
# Masks and charts have fewer gaps between their levels, and those do not indicate the depth.
_MIN_LEVEL_GAP_COUNT = 16
_MAX_OUTLIER_FRACTION = 0.02
# Values above a power of two are highlights, not outliers, if this fraction is within 25% of it.
_MIN_ADJACENT_FRACTION = 0.05
# A collection's white level is this quantile of its photos' estimates.
_COLLECTION_QUANTILE = 0.95
# A model's white level does not apply to a photo with this fraction of its values far above it.
_MIN_FULL_RANGE_FRACTION = 0.25

_assumes_full_range = ContextVar("assumes_full_range", default=False)


def assume_full_range() -> AbstractContextManager[object]:
    """Disable white level estimation in a `with` block, so that faint measurements stay faint."""
    return _assumes_full_range.set(True)


def is_full_range(samples: Array, model_white_level: int | None = None) -> bool:
    """Return whether the high bytes of uint16 `samples` show that they use all 16 bits.

    Given a `model_white_level`, much of the photo must be over four times as bright.
    """
    if _assumes_full_range.get() or model_white_level == FULL_RANGE:
        return True
    threshold = max(1 << _MAX_SENSOR_BITS, 4 * ((model_white_level or 0) + 1))
    if int(samples.max(initial=0)) < threshold:
        return False
    min_fraction = _MIN_FULL_RANGE_FRACTION if model_white_level else _MAX_OUTLIER_FRACTION
    is_bright = (samples >= threshold) & (samples < 0xFF00)
    return bool(np.count_nonzero(is_bright) > min_fraction * samples.size)


def count_significant_bits(values: Array) -> int:
    """Return the bit length of the largest of uint16 `values` that is not an outlier.

    Outliers are saturated at `FULL_RANGE`, or are few and well above the other values.
    """
    if values.max(initial=0) == FULL_RANGE:
        values = values[values < FULL_RANGE]
    if not values.size:
        return FULL_RANGE.bit_length()
    bit_count = int(values.max()).bit_length()
    for candidate in range(bit_count - 1, 7, -1):
        brighter_count = np.count_nonzero(values >= 1 << candidate)
        if brighter_count > _MAX_OUTLIER_FRACTION * values.size:
            break
        adjacent_count = brighter_count - np.count_nonzero(values >= 5 << (candidate - 2))
        if adjacent_count < _MIN_ADJACENT_FRACTION * brighter_count:
            bit_count = candidate
    return bit_count


def estimate_white_level(values: Array) -> int:
    """Return the white level of uint16 `values` whose file does not declare one."""
    if is_full_range(values) or (bit_count := count_significant_bits(values)) > _MAX_SENSOR_BITS:
        return FULL_RANGE
    # A dark photo that was widened from 8 bits has gaps between its levels. It is brightened only
    # until the smallest gap is one 8-bit level.
    is_present = np.zeros(FULL_RANGE + 1, bool)
    is_present[values] = True
    gaps = np.diff(np.flatnonzero(is_present[: 1 << bit_count]))
    if len(gaps) >= _MIN_LEVEL_GAP_COUNT:
        bit_count = max(bit_count, 7 + int(gaps.min()).bit_length())
    elif len(gaps) and np.gcd.reduce(gaps) in (256, 257):
        return FULL_RANGE
    return min((1 << max(bit_count, 8)) - 1, FULL_RANGE)


def combine_white_levels(estimates: Iterable[int | None]) -> int | None:
    """Return one white level for photos with these `estimates`, or None if no photo has one."""
    levels = [level for level in estimates if level]
    return int(np.quantile(levels, _COLLECTION_QUANTILE, method="nearest")) if levels else None


def convert_to_levels(values: Array) -> Array | None:
    """Return finite `values` clipped to uint16, or None if they are floats from 0 to 1.

    Raises `ValueError` if more than a few are outside both ranges.
    """
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
        return values.astype(np.uint16, copy=False)
    is_float = values.dtype.kind == "f"
    # Highlights, sharpening and resampling overshoot 0 and 1, and viewers clip them.
    if is_float and not (is_outlier := (values <= -0.5) | (values >= 2)).any():
        return None
    levels = None
    if not is_float or np.array_equal(values, np.rint(values)):
        levels = _clip_to_uint16(values, FULL_RANGE)
        # Atmospheric correction leaves water and shadows slightly negative.
        tolerance = 1 << max(count_significant_bits(levels) - 3, 0)
        is_outlier = (values < -tolerance) | (values > np.int32(FULL_RANGE))
    if np.count_nonzero(is_outlier) <= _MAX_OUTLIER_FRACTION * values.size:
        return levels
    kind = "float" if is_float else f"{values.dtype.itemsize * 8}-bit"
    raise ValueError(
        f"it has {kind} values from {values.min():g} to {values.max():g}, and does not say which "
        "are black and white: save it with 8 or 16 unsigned bits a channel, or as floats from 0 "
        "to 1"
    )


def validate_array(samples: Array) -> None:
    """Raise unless a user's `samples` are uint8, uint16, or floats nearly all in [0, 1]."""
    if samples.dtype.kind != "f":
        if samples.dtype.kind != "u" or samples.dtype.itemsize > 2:
            raise TypeError(
                f"the photo has dtype {samples.dtype}; use uint8, uint16, or floats in [0, 1]"
            )
        return
    minimum, maximum = samples.min(), samples.max()
    if not (np.isfinite(minimum) and np.isfinite(maximum)):
        raise ValueError("the photo contains NaN or infinity")
    # Resizing and colour conversion overshoot by rounding errors.
    if minimum < -1e-3 or maximum > 1 + 1e-3:
        outlier_count = np.count_nonzero((samples < -1e-3) | (samples > 1 + 1e-3))
        if outlier_count > _MAX_OUTLIER_FRACTION * samples.size:
            raise ValueError(
                f"the photo has float values from {minimum:g} to {maximum:g}; scale them to [0, 1]"
            )


def scale_to_uint8(samples: Array, white_level: int) -> UInt8Array:
    """Scale finite `samples` from [0, `white_level`] to uint8, clipping the rest."""
    if samples.dtype == np.uint8 and white_level == 255:
        return samples
    if samples.dtype.kind == "f" and white_level == 1:
        return (samples.clip(0, 1) * np.float32(255) + np.float32(0.5)).astype(np.uint8)
    levels = _clip_to_uint16(samples, white_level)
    if white_level >= 255 and (white_level + 1).bit_count() == 1:
        pixels = np.empty(samples.shape, np.uint8)
        return np.right_shift(levels, white_level.bit_length() - 8, out=pixels, casting="unsafe")
    return (np.arange(white_level + 1) * 255 / white_level + 0.5).astype(np.uint8)[levels]


def _clip_to_uint16(samples: Array, maximum: int) -> Array:
    if samples.dtype == np.uint16 and (maximum == FULL_RANGE or samples.max(initial=0) <= maximum):
        return samples
    levels = np.empty(samples.shape, np.uint16)
    return np.clip(samples, np.uint16(0), np.uint16(maximum), out=levels, casting="unsafe")
