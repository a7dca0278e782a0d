"""`SceneIndex`: building and searching."""

import doctest
import shutil

import numpy as np
import pytest
import veduta
from support.patterns import get_fitted_classifier
from support.photo_library import (
    FILE_CHANGES,
    LABELS,
    PHOTOS,
    QUERIES,
    QUERY_LABELS,
    build_index,
    write_library,
)
from veduta import SceneIndex, find_photos


@pytest.fixture(scope="module")
def index():
    return SceneIndex.build(PHOTOS)


@pytest.fixture
def library(tmp_path):
    return write_library(tmp_path / "library")


@pytest.mark.parametrize("preset", [None, "default", "fast", "perina2010"])
@pytest.mark.slow
def test_nearest_matches_have_the_class_of_the_query(preset, index):
    index = SceneIndex.build(PHOTOS, get_fitted_classifier(preset)) if preset else index
    for query, label in zip(QUERIES, QUERY_LABELS, strict=True):
        matches = index.search(query, k=4)
        # Without labels, a pattern is similar only to those with nearly the same period.
        count = 4 if preset else 2
        assert [LABELS[match.row] for match in matches[:count]] == [label] * count
        assert matches == sorted(matches, key=lambda match: -match.similarity)


def test_indexed_photo_is_its_own_best_match(index):
    matches = index.search(PHOTOS[5], k=1000)
    assert (matches[0].row, matches[0].similarity) == (5, pytest.approx(1))
    assert len(matches) == len(PHOTOS)


def test_concepts_filter_and_rank_by_area_fraction(index):
    name = index.concept_names[index.concept_sectors[0].argmax()]
    fractions = index.concept_share(name)
    matches = index.search(k=99, concepts={name: fractions[0]})
    rows = {match.row for match in matches}
    assert rows == set(np.flatnonzero(fractions >= fractions[0]))
    assert 0 < len(matches) < len(PHOTOS) and matches[0].similarity == fractions.max()
    filtered_matches = index.search(QUERIES[1], 99, concepts={name: fractions[0]})
    assert {match.row for match in filtered_matches} == rows
    with pytest.raises(ValueError, match="no concept 'lava'"):
        index.search(concepts={"lava": 0.1})


@pytest.mark.slow
def test_bgr_arrays_give_the_same_index_as_rgb(index):
    bgr_photos = [photo[..., ::-1] for photo in PHOTOS]
    bgr_index = SceneIndex.build(bgr_photos, channel_order="bgr")
    bgr_index = bgr_index.add(bgr_photos[:1], channel_order="bgr")
    np.testing.assert_array_equal(bgr_index.vectors, [*index.vectors, index.vectors[0]])
    assert index.search(bgr_photos[3], channel_order="bgr") == index.search(PHOTOS[3])


def test_docstring_example_passes(stripes, stripes_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"veduta": veduta, "photos": find_photos(stripes), "model": veduta.load(stripes_model)}
    example = doctest.DocTestParser().get_doctest(SceneIndex.__doc__, names, "index", None, 0)
    assert doctest.DocTestRunner().run(example) == (0, 4)


@pytest.mark.parametrize("change", ["renamed", "deleted", "directory deleted", "overwritten"])
def test_search_excludes_deleted_and_modified_files(change, library):
    index = build_index(library)
    query = veduta.read_image(library / "bars/0.bmp")
    stale_paths = set(find_photos(library / ("bars" if "directory" in change else "bars/0.bmp")))
    expected = [match for match in index.search(query, 99) if match.path not in stale_paths][:5]
    FILE_CHANGES[change](library)
    with pytest.warns(UserWarning, match=r"0\.bmp.*--add"):
        assert index.search(query, 5) == expected


@pytest.mark.filterwarnings("error")
def test_search_works_without_the_photos_and_with_copies_of_them(library, tmp_path):
    build_index(library).save(library / "index")
    expected = [match.row for match in SceneIndex.load(library / "index").search(QUERIES[0])]
    shutil.copytree(library, tmp_path / "copy", copy_function=shutil.copy)
    shutil.copy(library / "index", tmp_path)
    for path in tmp_path / "copy/index", tmp_path / "index":
        assert [match.row for match in SceneIndex.load(path).search(QUERIES[0])] == expected
