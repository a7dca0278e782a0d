"""The layout of a network's output.

It is a feature map (1, channels, rows, columns), or tokens (1, count, channels) that end in a grid.
Either may be transposed, with its channel axis at the other end.
"""

from collections.abc import Callable
from functools import cache
from math import isqrt

import numpy as np

from veduta.runtime.arrays import Array, UInt8Array

# A class token and a few registers.
_MAX_PREFIX_TOKENS = 8
# Locality is at most 1, and about 0 for the wrong layout.
_MIN_LOCALITY = 0.02
# Added for a grid with the input's aspect ratio. It decides for networks that mix all positions.
_ASPECT_RATIO_BONUS = 0.05


def reshape_to_grid(output: Array, is_transposed: bool, aspect_ratio: float) -> Array | None:
    """Return (rows, columns, channels), or `None`. `aspect_ratio` is the input's height / width."""
    if output.ndim not in (3, 4) or min(output.shape[1:]) < 2:
        return None
    if output.ndim == 4:
        return output[0] if is_transposed else output[0].transpose(1, 2, 0)
    tokens = output[0].T if is_transposed else output[0]
    if shape := _find_grid_shape(len(tokens), aspect_ratio):
        return tokens[-shape[0] * shape[1] :].reshape(*shape, -1)
    return None


def detect_transposition(compute_output: Callable[[UInt8Array], Array], noise: UInt8Array) -> bool:
    """Return whether the output is transposed, which its shape alone cannot show. In the correct
    layout, the upper and lower cells respond more to their own half of the input `noise`.
    """
    height, width, _ = noise.shape
    aspect_ratio = height / width
    is_upper = (np.arange(height) < height // 2)[:, None, None]
    baseline = compute_output(noise).astype(float)
    upper_response, lower_response = (
        np.abs(compute_output(np.where(mask, ~noise, noise)) - baseline)
        for mask in (is_upper, ~is_upper)
    )
    contrast = (upper_response - lower_response) / (upper_response + lower_response).clip(1e-30)

    def compute_locality(is_transposed: bool) -> float:
        if (grid := reshape_to_grid(contrast, is_transposed, aspect_ratio)) is None:
            return 0
        rows, columns, _ = grid.shape
        locality = (grid[: rows // 2].mean() - grid[-(rows // 2) :].mean()) / 2
        aspect_error = _compute_aspect_error(rows, columns, aspect_ratio)
        matches_input = baseline.ndim == 4 and aspect_error <= 1
        return locality + matches_input * _ASPECT_RATIO_BONUS

    return bool(compute_locality(True) > max(compute_locality(False), _MIN_LOCALITY))


@cache
def _find_grid_shape(token_count: int, aspect_ratio: float) -> tuple[int, int] | None:
    """Return the (rows, columns) nearest to `aspect_ratio`, or else a square."""
    errors = {
        (rows, cell_count // rows): _compute_aspect_error(rows, cell_count // rows, aspect_ratio)
        for cell_count in range(token_count, max(token_count - _MAX_PREFIX_TOKENS - 1, 0), -1)
        for rows in range(2, cell_count // 2 + 1)
        if not cell_count % rows
    }
    if errors and errors[best_shape := min(errors, key=errors.__getitem__)] < 1:
        return best_shape
    square = isqrt(token_count), isqrt(token_count)
    return square if square in errors else None


def _compute_aspect_error(rows: int, columns: int, aspect_ratio: float) -> float:
    """Return a grid's deviation from `aspect_ratio` in cells. Strides cause less than 1."""
    return round(abs(rows - aspect_ratio * columns) / max(1, aspect_ratio), 6)
