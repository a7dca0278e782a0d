"""The BSDS500 boundary benchmark (Arbeláez et al. 2011): ODS, OIS and AP of contour maps."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from veduta import _native
from veduta.files.atomic import open_atomic
from veduta.images.bit_depth import assume_full_range
from veduta.images.formats import DecodeOptions
from veduta.images.loading import load_photo
from veduta.runtime.arrays import Array, UInt8Array, to_float32
from veduta.runtime.errors import DataError, import_extra
from veduta.runtime.parallel import ExecutionContext
from veduta.runtime.validation import validate_integer
from veduta.sketch_tokens.ground_truth import GroundTruth, format_names, read_matching_boundaries

MAX_THRESHOLD_COUNT = 255

_MAX_SIDE = 8192
# A map is thick if a 3×3 erosion leaves more than this fraction of its total strength.
_THICK_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class Scores:
    """The F-measure at the best threshold for the data set (`ods`) and for each map (`ois`), and
    the average precision (`ap`).

    `threshold` is that of `ods`. `recall` and `precision` have one value for each of `thresholds`.
    `suppressed` counts the maps that were given non-maximum suppression before scoring.
    """

    ods: float
    ois: float
    ap: float
    threshold: float
    thresholds: Array
    recall: Array
    precision: Array
    suppressed: int = 0


def score_contours(
    maps: Sequence[str | os.PathLike[str] | Array],
    truths: Sequence[GroundTruth],
    *,
    thresholds: int = 99,
    suppress: bool | None = None,
    n_jobs: int | None = None,
) -> Scores:
    """Score contour maps against annotated boundaries, by the BSDS500 protocol.

    Parameters
    ----------
    maps : sequence of paths or arrays
        Contours are bright. Integers span their dtype's full range, and floats span 0 to 1.
    truths : sequence of paths or arrays
        For each map a BSDS MAT file, a PNG, a directory of PNGs, or an array ([annotators,] H, W).
    thresholds : int
        The number of points on the precision–recall curve.
    suppress : bool, optional
        Whether to apply non-maximum suppression. By default, only to maps that have not had it.
    n_jobs : int, optional
        Threads. By default every core, up to OMP_NUM_THREADS.

    Returns
    -------
    Scores
        With `ods`, `ois` and `ap`, and the curve's `recall` and `precision`.

    Examples
    --------
    >>> import numpy as np
    >>> veduta.score_contours([np.eye(64)], [np.eye(64)], thresholds=3).ods
    1.0
    """
    validate_integer("thresholds", thresholds, maximum=MAX_THRESHOLD_COUNT)
    if len(maps) != len(truths) or not len(maps):
        raise DataError(f"there are {len(maps)} maps and {len(truths)} ground truths: give pairs")
    threshold_values = np.linspace(1 / (thresholds + 1), 1 - 1 / (thresholds + 1), thresholds)
    grey_levels = np.searchsorted(np.arange(256) / 255, threshold_values).tolist()
    indices = range(len(maps))
    names = [maps[i] if isinstance(maps[i], str | os.PathLike) else f"map {i}" for i in indices]

    def read_pair(index: int) -> tuple[UInt8Array, UInt8Array]:
        with assume_full_range():
            strengths = load_photo(maps[index], DecodeOptions(grey=True)).pixels[:, :, 0]
        if max(strengths.shape) > _MAX_SIDE:
            raise DataError(f"{names[index]} exceeds the limit of {_MAX_SIDE:,} pixels per side")
        return strengths, read_matching_boundaries(truths[index], names[index], strengths.shape)

    def inspect_map(index: int) -> tuple[bool, bool, bool]:
        strengths, _ = read_pair(index)
        return has_thick_contours(strengths), bool(strengths.mean() > 170), strengths.max() == 1

    def count_matches(index: int) -> Array:
        strengths, boundaries = read_pair(index)
        if should_suppress[index]:
            strengths = np.rint(_native.suppress_contours(to_float32(strengths))).astype(np.uint8)
        return _native.count_boundary_matches(strengths, boundaries, grey_levels)

    # Every pair is validated first, so that an error in the last is not found minutes later.
    flags = list(ExecutionContext(n_jobs).map_items(inspect_map, indices))
    is_thick, is_bright, is_binary = np.array(flags).T
    should_suppress = is_thick if suppress is None else np.full(len(maps), suppress)
    for mask, message in (
        (is_thick & ~should_suppress, "not suppressed, and so scored low"),
        (is_bright, "mostly bright, but contours must be bright on dark"),
        (is_binary, "no brighter than 1, but strengths must run from 0 to 255"),
    ):
        if mask.any():
            flagged_names = format_names([names[index] for index in np.flatnonzero(mask)])
            warnings.warn(f"{flagged_names}: {message}", stacklevel=2)
    # Maps are scored in turn, because the native call already runs on every thread.
    counts = list(ExecutionContext(n_jobs, map).map_items(count_matches, indices, "Scoring"))
    return compute_scores(np.array(counts), threshold_values, int(should_suppress.sum()))


def has_thick_contours(strengths: UInt8Array) -> bool:
    """Return whether the (H, W) map `strengths` appears not to have had non-maximum suppression."""
    column_minima = np.minimum(np.minimum(strengths[:-2], strengths[1:-1]), strengths[2:])
    left, centre, right = column_minima[:, :-2], column_minima[:, 1:-1], column_minima[:, 2:]
    eroded = np.minimum(np.minimum(left, centre), right)
    return bool(eroded.sum() > _THICK_FRACTION * strengths.sum())


def compute_scores(counts: Array, thresholds: Array, suppressed_count: int = 0) -> Scores:
    """Reduce `counts`, (maps, thresholds, 4): recalled, annotated, correct and predicted pixels."""
    recall, precision = _compute_recall_precision(counts.sum(axis=0))

    indices = np.arange(len(thresholds))
    positions = np.linspace(0, indices[-1], 99 * indices[-1] + 1)
    f_measures = _compute_f_measure(
        np.interp(positions, indices, recall), np.interp(positions, indices, precision)
    )
    ods_threshold = np.interp(positions[f_measures.argmax()], indices, thresholds)

    best_indices = _compute_f_measure(*_compute_recall_precision(counts)).argmax(axis=1)
    best_counts = counts[np.arange(len(counts)), best_indices].sum(axis=0)
    ois = _compute_f_measure(*_compute_recall_precision(best_counts))

    unique_recalls, first_indices = np.unique(recall, return_index=True)
    curve = np.interp(np.arange(101) / 100, unique_recalls, precision[first_indices], 0, 0)
    ap = curve.sum() / 100 if len(unique_recalls) > 1 else 0
    scalars = float(f_measures.max()), float(ois), float(ap), float(ods_threshold)
    return Scores(*scalars, thresholds, recall, precision, suppressed_count)


def validate_plot_path(path: Path) -> None:
    """Raise unless `path` has the suffix of a supported format, and matplotlib is installed."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{path} must end in .png, .svg or .pdf")
    import_extra("matplotlib", "plot", "A plot")


