"""Base classes of the scikit-learn estimators that take photos."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from veduta.features.extractor import FeatureExtractor
from veduta.features.fitting import EncoderSettings, fit_standalone_encoder
from veduta.features.preprocessing import BatchFunction, Preprocessing
from veduta.images.loading import collect_results
from veduta.images.sources import Photo, PhotoSource, list_photos
from veduta.runtime.arrays import Float32Array, IndexArray
from veduta.runtime.parallel import ExecutionContext
from veduta.runtime.validation import validate_integer

type RandomState = int | np.random.RandomState | None


def resolve_seed(random_state: RandomState) -> int:
    """Return an integer seed for scikit-learn's `random_state`."""
    if isinstance(random_state, Integral):
        validate_integer("random_state", random_state, 0, 2**32 - 1)
        return int(random_state)
    return int(check_random_state(random_state).randint(1 << 31))


class PhotoEstimator(BaseEstimator):
    """An estimator whose X is a sequence of photos of any sizes."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        return tags


class PhotoTransformerMixin(TransformerMixin):
    """Lets `fit_transform` take an iterator, which can be consumed only once."""

    def fit_transform(self, X: Iterable[Photo], y: Iterable[Any] | None = None) -> Float32Array:
        """`fit`, then `transform`."""
        return self._fit_transform(X, y)

    def _fit_transform(self, X: Iterable[Photo], y: object, **fit_params: Any) -> Float32Array:
        # A pandas object is passed on unchanged, so that the output gets its index.
        photos = X if hasattr(X, "iloc") else list_photos(X)
        return self.fit(photos, y, **fit_params).transform(photos)


class PhotoTransformer(ClassNamePrefixFeaturesOutMixin, PhotoTransformerMixin, PhotoEstimator):
    """A transformer whose output is the feature vectors of its `extractor_`."""

    extractor_: FeatureExtractor
    channel_order: str
    n_jobs: int | None
    random_state: RandomState

    def transform(self, X: Iterable[Photo]) -> Float32Array:
        """Encode photos.

        Parameters
        ----------
        X : iterable of photos
            Paths, bytes, files, Pillow images or arrays. An unreadable one raises `PhotoError`.

        Returns
        -------
        float32 array of shape (photos, features)
            One feature vector per photo. `get_feature_names_out` names the columns.
        """
        check_is_fitted(self)
        return np.stack(self._map_batches(self.extractor_.encode_batch, X))

    @property
    def _n_features_out(self) -> int:
        return self.extractor_.length

    def _fit_extractor(
        self,
        settings: EncoderSettings,
        preprocessing: Preprocessing,
        photos: Iterable[Photo],
        labels: IndexArray | None = None,
    ) -> None:
        source = PhotoSource.from_collection(photos, self.channel_order)
        context, seed = ExecutionContext(self.n_jobs), resolve_seed(self.random_state)
        self.extractor_ = fit_standalone_encoder(
            settings, preprocessing, source, context, seed, labels
        )

    def _map_batches[Result](
        self, function: BatchFunction[Result], photos: Iterable[Photo]
    ) -> list[Result]:
        source = PhotoSource.from_collection(photos, self.channel_order)
        context = ExecutionContext(self.n_jobs)
        return collect_results(self.extractor_.loader.map_batches(function, source, context))
