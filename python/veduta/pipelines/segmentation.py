"""The pipeline of `map`: photos to label maps, shares.csv and an optional report."""

import io
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from veduta.files.atomic import path_exists
from veduta.files.digests import digest_file, digest_files, format_digest
from veduta.files.map_files import delete_unedited_map, has_valid_checksum
from veduta.files.permissions import restrict_access
from veduta.images import rasters
from veduta.images.loading import LoadedPhoto, map_photo_batches
from veduta.images.palettes import generate_colours
from veduta.images.sources import PhotoSource
from veduta.model.scene import SceneModel
from veduta.pipelines import outputs
from veduta.pipelines.map_paths import assign_map_paths
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import BATCH_SIZE, ExecutionContext
from veduta.segmentation.model import RegionMap, RegionModel
from veduta.segmentation.tiling import map_mosaic
from veduta.tables.area_fractions import AreaFractionRow, AreaFractionSchema
from veduta.tables.editable import EditableTable
from veduta.tables.escaping import escape_path, unescape_path
from veduta.tables.resumable import PhotoListing, ResumableTable, read_journal


@dataclass
class SegmentationJob:
    """The photos in `search_paths`, the `model` that segments them, and the outputs.

    A `SceneModel` needs a `tile_size`, and `quick` is as in `map_mosaic`. The report shows up to
    `max_report_maps` maps. `on_resume` receives the number of rows that `resume` reuses.
    """

    search_paths: Sequence[Path]
    output_directory: Path
    model: RegionModel | SceneModel
    tile_size: int | None = None
    quick: bool = False
    writes_maps: bool = True
    report_path: Path | None = None
    max_report_maps: int = 60
    resume: bool = False
    overwrite: bool = False
    on_resume: Callable[[int], None] = lambda row_count: None

    def __post_init__(self) -> None:
        self.map_paths = assign_map_paths(
            self.search_paths, self.output_directory, self._choose_suffix
        )
        self.csv_path = self.output_directory / "shares.csv"
        self.journal_path = self.output_directory / "shares.csv.partial"
        map_paths = self.map_paths.values() if self.writes_maps else ()
        self.output_paths = [self.csv_path, self.journal_path, *map_paths]
        self.listing = PhotoListing(list(self.map_paths), self.output_directory, self.search_paths)
        # The cells that are known before a photo is segmented.
        self.blank_rows = {
            photo: AreaFractionRow(cell, map=self._format_map_cell(photo), model=self.model_id)
            for photo, cell in zip(self.map_paths, self.listing.cells, strict=True)
        }

    @property
    def model_id(self) -> str:
        """The value of the column `model`."""
        settings = f" tile {self.tile_size}" * bool(self.tile_size) + " quick" * self.quick
        return f"id:{self.model.digest[:12]}{settings}"

    def validate_outputs(self, other_inputs: outputs.InputPaths = ()) -> None:
        """Validate and lock the outputs, none of which may be a photo or in `other_inputs`."""
        may_replace = self.resume or self.overwrite
        for path in (self.csv_path, self.journal_path):
            if not may_replace and path.exists():
                raise DataError(f"{path} exists: give --resume to go on, or --overwrite")
        inputs = [*other_inputs, *self.map_paths]
        if self.report_path:
            outputs.validate_outputs([self.report_path], inputs, overwrite=may_replace)
        outputs.validate_outputs(self.output_paths, inputs, overwrite=may_replace)
        outputs.lock_output(self.output_directory)

    def _choose_suffix(self, photo: Path) -> str:
        is_tiled = self.tile_size is not None
        return rasters.choose_map_suffix(photo, is_tiled) if self.writes_maps else ".png"

    def _format_map_cell(self, photo: Path) -> str:
        if not self.writes_maps:
            return ""
        return escape_path(str(self.map_paths[photo].relative_to(self.output_directory)))


