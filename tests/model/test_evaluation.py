"""Metrics against scikit-learn and SciPy, and the matching of labels to classes."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics
from support.patterns import generate_patterns, get_fitted_classifier
from veduta import DataError, Evaluation, SceneClassifier, evaluate, load, read_labelled
from veduta.model.evaluation import compute_average_precision, compute_wilson_interval


def build_evaluation(truth, predicted, class_count):
    model = SimpleNamespace(classes=tuple(f"class {index}" for index in range(class_count)))
    scores, flags = np.eye(class_count)[predicted], np.zeros(len(truth), bool)
    return Evaluation(model, [], np.array(truth), scores, scores, flags, flags, [])


@pytest.mark.parametrize("seed", range(20))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(6, size=rng.integers(5, 80))
    predicted = np.where(rng.random(len(truth)) < seed / 20, truth, rng.integers(1, 7, len(truth)))
    evaluation, present_classes = build_evaluation(truth, predicted, 8), np.unique(truth)
    expected = metrics.precision_recall_fscore_support(
        truth, predicted, labels=range(8), average=None, zero_division=np.nan
    )
    summary = json.loads(json.dumps(evaluation.summary(), allow_nan=False))
    for name, values in zip(("precision", "recall", "f1"), expected, strict=False):
        np.testing.assert_allclose(getattr(evaluation, name), values)
        summarised = np.array([row[name] for row in summary["per_class"].values()], float)
        np.testing.assert_allclose(summarised, values[present_classes])
    macro_f1 = metrics.f1_score(truth, predicted, labels=present_classes, average="macro")
    assert summary["macro_f1"] == pytest.approx(macro_f1)
    assert summary["kappa"] == pytest.approx(metrics.cohen_kappa_score(truth, predicted))


def test_average_precision_matches_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    scores, is_positive = rng.normal(size=300).round(1), rng.random(300) < 0.3
    expected = metrics.average_precision_score(is_positive, scores)
    assert compute_average_precision(scores, is_positive) == pytest.approx(expected)
    assert compute_average_precision(np.array([0.9, 0.5, 0.1]), np.arange(3) == 1) == 0.5


@pytest.mark.parametrize(("successes", "trials"), [(0, 20), (7, 20), (20, 20), (9, 10)])
def test_wilson_interval_matches_scipy(successes, trials):
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert compute_wilson_interval(successes, trials) == pytest.approx(expected, abs=1e-6)


def test_undefined_metrics_are_none():
    assert build_evaluation([1, 1], [1, 1], 2).summary()["kappa"] is None
    never_predicted = build_evaluation([0, 1], [1, 1], 2).summary()["per_class"]["class 0"]
    assert (never_predicted["precision"], never_predicted["f1"]) == (None, 0)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_labels_match_classes_by_name():
    model = get_fitted_classifier("fast").model_
    photos, labels = generate_patterns(4, seed=5, kinds=("rings", "dots"))
    labels[0], photos[1] = "dots", generate_patterns(14)[0][1]
    summary, predicted = evaluate(model, photos, labels).summary(), model.predict(photos)
    expected_accuracy = metrics.balanced_accuracy_score(labels, predicted)
    assert summary["mean_class_accuracy"] == pytest.approx(expected_accuracy)
    expected_confusion = metrics.confusion_matrix(labels, predicted, labels=model.classes_)
    assert summary["confusion"] == expected_confusion.tolist()
    assert (list(summary["per_class"]), summary["seen_in_training"]) == (["dots", "rings"], 1)
    with pytest.raises(DataError, match="no class 'waves'"):
        evaluate(model, photos[:1], ["waves"])


def test_label_matching_is_case_insensitive(stripes, stripes_model):
    photos, model = read_labelled(stripes), load(stripes_model)
    labels = [label.upper() if row % 2 else label for row, label in enumerate(photos.labels)]
    expected = evaluate(model, photos.paths, photos.labels).summary()
    assert evaluate(model, photos.paths, labels).summary() == expected
    with pytest.raises(DataError, match="no class 'Bog'"):
        evaluate(model, photos.paths[:1], ["Bog"])


def test_classes_that_differ_only_in_case_need_an_exact_match(stripes):
    photos, names = read_labelled(stripes), {"level": "Bog", "slanted": "bog", "upright": "fen"}
    model = SceneClassifier("fast").fit(photos.paths, map(names.get, photos.labels)).model_
    truth = evaluate(model, photos.paths[:3], ["bog", "Bog", "FEN"]).truth
    assert [model.classes[index] for index in truth] == ["bog", "Bog", "fen"]
    with pytest.raises(DataError, match="'BOG' could be the model's class 'Bog' or 'bog'"):
        evaluate(model, photos.paths[:1], ["BOG"])
