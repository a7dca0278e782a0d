"""The pipelines of `predict` and `sort`: photos to a predictions CSV and class directories."""

import io
import os
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from heapq import nsmallest
from pathlib import Path
from typing import TYPE_CHECKING

from veduta.files.atomic import path_exists
from veduta.files.digests import digest_files, format_digest
from veduta.files.discovery import require_photos
from veduta.files.serialisation import load_model
from veduta.images.boxes import Box
from veduta.pipelines import outputs
from veduta.pipelines.class_directories import ClassDirectories
from veduta.runtime.errors import DataError, ModelFileError
from veduta.runtime.parallel import ExecutionContext, map_ordered
from veduta.runtime.progress import track_progress
from veduta.tables.editable import EditableTable
from veduta.tables.escaping import format_path_cells
from veduta.tables.predictions import (
    ANSWERED_BY_NETWORK,
    LABELLED_BY_MODEL,
    LABELLED_BY_USER,
    REASON_LOW_CONFIDENCE,
    PredictionRow,
    PredictionSchema,
)
from veduta.tables.resumable import (
    PhotoListing,
    ResumableTable,
    RowWriter,
    find_journals,
    get_journal_path,
    read_journal,
)
from veduta.tables.review_metadata import SessionMetadata

if TYPE_CHECKING:
    from veduta.model.scene import Prediction, SceneModel

# Each photo with its row.
type _PhotoRows = Generator[tuple[Path, PredictionRow]]

# An estimate of a row's size without its path.
_ROW_BYTE_COUNT = 100
# The number of rows of a finished CSV that are predicted again to verify the model.
_VERIFIED_ROW_COUNT = 32


@dataclass
class PredictionJob:
    """The photos in `search_paths`, and the outputs for their predictions.

    Rows go to `csv_path`, or to standard output if it is `None`. Their paths are relative to
    `root_directory`, by default the CSV's. Photos are also copied, or with `link` linked, into
    `sorted_directory`. `on_resume` receives the number of rows that `resume` reuses.
    """

    search_paths: Sequence[Path]
    csv_path: Path | None = None
    root_directory: Path | None = None
    sorted_directory: Path | None = None
    link: bool = False
    resume: bool = False
    overwrite: bool = False
    on_resume: Callable[[int], None] = lambda row_count: None

    def __post_init__(self) -> None:
        self.photos = require_photos(self.search_paths)
        base_directory = self.root_directory or (self.csv_path and self.csv_path.parent)
        self.listing = PhotoListing(self.photos, base_directory, self.search_paths)

    def validate_outputs(self, other_inputs: outputs.InputPaths = ()) -> None:
        """Validate and lock the outputs, none of which may be a photo or in `other_inputs`."""
        if self.csv_path:
            self._validate_csv(self.csv_path, [*other_inputs, *self.photos])
        if self.sorted_directory:
            self._validate_sorted_directory(self.sorted_directory)

    def _validate_csv(self, path: Path, inputs: outputs.InputPaths) -> None:
        byte_count = sum(len(cell) + _ROW_BYTE_COUNT for cell in self.listing.cells)
        outputs.validate_outputs([path], inputs, overwrite=True, byte_count=byte_count)
        if self.overwrite or self.resume:
            return
        for journal_path in find_journals(path):
            raise DataError(
                f"{journal_path} holds an unfinished run: "
                "give --resume, or --overwrite to start again"
            )
        if os.path.lexists(path):
            raise DataError(
                f"{path} exists: give --resume to update it, or --overwrite to replace it"
            )

    def _validate_sorted_directory(self, directory: Path) -> None:
        for search_path in self.search_paths:
            if directory.resolve().is_relative_to(search_path.resolve()):
                raise DataError(
                    f"{directory} is inside {search_path}, so the next run would sort it too: "
                    "choose another directory"
                )
        copied_photos = () if self.link or directory.exists() else self.photos
        byte_count = sum(photo.stat().st_size for photo in copied_photos if photo.is_file())
        outputs.validate_directory(directory, byte_count)
        outputs.lock_output(directory)


