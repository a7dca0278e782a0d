"""The batch job of `veduta contours`: one PNG contour map per photo."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from veduta.files.map_files import open_map_file
from veduta.files.permissions import restrict_access
from veduta.images.formats import DecodeOptions
from veduta.images.loading import LoadedPhoto, map_photos
from veduta.images.sources import PhotoSource
from veduta.runtime.errors import PhotoError
from veduta.runtime.parallel import ExecutionContext
from veduta.sketch_tokens.model import ContourModel

# Larger photos run one at a time on all threads, so that memory does not grow with `n_jobs`.
_MAX_CONCURRENT_AREA = 1_000_000


def write_contour_maps(
    model: ContourModel,
    map_paths: Mapping[Path, Path],
    context: ExecutionContext,
    *,
    thin: bool,
    best: bool,
) -> Iterator[PhotoError]:
    """Write each photo's 8-bit map to `map_paths[photo]`, and yield each unreadable photo's error.

    The job advances as the iterator is consumed.
    """

    def write_map(loaded: LoadedPhoto, photo: Path) -> bool:
        strengths = model.detect_contours(loaded.pixels, thin=thin, best=best)
        strengths *= 255
        image = Image.fromarray(np.rint(strengths, out=strengths).astype(np.uint8))
        with restrict_access([photo]), open_map_file(map_paths[photo]) as file:
            image.save(file, "PNG", compress_level=1)
        return True

    def write_map_if_small(loaded: LoadedPhoto, photo: Path) -> bool:
        width, height = loaded.size
        return width * height <= _MAX_CONCURRENT_AREA and write_map(loaded, photo)

    results = map_photos(
        write_map_if_small,
        PhotoSource(list(map_paths)),
        context,
        list(map_paths),
        options=DecodeOptions(min_area=_MAX_CONCURRENT_AREA),
        description="Drawing contours",
    )
    for photo, result in zip(map_paths, results, strict=True):
        if result is False:
            [result] = map_photos(write_map, PhotoSource([photo]), context, [photo])
        if isinstance(result, PhotoError):
            yield result
