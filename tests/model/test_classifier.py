"""`SceneClassifier`: presets, inputs and scikit-learn's conventions."""

import pickle

import numpy as np
import pytest
import veduta
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from support.patterns import (
    PATTERN_CLASSES,
    generate_pattern,
    generate_patterns,
    get_fitted_classifier,
)

PHOTOS, LABELS = generate_patterns(3, seed=1)


@pytest.mark.parametrize("preset", veduta.PRESETS)
def test_every_preset_fits_saves_and_explains(preset, tmp_path):
    classifier = get_fitted_classifier(preset)
    assert classifier.score(PHOTOS, LABELS) > 0.75
    classifier.save(tmp_path / "model")
    loaded = veduta.load(tmp_path / "model")
    expected = classifier.decision_function(PHOTOS)
    np.testing.assert_array_equal(loaded.decision_function(PHOTOS), expected)
    assert loaded.score(PHOTOS, LABELS) == classifier.score(PHOTOS, LABELS)
    assert loaded.digest == classifier.model_.digest
    explanation = loaded.explain(PHOTOS[0])
    assert explanation.score == classifier.decision_function(PHOTOS[:1]).max()
    assert explanation.evidence_map.shape == PHOTOS[0].shape[:2]
    for total in (explanation.evidence_map.sum(), sum(explanation.shares.values())):
        assert total + explanation.bias == pytest.approx(explanation.score, abs=1e-3)


@pytest.mark.slow
def test_results_are_invariant_to_thread_count_and_batch_size():
    photos, labels = generate_patterns(4)
    serial, parallel = (
        veduta.SceneClassifier(n_jobs=count).fit(photos, labels) for count in (1, 2)
    )
    assert serial.model_.digest == parallel.model_.digest
    expected = np.vstack([serial.decision_function([photo]) for photo in PHOTOS])
    np.testing.assert_array_equal(parallel.decision_function(PHOTOS), expected)
    reseeded = clone(serial).set_params(random_state=1).fit(photos, labels)
    assert reseeded.model_.digest != serial.model_.digest


def test_classifier_works_in_pipelines_and_model_selection():
    photos, labels = generate_patterns(4)
    classifier = veduta.SceneClassifier("fast", n_jobs=1)
    with pytest.raises(NotFittedError):
        classifier.predict(photos)
    assert cross_val_score(make_pipeline(classifier), photos, labels, cv=2, n_jobs=2).min() > 0.8
    search = GridSearchCV(classifier, {"preset": ["fast", "perina2010"]}, cv=2).fit(photos, labels)
    assert list(pickle.loads(pickle.dumps(search)).predict(PHOTOS)) == LABELS


@pytest.mark.parametrize("preset", ["default", "patches", "concepts"])
def test_two_classes_of_two_photos_give_one_signed_score(preset):
    photos, _ = generate_patterns(2, kinds=PATTERN_CLASSES[:2])
    classifier = veduta.SceneClassifier(preset).fit(photos, [7, 3, 7, 3])
    assert classifier.held_out_accuracy_ is None
    assert list(classifier.predict(PHOTOS[:2])) == [7, 3]
    scores = classifier.decision_function(PHOTOS[:2])
    assert scores[0] > 0 > scores[1]
    assert [classifier.explain(photo).score for photo in PHOTOS[:2]] == list(np.abs(scores))


@pytest.mark.slow
def test_photos_of_any_type_and_size_are_accepted(tmp_path):
    pixels, path = PHOTOS[0], tmp_path / "photo.png"
    Image.fromarray(pixels).save(path)
    equivalents = [pixels, path, Image.fromarray(pixels), np.asfortranarray(pixels), pixels / 255]
    assert len(np.unique(get_fitted_classifier().decision_function(equivalents), axis=0)) == 1
    degenerate = [
        pixels[:1, :1],
        PHOTOS[1][:20, :30, 0],
        np.tile(PHOTOS[2][:4], (1, 40, 1)),
        np.zeros((50, 50), np.uint8),
    ]
    photos, labels = generate_patterns(2)
    for preset in ("default", "yang2016", "perina2010"):
        classifier = veduta.SceneClassifier(preset)
        classifier.fit(photos + degenerate, [*labels, *PATTERN_CLASSES, "bars"])
        assert np.isfinite(classifier.decision_function(degenerate)).all()
        assert all(
            np.isfinite(classifier.explain(photo).evidence_map).all() for photo in degenerate
        )


@pytest.mark.parametrize("preset", veduta.PRESETS)
@pytest.mark.slow
def test_uniform_photos_give_finite_unsure_predictions(preset):
    photos = [np.full((40, 40), level, np.uint8) for level in (0, 0, 255, 255)]
    predictions = veduta.SceneClassifier(preset).fit(photos, list("aabb")).classify(photos)
    assert all(item.unsure and np.isfinite(item.scores).all() for item in predictions)


def test_model_of_grey_photos_ignores_colour():
    photos, labels = generate_patterns(3)
    model = veduta.SceneClassifier("fast").fit([photo[:, :, 1] for photo in photos], labels).model_
    colour_model = get_fitted_classifier("fast").model_
    assert len(model.extractor.encoders) < len(colour_model.extractor.encoders)
    colour, grey = model.decision_function([PHOTOS[0], Image.fromarray(PHOTOS[0]).convert("L")])
    np.testing.assert_array_equal(colour, grey)


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (["a"] * 4, {}, "only one class"),
        (["a", "b"], {}, "2 labels for 4 photos"),
        (["a", "b", None, "a"], {}, "missing"),
        (["a", "b", np.nan, "a"], {}, "missing"),
        ([0, 1, np.nan, 1], {}, "NaN"),
        (list("abab"), {"preset": "best"}, "preset is 'best'"),
        (list("abab"), {"n_jobs": 0}, "n_jobs"),
        (list("abab"), {"random_state": -1}, "random_state"),
    ],
)
def test_invalid_training_input_is_named_in_the_error(labels, settings, message):
    with pytest.raises(ValueError, match=message):
        veduta.SceneClassifier(**settings).fit(PHOTOS[:4], labels)


def test_unreadable_photo_is_reported_and_skipped(tmp_path):
    (broken := tmp_path / "broken.jpg").write_bytes(b"not a photo")
    with pytest.warns(UserWarning, match="broken.jpg"):
        classifier = veduta.SceneClassifier("fast").fit([broken, *PHOTOS], ["bars", *LABELS])
    assert classifier.model_.training["photos"] == len(PHOTOS)
    first, second = classifier.classify([broken, PHOTOS[0]])
    assert first.error and first.label is None and second.label == "bars"
    with pytest.raises(veduta.PhotoError, match=r"broken\.jpg"):
        classifier.predict([PHOTOS[0], broken])
    with pytest.warns(UserWarning), pytest.raises(veduta.DataError, match="class 'lost'"):
        classifier.fit([broken, *PHOTOS], ["lost", *LABELS])


def test_rare_class_is_predicted_despite_imbalance():
    rng, labels = np.random.default_rng(0), ["dots"] * 60 + ["rings"] * 3
    photos = [generate_pattern(label, rng) for label in labels]
    classifier = veduta.SceneClassifier("fast").fit(photos, labels)
    assert set(classifier.predict([generate_pattern("rings", rng) for _ in range(8)])) == {"rings"}


def test_fit_transform_passes_fit_parameters():
    photos, labels = generate_patterns(4)
    classifier = veduta.SceneClassifier("fast")
    classifier.fit_transform(photos, labels, groups=[index % 2 for index in range(len(labels))])
    assert classifier.model_.training["grouped"]
