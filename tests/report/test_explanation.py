"""The explanation report, and an explanation's display in a notebook."""

import html
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.reports import (
    BACKBONE_LIKE_PRESET,
    extract_images,
    get_patch_description,
    write_meadows,
)
from veduta import SceneClassifier, explanation_report, read_image


def test_binary_model_has_no_margin_map(dataset, page_path):
    classifier = SceneClassifier("fast").fit(dataset.paths[:24], dataset.labels[:24])
    explanation_report(classifier, dataset.paths[:1], page_path)
    text = page_path.read_text("utf-8")
    assert "How the score adds up" in text
    assert len(extract_images(text)) == 2


@pytest.mark.slow
def test_other_matches_are_distinct_and_lie_on_the_detected_pattern(model, dataset):
    level, upright = (read_image(dataset.paths[index]) for index in (0, -1))
    photo = model.loader.open_photo(np.hstack([level, upright]))
    is_upright = get_patch_description(model).classes == model.classes.index("upright")
    boxes = model.extractor.find_matches(photo.native, int(np.flatnonzero(is_upright)[0]), 4)
    assert len(np.unique(boxes, axis=0)) == len(boxes) > 1
    assert (boxes[:, [0, 2]].mean(axis=1) >= 0.5).all()


@pytest.mark.slow
def test_concept_panel_is_collapsed_unless_concepts_contribute_much(model, dataset, page_path):
    preset = replace(BACKBONE_LIKE_PRESET, parts=BACKBONE_LIKE_PRESET.parts[1:])
    concepts_only = SceneClassifier(preset).fit(dataset.paths[::2], dataset.labels[::2])
    for explained_model, is_open in (model, False), (concepts_only, True):
        explanation_report(explained_model, dataset.paths[:1], page_path)
        assert ('class="panel" open' in page_path.read_text("utf-8")) == is_open


def test_greyscale_model_shows_photo_upright_in_colour_without_metadata(model, page_path, tmp_path):
    exif = Image.Exif()
    exif[274], exif[271] = 6, "Secret Camera"
    photo = write_meadows(tmp_path / "private") / "photo.jpg"
    Image.open(photo.with_name("2.png")).resize((300, 200)).save(photo, exif=exif, comment="Secret")
    assert model.loader.preprocessing.grey
    explanation_report(model, [photo], page_path)
    text = page_path.read_text("utf-8")
    [thumbnail] = (image for image in extract_images(text) if image.format == "JPEG")
    assert np.abs(np.asarray(thumbnail, float) - read_image(photo)).mean() < 8
    assert not thumbnail.getexif()
    assert "comment" not in thumbnail.info
    assert "private" not in text


def test_notebook_html_names_both_compared_classes(model, dataset):
    explanation = model.explain(read_image(dataset.paths[0]), "upright", versus="level")
    assert "for upright over level" in html.unescape(explanation._repr_html_())


@pytest.mark.parametrize("shape", [(1, 1), (40, 900), (64, 64, 3)])
def test_report_and_figure_accept_a_uniform_photo(shape, model, page_path, tmp_path):
    photo = np.full(shape, 90, np.uint8)
    assert explanation_report(model, [photo], page_path) == 1
    model.explain(photo).save_png(tmp_path / "figure.png")
