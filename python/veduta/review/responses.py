"""The server's response bodies: JSON for static/page.js, thumbnails, and a photo's evidence page.

In JSON, a photo's "number" is its index in `Review.photos`. A section is a titled grid of photos.
"""

import io
import tempfile
import threading
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from veduta.images.sources import PhotoSource
from veduta.model.scene import SceneModel
from veduta.model.training import train_scene_model
from veduta.report.explanation import explanation_report
from veduta.report.thumbnails import load_thumbnail
from veduta.review.acquisition import ActiveLearningState
from veduta.review.session import Review
from veduta.runtime.arrays import IndexArray
from veduta.runtime.parallel import ExecutionContext
from veduta.search.catalogue import stat_file

type Json = dict[str, Any]

_SUGGESTIONS_PER_ROUND = 24
_UNEXPLORED_PER_ROUND = 3
_SPOT_CHECKS_PER_ROUND = 8
_MAX_SPOT_CHECKS = 200
_CLUSTER_COUNT = 12
_PHOTOS_PER_CLUSTER = 6
_MAX_PREDICTED_PHOTOS = 60
_MAX_LABELLED_PHOTOS = 300
_MAX_SIMILAR_PHOTOS = 30
_MAX_INFLUENTIAL_PHOTOS = 6
_THUMBNAIL_SIDE = 320
# About 40 MB.
_CACHED_THUMBNAIL_COUNT = 2000
_DETAIL_SIDE = 1100
# The evidence model is trained on at most this many of the latest labels.
_MAX_EVIDENCE_LABELS = 1000
# It is retrained when more than this fraction of them has changed.
_MAX_STALE_FRACTION = 0.2


def describe_session(review: Review) -> Json:
    progress = {
        "photos": len(review.photos),
        "encoded": len(review.encoded_indices),
        "busy": not review.is_encoded,
    }
    if not len(review.encoded_indices):
        return progress | {"classes": []}
    state = review.get_state()
    label_counts, total_counts = (
        np.bincount(indices[indices >= 0], minlength=len(state.classes)).tolist()
        for indices in (state.labels, state.predictions)
    )
    return progress | {
        "classes": [
            {"name": name, "labelled": labelled, "guessed": total - labelled}
            for name, labelled, total in zip(state.classes, label_counts, total_counts, strict=True)
        ],
        "estimate": state.estimate_accuracy()._asdict(),
        "ignored": review.ignored,
        "canFinish": review.is_encoded and state.learner is not None,
    }


def build_round_sections(review: Review) -> list[Json]:
    """Return clusters to name, or once there is a learner, suggestions by predicted class."""
    state = review.get_state()
    if not state.learner:
        clusters = map(state.filter_unlabelled, state.space.cluster_anchors(_CLUSTER_COUNT))
        return [
            _build_section(review, state, "These look alike", rows[:_PHOTOS_PER_CLUSTER])
            for rows in filter(len, clusters)
        ]
    needs_checks = state.estimate_accuracy().checked < _MAX_SPOT_CHECKS
    check_count = _SPOT_CHECKS_PER_ROUND if needs_checks else 0
    spot_checks = state.filter_unlabelled(state.random_order)[:check_count]
    unexplored = state.select_unexplored(_UNEXPLORED_PER_ROUND)
    unique_rows = dict.fromkeys([*state.suggest_rows(_SUGGESTIONS_PER_ROUND), *spot_checks])
    rows = np.array([row for row in unique_rows if row not in unexplored], np.intp)
    sections = [_build_section(review, state, "Unlike any that you have labelled", unexplored)]
    for class_index, name in enumerate(state.classes):
        class_rows = rows[state.predictions[rows] == class_index]
        sections.append(_build_section(review, state, "Guessed", class_rows) | {"guess": name})
    return [section for section in sections if section["photos"]]


def build_class_sections(review: Review, name: str) -> list[Json]:
    """Return the lowest-margin predictions and the latest labels of a class, which may be gone."""
    state = review.get_state()
    # −1 would match the photos that have no prediction.
    class_index = state.classes.index(name) if name in state.classes else -2
    rows = state.sort_by_margin()
    predicted = rows[state.predictions[rows] == class_index][:_MAX_PREDICTED_PHOTOS]
    labelled = state.labelled_rows[state.labels == class_index][::-1][:_MAX_LABELLED_PHOTOS]
    return [
        _build_section(review, state, "The least sure guesses of", predicted) | {"guess": name},
        _build_section(review, state, "Labelled by you, latest first", labelled),
    ]


