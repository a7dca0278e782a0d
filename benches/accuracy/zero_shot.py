"""Zero-shot classification with distillation, against running SigLIP on every photo.

Each section writes the block of its name in docs/zero-shot.md.
"""

import csv
import subprocess
import tempfile
import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import veduta
from veduta.model.zero_shot import ZeroShotHead

from benches.common.baselines import INT8_SUFFIX, SIGLIP, TRANSFORMERS, embed_photos, fit_classifier
from benches.common.datasets import load_split, map_paths_to_labels, require_directory
from benches.common.doc_tables import format_percent, format_table, run_sections, write_block
from benches.common.feature_cache import cache_network_outputs
from benches.common.models import PredictionArrays, classify_photos
from benches.common.timing import VEDUTA_COMMAND, measure_median_seconds

THREAD_COUNT = 2
TIMED_PHOTO_COUNT = 24
QUANTISATION_SAMPLE_SIZE = 160
SIGLIP_INT8 = SIGLIP + INT8_SUFFIX
# Descriptions for the classes whose directory names are not natural language.
CLASS_DESCRIPTIONS = {
    "frontal": "house exterior",
    "Industry": "industrial area",
    "Parking": "parking lot",
    "Resident": "residential area",
    "RiverLake": "river or lake",
}


def describe_classes(dataset_name: str, template: str = "{}") -> dict[str, str]:
    classes = np.unique(load_split(dataset_name, "test").labels).tolist()
    return {name: template.format(CLASS_DESCRIPTIONS.get(name, name)) for name in classes}


def load_true_labels(
    dataset_name: str, split_names: Sequence[str] = ("train", "test")
) -> dict[Path, str]:
    """Return labels by resolved path, so that they can be joined with a command's output."""
    labels = map_paths_to_labels(dataset_name, split_names)
    return {path.resolve(): label for path, label in labels.items()}


def classify_with_siglip(paths: list[Path], descriptions: dict[str, str]) -> np.ndarray:
    with cache_network_outputs():
        embeddings = embed_photos(SIGLIP_INT8, paths, THREAD_COUNT)
        scores = embeddings @ ZeroShotHead(descriptions, "siglip").weights.T
    return np.array(list(descriptions))[scores.argmax(axis=1)]


def classify_with_distillation(paths: list[Path], descriptions: dict[str, str]) -> PredictionArrays:
    with cache_network_outputs(), warnings.catch_warnings(action="ignore"):
        return classify_photos(veduta.learn_from_words(paths, descriptions), paths)


def run_sort_command(dataset_name: str) -> tuple[dict[Path, dict[str, str]], float]:
    """Return the command's CSV rows by resolved path, and its time in seconds."""
    classes = ";".join(f"{name}={text}" for name, text in describe_classes(dataset_name).items())
    with tempfile.TemporaryDirectory() as work_directory:
        csv_path, start_time = Path(work_directory, "labels.csv"), time.perf_counter()
        options = "--classes", classes, "-o", csv_path, f"-j{THREAD_COUNT}"
        command = [*VEDUTA_COMMAND, "sort", require_directory(dataset_name), *options]
        subprocess.run(command, check=True)
        seconds = time.perf_counter() - start_time
        with csv_path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        return {Path(work_directory, row["path"]).resolve(): row for row in rows}, seconds


