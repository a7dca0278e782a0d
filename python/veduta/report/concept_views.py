"""Views of background concepts: colour swatches, cards with examples, and per-photo maps."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageDraw

from veduta.features.descriptions import SectorLabels, Vocabulary, group_concepts_by_name
from veduta.features.extractor import FeatureExtractor
from veduta.features.preprocessing import Batch
from veduta.images.palettes import format_css_colour, generate_colours
from veduta.images.sources import PhotoSource
from veduta.report.thumbnails import EmbeddedImage, crop_square, embed_crop_strips
from veduta.runtime.arrays import Array, Float32Array, IndexArray, to_float32
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import ExecutionContext

# The upper bound of each name's hue, in degrees.
_HUE_BOUNDS = {
    "red": 15, "orange": 42, "yellow": 66, "green": 165, "turquoise": 190, "blue": 260,
    "purple": 335,
}  # fmt: skip
_DARK_HUE_NAMES = {"orange": "brown", "yellow": "olive"}
_MAGNITUDE_BIN_COUNT = 4
_ORIENTATION_BIN_COUNT = 5
_HISTOGRAM_NAMES = ("hue", "saturation", "brightness", "texture")
_SECTORS_PER_CARD = 8
_CROP_SIDE = 88
# A sector alone is hard to recognise, so its crop spans at least this fraction of each side.
_MIN_CROP_EXTENT = 0.3
# Without orange and blue, which mean positive and negative evidence. Regions are also numbered.
_PALETTE = "009e73 f0e442 cc79a7 5d3a9b 7fe0e0 882255 aadd88 663300 b9a7f0 808000 ff5fa2 004d40"
_MAX_REGION_COUNT = 6
_MIN_SECTORS_PER_MARKER = 3


@dataclass(frozen=True)
class Swatch:
    """A `description` such as "pale blue, smooth", and CSS `shades` from dark to light."""

    description: str
    shades: tuple[str, ...]


@dataclass(frozen=True)
class Histogram:
    """One histogram of a prototype, with a value per bin in each list. The largest height is 1."""

    name: str
    heights: list[float]
    colours: list[str]
    peculiarity: list[float]


@dataclass(frozen=True)
class ConceptCard:
    """`number` counts from 1, and `crops` shows the best-fitting sectors side by side."""

    number: int
    name: str
    swatch: Swatch | None
    area_fraction: float | None
    crops: EmbeddedImage | None
    histograms: list[Histogram]


@dataclass(frozen=True)
class ConceptOccurrences:
    """The concepts in the photos of `source`. Each array is (readable photos, concepts, ...).

    `boxes` and `fit_scores` are those of the photo's best-fitting sector for each concept. The
    score is −∞ if the concept labels no sector.
    """

    source: PhotoSource
    readable_indices: list[int]
    errors: dict[int, PhotoError]
    area_fractions: Float32Array
    fit_scores: Float32Array
    boxes: Float32Array


@dataclass(frozen=True)
class Region:
    """The sectors of all concepts with one `name`. `number` is the first such concept's, from 1.

    `svg_path` is in units of sectors, and `markers` are (x, y) in fractions of the photo.
    """

    number: int
    name: str
    description: str
    colour: str
    area_fraction: float
    evidence: float | None
    svg_path: str
    markers: list[tuple[float, float]]


@dataclass(frozen=True)
class ConceptMap:
    """One photo's largest `regions`, in order. `other_fraction` is the area that they omit."""

    row_count: int
    column_count: int
    regions: list[Region]
    other_fraction: float


def build_swatches(vocabularies: Sequence[Vocabulary]) -> list[Swatch | None]:
    """Return each concept's swatch, or `None` if its prototype is not a colour histogram."""
    return [
        _build_swatch(slices, prototype) if (slices := vocabulary.histogram_slices) else None
        for vocabulary in vocabularies
        for prototype in vocabulary.prototypes
    ]


def _build_swatch(histogram_slices: list[slice], prototype: Float32Array) -> Swatch:
    hues, saturations, values, *gradients = (
        (prototype[bins] + 1e-9) / (prototype[bins] + 1e-9).sum() for bins in histogram_slices
    )
    hue = _compute_mean_hue(hues)
    # The lowest saturation bin is mostly true grey, whose hue is undefined.
    saturation = float(saturations[1:] @ _compute_bin_centres(len(saturations))[1:])
    bin_edges = np.linspace(0, 1, len(values) + 1)
    quantiles = np.interp(_compute_bin_centres(5), np.r_[0, values.cumsum()], bin_edges)
    terms = _describe_colour(hue, saturation, quantiles[2]), *map(_describe_texture, gradients[:1])
    shades = tuple(_format_hsv(hue, saturation, value) for value in quantiles)
    return Swatch(", ".join(terms), shades)


def _compute_bin_centres(bin_count: int) -> Array:
    return (np.arange(bin_count) + 0.5) / bin_count


