"""The crate's example classifies as `veduta predict` does, with no Python on its PATH."""

import csv
import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image
from support.commands import run_veduta
from veduta import SceneModel, _native, load
from veduta.model.scene import BUNDLED_MODEL_PATH

ROOT = Path(__file__).parents[2]
# The models decode these at full size, and at a half, a quarter and an eighth of it.
SIZES = [(301, 203), (901, 603), (1803, 1205), (3601, 2403)]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cargo"), reason="needs cargo")]


@pytest.fixture(scope="module")
def classify():
    # The same packages as in `tasks.py test --all` select the same features, and reuse its build.
    build = "cargo build --workspace --exclude veduta-py --example classify --message-format=json"
    messages = subprocess.check_output(build.split(), cwd=ROOT).splitlines()
    (executable,) = filter(None, (json.loads(line).get("executable") for line in messages))
    return lambda *files: subprocess.run(
        [executable, *files], env={"PATH": ""}, capture_output=True, encoding="utf-8"
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory, source = (
        tmp_path_factory.mktemp("photos"),
        Image.fromarray(load_sample_image("china.jpg")),
    )
    for size in SIZES:
        photo, exif = source.resize(size), Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        photo.save(directory / f"colour {size[0]}.jpg")
        photo.convert("L").save(directory / f"grey {size[0]}.jpg")
        photo.save(directory / f"turned {size[0]}.jpg", exif=exif, progressive=True)
    for exif[ExifTags.Base.Orientation] in range(2, 9):
        source.save(directory / f"orientation {exif[ExifTags.Base.Orientation]}.jpg", exif=exif)
    source.save(directory / "turned.png", exif=exif, compress_level=1)
    for mode in ("RGB", "L", "P"):
        source.convert(mode).save(directory / f"{mode}.png", compress_level=1)
    source.resize((2601, 1701)).save(directory / "large.png", compress_level=0)
    source.putalpha(Image.linear_gradient("L").resize(source.size))
    source.save(directory / "translucent.png", compress_level=1)
    return sorted(directory.iterdir())


@pytest.fixture(params=["bundled", "format 1", "grey", "draft"])
def model(request, tmp_path):
    if request.param == "bundled":
        return BUNDLED_MODEL_PATH
    # A higher temperature keeps the confidence from saturating at 1.
    content = load(ROOT / "tests/compatibility/formats/1/default.veduta").document.get()
    content["stages"][0]["calibration"]["inverse_temperature"] = 5.0
    preprocessing = content["stages"][0]["features"]["preprocessing"]
    preprocessing |= {name: request.param == name for name in ("grey", "draft")}
    SceneModel(_native.Document(content)).save(tmp_path / "colour.veduta")
    return tmp_path / "colour.veduta"


def test_rust_example_agrees_with_predict_command(classify, model, photos):
    process = classify(model, *photos)
    assert (process.returncode, process.stderr) == (0, "")
    rust_rows, python_rows = (
        {Path(row["path"]).name: row for row in csv.DictReader(io.StringIO(run.stdout))}
        for run in (process, run_veduta("predict", *photos, "--model", model))
    )
    for column, parse in ("label", str), ("confidence", float):
        actual, expected = (
            {name: parse(row[column]) for name, row in table.items()}
            for table in (rust_rows, python_rows)
        )
        assert actual == pytest.approx(expected, abs=1e-3)
    assert len(actual) == len(photos) and np.ptp(list(actual.values())) > 0.02


def test_rust_example_reports_unreadable_files_and_continues(classify, photos, tmp_path):
    valid_path = next(photo for photo in photos if photo.suffix == ".jpg")
    (tmp_path / "cut.jpg").write_bytes(valid_path.read_bytes()[:5000])
    (tmp_path / "empty.png").touch()
    invalid_paths = [tmp_path / name for name in ("cut.jpg", "empty.png", "missing.jpg")]
    process = classify(BUNDLED_MODEL_PATH, *invalid_paths, valid_path)
    assert (process.returncode, len(process.stdout.splitlines())) == (1, 2)
    assert [line.partition(": ")[0] for line in process.stderr.splitlines()] == list(
        map(str, invalid_paths)
    )
    assert "not a veduta file" in classify(valid_path, valid_path).stderr
