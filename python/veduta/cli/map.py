from pathlib import Path

import click

from veduta.cli import options, output_paths
from veduta.cli.console import format_count, print_resumed_count, print_status
from veduta.files.derivatives import track_maps
from veduta.files.serialisation import load_model
from veduta.model.scene import SceneModel
from veduta.pipelines.segmentation import SegmentationJob, run_segmentation
from veduta.runtime.parallel import ExecutionContext
from veduta.segmentation.model import BUNDLED_REGION_MODEL_PATH, RegionModel
from veduta.segmentation.tiling import MAX_TILE_SIZE, MIN_TILE_SIZE


@click.command("map")
@options.photos
@options.build_output_option("DIR", "The directory for shares.csv and the maps.")
@options.build_model_option(
    "A file from 'veduta train --masks', or with --tile any scene model.  "
    "[default: the bundled model of outdoor regions]"
)
@click.option(
    "--tile", type=click.IntRange(MIN_TILE_SIZE, MAX_TILE_SIZE), metavar="N",
    help="Slide a scene model over each large picture. N pixels show as much as a training photo.",
)  # fmt: skip
@click.option("--quick", is_flag=True, help="With --tile: a quarter of the windows.")
@click.option("--shares-only", is_flag=True, help="Write no maps, which is far quicker.")
@click.option(
    "--report", type=output_paths.HTML, metavar="OUT.html", help="Also write a page of overlays."
)
@options.build_limit_option("The maximum number of maps in the page.", 60)
@click.option("--resume", is_flag=True, help="Keep earlier rows and maps; do the rest.")
@options.overwrite
@options.jobs
def command(
    photos: tuple[Path, ...],
    output: Path,
    model_path: Path | None,
    tile: int | None,
    quick: bool,
    shares_only: bool,
    report: Path | None,
    limit: int,
    resume: bool,
    overwrite: bool,
    jobs: int | None,
) -> None:
    """Segment PHOTOS, and measure how much of each is sky, greenery, water or building.

    Each map is a palette PNG with its photo's size, sub-directory and stem, whose values index the
    classes in the order of shares.csv. A georeferenced photo gives a GeoTIFF.
    """
    if resume and overwrite:
        raise click.UsageError("Give --resume or --overwrite, not both.")
    if shares_only and (report or tile):
        raise click.UsageError("--report and --tile need the maps: leave out --shares-only.")
    if quick and not tile:
        raise click.UsageError("--quick needs --tile.")
    job = SegmentationJob(
        photos,
        output,
        _load_model(model_path, is_tiled=tile is not None),
        tile_size=tile,
        quick=quick,
        writes_maps=not shares_only,
        report_path=report,
        max_report_maps=limit,
        resume=resume,
        overwrite=overwrite,
        on_resume=print_resumed_count,
    )
    if report and report.resolve() in map(Path.resolve, job.output_paths):
        raise click.UsageError("--report names another of the outputs.")
    job.validate_outputs([model_path or BUNDLED_REGION_MODEL_PATH])
    with track_maps(output, {} if shares_only else job.map_paths):
        rows = run_segmentation(job, ExecutionContext(jobs))
    error_count = sum(bool(row.error) for row in rows)
    print_status(
        f"{format_count(len(rows), 'picture')}: {len(rows) - error_count:,} mapped "
        f"({sum(row.unfamiliar for row in rows):,} unfamiliar), {error_count:,} with an error. "
        f"Wrote {job.csv_path}" + (f" and {report}" if report else "")
    )


def _load_model(path: Path | None, is_tiled: bool) -> RegionModel | SceneModel:
    if path is None and is_tiled:
        raise click.UsageError("--tile needs --model, from 'veduta train' on tiles like these.")
    if path is None:
        print_status("Using the bundled model of outdoor regions; give --model to use your own.")
    # The first is the expected type, which the error for any other file names.
    model_types: list[type[RegionModel | SceneModel]] = (
        [SceneModel, RegionModel] if is_tiled else [RegionModel, SceneModel]
    )
    model = load_model(path or BUNDLED_REGION_MODEL_PATH, *model_types)
    if not isinstance(model, model_types[0]):
        hint = (
            "leave out --tile, or give a scene model"
            if is_tiled
            else "give --tile N to slide it over a mosaic, or a model from 'veduta train --masks'"
        )
        raise click.ClickException(f"{path} holds a {model.kind}: {hint}")
    return model
