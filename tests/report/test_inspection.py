import pytest
import veduta
from support.reports import BACKBONE_LIKE_PRESET, extract_images, get_patch_description


@pytest.mark.parametrize(
    "preset", [*veduta.PRESETS.values(), BACKBONE_LIKE_PRESET], ids=lambda preset: preset.name
)
@pytest.mark.slow
def test_reports_show_exactly_the_encoders_of_the_preset(preset, dataset, stripes, page_path):
    paths, labels = dataset.paths[::2], dataset.labels[::2]
    model = veduta.SceneClassifier(preset).fit(paths, labels).model_
    has_patches = bool(get_patch_description(model))
    has_concepts = bool(model.extractor.vocabularies)

    veduta.explanation_report(model, dataset.paths[1:2], page_path)
    text = page_path.read_text("utf-8")
    assert ('class="patch ' in text) == ("--training-photos" in text) == has_patches
    assert ("What the background is made of" in text) == has_concepts
    assert "Why not" in text

    veduta.model_report(model, page_path)
    text = page_path.read_text("utf-8")
    assert ("--training-photos" in text) == (has_patches or has_concepts)
    assert all(image.format == "PNG" for image in extract_images(text))
    assert bool(extract_images(text)) == (has_patches and preset is not BACKBONE_LIKE_PRESET)

    veduta.model_report(model, page_path, training_photos=stripes)
    images = extract_images(page_path.read_text("utf-8"))
    assert any(image.format == "JPEG" for image in images) == (has_patches or has_concepts)

    veduta.evaluation_report(veduta.evaluate(model, paths, labels[::-1]), page_path)
    assert 'class="card mistake"' in page_path.read_text("utf-8")
