import shutil

import numpy as np
import pytest
from PIL import Image
from support.reports import extract_images, get_patch_description, write_meadows
from veduta import DataError
from veduta.report.patch_examples import (
    build_patch_examples,
    draw_hog_weights,
    find_training_photos,
)
from veduta.report.thumbnails import crop_square
from veduta.runtime.parallel import ExecutionContext

CONTEXT = ExecutionContext()


@pytest.mark.parametrize(("class_name", "axis"), [("level", 0), ("upright", 1)])
def test_hog_glyphs_are_parallel_to_the_stripes(model, class_name, axis):
    patches = get_patch_description(model)
    detector = int(np.flatnonzero(patches.classes == model.classes.index(class_name))[0])
    image = draw_hog_weights(patches.orientation_weights[detector])
    drawing = np.asarray(image.convert("L"), float)
    assert drawing.mean(axis=1 - axis).std() > 2 * drawing.mean(axis=axis).std()


def test_training_photos_are_matched_by_content(model, dataset, tmp_path):
    for index, path in enumerate(reversed(dataset.paths)):
        shutil.copy(path, tmp_path / f"renamed {index}.jpg")
    training_paths = find_training_photos(model, tmp_path, CONTEXT)
    strip = build_patch_examples(model, [0], training_paths, CONTEXT)[0].crops
    patches = get_patch_description(model)
    original = Image.open(dataset.paths[patches.example_photos[0, 0]])
    expected = crop_square(original, patches.example_boxes[0, 0], strip.height)
    actual = np.asarray(extract_images(strip.uri)[0].convert("L"), float)[:, : strip.height]
    assert np.abs(actual - np.asarray(expected)).mean() < 4


def test_wrong_training_directory_raises_and_partial_one_warns(model, stripes, tmp_path):
    with pytest.raises(DataError, match="none of the files"):
        find_training_photos(model, write_meadows(tmp_path / "meadows"), CONTEXT)
    with pytest.warns(UserWarning, match="12 of the 36"):
        find_training_photos(model, stripes / "level", CONTEXT)
