"""Sketch Tokens as a scikit-learn estimator."""

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from veduta.features.estimator_base import (
    PhotoEstimator,
    PhotoTransformerMixin,
    RandomState,
    resolve_seed,
)
from veduta.images.loading import collect_results, map_photos
from veduta.images.sources import Photo, PhotoSource
from veduta.runtime.arrays import Array, Float32Array, UInt8Array
from veduta.runtime.parallel import ExecutionContext
from veduta.runtime.validation import validate_integers
from veduta.sketch_tokens.benchmark import score_contours
from veduta.sketch_tokens.ground_truth import GroundTruth, is_ground_truth
from veduta.sketch_tokens.model import ContourModel, load_contour_model, tile_tokens
from veduta.sketch_tokens.training import ContourSettings, train_contour_model

# `transform` chooses its stride so that it averages about this many pixels of a large photo.
_POOLED_PIXEL_COUNT = 1 << 16


@dataclass(eq=False, repr=False, kw_only=True)
class SketchTokens(PhotoTransformerMixin, PhotoEstimator):
    """Contours and their local shapes, from a random forest (Lim, Zitnick and Dollár 2013).

    Parameters
    ----------
    n_tokens : int
        The number of clusters of boundary patches, at most 254.
    n_trees : int
        The number of trees in the forest.
    positives_per_token, negatives_per_photo : int
        The maximum numbers of samples that each tree draws.
    features_per_node : int
        How many of the 21,350 features each split considers.
    min_samples_leaf : int
        The minimum number of samples on either side of a split.
    contour_weight : float
        The weight of contour-versus-background impurity in a split. Token impurity has weight 1.
    grey_share : float
        The fraction of samples that are taken from greyscale copies of the photos.
    balance_tokens : bool
        Sample every token equally often, instead of in proportion to its frequency.
    hard_negatives : bool
        Mine hard negatives: prefer background that a small pilot forest classifies as contour.
    fast_trees : int, optional
        `predict` evaluates only this many trees, and exits early on plain background.
    model : SketchTokens, ContourModel or path, optional
        The forest to use if `fit` is given no boundaries. By default, the bundled one.
    grid : (int, int)
        Rows and columns of the regions over which `transform` averages.
    thin, best : bool
        As in `veduta.contours`, for `predict`.
    n_jobs : int, optional
        Threads. By default every core, up to OMP_NUM_THREADS.
    random_state : int, RandomState or None
        The same seed gives the same forest on any number of threads.

    Attributes
    ----------
    model_ : ContourModel
        The fitted model, which works without scikit-learn.
    tokens_ : float32 array of shape (tokens, 35, 35)
        Each token's mean patch, from 0 to 1.

    Examples
    --------
    >>> veduta.SketchTokens(grid=(1, 2)).fit_transform(photos[:3]).shape
    (3, 300)
    """

    n_tokens: int = ContourSettings.n_tokens
    n_trees: int = ContourSettings.n_trees
    positives_per_token: int = ContourSettings.positives_per_token
    negatives_per_photo: int = ContourSettings.negatives_per_photo
    features_per_node: int = ContourSettings.features_per_node
    min_samples_leaf: int = ContourSettings.min_samples_leaf
    contour_weight: float = ContourSettings.contour_weight
    grey_share: float = ContourSettings.grey_share
    balance_tokens: bool = ContourSettings.balance_tokens
    hard_negatives: bool = ContourSettings.hard_negatives
    fast_trees: int | None = ContourSettings.fast_trees
    model: ContourModel | str | os.PathLike[str] | None = None
    grid: tuple[int, int] = (2, 2)
    thin: bool = False
    best: bool = False
    n_jobs: int | None = None
    random_state: RandomState = None

    def fit(self, X: Iterable[Photo], y: Iterable[Any] | None = None) -> Self:
        """Train a forest, or load `model` if `y` holds no boundaries.

        Parameters
        ----------
        X : iterable of photos
            At least 35 pixels on each side.
        y : iterable, optional
            Each photo's boundaries: a MAT or PNG file, or an array ([annotators,] H, W). The class
            labels that a `Pipeline` passes on are ignored.

        Returns
        -------
        SketchTokens
            This estimator.
        """
        settings = ContourSettings(
            **{field.name: getattr(self, field.name) for field in fields(ContourSettings)}
        )
        targets = [] if y is None else list(y)
        if any(map(is_ground_truth, targets)):
            seed = resolve_seed(self.random_state)
            source, context = PhotoSource.from_collection(X), ExecutionContext(self.n_jobs)
            self.model_ = train_contour_model(source, targets, settings, context, seed)
        else:
            if settings != ContourSettings():
                message = "y holds no boundaries, so the training parameters have no effect"
                warnings.warn(message, stacklevel=2)
            self.model_ = load_contour_model(self.model)
        self.tokens_ = self.model_.tokens / np.float32(255)
        return self

    def predict(self, X: Iterable[Photo]) -> list[Float32Array]:
        """Compute each photo's contour map.

        Parameters
        ----------
        X : iterable of photos
            An unreadable photo raises `PhotoError`.

        Returns
        -------
        list of float32 arrays of shape (height, width)
            Contour strengths, from 0 to 1.
        """
        detect_contours = partial(ContourModel.detect_contours, thin=self.thin, best=self.best)
        return self._apply_model(detect_contours, X)

    def predict_proba(self, X: Iterable[Photo], step: int = 2) -> list[Float32Array]:
        """Compute token probabilities on a grid over each photo.

        Parameters
        ----------
        X : iterable of photos
            An unreadable photo raises `PhotoError`.
        step : int
            The grid's stride, in pixels.

        Returns
        -------
        list of float32 arrays of shape (rows, columns, tokens + 1)
            The background class is last.
        """
        return self._apply_model(partial(ContourModel.compute_token_probabilities, step=step), X)

    def transform(self, X: Iterable[Photo]) -> Float32Array:
        """Encode each photo as its pooled token probabilities.

        Parameters
        ----------
        X : iterable of photos
            An unreadable photo raises `PhotoError`.

        Returns
        -------
        float32 array of shape (photos, features)
            For each region of `grid`, the square root of each token's mean probability.
        """
        validate_integers("grid", self.grid, 2)
        return np.stack(self._apply_model(partial(_pool_tokens, grid=self.grid), X))

    def score(self, X: Iterable[Photo], y: Iterable[GroundTruth]) -> float:
        """Return the ODS F-measure of the photos' contours. The arguments are those of `fit`."""
        detect_contours = partial(ContourModel.detect_contours, thin=True, best=self.best)
        maps = self._apply_model(detect_contours, X)
        return score_contours(maps, list(y), suppress=False, n_jobs=self.n_jobs).ods

    def get_feature_names_out(self, input_features: object = None) -> Array:
        """Return the names of the columns of `transform`."""
        check_is_fitted(self)
        indices = np.ndindex(*self.grid, len(self.tokens_))
        return np.array([f"row{y}_column{x}_token{token}" for y, x, token in indices], object)

    def token_picture(self, columns: int = 15) -> UInt8Array:
        """Return all tokens tiled in one greyscale image, the most frequent first."""
        check_is_fitted(self)
        return tile_tokens(self.model_.tokens, columns, fill_value=128)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the forest to a file, for `model=` here and in `veduta.contours`."""
        check_is_fitted(self)
        self.model_.save(path)

    def _apply_model(
        self, function: Callable[[ContourModel, UInt8Array], Float32Array], photos: Iterable[Photo]
    ) -> list[Float32Array]:
        check_is_fitted(self)
        source, context = PhotoSource.from_collection(photos), ExecutionContext(self.n_jobs)
        results = map_photos(lambda loaded: function(self.model_, loaded.pixels), source, context)
        return collect_results(results)


def _pool_tokens(model: ContourModel, pixels: UInt8Array, grid: tuple[int, int]) -> Float32Array:
    step = max(2, round((pixels.shape[0] * pixels.shape[1] / _POOLED_PIXEL_COUNT) ** 0.5))
    probabilities = model.compute_token_probabilities(pixels, step)[:, :, :-1]
    rows, columns = map(_split_range, probabilities.shape[:2], grid, strict=True)
    means = [probabilities[ys, xs].mean(axis=(0, 1)) for ys in rows for xs in columns]
    return np.sqrt(means).ravel()


def _split_range(length: int, count: int) -> list[slice]:
    """Return `count` near-equal slices of `range(length)`. They may overlap, but none is empty."""
    return [slice(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
