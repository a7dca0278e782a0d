"""The training report: held-out mistakes and improbable labels."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from veduta import find_photos
from veduta.images.sources import PhotoSource
from veduta.model.cross_validation import HeldOutPredictions
from veduta.model.training import train_scene_model
from veduta.report.training import find_improbable_labels, write_training_report
from veduta.runtime.parallel import ExecutionContext

MARKUP = "<img src=x onerror=alert(1)>"


def build_stub_model(classes=("bog", "fen", "moor"), **training):
    """Return a model without `explain`, which the training report must not call."""
    return SimpleNamespace(classes=classes, training=training)


def build_held_out(photos, labels, probabilities):
    probabilities = np.array(probabilities).reshape(len(labels), -1 if len(labels) else 3)
    is_unsure = probabilities.max(axis=1) < 0.8
    return HeldOutPredictions(photos, np.array(labels, np.intp), probabilities, is_unsure)


def extract_section(text, section_id):
    return re.search(rf'<section[^>]* id="{section_id}">(.*?)</section>', text, re.DOTALL)[1]


@pytest.fixture
def render_report(page_path):
    def render_report(model, held_out):
        write_training_report(model, held_out, page_path, ExecutionContext())
        return page_path.read_text("utf-8")

    return render_report


@pytest.fixture
def held_out(stripes):
    """Rows 0 and 4 are correct, 1 is a narrow miss, and 2 and 3 have improbable labels."""
    probabilities = [[0.9, 0.1, 0], [0.4, 0.6, 0], [0.03, 0.97, 0], [0.5, 0, 0.5], [0, 1, 0]]
    return build_held_out(find_photos(stripes / "level")[:5], [0, 0, 0, 1, 1], probabilities)


def test_improbable_labels_are_listed_before_other_mistakes(render_report, held_out):
    assert find_improbable_labels(held_out).tolist() == [3, 2]
    text = render_report(build_stub_model(), held_out)
    assert re.findall(r"\d\d\.jpg", extract_section(text, "mislabelled")) == ["03.jpg", "02.jpg"]
    assert re.findall(r"\d\d\.jpg", extract_section(text, "mistakes")) == ["01.jpg"]
    assert extract_section(text, "mislabelled").count("data:image/jpeg") == 2
    assert (
        text.index('id="confusion"') < text.index('id="mislabelled"') < text.index('id="mistakes"')
    )


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        (
            {"held_out_accuracy": 0.812, "held_out_interval": [0.7, 0.9]},
            "likely 70% to 90%</dt><dd>81.2%",
        ),
        ({"held_out_accuracy": 0.812}, "over classes</dt><dd>81.2%"),
        ({"held_out_accuracy": None}, "too few photos to estimate"),
    ],
)
def test_accuracy_comes_from_the_training_record(render_report, held_out, training, expected):
    assert expected in render_report(build_stub_model(**training), held_out)


def test_untested_classes_are_listed(render_report, held_out):
    assert "1 class was not tested:</strong> moor." in render_report(build_stub_model(), held_out)
    text = render_report(build_stub_model(), build_held_out([], [], []))
    assert "no class was tested:</strong> bog, fen, moor." in text
    assert 'id="confusion"' not in text


def test_class_and_photo_names_are_escaped(render_report, held_out, tmp_path):
    held_out.photos[2] = tmp_path / f"{MARKUP}.jpg"
    text = render_report(build_stub_model((MARKUP, f"{MARKUP}2", f"{MARKUP}3")), held_out)
    assert "<img src=x" not in text
    assert "&lt;img src=x onerror=alert(1)&gt;.jpg" in extract_section(text, "mislabelled")
    assert "&lt;img" in extract_section(text, "untested")


@pytest.mark.slow
def test_every_class_card_has_training_crops(render_report, dataset):
    model, held_out = train_scene_model(PhotoSource.from_collection(dataset.paths), dataset.labels)
    cards = render_report(model, held_out).split('class="card class-card"')[1:]
    assert [re.search("<h3>(.*?)</h3>", card)[1] for card in cards] == list(model.classes)
    assert all("data:image/jpeg" in card.partition("</article>")[0] for card in cards)


@pytest.mark.slow
def test_page_size_is_bounded_for_many_photos(render_report, stripes):
    rng, photos = np.random.default_rng(0), (find_photos(stripes) * 600)[:20_000]
    probabilities = rng.dirichlet(np.full(100, 0.5), len(photos))
    held_out = build_held_out(photos, rng.integers(100, size=len(photos)), probabilities)
    text = render_report(build_stub_model(tuple(range(100))), held_out)
    assert len(text) < 15e6
    assert f"For {len(find_improbable_labels(held_out)):,} photos" in text
    assert "more are not listed" in extract_section(text, "mislabelled")
    assert "--json" not in text
