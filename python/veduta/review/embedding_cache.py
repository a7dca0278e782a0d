"""Incremental embedding of a review's photos, with a cache on disk."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veduta.backbones.session import Backbone
from veduta.encoders.fisher import FisherSettings
from veduta.encoders.pooling import MeanPoolingSettings
from veduta.features.feature_maps import HistogramGridSpec
from veduta.files.paths import normalise_path
from veduta.files.permissions import restrict_access
from veduta.images.boxes import Box
from veduta.images.sources import PhotoSource
from veduta.model.presets import PRESETS, Part
from veduta.runtime.arrays import Array, Float32Array, IndexArray, normalise_rows, to_float32
from veduta.runtime.errors import ModelFileError
from veduta.runtime.parallel import ExecutionContext
from veduta.search.fitting import BACKBONE_SAMPLE_SIZE, EmbeddingSettings, fit_embedding
from veduta.search.store import EmbeddingStore
from veduta.search.update import IndexUpdate, locate_photos

# A classifier benefits from more principal components than a search does, and from weaker ones.
_SETTINGS = EmbeddingSettings(
    parts=tuple(
        part for part in PRESETS["default"].parts if isinstance(part.settings, FisherSettings)
    ),
    concept_tree=None,
    sample_size=1200,
    backbone_weight=3,
    sketch_width=32749,
    component_count=256,
    variance_exponent=0.1,
)
# A vocabulary overfits a small collection, so that similar photos get opposite Fisher vectors.
# Histograms compensate. In a larger one, they cluster by lighting and colour instead of by scene.
_SMALL_COLLECTION_SIZE = 150
_HISTOGRAM_PART = Part(MeanPoolingSettings(HistogramGridSpec(2, (16, 7, 8), 0.25, (0, 1))), 0.4)
_SMALL_COLLECTION_SETTINGS = replace(_SETTINGS, parts=(*_SETTINGS.parts, _HISTOGRAM_PART))
# Fits within seconds, however large the files or slow the backbone.
_PREVIEW_SETTINGS = replace(
    _SETTINGS, parts=PRESETS["fast"].parts, sample_size=240, sketch_width=8191
)


class EmbeddedPhotos(NamedTuple):
    """The unit PCA `vectors` of the photos at `photo_indices`, which ascend. With SigLIP,
    `text_aligned_vectors` are its int8 embeddings of them.
    """

    photo_indices: IndexArray
    vectors: Float32Array
    text_aligned_vectors: Array | None
    is_complete: bool


@dataclass(frozen=True)
class EmbeddingCache:
    """The embeddings of `photos`, stored at `path`. The file is replaced if it was made with
    another `backbone` or other `ignored_boxes`, or was fitted to too few of the photos.
    """

    path: Path
    photos: Sequence[Path]
    backbone: Backbone | None
    ignored_boxes: tuple[Box, ...]
    seed: int
    context: ExecutionContext

    def embed_incrementally(self, with_preview: bool) -> Iterator[EmbeddedPhotos]:
        """Yield random subsets of the readable photos, doubling in size, of which the last is
        complete. If there is no valid cache, `with_preview` first yields a small, rough one.
        """
        photo_count = len(self.photos)
        random_order = np.random.default_rng(self.seed).permutation(photo_count)
        store = self._load_store()
        subset_size = min(photo_count, max(_SETTINGS.sample_size, len(store) if store else 0))
        if store is None:
            preview_size = _PREVIEW_SETTINGS.sample_size
            if with_preview and photo_count > preview_size * (1 if self.backbone else 2):
                yield self._encode_preview(np.sort(random_order[:preview_size]))
            store = self._fit_store()
            self._save_store(store)
        index_by_path = _index_by_real_path(self.photos)

        def find_photo_indices(store: EmbeddingStore) -> IndexArray:
            """Return each row's index in `photos`, or −1."""
            paths = (normalise_path(file.path or "") for file in store.catalogue.list_records())
            return np.array([index_by_path.get(path, -1) for path in paths], np.intp)

        photo_indices = find_photo_indices(store)
        while True:
            subset = random_order[:subset_size]
            new_photos = self._select_photos(subset[~np.isin(subset, photo_indices)])
            update = IndexUpdate(store.catalogue.list_records(), new_photos)
            if (updated_store := update.apply_to(store, self.context)) is not store:
                store, photo_indices = updated_store, find_photo_indices(updated_store)
                self._save_store(store)
            yield _extract_vectors(store, photo_indices, is_complete=subset_size == photo_count)
            if subset_size == photo_count:
                return
            subset_size = min(photo_count, 2 * subset_size)

    def _select_photos(self, photo_indices: IndexArray) -> PhotoSource:
        return PhotoSource([self.photos[index] for index in photo_indices.tolist()])

    def _save_store(self, store: EmbeddingStore) -> None:
        with restrict_access(self.photos):
            store.save(self.path)

    def _load_store(self) -> EmbeddingStore | None:
        with suppress(OSError, ModelFileError):
            store = EmbeddingStore.load(self.path)
            loader, sample_size = store.embedding.extractor.loader, store.embedding.sample_size
            network_names = [self.backbone.network.name] if self.backbone else []
            final_sample_size = BACKBONE_SAMPLE_SIZE * (1 if self.backbone else 2)
            if (
                loader.preprocessing.ignore == self.ignored_boxes
                and list(loader.networks) == network_names
                and (sample_size >= final_sample_size or len(self.photos) < 2 * sample_size)
            ):
                return store
        return None

    def _fit_store(self) -> EmbeddingStore:
        """Return a new embedding's store, with the photos that it was fitted to."""
        is_small = len(self.photos) < _SMALL_COLLECTION_SIZE
        embedding, records = fit_embedding(
            PhotoSource(list(self.photos)),
            self.context,
            _SMALL_COLLECTION_SETTINGS if is_small else _SETTINGS,
            self.seed,
            backbone=self.backbone,
            ignored_boxes=self.ignored_boxes,
        )
        files = locate_photos(self.photos[index] for index in records)
        rows = list(zip(files, records.values(), strict=True))
        return EmbeddingStore.from_rows(rows, embedding, self.seed)

    def _encode_preview(self, photo_indices: IndexArray) -> EmbeddedPhotos:
        source = self._select_photos(photo_indices)
        embedding, records = fit_embedding(
            source, self.context, _PREVIEW_SETTINGS, self.seed, ignored_boxes=self.ignored_boxes
        )
        rows = sorted(records)
        vectors = to_float32([records[row].vector[: embedding.component_count] for row in rows])
        return EmbeddedPhotos(photo_indices[rows], normalise_rows(vectors), None, False)


def _index_by_real_path(photos: Sequence[Path]) -> dict[str, int]:
    """Key each photo as a catalogue records it: with the links in its directory resolved."""
    resolve_directory = cache(os.path.realpath)
    return {
        normalise_path(os.path.join(resolve_directory(directory), name)): index  # noqa: PTH118
        for index, (directory, name) in enumerate(map(os.path.split, photos))
    }


def _extract_vectors(
    store: EmbeddingStore, photo_indices: IndexArray, is_complete: bool
) -> EmbeddedPhotos:
    rows = np.flatnonzero(photo_indices >= 0)
    rows = rows[np.argsort(photo_indices[rows])]
    embedding = store.embedding
    return EmbeddedPhotos(
        photo_indices[rows],
        normalise_rows(to_float32(store.vectors[rows, : embedding.component_count])),
        store.vectors[rows, -embedding.extra_length :] if embedding.text_aligned_encoder else None,
        is_complete,
    )
