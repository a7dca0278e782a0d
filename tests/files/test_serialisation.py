"""Model files: their contents, and the rejection of invalid or corrupt ones."""

import copy
import hashlib
import json
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import veduta
from hypothesis import given, settings
from hypothesis import strategies as st
from support.patterns import generate_patterns
from veduta import _native
from veduta.files import serialisation
from veduta.sketch_tokens.model import ContourModel

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "formats" / "1"
MODEL_PATH = FIXTURE_DIRECTORY / "every-encoder.veduta"
CURRENT_FORMAT = _native.FORMAT_VERSION
PHOTOS, LABELS = generate_patterns(2, seed=9)
FIXTURE_NAMES = ["every-encoder", "concept-model", "contour-model"]
INVALID_VALUES = [None, -1, 0, 1, 7, 2**40, 2**70, 0.5, 1e300, float("nan"), "hog", [], [9], {}]
ARRAY_CORRUPTIONS = [
    lambda a: a[:-1],
    lambda a: a[..., 1:],
    lambda a: a[:0],
    np.ravel,
    np.zeros_like,
    lambda a: a * -1.0,
    np.float64,
    np.int32,
    lambda a: a + 99,
    lambda a: a * np.float32("nan"),
]


@pytest.fixture(scope="module")
def file_path(tmp_path_factory):
    return tmp_path_factory.mktemp("storage") / "file"


def load_any_model(path):
    return serialisation.load_model(path, veduta.SceneModel, veduta.ConceptModel, ContourModel)


def read_fixture(name="every-encoder", version=CURRENT_FORMAT):
    """Return the JSON tree and tensors of a fixture in format `version`, read by safetensors."""
    path = FIXTURE_DIRECTORY / f"{name}.veduta"
    file = path.read_bytes() if version == 1 else load_any_model(path).document.to_bytes()
    metadata = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])["__metadata__"]
    header = json.loads(metadata["veduta"])
    assert header["format"] == version
    return header["content"], safetensors.numpy.load(file)


