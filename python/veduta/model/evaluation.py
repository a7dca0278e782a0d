"""Metrics of a model on labelled photos. Classes are matched by name."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from veduta.images.sources import Photo, PhotoSource
from veduta.model.scene import SceneModel, map_predictions
from veduta.runtime.arrays import Array, Float32Array, IndexArray
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import ExecutionContext
from veduta.runtime.validation import unwrap_estimator
from veduta.tables.class_names import normalise_class_name

_CALIBRATION_BIN_COUNT = 15


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A model's predictions on labelled photos, from `veduta.evaluate`.

    The arrays have one row per readable photo. Means over classes include only the classes that
    have photos here.

    Attributes
    ----------
    model : SceneModel
        The evaluated model.
    photos : sequence of photos
        The readable photos.
    truth : ndarray of int
        Each photo's label, as an index into `model.classes`.
    scores, probabilities : ndarray, shape (photos, classes)
        The model's outputs. A cascade's `scores` are its probabilities.
    unsure, seen_in_training : ndarray of bool
        Whether the prediction is uncertain, and whether the photo was in the training set.
    unreadable : list of dict
        The `path` and `error` of each photo that was skipped.

    Examples
    --------
    >>> result = veduta.evaluate(model, photos, labels)
    >>> result.confusion.diagonal().tolist()
    [12, 12, 12]
    >>> result.macro_f1, result.kappa
    (1.0, 1.0)
    """

    model: SceneModel
    photos: Sequence[Photo]
    truth: IndexArray
    scores: Float32Array
    probabilities: Array
    unsure: Array
    seen_in_training: Array
    unreadable: list[dict[str, str]]

    @cached_property
    def predicted(self) -> IndexArray:
        """Each photo's predicted class, as an index into `model.classes`."""
        return self.scores.argmax(axis=1)

    @cached_property
    def confusion(self) -> Array:
        """The confusion matrix of counts: a row per true class, a column per predicted class."""
        size = len(self.model.classes)
        return np.bincount(self.truth * size + self.predicted, minlength=size**2).reshape(size, -1)

    @cached_property
    def precision(self) -> Array:
        """The fraction of each class's predictions that are correct, or NaN if it has none."""
        return _divide_counts(self.confusion.diagonal(), self.confusion.sum(axis=0))

    @cached_property
    def recall(self) -> Array:
        """The fraction of each class's photos that are predicted as it, or NaN if it has none."""
        return _divide_counts(self.confusion.diagonal(), self.confusion.sum(axis=1))

    @cached_property
    def f1(self) -> Array:
        """The harmonic mean of each class's precision and recall, or NaN if it has neither."""
        counts = self.confusion
        return _divide_counts(2 * counts.diagonal(), counts.sum(axis=0) + counts.sum(axis=1))

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that have photos."""
        return float(self.f1[np.unique(self.truth)].mean())

    @property
    def kappa(self) -> float | None:
        """Cohen's kappa: 1 if every prediction is correct, and 0 at chance agreement.

        It is None if all labels and predictions are one class, since chance agreement is then 1.
        """
        counts, total = self.confusion, len(self.truth)
        chance_agreement = int(counts.sum(axis=0) @ counts.sum(axis=1))
        if chance_agreement == total**2:
            return None
        return (total * int(counts.trace()) - chance_agreement) / (total**2 - chance_agreement)

    @property
    def calibration_error(self) -> float:
        """The expected calibration error, over 15 equal bins of confidence."""
        confidences = self.probabilities.max(axis=1)
        bins = (
            (confidences * _CALIBRATION_BIN_COUNT).astype(int).clip(0, _CALIBRATION_BIN_COUNT - 1)
        )
        gaps = np.bincount(bins, confidences - (self.predicted == self.truth))
        return float(np.abs(gaps).sum() / len(bins))

    def summary(self) -> dict[str, Any]:
        """Return every metric, as `veduta evaluate --json` prints it.

        Returns
        -------
        dict
            JSON values. Rates are from 0 to 1, or None if undefined. A class's `accuracy` equals
            its `recall`.

        Examples
        --------
        >>> level = veduta.evaluate(model, photos, labels).summary()["per_class"]["level"]
        >>> level["photos"], level["precision"], level["recall"], level["f1"]
        (12, 1.0, 1.0, 1.0)
        """
        names = list(map(str, self.model.classes))
        indices = np.unique(self.truth).tolist()
        per_class = {names[index]: self._summarise_class(index) for index in indices}
        correct_when_sure = (self.predicted == self.truth)[~self.unsure]
        return {
            "mean_class_accuracy": float(np.mean([row["accuracy"] for row in per_class.values()])),
            "mean_average_precision": float(
                np.mean([row["average_precision"] for row in per_class.values()])
            ),
            "per_class": per_class,
            "classes": names,
            "confusion": self.confusion.tolist(),
            "photos": len(self.truth),
            "unreadable": self.unreadable,
            "seen_in_training": int(self.seen_in_training.sum()),
            "coverage": len(correct_when_sure) / len(self.truth),
            "accuracy_when_sure": float(correct_when_sure.mean())
            if correct_when_sure.size
            else None,
            "calibration_error": self.calibration_error,
            "macro_f1": self.macro_f1,
            "kappa": self.kappa,
        }

    def _summarise_class(self, index: int) -> dict[str, Any]:
        correct_count, total = int(self.confusion[index, index]), int(self.confusion[index].sum())
        precision, is_positive = float(self.precision[index]), self.truth == index
        return {
            "photos": total,
            "accuracy": correct_count / total,
            "average_precision": compute_average_precision(self.scores[:, index], is_positive),
            "interval": compute_wilson_interval(correct_count, total),
            "precision": None if np.isnan(precision) else precision,
            "recall": float(self.recall[index]),
            "f1": float(self.f1[index]),
        }


def evaluate(
    model: SceneModel,
    photos: Iterable[Photo],
    labels: Iterable[Any],
    *,
    n_jobs: int | None = None,
    channel_order: str = "rgb",
) -> Evaluation:
    """Evaluate a model on labelled photos.

    Parameters
    ----------
    model : SceneModel or fitted SceneClassifier
        The model to evaluate.
    photos : iterable of photos
        Paths, bytes, files, Pillow images or arrays. Unreadable photos are listed and skipped.
    labels : iterable
        One per photo. Each is matched to the class of that name, or else to the only class that
        differs from it just in letter case, repeated spaces or a final full stop.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    channel_order : {"rgb", "bgr"}
        The channel order of photos that are arrays.

    Returns
    -------
    Evaluation
        The predictions and their metrics.

    Raises
    ------
    DataError
        If a label matches no class or several, or no photo can be read.

    Examples
    --------
    >>> upper_case = [label.upper() for label in labels]
    >>> veduta.evaluate(model, photos, upper_case).summary()["mean_class_accuracy"]
    1.0
    """
    model = unwrap_estimator(model)
    source = PhotoSource.from_collection(photos, channel_order)
    names = list(map(_format_label, labels))
    if len(names) != len(source):
        raise DataError(f"there are {len(names)} labels for {len(source)} photos")
    truth = _match_class_indices(names, model.classes)
    results = map_predictions(model, source, ExecutionContext(n_jobs), "Classifying", True)
    training_digests = set(map(bytes, model.training_digests))
    predictions, unreadable = {}, []
    for index, (photo, result) in enumerate(zip(source, results, strict=True)):
        if isinstance(result, PhotoError):
            path = os.fspath(photo) if isinstance(photo, str | os.PathLike) else f"photo {index}"
            unreadable.append({"path": path, "error": result.cause})
        else:
            predictions[index] = result
    if not predictions:
        raise DataError(
            "no photo could be read; the first was {path}: {error}".format(**unreadable[0])
        )

    def stack_attribute(name: str) -> Array:
        return np.array(list(map(attrgetter(name), predictions.values())))

    return Evaluation(
        model,
        list(source.select_photos(predictions)),
        truth[list(predictions)],
        # The scores of different stages are on different scales.
        stack_attribute("probabilities" if model.is_cascade else "scores"),
        stack_attribute("probabilities"),
        stack_attribute("unsure"),
        np.array([prediction.digest in training_digests for prediction in predictions.values()]),
        unreadable,
    )


def compute_average_precision(scores: Float32Array, is_positive: Array) -> float:
    """Return the uninterpolated average precision of `scores`. It needs at least one positive."""
    all_keys, positive_keys = np.sort(-scores), np.sort(-scores[is_positive])
    positive_counts = positive_keys.searchsorted(positive_keys, "right")
    return float(np.mean(positive_counts / all_keys.searchsorted(positive_keys, "right")))


def compute_wilson_interval(successes: float, trials: float) -> list[float]:
    """Return the low and high ends of Wilson's 95% score interval for a proportion."""
    z = 1.959964
    centre, scale = successes + z * z / 2, trials + z * z
    half_width = z * (successes * (trials - successes) / trials + z * z / 4) ** 0.5
    return [max(0.0, (centre - half_width) / scale), min(1.0, (centre + half_width) / scale)]


