import errno
import webbrowser
from pathlib import Path

import click

from veduta.cli import options, output_paths
from veduta.cli.console import format_count, print_status
from veduta.data.class_names import read_classes
from veduta.pipelines.outputs import validate_directory


@click.command("review")
@options.photos
@click.option(
    "--labels", required=True, type=options.PATH, metavar="FILE.csv",
    help="Where your labels are kept. It may be new, or a CSV of labels or of predictions.",
)  # fmt: skip
@click.option("--classes", metavar="NAMES", help='Names to begin with, such as "kitchen,bedroom".')
@options.build_model_option("A model that gives the initial predictions.")
@click.option(
    "--backbone", metavar="NAME",
    help="A pretrained network, which needs fewer labels and more time. With siglip, --classes "
    "gives the initial predictions.",
)  # fmt: skip
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: any]"
)
@click.option("--no-browser", is_flag=True, help="Only print the page's address.")
@options.seed
@options.jobs
def command(
    photos: tuple[Path, ...],
    labels: Path,
    classes: str | None,
    model_path: Path | None,
    backbone: str | None,
    port: int,
    no_browser: bool,
    seed: int,
    jobs: int | None,
) -> None:
    """Label a few photos on a local page, while a model learns from them and predicts the rest.

    PHOTOS is any mix of files and directories, which are searched recursively.
    """
    from veduta.review.server import ReviewServer
    from veduta.review.session import Review

    if not labels.exists():
        output_paths.CSV.convert(labels, None, click.get_current_context())
    validate_directory(labels.parent)
    review = Review(
        photos,
        labels,
        classes=None if classes is None else read_classes(classes),
        model=model_path and options.load_scene_model(model_path),
        backbone=backbone,
        wait=False,
        n_jobs=jobs,
        seed=seed,
    )
    try:
        server = ReviewServer(review, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise click.ClickException(f"port {port} is in use: give another, or none") from error
    photo_count = format_count(len(review.photos), "photo")
    print_status(f"Reviewing {photo_count}. Ctrl-C stops it; open {server.url}")
    if not no_browser:
        webbrowser.open(server.url)
    server.serve_forever()
    print_status(f"{format_count(len(review.labels()), 'label')} in {labels}")
