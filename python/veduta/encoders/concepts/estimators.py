"""The scikit-learn estimators `ConceptTree` and `OccludedBackground`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp, softmax
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.metrics import pairwise_distances_argmin
from sklearn.utils.validation import check_is_fitted, validate_data

from veduta import _native
from veduta.data.class_names import encode_labels
from veduta.data.splits import assign_folds
from veduta.encoders.concepts.mixture import BackgroundSettings
from veduta.encoders.concepts.model import ConceptModel
from veduta.encoders.concepts.quadtree import TREE_PREPROCESSING, ConceptTreeSettings
from veduta.features.estimator_base import PhotoTransformer, RandomState, resolve_seed
from veduta.features.extractor import FeatureExtractor
from veduta.features.feature_maps import FeatureMapSpec
from veduta.features.preprocessing import PhotoLoader
from veduta.features.sampling import Sample
from veduta.files.serialisation import SerialisedFields
from veduta.images.sources import Photo, list_photos
from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32
from veduta.runtime.parallel import limit_threads
from veduta.runtime.validation import validate_integer

_FOLD_COUNT = 3
# Per-prototype masks are large, so they are averaged in chunks of this many rows.
_MASK_CHUNK_ROWS = 4096
# Squares of larger counts, summed over rows, would overflow float32.
_MAX_BIN_COUNT = 1e12


class ConceptTree(PhotoTransformer):
    """Background concepts on a quadtree (Perina, Cristani and Murino 2010). It needs no labels.

    `transform` returns concept occurrence vectors: the fraction of a photo that each one covers.

    Parameters
    ----------
    n_prototypes : int
        B, the number of prototypes that are fitted at each level.
    max_level : int
        S_max. The finest grid has 2^(max_level − 1) sectors per side.
    tau : float or sequence of floats
        A sector nearer than this to a prototype is not split further. Given several values, `fit`
        needs labels, and selects the one with the best cross-validated nearest-mean accuracy.
    texture : bool
        Describe sectors by gradients as well as by colour.
    use_masks : bool
        False fits mixtures of Gaussians instead of occluded background models.
    channel_order : {"rgb", "bgr"}
        The channel order of photos given as arrays.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    random_state : int, RandomState or None
        The same seed gives the same result on any number of threads.

    Attributes
    ----------
    model_ : ConceptModel
        The fitted model, which does not need scikit-learn.
    prototypes_, peculiarity_ : arrays
        Each concept's histogram, and how salient each of its bins is.
    levels_ : array
        The level, from 1, at which each concept was found.
    tau_ : float
        The threshold in use.

    Examples
    --------
    >>> veduta.ConceptTree().fit(photos).predict(photos[:2]).shape
    (2, 4, 4)
    """

    def __init__(
        self,
        n_prototypes: int = ConceptTreeSettings.n_prototypes,
        *,
        max_level: int = ConceptTreeSettings.max_level,
        tau: float | Sequence[float] = ConceptTreeSettings.tau,
        texture: bool = ConceptTreeSettings.texture,
        use_masks: bool = ConceptTreeSettings.use_masks,
        channel_order: str = "rgb",
        n_jobs: int | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.n_prototypes = n_prototypes
        self.max_level = max_level
        self.tau = tau
        self.texture = texture
        self.use_masks = use_masks
        self.channel_order = channel_order
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Iterable[Photo], y: Iterable[Any] | None = None) -> Self:
        """Discover concepts.

        Parameters
        ----------
        X : iterable of photos
            Unreadable photos are skipped with a warning.
        y : iterable of labels, optional
            Used only for choosing among several values of `tau`.

        Returns
        -------
        ConceptTree
            This estimator.
        """
        photos = list_photos(X)
        candidates = [
            ConceptTreeSettings(
                self.n_prototypes, self.max_level, tau, self.texture, self.use_masks
            )
            for tau in np.ravel(self.tau).tolist()
        ]
        if len(candidates) == 1:
            self._fit_extractor(candidates[0], TREE_PREPROCESSING, photos)
        elif y is None or not candidates:
            raise ValueError("give one value of tau, or several and labels to choose by")
        else:
            labels = encode_labels(y, len(photos)).indices
            self._fit_extractor(_TauSearch(candidates), TREE_PREPROCESSING, photos, labels)
        self.model_ = ConceptModel.from_extractor_fields(self.extractor_.to_fields())
        self.tau_ = self.extractor_.encoders[0].settings["tau"]
        (concepts,) = self.extractor_.vocabularies
        self.prototypes_, self.peculiarity_ = concepts.prototypes, concepts.peculiarity
        self.levels_ = concepts.levels + 1
        return self

    def predict(self, X: Iterable[Photo]) -> IndexArray:
        """Label the sectors of photos.

        Parameters
        ----------
        X : iterable of photos
            An unreadable one raises `PhotoError`.

        Returns
        -------
        array of shape (photos, rows, columns)
            The concept index, from 0, of each sector of the finest grid.
        """
        check_is_fitted(self)
        grids = self._map_batches(self.extractor_.label_sectors, X)
        return np.stack([grid.labels for grid in grids])

    def label_levels(self, X: Iterable[Photo]) -> IndexArray:
        """Like `predict`, but return the level, from 1, at which each sector was labelled."""
        check_is_fitted(self)
        grids = self._map_batches(self.extractor_.label_sectors, X)
        return np.stack([grid.levels + 1 for grid in grids])

    def back_project(self, photo: Photo, concept: int | None = None) -> Float32Array:
        """See `ConceptModel.back_project`."""
        check_is_fitted(self)
        return self.model_.back_project(photo, concept, channel_order=self.channel_order)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the concepts, for `veduta concepts --model` and `veduta index --model`."""
        check_is_fitted(self)
        self.model_.save(path)

    def get_feature_names_out(self, input_features: object = None) -> Array:
        """Name the columns of `transform` as reports do: "concept 1" and so on."""
        check_is_fitted(self)
        return np.array(self.model_.names, object)


