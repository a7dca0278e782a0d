"""Data augmentation: degraded copies of photos, and rotated copies where classes allow them.

Fine texture reveals a file's JPEG quality, noise and sharpness. Where those differ between classes,
as they do between cameras and in the 15-scene set, a classifier learns them as a shortcut, and
fails on the same scene saved another way. Some photos therefore get a copy that is randomly
resampled, and then compressed or made noisy. Copies have a low weight: enough to remove the
shortcut, and too little to dilute the originals.
"""

import io
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from veduta import _native
from veduta.features.feature_maps import HistogramGridSpec
from veduta.features.preprocessing import Batch
from veduta.features.sampling import Sample
from veduta.images.boxes import Box
from veduta.images.colour import to_pillow_image
from veduta.images.loading import load_photo
from veduta.runtime.arrays import Float32Array, UInt8Array

_QUADRANT_HISTOGRAMS = HistogramGridSpec(2, bins=(6, 1, 4), texture_levels=(0,))
_MAX_TESTED_PHOTOS_PER_CLASS = 24
_MAX_TESTED_PHOTOS = 400
# The mean coherence is under 0.02 on aerial sets, and over 0.15 on ground-level scenes.
_MAX_MEAN_COHERENCE = 0.06
_MAX_CLASS_COHERENCE = 0.3


def degrade_pixels(pixels: UInt8Array, seed: int) -> UInt8Array:
    """Return `pixels` scaled by 0.7 to 1, with either mild JPEG artefacts or Gaussian noise."""
    rng = np.random.default_rng(seed)
    scale = rng.uniform(0.7, 1)
    resized = _native.resize_image(
        pixels, round(pixels.shape[1] * scale), round(pixels.shape[0] * scale)
    )
    if rng.random() < 0.5:
        file = io.BytesIO()
        to_pillow_image(resized).save(file, "JPEG", quality=int(rng.integers(50, 90)))
        return load_photo(file).pixels
    deviation = rng.uniform(0, 2)
    noise = _get_noise_pool(resized.size.bit_length() + 1)
    start = rng.integers(len(noise) - resized.size)
    noisy = deviation * noise[start : start + resized.size].reshape(resized.shape)
    noisy += resized
    return np.rint(noisy, out=noisy).clip(0, 255, out=noisy).astype(np.uint8)


@lru_cache(4)
def _get_noise_pool(log2_length: int) -> Float32Array:
    # Drawing fresh noise for each copy would take as long as encoding it.
    return np.random.default_rng(log2_length).standard_normal(1 << log2_length, np.float32)


def rotate_pixels(pixels: UInt8Array, quarter_turns: int, ignore: Sequence[Box]) -> UInt8Array:
    """Return `pixels` rotated anticlockwise. The blanked `ignore` boxes are first filled from the
    opposite corner, because a rotated blank would be at a position where no real photo has one.
    """
    height, width = pixels.shape[:2]
    filled = pixels.copy() if ignore else pixels
    for left, top, right, bottom in ignore:
        # Resizing has spread the blank by up to two pixels.
        rows = slice(max(int(top * height) - 2, 0), int(bottom * height) + 3)
        columns = slice(max(int(left * width) - 2, 0), int(right * width) + 3)
        filled[rows, columns] = pixels[::-1, ::-1][rows, columns]
    view = np.rot90(filled, quarter_turns)
    rotated = np.empty(view.shape, np.uint8)
    # Copying by channel is three times as fast as NumPy's copy of whole pixels.
    for channel in range(view.shape[2]):
        rotated[..., channel] = view[..., channel]
    return rotated


def is_rotation_invariant(sample: Sample) -> bool:
    """Return whether a 90° rotation preserves each class's feature distribution in `sample`.

    If a class has a canonical orientation, rotation changes all its photos alike. Its coherence is
    the mean dot product of two photos' feature changes, divided by their mean squared norm.
    """
    loader, compute_grids = sample.loader, _QUADRANT_HISTOGRAMS.compute_grids

    def compute_changes(batch: Batch) -> Float32Array:
        rotated = [
            rotate_pixels(photo.copy_pixels(), 1, loader.preprocessing.ignore) for photo in batch
        ]
        changes = compute_grids(batch) - compute_grids(loader.load_batch(rotated))
        return changes.reshape(len(batch), -1)

    order = np.argsort(sample.labels, stable=True)
    ranks = np.arange(len(order)) - np.searchsorted(sample.labels[order], sample.labels[order])
    subset = sample.select_rows(ranks[np.argsort(order)] < _MAX_TESTED_PHOTOS_PER_CLASS)
    subset = subset.take_first(_MAX_TESTED_PHOTOS)
    all_changes = subset.collect_rows(compute_changes, "Testing rotation invariance")
    coherences = []
    for label in np.unique(subset.labels):
        if len(changes := all_changes[subset.labels == label]) > 1:
            energy = np.square(changes).sum() + 1e-9
            coherences.append((np.square(changes.sum(0)).sum() / energy - 1) / (len(changes) - 1))
    if not coherences:
        return False
    return bool(
        np.mean(coherences) < _MAX_MEAN_COHERENCE and max(coherences) < _MAX_CLASS_COHERENCE
    )
