"""`--copy-to` and `--link-to`: one directory per label, updated by each run without duplicates.

A run moves only managed files: those that veduta placed and no user has moved or edited. It deletes
one only if the same photo remains in the sorted directory, or if it is a link to a changed photo.
"""

import os
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from veduta.data import provenance
from veduta.data.manifest import (
    MANIFEST_NAME,
    UNSURE_DIRECTORY_NAME,
    ManifestEntry,
    scan_sorted_directory,
)
from veduta.files.atomic import open_atomic, path_exists
from veduta.files.digests import digest_file
from veduta.files.paths import make_absolute
from veduta.files.permissions import restrict_access
from veduta.images.formats import DecodeOptions
from veduta.images.loading import load_photo
from veduta.runtime.errors import DataError, PhotoError
from veduta.tables.class_names import MISSING_LABELS, normalise_class_name
from veduta.tables.predictions import PredictionRow

# Enough pixels to distinguish two shots of a scene, and fast to decode from a large JPEG.
_COMPARISON_OPTIONS = DecodeOptions(min_area=256 * 256)


class ClassDirectories:
    """A context manager that places `photos` at `root_directory/label/sub-directory/name`.

    The sub-directory is relative to the common directory of `search_paths`, so sites are preserved
    and become groups in training. `is_same_model` states that the model of `classes` also produced
    any files that are already there.
    """

    def __init__(
        self,
        root_directory: Path,
        search_paths: Sequence[Path],
        photos: Iterable[Path],
        classes: Collection[str],
        *,
        link: bool,
        is_same_model: bool,
    ) -> None:
        self._root_directory, self._classes = root_directory, classes
        self._uses_links, self._is_same_model = link, is_same_model
        self._photos_by_warning: dict[str, list[Path]] = defaultdict(list)
        parts = [
            make_absolute(path if path.is_dir() else path.parent).parts for path in search_paths
        ]
        self._common_depth = max(1, len(os.path.commonprefix(parts)))  # noqa: RUF071
        self._had_manifest = path_exists(root_directory / MANIFEST_NAME)
        self._entries = _scan_without_originals(root_directory, search_paths)
        self._removed_entries: set[ManifestEntry] = set()
        self._latest_by_photo = {entry.photo: entry for entry in self._entries if entry.file}
        self._by_photo_and_digest: dict[tuple[str, str], ManifestEntry] = {}
        # The entries whose original is unknown, or is not among `photos`.
        self._unmatched_by_digest: dict[str, list[ManifestEntry]] = defaultdict(list)
        self._user_placed_by_digest: dict[str, ManifestEntry] = {}
        photo_keys = set(map(self._get_photo_key, photos)) if self._entries else set()
        for entry in self._entries:
            if entry.photo in photo_keys:
                self._by_photo_and_digest[entry.photo, entry.digest] = entry
            else:
                self._unmatched_by_digest[entry.digest].append(entry)
            is_user_placed = entry.file and not (entry.is_managed or entry.is_pseudo_labelled)
            if is_user_placed and self._had_manifest:
                self._user_placed_by_digest[entry.digest] = entry

    def __enter__(self) -> Self:
        self.save_manifest()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.save_manifest()
        for warning, photos in self._photos_by_warning.items() if error_type is None else ():
            warnings.warn(
                f"{self._root_directory}: {warning} ({len(photos):,}, such as {photos[0]})",
                stacklevel=2,
            )

    def add_photo(self, photo: Path, row: PredictionRow) -> None:
        """Place `photo` as its `row` specifies, unless a user has moved or removed its file."""
        photo_key, is_pseudo_labelled = self._get_photo_key(photo), not row.is_user_labelled()
        self._update_modified_photo(photo, photo_key, row.digest)
        entry = self._match_entry(photo, photo_key, row)
        if entry and entry.is_managed and not path_exists(self._root_directory / entry.file):
            self._remove_entry(entry)  # a symbolic link to the photo's former path
            entry = None
        if entry and not entry.file:
            self._photos_by_warning["left out photos that were taken out by hand"].append(photo)
            return
        label = _resolve_class(row.label, self._classes)
        directory = self._get_directory(photo, label or row.guess, not label or row.is_uncertain())
        if entry and not entry.is_managed:
            if self._root_directory / entry.class_directory in (directory, *directory.parents):
                entry.is_pseudo_labelled &= is_pseudo_labelled
            elif not is_pseudo_labelled:
                warning = "kept moves made by hand that the CSV contradicts"
                self._photos_by_warning[warning].append(photo)
            return
        if duplicate := self._user_placed_by_digest.get(row.digest):
            directory = self._get_directory(photo, duplicate.class_directory, is_uncertain=False)
            is_pseudo_labelled = False
        elif entry and is_pseudo_labelled and not entry.is_pseudo_labelled:
            return  # a pseudo-label never replaces a user's label
        if entry and self._get_parent(entry) == directory:
            entry.is_pseudo_labelled = is_pseudo_labelled
        elif entry and not self._is_unmodified(entry):
            self._photos_by_warning["left edited copies under their earlier labels"].append(photo)
        else:
            file = _choose_free_path(directory, photo).relative_to(self._root_directory).as_posix()
            new_entry = ManifestEntry(
                file, row.digest, photo_key, is_pseudo_labelled, is_managed=True, is_pending=True
            )
            self._create_file(photo, new_entry, entry)

    def save_manifest(self) -> None:
        """Rewrite the manifest without its superseded entries, and then the provenance files."""
        entries = [entry for entry in self._entries if entry not in self._removed_entries]
        with open_atomic(self._root_directory / MANIFEST_NAME) as file:
            file.writelines(entry.format_line().encode() for entry in entries)
        digests_by_directory: dict[Path, dict[str, str]] = {}
        for entry in (entry for entry in self._entries if entry.file):
            digests = digests_by_directory.setdefault(self._get_parent(entry), {})
            if entry.is_pseudo_labelled and entry not in self._removed_entries:
                digests[entry.file.rpartition("/")[2]] = entry.digest
        for directory, digests in digests_by_directory.items():
            provenance.save_provenance(self._root_directory, directory, digests)

    def _match_entry(self, photo: Path, photo_key: str, row: PredictionRow) -> ManifestEntry | None:
        """Return the existing entry of `photo`, even if the photo or its file has been moved."""
        entry = self._by_photo_and_digest.get((photo_key, row.digest))
        if not (candidates := self._unmatched_by_digest.get(row.digest)):
            return entry
        predicted_directories = [
            self._get_directory(photo, row.guess, is_uncertain) for is_uncertain in (False, True)
        ]
        candidates.sort(key=lambda other: self._get_parent(other) in predicted_directories)
        match = candidates[-1]
        if entry:
            is_modified = entry.file and not self._is_unmodified(entry)
            if match.photo or match.is_pseudo_labelled or is_modified:
                return entry
            self._remove_entry(entry)  # a user has copied the managed file to another class
        elif not match.photo and (not self._had_manifest or match.is_pseudo_labelled):
            # Without a manifest, a file in its predicted directory is assumed to be managed.
            is_confirmed = row.unsure == "true" and match.class_directory != UNSURE_DIRECTORY_NAME
            match.is_managed = self._get_parent(match) in predicted_directories and not is_confirmed
            match.is_pseudo_labelled = match.is_managed or (
                match.is_pseudo_labelled and not self._is_same_model
            )
        if not (match.photo or match.is_managed):
            self._photos_by_warning["left photos where they already were"].append(photo)
        match.photo = photo_key
        return candidates.pop()

    def _update_modified_photo(self, photo: Path, photo_key: str, digest: str) -> None:
        """If `digest` is new, update the photo's entry. A copy of a different image is preserved,
        because it may be the last one.
        """
        entry = self._latest_by_photo.get(photo_key)
        if not entry or entry.digest == digest:
            return
        if not (file := self._root_directory / entry.file).exists():
            return
        if file.samefile(photo):  # a link has the new content already
            if entry.is_managed and entry.is_pseudo_labelled:
                self._remove_entry(entry)
                return
            self._photos_by_warning["photos changed after a person filed their links"].append(photo)
        elif not _has_same_pixels(file, photo):
            return
        elif self._is_unmodified(entry):
            _copy_photo(photo, file)
        entry.digest = digest
        self._by_photo_and_digest[photo_key, digest] = entry

    def _create_file(
        self, photo: Path, entry: ManifestEntry, old_entry: ManifestEntry | None
    ) -> None:
        """Record the pending `entry`, then move the file of `old_entry`, or else add `photo`."""
        target = self._root_directory / entry.file
        target.parent.mkdir(parents=True, exist_ok=True)
        self._entries.append(entry)
        with (self._root_directory / MANIFEST_NAME).open("a", encoding="utf-8") as manifest:
            manifest.write(entry.format_line())
        if entry.is_pseudo_labelled:
            provenance.append_provenance(self._root_directory, target, entry.digest)
        if old_entry:
            (self._root_directory / old_entry.file).rename(target)
            self._remove_entry(old_entry)
        else:
            (_link_photo if self._uses_links else _copy_photo)(photo, target)
        entry.is_pending = False

    def _remove_entry(self, entry: ManifestEntry) -> None:
        """Also delete its file, and the directories that become empty."""
        if entry.file:
            (self._root_directory / entry.file).unlink(missing_ok=True)
        self._removed_entries.add(entry)
        with suppress(OSError):
            for directory in Path(entry.file).parents[:-1]:
                provenance.remove_empty_directory(self._root_directory / directory)

    def _is_unmodified(self, entry: ManifestEntry) -> bool:
        return entry.is_managed and digest_file(self._root_directory / entry.file) == entry.digest

    def _get_parent(self, entry: ManifestEntry) -> Path:
        return (self._root_directory / entry.file).parent

    def _get_directory(self, photo: Path, label: str, is_uncertain: bool) -> Path:
        return self._root_directory.joinpath(
            UNSURE_DIRECTORY_NAME if is_uncertain else "",
            _sanitise_directory_name(label),
            *make_absolute(photo).parts[self._common_depth : -1],
        )

    def _get_photo_key(self, photo: Path) -> str:
        """Return the value of `ManifestEntry.photo` for `photo`."""
        try:
            return Path(os.path.relpath(photo, self._root_directory)).as_posix()
        except ValueError:  # another Windows drive
            return photo.absolute().as_posix()


