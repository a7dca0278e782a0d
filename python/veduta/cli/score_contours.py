"""`veduta score-contours`: the BSDS boundary benchmark."""

from pathlib import Path

import click

from veduta.cli import options
from veduta.cli.console import format_count, print_json, print_status, print_table
from veduta.pipelines.outputs import validate_outputs
from veduta.sketch_tokens import benchmark
from veduta.sketch_tokens.ground_truth import format_names, pair_ground_truths


@click.command("score-contours")
@click.argument("maps", type=options.PATH)
@click.argument("truth", type=options.PATH)
@click.option(
    "--thresholds", type=click.IntRange(1, benchmark.MAX_THRESHOLD_COUNT), default=99,
    show_default=True, metavar="N", help="The number of evenly spaced thresholds.",
)  # fmt: skip
@click.option(
    "--suppress/--no-suppress", default=None,
    help="Apply non-maximum suppression to every map, or to none.  [default: to thick maps]",
)  # fmt: skip
@click.option(
    "--plot", "plot_path", type=options.PATH, metavar="FILE",
    help="Draw the precision-recall curve in a .png, .svg or .pdf file.",
)  # fmt: skip
@options.as_json
@options.overwrite
@options.jobs
def command(
    maps: Path,
    truth: Path,
    thresholds: int,
    suppress: bool | None,
    plot_path: Path | None,
    as_json: bool,
    overwrite: bool,
    jobs: int | None,
) -> None:
    """Score the contour maps in MAPS against the boundaries in TRUTH: ODS, OIS and AP.

    Each map's ground truth has its stem: a BSDS MAT file, a PNG with white boundaries on black,
    or a directory with one such PNG for each annotator.
    """
    pairs, unused_paths = pair_ground_truths(maps, truth)
    if plot_path:
        benchmark.validate_plot_path(plot_path)
        validate_outputs([plot_path], [*pairs, *pairs.values(), *unused_paths], overwrite=overwrite)
    if unused_paths:
        names = format_names([path.name for path in unused_paths])
        print_status(f"Ground truth with no map is not scored: {names}")
    scores = benchmark.score_contours(
        list(pairs), list(pairs.values()), thresholds=thresholds, suppress=suppress, n_jobs=jobs
    )
    if scores.suppressed and suppress is None:
        print_status(
            f"Applied non-maximum suppression to {format_count(scores.suppressed, 'thick map')}, "
            "as --thin would have; --no-suppress scores maps as they are."
        )
    if plot_path:
        benchmark.plot_precision_recall(scores, plot_path)
    metrics = {"ods": scores.ods, "ois": scores.ois, "ap": scores.ap}
    if not as_json:
        cells = (f"{value:.4f}" for value in metrics.values())
        print_table(("maps", "ODS", "OIS", "AP"), [(len(pairs), *cells)])
        return
    curve = {
        "thresholds": scores.thresholds.tolist(),
        "recall": scores.recall.tolist(),
        "precision": scores.precision.tolist(),
    }
    metrics |= {"threshold": scores.threshold, "suppressed": scores.suppressed}
    print_json({**metrics, "maps": len(pairs), "curve": curve})
