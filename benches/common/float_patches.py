"""Patch scoring and pooling in PyTorch at f32: a speed baseline, and the reference for int8."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import conv2d, normalize
from veduta.features.extractor import FeatureExtractor


def convert_grids(grids: Sequence[np.ndarray], window_size: int) -> list[torch.Tensor]:
    """Return the grids that can contain a window, as tensors in the faster channels-last layout."""
    return [
        torch.from_numpy(grid)[None].permute(0, 3, 1, 2)
        for grid in grids
        if min(grid.shape[:2]) >= window_size
    ]


def convert_filters(weights: np.ndarray, window_size: int) -> torch.Tensor:
    """Reshape `weights`, one flattened window per row, to (filters, channels, height, width)."""
    return (
        torch.from_numpy(np.ascontiguousarray(weights))
        .reshape(len(weights), window_size, window_size, -1)
        .permute(0, 3, 1, 2)
    )


class FloatPatchEncoder:
    """The unquantised equivalent of an extractor whose only encoder has whitened detectors."""

    def __init__(self, extractor: FeatureExtractor) -> None:
        (encoder,) = extractor.serialise_encoders()
        projection, pooling = encoder["whitening"]["projection"], encoder["pooling"]
        self.cells, self.window_size = encoder["cells"], encoder["window"]
        self.band_count, self.threshold = pooling["bands"], pooling["threshold"]
        self.norm_floor = encoder["whitening"]["norm_floor"]
        self.filters = convert_filters(projection["weights"].T, self.window_size)
        self.offsets = torch.tensor(projection["offsets"][0])
        detectors = torch.tensor(encoder["detectors"]).T
        self.even_length = len(detectors) - projection["odd_length"]
        self.even_weights = detectors[: self.even_length].contiguous()
        self.odd_weights = detectors[self.even_length :].contiguous()

    @torch.inference_mode()
    def encode_grids(self, grids: Sequence[np.ndarray]) -> np.ndarray:
        """Return one photo's feature vector from the cell `grids` of its pyramid levels."""
        band_count = self.band_count
        sums = torch.zeros(band_count + 1, self.even_weights.shape[1])
        for grid in convert_grids(grids, self.window_size):
            descriptors = conv2d(grid, self.filters, self.offsets)[0].permute(1, 2, 0)
            descriptors *= descriptors.square().sum(2, keepdim=True).add_(self.norm_floor).rsqrt_()
            doubled_centres = 2 * torch.arange(len(descriptors)) + self.window_size
            row_bands = doubled_centres * band_count // (2 * grid.shape[2])
            # Scoring one band at a time keeps the scores in the CPU cache.
            for band in range(band_count):
                rows = descriptors[row_bands == band].flatten(0, 1)
                scores = (
                    (rows[:, self.even_length :] @ self.odd_weights)
                    .abs_()
                    .addmm_(rows[:, : self.even_length], self.even_weights)
                )
                sums[1 + band] += scores.sub_(self.threshold).relu_().square_().sum(0)
        sums[0] = sums.sum(0)
        return (normalize(sums.sqrt(), dim=1) / (band_count + 1) ** 0.5).flatten().numpy()
