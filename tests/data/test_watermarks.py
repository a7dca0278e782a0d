import numpy as np
import pytest
from veduta._native import compute_edge_signature


def compute_segment_features(brightness, redness):
    stroke_density = np.abs(np.diff(brightness, axis=1, prepend=brightness[:, :1]))
    return np.reshape([brightness, stroke_density, redness], (3, 128, 16, 8)).mean(axis=-1)


@pytest.mark.parametrize("shape", [(1, 1, 1), (90, 333, 1), (256, 200, 3)])
def test_edge_signature_matches_numpy_reference(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    rows, columns = ((2 * np.arange(128) + 1) * side // 256 for side in shape[:2])
    red, green = (pixels[rows][:, columns, channel].astype(int) for channel in (0, shape[2] // 2))
    row_features = compute_segment_features(green, red - green)
    features = np.array([row_features, compute_segment_features(green.T, (red - green).T)])
    gradient = np.pad(features[:, :, 2:] - features[:, :, :-2], [(0, 0), (0, 0), (1, 1), (0, 0)])
    is_nearby = np.abs(np.subtract(*np.ogrid[:128, :128])) <= 10
    threshold = 1.5 * (is_nearby @ np.abs(gradient)) / is_nearby.sum(axis=1, keepdims=True) + 2
    edges = np.concatenate([gradient > threshold, gradient < -threshold], axis=1)
    expected = np.packbits(edges.reshape(-1, 2, 16).any(axis=1))
    np.testing.assert_array_equal(compute_edge_signature(pixels), expected)
