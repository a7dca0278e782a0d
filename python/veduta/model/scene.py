"""A handle on a fitted model that the crate `veduta` runs, without scikit-learn or SciPy."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from veduta import _native
from veduta.features.extractor import FeatureExtractor
from veduta.features.preprocessing import PhotoLoader, PreparedPhoto
from veduta.files.serialisation import SerialisableModel, load_model
from veduta.images.loading import LoadedPhoto, collect_results, map_photo_batches
from veduta.images.sources import Photo, PhotoSource
from veduta.model.explanation import ConceptGrid, Explanation
from veduta.runtime.arrays import Array, Float32Array, UInt8Array
from veduta.runtime.errors import PhotoError
from veduta.runtime.parallel import BatchExecutor, ExecutionContext, map_ordered
from veduta.tables.predictions import ANSWERED_BY_NETWORK, ANSWERED_BY_QUICK_MODEL

type _PhotoWithDigest = tuple[_native.Photo, bytes | None]

BUNDLED_MODEL_PATH = Path(__file__).parents[1] / "bundled" / "places.veduta"


@dataclass(frozen=True)
class Prediction:
    """The prediction for one photo. If the photo is unreadable, only `error` is set.

    Attributes
    ----------
    label, runner_up
        The most probable class, and the second most probable.
    confidence : float
        The probability of `label`.
    unsure : bool
        Whether the prediction is uncertain, so that a person should check it.
    reason : {None, "close call", "unfamiliar", "blank", "fits no class", "untaught class"}
        The cause of `unsure`. "close call" is low confidence; "unfamiliar" is out-of-distribution.
    answered_by : {"quick model", "network"}
        The stage of the cascade that made the prediction.
    scores, probabilities : arrays
        The decision value and the calibrated probability of each class.
    digest, given_label
        With `digests=True`: the file's content digest, and its user label if it was in training.
    error : str or None
        The reason why the photo is unreadable.

    Examples
    --------
    >>> [(item.label, item.error) for item in model.classify([photos[0], "missing.jpg"])]
    [('level', None), (None, 'no such file or directory')]
    """

    label: Any = None
    confidence: float | None = None
    unsure: bool | None = None
    runner_up: Any = None
    scores: Float32Array | None = None
    error: str | None = None
    digest: bytes | None = None
    reason: str | None = None
    given_label: Any = None
    probabilities: Array | None = None
    answered_by: str | None = None


class SceneModel(SerialisableModel):
    """A fitted classifier, from `veduta.load` or the `model_` of a `SceneClassifier`.

    Parameters
    ----------
    document, native
        The content of its file, and the native model of that document if one is already built.

    Attributes
    ----------
    classes, classes_ : tuple, array
        The classes, in the order of the columns of scores and probabilities.
    training : dict
        The training record: settings, photo counts and held-out metrics.

    Examples
    --------
    >>> model.predict(photos[:2]).tolist()
    ['level', 'level']
    """

    kind = "scene model"

    def __init__(
        self, document: _native.Document, native: _native.SceneModel | None = None
    ) -> None:
        super().__init__(document)
        self.native = native or _native.SceneModel(document)
        self.classes: tuple[Any, ...] = document.get("/classes")
        self.classes_ = np.array(self.classes)
        self.training: dict[str, Any] = document.get("/training/record")
        self.extractors = [
            FeatureExtractor(document, f"/stages/{index}/features", extractor)
            for index, extractor in enumerate(self.native.extractors)
        ]
        self.extractor = self.extractors[0]
        self.is_cascade = len(self.extractors) > 1
        networks = {
            name: network
            for extractor in self.extractors
            for name, network in extractor.loader.networks.items()
        }
        self.loader = PhotoLoader(self.extractor.loader.preprocessing, networks)

    def __repr__(self) -> str:
        return f"SceneModel({self.training.get('preset')!r}, {len(self.classes)} classes)"

    @property
    def training_digests(self) -> UInt8Array:
        """The content digest of each training photo. The model stores nothing else of a photo."""
        return self.document.get("/training/digests")

    @property
    def min_confidence(self) -> float:
        """The confidence threshold, under which a prediction is unsure as a "close call"."""
        return self.native.stages[-1].min_confidence

    def without_hand_over(self) -> SceneModel:
        """Return the model without its cascade, so that its network classifies every photo."""
        if not self.is_cascade:
            return self
        native = self.native.with_stages(self.native.stages[-1:]).with_new_identity()
        return SceneModel(native.document, native)

    def classify(
        self,
        photos: Iterable[Photo],
        *,
        n_jobs: int | None = None,
        channel_order: str = "rgb",
        map_batches: BatchExecutor = map_ordered,
        digests: bool = False,
    ) -> Iterator[Prediction]:
        """Yield a prediction for each photo, lazily and in order.

        Parameters
        ----------
        photos : iterable of photos
            Paths, bytes, files, Pillow images or arrays. A fast generator is read a few batches
            ahead. A slow one, such as live video, gets each result before its next photo is read.
        n_jobs : int, optional
            The thread count. By default every core, up to OMP_NUM_THREADS.
        channel_order : {"rgb", "bgr"}
            The channel order of photos that are arrays.
        map_batches : callable
            The executor of the batches. By default they run on this machine's threads.
        digests : bool
            Whether to set each prediction's `digest` and `given_label`.

        Returns
        -------
        iterator of Prediction
            That of an unreadable photo has an `error`.
        """
        source = PhotoSource.from_stream(photos, channel_order)
        context = ExecutionContext(n_jobs, map_batches)
        return (
            Prediction(error=result.cause) if isinstance(result, PhotoError) else result
            for result in map_predictions(self, source, context, compute_digests=digests)
        )

    def predict(
        self, photos: Iterable[Photo], *, n_jobs: int | None = None, channel_order: str = "rgb"
    ) -> Array:
        """Return each photo's class. The arguments are those of `classify`, but an unreadable
        photo raises `PhotoError`.
        """
        scores = self._compute_matrix("scores", photos, n_jobs, channel_order)
        return self.classes_[scores.argmax(axis=1)]

    def predict_proba(
        self, photos: Iterable[Photo], *, n_jobs: int | None = None, channel_order: str = "rgb"
    ) -> Array:
        """Like `predict`, but return calibrated probabilities of shape (photos, classes)."""
        return self._compute_matrix("probabilities", photos, n_jobs, channel_order)

    def decision_function(
        self, photos: Iterable[Photo], *, n_jobs: int | None = None, channel_order: str = "rgb"
    ) -> Float32Array:
        """Like `predict`, but return scores (photos, classes), or with two classes the second's."""
        scores = self._compute_matrix("scores", photos, n_jobs, channel_order)
        return scores[:, 1] if len(self.classes) == 2 else scores

    def transform(
        self, photos: Iterable[Photo], *, n_jobs: int | None = None, channel_order: str = "rgb"
    ) -> Float32Array:
        """Like `predict`, but return the feature vectors that the first stage's head scores."""
        source = PhotoSource.from_collection(photos, channel_order)
        vectors = self.loader.map_batches(
            self.extractor.encode_batch, source, ExecutionContext(n_jobs)
        )
        return np.stack(collect_results(vectors))

    def score(
        self,
        photos: Iterable[Photo],
        labels: Iterable[Any],
        *,
        n_jobs: int | None = None,
        channel_order: str = "rgb",
    ) -> float:
        """Return the accuracy against `labels`. `veduta.evaluate` computes more metrics."""
        predicted = self.predict(photos, n_jobs=n_jobs, channel_order=channel_order).tolist()
        pairs = zip(predicted, labels, strict=True)
        return float(np.mean([actual == expected for actual, expected in pairs]))

    def explain(
        self,
        photo: Photo | PreparedPhoto,
        label: Any = None,
        *,
        versus: Any = None,
        n_jobs: int | None = 1,
        channel_order: str = "rgb",
    ) -> Explanation:
        """Attribute a class's score to regions, patches and concepts of the photo.

        Parameters
        ----------
        photo : photo
            An unreadable photo raises `PhotoError`.
        label : class, optional
            The class to explain. By default, the predicted class.
        versus : class, optional
            Explain the score of `label` minus the score of this class.
        n_jobs : int, optional
            Accepted as by `predict`, and ignored: one photo uses one thread.
        channel_order : {"rgb", "bgr"}
            The channel order of a photo that is an array.

        Returns
        -------
        Explanation
            Its contributions sum to the score exactly.
        """
        if not isinstance(photo, PreparedPhoto):
            photo = self.loader.open_photo(photo, channel_order)
        result = self.native.explain_photo(
            photo.native, *map(self._find_class_index, (label, versus))
        )
        answer, parts = result["answer"], result["parts"]
        prediction, contributions = self._convert_answer(answer), defaultdict[str, float](float)
        for part in parts:
            contributions[part["family"]] += float(part["contributions"].sum())
        patches = [part["patches"] for part in parts if part["patches"]]
        concepts = [part["concepts"] for part in parts if part["concepts"]]
        *earlier_extractors, extractor = self.extractors[: answer["stage"] + 1]
        return Explanation(
            label=self.classes[result["class_index"]],
            score=result["score"],
            bias=result["bias"],
            versus=versus,
            prediction=prediction.label,
            confidence=answer["confidence"],
            unsure=bool(prediction.unsure),
            reason=prediction.reason,
            runner_up=prediction.runner_up,
            answered_by=prediction.answered_by,
            shares=dict(contributions),
            size=photo.loaded.size,
            concepts=ConceptGrid.from_fields(concepts, extractor.concept_names)
            if concepts
            else None,
            stage=answer["stage"],
            first_detector=sum(
                len(encoder.patches.classes)
                for earlier in earlier_extractors
                for encoder in earlier.encoders
                if encoder.patches
            ),
            detector_labels=[self.classes[index] for bank in patches for index in bank["classes"]],
            detector_boxes=np.vstack([np.empty((0, 4), "f"), *(bank["boxes"] for bank in patches)]),
            detector_evidence=np.hstack(
                [np.empty(0, "f"), *(bank["evidence"] for bank in patches)]
            ),
            boxes=np.concatenate([part["boxes"] for part in parts]),
            amounts=np.concatenate([part["contributions"] for part in parts]),
            pixels=photo.loaded.pixels,
            photo=photo.photo,
            channel_order=photo.channel_order,
        )

    def _prepare_photo(self, compute_digest: bool, loaded: LoadedPhoto) -> _PhotoWithDigest:
        return self.loader.prepare_photo(loaded), loaded.digest if compute_digest else None

    def _predict_batch(self, prepared: list[_PhotoWithDigest]) -> list[Prediction]:
        batch, digests = zip(*prepared, strict=True)
        answers = self.native.classify_batch(batch)
        return list(map(self._convert_answer, answers, digests, strict=True))

    def _convert_answer(self, answer: dict[str, Any], digest: bytes | None = None) -> Prediction:
        is_network = self.loader.networks and answer["stage"] == len(self.extractors) - 1
        return Prediction(
            label=self.classes[answer["class_index"]],
            confidence=answer["confidence"],
            unsure=answer["reason"] is not None,
            reason=answer["reason"],
            runner_up=self.classes[answer["runner_up"]],
            scores=answer["scores"],
            probabilities=answer["probabilities"],
            answered_by=ANSWERED_BY_NETWORK if is_network else ANSWERED_BY_QUICK_MODEL,
            digest=digest,
            given_label=self._labels_by_digest.get(digest) if digest else None,
        )

    @cached_property
    def _labels_by_digest(self) -> dict[bytes, Any]:
        """User labels by digest. Identical photos with conflicting labels map to `None`."""
        labels: dict[bytes, Any] = {}
        if (indices := self.document.get("/training/labels")) is None:
            return labels
        for digest, index in zip(map(bytes, self.training_digests), indices.tolist(), strict=True):
            if index >= 0 and labels.setdefault(digest, self.classes[index]) != self.classes[index]:
                labels[digest] = None
        return labels

    def _compute_matrix(
        self, key: str, photos: Iterable[Photo], n_jobs: int | None, channel_order: str
    ) -> Array:
        source = PhotoSource.from_stream(photos, channel_order)
        answers = self.loader.map_batches(
            self.native.classify_batch, source, ExecutionContext(n_jobs)
        )
        rows = [answer[key] for answer in collect_results(answers)]
        return np.array(rows).reshape(-1, len(self.classes))

    def _find_class_index(self, label: Any) -> int | None:
        if label is not None and label not in self.classes:
            names = ", ".join(map(str, self.classes))
            raise ValueError(f"{label!r} is not among the classes: {names}")
        return None if label is None else self.classes.index(label)


