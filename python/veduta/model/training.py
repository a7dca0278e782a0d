"""The training pipeline: PhotoSource → TrainingSet → FittedStage → SceneModel."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from veduta import _native
from veduta.backbones.cache import load_backbone
from veduta.backbones.registry import BackboneName
from veduta.backbones.session import Backbone
from veduta.data.class_names import EncodedLabels, convert_column, convert_flags, encode_labels
from veduta.data.scan import DatasetScan, scan_photos
from veduta.features.fitting import fit_extractor
from veduta.features.preprocessing import PhotoLoader, Preprocessing
from veduta.features.sampling import load_sample
from veduta.images.boxes import Box, validate_boxes
from veduta.images.loading import DIGEST_LENGTH
from veduta.images.sources import PhotoSource
from veduta.model.augmentation import is_rotation_invariant
from veduta.model.cascade import fit_cascade
from veduta.model.cross_validation import (
    FoldAssignment,
    HeldOutPredictions,
    estimate_accuracy,
    select_encoder_photos,
    split_into_folds,
)
from veduta.model.presets import Preset, get_first_stage_preset, resolve_preset
from veduta.model.scene import SceneModel
from veduta.model.stage import FittedStage, TrainingVectors, fit_classifier
from veduta.runtime.arrays import Array, IndexArray, UInt8Array
from veduta.runtime.errors import DataError
from veduta.runtime.parallel import ExecutionContext, limit_training_threads

# Rotated copies are kept unless they lower the held-out accuracy by more than this.
_MAX_ROTATION_LOSS = 0.02
_MAX_LISTED_CLASSES = 10
_DEFAULT_CONTEXT = ExecutionContext()


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The readable photos, with `labels` as indices into `classes`. All stages share one."""

    source: PhotoSource
    context: ExecutionContext
    scan: DatasetScan
    classes: Sequence[Any]
    labels: IndexArray
    folds: FoldAssignment
    preprocessing: Preprocessing


class TrainingResult(NamedTuple):
    model: SceneModel
    held_out: HeldOutPredictions


def build_training_set(
    source: PhotoSource,
    labels: EncodedLabels,
    groups: Array | None,
    context: ExecutionContext,
    *,
    preprocessing: Preprocessing,
    rng: np.random.Generator,
    is_pseudo_labelled: Array | None = None,
) -> TrainingSet:
    """Scan `source`, drop unreadable photos with a warning, and assign folds. If most classes lack
    colour photos, the set's preprocessing converts every photo to grey. It also gets the photos'
    white level.
    """
    scan = scan_photos(source, context)
    readable = scan.readable_indices
    indices = labels.indices[readable]
    _validate_class_coverage(labels.classes, indices)
    if is_pseudo_labelled is None:
        is_pseudo_labelled = np.zeros(len(source), bool)
    groups = None if groups is None else groups[readable]
    folds = split_into_folds(scan, indices, groups, is_pseudo_labelled[readable], rng)
    preprocessing = replace(
        preprocessing,
        grey=preprocessing.grey or scan.is_greyscale(indices),
        white_level=preprocessing.white_level or scan.white_level,
    )
    return TrainingSet(
        source.select_photos(readable), context, scan, labels.classes, indices, folds, preprocessing
    )


def fit_stage(
    training_set: TrainingSet,
    preset: Preset,
    backbone: Backbone | None,
    *,
    rng: np.random.Generator,
    seed: int,
    background_class: int | None = None,
) -> FittedStage:
    """Fit the encoders of `preset` to a sample, encode every photo, and fit the classifier.

    `rng` draws the sample and fits the encoders. `seed` drives augmentation and the head's solver.
    No encoder is fitted on the photos of `background_class`.
    """
    source, context = training_set.source, training_set.context
    labels, folds = training_set.labels, training_set.folds
    preset = preset.without_colour() if training_set.preprocessing.grey else preset
    loader = PhotoLoader.from_backbone(training_set.preprocessing, backbone)
    mask = select_encoder_photos(labels, folds.fold_indices, preset.mined_share)
    sample = load_sample(source, loader, context, rng, labels, mask & (labels != background_class))
    extractor = fit_extractor(
        [part.settings for part in preset.parts],
        sample.select_rows(sample.encoder_fit_mask),
        rng.spawn(len(preset.parts)),
        backbone=backbone,
    )
    is_encoder_photo = np.isin(range(len(source)), sample.photo_indices[sample.encoder_fit_mask])

    is_pseudo_labelled = folds.fold_indices[sample.photo_indices] < 0
    ranks = np.where(is_pseudo_labelled, np.inf, rng.permutation(len(sample)))
    degradation_sample = sample.select_rows(ranks < preset.n_augmented)
    rotation_sample = sample.select_rows(ranks < preset.n_rotated)
    if len(rotation_sample) and not is_rotation_invariant(rotation_sample):
        rotation_sample = rotation_sample.take_first(0)
    vectors = TrainingVectors(extractor, preset, sample)
    del sample  # its pyramids take up to a gigabyte
    vectors.add_remaining_photos(source, context)
    _validate_class_coverage(training_set.classes, labels[vectors.photo_indices])
    vectors.add_degraded_copies(degradation_sample, seed, preset.augmented_weight)
    del degradation_sample

    upright = fit_classifier(vectors, labels, folds, is_encoder_photo, seed)
    if not len(rotation_sample):
        return upright
    vectors.add_rotated_copies(rotation_sample)
    rotated = fit_classifier(vectors, labels, folds, is_encoder_photo, seed)
    # Classes may differ by orientation in a way that `is_rotation_invariant` does not detect.
    min_accuracy = upright.compute_accuracy(labels) - _MAX_ROTATION_LOSS
    return rotated if rotated.compute_accuracy(labels) >= min_accuracy else upright