def write_fixture(path, tree, tensors, version=CURRENT_FORMAT):
    """Write `tree` and `tensors` with a valid checksum, and without validating them."""
    checksum = hashlib.sha256(json.dumps(tree, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype.str} {tensor.shape}".encode() + tensor.tobytes())
    header = {"format": version, "sha256": checksum.hexdigest(), "content": tree}
    safetensors.numpy.save_file(tensors, path, {"veduta": json.dumps(header, sort_keys=True)})


def iterate_nodes(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from iterate_nodes(value)


def assert_usable_or_rejected(path, version):
    try:
        model = load_any_model(path)
    except veduta.ModelFileError as error:
        assert version > 1 or "upgrade" not in str(error)
        return
    if isinstance(model, veduta.SceneModel):
        results = [model.decision_function(PHOTOS[:1]), model.explain(PHOTOS[0]).evidence_map]
    elif isinstance(model, veduta.ConceptModel):
        results = [*model.shares(PHOTOS[:1]).values(), model.back_project(PHOTOS[0])]
    else:
        results = [veduta.contours(PHOTOS[0][:40, :40], model=model)]
    assert all(np.isfinite(result).all() for result in results)


def check_large_integers(path):
    """Load the fixture with each of its integers in turn replaced by large values."""
    tree, tensors = read_fixture()
    for node, key in list(iterate_nodes(tree)):
        if type(original := node[key]) is int:
            for node[key] in (4000, 2**20, 2**31 - 1):
                write_fixture(path, tree, tensors)
                assert_usable_or_rejected(path, CURRENT_FORMAT)
            node[key] = original


def test_load_names_the_cause_for_other_file_types(file_path):
    with pytest.raises(FileNotFoundError):
        veduta.load(file_path.with_name("missing"))
    for content in (
        b"",
        b"path,label\n",
        MODEL_PATH.read_bytes()[:-9],
        safetensors.numpy.save({"x": np.ones(3)}),
    ):
        file_path.write_bytes(content)
        with pytest.raises(veduta.ModelFileError, match="not a veduta scene model"):
            veduta.load(file_path)
    with pytest.raises(veduta.ModelFileError, match="holds a contour model; give a scene model"):
        veduta.load(FIXTURE_DIRECTORY / "contour-model.veduta")


@pytest.mark.parametrize("version", [1, CURRENT_FORMAT])
@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_rewriting_a_file_unchanged_gives_the_same_model(file_path, name, version):
    write_fixture(file_path, *read_fixture(name, version), version)
    expected = load_any_model(FIXTURE_DIRECTORY / f"{name}.veduta").document.to_bytes()
    assert load_any_model(file_path).document.to_bytes() == expected


@pytest.mark.parametrize(
    "unknown_part", ["format", "kind", "encoder", "field", "field of an encoder"]
)
def test_file_from_a_later_release_asks_for_an_upgrade(file_path, unknown_part):
    tree, tensors = read_fixture()
    encoder = tree["stages"][0]["features"]["encoders"][0]
    node, key = {
        "format": ({}, ""),
        "kind": (tree, "$type"),
        "encoder": (encoder, "$type"),
        "field": (tree, "hologram"),
        "field of an encoder": (encoder, "hologram"),
    }[unknown_part]
    node[key] = "hologram"
    write_fixture(file_path, tree, tensors, CURRENT_FORMAT + (unknown_part == "format"))
    with pytest.raises(veduta.ModelFileError, match=r"newer veduta.*upgrade veduta") as error_info:
        veduta.load(file_path)
    assert "damaged" not in str(error_info.value)
    assert ("hologram" in str(error_info.value)) == (unknown_part != "format")


def test_unknown_name_in_an_earlier_format_is_reported_as_damage(file_path):
    tree, tensors = read_fixture(version=1)
    tree["encoding"]["encoders"][0]["$type"] = "hologram"
    write_fixture(file_path, tree, tensors, 1)
    with pytest.raises(veduta.ModelFileError, match=r"damaged.*hologram"):
        veduta.load(file_path)


def test_safetensors_reads_our_files(file_path):
    model = veduta.load(MODEL_PATH)
    model.save(file_path)
    with safetensors.safe_open(file_path, "numpy") as file:
        (stage,) = json.loads(file.metadata()["veduta"])["content"]["stages"]
        weights, biases = (
            file.get_tensor(stage["head"][key]["$tensor"]) for key in ("weights", "biases")
        )
    scores = model.transform(PHOTOS) @ weights.T + biases
    np.testing.assert_allclose(scores, model.decision_function(PHOTOS), atol=1e-4)


def test_fortran_order_arrays_round_trip(file_path):
    model = veduta.load(MODEL_PATH)
    content = model.document.get()
    head = content["stages"][0]["head"]
    head["weights"] = np.asfortranarray(head["weights"])
    assert not head["weights"].flags.c_contiguous
    veduta.SceneModel(_native.Document(content)).save(file_path)
    scores = veduta.load(file_path).decision_function(PHOTOS)
    np.testing.assert_array_equal(scores, model.decision_function(PHOTOS))


def test_saved_arrays_have_no_simd_padding():
    encoder = veduta.FisherEncoder(5, n_dimensions=40, bands=1).fit(PHOTOS)
    (saved,) = encoder.extractor_.serialise_encoders()
    assert saved["mixture"]["means"].shape == encoder.deviations_.shape == (5, 40)
    assert saved["projection"]["weights"].shape[1] == saved["projection"]["offsets"].shape[1] == 40
    assert encoder.transform(PHOTOS[:1]).shape == (1, 2 * 5 * 40)


@pytest.mark.parametrize("name", [*FIXTURE_NAMES, "odd-names"])
def test_pickling_keeps_all_that_a_model_holds(name):
    model = load_any_model(FIXTURE_DIRECTORY / f"{name}.veduta")
    for restored in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert type(restored) is type(model)
        np.testing.assert_equal(restored.document.get(), model.document.get())
        if isinstance(model, veduta.SceneModel):
            np.testing.assert_array_equal(
                restored.predict_proba(PHOTOS), model.predict_proba(PHOTOS)
            )


@pytest.mark.parametrize("version", [1, CURRENT_FORMAT])
@given(st.data())
def test_flipped_bit_is_detected_or_harmless(file_path, version, data):
    original = veduta.load(MODEL_PATH).document.to_bytes()
    content = bytearray(MODEL_PATH.read_bytes() if version == 1 else original)
    offset = data.draw(st.integers(0, 12_000) | st.integers(0, len(content) - 1))
    content[offset] ^= 1 << data.draw(st.integers(0, 7))
    file_path.write_bytes(content)
    with suppress(veduta.ModelFileError):
        assert veduta.load(file_path).document.to_bytes() == original


@pytest.mark.parametrize("version", [1, CURRENT_FORMAT])
@pytest.mark.parametrize("name", FIXTURE_NAMES)
@settings(max_examples=300)
@given(st.data())
@pytest.mark.slow
def test_invalid_setting_is_rejected_or_harmless(file_path, name, version, data):
    tree, tensors = read_fixture(name, version)
    nodes = list(iterate_nodes(tree))
    node, key = nodes[data.draw(st.integers(0, len(nodes) - 1))]
    node[key] = data.draw(st.sampled_from(INVALID_VALUES))
    write_fixture(file_path, tree, tensors, version)
    assert_usable_or_rejected(file_path, version)


@pytest.mark.parametrize("version", [1, CURRENT_FORMAT])
@pytest.mark.parametrize("name", FIXTURE_NAMES)
@settings(max_examples=300)
@given(st.data())
@pytest.mark.slow
def test_invalid_array_is_rejected_or_harmless(file_path, name, version, data):
    tree, tensors = read_fixture(name, version)
    key = data.draw(st.sampled_from(sorted(tensors)))
    tensors[key] = np.ascontiguousarray(data.draw(st.sampled_from(ARRAY_CORRUPTIONS))(tensors[key]))
    write_fixture(file_path, tree, tensors, version)
    assert_usable_or_rejected(file_path, version)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_large_integers_neither_hang_nor_use_a_gigabyte(file_path):
    script = """
import sys
from files.test_serialisation import check_large_integers
check_large_integers(sys.argv[1])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    command = [sys.executable, "-c", script, file_path]
    assert (
        int(subprocess.check_output(command, cwd=Path(__file__).parents[1], timeout=300))
        < 1_000_000
    )


@pytest.mark.parametrize(
    ("name", "setting", "value", "cause"),
    [
        ("backbone", "size", [65_535, 65_535], "pixels a side"),
        ("backbone", "size", [0, 96], "pixels a side"),
        ("fast", "levels", [0] * 100_000, "at most 32 levels"),
    ],
    ids=["huge input", "empty input", "many levels"],
)
def test_oversized_feature_maps_are_rejected(file_path, name, setting, value, cause):
    tree, tensors = read_fixture(name)
    tree["stages"][0]["features"]["encoders"][0]["cells"][setting] = value
    write_fixture(file_path, tree, tensors)
    with pytest.raises(veduta.ModelFileError, match=cause):
        veduta.load(file_path)


def test_a_failed_save_leaves_the_old_file(file_path, monkeypatch):
    file_path.write_bytes(b"earlier")

    def fail_with_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_with_disk_full)
    with pytest.raises(OSError, match="No space"):
        veduta.load(MODEL_PATH).save(file_path)
    assert file_path.read_bytes() == b"earlier" and list(file_path.parent.iterdir()) == [file_path]


def test_a_model_holds_no_paths(stripes, stripes_model):
    content = stripes_model.read_bytes()
    assert stripes.name.encode() not in content and b"00.jpg" not in content
