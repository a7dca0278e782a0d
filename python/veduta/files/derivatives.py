"""Recognition of the maps and sorted copies that veduta wrote, so that scans can skip them.

Each output directory has a hidden manifest with one JSON object per line, whose `file` is a
derivative and whose `photo` is its original. Both paths are relative to that directory.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath

from veduta.files.atomic import open_atomic
from veduta.files.paths import make_relative

SORTED_MANIFEST_NAME = ".veduta-sorted.jsonl"
MAP_MANIFEST_NAME = ".veduta-maps.jsonl"


@contextmanager
def track_maps(output_directory: Path, map_paths: Mapping[Path, Path]) -> Iterator[None]:
    """Call `record_maps` after the `with` block that writes the maps, even if it fails."""
    try:
        yield
    except BaseException:
        with suppress(OSError):  # it must not hide the first error
            record_maps(output_directory, map_paths)
        raise
    record_maps(output_directory, map_paths)


def record_maps(output_directory: Path, map_paths: Mapping[Path, Path]) -> None:
    """Add the existing `map_paths`, keyed by photo, to the manifest of `output_directory`."""
    manifest_path = output_directory / MAP_MANIFEST_NAME
    relativise = cache(lambda directory: make_relative(directory, output_directory))
    recorded = dict(_read_pairs(manifest_path))
    updated = recorded | {
        path.relative_to(output_directory).as_posix(): (
            relativise(photo.parent) / photo.name
        ).as_posix()
        for photo, path in map_paths.items()
        if path.is_file()
    }
    if updated != recorded:
        with open_atomic(manifest_path) as manifest:
            for file, photo in updated.items():
                manifest.write(json.dumps({"file": file, "photo": photo}).encode() + b"\n")


def find_derivatives(root_directory: Path, files: Sequence[str], *, is_requested: bool) -> set[str]:
    """Return those of `files`, the result of a walk of `root_directory`, that veduta wrote.

    If `is_requested`, the user named `root_directory`, so its own derivatives are returned only if
    it contains originals too.
    """
    directories = {
        directory
        for parent in set(map(os.path.dirname, files))
        for directory in (Path(parent), *Path(parent).parents)
        if len(directory.parts) >= len(root_directory.parts)
    }
    derivatives = set[str]()
    for directory in directories:
        for manifest_name in SORTED_MANIFEST_NAME, MAP_MANIFEST_NAME:
            photos_by_file = dict(_read_pairs(directory / manifest_name))
            has_originals = any(map(_is_inside, photos_by_file.values()))
            if is_requested and directory == root_directory and not has_originals:
                continue
            derivatives.update(str(directory / file) for file, p in photos_by_file.items() if p)
            if photos_by_file and not has_originals:
                derivatives.update(_find_moved_files(directory, photos_by_file, files))
    return derivatives.intersection(files)


def _find_moved_files(
    directory: Path, photos_by_file: Mapping[str, str], files: Sequence[str]
) -> Iterator[str]:
    """Yield the unrecorded `files` in `directory` that have the name of a missing derivative."""
    missing_names = {
        PurePosixPath(file).name
        for file, photo in photos_by_file.items()
        if photo and not os.path.lexists(directory / file)
    }
    for path in map(Path, files if missing_names else ()):
        is_candidate = path.name in missing_names and path.is_relative_to(directory)
        if is_candidate and path.relative_to(directory).as_posix() not in photos_by_file:
            yield str(path)


def _read_pairs(manifest_path: Path) -> Iterator[tuple[str, str]]:
    """Yield each (file, photo). An invalid line is skipped, so its file counts as a photo."""
    with suppress(OSError), manifest_path.open("rb") as manifest:
        for line in manifest:
            match _parse_line(line):
                case {"file": str(file), "photo": str(photo)} if file:
                    yield file, photo


def _parse_line(line: bytes) -> object:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _is_inside(photo: str) -> bool:
    return bool(photo) and not (photo.startswith("../") or Path(photo).anchor)
