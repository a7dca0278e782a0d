import shutil

import pytest
import veduta
from PIL import Image, ImageOps


@pytest.fixture(scope="session")
def encoded_review_directory(stripes, tmp_path_factory):
    """The stripes, tinted by class so that they cluster, with the cache of their review."""
    directory = tmp_path_factory.mktemp("review")
    for path in shutil.copytree(stripes, directory / "photos").glob("*/*.jpg"):
        tint = {"level": "red", "slanted": "green", "upright": "blue"}[path.parent.name]
        ImageOps.colorize(Image.open(path), tint, "white").save(path)
    veduta.Review(directory / "photos", directory / "labels.csv")
    return directory


@pytest.fixture
def review(encoded_review_directory, tmp_path, monkeypatch):
    """A review of "photos" with "labels.csv", in a fresh working directory."""
    monkeypatch.chdir(shutil.copytree(encoded_review_directory, tmp_path / "work"))
    return veduta.Review("photos", "labels.csv")
