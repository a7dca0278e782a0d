"""Finding the masks and annotation files in an export, and the photo that each belongs to."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from veduta.data.annotations import ANNOTATION_SUFFIXES, Annotation, read_annotations
from veduta.data.path_resolver import fold_case
from veduta.files.discovery import build_no_photos_error, find_photos, is_photo, walk_files
from veduta.runtime.errors import DataError

type MaskSource = Path | Annotation

# Of two files with one stem in a directory of both photos and masks, the earlier is the mask.
_RASTER_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")
# The class masks in the Pascal VOC layout, beside instance masks and visualisations.
_VOC_DIRECTORIES = ("SegmentationClassPNG", "SegmentationClass")
_MASK_STEM_SUFFIX = re.compile(r"[-_. ](masks?|labels?|seg|segmentation|gt)$", re.IGNORECASE)
# Label Studio prepends a random ID to an uploaded file's name.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
_BRUSH_LAYER_NAME = re.compile(r"task-\d+-annotation-\d+-by-")


def pair_masks(sources: Sequence[Path], mask_path: Path) -> tuple[dict[Path, MaskSource], int]:
    """Match the masks at `mask_path`, a directory or an annotation file, to photos in `sources`.

    A mask has its photo's stem or name, with an optional suffix such as `_mask`. Subdirectories
    distinguish photos with the same stem. Returns the mask of each matched photo, and the number of
    photos without one.
    """
    photos = find_photos(sources)
    if mask_path.is_dir():
        mask_directory, masks, photos = _list_masks(mask_path, photos)
    elif mask_path.is_file() and mask_path.suffix.lower() in ANNOTATION_SUFFIXES:
        mask_directory, masks = mask_path.parent, list(read_annotations(mask_path))
    else:
        raise DataError(
            f"{mask_path} is not a directory of masks, nor a JSON or XML file: check the path"
        )
    if not masks:
        raise _build_no_masks_error(mask_path)
    if not photos:
        raise build_no_photos_error(sources, "keep the photos apart from the masks")
    photos_by_name = _index_by_name(photos)
    masks_by_photo, unmatched_masks, superseded = dict[Path, MaskSource](), [], []
    for mask in masks:
        candidates = _find_candidates(mask, mask_directory, photos_by_name)
        if len(candidates) > 1:
            raise DataError(
                f"the mask {mask} may be of {candidates[0]} or {candidates[1]}: give it its "
                f"photo's subdirectory, or a name such as {candidates[0].name}.png"
            )
        if not candidates:
            unmatched_masks.append(mask)
        elif (first_mask := masks_by_photo.setdefault(candidates[0], mask)) is not mask:
            if type(first_mask) is type(mask):
                raise DataError(
                    f"{candidates[0]} has two masks, {first_mask} and {mask}: remove one"
                )
            superseded.append(mask)
    if unmatched_masks:
        others = f", nor have {len(unmatched_masks) - 1:,} more" * (len(unmatched_masks) > 1)
        raise DataError(
            f"the mask {unmatched_masks[0]} has no photo of that name{others}: add the photo, or "
            "rename or remove the mask"
        )
    if superseded:
        warnings.warn(
            f"annotations of photos that also have a mask image are not used ({len(superseded):,}, "
            f"such as {superseded[0]})",
            stacklevel=4,
        )
    return masks_by_photo, len(photos) - len(masks_by_photo)


def _list_masks(directory: Path, photos: list[Path]) -> tuple[Path, list[MaskSource], list[Path]]:
    """Return the masks' directory, its mask images and then annotations, and the other `photos`."""
    locations = {photo: _locate_file(photo) for photo in photos}
    if voc_names := [name for name in _VOC_DIRECTORIES if (directory / name).is_dir()]:
        excluded = [path.resolve() for path in directory.glob("Segmentation*")]
        photos = [path for path in photos if set(locations[path].parents).isdisjoint(excluded)]
        directory /= voc_names[0]
    rasters = [
        path
        for path in map(Path, walk_files(directory, is_photo))
        if path.suffix.lower() in _RASTER_SUFFIXES and not _BRUSH_LAYER_NAME.match(path.name)
    ]
    resolved_directory = directory.resolve()
    if all(locations[photo].is_relative_to(resolved_directory) for photo in photos):
        photo_locations, photos_by_name = set(locations.values()), _index_by_name(photos)
        rasters = [
            path
            for path in rasters
            if _locate_file(path) not in photo_locations or _is_named_as_mask(path, photos_by_name)
        ]
    raster_locations = set(map(_locate_file, rasters))
    annotations = [
        annotation
        for path in _list_annotation_files(directory)
        for annotation in read_annotations(path)
    ]
    photos = [photo for photo in photos if locations[photo] not in raster_locations]
    return directory, [*rasters, *annotations], photos


