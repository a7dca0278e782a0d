from pathlib import Path

from veduta.files.paths import make_absolute, make_relative, normalise_path


def test_normalise_path_ignores_spelling_but_follows_no_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("link.jpg").symlink_to("caf\u00e9.jpg")
    key = normalise_path(Path.cwd() / "caf\u00e9.jpg")
    assert normalise_path("./site/../cafe\u0301.jpg") == key != normalise_path("link.jpg")
    assert make_absolute("site/../link.jpg") == Path.cwd() / "link.jpg"


def test_make_relative_is_valid_from_a_linked_directory(tmp_path):
    (tmp_path / "outer/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("outer/inner")
    assert make_relative(tmp_path / "photos", tmp_path / "outer") == Path("../photos")
    assert make_relative(tmp_path / "photos", tmp_path / "link") == Path("../../photos")
