"""Attributions are exact, correctly located, and available for any class."""

import numpy as np
import pytest
from support.patterns import generate_pattern, generate_patterns, get_fitted_classifier
from veduta import PRESETS

PHOTO = generate_patterns(1, seed=2)[0][1]


def generate_split_photo():
    """Return a photo with bars in its left 70 columns, and dots in its right 70."""
    rng = np.random.default_rng(3)
    return np.hstack([generate_pattern(label, rng, (120, 70)) for label in ("bars", "dots")])


@pytest.mark.parametrize("preset", ["default", "fast", "patches", "concepts"])
def test_evidence_is_located_on_the_class(preset):
    explanation = get_fitted_classifier(preset).explain(
        generate_split_photo(), "bars", versus="dots"
    )
    assert explanation.evidence_map[:, :70].sum() > 0 > explanation.evidence_map[:, 70:].sum()


def test_any_class_and_any_margin_can_be_explained():
    classifier = get_fitted_classifier()
    bars, _, rings = classifier.decision_function([PHOTO])[0]
    for versus, score in ((None, rings), ("bars", rings - bars)):
        explanation = classifier.explain(PHOTO, "rings", versus=versus)
        assert (explanation.label, explanation.prediction) == ("rings", "dots")
        for evidence in (explanation.evidence_map, explanation.evidence_at(7, 3)):
            assert evidence.sum() + explanation.bias == pytest.approx(score, abs=1e-3)
    with pytest.raises(ValueError, match="not among the classes"):
        classifier.explain(PHOTO, "waves")


def test_patch_boxes_are_in_pixels_of_the_original():
    photo = generate_split_photo().repeat(5, 0).repeat(5, 1)
    explanation = get_fitted_classifier().explain(photo, "dots", versus="bars")
    assert explanation.size == (700, 600)
    for left, top, right, bottom in (patch.box for patch in explanation.patches):
        assert 0 <= left < right <= 700 and 0 <= top < bottom <= 600
    best, worst = explanation.patches_for[0], explanation.patches_against[0]
    assert (best.label, worst.label) == ("dots", "bars")
    assert best.box[0] + best.box[2] > 700 > worst.box[0] + worst.box[2]


def test_concepts_cover_the_photo_and_sum_to_their_contribution():
    explanation = get_fitted_classifier().explain(PHOTO)
    assert explanation.concepts.shares.sum() == pytest.approx(1)
    expected = explanation.shares["concepts"]
    assert explanation.concepts.evidence.sum() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "arguments", [{}, {"label": "rings", "versus": "bars"}], ids=["predicted", "margin"]
)
@pytest.mark.parametrize("preset", PRESETS)
def test_each_encoder_family_sums_to_its_contribution(preset, arguments):
    model = get_fitted_classifier(preset).model_
    explanation = model.explain(PHOTO, **arguments)
    assert explanation.shares.keys() == {encoder.family for encoder in model.extractor.encoders}
    for total in (sum(explanation.shares.values()), explanation.evidence_map.sum()):
        assert total + explanation.bias == pytest.approx(explanation.score, abs=1e-3)
    patch_total = sum(patch.evidence for patch in explanation.patches)
    concept_total = explanation.concepts.evidence.sum() if explanation.concepts else 0
    assert patch_total == pytest.approx(explanation.shares.get("patches", 0), abs=1e-4)
    assert concept_total == pytest.approx(explanation.shares.get("concepts", 0), abs=1e-4)


def test_default_preset_has_interpretable_encoders():
    extractor = get_fitted_classifier().model_.extractor
    encoders = {encoder.family: encoder for encoder in extractor.encoders}
    assert np.bincount(encoders["patches"].patches.classes).min() >= 20
    assert len(encoders["concepts"].concepts.names) >= 24
