"""Class directories, and the merging of several label sources."""

import doctest
import os
import shutil
from pathlib import Path

import pytest
import veduta
from PIL import Image
from support.label_sources import create_files
from veduta import LabelledPhotos, audit, find_photos, read_labelled
from veduta.runtime.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")
requires_symlinks = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


def test_find_photos_matches_by_suffix_or_signature_in_name_order(tmp_path, monkeypatch):
    photos = create_files(tmp_path, "B.JPG", "a/x/1.png", "a/z.nef", "b.jpg", "scan")
    Image.new("L", (4, 4)).save(tmp_path / "scan", "TIFF")
    create_files(tmp_path, "notes.txt", ".git/1.jpg", "a/._1.jpg", "a/@eaDir/1.jpg", "Thumbs.db")
    (tmp_path / "cars.txt").write_text("BMW, Fiat")
    assert find_photos([tmp_path, tmp_path / "b.jpg"]) == photos
    monkeypatch.chdir(tmp_path)
    assert find_photos([".", "b.jpg"]) == [path.relative_to(tmp_path) for path in photos]
    with pytest.raises(DataError, match="nowhere does not exist"):
        find_photos("nowhere")


@requires_symlinks
def test_read_labelled_follows_symlinks_without_cycles(tmp_path):
    create_files(tmp_path, "data/a/1.jpg", "data/b/2.jpg", "elsewhere/3.jpg")
    (tmp_path / "data/a/up").symlink_to("..")
    (tmp_path / "data/b/more").symlink_to("../../elsewhere")
    (tmp_path / "elsewhere/back").symlink_to("../data/b")
    (tmp_path / "data/b/gone.jpg").symlink_to("nothing")
    dataset = read_labelled(tmp_path / "data")
    assert [path.name for path in dataset.paths] == ["1.jpg", "2.jpg", "gone.jpg", "3.jpg"]
    assert dataset.labels == ["a", "b", "b", "b"]


@requires_symlinks
def test_read_labelled_skips_symlinks_into_another_class(tmp_path):
    paths = create_files(tmp_path, "bog/1.jpg", "fen/north/2.jpg")
    (tmp_path / "bog/more").symlink_to("../fen/north")
    (tmp_path / "bog/3.jpg").symlink_to("../fen/north/2.jpg")
    (tmp_path / "alias").symlink_to("bog")
    with pytest.warns(UserWarning) as warnings:
        dataset = read_labelled(tmp_path)
    assert (dataset.paths, dataset.labels) == (paths, ["bog", "fen"])
    assert "links to another class" in str(warnings[0].message)


def test_subdirectory_name_is_one_group_across_classes(tmp_path):
    names = "bog/1.jpg", "bog/north/cam/2.jpg", "fen/3.jpg", "fen/North/4.jpg"
    paths = create_files(tmp_path, *names)
    dataset = read_labelled(tmp_path)
    assert (dataset.paths, dataset.labels) == (paths, ["bog", "bog", "fen", "fen"])
    assert dataset.groups == [str(paths[0]), "north", str(paths[2]), "north"]


def test_read_labelled_warns_about_skipped_entries(tmp_path):
    names = "a/1.jpg", "empty/.DS_Store", "loose.jpg", "_unsure/a/2.jpg", "__MACOSX/3.jpg"
    create_files(tmp_path, *names)
    with pytest.warns(UserWarning) as warnings:
        dataset = read_labelled(tmp_path)
    assert (dataset.labels, dataset.groups, dataset.empty_classes) == (["a"], None, ("empty",))
    for warning, name in zip(warnings, ["_unsure", "loose.jpg", "empty"], strict=True):
        assert name in str(warning.message)


def test_read_labelled_rejects_splits_but_accepts_a_class_named_train(tmp_path):
    create_files(tmp_path / "set", "Train/a/1.jpg", "test/a/2.jpg")
    create_files(tmp_path / "rail", "train/1.jpg", "bus/2.jpg")
    with pytest.raises(DataError, match=r"such as .*Train"):
        read_labelled(tmp_path / "set")
    (tmp_path / "set/all.txt").write_text("Train/a/1.jpg\ntest/a/2.jpg")
    with pytest.raises(DataError, match="splits"):
        read_labelled(tmp_path / "set/all.txt")
    assert read_labelled(tmp_path / "rail").labels == ["bus", "train"]


def test_read_labelled_detects_directories_that_are_not_classes(tmp_path):
    names = "a/1.jpg", "a/#snapshot/2.jpg", "@Recycle/3.jpg", "Unlabeled/4.jpg"
    create_files(tmp_path / "nas", *names)
    with pytest.warns(UserWarning, match="left out .*Unlabeled"):
        assert read_labelled(tmp_path / "nas").labels == ["a"]
    create_files(tmp_path / "kaggle", "seg_train/a/1.jpg", "seg_test/a/2.jpg")
    with pytest.raises(DataError, match=r"splits.*seg_train"):
        read_labelled(tmp_path / "kaggle")
    create_files(tmp_path, "wrapped/photos/a/1.jpg", "wrapped/photos/b/2.jpg")
    create_files(tmp_path, "letters/b/bog/1.jpg", "letters/f/fen/2.jpg")
    for name in ("wrapped", "letters"):
        with pytest.warns(UserWarning, match="a level down"):
            read_labelled(tmp_path / name)
    for source in (*create_files(tmp_path, "zips/bog.zip"), tmp_path / "zips"):
        with pytest.raises(DataError, match="unpack"):
            read_labelled(source)


def test_several_sources_are_merged_to_one_record_per_photo(tmp_path):
    for name in ("in/1.jpg", "in/2.jpg", "in/3.jpg", "sorted/bog/north/1.jpg"):
        create_files(tmp_path, name)[0].write_text(Path(name).stem)
    predictions, directory = tmp_path / "predictions.csv", tmp_path / "sorted"
    rows = "".join(f"in/{index}.jpg,fen,0.9,false,bog,\n" for index in (1, 2, 3))
    predictions.write_text("path,label,confidence,unsure,runner_up,error\n" + rows)
    (label_list := tmp_path / "list.txt").write_text("in/2.jpg bog\n")
    dataset = read_labelled([directory, predictions, label_list])
    assert [path.name for path in dataset.paths] == ["1.jpg", "3.jpg", "2.jpg"]
    assert (dataset.labels, dataset.guessed) == (["bog", "fen", "bog"], [False, True, False])
    assert dataset.groups[0] == "north"
    for text, cause in (("in/1.jpg fen", "'fen' here, and 'bog' in"), ("in/2.jpg Bog", "one way")):
        label_list.write_text(text)
        with pytest.raises(DataError, match=cause):
            read_labelled([directory, label_list])
    shutil.copytree(directory / "bog", directory / "fen")
    with pytest.warns(UserWarning, match="copies of one photo have several labels"):
        read_labelled(directory)


@pytest.mark.parametrize("item", [read_labelled, LabelledPhotos, find_photos, audit])
def test_docstring_examples_pass(item, stripes, tmp_path, monkeypatch):
    shutil.copytree(stripes, tmp_path / "labelled")
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(item.__doc__, {"veduta": veduta}, "", None, 0)
    failure_count, example_count = doctest.DocTestRunner().run(examples)
    assert example_count and not failure_count