def _list_annotation_files(directory: Path) -> list[Path]:
    paths = walk_files(directory, lambda entry: entry.name.lower().endswith(ANNOTATION_SUFFIXES))
    return list(map(Path, paths))


def _locate_file(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _index_by_name(photos: Iterable[Path]) -> defaultdict[str, list[Path]]:
    photos_by_name = defaultdict[str, list[Path]](list)
    for photo in photos:
        for name in {photo.stem, photo.name}:
            photos_by_name[fold_case(name)].append(photo)
    return photos_by_name


def _is_named_as_mask(path: Path, photos_by_name: defaultdict[str, list[Path]]) -> bool:
    """Return whether `path`, which is among the photos, is the mask of another of them."""
    preferred_suffixes = _RASTER_SUFFIXES[: _RASTER_SUFFIXES.index(path.suffix.lower()) + 1]
    return bool(_MASK_STEM_SUFFIX.search(path.stem)) or any(
        photo.stem != path.stem or photo.suffix.lower() not in preferred_suffixes
        for photo in photos_by_name[fold_case(path.stem)]
    )


def _find_candidates(
    mask: MaskSource, mask_directory: Path, photos_by_name: defaultdict[str, list[Path]]
) -> list[Path]:
    """Return the photos that have the most specific of the names that `mask` may refer to."""
    path = mask if isinstance(mask, Path) else mask.path
    subdirectory: PurePath = path.parent.relative_to(mask_directory)
    names = [path.stem, _MASK_STEM_SUFFIX.sub("", path.stem)]
    if isinstance(mask, Annotation):
        recorded_names = [mask.photo_path.name, mask.photo_path.stem]
        recorded_names += [_UPLOAD_PREFIX.sub("", name) for name in recorded_names]
        # A per-photo file is renamed with its photo, which leaves its recorded name out of date.
        names = [*names, *recorded_names] if mask.is_sidecar else recorded_names
        subdirectory = subdirectory if mask.is_sidecar else mask.photo_path.parent
    photos = next(filter(None, (photos_by_name[fold_case(name)] for name in names)), [])
    return _filter_by_directory(photos, subdirectory)


def _filter_by_directory(photos: list[Path], subdirectory: PurePath) -> list[Path]:
    """Return the `photos` whose directories have the longest common suffix with `subdirectory`."""
    suffix = list(map(fold_case, subdirectory.parts))
    while len(photos) > 1 and suffix:
        if matches := [
            photo
            for photo in photos
            if list(map(fold_case, photo.absolute().parent.parts[-len(suffix) :])) == suffix
        ]:
            return matches
        del suffix[0]
    return photos


def _build_no_masks_error(mask_path: Path) -> DataError:
    images = list(map(Path, walk_files(mask_path, is_photo))) if mask_path.is_dir() else []
    documents = _list_annotation_files(mask_path) if mask_path.is_dir() else [mask_path]
    if any(_BRUSH_LAYER_NAME.match(image.name) for image in images):
        hint = "Label Studio's brush PNGs do not name their photos, so export the project as JSON"
    elif documents:
        hint = (
            f"{documents[0]} has no regions in a supported format: labelme JSON, Label Studio's "
            "full JSON, COCO JSON or CVAT XML for images"
        )
    elif images:
        hint = (
            f"{images[0]} is not one. A mask is a PNG or TIFF, kept apart from the photos or "
            "named as in STEM_mask.png"
        )
    else:
        hint = "check the path"
    return DataError(f"there are no masks in {mask_path}: {hint}")
