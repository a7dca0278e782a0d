"""The index file: its validation, and its region names."""

import numpy as np
import pytest
from support.photo_library import QUERIES, write_library
from veduta import DataError, ModelFileError, SceneIndex, _native, find_photos, load_regions


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    directory = write_library(tmp_path_factory.mktemp("library"))
    SceneIndex.build(find_photos(directory)).save(directory / "index")
    return directory


@pytest.fixture
def fields(library):
    return _native.Document.open(library / "index", ["scene index"]).get()


def load_fields(fields, library):
    (library / "edited").write_bytes(_native.Document(fields).to_bytes())
    return SceneIndex.load(library / "edited")


def generate_invalid_arrays(array):
    """Yield other dtypes, other shapes, and out-of-range values."""
    for dtype in np.int8, np.uint8, np.uint16, np.int32, np.int64, np.float16, np.float32:
        if dtype != array.dtype:
            yield np.zeros(array.shape, dtype)
    yield from (array[:0], array[:-1], array[None], array[..., :0])
    if array.dtype.kind == "f":
        yield from (np.full_like(array, value) for value in (np.nan, np.finfo(array.dtype).max))
    elif array.dtype != np.int64:
        limits, modified = np.iinfo(array.dtype), array.copy()
        modified.flat[-1] = limits.min or limits.max
        yield modified


@pytest.mark.slow
def test_load_rejects_every_invalid_field(fields, library):
    edits = [(fields, "features", None), (fields, "region_names", ["sky"])]
    for parent in fields, fields["embedding"], fields["catalogue"]:
        for key, array in parent.items():
            if isinstance(array, np.ndarray):
                edits += [(parent, key, value) for value in generate_invalid_arrays(array)]
    for parent, key, value in edits:
        original, parent[key] = parent[key], value
        with pytest.raises(ModelFileError):
            load_fields(fields, library)
        parent[key] = original


def test_file_without_region_names_has_the_original_regions(fields, library):
    assert fields.pop("region_names") == load_regions().classes
    expected = "sky", "tree", "road", "grass", "water", "building", "mountain", "foreground"
    assert load_fields(fields, library).embedding.region_names == expected


def test_region_columns_follow_the_recorded_names(fields, library):
    expected = load_fields(fields, library).add(QUERIES)
    fields["region_names"] = fields["region_names"][::-1]
    fields["region_shares"] = fields["region_shares"][:, ::-1]
    actual = load_fields(fields, library).add(QUERIES)
    for name in fields["region_names"]:
        np.testing.assert_array_equal(actual.concept_share(name), expected.concept_share(name))


@pytest.mark.filterwarnings("error")
def test_index_with_other_regions_is_searched_but_not_extended(fields, library):
    fields["region_names"] = ["snow", *fields["region_names"][1:]]
    index = load_fields(fields, library)
    np.testing.assert_array_equal(index.concept_share("snow"), fields["region_shares"][:, 0] / 255)
    (path := library / "bars/0.bmp").touch()
    assert index.search(path, k=1)[0].path == path
    with pytest.raises(DataError, match="build it again"):
        index.add(QUERIES)


def test_region_search_excludes_unfamiliar_photos(fields, library):
    expected = [result.unfamiliar for result in load_regions().shares(QUERIES)]
    flags = fields["region_unfamiliar"] = np.uint8(np.arange(len(fields["vectors"])) % 2)
    index = load_fields(fields, library)
    assert index.add(QUERIES).region_unfamiliar.tolist() == [*flags, *expected]
    for photo in None, QUERIES[0]:
        with pytest.warns(UserWarning, match=rf"unfamiliar .*\({flags.sum()} of {len(flags)}\)"):
            matches = index.search(photo, 999, concepts={"sky": 0})
        assert {match.row for match in matches} == set(np.flatnonzero(flags == 0))
    assert len(index.search(k=999, concepts={"1": 0})) == len(index)


def test_file_without_flags_ranks_every_photo_with_a_warning(fields, library):
    del fields["region_unfamiliar"]
    load_fields(fields, library).save(library / "saved")
    index = SceneIndex.load(library / "saved")
    with pytest.warns(UserWarning, match="build it again"):
        assert len(index.search(k=999, concepts={"sky": 0})) == len(index)
