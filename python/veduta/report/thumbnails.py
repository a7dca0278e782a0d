"""Images for reports. Each is re-encoded from its pixels, which discards all metadata."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

from veduta.images.colour import to_pillow_image
from veduta.images.formats import DecodeOptions
from veduta.images.loading import load_photo
from veduta.images.sources import Photo, PhotoSource
from veduta.model.explanation import Explanation
from veduta.runtime.arrays import Float32Array
from veduta.runtime.errors import PhotoError
from veduta.runtime.parallel import ExecutionContext

# Orange and blue are distinguishable with every common kind of colour blindness.
POSITIVE_COLOUR = (240, 110, 0)
NEGATIVE_COLOUR = (0, 110, 220)

_CROP_SOURCE_SIDE = 480
_OVERLAY_SIDE = 72
_OVERSAMPLING = 3
_OVERLAY_LEVELS_PER_SIGN = 31
_OVERLAY_MAX_ALPHA = 205


@dataclass(frozen=True)
class EmbeddedImage:
    """An image as a data URI."""

    uri: str
    width: int
    height: int


def embed_image(image: Image.Image, file_format: str = "JPEG", quality: int = 78) -> EmbeddedImage:
    file = io.BytesIO()
    image.save(file, file_format, quality=quality)
    content = base64.b64encode(file.getbuffer()).decode()
    return EmbeddedImage(f"data:image/{file_format.lower()};base64,{content}", *image.size)


def scale_size(size: tuple[int, int], longer_side: int) -> tuple[int, int]:
    width, height = (max(1, round(length * longer_side / max(size))) for length in size)
    return width, height


def shrink_image(image: Image.Image, max_side: int) -> Image.Image:
    if max(image.size) <= max_side:
        return image
    return image.resize(scale_size(image.size, max_side), Image.Resampling.HAMMING)


def crop_square(image: Image.Image, box: Float32Array | Sequence[float], side: int) -> Image.Image:
    """Resample `box`, in fractions of `image`, to `side` × `side` pixels."""
    left, top, right, bottom = np.clip(box, 0, 1) * np.tile(image.size, 2)
    return image.resize((side, side), Image.Resampling.BICUBIC, (left, top, right, bottom))


def load_thumbnail(photo: Photo, max_side: int, channel_order: str = "rgb") -> Image.Image:
    """Decode `photo` to at most `max_side` pixels on each side.

    A photo that has become unreadable gives a grey placeholder, so that the report is not lost.
    """
    try:
        return _decode_thumbnail(photo, max_side, channel_order)
    except PhotoError:
        return Image.new("L", (max_side, max_side), 200)


def load_explained_photo(explanation: Explanation, max_side: int) -> Image.Image:
    """Return the photo of `explanation`, decoded again if the model's copy is grey or too small."""
    pixels = explanation.pixels
    is_too_small = max(pixels.shape[:2]) < min(0.7 * max_side, max(explanation.size))
    if pixels.shape[2] == 1 or is_too_small:
        with suppress(PhotoError):
            return _decode_thumbnail(explanation.photo, max_side, explanation.channel_order)
    return shrink_image(to_pillow_image(pixels), max_side)


def embed_thumbnails(
    source: PhotoSource, context: ExecutionContext, max_side: int, quality: int = 78
) -> list[EmbeddedImage]:
    def embed_thumbnail(photo: Photo) -> EmbeddedImage:
        return embed_image(load_thumbnail(photo, max_side, source.channel_order), quality=quality)

    return list(context.map_items(embed_thumbnail, list(source), "Drawing photos"))


def embed_crop_strips(
    examples: Mapping[int, Sequence[tuple[int, Float32Array]]],
    draw_crop: Callable[[Image.Image, Float32Array], Image.Image],
    photos: Mapping[int, Photo] | PhotoSource,
    context: ExecutionContext,
    channel_order: str = "rgb",
) -> dict[int, EmbeddedImage]:
    """For each key of `examples` that has any, return their crops side by side in one image.

    An example is an index into `photos` and a box for `draw_crop`. Each photo is decoded once.
    """
    boxes_by_photo = defaultdict(list)
    for key, key_examples in examples.items():
        for position, (photo_index, box) in enumerate(key_examples):
            boxes_by_photo[photo_index].append(((key, position), box))

    def crop_photo(index: int) -> dict[tuple[int, int], Image.Image]:
        image = load_thumbnail(photos[index], _CROP_SOURCE_SIDE, channel_order).convert("RGB")
        return {slot: draw_crop(image, box) for slot, box in boxes_by_photo[index]}

    crops: dict[tuple[int, int], Image.Image] = {}
    description = "Cropping examples" if boxes_by_photo else None
    for photo_crops in context.map_items(crop_photo, list(boxes_by_photo), description):
        crops |= photo_crops
    strips = {}
    for key, key_examples in examples.items():
        if row := [np.asarray(crops[key, position]) for position in range(len(key_examples))]:
            strips[key] = embed_image(Image.fromarray(np.hstack(row)))
    return strips


def draw_evidence_overlay(explanation: Explanation) -> Image.Image:
    """Return the evidence map as a translucent palette image, saturated at its 99th percentile."""
    width, height = scale_size(explanation.size, _OVERLAY_SIDE)
    fine_map = explanation.evidence_at(width * _OVERSAMPLING, height * _OVERSAMPLING)
    evidence = np.asarray(
        Image.fromarray(fine_map).resize((width, height), Image.Resampling.BILINEAR)
    )
    scale = max(float(np.quantile(np.abs(evidence), 0.99)), 1e-20)
    max_level = _OVERLAY_LEVELS_PER_SIGN
    levels = np.rint((evidence / scale).clip(-1, 1) * max_level)
    overlay = Image.fromarray((levels + max_level).astype(np.uint8))
    palette = [
        (*get_sign_colour(level), abs(level) * _OVERLAY_MAX_ALPHA // max_level)
        for level in range(-max_level, max_level + 1)
    ]
    overlay.putpalette([value for colour in palette for value in colour], "RGBA")
    return overlay


def get_sign_colour(evidence: float) -> tuple[int, int, int]:
    return POSITIVE_COLOUR if evidence > 0 else NEGATIVE_COLOUR


def _decode_thumbnail(photo: Photo, max_side: int, channel_order: str) -> Image.Image:
    loaded = load_photo(photo, DecodeOptions(min_area=max_side**2 // 2), channel_order)
    return shrink_image(to_pillow_image(loaded.pixels), max_side)
