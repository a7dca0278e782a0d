"""Aligning masks with photos that have an EXIF orientation.

Labelling tools show a photo upright, but scripts that ignore EXIF make masks of its stored pixels.
The mask's size distinguishes the two only if the orientation swaps unequal sides. Otherwise the
mask is taken as upright, and that is tested over all such photos by how much of their colour
variance the classes explain in each orientation.
"""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from veduta.data.masks import Mask
from veduta.images import formats
from veduta.images.loading import LoadedPhoto
from veduta.images.palettes import UNKNOWN_LABEL
from veduta.runtime.arrays import UInt8Array
from veduta.runtime.errors import DataError

_COMPARISON_SIZE = (48, 48)
# One orientation fits better if it explains this factor more of the variance, plus this fraction.
_MIN_FIT_RATIO = 1.5
_MIN_FIT_DIFFERENCE = 0.1


class OrientationEvidence(NamedTuple):
    """The explained variance with the mask as given and transposed, if both have a valid size."""

    mask_name: str
    fits: tuple[float, float] | None


def align_mask(
    mask: Mask, name: str, photo: LoadedPhoto, photo_source: object
) -> tuple[UInt8Array, OrientationEvidence | None]:
    """Return the labels in the frame of the upright `photo`, which `photo_source` holds."""
    labels, evidence = mask.labels, None
    if not mask.is_oriented and (orientation := _read_orientation(photo_source)) in range(2, 9):
        image = Image.fromarray(labels)
        image.getexif()[ExifTags.Base.Orientation] = orientation
        transposed = np.asarray(ImageOps.exif_transpose(image))
        if transposed.shape[::-1] == photo.size and transposed.shape != labels.shape:
            labels, evidence = transposed, OrientationEvidence(name, None)
        elif transposed.shape[::-1] == photo.size:
            fits = _explain_variance(photo, labels), _explain_variance(photo, transposed)
            evidence = OrientationEvidence(name, fits)
    if (size := labels.shape[::-1]) != photo.size:
        hint = "turn it as the photo is shown" if size == photo.size[::-1] else "resize it"
        raise DataError(
            f"the mask {name} is {size[0]}×{size[1]}, "
            f"and its photo {photo.size[0]}×{photo.size[1]}: {hint}"
        )
    return labels, evidence


def validate_orientations(evidence: Sequence[OrientationEvidence]) -> None:
    """Raise `DataError` if masks that were taken as upright seem not to be, or warn if unclear."""
    if not (ambiguous := [item for item in evidence if item.fits]):
        return
    upright_fit, stored_fit = np.mean([item.fits for item in evidence if item.fits], axis=0)
    subject = (
        f"masks with no EXIF orientation, whose photos have one ({len(ambiguous):,}, such as "
        f"{ambiguous[0].mask_name}),"
    )
    if upright_fit > _MIN_FIT_RATIO * stored_fit + _MIN_FIT_DIFFERENCE:
        return
    has_stored_masks = len(ambiguous) < len(evidence)
    if has_stored_masks or stored_fit > _MIN_FIT_RATIO * upright_fit + _MIN_FIT_DIFFERENCE:
        raise DataError(
            f"{subject} seem to match the stored pixels: rotate them as the photos are shown, or "
            "give them an EXIF orientation, which is 1 if they are upright"
        )
    warnings.warn(f"{subject} are taken as upright", stacklevel=4)


def _read_orientation(photo: object) -> object:
    # As in decoding, a photo with damaged metadata keeps its stored orientation.
    with suppress(Exception):
        if isinstance(photo, Image.Image):
            return photo.getexif().get(ExifTags.Base.Orientation)
        if isinstance(photo, str | os.PathLike):
            with Path(photo).open("rb") as file:
                image = formats.open_image(file)
                # Pillow would decode a PNG to look for metadata after its pixels.
                if image.format != "PNG" or "exif" in image.info:
                    return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _explain_variance(photo: LoadedPhoto, labels: UInt8Array) -> float:
    """Return the fraction of the labelled pixels' colour variance that is between classes."""
    image = Image.fromarray(photo.pixels if photo.pixels.shape[2] == 3 else photo.pixels[..., 0])
    labels = np.asarray(Image.fromarray(labels).resize(_COMPARISON_SIZE, Image.Resampling.NEAREST))
    is_labelled = labels != UNKNOWN_LABEL
    if not is_labelled.any():
        return 0.0
    colours, labels = np.asarray(image.resize(_COMPARISON_SIZE))[is_labelled], labels[is_labelled]
    residuals = colours - colours.mean(axis=0)
    groups = (residuals[labels == label] for label in np.unique(labels))
    explained = sum(len(group) * np.square(group.mean(axis=0)).sum() for group in groups)
    return float(explained / (np.square(residuals).sum() + 1e-6))
