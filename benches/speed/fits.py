"""Training commands and transformers that have no baseline."""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import veduta

from benches.common.datasets import STANFORD_CLASSES, load_split, locate_data
from benches.common.timing import Comparison
from benches.speed.commands import THREAD_COUNT, build_comparison, build_veduta_command


def generate_transformer_jobs() -> Iterator[Comparison]:
    train_photos, train_labels = load_split("intel", "train")
    test_photos = load_split("intel", "spare").photos[::150]
    for estimator_class in veduta.PatchMiner, veduta.ConceptTree, veduta.SketchTokens:
        name, estimator = estimator_class.__name__, estimator_class(n_jobs=THREAD_COUNT)
        fit = partial(estimator.fit, train_photos, train_labels)
        if estimator_class is veduta.SketchTokens:
            fit()  # Not timed: it only loads the bundled forest.
        else:
            yield build_comparison(f"`{name}.fit`, {len(train_photos)} photos of 150×150", fit)
        yield build_comparison(
            f"`{name}.transform`, {len(test_photos)}", partial(estimator.transform, test_photos)
        )


def generate_command_jobs(work_directory: Path) -> Iterator[Comparison]:
    photo_directory, mask_directory = work_directory / "images", work_directory / "regions"
    for directory in photo_directory, mask_directory:
        directory.mkdir()
        for path in veduta.find_photos(locate_data(f"stanford-background/{directory.name}"))[:100]:
            shutil.copy(path, directory)
    options = "--masks", mask_directory, "--classes", ",".join(STANFORD_CLASSES)
    yield build_comparison(
        "`train --masks`, 100 photos of 320×240",
        build_veduta_command("train", photo_directory, *options, "-o", work_directory / "model"),
        is_headline=True,
    )
    options = "--preset=quick", "-o", work_directory / "forest"
    yield build_comparison(
        "`train-contours --preset quick`, on BSDS500",
        build_veduta_command("train-contours", locate_data("bsds500"), *options),
        is_headline=True,
    )


def generate_comparisons() -> Iterator[Comparison]:
    yield from generate_transformer_jobs()
    with tempfile.TemporaryDirectory() as work_directory:
        yield from generate_command_jobs(Path(work_directory))
