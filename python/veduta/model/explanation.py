"""The exact attribution of one photo's score to pixels, patches and concepts."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from veduta import _native
from veduta.features.descriptions import SectorLabels
from veduta.images.sources import Photo
from veduta.runtime.arrays import Float32Array, IndexArray, UInt8Array

_MAX_LISTED_PATCHES = 50


@dataclass(frozen=True)
class Patch:
    """A patch detector's best match. `evidence` is the contribution of all its matches.

    `box` is (left, top, right, bottom) in pixels of the upright original. `label` is the class that
    the detector was trained for, and `detector` is its index in the model.
    """

    box: tuple[int, int, int, int]
    evidence: float
    label: Any
    detector: int


@dataclass(frozen=True, eq=False)
class ConceptGrid:
    """The background concepts of one photo: their `names`, their area fractions (`shares`), and
    their contributions to the score (`evidence`).

    A model may have several vocabularies, each of which covers the whole photo. `grids` has each
    vocabulary's most likely concept for every sector, and `labels` is the first grid.
    """

    names: tuple[str, ...]
    shares: Float32Array
    evidence: Float32Array
    grids: list[IndexArray]

    @property
    def labels(self) -> IndexArray:
        return self.grids[0]

    @classmethod
    def from_fields(cls, vocabularies: list[dict[str, Any]], names: tuple[str, ...]) -> ConceptGrid:
        """Concatenate the native attributions of all vocabularies."""
        fractions, evidence, grids = [], list[Float32Array](), []
        for fields in vocabularies:
            sectors = SectorLabels(**fields["sectors"])
            fractions.append(sectors.compute_area_fractions(len(fields["evidence"])))
            grids.append(sectors.labels + sum(map(len, evidence)))
            evidence.append(fields["evidence"])
        return cls(names, np.concatenate(fractions), np.concatenate(evidence), grids)


@dataclass(frozen=True, eq=False)
class Explanation:
    """The attribution of a photo's score: `evidence_map.sum() + bias` equals `score`.

    `SceneModel.explain` returns one. It displays itself in a notebook.

    Attributes
    ----------
    label, versus, score
        The explained class, and its decision value, minus that of `versus` if one was given.
    bias : float
        The non-spatial term of the score.
    shares : dict from str to float
        The contribution of each encoder family: "texture", "patches", "concepts" and "network".
    concepts : ConceptGrid or None
        The background concepts, whose `evidence` sums to `shares["concepts"]`.
    prediction, confidence, unsure, reason, runner_up, answered_by
        The model's prediction, as in `Prediction`. The stage that made it is the one explained.
    size : (int, int)
        The width and height of the upright original.

    Examples
    --------
    >>> result = model.explain(photos[0])
    >>> abs(sum(patch.evidence for patch in result.patches) - result.shares["patches"]) < 1e-4
    True
    """

    label: Any
    score: float
    bias: float
    versus: Any
    prediction: Any
    confidence: float
    unsure: bool
    reason: str | None
    runner_up: Any
    answered_by: str | None
    shares: dict[str, float]
    size: tuple[int, int]
    concepts: ConceptGrid | None = field(repr=False)
    # The index of the stage, and that of its first detector among the detectors of all stages.
    stage: int = field(repr=False)
    first_detector: int = field(repr=False)
    # Each patch detector's class, its best box in fractions of the photo, and its contribution.
    detector_labels: list[Any] = field(repr=False)
    detector_boxes: Float32Array = field(repr=False)
    detector_evidence: Float32Array = field(repr=False)
    # The attribution before rasterisation: boxes in fractions of the photo, and contributions.
    boxes: Float32Array = field(repr=False)
    amounts: Float32Array = field(repr=False)
    # The decoded photo, which may be reduced or grey, and the photo as it was given.
    pixels: UInt8Array = field(repr=False)
    photo: Photo = field(repr=False)
    channel_order: str = field(repr=False)

    @cached_property
    def evidence_map(self) -> Float32Array:
        """The contribution of each pixel of the original to the score: float32 (height, width)."""
        return self.evidence_at(*self.size)

    def evidence_at(self, width: int, height: int) -> Float32Array:
        """Return the evidence map with shape (height, width), and the same sum."""
        return _native.paint_boxes(self.boxes, self.amounts, width, height)

    @cached_property
    def patches(self) -> list[Patch]:
        """Every patch with non-zero evidence, in descending order of evidence."""
        corners = self.detector_boxes * np.tile(self.size, 2)
        corners = np.hstack([np.floor(corners[:, :2] + 1e-3), np.ceil(corners[:, 2:] - 1e-3)])
        boxes, evidence = corners.astype(int).tolist(), self.detector_evidence.tolist()
        labels, offset = self.detector_labels, self.first_detector
        return [
            Patch(tuple(boxes[index]), evidence[index], labels[index], offset + index)
            for index in np.argsort(-self.detector_evidence, stable=True).tolist()
            if evidence[index]
        ]

    @property
    def patches_for(self) -> list[Patch]:
        """Up to 50 patches that raise the score, strongest first."""
        return [patch for patch in self.patches[:_MAX_LISTED_PATCHES] if patch.evidence > 0]

    @property
    def patches_against(self) -> list[Patch]:
        """Up to 50 patches that lower the score, strongest first."""
        return [patch for patch in self.patches[::-1][:_MAX_LISTED_PATCHES] if patch.evidence < 0]

    def save_png(self, path: str | os.PathLike[str]) -> None:
        """Write one image of the prediction, the evidence map and the strongest patches."""
        from veduta.report.figure import save_figure

        save_figure(self, path)

    def _repr_html_(self) -> str:
        from veduta.report.explanation import render_notebook_html

        return render_notebook_html(self)
