"""The experiments of Yang et al. 2016.

Without DIRECTORY, they run on 15-scene and update docs/papers.md. For other datasets:

python -m benches.papers.yang2016 Images --protocol indoor67 --lists LIST_DIRECTORY
python -m benches.papers.yang2016 event_img --protocol sports --seeds 5
python -m benches.papers.yang2016 DATASET_DIRECTORY --only published
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import veduta
from veduta import DataError, Part, Preset
from veduta.encoders.patches.corpus import Corpus
from veduta.encoders.patches.detectors import ExemplarDetectorSettings
from veduta.encoders.patches.mining import ClassCandidates, PatchSettings
from veduta.features.extractor import FeatureExtractor
from veduta.features.feature_maps import FeatureMapSpec
from veduta.features.sampling import Sample
from veduta.files.serialisation import SerialisedFields
from veduta.model.evaluation import compute_average_precision
from veduta.runtime.parallel import limit_threads

from benches import OUTPUT_DIRECTORY
from benches.common.datasets import Dataset, locate_data
from benches.common.doc_tables import format_table
from benches.common.models import compute_balanced_accuracy, encode_photos, train_model
from benches.papers import patch_figures
from benches.papers.figures import draw_confusion_matrix
from benches.papers.protocols import SPLIT_SIZES, split_dataset
from benches.papers.results import ResultWriter, format_runs
from benches.papers.superpixels import score_superpixel_centres

PUBLISHED_PRESET = veduta.PRESETS["yang2016"]
PATCH_COUNTS_PER_CLASS = 10, 25, 50, 100
SEEDING_METHODS = {
    "Contours": "contour",
    "Superpixels": score_superpixel_centres,
    "Pixel gradients": "gradient",
    "HOG energy": "cells",
    "Random": "random",
}


@dataclass
class CachingMiner:
    """Encoder settings that retain their candidates, so one mining run serves every patch count."""

    settings: PatchSettings
    corpus: Corpus = field(init=False)
    candidates: list[ClassCandidates] = field(init=False)

    @property
    def cells(self) -> FeatureMapSpec:
        return self.settings.cells

    def fit_encoder(self, sample: Sample, rng: np.random.Generator) -> SerialisedFields:
        self.corpus, self.candidates = self.settings.mine_candidates(sample, rng)
        return self.build_encoder(self.settings.n_patches)

    def build_encoder(self, patches_per_class: int) -> SerialisedFields:
        rng = np.random.default_rng(0)
        return self.settings.build_encoder(self.corpus, self.candidates, patches_per_class, rng)


@dataclass(frozen=True)
class Experiments:
    """`splitter` maps a seed to the training and test sets."""

    splitter: Callable[[int], tuple[Dataset, Dataset]]
    settings: PatchSettings
    n_jobs: int | None
    writer: ResultWriter

    def sweep_patch_counts(self, seed_count: int) -> None:
        """Measure accuracy and mAP by patches per class, and draw the paper's figures."""
        runs = np.array([self._run_sweep(seed) for seed in range(seed_count)])
        rows = [
            (patch_count, format_runs(runs[:, index, 0]), format_runs(runs[:, index, 1]))
            for index, patch_count in enumerate(PATCH_COUNTS_PER_CLASS)
        ]
        table = format_table(["Patches per class", "Accuracy, %", "mAP, %"], rows)
        self.writer.write_text("yang-sweep", f"{table}\n\nRuns: {seed_count}.")

    def compare_seeding_methods(self, seed_count: int) -> None:
        """Use whitened detectors and ridge regression, which are fast to train."""
        presets = {}
        for name, seeding in SEEDING_METHODS.items():
            settings = PatchSettings(seeding=seeding, n_candidates=200, n_patches=40)
            presets[name] = Preset(name, (Part(settings),), mined_share=0.5)
        self._compare_presets("yang-seeding", "Seeds", presets, seed_count)

    def run_ablations(self, seed_count: int) -> None:
        """Change one setting of the published method at a time."""
        hard_negative_detector = ExemplarDetectorSettings(n_mining_rounds=1)
        ablations = {
            "None": {},
            "Hard negatives from 100 photos": {"detector": hard_negative_detector},
            "Random seeds": {"seeding": "random"},
            "Pixel-gradient seeds": {"seeding": "gradient"},
            "Superpixel seeds": {"seeding": score_superpixel_centres},
            "No cap: 20 seeds per photo": {"n_candidates": 10**6},
        }
        presets = {
            name: replace(PUBLISHED_PRESET, parts=(Part(replace(self.settings, **overrides)),))
            for name, overrides in ablations.items()
        }
        self._compare_presets("yang-variants", "Change", presets, seed_count)

    def _compare_presets(
        self, block_name: str, heading: str, presets: dict[str, Preset], seed_count: int
    ) -> None:
        rows = []
        for name, preset in presets.items():
            runs = [self._evaluate_preset(preset, seed) for seed in range(seed_count)]
            estimates, accuracies, mean_precisions = zip(*runs, strict=True)
            estimate = "too few" if None in estimates else format_runs(estimates)
            rows.append((name, estimate, format_runs(accuracies), format_runs(mean_precisions)))
            click.echo(rows[-1], err=True)
        header = heading, "Held-out training photos, %", "Test accuracy, %", "Test mAP, %"
        self.writer.write_text(block_name, f"{format_table(header, rows)}\n\nRuns: {seed_count}.")

    def _evaluate_preset(self, preset: Preset, seed: int) -> tuple[float | None, float, float]:
        """Return the held-out estimate, the test accuracy and the test mAP."""
        train_set, test_set = self.splitter(seed)
        model = train_model(train_set, self.n_jobs, preset=preset, seed=seed)
        summary = veduta.evaluate(model, *test_set, n_jobs=self.n_jobs).summary()
        estimate = model.training["held_out_accuracy"]
        return estimate, summary["mean_class_accuracy"], summary["mean_average_precision"]

    def _run_sweep(self, seed: int) -> list[tuple[float, float]]:
        """Return the test accuracy and mAP for each of `PATCH_COUNTS_PER_CLASS`."""
        (train_set, test_set), miner = self.splitter(seed), CachingMiner(self.settings)
        preset = replace(PUBLISHED_PRESET, parts=(Part(miner),))
        model = train_model(train_set, self.n_jobs, preset=preset, seed=seed)
        if model.training["unreadable"]:
            raise DataError("some training photos cannot be read: fix or remove them")
        with limit_threads(self.n_jobs):
            encoders = list(map(miner.build_encoder, PATCH_COUNTS_PER_CLASS))
            extractor = FeatureExtractor.from_encoders(model.loader, encoders)
        vectors = encode_photos(extractor, test_set.photos, self.n_jobs)
        in_class, results = test_set.labels[:, None] == model.classes_, []
        for patch_count, encoder in zip(PATCH_COUNTS_PER_CLASS, extractor.encoders, strict=True):
            is_class_detector = encoder.patches.classes[:, None] == np.arange(len(model.classes))
            scores = vectors[:, encoder.span] @ is_class_detector
            predicted = model.classes_[scores.argmax(axis=1)]
            precisions = list(map(compute_average_precision, scores.T, in_class.T, strict=True))
            accuracy = compute_balanced_accuracy(test_set.labels, predicted)
            results.append((accuracy, float(np.mean(precisions))))
            if seed == 0 and patch_count == self.settings.n_patches:
                figure = draw_confusion_matrix(test_set.labels, predicted, model.classes)
                self.writer.save_figure("confusion", figure)
        if seed == 0:
            self._save_figures(miner, model.classes, train_set.photos)
        return results

    def _save_figures(self, miner: CachingMiner, classes: Sequence[str], paths: list[Path]) -> None:
        examples = paths[:: math.ceil(len(paths) / 4)]
        preprocessing = PUBLISHED_PRESET.preprocessing
        figures = {
            "seeds": patch_figures.draw_seeds(self.settings, preprocessing, examples),
            "entropy-rank": patch_figures.draw_rank_curves(miner.candidates, classes),
            "patches": patch_figures.draw_patches(miner.corpus, miner.candidates, classes, paths),
        }
        for name, figure in figures.items():
            self.writer.save_figure(name, figure)


