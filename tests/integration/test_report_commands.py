"""The commands `explain`, `inspect`, `concepts`, `demo` and `evaluate --report`."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support.commands import run_veduta
from support.reports import write_meadows
from veduta import discover_concepts, load_concepts
from veduta.report.concept_views import build_swatches
from veduta.sketch_tokens.model import BUNDLED_MODEL_PATH as CONTOUR_MODEL_PATH


@pytest.fixture(scope="module")
def meadows(tmp_path_factory):
    return write_meadows(tmp_path_factory.mktemp("photos") / "meadows")


@pytest.mark.slow
def test_explain_reports_omitted_and_unreadable_photos(stripes, stripes_model, tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"")
    page_path = tmp_path / "page.html"
    command = "explain", tmp_path / "broken.jpg", stripes, "-m", stripes_model, "-o", page_path
    stderr = run_veduta(*command, "--limit=3", "--versus=upright").stderr
    assert "first 3 of 37" in stderr
    assert "Explained 2 photos; 1 photo could not be read" in stderr
    text = page_path.read_text("utf-8")
    assert all(phrase in text for phrase in ("34 more photos", "broken.jpg", "Why not upright?"))
    assert "--overwrite" in run_veduta(*command, status=1).stderr
    assert "not among" in run_veduta(*command, "--overwrite", "--versus=bog", status=1).stderr


@pytest.mark.slow
def test_report_commands_refuse_to_overwrite_an_input_photo(stripes, stripes_model):
    photo = stripes / "level" / "00.jpg"
    for command in (
        ("explain", stripes, "-m", stripes_model, "-o"),
        ("inspect", stripes_model, "--training-photos", stripes, "-o"),
        ("evaluate", stripes, "-m", stripes_model, "--report"),
        ("concepts", stripes, "-o"),
    ):
        assert "is an input" in run_veduta(*command, photo, "--overwrite", status=1).stderr


def test_evaluate_stdout_does_not_depend_on_report_option(stripes, stripes_model, tmp_path):
    command, page_path = ("evaluate", stripes, "-m", stripes_model, "--json"), tmp_path / "p.html"
    assert run_veduta(*command, "--report", page_path).stdout == run_veduta(*command).stdout
    assert "trained on 36 of these photos" in page_path.read_text("utf-8")


@pytest.mark.slow
def test_inspect_opens_each_model_kind_and_rejects_a_damaged_file(stripes_model, meadows, tmp_path):
    concepts_path = tmp_path / "concepts"
    discover_concepts(sorted(meadows.iterdir())).save(concepts_path)
    model_paths = {"scene": stripes_model, "concept": concepts_path, "contour": CONTOUR_MODEL_PATH}
    for kind, path in model_paths.items():
        result = run_veduta("inspect", path, "--json", "-o", tmp_path / f"{kind}.html")
        assert json.loads(result.stdout)["kind"] == f"{kind} model"
        assert "Settings" in (tmp_path / f"{kind}.html").read_text("utf-8")
    content = concepts_path.read_bytes()
    concepts_path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert "damaged" in run_veduta("inspect", concepts_path, status=1).stderr


@pytest.mark.slow
def test_concepts_sums_area_fractions_by_assigned_name(meadows, tmp_path):
    unnamed_path, named_path = tmp_path / "unnamed", tmp_path / "named"
    names_path, csv_path = tmp_path / "names.txt", tmp_path / "shares.csv"
    run_veduta("concepts", meadows, "-o", tmp_path / "first.html", "--save", unnamed_path)
    swatches = build_swatches(load_concepts(unnamed_path).extractor.vocabularies)
    descriptions = [swatch.description for swatch in swatches]
    names = ["=sky" if "blue" in description else "path" for description in descriptions]
    assert "pale blue, smooth" in descriptions or "blue, smooth" in descriptions
    assert names.count("path") > 1
    names_path.write_text("".join(f"{number},{name}\n" for number, name in enumerate(names, 1)))
    (tmp_path / "broken.jpg").write_bytes(b"")
    run_veduta(
        "concepts", meadows, tmp_path / "broken.jpg", "-o", tmp_path / "second.html", "--limit=2",
        "--model", unnamed_path, "--names", names_path, "--save", named_path, "--csv", csv_path,
    )  # fmt: skip
    *rows, error_row = csv.DictReader(io.StringIO(csv_path.read_text("utf-8")))
    expected_sky = pytest.approx([(2 + index % 5) / 8 for index in range(10)])
    assert [float(row["'=sky"]) for row in rows] == expected_sky
    assert [1 - float(row["path share"]) for row in rows] == expected_sky
    assert (tmp_path / rows[0]["path"]).samefile(meadows / "0.png")
    assert error_row["error"]
    assert load_concepts(named_path).shares(sorted(meadows.iterdir()))["=sky"] == expected_sky
    assert "These are 2 of the 10 photos" in (tmp_path / "second.html").read_text("utf-8")


def test_demo_is_idempotent_and_preserves_modified_files(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "veduta", "demo"]
    first_run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "sklearn" not in first_run.stderr
    assert "Try next" in first_run.stdout
    assert run_veduta("demo", cwd=tmp_path).stdout == first_run.stdout
    output_directory = tmp_path / "veduta-demo"
    assert "CC BY 2.0" in (output_directory / "evidence.html").read_text("utf-8")
    assert np.asarray(Image.open(output_directory / "contours.png")).max() > 128
    (output_directory / "evidence.png").write_text("modified")
    assert "--overwrite" in run_veduta("demo", cwd=tmp_path, status=1).stderr
    assert (output_directory / "evidence.png").read_text() == "modified"
