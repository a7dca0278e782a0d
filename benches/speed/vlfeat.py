"""Bindings to libvlfeat's dense SIFT and Fisher vectors, at their fastest settings."""

import ctypes
import ctypes.util

import numpy as np

_LIBRARY = ctypes.CDLL(ctypes.util.find_library("vl"))
_TYPE_FLOAT = 1
_FISHER_IMPROVED_AND_FAST = 7
_SIFT_BIN_SIZE = 4


class _DenseSiftFilter(ctypes.Structure):
    """The leading fields of VlDsiftFilter, whose accessors the library does not export."""

    _fields_ = (
        ("geometry", ctypes.c_int * 13),
        ("use_flat_window", ctypes.c_int),
        ("window_size", ctypes.c_double),
        ("frame_count", ctypes.c_int),
        ("descriptor_length", ctypes.c_int),
        ("frames", ctypes.c_void_p),
        ("descriptors", ctypes.POINTER(ctypes.c_float)),
    )


_LIBRARY.vl_dsift_new_basic.restype = ctypes.POINTER(_DenseSiftFilter)
_LIBRARY.vl_set_num_threads(ctypes.c_ulonglong(1))


def _get_pointer(array: np.ndarray) -> ctypes.c_void_p:
    assert array.dtype == np.float32 and array.flags.c_contiguous
    return ctypes.c_void_p(array.ctypes.data)


def compute_dense_sift(grey_pixels: np.ndarray, step: int) -> np.ndarray:
    handle = _LIBRARY.vl_dsift_new_basic(*grey_pixels.shape[::-1], step, _SIFT_BIN_SIZE)
    sift_filter = handle.contents
    sift_filter.use_flat_window = 1
    _LIBRARY.vl_dsift_process(handle, _get_pointer(grey_pixels))
    shape = sift_filter.frame_count, sift_filter.descriptor_length
    descriptors = np.ctypeslib.as_array(sift_filter.descriptors, shape).copy()
    _LIBRARY.vl_dsift_delete(handle)
    return descriptors


def compute_fisher_vector(
    descriptors: np.ndarray, weights: np.ndarray, means: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    vector = np.empty(2 * means.size, np.float32)
    _LIBRARY.vl_fisher_encode(
        _get_pointer(vector),
        _TYPE_FLOAT,
        _get_pointer(means),
        ctypes.c_ulonglong(means.shape[1]),
        ctypes.c_ulonglong(len(means)),
        _get_pointer(variances),
        _get_pointer(weights),
        _get_pointer(descriptors),
        ctypes.c_ulonglong(len(descriptors)),
        _FISHER_IMPROVED_AND_FAST,
    )
    return vector
