"""Temperature scaling and the confidence threshold, against SciPy and known generators."""

import numpy as np
import pytest
import veduta
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from support.patterns import get_fitted_classifier
from support.scenes import list_class_photos
from veduta.model.calibration import (
    compute_balanced_weights,
    compute_confidence_threshold,
    fit_temperature_scaling,
)


def sample_labels(logits, rng):
    return (softmax(logits, axis=1).cumsum(axis=1) > rng.random((len(logits), 1))).argmax(axis=1)


def test_calibration_recovers_the_temperature_and_meets_the_target_accuracy():
    rng = np.random.default_rng(1)
    scores = rng.normal(size=(8000, 4)).astype(np.float32)
    labels, weights = sample_labels(5 * scores, rng), np.ones(4000)
    scaling = fit_temperature_scaling(scores[:4000], labels[:4000], weights, with_offsets=False)
    assert scaling.inverse_temperature == pytest.approx(5, rel=0.06) and not scaling.offsets.any()
    confidences = scaling.compute_probabilities(scores).max(axis=1)
    is_correct = scores.argmax(axis=1) == labels
    threshold = compute_confidence_threshold(confidences[:4000], is_correct[:4000], weights)
    assert 0.955 < is_correct[4000:][confidences[4000:] >= threshold].mean() < 0.975


@pytest.mark.parametrize("class_count", [2, 7, 60])
@pytest.mark.slow
def test_offsets_reach_the_minimum_that_scipy_finds(class_count):
    rng = np.random.default_rng(class_count)
    labels = np.r_[np.zeros(10, int), np.arange(20 * class_count) % (class_count - 1) + 1]
    one_hot = np.eye(class_count)[labels]
    scores = one_hot * rng.uniform(0.5, 2, class_count) + rng.normal(0, 0.4, one_hot.shape)
    scores = scores.astype(np.float32)
    weights = compute_balanced_weights(labels, np.arange(len(labels)))
    np.testing.assert_allclose(np.bincount(labels, weights), weights.sum() / class_count)
    centred = scores - (scores * (1 - one_hot)).sum(0) / (1 - one_hot).sum(0)
    smoothing = 1 / (weights.sum() + 2)
    targets = weights[:, None] * (one_hot * (1 - smoothing) + smoothing / class_count)

    def compute_loss(point):
        log_probabilities = log_softmax(point[0] * centred + point[1:], axis=1)
        return point[1:] @ point[1:] / 2 - (targets * log_probabilities).sum()

    optimum = minimize(compute_loss, np.ones(class_count + 1)).x
    scaling = fit_temperature_scaling(scores, labels, weights, with_offsets=True)
    expected = softmax(optimum[0] * centred + optimum[1:], axis=1)
    np.testing.assert_allclose(scaling.compute_probabilities(scores), expected, atol=0.01)


@pytest.mark.parametrize("preset", ["yang2016", "perina2010", "perina2010-svm"])
def test_published_classifiers_get_no_offsets(preset):
    assert not get_fitted_classifier(preset).model_.document.get("/stages/0/head/offsets").any()


@pytest.mark.slow
def test_rare_class_of_real_photos_is_recalled(data):
    train, test = data("scene8/train"), data("scene8/test")
    others = ("coast", "forest", "inside_city", "mountain", "open_country", "street")
    photos = list_class_photos(train, others, 50)[0]
    photos += list_class_photos(train, ["highway"], 100)[0][::10]
    model = veduta.SceneClassifier("fast").fit(photos, ["other"] * 300 + ["highway"] * 10)
    assert np.mean(model.predict(list_class_photos(test, ["highway"], 60)[0]) == "highway") > 0.8
    assert np.mean(model.predict(list_class_photos(test, others, 15)[0]) == "other") > 0.85
