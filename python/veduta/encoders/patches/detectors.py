"""Training patch detectors from seed windows.

Whitened detectors follow Hariharan et al. 2012: among whitened windows, the linear discriminant of
some positives against the background is their mean. Expansion (Juneja et al. 2013) repeatedly
replaces each detector by the mean of its best matches in its class, one per photo. Joint training
then fine-tunes them with a classifier; rust/veduta-detect has its equations.

Exemplar SVMs (Malisiewicz et al. 2011) are as in Yang et al. 2016: one SVM per seed, on raw
windows, against random windows of the other classes.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from veduta import _native
from veduta.data.class_names import MAX_CLASSES
from veduta.encoders.patches.corpus import Corpus, PatchSpace, PhotoSplit, WindowIndices
from veduta.encoders.patches.seeding import select_seeds
from veduta.features.feature_maps import FeatureMapSpec
from veduta.features.pca import fit_pca, sample_windows
from veduta.runtime.arrays import Array, Float32Array, IndexArray, normalise_rows, to_float32
from veduta.runtime.progress import track_percentage
from veduta.runtime.validation import validate_integer, validate_number, validate_positive

type DetectorSettings = WhitenedDetectorSettings | ExemplarDetectorSettings

# Whitened seeds are the best of a few random windows, so that they differ between photos.
_DRAWS_PER_SEED = 10
# The int8 kernels process this many values at a time.
_KERNEL_WIDTH = 16
# These four are from the exemplar papers.
POSITIVE_COST = 0.5
NEGATIVE_COST = 0.01
_VALIDATION_FRACTION = 0.2
_DRAWS_PER_PHOTO = 200
# It is loose, because only the order of a detector's scores is used.
_SVM_TOLERANCE = 1e-2
_PHOTOS_PER_MINING_ROUND = 100
_HARD_NEGATIVES_PER_PHOTO = 3


class TrainedDetectors(NamedTuple):
    """Both have one row per detector."""

    weights: Float32Array
    positives: WindowIndices


@dataclass(frozen=True)
class WhitenedDetectorSettings:
    """Windows are whitened on `n_dimensions` principal components, with `ridge` × the mean variance
    added to each variance. `norm_floor_ratio` is the norm floor over the mean squared norm. A
    detector's positives grow to `n_positives` in `n_rounds`.
    """

    # The matches per photo that count in ranking.
    ranked_match_count: ClassVar[int] = 1
    # Ranking against a bounded number of classes keeps mining time linear in the class count.
    max_negative_classes: ClassVar[int] = 15

    n_dimensions: int = 128
    ridge: float = 0.1
    norm_floor_ratio: float = 1.0
    n_rounds: int = 2
    n_positives: int = 10

    def __post_init__(self) -> None:
        for name in ("n_dimensions", "n_rounds", "n_positives"):
            validate_integer(name, getattr(self, name))

    def split_photos(self, labels: IndexArray, rng: np.random.Generator) -> PhotoSplit:
        # A detector is fitted to only a few photos, so all the others can rank it.
        return PhotoSplit(np.arange(len(labels)), np.arange(len(labels)))

    def fit_space(
        self,
        cells: FeatureMapSpec,
        window_size: int,
        photo_windows: list[_native.Windows],
        rng: np.random.Generator,
    ) -> PatchSpace:
        permutation = cells.compute_mirror_permutation(window_size)
        basis = fit_pca(sample_windows(photo_windows, rng), permutation)
        # The even and odd parts are separate products, so each is a multiple of the kernel width.
        odd_count = round(basis.is_odd[: self.n_dimensions].sum() / _KERNEL_WIDTH) * _KERNEL_WIDTH
        components = np.r_[
            np.flatnonzero(~basis.is_odd)[: self.n_dimensions - odd_count],
            np.flatnonzero(basis.is_odd)[:odd_count],
        ]
        ridge = self.ridge * basis.variances[components].mean() + 1e-12
        gains = (basis.variances + ridge) ** -0.5
        # A blank patch is not interpretable, and discriminates file artefacts rather than scenes.
        floor = self.norm_floor_ratio * float((basis.variances * gains**2)[components].sum())
        return PatchSpace(window_size, basis.build_projection(components, gains), floor)

    def select_seeds(
        self, boxes: Float32Array, scores: Array, seed_count: int, rng: np.random.Generator
    ) -> IndexArray:
        return select_seeds(boxes, scores, seed_count, _DRAWS_PER_SEED * seed_count, rng)

    def train_detectors(
        self, corpus: Corpus, label: int, seeds: WindowIndices, rng: np.random.Generator
    ) -> TrainedDetectors:
        weights, photos = corpus.gather_descriptors(seeds), corpus.select_positive_photos(label)
        final_count = min(self.n_positives, -(-len(photos) // 3))
        odd_start = weights.shape[1] - corpus.space.odd_length
        for round_number in range(1, self.n_rounds + 1):
            positive_count = -(-final_count * round_number // self.n_rounds)
            positives = corpus.find_top_windows(weights, photos, positive_count)
            matches = corpus.gather_descriptors(positives)
            # A window that matched the mirrored detector is flipped back.
            odd_scores = (matches[:, :, odd_start:] * weights[:, None, odd_start:]).sum(axis=2)
            matches[:, :, odd_start:] *= np.where(odd_scores < 0, np.float32(-1), 1)[:, :, None]
            weights = normalise_rows(matches.sum(axis=1))
        return TrainedDetectors(weights, positives)


@dataclass(frozen=True)
class JointTrainingSettings:
    """Adam's initial step size is `learning_rate` for the detectors, and `head_rate` for the
    classifier. Each step drops the fraction `dropout` of the windows.
    """

    n_epochs: int = 12
    learning_rate: float = 0.007
    head_rate: float = 0.45
    dropout: float = 0.85

    def __post_init__(self) -> None:
        validate_integer("n_epochs", self.n_epochs, maximum=1000)
        validate_positive("learning_rate", self.learning_rate)
        validate_positive("head_rate", self.head_rate)
        validate_number("dropout", self.dropout, 0, 0.99)

    def fine_tune_detectors(
        self, corpus: Corpus, weights: Float32Array, threshold: float, rng: np.random.Generator
    ) -> Float32Array:
        fields = {
            "n_epochs": self.n_epochs,
            "learning_rate": self.learning_rate,
            "head_learning_rate": self.head_rate,
            "dropout": self.dropout,
            "threshold": threshold,
            "odd_length": corpus.space.odd_length,
        }
        weights, labels, seed = to_float32(weights), corpus.labels.tolist(), rng.integers(1 << 63)
        with track_percentage("Training patches") as advance:
            return _native.train_detectors_jointly(
                weights, corpus.photos, labels, fields, seed, advance
            )


@dataclass(frozen=True)
class ExemplarDetectorSettings:
    """Each SVM has `n_negatives` random negatives. Each of `n_mining_rounds` adds hard negatives
    from further photos of the other classes.
    """

    ranked_match_count: ClassVar[int] = 5
    # As published, a detector is ranked against all other classes.
    max_negative_classes: ClassVar[int] = MAX_CLASSES

    n_negatives: int = 4000
    n_mining_rounds: int = 0

    def __post_init__(self) -> None:
        validate_integer("n_negatives", self.n_negatives, maximum=100_000)
        validate_integer("n_mining_rounds", self.n_mining_rounds, 0, 20)

    def split_photos(self, labels: IndexArray, rng: np.random.Generator) -> PhotoSplit:
        indices = np.arange(len(labels))
        classes = (rng.permutation(indices[labels == label]) for label in np.unique(labels))
        held_out = [photos[: round(_VALIDATION_FRACTION * len(photos))] for photos in classes]
        if not all(map(len, held_out)):
            # A class without a validation photo could not be ranked.
            return PhotoSplit(indices, indices)
        validation = np.concatenate(held_out)
        return PhotoSplit(np.setdiff1d(indices, validation), validation)

    def select_seeds(
        self, boxes: Float32Array, scores: Array, seed_count: int, rng: np.random.Generator
    ) -> IndexArray:
        """Select among the windows of the finest pyramid level."""
        widths = boxes[:, 2] - boxes[:, 0]
        finest = np.flatnonzero(widths < 1.05 * widths.min())
        seeds = select_seeds(boxes[finest], scores[finest], seed_count, _DRAWS_PER_PHOTO, rng)
        return finest[seeds]

    def train_detectors(
        self, corpus: Corpus, label: int, seeds: WindowIndices, rng: np.random.Generator
    ) -> TrainedDetectors:
        negative_photos, seed_count = corpus.select_negative_photos(label), len(seeds.photos)
        photos = rng.choice(negative_photos, self.n_negatives)
        windows = rng.integers([len(corpus.photos[photo]) for photo in photos])
        rows = corpus.gather_descriptors(
            WindowIndices(np.r_[seeds.photos, photos], np.r_[seeds.windows, windows])
        )
        negatives = [np.arange(seed_count, len(rows))] * seed_count
        weights = _fit_exemplar_svms(rows, negatives)
        mining_order = rng.permutation(negative_photos)
        for start in range(0, len(mining_order), _PHOTOS_PER_MINING_ROUND)[: self.n_mining_rounds]:
            photos = mining_order[start : start + _PHOTOS_PER_MINING_ROUND]
            hard_rows, hard_indices = _mine_hard_negatives(corpus, weights, photos)
            negatives = list(map(np.union1d, negatives, len(rows) + hard_indices, strict=True))
            rows = np.vstack([rows, hard_rows])
            weights = _fit_exemplar_svms(rows, negatives)
        positives = WindowIndices(seeds.photos[:, None], seeds.windows[:, None])
        return TrainedDetectors(weights, positives)


def _fit_exemplar_svms(rows: Float32Array, negatives: list[IndexArray]) -> Float32Array:
    """Return the weights that separate row i from the rows `negatives[i]`, without the bias."""
    problems = [
        (np.array([seed], np.uintp), indices.astype(np.uintp))
        for seed, indices in enumerate(negatives)
    ]
    costs = POSITIVE_COST, NEGATIVE_COST
    return _native.fit_exemplars(rows, problems, costs, _SVM_TOLERANCE)[:, :-1]


def _mine_hard_negatives(
    corpus: Corpus, weights: Float32Array, photos: IndexArray
) -> tuple[Float32Array, IndexArray]:
    """Return the distinct best matches in `photos` as rows, and each detector's row indices."""
    _, windows = corpus.find_matches(weights, photos, _HARD_NEGATIVES_PER_PHOTO)
    # A tiny photo has too few windows, so its best match is repeated.
    windows = np.where(windows < 0, windows[:, :1], windows)
    pairs = np.stack(np.broadcast_arrays(photos[:, None, None], windows), axis=-1).reshape(-1, 2)
    unique_pairs, row_indices = np.unique(pairs, axis=0, return_inverse=True)
    rows = corpus.gather_descriptors(WindowIndices(*unique_pairs.T))
    return rows, row_indices.reshape(-1, len(weights)).T