@dataclass(frozen=True)
class _TauSearch:
    """Fits the tree, of those in `candidates`, with the best cross-validated accuracy."""

    candidates: list[ConceptTreeSettings]

    @property
    def cells(self) -> FeatureMapSpec:
        return self.candidates[0].cells

    def fit_encoder(self, sample: Sample, rng: np.random.Generator) -> SerialisedFields:
        histograms, labels = self.candidates[0].compute_histograms(sample), sample.labels
        folds = assign_folds(labels, None, sample.photo_indices, _FOLD_COUNT, rng)

        def count_correct(settings: ConceptTreeSettings, is_held_out: Array) -> int:
            tree = settings.fit_tree(histograms[~is_held_out], rng)
            extractor = FeatureExtractor.from_encoders(PhotoLoader(TREE_PREPROCESSING), [tree])
            vectors = sample.collect_rows(extractor.encode_batch, "Choosing tau")
            classes = np.unique(labels[~is_held_out])
            means = [vectors[~is_held_out & (labels == label)].mean(axis=0) for label in classes]
            predicted = classes[pairwise_distances_argmin(vectors[is_held_out], means)]
            return int((predicted == labels[is_held_out]).sum())

        correct_counts = [
            sum(count_correct(settings, folds == fold) for fold in np.unique(folds))
            for settings in self.candidates
        ]
        return self.candidates[np.argmax(correct_counts)].fit_tree(histograms, rng)


