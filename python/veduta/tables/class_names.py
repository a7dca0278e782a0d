"""Class name validation: inconsistent spellings, multiple labels, splits and nested directories."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from veduta.runtime.errors import DataError

# The names that labelling tools export for unlabelled photos.
UNLABELLED_NAMES = (
    "no_label", "no label", "nolabel", "no-label", "unlabeled", "unlabelled", "unsorted",
)  # fmt: skip
MISSING_LABELS = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null", *UNLABELLED_NAMES)

_SPLIT_KEYWORD = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?)(?![a-z])")
_NUMBER = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d{1,2})?)\s*(%?)")
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/](\d\d?)")
_LIST_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_CONJUNCTION = re.compile(r"\s+and\s+|[\s/+&#]+")


class LabelRecord(NamedTuple):
    """A photo's label in one source. `origin` names the source, and the line if it is a file."""

    path: Path
    label: str
    group: str
    is_pseudo_labelled: bool
    origin: str


def normalise_class_name(name: str) -> str:
    """Return a key that ignores case, Unicode form, repeated spaces and trailing full stops."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def parse_spreadsheet_value(cell: str) -> Hashable:
    """Return the value that a spreadsheet stores for `cell`: a number, date, Boolean or text."""
    text = cell.strip().lower()
    if number := _NUMBER.fullmatch(text):
        return float(number[1].replace(",", ".")) / (100 if number[2] else 1)
    if date := _DAY_AND_MONTH.fullmatch(text):
        return int(date[1]), int(date[2])
    return text if text in ("true", "false") else unicodedata.normalize("NFC", cell.strip())


def group_by_spreadsheet_value(labels: Iterable[str]) -> dict[Hashable, list[str]]:
    labels_by_value = defaultdict(list)
    for label in sorted(set(labels)):
        labels_by_value[parse_spreadsheet_value(label)].append(label)
    return labels_by_value


def find_split_names(names: Iterable[str]) -> list[str]:
    """Return the `names` that denote data splits: train and test, or seg_train and seg_test."""
    unique_names = sorted(set(names))
    names_by_stem = defaultdict(list)
    for name in unique_names:
        stem, match_count = _SPLIT_KEYWORD.subn("", name.lower(), count=1)
        if match_count:
            names_by_stem[stem].append(name)
    # A single "train" among other names is a class, like "bus", and so is "train station".
    single_split = unique_names if len(unique_names) == 1 and "" in names_by_stem else []
    return next((group for group in names_by_stem.values() if len(group) > 1), single_split)


def validate_spellings(origins: Mapping[str, str], distinct_sets: Collection[set[str]]) -> None:
    """Raise `DataError` for two spellings of a label, unless one of `distinct_sets` has both.

    `origins` maps each label to the location of its first occurrence.
    """
    spellings: dict[str, str] = {}
    for label, origin in origins.items():
        # pandas writes 1 as 1.0, whereas 01 and 1.10 may be distinct codes.
        key = re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalise_class_name(label))
        spelling = spellings.setdefault(key, label)
        if spelling != label and not any({spelling, label} <= names for names in distinct_sets):
            raise DataError(
                f"{origin}: label {label!r} is also written {spelling!r}; spell it one way"
            )


def validate_single_labels(origins: Mapping[str, str], model_classes: Collection[str] = ()) -> None:
    """Raise `DataError` for a label that is a list of other labels, and warn if one may be.

    `origins` is as in `validate_spellings`. Labels in `model_classes` are exempt.
    """
    known_names, ambiguous_labels = set(map(normalise_class_name, origins)), []
    for label, origin in origins.items():
        if label in model_classes:
            continue
        items = set(_LIST_SEPARATOR.split(normalise_class_name(label)))
        words = set(_CONJUNCTION.split(normalise_class_name(label)))
        if len(items) > 1 and items <= known_names and not _NUMBER.fullmatch(label):
            raise build_multi_label_error(origin, label)
        may_be_list = len(items) > 1 and (items & known_names or re.search("[;|]", label))
        if may_be_list or (len(words) > 1 and words <= known_names):
            ambiguous_labels.append(f"{origin}: {label!r}")
    if ambiguous_labels:
        warnings.warn(
            f"{ambiguous_labels[0]} looks like several labels, and is taken for one class "
            f"({len(ambiguous_labels)} such in all); give each photo one label",
            stacklevel=2,
        )


def build_multi_label_error(origin: str, labels: object) -> DataError:
    return DataError(f"{origin}: several labels on one photo ({labels}); keep one label a photo")


def warn_about_spreadsheet_collisions(labels: Iterable[str]) -> None:
    """Warn about `labels` that become equal when a spreadsheet saves them, such as 1.1 and 1.10."""
    groups = group_by_spreadsheet_value(labels).values()
    if collisions := [" and ".join(group) for group in groups if len(group) > 1]:
        warnings.warn(
            f"a spreadsheet would merge the classes {'; '.join(collisions)}: "
            "if they differ, start their names with a letter, and if not, spell them one way",
            stacklevel=2,
        )


def warn_about_nested_classes(records: Sequence[LabelRecord], source: Path) -> None:
    """Warn if the directories that give the labels seem to be parents of the class directories."""
    pairs = {(record.label, record.group) for record in records}
    labels = sorted({label for label, _ in pairs})
    if len(pairs) < 2 or not all(group for _, group in pairs):
        return
    if len(labels) == 1:
        hint = f"if the classes lie a level down, start from {labels[0]}"
    elif all(len(label) == 1 and group.lower()[0] == label.lower() for label, group in pairs):
        hint = "if the classes lie a level down, move them up or list them in a CSV"
    else:
        return
    warnings.warn(f"{source} has only the classes {', '.join(labels)}: {hint}", stacklevel=2)
