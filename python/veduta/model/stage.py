"""Encoding the training photos, and fitting a head, calibration and OOD detector to the vectors."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from veduta import _native
from veduta.features.extractor import FeatureExtractor
from veduta.features.sampling import Sample
from veduta.images.sources import PhotoSource
from veduta.model import calibration, heads
from veduta.model.augmentation import degrade_pixels, rotate_pixels
from veduta.model.cross_validation import FoldAssignment, count_groups_per_class
from veduta.model.ood import fit_ood_detector
from veduta.model.presets import Preset
from veduta.runtime.arrays import Array, Float32Array, IndexArray, UInt8Array, to_float32
from veduta.runtime.errors import PhotoError
from veduta.runtime.parallel import BATCH_SIZE, ExecutionContext, map_ordered
from veduta.runtime.progress import track_progress

# Vectors beyond this go to a temporary file.
_MAX_BYTES_IN_MEMORY = 1_500_000_000
# Without held-out photos. Ridge targets are ±1, so a confident prediction needs a margin near 0.9.
_DEFAULT_INVERSE_TEMPERATURE = 3.0
_DEFAULT_MIN_CONFIDENCE = 0.9
# A larger weight adds no accuracy, and makes the model more confident than its calibration.
_PSEUDO_LABEL_WEIGHT = 0.01
_MAX_BLANK_STRUCTURE = 6.0


class TrainingVectors:
    """A vector store whose first `photo_count` rows are photos, and the rest augmented copies.

    `photo_indices` has the training photo of each row, and `copy_weights` the weight of each copy.
    """

    def __init__(self, extractor: FeatureExtractor, preset: Preset, sample: Sample) -> None:
        """Start with the vectors of `sample`."""
        blocks = [
            {
                "length": encoder.length,
                "weight": part.weight,
                "equalise_variance": preset.standardise,
                "supervised": encoder.patches is not None,
            }
            for encoder, part in zip(extractor.encoders, preset.parts, strict=True)
        ]
        self.extractor = extractor
        self.preset = preset
        self.store = _native.VectorStore(blocks, _MAX_BYTES_IN_MEMORY)
        # A photo with far less large-scale structure than the training photos is blank, or noise.
        structures = [photo.measure_structure() for photo in sample.photos]
        self.min_structure = min(_MAX_BLANK_STRUCTURE, float(np.quantile(structures, 0.01)) / 2)
        self.photo_indices: list[int] = sample.photo_indices.tolist()
        self.copy_weights: list[float] = []
        for vectors in sample.map_batches(extractor.encode_batch, "Encoding the sample"):
            self._append_vectors(vectors)

    @property
    def photo_count(self) -> int:
        return len(self.photo_indices) - len(self.copy_weights)

    def add_remaining_photos(self, source: PhotoSource, context: ExecutionContext) -> None:
        """Encode the photos outside the sample. One that is now unreadable gets a warning."""
        if not (indices := np.setdiff1d(range(len(source)), self.photo_indices).tolist()):
            return
        results = self.extractor.loader.map_batches(
            self.extractor.encode_batch, source.select_photos(indices), context, "Encoding the rest"
        )
        for index, result in zip(indices, results, strict=True):
            if isinstance(result, PhotoError):
                warnings.warn(f"skipping {result}", stacklevel=2)
            else:
                self._append_vectors(result[None])
                self.photo_indices.append(index)

    def add_degraded_copies(self, sample: Sample, seed: int, weight: float) -> None:
        self._add_copies(
            sample, weight, lambda row, pixels: [degrade_pixels(pixels, seed << 32 | row)]
        )

    def add_rotated_copies(self, sample: Sample) -> None:
        """Add the mean of each photo's three rotations, which a linear head gains as much from."""
        ignore = self.extractor.loader.preprocessing.ignore
        self._add_copies(
            sample, 1.0, lambda _, pixels: [rotate_pixels(pixels, n, ignore) for n in (1, 2, 3)]
        )

    def _add_copies(
        self, sample: Sample, weight: float, augment: Callable[[int, UInt8Array], list[UInt8Array]]
    ) -> None:
        def encode_copies(rows: Sequence[int]) -> Float32Array:
            copies = [augment(row, sample.photos[row].copy_pixels()) for row in rows]
            batches = map(self.extractor.loader.load_batch, zip(*copies, strict=True))
            first, *others = map(self.extractor.encode_batch, batches)
            return to_float32(sum(others, first) / len(copies[0])) if others else first

        with track_progress("Encoding augmented copies", len(sample)) as advance:
            for vectors in map_ordered(encode_copies, batched(range(len(sample)), BATCH_SIZE)):
                self._append_vectors(vectors)
                advance(len(vectors))
        self.photo_indices += sample.photo_indices.tolist()
        self.copy_weights += [weight] * len(sample)

    def _append_vectors(self, vectors: Float32Array) -> None:
        try:
            self.store.extend(vectors)
        except OSError as error:
            hint = f"cannot store vectors in {tempfile.gettempdir()}; set TMPDIR to a larger disk"
            raise OSError(error.errno, error.strerror, hint) from error


