"""Exporting a timm model to ONNX. No other module needs PyTorch."""

import hashlib
import logging
import os
import warnings
from typing import Any

from veduta.backbones.registry import PRETRAINED_SPECS
from veduta.backbones.session import import_onnxruntime, summarise_error
from veduta.runtime.errors import BackboneError, import_extra


def export_timm_model(model_name: str) -> bytes:
    """Return the ONNX graph of `model_name`, "name" or "name@revision", at its training size."""
    import_onnxruntime()  # before the exporter imports it with telemetry enabled
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    name, _, revision = model_name.partition("@")
    torch, timm, _ = (
        import_extra(module, "export", f"exporting {name} once")
        for module in ("torch", "timm", "onnxscript")
    )
    network = _download_model(timm, name, revision)
    inputs = (torch.zeros(1, *network.pretrained_cfg["input_size"]),)

    # The exporter derives names in the graph from `network` and `photo`.
    class Features(torch.nn.Module):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, photo: Any) -> Any:
            feature_map = self.network.forward_features(photo)
            is_channels_last = str(getattr(self.network, "output_fmt", "")).endswith("NHWC")
            return feature_map.permute(0, 3, 1, 2) if is_channels_last else feature_map

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(Features().eval(), inputs, dynamo=True, verbose=False)
    except Exception as error:
        raise BackboneError(
            f"{model_name} cannot be exported to ONNX: choose another backbone"
        ) from error
    model, checksum = program.model_proto, hashlib.sha256()
    for tensor in network.state_dict().values():
        checksum.update(tensor.numpy().tobytes())
    for key in "mean", "std":
        model.metadata_props.add(key=key, value=",".join(map(str, network.pretrained_cfg[key])))
    origin = f"timm/{model_name} (weights sha256 {checksum.hexdigest()})"
    model.metadata_props.add(key="origin", value=origin)
    # The exporter's metadata has stack traces with local paths, and models are distributed.
    for item in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        item.ClearField("metadata_props")
    return model.SerializeToString()


def _download_model(timm: Any, name: str, revision: str) -> Any:
    if not timm.is_model(name):
        raise BackboneError(
            f"timm has no model {name!r}: use {', '.join(PRETRAINED_SPECS)}, "
            "a name from timm.list_pretrained() or a .onnx file"
        )
    options: dict[str, Any] = {"num_classes": 0}
    if revision:
        options["pretrained_cfg_overlay"] = {"hf_hub_id": f"timm/{name}@{revision}"}
    try:
        return timm.create_model(name, pretrained=True, **options).eval()
    except Exception as error:
        raise BackboneError(
            f"cannot download {name} ({summarise_error(error)}): check the connection to "
            "huggingface.co, or give an ONNX file that was exported elsewhere"
        ) from error
