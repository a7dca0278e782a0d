from pathlib import Path

import click

from veduta.cli import options, output_paths
from veduta.cli.console import format_count, format_errors, print_status
from veduta.data.concept_names import read_concept_names
from veduta.encoders.concepts.model import discover_concepts, load_concepts
from veduta.files.discovery import require_photos
from veduta.pipelines.outputs import validate_outputs
from veduta.report.concepts import DEFAULT_LIMIT, concept_report


@click.command("concepts")
@options.photos
@options.output_page
@click.option(
    "--save", type=output_paths.MODEL, metavar="MODEL", help="Save the concepts and names."
)
@options.build_model_option("Use concepts that were saved with --save.  [default: discover them]")
@click.option(
    "--names", "names_path", type=options.PATH, metavar="FILE",
    help="Names for concepts, one per line, such as 3,sky. Concepts may share a name.",
)  # fmt: skip
@click.option(
    "--csv", "csv_path", type=output_paths.CSV, metavar="OUT.csv",
    help="Write the fraction of each photo that each concept covers.",
)  # fmt: skip
@options.build_limit_option("The maximum number of photos to show in the page.", DEFAULT_LIMIT)
@options.seed
@options.jobs
@options.overwrite
def command(
    photos: tuple[Path, ...],
    output: Path,
    save: Path | None,
    model_path: Path | None,
    names_path: Path | None,
    csv_path: Path | None,
    limit: int,
    seed: int,
    jobs: int | None,
    overwrite: bool,
) -> None:
    """Discover kinds of background, such as sky or foliage, and each photo's share of them.

    PHOTOS is any mix of files and directories, which are searched recursively. They need no labels.
    """
    outputs = [path for path in (output, save, csv_path) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise click.UsageError("-o, --save and --csv must be different files.")
    paths = require_photos(photos)
    model = load_concepts(model_path) if model_path else None
    if names_path:
        read_concept_names(names_path)  # an invalid file must fail before the slow discovery
    validate_outputs(outputs, [model_path, names_path, *paths], overwrite=overwrite)
    model = model or discover_concepts(paths, n_jobs=jobs, seed=seed)
    if names_path:
        model = model.named(read_concept_names(names_path, len(model.names)))
    errors = concept_report(model, paths, output, csv_path=csv_path, limit=limit, n_jobs=jobs)
    if save:
        model.save(save)
    # `discover_concepts` has already warned about them.
    for error in errors if model_path else ():
        print_status(f"Warning: skipping {error}")
    print_status(
        f"{format_count(len(model.names), 'concept')} in "
        f"{format_count(len(paths) - len(errors), 'photo')}{format_errors(len(errors))}. "
        f"Wrote {', '.join(map(str, outputs))}"
    )
