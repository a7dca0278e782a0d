from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from veduta import Evaluation, SceneModel, _native, evaluate, evaluation_report, load
from veduta.report.evaluation import find_likely_mislabelled

RELEASED_MODEL_PATH = Path(__file__).parents[1] / "compatibility/formats/1/every-encoder.veduta"


def test_swapped_labels_are_found_as_likely_mislabelled(model, dataset):
    labels = list(dataset.labels)
    labels[3], labels[30] = labels[30], labels[3]
    assert sorted(find_likely_mislabelled(evaluate(model, dataset.paths, labels))) == [3, 30]


@pytest.mark.parametrize("class_count", [67, 300])
@pytest.mark.slow
def test_page_size_is_bounded_for_many_photos_and_classes(class_count, dataset, page_path):
    rng, head_rows = np.random.default_rng(0), np.arange(class_count) % 3
    fields = load(RELEASED_MODEL_PATH).document.get()
    fields["classes"] = [f"class {index}" for index in range(class_count)]
    for stage in fields["stages"]:
        head = stage["head"]
        stage["head"] = {key: head[key][head_rows] for key in head if head[key] is not None}
    model = SceneModel(_native.Document(fields))
    labels = rng.integers(class_count, size=36_000)
    scores = rng.normal(size=(len(labels), class_count)).astype(np.float32)
    scores[np.arange(len(labels)), labels] += 3
    probabilities, flags = softmax(scores, axis=1), np.zeros(len(labels), bool)
    photos = dataset.paths * 1000
    evaluation = Evaluation(model, photos, labels, scores, probabilities, flags, flags, [])
    evaluation_report(evaluation, page_path)
    text = page_path.read_text("utf-8")
    assert page_path.stat().st_size < 15e6
    assert "without pictures to keep this file small" in text
    assert ("Only the 80 classes" in text) == (class_count > 80)
    assert "more are not listed" in text or class_count > 80
