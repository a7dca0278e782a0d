"""Images of patch detectors: crops of their training photos, or drawings of their HOG weights."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from veduta.files.digests import digest_files, format_digest
from veduta.files.discovery import find_photos
from veduta.images.sources import Photo
from veduta.model.scene import SceneModel
from veduta.report.rendering import StrPath
from veduta.report.thumbnails import EmbeddedImage, crop_square, embed_crop_strips, embed_image
from veduta.runtime.arrays import Float32Array
from veduta.runtime.errors import DataError
from veduta.runtime.parallel import ExecutionContext

_CROPS_PER_DETECTOR = 4
_CROP_SIDE = 72
_GLYPH_SIDE = 15
_ORIENTATION_COUNT = 9
_GREY_LEVEL_COUNT = 16


@dataclass(frozen=True)
class PatchExamples:
    """A detector's training `crops` side by side or, if it has none, a drawing of its `weights`.

    Both are `None` for a detector that has no crops and does not use HOG.
    """

    crops: EmbeddedImage | None
    weights: EmbeddedImage | None


def find_training_photos(
    model: SceneModel, directory: StrPath | Sequence[StrPath] | None, context: ExecutionContext
) -> dict[int, Path]:
    """Return the files under `directory` by their row of `model.training_digests`."""
    if directory is None:
        return {}
    paths = find_photos(directory)
    paths_by_digest = dict(zip(digest_files(paths, context), paths, strict=True))
    training_digests = (format_digest(bytes(digest)) for digest in model.training_digests)
    training_paths = {
        row: paths_by_digest[digest]
        for row, digest in enumerate(training_digests)
        if digest in paths_by_digest
    }
    if not training_paths:
        raise DataError(
            f"{directory} contains none of the files that this model was trained on: "
            "give the directory of the unchanged originals"
        )
    if len(training_paths) < (total := len(model.training_digests)):
        warnings.warn(
            f"{directory} contains {len(training_paths):,} of the {total:,} training photos, "
            "so some crops may be missing",
            stacklevel=3,
        )
    return training_paths


def build_patch_examples(
    model: SceneModel,
    detector_indices: Iterable[int],
    training_photos: Mapping[int, Photo],
    context: ExecutionContext,
) -> dict[int, PatchExamples]:
    """Return the examples of each detector. `detector_indices` run through all stages of `model`,
    and the keys of `training_photos` are rows of `model.training_digests`.
    """
    detectors = [
        (encoder.patches, row)
        for extractor in model.extractors
        for encoder in extractor.encoders
        if encoder.patches
        for row in range(len(encoder.patches.classes))
    ]
    boxes, weights = {}, {}
    for index in sorted(set(detector_indices)):
        bank, row = detectors[index]
        pairs = zip(bank.example_photos[row].tolist(), bank.example_boxes[row], strict=True)
        boxes[index] = [pair for pair in pairs if pair[0] in training_photos][:_CROPS_PER_DETECTOR]
        if not boxes[index] and bank.orientation_weights is not None:
            weights[index] = embed_image(draw_hog_weights(bank.orientation_weights[row]), "PNG")
    draw_crop = partial(crop_square, side=_CROP_SIDE)
    crops = embed_crop_strips(boxes, draw_crop, training_photos, context)
    return {index: PatchExamples(crops.get(index), weights.get(index)) for index in boxes}


def draw_hog_weights(weights: Float32Array) -> Image.Image:
    """Draw `weights`, (rows, columns, orientations), as one glyph of bright lines per cell."""
    cells = (weights[..., None, None] * _compute_glyphs()).max(axis=2)
    drawing = cells.transpose(0, 2, 1, 3).reshape(len(weights) * _GLYPH_SIDE, -1)
    levels = np.rint((drawing / drawing.max(initial=1e-12)) ** 1.3 * (_GREY_LEVEL_COUNT - 1))
    image = Image.fromarray(levels.astype(np.uint8))
    image.putpalette(np.linspace(24, 255, _GREY_LEVEL_COUNT).astype(np.uint8).repeat(3).tobytes())
    return image


@cache
def _compute_glyphs() -> Float32Array:
    """Return an anti-aliased line perpendicular to each gradient orientation of HOG."""
    y, x = np.mgrid[:_GLYPH_SIDE, :_GLYPH_SIDE] - _GLYPH_SIDE // 2
    angles = np.arange(_ORIENTATION_COUNT)[:, None, None] * np.pi / _ORIENTATION_COUNT
    distances = np.abs(x * np.cos(angles) + y * np.sin(angles))
    disc = (_GLYPH_SIDE / 2 - np.hypot(x, y)).clip(0, 1)
    return ((1.3 - distances).clip(0, 1) * disc).astype(np.float32)
