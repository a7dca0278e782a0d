"""The report of `veduta explain`, and an `Explanation`'s display in a notebook."""

import html
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from veduta import _native
from veduta.features.preprocessing import PreparedPhoto
from veduta.images.loading import LoadedPhoto, map_photos
from veduta.images.sources import Photo, PhotoSource
from veduta.model.explanation import Explanation, Patch
from veduta.model.scene import SceneModel
from veduta.report.concept_views import ConceptMap, Swatch, build_concept_map, build_swatches
from veduta.report.patch_examples import build_patch_examples, find_training_photos
from veduta.report.rendering import StrPath, format_photo_names, render_page, write_page
from veduta.report.thumbnails import (
    EmbeddedImage,
    draw_evidence_overlay,
    embed_image,
    load_explained_photo,
)
from veduta.runtime.arrays import to_float32
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import ExecutionContext
from veduta.runtime.validation import unwrap_estimator, validate_integer

DEFAULT_LIMIT = 200

_PHOTO_SIDE = 640
_POSITIVE_PATCH_COUNT = 5
_NEGATIVE_PATCH_COUNT = 3
_OTHER_MATCH_COUNT = 4
# Of two patches whose boxes overlap by more than this, only the stronger is shown.
_MAX_PATCH_OVERLAP = 0.3


@dataclass(frozen=True)
class EvidenceView:
    """A score, its additive `terms` and its map. Unlike an `Explanation`, it holds no pixels."""

    label: Any
    versus: Any
    score: float
    terms: dict[str, float]
    overlay: EmbeddedImage

    @classmethod
    def from_explanation(cls, explanation: Explanation) -> EvidenceView:
        terms = {**explanation.shares, "bias": explanation.bias}
        overlay = embed_image(draw_evidence_overlay(explanation), "PNG")
        return cls(explanation.label, explanation.versus, explanation.score, terms, overlay)

    @property
    def family_fractions(self) -> dict[str, float]:
        """Each encoder family's fraction of the total absolute evidence, largest first."""
        magnitudes = {name: abs(term) for name, term in self.terms.items() if name != "bias"}
        total = max(sum(magnitudes.values()), 1e-12)
        families = sorted(magnitudes, key=lambda name: -magnitudes[name])
        return {name: magnitudes[name] / total for name in families}


@dataclass(frozen=True)
class ExplanationView:
    """One photo's section of the page. The boxes of `patches` are in pixels of `original_size`."""

    name: str
    image: EmbeddedImage
    original_size: tuple[int, int]
    prediction: Any
    confidence: float
    reason: str | None
    runner_up: Any
    answered_by: str | None
    evidence: EvidenceView
    # The evidence for the margin over another class.
    margin: EvidenceView | None
    patches: list[Patch]
    # One per vocabulary.
    concept_maps: list[ConceptMap]
    # By detector index, the boxes of its matches after the best, in fractions of the photo.
    other_matches: dict[int, list[list[float]]] = field(default_factory=dict)

    @classmethod
    def from_explanation(
        cls,
        explanation: Explanation,
        name: str = "",
        margin: EvidenceView | None = None,
        swatches: Sequence[Swatch | None] = (),
    ) -> ExplanationView:
        concept_maps = []
        if concepts := explanation.concepts:
            concept_maps = [
                build_concept_map(grid, concepts.names, swatches, concepts.evidence)
                for grid in concepts.grids
            ]
        return cls(
            name=name,
            image=embed_image(load_explained_photo(explanation, _PHOTO_SIDE)),
            original_size=explanation.size,
            prediction=explanation.prediction,
            confidence=explanation.confidence,
            reason=explanation.reason,
            runner_up=explanation.runner_up,
            answered_by=explanation.answered_by,
            evidence=EvidenceView.from_explanation(explanation),
            margin=margin,
            patches=select_strongest_patches(explanation),
            concept_maps=concept_maps,
        )