def _compute_mean_hue(histogram: Float32Array) -> float:
    """Return the circular mean, in turns, with each bin weighted by its squared count."""
    resultant = histogram**2 @ np.exp(2j * np.pi * _compute_bin_centres(len(histogram)))
    return float(np.angle(resultant) / (2 * np.pi) % 1)


def _format_hsv(hue: float, saturation: float, value: float) -> str:
    channels = colorsys.hsv_to_rgb(hue, saturation, value)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _describe_colour(hue: float, saturation: float, value: float) -> str:
    if value < 0.15:
        return "black"
    tone = "dark " if value < 0.38 else "pale " if value > 0.68 and saturation < 0.4 else ""
    if saturation < 0.14:
        return "white" if value > 0.87 else f"{tone}grey"
    name = next((name for name, bound in _HUE_BOUNDS.items() if hue * 360 < bound), "red")
    return tone + (_DARK_HUE_NAMES.get(name, name) if value < 0.68 else name)


def _describe_texture(histogram: Float32Array) -> str:
    """`histogram` has a bin for flat pixels, then for each magnitude, angles from the x axis."""
    counts = histogram[1:].reshape(_MAGNITUDE_BIN_COUNT, _ORIENTATION_BIN_COUNT)
    magnitudes = np.arange(1, _MAGNITUDE_BIN_COUNT + 1)
    mean_magnitude = float(counts.sum(axis=1) @ magnitudes)
    if mean_magnitude < 0.75:
        return "smooth"
    along_x, *_, along_y = magnitudes @ counts / mean_magnitude
    if max(along_x, along_y) > 0.33:
        return "upright lines" if along_x > along_y else "level lines"
    return "mottled" if mean_magnitude < 1.6 else "textured" if mean_magnitude < 2.4 else "rough"


def find_occurrences(
    extractor: FeatureExtractor, source: PhotoSource, context: ExecutionContext
) -> ConceptOccurrences:
    """Label the sectors of each photo in `source`. Raises `DataError` if none is readable."""

    def summarise_batch(batch: Batch) -> Float32Array:
        summaries = [
            [
                _summarise_sectors(sectors, len(vocabulary.names))
                for sectors in extractor.label_sectors(batch, index)
            ]
            for index, vocabulary in enumerate(extractor.vocabularies)
        ]
        return np.concatenate(summaries, axis=1)

    summaries, errors = {}, {}
    results = extractor.loader.map_batches(summarise_batch, source, context, "Finding concepts")
    for index, result in enumerate(results):
        if isinstance(result, PhotoError):
            errors[index] = result
        else:
            summaries[index] = result
    if not summaries:
        raise DataError(f"no photo could be read; the first was {errors[0]}")
    table = np.array(list(summaries.values()))
    return ConceptOccurrences(
        source, list(summaries), errors, table[..., 0], table[..., 1], table[..., 2:]
    )


def _summarise_sectors(sectors: SectorLabels, concept_count: int) -> Float32Array:
    """Return (concepts, 6): the area fraction, then the best sector's fit score and box."""
    is_member = sectors.labels.ravel() == np.arange(concept_count)[:, None]
    scores = np.where(is_member, sectors.fit_scores.ravel(), -np.inf)
    row_count, column_count = sectors.labels.shape
    y, x = np.unravel_index(scores.argmax(axis=1), sectors.labels.shape)
    box = x / column_count, y / row_count, (x + 1) / column_count, (y + 1) / row_count
    area_fractions = sectors.compute_area_fractions(concept_count)
    return to_float32(np.column_stack([area_fractions, scores.max(axis=1), *box]))


def build_concept_cards(
    extractor: FeatureExtractor, occurrences: ConceptOccurrences | None, context: ExecutionContext
) -> list[ConceptCard]:
    """Return a card for each concept. Area fractions and crops need `occurrences`."""
    swatches = build_swatches(extractor.vocabularies)
    crops = _crop_best_sectors(occurrences, context) if occurrences else {}
    histograms = [
        _build_histograms(vocabulary, row)
        for vocabulary in extractor.vocabularies
        for row in range(len(vocabulary.names))
    ]
    return [
        ConceptCard(
            index + 1,
            name,
            swatches[index],
            float(occurrences.area_fractions[:, index].mean()) if occurrences else None,
            crops.get(index),
            histograms[index],
        )
        for index, name in enumerate(extractor.concept_names)
    ]


def _crop_best_sectors(
    occurrences: ConceptOccurrences, context: ExecutionContext
) -> dict[int, EmbeddedImage]:
    best_rows = np.argsort(-occurrences.fit_scores, axis=0, stable=True)[:_SECTORS_PER_CARD]
    examples = {
        concept: [
            (occurrences.readable_indices[row], occurrences.boxes[row, concept])
            for row in rows
            if np.isfinite(occurrences.fit_scores[row, concept])
        ]
        for concept, rows in enumerate(best_rows.T.tolist())
    }
    source = occurrences.source
    return embed_crop_strips(examples, _crop_sector, source, context, source.channel_order)


