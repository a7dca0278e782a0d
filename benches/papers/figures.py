"""Plotting functions for both papers' figures."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

_THUMBNAIL_SIDE = 64
_THUMBNAIL_PITCH = _THUMBNAIL_SIDE + 4


def create_panels(
    row_count: int, column_count: int, width: float, height: float
) -> tuple[Figure, np.ndarray]:
    """Return a figure and its grid of axes, each about `width`×`height` inches."""
    figure = Figure((column_count * width + 1, row_count * height + 0.5), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def draw_count_matrix(
    counts: np.ndarray, row_names: Sequence[str], column_names: Sequence[str]
) -> Figure:
    """Draw `counts` as percentages of each row's total."""
    fractions = counts / np.sum(counts, axis=1, keepdims=True).clip(1e-9)
    width, height = 0.4 * len(column_names) + 1.5, 0.4 * len(row_names) + 1.5
    figure, ((axes,),) = create_panels(1, 1, width, height)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.set_yticks(range(len(row_names)), row_names)
    axes.set_xticks(range(len(column_names)), column_names, rotation=90)
    for row, column in np.argwhere(fractions >= 0.05):
        fraction = fractions[row, column]
        colour = "white" if fraction > 0.5 else "black"
        axes.text(column, row, f"{100 * fraction:.0f}", ha="center", va="center", color=colour)
    return figure


def draw_confusion_matrix(
    true_labels: np.ndarray, predicted_labels: np.ndarray, classes: Sequence[str]
) -> Figure:
    is_true, is_predicted = (
        labels[:, None] == np.array(classes) for labels in (true_labels, predicted_labels)
    )
    return draw_count_matrix(is_true.T.astype(int) @ is_predicted, classes, classes)


def crop_box(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    """`box` is left, top, right and bottom, as fractions of the photo's size."""
    left, top, right, bottom = (box * np.tile(pixels.shape[1::-1], 2)).astype(int)
    return pixels[top : max(bottom, top + 1), left : max(right, left + 1)]


def draw_thumbnail_rows(rows: Sequence[tuple[str, Sequence[np.ndarray]]]) -> Figure:
    """Each of `rows` is a title and its images."""
    column_count = max(len(images) for _, images in rows)
    canvas_size = column_count * _THUMBNAIL_PITCH, len(rows) * _THUMBNAIL_PITCH
    canvas = Image.new("RGB", canvas_size, "white")
    for row, (_, images) in enumerate(rows):
        for column, pixels in enumerate(images):
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
            corner = column * _THUMBNAIL_PITCH, row * _THUMBNAIL_PITCH
            canvas.paste(image.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)), corner)
    figure, ((axes,),) = create_panels(1, 1, 0.7 * column_count + 1, 0.7 * len(rows))
    axes.imshow(canvas)
    axes.set_xticks([])
    row_centres = np.arange(len(rows)) * _THUMBNAIL_PITCH + _THUMBNAIL_SIDE / 2
    axes.set_yticks(row_centres, [title for title, _ in rows])
    return figure
