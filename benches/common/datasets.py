"""The datasets of benchmarks and tests. docs/benchmarks.md says where each is published.

VEDUTA_DATA names the directory that contains them, or several directories separated as in PATH.
"""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import veduta
from PIL import Image

from benches import ROOT_DIRECTORY

SMALL_DATASETS = "scene15", "scene8", "houses", "intel", "rsscn7", "eurosat"
ALL_DATASETS = *SMALL_DATASETS, "miniplaces"
# The four classes of scene8 that show no man-made scene.
NATURAL_CLASSES = "coast", "forest", "mountain", "open_country"
STANFORD_CLASSES = "sky", "tree", "road", "grass", "water", "building", "mountain", "foreground"

_DEFAULT_SEARCH_PATH = os.pathsep.join(
    str(ROOT_DIRECTORY.parent / name) for name in ("shared/data", "sets")
)
_SEARCH_PATH = os.environ.get("VEDUTA_DATA") or _DEFAULT_SEARCH_PATH


class Dataset(NamedTuple):
    """Photos, which are paths unless a benchmark has transformed them, and the label of each."""

    photos: list[Any]
    labels: np.ndarray

    @classmethod
    def from_path(cls, source: Path, root_directory: Path | None = None) -> Dataset:
        labelled = veduta.read_labelled(source, root_directory)
        return cls(list(labelled.paths), np.array(labelled.labels))

    def select_rows(self, selector: np.ndarray | list[int]) -> Dataset:
        """Return the rows that `selector`, a mask or indices, selects."""
        indices = np.arange(len(self.labels))[selector]
        return Dataset([self.photos[index] for index in indices], self.labels[indices])

    def select_classes(self, classes: Sequence[str] | np.ndarray) -> Dataset:
        return self.select_rows(np.isin(self.labels, classes))

    def shuffle_rows(self, seed: int = 0) -> Dataset:
        return self.select_rows(np.random.default_rng(seed).permutation(len(self.labels)))

    def take_per_class(self, photo_count: int) -> Dataset:
        """Return the first `photo_count` photos of each class, ordered by class."""
        class_rows = (np.flatnonzero(self.labels == label) for label in np.unique(self.labels))
        return self.select_rows(np.concatenate([rows[:photo_count] for rows in class_rows]))


def locate_data(relative_path: str) -> Path:
    """Resolve a path such as "scene8/train" in the first data directory that contains it.

    If none does, return the nonexistent path under the first directory.
    """
    candidates = [Path(directory, relative_path) for directory in _SEARCH_PATH.split(os.pathsep)]
    return next(filter(Path.exists, candidates), candidates[0])


def require_directory(dataset_name: str, split_name: str = "") -> Path:
    """Return the directory of a dataset, or of its split "train", "test" or "spare"."""
    if not (directory := locate_data(f"{dataset_name}/{split_name}")).is_dir():
        raise SystemExit(f"{directory} is missing: set VEDUTA_DATA to the datasets' directory")
    return directory


@cache
def load_split(dataset_name: str, split_name: str) -> Dataset:
    return Dataset.from_path(require_directory(dataset_name, split_name))


def map_paths_to_labels(
    dataset_name: str, split_names: Sequence[str] = ("train", "test")
) -> dict[Path, str]:
    splits = (load_split(dataset_name, split_name) for split_name in split_names)
    return {
        path: label
        for split in splits
        for path, label in zip(split.photos, split.labels.tolist(), strict=True)
    }


@cache
def load_stanford_pairs() -> tuple[np.ndarray, np.ndarray]:
    """Return the paths of the Stanford background photos, and those of their masks."""
    photos = veduta.find_photos(locate_data("stanford-background/images"))
    mask_directory = locate_data("stanford-background/regions")
    return np.array(photos), np.array([mask_directory / f"{photo.stem}.png" for photo in photos])


def build_tiled_photo(width: int, height: int, grey: bool = False) -> np.ndarray:
    """Return an image of any size, tiled from 320×320 crops of four BSDS500 photos."""
    paths = sorted(locate_data("bsds500/images/val").glob("*.jpg"))[:4]
    mode = "L" if grey else "RGB"
    tiles = [np.asarray(Image.open(path).convert(mode))[:320, :320] for path in paths]
    pattern = np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
    return pattern.take(range(height), 0, mode="wrap").take(range(width), 1, mode="wrap")
