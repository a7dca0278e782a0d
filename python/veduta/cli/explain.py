from pathlib import Path

import click

from veduta.cli import options
from veduta.cli.console import format_count, format_errors, print_status
from veduta.files.discovery import find_photos, require_photos
from veduta.pipelines.outputs import validate_outputs
from veduta.report.explanation import DEFAULT_LIMIT, explanation_report


@click.command("explain")
@options.photos
@options.model
@options.hand_over
@options.output_page
@click.option(
    "--versus", metavar="CLASS", help="Compare with this class.  [default: the runner-up]"
)
@options.training_photos
@options.build_limit_option("The maximum number of photos to explain.", DEFAULT_LIMIT)
@options.jobs
@options.overwrite
def command(
    photos: tuple[Path, ...],
    model_path: Path | None,
    hand_over: bool,
    output: Path,
    versus: str | None,
    training_photos: Path | None,
    limit: int,
    jobs: int | None,
    overwrite: bool,
) -> None:
    """Write a page with each photo's label and the regions, patches and concepts that decided it.

    PHOTOS is any mix of files and directories, which are searched recursively.
    """
    paths = require_photos(photos)
    model = options.load_scene_model(model_path, hand_over)
    inputs = [model_path, *paths, *find_photos(training_photos or ())]
    validate_outputs([output], inputs, overwrite=overwrite)
    # A model trained in Python may have numbers as classes.
    versus_class = next((label for label in model.classes if str(label) == versus), versus)
    explained_count = explanation_report(
        model,
        paths,
        output,
        versus=versus_class,
        training_photos=training_photos,
        limit=limit,
        n_jobs=jobs,
    )
    errors = format_errors(min(limit, len(paths)) - explained_count)
    print_status(f"Explained {format_count(explained_count, 'photo')}{errors}. Wrote {output}")
    has_patches = any(encoder.patches for encoder in model.extractor.encoders)
    if model_path and has_patches and not training_photos:
        print_status("To see what each patch was learnt from, add --training-photos DIR.")
