"""Jinja template rendering, and the formatting of names and numbers on a page."""

import base64
import hashlib
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from veduta import _native
from veduta.files.atomic import open_atomic
from veduta.files.paths import make_absolute
from veduta.files.permissions import restrict_access
from veduta.images.sources import Photo

type StrPath = str | os.PathLike[str]

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
# Enough for class/site/file.
_MAX_NAME_COMPONENTS = 3


def render_page(template_name: str, /, **variables: Any) -> str:
    """Return the HTML of a template. Values are escaped, and an undefined name raises."""
    return _create_environment().get_template(template_name).render(variables)


def write_page(
    path: StrPath, template_name: str, /, source_photos: Iterable[object] = (), **variables: Any
) -> None:
    """Write the result of `render_page` atomically, no more readable than `source_photos`."""
    content = render_page(template_name, **variables).encode("utf-8", "backslashreplace")
    with restrict_access(source_photos), open_atomic(path) as file:
        file.write(content)


def format_photo_names(photos: Iterable[Photo]) -> list[str]:
    """Name each file by its path relative to the files' common ancestor, which stays private.

    A photo that is not a file is named by its position, from 1.
    """
    split_paths = [
        os.path.split(photo) if isinstance(photo, str | os.PathLike) else None for photo in photos
    ]
    components = {
        directory: make_absolute(Path(directory)).parts
        for directory in {directory for directory, _ in filter(None, split_paths)}
    }
    common_length = len(os.path.commonprefix(list(components.values())))  # noqa: RUF071

    def format_name(directory: str, file_name: str) -> str:
        # A path relative to the root or to /home would reveal as much as an absolute path.
        parents = components[directory][common_length:] if common_length > 2 else ()
        return "/".join((*parents, file_name)[-_MAX_NAME_COMPONENTS:])

    return [
        format_name(*split_path) if split_path else f"photo {position}"
        for position, split_path in enumerate(split_paths, 1)
    ]


def format_percentage(fraction: float | None, decimals: int = 0) -> str:
    """Format `fraction` as a percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    if fraction is None:
        return "–"
    resolution = 0.01 / 10**decimals
    if 0 < fraction < resolution / 2:
        return f"<{resolution:.{decimals}%}"
    if 1 - resolution / 2 <= fraction < 1:
        return f">{1 - resolution:.{decimals}%}"
    return f"{fraction:.{decimals}%}"


def format_signed(value: float, decimals: int = 2) -> str:
    """Format `value` with a plus sign or a Unicode minus sign."""
    return f"{value:+z.{decimals}f}".replace("-", "−")


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (_TEMPLATE_DIRECTORY / "script.js").read_text("utf-8")
    environment.globals.update(
        style=(_TEMPLATE_DIRECTORY / "style.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=_native.__version__,
    )
    environment.filters.update(
        percent=format_percentage, signed=format_signed, commas="{:,}".format
    )
    return environment