# Each experiment's method, and its default seed count.
EXPERIMENTS = {
    "published": (Experiments.sweep_patch_counts, 1),
    "seeding": (Experiments.compare_seeding_methods, 5),
    "variants": (Experiments.run_ablations, 1),
}
DIRECTORY_TYPE = click.Path(exists=True, file_okay=False, path_type=Path)


# "\b" stops click from rewrapping a paragraph.
@click.command(help=__doc__.replace("\n\n", "\n\n\b\n"))
@click.argument("directory", type=DIRECTORY_TYPE, required=False)
@click.option("--protocol", type=click.Choice(["indoor67", *SPLIT_SIZES]), default="halves")
@click.option(
    "--lists",
    "list_directory",
    type=DIRECTORY_TYPE,
    help="The directory of TrainImages.txt and TestImages.txt.",
)
@click.option("--only", "experiment_names", type=click.Choice(list(EXPERIMENTS)), multiple=True)
@click.option("--seeds", "seed_count", type=click.IntRange(1), help="Runs of each experiment.")
@click.option(
    "--candidates", "candidate_count", type=click.IntRange(1), help="Maximum seeds per class."
)
@click.option("--jobs", "n_jobs", type=int)
@click.option(
    "--out",
    "output_directory",
    type=click.Path(path_type=Path),
    default=OUTPUT_DIRECTORY / "yang2016",
)
def main(
    directory: Path | None,
    protocol: str,
    list_directory: Path | None,
    experiment_names: tuple[str, ...],
    seed_count: int | None,
    candidate_count: int | None,
    n_jobs: int | None,
    output_directory: Path,
) -> None:
    settings = PUBLISHED_PRESET.parts[0].settings
    dataset_directory = directory or locate_data("scene15")
    experiments = Experiments(
        partial(split_dataset, dataset_directory, protocol, list_directory=list_directory),
        replace(settings, n_candidates=candidate_count or settings.n_candidates),
        n_jobs,
        ResultWriter(output_directory, update_docs=directory is None and candidate_count is None),
    )
    try:
        for name in experiment_names or EXPERIMENTS:
            run_experiment, default_seed_count = EXPERIMENTS[name]
            run_experiment(experiments, seed_count or default_seed_count)
    except DataError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
