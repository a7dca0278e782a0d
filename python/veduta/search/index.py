"""`SceneIndex`: search by photo, by text and by area fraction.

Search is exact: at about 200 bytes a photo, comparing 100,000 takes as long as encoding the query.
"""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from veduta import _native
from veduta.backbones.session import Backbone
from veduta.encoders.concepts.model import ConceptModel
from veduta.files.tracking import DeletionDetector
from veduta.images.loading import collect_results
from veduta.images.sources import Photo, PhotoSource, iterate_photos
from veduta.model.scene import SceneModel
from veduta.runtime.arrays import Array, IndexArray
from veduta.runtime.errors import PhotoError
from veduta.runtime.parallel import ExecutionContext
from veduta.runtime.validation import unwrap_estimator, validate_integer, validate_number
from veduta.search.catalogue import FileState
from veduta.search.embedding import FLAG_NOT_RECORDED, REGION_FRACTION_SCALE, IndexModel
from veduta.search.store import EmbeddingStore
from veduta.search.update import IndexUpdate
from veduta.segmentation.model import load_regions

type Directories = Iterable[str | os.PathLike[str]]

_REGION_GROUPS = {"greenery": ("tree", "grass")}
# An embedding that was fitted to fewer photos is refitted when their number doubles.
_FINAL_SAMPLE_SIZE = 500
_FINAL_SAMPLE_SIZE_WITH_BACKBONE = 200
# After this many touched files prove to be other images, the rest are excluded without decoding.
_MAX_MISMATCH_COUNT = 20


@dataclass(frozen=True)
class Match:
    """A photo's `row` in the index, its `path` if it has one, and its `similarity` to the query."""

    row: int
    path: Path | None
    similarity: float


