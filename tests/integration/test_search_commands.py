"""`veduta index` and `veduta similar`."""

import csv
import io
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support.commands import run_veduta
from support.patterns import get_fitted_classifier
from support.photo_library import QUERIES, write_flat_directory, write_library
from veduta import ModelFileError, SceneIndex

pytestmark = pytest.mark.slow


def parse_rows(process):
    return list(csv.DictReader(io.StringIO(process.stdout)))


def test_index_moves_with_its_photos_and_rejects_another_model(tmp_path):
    directory = write_flat_directory(tmp_path / "project" / "photos")
    get_fitted_classifier("fast").save(model_path := tmp_path / "model")
    run_veduta("index", directory, "-o", directory.parent / "index", "--model", model_path)
    process = run_veduta("index", directory, "-o", directory.parent / "index", status=1)
    assert "--add" in process.stderr
    moved = Path(shutil.move(directory.parent, tmp_path / "moved"))
    assert str(tmp_path).encode() not in (moved / "index").read_bytes()
    Image.fromarray(QUERIES[0]).save(tmp_path / "=query.png")
    run_veduta("index", "=query.png", "-o", "moved/index", "--add", cwd=tmp_path)
    process = run_veduta("similar", "=query.png", "--index", "moved/index", "-k", 3, cwd=tmp_path)
    rows = parse_rows(process)
    assert [list(row.values())[:2] for row in rows] == [["./=query.png", rank] for rank in "123"]
    assert rows[0]["path"] == "./=query.png" and "bars" in rows[1]["path"]
    assert all((tmp_path / row["path"]).is_file() for row in rows)
    get_fitted_classifier().save(model_path)
    process = run_veduta("index", moved, "-o", moved / "index", "--add", "-m", model_path, status=1)
    assert "not made with" in process.stderr
    with pytest.raises(ModelFileError, match="holds a scene model"):
        SceneIndex.load(model_path)


def test_concept_option_accepts_fractions_and_percentages(tmp_path):
    index = SceneIndex.build(sorted(write_flat_directory(tmp_path / "photos").iterdir()))
    index.save(path := tmp_path / "index")
    number = index.concept_sectors.max(axis=0).argmax() + 1
    values = f"{number}:0.1", f"Concept {number}:10%", f"concept {number}: 10", f"{number}:0,1"
    results = [
        parse_rows(run_veduta("similar", "--index", path, "--concept", value)) for value in values
    ]
    assert results[0] and all(result == results[0] for result in results)
    process = run_veduta("similar", "--index", path, "--concept", "water:", status=2)
    assert "water:40%" in process.stderr


def test_similar_warns_of_stale_rows_until_the_index_is_updated(tmp_path):
    library = write_library(tmp_path / "library")
    get_fitted_classifier("fast").save(model_path := tmp_path / "model")
    query = shutil.copy(library / "bars/0.bmp", tmp_path)
    run_veduta("index", library, "-o", index_path := tmp_path / "index", "-m", model_path)
    (library / "bars").rename(library / "stripes")
    process = run_veduta("similar", query, "--index", index_path, "-k", 3, cwd=tmp_path)
    assert "--add" in process.stderr
    assert len(parse_rows(process)) == 3 and "bars" not in process.stdout
    run_veduta("index", library / "dots", "-o", index_path, "--add")
    process = run_veduta("similar", query, "--index", index_path, cwd=tmp_path)
    assert "Warning" not in process.stderr
    assert Path(parse_rows(process)[0]["path"]).match("stripes/0.bmp")
