"""`RegionModel`, a handle on a segmentation model that the crate `veduta` runs, and its output."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageStat

from veduta import _native
from veduta.files import serialisation
from veduta.files.map_files import open_map_file
from veduta.images import georeferencing
from veduta.images.bands import resize_mask
from veduta.images.colour import to_pillow_image, to_pixel_array
from veduta.images.formats import DecodeOptions
from veduta.images.loading import LoadedPhoto, load_photo, map_photos
from veduta.images.orientation import restore_orientation
from veduta.images.palettes import UNKNOWN_LABEL, Colour, build_palette_image, count_labels
from veduta.images.sources import Photo, PhotoSource
from veduta.runtime.arrays import Array, UInt8Array
from veduta.runtime.errors import PhotoError
from veduta.runtime.parallel import ExecutionContext

BUNDLED_REGION_MODEL_PATH = Path(__file__).parents[1] / "bundled" / "regions.veduta"
NO_DATA_CAUSE = "none of its pixels has data"


@dataclass(frozen=True, eq=False)
class RegionMap:
    """The semantic segmentation of one photo or mosaic.

    Parameters
    ----------
    shares : dict from str to float
        The area fraction of each class, from 0 to 1, in class index order.
    unfamiliar : bool
        Whether the image is out of distribution for the model, which makes the map unreliable.
    labels : ndarray of uint8, shape (height, width), or None
        Each pixel's class index, or 255 where there is no data. None if only `shares` was
        requested, or if the map was streamed to a file.
    colours : tuple of (int, int, int)
        The RGB colour of each class.
    georeference : optional
        The georeferencing of the input file, if it has any, which `save` writes.

    Examples
    --------
    >>> result = veduta.load_regions().map(photos[0])
    >>> result.labels.shape, list(result.shares)[:3], round(sum(result.shares.values()), 3)
    ((128, 128), ['sky', 'tree', 'road'], 1.0)
    """

    shares: dict[str, float]
    unfamiliar: bool
    labels: UInt8Array | None = field(repr=False)
    colours: tuple[Colour, ...] = field(repr=False)
    georeference: georeferencing.Georeference | None = field(default=None, repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `labels` as a palette PNG, or as a GeoTIFF if they are georeferenced, atomically.

        Parameters
        ----------
        path : str or path
            An existing file is replaced. A name that ends in .png always gives a PNG, with any
            georeferencing in an .aux.xml file beside it.
        """
        if self.labels is None:
            raise ValueError("this map holds only shares: its labels are None")
        georeference = self.georeference
        labels = restore_orientation(self.labels, georeference.orientation if georeference else 1)
        if georeference and Path(path).suffix.lower() != ".png":
            with georeferencing.open_map_writer(
                path, labels.shape, georeference, list(self.shares), self.colours
            ) as write_labels:
                write_labels((slice(0, len(labels)), slice(0, labels.shape[1])), labels)
            return
        with open_map_file(path) as file:
            build_palette_image(labels, self.colours).save(file, "PNG", compress_level=1)
        if georeference:
            georeferencing.write_sidecar(path, georeference)


