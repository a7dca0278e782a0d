"""ONNX backbones, on a small network of random filters that is built without PyTorch."""

import hashlib
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import veduta
from onnx import helper, numpy_helper
from support.commands import run_veduta
from support.patterns import generate_patterns
from veduta import _native
from veduta.backbones.cache import load_backbone
from veduta.runtime.errors import BackboneError, MissingExtraError

HELD_OUT_PHOTOS, HELD_OUT_LABELS = generate_patterns(3, seed=1)
FLOAT = onnx.TensorProto.FLOAT


def write_network(
    path,
    layout="map",
    shape=("batch", 3, 96, 96),
    input_count=1,
    dtype=FLOAT,
    channels=40,
    prefix=0,
):
    filters = np.random.default_rng(0).normal(size=(channels, shape[1], 8, 8)).astype(np.float32)
    constants = {
        "filters": filters - filters.mean(axis=(2, 3), keepdims=True),
        "flat": np.array([1, channels, -1]),
        "prefix": np.ones((1, channels, prefix), np.float32),
    }
    nodes = [
        helper.make_node("Cast", ["in0"], ["photo"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Conv", ["photo", "filters"], ["sums"], strides=[2, 2], pads=[3] * 4),
        helper.make_node("Relu", ["sums"], ["responses"]),
        helper.make_node(
            "AveragePool", ["responses"], ["map"], kernel_shape=[8, 8], strides=[8, 8]
        ),
        helper.make_node("Reshape", ["map", "flat"], ["positions"]),
        helper.make_node("Concat", ["prefix", "positions"], ["columns"], axis=2),
        helper.make_node("Transpose", ["map"], ["channels_last"], perm=[0, 2, 3, 1]),
        helper.make_node("Transpose", ["columns"], ["tokens"], perm=[0, 2, 1]),
        helper.make_node("ReduceMean", ["tokens"], ["pooled"], axes=[1]),
        helper.make_node("Flatten", ["map"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes, "small",
        [helper.make_tensor_value_info(f"in{index}", dtype, shape) for index in range(input_count)],
        [helper.make_tensor_value_info(layout, onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )  # fmt: skip
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )
    return path


@pytest.mark.parametrize("preset", ["default", "fast", "patches", "concepts"])
def test_each_preset_runs_on_the_cells_of_a_network(preset, tmp_path):
    path = write_network(tmp_path / "small.onnx")
    model = veduta.SceneClassifier(preset, backbone=path).fit(*generate_patterns(6))
    assert list(model.predict(HELD_OUT_PHOTOS)) == HELD_OUT_LABELS
    explanation = model.explain(HELD_OUT_PHOTOS[0])
    assert explanation.evidence_map.sum() + explanation.bias == pytest.approx(
        explanation.score, abs=1e-3
    )
    assert bool(explanation.patches) == (preset in ("default", "patches"))
    assert (
        model.model_.training["backbone"]["onnx_sha256"]
        == hashlib.sha256(path.read_bytes()).hexdigest()
    )


@pytest.mark.slow
def test_model_file_embeds_its_network_once(stripes, tmp_path):
    path, model = write_network(tmp_path / "small.onnx"), tmp_path / "model"
    run_veduta("train", stripes, "-o", model, "--backbone", path)
    assert model.read_bytes().count(path.read_bytes()) == 1
    path.unlink()
    assert ",level," in run_veduta("predict", stripes / "level" / "00.jpg", "--model", model).stdout
    index = veduta.SceneIndex.build(sorted(stripes.glob("*/*.jpg")), veduta.load(model))
    assert {match.path.parent.name for match in index.search(stripes / "level" / "00.jpg", 5)} == {
        "level"
    }
    program = "import sys; sys.modules['onnxruntime'] = None; from veduta.cli import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", program, "predict", stripes, "-m", model],
        capture_output=True,
        text=True,
    )
    assert (
        process.returncode == 1
        and '"onnxruntime>=' in process.stderr
        and "Traceback" not in process.stderr
    )


@pytest.mark.parametrize("channels", [4, 6, 12, 36, 40, 72])
@pytest.mark.parametrize("size", [(96, 96), (96, 192), (192, 96), (64, 144), (100, 150)])
@pytest.mark.slow
def test_every_output_layout_gives_the_same_feature_map(size, channels, tmp_path):
    pixels = np.random.default_rng(1).integers(0, 256, (*size, 3), np.uint8)

    def compute_feature_map(layout, prefix=0):
        path = write_network(
            tmp_path / "n.onnx", layout, (1, 3, *size), channels=channels, prefix=prefix
        )
        return load_backbone(path).network.run(pixels)

    expected = compute_feature_map("map")
    assert expected.shape == (size[0] // 16, size[1] // 16, channels)
    np.testing.assert_allclose(compute_feature_map("channels_last"), expected, atol=1e-5)
    for layout in "tokens", "columns":
        for prefix in 0, 1, 5:
            np.testing.assert_allclose(compute_feature_map(layout, prefix), expected, atol=1e-5)


def test_saved_model_preserves_the_output_layout(tmp_path):
    scores = []
    for layout in "map", "channels_last":
        path = write_network(tmp_path / "n.onnx", layout)
        veduta.SceneClassifier("fast", backbone=path).fit(*generate_patterns(3)).save(
            tmp_path / "model"
        )
        scores.append(veduta.load(tmp_path / "model").decision_function(HELD_OUT_PHOTOS))
    np.testing.assert_allclose(*scores, atol=1e-4)


def write_network_with_external_weights(path, container, location="weights.data"):
    """Write the test network with its filters in an external file, referenced from `container`."""
    model = onnx.load(write_network(path))
    tensor = model.graph.initializer.pop(0)
    path.with_name("weights.data").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    if container == "initializer":
        model.graph.initializer.append(tensor)
    elif container == "constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["filters"], value=tensor))
    else:
        tensor.name = "inner"
        output = helper.make_tensor_value_info("out", FLOAT, None)
        nodes = [helper.make_node("Identity", ["inner"], ["out"])]
        branch = helper.make_graph(nodes, "branch", [], [output], [tensor])
        choice = helper.make_node(
            "If", ["yes"], ["filters"], then_branch=branch, else_branch=branch
        )
        model.graph.node.insert(0, choice)
        model.graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
    path.write_bytes(model.SerializeToString())
    return path


TENSOR_CONTAINERS = "initializer", "constant", "subgraph"


@pytest.mark.parametrize("container", TENSOR_CONTAINERS)
def test_external_weights_are_embedded_in_the_model(container, tmp_path):
    path = write_network_with_external_weights(tmp_path / "split.onnx", container)
    veduta.SceneClassifier("fast", backbone=path).fit(*generate_patterns(3)).save(
        tmp_path / "model"
    )
    (tmp_path / "weights.data").unlink()
    self_contained = veduta.SceneClassifier(
        "fast", backbone=write_network(tmp_path / "self_contained.onnx")
    )
    np.testing.assert_allclose(
        veduta.load(tmp_path / "model").decision_function(HELD_OUT_PHOTOS),
        self_contained.fit(*generate_patterns(3)).decision_function(HELD_OUT_PHOTOS),
        atol=1e-4,
    )
    with pytest.raises(BackboneError, match="keep them beside it"):
        load_backbone(path)


@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("container", TENSOR_CONTAINERS)
def test_loaded_model_never_reads_external_weights(container, is_absolute, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = veduta.SceneClassifier("fast", backbone=write_network(tmp_path / "n.onnx")).fit(
        *generate_patterns(2)
    )
    location = str(tmp_path / "weights.data") if is_absolute else "weights.data"
    graph = write_network_with_external_weights(
        tmp_path / "n.onnx", container, location
    ).read_bytes()
    fields = model.model_.document.get()
    fields["stages"][0]["features"]["networks"]["n.onnx"]["graph"] = np.frombuffer(graph, np.uint8)
    with pytest.raises(BackboneError, match=r"lacks the weights of n\.onnx.*train it again"):
        veduta.SceneModel(_native.Document(fields)).predict(HELD_OUT_PHOTOS)


# It exits at the first import of ONNX Runtime or PyTorch, and prints the telemetry setting.
IMPORT_PROBE = """
import os, sys, veduta
class ImportProbe:
    def find_spec(self, name, *_):
        if name in ("onnxruntime", "torch"):
            print(name, os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, ImportProbe())
from veduta.backbones.cache import load_backbone
"""


@pytest.mark.parametrize(
    ("program", "expects_import"),
    [
        (
            "veduta.load('model').save('again'); veduta.SceneIndex.load('index').save('again')",
            False,
        ),
        ("veduta.load('model').predict([__import__('numpy').zeros((64, 64))])", True),
        ("load_backbone('n.onnx')", True),
        ("load_backbone('resnet18')", True),
    ],
)
@pytest.mark.slow
def test_onnx_runtime_starts_only_when_needed_and_without_telemetry(
    program, expects_import, tmp_path
):
    model = veduta.SceneClassifier("fast", backbone=write_network(tmp_path / "n.onnx")).fit(
        *generate_patterns(2)
    )
    model.save(tmp_path / "model")
    veduta.SceneIndex.build(HELD_OUT_PHOTOS, model).save(tmp_path / "index")
    output = subprocess.check_output(
        [sys.executable, "-c", IMPORT_PROBE + program],
        cwd=tmp_path,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "0", "VEDUTA_CACHE": str(tmp_path)},
        text=True,
    )
    assert output == ("onnxruntime 1\n" if expects_import else "")


def test_custom_preset_keeps_its_parts_and_gains_mean_pooling(tmp_path):
    fast = veduta.PRESETS["fast"]
    custom = replace(fast, parts=fast.parts[1:2], n_augmented=0)
    model = veduta.SceneClassifier(custom, backbone=write_network(tmp_path / "n.onnx")).fit(
        *generate_patterns(3)
    )
    encoder_types = [encoder.settings["$type"] for encoder in model.model_.extractor.encoders]
    assert encoder_types == ["fisher vectors", "mean cells"]
    with pytest.raises(ValueError, match="classifier is 'rigde'; use one of ridge"):
        replace(fast, classifier="rigde")


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"layout": "logits"}, "features before pooling"),
        ({"layout": "pooled", "channels": 64}, "features before pooling"),
        ({"input_count": 2}, "one input"),
        ({"shape": (1, 1, 96, 96)}, "one input of shape"),
        ({"shape": (4, 3, 96, 96)}, "export it with that input"),
        ({"dtype": onnx.TensorProto.UINT8}, "float32"),
    ],
)
def test_invalid_network_raises_with_a_hint(settings, hint, tmp_path):
    with pytest.raises(BackboneError, match=hint):
        load_backbone(write_network(tmp_path / "wrong.onnx", **settings))


def test_invalid_backbone_arguments_raise_with_a_hint(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "VEDUTA_CACHE", str(tmp_path))
    (tmp_path / "text.onnx").write_text("no network")
    with pytest.raises(BackboneError, match="cannot be opened"):
        load_backbone(tmp_path / "text.onnx")
    with pytest.raises(ValueError, match="takes no backbone"):
        veduta.SceneClassifier("yang2016", backbone="mobilenet").fit(
            HELD_OUT_PHOTOS, HELD_OUT_LABELS
        )
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MissingExtraError, match=r"\[export\]"):
        load_backbone("resnet18")

    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    timm = SimpleNamespace(
        is_model=lambda name: name != "unheard_of", create_model=raise_connection_error
    )
    for name in ("torch", "timm", "onnxscript"):
        monkeypatch.setitem(sys.modules, name, timm)
    with pytest.raises(BackboneError, match=r"no route.*check the connection"):
        load_backbone("resnet18")
    with pytest.raises(BackboneError, match="timm has no model"):
        load_backbone("unheard_of")
