"""From prepared photos to the int8 embeddings by which they are compared.

rust/veduta/src/embedding.rs has the method: a count sketch of the feature vector, PCA, and
smoothing over neighbours. This module supplies the feature vectors and the extra features, which
are a scene model's class probabilities, or SigLIP's own embedding for search by text.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from veduta import _native
from veduta.encoders.concepts.model import ConceptModel
from veduta.features.descriptions import EncoderDescription
from veduta.features.extractor import FeatureExtractor
from veduta.features.preprocessing import Batch
from veduta.files.serialisation import SerialisedFields
from veduta.model.scene import SceneModel
from veduta.runtime.arrays import Array, Float32Array, to_float32
from veduta.runtime.errors import DataError
from veduta.segmentation.model import RegionMap, load_regions

type IndexModel = SceneModel | ConceptModel | None

# The uint8 area fraction of a region that covers a whole photo.
REGION_FRACTION_SCALE = 255
FLAG_NOT_RECORDED = 2
# More class probabilities are summed modulo this length.
_MAX_PROBABILITY_COUNT = 256


class IndexRecord(NamedTuple):
    """A photo's int8 embedding, uint16 sector count per concept, and uint8 fraction per region.

    `region_unfamiliar` is 1 if the photo is out of distribution for the region model, 0 if it is
    not, and `FLAG_NOT_RECORDED` if it was indexed by a version that did not store that.
    """

    vector: Array
    concept_sectors: Array
    region_shares: Array
    region_unfamiliar: int

    def is_same_image(self, other: IndexRecord) -> bool:
        """Compare with a tolerance of 1 per value, since another CPU may round differently."""
        max_difference = np.abs(self.vector.astype(int) - other.vector).max()
        return max_difference <= 1 and np.array_equal(self.concept_sectors, other.concept_sectors)


@dataclass(frozen=True, eq=False)
class PhotoEncoder:
    """The steps of an embedding that read a photo, and that precede the embedding's own fit.

    `region_names` are the segmentation classes whose area fractions are stored, if any.
    """

    extractor: FeatureExtractor
    model: IndexModel
    region_names: tuple[str, ...]

    @cached_property
    def text_aligned_encoder(self) -> EncoderDescription | None:
        """The encoder whose vectors can be compared with text embeddings."""
        encoders = [] if isinstance(self.model, SceneModel) else self.extractor.encoders
        for encoder in encoders:
            if encoder.settings["$type"] == "attention pooling":
                return encoder
        return None

    @property
    def extra_length(self) -> int:
        if isinstance(self.model, SceneModel):
            return min(len(self.model.classes), _MAX_PROBABILITY_COUNT)
        return self.text_aligned_encoder.length if self.text_aligned_encoder else 0

    @property
    def concept_names(self) -> tuple[str, ...]:
        vocabularies = self.extractor.vocabularies
        return tuple(vocabularies[0].names) if vocabularies else ()

    def measure_areas(self, batch: Batch, skip_regions: bool = False) -> tuple[Array, ...]:
        """Return the fields of `IndexRecord` that follow `vector`, with a row per photo.

        Call it before `encode_batch`, which releases the feature maps that both use.
        """
        sectors = np.zeros((len(batch), len(self.concept_names)), np.uint16)
        if concept_count := len(self.concept_names):
            sector_labels = self.extractor.label_sectors(batch)
            sectors[:] = [labels.count_sectors(concept_count) for labels in sector_labels]
        fractions = np.zeros((len(batch), len(self.region_names)), np.uint8)
        flags = np.zeros(len(batch), np.uint8)
        if self.region_names and not skip_regions:
            maps = self._measure_regions(batch)
            shares = [[map_.shares[name] for name in self.region_names] for map_ in maps]
            fractions[:] = np.rint(REGION_FRACTION_SCALE * to_float32(shares))
            flags[:] = [map_.unfamiliar for map_ in maps]
        return sectors, fractions, flags

    def encode_batch(self, batch: Batch) -> tuple[Float32Array, Float32Array]:
        """Return the feature vectors and the (photos, `extra_length`) extra features."""
        vectors = self.extractor.encode_batch(batch)
        if isinstance(self.model, SceneModel):
            probabilities = to_float32(self.model.native.compute_probabilities(vectors))
            gains = np.ones(probabilities.shape[1], np.float32)
            return vectors, _native.compute_count_sketch(probabilities, gains, self.extra_length)
        span = self.text_aligned_encoder.span if self.text_aligned_encoder else slice(0)
        return vectors, vectors[:, span].copy()

    def _measure_regions(self, batch: Batch) -> list[RegionMap]:
        region_model = load_regions()
        if sorted(region_model.classes) != sorted(self.region_names):
            raise DataError(
                f"the index has the regions {', '.join(self.region_names)}, but this version "
                f"measures {', '.join(region_model.classes)}: build it again to add photos"
            )
        return [
            region_model.measure_area_fractions(photo.copy_pixels(), photo.valid_mask)
            for photo in batch
        ]


@dataclass(frozen=True, eq=False)
class Embedding(PhotoEncoder):
    """A fitted embedding. `fields` is its serialised form; an invalid one raises `ValueError`."""

    fields: SerialisedFields
    native: _native.Embedding = field(init=False)

    def __post_init__(self) -> None:
        document = _native.Document(self.fields)
        native = _native.Embedding(document, self.extractor.length, self.extra_length)
        object.__setattr__(self, "native", native)

    @property
    def sample_size(self) -> int:
        """The number of photos that it was fitted to."""
        return len(self.fields["anchors"])

    @property
    def component_count(self) -> int:
        """The number of principal components, which are the first values of an embedding."""
        return self.fields["anchors"].shape[1]

    def embed_batch(self, batch: Batch) -> Array:
        """Return one int8 row per photo. The cosine of two rows is their photos' similarity."""
        return self.native.embed_batch(*self.encode_batch(batch))

    def compute_records(self, batch: Batch, skip_regions: bool = False) -> list[IndexRecord]:
        areas = self.measure_areas(batch, skip_regions)
        return list(map(IndexRecord, self.embed_batch(batch), *areas, strict=True))
