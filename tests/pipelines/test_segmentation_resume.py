"""What `map --resume` replaces, deletes and preserves."""

import csv
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import veduta
from PIL import Image
from support.segmentation_data import generate_landscape
from veduta.files.map_files import has_valid_checksum
from veduta.pipelines.segmentation import SegmentationJob, run_segmentation
from veduta.runtime.parallel import ExecutionContext


@pytest.fixture(autouse=True)
def mapped_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for index in range(3):
        write_photo(f"in/{index}.jpg", index)
    run_map()


def write_photo(path, seed):
    Image.fromarray(generate_landscape(seed)[0]).resize((96, 64)).save(path)


def run_map(directory="in", **options):
    options = options or {"resume": True}
    job = SegmentationJob([Path(directory)], Path("out"), veduta.load_regions(), **options)
    job.validate_outputs()
    run_segmentation(job, ExecutionContext(1))
    with job.csv_path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_edited_and_foreign_maps_are_preserved_after_the_photos_move():
    with Image.open("out/0.png") as image:
        image.transpose(Image.Transpose.FLIP_TOP_BOTTOM).save("out/0.png")  # the same fractions
    write_photo("in/3.jpg", 3)
    Image.new("P", (96, 64)).save("out/3.png")
    expected = {path: path.read_bytes() for path in Path("out").glob("*.png")}
    Path("in").rename("survey")
    with pytest.warns(UserWarning, match=r"kept the maps that were edited.*\(2, "):
        rows = run_map("survey")
    assert {path: path.read_bytes() for path in expected} == expected
    assert [row["path"] for row in rows] == [f"../survey/{index}.jpg" for index in range(4)]


def test_unedited_map_is_replaced_with_or_without_a_checksum():
    with Image.open("out/0.png") as image:
        image.copy().save("out/0.png", compress_level=1)  # as earlier versions wrote it
    for name in "0.jpg", "1.jpg":
        shutil.copy("in/2.jpg", f"in/{name}")
    run_map()
    assert len({path.read_bytes() for path in Path("out").glob("*.png")}) == 1


def test_rows_and_maps_follow_renamed_and_deleted_photos():
    table = Path("out/shares.csv")
    header, first_row, *other_rows = table.read_text().splitlines()
    table.write_text("\n".join([f"{header},note", f"{first_row},wet", *other_rows]))
    Path("in/1.jpg").unlink()
    Path("in/0.jpg").rename("in/new.jpg")
    with pytest.warns(UserWarning, match="dropped the rows"):
        rows = run_map()
    assert [(row["map"], row["note"]) for row in rows] == [("new.png", "wet"), ("2.png", "")]
    assert {path.name for path in Path("out").glob("*.png")} == {"new.png", "2.png"}


def test_interrupted_overwrite_preserves_the_table_and_resumes():
    table, save_map = Path("out/shares.csv"), veduta.RegionMap.save
    table.write_text(expected := table.read_text().replace("id:", "id:other"))

    def interrupt_last_save(region_map, path):
        if path.name == "2.png":
            raise KeyboardInterrupt
        save_map(region_map, path)

    interrupt = mock.patch.object(veduta.RegionMap, "save", interrupt_last_save)
    with interrupt, pytest.raises(KeyboardInterrupt):
        run_map(overwrite=True)
    assert table.read_text() == expected
    assert ["other" in row["model"] for row in run_map()] == [False] * 3


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_overwrite_keeps_a_linked_table_and_restricts_the_map_of_a_private_photo():
    Path("out/shares.csv").rename("shared.csv")
    Path("out/shares.csv").symlink_to("../shared.csv")
    Path("in/0.jpg").chmod(0o600)
    run_map(overwrite=True)
    assert Path("out/shares.csv").is_symlink() and has_valid_checksum(Path("out/0.png"))
    assert Path("out/0.png").stat().st_mode & 0o777 == 0o600
