"""Segmentation masks, which give pixels a class by value, by colour or by annotated shape."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from veduta.data.annotations import Annotation
from veduta.data.class_lists import IGNORE_LABEL, ClassEntry, list_class_entries
from veduta.data.class_names import build_descriptions
from veduta.images import decoding, formats
from veduta.images.palettes import UNKNOWN_LABEL, Colour, count_labels, generate_colours
from veduta.runtime.arrays import Array, UInt8Array
from veduta.runtime.errors import DataError
from veduta.tables.class_names import UNLABELLED_NAMES, normalise_class_name

_HEX_COLOUR = re.compile(r"#?([0-9a-f]{6})", re.IGNORECASE)
_DECIMAL_COLOUR = re.compile(r"[(\[]?(\d{1,3})[, ]+(\d{1,3})[, ]+(\d{1,3})[)\]]?")
# Black, white and Pascal VOC's void colour are unlabelled, unless a class has that colour.
_UNLABELLED_COLOURS = (0x000000, 0xFFFFFF, 0xE0E0C0)
_MAX_MASK_VALUE = 65535
_INVALID_LABEL = -1
_GDAL_NODATA_TAG = 42113


class Palette(NamedTuple):
    """The 0xRRGGBB colour of each label in a mask that was read by its palette indices.

    `is_truncated` means that it has too few entries for the classes, as after optimisation.
    """

    colours: dict[int, int]
    is_truncated: bool


class Mask(NamedTuple):
    """`labels` has shape (H, W). `is_oriented` means that it is known to be upright."""

    labels: UInt8Array
    palette: Palette | None = None
    is_oriented: bool = False


@dataclass(frozen=True)
class Legend:
    """The class `names` in index order, and their `colours` if the user gave any.

    The mappings give the class index, or `UNKNOWN_LABEL`, of each listed value and 0xRRGGBB colour.
    """

    names: tuple[str, ...]
    colours: tuple[Colour, ...] | None
    labels_by_value: Mapping[int, int]
    labels_by_colour: Mapping[int, int]

    @classmethod
    def from_classes(cls, classes: Iterable[str] | Mapping[str, str]) -> Legend:
        """Parse `classes`. An entry named as in `UNLABELLED_NAMES` has a value, but is no class."""
        entries = list(map(_interpret_entry, list_class_entries(classes)))
        class_entries = [entry for entry in entries if not _is_unlabelled_name(entry.name)]
        names = tuple(build_descriptions(ClassEntry(entry.name) for entry in class_entries))
        if len(names) > UNKNOWN_LABEL:
            raise DataError(f"there are {len(names):,} classes; a map holds up to {UNKNOWN_LABEL}")
        has_colours = any(entry.colour for entry in class_entries)
        has_values = any(entry.value is not None for entry in entries)
        labels_by_value, labels_by_colour = dict[int, int](), dict[int, int]()
        for position, entry in enumerate(entries):
            label = names.index(entry.name) if entry.name in names else UNKNOWN_LABEL
            value = entry.value if has_values else position
            if value is None or not -1 <= value <= _MAX_MASK_VALUE:
                raise DataError(
                    f"the class {entry.name!r} has no value from 0 to {_MAX_MASK_VALUE}: give "
                    f"every class one, as in {position}={entry.name}, or none"
                )
            if labels_by_value.setdefault(value, label) != label:
                raise DataError(f"the class {entry.name!r} has another's value, {value}")
            if has_colours and (entry.colour or label != UNKNOWN_LABEL):
                colour_code = int.from_bytes(bytes(_parse_colour(entry)))
                if labels_by_colour.setdefault(colour_code, label) != label:
                    raise DataError(
                        f"the class {entry.name!r} has another's colour, #{colour_code:06x}"
                    )
        colours = tuple(map(_parse_colour, class_entries)) if has_colours else None
        return cls(names, colours, labels_by_value, labels_by_colour)

    def read_mask(self, mask: object, name: str) -> Mask:
        """Decode a path, Pillow image, array or `Annotation` to class indices."""
        try:
            if isinstance(mask, Annotation):
                return Mask(self._rasterise_annotation(mask), is_oriented=True)
            image, nodata, is_oriented = _open_mask(mask)
            return self._decode_image(image, nodata)._replace(is_oriented=is_oriented)
        except Exception as error:  # decoders raise nearly every type for damaged files
            raise DataError(f"the mask {name}: {decoding.describe_error(error)}") from error

    def validate_palettes(self, palettes: Sequence[tuple[str, Palette]]) -> None:
        """Raise `DataError` if the named masks' palettes disagree about the colour of a class."""
        first_uses_by_colour: dict[int, tuple[int, str]] = {}
        first_uses_by_label: dict[int, tuple[int, str]] = {}
        hint = (
            "so palette indices and colours mean different classes. Give each class its colour, as "
            f"in {self.names[0]}=#3366cc, or export the masks with one palette"
        )
        for name, palette in sorted(palettes, key=lambda item: item[1].is_truncated):
            for label, colour in palette.colours.items():
                first_label, first_name = first_uses_by_colour.setdefault(colour, (label, name))
                if first_label != label:
                    raise DataError(
                        f"the colour #{colour:06x} has one palette index in the mask {first_name} "
                        f"and another in {name}, {hint}"
                    )
                first_colour, first_name = first_uses_by_label.setdefault(label, (colour, name))
                if first_colour != colour and palette.is_truncated:
                    raise DataError(
                        f"one palette index is #{first_colour:06x} in the mask {first_name} and "
                        f"#{colour:06x} in {name}, {hint}"
                    )

    @cached_property
    def _lookup_table(self) -> Array:
        """The label of each mask value. The last element is that of the value -1."""
        table = np.full(_MAX_MASK_VALUE + 2, _INVALID_LABEL, np.int16)
        table[[UNKNOWN_LABEL, -1]] = UNKNOWN_LABEL
        table[list(self.labels_by_value)] = list(self.labels_by_value.values())
        return table

    def _rasterise_annotation(self, annotation: Annotation) -> UInt8Array:
        labels_by_name = {normalise_class_name(name): i for i, name in enumerate(self.names)}
        background_labels = (
            label for name, label in labels_by_name.items() if name.strip("_") == "background"
        )
        formats.validate_size(*annotation.size)
        canvas = Image.new("L", annotation.size, next(background_labels, UNKNOWN_LABEL))
        for name, draw_shape in annotation.shapes:
            label = labels_by_name.get(normalise_class_name(name), UNKNOWN_LABEL)
            if label == UNKNOWN_LABEL and not _is_unlabelled_name(name):
                raise ValueError(f"it has the label {name!r}, which is not one of the classes")
            draw_shape(canvas, label)
        return np.asarray(canvas)

    def _decode_image(self, image: Image.Image, nodata: float | None) -> Mask:
        is_plain_grey = image.mode in ("1", "L") and not image.has_transparency_data
        if image.mode[0] in "IF" or (is_plain_grey and not self.colours):
            return Mask(self._convert_values(np.asarray(image), nodata))
        rgba = np.asarray(image.convert("RGBA"))
        rgb_codes, is_opaque = rgba.view(">u4")[..., 0] >> 8, rgba[..., 3] >= 128
        is_grey = bool(((rgb_codes == (rgb_codes & 255) * 0x010101) | ~is_opaque).all())
        grey_levels = np.where(is_opaque, rgba[..., 0], np.int16(-1))
        # Nobody paints in near-black greys. A program that converts a grey PNG to a palette
        # reorders its entries, so there too the grey levels are the mask values.
        greys_are_values = (
            is_grey
            and (self._lookup_table[grey_levels] != _INVALID_LABEL).all()
            and (image.mode in ("L", "LA") or ((grey_levels > 0) & (grey_levels < 255)).any())
        )
        has_grey_legend = all(len(set(colour)) == 1 for colour in self.colours or ())
        if self.colours and (not greys_are_values or has_grey_legend):
            is_void = np.asarray(image) == UNKNOWN_LABEL if image.mode == "P" else np.False_
            labels, unknown_colour = self._match_colours(rgb_codes, is_opaque, is_void)
            if unknown_colour is None:
                return Mask(labels)
            message = f"it has the colour #{unknown_colour:06x}, which no class was given"
            if image.mode not in ("L", "P"):
                raise ValueError(message)
            if image.mode == "P" and not greys_are_values and self._contradicts_palette(image):
                raise ValueError(
                    f"{message}, and its palette indices and colours mean different classes: add "
                    f"that colour's class, or unlabelled=#{unknown_colour:06x}"
                )
        if image.mode == "P" and not greys_are_values:
            return self._decode_palette_indices(image, is_opaque, nodata)
        if not is_grey:
            raise ValueError("it is in colour: give each class its colour, as in sky=#87ceeb")
        return Mask(self._convert_values(grey_levels, nodata))

    def _match_colours(
        self, rgb_codes: Array, is_opaque: Array, is_void: Array | np.bool
    ) -> tuple[UInt8Array, int | None]:
        """Return the labels, and any unknown colour that fills more than an anti-aliased edge."""
        labels = np.full(rgb_codes.shape, UNKNOWN_LABEL, np.uint8)
        for colour, label in self.labels_by_colour.items():
            labels[(rgb_codes == colour) & is_opaque] = label
        is_listed = np.isin(rgb_codes, [*_UNLABELLED_COLOURS, *self.labels_by_colour])
        is_unknown = is_opaque & ~is_listed & ~is_void
        interior, is_solid = rgb_codes[2:-2, 2:-2], is_unknown[2:-2, 2:-2]
        for shift in np.s_[:-4, 2:-2], np.s_[4:, 2:-2], np.s_[2:-2, :-4], np.s_[2:-2, 4:]:
            is_solid &= rgb_codes[shift] == interior
        return labels, int(interior[is_solid][0]) if is_solid.any() else None

    def _contradicts_palette(self, image: Image.Image) -> bool:
        """Return whether the palette lacks entries, or has a class's colour at another's value."""
        palette = _list_palette_colours(image)
        return len(palette) < len(self.names) or any(
            self.labels_by_colour[colour] != self._lookup_table[index]
            for index, colour in enumerate(palette)
            if colour in self.labels_by_colour and colour not in _UNLABELLED_COLOURS
        )

    def _decode_palette_indices(
        self, image: Image.Image, is_opaque: Array, nodata: float | None
    ) -> Mask:
        indices, palette = np.asarray(image), _list_palette_colours(image)
        used_indices = np.flatnonzero(count_labels(indices[is_opaque][None])[: len(palette)])
        map_colours = [int.from_bytes(bytes(rgb)) for rgb in generate_colours(len(self.names))]
        table, values = self._lookup_table, np.where(is_opaque, indices, np.int16(-1))
        if palette == map_colours + [0] * (256 - len(map_colours)):
            # A corrected output of `veduta map` holds class indices, whatever the classes' values.
            table = np.full_like(table, _INVALID_LABEL)
            table[: len(self.names)] = range(len(self.names))
            table[[UNKNOWN_LABEL, -1]] = UNKNOWN_LABEL
        labels = self._convert_values(values, nodata, table)
        colours = {int(table[i]): palette[i] for i in used_indices if i != UNKNOWN_LABEL}
        if len(set(colours.values())) < len(colours):  # the colours identify no class
            return Mask(labels)
        return Mask(labels, Palette(colours, len(palette) < len(self.names)))

    def _convert_values(
        self, values: Array, nodata: float | None, table: Array | None = None
    ) -> UInt8Array:
        """Look up `values` in `table`, or `_lookup_table`. NaN and `nodata` are unlabelled."""
        table = self._lookup_table if table is None else table
        if (
            nodata is not None
            and nodata in self.labels_by_value
            and table[int(nodata)] != UNKNOWN_LABEL
        ):
            raise ValueError(
                f"its no-data value, {nodata:g}, is also the value of the class "
                f"{self.names[table[int(nodata)]]!r}: list the class 'unlabelled' at that value, "
                "or remove the no-data tag"
            )
        if values.dtype == np.uint8:
            labels = table[values]
        else:
            is_valid = (values >= -1) & (values <= _MAX_MASK_VALUE)
            if values.dtype.kind == "f":
                is_valid &= values == np.rint(values)
            labels = table[np.where(is_valid, values, 0).astype(np.int32)]
            labels[~is_valid] = _INVALID_LABEL
            labels[np.isnan(values)] = UNKNOWN_LABEL
        if nodata is not None:
            labels[values == nodata] = UNKNOWN_LABEL
        if (is_invalid := labels == _INVALID_LABEL).any():
            listed_values = sorted(self.labels_by_value)
            raise ValueError(
                f"it holds the value {values[is_invalid][0]}, which no class has (their values are "
                f"from {listed_values[0]} to {listed_values[-1]}): name every class, put "
                f"'unlabelled' first if 0 is no class, and use {UNKNOWN_LABEL} for unknown pixels"
            )
        return labels.astype(np.uint8)


