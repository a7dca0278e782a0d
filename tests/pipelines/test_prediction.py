import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support.stub_model import (
    StubModel,
    edit_rows,
    read_column,
    read_rows,
    run_predict,
    write_rows,
    write_stub_photo,
    write_stub_photos,
)
from veduta.data.labels import read_labelled
from veduta.model.scene import Prediction
from veduta.pipelines.prediction import export_predictions
from veduta.tables.resumable import find_journals

pytestmark = pytest.mark.filterwarnings("always")
SPECIAL_FILE_NAMES = ["=1+1.jpg", "-dash.jpg", "a,b;c.jpg", "forêt.jpg", " space.jpg", "'.jpg"]
if os.name == "posix":
    SPECIAL_FILE_NAMES += ['say "hi".jpg', "two\nlines.jpg"]
LEGACY_COLUMNS = ["path", "label", "confidence", "unsure", "runner_up", "error"]
CSV_PATH = Path("out.csv")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    write_stub_photos()


def read_user_labels():
    dataset = read_labelled(CSV_PATH)
    is_pseudo_labelled = dataset.guessed or [False] * len(dataset.paths)
    rows = zip(dataset.paths, dataset.labels, is_pseudo_labelled, strict=True)
    return {path.stem: label for path, label, is_pseudo_label in rows if not is_pseudo_label}


def predict_from_scratch(model=None):
    run_predict("in -o fresh.csv --overwrite", model)
    return Path("fresh.csv").read_bytes()


def test_csv_has_no_formulas_and_round_trips_special_names():
    shutil.rmtree("in")
    for index, name in enumerate(sorted(SPECIAL_FILE_NAMES)):
        write_stub_photo(name, index % 2)
    run_predict(". -o out.csv", StubModel(("=cmd", "été")))
    assert CSV_PATH.read_bytes().startswith(b"\xef\xbb\xbfpath,label,")
    cells = pd.read_csv(CSV_PATH)
    assert list(cells) == [
        *LEGACY_COLUMNS,
        "reason",
        "guess",
        "labelled_by",
        "digest",
        "answered_by",
    ]
    assert not any(str(cell)[0] in "=+-@ " for cell in cells.to_numpy().ravel())
    dataset = read_labelled(CSV_PATH)
    assert (dataset.paths, dataset.labels[:2]) == (
        list(map(Path, sorted(SPECIAL_FILE_NAMES))),
        ["=cmd", "été"],
    )
    expected = CSV_PATH.read_bytes()
    run_predict(". -o out.csv --resume", StubModel(("=cmd", "été")))
    assert CSV_PATH.read_bytes() == expected


def test_training_label_is_written_as_a_user_label():
    run_predict(model=StubModel(training_labels={"4.jpg": "moor"}))
    assert CSV_PATH.read_bytes().startswith(b"path,")
    column_names = ("label", "unsure", "reason", "guess", "labelled_by")
    assert [[row[name] for name in column_names] for row in read_rows()[4:]] == [
        ["moor", "false", "", "fen", "person"],
        ["moor", "true", "unfamiliar", "moor", "model"],
    ]
    assert read_user_labels() == {"4": "moor"}


@pytest.mark.parametrize("columns", [None, LEGACY_COLUMNS])
def test_class_names_that_look_like_values_round_trip(columns):
    model = StubModel(("NA", "01", "1.10", "unsure", "1.1", "1"))
    for index in range(6):
        write_stub_photo(f"in/{index}.jpg", index)
    run_predict(model=model)
    edit_rows({}, columns)
    assert read_labelled(CSV_PATH).labels == list(model.classes)
    run_predict(model=model)
    assert CSV_PATH.read_bytes() == predict_from_scratch(model)


def test_resume_restores_class_names_changed_by_a_spreadsheet():
    model = StubModel(("01", "1.10", "1.1"))
    run_predict(model=model)
    edit_rows({2: {"label": "01"}})
    expected = read_column("label")
    CSV_PATH.write_text(CSV_PATH.read_text().replace(",01,", ",1,").replace(",1.10,", ",1.1,"))
    run_predict(model=model)
    assert (read_column("label"), read_user_labels()) == (expected, {"2": "01"})


def test_resume_from_a_journal_truncated_at_any_byte_gives_the_complete_csv():
    write_stub_photo("in/0.jpg", 0)
    Path("in/1.jpg").write_text("")
    complete_csv = predict_from_scratch()
    assert "--resume continues" in run_predict(
        "in -o out.csv", StubModel(interrupt_after=3), status=130
    )
    (journal,) = find_journals(CSV_PATH)
    for length in range(complete_csv.index(b"\n") + 1, len(complete_csv) + 1, 3):
        CSV_PATH.unlink(missing_ok=True)
        journal.write_bytes(complete_csv[:length])
        run_predict(model=(model := StubModel()))
        assert CSV_PATH.read_bytes() == complete_csv, length
    assert model.classified_names == ["1.jpg", "5.jpg"]
    assert find_journals(CSV_PATH) == []


