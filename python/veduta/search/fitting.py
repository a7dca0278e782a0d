"""Fitting a feature extractor and an embedding to a sample of photos, without labels.

A search needs none of this, so `search.index` imports it lazily.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from veduta import _native
from veduta.backbones.session import Backbone
from veduta.data.scan import DatasetScan, scan_photos
from veduta.encoders.concepts.quadtree import INTERPRETABLE_TREE_SETTINGS, ConceptTreeSettings
from veduta.encoders.fisher import COARSE_SIFT, COLOURS, DENSE_SIFT, HOG, RIDGES
from veduta.encoders.pooling import MeanPoolingSettings
from veduta.features.extractor import FeatureExtractor
from veduta.features.feature_maps import NetworkCells
from veduta.features.fitting import fit_extractor
from veduta.features.preprocessing import OCTAVE_PREPROCESSING, Batch, PhotoLoader
from veduta.features.sampling import Sample, load_sample
from veduta.files.serialisation import SerialisedFields
from veduta.images.boxes import Box
from veduta.images.sources import PhotoSource
from veduta.model.presets import Part
from veduta.model.scene import SceneModel
from veduta.runtime.arrays import Array, Float32Array, normalise_rows, to_float32
from veduta.runtime.parallel import ExecutionContext, limit_training_threads, map_ordered
from veduta.search.embedding import Embedding, IndexModel, IndexRecord, PhotoEncoder

# The sample passes through a backbone twice, so it is smaller with one.
BACKBONE_SAMPLE_SIZE = 300
# Enough photos to detect a greyscale collection, and to measure an encoder's variance.
_STATISTICS_SAMPLE_SIZE = 64


@dataclass(frozen=True)
class EmbeddingSettings:
    """`parts` and `concept_tree` are the encoders to fit if there is no model.

    The fit's time is quadratic in `sample_size`. `sketch_width` is a prime, so that no period of
    the feature vector's layout aliases with it. Each principal component is scaled by its variance
    to the power `variance_exponent`.
    """

    parts: tuple[Part, ...]
    concept_tree: ConceptTreeSettings | None
    sample_size: int
    backbone_weight: float
    sketch_width: int
    component_count: int
    variance_exponent: float


# Fitting vocabularies dominates a small index's time, and fewer descriptors cost no precision.
_reduce_descriptors = partial(replace, n_descriptors=500)
SEARCH_SETTINGS = EmbeddingSettings(
    parts=(
        Part(_reduce_descriptors(DENSE_SIFT)),
        Part(_reduce_descriptors(COARSE_SIFT)),
        Part(_reduce_descriptors(HOG), 0.7),
        Part(_reduce_descriptors(RIDGES), 0.5),
        Part(_reduce_descriptors(COLOURS), 0.5, needs_colour=True),
    ),
    concept_tree=replace(INTERPRETABLE_TREE_SETTINGS, max_photos=128),
    sample_size=1500,
    backbone_weight=9,
    sketch_width=8191,
    component_count=96,
    variance_exponent=0.25,
)


def fit_embedding(
    source: PhotoSource,
    context: ExecutionContext,
    settings: EmbeddingSettings,
    seed: int,
    *,
    model: IndexModel = None,
    backbone: Backbone | None = None,
    ignored_boxes: tuple[Box, ...] = (),
    region_names: tuple[str, ...] = (),
) -> tuple[Embedding, dict[int, IndexRecord]]:
    """Return an embedding, and the records of its sample by their indices in `source`.

    A scene `model` supplies the extractor. A concept `model` replaces `settings.concept_tree`.
    """
    rng = np.random.default_rng(seed)
    sample_size = BACKBONE_SAMPLE_SIZE if backbone else settings.sample_size
    photo_indices = rng.permutation(len(source))[:sample_size]
    source = source.select_photos(photo_indices.tolist())
    with limit_training_threads(context.n_jobs):
        if isinstance(model, SceneModel):
            sample = load_sample(source, model.loader, context, rng)
            extractor, weights = model.extractor, [1.0] * len(model.extractor.encoders)
        else:
            scan = _scan_sample(source, context)
            is_greyscale = scan.is_greyscale(np.zeros_like(scan.readable_indices))
            model_white_level = model.extractor.loader.preprocessing.white_level if model else None
            preprocessing = replace(
                OCTAVE_PREPROCESSING,
                grey=model.extractor.loader.preprocessing.grey if model else is_greyscale,
                white_level=model_white_level or scan.white_level,
                ignore=ignored_boxes,
                network_input=backbone.input_size if backbone else None,
            )
            loader = PhotoLoader.from_backbone(preprocessing, backbone)
            sample = load_sample(source, loader, context, rng)
            has_colour = not (preprocessing.grey or is_greyscale)
            parts = [part for part in settings.parts if has_colour or not part.needs_colour]
            if backbone:
                parts.insert(0, Part(MeanPoolingSettings(NetworkCells()), settings.backbone_weight))
            concept_trees = [settings.concept_tree] if settings.concept_tree and not model else []
            extractor = fit_extractor(
                [*(part.settings for part in parts), *concept_trees],
                sample,
                rng,
                backbone=backbone,
                fitted_encoders=model.extractor.serialise_encoders() if model else (),
            )
            # Concepts are for filtering, and have no weight in the similarity.
            weights = [part.weight for part in parts]
            weights += [0.0] * (len(extractor.encoders) - len(parts))
        gains = _fit_gains(extractor, weights, sample, rng)
        encoder = PhotoEncoder(extractor, model, region_names)
        embedding, records = _fit_and_embed(encoder, gains, sample, settings)
    return embedding, dict(zip(photo_indices[sample.photo_indices].tolist(), records, strict=True))


def _scan_sample(source: PhotoSource, context: ExecutionContext) -> DatasetScan:
    source = source.select_photos(range(min(len(source), _STATISTICS_SAMPLE_SIZE)))
    # Indexing reports unreadable photos later.
    return scan_photos(source, context, warn_unreadable=False, with_thumbnails=False)


def _fit_gains(
    extractor: FeatureExtractor, weights: Sequence[float], sample: Sample, rng: np.random.Generator
) -> Float32Array:
    """Return random signs, scaled so that each encoder's total variance equals its weight."""
    subsample = sample.take_first(_STATISTICS_SAMPLE_SIZE)
    vectors = subsample.collect_rows(extractor.encode_batch, "Weighting encoders")
    gains = rng.choice(to_float32([-1, 1]), extractor.length)
    for encoder, weight in zip(extractor.encoders, weights, strict=True):
        variance = vectors[:, encoder.span].var(axis=0).sum()
        gains[encoder.span] *= np.sqrt(weight / max(variance, 1e-3))
    return gains


