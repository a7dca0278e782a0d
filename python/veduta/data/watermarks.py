"""Watermarks: fixed marks near a border, such as a date stamp, an info bar, a logo or a frame.

A scene's edges move from photo to photo, and a watermark's do not. A photo is resampled to a square
and divided into cells, 64 perpendicular to a border and 16 parallel to it, once in rows and once in
columns. A cell has an *edge* if its brightness (green), its redness (red minus green) or its stroke
density rises or falls across it by more than is typical nearby. The digits of a date change, but
the edges at the top and bottom of its line stay, whatever its colour.

If a fraction p of a class's n photos have an edge in a cell, where that class's base rate is q, the
cell's evidence is the log likelihood ratio n·KL(p‖q), minus an allowance for chance. A watermark is
a window near a border with much evidence, and far more than any window in the centre: a fixed
camera, or a burst, repeats the centre too. The watermark then grows over cells with weak evidence.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veduta.images.boxes import Box
from veduta.runtime.arrays import Array, UInt8Array

_CELLS_ACROSS = 64
_CELLS_ALONG = 16
# The bits that `_native.compute_edge_signature` packs into 1,536 bytes.
# Rows or columns; rising or falling brightness, stroke density and redness; and the cell.
_SIGNATURE_SHAPE = (2, 6, _CELLS_ACROSS, _CELLS_ALONG)
# A watermark is within this many cells of a border.
_MAX_DEPTH = 20
_CENTRE = np.s_[..., _MAX_DEPTH:-_MAX_DEPTH, 5:-5]
_WINDOW_DEPTH = 6
_WINDOW_LENGTH = 3
_MIN_BASE_RATE = 0.06
_MIN_STRONG_RATE = 0.45
_MIN_WEAK_RATE = 0.3
# Evidence is in nats.
_CHANCE_ALLOWANCE = 6.0
_MIN_EVIDENCE = 22.0
_CENTRE_EVIDENCE_FACTOR = 3.0
# More photos of a class would add nothing, but would make the slightest regularity significant.
_MAX_PHOTOS_PER_CLASS = 200
_MAX_EFFECTIVE_SAMPLE_SIZE = 30


class Watermark(NamedTuple):
    """`box` has a wide margin along the border, where cells are coarse. `core_box` has less.

    `bit_indices` are its edges in an edge signature. `rate` is their mean frequency in its class,
    and `base_rate` that of all edges of the same kinds.
    """

    box: Box
    core_box: Box
    evidence: float
    bit_indices: Array
    rate: float
    base_rate: float

    def match_signatures(self, edge_signatures: UInt8Array) -> Array:
        """Return whether each photo, a row of `edge_signatures`, has this watermark."""
        shifts = (7 - self.bit_indices % 8).astype(np.uint8)
        bits = edge_signatures[:, self.bit_indices // 8] >> shifts & 1
        return bits.mean(axis=1) > self.base_rate + 0.4 * (self.rate - self.base_rate)


def build_visibility_mask(ignore: Sequence[Box]) -> Array:
    """Return which bits of an edge signature belong to cells that no box in `ignore` touches."""
    is_visible = np.ones(_SIGNATURE_SHAPE, bool)
    # Scanners and resizing leave a one-pixel line at the border, which is too thin to matter.
    is_visible[:, :, [0, -1]] = False
    for left, top, right, bottom in ignore:
        x_range, y_range = (left, right), (top, bottom)
        for axis, (across, along) in enumerate([(y_range, x_range), (x_range, y_range)]):
            rows = _select_cells(*across, _CELLS_ACROSS, margin=1)
            is_visible[axis, :, rows, _select_cells(*along, _CELLS_ALONG)] = False
    return is_visible


def find_watermarks(edge_signatures: UInt8Array, is_visible: Array) -> Iterator[Watermark]:
    """Yield the watermarks on most photos of one class, each a row of `edge_signatures`."""
    sample = edge_signatures[:: -(-len(edge_signatures) // _MAX_PHOTOS_PER_CLASS)]
    rates = np.unpackbits(sample, axis=1).mean(axis=0).reshape(_SIGNATURE_SHAPE)
    base_rates = rates.mean(axis=(2, 3), keepdims=True).clip(_MIN_BASE_RATE, 0.5)
    p, q = rates.clip(base_rates, 1 - 1e-9), base_rates
    divergence = p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))
    sample_size = min(len(sample), _MAX_EFFECTIVE_SAMPLE_SIZE)
    evidence = (sample_size * divergence - _CHANCE_ALLOWANCE).clip(0) * is_visible
    strong_evidence = evidence * (rates >= _MIN_STRONG_RATE)
    weak_evidence = evidence * (rates >= _MIN_WEAK_RATE)
    centre_evidence = _sum_windows(strong_evidence[_CENTRE].sum(axis=1)).max()
    threshold = _MIN_EVIDENCE + _CENTRE_EVIDENCE_FACTOR * centre_evidence
    all_bit_indices = np.arange(rates.size).reshape(_SIGNATURE_SHAPE)
    # The top, bottom, left and right borders. A band's rows run from its border inwards.
    for axis, direction in ((0, 1), (0, -1), (1, 1), (1, -1)):
        band = np.s_[axis, :, : direction * (_MAX_DEPTH + (direction < 0)) : direction]
        remaining_evidence = strong_evidence[band].copy()
        while (window_sums := _sum_windows(remaining_evidence.sum(axis=0))).max() >= threshold:
            depth, start, stop = _grow_best_window(weak_evidence[band].sum(axis=0), window_sums)
            extent = np.s_[:, :depth, start:stop]
            bit_indices = all_bit_indices[band][extent][remaining_evidence[extent] > 0]
            yield Watermark(
                _build_box(axis, direction, depth, start, stop, margin=1.5),
                _build_box(axis, direction, depth, start, stop, margin=0.25),
                float(strong_evidence.flat[bit_indices].sum()),
                bit_indices,
                float(rates.flat[bit_indices].mean()),
                float(base_rates.flat[bit_indices // (_CELLS_ACROSS * _CELLS_ALONG)].mean()),
            )
            remaining_evidence[:, :, start:stop] = 0


def _select_cells(start: float, stop: float, cell_count: int, margin: int = 0) -> slice:
    return slice(max(int(start * cell_count) - margin, 0), int(np.ceil(stop * cell_count)) + margin)


def _sum_windows(evidence: Array) -> Array:
    windows = sliding_window_view(evidence, (_WINDOW_DEPTH, _WINDOW_LENGTH), axis=(-2, -1))
    return windows.sum(axis=(-2, -1))


def _grow_best_window(evidence: Array, window_sums: Array) -> tuple[int, int, int]:
    """Return the best window's watermark as its depth, and its start and stop along the border."""
    row, column = map(int, np.unravel_index(window_sums.argmax(), window_sums.shape))
    column_evidence = evidence[max(row - 1, 0) : row + _WINDOW_DEPTH + 1].sum(axis=0)
    start, stop = _grow_range(column_evidence, column, _WINDOW_LENGTH, max_gap=2)
    _, depth = _grow_range(evidence[:, start:stop].sum(axis=1), row, _WINDOW_DEPTH, max_gap=5)
    return depth, start, stop


def _grow_range(evidence: Array, start: int, length: int, max_gap: int) -> tuple[int, int]:
    """Return the start and stop of the non-zero runs of `evidence` that overlap a range."""
    indices = np.flatnonzero(evidence)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > max_gap + 1) + 1)
    overlapping_runs = [run for run in runs if run[0] < start + length and run[-1] >= start]
    return int(overlapping_runs[0][0]), int(overlapping_runs[-1][-1]) + 1


def _build_box(axis: int, direction: int, depth: int, start: int, stop: int, margin: float) -> Box:
    """Return a box from the border, extended along it by `margin` cells for longer text."""
    thickness = (depth + 1) / _CELLS_ACROSS
    across = (0.0, thickness) if direction > 0 else (1 - thickness, 1.0)
    along = (
        0.0 if start <= 2 else (start - margin) / _CELLS_ALONG,
        1.0 if stop >= _CELLS_ALONG - 2 else (stop + margin) / _CELLS_ALONG,
    )
    (left, right), (top, bottom) = (across, along) if axis else (along, across)
    return round(left, 2), round(top, 2), round(right, 2), round(bottom, 2)
