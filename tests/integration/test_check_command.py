import json

import pytest
from support.commands import run_veduta
from support.watermarked_scenes import CLASSES, PHOTOS_PER_CLASS, generate_scenes
from veduta import audit
from veduta.features.preprocessing import Preprocessing


@pytest.mark.slow
def test_check_reports_a_watermark_until_it_is_ignored(tmp_path):
    for row, image in enumerate(generate_scenes("green date")):
        (directory := tmp_path / CLASSES[row // PHOTOS_PER_CLASS]).mkdir(exist_ok=True)
        image.save(directory / f"{row}.jpg")
    (shortcut,) = audit(tmp_path)["shortcuts"]
    assert json.loads(run_veduta("check", tmp_path, "--json").stdout)["shortcuts"] == [shortcut]
    assert f"1 shortcut\n  {shortcut['message']}" in run_veduta("check", tmp_path).stdout
    assert "at the bottom right" in shortcut["message"]
    ignore_option = shortcut["message"].split()[-2:]
    assert "0 shortcuts" in run_veduta("check", tmp_path, *ignore_option).stdout
    assert audit(tmp_path / "bog")["shortcuts"] == []


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        (["600,440,640,480"], "not pixels"),
        (["0.9,0,0.1,1"], "left less than right"),
        (["0,0.5,1,0.5"], "is empty"),
        (["nan,0,1,1"], "from 0 to 1"),
        (["-0.1,0,0.5,1"], "from 0 to 1"),
        (["0,0,1,1"], "whole photo"),
        (["0,0,0.6,1", "0.5,0,1,1"], "whole photo"),
        (["0,0,1"], "four numbers"),
    ],
)
@pytest.mark.slow
def test_invalid_boxes_are_rejected_by_check_and_by_preprocessing(boxes, cause, tmp_path):
    options = [f"--ignore={box}" for box in boxes]
    assert cause in run_veduta("check", tmp_path, *options, status=2).stderr
    with pytest.raises(ValueError, match=cause):
        Preprocessing(ignore=[list(map(float, box.split(","))) for box in boxes])
