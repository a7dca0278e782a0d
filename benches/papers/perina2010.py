"""The experiments of Perina, Cristani and Murino 2010.

Without DIRECTORY, they run on scene8 and on its four natural classes, and update docs/papers.md.
DIRECTORY has one subdirectory per class and is split in half at random, unless it has train/ and
test/.
"""

import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import click
import numpy as np
import veduta
from veduta import PRESETS, DataError, PhotoError
from veduta.features.extractor import FeatureExtractor
from veduta.images.loading import load_photo
from veduta.runtime.parallel import limit_training_threads

from benches import OUTPUT_DIRECTORY, ROOT_DIRECTORY
from benches.common.datasets import NATURAL_CLASSES, Dataset, locate_data
from benches.common.doc_tables import format_table
from benches.common.models import compute_balanced_accuracy, train_model
from benches.papers import concept_figures
from benches.papers.figures import draw_confusion_matrix, draw_count_matrix
from benches.papers.protocols import split_dataset
from benches.papers.results import ResultWriter, format_runs
from benches.papers.topic_model import classify_by_topics
from benches.papers.vogel_schiele import REGION_NAMES, AnnotatedRegions

OCCLUSION_SCRIPT = locate_data("../tools/paste_objects.py")
QUADTREE = "Quadtree, S_max 3 (`perina2010`)"
GAUSSIAN_QUADTREE = "Quadtree of Gaussians"
SVM_VARIANT = "SVM variant (`perina2010-svm`)"
SOFT_CONCEPTS = "`concepts`"
GAUSSIAN_SOFT_CONCEPTS = "`concepts` with Gaussians"
# The paper's Table 2: accuracy on Corel, and on Washington.
PUBLISHED_ACCURACIES = {
    QUADTREE: (54.9, 57.6),
    "Quadtree, S_max 2": (41.2, 49.2),
    GAUSSIAN_QUADTREE: (47.5, 48.0),
    SVM_VARIANT: (80.1, 61.3),
    "Vogel and Schiele": (71.7, 55.1),
    "Topic model": (52.5, 53.5),
}


def override_encoders(preset_name: str, **overrides: object) -> veduta.Preset:
    """Return a preset with `overrides` applied to the settings of all its encoders."""
    preset = PRESETS[preset_name]
    parts = (replace(part, settings=replace(part.settings, **overrides)) for part in preset.parts)
    return replace(preset, parts=tuple(parts))


def decode_photo(path: Path) -> np.ndarray:
    return load_photo(path, veduta.Preprocessing().decode_options).pixels


_decode_cached_photo = cache(decode_photo)


def decode_dataset(dataset: Dataset) -> Dataset:
    """Replace paths with pixel arrays. Each file is decoded once for all runs."""
    return Dataset(list(map(_decode_cached_photo, dataset.photos)), dataset.labels)


def measure_coarse_fraction(extractor: FeatureExtractor, photos: list) -> float:
    """Return the fraction of the photos' area that is labelled before the tree's third level."""
    photo_sectors = extractor.label_sectors(extractor.loader.load_batch(photos))
    return float(np.mean([sectors.levels < 2 for sectors in photo_sectors]))


def occlude_photos(paths: list[Path], seed: int) -> list[np.ndarray]:
    """Return the photos with objects pasted over a quarter of each."""
    with (
        tempfile.TemporaryDirectory() as input_directory,
        tempfile.TemporaryDirectory() as output_directory,
    ):
        # The script selects files by the suffix .jpg, and detects their format from the content.
        for index, path in enumerate(paths):
            Path(input_directory, f"{index:07}.jpg").symlink_to(path.resolve())
        command = [sys.executable, OCCLUSION_SCRIPT, input_directory, output_directory, str(seed)]
        subprocess.run(command, check=True)
        return list(map(decode_photo, sorted(Path(output_directory).iterdir())))


