"""The report and the JSON summary of `veduta inspect`, for every kind of model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image

from veduta.encoders.concepts.model import ConceptModel
from veduta.images.palettes import format_css_colour
from veduta.images.sources import PhotoSource
from veduta.model.scene import SceneModel
from veduta.report.concept_views import build_concept_cards, find_occurrences
from veduta.report.patch_examples import build_patch_examples, find_training_photos
from veduta.report.rendering import StrPath, write_page
from veduta.report.thumbnails import embed_image
from veduta.runtime.arrays import Array
from veduta.runtime.errors import DataError
from veduta.runtime.parallel import ExecutionContext
from veduta.runtime.validation import unwrap_estimator
from veduta.segmentation.model import RegionModel
from veduta.sketch_tokens.model import ContourModel, tile_tokens

type AnyModel = SceneModel | ConceptModel | ContourModel | RegionModel

_DETECTORS_PER_CLASS = 12
_MAX_TOTAL_DETECTORS = 800
_CONCEPTS_PER_CLASS = 4
_MAX_CONCEPT_SAMPLE_SIZE = 400
_TOKENS_PER_ROW = 15


@dataclass(frozen=True)
class ClassCard:
    """The indices of the `detectors` and `concepts` with the largest weights for one class.

    `detector_count` is the number of detectors that were mined for it.
    """

    name: Any
    photo_count: int
    detectors: list[int]
    detector_count: int
    concepts: list[int]


def model_report(
    model: AnyModel,
    path: StrPath,
    *,
    training_photos: StrPath | None = None,
    n_jobs: int | None = None,
) -> None:
    """Write what a model has learnt, its settings and its training record to one HTML file.

    Parameters
    ----------
    model : SceneModel, ConceptModel, ContourModel, RegionModel or fitted estimator
        The model to show.
    path : str or path
        The output file.
    training_photos : str or path, optional
        A model contains no pixels. With this directory, a scene model's patches and concepts are
        shown as crops of its training photos, which are matched by their content.
    n_jobs : int, optional
        Threads. By default every core, up to OMP_NUM_THREADS.

    Examples
    --------
    >>> veduta.model_report(model, "model.html", training_photos="labelled")
    """
    model, context = unwrap_estimator(model), ExecutionContext(n_jobs)
    summary = summarise_model(model)
    if training_photos is not None and not isinstance(model, SceneModel):
        raise DataError(f"a {model.kind} does not record its training photos: give none")
    if isinstance(model, ContourModel):
        token_image = embed_image(_draw_tokens(model.tokens), "PNG")
        write_page(path, "contour_model.html", summary=summary, token_image=token_image)
    elif isinstance(model, RegionModel):
        write_page(path, "region_model.html", summary=summary)
    elif isinstance(model, ConceptModel):
        cards = build_concept_cards(model.extractor, None, context)
        write_page(path, "concept_model.html", summary=summary, cards=cards)
    else:
        variables = _build_scene_variables(model, training_photos, context)
        write_page(path, "scene_model.html", summary=summary, **variables)


def summarise_model(model: AnyModel) -> dict[str, Any]:
    """Return the object that `veduta inspect --json` prints."""
    summary: dict[str, Any] = {"kind": model.kind}
    if isinstance(model, ContourModel):
        summary |= {"trees": model.n_trees, "tokens": len(model.tokens)}
        return summary | {"settings": [_list_settings(model.record, part="training")]}
    if isinstance(model, RegionModel):
        return summary | {
            "classes": list(model.classes),
            "colours": list(map(format_css_colour, model.colours)),
            "training": model.training,
            "settings": [_list_settings(model.training, part="training")],
        }
    encoders = model.extractor.encoders
    if isinstance(model, SceneModel):
        summary |= {
            "classes": list(model.classes),
            "training": _strip_directories(model.training),
            "stages": len(model.extractors),
            "unsure_below": model.min_confidence,
            "patches": sum(len(encoder.patches.classes) for encoder in encoders if encoder.patches),
        }
        encoders = [encoder for extractor in model.extractors for encoder in extractor.encoders]
    preprocessing = model.extractor.loader.preprocessing
    settings = [_list_settings(preprocessing.to_fields(), part="preprocessing")]
    settings += [
        _list_settings(encoder.settings, part=encoder.settings["$type"], values=encoder.length)
        for encoder in encoders
    ]
    return summary | {"concepts": list(model.extractor.concept_names), "settings": settings}


def build_class_cards(model: SceneModel, detectors_per_class: int) -> list[ClassCard]:
    """Rank the first stage's detectors and concepts by their centred weight for each class."""
    weights = model.native.get_weights(0)
    weights -= weights.mean(axis=0)
    class_count = len(weights)

    def sum_over_regions(span: slice, item_count: int) -> Array:
        return weights[:, span].reshape(class_count, -1, item_count).sum(axis=1)

    detector_classes: list[int] = []
    patch_blocks, concept_blocks = [weights[:, :0]], [weights[:, :0]]
    for encoder in model.extractor.encoders:
        if encoder.patches:
            detector_classes += encoder.patches.classes.tolist()
            patch_blocks.append(sum_over_regions(encoder.span, len(encoder.patches.classes)))
        if encoder.concepts:
            concept_blocks.append(sum_over_regions(encoder.span, len(encoder.concepts.names)))
    patch_weights, concept_weights = np.hstack(patch_blocks), np.hstack(concept_blocks)
    limit = min(detectors_per_class, max(1, _MAX_TOTAL_DETECTORS // class_count))
    cards = []
    for index, name in enumerate(model.classes):
        mined = np.flatnonzero(np.equal(detector_classes, index))
        detectors = mined[np.argsort(-patch_weights[index, mined], stable=True)][:limit].tolist()
        top_concepts = np.argsort(-concept_weights[index], stable=True)[:_CONCEPTS_PER_CLASS]
        concepts = top_concepts[concept_weights[index, top_concepts] > 0].tolist()
        photo_count = model.training["class_photos"][index]
        cards.append(ClassCard(name, photo_count, detectors, len(mined), concepts))
    return cards


def _build_scene_variables(
    model: SceneModel, training_directory: StrPath | None, context: ExecutionContext
) -> dict[str, Any]:
    training_paths = find_training_photos(model, training_directory, context)
    occurrences = None
    if training_paths and model.extractor.vocabularies:
        stride = -(-len(training_paths) // _MAX_CONCEPT_SAMPLE_SIZE)
        sample = PhotoSource.from_collection(list(training_paths.values())[::stride])
        occurrences = find_occurrences(model.extractor, sample, context)
    class_cards = build_class_cards(model, _DETECTORS_PER_CLASS)
    detectors = [detector for card in class_cards for detector in card.detectors]
    return {
        "source_photos": training_paths.values(),
        "class_cards": class_cards,
        "concept_cards": build_concept_cards(model.extractor, occurrences, context),
        "examples": build_patch_examples(model, detectors, training_paths, context),
        "has_training_photos": bool(training_paths),
        "is_greyscale": model.loader.preprocessing.grey,
    }


def _list_settings(fields: dict[str, Any], **leading_items: Any) -> dict[str, Any]:
    return leading_items | dict(_flatten_settings(fields))


def _flatten_settings(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the scalars and numeric tuples in `fields` under dotted keys, without the arrays."""
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        elif key == "$type":
            if prefix:
                yield prefix[:-1], value
        elif isinstance(value, str | int | float) or (
            isinstance(value, tuple) and value and np.array(value).dtype.kind in "if"
        ):
            yield prefix + key, _strip_directories(value)


def _strip_directories(value: Any) -> Any:
    """Replace each absolute path in `value`, such as a backbone's, with its file name."""
    if isinstance(value, dict):
        return {key: _strip_directories(item) for key, item in value.items()}
    if isinstance(value, str) and (PurePosixPath(value).root or PureWindowsPath(value).root):
        return PureWindowsPath(value).name
    return value


def _draw_tokens(tokens: Array) -> Image.Image:
    """Return the tokens in a grid, dark on white, each scaled to full contrast."""
    inverted = 255 - tokens * (255 / tokens.max(axis=(1, 2), keepdims=True).clip(1))
    return Image.fromarray(tile_tokens(inverted.astype(np.uint8), _TOKENS_PER_ROW, fill_value=225))
