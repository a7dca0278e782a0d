"""`SceneIndex.add`: new, moved, modified, deleted and unreachable photos."""

import os
import shutil

import pytest
from PIL import Image
from support.patterns import get_fitted_classifier
from support.photo_library import (
    FILE_CHANGES,
    PHOTOS,
    QUERIES,
    build_index,
    write_flat_directory,
    write_library,
    write_tile,
)
from veduta import SceneIndex, find_photos


@pytest.fixture
def library(tmp_path):
    return write_library(tmp_path / "library")


def list_paths(index):
    return sorted(record.path for record in index.catalogue.list_records())


def assert_indexes_exactly(index, paths):
    assert list_paths(index) == sorted(paths)
    for path in paths:
        (best,) = index.search(path, k=1)
        assert (best.path, best.similarity) == (path, pytest.approx(1))


def test_index_of_one_photo_is_refitted_as_it_grows(tmp_path):
    first_path, *other_paths = sorted(write_flat_directory(tmp_path / "photos").iterdir())
    index = SceneIndex.build([first_path])
    assert [match.path for match in index.search(QUERIES[0])] == [first_path]
    matches = index.add(other_paths).search(QUERIES[2], k=4)
    assert [match.path.name[:5] for match in matches] == ["rings"] * 4


def test_add_embeds_new_and_modified_files_once(tmp_path):
    paths = sorted(write_flat_directory(tmp_path / "photos").iterdir())
    index = SceneIndex.build(paths[:-2])
    Image.fromarray(QUERIES[2]).save(paths[0])
    (broken_path := tmp_path / "photos/broken.png").write_bytes(b"no photo")
    with pytest.warns(UserWarning, match="broken.png"):
        updated = index.add([*paths, paths[-1], broken_path])
    assert (len(index), len(updated)) == (len(paths) - 2, len(paths))
    assert updated.search(QUERIES[2], k=1)[0].path == paths[0]


@pytest.mark.filterwarnings("ignore:dropped")
@pytest.mark.parametrize("passes_photos", [True, False])
@pytest.mark.parametrize("change", FILE_CHANGES)
@pytest.mark.slow
def test_add_follows_changes_on_disk(change, passes_photos, library, tmp_path):
    SceneIndex.build(find_photos(library), get_fitted_classifier("fast")).save(tmp_path / "index")
    FILE_CHANGES[change](library)
    index = SceneIndex.load(tmp_path / "index").add(find_photos(library) if passes_photos else [])
    assert_indexes_exactly(index, find_photos(library))


def test_add_ignores_unrequested_photos(library):
    index = build_index(library)
    (library / "bars/0.bmp").unlink()
    (library / "bars/3.bmp").write_text("no photo")
    expected_paths = set(find_photos(library)) - {library / "bars/3.bmp"}
    write_tile(QUERIES[0], library / "bars/private.bmp")
    with pytest.warns(UserWarning) as caught:
        assert_indexes_exactly(index.add(), expected_paths)
    assert [str(warning.message).split()[0] for warning in caught] == ["skipping", "dropped"]


def test_add_ignores_the_backup_of_a_file_that_keeps_its_image(library):
    index, expected_paths = build_index(library), find_photos(library)
    shutil.copy(path := library / "bars/0.bmp", library / "bars/backup.bmp")
    path.write_bytes(path.read_bytes() + b"metadata")
    assert_indexes_exactly(index.add(), expected_paths)


def test_add_follows_a_library_that_was_copied_elsewhere(library, tmp_path):
    index = build_index(library)
    destination = shutil.copytree(library, tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(library)
    assert_indexes_exactly(index.add(find_photos(destination)), find_photos(destination))


@pytest.mark.parametrize("layout", ["beside", "swapped", "mount point", "mounted inside", "link"])
def test_add_keeps_the_photos_of_an_unmounted_drive(layout, library, tmp_path, monkeypatch):
    drive = library / "bars"
    if layout in ("beside", "swapped", "link"):
        drive = drive.rename(tmp_path / "drive")
    if layout == "link":
        (library / "bars").symlink_to(drive)
    monkeypatch.setattr(
        os.path, "ismount", lambda path: (path, layout) == (drive, "mounted inside")
    )
    index = build_index(library, drive) if layout in ("beside", "swapped") else build_index(library)
    drive.rename(tmp_path / "unmounted")
    if layout == "mount point":
        drive.mkdir()
    if layout == "swapped":
        (drive / "other").mkdir(parents=True)
    (library / "dots/1.bmp").unlink()
    with pytest.warns(UserWarning) as caught:
        updated = index.add(searched=[] if layout == "mounted inside" else [library])
    assert "unreachable (4," in str(caught[-1].message)
    assert list_paths(updated) == [path for path in list_paths(index) if path.name != "1.bmp"]
    if layout != "swapped":
        assert updated.search(PHOTOS[0][:90, :90], 1)[0].path == drive / "0.bmp"


def test_index_that_lost_all_photos_saves_and_searches(library):
    index = SceneIndex.build([library / "bars/0.bmp"])
    (library / "bars/0.bmp").unlink()
    with pytest.warns(UserWarning, match="dropped"):
        index.add(searched=[library]).save(library / "index")
    empty_index = SceneIndex.load(library / "index")
    assert empty_index.search(QUERIES[0]) == empty_index.search(concepts={"1": 0}) == []
