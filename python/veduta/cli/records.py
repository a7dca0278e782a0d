"""A model's training record, as `train` and `inspect` print it."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from veduta.cli.console import format_count, print_line, print_table


def print_record(classes: Sequence[Any], record: Mapping[str, Any]) -> None:
    """Print each class's photo count and held-out accuracy, then the mean and its interval."""
    if "words" in record:
        _print_zero_shot_record(classes, record)
        return
    pseudo_label_counts = record.get("class_guesses", [])
    accuracies = record.get("class_held_out_accuracy", [])
    columns = {"class": classes, "photos": record["class_photos"]}
    if any(pseudo_label_counts):
        columns["of which guesses"] = pseudo_label_counts
    if accuracies:
        columns["held-out accuracy"] = _format_accuracies(accuracies)
    _print_columns(columns)
    photos, class_count = format_count(record["photos"], "photo"), len(classes)
    click.echo(f"\nTrained on {photos} in {format_count(class_count, 'class')}.")

    if (accuracy := record["held_out_accuracy"]) is None:
        click.echo(
            "Too few photos or groups to estimate the accuracy: that takes 20 photos with people's "
            "labels, from at least two scenes or groups per class.\n"
            "Expect most answers on new scenes to be unsure until there are more."
        )
        return
    photos = format_count(record["held_out_photos"], "photo")
    grouping = ", in whole groups" if record.get("grouped") else ""
    click.echo(f"Held-out accuracy: {accuracy:.1%} ({photos}{grouping})")
    if interval := record.get("held_out_interval"):
        untested = [str(classes[index]) for index, value in enumerate(accuracies) if value is None]
        if untested:
            print_line(f"Not tested, and left out of that: {', '.join(untested)}")
        scope = ", over all classes" if untested else ""
        click.echo(f"95% interval{scope}: {interval[0]:.1%} to {interval[1]:.1%}")
        click.echo(f"Expect about {record['unsure_share']:.0%} of answers to be unsure.")
    if deferral_rate := record.get("handed_share"):
        click.echo(f"Expect about {deferral_rate:.0%} of photos to go on to the network.")
    if any(pseudo_label_counts):
        click.echo("Only people's labels were tested. If those are the hard cases, this is low.")


def print_region_record(classes: Sequence[str], record: Mapping[str, Any]) -> None:
    """Print the training record of a segmentation model."""
    columns = {"class": classes, "value": range(len(classes)), "photos": record["class_photos"]}
    if (accuracy := record["held_out_accuracy"]) is not None:
        errors = record["class_share_errors"]
        columns["held-out pixels found"] = _format_accuracies(record["class_held_out_accuracy"])
        columns["error of its share"] = [f"{100 * error:.1f}" for error in errors]
    _print_columns(columns)
    photos = format_count(record["photos"], "photo")
    click.echo(f"\nTrained on the masks of {photos}, for 'veduta map'.")
    if accuracy is None:
        click.echo(
            "Too few photos to estimate the accuracy: that takes three different scenes, with each "
            "class in more than one."
        )
        return
    photos = format_count(record["held_out_photos"], "photo")
    click.echo(f"Held-out accuracy: {accuracy:.1%} of the labelled pixels ({photos})")
    if interval := record["held_out_interval"]:
        click.echo(f"95% interval: {interval[0]:.1%} to {interval[1]:.1%}")


def _print_zero_shot_record(classes: Sequence[Any], record: Mapping[str, Any]) -> None:
    _print_columns(
        {
            "class": classes,
            "described as": record["words"],
            "sampled photos": record["class_photos"],
        }
    )
    click.echo("\nZero-shot model. No person labelled a photo, so its accuracy is unknown.")
    if (agreement := record["held_out_agreement"]) is not None:
        click.echo(
            f"Held-out agreement with the network alone: {agreement:.1%}, "
            f"when {record['handed_share']:.0%} of photos go on to it."
        )


def _format_accuracies(accuracies: Sequence[float | None]) -> list[str]:
    return ["not tested" if accuracy is None else f"{accuracy:.1%}" for accuracy in accuracies]


def _print_columns(columns: Mapping[str, Sequence[Any]]) -> None:
    print_table(list(columns), zip(*columns.values(), strict=True))
