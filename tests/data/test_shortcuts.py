"""Detection of watermarks and file attributes that separate classes."""

import pickle

import numpy as np
import pytest
from support.watermarked_scenes import (
    CLASSES,
    PHOTO_COUNT,
    PHOTOS_PER_CLASS,
    WATERMARKS,
    encode_image,
    generate_scene,
    generate_scenes,
)
from veduta import read_labelled
from veduta.data.scan import scan_photos
from veduta.images.sources import PhotoSource
from veduta.runtime.parallel import ExecutionContext


def scan_list(photos):
    return scan_photos(PhotoSource.from_collection(photos), ExecutionContext(1))


def detect_shortcuts(photos, ignore=()):
    labels = np.arange(len(photos)) // PHOTOS_PER_CLASS
    return scan_list(photos).find_shortcuts(labels, CLASSES, ignore)


@pytest.mark.parametrize("watermark", WATERMARKS)
@pytest.mark.slow
def test_watermark_is_reported_with_boxes_that_cover_it(watermark):
    photos = generate_scenes(watermark)
    (shortcut,) = detect_shortcuts(photos)
    assert (shortcut.kind, shortcut.classes) == ("region", ("bog",))
    assert "'bog'" in shortcut.message
    expected_box_count = 4 if watermark == "border" else 1
    assert shortcut.message.count("--ignore") == len(shortcut.boxes) == expected_box_count
    for photo, original in zip(photos, generate_scenes(), strict=True):
        is_changed = (np.asarray(photo) != np.asarray(original)).any(axis=2)
        for box in shortcut.boxes:
            left, top, right, bottom = np.rint(np.tile(photo.size, 2) * box).astype(int)
            is_changed[top:bottom, left:right] = False
        assert not is_changed.any()
    assert sum((box[2] - box[0]) * (box[3] - box[1]) for box in shortcut.boxes) < 0.35
    assert detect_shortcuts(photos, shortcut.boxes) == []
    assert detect_shortcuts(photos, [(0.4, 0.4, 0.6, 0.6)]) == [shortcut]


@pytest.mark.parametrize("watermark", WATERMARKS)
@pytest.mark.slow
def test_watermark_on_every_class_is_not_a_shortcut(watermark):
    assert detect_shortcuts(generate_scenes(watermark, range(PHOTO_COUNT))) == []


@pytest.mark.parametrize(
    ("marked_rows", "expected_classes"),
    [(range(10), ("bog",)), (range(PHOTOS_PER_CLASS, PHOTO_COUNT), ("fen", "moor"))],
)
def test_watermark_on_part_of_a_class_or_on_several_is_one_shortcut(marked_rows, expected_classes):
    shortcuts = detect_shortcuts(generate_scenes("bar", marked_rows))
    assert [shortcut.classes for shortcut in shortcuts] == [expected_classes]


def test_fixed_camera_view_is_not_a_watermark():
    rng = np.random.default_rng(0)
    views = np.repeat([np.asarray(generate_scene(rng)) for _ in CLASSES], PHOTOS_PER_CLASS, axis=0)
    assert detect_shortcuts(list(rng.normal(views, 5).clip(0, 255).astype(np.uint8))) == []


@pytest.mark.parametrize("class_count", [1, 2, 10, 60, 300])
@pytest.mark.slow
def test_random_labels_have_no_shortcuts(class_count):
    rng = np.random.default_rng(class_count)
    images = generate_scenes("bar", range(90), 300)
    scan = scan_list([encode_image(image, quality=int(rng.choice([60, 90]))) for image in images])
    for _ in range(5):
        assert scan.find_shortcuts(rng.permutation(300) % class_count, range(class_count)) == []


def test_scene8_has_no_shortcuts(data):
    dataset = read_labelled(data("scene8/train"))
    classes, labels = np.unique(dataset.labels, return_inverse=True)
    assert scan_list(dataset.paths).find_shortcuts(labels, classes) == []


@pytest.mark.parametrize(
    ("encode_first_class", "kind", "expected_text"),
    [
        (lambda image, _: encode_image(image.resize((300, 200))), "size", "are 300 x 200 pixels"),
        (lambda image, row: encode_image(image.resize((900 + row, 700))), "size", "megapixels"),
        (lambda image, _: encode_image(image, quality=40), "quality", "have JPEG quality 40"),
        (lambda image, _: encode_image(image, "PNG"), "quality", "are not JPEGs"),
        (lambda image, _: encode_image(image, camera=("Acme", "T1")), "camera", "camera 'Acme T1'"),
    ],
)
@pytest.mark.slow
def test_file_attribute_of_one_class_is_reported(encode_first_class, kind, expected_text):
    photos = [
        encode_first_class(image, row) if row < PHOTOS_PER_CLASS else encode_image(image)
        for row, image in enumerate(generate_scenes())
    ]
    (shortcut,) = detect_shortcuts(photos)
    assert (shortcut.kind, shortcut.classes, shortcut.boxes) == (kind, ("bog",), ())
    assert expected_text in shortcut.message


def test_quality_that_varies_within_classes_is_split_by_a_threshold():
    photos = [
        encode_image(image, quality=row % 5 + (50 if row < PHOTOS_PER_CLASS else 90))
        for row, image in enumerate(generate_scenes())
    ]
    (shortcut,) = detect_shortcuts(photos)
    assert "quality under 72" in shortcut.message


def test_single_outlier_is_not_a_shortcut():
    photos = list(map(encode_image, generate_scenes(count=2 * PHOTOS_PER_CLASS)))
    outlier = encode_image(generate_scenes(count=1)[0], "PNG")
    assert detect_shortcuts([*photos, outlier]) == []


def test_pickled_scan_of_photos_without_files_reports_only_regions():
    converters = [np.asarray, lambda image: image.convert("L"), encode_image]
    labels = np.arange(PHOTO_COUNT) // PHOTOS_PER_CLASS
    images = generate_scenes("bar")
    photos = [converters[label](image) for label, image in zip(labels, images, strict=True)]
    scan = pickle.loads(pickle.dumps(scan_list(photos)))
    assert [shortcut.kind for shortcut in scan.find_shortcuts(labels, CLASSES)] == ["region"]


@pytest.mark.parametrize("shape", [(1, 1), (1, 500, 3), (700, 2, 3)])
def test_tiny_and_narrow_photos_have_no_shortcuts(shape):
    assert detect_shortcuts([np.zeros(shape, np.uint8)] * 2 * PHOTOS_PER_CLASS) == []