class Experiments:
    """`splitters` maps each dataset's name to a function from a seed to training and test sets."""

    def __init__(
        self,
        splitters: dict[str, Callable[[int], tuple[Dataset, Dataset]]],
        annotations: AnnotatedRegions,
        seed_count: int,
        n_jobs: int | None,
        writer: ResultWriter,
    ) -> None:
        self.splitters, self.annotations, self.seeds = splitters, annotations, range(seed_count)
        self.n_jobs, self.writer = n_jobs, writer
        svm_preset = PRESETS["perina2010-svm"]
        self.presets = {
            QUADTREE: PRESETS["perina2010"],
            "Quadtree, S_max 2": override_encoders("perina2010", max_level=2),
            GAUSSIAN_QUADTREE: override_encoders("perina2010", use_masks=False),
            SVM_VARIANT: svm_preset,
            "Vogel and Schiele": replace(svm_preset, parts=(veduta.Part(annotations),)),
            "SVM variant, colour alone": override_encoders("perina2010-svm", texture_levels=()),
            "SVM variant, under ridge regression": replace(svm_preset, classifier="ridge"),
            "Quadtree, floor 0.05": override_encoders("perina2010", min_deviation=0.05),
            "Gaussians, floor 0.05": override_encoders(
                "perina2010", min_deviation=0.05, use_masks=False
            ),
            SOFT_CONCEPTS: PRESETS["concepts"],
            GAUSSIAN_SOFT_CONCEPTS: override_encoders("concepts", use_masks=False),
        }
        self._models: dict[tuple[str, str, int], veduta.SceneModel] = {}

    def compare_methods(self) -> None:
        """Reproduce the paper's Table 2 and its figures."""
        rows = []
        for method in dict.fromkeys([*PUBLISHED_ACCURACIES, *self.presets]):
            cells = [
                format_runs([self._measure_accuracy(method, name, seed) for seed in self.seeds])
                for name in self.splitters
            ]
            rows.append((method, *cells, *PUBLISHED_ACCURACIES.get(method, ("", ""))))
            click.echo(rows[-1], err=True)
        header = ["Accuracy, %", *self.splitters, "Paper: Corel", "Paper: Washington"]
        lines = [format_table(header, rows), "", f"Runs: {len(self.seeds)}."]
        lines += map(self._describe_trees, self.splitters)
        self.writer.write_text("perina-table", "\n".join(lines))
        for dataset_name in self.splitters:
            self._save_figures(dataset_name)

    def measure_occlusion(self) -> None:
        """Compare accuracy on the first dataset's clean and occluded test photos."""
        if not OCCLUSION_SCRIPT.exists():
            raise DataError(f"{OCCLUSION_SCRIPT} is missing: leave out occlusion with --only")
        (name, splitter), rows = next(iter(self.splitters.items())), []
        occluded_photos = [occlude_photos(splitter(seed)[1].photos, seed) for seed in self.seeds]
        for method in SOFT_CONCEPTS, GAUSSIAN_SOFT_CONCEPTS, QUADTREE, GAUSSIAN_QUADTREE:
            measure_accuracy = partial(self._measure_accuracy, method, name)
            clean = np.array([measure_accuracy(seed) for seed in self.seeds])
            occluded = np.array(
                list(map(measure_accuracy, self.seeds, occluded_photos, strict=True))
            )
            rows.append((method, *map(format_runs, (clean, occluded, clean - occluded))))
        table = format_table([f"{name}, accuracy, %", "Clean", "Occluded", "Points lost"], rows)
        self.writer.write_text("perina-occlusion", f"{table}\n\nRuns: {len(self.seeds)}.")

    def measure_concept_purity(self) -> None:
        """Cross-tabulate the Stanford photos' discovered concepts with their annotated regions."""
        tree = veduta.ConceptTree(n_jobs=self.n_jobs).fit(self.annotations.paths)
        concepts, concept_names = tree.predict(self.annotations.paths), tree.model_.names
        regions = self.annotations.label_sectors(concepts.shape[1])
        counts = np.zeros((len(concept_names), len(REGION_NAMES)))
        np.add.at(counts, (concepts[regions >= 0], regions[regions >= 0]), 1)
        figure = draw_count_matrix(counts, concept_names, REGION_NAMES)
        self.writer.save_figure("stanford-regions", figure)
        rows = []
        for concept, region_counts in enumerate(counts):
            if sector_count := region_counts.sum():
                top_regions = ", ".join(
                    f"{REGION_NAMES[region]} {region_counts[region] / sector_count:.0%}"
                    for region in np.argsort(-region_counts)[:3]
                )
                level = tree.levels_[concept]
                rows.append((concept + 1, level, f"{sector_count:.0f}", top_regions))
        purity = counts.max(axis=1).sum() / counts.sum()
        majority_rate = counts.sum(axis=0).max() / counts.sum()
        self.writer.write_text(
            "perina-annotations",
            f"{format_table(['Concept', 'Level', 'Sectors', 'Commonest regions'], rows)}\n\n"
            f"Naming each concept after its commonest region gets {purity:.0%} of "
            f"the sectors right; one name for all gets {majority_rate:.0%}.",
        )

    def measure_memory(self) -> None:
        command = [sys.executable, "-m", "benches.papers.memory"]
        report = subprocess.check_output(command, cwd=ROOT_DIRECTORY, text=True)
        self.writer.write_text("perina-memory", report.strip())

    def _load_splits(self, dataset_name: str, seed: int) -> tuple[Dataset, Dataset]:
        train_set, test_set = self.splitters[dataset_name](seed)
        return decode_dataset(train_set), decode_dataset(test_set)

    def _train_cached_model(self, method: str, dataset_name: str, seed: int) -> veduta.SceneModel:
        if (key := (method, dataset_name, seed)) not in self._models:
            (train_set, _), preset = self._load_splits(dataset_name, seed), self.presets[method]
            self._models[key] = train_model(train_set, self.n_jobs, preset=preset, seed=seed)
        return self._models[key]

    def _measure_accuracy(
        self, method: str, dataset_name: str, seed: int, test_photos: list[np.ndarray] | None = None
    ) -> float:
        train_set, test_set = self._load_splits(dataset_name, seed)
        test_photos = test_photos or test_set.photos
        if method in self.presets:
            model = self._train_cached_model(method, dataset_name, seed)
            predicted = model.predict(test_photos, n_jobs=self.n_jobs)
        else:
            with limit_training_threads(self.n_jobs):
                predicted = classify_by_topics(train_set, test_photos, seed)
        return compute_balanced_accuracy(test_set.labels, predicted)

    def _describe_trees(self, dataset_name: str) -> str:
        concept_counts, coarse_fractions = [], []
        for seed in self.seeds:
            extractor = self._train_cached_model(QUADTREE, dataset_name, seed).extractor
            _, test_set = self._load_splits(dataset_name, seed)
            concept_counts.append(len(extractor.concept_names))
            coarse_fractions.append(measure_coarse_fraction(extractor, test_set.photos))
        return (
            f"{dataset_name}: the tree keeps {np.mean(concept_counts):.0f} concepts, and labels "
            f"{np.mean(coarse_fractions):.0%} of the test photos' area before its last level."
        )

    def _save_figures(self, dataset_name: str) -> None:
        train_set, test_set = self._load_splits(dataset_name, seed=0)
        extractor = self._train_cached_model(QUADTREE, dataset_name, seed=0).extractor
        train_batch = extractor.loader.load_batch(train_set.photos)
        test_step = math.ceil(len(test_set.photos) / 8)
        test_batch = extractor.loader.load_batch(test_set.photos[::test_step])
        figures = {
            "sectors": concept_figures.draw_nearest_sectors(extractor, train_batch),
            "labels": concept_figures.draw_label_maps(extractor, test_batch),
            "categories": concept_figures.draw_category_vectors(
                extractor.encode_batch(train_batch), train_set.labels, extractor.concept_names
            ),
        }
        for method in QUADTREE, SVM_VARIANT, SOFT_CONCEPTS:
            model = self._train_cached_model(method, dataset_name, seed=0)
            predicted = model.predict(test_set.photos, n_jobs=self.n_jobs)
            figure = draw_confusion_matrix(test_set.labels, predicted, model.classes)
            figures[f"confusion-{model.training['preset']}"] = figure
        for name, figure in figures.items():
            self.writer.save_figure(f"{dataset_name.lower().replace(' ', '-')}-{name}", figure)


