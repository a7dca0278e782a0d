"""The catalogue of a very large index."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.patterns import get_fitted_classifier
from support.photo_library import PHOTOS
from veduta import SceneIndex
from veduta.search import catalogue
from veduta.search.catalogue import Catalogue, PackedStrings

LONG_NAME = "survey" * 11


def repeat_first_row(index, row_count, root):
    """Put each copy in its own directory, whose names together exceed a file's header limit."""
    directories = (f"{root}/./{LONG_NAME}/{row:07}" for row in range(row_count))
    rows = np.zeros(row_count, int)
    return replace(
        index,
        catalogue=Catalogue(
            Path(),
            PackedStrings.from_strings(directories),
            np.arange(row_count, dtype=np.uint32),
            PackedStrings.from_strings(["0.jpg"] * row_count),
            np.ones((row_count, 2), np.int64),
        ),
        vectors=index.vectors[rows],
        concept_sectors=index.concept_sectors[rows],
        region_shares=index.region_shares[rows],
        region_unfamiliar=index.region_unfamiliar[rows],
    )


@pytest.mark.slow
def test_many_directories_load_compactly_and_a_search_stats_few_files(tmp_path, monkeypatch):
    small_index = SceneIndex.build(PHOTOS[:2], get_fitted_classifier("fast"))
    repeat_first_row(small_index, 1_500_000, tmp_path / "drive").save(tmp_path / "index")
    tracemalloc.start()
    index = SceneIndex.load(tmp_path / "index")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 3 * (tmp_path / "index").stat().st_size
    last_path = index.catalogue.get_record(1_499_999).path
    assert last_path == tmp_path / f"drive/{LONG_NAME}/1499999/0.jpg"
    calls, stat_file = [], catalogue.stat_file
    monkeypatch.setattr(catalogue, "stat_file", lambda path: calls.append(path) or stat_file(path))
    assert [match.row for match in index.search(PHOTOS[0], 3)] == [0, 1, 2]
    assert len(calls) <= 1003
    (tmp_path / "index").unlink()
