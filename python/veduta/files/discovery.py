"""Recursive search for photos, without the files that operating systems and programs add."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from veduta.files.atomic import path_exists
from veduta.files.derivatives import find_derivatives
from veduta.files.exclusion import exclude_paths, is_excluded
from veduta.files.paths import make_absolute
from veduta.files.signatures import PHOTO_SUFFIXES, SIGNATURE_LENGTH, detect_format
from veduta.runtime.errors import DataError

# The recycle bins, snapshots and thumbnail caches of operating systems, NAS devices and cameras.
_EXCLUDED_NAMES = frozenset({
    "#recycle", "#snapshot", "$recycle.bin", "@__thumb", "@eadir", "@recently-snapshot", "@recycle",
    "@sharebin", "@sharesnap", "@tmp", "@transcode", "__macosx", "__pycache__", "lost+found",
    "network trash folder", "recycler", "system volume information", "temporary items", "trashbox",
    "thmbnl", "~snapshot", "~snapshots",
})  # fmt: skip
_ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")
# Lightroom's directories of previews.
_PREVIEW_CACHE_SUFFIXES = (".lrdata", ".lrcat-data")
# The bundles of Photos, iPhoto, Aperture and Capture One, and their directories of originals.
_LIBRARY_SUFFIXES = (
    ".photoslibrary", ".photolibrary", ".migratedphotolibrary", ".aplibrary", ".migratedaplibrary",
    ".cocatalog",
)  # fmt: skip
_LIBRARY_ORIGINALS_NAMES = ("originals", "masters")
# Sidecars with an image's signature: previews, and GDAL's overviews and masks.
_SIDECAR_SUFFIXES = (".thm", ".thumb", ".cot", ".ovr", ".msk")
_VIDEO_SUFFIXES = frozenset({
    ".3g2", ".3gp", ".asf", ".avi", ".flv", ".insv", ".lrv", ".m2ts", ".m4v", ".mkv", ".mov",
    ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".vob", ".webm", ".wmv",
})  # fmt: skip
UNSUPPORTED_MEDIA_SUFFIXES = _VIDEO_SUFFIXES | {
    ".aac", ".ai", ".dcm", ".dcr", ".dds", ".ecw", ".emf", ".eps", ".erf", ".fits", ".flac", ".hdr",
    ".ico", ".img", ".jxr", ".kdc", ".m4a", ".mos", ".mp3", ".mrw", ".ntf", ".ogg", ".pdf", ".psb",
    ".qoi", ".rwl", ".sid", ".sr2", ".srf", ".svg", ".wav", ".wmf", ".xcf",
}  # fmt: skip
# Formats whose signatures are so short that text files begin with them too.
_AMBIGUOUS_FORMATS = ("BMP", "PPM")


def find_photos(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    exclude: str | Iterable[str] = (),
) -> list[Path]:
    """List each given file, and the photos under each given directory, without duplicates.

    A directory is searched in order of name. A file in it is a photo if it has an image format's
    suffix or signature, even if it cannot be decoded. Hidden files, recycle bins, snapshots,
    sidecars and photo libraries' previews are skipped. So are videos, other unsupported media, and
    the maps and sorted copies that veduta wrote among the photos; warnings count those.

    Parameters
    ----------
    paths : path or iterable of paths
        Files, and directories to search recursively.
    exclude : str or iterable of str
        Glob patterns of files and directories to skip, such as "*.png" or "2019/drafts". Each is
        matched against the last components of a path, in any letter case.

    Returns
    -------
    list of Path
        The photos. Each path begins with the element of `paths` under which it was found.

    Raises
    ------
    DataError
        If a path does not exist.

    Examples
    --------
    >>> photos = veduta.find_photos("labelled")
    >>> len(photos), photos[0].parent.name
    (36, 'level')
    """
    with exclude_paths(exclude):
        search_paths = map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths)
        return collect_photos(search_paths, is_requested=True)


def collect_photos(search_paths: Iterable[Path], *, is_requested: bool) -> list[Path]:
    """Implement `find_photos`. `is_requested` is as in `find_derivatives`."""
    photos, derivatives, media = dict[str, None](), set[str](), set[str]()

    def select_photo(entry: os.DirEntry[str]) -> bool:
        is_selected = is_photo(entry)
        if not is_selected and _get_suffix(entry.name) in UNSUPPORTED_MEDIA_SUFFIXES:
            media.add(entry.path)
        return is_selected

    for path in search_paths:
        if not path_exists(path, follow_symlinks=False):
            raise DataError(f"{path} does not exist: check the path")
        if path.name and is_excluded(path):
            continue
        if path.is_dir():
            files = list(walk_files(path, select_photo, is_excluded))
            derivatives |= (skipped := find_derivatives(path, files, is_requested=is_requested))
            photos.update((file, None) for file in files if file not in skipped)
        else:
            photos[str(path)] = None
    videos = {file for file in media if _get_suffix(file) in _VIDEO_SUFFIXES}
    for description, skipped in (
        ("videos", videos),
        ("other unsupported media", media - videos),
        ("maps and sorted copies that veduta wrote", derivatives),
    ):
        if skipped := skipped - photos.keys():
            message = f"left out {description} ({len(skipped):,}, such as {min(skipped)})"
            warnings.warn(message, stacklevel=2)
    return [Path(path) for path in photos]


def require_photos(paths: Sequence[Path]) -> list[Path]:
    """Return `find_photos(paths)`, or raise `DataError` if there are none."""
    if not (photos := find_photos(paths)):
        raise build_no_photos_error(paths)
    return photos


def list_images(path: Path) -> list[Path]:
    """Like `find_photos(path)`, but with veduta's own outputs, and without applying `--exclude`."""
    if not path_exists(path, follow_symlinks=False):
        raise DataError(f"{path} does not exist: check the path")
    return list(map(Path, walk_files(path, is_photo))) if path.is_dir() else [path]


