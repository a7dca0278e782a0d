"""Mean and attention pooling of a feature map, by the crate's `mean_cells` and `attention`."""

from dataclasses import dataclass

import numpy as np

from veduta.backbones.session import Backbone
from veduta.features.feature_maps import FeatureMapSpec, NetworkCells
from veduta.features.sampling import Sample
from veduta.files.serialisation import SerialisedFields


@dataclass(frozen=True)
class MeanPoolingSettings:
    """Global average pooling, or the backbone's attention `pooling` head. Nothing is learnt."""

    cells: FeatureMapSpec
    pooling: SerialisedFields | None = None

    def fit_encoder(self, sample: Sample, rng: np.random.Generator) -> SerialisedFields:
        if self.pooling:
            return _serialise_head(self.cells, self.pooling)
        channel_count = self.cells.compute_grids(sample.photos[:1]).shape[3]
        return {"$type": "mean cells", "cells": self.cells.to_fields(), "channels": channel_count}


def serialise_attention_pooling(backbone: Backbone) -> SerialisedFields:
    """Return the encoder that applies the attention pooling head of `backbone`."""
    cells = NetworkCells(backbone.network.name, backbone.input_size)
    return _serialise_head(cells, backbone.pooling or {})


def _serialise_head(cells: FeatureMapSpec, head: SerialisedFields) -> SerialisedFields:
    return {"$type": "attention pooling", "cells": cells.to_fields(), **head}
