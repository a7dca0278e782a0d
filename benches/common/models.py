"""Training and running veduta's scene models."""

import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import veduta
from veduta.features.extractor import FeatureExtractor
from veduta.images.loading import collect_results
from veduta.images.sources import PhotoSource
from veduta.model.training import train_scene_model
from veduta.runtime.parallel import ExecutionContext

from benches.common.datasets import Dataset, load_split


class PredictionArrays(NamedTuple):
    """One row per photo. `is_deferred` marks those that the backbone network classified."""

    labels: np.ndarray
    is_confident: np.ndarray
    is_deferred: np.ndarray


def train_model(dataset: Dataset, n_jobs: int | None = None, **options: Any) -> veduta.SceneModel:
    """Train on `dataset`, with the keyword `options` of `train_scene_model`."""
    source = PhotoSource.from_collection(dataset.photos)
    return train_scene_model(source, dataset.labels, ExecutionContext(n_jobs), **options).model


@cache
def train_cached_model(
    dataset_name: str, preset: str, backbone: str | None = None
) -> veduta.SceneModel:
    """Train on a dataset's training split, once per process."""
    with warnings.catch_warnings(action="ignore"):  # scene15's shortcuts are known
        return train_model(load_split(dataset_name, "train"), preset=preset, backbone=backbone)


def classify_photos(
    model: veduta.SceneModel, photos: Iterable[Any], n_jobs: int | None = None
) -> PredictionArrays:
    predictions = list(model.classify(photos, n_jobs=n_jobs))
    return PredictionArrays(
        np.array([prediction.label for prediction in predictions]),
        np.array([not prediction.unsure for prediction in predictions]),
        np.array([prediction.answered_by == "network" for prediction in predictions]),
    )


def encode_photos(
    extractor: FeatureExtractor, photos: Iterable[Any], n_jobs: int | None
) -> np.ndarray:
    """Return the feature vectors: (photos, `extractor.length`)."""
    source, context = PhotoSource.from_stream(photos), ExecutionContext(n_jobs)
    vectors = extractor.loader.map_batches(extractor.encode_batch, source, context)
    return np.stack(collect_results(vectors))


def compute_balanced_accuracy(true_labels: np.ndarray, predicted_labels: np.ndarray) -> float:
    """Return the mean recall over the classes in `true_labels`."""
    is_correct = true_labels == predicted_labels
    recalls = [is_correct[true_labels == label].mean() for label in np.unique(true_labels)]
    return float(np.mean(recalls))
