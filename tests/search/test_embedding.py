"""The native embedding, against its equations in NumPy."""

from contextlib import suppress
from math import isqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.patterns import get_fitted_classifier
from support.photo_library import PHOTOS, QUERIES
from veduta import SceneIndex, _native

SIZES = st.integers(0, 4)
MATRICES = arrays(np.float32, st.tuples(SIZES, SIZES))


@pytest.fixture(scope="module")
def index():
    return SceneIndex.build(PHOTOS, get_fitted_classifier("fast"), n_jobs=1)


def normalise_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)


def average_neighbours(rows, anchors, values, neighbour_count):
    cosines = rows.astype(float) @ anchors.T
    thresholds = np.sort(cosines)[:, -1 - neighbour_count, None]
    return normalise_rows((cosines - thresholds).clip(0) @ values)


def test_embed_batch_matches_the_reference(index):
    embedding, fields = index.embedding, index.embedding.fields
    batch = embedding.extractor.loader.load_batch(QUERIES)
    vectors, extras = embedding.encode_batch(batch)
    buckets = np.arange(vectors.shape[1]) % len(fields["centre"])
    sketches = np.array([np.bincount(buckets, row) for row in vectors * fields["gains"]])
    projected = normalise_rows((sketches - fields["centre"]) @ fields["projection"])
    neighbour_count = min(3 * isqrt(len(PHOTOS)) // 2, len(PHOTOS) // 10)
    means = average_neighbours(
        projected, fields["anchors"], fields["neighbourhoods"], neighbour_count
    )
    expected = np.hstack([normalise_rows(np.hstack([0.6 * projected, means])), extras])
    expected *= 127 / np.abs(expected).max(axis=1, keepdims=True)
    np.testing.assert_allclose(embedding.embed_batch(batch), expected, rtol=0, atol=0.51)


def test_embeddings_are_invariant_to_batch_and_thread_count(index):
    loader = index.embedding.extractor.loader
    singles = [index.embedding.embed_batch(loader.load_batch([photo]))[0] for photo in PHOTOS]
    np.testing.assert_array_equal(singles, index.vectors)
    threaded_index = SceneIndex.build(PHOTOS, index.model, n_jobs=3)
    np.testing.assert_array_equal(threaded_index.vectors, index.vectors)


def test_neighbour_graph_matches_the_reference():
    rows = normalise_rows(np.random.default_rng(0).standard_normal((150, 20), np.float32))
    anchors = neighbourhoods = rows[:90]
    for _ in range(2):
        neighbourhoods = average_neighbours(anchors, anchors, neighbourhoods, 11)
    graph = _native.NeighbourGraph(anchors, 11)
    np.testing.assert_allclose(graph.neighbourhoods, neighbourhoods, atol=1e-5)
    means = average_neighbours(rows, anchors, neighbourhoods, 11)
    expected = normalise_rows(np.hstack([1.2 * rows, means]))
    np.testing.assert_allclose(graph.smooth_over_neighbours(rows, 1.2), expected, atol=1e-5)


@given(MATRICES, MATRICES, st.sampled_from([0, 1, 3, 2**63]))
def test_arbitrary_arguments_never_panic(anchors, rows, count):
    with suppress(ValueError):
        graph = _native.NeighbourGraph(anchors, count)
        assert len(graph.smooth_over_neighbours(rows, 1)) == len(rows)
    with suppress(ValueError):
        gains = np.ones(rows.shape[1], np.float32)
        assert _native.compute_count_sketch(rows, gains, count).shape == (len(rows), count)