def estimate_siglip_seconds(paths: list[Path]) -> np.ndarray:
    """Return SigLIP's time on all `paths` in f32 and in int8, extrapolated from a sample."""
    sample = paths[:: len(paths) // TIMED_PHOTO_COUNT][:TIMED_PHOTO_COUNT]
    jobs = []
    for network_name in SIGLIP, SIGLIP_INT8:
        embed_photos(network_name, sample[:2], THREAD_COUNT)  # warm-up
        jobs.append(partial(embed_photos, network_name, sample, THREAD_COUNT))
    return np.array(measure_median_seconds(*jobs)) * len(paths) / len(sample)


def measure_sort_command() -> str:
    """Measure the whole command, with the network already in the cache."""
    rows = []
    for dataset_name in "houses", "intel":
        true_labels = load_true_labels(dataset_name, ("train", "test", "spare"))
        compared = true_labels if dataset_name == "houses" else load_true_labels(dataset_name)
        siglip_labels = classify_with_siglip(list(compared), describe_classes(dataset_name))
        predictions, seconds = run_sort_command(dataset_name)
        baseline_durations = estimate_siglip_seconds(list(true_labels))
        is_correct = {
            path: predictions[path]["label"] == label for path, label in true_labels.items()
        }
        accuracy = format_percent([is_correct[path] for path in compared])
        siglip_accuracy = format_percent(siglip_labels == list(compared.values()))
        rows.append(
            [
                dataset_name,
                f"{len(true_labels):,}",
                format_percent(list(is_correct.values())),
                f"{accuracy} / {siglip_accuracy}",
                format_percent([row["answered_by"] == "network" for row in predictions.values()]),
                f"{seconds:.0f}",
                *(
                    f"{duration:,.0f} ({duration / seconds:.1f}×)"
                    for duration in baseline_durations
                ),
            ]
        )
        print(rows[-1], flush=True)
    header = "Dataset", "Photos", "Accuracy, %", "Beside SigLIP alone", "Deferred, %", "Seconds"
    return format_table([*header, "SigLIP in f32", "SigLIP in int8"], rows)


def measure_hard_datasets() -> str:
    rows = []
    for dataset_name, template in (
        ("miniplaces", "{}"),
        ("rsscn7", "{}"),
        ("rsscn7", "a satellite photo of {}"),
    ):
        true_labels = load_true_labels(dataset_name)
        paths, expected = list(true_labels), list(true_labels.values())
        descriptions = describe_classes(dataset_name, template)
        predicted, is_confident, is_deferred = classify_with_distillation(paths, descriptions)
        is_correct = predicted == expected
        is_siglip_correct = classify_with_siglip(paths, descriptions) == expected
        masks = is_correct, is_siglip_correct, is_deferred, is_confident, is_correct[is_confident]
        suffix = "" if template == "{}" else f', as "{template.format("…")}"'
        rows.append([dataset_name + suffix, f"{len(paths):,}", *map(format_percent, masks)])
    header = "Dataset", "Photos", "Accuracy, %", "SigLIP alone", "Deferred, %"
    return format_table([*header, "Not `unsure`, %", "Accuracy on those, %"], rows)


def measure_outlier_detection() -> str:
    """Add photos from another dataset until they are 10% of the collection."""
    rooms = [path for path, label in load_true_labels("houses").items() if label != "frontal"]
    scenes, places = (list(load_true_labels(name, ["test"])) for name in ("scene8", "miniplaces"))
    rows = []
    for dataset_name, pool_title, pool in (
        ("houses", "scene8", scenes),
        ("houses", "miniplaces, which has some such rooms", places),
        ("intel", "rooms of houses", rooms),
    ):
        inliers = list(load_true_labels(dataset_name))
        outlier_indices = np.random.default_rng(0).permutation(len(pool))[: len(inliers) // 9]
        paths = inliers + [pool[index] for index in outlier_indices]
        is_unsure = ~classify_with_distillation(paths, describe_classes(dataset_name)).is_confident
        masks = is_unsure[len(inliers) :], is_unsure[: len(inliers)]
        rows.append([dataset_name, pool_title, *map(format_percent, masks)])
    header = "Dataset", "A tenth comes from", "Those are unsure, %", "The rest, %"
    return format_table(header, rows)


def measure_quantisation_loss() -> str:
    """Give f32 and int8 features to one logistic regression per dataset, fitted on int8."""
    rows = []
    for network_name in TRANSFORMERS:
        int8_name, expected = network_name + INT8_SUFFIX, []
        predictions = {network_name: [], int8_name: []}
        for dataset_name in "scene8", "houses", "intel", "rsscn7", "miniplaces":
            test_set = load_split(dataset_name, "test").shuffle_rows()
            paths = test_set.photos[:QUANTISATION_SAMPLE_SIZE]
            with cache_network_outputs():
                classifier = fit_classifier(int8_name, dataset_name)
                for name, predicted in predictions.items():
                    predicted.extend(classifier.predict(embed_photos(name, paths, THREAD_COUNT)))
            expected.extend(test_set.labels[:QUANTISATION_SAMPLE_SIZE])
        float_labels, int8_labels = np.array(list(predictions.values()))
        masks = float_labels == expected, int8_labels == expected, float_labels == int8_labels
        rows.append([network_name, f"{len(expected):,}", *map(format_percent, masks)])
    header = "Network", "Photos", "Accuracy in f32, %", "In int8, %", "Agreement, %"
    return format_table(header, rows)


SECTIONS = {
    "commands": measure_sort_command,
    "harder": measure_hard_datasets,
    "strangers": measure_outlier_detection,
    "rounding": measure_quantisation_loss,
}

if __name__ == "__main__":
    for name, text in run_sections(__doc__, SECTIONS):
        write_block("zero-shot.md", name, text)