EXPERIMENTS = {
    "table": Experiments.compare_methods,
    "occlusion": Experiments.measure_occlusion,
    "meanings": Experiments.measure_concept_purity,
    "memory": Experiments.measure_memory,
}
DIRECTORY_TYPE = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("directory", type=DIRECTORY_TYPE, required=False)
@click.option(
    "--stanford",
    "stanford_directory",
    type=DIRECTORY_TYPE,
    default=locate_data("stanford-background"),
)
@click.option("--only", "experiment_names", type=click.Choice(list(EXPERIMENTS)), multiple=True)
@click.option(
    "--seeds", "seed_count", type=click.IntRange(1), default=5, help="Runs of each experiment."
)
@click.option("--jobs", "n_jobs", type=int)
@click.option(
    "--out",
    "output_directory",
    type=click.Path(path_type=Path),
    default=OUTPUT_DIRECTORY / "perina2010",
)
def main(
    directory: Path | None,
    stanford_directory: Path,
    experiment_names: tuple[str, ...],
    seed_count: int,
    n_jobs: int | None,
    output_directory: Path,
) -> None:
    split_all_classes = cache(partial(split_dataset, directory or locate_data("scene8"), "halves"))

    def split_natural_classes(seed: int) -> tuple[Dataset, Dataset]:
        train_set, test_set = split_all_classes(seed)
        return train_set.select_classes(NATURAL_CLASSES), test_set.select_classes(NATURAL_CLASSES)

    if directory:
        splitters = {directory.resolve().name: split_all_classes}
    else:
        splitters = {"Natural four": split_natural_classes, "scene8": split_all_classes}
    annotations = AnnotatedRegions(stanford_directory)
    writer = ResultWriter(output_directory, update_docs=directory is None)
    experiments = Experiments(splitters, annotations, seed_count, n_jobs, writer)
    try:
        for name in experiment_names or EXPERIMENTS:
            EXPERIMENTS[name](experiments)
    except (DataError, PhotoError) as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