def build_no_photos_error(paths: Sequence[Path], hint: str = "check the path") -> DataError:
    """Return the error for directories without photos. An archive in them overrides `hint`."""
    archives = (
        archive
        for directory in paths
        for archive in walk_files(directory, lambda entry: is_archive(entry.name))
    )
    if archive := next(archives, None):
        hint = f"unpack the archives first, such as {archive}"
    return DataError(f"no photos in {', '.join(map(str, paths))}: {hint}")


def walk_files(
    root_directory: Path,
    predicate: Callable[[os.DirEntry[str]], bool],
    is_pruned: Callable[[str], bool] = lambda path: False,
) -> Iterator[str]:
    """Yield the files under `root_directory` that satisfy `predicate`, depth first and by name.
    Files and directories for which `is_pruned` is true are skipped.
    """
    visited = {root_directory.resolve()}
    stack = list_entries(root_directory)[::-1]
    while stack:
        entry = stack.pop()
        if is_pruned(entry.path):
            continue
        if not is_directory(entry):
            if predicate(entry):
                yield entry.path.removeprefix(os.curdir + os.sep)
        elif (resolved_path := Path(entry.path).resolve()) not in visited:
            visited.add(resolved_path)
            try:
                stack += list_entries(entry.path)[::-1]
            except OSError as error:
                warnings.warn(f"directory {entry.path} is left out: {error.strerror}", stacklevel=3)


def list_entries(directory: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` by name, without hidden files, bins and previews."""
    with os.scandir(directory) as iterator:
        entries = sorted(filter(_is_included, iterator), key=attrgetter("name"))
    if make_absolute(directory).suffix.lower() in _LIBRARY_SUFFIXES:
        return [entry for entry in entries if entry.name.lower() in _LIBRARY_ORIGINALS_NAMES]
    return entries


def is_directory_empty(directory: Path) -> bool:
    """Return whether `list_entries(directory)` is empty, reading only up to its first entry."""
    with os.scandir(directory) as entries:
        return not any(map(_is_included, entries))


def is_directory(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a directory, or a link to one that is not its own ancestor."""
    try:
        if not entry.is_dir():
            return False
    except OSError:  # a link to itself
        return False
    path = Path(entry.path)
    return not (entry.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()))


def is_photo(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry`, which is not a directory, has an image suffix or signature."""
    if has_photo_suffix(entry.name):
        return True
    path = Path(entry.path)
    try:
        if not entry.is_file() or path.suffix.lower() in _SIDECAR_SUFFIXES:
            if entry.is_symlink() and not path.exists():
                warnings.warn(f"{path} is a link to nothing, and is left out", stacklevel=2)
            return False
        with path.open("rb") as file:
            signature = file.read(SIGNATURE_LENGTH)
    except OSError as error:
        warnings.warn(f"{path} is left out: {error.strerror}", stacklevel=2)
        return False
    return detect_format(signature) not in (None, *_AMBIGUOUS_FORMATS)


def has_photo_suffix(file_name: str) -> bool:
    return _get_suffix(file_name) in PHOTO_SUFFIXES


def is_archive(file_name: str) -> bool:
    return file_name.lower().endswith(_ARCHIVE_SUFFIXES)


def _get_suffix(file_name: str) -> str:
    return file_name[file_name.rfind(".") :].lower()


def _is_included(entry: os.DirEntry[str]) -> bool:
    name = entry.name.lower()
    return not (name[0] == "." or name in _EXCLUDED_NAMES or name.endswith(_PREVIEW_CACHE_SUFFIXES))
