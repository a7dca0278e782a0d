"""SciPy implementations of Sketch Tokens and boundary matching, for tests and benchmarks."""

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree
from skimage.morphology import thin

# The feature index of a leaf node.
LEAF = 0xFFFF


def convolve_separable(plane, taps):
    taps = taps / taps.sum()
    return ndimage.convolve1d(ndimage.convolve1d(plane, taps, axis=-1), taps, axis=-2)


def blur_triangle(plane, radius):
    return convolve_separable(plane, radius + 1.0 - np.abs(np.arange(-radius, radius + 1)))


def compute_channels(rgb):
    """Return the 14 channels before rounding, with a margin of 17: (H + 34, 14, W + 34)."""
    rgb = np.pad(rgb / 255, ((40, 40), (40, 40), (0, 0)), "symmetric")
    rgb_to_xyz = [[0.4306, 0.3416, 0.1783], [0.2220, 0.7067, 0.0713], [0.0202, 0.1296, 0.9392]]
    x, y, z = np.einsum("ij,yxj->iyx", rgb_to_xyz, rgb)
    lightness = np.where(y > (6 / 29) ** 3, 116 * np.cbrt(y) - 16, y * (29 / 3) ** 3)
    denominator = x + 15 * y + 3 * z + 1e-30
    u = 13 * lightness * (4 * x / denominator - 0.197833)
    v = 13 * lightness * (9 * y / denominator - 0.468331)
    chroma = blur_triangle(np.array([u, v]), 2)
    planes = [2.55 * blur_triangle(lightness, 2), *(128 + 175 * chroma / (70 + np.abs(chroma)))]
    for sigma, radius in (1, 0), (1.5, 5), (5, 8):
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        blurred = convolve_separable(np.array([lightness, u, v]) / 270, taps)
        dy, dx = np.gradient(blurred, axis=(1, 2))
        gradient = np.choose(np.hypot(dx, dy).argmax(axis=0), dx + 1j * dy)
        magnitude = np.abs(gradient) / (blur_triangle(np.abs(gradient), 5) + 0.01)
        bin_offsets = np.angle(gradient) / (np.pi / 4) - np.arange(4)[:, None, None]
        bin_distances = np.abs((bin_offsets + 2) % 4 - 2)
        oriented = magnitude * np.maximum(1 - bin_distances, 0) if sigma < 5 else []
        planes += [160 * np.sqrt(blur_triangle(plane, 2)) for plane in (magnitude, *oriented)]
    return np.stack(planes, axis=1)[23:-23, :, 23:-23].clip(0, 255)


def extract_features(channels, ys, xs, columns=slice(None)):
    """Return `columns` of the 21,350 features at each (y, x), from native `channels`."""
    first, second = np.triu_indices(25, 1)
    rows = []
    for y, x in zip(ys, xs, strict=True):
        window = channels[y : y + 35, :, x : x + 35].transpose(1, 0, 2).astype(np.float32)
        cells = window[14:28, 5:30:6, 5:30:6].reshape(14, 25)
        differences = cells[:, first] - cells[:, second]
        rows.append(np.concatenate([window[:14].ravel(), differences.ravel()])[columns])
    return np.array(rows)


def truncate_forest(model, tree_count):
    """Return a model of the first `tree_count` trees, without early exit."""
    forest = model.document.get("/trees")
    leaf_surplus = np.cumsum(np.where(forest["features"] == LEAF, 1, -1))
    node_count = np.argmax(leaf_surplus == tree_count) + 1
    leaf_count = (node_count + tree_count) // 2
    entry_count = forest["leaf_sizes"][:leaf_count].sum()
    lengths = {
        "features": node_count,
        "thresholds": node_count - leaf_count,
        "leaf_sizes": leaf_count,
    }
    arrays = {name: values[: lengths.get(name, entry_count)] for name, values in forest.items()}
    return type(model).from_trees(model.tokens, [arrays], {})


