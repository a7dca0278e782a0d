"""The deferral threshold, and cascades trained on labels."""

from collections import Counter

import numpy as np
import pytest
import veduta
from hypothesis import given
from hypothesis import strategies as st
from support.tiny_siglip import write_swatches
from veduta.backbones import session
from veduta.model.cascade import compute_deferral_threshold

CONFIDENCE_AND_REGRET = st.tuples(st.floats(0.01, 0.99), st.floats(0, 1))


@given(st.lists(CONFIDENCE_AND_REGRET, min_size=1, unique_by=lambda pair: pair[0]))
def test_deferral_threshold_is_the_lowest_within_the_tolerance(pairs):
    confidences, regrets = np.array(pairs).T
    threshold = compute_deferral_threshold(confidences, regrets, np.ones(len(pairs)), 0.05)
    is_accepted = confidences >= threshold
    assert (regrets * is_accepted).mean() <= 0.05 + 1e-9
    if not is_accepted.all():
        assert (regrets * (confidences >= confidences[~is_accepted].max())).mean() > 0.05 - 1e-9


@pytest.mark.slow
def test_large_backbone_gets_a_cascade(siglip_directory, monkeypatch, tmp_path):
    monkeypatch.setattr(session, "CASCADE_GRAPH_BYTES", 0)
    counts = {"red": 150, "green": 130, "blue": 100, "grey": 40}
    directory = write_swatches(tmp_path / "photos", counts)
    photos = [path for path in veduta.find_photos(directory) if not path.name.startswith("grey")]
    labels = [path.name.partition("-")[0] for path in photos]
    classifier = veduta.SceneClassifier(backbone=siglip_directory).fit(photos[::5], labels[::5])
    predictions = list(classifier.classify(photos[1::5]))
    assert [prediction.label for prediction in predictions] == labels[1::5]
    assert 0 < classifier.model_.training["handed_share"] < 0.5
    stage_counts = Counter(prediction.answered_by for prediction in predictions)
    assert stage_counts["quick model"] > len(predictions) / 2

    explanation = classifier.explain(directory / "grey-0-0.png")
    encoders = classifier.model_.extractor.encoders
    detector_count = sum(len(encoder.patches.classes) for encoder in encoders if encoder.patches)
    assert explanation.answered_by == "network"
    assert min(patch.detector for patch in explanation.patches) >= detector_count
    page = tmp_path / "explanation.html"
    veduta.explanation_report(classifier, [explanation.photo], page, training_photos=directory)
    assert "Training crop" in page.read_text("utf-8")

    classifier.set_params(hand_over=False).fit(photos[::5], labels[::5])
    assert {prediction.answered_by for prediction in classifier.classify(photos[:9])} == {"network"}
