"""HOG against OpenCV, and patch scoring with pooling against PyTorch."""

from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
import torch
import veduta
from veduta import _native
from veduta.features.feature_maps import PixelCells
from veduta.features.preprocessing import PhotoLoader

from benches.common.datasets import build_tiled_photo
from benches.common.float_patches import FloatPatchEncoder, convert_filters, convert_grids
from benches.common.models import train_cached_model
from benches.common.timing import Comparison


def compare_hog(width: int, height: int, grey: bool = False) -> Comparison:
    image = build_tiled_photo(width, height, grey)
    # Blocks of 2×2 cells of 8 pixels, at every cell of the whole image.
    window_size = width // 8 * 8, height // 8 * 8
    descriptor = cv2.HOGDescriptor(window_size, (16, 16), (8, 8), (8, 8), 9)
    return Comparison(
        f"`hog`, {width}×{height} {'grey' if grey else 'colour'}",
        partial(veduta.hog, image),
        "OpenCV `HOGDescriptor`",
        partial(descriptor.compute, image),
        quality="[tested](../tests/features/test_feature_maps.py) against VLFeat's",
        is_headline=width == 640,
    )


def compare_trained_detectors(width: int, height: int) -> Comparison:
    extractor = train_cached_model("scene15", "patches").extractor
    float_encoder, (encoder,) = FloatPatchEncoder(extractor), extractor.serialise_encoders()
    loader = PhotoLoader(veduta.Preprocessing(width * height))
    (photo,) = loader.load_batch([build_tiled_photo(width, height)])
    run_veduta = partial(extractor.encode_batch, [photo])

    # `encode_batch` also releases the photo's cells, so both sides compute HOG once per call.
    def run_baseline() -> np.ndarray:
        vector = float_encoder.encode_grids(photo.get_grids(float_encoder.cells))
        photo.release_grids()
        return vector

    return Comparison(
        f"HOG, then score and pool `patches`' {len(encoder['detectors']):,} detectors, "
        f"{width}×{height}",
        run_veduta,
        "Our HOG, then PyTorch",
        run_baseline,
        quality=f"correlation {np.corrcoef(run_veduta()[0], run_baseline())[0, 1]:.4f}",
        is_headline=width == 256,
    )


def compare_random_detectors() -> Comparison:
    cells = PixelCells("hog", levels=(0,), cell_size=8)
    loader = PhotoLoader(veduta.Preprocessing(640 * 480, levels=1, colour_gradients=True))
    batch = loader.load_batch([build_tiled_photo(640, 480)])
    (grid,) = cells.compute_grids(batch)  # The photo caches it, so neither side times HOG.
    weights = np.random.default_rng(0).normal(size=(750, 8 * 8 * 31)).astype(np.float32)
    detectors = _native.Detectors(weights, 8, 0)
    filters, (feature_map,) = convert_filters(weights, 8), convert_grids([grid], 8)

    def run_veduta() -> np.ndarray:
        descriptors = _native.compute_descriptors(cells.extract_windows(batch, 8), None, 0)
        scores, _ = detectors.find_best_in_photo(descriptors)
        return scores.ravel()

    @torch.inference_mode()
    def run_baseline() -> np.ndarray:
        return torch.nn.functional.conv2d(feature_map, filters).amax(dim=(0, 2, 3)).numpy()

    return Comparison(
        "Score and pool 750 random detectors of 8×8×31, 640×480",
        run_veduta,
        "PyTorch",
        run_baseline,
        quality=f"correlation {np.corrcoef(run_veduta(), run_baseline())[0, 1]:.4f}",
    )


def generate_comparisons() -> Iterator[Comparison]:
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    yield compare_hog(64, 64)
    yield compare_hog(333, 251, grey=True)
    yield compare_hog(640, 480)
    yield compare_hog(6000, 4000)
    yield compare_trained_detectors(256, 256)
    yield compare_trained_detectors(640, 480)
    yield compare_random_detectors()
