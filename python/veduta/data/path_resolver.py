"""Resolution of the photo names in a label file, such as paths from other machines or URLs.

A name that exists as written resolves to that file. Others are matched by their trailing
components, ignoring letter case and Unicode form, in an index of the root that is built lazily.
"""

import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from veduta.files.discovery import build_no_photos_error, has_photo_suffix, walk_files
from veduta.runtime.errors import DataError
from veduta.tables.escaping import unescape_path

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_ABSOLUTE_PATH = re.compile(r"[/\\~]|[a-z]:[/\\]", re.IGNORECASE)
# Label Studio prefixes the name of an uploaded file with eight random hexadecimal digits.
_UPLOAD_NAME = re.compile(r"([0-9a-f]{8})-(.+)")


class _IndexedFile(NamedTuple):
    """A photo's `path`, and the case-folded `parts` of its path relative to the root."""

    path: str
    parts: tuple[str, ...]


class _Match(NamedTuple):
    """The `files` whose last `depth` parts equal those of a name, shallowest first.

    If `is_upload`, they match only without the name's upload prefix.
    """

    depth: int
    files: list[_IndexedFile]
    is_upload: bool = False


class PathResolver:
    """Resolves names to the photos under the directory `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._get_index = cache(self._build_index)

    def is_resolvable(self, name: str) -> bool:
        """Return whether `name` matches at least one photo."""
        return bool(
            name.strip() and (self.resolve_literal(name) or self._find_match(split_name(name)))
        )

    def resolve_literal(self, name: str) -> Path | None:
        """Return the file whose path is exactly `name`, with either kind of slash."""
        for spelling in dict.fromkeys((unescape_path(name), _clean_name(name))):
            path = self.root / spelling
            if os.path.lexists(path) and (has_photo_suffix(spelling) or path.is_file()):
                return path
        return None

    def find_paths(self, names: Sequence[str], origins: Sequence[str]) -> list[Path | None]:
        """Like `resolve_names`, but an unresolved name gives `None`, and is not reported."""
        paths = [self.resolve_literal(name) for name in names]
        if None in paths:
            self._resolve_remaining(paths, names, origins)
        return paths

    def resolve_names(self, names: Sequence[str], origins: Sequence[str]) -> list[Path]:
        """Return the file for each of `names`. `origins` locate them in messages.

        An unresolved name stays as written, to be reported as unreadable later. Raises `DataError`
        if a name is ambiguous, or if none resolves.
        """
        paths = self.find_paths(names, origins)
        unresolved_rows = [row for row, path in enumerate(paths) if path is None]
        hints = ((row, self._describe_near_match(names[row])) for row in unresolved_rows)
        row, hint = next(((row, hint) for row, hint in hints if hint), (0, ""))
        if len(unresolved_rows) == len(names):
            raise DataError(
                f"{origins[row]}: none of the photos is found, such as {names[row]!r}: "
                + (hint or self._describe_missing_name(names[row]))
            )
        if hint:
            warnings.warn(f"{origins[row]}: {names[row]!r} is not found: {hint}", stacklevel=2)
        return [
            path or self.root / _clean_name(name) for path, name in zip(paths, names, strict=True)
        ]

    def _resolve_remaining(
        self, paths: list[Path | None], names: Sequence[str], origins: Sequence[str]
    ) -> None:
        """Fill in the None entries of `paths` from the index.

        Cameras reuse file names, so a file of the same name in another directory is never used.
        """
        name_parts = [split_name(name) for name in names]
        named_directories = {directory for parts in name_parts for directory in parts[:-1]}
        literal_parents = {name_parts[row][:-1] for row, path in enumerate(paths) if path}
        literal_paths = {str(path) for path in paths if path}
        matches_by_path: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for row, parts in enumerate(name_parts):
            if paths[row] or not (match := self._find_match(parts)):
                continue
            file, depth = match.files[0], match.depth
            if match.is_upload:  # its directories are the server's, and its prefix identifies it
                parts, name_parts[row] = parts[-1:], (parts[-1], "")
            name_has_prefix, file_has_prefix = len(parts) > depth, len(file.parts) > depth
            if name_has_prefix and parts[-depth - 1] in self._directory_names:
                continue  # the named directory exists, without this file
            if file_has_prefix and parts[:-1] in literal_parents:
                continue  # other names in its directory resolve literally
            is_elsewhere = file_has_prefix or file.path in literal_paths
            if name_has_prefix and is_elsewhere and not _is_absolute(names[row]):
                continue  # only the directories of another machine are expected to differ
            if name_has_prefix and file_has_prefix and file.parts[-depth - 1] in named_directories:
                continue  # the table refers to the file's directory by its real name
            if len(match.files) > 1 and (
                file_has_prefix or match.is_upload or len(match.files[1].parts) == depth
            ):
                raise DataError(
                    f"{origins[row]}: {names[row]!r} fits both {file.path} and "
                    f"{match.files[1].path}; write its directory and suffix, or narrow --root"
                )
            matches_by_path[file.path].append((depth, row))
        for path, matches in matches_by_path.items():
            max_depth = max(depth for depth, _ in matches)
            rows = [row for depth, row in matches if depth == max_depth]
            for row in rows:
                if name_parts[row][:-1] != name_parts[rows[0]][:-1]:
                    raise DataError(
                        f"{origins[row]}: {names[row]!r} and {names[rows[0]]!r} both fit only "
                        f"{path}; give the parent of all their directories with --root"
                    )
                paths[row] = Path(path)

    def _find_match(self, parts: tuple[str, ...]) -> _Match | None:
        if not parts:
            return None
        index = self._get_index(has_suffix=has_photo_suffix(parts[-1]))
        for depth in range(len(parts), 0, -1):
            if files := index.get("/".join(parts[-depth:])):
                return _Match(depth, files)
        upload = _UPLOAD_NAME.fullmatch(parts[-1])
        # Elsewhere than in the upload directory, eight decimal digits are probably a date.
        if upload and ("upload" in parts or not upload[1].isdigit()):
            files = self._files_by_upload_name.get(upload[2], [])
            return _Match(1, files, is_upload=True) if files else None
        return None

    def _build_index(self, *, has_suffix: bool) -> dict[str, list[_IndexedFile]]:
        """Return the files by each trailing sequence of their parts, with or without the suffix."""
        index = defaultdict(list)
        for file in self._files:
            *directories, name = file.parts
            key = name if has_suffix else _remove_suffix(name)
            index[key].append(file)
            for directory in reversed(directories):
                index[key := f"{directory}/{key}"].append(file)
        return index

    @cached_property
    def _files(self) -> list[_IndexedFile]:
        root_depth = len(self.root.parts)
        files = (
            _IndexedFile(path, tuple(map(fold_case, Path(path).parts[root_depth:])))
            for path in walk_files(self.root, lambda entry: has_photo_suffix(entry.name))
        )
        return sorted(files, key=lambda file: len(file.parts))

    @cached_property
    def _files_by_upload_name(self) -> dict[str, list[_IndexedFile]]:
        """The files by name, both as it is and as Django sanitises it for Label Studio."""
        index = defaultdict(list)
        for file in self._files:
            name = file.parts[-1]
            for key in {name, re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))}:
                index[key].append(file)
        return index

    @cached_property
    def _directory_names(self) -> set[str]:
        return {directory for file in self._files for directory in file.parts[:-1]}

    @cached_property
    def _files_by_fuzzy_key(self) -> dict[str, _IndexedFile]:
        return {_compute_fuzzy_key(file.parts[-1]): file for file in reversed(self._files)}

    def _describe_near_match(self, name: str) -> str:
        """Return how a similar file differs from the unresolved `name`, or "" if there is none."""
        if not (parts := split_name(name)):
            return ""
        if match := self._find_match(parts[-1:]):
            return f"{match.files[0].path} is in another directory; correct the path, or --root"
        if not (file := self._files_by_fuzzy_key.get(_compute_fuzzy_key(parts[-1]))):
            return ""
        has_same_stem = _remove_suffix(file.parts[-1]) == _remove_suffix(parts[-1])
        difference = "suffix" if has_same_stem else "leading zeros, spaces or punctuation"
        return f"{file.path} differs in its {difference}; correct the names"

    def _describe_missing_name(self, name: str) -> str:
        if _URL.match(name.strip()):
            return (
                "veduta fetches no URL; download the photos, and give their directory with --root"
            )
        if not self._files:
            hint = "give the directory that its paths start from with --root"
            return str(build_no_photos_error([self.root], hint))
        prefix = "it is an absolute path, perhaps from another machine, and " * _is_absolute(name)
        return (
            f"{prefix}the photos in {self.root} have other names, such as {self._files[0].path}; "
            "give the right directory with --root, or the right column with --path-column"
        )


def fold_case(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case or Unicode form."""
    return unicodedata.normalize("NFC", name.casefold())


