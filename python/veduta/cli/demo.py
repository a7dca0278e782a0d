import tempfile
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np
from PIL import Image

from veduta.cli import options
from veduta.cli.console import print_line
from veduta.files.atomic import open_atomic
from veduta.model.scene import bundled
from veduta.pipelines.outputs import validate_outputs
from veduta.report.explanation import explanation_report
from veduta.report.rendering import format_percentage
from veduta.runtime.errors import DataError
from veduta.sketch_tokens.model import contours

_CREDIT = (
    "Photo by danielbuechele (flickr.com/photos/danielbuechele/6061409035), under CC BY 2.0 "
    "(creativecommons.org/licenses/by/2.0), as shipped with scikit-learn. The overlays are added."
)
_FILE_DESCRIPTIONS = {
    "evidence.html": "open this in a browser to see why",
    "evidence.png": "the same as one picture",
    "contours.png": "its contours",
}
_NEXT_STEPS = """
Try next:
  veduta explain PHOTO.jpg -o why.html       the evidence for a photo of yours
  veduta map PHOTOS -o maps                  their sky, greenery, water and buildings

To sort photos into classes of your own, start from:
  veduta train DIR -o mine.veduta            labelled photos, one subdirectory per class
  veduta sort PHOTOS --classes "a,b"         the names of the classes alone
  veduta review PHOTOS --labels mine.csv     a few minutes at a page of thumbnails"""


@click.command("demo")
@click.option(
    "-o", "--output", type=options.PATH, default="veduta-demo", show_default=True, metavar="DIR",
    help="The output directory.",
)  # fmt: skip
@options.jobs
@options.overwrite
def command(output: Path, jobs: int | None, overwrite: bool) -> None:
    """Classify and explain a real photo with the bundled models, and draw its contours."""
    photo, model = find_sample_photo(), bundled()
    explanation = model.explain(photo)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        explanation_report(model, [photo], directory / "evidence.html", credit=_CREDIT, n_jobs=jobs)
        explanation.save_png(directory / "evidence.png")
        strengths = np.rint(255 * contours(photo, n_jobs=jobs)).astype(np.uint8)
        Image.fromarray(strengths).save(directory / "contours.png")
        files = {output / path.name: path.read_bytes() for path in sorted(directory.iterdir())}
    # An earlier run's files are identical, so only files from elsewhere need --overwrite.
    changed_files = {
        path: content
        for path, content in files.items()
        if not (path.is_file() and path.read_bytes() == content)
    }
    validate_outputs(changed_files, overwrite=overwrite)
    for path, content in changed_files.items():
        with open_atomic(path) as file:
            file.write(content)

    confidence = f"{format_percentage(explanation.confidence)} confident"
    click.echo(
        f"The photo is of a pagoda above a lake. The bundled model knows {len(model.classes)} "
        f"kinds of place,\nand chooses {explanation.label} ({confidence}"
        f"{', but unsure' if explanation.unsure else ''}), then {explanation.runner_up}.\n"
    )
    for name, description in _FILE_DESCRIPTIONS.items():
        path_column = f"  {output / name}".ljust(len(str(output)) + 19)
        print_line(path_column + description)
    click.echo(f"\n{_CREDIT}\n{_NEXT_STEPS}")


def find_sample_photo() -> Path:
    """Return the path of scikit-learn's china.jpg, without the second that importing it takes."""
    spec = find_spec("sklearn")
    for directory in (spec and spec.submodule_search_locations) or ():
        if (photo := Path(directory, "datasets", "images", "china.jpg")).is_file():
            return photo
    raise DataError(
        "the demo's photo comes with scikit-learn, and is missing: reinstall that, "
        "or run 'veduta explain' on a photo of your own"
    )