class SceneIndex(EmbeddingStore):
    """An index of embeddings, for finding similar photos. Use `SceneIndex.build` or `.load`.

    Parameters
    ----------
    embedding : Embedding
        The map from a photo to a row, with the model if there is one.
    catalogue : Catalogue
        Each row's file.
    vectors, concept_sectors : arrays with one row per photo
        Its int8 embedding, and the number of its sectors that each concept covers.
    seed : int
        The seed of the embedding's fit.
    region_shares : array with one row per photo
        The area fraction of each named region, out of 255.
    region_unfamiliar : array with one value per photo
        1 if the photo is out of distribution for the region model, 0 if not, and 2 if unknown.

    Examples
    --------
    >>> index = veduta.SceneIndex.build(photos[:30], model).add(photos[30:])
    >>> index.save("photos.index")
    >>> best = veduta.SceneIndex.load("photos.index").search(photos[0], k=3)[0]
    >>> index, best.row, round(best.similarity, 3)
    (SceneIndex(36 photos), 0, 1.0)
    """

    def __repr__(self) -> str:
        return f"SceneIndex({len(self):,} photos)"

    @property
    def model(self) -> IndexModel:
        """The scene model or concept model that the index was built with, if any."""
        return self.embedding.model

    @property
    def concept_names(self) -> tuple[str, ...]:
        """The concepts that the index can be searched by. Several may have the same name."""
        return self.embedding.concept_names

    @classmethod
    def build(
        cls,
        photos: Iterable[Photo],
        model: Any = None,
        *,
        backbone: str | os.PathLike[str] | None = None,
        searched: Directories | None = None,
        n_jobs: int | None = None,
        seed: int = 0,
        channel_order: str = "rgb",
    ) -> SceneIndex:
        """Fit an embedding to photos, and index them.

        Parameters
        ----------
        photos : iterable of photos
            An unreadable photo is skipped, with a warning.
        model : scene model or concept model, optional
            With a scene model, photos of the same class are more similar. Otherwise encoders are
            fitted without labels, and concepts are the concept model's, or are discovered.
        backbone : str or path, optional
            A pretrained network, as for `SceneClassifier`, in place of a scene model. With
            "siglip", the index can be searched by text.
        searched : iterable of paths, optional
            The directories in which the photos were found; by default, their common directory. A
            subdirectory that disappears from one of them counts as deleted, not as unmounted.
        n_jobs : int, optional
            The thread count. By default every core, up to OMP_NUM_THREADS.
        seed : int
            The same seed gives the same index on any number of threads.
        channel_order : {"rgb", "bgr"}
            For photos given as arrays.

        Returns
        -------
        SceneIndex
            One row per readable photo, in order.
        """
        model = unwrap_estimator(model)
        if not isinstance(model, SceneModel | ConceptModel | None):
            raise TypeError(
                f"model is a {type(model).__name__}; "
                "give a fitted SceneClassifier or ConceptTree, a loaded model or None"
            )
        if backbone is not None and isinstance(model, SceneModel):
            raise ValueError("give a scene model or a backbone, not both")
        from veduta.backbones.cache import load_backbone

        network = None if backbone is None else load_backbone(backbone)
        source = PhotoSource.from_collection(photos, channel_order)
        update = IndexUpdate([], source, _list_directories(searched))
        return cls._fit_index(update, ExecutionContext(n_jobs), model, network, seed)

    def add(
        self,
        photos: Iterable[Photo] = (),
        *,
        searched: Directories | None = None,
        n_jobs: int | None = None,
        channel_order: str = "rgb",
    ) -> SceneIndex:
        """Add photos, and update all existing rows from the disk.

        Moved photos get their new paths, overwritten ones are embedded again, and deleted ones are
        removed. Unreachable photos, such as those of an unmounted drive, stay.

        Parameters
        ----------
        photos : iterable of photos
            A file that is already in the index is decoded only if it has changed.
        searched, n_jobs, channel_order
            As for `build`.

        Returns
        -------
        SceneIndex
            The updated index, in which row numbers may differ. This one is not modified.
        """
        source = PhotoSource(list(iterate_photos(photos)), channel_order)
        update = IndexUpdate(self.catalogue.list_records(), source, _list_directories(searched))
        context, extractor = ExecutionContext(n_jobs), self.embedding.extractor
        has_backbone = extractor.loader.networks and not isinstance(self.model, SceneModel)
        final_size = _FINAL_SAMPLE_SIZE_WITH_BACKBONE if has_backbone else _FINAL_SAMPLE_SIZE
        sample_size = self.embedding.sample_size
        if sample_size < final_size and update.reset_for_refit(min_photo_count=2 * sample_size):
            backbone = extractor.recover_backbone() if has_backbone else None
            return self._fit_index(update, context, self.model, backbone, self.seed)
        return update.apply_to(self, context)

    def search(
        self,
        photo: Photo | None = None,
        k: int = 10,
        *,
        concepts: Mapping[str, float] | None = None,
        channel_order: str = "rgb",
    ) -> list[Match]:
        """Find the photos most similar to one, or with the largest area of some concepts.

        Parameters
        ----------
        photo : photo, optional
            The query. An unreadable one raises `PhotoError`. Without one, the similarity is the
            area fraction that `concepts` cover.
        k : int
            The maximum number of matches.
        concepts : mapping from str to float, optional
            A filter: each concept's minimum area fraction, from 0 to 1. A region, such as "water",
            also excludes photos that are unfamiliar to the region model, with a warning.
        channel_order : {"rgb", "bgr"}
            For a photo given as an array.

        Returns
        -------
        list of Match
            Best first, each with its `row`, `path` and `similarity`. Deleted and modified files are
            excluded, with a warning.
        """
        if photo is not None:
            results = self.search_each(
                [photo], k, concepts=concepts, n_jobs=1, channel_order=channel_order
            )
            return collect_results(results)[0]
        if not concepts:
            raise ValueError("give a photo, or concepts to search for")
        ranker = _Ranker(self, k, concepts)
        return ranker.select_matches(np.sum(list(map(self.concept_share, concepts)), axis=0))

    def search_each(
        self,
        photos: Iterable[Photo],
        k: int = 10,
        *,
        concepts: Mapping[str, float] | None = None,
        n_jobs: int | None = None,
        channel_order: str = "rgb",
    ) -> Iterator[list[Match] | PhotoError]:
        """Run `search` for each of several photos, lazily and in order.

        Parameters
        ----------
        photos : iterable of photos
            The queries.
        k, concepts
            As for `search`.
        n_jobs : int, optional
            The thread count. By default every core, up to OMP_NUM_THREADS.
        channel_order : {"rgb", "bgr"}
            For photos given as arrays.

        Returns
        -------
        iterator of lists of Match
            An unreadable photo gives its `PhotoError` instead.
        """
        ranker = _Ranker(self, k, concepts or {})
        queries = self.embedding.extractor.loader.map_batches(
            self.embedding.embed_batch,
            PhotoSource.from_collection(photos, channel_order),
            ExecutionContext(n_jobs),
        )
        return (
            query
            if isinstance(query, PhotoError)
            else ranker.select_matches(_native.compute_cosines(self.vectors, query))
            for query in queries
        )

    def search_text(
        self,
        text: str,
        k: int = 10,
        *,
        concepts: Mapping[str, float] | None = None,
        backbone: str | os.PathLike[str] = "siglip",
    ) -> list[Match]:
        """Find the photos that best match a text description.

        Parameters
        ----------
        text : str
            Such as "a red barn".
        k, concepts
            As for `search`.
        backbone : str or path
            The backbone that the index was built with: "siglip", or a directory of its files.

        Returns
        -------
        list of Match
            Best first. A similarity is the network's cosine, which is about 0.1 for a good match.
        """
        from veduta.backbones.text_encoder import TextEncoder

        if not self.embedding.text_aligned_encoder:
            raise ValueError(
                "this index cannot be searched by words: build it with --backbone siglip"
            )
        if not any(map(str.isalnum, text)):
            raise ValueError("the text has no words: describe the photos to find")
        ranker, text_encoder = _Ranker(self, k, concepts or {}), TextEncoder(backbone)
        if text_encoder.origin not in self.embedding.extractor.loader.networks:
            raise ValueError(
                "the index was built with other weights: give their directory as --backbone"
            )
        query = self.embedding.native.embed_extra(text_encoder.embed_texts([text])[0])
        # The text-aligned features have half of a row's squared norm.
        return ranker.select_matches(2**0.5 * _native.compute_cosines(self.vectors, query))

    def concept_share(self, name: str) -> Array:
        """Return the area fraction of each photo that a concept covers.

        Parameters
        ----------
        name : str
            The concept's name, or its number from 1. Concepts with the same name are summed. If no
            concept has the name, it may be a region, such as "water", or "greenery".

        Returns
        -------
        array
            One fraction per row, from 0 to 1. A region's is unreliable in the rows where
            `region_unfamiliar` is 1.
        """
        key = str(name).strip().casefold()
        if columns := _find_concept_columns(self.concept_names, name):
            return self.concept_sectors[:, columns].sum(axis=1) / self.concept_sectors[:1].sum()
        regions = self.embedding.region_names
        groups = {region: (region,) for region in regions} | {
            group: members for group, members in _REGION_GROUPS.items() if {*members} <= {*regions}
        }
        if key in groups:
            fractions = self.region_shares[:, list(map(regions.index, groups[key]))]
            return (fractions.sum(axis=1) / REGION_FRACTION_SCALE).clip(max=1)
        known_names = ", ".join(dict.fromkeys([*groups, *self.concept_names])) or "none"
        hint = "" if regions else ". Build it again to search by sky, water and the like"
        raise ValueError(f"the index has no concept {name!r}; it has {known_names}{hint}")

    @classmethod
    def _fit_index(
        cls,
        update: IndexUpdate,
        context: ExecutionContext,
        model: IndexModel,
        backbone: Backbone | None,
        seed: int,
    ) -> SceneIndex:
        from veduta.search.fitting import SEARCH_SETTINGS, fit_embedding

        embedding, sample_records = fit_embedding(
            update.pending_source, context, SEARCH_SETTINGS, seed,
            model=model, backbone=backbone, region_names=load_regions().classes,
        )  # fmt: skip
        return update.apply_to(cls.from_rows([], embedding, seed), context, sample_records)


