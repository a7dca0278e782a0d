"""Running a model's network in ONNX Runtime. The crate `veduta` calls `Network.run` on demand.

The only input is float32 (1, 3, height, width): the whole photo, resized, scaled to [0, 1] and
standardised. The `layout` module describes the first output.
"""

import os
import tempfile
import threading
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from veduta.backbones.layout import reshape_to_grid
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Array, Float32Array, UInt8Array, to_float32
from veduta.runtime.errors import BackboneError, import_extra

IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_DEVIATION = 0.229, 0.224, 0.225
# A larger network is slow enough to run only on the photos that a first stage defers.
CASCADE_GRAPH_BYTES = 20_000_000
# The serialised key of a tensor's external file. A graph can also contain these bytes by chance.
_EXTERNAL_DATA_MARKER = b"\n\x08location"
_session_lock = threading.Lock()


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A serialised ONNX graph and its input standardisation. The session opens on first use."""

    name: str
    graph: UInt8Array
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    is_transposed: bool = False

    @classmethod
    def from_fields(cls, name: str, fields: SerialisedFields) -> Network:
        is_transposed = fields.get("transposed", False)
        return cls(name, fields["graph"], fields["mean"], fields["deviation"], is_transposed)

    def to_fields(self) -> SerialisedFields:
        return {
            "graph": self.graph,
            "mean": self.mean,
            "deviation": self.deviation,
            "transposed": self.is_transposed,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Network.from_fields, (self.name, self.to_fields())

    def run(self, pixels: UInt8Array) -> Float32Array:
        """Return the feature map (rows, columns, channels) of `pixels`, of the input's size."""
        output = self.compute_output(pixels)
        grid = reshape_to_grid(output, self.is_transposed, len(pixels) / pixels.shape[1])
        if grid is None:
            raise BackboneError(
                f"the first output of {self.name} has shape {output.shape}: export the features "
                "before pooling, as (1, channels, rows, columns) or (1, tokens, channels)"
            )
        if not np.isfinite(feature_map := to_float32(grid)).all():
            raise BackboneError(f"{self.name} gives NaN or infinity: export it again in float32")
        return feature_map

    def compute_output(self, pixels: UInt8Array) -> Array:
        """Return the graph's first output for `pixels`, in its original layout."""
        gain = to_float32(1 / (255 * np.array(self.deviation)))[:, None, None]
        shift = to_float32(np.divide(self.mean, self.deviation))[:, None, None]
        tensor = (np.ascontiguousarray(pixels.transpose(2, 0, 1)) * gain - shift)[None]
        with _session_lock:
            session = self.session
        try:
            return np.asarray(session.run(None, {session.get_inputs()[0].name: tensor})[0])
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            raise BackboneError(
                f"{self.name} cannot run on a float32 input of shape {tensor.shape} "
                f"({summarise_error(error)}): export it with that input"
            ) from error

    @cached_property
    def session(self) -> Any:
        return open_session(self.name, self.graph.tobytes())


@dataclass(frozen=True, eq=False)
class Backbone:
    """A network, its `input_size` (width, height), and its attention `pooling` head, if any."""

    network: Network
    input_size: tuple[int, int]
    pooling: SerialisedFields | None = None

    @property
    def requires_cascade(self) -> bool:
        return len(self.network.graph) > CASCADE_GRAPH_BYTES

    @property
    def record(self) -> dict[str, Any]:
        """The weights' provenance and the preprocessing, for a model's training record."""
        import hashlib

        return {
            "origin": self.network.name,
            "onnx_sha256": hashlib.sha256(self.network.graph.data).hexdigest(),
            "input": "whole photo, bicubic, {}x{}, RGB in [0, 1]".format(*self.input_size),
            "mean": self.network.mean,
            "deviation": self.network.deviation,
        }


def open_session(name: str, graph: bytes) -> Any:
    """Open a single-threaded session, since parallelism is across photos."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    # External weight files would otherwise be read from the working directory.
    with tempfile.TemporaryDirectory() as empty_directory:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", empty_directory
        )
        try:
            return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            if _EXTERNAL_DATA_MARKER in graph:
                raise BackboneError(
                    f"the model lacks the weights of {name}, which were in a separate file: "
                    "train it again, and it will include them"
                ) from error
            raise BackboneError(
                f"{name} cannot be opened ({summarise_error(error)}): "
                "upgrade onnxruntime, or export the network again"
            ) from error


def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime with its default telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when ONNX Runtime starts
    onnxruntime = import_extra("onnxruntime", "backbone", "a backbone")
    onnxruntime.disable_telemetry_events()  # in case the caller imported it first
    return onnxruntime


def summarise_error(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200]
