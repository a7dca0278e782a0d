"""Reading boundary annotations from BSDS MAT files, PNGs and arrays; pairing them with images."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from veduta.files.discovery import is_directory, list_entries, list_images
from veduta.runtime.arrays import Array, UInt8Array
from veduta.runtime.errors import DataError

# A BSDS MAT file, a PNG, a directory with one PNG per annotator, or ([annotators,] H, W) arrays.
type GroundTruth = str | os.PathLike[str] | Array | Sequence[Array]

_SUFFIXES = (".mat", ".png")


def read_boundaries(ground_truth: GroundTruth) -> UInt8Array:
    """Return each annotator's boundary map as 0 and 1, with shape (annotators, H, W)."""
    if not isinstance(ground_truth, str | os.PathLike):
        is_single_map = np.ndim(ground_truth[:1]) == 2
        maps = [np.asarray(ground_truth)] if is_single_map else ground_truth
        return _stack_boundaries(maps, "the ground truth")
    path = Path(ground_truth)
    if path.suffix.lower() == ".mat":
        return _stack_boundaries(_read_mat(path), path)
    return _stack_boundaries([_read_png(file) for file in list_images(path)], path)


def read_matching_boundaries(
    ground_truth: GroundTruth, image_name: object, image_shape: tuple[int, ...]
) -> UInt8Array:
    """`read_boundaries`, but raise `DataError` unless each map has `image_shape`, (H, W)."""
    boundaries = read_boundaries(ground_truth)
    if image_shape != boundaries.shape[1:]:
        path = f" {ground_truth}" if isinstance(ground_truth, str | os.PathLike) else ""
        raise DataError(
            f"{image_name} is {image_shape[1]} x {image_shape[0]} pixels, but its ground truth"
            f"{path} is {boundaries.shape[2]} x {boundaries.shape[1]}: give both at the same size"
        )
    return boundaries


def is_ground_truth(target: object) -> bool:
    """Return whether an estimator's `target` is a `GroundTruth`, as opposed to a class label."""
    if isinstance(target, os.PathLike):
        return True
    if isinstance(target, str):
        is_directory_path = len(Path(target).parts) > 1 and Path(target).is_dir()
        return is_directory_path or target.lower().endswith(_SUFFIXES)
    return isinstance(target, np.ndarray | list | tuple) and np.ndim(target[:1]) > 1


def pair_ground_truths(image_root: Path, truth_root: Path) -> tuple[dict[Path, Path], list[Path]]:
    """Return the ground truth path of each image under `image_root`, and the unused truth files.

    An image is matched by its stem and, if that is ambiguous, by its subdirectory.
    """
    images = list_images(image_root)
    if not images:
        raise DataError(f"{image_root} contains no images: check the path")
    if not truth_root.exists():
        raise DataError(f"{truth_root} does not exist: check the path")
    if image_root.is_file() and truth_root.is_file():
        return {images[0]: truth_root}, []
    truth_paths = list(_walk_ground_truths(truth_root)) if truth_root.is_dir() else [truth_root]
    paths_by_stem = defaultdict(list)
    for path in truth_paths:
        paths_by_stem[path.name if path.is_dir() else path.stem].append(path)
    images_by_truth: dict[Path, Path] = {}
    unpaired_images = []
    for image in images:
        candidates = paths_by_stem[image.stem]
        if len(candidates) > 1 and image_root.is_dir():
            directory = truth_root / image.parent.relative_to(image_root)
            candidates = [path for path in candidates if path.parent == directory] or candidates
        if len(candidates) > 1:
            raise DataError(f"{image} could belong to {format_names(candidates)}: keep one of them")
        if not candidates:
            unpaired_images.append(image)
        elif (first_image := images_by_truth.setdefault(candidates[0], image)) != image:
            raise DataError(
                f"{first_image} and {image} both belong to {candidates[0]}: keep one of them"
            )
    if unpaired_images:
        raise DataError(
            f"{truth_root} has no ground truth for {format_names(unpaired_images)}: "
            "add a .mat or .png file with the same stem"
        )
    unused_paths = [
        path
        for path in truth_paths
        if path.is_file() and path not in images_by_truth and path.parent not in images_by_truth
    ]
    return dict(zip(images, images_by_truth, strict=True)), unused_paths


def find_bsds_pairs(directory: Path, splits: Sequence[str] = ()) -> tuple[list[Path], list[Path]]:
    """Return the photo paths and ground truth paths of `splits` in a BSDS `directory`.

    The default is the split `train`, or every photo if `images` has no subdirectories.
    """
    image_root, truth_root = directory / "images", directory / "groundTruth"
    if not (image_root.is_dir() and truth_root.is_dir()):
        raise DataError(
            f"{directory} must contain the directories images and groundTruth, "
            "as BSR/BSDS500/data does"
        )
    default_split = "train" if any(map(is_directory, list_entries(image_root))) else ""
    pairs: dict[Path, Path] = {}
    for split in splits or [default_split]:
        pairs |= pair_ground_truths(image_root / split, truth_root / split)[0]
    return list(pairs), list(pairs.values())


def format_names(names: Sequence[object], limit: int = 5) -> str:
    """Join the first `limit` of `names` with commas, and count the remainder."""
    remainder = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + remainder


def _walk_ground_truths(directory: Path) -> Iterator[Path]:
    for entry in list_entries(directory):
        if is_directory(entry):
            yield Path(entry.path)
            yield from _walk_ground_truths(Path(entry.path))
        elif entry.name.lower().endswith(_SUFFIXES):
            yield Path(entry.path)


def _read_mat(path: Path) -> list[Array]:
    from scipy.io import loadmat

    with path.open("rb") as file:
        try:
            annotations = loadmat(file, variable_names=["groundTruth"])["groundTruth"]
            return [annotation["Boundaries"].item() for annotation in annotations.flat]
        except Exception as error:  # loadmat raises nearly every type for damaged files
            raise DataError(
                f"{path} is damaged or is not BSDS ground truth: it must be a MAT file up to "
                "version 7 with groundTruth{i}.Boundaries"
            ) from error


def _read_png(path: Path) -> Array:
    # `load_photo` would round a 16-bit mask of 0 and 1 to all zeros.
    with path.open("rb") as file:
        try:
            image = Image.open(file)
            return np.asarray(image if image.mode.startswith("I") else image.convert("L"))
        except Exception as error:
            raise DataError(f"{path} is damaged or is not a PNG: save it again") from error


def _stack_boundaries(maps: Sequence[Array] | Array, name: object) -> UInt8Array:
    planes = [np.asarray(plane) for plane in maps]
    if len({plane.shape for plane in planes}) != 1 or planes[0].ndim != 2 or not planes[0].size:
        raise DataError(f"{name} must hold one or more boundary maps of one size")
    for plane in planes:
        nonzero_values = plane[plane != 0]
        if nonzero_values.size and nonzero_values.min() != nonzero_values.max():
            raise DataError(f"{name} has several levels: save boundaries as white on black only")
        if 2 * nonzero_values.size > plane.size:
            raise DataError(f"{name} is mostly boundary: save boundaries as white on black")
    return np.ascontiguousarray([plane != 0 for plane in planes]).view(np.uint8)
