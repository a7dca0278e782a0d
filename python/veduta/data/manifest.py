"""The manifest of a sorted directory: which files veduta placed, and which a user did.

It is a hidden file in the root directory, with one JSON object per line. An entry is appended
before its file is created, so a killed run never leaves a pseudo-label that looks like a user's.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veduta.data.provenance import find_copied_pseudo_labels
from veduta.files.atomic import path_exists
from veduta.files.derivatives import SORTED_MANIFEST_NAME
from veduta.files.digests import digest_files
from veduta.files.discovery import is_directory, list_entries, list_images
from veduta.files.tracking import TrackedFile, compare_files
from veduta.runtime.errors import DataError

MANIFEST_NAME = SORTED_MANIFEST_NAME
UNSURE_DIRECTORY_NAME = "_unsure"


@dataclass(eq=False)
class ManifestEntry:
    """A `file` in the sorted directory and its original `photo`, both relative to the root.

    `file` is "" if a user removed it, and `photo` is "" until the original is known. `is_managed`
    means that veduta placed the file and no user moved it. If `is_pending`, it may not exist yet.
    """

    file: str
    digest: str
    photo: str = ""
    is_pseudo_labelled: bool = False
    is_managed: bool = False
    is_pending: bool = False

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> ManifestEntry:
        return cls(
            fields["file"],
            fields["digest"],
            photo=fields.get("photo", ""),
            is_pseudo_labelled=fields.get("guessed", False),
            is_managed=fields.get("ours", False),
            is_pending=fields.get("pending", False),
        )

    def format_line(self) -> str:
        fields = {
            "file": self.file,
            "digest": self.digest,
            "photo": self.photo,
            "guessed": self.is_pseudo_labelled,
            "ours": self.is_managed,
            "pending": self.is_pending,
        }
        return json.dumps(fields) + "\n"

    @property
    def class_directory(self) -> str:
        """The first component of `file`: a class, or `UNSURE_DIRECTORY_NAME`."""
        return self.file.partition("/")[0]


def is_manifest_missing(root_directory: Path) -> bool:
    """Return whether `root_directory` has the layout that veduta writes, but no manifest."""
    unsure_directory = root_directory / UNSURE_DIRECTORY_NAME
    if (root_directory / MANIFEST_NAME).exists() or not unsure_directory.is_dir():
        return False
    return any(map(is_directory, list_entries(unsure_directory)))


def scan_sorted_directory(root_directory: Path) -> list[ManifestEntry]:
    """Return an entry for each photo in `root_directory`, and for each that a user removed."""
    recorded = _read_manifest(root_directory / MANIFEST_NAME)
    files = [path.relative_to(root_directory).as_posix() for path in list_images(root_directory)]
    existing = {
        entry.file: entry
        for entry in recorded
        if entry.file and os.path.lexists(root_directory / entry.file)
    }
    # A run that is killed during a move leaves two entries for one photo.
    existing_keys = {(entry.photo, entry.digest) for entry in existing.values()}
    # Newest first, so that a moved file is matched to the latest entry with its content.
    missing = [
        entry
        for entry in reversed(recorded)
        if not entry.is_pending and (entry.photo, entry.digest) not in existing_keys
    ]
    untracked_files = [file for file in files if file not in existing]
    digests = digest_files([root_directory / file for file in untracked_files])
    changes = compare_files(
        [TrackedFile(entry.file, entry.digest) for entry in missing],
        list(map(TrackedFile, untracked_files, digests, strict=True)),
    )
    pseudo_labelled_paths = {root_directory / file for file in untracked_files}
    if not is_manifest_missing(root_directory):
        pseudo_labelled_paths = find_copied_pseudo_labels(root_directory, pseudo_labelled_paths)
    untracked = [
        ManifestEntry(
            file, digest, is_pseudo_labelled=root_directory / file in pseudo_labelled_paths
        )
        for file, digest in zip(untracked_files, digests, strict=True)
    ]
    recorded_classes = {entry.class_directory for entry in recorded}
    for missing_index, untracked_index in changes.moved.items():
        previous, current = missing[missing_index], untracked[untracked_index]
        # Renaming a file, or its whole class directory, does not confirm its label.
        is_rename = current.class_directory == previous.class_directory or not (
            current.class_directory in recorded_classes
            or (root_directory / previous.class_directory).exists()
        )
        current.photo = previous.photo
        current.is_pseudo_labelled = (
            previous.is_pseudo_labelled
            and is_rename
            and previous.class_directory != UNSURE_DIRECTORY_NAME
        )
    for entry in existing.values():
        entry.is_pending = False
    # If every file was removed, the user intends the directory to be filled again.
    deleted = [missing[index] for index in reversed(changes.deleted)] if files else []
    removals = [ManifestEntry("", entry.digest, entry.photo) for entry in deleted if entry.photo]
    return [*existing.values(), *untracked, *removals]


def _read_manifest(path: Path) -> list[ManifestEntry]:
    """Return the entries at `path`, except those whose files are outside the root directory."""
    if not path_exists(path):
        return []
    try:
        # The last line is empty, or was truncated when a run was killed.
        lines = path.read_text("utf-8").split("\n")[:-1]
        entries = [ManifestEntry.from_fields(json.loads(line)) for line in lines]
        return [
            entry
            for entry in entries
            if not (Path(entry.file).anchor or ".." in Path(entry.file).parts)
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(
            f"{path} is damaged: restore it, or delete it to count every photo as a person's"
        ) from error
