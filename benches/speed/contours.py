"""Contour maps against Canny, tree inference against ONNX Runtime, and scoring against SciPy."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import cv2
import numpy as np
import veduta
from onnx import TensorProto, helper
from PIL import Image
from skimage.color import rgb2gray
from skimage.feature import canny
from veduta import _native
from veduta.backbones.session import import_onnxruntime
from veduta.sketch_tokens.ground_truth import read_boundaries
from veduta.sketch_tokens.model import ContourModel, load_bundled_model

from benches.common.datasets import locate_data
from benches.common.timing import Comparison
from benches.speed.peer_commands import detect_canny_edges
from tests.support import contour_reference as reference

BSDS_DIRECTORY = locate_data("bsds500")
PHOTO_PATHS = sorted((BSDS_DIRECTORY / "images" / "test").glob("*.jpg"))[:8]
TREE_COUNT = 4
CANNY_BASELINES = {
    "OpenCV's Canny": lambda photo: detect_canny_edges(
        cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY) if photo.ndim == 3 else photo
    ),
    "scikit-image's Canny": lambda photo: canny(rgb2gray(photo) if photo.ndim == 3 else photo, 2),
}


def generate_comparisons() -> Iterator[Comparison]:
    cv2.setNumThreads(1)
    yield from compare_detectors()
    yield from compare_tree_inference()
    yield compare_scoring()


def apply_to_arrays(function: Callable[[np.ndarray], object], arrays: list[np.ndarray]) -> None:
    for array in arrays:
        function(array)


def compare_detectors() -> Iterator[Comparison]:
    colour_photos = [veduta.read_image(path) for path in PHOTO_PATHS]
    grey_paths = sorted(locate_data("scene15/test").glob("*/*.jpg"))[::375]
    grey_photos = [np.asarray(Image.open(path).convert("L")) for path in grey_paths]
    for description, photos in {
        "8 colour photos of 481×321": colour_photos,
        "8 grey photos of about 300×250": grey_photos,
        "a colour mosaic of 3 megapixels": [build_mosaic(colour_photos)],
    }.items():
        for baseline_name, detect_edges in CANNY_BASELINES.items():
            yield Comparison(
                f"`contours`, {description}",
                partial(apply_to_arrays, partial(veduta.contours, thin=True, n_jobs=1), photos),
                baseline_name,
                partial(apply_to_arrays, detect_edges, photos),
                quality="[ODS](contours.md#accuracy)",
                is_headline=photos is colour_photos,
            )


def build_mosaic(photos: list[np.ndarray]) -> np.ndarray:
    """Tile five BSDS500 photos, in landscape orientation, to 2000×1500 pixels."""
    strip = np.hstack(
        [photo if photo.shape[0] == 321 else photo.transpose(1, 0, 2) for photo in photos[:5]]
    )
    return np.vstack([strip[:, :2000]] * 5)[:1500]


def compare_tree_inference() -> Iterator[Comparison]:
    """The baseline gets a precomputed feature matrix, with only the columns that the trees test."""
    bundled_model = load_bundled_model()
    trees = list(islice(split_forest(bundled_model), TREE_COUNT))
    model = ContourModel.from_trees(bundled_model.tokens, trees, {})
    used_features = np.setdiff1d(model.document.get("/trees/features"), [reference.LEAF])
    predict_onnx = build_onnx_forest(model, used_features)
    predict_native = partial(model._forest.predict_strengths, step=2)
    photo_channels = [
        _native.compute_contour_channels(veduta.read_image(path)) for path in PHOTO_PATHS[:4]
    ]
    # One small crop, repeated, is the baseline's best case: the branch predictor learns its paths.
    for crop_count, side in (1, 64), (4, 64), (1, 160):
        crops = [
            channels[100 : 134 + side, :, 100 : 134 + side].copy()
            for channels in photo_channels[:crop_count]
        ]
        ys, xs = np.mgrid[:side:2, :side:2].reshape(2, -1)
        matrices = [reference.extract_features(crop, ys, xs, used_features) for crop in crops]
        differences = predict_onnx(matrices[0]).ravel() - predict_native(crops[0]).ravel()
        max_difference = np.abs(differences).max()
        assert max_difference < 1e-4
        yield Comparison(
            f"{TREE_COUNT} contour trees, {crop_count} × {len(ys):,} pixels",
            partial(apply_to_arrays, predict_native, crops),
            "ONNX Runtime",
            partial(apply_to_arrays, predict_onnx, matrices),
            quality=f"probabilities within {max_difference:.0e}",
            is_headline=side == 160,
        )


def split_forest(model: ContourModel) -> Iterator[dict[str, np.ndarray]]:
    """Yield each tree's arrays. A tree ends where its leaves first outnumber its splits."""
    remaining = model.document.get("/trees")
    for _ in range(model.n_trees):
        leaf_excess = np.cumsum(np.where(remaining["features"] == reference.LEAF, 1, -1))
        node_count = np.argmax(leaf_excess == 1) + 1
        leaf_count = (node_count + 1) // 2
        vote_count = int(remaining["leaf_sizes"][:leaf_count].sum())
        lengths = dict.fromkeys(remaining, vote_count) | {
            "features": node_count,
            "thresholds": node_count - leaf_count,
            "leaf_sizes": leaf_count,
        }
        yield {name: array[: lengths[name]] for name, array in remaining.items()}
        remaining = {name: array[lengths[name] :] for name, array in remaining.items()}


