"""The report of `veduta concepts`, with its proposed names and its CSV of area fractions."""

import csv
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from veduta.encoders.concepts.model import ConceptModel
from veduta.features.descriptions import sum_fractions_by_name
from veduta.features.extractor import FeatureExtractor
from veduta.features.preprocessing import Batch
from veduta.files.atomic import write_csv
from veduta.images.sources import Photo, PhotoSource
from veduta.report import concept_views
from veduta.report.concept_views import ConceptOccurrences
from veduta.report.rendering import StrPath, format_photo_names, write_page
from veduta.report.thumbnails import embed_image, load_thumbnail, shrink_image
from veduta.runtime.arrays import Array
from veduta.runtime.errors import PhotoError
from veduta.runtime.parallel import ExecutionContext
from veduta.runtime.validation import unwrap_estimator, validate_integer
from veduta.segmentation.model import load_regions
from veduta.tables.escaping import escape_text, format_fraction_column_names, format_path_cells

DEFAULT_LIMIT = 60

_PHOTO_SIDE = 360
_BACK_PROJECTION_SIDE = 240
_MAX_NAMING_PHOTOS = 400
_MIN_AGREEMENT = 0.5
# A name is proposed only if more than this fraction of the concept's area lies in photos that are
# in distribution for the bundled region model.
_MIN_IN_DISTRIBUTION_FRACTION = 0.5


class NameProposal(NamedTuple):
    """A region class, and the fraction of a concept's area that lies in it."""

    name: str
    agreement: float


def concept_report(
    model: ConceptModel,
    photos: Iterable[Photo],
    path: StrPath,
    *,
    csv_path: StrPath | None = None,
    limit: int = DEFAULT_LIMIT,
    n_jobs: int | None = None,
    channel_order: str = "rgb",
) -> list[PhotoError]:
    """Write concepts, and where they occur in photos, to one HTML file.

    Parameters
    ----------
    model : ConceptModel or fitted ConceptTree
        The concepts.
    photos : iterable of photos
        All of them count towards the area fractions.
    path : str or path
        The output file.
    csv_path : str or path, optional
        Also write a CSV of area fractions (shares), with one row per photo.
    limit : int
        The maximum number of photos displayed. They are chosen to show every concept.
    n_jobs : int, optional
        Threads. By default every core, up to OMP_NUM_THREADS.
    channel_order : {"rgb", "bgr"}
        For photos given as arrays.

    Returns
    -------
    list of PhotoError
        One for each unreadable photo.

    Examples
    --------
    >>> veduta.concept_report(veduta.discover_concepts(photos), photos[:3], "concepts.html")
    []
    """
    validate_integer("limit", limit)
    model, source = unwrap_estimator(model), PhotoSource.from_collection(photos, channel_order)
    extractor, context = model.extractor, ExecutionContext(n_jobs)
    photo_names = format_photo_names(source)
    swatches = concept_views.build_swatches(extractor.vocabularies)
    occurrences = concept_views.find_occurrences(extractor, source, context)

    def draw_gallery_item(index: int) -> dict[str, Any]:
        batch = extractor.loader.load_batch([source[index]], channel_order)
        salience = np.rint(255 * extractor.native.back_project(batch[0], None)).astype(np.uint8)
        back_projection = shrink_image(Image.fromarray(salience), _BACK_PROJECTION_SIDE)
        labels = extractor.label_sectors(batch)[0].labels
        return {
            "name": photo_names[index],
            "image": embed_image(load_thumbnail(source[index], _PHOTO_SIDE, channel_order)),
            "back_projection": embed_image(back_projection, quality=60),
            "concept_map": concept_views.build_concept_map(labels, model.names, swatches),
        }

    gallery_indices = _select_gallery(occurrences, limit)
    fractions = sum_fractions_by_name(occurrences.area_fractions, model.names)
    means = [(name, float(column.mean())) for name, column in fractions.items()]
    write_page(
        path,
        "concepts.html",
        source_photos=source,
        cards=concept_views.build_concept_cards(extractor, occurrences, context),
        gallery=list(context.map_items(draw_gallery_item, gallery_indices, "Drawing photos")),
        proposals=_propose_names(extractor, source, context),
        photo_count=len(occurrences.readable_indices),
        mean_fractions=sorted(means, key=lambda item: -item[1]),
        errors=[(photo_names[index], error.cause) for index, error in occurrences.errors.items()],
    )
    if csv_path is not None:
        _write_area_fractions(Path(csv_path), occurrences, fractions)
    return list(occurrences.errors.values())