@dataclass
class PredictionSummary:
    """Row counts. `network_count` is `None` unless the model is a cascade."""

    labelled_count: int = 0
    uncertain_count: int = 0
    error_count: int = 0
    network_count: int | None = None

    def count_row(self, row: PredictionRow) -> None:
        if row.has_failed():
            self.error_count += 1
            return
        self.labelled_count += bool(row.label)
        self.uncertain_count += row.is_uncertain()
        if self.network_count is not None:
            self.network_count += row.answered_by == ANSWERED_BY_NETWORK


def run_prediction(
    job: PredictionJob, model: SceneModel, context: ExecutionContext
) -> PredictionSummary:
    """Predict the photos of `job`, whose outputs must have been validated, and write them."""
    run = _PredictionRun(job, model, context)
    photo_rows, is_update = run.print_rows(), False
    if job.csv_path:
        table, completed_cells = run.open_table(job.csv_path)
        photo_rows, is_update = run.write_rows(table, completed_cells), table.is_update
    summary = PredictionSummary(network_count=0 if model.is_cascade else None)
    try:
        class_directories = (
            ClassDirectories(
                job.sorted_directory,
                job.search_paths,
                job.photos,
                run.classes,
                link=job.link,
                is_same_model=is_update,
            )
            if job.sorted_directory
            else nullcontext()
        )
        with class_directories as directories, closing(photo_rows):
            for photo, row in photo_rows:
                summary.count_row(row)
                if directories and not row.has_failed():
                    directories.add_photo(photo, row)
    except BaseException as error:
        if job.csv_path and find_journals(job.csv_path):
            error.add_note(outputs.RESUME_HINT)
        raise
    return summary


def fit_zero_shot_model(
    job: PredictionJob,
    descriptions: Mapping[str, str],
    context: ExecutionContext,
    backbone: str,
    *,
    use_cascade: bool,
    ignore: Sequence[Box],
    seed: int,
) -> SceneModel:
    """Return a model of the class `descriptions` for the photos of `job`."""
    from veduta.model import distillation

    # Other photos would give another model, so a resumed run loads the first run's checkpoint.
    csv_path = job.csv_path
    checkpoint = csv_path and csv_path.with_name(f".{csv_path.name}.veduta")
    is_resumed = csv_path and job.resume and (csv_path.exists() or find_journals(csv_path))
    if is_resumed and use_cascade and checkpoint and checkpoint.exists():
        return distillation.load_student_checkpoint(
            checkpoint, descriptions, backbone, context.n_jobs
        )
    model = distillation.learn_from_words(
        _resolve_for_workers(job.photos, context),
        descriptions,
        backbone=backbone,
        hand_over=use_cascade and not is_resumed,
        ignore=ignore,
        n_jobs=context.n_jobs,
        seed=seed,
        map_batches=context.executor,
    )
    if checkpoint and not is_resumed:
        distillation.save_student_checkpoint(model, checkpoint)
    return model


def validate_model_output(job: PredictionJob, path: Path, model: SceneModel) -> None:
    """Raise `DataError` if saving `model` to `path` would, without `overwrite`, replace a file that
    is not that model.
    """
    if job.overwrite or not path_exists(path):
        return
    with suppress(ModelFileError):
        if load_model(path, type(model)).digest == model.digest:
            return
    raise DataError(f"{path} exists, and is not the model of this run: give --save another file")


def export_predictions(
    csv_path: Path,
    photos: Sequence[Path],
    predictions: Sequence[Prediction],
    sorted_directory: Path | None = None,
    *,
    link: bool = False,
) -> None:
    """Write existing `predictions` of `photos` to a new CSV, and to a new `sorted_directory`."""
    cells = format_path_cells(photos, csv_path.parent)
    rows = list(map(_build_row, cells, predictions, strict=True))
    if sorted_directory:
        digests = digest_files(photos)
        rows = [row._replace(digest=digest) for row, digest in zip(rows, digests, strict=True)]
        classes = {row.label for row in rows if row.label}
        search_paths = list({photo.parent for photo in photos})
        sorted_directory.mkdir()
        with ClassDirectories(
            sorted_directory, search_paths, photos, classes, link=link, is_same_model=False
        ) as directories:
            for photo, row in zip(photos, rows, strict=True):
                if not row.has_failed():
                    directories.add_photo(photo, row)
    EditableTable.from_rows(PredictionSchema(), rows).save_table(csv_path)


