"""Training time, peak memory and model size by class count, for docs/limits.md.

Each miniplaces class is divided into as many classes of ten photos as are needed.
"""

import csv
import tempfile
from pathlib import Path

import numpy as np

from benches.common.datasets import load_split
from benches.common.doc_tables import build_parser, format_table, write_block
from benches.common.timing import measure_command

PHOTOS_PER_CLASS = 10


def write_label_table(csv_path: Path, class_count: int) -> None:
    paths, labels = load_split("miniplaces", "spare")
    _, class_starts = np.unique(labels, return_index=True)
    offsets = np.arange(class_count // len(class_starts) * PHOTOS_PER_CLASS)
    with csv_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label"])
        for position, photo_index in enumerate((class_starts[:, None] + offsets).ravel()):
            writer.writerow([paths[photo_index], f"c{position // PHOTOS_PER_CLASS}"])


def main() -> None:
    build_parser(__doc__).parse_args()
    rows = []
    for class_count in 100, 400, 1000:
        with tempfile.TemporaryDirectory() as work_directory:
            csv_path, model_path = Path(work_directory, "labels.csv"), Path(work_directory, "model")
            write_label_table(csv_path, class_count)
            result = measure_command("train", csv_path, "-o", model_path, "-j1")
            file_megabytes = model_path.stat().st_size / 1e6
        values = class_count, result.seconds, result.peak_megabytes, file_megabytes
        rows.append([f"{value:,.0f}" for value in values])
        print(rows[-1], flush=True)
    table = format_table(["Classes", "Seconds", "Peak MB", "File, MB"], rows)
    write_block("limits.md", "classes", table)


if __name__ == "__main__":
    main()