class _Ranker:
    """Selects the top `k` rows that have at least `min_fractions` of some concepts, and whose files
    are not known to be deleted or modified. Only the files that it would return are checked.
    """

    def __init__(self, index: SceneIndex, k: int, min_fractions: Mapping[str, float]) -> None:
        validate_integer("k", k)
        masks = []
        for name, min_fraction in min_fractions.items():
            fractions = index.concept_share(name)
            validate_number(f"the area fraction of {name}", min_fraction, 0, 1)
            masks.append(fractions >= min_fraction - 1e-9)
        if not all(_find_concept_columns(index.concept_names, name) for name in min_fractions):
            _warn_about_unfamiliar(index.region_unfamiliar[np.all(masks, axis=0)])
            masks.append(index.region_unfamiliar != 1)
        self._allowed_rows: IndexArray | None = (
            np.flatnonzero(np.all(masks, axis=0)) if masks else None
        )
        self._index, self._k = index, k
        self._deletions = DeletionDetector()
        self._has_existing_files = cache(index.catalogue.has_existing_files)
        self._validity_by_row: dict[int, bool] = {}
        self._mismatch_count, self._has_warned = 0, False

    def select_matches(self, similarities: Array) -> list[Match]:
        rows = islice(filter(self._is_valid, self._iterate_ranked(similarities)), self._k)
        catalogue = self._index.catalogue
        return [
            Match(row, catalogue.get_record(row).path, min(float(similarities[row]), 1.0))
            for row in rows
        ]

    def _iterate_ranked(self, similarities: Array) -> Iterator[int]:
        """Yield the allowed rows by descending similarity, sorting only as many as are consumed."""
        allowed_rows = self._allowed_rows
        values = similarities if allowed_rows is None else similarities[allowed_rows]
        start, end = 0, self._k
        while start < len(values):
            threshold = np.partition(values, -end)[-end] if len(values) > end else -np.inf
            indices = np.flatnonzero(values >= threshold)
            indices = indices[np.argsort(-values[indices], stable=True)[start:end]]
            yield from (indices if allowed_rows is None else allowed_rows[indices]).tolist()
            start, end = end, 8 * end

    def _is_valid(self, row: int) -> bool:
        if row not in self._validity_by_row:
            file = self._index.catalogue.get_record(row)
            state = file.detect_state(self._deletions, self._has_existing_files)
            is_valid = state in (FileState.UNCHANGED, FileState.UNREACHABLE)
            may_decode = self._mismatch_count < _MAX_MISMATCH_COUNT
            if state is FileState.TOUCHED and file.path and may_decode:
                is_valid = self._matches_stored_embedding(file.path, row)
                self._mismatch_count += not is_valid
            if not (is_valid or self._has_warned):
                self._has_warned = True
                warnings.warn(
                    f"left out deleted or modified matches, such as {file.path}: update the "
                    "index with 'veduta index PHOTOS -o INDEX --add', or its method add",
                    stacklevel=2,
                )
            self._validity_by_row[row] = is_valid
        return self._validity_by_row[row]

    def _matches_stored_embedding(self, path: Path, row: int) -> bool:
        embedding, stored_record = self._index.embedding, self._index.get_record(row)
        (record,) = embedding.extractor.loader.map_batches(
            partial(embedding.compute_records, skip_regions=True),
            PhotoSource([path]),
            ExecutionContext(1),
        )
        return not isinstance(record, PhotoError) and record.is_same_image(stored_record)