def explanation_report(
    model: SceneModel,
    photos: Iterable[Photo],
    path: StrPath,
    *,
    versus: Any = None,
    training_photos: StrPath | Sequence[StrPath] | None = None,
    limit: int = DEFAULT_LIMIT,
    credit: str = "",
    n_jobs: int | None = None,
    channel_order: str = "rgb",
) -> int:
    """Write the evidence for each photo's prediction to one HTML file.

    Parameters
    ----------
    model : SceneModel or fitted SceneClassifier
        The model whose predictions are explained.
    photos : iterable of photos
        Each unreadable photo is named in the page and in a warning.
    path : str or path
        The output file.
    versus : class, optional
        The class that each prediction is compared with. By default, the runner-up.
    training_photos : str or path, or a list of them, optional
        The training directory. With it, each patch appears beside crops of the photos that it was
        learnt from. Without it, each appears beside its other matches in the same photo.
    limit : int
        Only the first `limit` photos are explained. The page and a warning count the others.
    credit : str
        Text for the page's footer.
    n_jobs : int, optional
        Threads. By default every core, up to OMP_NUM_THREADS.
    channel_order : {"rgb", "bgr"}
        For photos given as arrays.

    Returns
    -------
    int
        The number of photos that were explained.

    Examples
    --------
    >>> veduta.explanation_report(model, photos[:2], "why.html", training_photos="labelled")
    2
    """
    validate_integer("limit", limit)
    model, source = unwrap_estimator(model), PhotoSource.from_collection(photos, channel_order)
    context, loader = ExecutionContext(n_jobs), model.loader
    photo_names = format_photo_names(source)
    swatches = [build_swatches(extractor.vocabularies) for extractor in model.extractors]
    training_paths = find_training_photos(model, training_photos, context)

    def explain_photo(loaded: LoadedPhoto, index: int) -> ExplanationView:
        photo = PreparedPhoto(source[index], channel_order, loaded, loader.prepare_photo(loaded))
        explanation, margin = model.explain(photo), None
        other_class = explanation.runner_up if versus in (None, explanation.label) else versus
        # With two classes, the margin's map repeats the first. An unknown class must still raise.
        if len(model.classes) > 2 or other_class not in model.classes:
            comparison = model.explain(photo, explanation.label, versus=other_class)
            margin = EvidenceView.from_explanation(comparison)
        stage = explanation.stage
        view = ExplanationView.from_explanation(
            explanation, photo_names[index], margin, swatches[stage]
        )
        for patch in () if training_paths else view.patches:
            boxes = model.extractors[stage].find_matches(
                photo.native, patch.detector - explanation.first_detector, 1 + _OTHER_MATCH_COUNT
            )
            view.other_matches[patch.detector] = boxes[1:].tolist()
        return view

    indices = range(min(limit, len(source)))
    results = list(
        map_photos(
            explain_photo,
            source.select_photos(indices),
            context,
            indices,
            options=loader.preprocessing.decode_options,
            description="Explaining",
        )
    )
    views = [result for result in results if isinstance(result, ExplanationView)]
    if not views:
        raise DataError(f"no photo could be read; the first was {results[0]}")
    errors = []
    for name, result in zip(photo_names, results, strict=False):
        if isinstance(result, PhotoError):
            warnings.warn(f"skipping {result}", stacklevel=2)
            errors.append((name, result.cause))
    if omitted_count := len(source) - len(results):
        warnings.warn(
            f"explaining the first {limit:,} of {len(source):,} photos: "
            "give fewer, or raise the limit",
            stacklevel=2,
        )
    detectors = [patch.detector for view in views for patch in view.patches if training_paths]
    write_page(
        path,
        "explanation.html",
        source_photos=[*source, *training_paths.values()],
        views=views,
        examples=build_patch_examples(model, detectors, training_paths, context),
        classes=model.classes,
        is_cascade=model.is_cascade,
        is_zero_shot="words" in model.training,
        has_training_photos=bool(training_paths),
        is_greyscale=loader.preprocessing.grey,
        errors=errors,
        omitted_count=omitted_count,
        credit=credit,
    )
    return len(views)


def render_notebook_html(explanation: Explanation) -> str:
    """Return the page of `explanation` in an iframe, which isolates its CSS from the notebook's."""
    page = render_page("notebook.html", view=ExplanationView.from_explanation(explanation))
    return (
        f'<iframe title="Evidence" srcdoc="{html.escape(page)}" '
        'style="width:100%;height:900px;border:0"></iframe>'
    )


def select_strongest_patches(explanation: Explanation) -> list[Patch]:
    """Return the strongest positive patches, then negative ones, after non-maximum suppression."""
    return [
        *_suppress_overlaps(explanation.patches_for, _POSITIVE_PATCH_COUNT),
        *_suppress_overlaps(explanation.patches_against, _NEGATIVE_PATCH_COUNT),
    ]


def _suppress_overlaps(patches: list[Patch], limit: int) -> list[Patch]:
    boxes = to_float32([patch.box for patch in patches]).reshape(-1, 4)
    scores = to_float32([abs(patch.evidence) for patch in patches])
    return [
        patches[index]
        for index in _native.suppress_non_maxima(boxes, scores, _MAX_PATCH_OVERLAP, limit)
    ]
