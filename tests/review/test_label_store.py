import os
from pathlib import Path
from unittest import mock

import pytest
import veduta
from support.stub_model import (
    edit_rows,
    read_column,
    read_rows,
    run_predict,
    write_rows,
    write_stub_photo,
    write_stub_photos,
)
from veduta.data.labels import read_labelled
from veduta.files.paths import normalise_path
from veduta.review.label_store import LabelStore


def test_removing_the_label_of_a_photo_without_a_row_changes_nothing(tmp_path):
    content = b"path,label,confidence,unsure,runner_up\r\na.jpg,bog,0.9,false,fen\r\n"
    (path := tmp_path / "labels.csv").write_bytes(content)
    store = LabelStore(path)
    assert store.write_labels({tmp_path / "b.jpg": ""}) == {}
    assert store.pseudo_labels == {normalise_path(tmp_path / "a.jpg"): "bog"}
    assert path.read_bytes() == content


@pytest.fixture
def predictions(tmp_path, monkeypatch):
    """The stub photos, and their predictions in out.csv, in a fresh working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    write_stub_photos()
    run_predict()
    return Path("out.csv")


@pytest.mark.parametrize(
    "text",
    [
        "folder,filename,species\nin,0.jpg,bog\n",
        "path,label\nin/0,bog\n",
        "path,label\nC:\\in\\0.JPG,bog\n",
        "0.jpg,bog\n",
    ],
)
def test_store_reads_and_writes_the_rows_that_training_reads(text, predictions):
    (path := Path("labels.csv")).write_text(text)
    store = LabelStore(path)
    assert store.labels == {normalise_path("in/0.jpg"): "bog"}
    store.write_labels({Path("in/0.jpg"): "fen", Path("in/1.jpg"): "moor"})
    dataset = read_labelled(path)
    assert (dataset.paths, dataset.labels) == (
        [Path("in/0.jpg"), Path("in/1.jpg")],
        ["fen", "moor"],
    )


@pytest.mark.filterwarnings("ignore")
def test_column_of_another_name_is_not_used_for_labels(predictions):
    Path("labels.csv").write_text("path,site\nin/0.jpg,north\n")
    with pytest.raises(veduta.DataError, match="no columns called path and label"):
        LabelStore(Path("labels.csv"))


def test_label_without_a_photo_is_reported(predictions):
    Path("labels.csv").write_text("path,label\nin/9.jpg,bog\n")
    with pytest.warns(UserWarning, match="line 2: 'in/9.jpg' is not found"):
        LabelStore(Path("labels.csv"))


def test_revert_restores_the_file_and_writes_parse_nothing(predictions):
    expected, store = predictions.read_bytes(), LabelStore(predictions)
    with mock.patch("csv.reader", side_effect=AssertionError):
        labelling = store.write_labels(dict.fromkeys(Path("in").iterdir(), "bog"))
        renaming = store.rename_class("bog", "fen")
        assert list(store.labels.values()) == ["fen"] * 6
        store.revert_revision(renaming)
        store.revert_revision(labelling)
    assert predictions.read_bytes() == expected


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("new_name", ["mire", "fen"])
def test_renamed_predictions_remain_predictions_and_resume(new_name, predictions):
    review = veduta.Review("in", predictions, wait=False)
    review.rename("bog", new_name)
    write_stub_photo("in/6.jpg", 0)
    run_predict()
    assert "bog" not in predictions.read_text() and read_column("label")[-1] == new_name
    assert all(read_labelled(predictions).guessed) and not review.labels()


def test_stale_save_is_merged_and_a_manual_revert_is_accepted(predictions):
    store, stale_rows = LabelStore(predictions), read_rows()
    store.write_labels({Path("in/0.jpg"): "moor"})
    store.rename_class("moor", "heath")
    store.write_labels({Path("in/3.jpg"): "fen"})
    stale_rows[1]["label"] = "typed"
    write_rows(stale_rows)
    with pytest.warns(UserWarning, match="put back"):
        store.reload_labels()
    assert read_column("label") == ["heath", "typed", "heath", "fen", "fen", "heath"]
    edit_rows({3: {"label": "bog"}})
    store.reload_labels()
    assert read_column("label")[3] == "bog"


def test_concurrent_store_may_restore_an_earlier_label(predictions):
    first, second = (LabelStore(Path("labels.csv")) for _ in range(2))
    for store, label in (first, "bog"), (first, "fen"), (second, "bog"):
        store.write_labels({Path("in/0.jpg"): label})
    first.reload_labels()
    assert list(first.labels.values()) == ["bog"]


def test_label_of_a_replaced_photo_applies_to_its_current_content(predictions):
    write_stub_photo("in/0.jpg", 1, 0.7777)
    LabelStore(predictions).write_labels({Path("in/0.jpg"): "moor"})
    run_predict()
    assert [read_rows()[0][name] for name in ("label", "unsure", "guess")] == [
        "moor",
        "false",
        "fen",
    ]


def test_label_of_a_renamed_photo_leaves_one_row(predictions):
    Path("in/0.jpg").rename("in/9.jpg")
    LabelStore(predictions).write_labels({Path("in/9.jpg"): "moor"})
    run_predict()
    assert [row["label"] for row in read_rows() if row["path"] == "in/9.jpg"] == ["moor"]
