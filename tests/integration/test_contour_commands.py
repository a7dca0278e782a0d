"""The commands `contours`, `train-contours` and `score-contours`."""

import json
from pathlib import Path

import numpy as np
import pytest
import veduta
from click.testing import CliRunner
from PIL import Image
from support.contour_reference import generate_voronoi_photo
from veduta.cli import main
from veduta.files.derivatives import MAP_MANIFEST_NAME
from veduta.files.discovery import find_photos

PHOTO, BOUNDARIES = generate_voronoi_photo(0, (150, 200))


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(command_line, status=0):
    result = CliRunner().invoke(main, command_line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def save_image(path, pixels=PHOTO):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def list_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {
        path.relative_to(directory).as_posix() for path in paths if path.name != MAP_MANIFEST_NAME
    }


@pytest.mark.parametrize("repeat_count", [1, 6])
def test_contours_png_equals_the_python_result(repeat_count):
    photo = np.tile(PHOTO, (repeat_count, repeat_count, 1))
    save_image("a.bmp", photo)
    run_command("contours a.bmp -o out --thin")
    expected = np.rint(255 * veduta.contours(photo, thin=True))
    np.testing.assert_array_equal(Image.open("out/a.png"), expected)


def test_contours_gives_each_photo_a_distinct_output_path():
    paths = ["x/a.jpg", "x/a.png", "x/a.jpg.bmp", "x/sub/a.jpg", "x/b.jpg", "y/b.jpg", "y/c.jpg"]
    for path in paths:
        save_image(path)
    run_command("contours x y y/c.jpg -o out")
    assert {"a.png.png", "sub/a.png", "x/b.png", "y/b.png", "c.png"} < list_files("out")
    assert len(list_files("out")) == len(paths)


def test_contours_protects_inputs_and_existing_maps():
    save_image("x/a.png")
    assert "is an input" in run_command("contours x -o x --overwrite", 1).stderr
    run_command("contours x -o x/maps")
    assert "--overwrite" in run_command("contours x -o x/maps", 1).stderr
    run_command("contours x -o x/maps --overwrite")
    assert list_files("x") == {"a.png", "maps/a.png"}
    with pytest.warns(UserWarning, match="that veduta wrote"):
        assert find_photos("x") == [Path("x/a.png")]


def test_contours_reports_an_unreadable_photo_and_continues():
    save_image("x/good.png")
    Path("x/bad.jpg").write_bytes(b"")
    stderr = run_command("contours x -o out").stderr
    assert "bad.jpg: the file is empty" in stderr
    assert "1 photo could not be read" in stderr
    assert list_files("out") == {"good.png"}
    assert "the file is empty" in run_command("contours x/bad.jpg -o out", 1).stderr


@pytest.mark.slow
def test_trained_forest_scores_well_on_the_test_split():
    for seed, split in enumerate(["train", "train", "train", "test"]):
        photo, boundaries = generate_voronoi_photo(seed, (150, 200))
        save_image(f"set/images/{split}/{seed}.png", photo)
        save_image(f"set/groundTruth/{split}/{seed}.png", boundaries)
    assert "3 trees from 3 photos" in run_command("train-contours set -o m.veduta --trees 3").stderr
    run_command("contours set/images/test -o maps --model m.veduta")
    result = run_command(
        "score-contours maps set/groundTruth/test --thresholds 9 --json --plot pr.svg"
    )
    scores = json.loads(result.stdout)
    assert scores["ois"] >= scores["ods"] - 0.01 > 0.7
    assert scores["suppressed"] == 1
    assert "suppression to 1 thick map" in result.stderr
    assert "Precision" in Path("pr.svg").read_text()
    assert "images and groundTruth" in run_command("train-contours maps -o n.veduta", 1).stderr


def test_score_contours_pairs_ground_truth_by_stem_then_directory():
    for directory, boundaries in ("p", BOUNDARIES), ("q", BOUNDARIES[::-1]):
        save_image(f"maps/{directory}/a.png", boundaries)
        save_image(f"truth/{directory}/a/first.png", boundaries)
        save_image(f"truth/{directory}/a/second.png", boundaries)
    save_image("truth/unused.png", BOUNDARIES)
    result = run_command("score-contours maps truth --thresholds 1 --json")
    assert json.loads(result.stdout)["ods"] == 1
    assert result.stderr.strip().endswith("not scored: unused.png")


def test_score_contours_names_a_map_with_unusable_ground_truth():
    for path in "maps/a.png", "maps/b.png", "truth/a.png":
        save_image(path, BOUNDARIES)
    command_line, map_path = "score-contours maps truth", Path("maps/b.png")
    assert f"no ground truth for {map_path}" in run_command(command_line, 1).stderr
    save_image("truth/b.png", BOUNDARIES.T)
    assert f"{map_path} is 200 x 150 pixels, but" in run_command(command_line, 1).stderr
    Path("truth/b.mat").write_text("not a matrix")
    assert "could belong to" in run_command(command_line, 1).stderr
    Path("truth/b.png").unlink()
    assert "b.mat is damaged" in run_command(command_line, 1).stderr
