"""The training pipeline: its steps, pseudo-labels, unreadable photos and joint patch training."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import veduta
from PIL import Image
from support.patterns import generate_pattern, generate_patterns, get_fitted_classifier
from veduta.data.class_names import encode_labels
from veduta.images.sources import PhotoSource
from veduta.model import training
from veduta.runtime.parallel import ExecutionContext, limit_training_threads


def train_model(photos, labels, **settings):
    return training.train_scene_model(PhotoSource.from_collection(photos), labels, **settings).model


def build_patch_preset(is_joint):
    preset = veduta.PRESETS["patches"]
    settings = replace(preset.parts[0].settings, n_candidates=24, n_patches=3)
    settings = settings if is_joint else replace(settings, joint=None)
    return replace(preset, parts=(veduta.Part(settings),))


def test_pipeline_steps_drop_unreadable_photos_and_reproduce_the_whole_fit():
    photos, labels = generate_patterns(4)
    preset, rng = veduta.PRESETS["fast"], np.random.default_rng(0)
    with limit_training_threads(1), pytest.warns(UserWarning, match="missing.jpg"):
        training_set = training.build_training_set(
            PhotoSource(["missing.jpg", *photos]),
            encode_labels(["dots", *labels], 13),
            None,
            ExecutionContext(1),
            preprocessing=preset.preprocessing,
            rng=rng,
        )
        fitted = training.fit_stage(training_set, preset, None, rng=rng, seed=0)
    assert len(training_set.source) == 12
    assert [training_set.classes[index] for index in training_set.labels] == labels
    model = training.build_scene_model(training_set.classes, [fitted.stage], {"preset": "steps"})
    expected = train_model(photos, labels, preset="fast").predict_proba(photos)
    np.testing.assert_array_equal(model.predict_proba(photos), expected)
    assert model.training["preset"] == "steps" and not len(model.training_digests)


def test_pseudo_labels_affect_neither_accuracy_nor_calibration():
    photos, labels = generate_patterns(8)
    extra_photos, pseudo_labels = generate_patterns(10, seed=3)
    correct, shuffled = (
        training.train_scene_model(
            PhotoSource([*photos, *extra_photos]),
            [*labels, *extra_labels],
            is_pseudo_labelled=[False] * 24 + [True] * 30,
            preset="fast",
        )
        for extra_labels in (pseudo_labels, np.roll(pseudo_labels, 1))
    )
    assert len(correct.held_out.photos) == len(shuffled.held_out.photos) == 24
    np.testing.assert_allclose(
        correct.held_out.probabilities, shuffled.held_out.probabilities, atol=0.1
    )
    assert shuffled.model.training["class_guesses"] == (10, 10, 10)
    predictions = correct.model.classify([photos[1], extra_photos[1]], digests=True)
    assert [prediction.given_label for prediction in predictions] == ["dots", None]


@pytest.mark.slow
def test_pseudo_labels_alone_train_a_model():
    photos, labels = generate_patterns(8)
    classifier = veduta.SceneClassifier().fit(photos, labels, guessed=[True] * 24)
    assert classifier.held_out_accuracy_ is None
    assert classifier.score(*generate_patterns(3, seed=1)) == 1
    with pytest.raises(veduta.DataError, match="true or false"):
        classifier.fit(photos, labels, guessed=labels)


def test_single_colour_photo_among_grey_photos_changes_no_score():
    photos, labels = generate_patterns(8)
    grey_photos = [Image.fromarray(photo).convert("L") for photo in photos]
    grey_model = train_model(grey_photos, labels, preset="fast")
    mixed_model = train_model([photos[0], *grey_photos[1:]], labels, preset="fast")
    test_photos, _ = generate_patterns(2, seed=1)
    np.testing.assert_array_equal(
        grey_model.decision_function(test_photos), mixed_model.decision_function(test_photos)
    )


def test_photo_deleted_after_the_scan_is_skipped_with_a_warning(stripes, tmp_path, monkeypatch):
    photos = veduta.read_labelled(shutil.copytree(stripes, tmp_path / "photos"))
    scan_photos = training.scan_photos

    def scan_and_delete_photo(*arguments):
        scan = scan_photos(*arguments)
        photos.paths[5].unlink()
        return scan

    monkeypatch.setattr(training, "scan_photos", scan_and_delete_photo)
    with pytest.warns(UserWarning, match="05.jpg"):
        record = train_model(photos.paths, photos.labels, preset="fast").training
    assert (record["class_photos"], record["unreadable"]) == ((11, 12, 12), 1)


def test_ignored_region_is_saved_and_changes_no_score(tmp_path):
    model = train_model(*generate_patterns(4), preset="fast", ignore=[(0.5, 0.75, 1, 1)])
    model.save(tmp_path / "model")
    photo = generate_pattern("dots", np.random.default_rng(0), (120, 160))
    stamped = photo.copy()
    stamped[92:, 82:] = 255
    expected, actual = veduta.load(tmp_path / "model").decision_function([photo, stamped])
    np.testing.assert_array_equal(actual, expected)
    assert np.ptp(get_fitted_classifier("fast").decision_function([photo, stamped]), axis=0).all()


def test_too_many_classes_are_rejected_before_reading_photos():
    with pytest.raises(veduta.DataError, match="limit is 1,000"):
        train_model(["missing.jpg"] * 1001, range(1001))


@pytest.mark.slow
def test_joint_training_improves_the_accuracy_of_few_patches(data):
    train, test = (veduta.read_labelled(data(f"scene8/{split}")) for split in ("train", "test"))
    accuracies = {}
    for is_joint in (False, True):
        model = train_model(
            train.paths[::2], train.labels[::2], preset=build_patch_preset(is_joint)
        )
        accuracies[is_joint] = model.score(test.paths[::2], test.labels[::2])
    assert accuracies[True] > accuracies[False] + 0.02


@pytest.mark.slow
def test_joint_training_is_invariant_to_thread_count_and_keeps_examples_in_their_class():
    photos, labels = generate_patterns(8)
    serial, parallel = (
        train_model(
            photos, labels, context=ExecutionContext(n_jobs), preset=build_patch_preset(True)
        )
        for n_jobs in (1, 2)
    )
    assert serial.digest == parallel.digest
    patches = serial.extractor.encoders[0].patches
    for label, examples in zip(patches.classes, patches.example_photos, strict=True):
        assert {labels[index] for index in examples[examples >= 0]} == {serial.classes[label]}
