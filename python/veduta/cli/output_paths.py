"""Parameter types of outputs, which refuse a suffix that names another file format."""

from pathlib import Path
from typing import Any

import click

from veduta.files.discovery import UNSUPPORTED_MEDIA_SUFFIXES, is_archive
from veduta.files.signatures import PHOTO_SUFFIXES
from veduta.runtime.errors import DataError

# Any other suffix, as in labels.txt or model.v2, implies no format.
_FORMAT_SUFFIXES = PHOTO_SUFFIXES | UNSUPPORTED_MEDIA_SUFFIXES | {
    ".accdb", ".arrow", ".avro", ".ckpt", ".csv", ".db", ".dbf", ".doc", ".docx", ".dta", ".duckdb",
    ".faiss", ".feather", ".geojson", ".gguf", ".gml", ".gpkg", ".gpx", ".h5", ".hdf5", ".htm",
    ".html", ".ipynb", ".joblib", ".json", ".jsonl", ".keras", ".kml", ".kmz", ".mat", ".md",
    ".mdb", ".mlmodel", ".mlpackage", ".nc", ".ndjson", ".npy", ".npz", ".numbers", ".ods", ".odt",
    ".onnx", ".orc", ".parquet", ".pb", ".pickle", ".pkl", ".pptx", ".pt", ".pth", ".rdata", ".rds",
    ".rtf", ".sav", ".shp", ".sql", ".sqlite", ".sqlite3", ".tab", ".tex", ".tflite", ".toml",
    ".tsv", ".veduta", ".xls", ".xlsb", ".xlsm", ".xlsx", ".xml", ".xmp", ".yaml", ".yml",
}  # fmt: skip


class OutputPath(click.Path):
    """The path of an output that is `description`. `suffixes` are those of its format."""

    def __init__(self, description: str, *suffixes: str) -> None:
        super().__init__(path_type=Path, readable=False)
        self._description, self._suffixes = description, suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(value)
        suffix = path.suffix.lower()
        if suffix in PHOTO_SUFFIXES and path.is_file():
            raise DataError(f"{path} is an input or another image: choose another output")
        names_format = suffix in _FORMAT_SUFFIXES or is_archive(suffix)
        if names_format and suffix not in self._suffixes and not path.is_dir():
            example = path.with_suffix(self._suffixes[0] if self._suffixes else "")
            message = f"this output is {self._description}, not {suffix}; name it {example}."
            self.fail(message, param, ctx)
        return path


CSV = OutputPath("a CSV file", ".csv")
HTML = OutputPath("an HTML page", ".html", ".htm")
CSV_OR_HTML = OutputPath("a CSV file or an HTML page", ".csv", ".html", ".htm")
MODEL = OutputPath("in veduta's own format", ".veduta")
DIRECTORY = OutputPath("a directory")
