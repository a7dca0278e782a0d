"""`Review`: an active-learning session, its labels and its undo history."""

import hashlib
import itertools
import os
import shutil
import threading
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from veduta import _native
from veduta.backbones.cache import load_backbone
from veduta.backbones.registry import BackboneName
from veduta.backbones.text_encoder import TextEncoder
from veduta.data.class_names import MAX_CLASSES, validate_classes
from veduta.files.atomic import acquire_lock
from veduta.files.discovery import require_photos
from veduta.files.paths import normalise_path
from veduta.images.boxes import Box, validate_boxes
from veduta.images.sources import PhotoSource
from veduta.model.scene import Prediction, SceneModel
from veduta.model.training import train_scene_model
from veduta.pipelines.prediction import export_predictions
from veduta.review.acquisition import ActiveLearningState, EmbeddingSpace, Estimate
from veduta.review.embedding_cache import EmbeddedPhotos, EmbeddingCache
from veduta.review.label_store import LabelStore, Revision
from veduta.runtime.arrays import Float32Array, IndexArray, to_float32
from veduta.runtime.errors import DataError
from veduta.runtime.parallel import ExecutionContext, limit_threads, limit_training_threads
from veduta.runtime.validation import unwrap_estimator, validate_integer
from veduta.tables.class_names import (
    MISSING_LABELS,
    normalise_class_name,
    parse_spreadsheet_value,
    validate_spellings,
    warn_about_spreadsheet_collisions,
)
from veduta.tables.review_metadata import SessionMetadata, get_review_directory

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MAX_PHOTOS = 500_000
_MAX_CLASS_NAME_LENGTH = 100


class OutputPaths(NamedTuple):
    """What `Review.finish` wrote: the model, the CSV, and the parent of the class directories."""

    model: Path
    csv: Path
    folders: Path | None


class _UndoRecord(NamedTuple):
    revision: Revision
    old_metadata: SessionMetadata
    new_metadata: SessionMetadata


