"""TIFF decoding: the choice of page, its band layout and mask, and a library for its codec."""

import io
import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag

from veduta.images import bands, bit_depth, formats, gdal, sidecars, wide_formats
from veduta.images.bands import BandLayout, StoredImage
from veduta.images.bit_depth import FULL_RANGE
from veduta.images.orientation import restore_orientation
from veduta.images.sidecars import BandMetadata
from veduta.runtime.arrays import Array
from veduta.runtime.errors import import_extra

# Values of the PhotometricInterpretation tag.
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_PALETTE = 3
_CMYK = 5
_YCBCR = 6
# Values of the ExtraSamples tag.
_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2
# Values of the Compression tag.
_JPEG = 7
_LERC = 34887
# None, CCITT, LZW, JPEG, Deflate, PackBits and ThunderScan. tifffile decodes all others.
_PILLOW_CODECS = frozenset({1, 2, 3, 4, 5, 6, _JPEG, 8, 32771, 32773, 32809, 32946})
_GDAL_METADATA_TAG = 42112
_GDAL_NODATA_TAG = 42113
# ModelTiepointTag, ModelTransformationTag and RPCCoefficientTag.
_GEOREFERENCING_TAGS = (33922, 34264, 50844)
# Thumbnails, overviews and masks are among this many first directories.
_MAX_DIRECTORY_COUNT = 64

# Without a handler, tifffile's messages about tags go to standard error, and name no file.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Pages(NamedTuple):
    """The tifffile pages of the photo and of its mask, and whether the file has other photos."""

    photo: Any
    mask: Any | None
    has_more: bool


def decode_tiff(
    file: IO[bytes], metadata: BandMetadata, white_level: int | None
) -> StoredImage | None:
    """Decode the first full-size page of `file`, or return None if Pillow reads it correctly."""
    tags = _read_tags(file)
    is_single_page = tags is not None and not tags.next and Tag.SubIFDs not in tags
    if is_single_page and tags.get(Tag.Orientation, 1) == 1 and _suits_pillow(tags, metadata):
        return None
    file_length = file.seek(0, io.SEEK_END)
    with open_pages(file) as pages:
        page = pages.photo
        _validate_page(page, file_length)
        orientation = get_orientation(page)
        mask = None
        if metadata.mask_path:
            mask = read_mask_file(metadata.mask_path, (page.imagelength, page.imagewidth))
        elif pages.mask is not None:
            mask = _read_mask(pages.mask, file_length)
        page_file = _move_page_first(file, page)
        if np.max(page.bitspersample) <= 8 and _suits_pillow(_read_tags(page_file), metadata):
            # Pillow applies the orientation on loading.
            image = formats.load_image(formats.open_image(page_file))
            stored = StoredImage(restore_orientation(image, orientation), mask)
        else:
            layout = read_layout(page, metadata)
            samples = _read_samples(page, page_file, layout, white_level)
            stored = bands.render_image(samples, layout, white_level, mask)
    stored.image.getexif()[Tag.Orientation] = orientation
    return stored._replace(has_more_pages=pages.has_more)


@contextmanager
def open_pages(file: IO[bytes]) -> Iterator[Pages]:
    """Parse the directories of `file`, without decoding pixels."""
    import tifffile

    file.seek(0)
    # The name of a file opened by descriptor is an integer, which tifffile cannot use.
    with tifffile.TiffFile(file, name="photo.tif") as tiff:
        if not tiff.pages:
            raise EOFError
        pages: list[Any] = [tiff.pages.first]
        with suppress(Exception):  # a damaged later page does not affect the first
            if pages[0].is_reduced:
                pages.extend(islice(pages[0].pages or (), _MAX_DIRECTORY_COUNT))
            pages.extend(islice(tiff.pages, 1, _MAX_DIRECTORY_COUNT))
        photo, *others = [p for p in pages if not (p.is_reduced or p.is_mask)] or pages[:1]
        masks = (
            page
            for page in pages
            if page.is_mask and page is not photo and page.shaped[2:4] == photo.shaped[2:4]
        )
        yield Pages(photo, next(masks, None), bool(others))


def get_orientation(page: Any) -> int:
    orientation = page.tags.valueof(Tag.Orientation)
    return int(orientation) if orientation in range(1, 9) else 1


def has_georeferencing_tags(page: Any) -> bool:
    return any(tag in page.tags for tag in _GEOREFERENCING_TAGS)


def has_band_layout(page: Any) -> bool:
    """Return whether `page` decodes to grey, RGB, palette or CMYK samples."""
    is_converted_to_rgb = page.photometric == _YCBCR and page.compression == _JPEG
    return bool(page.photometric in (*range(_PALETTE + 1), _CMYK) or is_converted_to_rgb)


