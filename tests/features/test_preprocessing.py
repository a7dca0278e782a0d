from dataclasses import fields

import numpy as np
import pytest
import veduta
from support.patterns import generate_patterns
from veduta.features.feature_maps import HistogramGridSpec
from veduta.features.preprocessing import PhotoLoader
from veduta.images.sources import PhotoSource
from veduta.runtime.parallel import ExecutionContext

PHOTOS, _ = generate_patterns(4)
LOADER = PhotoLoader(veduta.Preprocessing(area=64 * 64, levels=1))
compute_grids = HistogramGridSpec(2).compute_grids


def test_preprocessing_serialises_every_field():
    preprocessing = veduta.Preprocessing(
        9000, False, 2, 1, True, True, [(0, 0, 0.5, 0.5)], True, True, (8, 9), 4095
    )
    assert list(preprocessing.to_fields()) == [field.name for field in fields(preprocessing)]
    assert veduta.Preprocessing(**preprocessing.to_fields()) == preprocessing


@pytest.mark.parametrize("name", ["area", "levels", "per_octave"])
def test_preprocessing_rejects_an_empty_pyramid(name):
    with pytest.raises(ValueError, match=f"{name} is 0"):
        veduta.Preprocessing(**{name: 0})


def test_map_batches_matches_load_batch_and_yields_errors_in_order():
    source = PhotoSource.from_collection([*PHOTOS[:3], b"not a photo", *PHOTOS[3:]])
    results = list(LOADER.map_batches(compute_grids, source, ExecutionContext(2)))
    assert isinstance(results.pop(3), veduta.PhotoError)
    np.testing.assert_array_equal(results, compute_grids(LOADER.load_batch(PHOTOS)))