def _scan_without_originals(
    root_directory: Path, search_paths: Iterable[Path]
) -> list[ManifestEntry]:
    """Scan `root_directory`, excluding any of `search_paths` that are inside it."""
    entries, resolved_root = scan_sorted_directory(root_directory), root_directory.resolve()
    inner_paths = {
        path.relative_to(resolved_root)
        for path in map(Path.resolve, search_paths)
        if path.is_relative_to(resolved_root)
    }
    if not inner_paths:
        return entries
    originals = {
        entry for entry in entries if inner_paths & {Path(entry.file), *Path(entry.file).parents}
    }
    if sorted_files := [entry.file for entry in originals if entry.photo]:
        raise DataError(
            f"{root_directory / min(sorted_files)} was sorted into {root_directory} already: "
            "give the original photos, or another directory"
        )
    return [entry for entry in entries if entry not in originals]


def _has_same_pixels(first_path: Path, second_path: Path) -> bool:
    try:
        first = load_photo(first_path, _COMPARISON_OPTIONS)
        second = load_photo(second_path, _COMPARISON_OPTIONS)
    except PhotoError:
        return False
    return first.size == second.size and first.pixels.tobytes() == second.pixels.tobytes()


def _resolve_class(label: str, classes: Collection[str]) -> str:
    """Return a user's `label` as spelled in `classes`, or "" for a placeholder such as "?"."""
    if label in classes:
        return label
    if label.lower() in (*MISSING_LABELS, "unsure"):
        return ""
    key = normalise_class_name(label)
    return next((name for name in sorted(classes) if normalise_class_name(name) == key), label)


def _sanitise_directory_name(label: str) -> str:
    """Replace the characters that would make `label` a path, hidden, or invalid on Windows."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$|^$', "_", label)


def _choose_free_path(directory: Path, photo: Path) -> Path:
    path, numbers = directory / photo.name, count(2)
    while os.path.lexists(path):
        path = directory / f"{photo.stem} ({next(numbers)}){photo.suffix}"
    return path


def _link_photo(photo: Path, target: Path) -> None:
    # Hard links need no privileges on Windows, but cannot cross file systems.
    try:
        target.hardlink_to(photo.resolve())
    except OSError:
        target.symlink_to(photo.resolve())


def _copy_photo(photo: Path, target: Path) -> None:
    with (
        restrict_access([photo]),
        photo.open("rb") as source_file,
        open_atomic(target) as target_file,
    ):
        shutil.copyfileobj(source_file, target_file)
    status = photo.stat()
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