def run_segmentation(job: SegmentationJob, context: ExecutionContext) -> list[AreaFractionRow]:
    """Segment the photos of `job`, whose outputs must have been validated. Return their rows."""
    classes = list(map(str, job.model.classes))
    schema = AreaFractionSchema(classes, job.listing)
    table, rows, previous_rows = _open_table(job, schema, context)
    map_guard = _MapGuard(job, previous_rows)
    pending_photos = [photo for photo in job.map_paths if photo not in rows]
    try:
        with table.open_journal():
            results = _segment_photos(job, pending_photos, map_guard, context)
            for photo, result in zip(pending_photos, results, strict=True):
                if isinstance(result, PhotoError):
                    if len(job.map_paths) == 1:
                        raise result
                    result = job.blank_rows[photo]._replace(error=result.cause, map="")
                rows[photo] = result
                table.append_row(result.path, result)
    except BaseException as error:
        if rows:
            error.add_note(outputs.RESUME_HINT)
        raise
    if not any(row.fractions for row in rows.values()):
        job.journal_path.unlink()
        row = next(iter(rows.values()))
        raise DataError(f"no photo could be mapped; the first was {row.path}: {row.error}")
    table.commit_rows()
    map_guard.delete_orphans(schema.orphaned_maps)
    if paths := sorted(map_guard.preserved_paths):
        warnings.warn(
            "kept the maps that were edited, or that veduta did not write: delete one to have its "
            f"photo mapped again ({len(paths):,}, such as {paths[0]})",
            stacklevel=2,
        )
    rows = {photo: rows[photo] for photo in job.map_paths}
    if job.report_path:
        from veduta.report.segmentation import write_segmentation_report

        colours = getattr(job.model, "colours", None) or generate_colours(len(classes))
        write_segmentation_report(
            job.report_path, rows, job.map_paths, classes, colours, job.max_report_maps, context
        )
    return list(rows.values())


class _MapGuard:
    """Ensures that `resume` replaces or deletes only maps that veduta wrote and nobody edited."""

    def __init__(self, job: SegmentationJob, previous_rows: Sequence[AreaFractionRow]) -> None:
        self._job, self._rows_by_map = job, {row.map: row for row in previous_rows}
        self.preserved_paths: list[Path] = []

    def preserve_if_edited(self, photo: Path) -> bool:
        """Return whether the map of `photo` must not be replaced, and if so record its path."""
        path = self._job.map_paths[photo]
        if not (self._job.resume and path_exists(path)) or has_valid_checksum(path):
            return False
        row = self._rows_by_map.get(self._job.blank_rows[photo].map)
        if row and _is_unedited_legacy_map(path, row.fractions):
            return False
        self.preserved_paths.append(path)
        return True

    @contextmanager
    def choose_mosaic_output(self, photo: Path) -> Iterator[Path]:
        """Without an output, `map_mosaic` would hold the whole map in memory."""
        path = self._job.map_paths[photo]
        if self.preserve_if_edited(photo):
            with tempfile.TemporaryDirectory(prefix=".veduta-", dir=path.parent) as directory:
                yield Path(directory, path.name)
        else:
            yield path

    def delete_orphans(self, map_cells: set[str]) -> None:
        """Delete the unedited maps of photos that were deleted or renamed."""
        directory = self._job.output_directory.resolve()
        current_cells = {row.map.casefold() for row in self._job.blank_rows.values()}
        for cell in map_cells if self._job.writes_maps else ():
            path = Path(os.path.normpath(directory / unescape_path(cell)))
            if cell.casefold() not in current_cells and path.is_relative_to(directory):
                delete_unedited_map(path)


def _is_unedited_legacy_map(path: Path, fractions: Sequence[float]) -> bool:
    """Return whether `path`, from a version without checksums, has veduta's exact PNG encoding and
    the area `fractions` of its row.
    """
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        if image.format == "PNG" and image.mode == "P" and fractions:
            counts = np.array(image.histogram()[: len(fractions)])
            image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            has_same_counts = np.allclose(counts / max(1, int(counts.sum())), fractions, 0, 1e-6)
            return has_same_counts and buffer.getvalue() == path.read_bytes()
    return False


def _validate_model(job: SegmentationJob, rows: Sequence[AreaFractionRow], path: Path) -> None:
    if any(row.model not in ("", job.model_id) for row in rows):
        raise DataError(
            f"{path} was made by another model or with other settings: give those or "
            "another directory, or start again with --overwrite"
        )


