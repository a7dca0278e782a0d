"""Windowed access to large images."""

import math
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from veduta.files.signatures import detect_format
from veduta.images import bands, formats, gdal
from veduta.images.bands import MaskedPixels, Scaling
from veduta.images.decoding import describe_error
from veduta.images.formats import DecodeOptions
from veduta.images.georeferencing import (
    Georeference,
    Window,
    can_read_georeference,
    find_georeferenced_driver,
    read_georeference,
)
from veduta.images.loading import LoadedPhoto, load_photo, warn_about_pages
from veduta.images.orientation import make_upright
from veduta.images.sidecars import read_sidecars
from veduta.images.sources import Photo
from veduta.runtime.arrays import Array, UInt8Array
from veduta.runtime.errors import PhotoError

GEOTIFF_SUFFIX = ".tif"

# A subsample is read in windows of about this side, or of this area if the file has strips.
_WINDOW_SIDE = 2048
# The scaling is measured on at most this many windows with data.
_MAX_MEASURED_WINDOW_COUNT = 16


class MemoryRaster:
    """An image that is decoded whole, on first use. `shape` is its upright (H, W)."""

    def __init__(self, photo: Photo, options: DecodeOptions, channel_order: str) -> None:
        self._arguments = photo, options, channel_order

    @cached_property
    def loaded(self) -> LoadedPhoto:
        return load_photo(*self._arguments)

    @property
    def shape(self) -> tuple[int, int]:
        return self.loaded.size[::-1]

    @property
    def header_shape(self) -> tuple[int, int]:
        """`shape` or its transpose, read without decoding pixels if the image is a file."""
        photo = self._arguments[0]
        with suppress(Exception):  # decoding it will report any error
            if isinstance(photo, str | os.PathLike) and Path(photo).is_file():
                with _open_tiff_pages(Path(photo)) as pages, Path(photo).open("rb") as file:
                    height, width = (
                        pages.photo.shaped[2:4] if pages else formats.open_image(file).size[::-1]
                    )
                formats.validate_size(width, height)
                return height, width
        return self.shape

    def read_window(self, window: Window) -> MaskedPixels:
        pixels, mask = self.loaded.pixels[window], self.loaded.valid_mask
        valid_mask = None if mask is None else np.ascontiguousarray(mask[window])
        return MaskedPixels(np.ascontiguousarray(pixels), valid_mask)

    def read_georeference(self) -> Georeference | None:
        return self.loaded.read_georeference()


class TiffRaster:
    """A TIFF whose samples GDAL reads by windows. All windows use one `Scaling`.

    `pages` are those of `path`, and `stack` closes the datasets.
    """

    def __init__(self, path: Path, pages: Any, white_level: int | None, stack: ExitStack) -> None:
        from veduta.images import tiff

        self._path, self._model_white_level = path, white_level
        metadata = read_sidecars(os.fspath(path))
        self._layout = tiff.read_layout(pages.photo, metadata)
        self._dataset = stack.enter_context(gdal.open_tiff_page(path, pages.photo.offset))
        self.shape: tuple[int, int] = self._dataset.shape
        self.header_shape = self.shape
        self._mask_dataset = None
        if mask_path := metadata.mask_path:
            with mask_path.open("rb") as file, tiff.open_mask_file(file, mask_path, self.shape):
                self._mask_dataset = stack.enter_context(gdal.open_tiff_page(mask_path))
        elif pages.mask is not None:
            self._mask_dataset = stack.enter_context(gdal.open_tiff_page(path, pages.mask.offset))

    def read_window(self, window: Window) -> MaskedPixels:
        return self._layout.render_pixels(*self._read_samples(window), self._scaling)

    def read_georeference(self) -> Georeference | None:
        return read_georeference(self._path)

    def read_overview(self, step: int) -> UInt8Array:
        """Return every `step`th row and column of the image."""
        samples = _read_overview(self._path, self._dataset, self._layout.bands, step)
        return self._layout.render_pixels(samples, None, self._scaling).values

    @cached_property
    def _scaling(self) -> Scaling:
        layout, dtype = self._layout, self._dataset.dtypes[0]
        # Values cannot affect the scaling of 8 bits without alpha.
        needs_values = dtype != "uint8" or layout.alpha_band is not None
        step, subsamples = bands.choose_subsample_step(self.shape), list[Array]()
        windows = _plan_windows(self._dataset, step) if needs_values else []
        random.Random(0).shuffle(windows)
        data_window_count = 0
        for window in windows:
            samples, mask = self._read_samples(window)
            samples = samples[::step, ::step]
            mask = None if mask is None else mask[::step, ::step]
            mask = bands.combine_masks(mask, layout.find_data(samples))
            rows = samples.reshape(-1, len(layout.bands)).copy() if mask is None else samples[mask]
            subsamples.append(rows)
            data_window_count += bool(rows[:, -1].any())
            if data_window_count == _MAX_MEASURED_WINDOW_COUNT:
                break
        rows = np.concatenate(subsamples or [np.empty((0, len(layout.bands)), dtype)])
        try:
            return layout.measure_scaling(rows, None, self._model_white_level)
        except ValueError as error:
            raise PhotoError(str(self._path), str(error)) from error

    def _read_samples(self, window: Window) -> tuple[Array, Array | None]:
        """Return the layout's bands in their stored dtype, and the stored mask."""
        samples, mask = _read_bands(self._path, self._dataset, self._layout.bands, window), None
        if (dataset := self._mask_dataset) is not None:
            mask = _read_bands(self._path, dataset, range(dataset.count), window).any(axis=2)
        return samples, mask


