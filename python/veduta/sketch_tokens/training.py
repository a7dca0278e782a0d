"""Training a Sketch Tokens forest on photos and their annotated boundaries.

The tokens are k-means clusters of the boundary patches. Each tree then learns to classify a pixel's
window as a token or as background, from its own sample. A sample is a row of
(photo index, y, x, class), where class 0 is background and tokens count from 1.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veduta import _native
from veduta.files.serialisation import SerialisedFields
from veduta.images.formats import DecodeOptions
from veduta.images.loading import LoadedPhoto, load_photo, map_photos
from veduta.images.sources import PhotoSource
from veduta.runtime.arrays import Array, Float32Array, UInt8Array
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import ExecutionContext, limit_training_threads, map_ordered
from veduta.runtime.progress import track_progress
from veduta.runtime.validation import validate_integer, validate_number
from veduta.sketch_tokens.ground_truth import GroundTruth, read_matching_boundaries
from veduta.sketch_tokens.model import WINDOW_SIDE, ContourModel

_RADIUS = WINDOW_SIDE // 2
# Every pixel's channels, one byte each, stay in memory throughout. Grey copies count too.
_CHANNEL_COUNT = 29
_MAX_TOTAL_PIXELS = 400_000_000
_MAX_PHOTO_PIXELS = 25_000_000
_CLUSTERING_SAMPLE_SIZE = 200_000
_LABELLING_BATCH_SIZE = 4096
# The probability that hard negative mining keeps a pixel whose predicted strength is 0.
_MIN_KEEP_PROBABILITY = 0.03


@dataclass(frozen=True)
class ContourSettings:
    """Training hyperparameters. The defaults are the paper's, and `SketchTokens` documents each."""

    n_tokens: int = 150
    n_trees: int = 25
    positives_per_token: int = 1000
    negatives_per_photo: int = 800
    features_per_node: int = 146
    min_samples_leaf: int = 5
    contour_weight: float = 0.0
    grey_share: float = 0.0
    balance_tokens: bool = True
    hard_negatives: bool = False
    fast_trees: int | None = None

    def __post_init__(self) -> None:
        validate_number("contour_weight", self.contour_weight, 0, 1000)
        validate_number("grey_share", self.grey_share, 0, 1)
        validate_integer("n_tokens", self.n_tokens, maximum=254)
        validate_integer("n_trees", self.n_trees, maximum=1000)
        validate_integer("positives_per_token", self.positives_per_token, maximum=10**7)
        validate_integer("negatives_per_photo", self.negatives_per_photo, maximum=10**7)
        validate_integer("features_per_node", self.features_per_node, maximum=21_350)
        validate_integer("min_samples_leaf", self.min_samples_leaf, maximum=10**7)
        if self.fast_trees is not None:
            validate_integer("fast_trees", self.fast_trees, maximum=1000)

    def to_fields(self) -> SerialisedFields:
        """Return the settings under the keys of a model file's `record`."""
        return {
            "n_tokens": self.n_tokens,
            "n_trees": self.n_trees,
            "positives_per_token": self.positives_per_token,
            "negatives_per_photo": self.negatives_per_photo,
            "features_per_node": self.features_per_node,
            "min_samples_leaf": self.min_samples_leaf,
            "contour_weight": self.contour_weight,
            "grey_share": self.grey_share,
            "balance_tokens": self.balance_tokens,
            "hard_negatives": self.hard_negatives,
            "fast_trees": self.fast_trees,
        }


PRESETS = {
    "paper": ContourSettings(),
    "quick": ContourSettings(n_trees=20, positives_per_token=100, negatives_per_photo=80),
    "bundled": ContourSettings(
        n_trees=20,
        positives_per_token=1600,
        features_per_node=448,
        min_samples_leaf=25,
        contour_weight=2.0,
        grey_share=0.25,
        balance_tokens=False,
        hard_negatives=True,
        fast_trees=6,
    ),
}


