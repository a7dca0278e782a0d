"""`veduta.Review`, without its page."""

import csv
import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import veduta
from support.commands import run_veduta
from support.tiny_siglip import write_swatches
from veduta.review.label_store import LabelStore


def label_correctly(review, paths):
    for path in paths:
        review.label(path, path.parent.name)


def compute_accuracy(review):
    return np.mean([path.parent.name == name for path, name in review.guesses().items()])


def read_rows(path="labels.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_few_labels_classify_all_photos_and_are_readable_for_training(review):
    assert set(review.guesses().values()) == {None}
    label_correctly(review, suggestions := review.suggest(9))
    assert compute_accuracy(review) == 1 and not set(suggestions) & set(review.suggest(99))
    assert len(review.suggest(99)) == 36 - 9
    dataset = veduta.read_labelled("labels.csv")
    assert dict(zip(dataset.paths, dataset.labels, strict=True)) == review.labels()
    assert not any(dataset.guessed or ())
    review.label(suggestions[0], "outlier")
    assert review.guesses()[suggestions[0]] == "outlier"


def test_class_without_labels_is_suggested_first(review):
    label_correctly(review, [path for path in review.photos[::3] if path.parent.name != "slanted"])
    assert review.suggest(8)[0].parent.name == "slanted"


def test_rename_merge_and_skip_persist_and_can_be_undone(review):
    label_correctly(review, review.photos[::6])
    original_csv, (skipped,) = Path("labels.csv").read_bytes(), review.suggest(1)
    review.rename("level", "=Flat")
    review.rename("slanted", "UPRIGHT ")
    review.skip(skipped)
    review.add_class("spare")
    review.label(review.photos[1], "=flat")
    assert review.classes == ["=Flat", "upright", "spare"] and skipped not in review.suggest(99)
    assert {row["label"] for row in read_rows()} == {"'=Flat", "upright"}
    assert veduta.Review("photos", "labels.csv").classes == review.classes
    assert all(review.undo() for _ in range(5))
    assert Path("labels.csv").read_bytes() == original_csv and review.suggest(1) == [skipped]


def test_metadata_file_keeps_its_keys_and_is_validated(review):
    review.add_class("a")
    review.rename("a", "b")
    review.skip(review.photos[0])
    review.ignore((0, 0, 0.5, 0.25))
    path = Path(".labels.csv.review/notes.json")
    assert json.loads(path.read_text()) == {
        "classes": ["b"],
        "renamed": {"a": "b"},
        "skipped": [os.path.normcase(review.photos[0].absolute())],
        "ignore": [[0, 0, 0.5, 0.25]],
    }
    for text in "{", "[]", '{"unknown": 1}':
        path.write_text(text)
        with pytest.raises(veduta.DataError, match="is damaged"):
            veduta.Review("photos", "labels.csv", wait=False)


def test_external_edits_and_a_concurrent_review_lose_no_label(review):
    first, second, third, fourth = review.photos[::9]
    user_csv = f"Site A\n\nNote;File;Class\nblurry;{first};mine\n;elsewhere.jpg;other\n"
    Path("labels.csv").write_text(user_csv)
    review.label(second, "a")
    veduta.Review("photos", "labels.csv").label(third, "b")
    review.label(fourth, "c")
    assert review.labels() == {first: "mine", second: "a", third: "b", fourth: "c"}
    text = Path("labels.csv").read_text()
    assert all(part in text for part in ("Site A", "blurry", "elsewhere.jpg,other"))
    Path("labels.csv").write_text(text.replace(",c\n", ",typed\n").replace(",a\n", ",\n"))
    review.undo()
    assert review.labels() == {first: "mine", third: "b", fourth: "typed"}
    Path("labels.csv").write_text(user_csv)  # as a spreadsheet saves its stale copy
    with pytest.warns(UserWarning, match="put back"):
        assert review.labels()[fourth] == "typed"


def test_label_is_not_recorded_if_the_disk_is_full(review, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space")

    label_correctly(review, review.photos[:1])
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("os.fsync", raise_disk_full)
        label_correctly(review, review.photos[1:2])
    assert list(review.labels()) == review.photos[:1]


def test_unreachable_label_file_is_not_treated_as_missing(tmp_path, monkeypatch):
    (labels_path := tmp_path / "labels.csv").write_text("path,label\na.jpg,bog\n")
    real_stat = os.stat

    def stat_with_stale_handle(path, **options):
        if str(path) == str(labels_path):
            raise OSError(errno.ESTALE, "Stale file handle", str(labels_path))
        return real_stat(path, **options)

    monkeypatch.setattr(os, "stat", stat_with_stale_handle)
    for read_labels in LabelStore, veduta.read_labelled:
        with pytest.raises(OSError, match="Stale"):
            read_labels(labels_path)


@pytest.mark.slow
def test_priors_come_from_a_predictions_csv_or_a_model(review, stripes, stripes_model):
    shutil.copytree(stripes, "photos", dirs_exist_ok=True)
    run_veduta("predict", "photos", "-m", stripes_model, "-o", "labels.csv")
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace(",person,", ",model,"))
    assert not review.labels() and compute_accuracy(review) == 1
    review.label(review.photos[0], "upright")
    dataset = veduta.read_labelled("labels.csv")
    assert (dataset.labels[0], dataset.guessed[0], dataset.guessed[1]) == ("upright", False, True)
    review.undo()
    assert not review.labels() and read_rows()[0]["label"] == "level"
    model = veduta.load(stripes_model)
    assert compute_accuracy(veduta.Review("photos", "new.csv", model=model)) == 1


def test_class_names_give_zero_shot_priors(siglip_directory, tmp_path):
    directory = write_swatches(tmp_path / "photos", {"red": 4, "blue": 4})
    review = veduta.Review(
        directory, tmp_path / "a.csv", classes=["red", "blue"], backbone=siglip_directory
    )
    assert list(review.guesses().values()) == ["blue"] * 4 + ["red"] * 4 and not review.labels()


def test_estimate_counts_only_the_random_prefix(review):
    other_paths = [path for path in review.photos if path not in review.spot_checks(1)]
    label_correctly(review, other_paths[:30])
    assert review.estimate()[:3] == (0, None, None)
    label_correctly(review, review.spot_checks(6))
    checked, accuracy, (low, high), advice = review.estimate()
    assert (checked, accuracy, high, advice) == (36, 1, 1, "good enough") and 0.9 < low < 0.91


@pytest.mark.slow
def test_finish_replaces_no_file_and_marks_pseudo_labels(review):
    Path("photos/level/broken.jpg").write_text("no photo")
    Path("labels.veduta").write_text("existing")
    review.ignore((0, 0, 0.2, 0.1))
    with pytest.warns(UserWarning, match="broken.jpg"):
        review = veduta.Review("photos", "labels.csv")
    label_correctly(review, review.suggest(12))
    model_path, csv_path, sorted_directory = review.finish(folders=True)
    assert model_path.name == "labels-2.veduta" and Path("labels.veduta").read_text() == "existing"
    rows = [row for row in read_rows(csv_path) if not row["error"]]
    assert len(rows) == 36 and all(row["label"] in row["path"] for row in rows)
    assert sum(row["labelled_by"] == "person" for row in rows) == 12
    assert len(list(sorted_directory.rglob("*.jpg"))) == 36
    model = veduta.load(model_path)
    assert model.training["photos"] - sum(model.training["class_guesses"]) == 12
    assert model.loader.preprocessing.ignore == review.ignored == ((0, 0, 0.2, 0.1),)


def test_class_with_two_spellings_is_rejected(review):
    Path("typed.csv").write_text(
        "path,label\nphotos/level/00.jpg,Level\nphotos/level/01.jpg,level."
    )
    with pytest.raises(veduta.DataError, match="also written 'Level'"):
        veduta.Review("photos", "typed.csv")


def test_invalid_calls_raise_errors_that_name_the_cause(review):
    for invalid_call, cause in (
        (lambda: review.label("elsewhere.jpg", "a"), "not among the photos"),
        (lambda: review.label(review.photos[0], " "), "cannot be a class"),
        (lambda: review.rename("nothing", "a"), "no class 'nothing'"),
        (review.finish, "at least two classes"),
    ):
        with pytest.raises(veduta.DataError, match=cause):
            invalid_call()
    Path("other.csv").write_text("a,b\n1,2\n")
    with pytest.raises(veduta.DataError, match="no columns called path and label"):
        LabelStore(Path("other.csv"))


def test_concurrent_reviews_keep_each_others_metadata(review):
    other_review = veduta.Review("photos", "labels.csv", wait=False)
    other_review.add_class("mine")
    review.skip(review.photos[0])
    other_review.ignore((0, 0, 0.5, 0.25))
    review.skip(review.photos[1])
    review.undo()
    metadata = json.loads(Path(".labels.csv.review/notes.json").read_text())
    assert (metadata["classes"], metadata["ignore"]) == (["mine"], [[0, 0, 0.5, 0.25]])
    assert metadata["skipped"] == [os.path.normcase(review.photos[0].absolute())]


def test_class_that_a_spreadsheet_respelt_remains_one_class(review):
    review.label(review.photos[0], "01")
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace(",01", ",1"))
    review = veduta.Review("photos", "labels.csv", wait=False)
    review.label(review.photos[1], "1")
    assert review.classes == ["01"] and [row["label"] for row in read_rows()] == ["01", "01"]


@pytest.mark.parametrize("name", ["a\0b", "a\x1a", "a\udc80"])
def test_class_name_with_a_control_character_is_rejected(name, review):
    with pytest.raises(veduta.DataError, match="control characters"):
        review.label(review.photos[0], name)
    assert not Path("labels.csv").exists()