def tabulate_nodes(model: ContourModel, used_features: np.ndarray) -> list[np.ndarray]:
    """Return six arrays with one entry per node: tree index, node index, feature column (−1 in a
    leaf), threshold, left child and vote.
    """
    tables = []
    for tree_index, tree in enumerate(split_forest(model)):
        is_split, counts = tree["features"] != reference.LEAF, tree["leaf_counts"]
        columns = np.where(is_split, np.searchsorted(used_features, tree["features"]), -1)
        thresholds, votes = np.zeros((2, len(is_split)))
        thresholds[is_split] = tree["thresholds"]
        leaf_indices = np.arange(len(tree["leaf_sizes"])).repeat(tree["leaf_sizes"])
        contour_counts = np.bincount(leaf_indices, counts * (tree["leaf_classes"] > 0))
        votes[~is_split] = contour_counts / np.bincount(leaf_indices, counts) / model.n_trees
        tree_ids, node_ids = np.full(len(is_split), tree_index), np.arange(len(is_split))
        tables.append((tree_ids, node_ids, columns, thresholds, 2 * np.cumsum(is_split) - 1, votes))
    return [np.concatenate(arrays) for arrays in zip(*tables, strict=True)]


def build_onnx_forest(
    model: ContourModel, used_features: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    tree_ids, node_ids, columns, thresholds, left_ids, votes = tabulate_nodes(model, used_features)
    is_leaf = columns < 0
    arrays = {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": node_ids,
        "nodes_featureids": columns * ~is_leaf,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LT"),
        "nodes_values": thresholds,
        "nodes_truenodeids": left_ids * ~is_leaf,
        "nodes_falsenodeids": (left_ids + 1) * ~is_leaf,
        "target_treeids": tree_ids[is_leaf],
        "target_nodeids": node_ids[is_leaf],
        "target_ids": np.zeros_like(node_ids[is_leaf]),
        "target_weights": votes[is_leaf],
    }
    attributes = {name: array.tolist() for name, array in arrays.items()}
    ensemble = helper.make_node(
        "TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1, **attributes
    )
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, len(used_features)])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 1])
    graph = helper.make_graph([ensemble], "contours", [x], [y])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx_model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), options)
    return lambda matrix: session.run(None, {"x": matrix})[0]


def compare_scoring() -> Comparison:
    path = PHOTO_PATHS[0]
    strengths = np.rint(255 * veduta.contours(path, thin=True)).astype(np.uint8)
    boundaries = read_boundaries(BSDS_DIRECTORY / "groundTruth" / "test" / f"{path.stem}.mat")
    arguments = strengths, boundaries, [43, 85, 128, 170, 213]
    run_veduta = partial(_native.count_boundary_matches, *arguments)
    run_baseline = partial(reference.count_matches, *arguments)
    expected_counts = run_baseline()
    difference = np.abs(run_veduta() - expected_counts).sum()
    return Comparison(
        f"Boundary benchmark, one map, 5 thresholds, {len(boundaries)} annotators",
        run_veduta,
        "scikit-image thin + SciPy matching",
        run_baseline,
        quality=f"counts differ by {difference} in {expected_counts.sum():,}",
        is_headline=True,
    )