def train_contour_model(
    source: PhotoSource,
    ground_truths: Sequence[GroundTruth],
    settings: ContourSettings,
    context: ExecutionContext,
    seed: int = 0,
) -> ContourModel:
    """Cluster the tokens and fit a forest. The result does not depend on `context.n_jobs`."""
    rng = np.random.default_rng(seed)
    copy_count = 2 if settings.grey_share else 1
    photos, boundaries = _load_pairs(source, ground_truths, copy_count, context)

    def fit_forest(
        settings: ContourSettings, description: str, pilot_maps: Iterable[Array] | None = None
    ) -> ContourModel:
        sampler = PixelSampler(positives, boundaries, settings, pilot_maps, rng)
        trees = []
        with track_progress(description, settings.n_trees) as advance:
            # Each tree has its own generator, so the batch size does not affect the result.
            for tree_rngs in batched(rng.spawn(settings.n_trees), _native.get_threads()):
                seeds_and_samples = [
                    (int(tree_rng.integers(1 << 63)), sampler.draw_samples(tree_rng))
                    for tree_rng in tree_rngs
                ]
                trees += _native.grow_contour_trees(
                    channels,
                    seeds_and_samples,
                    settings.features_per_node,
                    settings.min_samples_leaf,
                    settings.contour_weight,
                )
                advance(len(tree_rngs))
        record = {**settings.to_fields(), "seed": seed, "photos": len(source)}
        return ContourModel.from_trees(tokens, trees, record)

    with limit_training_threads(context.n_jobs):
        tokens, positives = _cluster_tokens(boundaries, settings.n_tokens, rng)
        channels = _compute_channels(photos, copy_count, context)
        if not settings.hard_negatives:
            return fit_forest(settings, "Growing trees")
        # The false positives of a small pilot forest are the hard negatives.
        pilot_settings = ContourSettings(
            n_trees=4,
            positives_per_token=min(settings.positives_per_token, 500),
            negatives_per_photo=min(settings.negatives_per_photo, 400),
            min_samples_leaf=settings.min_samples_leaf,
        )
        pilot = fit_forest(pilot_settings, "Finding hard negatives")
        pilot_maps = context.map_items(pilot.detect_contours, photos)
        return fit_forest(settings, "Growing trees", pilot_maps)


def _load_pairs(
    source: PhotoSource,
    ground_truths: Sequence[GroundTruth],
    copy_count: int,
    context: ExecutionContext,
) -> tuple[list[UInt8Array], list[UInt8Array]]:
    """Return each photo's pixels and boundaries, after validating their sizes."""
    if len(source) != len(ground_truths) or not len(source):
        raise DataError(
            f"there are {len(source)} photos and {len(ground_truths)} ground truths: give pairs"
        )

    def read_pair(loaded: LoadedPhoto, index: int) -> tuple[UInt8Array, UInt8Array]:
        photo = source[index]
        name = photo if isinstance(photo, str | os.PathLike) else f"photo {index}"
        width, height = loaded.size
        if min(height, width) < WINDOW_SIDE or height * width > _MAX_PHOTO_PIXELS:
            raise DataError(
                f"{name} is {width} x {height} pixels: a training photo needs {WINDOW_SIDE} "
                f"on each side and at most {_MAX_PHOTO_PIXELS // 10**6} megapixels"
            )
        return loaded.pixels, read_matching_boundaries(ground_truths[index], name, (height, width))

    photos, boundaries, pixel_count = [], [], 0
    indices = range(len(source))
    for pair in map_photos(read_pair, source, context, indices, description="Reading photos"):
        if isinstance(pair, PhotoError):
            raise pair
        photos.append(pair[0])
        boundaries.append(pair[1])
        pixel_count += copy_count * boundaries[-1][0].size
        if pixel_count > _MAX_TOTAL_PIXELS:
            raise DataError(
                f"the photos exceed the limit of {_MAX_TOTAL_PIXELS // copy_count // 10**6} "
                "megapixels in total: use fewer or smaller ones"
            )
    return photos, boundaries


def _compute_channels(
    photos: list[UInt8Array], copy_count: int, context: ExecutionContext
) -> list[UInt8Array]:
    """Return the feature channels of `photos`, then if `copy_count` is 2, of their grey copies.

    They are views of one allocation, which NumPy puts on huge pages.
    """
    if copy_count == 2:
        photos = photos + [load_photo(pixels, DecodeOptions(grey=True)).pixels for pixels in photos]
    shapes = [
        (pixels.shape[0] + 2 * _RADIUS, _CHANNEL_COUNT, pixels.shape[1] + 2 * _RADIUS)
        for pixels in photos
    ]
    offsets = np.cumsum(np.prod(shapes, axis=1))
    buffers = np.split(np.empty(offsets[-1], np.uint8), offsets[:-1])
    channels = [buffer.reshape(shape) for buffer, shape in zip(buffers, shapes, strict=True)]

    def fill_channels(index: int) -> UInt8Array:
        channels[index][...] = _native.compute_contour_channels(photos[index])
        return channels[index]

    return list(context.map_items(fill_channels, range(len(photos)), "Computing channels"))


