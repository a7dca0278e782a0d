"""The patterns of `--exclude`, which apply to every scan and label source of a command."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path, PurePath

from veduta.files.paths import make_absolute, normalise_path
from veduta.runtime.errors import DataError

_patterns: ContextVar[tuple[re.Pattern[str], ...]] = ContextVar("exclusions", default=())


def exclude_paths(patterns: str | Iterable[str]) -> AbstractContextManager[object]:
    """Return a context manager in which `is_excluded` also matches the glob `patterns`."""
    compiled = map(_compile_pattern, [patterns] if isinstance(patterns, str) else patterns)
    return _patterns.set((*_patterns.get(), *compiled))


def is_excluded(path: str | os.PathLike[str]) -> bool:
    """Return whether a pattern matches the last components of `path`, in any letter case."""
    patterns = _patterns.get()
    return bool(patterns) and any(pattern.match(normalise_path(path)) for pattern in patterns)


def is_excluded_under(path: Path, root_directory: Path) -> bool:
    """Return whether `path`, or a parent that does not contain `root_directory`, is excluded."""
    if not _patterns.get():
        return False
    path, root_directory = make_absolute(path), make_absolute(root_directory)
    candidates = (path, *path.parents)
    return any(is_excluded(part) for part in candidates if not root_directory.is_relative_to(part))


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    path = PurePath(pattern)
    if not path.parts:
        raise DataError(f"the exclude pattern {pattern!r} is empty: give a name such as '*.png'")
    is_anchored = path.anchor or path.parts[0] == os.pardir
    text = str(make_absolute(path) if is_anchored else "**" / path)
    expression = glob.translate(
        unicodedata.normalize("NFC", text), recursive=True, include_hidden=True
    )
    return re.compile(expression, re.IGNORECASE)
