"""The scikit-learn estimator that trains and wraps a `SceneModel`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from sklearn.base import ClassifierMixin, ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_is_fitted

from veduta.features.estimator_base import (
    PhotoEstimator,
    PhotoTransformerMixin,
    RandomState,
    resolve_seed,
)
from veduta.images.boxes import Box
from veduta.images.sources import Photo, PhotoSource
from veduta.model.explanation import Explanation
from veduta.model.presets import Preset
from veduta.model.scene import Prediction, SceneModel
from veduta.model.training import train_scene_model
from veduta.runtime.arrays import Array, Float32Array
from veduta.runtime.parallel import ExecutionContext


class SceneClassifier(
    ClassifierMixin, ClassNamePrefixFeaturesOutMixin, PhotoTransformerMixin, PhotoEstimator
):
    """A classifier of photos whose scores can be attributed exactly to regions of the photo.

    Parameters
    ----------
    preset : str or Preset
        "default", "fast", "patches", "concepts", "yang2016", "perina2010", "perina2010-svm", or a
        custom `Preset`.
    backbone : str or path, optional
        A pretrained network whose feature maps are added: "mobilenet", "mobilenetv4", "dinov2",
        "siglip", a directory of their weights, a timm model's name or an ONNX file.
    hand_over : bool
        Whether to build a cascade, which runs a large backbone only on uncertain photos.
    ignore : sequence of (left, top, right, bottom)
        Regions to blank in every photo, such as a date stamp, in fractions of the upright photo.
    channel_order : {"rgb", "bgr"}
        The channel order of photos that are arrays.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    random_state : int, RandomState or None
        The same seed gives the same model on any number of threads.

    Attributes
    ----------
    model_ : SceneModel
        The fitted model, as `veduta.load` returns it. Its `training` has the held-out metrics.
    classes_ : array
        The sorted classes.
    held_out_accuracy_ : float or None
        The cross-validated mean class accuracy, or None if there are too few photos.

    Examples
    --------
    >>> fitted = veduta.SceneClassifier("fast").fit(photos, labels)
    >>> fitted.predict(photos[:2]).tolist()
    ['level', 'level']
    """

    def __init__(
        self,
        preset: str | Preset = "default",
        *,
        backbone: str | os.PathLike[str] | None = None,
        hand_over: bool = True,
        ignore: Sequence[Box] = (),
        channel_order: str = "rgb",
        n_jobs: int | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.preset = preset
        self.backbone = backbone
        self.hand_over = hand_over
        self.ignore = ignore
        self.channel_order = channel_order
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(
        self,
        X: Iterable[Photo],
        y: Iterable[Any],
        groups: Iterable[Any] | None = None,
        guessed: Iterable[bool] | None = None,
    ) -> Self:
        """Train the model. Warnings name unreadable photos, which are skipped, and shortcuts.

        Parameters
        ----------
        X : iterable of photos
            Paths, bytes, files, Pillow images or arrays.
        y : iterable of str or int
            The class of each photo.
        groups : iterable of str or int, optional
            Photos of one group, such as a site, are held out together.
        guessed : iterable of bool, optional
            Which labels are pseudo-labels. They get a low weight, and are never held out.

        Returns
        -------
        SceneClassifier
            The fitted estimator.
        """
        self.model_, _ = train_scene_model(
            PhotoSource.from_collection(X, self.channel_order),
            y,
            ExecutionContext(self.n_jobs),
            groups=groups,
            is_pseudo_labelled=guessed,
            preset=self.preset,
            backbone=self.backbone,
            use_cascade=self.hand_over,
            ignore=self.ignore,
            seed=resolve_seed(self.random_state),
        )
        self.classes_ = self.model_.classes_
        self.held_out_accuracy_ = self.model_.training["held_out_accuracy"]
        return self

    def fit_transform(
        self,
        X: Iterable[Photo],
        y: Iterable[Any] | None = None,
        groups: Iterable[Any] | None = None,
        guessed: Iterable[bool] | None = None,
    ) -> Float32Array:
        """`fit`, then `transform`."""
        return self._fit_transform(X, y, groups=groups, guessed=guessed)

    def predict(self, X: Iterable[Photo]) -> Array:
        """Return each photo's class.

        Parameters
        ----------
        X : iterable of photos
            An unreadable photo raises `PhotoError`, whereas `classify` continues.

        Returns
        -------
        array of shape (photos,)
            The most probable classes, whatever their confidence.
        """
        return self._get_model().predict(X, **self._read_options)

    def predict_proba(self, X: Iterable[Photo]) -> Array:
        """Like `predict`, but return calibrated probabilities of shape (photos, classes)."""
        return self._get_model().predict_proba(X, **self._read_options)

    def decision_function(self, X: Iterable[Photo]) -> Float32Array:
        """Like `predict`, but return scores (photos, classes), or with two classes the second's."""
        return self._get_model().decision_function(X, **self._read_options)

    def transform(self, X: Iterable[Photo]) -> Float32Array:
        """Like `predict`, but return the float32 feature vectors that the first stage's head
        scores. `get_feature_names_out` names their columns.
        """
        return self._get_model().transform(X, **self._read_options)

    def classify(self, X: Iterable[Photo]) -> Iterator[Prediction]:
        """Yield a prediction for each photo, lazily and in order.

        Parameters
        ----------
        X : iterable of photos
            A generator is read only a few batches ahead.

        Returns
        -------
        iterator of Prediction
            Each has a `label` and an `unsure` flag, or an `error`.
        """
        return self._get_model().classify(X, **self._read_options)

    def explain(self, photo: Photo, label: Any = None, *, versus: Any = None) -> Explanation:
        """Attribute a class's score to regions, patches and concepts of the photo.

        Parameters
        ----------
        photo : photo
            An unreadable photo raises `PhotoError`.
        label : class, optional
            The class to explain. By default, the predicted class.
        versus : class, optional
            Explain the score of `label` minus the score of this class.

        Returns
        -------
        Explanation
            Its contributions sum to the score exactly.
        """
        return self._get_model().explain(
            photo, label, versus=versus, channel_order=self.channel_order
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, for `veduta.load` and the command line.

        Parameters
        ----------
        path : str or path
            The output file. An existing file is replaced atomically.
        """
        self._get_model().save(path)

    @property
    def _n_features_out(self) -> int:
        return self.model_.extractor.length

    def _get_model(self) -> SceneModel:
        check_is_fitted(self)
        return self.model_

    @property
    def _read_options(self) -> dict[str, Any]:
        return {"n_jobs": self.n_jobs, "channel_order": self.channel_order}