class RegionModel(serialisation.SerialisableModel):
    """A semantic segmentation model, from `load_regions` or `train_regions`.

    `classes` holds the class names in label order, and `training` the training record.

    Parameters
    ----------
    document : Document
        The content of the model file.

    Examples
    --------
    >>> regions = veduta.load_regions()
    >>> regions.classes[:5]
    ('sky', 'tree', 'road', 'grass', 'water')
    >>> regions.map(photos[0]).save("map.png")
    >>> [len(result.shares) for result in regions.shares(photos[:2])]
    [8, 8]
    """

    kind = "region model"

    def __init__(self, document: _native.Document) -> None:
        super().__init__(document)
        self.native = _native.RegionModel(document)
        self.classes: tuple[str, ...] = document.get("/classes")
        self.colours: tuple[Colour, ...] = document.get("/colours")
        self.training: dict[str, Any] = document.get("/record")
        white_level = document.get("/white_level")
        self.decode_options = DecodeOptions(white_level=white_level, needs_mask=True)
        # `measure_area_fractions` needs no more pixels than the working size.
        self.coarse_decode_options = self.decode_options._replace(
            min_area=document.get("/area"), draft=True
        )

    def __repr__(self) -> str:
        return f"RegionModel({len(self.classes)} classes)"

    def map(self, photo: Photo, *, channel_order: str = "rgb") -> RegionMap:
        """Label every pixel of a photo, with boundaries that follow its edges.

        Parameters
        ----------
        photo : photo
            Raises `PhotoError` if it is unreadable, or if none of its pixels has data.
        channel_order : {"rgb", "bgr"}
            For a photo given as an array.

        Returns
        -------
        RegionMap
            With `labels` at the size of the upright photo.
        """
        return self.segment_photo(load_photo(photo, self.decode_options, channel_order))

    def shares(
        self, photos: Iterable[Photo], *, n_jobs: int | None = None, channel_order: str = "rgb"
    ) -> Iterator[RegionMap | PhotoError]:
        """Measure each photo's area fractions on a coarse grid, which is faster than `map`.

        Parameters
        ----------
        photos : iterable of photos
            Read lazily, in small batches.
        n_jobs : int, optional
            The thread count. By default every core, up to OMP_NUM_THREADS.
        channel_order : {"rgb", "bgr"}
            For photos given as arrays.

        Returns
        -------
        iterator of RegionMap
            Without `labels`. An unreadable photo yields its `PhotoError` instead.
        """
        return map_photos(
            lambda photo: self.segment_photo(photo, with_labels=False),
            PhotoSource.from_stream(photos, channel_order),
            ExecutionContext(n_jobs),
            options=self.coarse_decode_options,
        )

    def segment_photo(self, photo: LoadedPhoto, with_labels: bool = True) -> RegionMap:
        """Return the map of a decoded `photo`, or raise `PhotoError` if it has no valid pixel."""
        pixels, valid_mask = photo.pixels, photo.valid_mask
        if valid_mask is not None and not valid_mask.any():
            raise PhotoError(photo.path or "the photo", NO_DATA_CAUSE)
        if not with_labels:
            return self.measure_area_fractions(pixels, valid_mask)
        output = self.native.segment_pixels(fill_invalid_pixels(pixels, valid_mask), True)
        labels = output["labels"]
        if valid_mask is not None:
            labels[~valid_mask] = UNKNOWN_LABEL
        counts = count_labels(labels)[:UNKNOWN_LABEL]
        shares = self._name_fractions(counts / counts.sum())
        return RegionMap(shares, output["is_ood"], labels, self.colours, photo.read_georeference())

    def measure_area_fractions(
        self, pixels: UInt8Array, valid_mask: Array | None = None
    ) -> RegionMap:
        """Return a map of decoded `pixels` without `labels`, measured on the network's cells.

        `valid_mask` may have any resolution. If it has no valid pixel, the map is `unfamiliar`.
        """
        if valid_mask is not None:
            valid_mask = resize_mask(valid_mask, pixels.shape)
        output = self.native.segment_pixels(fill_invalid_pixels(pixels, valid_mask), False)
        fractions, is_ood, cells = output["area_fractions"], output["is_ood"], output["labels"]
        if valid_mask is not None:
            weights = np.asarray(
                Image.fromarray(valid_mask)
                .convert("F")
                .resize(cells.shape[::-1], Image.Resampling.BOX)
            )
            if (areas := np.bincount(cells.ravel(), weights.ravel(), len(self.classes))).any():
                fractions = areas / areas.sum()
            else:
                is_ood = True
        return RegionMap(self._name_fractions(fractions), is_ood, None, self.colours)

    def _name_fractions(self, fractions: Array) -> dict[str, float]:
        return dict(zip(self.classes, fractions.tolist(), strict=False))


def fill_invalid_pixels(pixels: UInt8Array, valid_mask: Array | None) -> UInt8Array:
    """Give invalid pixels the mean valid colour, so that their stored values have no effect."""
    if valid_mask is None or not valid_mask.any():
        return pixels
    image, mask = to_pillow_image(pixels), Image.fromarray(valid_mask)
    mean_colour = tuple(map(round, ImageStat.Stat(image, mask).mean))
    return to_pixel_array(
        Image.composite(image, Image.new(image.mode, image.size, mean_colour), mask)
    )


def load_regions(path: str | os.PathLike[str] | None = None) -> RegionModel:
    """Open a segmentation model. No code in the file is executed.

    Parameters
    ----------
    path : str or path, optional
        A file from `veduta train --masks`. By default, the bundled model for outdoor photos.

    Returns
    -------
    RegionModel
        Any other file, or a damaged one, raises `ModelFileError`.

    Examples
    --------
    >>> veduta.load_regions()
    RegionModel(8 classes)
    """
    return _load_bundled_model() if path is None else serialisation.load_model(path, RegionModel)


@cache
def _load_bundled_model() -> RegionModel:
    return serialisation.load_model(BUNDLED_REGION_MODEL_PATH, RegionModel)
