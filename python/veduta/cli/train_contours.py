"""`veduta train-contours`: a Sketch Tokens forest from photos and their boundaries."""

from dataclasses import replace
from pathlib import Path

import click

from veduta.cli import options
from veduta.cli.console import format_count, print_status
from veduta.images.sources import PhotoSource
from veduta.pipelines.outputs import validate_outputs
from veduta.runtime.parallel import ExecutionContext
from veduta.sketch_tokens.ground_truth import find_bsds_pairs
from veduta.sketch_tokens.training import PRESETS, train_contour_model


@click.command("train-contours")
@click.argument("bsds_dir", type=options.PATH)
@options.build_output_option("MODEL")
@click.option(
    "--preset", type=click.Choice(list(PRESETS)), default="paper", show_default=True,
    help="The settings of the paper's full forest, of its small one, or of the bundled one.",
)  # fmt: skip
@click.option(
    "--split", "splits", multiple=True, metavar="NAME",
    help="A subdirectory to train on; may be repeated.  [default: train]",
)  # fmt: skip
@click.option(
    "--trees", type=click.IntRange(1, 1000), metavar="N", help="Override the preset's tree count."
)
@options.overwrite
@options.seed
@options.jobs
def command(
    bsds_dir: Path,
    output: Path,
    preset: str,
    splits: tuple[str, ...],
    trees: int | None,
    overwrite: bool,
    seed: int,
    jobs: int | None,
) -> None:
    """Train a contour forest on BSDS_DIR, which contains images/train and groundTruth/train.

    Each photo's ground truth has its stem: a BSDS MAT file, a PNG with white boundaries on black,
    or a directory with one such PNG for each annotator.
    """
    settings = PRESETS[preset] if trees is None else replace(PRESETS[preset], n_trees=trees)
    photos, ground_truths = find_bsds_pairs(bsds_dir, splits)
    validate_outputs([output], [*photos, *ground_truths], overwrite=overwrite)
    source = PhotoSource.from_collection(photos)
    model = train_contour_model(source, ground_truths, settings, ExecutionContext(jobs), seed)
    model.save(output)
    print_status(
        f"Wrote {output}: {format_count(model.n_trees, 'tree')} from "
        f"{format_count(len(photos), 'photo')}, {output.stat().st_size / 1e6:.1f} MB."
    )
