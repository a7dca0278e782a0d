"""The reliability of predictions and accuracy estimates, on the test splits of six datasets.

Each section writes the block of its name in docs/trust.md.
"""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import veduta
from PIL import Image, ImageDraw, ImageFont, ImageOps
from veduta.data.scan import scan_photos
from veduta.images.boxes import Box
from veduta.images.sources import PhotoSource
from veduta.runtime.parallel import ExecutionContext

from benches.common.datasets import SMALL_DATASETS, Dataset, load_split
from benches.common.doc_tables import format_percent, format_table, run_sections, write_block
from benches.common.models import (
    classify_photos,
    compute_balanced_accuracy,
    train_cached_model,
    train_model,
)

MAX_TEST_PHOTOS = 900

type DatasetTransform = Callable[[Dataset, np.random.Generator], Dataset]


class EstimateTrial(NamedTuple):
    """One model's held-out estimate and its results on the test set, as fractions."""

    estimate: float
    test_accuracy: float
    interval_width: float
    is_covered: bool
    confident_fraction: float
    confident_accuracy: float


@cache
def load_test_set(dataset_name: str) -> Dataset:
    """Return a class-balanced sample of up to `MAX_TEST_PHOTOS` test photos."""
    test_set = load_split(dataset_name, "test").shuffle_rows()
    return test_set.take_per_class(MAX_TEST_PHOTOS // len(np.unique(test_set.labels)))


def list_classes(dataset_name: str) -> list[str]:
    return np.unique(load_test_set(dataset_name).labels).tolist()


def sample_test_set(dataset_name: str, label: str, sample_size: int, seed: int) -> Dataset:
    """Return the union of class `label` and `sample_size` random test photos."""
    test_set = load_test_set(dataset_name)
    is_sampled = np.random.default_rng(seed).permutation(len(test_set.labels)) < sample_size
    return test_set.select_rows((test_set.labels == label) | is_sampled)


def tabulate_datasets(header: Sequence[str], measure: Callable[[str], Sequence[float]]) -> str:
    """Return a table of the fractions that `measure` returns for each dataset, and their mean."""
    results = {name: measure(name) for name in SMALL_DATASETS}
    results["**Mean**"] = np.mean(list(results.values()), axis=0)
    rows = [[name, *map(format_percent, fractions)] for name, fractions in results.items()]
    return format_table(["Dataset", *header], rows)


def evaluate_rare_class(dataset_name: str, label: str, seed: int) -> list[float]:
    """Train a binary model on 10 photos of class `label` and 300 of the other classes."""
    pool = load_split(dataset_name, "train").shuffle_rows(seed)
    in_class = pool.labels == label
    rows = np.r_[np.flatnonzero(in_class)[:10], np.flatnonzero(~in_class)[:300]]
    model = train_model(Dataset(pool.photos, in_class).select_rows(rows))
    test_set = sample_test_set(dataset_name, label, 300, seed)
    predictions, is_positive = classify_photos(model, test_set.photos), test_set.labels == label
    is_confident_negative = predictions.is_confident & ~predictions.labels
    return [
        compute_balanced_accuracy(is_positive, predictions.labels),
        predictions.labels[is_positive].mean(),
        is_confident_negative[is_positive].mean(),
    ]


def measure_rare_classes() -> str:
    def measure_dataset(dataset_name: str) -> Sequence[float]:
        classes = enumerate(list_classes(dataset_name))
        results = [evaluate_rare_class(dataset_name, label, seed) for seed, label in classes]
        return np.mean(results, axis=0)

    header = "Balanced accuracy", "Recall of the rare class", "Missed, and not `unsure`"
    return tabulate_datasets(header, measure_dataset)


def evaluate_unknown_class(dataset_name: str, label: str) -> list[float]:
    """Train without class `label`. Return its unsure rate, and the others' confident rate."""
    pool = load_split(dataset_name, "train").shuffle_rows()
    model = train_model(pool.select_rows(pool.labels != label))
    test_set = sample_test_set(dataset_name, label, 400, seed=0)
    is_confident = classify_photos(model, test_set.photos).is_confident
    is_unknown = test_set.labels == label
    return [1 - is_confident[is_unknown].mean(), is_confident[~is_unknown].mean()]


def measure_ood_detection() -> str:
    def measure_dataset(dataset_name: str) -> Sequence[float]:
        classes, (paths, labels) = list_classes(dataset_name), load_test_set(dataset_name)
        results = [evaluate_unknown_class(dataset_name, label) for label in classes]
        fractions = np.mean(results, axis=0).tolist()
        rotations = Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270
        rotated = [Image.open(path).transpose(rotations[row % 2]) for row, path in enumerate(paths)]
        for preset in "default", "fast":
            predictions = classify_photos(train_cached_model(dataset_name, preset), rotated)
            fractions.append(np.mean((predictions.labels == labels) | ~predictions.is_confident))
        return fractions

    header = (
        "Unknown: `unsure`",
        "Known: not `unsure`",
        "Rotated: correct or `unsure`",
        "The same, `fast`",
    )
    return tabulate_datasets(header, measure_dataset)


def append_mirror_images(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    mirrored = [ImageOps.mirror(Image.open(path)) for path in dataset.photos]
    return Dataset(dataset.photos + mirrored, np.tile(dataset.labels, 2))


def simulate_bursts(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    """Replace each photo with four frames, shifted by up to 5% and rotated by up to 1°."""

    def jitter_photo(path: Path) -> Image.Image:
        image = Image.open(path).rotate(rng.uniform(-1, 1), Image.Resampling.BICUBIC)
        corner = rng.uniform(0.01, 0.06, 2)
        return image.crop((np.r_[corner, corner + 0.93] * np.tile(image.size, 2)).round().tolist())

    frames = [jitter_photo(path) for path in dataset.photos for _ in range(4)]
    return Dataset(frames, dataset.labels.repeat(4))


def run_estimate_trial(
    dataset_name: str, photos_per_class: int, seed: int, transform: DatasetTransform | None
) -> EstimateTrial:
    pool = load_split(dataset_name, "train").shuffle_rows(seed)
    train_set, test_set = pool.take_per_class(photos_per_class), load_test_set(dataset_name)
    if transform:
        train_set = transform(train_set, np.random.default_rng(seed))
    model = train_model(train_set, seed=seed)
    predictions = classify_photos(model, test_set.photos)
    lower_bound, upper_bound = model.training["held_out_interval"]
    test_accuracy = compute_balanced_accuracy(test_set.labels, predictions.labels)
    return EstimateTrial(
        model.training["held_out_accuracy"],
        test_accuracy,
        upper_bound - lower_bound,
        lower_bound <= test_accuracy <= upper_bound,
        predictions.is_confident.mean(),
        (predictions.labels == test_set.labels)[predictions.is_confident].mean(),
    )


def measure_estimates() -> str:
    rows = []
    for title, photos_per_class, seed_count, transform in (
        ("10", 10, 5, None),
        ("20", 20, 3, None),
        ("100", 100, 1, None),
        ("10, and their mirror images", 10, 2, append_mirror_images),
        ("10 bursts", 10, 2, simulate_bursts),
    ):
        trials = [
            run_estimate_trial(dataset_name, photos_per_class, seed, transform)
            for dataset_name in SMALL_DATASETS
            for seed in range(seed_count)
        ]
        estimates, accuracies, widths, is_covered, confident_fractions, confident_accuracies = (
            np.transpose(trials)
        )
        dataset_means = confident_accuracies.reshape(-1, seed_count).mean(axis=1)
        rows.append(
            [
                title,
                *map(format_percent, (estimates, accuracies, widths)),
                f"{np.count_nonzero(is_covered)} of {len(trials)}",
                *map(format_percent, (confident_fractions, confident_accuracies)),
                format_percent(dataset_means.min()),
            ]
        )
    header = (
        "Photos per class",
        "Estimate",
        "Test accuracy",
        "Interval width",
        "Interval coverage",
        "Not `unsure`",
        "Accuracy on those",
        "In the worst dataset",
    )
    return format_table(header, rows)


def add_date_stamp(path: Path, rng: np.random.Generator) -> bytes:
    """Return a PNG with an orange date, 1/16 of the photo's height, at the bottom right."""
    image = Image.open(path).convert("RGB")
    date = f"20{rng.integers(10, 27)}/{rng.integers(1, 13):02}/{rng.integers(1, 29):02}"
    font = ImageFont.load_default(max(8, image.height // 16))
    position = 0.97 * image.width, 0.97 * image.height
    ImageDraw.Draw(image).text(position, date, "orange", font, "rs")
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def stamp_class(dataset: Dataset, stamped_label: str) -> Dataset:
    rng = np.random.default_rng(0)
    photos = [
        add_date_stamp(path, rng) if label == stamped_label else path
        for path, label in zip(*dataset, strict=True)
    ]
    return Dataset(photos, dataset.labels)


def find_watermark_boxes(dataset: Dataset, label: str) -> list[Box]:
    """Return the boxes that shortcut detection attributes to class `label` alone."""
    classes, class_indices = np.unique(dataset.labels, return_inverse=True)
    scan = scan_photos(PhotoSource.from_collection(dataset.photos), ExecutionContext())
    return [
        box
        for shortcut in scan.find_shortcuts(class_indices, classes.tolist())
        if shortcut.kind == "region" and shortcut.classes == (label,)
        for box in shortcut.boxes
    ]


def measure_watermarks() -> str:
    """Stamp the first class in training, and the second class in testing."""

    def measure_dataset(dataset_name: str) -> Sequence[float]:
        pool = load_split(dataset_name, "train").shuffle_rows()
        first_label, second_label = np.unique(pool.labels)[:2]
        train_set, test_set = stamp_class(pool, first_label), load_test_set(dataset_name)
        stamped_test_set = stamp_class(test_set, second_label)
        boxes = find_watermark_boxes(train_set, first_label)
        return [
            bool(boxes),
            measure_accuracy(train_cached_model(dataset_name, "default"), test_set),
            measure_accuracy(train_model(train_set), stamped_test_set),
            measure_accuracy(train_model(train_set, ignore=boxes), stamped_test_set),
        ]

    def measure_accuracy(model: veduta.SceneModel, test_set: Dataset) -> float:
        return compute_balanced_accuracy(test_set.labels, model.predict(test_set.photos))

    header = "Reported", "Clean photos", "Stamped", "With `--ignore`"
    return tabulate_datasets(header, measure_dataset)


SECTIONS = {
    "rare": measure_rare_classes,
    "unknown": measure_ood_detection,
    "estimates": measure_estimates,
    "stamps": measure_watermarks,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Every fit on scene15 would report its known shortcut.
    for name, text in run_sections(__doc__, SECTIONS):
        write_block("trust.md", name, text)
