"""`FisherEncoder`, apart from `fisher` so that indexing does not import scikit-learn."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Self

from veduta.encoders.fisher import COLOURS, DENSE_SIFT, RIDGES, FisherSettings
from veduta.features.estimator_base import PhotoTransformer, RandomState
from veduta.features.feature_maps import PixelCells
from veduta.features.preprocessing import Preprocessing
from veduta.images.sources import Photo
from veduta.runtime.validation import validate_choice

# A standalone encoder must cover several pyramid levels itself.
_SETTINGS_BY_CELLS = {
    "gradients": replace(DENSE_SIFT, cells=PixelCells("gradients")),
    "ridges": replace(RIDGES, cells=PixelCells("ridges"), window=3, stride=2),
    "colours": COLOURS,
}


class FisherEncoder(PhotoTransformer):
    """Improved Fisher vectors of dense descriptors (Perronnin et al. 2010). It needs no labels.

    Parameters
    ----------
    n_components : int
        The number of Gaussians in the mixture. With `mirror`, each also models its mirror image.
    cells : {"gradients", "ridges", "colours"}
        The feature map of the descriptors. "gradients" is like dense SIFT.
    n_dimensions : int
        The descriptor length after PCA, including 2 for position. Multiples of 16 are fastest.
    bands : int
        The number of horizontal bands that are pooled in addition to the whole photo; 1 for none.
    mirror : bool
        Give a photo and its mirror image the same vector, at almost no cost.
    channel_order : {"rgb", "bgr"}
        The channel order of photos given as arrays.
    n_jobs : int, optional
        The thread count. By default every core, up to OMP_NUM_THREADS.
    random_state : int, RandomState or None
        The same seed gives the same result on any number of threads.

    Attributes
    ----------
    weights_, means_, deviations_ : arrays
        The parameters of the Gaussian mixture.

    Examples
    --------
    >>> veduta.FisherEncoder(8, bands=1).fit_transform(photos).shape
    (36, 768)
    """

    def __init__(
        self,
        n_components: int = FisherSettings.n_components,
        *,
        cells: str = "gradients",
        n_dimensions: int = FisherSettings.n_dimensions,
        bands: int = FisherSettings.bands,
        mirror: bool = FisherSettings.mirror,
        channel_order: str = "rgb",
        n_jobs: int | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.n_components = n_components
        self.cells = cells
        self.n_dimensions = n_dimensions
        self.bands = bands
        self.mirror = mirror
        self.channel_order = channel_order
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Iterable[Photo], y: object = None) -> Self:
        """Fit the PCA basis and the Gaussian mixture.

        Parameters
        ----------
        X : iterable of photos
            Unreadable photos are skipped with a warning.
        y : ignored
            Accepted for use in pipelines.

        Returns
        -------
        FisherEncoder
            This estimator.
        """
        validate_choice("cells", self.cells, _SETTINGS_BY_CELLS)
        settings = replace(
            _SETTINGS_BY_CELLS[self.cells],
            n_components=self.n_components,
            n_dimensions=self.n_dimensions,
            bands=self.bands,
            mirror=self.mirror,
        )
        self._fit_extractor(settings, Preprocessing(), X)
        mixture = self.extractor_.serialise_encoders()[0]["mixture"]
        self.weights_, self.means_ = mixture["weights"], mixture["means"]
        self.deviations_ = mixture["deviations"]
        return self
