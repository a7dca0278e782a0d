"""Distillation of a zero-shot teacher into a fast student, which becomes a cascade's first stage.

The teacher pseudo-labels a random sample. The student is trained and calibrated on those labels, so
its metrics measure agreement and not accuracy. Photos that fit no class, or whose class has too few
photos, form an extra background class, which the student always defers.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import sqrt
from pathlib import Path
from typing import Any

import numpy as np

from veduta import _native
from veduta.backbones.cache import load_backbone
from veduta.backbones.registry import BackboneName, PretrainedSpec, resolve_weight_source
from veduta.data.class_names import EncodedLabels
from veduta.features.preprocessing import OCTAVE_PREPROCESSING
from veduta.files.serialisation import write_document
from veduta.images.boxes import Box, validate_boxes
from veduta.images.sources import Photo, PhotoSource
from veduta.model.cascade import compute_deferral_threshold
from veduta.model.presets import BACKBONE_STUDENT_PRESET, STUDENT_BACKBONE, STUDENT_PRESET
from veduta.model.scene import Prediction, SceneModel, load, map_predictions
from veduta.model.stage import FittedStage
from veduta.model.training import build_scene_model, build_training_set, fit_stage
from veduta.model.zero_shot import ZeroShotHead
from veduta.runtime.arrays import Array, IndexArray
from veduta.runtime.errors import DataError
from veduta.runtime.parallel import (
    BatchExecutor,
    ExecutionContext,
    limit_threads,
    limit_training_threads,
    map_ordered,
)
from veduta.tables.predictions import REASON_NO_CLASS

# The sample has this factor times √(photos × classes) photos, within the bounds below.
_SAMPLE_SIZE_FACTOR = 2.4
_MIN_SAMPLE_SIZE = 200
_MAX_SAMPLE_SIZE = 4000
# Distillation saves time only if the collection is this many times as large as the sample.
_MIN_COLLECTION_RATIO = 2
_MIN_PHOTOS_PER_CLASS = 5
# The fraction of photos that the student may lose, by the teacher's probabilities. Those overstate
# the loss where the teacher is uncertain, so a fraction of its mean uncertainty is added.
_BASE_TOLERANCE = 0.004
_UNCERTAINTY_FRACTION = 0.2
_MAX_TOLERANCE = 0.016
# A student that defers more photos saves no time.
_MAX_DEFERRAL_RATE = 0.85


def learn_from_words(
    photos: Iterable[Photo],
    classes: Iterable[str] | Mapping[str, str],
    *,
    backbone: BackboneName = "siglip",
    hand_over: bool = True,
    ignore: Sequence[Box] = (),
    n_jobs: int | None = None,
    seed: int = 0,
    channel_order: str = "rgb",
    map_batches: BatchExecutor = map_ordered,
) -> SceneModel:
    """Build a zero-shot model from the names of its classes, with no labelled photos.

    It needs the extra `backbone`, and downloads 830 MB once.

    Parameters
    ----------
    photos : iterable of photos
        The collection to sort. If it is large, the network pseudo-labels a few hundred photos to
        train a fast student (distillation), which then defers only uncertain photos to it.
    classes : iterable of str, or mapping from str to str
        The class names, or each name with a description, such as "a room with a bed".
    backbone : str or path
        "siglip", or a directory of its files, in which case nothing is downloaded.
    hand_over : bool
        Whether to build that cascade. If false, the network classifies every photo.
    ignore : sequence of (left, top, right, bottom)
        Regions to blank in every photo, in fractions of the upright photo.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    seed : int
        The same seed gives the same model on any number of threads.
    channel_order : {"rgb", "bgr"}
        The channel order of photos that are arrays.
    map_batches : callable
        The executor of the batches. By default they run on this machine's threads.

    Returns
    -------
    SceneModel
        It includes its network. Its `training` has `held_out_agreement`, which is not an accuracy.

    Examples
    --------
    >>> model = veduta.learn_from_words(photos, ["kitchen", "bathroom"], backbone=siglip_directory)
    >>> model.classes
    ('kitchen', 'bathroom')
    """
    source = PhotoSource.from_collection(photos, channel_order)
    context = ExecutionContext(n_jobs, map_batches)
    preprocessing = replace(OCTAVE_PREPROCESSING, ignore=validate_boxes(ignore))
    rng = np.random.default_rng(seed)
    with limit_training_threads(n_jobs):
        head = ZeroShotHead(classes, backbone)
        names, record = list(head.descriptions), head.build_record(seed)
        preprocessing = replace(preprocessing, network_input=head.backbone.input_size)
        teacher = build_scene_model(names, [head.build_stage(preprocessing)], record)
        sample_size = compute_distillation_size(len(source), len(names))
        if not hand_over or len(source) < _MIN_COLLECTION_RATIO * sample_size:
            return teacher
        sample = source.select_photos(np.sort(rng.permutation(len(source))[:sample_size]))
        sample, probabilities, pseudo_labels = _compute_pseudo_labels(teacher, sample, context)
        class_sizes = np.bincount(pseudo_labels[pseudo_labels >= 0], minlength=len(names))
        student_classes = np.flatnonzero(class_sizes >= _MIN_PHOTOS_PER_CLASS)
        if (background_class := len(student_classes)) < 2:
            return teacher
        labels = np.searchsorted(student_classes, pseudo_labels)
        labels[~np.isin(pseudo_labels, student_classes)] = background_class
        encoded_labels = EncodedLabels(tuple(range(labels.max() + 1)), labels)
        training_set = build_training_set(
            sample, encoded_labels, None, context, preprocessing=preprocessing, rng=rng
        )
        if training_set.scan.errors:
            raise DataError("photos changed or were deleted while they were read: run it again")
        # A user who gave a directory of weights expects no download.
        preset, network = STUDENT_PRESET, None
        if isinstance(resolve_weight_source(backbone), PretrainedSpec):
            preset, network = BACKBONE_STUDENT_PRESET, load_backbone(STUDENT_BACKBONE)
        student = fit_stage(
            training_set, preset, network, rng=rng, seed=seed, background_class=background_class
        )

    if not len(student.held_out_indices):
        return teacher
    student_stage, metrics = _calibrate_student(student, labels, student_classes, probabilities)
    if metrics["handed_share"] > _MAX_DEFERRAL_RATE:
        return teacher
    if unseen_classes := np.flatnonzero(class_sizes == 0).tolist():
        warnings.warn(
            f"none of the {len(sample):,} sampled photos was of "
            f"{', '.join(repr(names[index]) for index in unseen_classes[:10])}: such predictions "
            "will be unsure, and such photos may be missed; without hand-over none is",
            stacklevel=2,
        )
    record |= metrics
    record |= {
        "photos": len(sample),
        "class_photos": class_sizes.tolist(),
        "untaught": unseen_classes,
    }
    stages = [student_stage, head.build_stage(training_set.preprocessing, unseen_classes)]
    return build_scene_model(names, stages, record, training_set.scan.digests)


def compute_distillation_size(photo_count: int, class_count: int) -> int:
    size = _SAMPLE_SIZE_FACTOR * sqrt(photo_count * class_count)
    return round(np.clip(size, max(_MIN_SAMPLE_SIZE, 20 * class_count), _MAX_SAMPLE_SIZE))


def _compute_pseudo_labels(
    teacher: SceneModel, source: PhotoSource, context: ExecutionContext
) -> tuple[PhotoSource, Array, IndexArray]:
    """Return the readable photos, their probabilities, and their classes or −1 for no class."""
    results = list(map_predictions(teacher, source, context, "Pseudo-labelling a sample"))
    # Unreadable photos get no warning here, since classifying the collection reports them.
    readable = {index: item for index, item in enumerate(results) if isinstance(item, Prediction)}
    if not readable:
        raise DataError(f"no photo could be read; the first was {results[0]}")
    probabilities = np.array([prediction.probabilities for prediction in readable.values()])
    is_background = [prediction.reason == REASON_NO_CLASS for prediction in readable.values()]
    labels = np.where(is_background, -1, probabilities.argmax(axis=1))
    return source.select_photos(readable), probabilities, labels


def _calibrate_student(
    student: FittedStage, labels: IndexArray, classes: IndexArray, teacher_probabilities: Array
) -> tuple[_native.Stage, dict[str, Any]]:
    """Return the student as a first stage over all the teacher's classes, and its held-out metrics.
    `classes` maps the student's classes, except its background, to the teacher's.
    """
    labels = labels[student.held_out_indices]
    targets = teacher_probabilities[student.held_out_indices]
    foreground, background = np.split(student.probabilities, [len(classes)], axis=1)
    predicted, top = classes[foreground.argmax(axis=1)], foreground.max(axis=1)
    # A photo is accepted only if both the other classes and the background are unlikely.
    confidences = np.minimum(top / foreground.sum(1).clip(1e-30), top / (top + background.sum(1)))
    observed_loss = targets.max(axis=1) - targets[range(len(labels)), predicted]
    observed_loss[labels == len(classes)] = 1
    # A disagreement costs less than a full error, by the ratio that held-out photos show.
    loss_ratio = np.clip(observed_loss.sum() / (1 - confidences).sum().clip(1e-9), 0.3, 1)
    regrets = np.where(student.is_ood, 0, (observed_loss + (1 - confidences) * loss_ratio) / 2)
    uncertainty = (1 - targets.max(axis=1)).mean()
    tolerance = min(_BASE_TOLERANCE + _UNCERTAINTY_FRACTION * uncertainty, _MAX_TOLERANCE)
    threshold = compute_deferral_threshold(confidences, regrets, np.ones(len(labels)), tolerance)
    threshold = np.clip(threshold, 0.6, 0.9999)
    is_deferred = student.is_ood | (confidences < threshold)
    stage = student.stage.expand_classes(classes.tolist(), targets.shape[1], threshold)
    return stage.with_cascade_threshold(threshold), {
        "held_out_photos": len(labels),
        "held_out_agreement": float(((predicted == targets.argmax(axis=1)) | is_deferred).mean()),
        "handed_share": float(is_deferred.mean()),
    }


def save_student_checkpoint(model: SceneModel, path: Path) -> None:
    """Write `model` without its teacher, which the class descriptions can rebuild. If it has no
    student, delete `path`.
    """
    if model.is_cascade:
        write_document(model.native.with_stages(model.native.stages[:1]).document, path)
    else:
        path.unlink(missing_ok=True)


def load_student_checkpoint(
    path: Path, descriptions: Mapping[str, str], backbone: BackboneName, n_jobs: int | None
) -> SceneModel:
    """Restore the model given to `save_student_checkpoint`, with the same `digest`."""
    student = load(path)
    saved_descriptions = dict(zip(student.classes, student.training["words"], strict=True))
    if saved_descriptions != descriptions:
        raise DataError(
            f"the run began with other classes ({', '.join(saved_descriptions)}) or descriptions: "
            "give the same, or start again with --overwrite"
        )
    with limit_threads(n_jobs):
        head = ZeroShotHead(saved_descriptions, backbone)
    if head.backbone.network.name != student.training["backbone"]["origin"]:
        raise DataError("the run began with another --backbone: give the same, or --overwrite")
    teacher_stage = head.build_stage(student.loader.preprocessing, student.training["untaught"])
    native = student.native.with_stages([*student.native.stages, teacher_stage])
    return SceneModel(native.document, native)
