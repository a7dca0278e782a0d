"""A runner for the command line, and a small labelled dataset with a model trained on it."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

VEDUTA_COMMAND = [sys.executable, "-m", "veduta"]


def run_veduta(*arguments, status=0, **options):
    process = subprocess.run(
        [*VEDUTA_COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", **options
    )
    assert process.returncode == status, process.stderr
    return process


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """A directory of three classes of 12 noisy photos. Each class has one stripe orientation."""
    directory = tmp_path_factory.mktemp("stripes")
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:128, :128]
    for name, coordinate in {"level": y, "slanted": (x + y) * 0.7, "upright": x}.items():
        (directory / name).mkdir()
        for index in range(12):
            wave = 60 * np.sin(coordinate / rng.uniform(1.5, 4) + rng.uniform(0, 6))
            pixels = (128 + wave + rng.normal(0, 20, x.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / name / f"{index:02}.jpg")
    return directory


@pytest.fixture(scope="session")
def stripes_model(stripes):
    path = stripes.with_suffix(".veduta")
    run_veduta("train", stripes, "-o", path, "--preset=fast")
    return path
