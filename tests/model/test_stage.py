"""The native constructors of a stage, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from veduta import _native
from veduta.features.feature_maps import NetworkCells
from veduta.features.preprocessing import Preprocessing
from veduta.model.training import build_scene_model


def build_stage(weights, **changes):
    """Return a stage with one feature per column of `weights`. Its network is never run."""
    class_count, feature_count = weights.shape
    cells = NetworkCells("stub", (8, 8)).to_fields()
    extractor = {
        "preprocessing": Preprocessing().to_fields(),
        "networks": {"stub": {"graph": np.zeros(1, "u1"), "mean": [0] * 3, "deviation": [1] * 3}},
        "encoders": [{"$type": "mean cells", "cells": cells, "channels": feature_count}],
    }
    arguments = {
        "weights": weights,
        "biases": np.ones(class_count, np.float32),
        "inverse_temperature": 1.0,
        "min_confidence": 0.7,
        "min_structure": 1.0,
        "feature_mean": np.zeros(feature_count, np.float32),
    }
    return _native.Stage(_native.Document(extractor), **arguments | changes)


@given(st.integers(1, 700), st.integers(0, 2**32), st.sampled_from([1e-30, 1.0, 1e20]))
def test_quantise_head_matches_numpy_and_is_within_half_a_scale(length, seed, magnitude):
    weights = np.random.default_rng(seed).normal(0, magnitude, (3, length)).astype(np.float32)
    model = build_scene_model(["a", "b", "c"], [build_stage(weights).quantise_head()], {})
    head, dequantised = model.document.get("/stages/0/head"), model.native.get_weights(0)
    peaks = np.maximum.reduceat(np.abs(weights), np.arange(0, length, 256), axis=1)
    np.testing.assert_array_equal(head["steps"], peaks.clip(1e-20) / 127)
    scales = head["steps"].repeat(256, axis=1)[:, :length]
    np.testing.assert_array_equal(head["weights"], np.rint(weights / scales))
    np.testing.assert_array_equal(dequantised, head["weights"] * scales)
    assert (np.abs(dequantised - weights) <= 0.5001 * scales).all()


@given(st.integers(1, 5000), st.integers(0, 2**32))
def test_centre_features_matches_numpy_in_float64(length, seed):
    mean, *weights = np.random.default_rng(seed).normal(size=(4, length)).astype(np.float32)
    stage = build_stage(np.array(weights)).centre_features(mean)
    biases = build_scene_model([0, 1, 2], [stage], {}).document.get("/stages/0/head/biases")
    expected = 1 - np.einsum("ij,j->i", weights, mean, dtype=np.float64)
    np.testing.assert_array_equal(biases, expected.astype(np.float32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"biases": np.ones(2, np.float32)}, "2 biases and 12 weights"),
        ({"offsets": np.ones(2, np.float32)}, "head.offsets"),
        ({"feature_mean": np.ones(8, np.float32)[::2]}, "C-contiguous"),
        ({"inverse_temperature": -1.0}, "temperature"),
    ],
)
def test_stage_rejects_inconsistent_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        build_stage(np.ones((3, 4), np.float32), **changes)
