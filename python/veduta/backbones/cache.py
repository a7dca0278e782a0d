"""Loading a backbone by name. Graphs are built or exported once, and then read from a cache.

A model's identity depends on the bytes of its graph.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from veduta import _native
from veduta.backbones import architectures
from veduta.backbones.architectures import Weights
from veduta.backbones.onnx_import import load_onnx_backbone
from veduta.backbones.registry import (
    DISK_FULL_ERRNOS,
    PRETRAINED_SPECS,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    BackboneName,
    PretrainedSpec,
    WeightSource,
    compute_sha256,
    download_weights,
    resolve_weight_source,
)
from veduta.backbones.session import (
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    Backbone,
    Network,
    summarise_error,
)
from veduta.backbones.timm_export import export_timm_model
from veduta.files.atomic import open_atomic
from veduta.files.serialisation import SerialisedFields, open_document, write_document
from veduta.runtime.errors import BackboneError, import_extra

# Part of each cached file's name. Increment it when a graph changes.
_CACHE_VERSION = 1
_DOCUMENT_TYPE = "network"
_DEFAULT_HEAD_COUNT = 12


def get_cache_directory() -> Path:
    return Path(os.environ.get("VEDUTA_CACHE") or Path.home() / ".cache" / "veduta")


def load_backbone(name: BackboneName) -> Backbone:
    """Load a registered network, a directory of its weights, an ONNX file or a timm model."""
    if source := resolve_weight_source(name):
        return load_vision_tower(source)
    if not isinstance(name, str) or Path(name).suffix.lower() == ".onnx":
        return load_onnx_backbone(Path(name))
    if not re.fullmatch(r"[\w.-]+(@\w+)?", timm_name := name.removeprefix("timm/")):
        raise BackboneError(
            f"backbone is {name!r}; use {', '.join(PRETRAINED_SPECS)}, a directory of their "
            "weights, a timm model's name or a .onnx file"
        )
    path = get_cache_directory() / "timm" / f"{timm_name}.onnx"
    if not path.exists():
        graph = export_timm_model(timm_name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(path) as file:
            file.write(graph)
    return load_onnx_backbone(path)


def load_vision_tower(source: WeightSource, int8: bool = True) -> Backbone:
    build = partial(_build_vision_tower, int8=int8)
    fields = _load_or_build(source, "vision" if int8 else "vision-f32", build)
    network = Network.from_fields(fields["origin"], fields["network"])
    return Backbone(network, (fields["side"], fields["side"]), fields["pooling"])


def load_text_tower(source: WeightSource) -> SerialisedFields:
    return _load_or_build(source, "text", _build_text_tower)


def _build_vision_tower(weights: Weights, directory: Path, int8: bool) -> SerialisedFields:
    side, pooling = architectures.INPUT_SIDE, None
    mean, deviation = IMAGENET_MEAN, IMAGENET_DEVIATION
    if "vision_model.head.probe" in weights:
        head_count = _read_head_count(directory, "vision")
        graph, side = architectures.build_siglip_vision(weights, head_count, int8)
        pooling = architectures.build_siglip_pooling(weights, head_count)
        mean = deviation = 0.5, 0.5, 0.5
    elif "blocks.0.ls1.gamma" in weights and "reg_token" not in weights:
        graph = architectures.build_dinov2(weights, int8)
    elif "blocks.2.0.pw_exp.conv.weight" in weights:
        graph = architectures.build_mobilenet_v4(weights)
    else:
        graph = architectures.build_mobilenet_v3(weights)
    network = {"graph": np.frombuffer(graph, np.uint8), "mean": mean, "deviation": deviation}
    return {"network": network, "side": side, "pooling": pooling}


def _build_text_tower(weights: Weights, directory: Path) -> SerialisedFields:
    if "logit_bias" not in weights:
        raise BackboneError("only siglip has a text encoder: use that as the backbone")
    graph = architectures.build_siglip_text(weights, _read_head_count(directory, "text"))
    return {
        "graph": np.frombuffer(graph, np.uint8),
        "tokenizer": np.frombuffer((directory / TOKENIZER_FILE).read_bytes(), np.uint8),
        "length": len(weights["text_model.embeddings.position_embedding.weight"]),
        "scale": float(np.exp(weights["logit_scale"].item())),
        "bias": float(weights["logit_bias"].item()),
    }


def _read_head_count(directory: Path, tower: str) -> int:
    config = json.loads(path.read_bytes()) if (path := directory / "config.json").exists() else {}
    return config.get(f"{tower}_config", {}).get("num_attention_heads", _DEFAULT_HEAD_COUNT)


def _load_or_build(
    source: WeightSource, tower: str, build: Callable[[Weights, Path], SerialisedFields]
) -> SerialisedFields:
    path = get_cache_directory() / f"{_compute_cache_key(source)}-{tower}-{_CACHE_VERSION}.veduta"
    with suppress(OSError, ValueError), open_document(path, [_DOCUMENT_TYPE]) as document:
        return document.get()
    directory = source if isinstance(source, Path) else download_weights(source)
    safetensors = import_extra("safetensors", "backbone", "a pretrained network")
    try:
        with safetensors.safe_open(directory / WEIGHTS_FILE, "np") as file:
            unused_tower = "vision_model" if tower == "text" else "text_model"
            names = [name for name in list(file.keys()) if not name.startswith(unused_tower)]
            weights = {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}
        fields = build(weights, directory)
    except (KeyError, TypeError, safetensors.SafetensorError) as error:
        raise BackboneError(
            f"{directory / WEIGHTS_FILE} is damaged, or is none of {', '.join(PRETRAINED_SPECS)} "
            f"({summarise_error(error)}): download it again, or give an ONNX file"
        ) from error
    fields |= {"$type": _DOCUMENT_TYPE, "origin": _identify_origin(source)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_document(_native.Document(fields), path)
    except OSError as error:
        hint = "free some space, or " if error.errno in DISK_FULL_ERRNOS else ""
        raise BackboneError(
            f"cannot cache the network in {path.parent} ({error.strerror}): "
            f"{hint}set VEDUTA_CACHE to another directory"
        ) from error
    return fields


def _compute_cache_key(source: WeightSource) -> str:
    if isinstance(source, PretrainedSpec):
        return source.origin.partition("/")[2]
    if not (source / WEIGHTS_FILE).is_file():
        raise BackboneError(
            f"{source} has no {WEIGHTS_FILE}: give the directory that holds a network's files"
        )
    stats = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in source.glob("*.*")
    ]
    return hashlib.sha256(ascii((source.resolve(), sorted(stats))).encode()).hexdigest()[:16]


def _identify_origin(source: WeightSource) -> str:
    """Name the weights without a local path, because models are distributed."""
    if isinstance(source, PretrainedSpec):
        return source.origin
    digest = compute_sha256(source / WEIGHTS_FILE)
    origins = {spec.sha256[WEIGHTS_FILE]: spec.origin for spec in PRETRAINED_SPECS.values()}
    return origins.get(digest, f"weights with sha256 {digest}")
