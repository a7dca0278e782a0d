import os
from pathlib import Path

import pytest
from support.label_sources import create_files
from support.stub_model import run_predict, write_stub_photos
from veduta.data.labels import read_labelled
from veduta.files.derivatives import MAP_MANIFEST_NAME, record_maps
from veduta.files.discovery import find_photos, list_images
from veduta.runtime.errors import DataError


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())


def find_names(paths=".", **options):
    return [path.as_posix() for path in find_photos(paths, **options)]


def test_sidecars_are_skipped_despite_their_tiff_signature():
    for name in "a.tif", "a.tif.ovr", "a.tif.MSK", "a.tif.msk.ovr", "no_suffix":
        Path(name).write_bytes(b"II*\0" + bytes(40))
    assert find_names() == ["a.tif", "no_suffix"]


def test_only_the_originals_of_photo_libraries_are_listed():
    expected = ["a.photoslibrary/originals/A/1.jpg", "b.aplibrary/Masters/2.jpg", "resources/3.jpg"]
    previews = "a.photoslibrary/resources/1.jpg", "b.aplibrary/Previews/2.jpg", "c.lrdata/0/3.dng"
    create_files(Path(), *expected, *previews)
    assert find_names() == expected
    assert find_names("a.photoslibrary") == expected[:1]


def test_videos_and_other_media_are_counted_once_over_all_classes():
    create_files(Path(), "a/1.jpg", "a/1.MOV", "b/2.jpg", "b/2.mp4", "b/plan.pdf", "b/notes.txt")
    with pytest.warns(UserWarning) as caught:
        read_labelled(".")
    assert [str(warning.message) for warning in caught] == [
        f"left out videos (2, such as {Path('a/1.MOV')})",
        f"left out other unsupported media (1, such as {Path('b/plan.pdf')})",
    ]


@pytest.mark.parametrize(
    ("pattern", "expected_stems"),
    [
        ("*.PNG", "acd"), ("raw", "ab"), ("raw/", "ab"), ("./in/raw", "abd"), ("x/raw", "abc"),
        ("in/*.jpg", "bcd"), ("in/**/*.jpg", "b"), ("aw", "abcd"), (["a.*", "x"], "bc"),
    ],
)  # fmt: skip
def test_exclude_matches_the_last_components_of_a_path(pattern, expected_stems):
    create_files(Path("in"), "a.jpg", "b.png", "raw/c.jpg", "x/raw/d.jpg")
    stems = "".join(path.stem for path in find_photos("in", exclude=pattern))
    assert stems == expected_stems
    assert len(find_photos("in")) == 4


def test_exclude_ignores_the_parents_of_the_search_path_and_rejects_an_empty_pattern():
    create_files(Path(), "raw/in/a.jpg")
    assert find_names("raw/in", exclude="raw") == ["raw/in/a.jpg"]
    with pytest.raises(DataError, match="pattern '' is empty"):
        find_photos("raw", exclude="")


@pytest.mark.parametrize("output_directory", [Path("in"), Path("in/maps")])
def test_maps_are_skipped_beside_their_photos(output_directory):
    photo, _, first_map, second_map = create_files(
        Path(), "in/a.jpg", "in/c.png", output_directory / "a.png", output_directory / "b.png"
    )
    record_maps(output_directory, {Path("in/b.jpg"): second_map})
    record_maps(output_directory, {photo: first_map})
    with (output_directory / MAP_MANIFEST_NAME).open("ab") as manifest:
        manifest.write(b'\xff\n[]\n{"file": 1}')
    with pytest.warns(UserWarning, match=r"that veduta wrote \(2,"):
        assert find_names("in") == ["in/a.jpg", "in/c.png"]
    assert first_map in list_images(Path("in")) and find_photos(first_map) == [first_map]


def test_map_directory_is_listed_on_request_and_is_never_a_class():
    photo, _, map_path = create_files(Path(), "bog/a.jpg", "fen/b.jpg", "maps/a.png")
    record_maps(Path("maps"), {photo: map_path})
    assert find_photos("maps") == [map_path]
    with pytest.warns(UserWarning, match="left out"):
        assert read_labelled(".").labels == ["bog", "fen"]


@pytest.mark.parametrize("sorted_directory", [".", "sorted"])
def test_sorted_copies_are_skipped_and_other_photos_are_not(sorted_directory):
    write_stub_photos()
    run_predict(f"in --copy-to {sorted_directory}")
    own_photo = create_files(Path(sorted_directory), "bog/own.jpg")[0]
    if sorted_directory == "sorted":
        os.renames("sorted/bog/0.jpg", "sorted/heath/0.jpg")
        assert len(find_photos("sorted")) == 7
    with pytest.warns(UserWarning, match=r"that veduta wrote \(6,"):
        assert set(find_photos(".")) == {*Path("in").iterdir(), own_photo}
