from pathlib import Path
from typing import Any

import click

from veduta.cli import options, output_paths
from veduta.cli.console import print_status
from veduta.cli.predict import add_prediction_options, build_job, format_summary
from veduta.data.class_names import read_classes
from veduta.images.boxes import Box
from veduta.pipelines.outputs import validate_outputs
from veduta.pipelines.prediction import fit_zero_shot_model, run_prediction, validate_model_output

_MODEL_BYTE_COUNT = 130_000_000
# A longer value of --classes is a list of names, not a path.
_MAX_PATH_LENGTH = 199


@click.command("sort")
@click.option(
    "--classes", required=True, metavar="NAMES",
    help='Such as "kitchen,bedroom", or "kitchen; front=a house from the street", or a file with '
    "one such class per line.",
)  # fmt: skip
@click.option("--save", type=output_paths.MODEL, metavar="MODEL", help="Also write the model.")
@click.option(
    "--backbone", default="siglip", metavar="DIR",
    help="A directory of SigLIP's files, so that nothing is downloaded.",
)  # fmt: skip
@options.hand_over
@options.ignore
@options.seed
@add_prediction_options
def command(
    classes: str,
    save: Path | None,
    backbone: str,
    hand_over: bool,
    ignore: tuple[Box, ...],
    seed: int,
    jobs: int | None,
    scheduler: str | None,
    **job_options: Any,
) -> None:
    """Label photos from class names alone (zero-shot). It writes the CSV of 'veduta predict'.

    An image-text network labels a few hundred photos. A quick model learns from those, and passes
    only close calls back to the network. The first run downloads 830 MB.
    """
    descriptions, job = read_classes(classes), build_job(**job_options)
    inputs = [classes] if len(classes) <= _MAX_PATH_LENGTH else []
    if save and job.csv_path and save.resolve() == job.csv_path.resolve():
        raise click.UsageError("--save and --output name the same file.")
    job.validate_outputs(inputs)
    context = options.create_context(jobs, scheduler)
    if save:
        validate_outputs(
            [save],
            [*inputs, *job.photos],
            overwrite=job.overwrite or job.resume,
            byte_count=_MODEL_BYTE_COUNT,
        )
    model = fit_zero_shot_model(
        job, descriptions, context, backbone, use_cascade=hand_over, ignore=ignore, seed=seed
    )
    if save:
        validate_model_output(job, save, model)
    if (agreement := model.training["held_out_agreement"]) is not None:
        print_status(
            f"Taught on {model.training['photos']:,} photos, and expected to agree with the "
            f"network alone on {agreement:.1%}. That is no accuracy: look at some answers."
        )
    summary = run_prediction(job, model, context)
    if save:
        model.save(save)
        print_status(f"Wrote {save}")
    print_status(
        f"{format_summary(job, summary)}{'.' if job.csv_path else ''} Names do badly on aerial and "
        "specialist photos: label a few of those with 'veduta review'."
    )