def _divide_counts(counts: Array, totals: Array) -> Array:
    return np.divide(counts, totals, out=np.full(len(counts), np.nan), where=totals > 0)


def _match_class_indices(names: Sequence[str], classes: Sequence[Any]) -> IndexArray:
    """Return the index in `classes` of each of `names`. An exact match takes precedence."""
    indices = {_format_label(label): index for index, label in enumerate(classes)}
    spellings = defaultdict(list)
    for name in indices:
        spellings[normalise_class_name(name)].append(name)
    matches = {
        name: spellings[normalise_class_name(name)] for name in sorted({*names} - {*indices})
    }
    if unknown := [name for name, candidates in matches.items() if not candidates]:
        raise DataError(
            f"the model has no class {', '.join(map(repr, unknown[:5]))}: "
            f"rename or remove those photos. Its classes are {', '.join(indices)}"
        )
    for name, candidates in matches.items():
        if len(candidates) > 1:
            raise DataError(
                f"label {name!r} could be the model's class {' or '.join(map(repr, candidates))}: "
                "spell it exactly as one of them"
            )
        indices[name] = indices[candidates[0]]
    return np.array([indices[name] for name in names])


def _format_label(label: Any) -> str:
    # macOS and Windows encode the accents in a directory name differently.
    return unicodedata.normalize("NFC", str(label))
