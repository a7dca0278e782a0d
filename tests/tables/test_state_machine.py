"""A stateful test of every table schema, through the pipelines and the store that write it."""

import csv
import errno
import os
import tempfile
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.stub_model import StubModel, write_stub_photo
from veduta.data.labels import read_labelled
from veduta.files.digests import digest_file
from veduta.files.paths import normalise_path
from veduta.pipelines import segmentation
from veduta.pipelines.prediction import PredictionJob, run_prediction
from veduta.review.label_store import LabelStore
from veduta.runtime.errors import DataError
from veduta.runtime.parallel import ExecutionContext

CLASSES = "bog", "fen", "01"
PHOTO_INDICES = st.integers(0, 5)
# The number of calls of `fsync` that succeed before the disk is full.
DISK_CAPACITIES = st.sampled_from([None, None, None, 0, 1, 2])


@contextmanager
def simulate_disk(capacity):
    call_indices = count()

    def sync_file(descriptor):
        if capacity is not None and next(call_indices) >= capacity:
            raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch("os.fsync", sync_file):
        try:
            yield
        except OSError as error:
            assert error.errno == errno.ENOSPC


class TableMachine(RuleBasedStateMachine):
    """`labels` and `notes` are what the user typed, by the ID that starts a photo's name."""

    def __init__(self, schema_name, parent_directory):
        super().__init__()
        self.schema_name, self.directory = schema_name, Path(tempfile.mkdtemp(dir=parent_directory))
        self.path, self.photo_directory = self.directory / "shares.csv", self.directory / "in"
        self.photos, self.labels, self.notes, self.serial_numbers = {}, {}, {}, count()
        self.sheet_rows, self.store, self.undo_stack = None, None, []

    def read_rows(self):
        lines = self.path.read_text("utf-8-sig").splitlines()
        return list(csv.DictReader(lines, delimiter=";" if ";" in lines[0] else ","))

    def select_photo(self, index):
        return list(self.photos)[index % len(self.photos)]

    def find_row(self, rows, photo_id):
        return next((row for row in rows if row["path"].startswith(f"in/{photo_id}-")), None)

    def start_review(self):
        self.sheet_rows, self.undo_stack = None, []
        if self.schema_name != "area_fractions":
            self.store = LabelStore(self.path, classes=CLASSES)

    def run_pipeline(self, interrupt_after):
        context = ExecutionContext(1)
        if self.schema_name == "predictions":
            job = PredictionJob([self.photo_directory], self.path, resume=True)
            run_prediction(job, StubModel(CLASSES, interrupt_after=interrupt_after), context)
            return

        def segment_photos(job, photos, *_):
            for index, photo in enumerate(photos):
                if index == interrupt_after:
                    raise KeyboardInterrupt
                yield job.blank_rows[photo]._replace(fractions=[1], digest=digest_file(photo))

        model = SimpleNamespace(classes=["sky"], digest="0" * 64)
        job = segmentation.SegmentationJob(
            [self.photo_directory], self.directory, model, writes_maps=False, resume=True
        )
        with mock.patch.object(segmentation, "_segment_photos", segment_photos):
            segmentation.run_segmentation(job, context)

    @initialize()
    def create_table(self):
        for _ in range(3):
            self.add_photo()
        if self.schema_name == "labels":
            self.path.write_text("path,label\nin/0-.jpg,\nin/1-.jpg,\n")
        else:
            self.run_pipeline(None)
        self.start_review()

    @rule()
    def add_photo(self):
        photo_id = next(self.serial_numbers)
        self.photos[photo_id] = self.photo_directory / f"{photo_id}-.jpg"
        write_stub_photo(self.photos[photo_id], photo_id, (0.9123, 0.5123)[photo_id % 2])

    @precondition(lambda self: self.schema_name != "labels")
    @rule(index=st.integers(1, 5))
    def rename_photo(self, index):
        if photo_id := self.select_photo(index):
            name = f"{photo_id}-{next(self.serial_numbers)}.jpg"
            self.photos[photo_id] = self.photos[photo_id].rename(self.photo_directory / name)
            self.start_review()

    @rule(index=st.integers(1, 5))
    def delete_photo(self, index):
        # Photo 0 stays, since a table with none of the photos is refused.
        if photo_id := self.select_photo(index):
            self.photos.pop(photo_id).unlink()

    @precondition(lambda self: self.schema_name != "labels")
    @rule(kill_after=st.none() | st.integers(0, 6), capacity=DISK_CAPACITIES)
    def resume_run(self, kill_after, capacity):
        with suppress(KeyboardInterrupt), simulate_disk(capacity):
            self.run_pipeline(kill_after)
            paths = {row["path"] for row in self.read_rows()}
            required_paths = {f"in/{photo.name}" for photo in self.photos.values()}
            assert required_paths <= paths
            assert {parse_id(path) for path in paths - required_paths} <= self.edited_ids
            return
        for journal in self.directory.glob("*.partial"):  # a kill loses the buffered bytes
            os.truncate(journal, max(0, journal.stat().st_size - 7))

    @property
    def edited_ids(self):
        return self.labels.keys() | self.notes.keys()

    @rule()
    def open_spreadsheet(self):
        self.sheet_rows = self.read_rows()

    @rule(index=PHOTO_INDICES, edits_label=st.booleans(), delimiter=st.sampled_from(",;"))
    def save_spreadsheet(self, index, edits_label, delimiter):
        """The save is stale if anything was written since `open_spreadsheet`."""
        rows, self.sheet_rows = self.sheet_rows or self.read_rows(), None
        text = f"typed {next(self.serial_numbers)}"
        if row := self.find_row(rows, photo_id := self.select_photo(index)):
            if edits_label and self.store:
                row["label"] = self.labels[photo_id] = text
                self.undo_stack.clear()
            else:
                row["note"] = self.notes[photo_id] = text
        respellings = {"01": "1", "true": "TRUE", "false": "FALSE", "1.000000": "100%"}
        with self.path.open("w", newline="") as file:
            columns = list(dict.fromkeys(name for row in rows for name in row))
            writer = csv.DictWriter(file, columns, delimiter=delimiter)
            writer.writeheader()
            writer.writerows({k: respellings.get(v, v) for k, v in row.items()} for row in rows)

    @precondition(lambda self: self.store)
    @rule(index=PHOTO_INDICES, label=st.sampled_from(CLASSES), capacity=DISK_CAPACITIES)
    def label_in_review(self, index, label, capacity):
        photo = self.photos[photo_id := self.select_photo(index)]
        if self.schema_name == "labels" or f"in/{photo.name}" in self.path.read_text():
            with simulate_disk(capacity):
                self.undo_stack.append((self.store.write_labels({photo: label}), {**self.labels}))
                self.labels[photo_id] = label

    @precondition(lambda self: self.undo_stack)
    @rule()
    def undo_in_review(self):
        revision, self.labels = self.undo_stack.pop()
        self.store.revert_revision(revision)

    @invariant()
    def check_typed_text_is_preserved(self):
        if self.store:
            self.store.reload_labels()
            assert {parse_id(key): label for key, label in self.store.labels.items()} == self.labels
        notes = {parse_id(row["path"]): row["note"] for row in self.read_rows() if row.get("note")}
        assert notes == self.notes

    @invariant()
    def check_one_row_per_photo(self):
        photo_ids = [parse_id(row["path"]) for row in self.read_rows()]
        assert len(photo_ids) == len(set(photo_ids))

    @invariant()
    def check_no_prediction_is_read_as_a_label(self):
        if not self.store:
            return
        self.store.reload_labels()
        try:
            dataset = read_labelled(self.path)
        except DataError as error:
            assert "usable label" in str(error) or "none of the photos" in str(error)
            return
        flags = dataset.guessed or [False] * len(dataset.paths)
        user_paths = [path for path, flag in zip(dataset.paths, flags, strict=True) if not flag]
        assert {parse_id(normalise_path(path)) for path in user_paths} == self.labels.keys()


def parse_id(path):
    return int(Path(path).name.partition("-")[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("schema_name", ["predictions", "area_fractions", "labels"])
def test_table_invariants_hold_after_any_sequence_of_events(schema_name, tmp_path):
    with mock.patch("os.fsync"):
        run_state_machine_as_test(
            seed(0)(lambda: TableMachine(schema_name, tmp_path)),
            settings=settings(max_examples=25, stateful_step_count=25, database=None),
        )
