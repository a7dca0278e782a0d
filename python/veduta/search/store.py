"""A collection's embeddings and their file: the base of an index, and the cache of a review."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from veduta import _native
from veduta.encoders.concepts.model import ConceptModel
from veduta.features.extractor import FeatureExtractor
from veduta.files import serialisation
from veduta.model.scene import SceneModel
from veduta.runtime.arrays import Array
from veduta.runtime.validation import validate_integer
from veduta.search.catalogue import Catalogue, FileRecord, validate_tensor
from veduta.search.embedding import (
    FLAG_NOT_RECORDED,
    REGION_FRACTION_SCALE,
    Embedding,
    IndexModel,
    IndexRecord,
)

type StoreRow = tuple[FileRecord, IndexRecord]

_DOCUMENT_TYPE = "scene index"
# The columns of `region_shares` in a file without `region_names`. This is part of the file format,
# and must not follow the bundled segmentation model.
_IMPLICIT_REGIONS = "sky", "tree", "road", "grass", "water", "building", "mountain", "foreground"


@dataclass(frozen=True, eq=False, repr=False)
class EmbeddingStore:
    """One row per photo: its file in `catalogue`, and the fields of its `IndexRecord` in `vectors`,
    `concept_sectors`, `region_shares` and `region_unfamiliar`. `embedding` was fitted with `seed`.
    """

    embedding: Embedding
    catalogue: Catalogue
    vectors: Array
    concept_sectors: Array
    seed: int
    region_shares: Array
    region_unfamiliar: Array

    def __post_init__(self) -> None:
        concept_count = len(self.embedding.concept_names)
        region_count = len(self.embedding.region_names)
        validate_integer("seed", self.seed, 0, 2**64 - 1)
        validate_tensor("vectors", self.vectors, np.int8, (len(self), self.embedding.native.length))
        sectors = self.concept_sectors
        validate_tensor("concept_sectors", sectors, np.uint16, (len(self), concept_count))
        validate_tensor("region_shares", self.region_shares, np.uint8, (len(self), region_count))
        validate_tensor("region_unfamiliar", self.region_unfamiliar, np.uint8, (len(self),))
        if self.region_unfamiliar.max(initial=0) > FLAG_NOT_RECORDED:
            raise ValueError(f"region_unfamiliar has a value over {FLAG_NOT_RECORDED}")
        if self.vectors.min(initial=0) < -127:
            raise ValueError("vectors has a value outside ±127")
        sector_totals = sectors.sum(axis=1)
        if sectors.size and not 0 < sector_totals.min() == sector_totals.max():
            raise ValueError("the rows of concept_sectors do not have one positive sum")
        # Each of a row's values has a rounding error.
        sum_errors = np.abs(self.region_shares.sum(axis=1, dtype=int) - REGION_FRACTION_SCALE)
        if region_count and (sum_errors > region_count).any():
            raise ValueError(f"a row of region_shares does not sum to {REGION_FRACTION_SCALE}")

    def __len__(self) -> int:
        return len(self.catalogue)

    @classmethod
    def from_rows(cls, rows: Sequence[StoreRow], embedding: Embedding, seed: int) -> Self:
        """Collect photos that are already embedded."""
        vectors = np.array([record.vector for _, record in rows], np.int8)
        sectors = np.array([record.concept_sectors for _, record in rows], np.uint16)
        fractions = np.array([record.region_shares for _, record in rows], np.uint8)
        return cls(
            embedding,
            Catalogue.from_records([file for file, _ in rows]),
            vectors.reshape(len(rows), embedding.native.length),
            sectors.reshape(len(rows), len(embedding.concept_names)),
            seed,
            fractions.reshape(len(rows), len(embedding.region_names)),
            np.array([record.region_unfamiliar for _, record in rows], np.uint8),
        )

    def get_record(self, row: int) -> IndexRecord:
        """Return the stored values of one row."""
        return IndexRecord(
            self.vectors[row],
            self.concept_sectors[row],
            self.region_shares[row],
            self.region_unfamiliar[row],
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the index to one file, atomically.

        Parameters
        ----------
        path : str or path
            The output file. An existing file is replaced. Photo paths are stored relative to its
            directory.
        """
        model, extractor = self.embedding.model, self.embedding.extractor
        fields = {
            "$type": _DOCUMENT_TYPE,
            "model": model and model.document.get(),
            "features": None if isinstance(model, SceneModel) else extractor.to_fields(),
            "embedding": self.embedding.fields,
            "catalogue": self.catalogue.to_fields(Path(path).parent.resolve()),
            "vectors": self.vectors,
            "concept_sectors": self.concept_sectors,
            "region_shares": None,
            "seed": int(self.seed),
        }
        if region_names := self.embedding.region_names:
            fields |= {
                "region_shares": self.region_shares,
                "region_names": region_names,
                "region_unfamiliar": self.region_unfamiliar,
            }
        serialisation.write_document(_native.Document(fields), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a saved index. No code in the file is run.

        Parameters
        ----------
        path : str or path
            A file from `save` or `veduta index`. Any other file, or a damaged one, raises
            `ModelFileError`.

        Returns
        -------
        SceneIndex
            Its photos need not be accessible.
        """
        with serialisation.open_document(path, [_DOCUMENT_TYPE]) as document:
            model: IndexModel = None
            if model_fields := document.get("/model"):
                is_scene_model = model_fields["$type"] == SceneModel.kind
                model_type = SceneModel if is_scene_model else ConceptModel
                model = model_type(_native.Document(model_fields))
            if isinstance(model, SceneModel):
                extractor = model.extractor
            else:
                extractor = FeatureExtractor(document, "/features")
            base_directory = Path(path).parent.resolve()
            catalogue = Catalogue.from_fields(document.get("/catalogue"), base_directory)
            region_names = document.get("/region_names") or _IMPLICIT_REGIONS
            if (region_shares := document.get("/region_shares")) is None:
                region_names, region_shares = (), np.empty((len(catalogue), 0), np.uint8)
            if (flags := document.get("/region_unfamiliar")) is None:
                flags = np.full(len(catalogue), FLAG_NOT_RECORDED, np.uint8)
            return cls(
                Embedding(extractor, model, region_names, document.get("/embedding")),
                catalogue,
                document.get("/vectors"),
                document.get("/concept_sectors"),
                document.get("/seed"),
                region_shares,
                flags,
            )