@pytest.mark.parametrize("columns", [None, LEGACY_COLUMNS])
def test_resume_tracks_deleted_added_and_modified_photos(columns):
    run_predict()
    edit_rows({}, columns)
    Path("in/1.jpg").unlink()
    write_stub_photo("in/2a.jpg", 1)
    write_stub_photo("in/3.jpg", 2)
    assert "photos that are gone (1" in run_predict()
    assert CSV_PATH.read_bytes() == predict_from_scratch()


@pytest.mark.parametrize(
    "columns", [[*LEGACY_COLUMNS, "reason", "guess", "labelled_by", "digest"], LEGACY_COLUMNS]
)
def test_resume_preserves_user_edits_saved_by_a_spreadsheet(columns):
    run_predict()
    rows = read_rows()
    rows[0].update(label="moor", note="wet; 3,5 m")
    rows[1].update(label="")
    rows[5].update(unsure="")
    for row in rows:
        row.update(confidence=row["confidence"].replace(".", ","), unsure=row["unsure"].upper())
    write_stub_photo("in/6.jpg", 0)
    write_stub_photo("in/7.jpg", 0)
    user_rows = [{"path": "in\\6.jpg", "label": "fen"}, {"path": "elsewhere.jpg", "label": "bog"}]
    write_rows([*rows[::-1], *user_rows], ["note", *columns[::-1]], delimiter=";")
    for _ in range(2):
        run_predict()
        assert list(read_rows()[0])[: len(columns) + 1] == ["note", *columns[::-1]]
        assert [cell[-5] for cell in read_column("path")] == list("5432106e7")
        assert read_column("note")[5] == "wet; 3,5 m"
        assert read_column("label")[4] == ""
        assert read_column("unsure")[:3] == ["", "true", "false"]
        assert read_user_labels() == {"5": "moor", "0": "moor", "6": "fen", "elsewhere": "bog"}


def test_resume_preserves_the_preamble_and_cells_beyond_the_header():
    run_predict()
    edit_rows({0: {"reason": "mine"}}, [*LEGACY_COLUMNS, "reason"])
    CSV_PATH.write_text("Survey 2024\n" + CSV_PATH.read_text().replace("mine", "mine,checked"))
    run_predict()
    title, header, first_row = CSV_PATH.read_text().splitlines()[:3]
    assert (title, header.split(",")[6:9]) == ("Survey 2024", ["my reason", "", "reason"])
    assert ",mine,checked,,bog,model," in first_row


def test_comments_in_error_and_reason_are_preserved_and_are_not_confirmations():
    run_predict()
    edit_rows({0: {"error": "blurred"}, 1: {"reason": "cows"}, 2: {"confidence": "0.1"}})
    write_stub_photo("in/0.jpg", 0, 0.9512, "geotagged")
    assert "0 with an error" in run_predict()
    assert (read_column("error")[0], read_column("reason")[1], read_user_labels()) == (
        "blurred",
        "cows",
        {},
    )


def test_label_column_selects_a_user_column():
    run_predict()
    edit_rows({5: {"mine": "heath"}})
    dataset = read_labelled(CSV_PATH, label_column="mine")
    assert (dataset.labels, dataset.guessed) == (["heath"], None)
    CSV_PATH.write_text(CSV_PATH.read_text().replace("path,label,", "file,class,"))
    with pytest.raises(ValueError, match="no column called label"):
        read_labelled(CSV_PATH)


def test_user_label_survives_a_temporarily_unreadable_photo():
    Path("in/6.jpg").symlink_to("../drive.jpg")
    write_stub_photo("drive.jpg", 1)
    run_predict()
    edit_rows({0: {"label": "fen"}})
    Path("in/0.jpg").rename("backup")
    Path("in/0.jpg").touch()
    Path("drive.jpg").unlink()
    assert "2 with an error" in run_predict("in -o out.csv --resume --copy-to sorted")
    assert (read_column("error")[0], read_column("label")[6]) == ("the file is empty", "fen")
    Path("backup").replace("in/0.jpg")
    run_predict()
    assert (read_column("error")[0], read_user_labels()) == ("", {"0": "fen"})


