"""The baseline seeding of Yang et al.: a window centred on each medium-sized superpixel."""

import hashlib

import numpy as np
from skimage.measure import regionprops
from skimage.segmentation import felzenszwalb
from veduta._native import Windows

MIN_AREA = 500
MAX_AREA = 1500
# Superpixel centres as fractions of the photo's size, by the digest of its pixels.
_centre_cache: dict[bytes, np.ndarray] = {}


def segment_superpixels(pixels: np.ndarray) -> np.ndarray:
    return felzenszwalb(pixels.reshape(*pixels.shape[:2], -1), scale=100, sigma=0.8, min_size=100)


def score_superpixel_centres(pixels: np.ndarray, windows: Windows) -> np.ndarray:
    """Return 0 for the finest-level window nearest to each centre, and −∞ for the others."""
    digest = hashlib.sha256(pixels).digest()
    if digest not in _centre_cache:
        regions = regionprops(segment_superpixels(pixels) + 1)
        centres = [
            region.centroid[::-1] for region in regions if MIN_AREA <= region.area <= MAX_AREA
        ]
        _centre_cache[digest] = np.reshape(centres, (-1, 2)) / pixels.shape[1::-1]
    boxes = windows.get_boxes()
    widths = boxes[:, 2] - boxes[:, 0]
    finest = np.flatnonzero(widths < 1.05 * widths.min())
    offsets = _centre_cache[digest][:, None] - (boxes[finest, :2] + boxes[finest, 2:]) / 2
    scores = np.full(len(boxes), -np.inf)
    scores[finest[(offsets**2).sum(axis=2).argmin(axis=1)]] = 0
    return scores
