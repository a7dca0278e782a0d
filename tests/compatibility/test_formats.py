"""Files that a release wrote open whole, and give the results that it recorded.

Each subdirectory of formats/ holds one format version's files. formats/generate.py wrote them.
"""

import json
from pathlib import Path

import pytest
import veduta
from support import file_results

FORMATS_DIRECTORY = Path(__file__).parent / "formats"


def list_fixtures(key):
    """Return `(path, expected)` for each file whose recorded results include `key`."""
    return [
        pytest.param(path.with_name(f"{name}.veduta"), expected, id=f"{path.parent.name}/{name}")
        for path in sorted(FORMATS_DIRECTORY.glob("*/results.json"))
        for name, expected in json.loads(path.read_text()).items()
        if key in expected
    ]


def list_scenarios():
    return [
        pytest.param(path.with_suffix(".tar.xz"), name, expected, id=f"{path.parent.name}/{name}")
        for path in sorted(FORMATS_DIRECTORY.glob("*/workspace.json"))
        for name, expected in json.loads(path.read_text()).items()
    ]


def assert_results_match(actual, expected, location="results"):
    """Compare JSON-like trees, with floats to within 0.001 and keys in the same order."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), location
        for key, value in expected.items():
            assert_results_match(actual[key], value, f"{location}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_results_match(actual[index], value, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=1.001e-3), location
    else:
        assert actual == expected, location


def assert_recorded_results_match(actual, expected):
    """Older fixtures record only some of the keys in `actual`."""
    assert_results_match({key: actual[key] for key in expected}, expected)


@pytest.fixture(params=["original", "saved again"])
def load_fixture(request, tmp_path):
    def load_file(load, path):
        if request.param == "saved again":
            load(path).save(path := tmp_path / "saved")
        return load(path)

    return load_file


@pytest.mark.parametrize(("path", "expected"), list_fixtures("scores"))
def test_scene_model_gives_recorded_results(path, expected, load_fixture):
    model = load_fixture(veduta.load, path)
    assert_recorded_results_match(file_results.describe_scene_model(model), expected)


@pytest.mark.parametrize(("path", "expected"), list_fixtures("salience"))
def test_concept_model_gives_recorded_results(path, expected, load_fixture):
    model = load_fixture(veduta.load_concepts, path)
    assert_recorded_results_match(file_results.describe_concept_model(model), expected)


@pytest.mark.parametrize(("path", "expected"), list_fixtures("strengths"))
def test_contour_model_gives_recorded_results(path, expected, load_fixture):
    model = load_fixture(lambda path: veduta.SketchTokens(model=path).fit([]).model_, path)
    assert_recorded_results_match(file_results.describe_contour_model(model), expected)


@pytest.mark.parametrize(("path", "expected"), list_fixtures("regions"))
def test_region_model_gives_recorded_results(path, expected, load_fixture):
    model = load_fixture(veduta.load_regions, path)
    assert_recorded_results_match(file_results.describe_region_model(model), expected)


@pytest.mark.parametrize(("path", "expected"), list_fixtures("similarities"))
def test_index_gives_recorded_results(path, expected, load_fixture):
    index = load_fixture(veduta.SceneIndex.load, path)
    actual = file_results.describe_index(index, path.parent.resolve())
    assert_recorded_results_match(actual, expected)


@pytest.mark.parametrize(("archive_path", "name", "expected"), list_scenarios())
@pytest.mark.slow
def test_workspace_scenario_gives_recorded_results(archive_path, name, expected, tmp_path):
    assert_results_match(file_results.run_scenario(name, archive_path, tmp_path), expected)