def read_layout(page: Any, metadata: BandMetadata) -> BandLayout:
    """Return the layout of `page` from its tags, which the sidecars' `metadata` overrides."""
    if not has_band_layout(page):
        kind = getattr(page.photometric, "name", "unknown")
        raise ValueError(f"a TIFF of {page.bitspersample}-bit {kind} channels: save it as RGB")
    xml = page.tags.valueof(_GDAL_METADATA_TAG)
    tagged = sidecars.parse_band_metadata(xml) if xml else sidecars.NO_METADATA
    nodata = dict[int, float]()
    with suppress(ValueError):
        # tifffile's own value is 0 for any that does not fit the dtype, as a rounded one may not.
        value = float(str(page.tags.valueof(_GDAL_NODATA_TAG)).replace(",", "."))
        nodata = dict.fromkeys(range(page.samplesperpixel), value)
    colour_bands, alpha_band = _select_bands(page, {**tagged.colours, **metadata.colours})
    # Encoders also write the brightest sample to this tag, or a value that the data exceeds.
    maximum = int(np.max(page.tags.valueof(Tag.MaxSampleValue, 0)))
    is_bit_depth = (maximum + 1).bit_count() == 1 and 255 <= maximum <= FULL_RANGE
    is_premultiplied = _PREMULTIPLIED_ALPHA in page.extrasamples
    return BandLayout(
        colour_bands,
        alpha_band,
        {**nodata, **tagged.nodata, **metadata.nodata},
        declared_white_level=(1 << page.bitspersample) - 1 if page.bitspersample < 16 else None,
        nominal_white_level=maximum if is_bit_depth else None,
        palette=(page.colormap.T >> 8).astype(np.uint8) if page.photometric == _PALETTE else None,
        profile=page.tags.valueof(Tag.InterColorProfile),
        is_inverted=page.photometric == _WHITE_IS_ZERO,
        is_premultiplied=is_premultiplied,
        is_georeferenced=has_georeferencing_tags(page),
        may_have_infrared=alpha_band == 3 and not is_premultiplied,
    )


def read_mask_file(path: Path, shape: tuple[int, int]) -> Array:
    """Decode GDAL's external mask at `path`, for an image of `shape`."""
    with path.open("rb") as file, open_mask_file(file, path, shape) as page:
        return _read_mask(page, path.stat().st_size)


@contextmanager
def open_mask_file(file: IO[bytes], path: Path, shape: tuple[int, int]) -> Iterator[Any]:
    """Yield the page of the mask `file`, or raise `ValueError` unless it is a TIFF of `shape`."""
    if formats.read_signature(file).startswith((b"II", b"MM")):
        with open_pages(file) as pages:
            if pages.photo.shaped[2:4] == shape:
                yield pages.photo
                return
    raise ValueError(
        f"its mask {path.name} is not a TIFF of {shape[1]} x {shape[0]} pixels: "
        "make the mask again, or remove it"
    )


def _read_tags(file: IO[bytes]) -> Any:
    """Return the tags of the first page without importing tifffile, or None if Pillow cannot."""
    header = formats.read_signature(file)
    if header.startswith(b"MM\0+"):  # a big-endian BigTIFF
        return None
    tags = TiffImagePlugin.ImageFileDirectory_v2(header[: 16 if header[2:3] == b"+" else 8])
    file.seek(tags.next or 0)
    tags.load(file)
    if Tag.ImageWidth not in tags or not tags.keys() & {Tag.StripOffsets, Tag.TileOffsets}:
        raise EOFError  # most encoders write the tags last
    return tags


def _suits_pillow(tags: Any, metadata: BandMetadata) -> bool:
    """Return whether a page has up to 8 unsigned bits, in a codec and layout of Pillow's."""
    if tags is None or (codec := tags.get(Tag.Compression, 1)) not in _PILLOW_CODECS:
        return False
    if max(tags.get(Tag.BitsPerSample, (1,))) > 8 or tags.get(Tag.SampleFormat, (1,))[0] != 1:
        return False
    photometric = tags.get(Tag.PhotometricInterpretation, _WHITE_IS_ZERO)
    if photometric > _CMYK and codec != _JPEG:
        return True
    tagged = _GDAL_METADATA_TAG in tags and sidecars.parse_band_metadata(tags[_GDAL_METADATA_TAG])
    if _GDAL_NODATA_TAG in tags or metadata.nodata or metadata.colours or any(tagged or ()):
        return False
    band_count, extra_bands = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.ExtraSamples, ())
    if photometric <= _BLACK_IS_ZERO:
        return bool(band_count == 1)
    if band_count == 4 and photometric == _RGB and extra_bands in ((), (_STRAIGHT_ALPHA,)):
        return False  # the fourth band may be infrared
    return band_count <= 4 and (tags.get(Tag.PlanarConfiguration, 1) == 1 or not extra_bands)


