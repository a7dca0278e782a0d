"""Runs the demo, and trains, predicts and maps, with the veduta that is installed."""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

with tempfile.TemporaryDirectory() as working_directory:
    rng = np.random.default_rng(0)
    for label, coordinates in zip(("level", "upright"), np.indices((96, 96)), strict=True):
        (class_directory := Path(working_directory, "photos", label)).mkdir(parents=True)
        for index in range(6):
            pixels = (
                128
                + 60 * np.sin(coordinates / rng.uniform(2, 4))
                + rng.normal(0, 9, coordinates.shape)
            )
            Image.fromarray(pixels.astype(np.uint8)).save(class_directory / f"{index}.jpg")
    for command in (
        "demo",
        "train photos -o model",
        "predict photos -m model -o labels.csv",
        "map photos -o maps",
    ):
        subprocess.run(
            [sys.executable, "-m", "veduta", *command.split()], cwd=working_directory, check=True
        )
    rows = list(csv.DictReader(Path(working_directory, "labels.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == ["level"] * 6 + ["upright"] * 6
    assert Path(working_directory, "veduta-demo", "evidence.html").stat().st_size > 10_000
