"""Directory trees and label files for tests that never decode a photo."""

from veduta.data.labels import read_labelled


def create_files(directory, *names):
    """Create an empty file at each relative path in `names`, and return the paths."""
    paths = [directory / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths


def read_label_text(directory, text, **options):
    """Write `text` to labels.csv in `directory`, and return what `read_labelled` reads from it."""
    (directory / "labels.csv").write_text(text, "utf-8")
    return read_labelled(directory / "labels.csv", **options)