def _is_unlabelled_name(name: str) -> bool:
    return name.casefold() in (*UNLABELLED_NAMES, IGNORE_LABEL)


def _interpret_entry(entry: ClassEntry) -> ClassEntry:
    """Read a description as a colour, as the name in `1=crop`, or as the value in `crop=1`."""
    text = entry.description.strip()
    is_colour = _HEX_COLOUR.fullmatch(text) or _DECIMAL_COLOUR.fullmatch(text)
    if not text or text == entry.name or entry.colour:
        return entry
    if not is_colour and entry.name.isdecimal():
        return ClassEntry(text, value=int(entry.name))
    if not is_colour and text.isdecimal():
        return ClassEntry(entry.name, value=int(text))
    return entry._replace(colour=text) if is_colour or entry.value is None else entry


def _parse_colour(entry: ClassEntry) -> Colour:
    channels = []
    if match := _HEX_COLOUR.fullmatch(entry.colour):
        channels = list(bytes.fromhex(match[1]))
    elif match := _DECIMAL_COLOUR.fullmatch(entry.colour):
        channels = list(map(int, match.groups()))
    if not channels or max(channels) > 255:
        raise DataError(
            f"the class {entry.name!r} has no colour: give every class one, as in "
            f"{entry.name}=#3366cc, or none"
        )
    return channels[0], channels[1], channels[2]


