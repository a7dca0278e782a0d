"""`FeatureExtractor`: a handle on fitted encoders, which the crate `veduta` runs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from veduta import _native
from veduta.backbones.session import Backbone, Network
from veduta.features.descriptions import (
    EncoderDescription,
    PatchDescription,
    SectorLabels,
    Vocabulary,
)
from veduta.features.preprocessing import Batch, PhotoLoader, Preprocessing
from veduta.files.serialisation import SerialisedFields
from veduta.runtime.arrays import Float32Array


class FeatureExtractor:
    """The preprocessing, networks and encoders at the JSON `pointer` of `document`.

    A feature vector is the encoders' vectors concatenated, and has `length` values. Pass `native`
    if the encoders are already parsed.
    """

    def __init__(
        self,
        document: _native.Document,
        pointer: str = "",
        native: _native.FeatureExtractor | None = None,
    ) -> None:
        self._document = document
        self._pointer = pointer
        self.native = native or _native.FeatureExtractor(document, pointer)
        self.length = self.native.length
        networks = document.get(f"{pointer}/networks") or {}
        self.loader = PhotoLoader(
            Preprocessing(**document.get(f"{pointer}/preprocessing")),
            {name: Network.from_fields(name, fields) for name, fields in networks.items()},
        )

    @classmethod
    def from_encoders(
        cls, loader: PhotoLoader, encoders: Sequence[SerialisedFields]
    ) -> FeatureExtractor:
        """Build an extractor from serialised `encoders`. It reuses the sessions of `loader`."""
        extractor = cls(_native.Document(serialise_extractor(loader, encoders)))
        extractor.loader = loader
        return extractor

    def __reduce__(self) -> tuple[type[FeatureExtractor], tuple[Any, ...]]:
        return FeatureExtractor, (self._document, self._pointer)

    def to_fields(self) -> SerialisedFields:
        return self._document.get(self._pointer)

    def serialise_encoders(self) -> Sequence[SerialisedFields]:
        return self._document.get(f"{self._pointer}/encoders")

    @cached_property
    def vocabularies(self) -> list[Vocabulary]:
        """Concept indices run through all of these, in order."""
        return [Vocabulary(**fields) for fields in self.native.describe_vocabularies()]

    @property
    def concept_names(self) -> tuple[str, ...]:
        return tuple(name for vocabulary in self.vocabularies for name in vocabulary.names)

    @cached_property
    def encoders(self) -> list[EncoderDescription]:
        """Detector indices run through the `patches` of all of these, in order."""
        all_settings = self._document.get(f"{self._pointer}/encoders", arrays=False)
        vocabularies = iter(self.vocabularies)
        descriptions, span = [], slice(0, 0)
        for fields, settings in zip(self.native.describe_encoders(), all_settings, strict=True):
            span = slice(span.stop, span.stop + fields["length"])
            patches = fields["patches"] and PatchDescription(**fields["patches"])
            concepts = next(vocabularies) if fields["has_concepts"] else None
            descriptions.append(
                EncoderDescription(fields["family"], span, settings, patches, concepts)
            )
        return descriptions

    def recover_backbone(self) -> Backbone | None:
        """Return the backbone of the first encoder that reads a network, if there is one."""
        for index, encoder in enumerate(self.encoders):
            if encoder.settings["cells"]["$type"] == "network":
                fields = self._document.get(f"{self._pointer}/encoders/{index}")
                cells = fields.pop("cells")
                pooling = fields if fields.pop("$type") == "attention pooling" else None
                return Backbone(self.loader.networks[cells["name"]], cells["size"], pooling)
        return None

    def encode_batch(self, batch: Batch) -> Float32Array:
        """Return (photos, `length`), and release the photos' cached feature maps.

        A photo's vector does not depend on the rest of its batch.
        """
        return self.native.encode_batch(batch)

    def find_matches(self, photo: _native.Photo, detector_index: int, limit: int) -> Float32Array:
        """Return the boxes of a detector's best `limit` matches above its pooling threshold, best
        first. A max-pooled detector has none.
        """
        for encoder_index, encoder in enumerate(self.encoders):
            detector_count = len(encoder.patches.classes) if encoder.patches else 0
            if detector_index < detector_count:
                return self.native.find_matches(photo, encoder_index, detector_index, limit)
            detector_index -= detector_count
        raise IndexError("detector_index is out of range")

    def label_sectors(self, batch: Batch, vocabulary_index: int = 0) -> list[SectorLabels]:
        all_fields = self.native.label_sectors(batch, vocabulary_index)
        return [SectorLabels(**fields) for fields in all_fields]


def serialise_extractor(
    loader: PhotoLoader, encoders: Sequence[SerialisedFields]
) -> SerialisedFields:
    """Return the schema's `Features` for `loader` and serialised `encoders`."""
    return {
        "preprocessing": loader.preprocessing.to_fields(),
        "networks": {name: network.to_fields() for name, network in loader.networks.items()},
        "encoders": encoders,
    }