def build_similar_sections(review: Review, photo_index: int) -> list[Json]:
    state, row = review.get_state(), _find_row(review, photo_index)
    nearest = state.filter_unlabelled(np.argsort(-state.space.compute_cosines(row), stable=True))
    rows = np.r_[row, nearest[nearest != row]][:_MAX_SIMILAR_PHOTOS]
    return [_build_section(review, state, "More like the first", rows)]


def describe_photo(review: Review, photo_index: int) -> Json:
    """Return one photo, with the labelled photos that contribute most to its prediction."""
    state, row = review.get_state(), _find_row(review, photo_index)
    influential_rows = np.empty(0, np.intp)
    if state.learner:
        influences = state.learner.compute_influences(row)
        is_supporting = (influences > 0) & (state.labels == state.predictions[row])
        is_supporting &= state.labelled_rows != row
        order = np.argsort(-influences, stable=True)
        influential_rows = state.labelled_rows[order[is_supporting[order]]]
    rows = np.r_[row, influential_rows[:_MAX_INFLUENTIAL_PHOTOS]]
    photo, *influential = _build_section(review, state, "", rows)["photos"]
    return photo | {"deciding": influential, "hasEvidence": len(np.unique(state.labels)) > 1}


def _find_row(review: Review, photo_index: int) -> int:
    if not len(rows := np.flatnonzero(review.encoded_indices == photo_index)):
        raise ValueError("that photo is not encoded")
    return int(rows[0])


def _build_section(
    review: Review, state: ActiveLearningState, title: str, rows: IndexArray
) -> Json:
    names = [*state.classes, None]
    photos = [
        {
            "number": photo_index,
            "name": review.photos[photo_index].name.encode("utf-8", "replace").decode(),
            "label" if is_labelled else "guess": names[class_index],
        }
        for photo_index, class_index, is_labelled in zip(
            review.encoded_indices[rows].tolist(),
            state.predictions[rows],
            np.isin(rows, state.labelled_rows).tolist(),
            strict=True,
        )
    ]
    return {"title": title, "photos": photos}


def encode_jpeg(photo: Path, max_side: int = _DETAIL_SIDE) -> bytes:
    load_thumbnail(photo, max_side).save(buffer := io.BytesIO(), "JPEG", quality=82)
    return buffer.getvalue()


def get_thumbnail(photo: Path) -> bytes:
    """Return a small JPEG of `photo`. It is cached only in memory, so no copy outlives it."""
    return _encode_thumbnail(photo, stat_file(photo))


@lru_cache(_CACHED_THUMBNAIL_COUNT)
def _encode_thumbnail(photo: Path, file_stat: object) -> bytes:
    return encode_jpeg(photo, _THUMBNAIL_SIDE)


class EvidenceRenderer:
    """Explains photos with a scene model of the labels, since the ridge learner has no patches."""

    def __init__(self, review: Review) -> None:
        self._review, self._lock = review, threading.Lock()
        self._model: SceneModel | None = None
        self._training_labels: dict[Path, str] = {}

    def render_page(self, photo: Path) -> bytes:
        with (
            self._lock,
            tempfile.TemporaryDirectory() as temporary_directory,
            warnings.catch_warnings(action="ignore"),
        ):
            model, path = self._update_model(), Path(temporary_directory, "evidence.html")
            training_photos, n_jobs = list(self._training_labels), self._review.n_jobs
            explanation_report(model, [photo], path, training_photos=training_photos, n_jobs=n_jobs)
            return path.read_bytes()

    def _update_model(self) -> SceneModel:
        review = self._review
        labels = dict(list(review.labels().items())[-_MAX_EVIDENCE_LABELS:])
        change_count = len(labels.items() ^ self._training_labels.items())
        if (
            self._model is None
            or set(self._model.classes) != set(labels.values())
            or self._model.loader.preprocessing.ignore != review.ignored
            or change_count > _MAX_STALE_FRACTION * len(labels)
        ):
            source, context = PhotoSource.from_collection(labels), ExecutionContext(review.n_jobs)
            result = train_scene_model(source, labels.values(), context, ignore=review.ignored)
            self._model, self._training_labels = result.model, labels
        return self._model