class _PredictionRun:
    def __init__(self, job: PredictionJob, model: SceneModel, context: ExecutionContext) -> None:
        self._job, self._listing, self._model, self._context = job, job.listing, model, context
        self.classes = {str(name) for name in model.classes}
        self._schema = PredictionSchema(self.classes, job.listing)
        self._renamed_classes: dict[str, str] = {}

    def print_rows(self) -> _PhotoRows:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        writer = RowWriter(sys.stdout, self._schema)
        writer.write_header()
        for photo, row in self._predict_rows(range(len(self._listing.photos))):
            writer.write_row(row)
            yield photo, row
        sys.stdout.flush()

    def open_table(self, csv_path: Path) -> tuple[ResumableTable[PredictionRow], set[str]]:
        """Return the output, and the path cells of the photos that need no new prediction."""
        journal_rows, is_update = self._read_journals(csv_path) if self._job.resume else ([], False)
        csv_rows = EditableTable.from_file(self._schema, csv_path).read_rows() if is_update else []
        if is_update and self._adopt_renamed_classes(csv_rows, csv_path):
            csv_rows = EditableTable.from_file(self._schema, csv_path).read_rows()
        self._digest_recorded_photos([*csv_rows, *journal_rows], csv_path)
        pairs = [(cell, row) for row in csv_rows if (cell := self._listing.find_cell(row.path))]
        self._verify_model(pairs, csv_path)
        resumed_rows = {row.path: row for row in journal_rows if self._schema.is_current(row)}
        stale_cells = {cell for cell, row in pairs if not self._schema.is_reusable(row)}
        completed_cells = ({cell for cell, _ in pairs} - stale_cells) | resumed_rows.keys()
        if self._job.resume:
            self._job.on_resume(len(completed_cells))
        table = ResumableTable(
            self._schema,
            self._listing,
            csv_path,
            get_journal_path(csv_path, self._model.digest, is_update=is_update),
            resumed_rows=resumed_rows,
            is_update=is_update,
            other_text=self.classes,
        )
        return table, completed_cells

    def write_rows(
        self, table: ResumableTable[PredictionRow], completed_cells: set[str]
    ) -> _PhotoRows:
        """Yield every photo's final row, in order. The CSV is complete after the last."""
        listing = self._listing
        pending = [index for index, cell in enumerate(listing.cells) if cell not in completed_cells]
        with table.open_journal():
            for stale_journal in set(find_journals(table.path)) - {table.journal_path}:
                stale_journal.unlink()
            for photo, row in self._predict_rows(pending):
                table.append_row(row.path, row)
                if not table.needs_merge:
                    yield photo, row
        merged_rows = table.commit_rows()
        for photo, cell in zip(listing.photos, listing.cells, strict=True):
            if cell in merged_rows:
                yield photo, merged_rows[cell]

    def _adopt_renamed_classes(self, rows: Sequence[PredictionRow], csv_path: Path) -> bool:
        """Use the names that a review gave to classes in `rows`. Return whether there are any."""
        renamed = SessionMetadata.load(csv_path).renamed_classes
        if not renamed:
            return False
        # The CSV may have been replaced since, and then has the model's names again.
        names = {row.guess for row in rows if not row.is_user_labelled()} - {*renamed.values()}
        self._renamed_classes = {old: new for old, new in renamed.items() if old not in names}
        self.classes = {self._renamed_classes.get(name, name) for name in self.classes}
        self._schema = PredictionSchema(self.classes, self._listing)
        return True

    def _build_row(self, path: str, prediction: Prediction) -> PredictionRow:
        row, renamed = _build_row(path, prediction), self._renamed_classes
        if not renamed:
            return row
        label, guess, runner_up = (renamed.get(n, n) for n in (row.label, row.guess, row.runner_up))
        return row._replace(label=label, guess=guess, runner_up=runner_up)

    def _classify_photos(self, photos: Sequence[Path]) -> Iterable[Prediction]:
        if not photos:
            return ()
        return self._model.classify(
            _resolve_for_workers(photos, self._context),
            n_jobs=self._context.n_jobs,
            map_batches=self._context.executor,
            digests=True,
        )

    def _predict_rows(self, photo_indices: Sequence[int]) -> _PhotoRows:
        listing = self._listing
        photos = [listing.photos[index] for index in photo_indices]
        with track_progress("Predicting", len(photos)) as advance:
            for index, prediction in zip(photo_indices, self._classify_photos(photos), strict=True):
                advance(1)
                yield listing.photos[index], self._build_row(listing.cells[index], prediction)

    def _read_journals(self, csv_path: Path) -> tuple[list[PredictionRow], bool]:
        """Return the rows of unfinished runs, and whether this run updates an existing CSV."""
        replacement_journal = get_journal_path(csv_path, self._model.digest, is_update=False)
        update_journal = get_journal_path(csv_path, self._model.digest, is_update=True)
        rows = []
        for path in find_journals(csv_path):
            # Rows from version 0.1 have no digest, and cannot be reused.
            rows += [row for row in read_journal(self._schema, path) if row.digest or row.error]
            if rows and path not in (replacement_journal, update_journal):
                raise _build_model_mismatch_error(path)
        # A run that began with --overwrite still replaces the CSV, unless that was saved since.
        is_update = path_exists(csv_path) and not (
            rows
            and path_exists(replacement_journal)
            and csv_path.stat().st_mtime_ns <= replacement_journal.stat().st_mtime_ns
        )
        return rows, is_update

    def _digest_recorded_photos(self, rows: Sequence[PredictionRow], csv_path: Path) -> None:
        """Store in the listing the current digest of each photo with a prediction in `rows`."""
        recorded_cells = {self._listing.find_cell(row.path) for row in rows if row.is_predicted()}
        if recorded_cells == {None}:
            raise DataError(
                f"{csv_path} is of other photos, such as {rows[0].path}: "
                "give the same photos and --root as before, or another output"
            )
        cells = [cell for cell in self._listing.cells if cell in recorded_cells]
        photos = _resolve_for_workers(list(map(self._listing.get_photo, cells)), self._context)
        self._listing.digests.update(zip(cells, digest_files(photos, self._context), strict=True))

    def _verify_model(self, pairs: Iterable[tuple[str, PredictionRow]], csv_path: Path) -> None:
        """Raise `DataError` unless the model reproduces a sample of the (path cell, row) `pairs`.

        A finished CSV does not name its model. The least confident rows differ most between models.
        """
        sample = nsmallest(
            _VERIFIED_ROW_COUNT,
            (
                (row.parse_confidence() or 1, self._listing.get_photo(cell), row)
                for cell, row in pairs
                if row.is_predicted() and (self._schema.is_current(row) or not row.digest)
            ),
        )
        rows = [row for _, _, row in sample]
        predictions = self._classify_photos([photo for _, photo, _ in sample])
        mismatches = [
            row
            for row, prediction in zip(rows, predictions, strict=True)
            if prediction.error is None
            and not row.has_same_prediction(self._build_row(row.path, prediction))
        ]
        # Users edit some rows. Without digests, modified photos cause mismatches too.
        max_mismatch_rate = 0.25 if all(row.digest for row in rows) else 0.5
        if len(mismatches) > max_mismatch_rate * len(rows):
            evidence = f", judging by the row of {mismatches[0].path}"
            raise _build_model_mismatch_error(csv_path, evidence)


