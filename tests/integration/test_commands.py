import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from support.commands import VEDUTA_COMMAND, run_veduta
from veduta.cli import COMMANDS, main
from veduta.runtime.errors import import_extra
from veduta.tables.resumable import find_journals

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs Linux's signals and devices"
)


def parse_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def list_imported_packages(*arguments):
    log = run_veduta(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}


@pytest.fixture(scope="module")
def many_photos(stripes, tmp_path_factory):
    """1,440 photos, so that a test can interrupt the command."""
    directory = tmp_path_factory.mktemp("many_photos")
    for index in range(40):
        shutil.copytree(stripes, directory / str(index), copy_function=os.link)
    return directory


def start_predict_process(photos, model, output):
    command = [*VEDUTA_COMMAND, "predict", photos, "--model", model, "-o", output, "--jobs=1"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while not any(path.stat().st_size > 500 for path in find_journals(output)):
        assert process.poll() is None
        time.sleep(0.005)
    return process


@pytest.mark.slow
def test_help_and_predict_import_no_unneeded_package(stripes, stripes_model):
    assert "version" in run_veduta("--version").stdout
    assert not list_imported_packages("--help") & {"numpy", "PIL", "rich"}
    predict_imports = list_imported_packages(
        "predict", stripes / "level/00.jpg", "--model", stripes_model
    )
    assert "numpy" in predict_imports
    assert not predict_imports & {"sklearn", "scipy", "rich", "joblib", "jinja2"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_listed_command_exists(name, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert main.get_command(click.Context(main), name).help


def test_edited_predictions_can_train_and_evaluate_a_model(stripes, stripes_model, tmp_path):
    shutil.copytree(stripes, tmp_path / "in")
    (tmp_path / "in/level/broken.jpg").touch()
    options = ["--model", stripes_model, "-o", "out/labels.csv", "--copy-to", "sorted"]
    assert "1 with an error" in run_veduta("predict", "in", *options, cwd=tmp_path).stderr
    csv_path = tmp_path / "out/labels.csv"
    rows = parse_rows(csv_path.read_text())
    assert [row["error"] for row in rows] == [""] * 12 + ["the file is empty"] + [""] * 24
    assert all(row["label"] == Path(row["path"]).parent.name for row in rows if row["label"])
    assert len(list(tmp_path.glob("sorted/**/*.jpg"))) == 36

    csv_path.write_text(csv_path.read_text().replace(",true,", ",,"))
    train_result = run_veduta("train", csv_path, "-o", tmp_path / "m", "--preset=fast", "--json")
    assert json.loads(train_result.stdout)["photos"] == 36
    assert (
        f"Warning: {csv_path}: left out 1 row with no label, from line 14\n" in train_result.stderr
    )

    shutil.rmtree(tmp_path / "in/slanted")
    evaluate_result = run_veduta("evaluate", tmp_path / "in", "--model", tmp_path / "m", "--json")
    assert json.loads(evaluate_result.stdout)["mean_class_accuracy"] == 1
    assert "training set held 24 photos" in evaluate_result.stderr
    assert "broken.jpg" in evaluate_result.stderr
    assert (
        "accuracy: 100.0%" in run_veduta("evaluate", tmp_path / "in", "-m", tmp_path / "m").stdout
    )


def test_evaluate_excludes_pseudo_labels(stripes, stripes_model, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def invoke_command(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    csv_path = tmp_path / "labels.csv"
    model_options = ["--model", stripes_model]
    pseudo_label_rows = [
        f"{path},level,0.9,false,upright," for path in sorted(stripes.glob("*/*.jpg"))
    ]
    csv_path.write_text(
        "\n".join(["path,label,confidence,unsure,runner_up,error", *pseudo_label_rows])
    )
    rejected_result = invoke_command("evaluate", csv_path, *model_options)
    assert (rejected_result.exit_code, "only a model's guesses" in rejected_result.stderr) == (
        1,
        True,
    )
    csv_path.write_text(csv_path.read_text().replace(",false,", ",,", 5))
    evaluate_result = invoke_command("evaluate", csv_path, *model_options, "--json")
    assert json.loads(evaluate_result.stdout)["photos"] == 5
    assert "left out 31 photos" in evaluate_result.stderr
    train_result = invoke_command(
        "train", csv_path, stripes, "-o", tmp_path / "m", "--preset=fast", "--json"
    )
    assert json.loads(train_result.stdout)["photos"] == 36


def test_check_reports_empty_classes_unreadable_photos_and_duplicates(stripes, tmp_path):
    shutil.copytree(stripes / "level", tmp_path / "train/a/north")
    for directory in ("train/empty", "test/b/north"):
        (tmp_path / directory).mkdir(parents=True)
    shutil.copy(stripes / "level/00.jpg", tmp_path / "test/b/north/copy.jpg")
    (tmp_path / "test/b/bad.jpg").touch()
    report = json.loads(run_veduta("check", tmp_path, "--json").stdout)
    assert [dataset["classes"] for dataset in report["sets"]] == [{"b": 2}, {"a": 12}]
    assert (report["sets"][1]["empty_classes"], report["groups_across_sets"]) == (
        ["empty"],
        ["north"],
    )
    text = run_veduta("check", tmp_path).stdout
    assert "bad.jpg: the file is empty" in text
    assert "1 group of byte-identical photos, 1 across sets, 1 with different labels" in text


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("train nowhere -o new", 1, "nowhere does not exist"),
        ("train one -o new", 1, "class"),
        ("train data -o old", 1, "--overwrite"),
        ("train data -o old/new", 1, "is a file"),
        ("train data -o data/level/00.jpg --overwrite", 1, "is an input"),
        ("train data -o new --preset best", 2, "'best' is not one of"),
        ("predict data -m old", 1, "old is not a veduta"),
        ("predict data -m nothing", 1, "nothing: No such file"),
        ("predict data -m model -o model --overwrite", 1, "is an input"),
        ("predict data -m model -o old --resume", 1, "not as 'veduta predict'"),
        ("predict data -m model --copy-to data/sorted", 1, "inside data"),
        ("predict data -m model --jobs 0", 2, "--jobs"),
        ("predict empty -m model", 1, "no photos"),
    ],
)
@pytest.mark.slow
def test_invalid_input_prints_one_line_and_changes_no_file(
    stripes, stripes_model, tmp_path, command, status, cause
):
    shutil.copytree(stripes, tmp_path / "data")
    shutil.copytree(stripes / "level", tmp_path / "one/level")
    shutil.copy(stripes_model, tmp_path / "model")
    (tmp_path / "old").write_text("earlier work")
    (tmp_path / "empty").mkdir()
    expected_sizes = {path: path.stat().st_size for path in tmp_path.rglob("*")}
    (line,) = run_veduta(*command.split(), status=status, cwd=tmp_path).stderr.splitlines()
    assert cause in line
    assert expected_sizes == {path: path.stat().st_size for path in tmp_path.rglob("*")}


@requires_linux
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
@pytest.mark.slow
def test_interrupted_predict_resumes_to_an_identical_csv(
    many_photos, stripes_model, tmp_path, signal_name
):
    arguments = ["predict", many_photos, "--model", stripes_model, "-o"]
    run_veduta(*arguments, tmp_path / "whole.csv")
    process = start_predict_process(many_photos, stripes_model, output := tmp_path / "out.csv")
    process.send_signal(getattr(signal, signal_name))
    stderr = process.communicate()[1]
    if signal_name == "SIGINT":
        assert process.returncode == 130
        assert stderr.endswith("Interrupted. (--resume continues from here)\n")
    assert not output.exists()
    assert "--resume" in run_veduta(*arguments, output, status=1).stderr
    run_veduta(*arguments, output, "--resume")
    assert output.read_bytes() == (tmp_path / "whole.csv").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["out.csv", "whole.csv"]  # noqa: PTH208


@requires_linux
def test_failed_write_preserves_the_existing_csv(many_photos, stripes_model, tmp_path):
    import resource

    (output := tmp_path / "out.csv").write_text("earlier work")
    result = run_veduta(
        *("predict", many_photos, "--model", stripes_model, "-o", output, "--overwrite"),
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
    )
    assert result.stderr.startswith(f"Error: {output}: File too large")
    assert output.read_text() == "earlier work"


@requires_linux
def test_closed_pipe_prints_one_line(stripes, stripes_model):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [*VEDUTA_COMMAND, "predict", stripes, "--model", stripes_model]
    with os.fdopen(write_descriptor, "w") as closed_pipe:
        result = subprocess.run(command, stdout=closed_pipe, stderr=subprocess.PIPE, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "closed" in line) == (141, True)


def test_import_extra_distinguishes_broken_from_missing_packages(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("raise ImportError('no libgdal')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"does not load \(no libgdal\)"):
        import_extra("broken", "geo", "a GeoTIFF")
    with pytest.raises(ImportError, match='pip install "rasterio'):
        import_extra("absent", "geo", "a GeoTIFF")