def split_name(name: str) -> tuple[str, ...]:
    """Return the case-folded components of `name`, a path or URL, without "." and ".."."""
    name = _clean_name(unescape_path(name))
    if _URL.match(name) or "?" in name:
        # A URL names its file either before the query or, as in Label Studio, inside it.
        fields = re.split("[?&=#]", name)
        name = unquote(next(filter(has_photo_suffix, fields), fields[0]))
    return tuple(part for part in fold_case(name).split("/") if part not in ("", ".", ".."))


def includes_directory(name: str, directory: str) -> bool:
    """Return whether the path `name` is absolute, or already has `directory` among its parents."""
    if _is_absolute(name):
        return True
    return f"/{'/'.join(split_name(directory))}/" in f"/{'/'.join(split_name(name))}"


def _is_absolute(name: str) -> bool:
    """Return whether `name` is a URL, or an absolute path on any platform."""
    return bool(_URL.match(name := _clean_name(name)) or _ABSOLUTE_PATH.match(name))


def _clean_name(name: str) -> str:
    return name.strip().strip('"').replace("\\", "/")


def _remove_suffix(name: str) -> str:
    return name.rpartition(".")[0] if has_photo_suffix(name) else name


def _compute_fuzzy_key(name: str) -> str:
    """Remove what exports and spreadsheets often change: suffix, leading zeros and punctuation."""
    return re.sub(r"\.0$|(?<!\d)0+(?=\d)|[\W_]", "", _remove_suffix(name))