class OccludedBackground(DensityMixin, BaseEstimator):
    """A mixture of histograms in which any bin may be occluded by a broad foreground class.

    The model is that of Perina, Cristani and Murino 2010, fitted by variational EM. X is (rows,
    bins). Extra leading axes, such as those of `hsv_histograms`, are flattened.

    Parameters
    ----------
    n_prototypes : int or "mdl"
        B, or "mdl" for the B up to `max_prototypes` with the minimum description length.
    max_iter : int
        The maximum number of EM iterations.
    tol : float
        EM stops when the free energy falls by less than this per row.
    n_init : int
        The number of restarts. The one with the lowest free energy is kept.
    use_masks : bool
        False fixes every mask at 1, which gives a mixture of diagonal Gaussians.
    min_deviation : float, optional
        The floor on prototypes' deviations. By default it is chosen from the data, large enough
        that near-empty bins do not outweigh full ones.
    max_prototypes : int
        The largest B that "mdl" tries.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    random_state : int, RandomState or None
        The same seed gives the same result on any number of threads.

    Attributes
    ----------
    weights_, prototypes_, deviations_ : arrays
        π, μ and ψ of the background classes.
    peculiarity_ : array
        α, the probability that each bin of each prototype is salient.
    foreground_mean_, foreground_deviation_ : arrays or None
        The foreground class, or None without masks.
    free_energy_ : array
        The total over rows, at the start and after each iteration. It never rises, except by
        rounding when `tol` is zero.
    n_prototypes_, n_iter_, converged_ : int, int, bool
        B, the iteration count and the convergence status of the best restart.

    Examples
    --------
    >>> histograms = [veduta.hsv_histograms(photo) for photo in photos]
    >>> veduta.OccludedBackground(n_prototypes=2).fit(histograms).masks(histograms[0]).shape
    (16, 34)
    """

    def __init__(
        self,
        n_prototypes: int | str = BackgroundSettings.n_prototypes,
        *,
        max_iter: int = BackgroundSettings.max_iter,
        tol: float = BackgroundSettings.tol,
        n_init: int = BackgroundSettings.n_init,
        use_masks: bool = BackgroundSettings.use_masks,
        min_deviation: float | None = None,
        max_prototypes: int = 12,
        n_jobs: int | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.n_prototypes = n_prototypes
        self.max_iter = max_iter
        self.tol = tol
        self.n_init = n_init
        self.use_masks = use_masks
        self.min_deviation = min_deviation
        self.max_prototypes = max_prototypes
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Fit by variational EM, initialised by clustering a sample of the rows.

        Parameters
        ----------
        X : array of shape (rows, bins)
            Histograms: counts or fractions.
        y : ignored
            Accepted for use in pipelines.

        Returns
        -------
        OccludedBackground
            This estimator.
        """
        validate_integer("max_prototypes", self.max_prototypes)
        rows = self._validate_rows(X, reset=True)
        prototype_counts = range(1, min(self.max_prototypes, len(rows)) + 1)
        if self.n_prototypes != "mdl":
            validate_integer('n_prototypes, unless "mdl",', self.n_prototypes)
            prototype_counts = range(int(self.n_prototypes), int(self.n_prototypes) + 1)
        if (max_count := prototype_counts[-1]) > len(rows):
            raise ValueError(
                f"{len(rows)} rows cannot fit {max_count} prototypes (n_samples={len(rows)}): "
                "give more rows or ask for fewer prototypes"
            )
        rng, floor = np.random.default_rng(resolve_seed(self.random_state)), self.min_deviation
        if floor is None:
            floor = _native.estimate_deviation_floor(
                rows, max_count, self.use_masks, rng.integers(1 << 63)
            )
        arguments = self.max_iter, self.tol, self.n_init, self.use_masks, floor
        with limit_threads(self.n_jobs):
            fits = (
                BackgroundSettings(count, *arguments, robust_start=True).fit_mixture(rows, rng)
                for count in prototype_counts
            )
            best = min(
                fits,
                key=lambda fit: fit.free_energy[-1] + _compute_model_cost(fit.mixture, len(rows)),
            )
        self._mixture, occlusion = best.mixture, best.mixture["occlusion"] or {}
        self.weights_, self.prototypes_ = best.mixture["weights"], best.mixture["means"]
        self.deviations_ = best.mixture["deviations"]
        self.peculiarity_ = occlusion.get("peculiarity", np.ones_like(self.prototypes_))
        self.foreground_mean_ = occlusion.get("means")
        self.foreground_deviation_ = occlusion.get("deviations")
        self.free_energy_, self.converged_ = np.array(best.free_energy), best.converged
        self.n_prototypes_, self.n_iter_ = len(self.weights_), len(best.free_energy) - 1
        return self

    def fit_predict(self, X: ArrayLike, y: object = None) -> IndexArray:
        """`fit`, then `predict`."""
        return self.fit(X).predict(X)

    def predict(self, X: ArrayLike) -> IndexArray:
        """Label histograms.

        Parameters
        ----------
        X : array of shape (rows, bins)
            As in `fit`.

        Returns
        -------
        array of shape (rows,)
            Each row's most likely prototype.
        """
        return self._compute_log_joint(self._validate_rows(X)).argmax(axis=1)

    def predict_proba(self, X: ArrayLike) -> Array:
        """Like `predict`, but return the posterior over prototypes: (rows, prototypes)."""
        return softmax(self._compute_log_joint(self._validate_rows(X)), axis=1)

    def score_samples(self, X: ArrayLike) -> Array:
        """Like `predict`, but return each row's log-likelihood."""
        return logsumexp(self._compute_log_joint(self._validate_rows(X)), axis=1)

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Return the mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def description_length(self, X: ArrayLike) -> float:
        """Return the code length in nats of the model plus the rows given the model."""
        log_likelihoods = self.score_samples(X)
        model_cost = _compute_model_cost(self._mixture, len(log_likelihoods))
        return model_cost - float(log_likelihoods.sum())

    def masks(self, X: ArrayLike, by_prototype: bool = False) -> Float32Array:
        """Compute the probability that each bin is background rather than an occluder.

        Parameters
        ----------
        X : array of shape (rows, bins)
            Histograms.
        by_prototype : bool
            Return the masks under each prototype instead of their posterior mean.

        Returns
        -------
        float32 array of shape (rows, bins) or (rows, prototypes, bins)
            From 0 to 1.
        """
        rows = self._validate_rows(X)
        if by_prototype:
            return _native.compute_masks(self._mixture, rows)
        masks = np.empty_like(rows)
        for start in range(0, len(rows), _MASK_CHUNK_ROWS):
            chunk = slice(start, start + _MASK_CHUNK_ROWS)
            posteriors = to_float32(softmax(self._compute_log_joint(rows[chunk]), axis=1))
            masks[chunk] = np.einsum(
                "tb,tbi->ti", posteriors, _native.compute_masks(self._mixture, rows[chunk])
            )
        return masks

    def sample(self, n_samples: int = 1) -> tuple[Float32Array, IndexArray]:
        """Return random rows from the model, clipped at 0, and the prototype of each."""
        check_is_fitted(self)
        validate_integer("n_samples", n_samples)
        rng = np.random.default_rng(resolve_seed(self.random_state))
        weights = self.weights_.astype(float)
        labels = rng.choice(len(weights), n_samples, p=weights / weights.sum())
        rows = rng.normal(self.prototypes_[labels], self.deviations_[labels])
        if self.foreground_mean_ is not None and self.foreground_deviation_ is not None:
            is_salient = rng.random(rows.shape) < self.peculiarity_[labels]
            occluders = rng.normal(self.foreground_mean_, self.foreground_deviation_, rows.shape)
            rows = np.where(is_salient, rows, occluders)
        return to_float32(rows.clip(0)), labels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def _validate_rows(self, X: Any, reset: bool = False) -> Float32Array:
        if not reset:
            check_is_fitted(self)
        X = np.asarray(X) if isinstance(X, list | tuple) else X
        if isinstance(X, np.ndarray):
            if X.ndim < 2 or not len(X):
                raise ValueError(
                    f"X has shape {X.shape}. Reshape your data to one histogram per row"
                )
            X = X.reshape(prod(X.shape[:-1]), X.shape[-1])
        rows = validate_data(self, X, reset=reset, dtype=np.float32, order="C")
        if (minimum := rows.min()) < 0:
            raise ValueError(f"Negative values in data: X holds the negative count {minimum:g}")
        if (maximum := rows.max()) > _MAX_BIN_COUNT:
            raise ValueError(f"X holds the count {maximum:g}; scale it to under {_MAX_BIN_COUNT:g}")
        return rows

    def _compute_log_joint(self, rows: Float32Array) -> Array:
        with limit_threads(self.n_jobs):
            return _native.compute_log_joint(self._mixture, rows).astype(np.float64)


def _compute_model_cost(mixture: SerialisedFields, row_count: int) -> float:
    """Return the code length of the parameters in nats: ½ log `row_count` for each."""
    values = [*mixture.values(), *(mixture["occlusion"] or {}).values()]
    parameter_count = sum(value.size for value in values if isinstance(value, np.ndarray)) - 1
    return parameter_count / 2 * np.log(row_count)
