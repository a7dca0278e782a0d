"""The state that a review saves beside its table, which concurrent reviews and `--resume` share."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from veduta.files.atomic import open_atomic
from veduta.files.permissions import restrict_access
from veduta.runtime.errors import DataError

_FILE_NAME = "notes.json"
# The attribute of `SessionMetadata` for each key of that file.
_ATTRIBUTES = {
    "classes": "classes",
    "renamed": "renamed_classes",
    "skipped": "skipped_paths",
    "ignore": "ignored_boxes",
}


def get_review_directory(table_path: Path) -> Path:
    return table_path.with_name(f".{table_path.name}.review")


@dataclass(frozen=True)
class SessionMetadata:
    """All that a review saves besides its labels and caches. `renamed_classes` maps the classes of
    the prior predictions to their current names, and `skipped_paths` are normalised.
    """

    classes: list[str] = field(default_factory=list)
    renamed_classes: dict[str, str] = field(default_factory=dict)
    skipped_paths: list[str] = field(default_factory=list)
    ignored_boxes: list[list[float]] = field(default_factory=list)

    @classmethod
    def load(cls, table_path: Path) -> SessionMetadata:
        path = get_review_directory(table_path) / _FILE_NAME
        try:
            fields = json.loads(path.read_bytes()) if path.exists() else {}
            return cls(**{_ATTRIBUTES[key]: value for key, value in fields.items()})
        except (ValueError, KeyError, AttributeError, RecursionError) as error:
            raise DataError(f"{path} is damaged: delete it, which loses no label") from error

    def save(self, table_path: Path) -> None:
        (directory := get_review_directory(table_path)).mkdir(exist_ok=True)
        fields = {key: getattr(self, name) for key, name in _ATTRIBUTES.items()}
        with restrict_access([table_path]), open_atomic(directory / _FILE_NAME) as file:
            file.write(json.dumps(fields).encode())

    def apply_change(self, old: SessionMetadata, new: SessionMetadata) -> SessionMetadata:
        """Return this metadata with the difference from `old` to `new`: a three-way merge."""
        renamings = (list(metadata.renamed_classes.items()) for metadata in (self, old, new))
        return SessionMetadata(
            _merge_lists(self.classes, old.classes, new.classes),
            dict(_merge_lists(*renamings)),
            _merge_lists(self.skipped_paths, old.skipped_paths, new.skipped_paths),
            _merge_lists(self.ignored_boxes, old.ignored_boxes, new.ignored_boxes),
        )


def _merge_lists(current: list[Any], old: list[Any], new: list[Any]) -> list[Any]:
    if current == old:
        return new
    current_keys, old_keys, new_keys = (set(map(repr, items)) for items in (current, old, new))
    removed_keys, added_keys = old_keys - new_keys, new_keys - old_keys - current_keys
    retained_items = [item for item in current if repr(item) not in removed_keys]
    return retained_items + [item for item in new if repr(item) in added_keys]