def build_scene_model(
    classes: Sequence[Any],
    stages: Sequence[_native.Stage],
    record: dict[str, Any],
    digests: UInt8Array | None = None,
    user_labels: IndexArray | None = None,
) -> SceneModel:
    """Build a model whose `training` is `record`. `digests` identify the training photos, and
    `user_labels` are their class indices, with −1, the default, for a pseudo-label.
    """
    if digests is None:
        digests = np.empty((0, DIGEST_LENGTH), np.uint8)
    labels = np.array([-1] * len(digests) if user_labels is None else user_labels, np.int32)
    record = record | {"version": _native.__version__}
    native = _native.SceneModel.from_stages(classes, stages, record, digests, labels)
    return SceneModel(native.document, native)


def train_scene_model(
    source: PhotoSource,
    labels: Iterable[Any],
    context: ExecutionContext = _DEFAULT_CONTEXT,
    *,
    groups: Iterable[Any] | None = None,
    is_pseudo_labelled: Iterable[bool] | None = None,
    preset: str | Preset = "default",
    backbone: BackboneName | None = None,
    use_cascade: bool = True,
    ignore: Sequence[Box] = (),
    seed: int = 0,
) -> TrainingResult:
    """Train a model. Warnings name unreadable photos, shortcuts, and classes left untested."""
    encoded_labels = encode_labels(labels, len(source))
    group_keys = None if groups is None else convert_column("groups", groups, len(source))
    pseudo_label_mask = convert_flags("guessed", is_pseudo_labelled, len(source))
    preset = resolve_preset(preset, backbone is not None)
    ignore = (*preset.preprocessing.ignore, *validate_boxes(ignore))
    network = None if backbone is None else load_backbone(backbone)
    input_size = network.input_size if network else None
    rng = np.random.default_rng(seed)
    with limit_training_threads(context.n_jobs):
        training_set = build_training_set(
            source,
            encoded_labels,
            group_keys,
            context,
            preprocessing=replace(preset.preprocessing, ignore=ignore, network_input=input_size),
            rng=rng,
            is_pseudo_labelled=pseudo_label_mask,
        )
        classes, class_indices = training_set.classes, training_set.labels
        folds = training_set.folds
        for shortcut in training_set.scan.find_shortcuts(class_indices, classes, ignore):
            warnings.warn(shortcut.message, stacklevel=2)
        fitted = fit_stage(training_set, preset, network, rng=rng, seed=seed)
        stages = [fitted.stage]
        first_preset = get_first_stage_preset(preset)
        if use_cascade and network and network.requires_cascade and first_preset:
            first = fit_stage(training_set, first_preset, None, rng=rng, seed=seed)
            first_stage, fitted = fit_cascade(
                first, fitted, class_indices, folds.duplicate_group_ids
            )
            stages.insert(0, first_stage)

    # Folds that split a group serve calibration only, and give no estimate of accuracy.
    rows = slice(None if folds.is_independent else 0)
    held_out_indices, trained = fitted.held_out_indices[rows], fitted.trained_indices
    held_out = HeldOutPredictions(
        list(training_set.source.select_photos(held_out_indices)),
        class_indices[held_out_indices],
        fitted.probabilities[rows],
        fitted.is_unsure[rows],
        list(training_set.source),
    )
    user_labels = np.where(folds.fold_indices < 0, -1, class_indices)
    pseudo_labels = class_indices[trained][user_labels[trained] < 0]
    record = {
        "preset": preset.name,
        "seed": seed,
        "photos": len(trained),
        "class_photos": np.bincount(class_indices[trained]).tolist(),
        "class_guesses": np.bincount(pseudo_labels, minlength=len(classes)).tolist(),
        "unreadable": len(source) - len(trained),
        "grouped": groups is not None,
        **estimate_accuracy(held_out, folds.select_photos(held_out_indices)),
        "unsure_share": fitted.unsure_rate,
        "handed_share": fitted.deferral_rate,
        "backbone": network and network.record,
    }
    _warn_about_untested_classes(classes, record)
    model = build_scene_model(classes, stages, record, training_set.scan.digests, user_labels)
    return TrainingResult(model, held_out)


def _validate_class_coverage(classes: Sequence[Any], labels: IndexArray) -> None:
    if len(missing := np.setdiff1d(np.arange(len(classes)), labels)):
        raise DataError(
            f"no photo of class {classes[missing.item(0)]!r} could be read: fix or remove it"
        )


def _warn_about_untested_classes(classes: Sequence[Any], record: dict[str, Any]) -> None:
    accuracies = zip(classes, record["class_held_out_accuracy"], strict=True)
    names = [repr(name) for name, accuracy in accuracies if accuracy is None]
    if names and record["held_out_accuracy"] is not None:
        unlisted_count = len(names) - _MAX_LISTED_CLASSES
        suffix = f" and {unlisted_count:,} more" if unlisted_count > 0 else ""
        warnings.warn(
            f"the held-out accuracy leaves out {', '.join(names[:_MAX_LISTED_CLASSES])}{suffix}: "
            "to be tested, a class needs user labels from at least two scenes or groups",
            stacklevel=3,
        )
