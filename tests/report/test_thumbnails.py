from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.reports import extract_images
from veduta.report import thumbnails
from veduta.runtime.parallel import ExecutionContext


@pytest.mark.slow
def test_overlay_is_orange_for_positive_and_blue_for_negative_evidence(model, dataset):
    boxes = np.float32([[0, 0, 0.5, 0.25], [0.5, 0.75, 1, 1]])
    explanation = replace(model.explain(dataset.paths[0]), boxes=boxes, amounts=np.float32([2, -1]))
    embedded = thumbnails.embed_image(thumbnails.draw_evidence_overlay(explanation), "PNG")
    overlay = extract_images(embedded.uri)[0].convert("RGBA")
    positive, negative, neutral = map(overlay.getpixel, [(10, 5), (60, 66), (10, 40)])
    assert positive[:3] == thumbnails.POSITIVE_COLOUR
    assert negative[:3] == thumbnails.NEGATIVE_COLOUR
    assert neutral[3] == 0
    assert positive[3] == pytest.approx(2 * negative[3], rel=0.05)


def test_crop_strips_keep_example_order_and_replace_unreadable_photos(tmp_path):
    photos = {
        0: np.full((9, 9), 20, np.uint8),
        5: np.full((9, 9), 120, np.uint8),
        7: tmp_path / "x",
    }
    box = np.float32([0, 0, 1, 1])
    examples = {1: [(0, box), (5, box)], 2: [(7, box), (5, box), (0, box)], 3: []}
    draw_crop = partial(thumbnails.crop_square, side=16)
    strips = thumbnails.embed_crop_strips(examples, draw_crop, photos, ExecutionContext(2))
    assert strips.keys() == {1, 2}
    for key, expected in (1, [20, 120]), (2, [200, 120, 20]):
        centres = np.asarray(extract_images(strips[key].uri)[0], int)[8, 8::16, 0]
        np.testing.assert_allclose(centres, expected, atol=2)