def map_predictions(
    model: SceneModel,
    source: PhotoSource,
    context: ExecutionContext,
    description: str | None = None,
    compute_digests: bool = False,
) -> Iterator[Prediction | PhotoError]:
    """Yield a prediction or an error for each photo, reporting progress as `description`."""
    return map_photo_batches(
        partial(model._prepare_photo, compute_digests),
        model._predict_batch,
        source,
        context,
        options=model.loader.preprocessing.decode_options,
        description=description,
    )


def load(path: str | os.PathLike[str]) -> SceneModel:
    """Open a saved model, without importing scikit-learn. No code in the file is run.

    Parameters
    ----------
    path : str or path
        A file from `save` or `veduta train`, of this version or an earlier one. Any other file, or
        a damaged one, raises `ModelFileError`.

    Returns
    -------
    SceneModel
        It has the methods of a fitted `SceneClassifier`.

    Examples
    --------
    >>> model.save("scenes.veduta")
    >>> veduta.load("scenes.veduta").classes
    ('level', 'slanted', 'upright')
    """
    return load_model(path, SceneModel)


@cache
def bundled() -> SceneModel:
    """Open the model of everyday scenes that ships with veduta.

    Returns
    -------
    SceneModel
        The model that commands use without `--model`.

    Examples
    --------
    >>> len(veduta.bundled().classes)
    22
    """
    return load(BUNDLED_MODEL_PATH)
