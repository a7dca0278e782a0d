"""Escaping of CSV cells, so that a spreadsheet never evaluates one as a formula."""

import os
import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from veduta.files.paths import make_relative

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n", " ")
# What `backslashreplace` writes for a byte of a file name that is not valid UTF-8.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


def escape_text(text: str) -> str:
    """Prefix `text` with an apostrophe if it could be a formula."""
    return f"'{text}" if text.lstrip("'").startswith(_FORMULA_PREFIXES) else text


def unescape_text(cell: str) -> str:
    return cell.removeprefix("'") if cell.lstrip("'").startswith(_FORMULA_PREFIXES) else cell


def escape_path(path: str) -> str:
    """Return `path` with forward slashes. If it could be a formula it gets the prefix "./", with
    which it remains a valid path.
    """
    path = path.replace(os.sep, "/").encode("utf-8", "backslashreplace").decode()
    return f"./{path}" if path.startswith((*_FORMULA_PREFIXES, "'")) else path


def unescape_path(cell: str) -> str:
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), cell)


def format_path_cells(paths: Iterable[Path], base_directory: Path | None) -> list[str]:
    """Return each of `paths` escaped, and relative to `base_directory` unless that is `None`."""

    @cache
    def format_prefix(directory: str) -> str:
        path = Path(directory)
        path = path if base_directory is None else make_relative(path, base_directory)
        return str(path / "_")[:-1]  # with a trailing separator, and "" for "."

    return [
        escape_path(format_prefix(directory) + name)
        for directory, name in map(os.path.split, paths)
    ]


def format_fraction_column_names(
    classes: Iterable[str], reserved_names: Collection[str]
) -> list[str]:
    """Return a column name per class. One of `reserved_names`, such as "path", gets a suffix."""
    return [
        escape_text(f"{name} share" if name.lower() in reserved_names else name) for name in classes
    ]
