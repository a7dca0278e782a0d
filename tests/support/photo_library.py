"""Directories of generated photos to index, and changes to their files."""

import os
import shutil

from PIL import Image
from veduta import SceneIndex, find_photos

from support.patterns import generate_patterns, get_fitted_classifier

PHOTOS, LABELS = generate_patterns(8, seed=3)
QUERIES, QUERY_LABELS = generate_patterns(1, seed=4)


def write_flat_directory(directory):
    """Write all `PHOTOS` as PNG files whose names start with their labels."""
    directory.mkdir(parents=True)
    for index, (photo, label) in enumerate(zip(PHOTOS, LABELS, strict=True)):
        Image.fromarray(photo).save(directory / f"{label}-{index:02}.png")
    return directory


def write_library(directory):
    """Write 12 tiles in class directories. As from an archive, all have one size and time."""
    for index, (photo, label) in enumerate(zip(PHOTOS[:12], LABELS, strict=False)):
        (directory / label).mkdir(parents=True, exist_ok=True)
        write_tile(photo, path := directory / label / f"{index}.bmp")
        os.utime(path, (1e9, 1e9))
    return directory


def write_tile(photo, path):
    Image.fromarray(photo[:90, :90]).save(path)


def build_index(*directories):
    model = get_fitted_classifier("fast")
    return SceneIndex.build(find_photos(directories), model, searched=directories)


def swap_files(first, second):
    temporary_path = first.rename(first.with_suffix(".temporary"))
    second.rename(first)
    temporary_path.rename(second)
    for path in first, second:
        path.touch()


def rename_and_replace_file(path):
    path.rename(path.with_name("first.bmp"))
    write_tile(QUERIES[2], path)


def move_photos_to_parent(directory):
    for path in find_photos(directory):
        path.rename(directory.parent / path.name)


# Each takes the directory of `write_library`.
FILE_CHANGES = {
    "renamed": lambda root: (root / "bars/0.bmp").rename(root / "bars/new.bmp"),
    "moved": lambda root: (root / "bars/0.bmp").rename(root / "dots/0.bmp"),
    "directory renamed": lambda root: (root / "bars").rename(root / "stripes"),
    "directory emptied": lambda root: move_photos_to_parent(root / "bars"),
    "deleted": lambda root: (root / "bars/0.bmp").unlink(),
    "directory deleted": lambda root: shutil.rmtree(root / "bars"),
    "overwritten": lambda root: write_tile(QUERIES[2], root / "bars/0.bmp"),
    "swapped": lambda root: swap_files(root / "bars/0.bmp", root / "dots/1.bmp"),
    "renamed and replaced": lambda root: rename_and_replace_file(root / "bars/0.bmp"),
}
