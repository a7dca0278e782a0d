"""`train_regions`: determinism, the held-out estimate, and errors in masks."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import veduta
from PIL import Image
from support.segmentation_data import generate_landscape, write_landscapes
from veduta.segmentation.training import count_class_pixels

FAST_SETTINGS = veduta.RegionSettings(
    hidden_width=16, block_count=1, views_per_photo=1, min_view_count=320, learning_rate=0.02
)


def test_greyscale_training_is_invariant_to_thread_count_and_segments_colour_photos():
    photos, masks = zip(*map(generate_landscape, range(4)), strict=True)
    grey_photos = [np.asarray(Image.fromarray(photo).convert("L")) for photo in photos]
    serial_model, parallel_model = (
        veduta.train_regions(grey_photos, masks, ["a", "b"], settings=FAST_SETTINGS, n_jobs=n_jobs)
        for n_jobs in (1, 3)
    )
    assert serial_model.digest == parallel_model.digest
    assert (serial_model.map(photos[0]).labels == masks[0]).mean() > 0.95


def test_duplicates_of_one_photo_give_no_held_out_accuracy():
    photo, mask = generate_landscape(0)
    model = veduta.train_regions([photo] * 6, [mask] * 6, ["a", "b"], settings=FAST_SETTINGS)
    assert model.training["held_out_accuracy"] is None


def test_count_class_pixels_ignores_unlabelled_pixels():
    mask, predicted = np.uint8([[0, 0, 1, 255]]), np.uint8([[0, 1, 1, 2]])
    assert count_class_pixels(mask, predicted, 3).tolist() == [[2, 1, 0], [1, 2, 0], [1, 1, 0]]


@pytest.mark.parametrize(
    ("corrupt_dataset", "expected_message"),
    [
        (
            lambda: Image.new("L", (64, 48)).save("masks/3.png"),
            "3.png is 64×48, and its photo 128×96",
        ),
        (lambda: Image.new("L", (96, 128)).save("masks/3.png"), "turn it"),
        (lambda: Image.new("L", (128, 96), 2).save("masks/3.png"), "3.png: it holds the value 2"),
        (lambda: Image.new("RGB", (128, 96), "red").save("masks/3.png"), "3.png: it is in colour"),
        (lambda: Image.new("L", (128, 96)).save("masks/3.png", "JPEG"), "3.png: it is a JPEG"),
        (lambda: Path("masks/3.png").write_bytes(b""), "3.png: the file is empty"),
        (lambda: Path("photos/3.jpg").unlink(), "3.png has no photo"),
        (lambda: shutil.copy("photos/3.jpg", "photos/3.jpeg"), "3.png may be of"),
        (
            lambda: [Image.new("L", (128, 96)).save(path) for path in Path("masks").iterdir()],
            "class 'b'",
        ),
    ],
)
def test_invalid_mask_raises_an_error_that_names_it(
    corrupt_dataset, expected_message, tmp_path, monkeypatch
):
    monkeypatch.chdir(write_landscapes(tmp_path))
    corrupt_dataset()
    with pytest.raises(veduta.DataError, match=expected_message):
        veduta.train_regions("photos", "masks", ["a", "b"])


def test_unused_class_keeps_its_index_and_is_never_predicted():
    photos, masks = zip(*map(generate_landscape, range(5)), strict=True)
    masks = [2 * mask for mask in masks]
    with pytest.warns(UserWarning, match="never predicted: 'snow'"):
        model = veduta.train_regions(photos, masks, ["a", "snow", "b"], settings=FAST_SETTINGS)
    assert model.training["held_out_accuracy"] > 0.95
    assert (model.map(photos[0]).labels == masks[0]).mean() > 0.95
    assert model.map(255 - photos[0]).shares["snow"] == 0


@pytest.mark.slow
def test_model_of_outdoor_photos_flags_rooms_and_few_outdoor_photos(data):
    directory = data("stanford-background")
    photos = veduta.find_photos(directory / "images")
    masks = [directory / "regions" / f"{path.stem}.png" for path in photos[::18]]
    settings = veduta.RegionSettings(views_per_photo=1, min_view_count=320)
    model = veduta.train_regions(photos[::18], masks, list("abcdefgh"), settings=settings)
    rooms = veduta.find_photos(data("scene15/train/Kitchen"))[:50]
    assert np.mean([result.unfamiliar for result in model.shares(rooms)]) > 0.6
    assert np.mean([result.unfamiliar for result in model.shares(photos[5::9])]) < 0.15
