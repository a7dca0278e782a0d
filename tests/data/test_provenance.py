"""Pseudo-labels stay pseudo-labels when directories are copied, and labels follow digests."""

import os
import shutil
from pathlib import Path

import pytest
from support.stub_model import (
    StubModel,
    edit_rows,
    read_rows,
    run_predict,
    write_rows,
    write_stub_photo,
    write_stub_photos,
)
from veduta.data.labels import read_labelled
from veduta.data.manifest import MANIFEST_NAME
from veduta.data.provenance import PROVENANCE_PATTERN
from veduta.runtime.errors import DataError


@pytest.fixture(autouse=True)
def sorted_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    write_stub_photos()
    run_predict("in -o out.csv --copy-to sorted")


def read_user_labels(source):
    dataset = read_labelled(source)
    flags = dataset.guessed or [False] * len(dataset.paths)
    rows = zip(dataset.paths, dataset.labels, flags, strict=True)
    return {f"{label}/{path.stem}" for path, label, is_pseudo_label in rows if not is_pseudo_label}


@pytest.mark.parametrize("transfer", [shutil.copytree, os.renames])
def test_only_user_labels_count_in_transferred_class_directories(transfer):
    edit_rows({2: {"label": "fen"}})
    run_predict("in -o out.csv --resume --copy-to sorted")
    assert not Path("sorted/moor").exists()
    Path("sorted/_unsure/fen/4.jpg").rename("sorted/fen/4.jpg")
    transfer("sorted/bog", "copied/renamed")
    transfer("sorted/fen", "copied/fen")
    Path("copied/renamed/0.jpg").rename("copied/fen/0.jpg")
    os.renames("copied/renamed/3.jpg", "copied/renamed/site/other.jpg")
    with pytest.warns(UserWarning, match=r"a model's guesses \(2,"):
        assert read_user_labels("copied") == {"fen/0", "fen/2", "fen/4"}
    for path in list(Path("copied").rglob(PROVENANCE_PATTERN)):
        path.unlink()
    assert len(read_user_labels("copied")) == 5


@pytest.mark.filterwarnings("ignore:.*(guesses|_unsure)")
def test_pseudo_labels_survive_merging_and_sorting_again():
    write_stub_photo("more/8.jpg", 0)
    run_predict("more --copy-to second")
    write_stub_photo("labelled/bog/own.jpg", 0)
    for directory in "sorted/bog", "second/bog":
        shutil.copytree(directory, "labelled/bog", dirs_exist_ok=True)
    assert read_user_labels("labelled") == {"bog/own"}
    write_stub_photo("third/9.jpg", 0)
    run_predict("third --copy-to labelled", StubModel(shift=1))
    assert read_user_labels("labelled") == {"bog/own"}
    assert read_user_labels("sorted/_unsure") == set()


def test_deleting_the_manifest_in_place_confirms_every_label():
    shutil.rmtree("sorted/_unsure")
    Path("sorted", MANIFEST_NAME).unlink()
    Path("sorted").rename("checked")
    assert read_user_labels("checked") == {"bog/0", "fen/1", "moor/2", "bog/3"}


@pytest.mark.parametrize("columns", [None, ["path", "label", "digest"]])
def test_label_follows_its_digest_and_is_dropped_for_a_replaced_photo(columns):
    write_rows([row | {"labelled_by": "person"} for row in read_rows()[:4]], columns)
    write_stub_photo("in/0.jpg", 1, comment="another photo")
    for old_name, new_name in ("1", "swap"), ("2", "1"), ("swap", "2"):
        Path(f"in/{old_name}.jpg").rename(f"in/{new_name}.jpg")
    with pytest.warns(UserWarning, match=r"been replaced .* \(1, such as in.0.jpg on line 2\)"):
        assert read_user_labels("out.csv") == {"fen/2", "moor/1", "bog/3"}
    write_rows(read_rows()[:1])
    with pytest.raises(DataError, match="has only rows whose photos have changed"):
        read_labelled("out.csv")
    edit_rows({0: {"digest": ""}})
    assert read_user_labels("out.csv") == {"bog/0"}