def test_user_labels_follow_content_rather_than_path():
    run_predict()
    edit_rows({index: {"label": "heath"} for index in range(4)} | {5: {"unsure": ""}})
    write_stub_photo("in/0.jpg", 0, 0.9512, "geotagged")
    write_stub_photo("in/1.jpg", 2)
    Path("in/2.jpg").rename("in/4.jpg")
    Path("in/3.jpg").unlink()
    write_stub_photo("in/5.jpg", 0)
    stderr = run_predict()
    assert "now marked unsure (1, such as in/1.jpg" in stderr
    assert "need another (1, such as in/5.jpg" in stderr
    assert read_column("label") == ["heath"] * 4 + ["bog"]
    assert read_column("reason")[1] == "photo changed"
    assert read_user_labels() == {"0": "heath", "3": "heath", "4": "heath"}


@pytest.mark.parametrize("mount_state", ["an empty directory", "a link to nothing", "no argument"])
def test_resume_keeps_the_rows_of_an_unmounted_drive(mount_state):
    drive = Path("drive" if mount_state == "no argument" else "in/drive")
    write_stub_photo(str(drive / "site/9.jpg"), 0)
    run_predict(f"in {drive} -o out.csv")
    expected = sorted(read_column("path"))
    drive.rename("away")
    if mount_state == "an empty directory":
        drive.mkdir()
    elif mount_state == "a link to nothing":
        drive.symlink_to("nowhere")
    assert "out of reach" in run_predict()
    assert sorted(read_column("path")) == expected


def test_resume_preserves_edits_made_during_an_update():
    run_predict()
    for index in range(4):
        write_stub_photo(f"in/new/{index}.jpg", 0)
    run_predict(model=StubModel(interrupt_after=8), status=130)
    edit_rows({0: {"label": "fen"}})

    class EditingModel(StubModel):
        def classify(self, photos, **options):
            if photos[0].parent.name == "new":
                edit_rows({1: {"label": "moor"}})
            return super().classify(photos, **options)

    run_predict(model=EditingModel())
    assert (len(read_rows()), read_user_labels()) == (10, {"0": "fen", "1": "moor"})


def test_interrupted_overwrite_resumes_as_an_overwrite():
    run_predict()
    run_predict("in -o out.csv --overwrite", StubModel(shift=1, interrupt_after=3), status=130)
    run_predict(model=StubModel(shift=1))
    assert CSV_PATH.read_bytes() == predict_from_scratch(StubModel(shift=1))


@pytest.mark.parametrize("previous_output", ["unfinished", "finished", "six columns"])
def test_resume_rejects_the_rows_of_another_model(previous_output):
    is_unfinished = previous_output == "unfinished"
    run_predict(
        model=StubModel(interrupt_after=3 if is_unfinished else None), status=130 * is_unfinished
    )
    if previous_output == "six columns":
        edit_rows({}, LEGACY_COLUMNS)
    expected = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert "another model" in run_predict(model=StubModel(shift=1), status=1)
    assert expected == {path: path.read_bytes() for path in Path().glob("*.*")}


def test_resume_rejects_an_unrelated_csv():
    CSV_PATH.write_text("path,label\na.jpg,b\n")
    assert "not as 'veduta predict' writes" in run_predict(status=1)
    write_stub_photo("other/1.jpg", 0)
    run_predict("other -o out.csv --overwrite")
    assert "of other photos" in run_predict(status=1)


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs Linux's file names")
def test_path_cells_are_valid_with_linked_directories_and_non_utf8_names():
    Path("deep/down").mkdir(parents=True)
    Path("link").symlink_to("deep/down")
    write_stub_photo(photo := os.fsdecode(b"odd/caf\xe9.jpg"), 0)
    for _ in range(2):
        run_predict("odd -o link/out.csv --resume --copy-to sorted")
    assert len(pd.read_csv("link/out.csv")) == 1
    assert read_labelled("link/out.csv").paths[0].samefile(photo)


def test_export_predictions_writes_the_csv_and_class_directories():
    photos = [Path(f"in/{index}.jpg") for index in range(3)]
    predictions = [
        Prediction("bog", 0.9, False, "fen"),
        Prediction("bog", 0.5, True, "moor", given_label="fen"),
        Prediction(error="it could not be read"),
    ]
    export_predictions(CSV_PATH, photos, predictions, Path("sorted"))
    assert read_column("label") == ["bog", "fen", ""]
    assert read_user_labels() == {"1": "fen"}
    copies = sorted(path.as_posix() for path in Path("sorted").rglob("*.jpg"))
    assert copies == ["sorted/bog/0.jpg", "sorted/fen/1.jpg"]
