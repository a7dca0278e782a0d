"""ONNX graphs of the registered networks, up to their last feature maps. They are built around
the published weights, so that no export from PyTorch is needed.

MobileNetV3-small (Howard et al. 2019), MobileNetV4-conv-small (Qin et al. 2024) and DINOv2 (Oquab
et al. 2024) take weights named as in timm, and SigLIP (Zhai et al. 2023) as in `transformers`.

The MobileNets stay in float32: in int8, V3 is slower and V4 is less accurate. In the transformers,
int8 weights are quantised per output to 7 bits, so that no sum saturates on AVX2. Activations are
quantised dynamically, with one scale for all tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from math import isqrt, sqrt
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Array, to_float32
from veduta.runtime.errors import import_extra

type Weights = Mapping[str, Array]
# The name of a value in a graph.
type Value = str

# For all but SigLIP. DINOv2 was published at 518, where it is seven times as slow.
INPUT_SIDE = 224
_BATCH_NORM_EPSILON = 1e-5
_LAYER_NORM_EPSILON = 1e-6
_MAX_QUANTISED_WEIGHT = 63
_DINOV2_HEAD_WIDTH = 64
# It exceeds the magnitude of any negative GELU output.
_MIN_TOKEN_SCALE = np.array(0.5, np.float32)
# Fused operators in ONNX Runtime's domain.
_CONTRIB_OPERATORS = {"DynamicQuantizeMatMul", "FastGelu", "Gelu", "MultiHeadAttention"}


class _GraphBuilder:
    """Builds a graph with one input and one output. Values are named in order of creation."""

    input: Value = "input"

    def __init__(self, input_shape: Sequence[int], input_dtype: type = np.float32) -> None:
        self._onnx = import_extra("onnx", "backbone", "a pretrained network")
        helper = self._onnx.helper
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(input_dtype))
        inputs = [helper.make_tensor_value_info(self.input, element_type, input_shape)]
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        self._model = helper.make_model(
            helper.make_graph([], "network", inputs, []), opset_imports=opsets, ir_version=9
        )

    def __call__(self, operator: str, *inputs: Value | Array, **attributes: Any) -> Value:
        """Add a node, and return its output. Arrays among `inputs` become constants."""
        nodes = self._model.graph.node
        domain = "com.microsoft" if operator in _CONTRIB_OPERATORS else ""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = f"value{len(nodes)}"
        nodes.append(
            self._onnx.helper.make_node(operator, names, [output], domain=domain, **attributes)
        )
        return output

    def serialise_graph(self, output: Value) -> bytes:
        helper, float32 = self._onnx.helper, self._onnx.TensorProto.FLOAT
        self._model.graph.output.append(helper.make_tensor_value_info(output, float32, None))
        return self._model.SerializeToString()

    def _add_constant(self, values: Array) -> Value:
        constants = self._model.graph.initializer
        values = to_float32(values) if values.dtype == np.float64 else values
        constants.append(self._onnx.numpy_helper.from_array(values, f"constant{len(constants)}"))
        return constants[-1].name


@dataclass
class _MobileNetBuilder:
    graph: _GraphBuilder
    weights: Weights

    def add_conv(self, x: Value, block: str, conv: str, norm: str, stride: int = 1) -> Value:
        """Add the convolution `block + conv`, with the batch norm `block + norm` folded in."""
        filters = self.weights[f"{block}{conv}.weight"]
        scales, shifts = Affine.from_weights(self.weights, block + norm)
        gains = scales / np.sqrt(self.weights[f"{block}{norm}.running_var"] + _BATCH_NORM_EPSILON)
        biases = shifts - gains * self.weights[f"{block}{norm}.running_mean"]
        output_count, input_count, side, _ = filters.shape
        group = output_count if input_count == 1 else 1
        geometry = {"group": group, "strides": [stride] * 2, "pads": [side // 2] * 4}
        return self.graph("Conv", x, filters * gains[:, None, None, None], biases, **geometry)

    def add_squeeze_excitation(self, x: Value, block: str) -> Value:
        if f"{block}se.conv_reduce.weight" not in self.weights:
            return x
        graph = self.graph
        reduce = Affine.from_weights(self.weights, f"{block}se.conv_reduce")
        expand = Affine.from_weights(self.weights, f"{block}se.conv_expand")
        gate = graph("Relu", graph("Conv", graph("GlobalAveragePool", x), *reduce))
        return graph("Mul", x, graph("HardSigmoid", graph("Conv", gate, *expand), alpha=1 / 6))


def build_mobilenet_v3(weights: Weights) -> bytes:
    graph = _GraphBuilder((1, 3, INPUT_SIDE, INPUT_SIDE))
    builder = _MobileNetBuilder(graph, weights)
    x = graph("HardSwish", builder.add_conv(graph.input, "", "conv_stem", "bn1", 2))
    x = graph("Relu", builder.add_conv(x, "blocks.0.0.", "conv_dw", "bn1", 2))
    x = builder.add_squeeze_excitation(x, "blocks.0.0.")
    x = builder.add_conv(x, "blocks.0.0.", "conv_pw", "bn2")
    for stage, stride in (1, 2), (2, 2), (3, 1), (4, 2):
        activation = "Relu" if stage == 1 else "HardSwish"
        for index, block in enumerate(_list_blocks(weights, f"blocks.{stage}")):
            y = graph(activation, builder.add_conv(x, block, "conv_pw", "bn1"))
            y = builder.add_conv(y, block, "conv_dw", "bn2", 1 if index else stride)
            y = builder.add_squeeze_excitation(graph(activation, y), block)
            y = builder.add_conv(y, block, "conv_pwl", "bn3")
            x = graph("Add", x, y) if index else y
    x = graph("HardSwish", builder.add_conv(x, "blocks.5.0.", "conv", "bn1"))
    return graph.serialise_graph(x)


def build_mobilenet_v4(weights: Weights) -> bytes:
    graph = _GraphBuilder((1, 3, INPUT_SIDE, INPUT_SIDE))
    add_conv = _MobileNetBuilder(graph, weights).add_conv
    x = graph("Relu", add_conv(graph.input, "", "conv_stem", "bn1", 2))
    for stage in 0, 1:
        for index, block in enumerate(_list_blocks(weights, f"blocks.{stage}")):
            x = graph("Relu", add_conv(x, block, "conv", "bn1", 1 if index else 2))
    for stage in 2, 3:
        for index, block in enumerate(_list_blocks(weights, f"blocks.{stage}")):
            y = x
            if f"{block}dw_start.conv.weight" in weights:
                y = add_conv(y, f"{block}dw_start.", "conv", "bn")
            y = graph("Relu", add_conv(y, f"{block}pw_exp.", "conv", "bn"))
            if f"{block}dw_mid.conv.weight" in weights:
                y = graph("Relu", add_conv(y, f"{block}dw_mid.", "conv", "bn", 1 if index else 2))
            y = add_conv(y, f"{block}pw_proj.", "conv", "bn")
            x = graph("Add", x, y) if index else y
    return graph.serialise_graph(graph("Relu", add_conv(x, "blocks.4.0.", "conv", "bn1")))


class Affine(NamedTuple):
    """The layer weights · x + biases."""

    weights: Array
    biases: Array

    @classmethod
    def from_weights(cls, weights: Weights, name: str) -> Affine:
        return cls(to_float32(weights[f"{name}.weight"]), to_float32(weights[f"{name}.bias"]))

    def to_fields(self) -> SerialisedFields:
        return {"weights": self.weights, "biases": self.biases}

    def fold_input_norm(self, norm: Affine) -> Affine:
        """Fold in the gains and shifts of the preceding layer norm."""
        return Affine(self.weights * norm.weights, self.weights @ norm.biases + self.biases)

    def scale_outputs(self, gains: Array) -> Affine:
        return Affine(self.weights * gains[:, None], self.biases * gains)

    def split_qkv(self) -> list[Affine]:
        return list(map(Affine, np.split(self.weights, 3), np.split(self.biases, 3), strict=True))


@dataclass
class _TransformerBuilder:
    graph: _GraphBuilder
    head_count: int
    activation: str
    int8: bool

    def add_block(self, x: Value, attention: list[Affine], mlp: list[Affine]) -> Value:
        """`attention` is [norm, queries, keys, values, output], and `mlp` is [norm, up, down]."""
        graph, (norm, *projections, output) = self.graph, attention
        y = self.add_layer_norm(x, norm)
        qkv = [self.add_linear(y, projection) for projection in projections]
        y = graph("MultiHeadAttention", *qkv, num_heads=self.head_count)
        x = graph("Add", x, self.add_linear(y, output))
        norm, up, down = mlp
        y = graph(self.activation, self.add_linear(self.add_layer_norm(x, norm), up))
        if not self.int8:
            return graph("Add", x, self.add_linear(y, down))
        # A few tokens have outlier activations here, so each token is scaled by its maximum.
        scales = graph("Max", graph("ReduceMax", y, axes=[-1]), _MIN_TOKEN_SCALE)
        y = self.add_linear(graph("Div", y, scales), Affine(down.weights, 0 * down.biases))
        return graph("Add", x, graph("Add", graph("Mul", y, scales), down.biases))

    def add_layer_norm(self, x: Value, norm: Affine) -> Value:
        return self.graph("LayerNormalization", x, *norm, epsilon=_LAYER_NORM_EPSILON)

    def add_linear(self, x: Value, layer: Affine) -> Value:
        if not self.int8:
            return self.graph("Add", self.graph("MatMul", x, layer.weights.T), layer.biases)
        scales = np.abs(layer.weights).max(axis=1).clip(1e-20) / _MAX_QUANTISED_WEIGHT
        quantised = np.rint(layer.weights.T / scales).astype(np.int8)
        return self.graph("DynamicQuantizeMatMul", x, quantised, scales, "", layer.biases)

    def add_patch_embedding(self, projection: Affine, positions: Array) -> Value:
        """Embed the input's patches in row-major order, and add `positions`."""
        graph, (width, _, patch_side, _) = self.graph, projection.weights.shape
        x = graph("Conv", graph.input, *projection, strides=[patch_side, patch_side])
        x = graph("Transpose", graph("Reshape", x, np.array([1, width, -1])), perm=[0, 2, 1])
        return graph("Add", x, positions)

    def add_siglip_blocks(self, x: Value, weights: Weights, tower: str) -> Value:
        attention_names = [f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")]
        for block in _list_blocks(weights, f"{tower}.encoder.layers"):
            attention = _read_layers(weights, block, "layer_norm1", *attention_names)
            mlp = _read_layers(weights, block, "layer_norm2", "mlp.fc1", "mlp.fc2")
            x = self.add_block(x, attention, mlp)
        return x


def build_dinov2(weights: Weights, int8: bool) -> bytes:
    projection, final_norm = _read_layers(weights, "", "patch_embed.proj", "norm")
    width, _, patch_side, _ = projection.weights.shape
    graph = _GraphBuilder((1, 3, INPUT_SIDE, INPUT_SIDE))
    builder = _TransformerBuilder(graph, width // _DINOV2_HEAD_WIDTH, "Gelu", int8)
    positions = weights["pos_embed"][0]
    patch_positions = _resample_positions(positions[1:], INPUT_SIDE // patch_side)
    x = builder.add_patch_embedding(projection, patch_positions)
    x = graph("Concat", weights["cls_token"] + positions[0], x, axis=1)
    for block in _list_blocks(weights, "blocks"):
        norm1, qkv, output = _read_layers(weights, block, "norm1", "attn.qkv", "attn.proj")
        norm2, up, down = _read_layers(weights, block, "norm2", "mlp.fc1", "mlp.fc2")
        attention = [norm1, *qkv.split_qkv(), output.scale_outputs(weights[f"{block}ls1.gamma"])]
        mlp = [norm2, up, down.scale_outputs(weights[f"{block}ls2.gamma"])]
        x = builder.add_block(x, attention, mlp)
    return graph.serialise_graph(builder.add_layer_norm(x, final_norm))


def build_siglip_vision(weights: Weights, head_count: int, int8: bool) -> tuple[bytes, int]:
    """Return the graph up to the tokens, and the side of its input."""
    projection, final_norm = _read_layers(
        weights, "vision_model.", "embeddings.patch_embedding", "post_layernorm"
    )
    positions = weights["vision_model.embeddings.position_embedding.weight"]
    side = isqrt(len(positions)) * projection.weights.shape[-1]
    builder = _TransformerBuilder(_GraphBuilder((1, 3, side, side)), head_count, "FastGelu", int8)
    x = builder.add_patch_embedding(projection, positions)
    x = builder.add_siglip_blocks(x, weights, "vision_model")
    return builder.graph.serialise_graph(builder.add_layer_norm(x, final_norm)), side


def build_siglip_pooling(weights: Weights, head_count: int) -> SerialisedFields:
    """Return the fields of the schema's `AttentionPooling`, except for `cells`."""
    prefix = "vision_model.head."
    output, norm = _read_layers(weights, prefix, "attention.out_proj", "layernorm")
    up, down = _read_layers(weights, prefix, "mlp.fc1", "mlp.fc2")
    qkv = Affine(*(weights[f"{prefix}attention.in_proj_{name}"] for name in ("weight", "bias")))
    queries, keys, values = qkv.split_qkv()
    query = queries.weights @ weights[f"{prefix}probe"].ravel() + queries.biases
    # The key biases add a constant to every token's logit, which the softmax cancels.
    head_queries = (query[:, None] * keys.weights).reshape(head_count, -1, len(query)).sum(axis=1)
    return {
        "queries": to_float32(head_queries / sqrt(len(query) / head_count)),
        "epsilon": _LAYER_NORM_EPSILON,
        "values": values.to_fields(),
        "output": output.to_fields(),
        "up": up.fold_input_norm(norm).to_fields(),
        "down": down.to_fields(),
    }


def build_siglip_text(weights: Weights, head_count: int) -> bytes:
    """Return the graph from token IDs, padded to the context length, to the text embedding."""
    final_norm, head = _read_layers(weights, "text_model.", "final_layer_norm", "head")
    positions = weights["text_model.embeddings.position_embedding.weight"]
    graph = _GraphBuilder((1, len(positions)), np.int64)
    builder = _TransformerBuilder(graph, head_count, "FastGelu", int8=True)
    embeddings = weights["text_model.embeddings.token_embedding.weight"].astype(np.float16)
    x = graph("Add", graph("Cast", graph("Gather", embeddings, graph.input), to=1), positions)
    x = graph("Gather", builder.add_siglip_blocks(x, weights, "text_model"), np.array(-1), axis=1)
    x = builder.add_layer_norm(x, final_norm)
    return graph.serialise_graph(graph("Gemm", x, *head, transB=1))


def _list_blocks(weights: Weights, prefix: str) -> list[str]:
    """Return "prefix.0.", "prefix.1." and so on, for the blocks that `weights` has."""
    blocks = (f"{prefix}.{index}." for index in count())
    return list(takewhile(lambda block: any(key.startswith(block) for key in weights), blocks))


def _read_layers(weights: Weights, prefix: str, *names: str) -> list[Affine]:
    return [Affine.from_weights(weights, prefix + name) for name in names]


def _resample_positions(positions: Array, side: int) -> Array:
    """Resize position embeddings to a `side` × `side` grid. Pillow's filter matches timm's."""
    planes = positions.T.reshape(positions.shape[1], isqrt(len(positions)), -1)
    resized = [np.asarray(Image.fromarray(plane).resize((side, side))) for plane in planes]
    return np.stack(resized, axis=-1).reshape(side * side, -1)
