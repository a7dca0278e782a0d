"""The report of `veduta map`: each label map over its photo."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from veduta.images import rasters
from veduta.images.colour import to_pillow_image
from veduta.images.palettes import Colour, build_palette_image, format_css_colour, read_label_map
from veduta.report.rendering import StrPath, format_photo_names, write_page
from veduta.report.thumbnails import embed_image, load_thumbnail
from veduta.runtime.parallel import ExecutionContext
from veduta.tables.area_fractions import AreaFractionRow

_IMAGE_SIDE = 480
# For a report of fewer than five photos, which are often mosaics.
_LARGE_IMAGE_SIDE = 1100


def write_segmentation_report(
    path: StrPath,
    rows: Mapping[Path, AreaFractionRow],
    map_paths: Mapping[Path, Path],
    classes: Sequence[str],
    colours: tuple[Colour, ...],
    limit: int,
    context: ExecutionContext,
) -> None:
    """Write the mean area fractions, and up to `limit` evenly spaced maps, to one HTML file.

    The keys of `rows` and `map_paths` are the photos.
    """
    photo_names = dict(zip(rows, format_photo_names(rows), strict=True))
    photos = [photo for photo, row in rows.items() if not row.error]
    max_side = _LARGE_IMAGE_SIDE if len(photos) < 5 else _IMAGE_SIDE

    def draw_gallery_item(photo: Path) -> dict[str, Any]:
        if map_paths[photo].suffix == rasters.GEOTIFF_SUFFIX:
            pixels, labels = rasters.read_overviews(photo, map_paths[photo], max_side)
            image = to_pillow_image(pixels)
        else:
            image, labels = load_thumbnail(photo, max_side), read_label_map(map_paths[photo])
        overlay = build_palette_image(labels, colours).resize(image.size, Image.Resampling.NEAREST)
        return {
            "name": photo_names[photo],
            "image": embed_image(image),
            "overlay": embed_image(overlay, "PNG"),
            "fractions": dict(zip(classes, rows[photo].fractions, strict=True)),
            "is_ood": rows[photo].unfamiliar,
        }

    indices = np.linspace(0, len(photos) - 1, min(limit, len(photos))).round().astype(int)
    gallery = context.map_items(draw_gallery_item, [photos[i] for i in indices], "Drawing maps")
    means = np.mean([rows[photo].fractions for photo in photos], axis=0)
    write_page(
        path,
        "segmentation.html",
        source_photos=photos,
        photo_count=len(photos),
        gallery=list(gallery),
        mean_fractions=dict(zip(classes, means.tolist(), strict=True)),
        colours=dict(zip(classes, map(format_css_colour, colours), strict=True)),
        errors=[(photo_names[photo], row.error) for photo, row in rows.items() if row.error],
    )
