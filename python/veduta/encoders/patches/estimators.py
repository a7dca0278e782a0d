"""The scikit-learn estimators `PatchMiner` and `ExemplarSVM`."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from veduta import _native
from veduta.data.class_names import encode_labels
from veduta.encoders.patches.detectors import (
    NEGATIVE_COST,
    POSITIVE_COST,
    DetectorSettings,
    ExemplarDetectorSettings,
    WhitenedDetectorSettings,
)
from veduta.encoders.patches.mining import PatchSettings
from veduta.encoders.patches.seeding import SeedScorer
from veduta.features.estimator_base import PhotoTransformer, RandomState
from veduta.features.preprocessing import Preprocessing
from veduta.images.sources import Photo, list_photos
from veduta.runtime.arrays import Array
from veduta.runtime.parallel import limit_threads
from veduta.runtime.validation import validate_choice, validate_integer, validate_positive


class PatchMiner(PhotoTransformer):
    """Mines discriminative patch detectors, and encodes photos by their pooled responses.

    Parameters
    ----------
    n_patches : int
        The number of detectors to keep per class.
    n_candidates : int
        The maximum number of seed windows per class. A photo supplies at most 20.
    seeding : {"gradient", "contour", "cells", "random"} or callable
        How seed windows are scored. A function receives a photo's pixels and its windows, and
        returns one score per window.
    detector : {"whitened", "exemplar"}
        The mean of a few matches among whitened windows (LDA), or an exemplar SVM.
    criterion : {"entropy", "impurity"}
        How detectors are ranked on photos that they were not fitted to.
    window : int
        The side of a patch, in HOG cells of 8 pixels, in photos resized to 65,536 pixels.
    n_rounds : int
        The number of expansion rounds for whitened detectors.
    n_negatives : int
        The number of random negative windows for exemplar SVMs.
    n_mining_rounds : int
        The number of hard-negative mining rounds for exemplar SVMs, on 100 photos each.
    max_similarity : float
        A detector with a higher cosine similarity to a better one is a near-duplicate.
    channel_order : {"rgb", "bgr"}
        The channel order of photos given as arrays.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    random_state : int, RandomState or None
        The same seed gives the same result on any number of threads.

    Attributes
    ----------
    detectors_ : array
        One row of weights per detector, sorted by class and then by rank.
    detector_classes_ : array
        The class of each detector.
    example_photos_, example_boxes_ : arrays
        Each detector's positives, and an exemplar's best other matches: indices into X (−1 is
        padding), and left, top, right, bottom in fractions of the photo.

    Examples
    --------
    >>> miner = veduta.PatchMiner(2, n_candidates=20).fit(photos, labels)
    >>> miner.detector_classes_.tolist()
    ['level', 'level', 'slanted', 'slanted', 'upright', 'upright']
    """

    def __init__(
        self,
        n_patches: int = PatchSettings.n_patches,
        *,
        n_candidates: int = PatchSettings.n_candidates,
        seeding: str | SeedScorer = PatchSettings.seeding,
        detector: str = "whitened",
        criterion: str = PatchSettings.criterion,
        window: int = PatchSettings.window,
        n_rounds: int = WhitenedDetectorSettings.n_rounds,
        n_negatives: int = ExemplarDetectorSettings.n_negatives,
        n_mining_rounds: int = ExemplarDetectorSettings.n_mining_rounds,
        max_similarity: float = PatchSettings.max_similarity,
        channel_order: str = "rgb",
        n_jobs: int | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.n_patches = n_patches
        self.n_candidates = n_candidates
        self.seeding = seeding
        self.detector = detector
        self.criterion = criterion
        self.window = window
        self.n_rounds = n_rounds
        self.n_negatives = n_negatives
        self.n_mining_rounds = n_mining_rounds
        self.max_similarity = max_similarity
        self.channel_order = channel_order
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Iterable[Photo], y: Iterable[Any]) -> Self:
        """Mine patches.

        Parameters
        ----------
        X : iterable of photos
            Unreadable photos are skipped with a warning.
        y : iterable of labels
            One label per photo, with at least two classes.

        Returns
        -------
        PatchMiner
            This estimator.
        """
        validate_integer("window", self.window, 2, 8)
        detectors: dict[str, DetectorSettings] = {
            "whitened": WhitenedDetectorSettings(n_rounds=self.n_rounds),
            "exemplar": ExemplarDetectorSettings(self.n_negatives, self.n_mining_rounds),
        }
        validate_choice("detector", self.detector, detectors)
        settings = PatchSettings(
            window=self.window,
            n_patches=self.n_patches,
            n_candidates=self.n_candidates,
            seeding=self.seeding,
            detector=detectors[self.detector],
            criterion=self.criterion,
            max_similarity=self.max_similarity,
            threshold=PatchSettings.threshold if self.detector == "whitened" else None,
        )
        photos = list_photos(X)
        classes, labels = encode_labels(y, len(photos))
        self._fit_extractor(settings, Preprocessing(), photos, labels)
        (encoder,) = self.extractor_.serialise_encoders()
        self.classes_ = np.array(classes)
        self.detectors_ = encoder["detectors"]
        self.detector_classes_ = self.classes_[encoder["classes"]]
        self.example_photos_ = encoder["example_photos"]
        self.example_boxes_ = encoder["example_boxes"]
        return self


class ExemplarSVM(ClassifierMixin, BaseEstimator):
    """A linear SVM for one or a few positives and many negatives (Malisiewicz et al. 2011).

    It minimises ½‖w‖² + C_positive·Σ hinge(w·x + b) + C_negative·Σ hinge(−w·x − b) exactly, by
    mining hard negatives until none is left.

    Parameters
    ----------
    C_positive, C_negative : float
        The cost of each positive's hinge loss, and of each negative's.
    tol : float
        The solver's tolerance.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.

    Attributes
    ----------
    coef_, intercept_ : arrays
        w and b, shaped as in scikit-learn's linear classifiers.

    Examples
    --------
    >>> rows = [veduta.hog(photo).ravel() for photo in photos]
    >>> svm = veduta.ExemplarSVM().fit(rows, [1] + [0] * 35)
    >>> int(svm.decision_function(rows).argmax())
    0
    """

    def __init__(
        self,
        C_positive: float = POSITIVE_COST,
        C_negative: float = NEGATIVE_COST,
        *,
        tol: float = 1e-4,
        n_jobs: int | None = None,
    ) -> None:
        self.C_positive = C_positive
        self.C_negative = C_negative
        self.tol = tol
        self.n_jobs = n_jobs

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Solve for w and b.

        Parameters
        ----------
        X : array of shape (rows, features)
            Descriptors, such as HOG windows.
        y : array of shape (rows,)
            Two classes. The second in sorted order is the positive one.

        Returns
        -------
        ExemplarSVM
            This estimator.
        """
        for name in ("C_positive", "C_negative", "tol"):
            validate_positive(name, getattr(self, name))
        rows, labels = validate_data(self, X, y, dtype=np.float32, order="C")
        check_classification_targets(labels)
        self.classes_, is_positive = np.unique(labels, return_inverse=True)
        if len(self.classes_) != 2:
            raise ValueError(
                f"Only binary classification is supported, and y has {len(self.classes_)} class(es)"
            )
        positives = np.flatnonzero(is_positive).astype(np.uintp)
        negatives = np.flatnonzero(1 - is_positive).astype(np.uintp)
        costs = self.C_positive, self.C_negative
        with limit_threads(self.n_jobs):
            detector = _native.fit_exemplars(rows, [(positives, negatives)], costs, self.tol)
        self.coef_, self.intercept_ = detector[:, :-1], detector[:, -1]
        return self

    def decision_function(self, X: ArrayLike) -> Array:
        """Score rows.

        Parameters
        ----------
        X : array of shape (rows, features)
            As in `fit`.

        Returns
        -------
        array of shape (rows,)
            w·x + b.
        """
        check_is_fitted(self)
        rows = validate_data(self, X, reset=False, dtype=(np.float64, np.float32))
        return np.einsum("ij,j->i", rows, self.coef_[0]) + self.intercept_

    def predict(self, X: ArrayLike) -> Array:
        """Like `decision_function`, but return each row's class."""
        is_positive = self.decision_function(X) > 0
        return self.classes_[is_positive.astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        # The default costs favour one class by design.
        tags.classifier_tags.poor_score = True
        return tags
