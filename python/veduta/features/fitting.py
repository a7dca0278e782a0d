"""Fitting a `FeatureExtractor` to a sample, for scene models, indexes and single encoders."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from veduta.backbones.session import Backbone
from veduta.data.scan import scan_photos
from veduta.features.extractor import FeatureExtractor
from veduta.features.feature_maps import FeatureMapSpec, NetworkCells
from veduta.features.preprocessing import PhotoLoader, Preprocessing
from veduta.features.sampling import Sample, load_sample
from veduta.files.serialisation import SerialisedFields
from veduta.images.sources import PhotoSource
from veduta.runtime.arrays import IndexArray
from veduta.runtime.parallel import ExecutionContext, limit_training_threads


class EncoderSettings(Protocol):
    """A frozen dataclass with the hyperparameters of an encoder that reads `cells`.

    If it has a field `pooling`, `fit_extractor` sets that to the backbone's pooling head.
    """

    @property
    def cells(self) -> FeatureMapSpec: ...

    def fit_encoder(self, sample: Sample, rng: np.random.Generator) -> SerialisedFields:
        """Return the fitted encoder as a variant of the schema's `Encoder`."""


def fit_extractor(
    encoder_settings: Sequence[EncoderSettings],
    sample: Sample,
    rng: np.random.Generator | Sequence[np.random.Generator],
    *,
    backbone: Backbone | None = None,
    fitted_encoders: Sequence[SerialisedFields] = (),
) -> FeatureExtractor:
    """Fit one encoder to `sample` for each of `encoder_settings`, then append `fitted_encoders`.

    `rng` is one generator that the encoders draw from in turn, or one generator per encoder.
    Encoders on `NetworkCells` read `backbone`, whose network `sample.loader` must have.
    """
    rngs = [rng] * len(encoder_settings) if isinstance(rng, np.random.Generator) else rng
    encoders = [
        _bind_backbone(settings, backbone).fit_encoder(sample, encoder_rng)
        for settings, encoder_rng in zip(encoder_settings, rngs, strict=True)
    ]
    return FeatureExtractor.from_encoders(sample.loader, [*encoders, *fitted_encoders])


def fit_standalone_encoder(
    settings: EncoderSettings,
    preprocessing: Preprocessing,
    source: PhotoSource,
    context: ExecutionContext,
    seed: int,
    labels: IndexArray | None = None,
) -> FeatureExtractor:
    """Scan and sample `source`, and return an extractor with one encoder."""
    rng = np.random.default_rng(seed)
    with limit_training_threads(context.n_jobs):
        scan = scan_photos(source, context, with_thumbnails=False)
        readable = scan.readable_indices
        labels = np.zeros(len(readable), np.intp) if labels is None else labels[readable]
        is_greyscale = scan.is_greyscale(labels)
        loader = PhotoLoader(
            replace(preprocessing, grey=is_greyscale, white_level=scan.white_level)
        )
        sample = load_sample(source.select_photos(readable), loader, context, rng, labels)
        sample = replace(sample, photo_indices=readable[sample.photo_indices])
        return fit_extractor([settings], sample, rng)


def _bind_backbone(settings: Any, backbone: Backbone | None) -> EncoderSettings:
    if backbone is None or not isinstance(settings.cells, NetworkCells):
        return settings
    settings = replace(settings, cells=NetworkCells(backbone.network.name, backbone.input_size))
    return replace(settings, pooling=backbone.pooling) if hasattr(settings, "pooling") else settings
