"""The `unsure` flag on blank and out-of-distribution photos."""

import numpy as np
import pytest
import veduta
from support.patterns import (
    PATTERN_CLASSES,
    generate_pattern,
    generate_patterns,
    get_fitted_classifier,
)
from support.scenes import generate_clouds, list_class_photos
from veduta.model.ood import fit_ood_detector


def test_reason_distinguishes_blank_from_out_of_distribution():
    rng = np.random.default_rng(0)
    classifier = veduta.SceneClassifier("fast").fit(
        *generate_patterns(14, kinds=PATTERN_CLASSES[:2])
    )
    photos = [generate_pattern("bars", rng), np.full((99, 99), 90, np.uint8), generate_clouds(rng)]
    reasons = [prediction.reason for prediction in classifier.classify(photos)]
    assert reasons == [None, "blank", "unfamiliar"]


@pytest.mark.parametrize("preset", ["default", "fast"])
def test_blank_and_noise_photos_are_unsure(preset):
    rng = np.random.default_rng(0)
    photos = [rng.integers(0, 256, shape, np.uint8) for shape in ((256, 256), (900, 700, 3))]
    photos += [np.full((200, 300), level, np.uint8) for level in (0, 128, 255)]
    assert all(prediction.unsure for prediction in get_fitted_classifier(preset).classify(photos))


@pytest.mark.slow
def test_unknown_scenes_are_unsure_and_known_scenes_are_confident_and_correct(data):
    classes, test = ("coast", "forest", "street", "tall_building"), data("scene8/test")
    classifier = veduta.SceneClassifier().fit(*list_class_photos(data("scene8/train"), classes, 60))
    photos, labels = list_class_photos(test, classes, 50)
    is_confident = np.array([not prediction.unsure for prediction in classifier.classify(photos)])
    assert is_confident.mean() > 0.65
    assert (classifier.predict(photos) == labels)[is_confident].mean() >= 0.95
    unknown_photos, _ = list_class_photos(test, ["mountain", "highway"], 50)
    reasons = [prediction.reason for prediction in classifier.classify(unknown_photos)]
    assert reasons.count(None) < 25 and reasons.count("unfamiliar") > 50


def test_biased_similarities_of_encoder_photos_do_not_inflate_the_unsure_rate():
    rng, labels = np.random.default_rng(0), np.arange(900) % 2
    is_reference = np.arange(900) < 300
    scores = (np.eye(2)[labels] * rng.uniform(0.2, 1, (900, 1))).astype(np.float32)
    similarities = (rng.normal(0.5, 0.1, 900) - 0.1 * ~is_reference).astype(np.float32)
    _, is_ood, is_unsure = fit_ood_detector(
        scores, similarities[:, None], labels, np.zeros(900, bool), is_reference, 0.25
    )
    assert is_ood[~is_reference].mean() > is_ood[is_reference].mean() + 0.1
    assert is_unsure.mean() == pytest.approx(is_ood[is_reference].mean(), abs=0.002)