def _list_palette_colours(image: Image.Image) -> list[int]:
    channels = bytes(image.getpalette() or ())
    return [int.from_bytes(channels[start : start + 3]) for start in range(0, len(channels), 3)]


def _open_mask(mask: object) -> tuple[Image.Image, float | None, bool]:
    """Return the upright image, its no-data value, and whether it had an EXIF orientation."""
    if isinstance(mask, Image.Image):
        return _load_upright(mask)
    if not isinstance(mask, str | os.PathLike):
        array = np.asarray(mask)
        if array.dtype.kind not in "biu" or not (
            array.ndim == 2 or array.shape[2:] in ((3,), (4,))
        ):
            raise ValueError("it is not integers of shape (height, width), nor colours")
        return Image.fromarray(array.astype(np.int32 if array.ndim == 2 else np.uint8)), None, False
    if not Path(mask).is_file():
        raise ValueError("it is not a file")
    with Path(mask).open("rb") as file:
        image = formats.open_image(file)
        if image.format == "JPEG" or image.info.get("compression") in ("jpeg", "tiff_jpeg"):
            raise ValueError("it is a JPEG, which alters the values: export it again as PNG")
        return _load_upright(image, formats.load_image)


def _load_upright(
    image: Image.Image, load_pixels: Callable[[Image.Image], object] = methodcaller("load")
) -> tuple[Image.Image, float | None, bool]:
    # A TIFF's tags are read first, since Pillow rotates it and removes its orientation on loading.
    tags = getattr(image, "tag_v2", {})
    nodata = float(tags[_GDAL_NODATA_TAG]) if _GDAL_NODATA_TAG in tags else None
    is_rotated_tiff = tags.get(ExifTags.Base.Orientation, 1) != 1
    load_pixels(image)
    if not tags and ExifTags.Base.Orientation in image.getexif():
        return ImageOps.exif_transpose(image), nodata, True
    return image, nodata, is_rotated_tiff
