"""Matrix products against OpenBLAS and ONNX Runtime, in shapes that training and scoring use."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import veduta
from onnx import TensorProto, helper, numpy_helper
from veduta import _native
from veduta.features.feature_maps import PixelCells
from veduta.features.preprocessing import PhotoLoader

from benches.common.datasets import build_tiled_photo
from benches.common.timing import Comparison
from benches.speed.peer_commands import open_session

BLAS_NAME = "NumPy, on OpenBLAS"


def describe_error(actual: np.ndarray, expected: np.ndarray) -> str:
    return f"relative error {np.linalg.norm(actual - expected) / np.linalg.norm(expected):.0e}"


def build_onnx_product(rows: np.ndarray, weights: np.ndarray) -> Callable[[], object]:
    """Quantising both operands to seven bits, and packing `weights`, happen outside the timing."""
    quantised_rows = (rows * 127 / rows.max()).astype(np.uint8)
    quantised_weights = (weights.T * 63 / abs(weights).max()).astype(np.int8)
    nodes = [
        helper.make_node("MatMulInteger", ["x", "w"], ["scores"]),
        helper.make_node("ReduceMax", ["scores"], ["y"], axes=[0]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.UINT8, rows.shape)
    y = helper.make_tensor_value_info("y", TensorProto.INT32, None)
    initialisers = [numpy_helper.from_array(quantised_weights, "w")]
    graph = helper.make_graph(nodes, "product", [x], [y], initialisers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return partial(open_session(model.SerializeToString()).run, None, {"x": quantised_rows})


def generate_comparisons() -> Iterator[Comparison]:
    draw_normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    for row_count, depth, column_count in (900, 96, 64), (8, 8191, 96), (1024, 1024, 1024):
        left, right = draw_normal((row_count, depth)), draw_normal((depth, column_count))
        run_veduta = partial(_native.PackedMatrix(right).multiply, left)
        yield Comparison(
            f"A product in f32, {row_count:,}×{depth:,}×{column_count:,}",
            run_veduta,
            BLAS_NAME,
            partial(np.matmul, left, right),
            quality=describe_error(run_veduta(), left.astype(float) @ right),
            is_headline=row_count == depth,
        )
    rows = draw_normal((1500, 8191))
    run_veduta = partial(_native.compute_gram, rows)
    yield Comparison(
        "The Gram matrix of 1,500×8,191",
        run_veduta,
        BLAS_NAME,
        partial(np.matmul, rows, rows.T),
        quality=describe_error(run_veduta(), rows @ rows.T),
    )

    cells = PixelCells("hog", levels=(0,), cell_size=8)
    loader = PhotoLoader(veduta.Preprocessing(256 * 256, levels=1))
    batch = loader.load_batch([build_tiled_photo(256, 256)])
    (descriptors,) = _native.compute_descriptors(cells.extract_windows(batch, 4), None, 0)
    rows = descriptors.dequantise_windows(range(len(descriptors)))
    weights = draw_normal((512, rows.shape[1]))
    run_veduta = partial(_native.Detectors(weights, 4, 0).find_best_in_photo, [descriptors])
    yield Comparison(
        f"A product in int8 with each column's maximum, {len(rows):,}×{rows.shape[1]}×512",
        run_veduta,
        "ONNX Runtime",
        build_onnx_product(rows, weights),
        quality=describe_error(run_veduta()[0].ravel(), (rows @ weights.T).max(axis=0)),
        is_headline=True,
    )
