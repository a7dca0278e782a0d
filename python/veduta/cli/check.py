from pathlib import Path
from typing import Any

import click

from veduta.cli import options
from veduta.cli.console import format_count, print_json, print_line, print_table
from veduta.data.audit import audit
from veduta.images.boxes import Box

_MAX_LISTED_ITEMS = 30


@click.command("check")
@options.sources
@options.root
@options.add_column_options
@options.ignore
@options.jobs
@options.as_json
def command(
    data: tuple[Path, ...],
    root: Path | None,
    ignore: tuple[Box, ...],
    jobs: int | None,
    as_json: bool,
    **columns: str | None,
) -> None:
    """Count classes, and find unreadable photos, duplicates and shortcuts.

    Each DATA is a directory of class directories, a CSV of path,label[,group], a list of
    class/file lines, or a directory that contains train/ and test/. Duplicates are found within
    and across sets. A shortcut separates classes without being part of the scene: a file's size,
    JPEG quality or camera, or a mark near an edge, such as a date stamp.
    """
    findings = audit(data, root, ignore=ignore, n_jobs=jobs, **columns)
    if as_json:
        print_json(findings)
        return
    has_several_sets = len(findings["sets"]) > 1
    _print_datasets(findings["sets"])
    errors = [[f"{photo['path']}: {photo['error']}"] for photo in findings["unreadable"]]
    _print_section(format_count(len(errors), "unreadable photo"), errors)
    _print_duplicates(findings["exact_duplicates"], "byte-identical photos", has_several_sets)
    _print_duplicates(findings["near_duplicates"], "near duplicates", has_several_sets)
    if groups := [[group] for group in findings["groups_across_sets"]]:
        heading = f"{format_count(len(groups), 'group')} (such as sites) in several sets"
        _print_section(heading, groups)
    shortcuts = [
        [f"{shortcut['source']}: " * has_several_sets + shortcut["message"]]
        for shortcut in findings["shortcuts"]
    ]
    _print_section(format_count(len(shortcuts), "shortcut"), shortcuts)


def _print_datasets(datasets: list[dict[str, Any]]) -> None:
    classes = set[str]()
    for dataset in datasets:
        classes.update(dataset["classes"], dataset["empty_classes"])
        counts = {"photo": dataset["photos"], "class": len(dataset["classes"])}
        counts |= {"group": dataset["groups"]} if dataset["groups"] else {}
        summary = ", ".join(format_count(count, noun) for noun, count in counts.items())
        print_line(f"{dataset['source']}: {summary}")
    if classes:
        click.echo()
        header = ["class", *(Path(dataset["source"]).absolute().name for dataset in datasets)]
        rows = (
            [name, *(dataset["classes"].get(name, 0) for dataset in datasets)]
            for name in sorted(classes)
        )
        print_table(header, rows)


def _print_duplicates(groups: list[dict[str, Any]], kind: str, has_several_sets: bool) -> None:
    heading = f"{format_count(len(groups), 'group')} of {kind}"
    if groups and has_several_sets:
        heading += f", {sum(group['across_sets'] for group in groups)} across sets"
    if groups:
        heading += f", {sum(group['labels_differ'] for group in groups)} with different labels"
    groups = sorted(groups, key=lambda group: (-group["labels_differ"], -group["across_sets"]))
    _print_section(heading, list(map(_format_duplicate_group, groups)))


def _format_duplicate_group(group: dict[str, Any]) -> list[str]:
    first_line, *other_paths = group["paths"]
    if group["across_sets"]:
        first_line += " (across sets)"
    if group["labels_differ"]:
        first_line += f" (labelled {', '.join(sorted(set(group['labels']) - {None}))})"
    lines = [first_line, *(f"  = {path}" for path in other_paths[:_MAX_LISTED_ITEMS])]
    if len(other_paths) > _MAX_LISTED_ITEMS:
        lines.append(f"  and {len(other_paths) - _MAX_LISTED_ITEMS:,} more")
    return lines


def _print_section(heading: str, items: list[list[str]]) -> None:
    """Print `heading` and the first `items`, each of which is a list of lines."""
    click.echo(f"\n{heading}")
    for lines in items[:_MAX_LISTED_ITEMS]:
        for line in lines:
            print_line(f"  {line}")
    if len(items) > _MAX_LISTED_ITEMS:
        click.echo(f"  and {len(items) - _MAX_LISTED_ITEMS:,} more: --json lists them all")
