"""Inference with a trained Sketch Tokens forest, and `veduta.contours`."""

import os
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from veduta import _native
from veduta.files.serialisation import SerialisableModel, SerialisedFields, load_model
from veduta.images.loading import load_photo
from veduta.images.sources import Photo
from veduta.runtime.arrays import Array, Float32Array, UInt8Array, validate_array
from veduta.runtime.parallel import limit_threads
from veduta.runtime.validation import unwrap_estimator, validate_integer

BUNDLED_MODEL_PATH = Path(__file__).parents[1] / "bundled" / "contours.veduta"
# The side, in pixels, of a token and of the window that the forest classifies.
WINDOW_SIDE = 35

_MULTISCALE_FACTORS = (0.7, 1.0, 1.4)
_MAX_PROBABILITY_COUNT = 1 << 30
# A pixel exits after t trees if their summed contour probability is below this times (t - 0.9).
_EARLY_EXIT_SLOPE = 0.3
_TREE_DTYPES = {
    "features": np.uint16,
    "thresholds": np.int16,
    "leaf_sizes": np.uint8,
    "leaf_classes": np.uint8,
    "leaf_counts": np.uint8,
}
_bundled_model_lock = threading.Lock()


class ContourModel(SerialisableModel):
    """Sketch tokens, and the forest that classifies them. Methods use the caller's thread limit.

    `tokens` is each token's mean patch, uint8 (tokens, 35, 35). `record` holds the training
    settings. If `fast_trees` is set, single-scale detection uses that many trees, with early exit.
    """

    kind = "contour model"

    def __init__(self, document: _native.Document) -> None:
        super().__init__(document)
        self.tokens: UInt8Array = document.get("/tokens")
        self.record: SerialisedFields = document.get("/record")
        self.fast_trees: int | None = document.get("/fast_trees")
        validate_array("tokens", self.tokens, (None, WINDOW_SIDE, WINDOW_SIDE), "u")
        if self.fast_trees is not None:
            validate_integer("fast_trees", self.fast_trees)
        trees = document.get("/trees")
        for name, dtype in _TREE_DTYPES.items():
            if trees[name].dtype != dtype or trees[name].ndim != 1:
                raise ValueError(f"{name} is not a 1-D array of dtype {dtype.__name__}")
        self._forest = _native.ContourForest(len(self.tokens), **trees)
        # Each tree has one more leaf than it has splits.
        self.n_trees = len(trees["leaf_sizes"]) - len(trees["thresholds"])

    @classmethod
    def from_trees(
        cls, tokens: UInt8Array, trees: Sequence[Mapping[str, Array]], record: SerialisedFields
    ) -> ContourModel:
        """Build a model from the output of `_native.grow_contour_trees`."""
        forest = {name: np.concatenate([tree[name] for tree in trees]) for name in _TREE_DTYPES}
        fields = {
            "$type": cls.kind,
            "tokens": tokens,
            "trees": forest,
            "record": record,
            "fast_trees": record.get("fast_trees"),
        }
        return cls(_native.Document(fields))

    def __repr__(self) -> str:
        return f"ContourModel({self.n_trees} trees, {len(self.tokens)} tokens)"

    def detect_contours(
        self, photo: Photo, *, thin: bool = False, best: bool = False
    ) -> Float32Array:
        """Return each pixel's contour strength, (H, W) in [0, 1]. See `veduta.contours`."""
        scales = _MULTISCALE_FACTORS if best else (1.0,)
        early_exit = None
        if self.fast_trees and not best:
            early_exit = min(self.fast_trees, self.n_trees), _EARLY_EXIT_SLOPE
        strengths = self._forest.detect_contours(load_photo(photo).pixels, scales, early_exit)
        return _native.suppress_contours(strengths) if thin else strengths

    def compute_token_probabilities(self, photo: Photo, step: int = 2) -> Float32Array:
        """Return class probabilities on a grid with a stride of `step` pixels.

        The shape is (rows, columns, tokens + 1), with the background class last.
        """
        validate_integer("step", step)
        pixels = load_photo(photo).pixels
        row_count, column_count = (-(-side // step) for side in pixels.shape[:2])
        value_count = row_count * column_count * (len(self.tokens) + 1)
        if value_count > _MAX_PROBABILITY_COUNT:
            gigabytes = 4 * value_count / 1e9
            raise ValueError(
                f"the probabilities would take {gigabytes:.1f} GB: use a step above {step}"
            )
        return self._forest.predict_token_probabilities(pixels, step)


def load_contour_model(model: ContourModel | str | os.PathLike[str] | None) -> ContourModel:
    """Resolve a `model` argument: a model, a fitted estimator, a path, or `None` for bundled."""
    if (model := unwrap_estimator(model)) is None:
        return load_bundled_model()
    return model if isinstance(model, ContourModel) else load_model(model, ContourModel)


def load_bundled_model() -> ContourModel:
    """Return the forest that ships with veduta. Concurrent calls read its file only once."""
    with _bundled_model_lock:
        return _read_bundled_model()


@cache
def _read_bundled_model() -> ContourModel:
    return load_model(BUNDLED_MODEL_PATH, ContourModel)


def tile_tokens(tokens: Array, column_count: int, fill_value: int) -> Array:
    """Arrange `tokens`, (count, H, W), in one image, each with a 1-pixel border of `fill_value`."""
    padding = (0, -len(tokens) % column_count), (1, 1), (1, 1)
    tiles = np.pad(tokens, padding, constant_values=fill_value)
    return np.vstack([np.hstack(list(row)) for row in np.split(tiles, len(tiles) // column_count)])


def contours(
    image: Photo,
    thin: bool = False,
    *,
    best: bool = False,
    model: ContourModel | str | os.PathLike[str] | None = None,
    channel_order: str = "rgb",
    n_jobs: int | None = None,
) -> Float32Array:
    """Estimate the probability that each pixel lies on a contour that a person would draw.

    Parameters
    ----------
    image : photo
        A path, bytes, a file, a Pillow image or an array, grey or colour.
    thin : bool
        Apply non-maximum suppression, which leaves contours one pixel wide.
    best : bool
        Average several scales, which is slower and more accurate.
    model : SketchTokens, ContourModel or path, optional
        A trained forest. By default, the bundled one.
    channel_order : {"rgb", "bgr"}
        For a photo given as an array.
    n_jobs : int, optional
        Threads. By default every core, up to OMP_NUM_THREADS.

    Returns
    -------
    float32 array of shape (height, width)
        Contour strengths, from 0 to 1.

    Examples
    --------
    >>> veduta.contours("survey/0012.jpg", thin=True).shape
    (128, 128)
    """
    pixels = load_photo(image, channel_order=channel_order).pixels
    with limit_threads(n_jobs):
        return load_contour_model(model).detect_contours(pixels, thin=thin, best=best)
