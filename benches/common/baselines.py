"""The end-to-end baselines: frozen networks under ONNX Runtime, with logistic regression."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import veduta
from PIL import Image
from veduta.backbones.cache import load_vision_tower
from veduta.backbones.registry import PRETRAINED_SPECS
from veduta.encoders.pooling import serialise_attention_pooling
from veduta.features.extractor import FeatureExtractor
from veduta.features.preprocessing import OCTAVE_PREPROCESSING, PhotoLoader

from benches import OUTPUT_DIRECTORY
from benches.common.datasets import load_split
from benches.common.models import encode_photos
from benches.speed import peer_commands

MOBILENET_V3 = "MobileNetV3-small"
MOBILENET_V4 = "MobileNetV4-conv-small"
DINOV2 = "DINOv2-small"
SIGLIP = "SigLIP-base"
INT8_SUFFIX = ", int8"
# These end at the layer after their pooling, as timm's own features do.
TIMM_MODELS = {
    MOBILENET_V3: "mobilenetv3_small_100.lamb_in1k",
    MOBILENET_V4: "mobilenetv4_conv_small.e2400_r224_in1k",
}
# These run the graphs that veduta builds for the named backbones, with fused attention.
TRANSFORMERS = {DINOV2: "dinov2", SIGLIP: "siglip"}


def embed_photos(
    network_name: str,
    photos: Sequence[Path | Image.Image],
    thread_count: int,
    mirror: bool = False,
    grey: bool = False,
) -> np.ndarray:
    """Decode `photos` and return the network's features: (photos, features)."""
    if network_name.removesuffix(INT8_SUFFIX) in TRANSFORMERS:
        inputs = (veduta.read_image(photo)[:, ::-1] for photo in photos) if mirror else photos
        return encode_photos(_load_transformer(network_name, grey), inputs, thread_count)
    return peer_commands.extract_features(_open_session(network_name), photos, thread_count, mirror)


@cache
def fit_classifier(network_name: str, dataset_name: str, thread_count: int = 2):
    """Fit logistic regression to a training split, with mirror images for all but SigLIP."""
    photos, labels = load_split(dataset_name, "train")
    mirror_flags = (False,) if network_name.startswith(SIGLIP) else (False, True)
    views = [
        embed_photos(network_name, photos, thread_count, mirror, grey=dataset_name == "scene15")
        for mirror in mirror_flags
    ]
    return peer_commands.fit_logistic_regression(views, labels)


def ensure_graph(network_name: str) -> Path:
    """Return the ONNX file of a MobileNet without its classifier, creating it on first use."""
    path = OUTPUT_DIRECTORY / f"{network_name}.onnx"
    if not path.exists():
        OUTPUT_DIRECTORY.mkdir(exist_ok=True)
        write_graph = _quantise_graph if network_name.endswith(INT8_SUFFIX) else _export_graph
        write_graph(network_name.removesuffix(INT8_SUFFIX), path)
    return path


def _export_graph(network_name: str, path: Path) -> None:
    import timm
    import torch

    network = timm.create_model(TIMM_MODELS[network_name], pretrained=True, num_classes=0).eval()
    example = (torch.zeros(1, 3, peer_commands.INPUT_SIDE, peer_commands.INPUT_SIDE),)
    torch.onnx.export(network, example, path, external_data=False, verbose=False)


def _quantise_graph(network_name: str, path: Path) -> None:
    """Use static quantisation, which ONNX Runtime recommends for convolutions."""
    import onnx
    from onnxruntime import quantization

    float_model = onnx.load(ensure_graph(network_name))
    del float_model.graph.value_info[:]
    input_name = float_model.graph.input[0].name
    photos = load_split("miniplaces", "train").photos[::30]
    inputs = ({input_name: peer_commands.preprocess_photo(photo)} for photo in photos)

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(inputs, None)

    quantization.quantize_static(
        float_model,
        path,
        CalibrationReader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


@cache
def _open_session(network_name: str):
    return peer_commands.open_session(ensure_graph(network_name))


@cache
def _load_transformer(network_name: str, grey: bool) -> FeatureExtractor:
    """SigLIP yields its attention-pooled embedding. DINOv2 yields its mean patch token, which is
    more accurate on scenes than its class token.
    """
    spec = PRETRAINED_SPECS[TRANSFORMERS[network_name.removesuffix(INT8_SUFFIX)]]
    backbone = load_vision_tower(spec, int8=network_name.endswith(INT8_SUFFIX))
    preprocessing = replace(OCTAVE_PREPROCESSING, grey=grey, network_input=backbone.input_size)
    if backbone.pooling:
        encoder = serialise_attention_pooling(backbone)
    else:
        cells = veduta.NetworkCells(backbone.network.name, backbone.input_size)
        encoder = {"$type": "mean cells", "cells": cells.to_fields(), "channels": 384}
    loader = PhotoLoader.from_backbone(preprocessing, backbone)
    return FeatureExtractor.from_encoders(loader, [encoder])