def plot_precision_recall(scores: Scores, path: Path) -> None:
    """Write the precision–recall curve to `path`, with its ODS point and iso-F lines."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 5), dpi=150, layout="constrained")
    axes = figure.add_subplot(
        xlim=(0, 1), ylim=(0, 1), xlabel="Recall", ylabel="Precision", aspect="equal"
    )
    grid = np.meshgrid(*[np.linspace(0, 1, 101)] * 2)
    iso_lines = axes.contour(
        *grid, _compute_f_measure(*grid), np.arange(1, 10) / 10, colors="0.75", linewidths=0.6
    )
    axes.clabel(iso_lines, fmt="F = %.1f", fontsize=7)
    # Precision is undefined at thresholds above the strongest contour.
    is_defined = scores.recall > 0
    label = f"ODS {scores.ods:.3f}, OIS {scores.ois:.3f}, AP {scores.ap:.3f}"
    axes.plot(scores.recall[is_defined], scores.precision[is_defined], color="C0", label=label)
    ods_recall = np.interp(scores.threshold, scores.thresholds, scores.recall)
    ods_precision = np.interp(scores.threshold, scores.thresholds, scores.precision)
    axes.plot(ods_recall, ods_precision, "o", color="C0")
    axes.legend(loc="lower left")
    with open_atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _compute_f_measure(recall: Array, precision: Array) -> Array:
    """Return the harmonic mean, or 0 where both are 0."""
    return 2 * recall * precision / np.maximum(recall + precision, np.finfo(float).tiny)


def _compute_recall_precision(counts: Array) -> tuple[Array, Array]:
    recalled, annotated, correct, predicted = np.moveaxis(counts, -1, 0)
    return recalled / np.maximum(annotated, 1), correct / np.maximum(predicted, 1)