def unpack_trees(model):
    """Yield each tree as every node's feature, threshold, left child and class probabilities."""
    forest = model.document.get("/trees")
    features, is_split = forest["features"], forest["features"] != LEAF
    thresholds = np.zeros(len(is_split))
    thresholds[is_split] = forest["thresholds"]
    entry_nodes = np.repeat(np.flatnonzero(~is_split), forest["leaf_sizes"])
    shape = len(is_split), len(model.tokens) + 1
    counts = sparse.csr_array(
        (forest["leaf_counts"] * 1.0, (entry_nodes, forest["leaf_classes"])), shape
    )
    # A tree ends where its leaves first outnumber its splits.
    leaf_surplus = np.maximum.accumulate(np.cumsum(1 - 2 * is_split))
    ends = np.searchsorted(leaf_surplus, np.arange(1, model.n_trees + 1)) + 1
    for nodes in map(slice, [0, *ends], ends, strict=False):
        probabilities = counts[nodes].toarray()
        probabilities /= np.maximum(probabilities.sum(axis=1, keepdims=True), 1)
        yield features[nodes], thresholds[nodes], 2 * np.cumsum(is_split[nodes]) - 1, probabilities


def predict_per_tree(model, matrix):
    """Return class probabilities, (trees, rows of `matrix`, classes), with background first."""
    predictions = []
    for features, thresholds, left_children, probabilities in unpack_trees(model):
        nodes = np.zeros(len(matrix), int)
        while len(rows := np.flatnonzero(features[nodes] != LEAF)):
            splits = nodes[rows]
            goes_right = matrix[rows, features[splits]] >= thresholds[splits]
            nodes[rows] = left_children[splits] + goes_right
        predictions.append(probabilities[nodes])
    return np.array(predictions)


def suppress_non_maxima(strengths):
    dy, dx = np.gradient(blur_triangle(np.pad(strengths.astype(float), 6, "symmetric"), 4))
    (dyy, dxy), dxx = np.gradient(dy), np.gradient(dx, axis=1)
    angle = np.arctan2(-2 * dxy, dyy - dxx)[6:-6, 6:-6] / 2
    positions, normal = np.indices(strengths.shape), np.array([np.sin(angle), np.cos(angle)])
    neighbours = [
        ndimage.map_coordinates(strengths, positions + sign * normal, order=1, mode="nearest")
        for sign in (-1, 1)
    ]
    ramps = [np.minimum(np.arange(n), np.arange(n)[::-1]).clip(max=5) / 5 for n in strengths.shape]
    return np.where(1.01 * strengths < np.maximum(*neighbours), 0, strengths) * np.outer(*ramps)


def count_matches(strengths, boundaries, levels):
    """Return the counts of (recalled, annotated, correct, predicted) pixels at each of `levels`."""
    radius = 0.0075 * np.hypot(*strengths.shape)
    annotations = [KDTree(np.argwhere(plane)) for plane in boundaries]
    counts = []
    for level in levels:
        predicted = KDTree(np.argwhere(thin(strengths >= level)))
        correct_pixels, recalled_count = set(), 0
        for truth in annotations:
            pairs = truth.sparse_distance_matrix(predicted, radius, output_type="ndarray")
            # Costs must be positive, and every row needs a dummy column to stay unmatched.
            costs = np.rint(pairs["v"] / radius * 10_000) + 1
            edges = sparse.coo_array((costs, (pairs["i"], pairs["j"])), (truth.n, predicted.n))
            graph = sparse.hstack([edges, sparse.eye_array(truth.n) * 2_000_001], format="csr")
            columns = min_weight_full_bipartite_matching(graph)[1]
            correct_pixels.update(columns[columns < predicted.n])
            recalled_count += np.count_nonzero(columns < predicted.n)
        annotated_count = np.count_nonzero(boundaries)
        counts.append([recalled_count, annotated_count, len(correct_pixels), predicted.n])
    return np.array(counts)


def generate_voronoi_photo(seed, shape=(90, 120)):
    """Return a noisy image of seven coloured Voronoi cells, and their boundary mask."""
    rng = np.random.default_rng(seed)
    positions = np.indices(shape).reshape(2, -1).T
    cells = KDTree(rng.random((7, 2)) * shape).query(positions)[1].reshape(shape)
    photo = rng.integers(30, 226, (7, 3))[cells] + rng.normal(0, 4, (*shape, 3))
    boundaries = ndimage.maximum_filter(cells, 2) != ndimage.minimum_filter(cells, 2)
    return photo.clip(0, 255).astype(np.uint8), thin(boundaries)
