"""The report of `veduta evaluate --report`. A row is an index into the `Evaluation`'s photos."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from veduta.images.sources import PhotoSource
from veduta.model.evaluation import Evaluation
from veduta.report.explanation import EvidenceView
from veduta.report.rendering import StrPath, format_photo_names, write_page
from veduta.report.thumbnails import EmbeddedImage, embed_image, embed_thumbnails, load_thumbnail
from veduta.runtime.arrays import Array, IndexArray
from veduta.runtime.errors import PhotoError
from veduta.runtime.parallel import ExecutionContext

_THUMBNAIL_SIDE = 128
_MISTAKE_SIDE = 320
_MAX_EXPLAINED_MISTAKES = 12
_MAX_MISLABELLED_PHOTOS = 48
_MAX_TOP_CONFUSIONS = 8
_MAX_MATRIX_CLASSES = 80
# Totals over all cells. Photos without a thumbnail are listed by name, and the rest are counted.
_INCORRECT_THUMBNAIL_BUDGET = 800
_CORRECT_THUMBNAIL_BUDGET = 600
_NAME_BUDGET = 10_000
_CURVE_POINT_COUNT = 200


@dataclass(frozen=True)
class PhotoGroup:
    """`count` photos: `thumbnail_rows` are drawn, `name_rows` are listed, and the rest omitted."""

    count: int
    thumbnail_rows: list[int]
    name_rows: list[int]

    @classmethod
    def from_rows(cls, rows: list[int], max_thumbnails: int, max_names: int) -> PhotoGroup:
        return cls(len(rows), rows[:max_thumbnails], rows[max_thumbnails:][:max_names])

    @property
    def omitted_count(self) -> int:
        return self.count - len(self.thumbnail_rows) - len(self.name_rows)


def evaluation_report(
    evaluation: Evaluation, path: StrPath, *, n_jobs: int | None = None, channel_order: str = "rgb"
) -> None:
    """Write the result of `veduta.evaluate` to one HTML file.

    It has per-class metrics, a confusion matrix whose cells open their photos, the most confident
    mistakes with their evidence, likely mislabelled photos, and accuracy against coverage. Its
    size is bounded, and each section says how many photos it omits.

    Parameters
    ----------
    evaluation : Evaluation
        From `veduta.evaluate`. Its photos are read again.
    path : str or path
        The output file.
    n_jobs : int, optional
        Threads. By default every core, up to OMP_NUM_THREADS.
    channel_order : {"rgb", "bgr"}
        For photos given as arrays.

    Examples
    --------
    >>> veduta.evaluation_report(veduta.evaluate(model, photos, labels), "evaluation.html")
    """
    model, context = evaluation.model, ExecutionContext(n_jobs)
    mistake_rows = rank_mistakes(evaluation)
    mislabelled_rows = find_likely_mislabelled(evaluation).tolist()
    mislabelled = PhotoGroup.from_rows(mislabelled_rows, _MAX_MISLABELLED_PHOTOS, 0)

    def explain_mistake(row: int) -> tuple[int, EmbeddedImage, EvidenceView] | None:
        photo, label = evaluation.photos[row], model.classes[evaluation.truth[row]]
        prediction = model.classes[evaluation.predicted[row]]
        try:
            explanation = model.explain(
                photo, prediction, versus=label, channel_order=channel_order
            )
        except PhotoError:
            return None
        image = embed_image(load_thumbnail(photo, _MISTAKE_SIDE, channel_order))
        return row, image, EvidenceView.from_explanation(explanation)

    variables = build_metric_variables(evaluation, [mislabelled], context, channel_order)
    explained_rows = mistake_rows[:_MAX_EXPLAINED_MISTAKES]
    mistakes = context.map_items(explain_mistake, explained_rows, "Explaining mistakes")
    write_page(
        path,
        "evaluation.html",
        source_photos=evaluation.photos,
        **variables,
        mistakes=list(filter(None, mistakes)),
        mistake_count=len(mistake_rows),
        mislabelled=mislabelled,
    )


def build_metric_variables(
    evaluation: Evaluation,
    other_groups: Sequence[PhotoGroup],
    context: ExecutionContext,
    channel_order: str,
) -> dict[str, Any]:
    """Return the template variables of the class table, confusion matrix and coverage curve.

    `thumbnails` covers the matrix's cells and `other_groups`.
    """
    photos, ranked_rows = evaluation.photos, _rank_by_confidence(evaluation)
    confidences = evaluation.probabilities.max(axis=1)
    is_correct = evaluation.predicted == evaluation.truth
    matrix_classes = _select_matrix_classes(evaluation.confusion)
    cells = _group_by_cell(evaluation, ranked_rows, set(matrix_classes))
    groups = [*cells.values(), *other_groups]
    rows = sorted({row for group in groups for row in group.thumbnail_rows})
    source = PhotoSource([photos[row] for row in rows], channel_order)
    thumbnails = embed_thumbnails(source, context, _THUMBNAIL_SIDE, quality=65)
    names = format_photo_names([*photos, *(entry["path"] for entry in evaluation.unreadable)])
    confusions = [(label, prediction) for label, prediction in cells if label != prediction]
    confusions.sort(key=lambda key: -cells[key].count)
    return {
        "summary": evaluation.summary(),
        "classes": evaluation.model.classes,
        "photo_names": names,
        "labels": evaluation.truth.tolist(),
        "predictions": evaluation.predicted.tolist(),
        "confidences": confidences.tolist(),
        "thumbnails": dict(zip(rows, thumbnails, strict=True)),
        "matrix_classes": matrix_classes,
        "class_sizes": evaluation.confusion.sum(axis=1).tolist(),
        "cells": cells,
        "top_confusions": confusions[:_MAX_TOP_CONFUSIONS],
        "curve": _compute_coverage_curve(is_correct[ranked_rows], confidences[ranked_rows]),
        "errors": [
            (name, entry["error"])
            for name, entry in zip(names[len(photos) :], evaluation.unreadable, strict=True)
        ],
    }


def rank_mistakes(evaluation: Evaluation) -> list[int]:
    """Return the misclassified rows, in descending order of confidence."""
    rows = _rank_by_confidence(evaluation)
    return rows[(evaluation.predicted != evaluation.truth)[rows]].tolist()


def find_likely_mislabelled(evaluation: Evaluation) -> IndexArray:
    """Return the rows whose label may be wrong, in ascending order of the label's probability.

    Their confidence in another class is at least that class's mean probability on its own photos,
    and at least 0.5. For a class without photos, the model's `min_confidence` replaces the mean.
    """
    labels, predictions = evaluation.truth, evaluation.predicted
    label_probabilities = evaluation.probabilities[np.arange(len(labels)), labels]
    class_sizes = evaluation.confusion.sum(axis=1)
    means = np.bincount(labels, label_probabilities, len(class_sizes)) / class_sizes.clip(1)
    thresholds = np.where(class_sizes > 0, means, evaluation.model.min_confidence).clip(0.5)
    is_confident = evaluation.probabilities.max(axis=1) >= thresholds[predictions]
    rows = np.flatnonzero((predictions != labels) & is_confident)
    return rows[np.argsort(label_probabilities[rows], stable=True)]


def _rank_by_confidence(evaluation: Evaluation) -> IndexArray:
    return np.argsort(-evaluation.probabilities.max(axis=1), stable=True)


def _select_matrix_classes(confusion: Array) -> list[int]:
    """Return the classes that occur or, if there are too many, those with the most mistakes."""
    occurrence_counts = confusion.sum(axis=0) + confusion.sum(axis=1)
    order = np.argsort(2 * confusion.diagonal() - occurrence_counts, stable=True)
    return sorted(order[occurrence_counts[order] > 0][:_MAX_MATRIX_CLASSES].tolist())


def _group_by_cell(
    evaluation: Evaluation, ranked_rows: IndexArray, matrix_classes: set[int]
) -> dict[tuple[int, int], PhotoGroup]:
    """Return the non-empty cells of the confusion matrix, by (label, prediction)."""
    rows_by_cell = defaultdict(list)
    labels, predictions = evaluation.truth.tolist(), evaluation.predicted.tolist()
    for row in ranked_rows.tolist():
        if labels[row] in matrix_classes and predictions[row] in matrix_classes:
            rows_by_cell[labels[row], predictions[row]].append(row)
    sizes = {key: len(rows) for key, rows in rows_by_cell.items()}
    correct_sizes = {key: size for key, size in sizes.items() if key[0] == key[1]}
    incorrect_sizes = {key: size for key, size in sizes.items() if key[0] != key[1]}
    thumbnail_counts = _allocate_budget(correct_sizes, _CORRECT_THUMBNAIL_BUDGET)
    thumbnail_counts |= _allocate_budget(incorrect_sizes, _INCORRECT_THUMBNAIL_BUDGET)
    remaining_sizes = {key: size - thumbnail_counts[key] for key, size in sizes.items()}
    name_counts = _allocate_budget(remaining_sizes, _NAME_BUDGET)
    return {
        key: PhotoGroup.from_rows(rows, thumbnail_counts[key], name_counts[key])
        for key, rows in sorted(rows_by_cell.items())
    }


def _allocate_budget[Key](demands: dict[Key, int], budget: int) -> dict[Key, int]:
    """Return the max-min fair allocation of `budget` among `demands`."""
    allocations: dict[Key, int] = {}
    for key in sorted(demands, key=demands.__getitem__):
        allocations[key] = min(demands[key], budget // (len(demands) - len(allocations)))
        budget -= allocations[key]
    return allocations


def _compute_coverage_curve(is_correct: Array, confidences: Array) -> dict[str, Any]:
    """Return (coverage, accuracy, confidence) points. Both arrays are by descending confidence."""
    photo_count = len(is_correct)
    accuracies = is_correct.cumsum() / np.arange(1, photo_count + 1)

    def sample_points(coverages: Array) -> list[tuple[float, float, float]]:
        counts = np.unique(np.ceil(coverages * photo_count).astype(int)).tolist()
        return [
            (count / photo_count, float(accuracies[count - 1]), float(confidences[count - 1]))
            for count in counts
        ]

    plot_points = sample_points(np.linspace(0.02, 1, _CURVE_POINT_COUNT))
    min_accuracy = min(accuracy for _, accuracy, _ in plot_points)
    return {
        "plot_points": plot_points,
        "axis_minimum": next(y for y in (0.96, 0.9, 0.8, 0.6, 0.0) if y <= min_accuracy),
        "table_points": sample_points(np.array([0.25, 0.5, 0.7, 0.8, 0.9, 1])),
    }
