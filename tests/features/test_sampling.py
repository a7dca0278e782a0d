import numpy as np
import pytest
import veduta
from veduta.features import sampling
from veduta.features.preprocessing import PhotoLoader
from veduta.images.sources import PhotoSource
from veduta.runtime.parallel import ExecutionContext

# Each photo's grey level is its index.
PHOTOS = [np.full((16, 16), index, np.uint8) for index in range(40)]


def load_sample(photos, **arguments):
    loader = PhotoLoader(veduta.Preprocessing(area=64 * 64, levels=1))
    source, rng = PhotoSource.from_collection(photos), np.random.default_rng(0)
    return sampling.load_sample(source, loader, ExecutionContext(1), rng, **arguments)


def test_load_sample_balances_classes_within_the_encoder_fit_mask(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_PHOTOS", 10)
    labels, mask = (np.arange(40) < 10).astype(np.intp), np.arange(40) % 2 == 0
    sample = load_sample(PHOTOS, labels=labels, encoder_fit_mask=mask)
    assert np.bincount(sample.labels).tolist() == [5, 5]
    assert mask[sample.photo_indices].all()


def test_load_sample_skips_unreadable_photos_and_keeps_source_indices():
    sample = load_sample([*PHOTOS[:2], b"not a photo", *PHOTOS[3:6]])
    assert sorted(sample.photo_indices) == [0, 1, 3, 4, 5]
    assert [photo.copy_pixels().max() for photo in sample.photos] == sample.photo_indices.tolist()
    with pytest.raises(veduta.DataError, match="no photo can be read"):
        load_sample([b"not a photo"])
