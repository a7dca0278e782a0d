"""Arguments and options that commands have in common. Each is a decorator: `@options.jobs`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from veduta.cli import output_paths
from veduta.cli.console import print_status
from veduta.files.exclusion import exclude_paths
from veduta.images.boxes import Box, validate_boxes
from veduta.runtime.parallel import ExecutionContext

if TYPE_CHECKING:
    from veduta.model.scene import SceneModel

# The library validates paths itself, so Python and the command line report the same errors.
PATH = click.Path(path_type=Path, readable=False)
_OUTPUT_TYPES_BY_METAVAR = {
    "DIR": output_paths.DIRECTORY,
    "INDEX": output_paths.MODEL,
    "MODEL": output_paths.MODEL,
    "OUT": output_paths.CSV_OR_HTML,
    "OUT.html": output_paths.HTML,
}


def _validate_jobs(context: click.Context, option: click.Parameter, jobs: int | None) -> int | None:
    if jobs == 0:
        raise click.BadParameter("use a positive number, or -1 for every core.")
    return jobs


def _parse_boxes(
    context: click.Context, option: click.Parameter, values: Sequence[str]
) -> tuple[Box, ...]:
    boxes = []
    for value in values:
        try:
            left, top, right, bottom = map(float, value.split(","))
        except ValueError:
            raise click.BadParameter(
                f"{value!r} is not four numbers; use LEFT,TOP,RIGHT,BOTTOM, as in 0.7,0.9,1,1."
            ) from None
        boxes.append((left, top, right, bottom))
    try:
        return validate_boxes(boxes)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


def _apply_exclusions(
    context: click.Context, option: click.Parameter, patterns: Sequence[str]
) -> None:
    # The root context is closed even if a later option of this command is invalid.
    context.find_root().with_resource(exclude_paths(patterns))


def photos[Command: Callable[..., Any]](command: Command) -> Command:
    return click.argument("photos", nargs=-1, required=True, type=PATH)(exclude(command))


def sources[Command: Callable[..., Any]](command: Command) -> Command:
    return click.argument("data", nargs=-1, required=True, type=PATH)(exclude(command))


exclude = click.option(
    "--exclude", multiple=True, metavar="PATTERN", expose_value=False, callback=_apply_exclusions,
    help="Skip the files and directories that match, such as '*.png' or drafts. May be repeated.",
)  # fmt: skip
jobs = click.option(
    "-j", "--jobs", type=int, metavar="N", callback=_validate_jobs,
    help="Threads to use.  [default: every core, up to OMP_NUM_THREADS]",
)  # fmt: skip
seed = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N",
    help="The same seed gives the same result.",
)  # fmt: skip
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an output that exists.")
root = click.option(
    "--root", type=click.Path(path_type=Path, exists=True, file_okay=False), metavar="DIR",
    help="The directory that paths in a CSV or list start from.  [default: that file's directory]",
)  # fmt: skip
ignore = click.option(
    "--ignore", multiple=True, metavar="LEFT,TOP,RIGHT,BOTTOM", callback=_parse_boxes,
    help="Mask a region such as a date stamp, in fractions of the upright photo: "
    "0.7,0.9,1,1 is the bottom right corner. Repeat it for several.",
)  # fmt: skip
hand_over = click.option(
    "--no-hand-over", "hand_over", is_flag=True, flag_value=False, default=True,
    help="Disable the cascade: send every photo to the pretrained network, not only hard ones.",
)  # fmt: skip
training_photos = click.option(
    "--training-photos", type=PATH, metavar="DIR",
    help="The directory that the model was trained on. Crops of its photos go into the page.",
)  # fmt: skip
scheduler = click.option(
    "--scheduler", metavar="ADDRESS",
    help="Send the work to a Dask cluster whose workers see the photos at the same paths.",
)  # fmt: skip


def build_model_option[Command: Callable[..., Any]](help: str) -> Callable[[Command], Command]:
    """Return the option `--model`, which the command receives as `model_path`."""
    return click.option("-m", "--model", "model_path", type=PATH, metavar="MODEL", help=help)


def build_output_option[Command: Callable[..., Any]](
    metavar: str, help: str = "The file to write.", *, required: bool = True
) -> Callable[[Command], Command]:
    """Return the option `--output`, whose `metavar` determines the suffixes that it accepts."""
    path_type = _OUTPUT_TYPES_BY_METAVAR[metavar]
    return click.option(
        "-o", "--output", type=path_type, required=required, metavar=metavar, help=help
    )


def build_limit_option[Command: Callable[..., Any]](
    help: str, default: int
) -> Callable[[Command], Command]:
    """Return the option `--limit`, a positive number of photos."""
    return click.option(
        "--limit", type=click.IntRange(1), default=default, show_default=True, metavar="N",
        help=help,
    )  # fmt: skip


model = build_model_option("A file from 'veduta train'.  [default: the bundled model]")
output_page = build_output_option("OUT.html", "The page to write.")


def add_column_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add the options that name a table's columns, as `read_labelled` takes them."""
    for role, content in (
        ("group", "groups, such as sites"),
        ("folder", "each file's directory"),
        ("label", "labels"),
        ("path", "file names"),
    ):
        help_text = f"The column of a CSV that holds {content}."
        command = click.option(f"--{role}-column", metavar="TITLE", help=help_text)(command)
    return command


def load_scene_model(model_path: Path | None, hand_over: bool = True) -> SceneModel:
    """Load the model at `model_path`, or else announce and load the bundled one."""
    from veduta.model import scene

    if model_path is not None:
        model = scene.load(model_path)
        return model if hand_over else model.without_hand_over()
    print_status("Using the bundled model of everyday places; give --model to use your own.")
    return scene.bundled()


def create_context(jobs: int | None, scheduler: str | None) -> ExecutionContext:
    """Return the context for `--jobs` and `--scheduler`."""
    if scheduler is None:
        return ExecutionContext(jobs)
    from veduta.runtime import cluster

    cluster.connect_client(scheduler).close()  # a wrong address must fail before the job starts
    return ExecutionContext(jobs, partial(cluster.map_on_cluster, address=scheduler))
