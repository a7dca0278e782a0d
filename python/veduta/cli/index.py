from pathlib import Path

import click

from veduta.backbones.cache import load_backbone
from veduta.cli import options
from veduta.cli.console import format_count, print_status
from veduta.encoders.concepts.model import ConceptModel
from veduta.files import serialisation
from veduta.files.atomic import path_exists
from veduta.files.discovery import require_photos
from veduta.files.permissions import restrict_access
from veduta.model.scene import SceneModel
from veduta.pipelines.outputs import validate_outputs
from veduta.search.index import SceneIndex

# Estimates of an index's size, for the check of free disk space.
_BYTES_PER_PHOTO = 400
_EXTRACTOR_BYTES = 3_000_000


@click.command("index")
@options.photos
@options.build_output_option("INDEX")
@options.build_model_option(
    "A file from 'veduta train' or 'veduta concepts --save'.  [default: fit to the photos]"
)
@click.option(
    "--backbone", metavar="NAME", help="A pretrained network; siglip allows search by words."
)
@click.option("--add", "--resume", "add", is_flag=True, help="Update the index if it exists.")
@options.seed
@options.jobs
@options.overwrite
def command(
    photos: tuple[Path, ...],
    output: Path,
    model_path: Path | None,
    backbone: str | None,
    add: bool,
    seed: int,
    jobs: int | None,
    overwrite: bool,
) -> None:
    """Index photos for 'veduta similar'.

    PHOTOS is any mix of files and directories, which are searched recursively.
    """
    if add and overwrite:
        raise click.UsageError("Give --add or --overwrite, not both.")
    if output.is_file() and not (add or overwrite):
        raise click.ClickException(
            f"{output} exists: give --add to update it, or --overwrite to replace it"
        )
    paths = require_photos(photos)
    model_types: list[type[SceneModel | ConceptModel]] = [SceneModel, ConceptModel]
    model = serialisation.load_model(model_path, *model_types) if model_path else None
    byte_count = _EXTRACTOR_BYTES + _BYTES_PER_PHOTO * len(paths)
    inputs = [model_path, *paths]
    validate_outputs([output], inputs, overwrite=add or overwrite, byte_count=byte_count)
    directories = [path for path in photos if path.is_dir()]
    if add and path_exists(output):
        index = SceneIndex.load(output)
        if model and (not index.model or model.digest != index.model.digest):
            raise _build_mismatch_error(output, "--model", model_path)
        networks = index.embedding.extractor.loader.networks
        if backbone and load_backbone(backbone).network.name not in networks:
            raise _build_mismatch_error(output, "--backbone", backbone)
        previous_size = f", and held {len(index):,} before"
        index = index.add(paths, searched=directories, n_jobs=jobs)
    else:
        previous_size = ""
        index = SceneIndex.build(
            paths, model, backbone=backbone, searched=directories, n_jobs=jobs, seed=seed
        )
    with restrict_access(paths):
        index.save(output)
    print_status(f"Wrote {output}, which holds {format_count(len(index), 'photo')}{previous_size}.")


def _build_mismatch_error(index_path: Path, option: str, value: object) -> click.ClickException:
    return click.ClickException(
        f"{index_path} was not made with {value}: "
        f"leave out {option}, or start again with --overwrite"
    )
