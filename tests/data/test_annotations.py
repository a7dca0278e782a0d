"""Annotation files: each format's encoding of one rectangle gives the same mask."""

import json

import numpy as np
import pytest
from veduta import DataError
from veduta.data.mask_pairing import pair_masks
from veduta.data.masks import Legend

# The photo is 20×10, and the rectangle covers its columns 0 to 4.
CORNERS = [[0, 0], [4, 0], [4, 9], [0, 9]]
IS_INSIDE = np.tile(np.arange(20) < 5, (10, 1))


def build_labelme(**shape):
    shapes = [{"label": "sky", **shape}]
    return {"shapes": shapes, "imagePath": "old.png", "imageWidth": 20, "imageHeight": 10}


def build_label_studio(kind, **region):
    value = {kind: ["sky"], **region}
    result = {"type": kind, "original_width": 20, "original_height": 10, "value": value}
    annotations = [{"id": 1, "result": [result]}, {"id": 2, "result": [], "was_cancelled": True}]
    return [{"data": {"image": "/data/upload/1/0a1b2c3d-a%20b.png"}, "annotations": annotations}]


def encode_brush():
    """Encode each row of `IS_INSIDE` as a run of 20 samples of 255, and one of 60 zeros."""
    bits = f"{800:032b}{7:05b}" + "0111" * 4 + f"100{19:08b}{255:08b}100{59:08b}{0:08b}" * 10
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def build_coco(segmentation):
    return {
        "images": [{"id": 3, "file_name": "images\\a b.png", "width": 20, "height": 10}],
        "categories": [{"id": 7, "name": "sky"}],
        "annotations": [{"image_id": 3, "category_id": 7, "segmentation": segmentation}],
    }


def build_cvat(tag, attributes):
    shape = f'<{tag} label="sky" {attributes}/>'
    return (
        f'<annotations><image name="a b.png" width="20" height="10">{shape}</image></annotations>'
    )


def read_labels(document, classes, directory):
    """Write `document` beside its photo, and return the labels that training would use."""
    (directory / "a b.png").touch()
    if isinstance(document, str):
        (directory / "a b.xml").write_text(document)
    else:
        (directory / "a b.json").write_text(json.dumps(document))
    (annotation,) = pair_masks([directory], directory)[0].values()
    return Legend.from_classes(classes).read_mask(annotation, "").labels


@pytest.mark.parametrize(
    "document",
    [
        build_labelme(points=CORNERS),
        build_labelme(points=[[4, 9], [0, 0]], shape_type="rectangle"),
        build_label_studio("polygonlabels", points=[[0, 0], [22, 0], [22, 99], [0, 99]]),
        build_label_studio("rectanglelabels", x=0, y=0, width=22, height=99),
        build_label_studio("rectanglelabels", x=22, y=0, width=50, height=44, rotation=90),
        build_label_studio("brushlabels", rle=encode_brush()),
        build_coco([np.ravel(CORNERS).tolist()]),
        build_coco({"size": [10, 20], "counts": [0, 50, 150]}),
        build_coco({"size": [10, 20], "counts": "0b1f4"}),
        build_cvat("polygon", 'points="0,0;4,0;4,9;0,9"'),
        build_cvat("box", 'xtl="0" ytl="0" xbr="4" ybr="9"'),
        build_cvat("mask", 'rle="0, 50" left="0" top="0" width="5" height="10"'),
    ],
)
def test_annotation_is_rasterised_over_background_or_unlabelled(document, tmp_path):
    labels = read_labels(document, "__ignore__,_background_,sky", tmp_path)
    np.testing.assert_array_equal(labels, IS_INSIDE)
    labels = read_labels(document, "sky,tree", tmp_path)
    np.testing.assert_array_equal(labels, np.where(IS_INSIDE, 0, 255))


@pytest.mark.parametrize(
    ("document", "expected_message"),
    [
        (build_labelme(points=CORNERS, label="sea"), "label 'sea', which is not one"),
        (build_labelme(points=CORNERS[:2]), "at least 3 points"),
        (build_labelme(), "lacks the field 'points'"),
        (build_label_studio("brushlabels", rle=encode_brush()[:20]), "truncated"),
        (build_coco({"size": [10, 20], "counts": [0, 10**12]}), "does not have 20×10 pixels"),
        ("<annotations>", "is invalid"),
        ({"other": []}, "no regions in a supported format"),
    ],
)
def test_invalid_annotation_raises_an_error_with_the_cause(document, expected_message, tmp_path):
    with pytest.raises(DataError, match=expected_message):
        read_labels(document, "sky,tree", tmp_path)
