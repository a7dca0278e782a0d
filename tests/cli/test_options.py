import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.label_sources import create_files
from support.stub_model import read_column, run_predict, write_stub_photos
from veduta.cli import main
from veduta.data.labels import validate_discrete_labels


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())


def invoke_command(arguments, status):
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


@pytest.mark.parametrize(
    "arguments",
    [
        "predict in -o out.json", "predict in -o out.XLSX", "sort in --classes a,b -o out.xmp",
        "predict in --copy-to out.zip", "similar --index i --text a -o out.tsv",
        "train in -o out.onnx", "train in -o m --report out.pdf", "explain in -o out.png",
        "concepts in -o c.html --csv out.parquet", "map in -o out.tif", "index in -o out.csv",
        "review in --labels out.xlsx",
    ],
)  # fmt: skip
def test_output_suffix_of_another_format_is_refused(arguments):
    suffix = Path(arguments).suffix.lower()
    assert f", not {suffix}; name it out" in invoke_command(arguments, 2).stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["out", "out.CSV", "out.txt", "out.2024"])
def test_output_suffix_of_no_other_format_is_accepted(name):
    write_stub_photos()
    run_predict(f"in -o {name} -j 2 --jobs 1")
    assert Path(name).read_text().startswith("path,label")


@pytest.mark.parametrize(
    ("arguments", "option"),
    [("similar --index i --text a --text=b", "--text"), ("predict in -m a --model b", "--model")],
)
def test_repeated_single_value_option_is_refused(arguments, option):
    assert f"{option} takes one value, and is given 2 times" in invoke_command(arguments, 2).stderr


def test_exclude_applies_to_one_run_and_drops_no_earlier_row():
    write_stub_photos()
    run_predict("in -o out.csv --exclude [0-2].jpg --exclude 5.*")
    assert read_column("path") == ["in/3.jpg", "in/4.jpg"]
    run_predict()
    run_predict("in -o out.csv --resume --exclude 3.jpg")
    assert len(read_column("path")) == 6


@pytest.mark.parametrize("source", ["in", "labels.csv"])
def test_exclude_applies_to_label_sources(source):
    paths = create_files(Path("in"), "a/1.jpg", "a/drafts/2.jpg", "b/3.jpg", "drafts/4.jpg")
    Path("labels.csv").write_text("\n".join(f"{path},{path.parts[1]}" for path in paths))
    findings = json.loads(invoke_command(f"check {source} --exclude drafts --json", 0).stdout)
    assert findings["sets"][0]["classes"] == {"a": 1, "b": 1}


@pytest.mark.parametrize(("photo_count", "value_count"), [(12, 12), (120, 30)])
def test_train_refuses_decimal_ratings(photo_count, value_count):
    paths = create_files(Path(), *(f"{index}.jpg" for index in range(photo_count)))
    rows = (f"{path},{1 + index % value_count / 10:.1f}" for index, path in enumerate(paths))
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    error = invoke_command("train labels.csv -o model", 1).stderr
    assert f"decimal numbers ({value_count} values, such as 1.1)" in error


def test_class_codes_and_integers_are_discrete_labels():
    validate_discrete_labels(["1.1", "1.2", "2.1"] * 5, Path())
    validate_discrete_labels([f"{index}.0" for index in range(200)], Path())