class FittedStage(NamedTuple):
    """A stage that was trained on the photos at `trained_indices`. `probabilities`, `is_unsure` and
    `is_ood` have a row for each of the sorted `held_out_indices`. `deferral_rate` is the fraction
    of photos that an earlier stage defers to this one.
    """

    stage: _native.Stage
    trained_indices: IndexArray
    held_out_indices: IndexArray
    probabilities: Array
    is_unsure: Array
    is_ood: Array
    unsure_rate: float | None
    deferral_rate: float | None = None

    def compute_accuracy(self, labels: IndexArray) -> float:
        """Return the held-out accuracy, or NaN if no photo was held out."""
        is_correct = self.probabilities.argmax(axis=1) == labels[self.held_out_indices]
        return float(is_correct.mean()) if len(is_correct) else np.nan


def fit_classifier(
    vectors: TrainingVectors,
    labels: IndexArray,
    folds: FoldAssignment,
    is_encoder_photo: Array,
    seed: int,
) -> FittedStage:
    """Fit a stage to `vectors`. The arrays have one value per training photo, and
    `is_encoder_photo` marks those that the encoders were fitted on. No photo is encoded.
    """
    store, preset, photo_count = vectors.store, vectors.preset, vectors.photo_count
    indices = np.array(vectors.photo_indices)
    fold_indices = folds.fold_indices[indices]
    row_weights = np.where(fold_indices < 0, _PSEUDO_LABEL_WEIGHT, 1.0)
    row_weights[photo_count:] *= vectors.copy_weights
    has_patches = any(encoder.patches for encoder in vectors.extractor.encoders)
    is_mined = is_encoder_photo[indices] & has_patches
    targets = heads.RowTargets(labels[indices], row_weights, fold_indices, is_mined)
    head = _fit_head(vectors, targets, seed)

    rows = _find_held_out_rows(targets, head.held_out_scores[:photo_count])
    rows = rows[np.argsort(indices[rows])]
    labels, group_ids = targets.labels[rows], folds.duplicate_group_ids[indices[rows]]
    # The papers' classifiers stay as published: no shrinkage, offsets or quantisation.
    is_ridge = preset.classifier == "ridge"
    if len(rows):
        weights = calibration.compute_balanced_weights(labels, group_ids)
        if is_ridge and targets.class_count > 2:
            head = heads.apply_multivariate_shrinkage(head, rows, labels, weights)
        scores = head.held_out_scores[rows]
        scaling = calibration.fit_temperature_scaling(scores, labels, weights, is_ridge)
        probabilities = scaling.compute_probabilities(scores)
        confidences, is_correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
        # New photos may have equal class proportions, or those of the training set.
        unbalanced_weights = calibration.compute_balanced_weights(np.zeros_like(labels), group_ids)
        min_confidence = max(
            calibration.compute_confidence_threshold(confidences, is_correct, weights),
            calibration.compute_confidence_threshold(confidences, is_correct, unbalanced_weights),
        )
        is_low_confidence = confidences < min_confidence
        ood_detector, is_ood, is_unsure = fit_ood_detector(
            scores + scaling.offsets,
            store.compute_held_out_similarities(fold_indices.tolist(), photo_count)[rows],
            labels,
            is_low_confidence,
            ~is_encoder_photo[indices[rows]],
            preset.unsure_share,
        )
        unsure_rate = float(is_unsure.mean())
    else:
        offsets = np.zeros_like(head.biases)
        scaling = calibration.TemperatureScaling(_DEFAULT_INVERSE_TEMPERATURE, offsets)
        min_confidence, ood_detector, unsure_rate = _DEFAULT_MIN_CONFIDENCE, None, None
        probabilities = head.held_out_scores[rows]
        is_unsure = is_ood = np.zeros(0, bool)

    standardisation = store.compute_standardisation()
    stage = _native.Stage(
        _native.Document(vectors.extractor.to_fields()),
        weights=np.multiply(head.weights, standardisation["scales"], out=head.weights),
        biases=head.biases,
        offsets=scaling.offsets,
        inverse_temperature=scaling.inverse_temperature,
        min_confidence=min_confidence,
        min_structure=vectors.min_structure,
        feature_mean=standardisation["mean"],
        ood_detector=ood_detector,
    )
    stage = (stage.quantise_head() if is_ridge else stage).centre_features(standardisation["mean"])
    return FittedStage(
        stage, indices[:photo_count], indices[rows], probabilities, is_unsure, is_ood, unsure_rate
    )


def _fit_head(vectors: TrainingVectors, targets: heads.RowTargets, seed: int) -> heads.LinearHead:
    if vectors.preset.classifier == "ridge":
        head = heads.fit_ridge(vectors.store, targets, vectors.preset.penalty, seed)
    elif vectors.preset.classifier == "nearest mean":
        head = heads.fit_nearest_mean(vectors.store, targets)
    else:
        head = heads.build_summed_score_head(vectors.store, targets, vectors.extractor)
    if targets.class_count > 2:
        return head
    # With two classes `decision_function` returns one score, whose sign must give the class.
    weights, biases, scores = head
    return heads.LinearHead(
        (weights - weights[::-1]) / 2, (biases - biases[::-1]) / 2, (scores - scores[:, ::-1]) / 2
    )


def _find_held_out_rows(targets: heads.RowTargets, scores: Float32Array) -> IndexArray:
    """Return the rows with held-out `scores` from a fit that included their class, or no rows if
    those cover fewer than two classes.
    """
    labels, folds = targets.labels, targets.fold_indices
    fold_counts = count_groups_per_class(labels[folds >= 0], folds[folds >= 0], targets.class_count)
    rows = np.flatnonzero(~np.isnan(scores[:, 0]) & (fold_counts > 1)[labels[: len(scores)]])
    return rows if len(np.unique(labels[rows])) > 1 else rows[:0]
