"""Hidden files that list the pseudo-labelled photos of one directory, and are copied with it.

The manifest of a sorted directory is lost when class directories are copied out of it, and these
files then identify the pseudo-labels. Each file's name has the inode numbers of the sorted
directory and of its own. So it is ignored in its original location, where the manifest decides and
deleting the manifest confirms every label, and merging two directories overwrites neither's file.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from veduta.files.atomic import open_atomic
from veduta.files.digests import digest_files
from veduta.runtime.errors import DataError

PROVENANCE_PATTERN = ".veduta-guesses-*.jsonl"


def append_provenance(root_directory: Path, file: Path, digest: str) -> None:
    """Record that `file`, in the sorted directory `root_directory`, is pseudo-labelled."""
    with _get_provenance_path(root_directory, file.parent).open("ab") as provenance:
        provenance.write(_format_line(file.name, digest))


def save_provenance(root_directory: Path, directory: Path, digests: Mapping[str, str]) -> None:
    """Replace the records in `directory` with `digests`, its pseudo-labelled files' by name."""
    if not directory.is_dir():
        return
    path = _get_provenance_path(root_directory, directory)
    content = b"".join(_format_line(name, digest) for name, digest in digests.items())
    if content and not (path.is_file() and path.read_bytes() == content):
        with open_atomic(path) as provenance:
            provenance.write(content)
    for other_path in list(directory.glob(PROVENANCE_PATTERN)):
        if not content or other_path != path:
            other_path.unlink()


def remove_empty_directory(directory: Path) -> None:
    """Remove `directory`, or raise `OSError` if it contains more than provenance files."""
    with os.scandir(directory) as entries:
        is_empty = all(Path(entry.name).match(PROVENANCE_PATTERN) for entry in entries)
    for path in list(directory.iterdir()) if is_empty else ():
        path.unlink()
    directory.rmdir()


def find_copied_pseudo_labels(root_directory: Path, photos: Iterable[Path]) -> set[Path]:
    """Return the `photos` that a provenance file from another sorted directory lists.

    A photo is matched by name, or by digest if it was renamed or moved within its class directory.
    """
    photos_by_directory = defaultdict[Path, dict[str, Path]](dict)
    for photo in photos:
        photos_by_directory[photo.parent][photo.name] = photo
    class_depth = len(root_directory.parts) + 1
    # A directory's photos may all have been moved into its subdirectories.
    for directory in list(photos_by_directory):
        for parent in directory.parents[: max(0, len(directory.parts) - class_depth)]:
            photos_by_directory.setdefault(parent, {})
    pseudo_labelled, unmatched_digests = set[Path](), defaultdict[tuple[str, ...], set[str]](set)
    for directory, photos_by_name in photos_by_directory.items():
        for path in directory.glob(PROVENANCE_PATTERN):
            if path == _get_provenance_path(root_directory, directory):
                continue
            for name, digest in _read_provenance(path):
                if name in photos_by_name:
                    pseudo_labelled.add(photos_by_name[name])
                else:
                    unmatched_digests[directory.parts[:class_depth]].add(digest)
    candidates = [
        photo
        for directory, photos_by_name in photos_by_directory.items()
        if directory.parts[:class_depth] in unmatched_digests
        for photo in photos_by_name.values()
        if photo not in pseudo_labelled
    ]
    return pseudo_labelled.union(
        photo
        for photo, digest in zip(candidates, digest_files(candidates), strict=True)
        if digest in unmatched_digests[photo.parent.parts[:class_depth]]
    )


def _get_provenance_path(root_directory: Path, directory: Path) -> Path:
    location = f"{root_directory.stat().st_ino:x}-{directory.stat().st_ino:x}"
    return directory / PROVENANCE_PATTERN.replace("*", location)


def _format_line(name: str, digest: str) -> bytes:
    return json.dumps({"file": name, "digest": digest}).encode() + b"\n"


def _read_provenance(path: Path) -> list[tuple[str, str]]:
    try:
        # The last line is empty, or was truncated when a run was killed.
        records = map(json.loads, path.read_bytes().split(b"\n")[:-1])
        return [(str(record["file"]), str(record["digest"])) for record in records]
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(
            f"{path} is damaged: restore it, or delete it to count its directory's photos as a "
            "person's"
        ) from error
