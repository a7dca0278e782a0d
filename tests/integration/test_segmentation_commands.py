"""`veduta train --masks` and `veduta map`, and region classes in search and reports."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import veduta
from click.testing import CliRunner
from PIL import Image
from support.commands import run_veduta
from support.segmentation_data import (
    MOSAIC_LABELS,
    MOSAIC_PIXELS,
    MOSAIC_VALID_MASK,
    generate_landscape,
    write_geotiff,
    write_landscapes,
)
from veduta.cli import main
from veduta.segmentation.model import BUNDLED_REGION_MODEL_PATH


@pytest.fixture
def landscapes(tmp_path, monkeypatch):
    """Makes the working directory one that holds `photos/` and `masks/`."""
    monkeypatch.chdir(write_landscapes(tmp_path))


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_model_trained_on_partial_masks_maps_photos_accurately(landscapes):
    arguments = "train", "photos", "--masks=masks", "-o", "model.veduta"
    assert "class 2 has no name" in run_veduta(*arguments, "--classes=air,=field", status=1).stderr
    record = json.loads(run_veduta(*arguments, "--classes=air,path", "--json").stdout)
    assert record["held_out_accuracy"] > 0.97 and record["held_out_photos"] == 2
    pixels, expected_labels = generate_landscape(99, (1001, 750))
    Image.fromarray(pixels).save("big.png")
    noise = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
    Image.fromarray(noise).save("noise.png")
    run_veduta("map", "big.png", "noise.png", "photos/0.jpg", "-o", "out", "--model=model.veduta")
    label_image = Image.open("out/big.png")
    big_row, noise_row, training_row = read_rows("out/shares.csv")
    assert label_image.mode == "P" and (np.asarray(label_image) == expected_labels).mean() > 0.995
    assert list(big_row)[:3] == ["path", "air", "path share"] and big_row["path"] == "../big.png"
    assert float(big_row["path share"]) == pytest.approx(np.mean(label_image), abs=1e-6)
    assert (noise_row["unfamiliar"], training_row["unfamiliar"]) == ("true", "false")
    assert "Held-out accuracy" in run_veduta("inspect", "model.veduta", "-o", "model.html").stdout
    result = run_veduta("predict", "photos", "-m", "model.veduta", status=1)
    assert "holds a region model" in result.stderr


@pytest.mark.slow
def test_map_resume_preserves_rows_maps_and_user_edits(landscapes, stripes_model):
    Path("photos/bad.jpg").write_text("not a photo")
    assert "10 mapped" in run_veduta("map", "photos", "-o", "out", "--report=page.html").stderr
    assert Path("page.html").read_text("utf-8").count('class="overlay"') == 10
    initial_rows = read_rows("out/shares.csv")
    assert "known format" in initial_rows[-1]["error"] and initial_rows[-1]["sky"] == ""
    assert "--resume" in run_veduta("map", "photos", "-o", "out", status=1).stderr

    # Save the table as a spreadsheet with decimal commas does, with an added column.
    with Path("out/shares.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, [*initial_rows[0], "note"], delimiter=";")
        writer.writeheader()
        writer.writerows(
            row | {"note": "checked", "sky": row["sky"].replace(".", ",")} for row in initial_rows
        )
    Path("out/0.png").write_bytes(b"corrected")
    Path("out/1.png").unlink()
    shutil.copy("photos/9.jpg", "photos/2.jpg")
    header = ",".join(initial_rows[0])
    Path("out/shares.csv.partial").write_text(f"{header}\r\n../photos/3.jpg,0.5,0")
    assert "Keeping 8 rows" in run_veduta("map", "photos", "-o", "out", "--resume").stderr
    resumed_rows = read_rows("out/shares.csv")
    assert resumed_rows[2]["tree"] == initial_rows[9]["tree"]
    assert {row["note"] for row in resumed_rows} == {"checked"}
    assert Path("out/0.png").read_bytes() == b"corrected" and Path("out/1.png").exists()
    arguments = "--resume", "--model", stripes_model, "--tile=64"
    assert "another model" in run_veduta("map", "photos", "-o", "out", *arguments, status=1).stderr
    run_veduta("map", "photos/bad.jpg", "-o", "out", "--overwrite", status=1)
    assert read_rows("out/shares.csv") == resumed_rows


def test_interrupted_map_resumes_to_the_same_rows(landscapes, monkeypatch):
    save_map = veduta.RegionMap.save

    def interrupt_fifth_save(region_map, path):
        if path.name == "4.png":
            raise KeyboardInterrupt
        save_map(region_map, path)

    monkeypatch.setattr(veduta.RegionMap, "save", interrupt_fifth_save)
    assert "--resume" in CliRunner().invoke(main, ["map", "photos", "-o", "out", "-j1"]).stderr
    assert "Keeping 4 rows" in run_veduta("map", "photos", "-o", "out", "--resume").stderr
    run_veduta("map", "photos", "-o", "full")
    full_rows = read_rows("full/shares.csv")
    assert read_rows("out/shares.csv") == full_rows
    run_veduta("map", "photos", "-o", "coarse", "--shares-only")
    assert [path.name for path in Path("coarse").iterdir()] == ["shares.csv"]
    for coarse_row, full_row in zip(read_rows("coarse/shares.csv"), full_rows, strict=True):
        assert float(coarse_row["sky"]) == pytest.approx(float(full_row["sky"]), abs=0.03)


def test_map_refuses_to_overwrite_an_input(landscapes):
    result = run_veduta("map", "masks", "-o", "masks", "--overwrite", status=1)
    assert "is an input" in result.stderr


def test_tiled_map_handles_geotiff_and_png_and_records_errors(stripes_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    write_geotiff("in/a.tif", [MOSAIC_PIXELS])
    Image.fromarray(np.dstack([MOSAIC_PIXELS, np.uint8(255) * MOSAIC_VALID_MASK])).save("in/b.png")
    Image.fromarray(MOSAIC_PIXELS[:99]).save("in/c.png")
    Path("in/d.tif").write_bytes(Path("in/a.tif").read_bytes()[:100_000])
    write_geotiff("in/e.tif", [0 * MOSAIC_PIXELS], nodata=0)
    write_geotiff("in/f.tif", [MOSAIC_PIXELS] * 5)
    run_veduta(
        "map", "in", "-o", "out", "-m", stripes_model, "--tile=128", "--quick", "--report=page.html"
    )
    assert {path.name for path in Path("out").iterdir()} == {
        ".veduta-maps.jsonl",
        "a.tif",
        "b.png",
        "shares.csv",
    }
    assert ((np.asarray(Image.open("out/b.png")) != 255) == MOSAIC_VALID_MASK).all()
    rows = read_rows("out/shares.csv")
    assert float(rows[0]["level"]) == pytest.approx((MOSAIC_LABELS == 0).mean(), abs=0.04)
    causes = "larger than the picture, 610×99", "truncated", "has data", "5 bands"
    assert all(cause in row["error"] for row, cause in zip(rows[2:], causes, strict=True))
    assert Path("page.html").read_text("utf-8").count('class="overlay"') == 2


@pytest.mark.slow
def test_map_rejects_a_model_or_tile_that_does_not_fit(stripes_model, tmp_path):
    Image.fromarray(MOSAIC_PIXELS).save(path := tmp_path / "mosaic.png")
    contour_model_path = BUNDLED_REGION_MODEL_PATH.with_name("contours.veduta")
    for arguments, expected_message in [
        (["-m", stripes_model], "holds a scene model: give --tile"),
        (["-m", BUNDLED_REGION_MODEL_PATH, "--tile=128"], "holds a region model: leave out --tile"),
        (["-m", contour_model_path], "holds a contour model; give a region model"),
        (["-m", stripes_model, "--tile=500"], "tile of 500 pixels is larger than the picture"),
    ]:
        result = run_veduta("map", path, "-o", tmp_path / "out", *arguments, status=1)
        assert expected_message in result.stderr
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_index_stores_region_fractions_and_prefers_user_concept_names(landscapes):
    run_veduta("index", "photos", "-o", "index")
    index, photos = veduta.SceneIndex.load("index"), veduta.find_photos("photos")
    sky_fractions = [1 - generate_landscape(seed)[1].mean() for seed in range(10)]
    np.testing.assert_allclose(index.concept_share("Sky"), sky_fractions, atol=0.08)
    assert (index.concept_share("greenery") >= index.concept_share("tree")).all()
    (best_match,) = csv.DictReader(
        run_veduta("similar", "--index=index", "--concept=sky", "-k1").stdout.splitlines()
    )
    assert sky_fractions[int(Path(best_match["path"]).stem)] > max(sky_fractions) - 0.05
    run_veduta("similar", "--index=index", photos[0], "-k3", "-o", "similar.html")
    assert Path("similar.html").read_text("utf-8").count("<img") == 4
    named_index = veduta.SceneIndex.build(
        photos, veduta.discover_concepts(photos).named({1: "sky"})
    )
    np.testing.assert_array_equal(named_index.concept_share("sky"), named_index.concept_share("1"))
    format1_index = veduta.SceneIndex.load(
        Path(__file__).parents[1] / "compatibility/formats/1/index-of-scenes.veduta"
    )
    with pytest.raises(ValueError, match="Build it again"):
        format1_index.concept_share("water")


@pytest.mark.slow
def test_concept_report_applies_proposed_names_only_on_request(data, browser, tmp_path):
    photos = veduta.find_photos(data("scene8/test"))[::8]
    veduta.concept_report(veduta.discover_concepts(photos), photos, tmp_path / "page.html", limit=9)
    page = browser.new_page()
    page.goto((tmp_path / "page.html").as_uri())

    def read_input_values():
        return {element.input_value() for element in page.locator("[data-concept]").all()}

    assert read_input_values() == {""}
    page.locator("header:has([data-proposal]) input").first.fill("custom")
    page.click("#accept-all")
    assert read_input_values() >= {"custom", "sky", "tree"}
    chips = page.eval_on_selector_all(
        ".chip", "chips => chips.map(chip => [chip.innerText, chip.style.cssText])"
    )
    assert len(set(map(tuple, chips))) == len(dict(chips)) < len(chips)
