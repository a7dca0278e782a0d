"""GDAL's descriptions of bands, from a TIFF's metadata tag and from the files beside an image.

They are parsed here because GDAL opens a mask or overview file with any driver, and so fetches any
URL that it names.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class BandMetadata(NamedTuple):
    """`nodata` and lower-case `colours` by band, from 0, and the path of an external mask."""

    nodata: Mapping[int, float] = {}
    colours: Mapping[int, str] = {}
    mask_path: Path | None = None


NO_METADATA = BandMetadata()


def read_sidecars(path: str) -> BandMetadata:
    """Return what the .aux.xml and .msk files beside `path` say, if they exist."""
    metadata = NO_METADATA
    if os.path.isfile(xml_path := f"{path}.aux.xml"):  # noqa: PTH113 (faster than pathlib)
        metadata = parse_band_metadata(Path(xml_path).read_bytes())
    mask_path = next(filter(os.path.isfile, (f"{path}.msk", f"{path}.MSK")), None)
    return metadata._replace(mask_path=Path(mask_path)) if mask_path else metadata


def parse_band_metadata(xml: bytes | str) -> BandMetadata:
    """Parse a `PAMDataset` or `GDALMetadata` document. As in GDAL, invalid parts are ignored."""
    from xml.etree import ElementTree

    nodata, colours = dict[int, float](), dict[int, str]()
    with suppress(ElementTree.ParseError, ValueError):
        root = ElementTree.fromstring(xml)
        for item in root.iterfind("Item[@role='colorinterp']"):
            colours[int(item.get("sample", ""))] = (item.text or "").lower()
        for band in root.iterfind("PAMRasterBand"):
            index = int(band.get("band", "")) - 1
            if name := band.findtext("ColorInterp"):
                colours[index] = name.lower()
            if value := band.findtext("NoDataValue"):
                nodata[index] = float(value)
        for query in "Item[@name='NODATA_VALUES']", "Metadata/MDI[@key='NODATA_VALUES']":
            nodata.update(enumerate(map(float, root.findtext(query, "").split())))
    return BandMetadata(nodata, colours)
