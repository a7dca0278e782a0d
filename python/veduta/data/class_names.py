"""A model's classes: from a list of names and descriptions, or from the labels given to a fit."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from veduta.data.class_lists import ClassEntry, list_class_entries
from veduta.runtime.arrays import Array, IndexArray
from veduta.runtime.errors import DataError
from veduta.tables.class_names import MISSING_LABELS, normalise_class_name

MAX_CLASSES = 1000


class EncodedLabels(NamedTuple):
    """The sorted `classes`, and the index of each label among them."""

    classes: tuple[Any, ...]
    indices: IndexArray


def encode_labels(labels: Iterable[Any], photo_count: int) -> EncodedLabels:
    """Encode one string or integer per photo, of 2 to `MAX_CLASSES` distinct values."""
    values = convert_column("labels", labels, photo_count)
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.rint(values))).all():
        raise DataError("labels contain NaN or fractions; give each photo a class name or number")
    classes, indices = np.unique(values, return_inverse=True)
    if len(classes) < 2:
        raise DataError(
            f"there is only one class, {classes[0].item()!r}: give photos of at least two"
        )
    _validate_class_count(len(classes))
    return EncodedLabels(tuple(classes.tolist()), indices)


def convert_column(name: str, values: Iterable[Any], photo_count: int) -> Array:
    """Convert the argument `name`, a sequence or one-column table, to shape (`photo_count`,)."""
    if getattr(values, "shape", ())[1:] == (1,):
        values = np.asarray(values)[:, 0]
    values = list(values)
    if len(values) != photo_count:
        raise DataError(f"there are {len(values)} {name} for {photo_count} photos")
    column = np.asarray(values)
    string_count = sum(isinstance(value, str) for value in values)
    if column.ndim != 1 or column.dtype.kind not in "Ubiuf" or 0 < string_count < photo_count:
        raise DataError(f"{name} must be one a photo, all text or all numbers, with none missing")
    return column


def convert_flags(name: str, values: Iterable[Any] | None, photo_count: int) -> Array:
    """Convert the argument `name` to bool (`photo_count`,). None is all false."""
    if values is None:
        return np.zeros(photo_count, bool)
    column = convert_column(f"{name} flags", values, photo_count)
    if column.dtype.kind == "U" or not np.isin(column, (0, 1)).all():
        raise DataError(f"{name} must be true or false for each photo")
    return column.astype(bool)


def read_classes(argument: str) -> dict[str, str]:
    """Return the description of each class in `argument`, a list of entries or a file's path."""
    return validate_classes(argument)


def validate_classes(classes: Iterable[str] | Mapping[str, str]) -> dict[str, str]:
    """Return the description of each of `classes`, which defaults to its name."""
    return build_descriptions(list_class_entries(classes))


def _validate_class_count(class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise DataError(f"there are {class_count:,} classes; the limit is {MAX_CLASSES:,}")


def build_descriptions(entries: Iterable[ClassEntry]) -> dict[str, str]:
    """Validate `entries`, and return the description of each class."""
    descriptions, normalised_names, names_by_description = {}, set[str](), dict[str, str]()
    for position, (name, description, *_) in enumerate(entries, 1):
        name = name.strip()
        description = " ".join((description.strip() or name).split())
        if not name:
            raise DataError(f"class {position} has no name: give it one, or remove the extra comma")
        if name.casefold() in MISSING_LABELS:
            raise DataError(
                f"a label of {name!r} means that there is none: name the class otherwise"
            )
        if not any(map(str.isalnum, description)):
            raise DataError(f"the class {name!r} has no words: describe it, as in {name}=a kitchen")
        if normalise_class_name(name) in normalised_names:
            raise DataError(f"the class {name!r} is given twice: remove one")
        first_name = names_by_description.setdefault(normalise_class_name(description), name)
        if first_name != name:
            raise DataError(
                f"the classes {first_name!r} and {name!r} are described alike: change one"
            )
        normalised_names.add(normalise_class_name(name))
        descriptions[name] = description
    if len(descriptions) < 2:
        raise DataError('give at least two classes, with commas between them: "kitchen,bedroom"')
    _validate_class_count(len(descriptions))
    return descriptions
