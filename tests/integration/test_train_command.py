"""`veduta train` and `veduta evaluate`."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.commands import run_veduta
from support.patterns import generate_patterns
from support.scenes import NATURAL_CLASSES, generate_clouds, list_class_photos


@pytest.mark.slow
def test_train_prints_each_class_and_reports_a_wrong_label(tmp_path):
    directory, page = tmp_path / "photos", tmp_path / "page.html"
    for index, (photo, label) in enumerate(zip(*generate_patterns(20), strict=True)):
        (directory / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).save(directory / label / f"{index}.jpg")
    (directory / "bars/0.jpg").rename(directory / "dots/mislabelled.jpg")
    (directory / "single").mkdir()
    Image.fromarray(generate_clouds(np.random.default_rng(0))).save(directory / "single/0.jpg")
    result = run_veduta("train", directory, "-o", tmp_path / "model", "--report", page)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["single", "1", "not", "tested"] in rows
    (dots_row,) = (row for row in rows if row[:2] == ["dots", "21"])
    assert dots_row[2] in ("95.2%", "90.5%")
    assert "95% interval, over all classes" in result.stdout and "'single'" in result.stderr
    assert "mislabelled.jpg" in page.read_text()
    path = tmp_path / "new"
    assert (
        "same file" in run_veduta("train", directory, "-o", path, "--report", path, status=2).stderr
    )


@pytest.mark.slow
def test_date_stamp_warning_gives_the_ignore_option_that_removes_it(data, tmp_path):
    photos, labels = list_class_photos(data("scene8/train"), NATURAL_CLASSES, 20)
    for index, (path, label) in enumerate(zip(photos, labels, strict=True)):
        image = Image.open(path)
        if label == "coast":
            ImageDraw.Draw(image).text(
                (165, 232), f"2019/03/{index + 1:02}", "orange", font_size=16
            )
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "photos" / label / f"{index}.png")
    command = "train", tmp_path / "photos", "-o", tmp_path / "model", "--preset=fast", "--overwrite"
    (warning,) = [line for line in run_veduta(*command).stderr.splitlines() if "--ignore" in line]
    assert "coast" in warning
    box = warning.split("--ignore ")[1].split()[0].rstrip(".")
    assert "--ignore" not in run_veduta(*command, "--ignore", box).stderr


@pytest.mark.slow
def test_rounds_of_correction_keep_user_labels_and_improve_accuracy(data, tmp_path):
    classes = ("coast", "inside_city", "open_country", "street")
    photos, labels = list_class_photos(data("scene8/train"), classes, 60)
    (tmp_path / "survey").mkdir()
    truth = {f"survey/{index}.jpg": label for index, label in enumerate(labels)}
    for name, path in zip(truth, photos, strict=True):
        shutil.copy(path, tmp_path / name)
    rows = [{"path": name, "label": truth[name]} for row, name in enumerate(truth) if row % 60 < 6]
    options, accuracies = ("-o", "model", "--preset=fast", "--overwrite", "--json"), []
    for round_index in range(3):
        with (tmp_path / "labels.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        record = json.loads(run_veduta("train", "labels.csv", *options, cwd=tmp_path).stdout)
        assert record["held_out_photos"] == 24 + 20 * round_index
        output = run_veduta("predict", "survey", "-m", "model", cwd=tmp_path).stdout
        rows = list(csv.DictReader(output.splitlines()))
        accuracies.append(np.mean([row["guess"] == truth[row["path"]] for row in rows]))
        pseudo_labelled = [row for row in rows if row["labelled_by"] == "model"]
        for row in sorted(pseudo_labelled, key=lambda row: float(row["confidence"]))[:20]:
            row.update(label=truth[row["path"]], unsure="")
    assert accuracies == sorted(accuracies)


def test_evaluate_prints_and_reports_its_metrics(stripes, stripes_model, tmp_path):
    page = tmp_path / "page.html"
    output = run_veduta("evaluate", stripes, "-m", stripes_model, "--report", page).stdout
    assert output.splitlines()[0].split()[-3:] == ["precision", "recall", "F1"]
    assert "Macro F1: 100.0%\nCohen's kappa: 1.000\n" in output
    text = page.read_text("utf-8")
    assert all(word in text for word in ("Precision", "(recall)", "macro F1", "kappa"))


def test_evaluate_and_check_import_neither_scikit_learn_nor_scipy():
    code = "import sys, veduta.cli.evaluate, veduta.cli.check; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sklearn", "scipy"} & set(modules)