type Raster = MemoryRaster | TiffRaster


def is_read_by_windows(photo: Photo) -> bool:
    """Return whether `photo` is a TIFF file that is georeferenced or exceeds `MAX_PIXELS`.

    A smaller one is decoded whole if it must be rotated, or converted from Lab or YCbCr.
    """
    if not isinstance(photo, str | os.PathLike) or not (path := Path(photo)).is_file():
        return False
    with suppress(Exception), _open_tiff_pages(path) as pages:  # decoding it will report any error
        if pages:
            from veduta.images import tiff

            page = pages.photo
            return page.imagewidth * page.imagelength > formats.MAX_PIXELS or (
                tiff.get_orientation(page) == 1
                and tiff.has_band_layout(page)
                and find_georeferenced_driver(path) is not None
            )
    return False


def choose_map_suffix(photo: Path, is_tiled: bool) -> str:
    """Return the suffix of the map of `photo`, by `map_mosaic` if `is_tiled`."""
    is_geotiff = can_read_georeference(photo) or (is_tiled and is_read_by_windows(photo))
    return GEOTIFF_SUFFIX if is_geotiff else ".png"


@contextmanager
def open_raster(
    photo: Photo, channel_order: str = "rgb", white_level: int | None = None
) -> Iterator[Raster]:
    """Yield a `TiffRaster` if `is_read_by_windows(photo)`, and otherwise a `MemoryRaster`.

    Neither has read any pixel yet. `white_level` is as in `DecodeOptions`.
    """
    if not (isinstance(photo, str | os.PathLike) and is_read_by_windows(photo)):
        options = DecodeOptions(white_level=white_level, needs_mask=True)
        yield MemoryRaster(photo, options, channel_order)
        return
    with ExitStack() as stack, _open_tiff_pages(Path(photo)) as pages:
        try:
            raster = TiffRaster(Path(photo), pages, white_level, stack)
        except (ValueError, EOFError) as error:
            cause = getattr(error, "cause", None) or describe_error(error)
            raise PhotoError(os.fspath(photo), cause) from error
        if pages.has_more:
            warn_about_pages(os.fspath(photo))
        yield raster


def read_overviews(photo: Path, label_map: Path, max_side: int) -> tuple[UInt8Array, UInt8Array]:
    """Return an upright photo and its GeoTIFF map, subsampled to at most `max_side` a side."""
    with open_raster(photo) as raster, gdal.open_tiff_page(label_map) as dataset:
        step = math.ceil(max(dataset.shape) / max_side)
        labels = _read_overview(label_map, dataset, [0], step)[..., 0]
        if isinstance(raster, TiffRaster):
            return raster.read_overview(step), labels
        loaded = raster.loaded
        return loaded.pixels[::step, ::step], make_upright(labels, loaded.orientation)


@contextmanager
def _open_tiff_pages(path: Path) -> Iterator[Any]:
    """Yield the `tiff.Pages` of `path`, or None if it has another format."""
    with path.open("rb") as file:
        if detect_format(formats.read_signature(file)) != "TIFF":
            yield None
            return
        from veduta.images import tiff

        with tiff.open_pages(file) as pages:
            yield pages


def _plan_windows(dataset: Any, step: int) -> list[Window]:
    """Return windows that cover `dataset`, and start at multiples of `step`."""
    window_width = step * math.ceil(max(dataset.block_shapes[0][1], _WINDOW_SIDE) / step)
    window_height = step * math.ceil(_WINDOW_SIDE**2 / window_width / step)
    rows, columns = (
        [slice(start, min(start + side, length)) for start in range(0, length, side)]
        for length, side in zip(dataset.shape, (window_height, window_width), strict=True)
    )
    return list(product(rows, columns))


def _read_overview(path: Path, dataset: Any, band_indices: Sequence[int], step: int) -> Array:
    """Return every `step`th row and column. A reduced read would let GDAL open overview files."""
    shape = [math.ceil(length / step) for length in dataset.shape]
    overview = np.empty((*shape, len(band_indices)), dataset.dtypes[0])
    for window in _plan_windows(dataset, step):
        target = tuple(slice(axis.start // step, math.ceil(axis.stop / step)) for axis in window)
        overview[target] = _read_bands(path, dataset, band_indices, window)[::step, ::step]
    return overview


def _read_bands(path: Path, dataset: Any, band_indices: Sequence[int], window: Window) -> Array:
    rasterio = gdal.import_rasterio()
    shape = [axis.stop - axis.start for axis in window]
    samples = np.empty((*shape, len(band_indices)), dataset.dtypes[0])
    try:
        dataset.read(
            [index + 1 for index in band_indices],
            samples.transpose(2, 0, 1),
            rasterio.windows.Window.from_slices(*window),
        )
    except rasterio.errors.RasterioIOError as error:
        raise PhotoError(str(path), "the file is damaged or truncated: copy it again") from error
    return samples