def _build_row(path: str, prediction: Prediction) -> PredictionRow:
    if prediction.error is not None:
        return PredictionRow(path, error=prediction.error.encode("ascii", "replace").decode())
    has_training_label = prediction.given_label is not None
    is_uncertain = bool(prediction.unsure) and not has_training_label
    return PredictionRow(
        path,
        label=str(prediction.given_label if has_training_label else prediction.label),
        confidence=f"{prediction.confidence:.4f}",
        unsure=str(is_uncertain).lower(),
        runner_up=str(prediction.runner_up),
        reason=(prediction.reason or REASON_LOW_CONFIDENCE) if is_uncertain else "",
        guess=str(prediction.label),
        labelled_by=LABELLED_BY_USER if has_training_label else LABELLED_BY_MODEL,
        digest=format_digest(prediction.digest) if prediction.digest else "",
        answered_by=prediction.answered_by or "",
    )


def _resolve_for_workers(photos: Sequence[Path], context: ExecutionContext) -> Sequence[Path]:
    """A cluster's workers have other working directories, so they need absolute paths."""
    return photos if context.executor is map_ordered else [photo.absolute() for photo in photos]


def _build_model_mismatch_error(path: Path, evidence: str = "") -> DataError:
    return DataError(
        f"{path} was made by another model{evidence}: "
        "give that model or another output, or start again with --overwrite"
    )
