"""Array type aliases, conversion and validation."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]
type Float32Array = NDArray[np.float32]
type UInt8Array = NDArray[np.uint8]
type IndexArray = NDArray[np.intp]


def to_float32(values: ArrayLike) -> Float32Array:
    """Return `values` as C-contiguous float32, the layout that native code reads.

    An array that already has this layout is not copied.
    """
    return np.ascontiguousarray(values, dtype=np.float32)


def normalise_rows(rows: Float32Array) -> Float32Array:
    """Return `rows` scaled to unit L2 norm along the last axis. A zero row stays zero."""
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-12)


def validate_array(
    name: str, array: object, shape: tuple[int | None, ...], dtype_kinds: str = "f"
) -> None:
    """Raise `ValueError` unless `array` is finite, has `shape`, and its `dtype.kind` is one of
    `dtype_kinds`. `None` in `shape` matches any length.
    """
    if not isinstance(array, np.ndarray):
        raise ValueError(f"{name} has type {type(array).__name__}; expected an array")
    if array.dtype.kind not in dtype_kinds:
        raise ValueError(f"{name} has dtype {array.dtype}; expected dtype kind in {dtype_kinds!r}")
    if array.ndim != len(shape) or any(
        expected not in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        expected_shape = ", ".join("any" if length is None else str(length) for length in shape)
        raise ValueError(f"{name} has shape {array.shape}; expected ({expected_shape})")
    # min and max propagate NaN and infinity without a temporary of the array's size.
    if array.size and not (np.isfinite(array.min()) and np.isfinite(array.max())):
        raise ValueError(f"{name} contains NaN or infinity")
