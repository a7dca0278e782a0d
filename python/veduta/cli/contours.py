"""`veduta contours`: one PNG contour map per photo."""

from pathlib import Path

import click

from veduta.cli import options
from veduta.cli.console import format_count, format_errors, print_status
from veduta.files.derivatives import track_maps
from veduta.pipelines.contours import write_contour_maps
from veduta.pipelines.map_paths import assign_map_paths
from veduta.pipelines.outputs import validate_outputs
from veduta.runtime.errors import DataError
from veduta.runtime.parallel import ExecutionContext
from veduta.sketch_tokens.model import load_contour_model


@click.command("contours")
@options.photos
@options.build_output_option("DIR", "The output directory.")
@click.option("--thin", is_flag=True, help="Thin each contour to a line one pixel wide.")
@click.option("--best", is_flag=True, help="Slower and more accurate: average several scales.")
@options.build_model_option("A file from 'veduta train-contours'.  [default: the bundled forest]")
@options.overwrite
@options.jobs
def command(
    photos: tuple[Path, ...],
    output: Path,
    thin: bool,
    best: bool,
    model_path: Path | None,
    overwrite: bool,
    jobs: int | None,
) -> None:
    """Draw the contours of PHOTOS, bright on black, as 8-bit PNGs.

    Each PNG has its photo's subdirectory and stem. Where stems clash, a.jpg becomes a.jpg.png.
    """
    model = load_contour_model(model_path)
    map_paths = assign_map_paths(photos, output)
    validate_outputs(map_paths.values(), [*map_paths, model_path], overwrite=overwrite)
    error_count, context = 0, ExecutionContext(jobs)
    with track_maps(output, map_paths):
        for error in write_contour_maps(model, map_paths, context, thin=thin, best=best):
            if len(map_paths) == 1:
                raise error
            print_status(f"Cannot read {error}")
            error_count += 1
    if error_count == len(map_paths):
        raise DataError("no photo could be read: see the causes above")
    errors = format_errors(error_count)
    print_status(f"Wrote {format_count(len(map_paths) - error_count, 'map')} in {output}{errors}.")
