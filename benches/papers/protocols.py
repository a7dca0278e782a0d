"""The train/test splits that each published benchmark prescribes."""

from pathlib import Path

import numpy as np
from veduta import DataError

from benches.common.datasets import Dataset

# Training and test photos per class. None means half for training, and the remainder for testing.
SPLIT_SIZES = {"scene15": (100, None), "sports": (70, 60), "halves": (None, None)}


def split_dataset(
    directory: Path, protocol: str, seed: int, list_directory: Path | None = None
) -> tuple[Dataset, Dataset]:
    """Return the training and test sets.

    "indoor67" reads the official lists in `list_directory`. Any other `protocol` uses the
    subdirectories train/ and test/ if both exist, and otherwise draws a split from `seed`.
    """
    if protocol == "indoor67":
        list_directory = list_directory or directory
        return (
            Dataset.from_path(list_directory / "TrainImages.txt", directory),
            Dataset.from_path(list_directory / "TestImages.txt", directory),
        )
    if (directory / "train").is_dir() and (directory / "test").is_dir():
        return Dataset.from_path(directory / "train"), Dataset.from_path(directory / "test")
    dataset, rng = Dataset.from_path(directory), np.random.default_rng(seed)
    train_rows, test_rows = [], []
    for label in np.unique(dataset.labels).tolist():
        rows = rng.permutation(np.flatnonzero(dataset.labels == label)).tolist()
        train_size, test_size = SPLIT_SIZES[protocol]
        train_size = train_size or max(1, len(rows) // 2)
        if len(rows) < (required_count := train_size + (test_size or 1)):
            message = f"{label} has {len(rows)} photos, and {protocol} needs {required_count}"
            raise DataError(message)
        train_rows += rows[:train_size]
        test_rows += rows[train_size:][:test_size]
    return dataset.select_rows(train_rows), dataset.select_rows(test_rows)
