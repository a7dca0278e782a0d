"""`veduta predict` in this process, with a stub model that reads its predictions from the files."""

import csv
import hashlib
from pathlib import Path
from unittest import mock

from click.testing import CliRunner
from veduta.cli import main, options
from veduta.model.scene import Prediction

MIN_CONFIDENCE = 0.6


class StubModel:
    """Parses a photo as the text `class_index confidence comment`.

    `shift` is added to the class index, and gives the model another digest. `training_labels` is
    by file name. The model raises `KeyboardInterrupt` after `interrupt_after` photos.
    """

    is_cascade = False

    def __init__(
        self, classes=("bog", "fen", "moor"), shift=0, training_labels=None, interrupt_after=None
    ):
        self.classes, self.shift, self.digest = classes, shift, f"{shift:x}" * 64
        self.training_labels, self.interrupt_after = training_labels or {}, interrupt_after
        self.classified_names = []

    def classify(self, photos, **_):
        for photo in photos:
            if len(self.classified_names) == self.interrupt_after:
                raise KeyboardInterrupt
            self.classified_names.append(photo.name)
            if not (content := photo.exists() and photo.read_bytes()):
                yield Prediction(error="the file is empty")
                continue
            class_index, confidence = map(float, content.split()[:2])
            class_index = int(class_index) + self.shift
            yield Prediction(
                label=self.classes[class_index % len(self.classes)],
                confidence=confidence,
                unsure=confidence < MIN_CONFIDENCE,
                runner_up=self.classes[(class_index + 1) % len(self.classes)],
                digest=hashlib.sha256(content).digest()[:16],
                reason="unfamiliar" if confidence < MIN_CONFIDENCE else None,
                given_label=self.training_labels.get(photo.name),
            )


def write_stub_photo(path, class_index, confidence=0.9123, comment=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"{class_index} {confidence} {comment or ascii(path)}")


def write_stub_photos():
    """Write in/0.jpg to in/5.jpg: bog, fen and moor twice. The last two are uncertain."""
    for index in range(6):
        write_stub_photo(f"in/{index}.jpg", index % 3, round(0.9512 - 0.1 * index, 4))


def run_predict(arguments="in -o out.csv --resume", model=None, status=0):
    """Assert the exit `status`, and return standard error."""
    with (
        mock.patch.object(options, "load_scene_model", return_value=model or StubModel()),
        # An interrupted command would exit this process if other tests' threads are running.
        mock.patch("threading.enumerate", list),
    ):
        result = CliRunner().invoke(main, ["predict", *arguments.split()], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result.stderr


def read_rows():
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_column(column_name):
    return [row[column_name] for row in read_rows()]


def write_rows(rows, columns=None, **dialect):
    with Path("out.csv").open("w", encoding="utf-8", newline="") as file:
        columns = columns or list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.DictWriter(file, columns, extrasaction="ignore", **dialect)
        writer.writeheader()
        writer.writerows(rows)


def edit_rows(cells_by_row_index, columns=None):
    rows = read_rows()
    for row_index, cells in cells_by_row_index.items():
        rows[row_index].update(cells)
    write_rows(rows, columns)
