"""The in-memory sample of a collection that encoders are fitted to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, compress

import numpy as np

from veduta.features.preprocessing import Batch, PhotoLoader
from veduta.images.sources import PhotoSource
from veduta.runtime.arrays import Array, IndexArray
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import BATCH_SIZE, ExecutionContext, map_ordered
from veduta.runtime.progress import track_progress

# Encoders gain nothing from a larger sample.
_MAX_PHOTOS = 2000
# It keeps the sample's pyramids under 1 GB.
_MAX_PIXELS = 400_000_000
_MIN_PHOTOS_PER_CLASS = 4


@dataclass(frozen=True, eq=False)
class Sample:
    """Photos in random order, prepared by `loader`. Each array has one value per photo.

    `labels` are class indices, all 0 if unlabelled, and `photo_indices` index the source. Encoders
    may be fitted only where `encoder_fit_mask` is true, so that the rest give unbiased estimates.
    """

    loader: PhotoLoader
    photos: Batch
    labels: IndexArray
    photo_indices: IndexArray
    encoder_fit_mask: Array

    def __len__(self) -> int:
        return len(self.photos)

    def map_batches[Result](
        self, function: Callable[[Batch], Result], description: str
    ) -> Iterator[Result]:
        """Yield `function(batch)` in order, under the current thread limit. Each batch's feature
        maps are released afterwards.
        """

        def process_batch(batch: Batch) -> Result:
            result = function(batch)
            for photo in batch:
                photo.release_grids()
            return result

        batches = list(batched(self.photos, BATCH_SIZE))
        with track_progress(description, len(self)) as advance:
            for batch, result in zip(batches, map_ordered(process_batch, batches), strict=True):
                advance(len(batch))
                yield result

    def collect_items[Item](
        self, function: Callable[[Batch], Sequence[Item]], description: str
    ) -> list[Item]:
        """Concatenate the sequences that `map_batches` yields."""
        return list(chain.from_iterable(self.map_batches(function, description)))

    def collect_rows(self, function: Callable[[Batch], Array], description: str) -> Array:
        """Concatenate the arrays that `map_batches` yields."""
        return np.concatenate(list(self.map_batches(function, description)))

    def select_rows(self, mask: Array) -> Sample:
        arrays = self.labels[mask], self.photo_indices[mask], self.encoder_fit_mask[mask]
        return Sample(self.loader, list(compress(self.photos, mask)), *arrays)

    def take_first(self, photo_count: int) -> Sample:
        return self.select_rows(np.arange(len(self)) < photo_count)


def load_sample(
    source: PhotoSource,
    loader: PhotoLoader,
    context: ExecutionContext,
    rng: np.random.Generator,
    labels: IndexArray | None = None,
    encoder_fit_mask: Array | None = None,
) -> Sample:
    """Load a class-balanced random sample of `source`, taking photos in `encoder_fit_mask` first.

    Unreadable photos are skipped silently, because callers report them in their pass over all
    photos. Pyramids cannot be pickled, so the executor of `context` is not used.
    """
    labels = np.zeros(len(source), np.intp) if labels is None else labels
    mask = np.ones(len(source), bool) if encoder_fit_mask is None else encoder_fit_mask
    order = rng.permutation(len(source))
    order = order[np.lexsort((~mask[order], labels[order]))]
    ranks_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    # Every class has its first photo before any has its second.
    order = order[np.lexsort((rng.random(len(order)), ranks_in_class, ~mask[order]))]
    max_count = min(_MAX_PHOTOS, _MAX_PIXELS // loader.preprocessing.area)
    order = order[: max(max_count, _MIN_PHOTOS_PER_CLASS * (labels.max() + 1))]
    selected, local_context = source.select_photos(order.tolist()), ExecutionContext(context.n_jobs)
    results = list(loader.map_batches(list, selected, local_context, "Loading a sample"))
    photos = [result for result in results if not isinstance(result, PhotoError)]
    if not photos:
        raise DataError(f"no photo can be read any more; the last was {results[-1]}")
    indices = order[[not isinstance(result, PhotoError) for result in results]]
    return Sample(loader, photos, labels[indices], indices, mask[indices])