class Review:
    """Active learning: label a few photos, and predict the rest. `veduta review` is its page.

    Parameters
    ----------
    photos : path, or iterable of paths
        Files and directories, which are searched recursively.
    labels : str or path
        The CSV of user labels, which `train` can read. If it is a CSV of predictions, those are the
        initial predictions. The cache is a hidden directory beside it.
    classes : iterable of str, or mapping from str to str, optional
        Initial class names. With the backbone "siglip", they give zero-shot initial predictions.
    model : SceneModel or fitted SceneClassifier, optional
        The source of the initial predictions.
    backbone : str or path, optional
        A pretrained network, as for `SceneClassifier`. Every photo passes through it once.
    wait : bool
        If false, photos are encoded only as `encode` is iterated.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    seed : int
        The same seed gives the same suggestions on any number of threads.

    Examples
    --------
    >>> review = veduta.Review("labelled", "review.csv")
    >>> for path in review.suggest(9):
    ...     review.label(path, path.parent.name)
    >>> review.guesses()[review.photos[0]]
    'level'
    """

    def __init__(
        self,
        photos: Paths,
        labels: str | os.PathLike[str],
        *,
        classes: Iterable[str] | Mapping[str, str] | None = None,
        model: Any = None,
        backbone: BackboneName | None = None,
        wait: bool = True,
        n_jobs: int | None = None,
        seed: int = 0,
    ) -> None:
        photo_by_key = {normalise_path(path): path for path in require_photos(_list_paths(photos))}
        if len(photo_by_key) > MAX_PHOTOS:
            raise DataError(f"a review holds at most {MAX_PHOTOS:,} photos: give a part of them")
        self.photos = list(photo_by_key.values())
        self._index_by_path = {key: index for index, key in enumerate(photo_by_key)}
        self._shuffle_keys = np.array(list(map(_compute_shuffle_key, self.photos)))
        self._class_descriptions = {} if classes is None else validate_classes(classes)
        self._model = unwrap_estimator(model)
        self._backbone_name = backbone
        self._backbone = None if backbone is None else load_backbone(backbone)
        self.n_jobs, self._seed, self._shows_preview = n_jobs, seed, not wait

        labels_path = Path(labels)
        labels_path.parent.mkdir(parents=True, exist_ok=True)
        names = [*self._class_descriptions, *map(str, self._model.classes if self._model else ())]
        self._initial_classes = list(dict.fromkeys(map(_validate_characters, names)))
        self._metadata = self._load_metadata(labels_path)
        self._label_store = LabelStore(labels_path, photo_by_key, self._metadata.classes)
        self.cache_directory = get_review_directory(labels_path)
        self.cache_directory.mkdir(exist_ok=True)
        # Earlier versions cached thumbnails on disk.
        shutil.rmtree(self.cache_directory / "thumbnails", ignore_errors=True)
        origins = dict.fromkeys(self._label_store.labels.values(), str(labels_path))
        validate_spellings(origins, [{*names, *self._label_store.pseudo_labels.values()}])
        warn_about_spreadsheet_collisions(origins)

        self.lock = threading.RLock()
        # The index in `photos` of each row of `_space`.
        self.encoded_indices, self.is_encoded = np.empty(0, np.intp), False
        self._space: EmbeddingSpace | None = None
        self._prior_by_index: dict[int, str] = {}
        self._undo_stack: list[_UndoRecord] = []
        self._cached_state: tuple[object, ActiveLearningState] | None = None
        if wait:
            list(self.encode())

    @property
    def classes(self) -> list[str]:
        """The class names, oldest first."""
        with self.lock:
            store, metadata = self._label_store, self._metadata
            store.reload_labels()
            prior_names = sorted({
                *map(self._rename_pseudo_label, set(store.pseudo_labels.values())),
                *map(self._rename_prior, set(self._prior_by_index.values())),
            })  # fmt: skip
            return list(dict.fromkeys([*metadata.classes, *store.labels.values(), *prior_names]))

    @property
    def ignored(self) -> tuple[Box, ...]:
        """The boxes that are blanked in every photo."""
        return validate_boxes(self._metadata.ignored_boxes)

    def encode(self) -> Iterator[int]:
        """Encode the photos in growing subsets, and yield the number that are ready after each."""
        cache = EmbeddingCache(
            self.cache_directory / "index", self.photos, self._backbone, self.ignored, self._seed,
            ExecutionContext(self.n_jobs),
        )  # fmt: skip
        for embedded in cache.embed_incrementally(self._shows_preview):
            if not len(embedded.photo_indices):
                raise DataError("no photo could be read")
            with limit_threads(self.n_jobs):
                space = EmbeddingSpace(embedded.vectors, self._seed)
                priors = self._predict_priors(embedded)
            with self.lock:
                if cache.ignored_boxes != self.ignored:
                    return
                self._space, self.encoded_indices = space, embedded.photo_indices
                self.is_encoded = embedded.is_complete
                self._prior_by_index |= priors
            yield len(embedded.photo_indices)

    def suggest(self, count: int = 20) -> list[Path]:
        """Return the `count` most informative photos to label next, best first."""
        validate_integer("count", count)
        with self.lock, limit_training_threads(self.n_jobs):
            return self._get_paths(self.get_state().suggest_rows(count))

    def spot_checks(self, count: int = 10) -> list[Path]:
        """Return `count` random unlabelled photos. Only such photos' labels enter `estimate`."""
        validate_integer("count", count)
        with self.lock:
            state = self.get_state()
            return self._get_paths(state.filter_unlabelled(state.random_order)[:count])

    def label(self, photos: Paths, name: str) -> None:
        """Assign one or more photos to the class `name`, which may be new, and save the labels."""
        with self.lock:
            paths, name = self._resolve_photos(photos), self._resolve_class(name)
            classes = self._metadata.classes
            # A spreadsheet may respell such a name in the CSV, so the metadata records it.
            if name not in classes and parse_spreadsheet_value(name) != name:
                classes = list(dict.fromkeys([*self.classes, name]))
            revision = self._label_store.write_labels(dict.fromkeys(paths, name))
            self._apply_action(revision, classes=classes)

    def skip(self, photos: Paths) -> None:
        """Exclude one or more photos from all later suggestions."""
        with self.lock:
            paths = map(normalise_path, self._resolve_photos(photos))
            self._apply_action({}, skipped_paths=[*self._metadata.skipped_paths, *paths])

    def add_class(self, name: str) -> None:
        """Add a class that has no labels yet."""
        with self.lock:
            classes = dict.fromkeys([*self.classes, self._resolve_class(name)])
            self._apply_action({}, classes=list(classes))

    def rename(self, name: str, new_name: str) -> None:
        """Rename a class in all labels and predictions. If `new_name` exists, the two merge."""
        with self.lock:
            if name not in (classes := self.classes):
                raise DataError(f"there is no class {name!r}; there are {', '.join(classes)}")
            new_name = self._resolve_class(new_name, excluded_class=name)
            renaming = {name: new_name}
            renamed = self._metadata.renamed_classes
            updated = {first: renaming.get(latest, latest) for first, latest in renamed.items()}
            self._apply_action(
                self._label_store.rename_class(name, new_name),
                classes=list(dict.fromkeys(renaming.get(other, other) for other in classes)),
                renamed_classes=renaming | updated,
            )

    def ignore(self, box: Box) -> None:
        """Blank a box in every photo, as for `SceneClassifier`. Then iterate `encode` again."""
        with self.lock:
            new_boxes = map(list, validate_boxes([box]))
            self._apply_action({}, ignored_boxes=[*self._metadata.ignored_boxes, *new_boxes])

    def undo(self) -> bool:
        """Revert the last action, and return whether there was one. A label edited since stays."""
        with self.lock:
            if not self._undo_stack:
                return False
            record = self._undo_stack[-1]
            if record.revision:
                self._label_store.revert_revision(record.revision)
            self._change_metadata(record.new_metadata, record.old_metadata)
            self._undo_stack.pop()
            return True

    def labels(self) -> dict[Path, str]:
        """Return the user labels of the review's photos."""
        with self.lock:
            self._label_store.reload_labels()
            labels = self._key_by_index(self._label_store.labels)
            return {self.photos[index]: label for index, label in labels.items()}

    def guesses(self) -> dict[Path, str | None]:
        """Return every photo's class: its user label, or else the prediction from all labels.

        It is None for an unreadable photo, and while no class is known.
        """
        with self.lock, limit_training_threads(self.n_jobs):
            state = self.get_state()
            names = np.array([*state.classes, None], object)[state.predictions]
            predictions = zip(self._get_paths(np.arange(len(names))), names, strict=True)
            return dict.fromkeys(self.photos) | dict(predictions) | self.labels()

    def estimate(self) -> Estimate:
        """Return the predictions' accuracy, its 95% interval, and advice on whether to continue."""
        with self.lock, limit_training_threads(self.n_jobs):
            return self.get_state().estimate_accuracy()

    def finish(self, folders: bool = False, link: bool = False) -> OutputPaths:
        """Write a model and a CSV of every photo beside the labels, and return their paths. With
        `folders`, also copy the photos into class directories, or `link` them. Nothing is replaced.
        """
        with self.lock, limit_training_threads(self.n_jobs):
            state = self.get_state()
            if not self.is_encoded:
                raise DataError("some photos are not encoded yet: wait for them")
            if not state.learner:
                raise DataError("label photos of at least two classes first")
            row_predictions = state.classify_rows()
            pseudo_labelled_rows = state.select_pseudo_labelled(row_predictions)
            training_rows = np.r_[state.labelled_rows, pseudo_labelled_rows]
            training_photos = self._get_paths(training_rows)
            predictions = [Prediction(error="it could not be read")] * len(self.photos)
            for row, photo_index in enumerate(self.encoded_indices.tolist()):
                predictions[photo_index] = row_predictions[row]
        model = train_scene_model(
            PhotoSource.from_collection(training_photos),
            np.array(state.classes)[state.predictions[training_rows]],
            ExecutionContext(self.n_jobs),
            is_pseudo_labelled=np.isin(training_rows, pseudo_labelled_rows),
            backbone=self._backbone_name,
            ignore=self.ignored,
            seed=self._seed,
        ).model
        outputs = _choose_output_paths(self._label_store.path, folders)
        model.save(outputs.model)
        with limit_threads(self.n_jobs):
            export_predictions(outputs.csv, self.photos, predictions, outputs.folders, link=link)
        return outputs

    def get_state(self) -> ActiveLearningState:
        """Return the current state, which is refitted only after a change."""
        with self.lock:
            classes = self.classes
            if self._space is None:
                raise DataError("no photo is encoded yet: iterate encode")
            key = self._label_store.version, self._space, self._metadata
            if not self._cached_state or self._cached_state[0] != key:
                self._cached_state = key, self._build_state(self._space, classes)
            return self._cached_state[1]

    def _build_state(self, space: EmbeddingSpace, classes: list[str]) -> ActiveLearningState:
        row_by_index = np.full(len(self.photos), -1)
        row_by_index[self.encoded_indices] = np.arange(len(space))
        class_indices = {name: index for index, name in enumerate(classes)}

        def key_by_row(values: Mapping[int, str]) -> dict[int, str]:
            pairs = zip(row_by_index[list(values)].tolist(), values.values(), strict=True)
            return {row: value for row, value in pairs if row >= 0}

        store, metadata = self._label_store, self._metadata
        labels = key_by_row(self._key_by_index(store.labels))
        priors = np.full(len(space), -1)
        for names, rename_class in (
            (self._key_by_index(store.pseudo_labels), self._rename_pseudo_label),
            (self._prior_by_index, self._rename_prior),
        ):
            indices = {name: class_indices[rename_class(name)] for name in set(names.values())}
            for row, name in key_by_row(names).items():
                priors[row] = indices[name]
        skipped_indices = [self._index_by_path.get(path, -1) for path in metadata.skipped_paths]
        return ActiveLearningState(
            space,
            classes,
            np.array(list(labels), np.intp),
            np.array([class_indices[name] for name in labels.values()], np.intp),
            priors,
            np.isin(self.encoded_indices, skipped_indices),
            np.argsort(self._shuffle_keys[self.encoded_indices], stable=True),
        )

    def _rename_prior(self, name: str) -> str:
        return self._metadata.renamed_classes.get(name, name)

    def _rename_pseudo_label(self, name: str) -> str:
        """The CSV normally has the current names, one of which may be another class's old name."""
        return name if name in self._metadata.classes else self._rename_prior(name)

    def _predict_priors(self, embedded: EmbeddedPhotos) -> dict[int, str]:
        """Return initial predictions by photo index: from the model, or else zero-shot."""
        indices = embedded.photo_indices.tolist()
        if isinstance(self._model, SceneModel):
            indices = [index for index in indices if index not in self._prior_by_index]
            photos = [self.photos[index] for index in indices]
            pairs = zip(indices, self._model.classify(photos, n_jobs=self.n_jobs), strict=True)
            return {index: str(result.label) for index, result in pairs if not result.error}
        if embedded.text_aligned_vectors is None or not self._class_descriptions:
            return {}
        scores = _native.multiply_matrices(
            to_float32(embedded.text_aligned_vectors), self._text_embeddings.T
        )
        names = np.array(list(self._class_descriptions))[scores.argmax(axis=1)]
        return dict(zip(indices, names.tolist(), strict=True))

    @cached_property
    def _text_embeddings(self) -> Float32Array:
        assert self._backbone_name is not None
        return TextEncoder(self._backbone_name).embed_texts(list(self._class_descriptions.values()))

    def _get_paths(self, rows: IndexArray) -> list[Path]:
        return [self.photos[index] for index in self.encoded_indices[rows].tolist()]

    def _key_by_index(self, value_by_path: Mapping[str, str]) -> dict[int, str]:
        """Replace normalised paths with indices in `photos`, and drop those that are not there."""
        indices = self._index_by_path
        return {indices[path]: value for path, value in value_by_path.items() if path in indices}

    def _resolve_photos(self, photos: Paths) -> list[Path]:
        """Return each of `photos` as it is spelt in `self.photos`."""
        resolved = []
        for path in _list_paths(photos):
            if (index := self._index_by_path.get(normalise_path(path))) is None:
                raise DataError(f"{path} is not among the photos of this review")
            resolved.append(self.photos[index])
        return resolved

    def _resolve_class(self, name: str, excluded_class: str | None = None) -> str:
        """Return the class that `name` is another spelling of, or else the validated `name`."""
        name, classes = " ".join(unicodedata.normalize("NFC", str(name)).split()), self.classes
        if name.lower() in (*MISSING_LABELS, "unsure") or len(name) > _MAX_CLASS_NAME_LENGTH:
            raise DataError(
                f"{name[:_MAX_CLASS_NAME_LENGTH]!r} cannot be a class: "
                "give a short name, or skip the photo"
            )
        key = _compute_class_key(_validate_characters(name))
        for other in classes:
            if other != excluded_class and _compute_class_key(other) == key:
                return name if name in classes else other
        if len(classes) >= MAX_CLASSES:
            raise DataError(f"there may be at most {MAX_CLASSES:,} classes: merge some")
        return name

    def _apply_action(self, revision: Revision, **metadata_changes: Any) -> None:
        """Save new values for fields of the metadata. With `revision`, they are one undo step."""
        old, new = self._metadata, replace(self._metadata, **metadata_changes)
        self._undo_stack.append(_UndoRecord(revision, old, new))
        self._change_metadata(old, new)

    def _load_metadata(self, labels_path: Path) -> SessionMetadata:
        metadata = SessionMetadata.load(labels_path)
        known_names = {*metadata.classes, *metadata.renamed_classes}
        new_names = [name for name in self._initial_classes if name not in known_names]
        return replace(metadata, classes=metadata.classes + new_names)

    def _change_metadata(self, old: SessionMetadata, new: SessionMetadata) -> None:
        """Apply the difference from `old` to `new` to the file, which other reviews also write."""
        if old == new:
            return
        labels_path = self._label_store.path
        with acquire_lock(labels_path, lambda: None):
            metadata = self._load_metadata(labels_path).apply_change(old, new)
            metadata.save(labels_path)
        # Another review's boxes would invalidate the embeddings, so they apply from the next start.
        boxes = self._metadata.apply_change(old, new).ignored_boxes
        self.is_encoded &= boxes == self._metadata.ignored_boxes
        self._metadata = replace(metadata, ignored_boxes=boxes)


def _validate_characters(name: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise DataError(f"{name!r} cannot be a class: remove its control characters")
    return name


def _compute_class_key(name: str) -> object:
    """Return a key that is equal for all spellings of a class, including 01, 1 and 1.0."""
    value = parse_spreadsheet_value(name)
    is_integer = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return value if is_integer else normalise_class_name(name)


def _list_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


def _compute_shuffle_key(photo: Path) -> str:
    """Hash the path's last two parts, so that the random order survives a move and new photos."""
    return hashlib.sha1(os.fsencode(Path(*photo.parts[-2:]))).hexdigest()[:12]


def _choose_output_paths(labels_path: Path, with_directories: bool) -> OutputPaths:
    """Return unused paths beside `labels_path`, with a numeric suffix if necessary."""
    for attempt in itertools.count(1):
        stem = labels_path.stem if attempt == 1 else f"{labels_path.stem}-{attempt}"
        paths = [labels_path.with_name(stem + end) for end in (".veduta", "-all.csv", "-sorted")]
        if not any(map(os.path.lexists, paths)):
            break
    return OutputPaths(paths[0], paths[1], paths[2] if with_directories else None)