def _validate_page(page: Any, file_length: int) -> None:
    formats.validate_size(page.imagewidth, page.imagelength)
    formats.validate_byte_count(page.nbytes)
    if max(np.add(page.dataoffsets, page.databytecounts)) > file_length:
        raise EOFError


def _move_page_first(file: IO[bytes], page: Any) -> IO[bytes]:
    """Return `file`, or a copy whose header points to `page`, for readers of the first page."""
    if page.offset == page.parent.pages.first.offset:
        return file
    file.seek(0)
    copy, tiff_format = io.BytesIO(file.read()), page.parent.tiff
    copy.seek(tiff_format.offsetsize)
    copy.write(struct.pack(tiff_format.offsetformat, page.offset))
    return copy


def _select_bands(page: Any, colours: dict[int, str]) -> tuple[list[int], int | None]:
    """Return the indices of the colour bands of `page`, and that of its alpha band."""
    band_count = page.samplesperpixel
    extra_kinds = page.extrasamples
    if page.photometric == _RGB and band_count == 4 and not extra_kinds:
        extra_kinds = (_STRAIGHT_ALPHA,)
    names = {
        band: "alpha"
        for band, kind in enumerate(extra_kinds, band_count - len(extra_kinds))
        if kind in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)
    } | {band: name for band, name in colours.items() if 0 <= band < band_count}
    # Of several alpha bands, the earlier ones are infrared.
    bands_by_name = {name: band for band, name in sorted(names.items())}
    alpha_band = bands_by_name.get("alpha")
    if bands_by_name.keys() >= {"red", "green", "blue"}:
        return [bands_by_name[name] for name in ("red", "green", "blue")], alpha_band
    others = [band for band in range(band_count) if names.get(band) != "alpha"]
    if page.photometric <= _BLACK_IS_ZERO:
        return bands.select_colour_bands(others), alpha_band
    return others[: {_PALETTE: 1, _CMYK: 4}.get(page.photometric, 3)], alpha_band


def _read_mask(page: Any, file_length: int) -> Array:
    _validate_page(page, file_length)
    return np.asarray(_read_samples_with_tifffile(page).any(axis=2))


def _read_samples(page: Any, file: IO[bytes], layout: BandLayout, white_level: int | None) -> Array:
    """Return the samples of `page`, (H, W, bands), in their stored dtype and orientation."""
    if page.compression == _LERC and (page.dtype.kind == "f" or layout.alpha_band is not None):
        # LERC stores NaN and alpha in a mask of its own, which tifffile ignores.
        file.seek(0)
        return gdal.decode_tiff_content(file.read())
    try:
        return _read_samples_with_tifffile(page)
    except (ValueError, ImportError, NotImplementedError) as error:
        if "imagecodecs" not in str(error) and not isinstance(error, ImportError):
            raise
    if (samples := _read_samples_with_pillow(page, file, layout, white_level)) is not None:
        return samples
    kind = f"{page.bitspersample}-bit TIFF with compression {page.compression.name}"
    import_extra("imagecodecs", "codecs", f"this {kind}")
    raise ValueError(f"a {kind} cannot be decoded: save it without compression")


def _read_samples_with_tifffile(page: Any) -> Array:
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
    return samples.astype(np.uint8) if samples.dtype == bool else samples


def _read_samples_with_pillow(
    page: Any, file: IO[bytes], layout: BandLayout, white_level: int | None
) -> Array | None:
    """Decode LZW, which scanners and editors often write, without the large extra [codecs]."""
    bit_count = page.bitspersample
    # Pillow swaps the bytes of compressed big-endian numbers, and undoes premultiplied alpha.
    is_safe = page.parent.byteorder == "<" or (page.dtype.kind in "bu" and bit_count <= 16)
    if not is_safe or layout.is_premultiplied or page.compression not in _PILLOW_CODECS:
        return None
    try:
        image = formats.open_image(file)
    except SyntaxError:  # Pillow's exception for an unsupported layout
        return None
    samples = wide_formats.read_samples(image, file, white_level, bool(layout.nodata))
    # For separate planes, Pillow returns only the high bytes.
    lacks_low_bytes = page.planarconfig != 1 and page.samplesperpixel > 1 and bit_count > 8
    if samples.shape[2] <= max(layout.bands) or (
        lacks_low_bytes and not bit_depth.is_full_range(samples[..., :3], white_level)
    ):
        return None
    if image.mode in ("1", "L"):
        # Pillow has scaled these to 8 bits, with black as zero.
        samples = np.atleast_3d(np.asarray(image.convert("L")))
        samples = (~samples if layout.is_inverted else samples) >> (8 - bit_count)
    return restore_orientation(samples, get_orientation(page))