def _find_concept_columns(concept_names: Iterable[str], name: str) -> list[int]:
    """Return the indices of the concepts that have `name` as their name, or their number from 1."""
    key = str(name).strip().casefold()
    return [
        column
        for column, concept_name in enumerate(concept_names)
        if key in (concept_name.casefold(), str(column + 1), f"concept {column + 1}")
    ]


def _warn_about_unfamiliar(flags: Array) -> None:
    """`flags` are the `region_unfamiliar` values of the rows that pass a search's filters."""
    if unfamiliar_count := np.count_nonzero(flags == 1):
        warnings.warn(
            f"left out photos that are unfamiliar to the region model ({unfamiliar_count:,} of "
            f"{len(flags):,}): its area fractions are for outdoor photos from the ground",
            stacklevel=4,
        )
    if unrecorded_count := np.count_nonzero(flags == FLAG_NOT_RECORDED):
        warnings.warn(
            f"the index does not record whether {unrecorded_count:,} photos are unfamiliar to the "
            "region model: build it again to leave out rooms, aerial views and the like",
            stacklevel=4,
        )


def _list_directories(directories: Directories | None) -> list[Path] | None:
    if isinstance(directories, str | os.PathLike):
        return [Path(directories)]
    return None if directories is None else list(map(Path, directories))
