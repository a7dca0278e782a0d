"""The georeferencing of an image file, and label maps that carry it."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from veduta.files.atomic import open_atomic
from veduta.files.map_files import open_map_file
from veduta.files.signatures import detect_format
from veduta.images import formats, gdal, wide_formats
from veduta.images.palettes import UNKNOWN_LABEL
from veduta.runtime.arrays import UInt8Array
from veduta.runtime.errors import MissingExtraError, PhotoError

# A range of rows and a range of columns.
type Window = tuple[slice, slice]

# GDAL's driver for each format. Others, such as VRT, would let a file reach the network.
_DRIVERS = {
    "BMP": "BMP", "GIF": "GIF", "JPEG": "JPEG", "JPEG2000": "JP2OpenJPEG", "PNG": "PNG",
    "PPM": "PNM", "TIFF": "GTiff", "WEBP": "WEBP",
}  # fmt: skip
# MapInfo tables and rational polynomial coefficients, beside a TIFF.
_TIFF_SIDECAR_ENDINGS = (".tab", ".rpb", "_rpc.txt")
_GEOREFERENCING_ELEMENTS = (b"<GeoTransform", b"<GCPList", b"<GeodataXform", b'domain="RPC"')


@dataclass(frozen=True, eq=False)
class Georeference:
    """rasterio's creation `options` and `tags` that locate an image.

    They refer to the stored pixels, before the EXIF `orientation`, which GDAL ignores.
    """

    options: dict[str, Any]
    tags: dict[str, str]
    orientation: int = 1


def find_georeferenced_driver(path: Path) -> str | None:
    """Return GDAL's driver for `path` if it or a sidecar has georeferencing, without using GDAL."""
    with suppress(Exception):  # decoding the file will report any error
        if path.is_file():
            with path.open("rb") as file:
                format_name = detect_format(formats.read_signature(file)) or ""
                if _has_sidecar(path, format_name) or _has_embedded_georeference(file, format_name):
                    return _DRIVERS.get(format_name)
    return None


def can_read_georeference(path: Path) -> bool:
    """Return whether `read_georeference(path)` has a result."""
    with suppress(MissingExtraError):
        return bool(find_georeferenced_driver(path) and gdal.import_rasterio())
    return False


def read_georeference(path: Path, orientation: int = 1) -> Georeference | None:
    """Return the georeferencing that GDAL reads for `path`, or None if it has none."""
    if (driver := find_georeferenced_driver(path)) is None:
        return None
    try:
        with (
            gdal.configure_gdal(use_sidecars=True) as rasterio,
            rasterio.open(path.absolute(), driver=driver) as dataset,
        ):
            options, tags = _copy_georeferencing(dataset)
    except MissingExtraError as error:
        warnings.warn(f"the map of {path} is not georeferenced: {error}", stacklevel=2)
        return None
    except OSError as error:
        raise PhotoError(str(path), f"its georeferencing cannot be read ({error})") from error
    if not options.keys() - {"crs"}:
        warnings.warn(f"the map of {path} is not georeferenced: GDAL finds none", stacklevel=2)
    return Georeference(options, tags, orientation)


@contextmanager
def open_map_writer(
    path: str | os.PathLike[str],
    shape: Sequence[int],
    georeference: Georeference | None,
    classes: Sequence[str],
    colours: Sequence[Sequence[int]],
) -> Iterator[Callable[[Window, UInt8Array], None]]:
    """Yield a function that writes one window of labels to a GeoTIFF of the stored `shape`.

    The file appears at `path` atomically when the block ends.
    """
    georeference = georeference or Georeference({}, {})
    # GDAL does not report every failed write to a disk, so the file is compressed in memory.
    with gdal.configure_gdal() as rasterio, rasterio.MemoryFile() as memory_file:
        with memory_file.open(
            "GTiff", shape[1], shape[0], 1, dtype="uint8", nodata=UNKNOWN_LABEL, tiled=True,
            compress="deflate", zlevel=1, photometric="palette", bigtiff="if_safer",
            **georeference.options,
        ) as target:  # fmt: skip
            target.write_colormap(1, dict(enumerate(map(tuple, colours))))
            target.update_tags(**georeference.tags)
            target.update_tags(1, **{f"CLASS_{index}": name for index, name in enumerate(classes)})
            to_window = rasterio.windows.Window.from_slices
            yield lambda window, labels: target.write(labels, 1, window=to_window(*window))
        with open_map_file(path) as file:
            file.write(memory_file.getbuffer())


def write_sidecar(path: str | os.PathLike[str], georeference: Georeference) -> None:
    """Write the .aux.xml file from which GDAL reads the georeferencing of the PNG at `path`."""
    with (
        gdal.configure_gdal(use_sidecars=True) as rasterio,
        tempfile.TemporaryDirectory() as directory,
    ):
        # GDAL writes a sidecar only beside an image, whose size it does not record.
        placeholder = Path(directory, "map.png")
        rasterio.open(
            placeholder, "w", "PNG", 1, 1, 1, dtype="uint8", **georeference.options
        ).close()
        for sidecar in Path(directory).glob("*.aux.xml"):
            with open_atomic(f"{os.fspath(path)}.aux.xml") as file:
                file.write(sidecar.read_bytes())


def _copy_georeferencing(dataset: Any) -> tuple[dict[str, Any], dict[str, str]]:
    (control_points, control_crs), tags = dataset.gcps, {}
    options = {"crs": dataset.crs, "rpcs": dataset.rpcs}
    if not dataset.transform.is_identity:
        options["transform"] = dataset.transform
        tags["AREA_OR_POINT"] = dataset.tags().get("AREA_OR_POINT", "Area")
    elif control_points:
        # With AREA_OR_POINT=Point, GDAL would shift the points by a pixel on writing.
        options |= {"gcps": control_points, "crs": control_crs or gdal.import_rasterio().CRS()}
    return {key: value for key, value in options.items() if value is not None}, tags


def _has_sidecar(path: Path, format_name: str) -> bool:
    suffix = path.suffix.lower()
    # World files: .jgw, .jpgw and .wld for a .jpg.
    endings = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"]
    endings += _TIFF_SIDECAR_ENDINGS if format_name == "TIFF" else ()
    endings += [".j2w"] if format_name == "JPEG2000" else [".jpw"] if format_name == "JPEG" else []
    stem = os.fspath(path.with_suffix(""))
    sidecar_paths = (stem + cased for ending in endings for cased in (ending, ending.upper()))
    if any(map(os.path.isfile, sidecar_paths)):
        return True
    xml = xml_path.read_bytes() if (xml_path := Path(f"{path}.aux.xml")).is_file() else b""
    return any(element in xml for element in _GEOREFERENCING_ELEMENTS)


def _has_embedded_georeference(file: IO[bytes], format_name: str) -> bool:
    if format_name == "TIFF":
        from veduta.images import tiff

        with tiff.open_pages(file) as pages:
            return tiff.has_georeferencing_tags(pages.photo)
    if format_name == "JPEG2000":
        import mmap

        # The boxes may follow the codestream.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return wide_formats.has_jpeg2000_georeference(content)
    return False