def _fit_and_embed(
    encoder: PhotoEncoder, gains: Float32Array, sample: Sample, settings: EmbeddingSettings
) -> tuple[Embedding, list[IndexRecord]]:
    """Encode `sample` once, and keep only its count sketches for both the fit and the records."""
    width = min(settings.sketch_width, len(gains))

    def sketch_batch(batch: Batch) -> tuple[Array, ...]:
        areas = encoder.measure_areas(batch)
        vectors, extras = encoder.encode_batch(batch)
        return _native.compute_count_sketch(vectors, gains, width), extras, *areas

    batches = list(sample.map_batches(sketch_batch, "Fitting the embedding"))
    fields = _fit_projection(np.vstack([batch[0] for batch in batches]), settings)
    embedding = Embedding(
        encoder.extractor, encoder.model, encoder.region_names, {"gains": gains, **fields}
    )

    def embed_batch(batch: tuple[Array, ...]) -> list[IndexRecord]:
        sketches, extras, *areas = batch
        vectors = embedding.native.embed_sketches(sketches, extras)
        return list(map(IndexRecord, vectors, *areas, strict=True))

    return embedding, [record for batch in map_ordered(embed_batch, batches) for record in batch]


def _fit_projection(sketches: Float32Array, settings: EmbeddingSettings) -> SerialisedFields:
    """Fit the PCA, from the Gram matrix, and the anchors. `sketches` is centred in place."""
    # The exact mean of two photos would give them a cosine of −1, so it is shrunk towards zero.
    centre = sketches.sum(axis=0) / (len(sketches) + 2)
    sketches -= centre
    variances, eigenvectors = (
        ascending[..., ::-1][..., : settings.component_count]
        for ascending in np.linalg.eigh(_native.compute_gram(sketches))
    )
    variances = variances.clip(1e-6 * variances[0] + 1e-12)
    coefficients = to_float32(eigenvectors * variances ** (settings.variance_exponent - 0.5))
    projection = _native.multiply_matrices(sketches.T, coefficients)
    projection = (projection / np.abs(projection).max().clip(1e-12)).astype(np.float16)
    anchors = normalise_rows(_native.multiply_matrices(sketches, to_float32(projection)))
    return {
        "centre": centre,
        "projection": projection,
        "anchors": anchors,
        "neighbourhoods": _native.NeighbourGraph(anchors).neighbourhoods,
    }
