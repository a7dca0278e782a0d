"""Distillation from Python, with a tiny network that recognises colours."""

import numpy as np
import pytest
import veduta
from support.tiny_siglip import generate_swatch
from veduta.model.distillation import load_student_checkpoint, save_student_checkpoint

CLASSES = ["red", "green", "blue"]

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("error")
def test_student_skips_unreadable_photos_and_its_checkpoint_restores_the_file(
    siglip_directory, tmp_path
):
    rng = np.random.default_rng(0)
    photos = [generate_swatch(name, rng) for name in CLASSES * 130] + [b"not a photo"] * 30
    model = veduta.learn_from_words(photos, CLASSES, backbone=siglip_directory)
    assert model.is_cascade and 170 < model.training["photos"] < 200
    assert len(model.training_digests) == model.training["photos"]
    save_student_checkpoint(model, path := tmp_path / "student")
    assert not veduta.load(path).loader.networks
    descriptions = dict(zip(CLASSES, model.training["words"], strict=True))
    restored = load_student_checkpoint(path, descriptions, siglip_directory, 1)
    assert restored.document.to_bytes() == model.document.to_bytes()

    teacher = model.without_hand_over()
    assert teacher.digest != model.digest and not teacher.is_cascade
    save_student_checkpoint(teacher, path)
    assert not path.exists()


def test_large_collection_without_a_readable_photo_is_rejected(siglip_directory):
    with pytest.raises(veduta.DataError, match="no photo could be read"):
        veduta.learn_from_words([b"not a photo"] * 400, CLASSES, backbone=siglip_directory)
