"""Opening local files with GDAL, through rasterio, so that no file can cause a network request.

GDAL opens overviews and masks with any driver, and a file or its sidecars may give a URL for them.
So callers must not use either: no read at a reduced size, and no `masked`, `read_masks`,
`mask_flag_enums`, `overviews` or `files`.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from veduta.runtime.arrays import Array
from veduta.runtime.errors import PhotoError, import_extra

# GDAL's default is 5% of the machine's memory.
_CACHE_BYTES = 96 << 20


def import_rasterio() -> Any:
    return import_extra("rasterio", "geo", "a GeoTIFF")


@contextmanager
def configure_gdal(*, use_sidecars: bool = False) -> Iterator[Any]:
    """Yield rasterio, with GDAL configured for the `with` block."""
    rasterio = import_rasterio()
    with (
        rasterio.Env(
            GDAL_CACHEMAX=_CACHE_BYTES,
            GDAL_PAM_ENABLED=use_sidecars,
            GDAL_DISABLE_READDIR_ON_OPEN="FALSE" if use_sidecars else "EMPTY_DIR",
            # No URL has this name, so the network file systems open nothing.
            CPL_VSIL_CURL_ALLOWED_FILENAME="none",
        ),
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
    ):
        yield rasterio


@contextmanager
def open_tiff_page(path: Path, offset: int | None = None) -> Iterator[Any]:
    """Yield the dataset of the stored samples of the page at `offset`, by default the first."""
    page = "1" if offset is None else f"off:{offset}"
    with configure_gdal() as rasterio:
        try:
            dataset = rasterio.open(f"GTIFF_RAW:GTIFF_DIR:{page}:{path.absolute()}", driver="GTiff")
        except rasterio.errors.RasterioIOError as error:
            raise PhotoError(str(path), f"the file is damaged ({error})") from error
        with dataset:
            yield dataset


def decode_tiff_content(content: bytes) -> Array:
    """Return the samples of the first page of a TIFF's `content`, (H, W, bands)."""
    with (
        configure_gdal() as rasterio,
        rasterio.MemoryFile(content) as file,
        file.open(driver="GTiff") as dataset,
    ):
        return np.moveaxis(dataset.read(), 0, 2)
