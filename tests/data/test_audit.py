import numpy as np
import pytest
from PIL import Image
from support.watermarked_scenes import CLASSES, PHOTOS_PER_CLASS, generate_scenes
from veduta import audit, read_labelled
from veduta.data.scan import scan_photos
from veduta.images.sources import PhotoSource
from veduta.runtime.parallel import ExecutionContext


@pytest.mark.slow
def test_audit_finds_the_known_duplicates_of_scene15(data):
    findings = audit([data("scene15")])
    assert [dataset["photos"] for dataset in findings["sets"]] == [2985, 1500]
    assert len(findings["exact_duplicates"]) == 18
    assert sum(group["across_sets"] for group in findings["exact_duplicates"]) == 11
    assert len(findings["near_duplicates"]) >= 10
    for group in findings["near_duplicates"]:
        thumbnails = [np.ravel(Image.open(path).resize((48, 48))) for path in group["paths"]]
        assert np.corrcoef(thumbnails).min() > 0.9, group


def test_audit_reports_the_same_shortcut_as_the_training_scan(tmp_path):
    for row, image in enumerate(generate_scenes("green date")):
        (directory := tmp_path / CLASSES[row // PHOTOS_PER_CLASS]).mkdir(exist_ok=True)
        image.save(directory / f"{row}.jpg")
    dataset = read_labelled(tmp_path)
    scan = scan_photos(PhotoSource.from_collection(dataset.paths), ExecutionContext())
    (shortcut,) = scan.find_shortcuts(np.searchsorted(CLASSES, dataset.labels), CLASSES)
    expected = {
        "source": str(tmp_path),
        "kind": "region",
        "classes": ["bog"],
        "message": shortcut.message,
        "boxes": [list(shortcut.boxes[0])],
    }
    assert audit(tmp_path)["shortcuts"] == [expected]


@pytest.mark.filterwarnings("error")
def test_audit_lists_unreadable_photos_without_warnings_even_if_none_is_readable(tmp_path):
    (path := tmp_path / "empty.jpg").touch()
    findings = audit(tmp_path)
    assert findings["unreadable"] == [{"path": str(path), "error": "the file is empty"}]
    assert findings["near_duplicates"] == findings["shortcuts"] == []
