"""Patch mining: select seeds, train detectors, rank them on other photos, and keep the best."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veduta import _native
from veduta.encoders.patches import ranking
from veduta.encoders.patches.corpus import Corpus, PatchSpace, WindowIndices
from veduta.encoders.patches.detectors import (
    DetectorSettings,
    JointTrainingSettings,
    TrainedDetectors,
    WhitenedDetectorSettings,
)
from veduta.encoders.patches.seeding import SEED_SCORERS, SeedScorer
from veduta.features.feature_maps import FeatureMapSpec, PixelCells
from veduta.features.preprocessing import Batch
from veduta.features.sampling import Sample
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32
from veduta.runtime.progress import track_progress
from veduta.runtime.validation import validate_choice, validate_integer, validate_positive

# Further seeds from one photo would be mostly redundant.
_MAX_SEEDS_PER_PHOTO = 20
# Reports need this many, whatever the class count.
_MIN_PATCHES_PER_CLASS = 4
# Matches to display beside an exemplar, which has only one positive.
_EXTRA_EXAMPLE_COUNT = 9
_DEFAULT_CELLS = PixelCells("hog", cell_size=8)
_DEFAULT_DETECTOR = WhitenedDetectorSettings()


class ClassCandidates(NamedTuple):
    """The detectors of one class, their ranking `curves`, and their `order` from best to worst."""

    label: int
    detectors: TrainedDetectors
    curves: Array
    order: IndexArray


@dataclass(frozen=True)
class PatchSettings:
    """See `veduta.PatchMiner`. `max_patches` limits the total over all classes.

    Scores are pooled by their excess over `threshold`, in the whole photo and in `bands`, or by
    their maximum if `threshold` is `None`. The crate's `encoders::patches` has the equations.
    `joint` fine-tunes the selected detectors through that pooling.
    """

    cells: FeatureMapSpec = _DEFAULT_CELLS
    window: int = 6
    n_patches: int = 50
    n_candidates: int = 300
    max_patches: int | None = None
    seeding: str | SeedScorer = "gradient"
    detector: DetectorSettings = _DEFAULT_DETECTOR
    criterion: str = "entropy"
    max_similarity: float = 0.6
    threshold: float | None = 0.125
    bands: int = 3
    joint: JointTrainingSettings | None = None

    def __post_init__(self) -> None:
        if not callable(self.seeding):
            validate_choice("seeding", self.seeding, SEED_SCORERS)
        validate_choice("criterion", self.criterion, ranking.CRITERIA)
        validate_positive("max_similarity", self.max_similarity)
        for name in ("window", "n_candidates", "n_patches"):
            validate_integer(name, getattr(self, name))
        is_whitened = isinstance(self.detector, WhitenedDetectorSettings)
        if self.joint and (self.threshold is None or not is_whitened):
            raise ValueError("joint training needs whitened detectors, and a threshold")

    def fit_encoder(self, sample: Sample, rng: np.random.Generator) -> SerialisedFields:
        corpus, candidates = self.mine_candidates(sample, rng)
        quota = self.n_patches
        if self.max_patches:
            quota = min(quota, max(_MIN_PATCHES_PER_CLASS, self.max_patches // len(candidates)))
        return self.build_encoder(corpus, candidates, quota, rng)

    def mine_candidates(
        self, sample: Sample, rng: np.random.Generator
    ) -> tuple[Corpus, list[ClassCandidates]]:
        corpus, seed_scores = self._build_corpus(sample, rng)
        classes, candidates = np.unique(corpus.labels).tolist(), []
        with track_progress("Mining patches", len(classes)) as advance:
            for label in classes:
                seeds = self._select_seeds(corpus, seed_scores, label, rng)
                detectors = self.detector.train_detectors(corpus, label, seeds, rng)
                candidates.append(self._rank_detectors(corpus, label, detectors, rng))
                advance(1)
        return corpus, candidates

    def build_encoder(
        self,
        corpus: Corpus,
        candidates: list[ClassCandidates],
        quota: int,
        rng: np.random.Generator,
    ) -> SerialisedFields:
        """Return the encoder with the best `quota` dissimilar candidates of each class."""
        max_positives = max(item.detectors.positives.photos.shape[1] for item in candidates)
        parts = []
        for label, (weights, positives), _, order in candidates:
            similarities = corpus.space.compute_similarities(weights)
            rows = ranking.select_diverse_detectors(order, similarities, quota, self.max_similarity)
            padding = (0, 0), (0, max_positives - positives.photos.shape[1])
            padded = (np.pad(indices[rows], padding, constant_values=-1) for indices in positives)
            parts.append((weights[rows], np.full(len(rows), label, np.int32), *padded))
        weights, classes, photos, windows = map(np.concatenate, zip(*parts, strict=True))
        examples = WindowIndices(photos, windows)
        pooling = {"$type": "excess", "threshold": self.threshold, "bands": self.bands}
        if self.threshold is None:
            pooling, examples = _fit_max_pooling(corpus, weights, classes, examples)
        elif self.joint:
            weights = self.joint.fine_tune_detectors(corpus, weights, self.threshold, rng)
            # The weights have changed, so the examples become their new best matches in the class.
            for label in np.unique(classes):
                in_class = classes == label
                example_count = (photos[in_class][0] >= 0).sum()
                class_photos = corpus.select_positive_photos(label)
                matches = corpus.find_top_windows(weights[in_class], class_photos, example_count)
                photos[in_class, :example_count], windows[in_class, :example_count] = matches
        source_indices = np.where(examples.photos < 0, -1, corpus.source_indices[examples.photos])
        return {
            "$type": "patches",
            "cells": self.cells.to_fields(),
            "window": self.window,
            "whitening": corpus.space.serialise_whitening(),
            "detectors": to_float32(weights),
            "classes": classes,
            "example_photos": source_indices.astype(np.int32),
            "example_boxes": corpus.gather_boxes(examples),
            "pooling": pooling,
        }

    def _build_corpus(self, sample: Sample, rng: np.random.Generator) -> tuple[Corpus, list[Array]]:
        """Return the corpus, and each photo's seed scores."""
        split = self.detector.split_photos(sample.labels, rng)
        scored_windows = sample.collect_items(self._score_windows, "Seeding patches")
        photo_windows, seed_scores = map(list, zip(*scored_windows, strict=True))
        space = PatchSpace(self.window)
        if isinstance(self.detector, WhitenedDetectorSettings):
            space = self.detector.fit_space(self.cells, self.window, photo_windows, rng)
        descriptors = space.compute_descriptors(photo_windows)
        return Corpus(space, descriptors, sample.labels, sample.photo_indices, split), seed_scores

    def _score_windows(self, batch: Batch) -> list[tuple[_native.Windows, Array]]:
        scorer = self.seeding if callable(self.seeding) else SEED_SCORERS[self.seeding]
        band_count = self.bands if self.joint else 1
        photo_windows = self.cells.extract_windows(batch, self.window, band_count=band_count)
        scored_windows = []
        for photo, windows in zip(batch, photo_windows, strict=True):
            scores = np.asarray(scorer(photo.copy_pixels(), windows))
            if scores.shape != (len(windows),):
                raise ValueError(f"seeding gave shape {scores.shape} for {len(windows)} windows")
            scored_windows.append((windows, scores))
        return scored_windows

    def _select_seeds(
        self, corpus: Corpus, seed_scores: list[Array], label: int, rng: np.random.Generator
    ) -> WindowIndices:
        """Return up to `n_candidates` seeds of one class, with every photo's best seed first."""
        class_photos = corpus.select_positive_photos(label)
        quota = min(-(-self.n_candidates // len(class_photos)), _MAX_SEEDS_PER_PHOTO)
        seeds = []
        for photo in class_photos:
            boxes = corpus.photos[photo].get_boxes()
            windows = self.detector.select_seeds(boxes, seed_scores[photo], quota, rng)
            seeds += [(rank, photo, window) for rank, window in enumerate(windows)]
        _, photos, windows = np.array(sorted(seeds)[: self.n_candidates]).T
        return WindowIndices(photos, windows)

    def _rank_detectors(
        self, corpus: Corpus, label: int, detectors: TrainedDetectors, rng: np.random.Generator
    ) -> ClassCandidates:
        photos, match_count = corpus.split.validation, self.detector.ranked_match_count
        negative_classes = np.setdiff1d(corpus.labels, label)
        if len(negative_classes) > self.detector.max_negative_classes:
            excluded = rng.permutation(negative_classes)[self.detector.max_negative_classes :]
            photos = photos[~np.isin(corpus.labels[photos], excluded)]
        scores, _ = corpus.find_matches(detectors.weights, photos, match_count)
        has_positive = _mark_positive_photos(detectors.positives, len(corpus.photos))[photos]
        scores = np.where(has_positive[:, None], -np.inf, scores)
        labels = corpus.labels[photos]
        max_rank = -(-match_count * len(photos) // len(np.unique(labels)))
        curves, is_eligible = ranking.compute_rank_curves(
            scores, labels, label, max_rank, self.criterion
        )
        order = np.lexsort((curves.mean(axis=1), ~is_eligible))
        return ClassCandidates(label, detectors, curves, order)


def _mark_positive_photos(positives: WindowIndices, photo_count: int) -> Array:
    """Return (photos, detectors): whether the photo contains one of the detector's positives."""
    # The extra last row receives the padding index, −1.
    has_positive = np.zeros((photo_count + 1, len(positives.photos)), bool)
    has_positive[positives.photos.T, np.arange(len(positives.photos))] = True
    return has_positive[:-1]


def _fit_max_pooling(
    corpus: Corpus, weights: Float32Array, classes: IndexArray, positives: WindowIndices
) -> tuple[SerialisedFields, WindowIndices]:
    """Return the pooling, and each detector's positives followed by its best other matches."""
    photos = np.arange(len(corpus.photos))
    scores, windows = (array[:, 0] for array in corpus.find_matches(weights, photos))
    has_positive = _mark_positive_photos(positives, len(photos))
    order = np.argsort(np.where(has_positive, np.inf, -scores), axis=0, stable=True)
    best = order[:_EXTRA_EXAMPLE_COUNT]
    extra_photos = np.where(np.take_along_axis(has_positive, best, 0), -1, best)
    examples = WindowIndices(
        np.hstack([positives.photos, extra_photos.T]),
        np.hstack([positives.windows, np.take_along_axis(windows, best, 0).T]),
    )
    shifts, divisors = ranking.fit_score_normalisation(scores, has_positive, classes, corpus.labels)
    return {"$type": "max", "means": shifts, "deviations": divisors}, examples
