from pathlib import Path
from typing import Any

import click

from veduta.cli import options
from veduta.cli.console import format_count, print_json, print_line, print_status, print_table
from veduta.cli.records import print_record, print_region_record
from veduta.encoders.concepts.model import ConceptModel
from veduta.files.discovery import find_photos
from veduta.files.serialisation import load_model
from veduta.model.scene import BUNDLED_MODEL_PATH, SceneModel
from veduta.pipelines.outputs import validate_outputs
from veduta.report.inspection import AnyModel, model_report, summarise_model
from veduta.segmentation.model import RegionModel
from veduta.sketch_tokens.model import ContourModel


@click.command("inspect")
@click.argument("model_path", metavar="[MODEL]", type=options.PATH, required=False)
@options.build_output_option("OUT.html", "Also write a page.", required=False)
@options.training_photos
@options.jobs
@options.overwrite
@options.as_json
def command(
    model_path: Path | None,
    output: Path | None,
    training_photos: Path | None,
    jobs: int | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Say how a model was trained, and with -o show its patches, concepts and settings.

    MODEL is a scene, concept, contour or region model. Without it, the bundled model is used.
    """
    if training_photos and not output:
        raise click.UsageError("--training-photos needs -o.")
    if model_path is None:
        print_status("Using the bundled model of everyday places; give MODEL to inspect your own.")
    model_types: list[type[AnyModel]] = [SceneModel, ConceptModel, ContourModel, RegionModel]
    model = load_model(model_path or BUNDLED_MODEL_PATH, *model_types)
    if output:
        inputs = [model_path or BUNDLED_MODEL_PATH, *find_photos(training_photos or ())]
        validate_outputs([output], inputs, overwrite=overwrite)
        model_report(model, output, training_photos=training_photos, n_jobs=jobs)
    (print_json if as_json else _print_summary)(summarise_model(model))
    print_status(f"Wrote {output}" if output else "Give -o OUT.html to see what it has learnt.")
    if model_path and output and not training_photos and isinstance(model, SceneModel):
        print_status(
            "To see its patches and concepts as crops of photos, add --training-photos DIR."
        )


def _print_summary(summary: dict[str, Any]) -> None:
    if summary["kind"] == ContourModel.kind:
        trees = format_count(summary["trees"], "tree")
        tokens = format_count(summary["tokens"], "token")
        click.echo(f"A contour model of {trees} and {tokens}, for 'veduta contours --model'.")
    elif summary["kind"] == RegionModel.kind:
        print_region_record(summary["classes"], summary["training"])
    elif summary["kind"] == ConceptModel.kind:
        names = summary["concepts"]
        click.echo(
            f"A model of {format_count(len(names), 'concept')}, for 'veduta concepts --model'."
        )
        print_table(["name", "concept"], ((name, number) for number, name in enumerate(names, 1)))
    else:
        training = summary["training"]
        print_record(summary["classes"], training)
        concepts = format_count(len(summary["concepts"]), "concept")
        print_line(
            f"Preset {training['preset']}, seed {training['seed']}, veduta {training['version']}: "
            f"{summary['patches']:,} patches and {concepts}."
        )
