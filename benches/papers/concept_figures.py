"""The figures of Perina et al.: concepts' nearest sectors, label maps and category vectors."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from veduta import _native
from veduta.features.extractor import FeatureExtractor
from veduta.features.preprocessing import Batch
from veduta.runtime.arrays import to_float32

from benches.papers.figures import create_panels, crop_box, draw_thumbnail_rows


def draw_nearest_sectors(extractor: FeatureExtractor, batch: Batch) -> Figure:
    """Draw the ten finest-level sectors nearest to each concept's prototype."""
    (vocabulary,), (encoder,) = extractor.vocabularies, extractor.encoders
    grids = np.stack([photo.get_histograms(encoder.settings["cells"]) for photo in batch])
    distances = _native.compute_intersection_distances(
        to_float32(grids.reshape(-1, grids.shape[3])[:, vocabulary.varying_bins]),
        to_float32(vocabulary.prototypes[:, vocabulary.varying_bins]),
    )
    rows = []
    for name, sectors in zip(vocabulary.names, distances.argsort(axis=0)[:10].T, strict=True):
        crops = [
            crop_box(
                batch[photo_index].copy_pixels(), np.array([x, y, x + 1, y + 1]) / grids.shape[1]
            )
            for photo_index, y, x in zip(*np.unravel_index(sectors, grids.shape[:3]), strict=True)
        ]
        rows.append((name, crops))
    return draw_thumbnail_rows(rows)


def draw_label_maps(extractor: FeatureExtractor, batch: Batch) -> Figure:
    """Draw each photo with its sectors' concept numbers, above its back-projection."""
    figure, panels = create_panels(2, len(batch), 2.2, 2.2)
    text_style = {"ha": "center", "va": "center", "backgroundcolor": "#ffffffb0"}
    photo_sectors = extractor.label_sectors(batch)
    for (upper_axes, lower_axes), photo, sectors in zip(
        panels.T, batch, photo_sectors, strict=True
    ):
        side = len(sectors.labels)
        upper_axes.imshow(photo.copy_pixels(), extent=(0, side, side, 0), cmap="gray")
        for (row, column), label in np.ndenumerate(sectors.labels):
            upper_axes.text(column + 0.5, row + 0.5, label + 1, **text_style)
        lower_axes.imshow(extractor.native.back_project(photo, None), cmap="gray", vmin=0, vmax=1)
        upper_axes.set_axis_off()
        lower_axes.set_axis_off()
    return figure


def draw_category_vectors(
    vectors: np.ndarray, labels: np.ndarray, concept_names: Sequence[str]
) -> Figure:
    """Draw each class's mean concept occurrence vector."""
    classes, concept_numbers = np.unique(labels), np.arange(len(concept_names)) + 1
    figure, panels = create_panels(len(classes), 1, 0.35 * len(concept_names) + 1, 1.2)
    for axes, label in zip(panels.flat, classes, strict=True):
        axes.bar(concept_numbers, 100 * vectors[labels == label].mean(axis=0))
        axes.set(title=label, xticks=concept_numbers, ylabel="% of area")
    panels[-1, 0].set_xlabel("concept")
    return figure