def _measure_region_overlaps(
    extractor: FeatureExtractor, source: PhotoSource, context: ExecutionContext
) -> Array:
    """Return the area, in photos, that each concept has in common with each bundled region class.

    The shape is (concepts, classes + 1). The last column is for out-of-distribution photos.
    """
    model = load_regions()
    shape = len(extractor.vocabularies[0].names), len(model.classes) + 1

    def measure_batch(batch: Batch) -> Iterator[Array]:
        for photo, sectors in zip(batch, extractor.label_sectors(batch), strict=True):
            segmentation = model.native.segment_pixels(photo.copy_pixels(), False)
            regions = np.where(segmentation["is_ood"], shape[1] - 1, segmentation["labels"])
            # Along each axis, the sector that contains the centre of each cell of `regions`.
            sector_indices = [
                (2 * np.arange(cell_count) + 1) * sector_count // (2 * cell_count)
                for cell_count, sector_count in zip(
                    regions.shape, sectors.labels.shape, strict=True
                )
            ]
            pairs = sectors.labels[np.ix_(*sector_indices)] * shape[1] + regions
            counts = np.bincount(pairs.ravel(), minlength=shape[0] * shape[1])
            yield counts.reshape(shape) / pairs.size

    results = extractor.loader.map_batches(measure_batch, source, context)
    tables = (result for result in results if not isinstance(result, PhotoError))
    return sum(tables, np.zeros(shape))


def _propose_names(
    extractor: FeatureExtractor, source: PhotoSource, context: ExecutionContext
) -> dict[int, NameProposal]:
    """Return a proposal for each concept that lies mostly in one region class, by its number."""
    stride = -(-len(source) // _MAX_NAMING_PHOTOS)
    sample = source.select_photos(range(0, len(source), stride))
    overlaps = _measure_region_overlaps(extractor, sample, context)
    proposals, class_names = {}, load_regions().classes
    for number, (*areas, ood_area) in enumerate(overlaps, 1):
        area = sum(areas)
        is_in_distribution = area > _MIN_IN_DISTRIBUTION_FRACTION * (area + ood_area)
        if is_in_distribution and (agreement := max(areas) / area) >= _MIN_AGREEMENT:
            proposals[number] = NameProposal(class_names[np.argmax(areas)], agreement)
    return proposals


def _select_gallery(occurrences: ConceptOccurrences, limit: int) -> list[int]:
    """Return up to `limit` photo indices: each concept's largest occurrence, then evenly spaced."""
    row_count = len(occurrences.readable_indices)
    largest_rows = occurrences.area_fractions.argmax(axis=0).tolist()
    spaced_rows = np.linspace(0, row_count - 1, min(limit, row_count)).round().astype(int).tolist()
    rows = list(dict.fromkeys(largest_rows + spaced_rows))[:limit]
    return [occurrences.readable_indices[row] for row in sorted(rows)]


def _write_area_fractions(
    path: Path, occurrences: ConceptOccurrences, columns: dict[str, Array]
) -> None:
    photo_paths = {
        index: Path(photo)
        for index, photo in enumerate(occurrences.source)
        if isinstance(photo, str | os.PathLike)
    }
    formatted_paths = format_path_cells(photo_paths.values(), path.parent)
    path_cells = dict(zip(photo_paths, formatted_paths, strict=True))
    readable_rows = iter(np.column_stack(list(columns.values())))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["path", *format_fraction_column_names(columns, ("path", "error")), "error"])
    for index in range(len(occurrences.source)):
        if error := occurrences.errors.get(index):
            cells = [""] * len(columns) + [escape_text(error.cause)]
        else:
            cells = [f"{fraction:.6g}" for fraction in next(readable_rows).tolist()] + [""]
        writer.writerow([path_cells.get(index, f"photo {index + 1}"), *cells])
    write_csv(path, text.getvalue())
