"""The accuracy that the docs promise, on the benchmark photos."""

import numpy as np
import pytest
import veduta
from PIL import Image
from veduta.data.labels import read_labelled
from veduta.model.scene import bundled

NATURAL_CLASSES = ("coast", "forest", "mountain", "open_country")

pytestmark = pytest.mark.slow


def read_split(data, name, split, classes=None):
    dataset = read_labelled(data(f"{name}/{split}"))
    is_selected = np.isin(dataset.labels, classes or dataset.labels)
    return np.array(dataset.paths)[is_selected], np.array(dataset.labels)[is_selected]


@pytest.mark.parametrize(
    ("preset", "name", "classes", "min_accuracy"),
    [
        ("default", "scene15", None, 0.90),
        ("default", "scene8", None, 0.935),
        ("fast", "scene15", None, 0.885),
        ("patches", "scene15", None, 0.85),
        ("concepts", "scene8", NATURAL_CLASSES, 0.83),
    ],
)
def test_presets_reach_their_accuracy(data, preset, name, classes, min_accuracy):
    model = veduta.SceneClassifier(preset).fit(*read_split(data, name, "train", classes))
    summary = veduta.evaluate(model.model_, *read_split(data, name, "test", classes)).summary()
    assert summary["mean_class_accuracy"] >= min_accuracy
    assert model.held_out_accuracy_ == pytest.approx(summary["mean_class_accuracy"], abs=0.05)
    assert preset != "default" or summary["calibration_error"] <= 0.05


def test_bundled_model_generalises_to_scene8(data):
    paths, labels = read_split(data, "scene8", "test", ("coast", "forest", "mountain", "highway"))
    summary = veduta.evaluate(
        bundled(), paths, np.char.replace(labels, "highway", "road")
    ).summary()
    assert summary["mean_class_accuracy"] >= 0.83
    assert summary["accuracy_when_sure"] >= 0.95 and summary["coverage"] >= 0.4


def test_large_jpeg_and_its_array_give_similar_scores(data, tmp_path):
    for source in sorted(data("bsds500/images/val").glob("*.jpg"))[:3]:
        Image.open(source).resize((4000, 3000)).save(path := tmp_path / "big.jpg", quality=90)
        from_file, from_array = bundled().decision_function([path, veduta.read_image(path)])
        np.testing.assert_allclose(from_file, from_array, atol=0.15)


def test_search_finds_scenes_of_the_same_class(data):
    (paths, labels), (queries, query_labels) = (
        read_split(data, "scene8", split) for split in ("train", "test")
    )
    match_labels = [
        [labels[match.row] for match in matches]
        for matches in veduta.SceneIndex.build(paths).search_each(queries)
    ]
    assert (np.array(match_labels) == query_labels[:, None]).mean() >= 0.78
