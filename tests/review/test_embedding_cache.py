"""The review's cache of embeddings."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import veduta
from veduta.images import loading
from veduta.review import embedding_cache
from veduta.search.store import EmbeddingStore


def test_reopening_decodes_only_new_photos(review, monkeypatch):
    for path in review.suggest(6):
        review.label(path, path.parent.name)
    shutil.copy("photos/level/00.jpg", "photos/level/new.jpg")
    load_photo, decoded_names = loading.load_photo, []

    def record_and_load(photo, *arguments):
        decoded_names.append(photo.name)
        return load_photo(photo, *arguments)

    monkeypatch.setattr(loading, "load_photo", record_and_load)
    reopened = veduta.Review("photos", "labels.csv")
    assert decoded_names == ["new.jpg"] and reopened.guesses().items() > review.guesses().items()


def test_unchanged_cache_is_not_rewritten(review):
    expected = (review.cache_directory / "index").stat().st_ino
    veduta.Review("photos", "labels.csv")
    assert (review.cache_directory / "index").stat().st_ino == expected


@pytest.mark.slow
def test_labels_from_the_preview_apply_to_the_full_embedding(review, monkeypatch):
    settings = replace(embedding_cache._PREVIEW_SETTINGS, sample_size=15)
    monkeypatch.setattr(embedding_cache, "_PREVIEW_SETTINGS", settings)
    review = veduta.Review("photos", "early.csv", wait=False)
    encoded_counts = review.encode()
    assert next(encoded_counts) == 15 and not review.is_encoded
    for path in review.suggest(12):
        review.label(path, path.parent.name)
    assert list(encoded_counts) == [36]
    assert np.mean([path.parent.name == name for path, name in review.guesses().items()]) > 0.9


@pytest.mark.filterwarnings("ignore:skipping")
def test_ignored_boxes_apply_when_most_photos_are_unreadable(review):
    broken_paths = [Path(f"photos/broken-{index}.jpg") for index in range(5)]
    for path in broken_paths:
        path.write_text("no photo")
    review = veduta.Review([*review.photos[:4], *broken_paths], "other.csv", wait=False)
    review.ignore((0, 0, 0.5, 0.5))
    assert list(review.encode()) == [4]
    embedding = EmbeddingStore.load(review.cache_directory / "index").embedding
    assert embedding.extractor.loader.preprocessing.ignore == review.ignored