def _cluster_tokens(
    boundaries: Sequence[UInt8Array], token_count: int, rng: np.random.Generator
) -> tuple[UInt8Array, Array]:
    """Return each token's mean patch, and one positive sample for each boundary pixel.

    Tokens are in order of frequency. There are fewer than `token_count` if few patches differ.
    """
    from sklearn.cluster import KMeans

    # For each photo, rows of (annotator, y, x) that give a patch's top-left corner.
    corners = [np.argwhere(maps[:, _RADIUS:-_RADIUS, _RADIUS:-_RADIUS]) for maps in boundaries]
    patch_count = sum(map(len, corners))
    if not patch_count:
        raise DataError(
            f"the ground truth has no boundary {_RADIUS} pixels or more inside a photo: "
            "there is nothing to learn from"
        )

    def extract_patches(photo_index: int, positions: Array) -> UInt8Array:
        windows = sliding_window_view(boundaries[photo_index], (WINDOW_SIDE,) * 2, axis=(1, 2))
        return np.ascontiguousarray(windows[tuple(positions.T)])

    sampling_rate = _CLUSTERING_SAMPLE_SIZE / patch_count
    sampled_corners = [rows[rng.random(len(rows)) < sampling_rate] for rows in corners]
    patches = np.concatenate(
        [extract_patches(index, rows) for index, rows in enumerate(sampled_corners) if len(rows)]
    )
    with track_progress("Clustering boundary patches", 1) as advance:
        distinct_count = len(set(map(bytes, np.packbits(patches.reshape(len(patches), -1), 1))))
        cluster_count = min(token_count, distinct_count)
        kmeans = KMeans(cluster_count, max_iter=40, random_state=rng.integers(1 << 32))
        cluster_ids = kmeans.fit(_native.describe_boundary_patches(patches)).labels_
        advance(1)
    cluster_sizes = np.bincount(cluster_ids)
    order = np.argsort(-cluster_sizes, kind="stable")[: np.count_nonzero(cluster_sizes)]
    centres = kmeans.cluster_centers_[order]
    mean_patches = np.stack([patches[cluster_ids == cluster].mean(axis=0) for cluster in order])

    def label_patches(batch: tuple[int, Array]) -> Array:
        photo_index, positions = batch
        descriptors = _native.describe_boundary_patches(extract_patches(photo_index, positions))
        nearest = (descriptors @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)
        columns = np.full(len(positions), photo_index), positions[:, 1:] + _RADIUS, nearest + 1
        return np.column_stack(columns).astype(np.uint32)

    batches = [
        (photo_index, rows[start : start + _LABELLING_BATCH_SIZE])
        for photo_index, rows in enumerate(corners)
        for start in range(0, len(rows), _LABELLING_BATCH_SIZE)
    ]
    positives = []
    with track_progress("Labelling boundary patches", patch_count) as advance:
        for samples in map_ordered(label_patches, batches):
            positives.append(samples)
            advance(len(samples))
    return np.rint(255 * mean_patches).astype(np.uint8), np.concatenate(positives)


class PixelSampler:
    """Draws each tree's samples without replacement.

    With `pilot_maps`, one contour map per photo, negatives are drawn in proportion to their
    strength in those maps.
    """

    def __init__(
        self,
        positives: Array,
        boundaries: Sequence[UInt8Array],
        settings: ContourSettings,
        pilot_maps: Iterable[Float32Array] | None,
        rng: np.random.Generator,
    ) -> None:
        self._grey_fraction = settings.grey_share
        tokens, quota = np.unique(positives[:, 3]), settings.positives_per_token
        if settings.balance_tokens:
            self._positives = [(positives[positives[:, 3] == token], quota) for token in tokens]
        else:
            self._positives = [(positives, quota * len(tokens))]

        # A pilot detection next to a boundary is more often an annotation error than a false one.
        clearance = 2 if pilot_maps is None else 3
        pools = [_find_background_pixels(maps, clearance) for maps in boundaries]
        quotas = np.full(len(pools), settings.negatives_per_photo)
        if pilot_maps is not None:
            for index, strengths in enumerate(pilot_maps):
                probabilities = strengths.ravel()[pools[index]] + _MIN_KEEP_PROBABILITY
                pools[index] = pools[index][rng.random(len(probabilities)) < probabilities]
            pool_sizes = np.array([len(pool) for pool in pools])
            quotas = quotas * pool_sizes / max(pool_sizes.mean(), 1)
        widths = [maps.shape[2] for maps in boundaries]
        self._negatives = list(zip(pools, quotas.astype(int), widths, strict=True))

    def draw_samples(self, rng: np.random.Generator) -> Array:
        """Return one tree's samples, sorted by photo index, y and x."""

        def draw_subset(pool: Array, quota: int) -> Array:
            return rng.choice(pool, min(len(pool), quota), replace=False)

        subsets = [draw_subset(pool, quota) for pool, quota in self._positives]
        for index, (pool, quota, width) in enumerate(self._negatives):
            ys, xs = np.divmod(draw_subset(pool, quota), width)
            subsets.append(np.column_stack([np.full_like(ys, index), ys, xs, np.zeros_like(ys)]))
        samples = np.concatenate(subsets)
        # The grey copies are indexed after the photos.
        samples[rng.random(len(samples)) < self._grey_fraction, 0] += len(self._negatives)
        return samples[np.lexsort(samples.T[2::-1])]


def _find_background_pixels(boundaries: UInt8Array, clearance: int) -> Array:
    """Return flat indices of the pixels with a full window and no boundary within `clearance`."""
    from scipy.ndimage import maximum_filter

    dilated = maximum_filter(boundaries.max(axis=0), 2 * clearance - 1)
    indices = np.arange(dilated.size, dtype=np.uint32).reshape(dilated.shape)
    interior = np.s_[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS]
    return indices[interior][dilated[interior] == 0]