def _crop_sector(image: Image.Image, box: Float32Array) -> Image.Image:
    """Return the surroundings of `box`, in fractions of `image`, with `box` outlined."""
    corner, size = box[:2], box[2:] - box[:2]
    extent = np.maximum(size, _MIN_CROP_EXTENT)
    origin = (corner + (size - extent) / 2).clip(0, 1 - extent)
    crop = crop_square(image, [*origin, *(origin + extent)], _CROP_SIDE)
    outline = (np.array([corner, corner + size]) - origin) / extent * (_CROP_SIDE - 1)
    for colour, width in ("black", 3), ("white", 2):
        ImageDraw.Draw(crop).rectangle(outline.round().ravel().tolist(), None, colour, width)
    return crop


def _build_histograms(vocabulary: Vocabulary, concept: int) -> list[Histogram]:
    if not vocabulary.peculiarity.size:
        return []
    prototype, slices = vocabulary.prototypes[concept], vocabulary.histogram_slices
    mean_hue = _compute_mean_hue(prototype[slices[0]])

    def format_bin_colour(name: str, centre: float) -> str:
        hsv_colours = {
            "hue": (centre, 0.7, 0.9),
            "saturation": (mean_hue, centre, 0.8),
            "brightness": (0, 0, 0.9 * centre),
        }
        return _format_hsv(*hsv_colours[name]) if name in hsv_colours else "#8a8f98"

    return [
        Histogram(
            name,
            (prototype[bins] / max(prototype[bins].max(), 1e-12)).tolist(),
            [format_bin_colour(name, x) for x in _compute_bin_centres(bins.stop - bins.start)],
            vocabulary.peculiarity[concept, bins].tolist(),
        )
        for name, bins in zip(_HISTOGRAM_NAMES, slices, strict=False)
        if vocabulary.varying_bins[bins].any()
    ]


def build_concept_map(
    labels: IndexArray,
    names: Sequence[str],
    swatches: Sequence[Swatch | None] = (),
    evidence: Float32Array | None = None,
) -> ConceptMap:
    """Group `labels`, a grid of concept indices, into regions. The other arguments are indexed by
    concept.
    """
    concept_sizes = np.bincount(labels.ravel(), minlength=len(names))
    groups = group_concepts_by_name(names)
    sizes = {name: int(concept_sizes[concepts].sum()) for name, concepts in groups.items()}
    ranked_names = sorted(filter(sizes.get, sizes), key=lambda name: -sizes[name])
    # A name has the same colour in every photo.
    colours = dict(zip(groups, generate_colours(len(groups), _PALETTE), strict=True))
    regions = []
    for name in ranked_names[:_MAX_REGION_COUNT]:
        concepts = groups[name]
        mask = (labels[..., None] == concepts).any(axis=2)
        swatch = swatches[concepts[0]] if swatches and len(concepts) == 1 else None
        regions.append(
            Region(
                concepts[0] + 1,
                name,
                swatch.description if swatch else "",
                format_css_colour(colours[name]),
                sizes[name] / labels.size,
                None if evidence is None else float(evidence[concepts].sum()),
                _format_svg_path(mask),
                _locate_markers(mask),
            )
        )
    other_size = sum(sizes[name] for name in ranked_names[_MAX_REGION_COUNT:])
    return ConceptMap(labels.shape[0], labels.shape[1], regions, other_size / labels.size)


def _format_svg_path(mask: Array) -> str:
    """Return an SVG path that covers `mask`, with one rectangle per horizontal run."""
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    runs = zip(rows[::2].tolist(), columns[::2].tolist(), columns[1::2].tolist(), strict=True)
    return "".join(f"M{start} {row}H{end}v1H{start}z" for row, start, end in runs)


def _locate_markers(mask: Array) -> list[tuple[float, float]]:
    """Return the most central sector of each large 4-connected component of `mask`."""
    unvisited = set(map(tuple, np.argwhere(mask).tolist()))
    components = []
    while unvisited:
        component = [min(unvisited)]
        unvisited.remove(component[0])
        for y, x in component:
            neighbours = unvisited & {(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)}
            unvisited -= neighbours
            component += sorted(neighbours)
        components.append(component)
    markers: list[tuple[float, float]] = []
    for component in sorted(components, key=len, reverse=True):
        if not markers or len(component) >= _MIN_SECTORS_PER_MARKER:
            centroid = [sum(axis) / len(component) for axis in zip(*component, strict=True)]
            row, column = min(component, key=partial(math.dist, centroid))
            markers.append(((column + 0.5) / mask.shape[1], (row + 0.5) / mask.shape[0]))
    return markers