def _open_table(
    job: SegmentationJob, schema: AreaFractionSchema, context: ExecutionContext
) -> tuple[ResumableTable[AreaFractionRow], dict[Path, AreaFractionRow], list[AreaFractionRow]]:
    """Return the output, the earlier rows of unchanged photos whose required maps exist, and all
    earlier rows.
    """
    journal_rows = read_journal(schema, job.journal_path) if job.resume else []
    _validate_model(job, journal_rows, job.journal_path)
    is_update = job.resume and path_exists(job.csv_path)
    try:
        csv_rows = EditableTable.from_file(schema, job.csv_path).read_rows() if is_update else []
        _validate_model(job, csv_rows, job.csv_path)
    except DataError:
        # A run that began with --overwrite still replaces the CSV, unless that was saved since.
        if not journal_rows or job.csv_path.stat().st_mtime > job.journal_path.stat().st_mtime:
            raise
        is_update, csv_rows = False, []
    previous_rows = [row for row in (*csv_rows, *journal_rows) if row.fractions]
    rows_by_cell = {job.listing.find_cell(row.path): row for row in previous_rows}
    candidates = {
        photo: row
        for photo, blank_row in job.blank_rows.items()
        if (row := rows_by_cell.get(blank_row.path))
        and (not job.writes_maps or (row.map == blank_row.map and job.map_paths[photo].is_file()))
    }
    digests = digest_files(list(candidates), context)
    reused_rows = {
        photo: row
        for (photo, row), digest in zip(candidates.items(), digests, strict=True)
        if row.digest == digest
    }
    reused_digests = {job.blank_rows[photo].path: row.digest for photo, row in reused_rows.items()}
    job.listing.digests.update(reused_digests)
    if job.resume:
        job.on_resume(len(reused_rows))
    table = ResumableTable(
        schema,
        job.listing,
        job.csv_path,
        job.journal_path,
        resumed_rows={
            row.path: row for row in journal_rows if reused_digests.get(row.path) == row.digest
        },
        is_update=is_update,
        other_text=(row.map for row in job.blank_rows.values()),
    )
    return table, reused_rows, previous_rows


def _segment_photos(
    job: SegmentationJob, photos: Sequence[Path], map_guard: _MapGuard, context: ExecutionContext
) -> Iterator[AreaFractionRow | PhotoError]:
    """Yield each photo's row, after its map has been saved."""
    model = job.model

    def fill_row(photo: Path, region_map: RegionMap, digest: str) -> AreaFractionRow:
        return job.blank_rows[photo]._replace(
            fractions=list(region_map.shares.values()),
            unfamiliar=region_map.unfamiliar,
            digest=digest,
        )

    def segment_mosaic(photo: Path) -> AreaFractionRow | PhotoError:
        assert isinstance(model, SceneModel) and job.tile_size
        try:
            with map_guard.choose_mosaic_output(photo) as map_path:
                region_map = map_mosaic(
                    photo, model, job.tile_size, map_path, quick=job.quick, n_jobs=context.n_jobs
                )
        except PhotoError as error:
            return error
        return fill_row(photo, region_map, digest_file(photo))

    def segment_photo(loaded: LoadedPhoto, photo: Path) -> AreaFractionRow:
        assert isinstance(model, RegionModel)
        if job.writes_maps:
            region_map = model.segment_photo(loaded)
            if not map_guard.preserve_if_edited(photo):
                with restrict_access([photo]):
                    region_map.save(job.map_paths[photo])
        else:
            region_map = model.segment_photo(loaded, with_labels=False)
        return fill_row(photo, region_map, format_digest(loaded.digest))

    if isinstance(model, SceneModel):
        return map(segment_mosaic, photos)
    return map_photo_batches(
        segment_photo,
        list,
        PhotoSource(list(photos)),
        context,
        photos,
        options=model.decode_options if job.writes_maps else model.coarse_decode_options,
        description="Mapping",
        batch_size=1 if job.writes_maps else BATCH_SIZE,
    )
