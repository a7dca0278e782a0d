"""`map_mosaic`: segmentation of a large raster by a sliding-window scene classifier.

The algorithm is in rust/veduta/src/tiling.rs. This module reads each chunk of the raster for its
classification and labelling passes, and writes the labels, so that one chunk is in memory at once.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from veduta import _native
from veduta.files.permissions import restrict_access
from veduta.images.georeferencing import Window, open_map_writer
from veduta.images.palettes import UNKNOWN_LABEL, count_labels, generate_colours
from veduta.images.rasters import Raster, TiffRaster, open_raster
from veduta.images.sources import Photo
from veduta.model.scene import SceneModel
from veduta.runtime.arrays import Array, UInt8Array
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import limit_threads
from veduta.runtime.progress import track_percentage, track_progress
from veduta.runtime.validation import unwrap_estimator, validate_integer
from veduta.segmentation.model import NO_DATA_CAUSE, RegionMap

MIN_TILE_SIZE = 16
MAX_TILE_SIZE = 4096
# Pixels per chunk, which bounds memory.
_CHUNK_AREA = 24_000_000
# The side of the area that is unmixed as one problem, in quarters of a tile.
_UNMIXING_SIZE = 64


def map_mosaic(
    picture: Photo,
    model: Any,
    tile: int,
    output: str | os.PathLike[str] | None = None,
    *,
    quick: bool = False,
    n_jobs: int | None = None,
    channel_order: str = "rgb",
) -> RegionMap:
    """Segment a large image, such as an aerial mosaic, with a model that classifies its tiles.

    Parameters
    ----------
    picture : photo
        A GeoTIFF is read in chunks, and needs the extra "geo". No-data and transparent pixels
        are excluded from the area fractions, and get the label 255.
    model : SceneModel or fitted SceneClassifier
        With at most 255 classes.
    tile : int
        The side, in pixels of `picture`, of the ground that one training photo covers.
    output : str or path, optional
        The file for the map: a GeoTIFF if `picture` is one, and otherwise as `RegionMap.save`
        writes it. It has the georeferencing of `picture`. An existing file is replaced.
    quick : bool
        Double the window stride, which is faster and gives coarser boundaries.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    channel_order : {"rgb", "bgr"}
        For a `picture` given as an array.

    Returns
    -------
    RegionMap
        Its `labels` is None if the map of a GeoTIFF was written to `output`.

    Examples
    --------
    >>> level, upright = (np.tile(veduta.read_image(photos[n]), (2, 2, 1)) for n in (0, -1))
    >>> result = veduta.map_mosaic(np.hstack([level, upright]), model, tile=128)
    >>> result.labels.shape, round(result.shares["level"], 1)
    ((256, 512), 0.5)
    """
    if not isinstance(model := unwrap_estimator(model), SceneModel):
        raise TypeError(f"model is a {type(model).__name__}; give a scene model")
    validate_integer("tile", tile, MIN_TILE_SIZE, MAX_TILE_SIZE)
    classes, colours = list(map(str, model.classes)), generate_colours(len(model.classes))
    if len(classes) > UNKNOWN_LABEL:
        raise DataError(
            f"the model has {len(classes):,} classes; a map holds up to {UNKNOWN_LABEL}"
        )
    name = os.fspath(picture) if isinstance(picture, str | os.PathLike) else "the picture"
    if output and os.path.lexists(output) and os.path.lexists(name) and Path(output).samefile(name):
        raise DataError(f"{output} is the picture: choose another output")

    def create_segmenter(shape: tuple[int, int]) -> _native.MosaicSegmenter:
        try:
            return _native.MosaicSegmenter(
                shape, len(classes), tile, 2 if quick else 1, _CHUNK_AREA, _UNMIXING_SIZE
            )
        except ValueError as error:
            raise PhotoError(name, str(error)) from None

    white_level = model.loader.preprocessing.white_level
    with open_raster(picture, channel_order, white_level) as raster, limit_threads(n_jobs):
        # This checks the limits before any pixel is read.
        segmenter = create_segmenter(header_shape := raster.header_shape)
        if raster.shape != header_shape:
            segmenter = create_segmenter(raster.shape)
        georeference = raster.read_georeference()
        _classify_chunks(segmenter, raster, model)
        if not segmenter.has_valid_pixels:
            raise PhotoError(name, NO_DATA_CAUSE)
        with track_percentage("Unmixing windows") as advance:
            segmenter.unmix_scores(advance)
        if output and isinstance(raster, TiffRaster):
            labels = None
            writer: Any = open_map_writer(output, raster.shape, georeference, classes, colours)
        else:
            labels = np.empty(raster.shape, np.uint8)
            writer = nullcontext(labels.__setitem__)
        with restrict_access([picture]), writer as write_labels:
            pixel_counts = _label_chunks(segmenter, raster, write_labels)[: len(classes)]
    fractions = dict(zip(classes, (pixel_counts / pixel_counts.sum()).tolist(), strict=True))
    region_map = RegionMap(fractions, segmenter.is_ood, labels, colours, georeference)
    if output and labels is not None:
        with restrict_access([picture]):
            region_map.save(output)
    return region_map


def _classify_chunks(segmenter: _native.MosaicSegmenter, raster: Raster, model: SceneModel) -> None:
    chunks = segmenter.plan_classification()
    # Each native call reports its progress in percent.
    with track_progress("Classifying windows", 100 * len(chunks)) as advance:
        for chunk in chunks:
            pixels = raster.read_window(chunk.padded_window)
            segmenter.classify_chunk(model.native, model.loader.networks, chunk, *pixels, advance)
            del pixels  # before the next chunk is allocated


def _label_chunks(
    segmenter: _native.MosaicSegmenter,
    raster: Raster,
    write_labels: Callable[[Window, UInt8Array], None],
) -> Array:
    """Write the labels of every chunk, and return the pixel count of each label from 0 to 255."""
    chunks, pixel_counts = segmenter.plan_labelling(), np.zeros(UNKNOWN_LABEL + 1, np.int64)
    with track_progress("Drawing the map", len(chunks)) as advance:
        for chunk in chunks:
            labels = segmenter.label_chunk(chunk, *raster.read_window(chunk.padded_window))
            write_labels(chunk.core_window, labels)
            pixel_counts += count_labels(labels)
            advance(1)
            del labels  # before the next chunk is allocated
    return pixel_counts
