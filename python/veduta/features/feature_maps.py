"""Feature maps: grids of cells, such as HOG, dense SIFT, LBP, colour or a network's activations.

Every encoder accepts any `FeatureMapSpec`. The crate `veduta-image` computes the maps.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from veduta import _native
from veduta.features.preprocessing import Batch
from veduta.files.serialisation import SerialisedFields
from veduta.images.loading import load_photo
from veduta.images.sources import Photo
from veduta.runtime.arrays import Float32Array, IndexArray
from veduta.runtime.validation import validate_choice, validate_integer, validate_integers

# For each kind of cell, the permutation of its channels under a horizontal flip.
_MIRROR_CHANNELS = {
    "hog": [*((9 - k) % 18 for k in range(18)), *(18 + -k % 9 for k in range(9)), 28, 27, 30, 29],
    "gradients": [4, 3, 2, 1, 0, 7, 6, 5],
    "ridges": [0, 3, 2, 1, 4, 7, 6, 5],
    "patterns": [0, 3, 2, 1, 4, 7, 6, 5, 12, 11, 10, 9, 8, 15, 14, 13],
    "colours": [0, 1, 2, 3, 4, 5],
    "colour gradients": [8 * plane + (4 - k) % 8 for plane in range(3) for k in range(8)],
}


class FeatureMapSpec(ABC):
    """Specifies the feature map that an encoder reads."""

    @abstractmethod
    def to_fields(self) -> SerialisedFields:
        """Return the variant of the schema's `Cells` that a model file stores."""

    def compute_mirror_permutation(self, window_size: int) -> IndexArray | None:
        """Return how a horizontal flip permutes a window's values, or `None` if it does not."""
        return None

    def extract_windows(
        self, batch: Batch, window_size: int, stride: int = 1, band_count: int = 1
    ) -> list[_native.Windows]:
        """Return each photo's sliding windows of `window_size` × `window_size` cells."""
        return _native.extract_windows(batch, self.to_fields(), window_size, stride, band_count)

    def compute_grids(self, batch: Batch) -> Float32Array:
        """Return (photos, rows, columns, channels). The map must be one grid of a fixed shape."""
        return np.concatenate([photo.get_grids(self.to_fields()) for photo in batch])


@dataclass(frozen=True)
class PixelCells(FeatureMapSpec):
    """Cells of the pyramid `levels`. The `kind` "gradients" is dense SIFT, and "patterns" soft LBP.

    `cell_size`, in pixels, and the gradient `noise` floor, in grey levels, apply only to "hog".
    """

    kind: str
    levels: tuple[int, ...] = (0, 1, 2, 3)
    cell_size: int = 4
    noise: float = 0.0

    def __post_init__(self) -> None:
        validate_choice("kind", self.kind, _MIRROR_CHANNELS)

    def to_fields(self) -> SerialisedFields:
        return {
            "$type": "pixels",
            "kind": self.kind,
            "levels": self.levels,
            "cell_size": self.cell_size,
            "noise": self.noise,
        }

    def compute_mirror_permutation(self, window_size: int) -> IndexArray:
        channels = _MIRROR_CHANNELS[self.kind]
        indices = np.arange(window_size**2 * len(channels)).reshape(window_size, window_size, -1)
        return indices[:, ::-1, channels].reshape(-1)


@dataclass(frozen=True)
class HistogramGridSpec(FeatureMapSpec):
    """The square roots of `compute_histograms` on a grid of `side` × `side` sectors."""

    side: int
    bins: tuple[int, int, int] = (18, 8, 8)
    colour_weight: float = 1.0
    texture_levels: tuple[int, ...] = ()

    def to_fields(self) -> SerialisedFields:
        return {
            "$type": "sectors",
            "side": self.side,
            "bins": self.bins,
            "colour_weight": self.colour_weight,
            "texture_levels": self.texture_levels,
        }

    def compute_histograms(self, batch: Batch) -> Float32Array:
        """Return (photos, side, side, bins): the HSV histograms, which sum to `colour_weight`,
        then one gradient histogram, which sums to 1, for each of `texture_levels`.
        """
        return np.stack([photo.get_histograms(self.to_fields()) for photo in batch])


@dataclass(frozen=True)
class NetworkCells(FeatureMapSpec):
    """The backbone's last feature map, for use as the `cells` of a `Part`'s settings.

    Parameters
    ----------
    name : str
        The network's name. Training sets it from the backbone.
    size : (int, int)
        The width and height of the network's input. Training sets it too.

    Examples
    --------
    >>> from dataclasses import replace
    >>> (part,) = veduta.PRESETS["patches"].parts
    >>> veduta.Part(replace(part.settings, cells=veduta.NetworkCells(), window=1)).needs_backbone
    True
    """

    name: str = ""
    size: tuple[int, int] = (0, 0)

    def to_fields(self) -> SerialisedFields:
        """Return the specification as a model file stores it."""
        return {"$type": "network", "name": self.name, "size": self.size}


def hog(image: Photo, cell_size: int = 8, *, channel_order: str = "rgb") -> Float32Array:
    """Compute histograms of oriented gradients, as VLFeat's UoCTTI variant does.

    Parameters
    ----------
    image : photo
        A path, bytes, a file, a Pillow image or an array, grey or colour. It is not resized.
    cell_size : int
        A side of n pixels has (n + cell_size // 2) // cell_size cells.
    channel_order : {"rgb", "bgr"}
        The channel order of a photo given as an array.

    Returns
    -------
    float32 array of shape (rows, columns, 31)
        Channels 0–17 are directed orientations, 20° apart from +x towards +y; 18–26 are undirected;
        27–30 measure texture.

    Examples
    --------
    >>> veduta.hog("survey/0012.jpg").shape
    (16, 16, 31)
    """
    validate_integer("cell_size", cell_size, 2, 4096)
    return _native.compute_hog(load_photo(image, channel_order=channel_order).pixels, cell_size)


def hsv_histograms(
    image: Photo,
    grid: tuple[int, int] = (4, 4),
    *,
    bins: tuple[int, int, int] = (18, 8, 8),
    joint: bool = False,
    channel_order: str = "rgb",
) -> Float32Array:
    """Compute an HSV colour histogram for each sector of a grid.

    Parameters
    ----------
    image : photo
        A path, bytes, a file, a Pillow image or an array, grey or colour. It is not resized.
    grid : (int, int)
        The numbers of rows and columns of sectors.
    bins : (int, int, int)
        The bin counts of the hue, saturation and value histograms, which are concatenated.
    joint : bool
        Compute one joint histogram instead, ordered by hue, then saturation, then value.
    channel_order : {"rgb", "bgr"}
        The channel order of a photo given as an array.

    Returns
    -------
    float32 array of shape (rows, columns, bins)
        Each sector sums to 1.

    Examples
    --------
    >>> veduta.hsv_histograms("survey/0012.jpg", grid=(2, 3)).shape
    (2, 3, 34)
    """
    validate_integers("grid", grid, 2)
    validate_integers("bins", bins, 3)
    pixels = load_photo(image, channel_order=channel_order).pixels
    return _native.compute_hsv_histograms(pixels, grid, bins, joint)
