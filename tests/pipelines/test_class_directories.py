import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from support.stub_model import (
    StubModel,
    edit_rows,
    run_predict,
    write_stub_photo,
    write_stub_photos,
)
from veduta.data.labels import read_labelled
from veduta.data.manifest import MANIFEST_NAME
from veduta.model.scene import load
from veduta.pipelines import class_directories

pytestmark = pytest.mark.filterwarnings("always")
SORTED_DIRECTORY = Path("sorted")
INITIAL_FILES = {"bog/0", "fen/1", "moor/2", "bog/3", "_unsure/fen/4", "_unsure/moor/5"}


@pytest.fixture(params=["--copy-to", "--link-to"])
def run_sort(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    write_stub_photos()

    def run_sort(mode="--resume", status=0, **model_options):
        return run_predict(
            f"in -o out.csv {mode} {request.param} sorted", StubModel(**model_options), status
        )

    run_sort.uses_links = request.param == "--link-to"
    return run_sort


def list_sorted_files():
    return {
        path.relative_to(SORTED_DIRECTORY).with_suffix("").as_posix()
        for path in SORTED_DIRECTORY.rglob("*.jpg")
    }


def read_user_labels():
    dataset = read_labelled(SORTED_DIRECTORY)
    rows = zip(dataset.paths, dataset.labels, dataset.guessed, strict=True)
    return {f"{label}/{path.stem}" for path, label, is_pseudo_label in rows if not is_pseudo_label}


def move_sorted_file(old_name, new_name):
    os.renames(SORTED_DIRECTORY / f"{old_name}.jpg", SORTED_DIRECTORY / f"{new_name}.jpg")


def test_sorting_preserves_subdirectories_and_never_overwrites(run_sort):
    write_stub_photo("in/site/9.jpg", 0)
    write_stub_photo("sorted/_._a/site/9.jpg", 0, comment="someone else's")
    for _ in range(2):
        run_sort(classes=("../a", "b", "c"))
        assert {name for name in list_sorted_files() if "site" in name} == {
            "_._a/site/9",
            "_._a/site/9 (2)",
        }
    assert (SORTED_DIRECTORY / "_._a/site/9 (2).jpg").samefile(
        "in/site/9.jpg"
    ) == run_sort.uses_links
    assert read_user_labels() == {"_._a/9"}


def test_another_model_moves_only_managed_files(run_sort):
    run_sort()
    assert (list_sorted_files(), read_user_labels()) == (INITIAL_FILES, set())
    move_sorted_file("bog/0", "heath/renamed")
    move_sorted_file("_unsure/fen/4", "fen/4")
    shutil.copy(SORTED_DIRECTORY / "moor/2.jpg", SORTED_DIRECTORY / "fen/2.jpg")
    (SORTED_DIRECTORY / "fen/1.jpg").unlink()
    user_files = {"heath/renamed", "fen/4", "fen/2"}
    assert read_user_labels() == user_files
    for _ in range(2):
        assert "taken out by hand (1" in run_sort("--overwrite", shift=1)
        assert (list_sorted_files(), read_user_labels()) == (
            {*user_files, "fen/3", "_unsure/bog/5"},
            user_files,
        )


def test_csv_corrections_move_files_permanently(run_sort):
    run_sort()
    edit_rows({0: {"label": "moor"}, 3: {"label": "moor"}, 4: {"unsure": ""}})
    move_sorted_file("bog/3", "fen/3")
    assert "the CSV contradicts (1" in run_sort()
    run_sort("--overwrite", shift=1)
    assert (len(list_sorted_files()), read_user_labels()) == (6, {"moor/0", "fen/3", "fen/4"})


def test_last_or_edited_copy_is_never_deleted(run_sort):
    run_sort()
    (SORTED_DIRECTORY / "bog/0.jpg").unlink()
    write_stub_photo("sorted/bog/0.jpg", 0, comment="retouched")
    Path("in/1.jpg").unlink()
    write_stub_photo("in/2.jpg", 0)
    Path("in/3.jpg").rename("in/7.jpg")
    run_sort("--overwrite", shift=1)
    old_copies = set() if run_sort.uses_links else {"moor/2"}
    certain_files = {name for name in list_sorted_files() if "_unsure" not in name}
    assert certain_files == {"bog/0", "fen/1", "fen/2", "fen/7"} | old_copies
    assert "retouched" in (SORTED_DIRECTORY / "bog/0.jpg").read_text()


@pytest.mark.slow
def test_metadata_change_updates_the_copy_without_duplicating_it(
    stripes, stripes_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    shutil.copytree(stripes / "level", "in")
    arguments, model = "in -o out.csv --resume --copy-to sorted", load(stripes_model)
    run_predict(arguments, model)
    os.renames(next(SORTED_DIRECTORY.rglob("00.jpg")), SORTED_DIRECTORY / "mine/00.jpg")
    expected = list_sorted_files()
    for photo in Path("in").iterdir():
        photo.write_bytes(b"\xff\xd8\xff\xfe\x00\x05bog" + photo.read_bytes()[2:])  # a comment
    run_predict(arguments, model)
    assert list_sorted_files() == expected
    assert next(SORTED_DIRECTORY.rglob("01.jpg")).read_bytes() == Path("in/01.jpg").read_bytes()


def test_user_move_applies_to_identical_photos(run_sort):
    shutil.copy("in/0.jpg", "in/9.jpg")
    run_sort()
    move_sorted_file("bog/9", "fen/9")
    run_sort()
    assert list_sorted_files() == INITIAL_FILES - {"bog/0"} | {"fen/0", "fen/9"}


def test_renaming_a_class_or_emptying_the_directory_confirms_no_label(run_sort):
    run_sort()
    (SORTED_DIRECTORY / "bog").rename(SORTED_DIRECTORY / "mire")
    assert read_user_labels() == set()
    for directory in filter(Path.is_dir, SORTED_DIRECTORY.iterdir()):
        shutil.rmtree(directory)
    run_sort()
    assert list_sorted_files() == INITIAL_FILES


def test_directory_without_a_manifest_is_adopted(run_sort):
    run_sort()
    (SORTED_DIRECTORY / MANIFEST_NAME).unlink()
    move_sorted_file("bog/0", "fen/0")
    move_sorted_file("_unsure/fen/4", "fen/4")
    edit_rows({1: {"label": "moor"}})
    assert read_user_labels() == set()
    run_sort()
    assert (len(list_sorted_files()), read_user_labels()) == (6, {"fen/0", "fen/4", "moor/1"})


@pytest.mark.parametrize("is_file_created", [False, True])
def test_interrupt_during_file_creation_loses_no_photo(run_sort, is_file_created):
    function_name = "_link_photo" if run_sort.uses_links else "_copy_photo"
    create_file = getattr(class_directories, function_name)

    def interrupt_creation(photo, target):
        if is_file_created:
            create_file(photo, target)
        raise KeyboardInterrupt

    with (
        mock.patch.object(class_directories, function_name, interrupt_creation),
        mock.patch.object(class_directories.ClassDirectories, "save_manifest"),
    ):
        run_sort(status=130)
    run_sort()
    assert (list_sorted_files(), read_user_labels()) == (INITIAL_FILES, set())


def test_placeholder_and_case_variant_labels_create_no_class(run_sort):
    run_sort()
    edit_rows({0: {"label": "?"}, 1: {"label": "Moor"}})
    run_sort()
    assert list_sorted_files() == INITIAL_FILES - {"bog/0", "fen/1"} | {"_unsure/bog/0", "moor/1"}


def test_originals_inside_the_sorted_directory_are_never_moved(run_sort):
    run_predict("in --copy-to .")
    run_predict("in --copy-to .", StubModel(shift=1))
    assert (len(list(Path("in").iterdir())), len(list(Path().rglob("*.jpg")))) == (6, 12)
    run_sort()
    assert "give the original" in run_predict("sorted/_unsure --copy-to sorted", status=1)
