from itertools import compress
from pathlib import Path
from typing import Any

import click

from veduta.cli import options, output_paths
from veduta.cli.console import format_count, print_json, print_line, print_status, print_table
from veduta.data.labels import read_labelled
from veduta.model.evaluation import evaluate
from veduta.pipelines.outputs import validate_outputs

_MAX_LISTED_CONFUSIONS = 5
# The last columns of the table, by their keys in a class's summary.
_METRIC_COLUMNS = {
    "average_precision": "average precision",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
}


@click.command("evaluate")
@click.argument("data", type=options.PATH)
@options.exclude
@options.model
@options.hand_over
@click.option(
    "--report",
    type=output_paths.HTML,
    metavar="OUT.html",
    help="Also write a page with the photos.",
)
@options.root
@options.add_column_options
@options.jobs
@options.overwrite
@options.as_json
def command(
    data: Path,
    model_path: Path | None,
    hand_over: bool,
    report: Path | None,
    root: Path | None,
    jobs: int | None,
    overwrite: bool,
    as_json: bool,
    **columns: str | None,
) -> None:
    """Measure a model's accuracy on labelled photos. Classes are matched by name, in any case.

    DATA is a directory of class directories, a CSV of path,label, or a list of class/file lines.
    A model's own guesses (pseudo-labels), in the output of 'veduta predict', are left out.
    """
    photos = read_labelled(data, root, **columns)
    is_user_labelled = [not flag for flag in photos.guessed or [False] * len(photos.paths)]
    if not any(is_user_labelled):
        raise click.ClickException(
            f"{data} holds only a model's guesses, which measure nothing: give labels that a "
            "person has made or confirmed"
        )
    if count := is_user_labelled.count(False):
        print_status(
            f"Warning: left out {format_count(count, 'photo')} whose label is a model's guess."
        )
    model = options.load_scene_model(model_path, hand_over)
    if report:
        validate_outputs([report], [data, model_path, *photos.paths], overwrite=overwrite)
    paths = compress(photos.paths, is_user_labelled)
    labels = compress(photos.labels, is_user_labelled)
    evaluation = evaluate(model, paths, labels, n_jobs=jobs)
    summary = evaluation.summary()
    for photo in summary["unreadable"]:
        print_status(f"Warning: left out {photo['path']}: {photo['error']}")
    if count := summary["seen_in_training"]:
        print_status(
            f"Warning: the training set held {format_count(count, 'photo')} of these, which "
            "inflates the figures; 'veduta check' on both sets lists them."
        )
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary)
    if report:
        from veduta.report.evaluation import evaluation_report

        evaluation_report(evaluation, report, n_jobs=jobs)
        print_status(f"Wrote {report}")


def _print_summary(summary: dict[str, Any]) -> None:
    rows = (
        [
            name,
            metrics["photos"],
            _format_percentage(metrics["accuracy"]),
            " to ".join(map(_format_percentage, metrics["interval"])),
            *(_format_percentage(metrics[key]) for key in _METRIC_COLUMNS),
        ]
        for name, metrics in summary["per_class"].items()
    )
    print_table(["class", "photos", "accuracy", "95% interval", *_METRIC_COLUMNS.values()], rows)
    confusions = [
        (count, f"{true_class} taken for {predicted_class}")
        for true_class, row in zip(summary["classes"], summary["confusion"], strict=True)
        for predicted_class, count in zip(summary["classes"], row, strict=True)
        if count and true_class != predicted_class
    ]
    if confusions:
        click.echo("\nCommonest mistakes:")
    for count, text in sorted(confusions, key=lambda item: -item[0])[:_MAX_LISTED_CONFUSIONS]:
        print_line(f"  {text}: {count}")
    kappa = "-" if summary["kappa"] is None else f"{summary['kappa']:z.3f}"
    click.echo(
        f"\nMean class accuracy: {summary['mean_class_accuracy']:.1%} "
        f"on {format_count(summary['photos'], 'photo')}\n"
        f"Mean average precision: {summary['mean_average_precision']:.1%}\n"
        f"Macro F1: {summary['macro_f1']:.1%}\n"
        f"Cohen's kappa: {kappa}\n"
        f"Sure of {summary['coverage']:.1%} of photos, "
        f"and right on {_format_percentage(summary['accuracy_when_sure'])} of those"
    )


def _format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"
