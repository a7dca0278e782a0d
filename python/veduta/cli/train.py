from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from veduta.cli import options, output_paths
from veduta.cli.console import print_json, print_line, print_status
from veduta.cli.records import print_record, print_region_record
from veduta.data.labels import read_labelled, validate_discrete_labels
from veduta.files.discovery import find_photos
from veduta.images.boxes import Box
from veduta.images.sources import PhotoSource
from veduta.model.presets import PRESETS
from veduta.pipelines.outputs import validate_outputs
from veduta.runtime.parallel import ExecutionContext

# The size of a small model. A disk with less free space is refused before training.
_MIN_MODEL_BYTES = 5_000_000
_MASK_PARAMETERS = [
    "data", "exclude", "output", "masks", "classes", "seed", "jobs", "overwrite", "as_json",
]  # fmt: skip


@click.command("train")
@options.sources
@options.build_output_option("MODEL")
@click.option(
    "--preset", type=click.Choice(list(PRESETS)), default="default", help="The method to train."
)
@click.option(
    "--backbone",
    metavar="NAME",
    help="A pretrained network to add: mobilenet, mobilenetv4, dinov2, siglip, "
    "a timm model, a directory of weights or an ONNX file.",
)
@click.option(
    "--masks", type=options.PATH, metavar="DIR",
    help="Train a segmentation model for 'veduta map' instead, from PNGs or TIFFs with the photos' "
    "stems, or an export of labelme, CVAT or Label Studio. "
    "Value n is the nth class, from 0, and 255 is unknown.",
)  # fmt: skip
@click.option(
    "--classes", metavar="NAMES",
    help='For --masks: such as "land,water", or for masks in colour "land=#00ff00,water=#0000ff".',
)  # fmt: skip
@options.hand_over
@options.ignore
@click.option(
    "--report", type=output_paths.HTML, metavar="OUT.html",
    help="Also write a page of the held-out mistakes, and of labels that look wrong.",
)  # fmt: skip
@options.root
@options.add_column_options
@options.seed
@options.jobs
@options.scheduler
@options.overwrite
@options.as_json
def command(
    data: tuple[Path, ...],
    output: Path,
    preset: str,
    backbone: str | None,
    masks: Path | None,
    classes: str | None,
    hand_over: bool,
    ignore: tuple[Box, ...],
    report: Path | None,
    root: Path | None,
    seed: int,
    jobs: int | None,
    scheduler: str | None,
    overwrite: bool,
    as_json: bool,
    **columns: str | None,
) -> None:
    """Train a classifier on labelled photos, and estimate its accuracy by cross-validation.

    Each DATA is a directory of class directories, a CSV of path,label[,group], or a list of
    class/file lines. Sub-directories of a class are groups, such as sites, that are held out whole.
    With --masks, DATA is any mix of photos and directories.
    """
    if masks or classes is not None:
        if masks is None or classes is None:
            raise click.UsageError("Give both --masks and --classes, or neither.")
        _validate_mask_options(click.get_current_context())
        validate_outputs([output], [classes, *find_photos([*data, masks])], overwrite=overwrite)
        from veduta.segmentation.training import train_regions

        region_model = train_regions(data, masks, classes, n_jobs=jobs, seed=seed)
        _save_model(region_model, output, as_json, print_region_record)
        return

    photos = read_labelled(data, root, **columns)
    # Class directories and a model's predictions are classes, whatever their names.
    if not photos.guessed and (label_file := next(filter(Path.is_file, data), None)):
        validate_discrete_labels(photos.labels, label_file)
    inputs = [*data, backbone, *photos.paths]
    validate_outputs([output], inputs, overwrite=overwrite, byte_count=_MIN_MODEL_BYTES)
    if report:
        if report.resolve() == output.resolve():
            raise click.UsageError("--report and --output name the same file.")
        validate_outputs([report], inputs, overwrite=overwrite)
    context = options.create_context(jobs, scheduler)
    from veduta.model.training import train_scene_model

    paths = [path.absolute() for path in photos.paths] if scheduler else photos.paths
    model, held_out = train_scene_model(
        PhotoSource.from_collection(paths),
        photos.labels,
        context,
        groups=photos.groups,
        is_pseudo_labelled=photos.guessed,
        preset=preset,
        backbone=backbone,
        use_cascade=hand_over,
        ignore=ignore,
        seed=seed,
    )
    _save_model(model, output, as_json, print_record)
    if report:
        from veduta.report.training import write_training_report

        write_training_report(model, held_out, report, ExecutionContext(jobs))
        print_status(f"Wrote {report}")


def _validate_mask_options(context: click.Context) -> None:
    for option in context.command.params:
        is_given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if is_given and option.name not in _MASK_PARAMETERS:
            raise click.UsageError(f"{option.opts[-1]} does not apply with --masks.")


def _save_model(model: Any, output: Path, as_json: bool, print_text: Callable[..., None]) -> None:
    """Save a scene or segmentation `model`, and print its record as JSON or by `print_text`."""
    model.save(output)
    if as_json:
        print_json({"model": str(output), "classes": model.classes, **model.training})
    else:
        print_text(model.classes, model.training)
        print_line(f"Wrote {output}")
