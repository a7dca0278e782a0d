"""Path normalisation, for comparing paths and for storing them relative to an output."""

import os
import unicodedata
from pathlib import Path


def make_absolute(path: str | os.PathLike[str]) -> Path:
    """Return `path` as an absolute path without "..". Symbolic links are not followed."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def normalise_path(path: str | os.PathLike[str]) -> str:
    """Return a comparison key that is equal for every spelling of `path`.

    The key is absolute, in Unicode form NFC, and on Windows in lower case. Symbolic links are not
    followed, so a link and its target have different keys.
    """
    return unicodedata.normalize("NFC", os.path.normcase(os.path.abspath(path)))  # noqa: PTH100


def make_relative(directory: Path, base_directory: Path) -> Path:
    """Return a path to `directory` from `base_directory`, or an absolute one if there is none."""
    try:
        lexical_path = os.path.relpath(directory, base_directory)
        # From a linked directory, ".." leads to the parent of the link's target.
        if (base_directory / lexical_path).resolve() == directory.resolve():
            return Path(lexical_path)
        return Path(os.path.relpath(directory.resolve(), base_directory.resolve()))
    except ValueError:  # another Windows drive
        return directory.absolute()
