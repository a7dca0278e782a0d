"""Importing a user's ONNX file as a validated, self-contained backbone."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from veduta.backbones.layout import detect_transposition
from veduta.backbones.session import (
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    Backbone,
    Network,
    summarise_error,
)
from veduta.runtime.errors import BackboneError, import_extra

# For an input whose height or width is dynamic.
DEFAULT_INPUT_SIDE = 224
# Protocol buffers are limited to 2 GB.
MAX_GRAPH_BYTES = 1_500_000_000


def load_onnx_backbone(path: Path) -> Backbone:
    """Load the file, and validate it by running it. Its metadata may give `origin`, and `mean` and
    `std` as three comma-separated numbers, which default to ImageNet's.
    """
    graph, metadata = _read_graph(path)
    try:
        defaults = {"mean": IMAGENET_MEAN, "std": IMAGENET_DEVIATION}
        rows = [metadata[key].split(",") if key in metadata else defaults[key] for key in defaults]
        mean, deviation = np.array(rows, float)
        if mean.shape != (3,) or not np.isfinite([mean, deviation]).all() or min(deviation) <= 0:
            raise ValueError
    except ValueError as error:
        raise BackboneError(
            f"{path.name}: give mean and std as three numbers with commas"
        ) from error
    name = metadata.get("origin", path.name)
    network = Network(
        name, np.frombuffer(graph, np.uint8), tuple(mean.tolist()), tuple(deviation.tolist())
    )
    shapes = [node.shape for node in network.session.get_inputs()]
    sizes = [
        size if isinstance(size, int) and size > 0 else None for shape in shapes for size in shape
    ]
    if len(shapes) != 1 or len(sizes) != 4 or sizes[1] not in (3, None):
        raise BackboneError(
            f"{name} has inputs of shapes {shapes}: "
            "export it with one input of shape (1, 3, height, width)"
        )
    height, width = (size or DEFAULT_INPUT_SIDE for size in sizes[2:])
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    with np.errstate(invalid="ignore"):  # `run` reports an output that is not finite
        if detect_transposition(network.compute_output, noise):
            network = replace(network, is_transposed=True)
    network.run(noise)
    return Backbone(network, (width, height))


def _read_graph(path: Path) -> tuple[bytes, dict[str, str]]:
    """Return the serialised graph, with any external weights embedded, and its metadata."""
    onnx = import_extra("onnx", "backbone", "training with a backbone")
    helper = onnx.external_data_helper
    _validate_size(path, path.stat().st_size)
    graph = path.read_bytes()
    try:
        model = onnx.load_model_from_string(graph)
        external_tensors = list(filter(helper.uses_external_data, _iterate_tensors(model)))
        locations = {helper.ExternalDataInfo(tensor).location for tensor in external_tensors}
        files = {path.parent / location for location in locations}
    except Exception as error:  # protobuf's and onnx's exceptions have no narrower base class
        raise BackboneError(
            f"{path} cannot be opened ({summarise_error(error)}): give an ONNX file"
        ) from error
    if files:
        external_bytes = sum(file.stat().st_size for file in files if file.is_file())
        _validate_size(path, len(graph) + external_bytes)
        try:
            for tensor in external_tensors:
                helper.load_external_data_for_tensor(tensor, str(path.parent))
                # An explicit default value would change the graph's bytes, and so its digest.
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
        except Exception as error:
            raise BackboneError(
                f"the weights of {path} cannot be read ({summarise_error(error)}): "
                "keep them beside it, as files and not links"
            ) from error
        graph = model.SerializeToString()
    return graph, {entry.key: entry.value for entry in model.metadata_props}


def _validate_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_GRAPH_BYTES:
        raise BackboneError(
            f"{path} is over the limit of {MAX_GRAPH_BYTES / 1e9} GB: use a smaller network"
        )


def _iterate_tensors(message: Any) -> Iterator[Any]:
    """Yield every tensor. The loader of onnx misses sparse tensors and those of some subgraphs."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _iterate_tensors(child)
