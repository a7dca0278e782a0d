"""Prediction, explanation and training from Python, against frozen networks under ONNX Runtime.

The baselines' prediction times exclude their logistic regression. ONNX Runtime cannot be limited
to AVX2, so in that column only veduta is limited.
"""

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import veduta
from PIL import Image

from benches.common.baselines import MOBILENET_V3, MOBILENET_V4, embed_photos, fit_classifier
from benches.common.datasets import Dataset, build_tiled_photo, load_split, require_directory
from benches.common.models import compute_balanced_accuracy, train_cached_model, train_model
from benches.common.timing import Comparison
from benches.speed.peer_commands import fit_logistic_regression

BASELINES_BY_PRESET = {"fast": MOBILENET_V3, "default": MOBILENET_V4}
SIZES_BY_MEGAPIXELS = {3: (2048, 1536), 8: (3264, 2448), 12: (4000, 3000)}


def write_camera_jpegs(width: int, height: int, output_directory: Path) -> list[Path]:
    """Crop or tile drone photos without resampling, and save them with their camera's settings."""
    paths = []
    for source in veduta.find_photos(require_directory("drone"))[::5]:
        with Image.open(source) as image:
            pixels = np.asarray(image).take(range(height), 0, mode="wrap")[:, :width]
            paths.append(output_directory / f"{width}-{source.name}")
            Image.fromarray(pixels).save(
                paths[-1], qtables=image.quantization, exif=image.getexif(), subsampling="4:2:2"
            )
    return paths


@cache
def describe_accuracies(preset: str) -> str:
    (photos, labels), network_name = load_split("scene8", "test"), BASELINES_BY_PRESET[preset]
    predicted = train_cached_model("scene8", preset).predict(photos)
    features = embed_photos(network_name, photos, 2)
    baseline_predicted = fit_classifier(network_name, "scene8").predict(features)
    return (
        f"accuracy {compute_balanced_accuracy(labels, predicted):.1%} "
        f"against {compute_balanced_accuracy(labels, baseline_predicted):.1%} on scene8"
    )


def compare_prediction(
    description: str, preset: str, photos: list, thread_count: int = 1, is_headline: bool = False
) -> Comparison:
    baseline_photos = [
        Image.fromarray(photo) if isinstance(photo, np.ndarray) else photo for photo in photos
    ]
    return Comparison(
        f"`predict` with `{preset}`, {description}",
        partial(train_cached_model("scene8", preset).predict, photos, n_jobs=thread_count),
        BASELINES_BY_PRESET[preset],
        partial(embed_photos, BASELINES_BY_PRESET[preset], baseline_photos, thread_count),
        thread_count,
        describe_accuracies(preset),
        is_headline,
    )


def fit_baseline(network_name: str, dataset: Dataset) -> None:
    views = [embed_photos(network_name, dataset.photos, 2, mirror) for mirror in (False, True)]
    fit_logistic_regression(views, dataset.labels)


def generate_comparisons() -> Iterator[Comparison]:
    small_photos = load_split("scene8", "test").photos[::8][:96]
    medium_photos = load_split("houses", "test").photos[::8][:96]
    with tempfile.TemporaryDirectory() as work_directory:
        camera_photos = {
            megapixels: write_camera_jpegs(*size, Path(work_directory))
            for megapixels, size in SIZES_BY_MEGAPIXELS.items()
        }
        for preset in BASELINES_BY_PRESET:
            yield compare_prediction("96 JPEGs of 256×256", preset, small_photos, is_headline=True)
            yield compare_prediction("96 JPEGs of 256×256", preset, small_photos, thread_count=2)
            yield compare_prediction("one of those", preset, small_photos[:1])
            yield compare_prediction("96 JPEGs of about 770×510", preset, medium_photos)
            for megapixels, paths in camera_photos.items():
                description = f"4 camera JPEGs of {megapixels} megapixels"
                is_headline = (preset, megapixels) == ("default", 12)
                yield compare_prediction(description, preset, paths, is_headline=is_headline)
    for width, height, grey, photo_count in (
        (64, 64, False, 16),
        (1001, 333, True, 16),
        (6000, 4000, False, 1),
    ):
        description = f"{photo_count} × a {'grey' if grey else 'colour'} array of {width}×{height}"
        photos = [build_tiled_photo(width, height, grey)] * photo_count
        yield compare_prediction(description, "default", photos)

    model, train_set = train_cached_model("scene8", "default"), load_split("scene8", "train")
    yield Comparison(
        "`explain`, 96 JPEGs of 256×256, with their evidence maps",
        lambda: [model.explain(photo).evidence_map for photo in small_photos],
        f"{MOBILENET_V4}, which explains nothing",
        partial(embed_photos, MOBILENET_V4, small_photos, 1),
        quality="[Faithfulness](#is-the-evidence-faithful)",
        is_headline=True,
    )
    for preset, network_name in BASELINES_BY_PRESET.items():
        yield Comparison(
            f"`fit` with `{preset}`, 800 JPEGs of 256×256",
            partial(train_model, train_set, preset=preset, n_jobs=2),
            f"{network_name} and logistic regression",
            partial(fit_baseline, network_name, train_set),
            thread_count=2,
            quality=describe_accuracies(preset),
            is_headline=True,
        )
