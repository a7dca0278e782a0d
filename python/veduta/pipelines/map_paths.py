"""Output paths for one image per photo: its sub-directory and stem, extended on a collision."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from veduta.files.discovery import build_no_photos_error, find_photos
from veduta.files.paths import make_absolute


def assign_map_paths(
    search_paths: Sequence[Path],
    output_directory: Path,
    choose_suffix: Callable[[Path], str] = lambda photo: ".png",
) -> dict[Path, Path]:
    """Return a unique path in `output_directory` for each photo in `search_paths`, by photo."""
    relative_paths = _find_relative_paths(search_paths, output_directory)
    candidates = [
        _generate_names(photo, relative_path, photo_number, choose_suffix(photo))
        for photo_number, (photo, relative_path) in enumerate(relative_paths.items(), 1)
    ]
    names = list(map(next, candidates))
    while True:
        # Some file systems ignore case.
        keys = [str(name).casefold() for name in names]
        key_counts = Counter(keys)
        if len(key_counts) == len(names):
            break
        names = [
            next(alternatives) if key_counts[key] > 1 else name
            for name, key, alternatives in zip(names, keys, candidates, strict=True)
        ]
    return {
        photo: output_directory / name for photo, name in zip(relative_paths, names, strict=True)
    }


def _find_relative_paths(search_paths: Sequence[Path], output_directory: Path) -> dict[Path, Path]:
    """Return each photo's path relative to the directory in which it was found, by photo."""
    unique_pairs: dict[Path, tuple[Path, Path]] = {}
    output_directory = output_directory.resolve()
    for search_path in search_paths:
        root_directory = search_path if search_path.is_dir() else search_path.parent
        # The maps of an earlier run are not photos.
        contains_output = search_path.resolve() in output_directory.parents
        for photo in find_photos(search_path):
            if not (contains_output and photo.parent.resolve().is_relative_to(output_directory)):
                pair = photo, photo.relative_to(root_directory)
                unique_pairs.setdefault(make_absolute(photo), pair)
    if not unique_pairs:
        raise build_no_photos_error(search_paths)
    return dict(unique_pairs.values())


def _generate_names(
    photo: Path, relative_path: Path, photo_number: int, suffix: str
) -> Iterator[Path]:
    """Yield an endless series of names for the map of `photo`, shortest first."""
    parts = make_absolute(photo).parts[1:]
    for depth in range(len(relative_path.parts), len(parts) + 1):
        name = Path(*parts[-depth:])
        yield name.with_suffix(suffix)
        yield Path(f"{name}{suffix}")
    while True:
        relative_path = Path(f"{relative_path}.{photo_number}")
        yield Path(f"{relative_path}{suffix}")
