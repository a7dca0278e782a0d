"""Conversion to sRGB from the colour code points (ITU-T H.273) in a HEIC's or AVIF's nclx box."""

from functools import lru_cache

import numpy as np
from PIL import ImageFilter

from veduta.runtime.arrays import Array

_BT709 = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
_P3 = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
_BT2020 = ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046))
# The xy chromaticities of red, green and blue, by code point. The others are close to BT.709.
_PRIMARIES = {9: _BT2020, 11: _P3, 12: _P3}
_D65_XYZ = (0.95046, 1, 1.08906)
# Transfer characteristics. As in viewers, all others are treated as sRGB's.
_LINEAR = 8
_PQ = 16
_HLG = 18
# SDR white in cd/m², and the peak of the HLG reference display (ITU-R BT.2408).
_REFERENCE_WHITE = 203
_HLG_PEAK = 1000
# HDR highlights above this fraction of SDR white are compressed instead of clipped.
_KNEE = 0.8
# Table entries are five 8-bit levels apart.
_TABLE_SIZE = 52


@lru_cache(maxsize=4)
def build_srgb_filter(primaries: int, transfer: int) -> ImageFilter.Color3DLUT | None:
    """Return the filter from these code points to sRGB, or None if they are close to sRGB."""
    if primaries not in _PRIMARIES and transfer not in (_LINEAR, _PQ, _HLG):
        return None
    # Pillow's tables vary fastest in red.
    signal = np.indices((_TABLE_SIZE,) * 3).reshape(3, -1)[::-1].T / (_TABLE_SIZE - 1)
    to_xyz = _compute_xyz_matrix(_PRIMARIES.get(primaries, _BT709))
    to_srgb = np.linalg.solve(_compute_xyz_matrix(_BT709), to_xyz)
    linear = (_linearise_signal(signal, transfer, to_xyz[1]) @ to_srgb.T).clip(0)
    if transfer in (_PQ, _HLG):
        highlights = _KNEE + (1 - _KNEE) * np.tanh((linear - _KNEE) / (1 - _KNEE))
        linear = np.where(linear > _KNEE, highlights, linear)
    srgb = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIZE, srgb.clip(0, 1).astype(np.float32).ravel())


def _compute_xyz_matrix(chromaticities: tuple[tuple[float, float], ...]) -> Array:
    columns = np.array([(x, y, 1 - x - y) for x, y in chromaticities]).T
    return columns * np.linalg.solve(columns, _D65_XYZ)


def _linearise_signal(signal: Array, transfer: int, luminance_weights: Array) -> Array:
    """Return the displayed light of RGB rows, with SDR white as 1 (ITU-R BT.2100)."""
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        ratio = (power - 3424 / 4096).clip(0) / (2413 / 128 - 2392 / 128 * power)
        return ratio ** (16384 / 2610) * 10_000 / _REFERENCE_WHITE
    if transfer == _HLG:
        upper_range = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, upper_range)
        return scene * (scene @ luminance_weights)[:, None] ** 0.2 * _HLG_PEAK / _REFERENCE_WHITE
    if transfer == _LINEAR:
        return signal
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
