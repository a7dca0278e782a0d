"""Held-out accuracy and its interval, on data that would inflate a naive estimate."""

import numpy as np
import pytest
import veduta
from PIL import Image, ImageOps
from support.patterns import generate_patterns
from support.scenes import NATURAL_CLASSES, generate_clouds, generate_shot, list_class_photos
from veduta.model.cross_validation import FoldAssignment, HeldOutPredictions, estimate_accuracy


def compute_record(photos, labels, groups=None):
    return veduta.SceneClassifier("fast").fit(photos, labels, groups).model_.training


@pytest.mark.parametrize(
    ("groups_per_class", "group_size", "deviation"), [(20, 1, 0), (8, 6, 3), (4, 50, 1)]
)
def test_interval_covers_the_accuracy_of_grouped_photos(groups_per_class, group_size, deviation):
    rng, group_ids = np.random.default_rng(0), np.arange(3 * groups_per_class).repeat(group_size)
    labels = group_ids % 3
    folds = FoldAssignment(group_ids, group_ids, np.arange(len(labels)), 20, True)
    trials = 1 / (1 + np.exp(-1.5 - deviation * rng.normal(size=(400, 3 * groups_per_class))))
    covered_count = 0
    for group_accuracies in trials:
        predicted = (labels + (rng.random(len(labels)) > group_accuracies[group_ids])) % 3
        held_out = HeldOutPredictions([], labels, np.eye(3)[predicted], labels < 0)
        low, high = estimate_accuracy(held_out, folds)["held_out_interval"]
        covered_count += low <= trials.mean() <= high
    assert 0.94 <= covered_count / len(trials) <= 0.995


def test_bursts_do_not_inflate_the_estimate():
    rng = np.random.default_rng(0)
    originals = [generate_clouds(rng) for _ in range(30)]
    photos = [generate_shot(pixels, rng) for pixels in originals for _ in range(4)]
    record = compute_record(photos, np.arange(120) // 4 % 2)
    low, high = record["held_out_interval"]
    assert record["held_out_accuracy"] < 0.7 and low < 0.5 < high


@pytest.mark.slow
def test_mirrored_copies_do_not_inflate_the_estimate(data):
    photos, labels = list_class_photos(data("scene8/train"), NATURAL_CLASSES, 8)
    mirrored = [ImageOps.mirror(Image.open(path)) for path in photos]
    original = compute_record(photos, labels)
    doubled = compute_record([*photos, *mirrored], np.tile(labels, 2))
    assert doubled["held_out_accuracy"] <= original["held_out_accuracy"] + 0.1


@pytest.mark.slow
def test_mined_patches_and_duplicates_do_not_inflate_the_estimate():
    """The labels are random, so a high held-out accuracy could only come from leakage."""
    rng = np.random.default_rng(0)
    photos = [rng.integers(0, 256, (24, 24), np.uint8) for _ in range(80)]
    classifier = veduta.SceneClassifier().fit(photos * 2, [0, 1] * 80)
    assert classifier.score(photos, [0, 1] * 40) == 1
    assert classifier.held_out_accuracy_ < 0.7


@pytest.mark.slow
def test_groups_are_held_out_whole():
    """Each site has a random texture, which is unrelated to the other sites of its class."""
    rng = np.random.default_rng(0)
    textures = [
        rng.integers(0, 156, (12, 12), np.uint8).repeat(8, 0).repeat(8, 1) for _ in range(20)
    ]
    photos = [
        np.roll(texture, rng.integers(96), 1) + rng.integers(0, 30, texture.shape, np.uint8)
        for texture in textures
        for _ in range(5)
    ]
    sites = np.arange(100) // 5
    assert compute_record(photos, sites % 2)["held_out_accuracy"] > 0.9
    assert compute_record(photos, sites % 2, sites)["held_out_accuracy"] < 0.75


def test_untested_class_gets_a_warning_and_widens_the_interval():
    photos, labels = generate_patterns(12)
    sites = ["one" if label == "rings" else f"site {row % 4}" for row, label in enumerate(labels)]
    with pytest.warns(UserWarning, match="leaves out 'rings'"):
        record = compute_record(photos, labels, sites)
    assert record["class_held_out_accuracy"][2] is None and record["held_out_photos"] == 24
    assert record["held_out_interval"][0] < 2 / 3


@pytest.mark.slow
def test_single_group_gives_no_estimate_but_confident_predictions():
    classifier = veduta.SceneClassifier().fit(*generate_patterns(12), ["camera"] * 36)
    assert classifier.model_.training["held_out_accuracy"] is None
    predictions = classifier.classify(generate_patterns(8, seed=1)[0])
    assert np.mean([not prediction.unsure for prediction in predictions]) > 0.7
