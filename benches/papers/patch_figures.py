"""The figures of Yang et al.: seeds, entropy-rank curves, and the best and worst patches."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import veduta
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from skimage.segmentation import find_boundaries
from veduta.encoders.patches.corpus import Corpus, WindowIndices
from veduta.encoders.patches.mining import ClassCandidates, PatchSettings
from veduta.encoders.patches.seeding import score_contour_density
from veduta.features.preprocessing import PhotoLoader

from benches.papers.figures import create_panels, crop_box, draw_thumbnail_rows
from benches.papers.superpixels import score_superpixel_centres, segment_superpixels

MAX_PLOTTED_CLASSES = 15


def draw_seeds(
    settings: PatchSettings, preprocessing: veduta.Preprocessing, paths: Sequence[Path]
) -> Figure:
    """Draw one row per photo: superpixels, superpixel seeds, contours and contour seeds."""
    figure, panels = create_panels(len(paths), 4, 2.6, 2.4)
    batch, rng = PhotoLoader(preprocessing).load_batch(paths), np.random.default_rng(0)
    photo_windows = settings.cells.extract_windows(batch, settings.window)
    for row_axes, photo, windows in zip(panels, batch, photo_windows, strict=True):
        pixels, boxes = photo.copy_pixels(), windows.get_boxes()
        methods = (
            ("superpixel", score_superpixel_centres, find_boundaries(segment_superpixels(pixels))),
            ("contour", score_contour_density, veduta.contours(pixels)),
        )
        for (edge_axes, seed_axes), (name, score_windows, edges) in zip(
            row_axes.reshape(2, 2), methods, strict=True
        ):
            seeds = settings.detector.select_seeds(boxes, score_windows(pixels, windows), 20, rng)
            edge_axes.imshow(edges, cmap="gray_r")
            seed_axes.imshow(pixels, cmap="gray")
            seed_axes.set_title(f"{len(seeds)} {name} seeds")
            for start, end in boxes[seeds].reshape(-1, 2, 2) * pixels.shape[1::-1]:
                seed_axes.add_patch(Rectangle(start, *(end - start), fill=False, color="orange"))
    for axes in panels.flat:
        axes.set(xticks=[], yticks=[])
    return figure


def draw_rank_curves(class_candidates: Sequence[ClassCandidates], classes: Sequence[str]) -> Figure:
    """Draw each class's best, middle and worst entropy-rank curves."""
    plotted = class_candidates[:MAX_PLOTTED_CLASSES]
    figure, panels = create_panels(math.ceil(len(plotted) / 5), min(len(plotted), 5), 2.6, 2.2)
    for axes, candidates in zip(panels.flat, plotted, strict=False):
        for name, detector_index in _select_example_detectors(candidates).items():
            curve = candidates.curves[detector_index]
            axes.plot(np.arange(len(curve)) + 1, curve, label=name)
        axes.set(title=classes[candidates.label], xlabel="rank", ylabel="entropy, bits")
    panels[0, 0].legend()
    return figure


def draw_patches(
    corpus: Corpus,
    class_candidates: Sequence[ClassCandidates],
    classes: Sequence[str],
    paths: Sequence[Path],
) -> Figure:
    """Draw each class's best and worst seed, followed by its top validation matches."""
    rows, names = [], ("best", "worst")
    for candidates in class_candidates[:MAX_PLOTTED_CLASSES]:
        examples = _select_example_detectors(candidates)
        selected, (weights, seeds) = [examples[name] for name in names], candidates.detectors
        matches = corpus.find_top_windows(weights[selected], corpus.split.validation, 8)
        patches = WindowIndices(
            np.hstack([seeds.photos[selected, :1], matches.photos]),
            np.hstack([seeds.windows[selected, :1], matches.windows]),
        )
        for name, path_indices, boxes in zip(
            names, corpus.source_indices[patches.photos], corpus.gather_boxes(patches), strict=True
        ):
            photos = (veduta.read_image(paths[index]) for index in path_indices)
            crops = list(map(crop_box, photos, boxes, strict=True))
            rows.append((f"{classes[candidates.label]}, {name}", crops))
    return draw_thumbnail_rows(rows)


def _select_example_detectors(candidates: ClassCandidates) -> dict[str, int]:
    return {
        "best": candidates.order[0],
        "middle": candidates.order[len(candidates.order) // 2],
        "worst": candidates.curves.mean(axis=1).argmax(),
    }
